"""Commands that keep a lake: ingest, status, verify."""

from typing import Any

import click

from camels_lake.cli.words import choice_option, narrowings, parameter_option, selection_options
from camels_lake.errors import LakeError, MissingDataError

_scratch_option = click.option(
    "--scratch", metavar="FOLDER", help="Disk space for downloads and large boxes."
)


@click.command()
@click.argument("source", required=False)
@click.argument("lake", required=False)
@selection_options
@choice_option("--products", str, "NAMES", "What to ingest. Default: all that is found.")
@choice_option("--fields", str, "NAMES", "Field names, or 'mass' for just what spectra need.")
@click.option("--parameters", multiple=True, metavar="FILE", help="A parameter table to use.")
@_scratch_option
@click.option("--dry-run", is_flag=True, help="Only estimate bytes and files.")
@click.option("--job", metavar="FILE", help="A job file, which the other arguments override.")
@click.option("--part", metavar="I/N", help="Do one of a job's N parts, from 0; or 'slurm'.")
@click.option("--log", type=click.Choice(["text", "json"]), help="How a job logs. Default: text.")
def ingest(source: str | None, lake: str | None, job: str | None, **options: Any) -> None:
    """Convert the snapshots, catalogs and trees under SOURCE into LAKE.

    SOURCE is the release's root or any folder below it, as a path or URL. For a folder outside the
    release's layout, --suite, --set and --run name it. Run the command again to resume, or to add
    fields.

    A job exits with 0 when done, 1 if units failed, 2 if it is wrong itself, and 75 if it should
    be tried again later.
    """
    import camels_lake

    part, log = options.pop("part"), options.pop("log")
    if job is not None:
        options |= {"parameters": options["parameters"] or None, "part": part}
        _run_job(job, source, lake, log or "text", options)
    elif part or log:
        raise click.UsageError("--part and --log go with --job.")
    elif source is None or lake is None:
        raise click.UsageError("Give SOURCE and LAKE, or --job FILE.")
    else:
        click.echo(camels_lake.ingest(source, lake, **options))


def _run_job(job: str, source: str | None, lake: str | None, log: Any, options: Any) -> None:
    from camels_lake.jobs.journal import exit_code
    from camels_lake.jobs.run import run_job

    try:
        run_job(job, source, lake, log=log, **options)
    except LakeError as error:  # which the job has logged
        raise click.exceptions.Exit(exit_code(error)) from error


@click.command()
@click.argument("lake")
@selection_options
@parameter_option
def status(lake: str, **words: Any) -> None:
    """Show which runs and snapshots LAKE holds."""
    # A Lake would import xarray, which takes longer than all the rest.
    from camels_lake.query.selection import Selection, suites_and_volumes
    from camels_lake.query.summary import as_text
    from camels_lake.store.log import Log
    from camels_lake.store.storage import open_storage

    log, steps = Log.open(open_storage(lake)), narrowings(words)
    pairs = suites_and_volumes(log, words["suite"], words["volume"])
    if not pairs:
        Selection.whole(log, words["suite"], words["volume"])  # raises, with the choices
    tables, errors = [], []
    for suite, volume in pairs:
        try:
            selection = Selection.whole(log, suite, volume)
            for choices in steps:
                selection = selection.narrow(**choices)
            tables.append(as_text(selection))
        except MissingDataError as error:
            errors.append(error)
    if not tables:
        raise errors[0]
    click.echo("\n\n".join(tables))


@click.command()
@click.argument("lake")
@click.option("--source", metavar="PLACE", help="Also compare every value with the source.")
@click.option("--repair", is_flag=True, help="Convert again the units that fail.")
@selection_options
@choice_option("--products", str, "NAMES", "What to check. Default: everything.")
@_scratch_option
def verify(lake: str, source: str | None, **options: Any) -> None:
    """Check every checksum in LAKE."""
    import camels_lake

    click.echo(camels_lake.verify(lake, source, **options))
