"""Commands that free space: gc, drop."""

from typing import Any

import click

from camels_lake.cli.words import choice_option, selection_options

_dry_run_option = click.option("--dry-run", is_flag=True, help="Only say what would be freed.")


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
@click.option("--cache", metavar="FOLDER", help="A cache whose results are to be kept too.")
@_dry_run_option
@click.option("--yes", is_flag=True, help="Do not ask first.")
def drop(lake: str, yes: bool, dry_run: bool, **options: Any) -> None:
    """Free the particles of the selected boxes in LAKE, and keep their computed results.

    `ingest` brings the particles back.
    """
    import camels_lake

    if dry_run or not yes:
        click.echo(camels_lake.drop_particles(lake, dry_run=True, **_given(options)))
    if not dry_run and (yes or click.confirm("Drop them?", abort=True)):
        click.echo(camels_lake.drop_particles(lake, **_given(options)))


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
