"""The command that computes power spectra."""

from pathlib import Path
from typing import Any

import click

from camels_lake.cli.sweeps import (
    estimate_option,
    flag,
    output_option,
    show_estimate,
    sweep_options,
    sweeping,
)
from camels_lake.cli.words import choice_option


@click.command()
@click.argument("lake")
@output_option("spectra.nc", "NAME.nc, NAME.zarr, or a folder for the release's two-column text.")
@choice_option(
    "--species", str, "NAMES", "matter (default), gas, dm, stars, bh, halos or subhalos."
)
@click.option("--where", metavar="CONDITION", help="Which halos, such as 'SubhaloMass > 1e11'.")
@click.option("--mesh", type=int, help="Default: twice the particles per side.")
@click.option("--window", metavar="NAME", help="ngp, cic (default), tsc or pcs.")
@flag("--interlaced", "Cancel most aliasing with a second, shifted mesh.")
@flag("--remove-shot-noise", "Subtract shot noise from the monopole.")
@click.option("--weight", metavar="FIELDS", help="Masses (default), or such as 'Pressure*Volume'.")
@click.option("--cross", metavar="SPECIES", help="A second species, for a cross spectrum.")
@click.option("--cross-weight", metavar="FIELDS", help="The weight of the second species.")
@flag("--redshift-space", "Move particles along z by their velocities.")
@flag("--multipoles", "Add the quadrupole and hexadecapole about z.")
@flag("--published", "Read the release's own spectra; compute nothing.")
@sweep_options
@estimate_option
def spectra(lake: str, output: Path, overwrite: bool, estimate: bool, **options: Any) -> None:
    """Compute the power spectrum of each selected box in LAKE."""
    from camels_lake.export.spectra import save_spectra

    with sweeping(lake, options) as (selected, given):
        if estimate:
            show_estimate(selected, "power_spectrum", given)
            return
        power = selected.power_spectrum(**given)
        save_spectra(power, output, overwrite=overwrite)
    click.echo(f"Saved spectra ({power.attrs['runs']}) to {output}.")
