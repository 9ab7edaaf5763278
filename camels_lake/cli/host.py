"""Commands that keep a lake: ingest, status, verify."""

from typing import Any

import click

from camels_lake.cli.words import choice_option, parameter_option, select, selection_options
from camels_lake.errors import MissingDataError

_scratch_option = click.option("--scratch", metavar="FOLDER", help="Disk space for large boxes.")


@click.command()
@click.argument("source")
@click.argument("lake")
@selection_options
@choice_option("--products", str, "NAMES", "What to ingest. Default: all that is found.")
@choice_option("--fields", str, "NAMES", "Field names, or 'mass' for just what spectra need.")
@click.option("--parameters", multiple=True, metavar="FILE", help="A parameter table to use.")
@_scratch_option
@click.option("--dry-run", is_flag=True, help="Only estimate bytes and files.")
def ingest(source: str, lake: str, **options: Any) -> None:
    """Convert the snapshots, catalogs and trees under SOURCE into LAKE.

    SOURCE is the release's root or any folder below it. For a folder outside the release's layout,
    --suite, --set and --run name it. Run the command again to resume, or to add fields.
    """
    import camels_lake

    click.echo(camels_lake.ingest(source, lake, **options))


@click.command()
@click.argument("lake")
@selection_options
@parameter_option
def status(lake: str, **words: Any) -> None:
    """Show which runs and snapshots LAKE holds."""
    from camels_lake.query.lake import open_lake
    from camels_lake.query.selection import suites_and_volumes
    from camels_lake.store.log import Log
    from camels_lake.store.storage import open_storage

    pairs = suites_and_volumes(Log.open(open_storage(lake)), words["suite"], words["volume"])
    if not pairs:
        open_lake(lake, suite=words["suite"], volume=words["volume"])  # raises, with the choices
    tables, errors = [], []
    for suite, volume in pairs:
        try:
            tables.append(repr(select(lake, words | {"suite": suite, "volume": volume})))
        except MissingDataError as error:
            errors.append(error)
    if not tables:
        raise errors[0]
    click.echo("\n\n".join(tables))


@click.command()
@click.argument("lake")
@click.option("--source", metavar="FOLDER", help="Also compare every value with the source.")
@click.option("--repair", is_flag=True, help="Convert again the units that fail.")
@selection_options
@choice_option("--products", str, "NAMES", "What to check. Default: everything.")
@_scratch_option
def verify(lake: str, source: str | None, **options: Any) -> None:
    """Check every checksum in LAKE."""
    import camels_lake

    click.echo(camels_lake.verify(lake, source, **options))
