"""Commands that look after a lake: gc, drop, migrate."""

from typing import Any

import click

from camels_lake.cli.words import choice_option, selection_options

_dry_run_option = click.option("--dry-run", is_flag=True, help="Only say what would be freed.")
_cache_option = click.option("--cache", metavar="FOLDER", help="A cache whose results to keep too.")


@click.command()
@click.argument("lake")
@click.option("--grace", metavar="TIME", help="Such as 12h, 30m or 0. Default: 7d.")
@_dry_run_option
def gc(lake: str, **options: Any) -> None:
    """Remove from LAKE what killed jobs left, and what was replaced, once the grace has passed."""
    import camels_lake

    click.echo(camels_lake.gc(lake, **_given(options)))


@click.command()
@click.argument("lake")
@selection_options
@choice_option("--products", str, "NAMES", "What to drop. Default: snapshot.")
@_cache_option
@click.option("--force", is_flag=True, help="Go on even where no result would be kept.")
@_dry_run_option
@click.option("--yes", is_flag=True, help="Do not ask first.")
def drop(lake: str, yes: bool, dry_run: bool, **options: Any) -> None:
    """Free the particles of the selected boxes in LAKE, and keep their computed results.

    `ingest` brings the particles back.
    """
    import camels_lake

    planned = camels_lake.drop_particles(lake, dry_run=True, **_given(options))
    if dry_run or not planned.refused:
        click.echo(planned)
    if not dry_run and (yes or planned.refused or click.confirm("Drop them?", abort=True)):
        click.echo(camels_lake.drop_particles(lake, **_given(options)))


@click.command()
@click.argument("lake")
@_cache_option
def migrate(lake: str, cache: str | None) -> None:
    """Raise LAKE to the current format, and name the results of dropped data in its log."""
    import camels_lake

    count = camels_lake.migrate(lake, cache=cache)
    click.echo(f"The lake has the current format. {count:,} dropped units keep results.")


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
