"""Run the chosen benchmarks, and print a Markdown table for each."""

import os
from pathlib import Path

import click

from benchmarks import (
    catalogs,
    clusters,
    cutouts,
    ingestion,
    maps,
    memory,
    phases,
    rockstar,
    spectra,
    trees,
)
from benchmarks.arena import Arena, exit_if_answers_differed

SUITES = {
    "spectra": spectra.default_estimator,
    "ingestion": ingestion.conversion,
    "estimator": spectra.other_estimators,
    "precision": spectra.against_float64,
    "radii": maps.radii,
    "maps": maps.projections,
    "catalogs": catalogs.cuts,
    "mass_functions": catalogs.mass_functions,
    "rockstar": rockstar.text_ingestion,
    "trees": trees.main_branches,
    "cutouts": cutouts.halos_and_spheres,
    "profiles": clusters.profiles,
    "stamps": clusters.stamps,
    "phases": phases.diagram,
    "memory": memory.under_limits,
}


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--particles", default=256, help="Per side. 512 is a full-size box.")
@click.option("--repeats", default=3, help="The best of this many runs counts.")
@click.option("--work", type=click.Path(path_type=Path), default=Path(__file__).parent / ".work")
def main(suites: tuple[str, ...], particles: int, repeats: int, work: Path) -> None:
    arena = Arena(work.absolute(), particles, repeats)
    click.echo(f"Synthetic clustered box of 2 x {particles}^3 particles, {os.cpu_count()} cores.")
    for name in suites or SUITES:
        click.echo(f"\n| {name} | contender | time | ours is | peak memory | agreement |")
        click.echo("|---" * 6 + "|")
        for row in SUITES[name](arena):
            click.echo(row)
    exit_if_answers_differed()


main()
