"""The commands that fill and check a lake: `ingest`, `status` and `verify`."""

from typing import TYPE_CHECKING, Any

import click

from camels_lake.cli.selection_options import (
    choice_option,
    parameter_option,
    pop_selections,
    select,
    selection_options,
    source_options,
)
from camels_lake.errors import LakeError, MissingDataError

if TYPE_CHECKING:
    from camels_lake.store.log import CommitLog

_scratch_option = click.option(
    "--scratch", metavar="FOLDER", help="A folder for downloads, and for sorting large boxes."
)
_length_unit_option = click.option(
    "--length-unit", metavar="UNIT", help="kpc/h or Mpc/h, for headers that state no unit."
)


@click.command()
@click.argument("source", required=False)
@click.argument("lake", required=False)
@selection_options
@choice_option(
    "--products", str, "NAMES", "The products to ingest, such as snapshot,subfind. Default: all."
)
@choice_option(
    "--fields",
    str,
    "NAMES",
    "Particle or Subfind fields to ingest; 'mass' gives those that spectra need.",
)
@click.option(
    "--parameters", multiple=True, metavar="FILE", help="A table of the runs' parameters."
)
@_length_unit_option
@_scratch_option
@click.option("--dry-run", is_flag=True, help="Estimate the bytes and files, and write nothing.")
@click.option(
    "--job", metavar="FILE", help="Run a job file. The other arguments override its settings."
)
@click.option(
    "--part", metavar="I/N", help="Run part I of a job's N, from 0; or 'slurm' in a job array."
)
@click.option(
    "--log", type=click.Choice(["text", "json"]), help="The format of a job's log. Default: text."
)
def ingest(source: str | None, lake: str | None, job: str | None, **options: Any) -> None:
    """Convert the snapshots and other products under SOURCE into LAKE.

    SOURCE is the release's root or any folder below it, as a path or URL. For a folder outside the
    release's layout, --suite, --set and --run are used as its labels. Run the command again to
    resume, or to add fields.

    With --job, the exit code is 0 when the job is done, 1 if some products failed, 2 if the job
    file or its arguments are wrong, and 75 if the job should be tried again later.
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
    """Run a job file. If it raises a LakeError, exit with the code for that kind of error."""
    from camels_lake.jobs.journal import exit_code
    from camels_lake.jobs.run import run_job

    try:
        run_job(job, source, lake, log=log, **options)
    except LakeError as error:  # the job has logged it already
        raise click.exceptions.Exit(exit_code(error)) from error


@click.command()
@click.argument("lake")
@selection_options
@parameter_option
@source_options
def status(lake: str, **options: Any) -> None:
    """Show which runs and snapshots LAKE contains, out of those in any --source, and its tags."""
    if any(options[name] for name in ("source", "max_size", "max_fetch", "refresh")):
        click.echo(repr(opened := select(lake, options)))
        _show_tags(opened._selections[0].log)
        return
    # A Lake would import xarray, which takes longer than all the rest.
    from camels_lake.query.selections.selection import suites_and_volumes
    from camels_lake.query.selections.selection_list import SelectionList
    from camels_lake.query.summary import as_text
    from camels_lake.store.states import open_state
    from camels_lake.store.storage import open_storage

    log, steps = open_state(open_storage(lake), options["at"]), pop_selections(options)
    pairs = suites_and_volumes(log.runs, options["suite"], options["volume"])
    # Unlike a query, this needs no name. One that the lake lacks gives an error that lists its own.
    suites, volumes = ([*dict.fromkeys(pair[axis] for pair in pairs)] or None for axis in (0, 1))
    SelectionList.everything(log, options["suite"] or suites, options["volume"] or volumes)
    tables, errors = [], []
    for suite, volume in pairs:
        try:
            listed = SelectionList.everything(log, suite, volume)
            for choices in steps:
                listed = listed.narrow(**choices)
            tables.append(as_text(listed))
        except MissingDataError as error:
            errors.append(error)
    if not tables:
        raise errors[0]
    click.echo("\n\n".join(tables))
    _show_tags(log)


def _show_tags(log: "CommitLog") -> None:
    """Print the table of a lake's tags, unless it has none or was opened at a fixed state."""
    from camels_lake.upkeep.history import describe_tags

    if log.tags and not log.is_fixed:
        click.echo(f"\n{describe_tags(log)}")


@click.command()
@click.argument("lake")
@click.option(
    "--source", metavar="PATH", help="Also compare every value with this source, a path or URL."
)
@click.option("--repair", is_flag=True, help="Ingest the products that fail again, from --source.")
@selection_options
@choice_option("--products", str, "NAMES", "The products to check. Default: all.")
@_length_unit_option
@_scratch_option
def verify(lake: str, source: str | None, **options: Any) -> None:
    """Check LAKE's data against its checksums.

    With --source, every value is also compared with the source, and --repair ingests the products
    that fail again. A summary is printed. If any failure remains, the exit code is 1.
    """
    import camels_lake

    click.echo(camels_lake.verify(lake, source, **options))
