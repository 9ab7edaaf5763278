"""Commands that compute a statistic and save it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from camels_lake.cli.words import (
    choice_option,
    parameter_option,
    select,
    selection_options,
    with_options,
)

if TYPE_CHECKING:
    from camels_lake.query.lake import Lake

sweep_options: Any = with_options(
    selection_options,
    parameter_option,
    click.option("--nbody", is_flag=True, help="Use the N-body twins."),
    click.option(
        "--missing",
        type=click.Choice(["raise", "nan", "drop"]),
        default="raise",
        help="What to do about boxes that were never ingested.",
    ),
    click.option("--cache", metavar="FOLDER", help="Where to keep computed results."),
    click.option("--no-cache", is_flag=True, help="Neither read nor keep computed results."),
    click.option("--overwrite", is_flag=True, help="Replace the output if it exists."),
)


def swept_lake(location: str, options: dict[str, Any]) -> "Lake":
    """The lake that `sweep_options` describe. Those that it used are taken out of `options`."""
    place, uncached = options.pop("cache"), options.pop("no_cache")
    lake = select(location, options, cache=not uncached and (place or True))
    return lake.nbody if options.pop("nbody") else lake


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that the user set, so that defaults live in one place."""
    return {name: value for name, value in options.items() if value is not None}


@click.command()
@click.argument("lake")
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    default="spectra.nc",
    show_default=True,
    help="NAME.nc, NAME.zarr, or a folder for the release's two-column text files.",
)
@choice_option("--species", str, "NAMES", "matter (default), gas, dm, stars or bh.")
@click.option("--mesh", type=int, help="Default: twice the particles per side.")
@click.option("--wind/--no-wind", default=None, help="Count winds as stars, as CAMELS does.")
@sweep_options
def spectra(lake: str, output: Path, overwrite: bool, **options: Any) -> None:
    """Compute the power spectrum of each selected box in LAKE."""
    from camels_lake.export.spectra import save_spectra

    power = swept_lake(lake, options).power_spectrum(**given(options))
    save_spectra(power, output, overwrite=overwrite)
    click.echo(f"Saved spectra ({power.attrs['runs']}) to {output}.")
