"""The command `spectra`, which computes power spectra."""

from pathlib import Path
from typing import Any

import click

from camels_lake.cli.compute_options import (
    estimate_option,
    flag_option,
    open_for_sweep,
    output_option,
    show_estimate,
    sweep_options,
)
from camels_lake.cli.selection_options import choice_option


@click.command()
@click.argument("lake")
@output_option(
    "spectra.nc", "Save to NAME.nc or NAME.zarr, or to a folder as the release's two-column text."
)
@choice_option(
    "--species", str, "NAMES", "Any of matter (default), gas, dm, stars, bh, halos or subhalos."
)
@click.option(
    "--where",
    metavar="CONDITION",
    help="For halos and subhalos: a condition, such as 'SubhaloMass > 1e11'.",
)
@click.option(
    "--mesh",
    type=int,
    help="Nodes along a side of the mesh. Default: twice the particles per side.",
)
@click.option(
    "--window", metavar="NAME", help="The mass assignment: ngp, cic (default), tsc or pcs."
)
@flag_option("--interlaced", "Cancel most aliasing with a second, shifted mesh.")
@flag_option("--remove-shot-noise", "Subtract shot noise from the monopole.")
@click.option(
    "--weight",
    metavar="FIELDS",
    help="The particles' weight, such as 'Pressure*Volume'. Default: Masses.",
)
@click.option("--cross", metavar="SPECIES", help="A second species, for a cross spectrum.")
@click.option("--cross-weight", metavar="FIELDS", help="The weight of the second species.")
@flag_option("--redshift-space", "Move particles along z by their velocities.")
@flag_option("--multipoles", "Add the quadrupole and hexadecapole about z.")
@flag_option("--published", "Read the release's own spectra; compute nothing.")
@sweep_options
@estimate_option
def spectra(lake: str, output: Path, overwrite: bool, estimate: bool, **options: Any) -> None:
    """Compute the power spectrum of each selected box in LAKE."""
    from camels_lake.export.spectra import save_spectra

    with open_for_sweep(lake, options) as (selected, chosen):
        if estimate:
            show_estimate(selected, "power_spectrum", chosen)
            return
        power = selected.power_spectrum(**chosen)
        save_spectra(power, output, overwrite=overwrite)
    click.echo(f"Saved spectra ({power.attrs['runs']}) to {output}.")
