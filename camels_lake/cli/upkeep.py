"""The commands that free space in a lake or upgrade it: `gc`, `drop` and `migrate`."""

from typing import Any

import click

from camels_lake.cli.selection_options import choice_option, selection_options, without_unset

_dry_run_option = click.option("--dry-run", is_flag=True, help="Only say what would be freed.")
_cache_option = click.option(
    "--cache", metavar="FOLDER", help="Another cache whose results should be kept too."
)


@click.command()
@click.argument("lake")
@click.option(
    "--grace",
    metavar="TIME",
    help="Spare what is newer than this, such as 12h, 30m or 0. Default: 7d.",
)
@_dry_run_option
def gc(lake: str, **options: Any) -> None:
    """Delete the files in LAKE that killed jobs left behind, and data that has been replaced."""
    import camels_lake

    click.echo(camels_lake.gc(lake, **without_unset(options)))


@click.command()
@click.argument("lake")
@selection_options
@choice_option("--products", str, "NAMES", "The products to drop. Default: snapshot.")
@_cache_option
@click.option("--force", is_flag=True, help="Also drop boxes that have no result to keep.")
@_dry_run_option
@click.option("--yes", is_flag=True, help="Do not ask first.")
def drop(lake: str, yes: bool, dry_run: bool, **options: Any) -> None:
    """Free the particles of the selected boxes in LAKE, and keep their computed results.

    `ingest` brings the particles back.
    """
    import camels_lake

    planned = camels_lake.drop_particles(lake, dry_run=True, **without_unset(options))
    if dry_run or not planned.refused:
        click.echo(planned)
    if dry_run:
        return
    if not yes and not planned.refused:  # a refused plan raises below, so there is nothing to ask
        click.confirm("Drop them?", abort=True)
    click.echo(camels_lake.drop_particles(lake, **without_unset(options)))


@click.command()
@click.argument("lake")
@_cache_option
def migrate(lake: str, cache: str | None) -> None:
    """Upgrade LAKE to the current format, which lists the results of dropped data in its log."""
    import camels_lake

    count = camels_lake.migrate(lake, cache=cache)
    click.echo(f"The lake has the current format. {count:,} dropped products keep results.")
