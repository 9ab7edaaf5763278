"""The main job from end to end, on a small synthetic archive."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from camels_lake.query.lake import Lake

_GAS_FIELDS = [
    "Density",
    "InternalEnergy",
    "ElectronAbundance",
    "NeutralHydrogenAbundance",
    "StarFormationRate",
]
_FIDUCIAL, _VARIED = "1P_p1_0", "RadioFeedbackFactor"
_RUNS = ["1P_p4_n2", "1P_p4_n1", _FIDUCIAL, "1P_p4_1", "1P_p4_2", *(f"SB35_{n}" for n in range(4))]
SYNTHETIC_TITLE = "Synthetic data, not CAMELS"


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default="camels-demo")
@click.option("--particles", default=64, show_default=True, help="Dark-matter particles per side.")
def demo(folder: Path, particles: int) -> None:
    """Make a small synthetic archive in FOLDER, ingest it, and draw its spectra and maps."""
    import camels_lake as cl
    from camels_lake.export.files import save_figure, writing

    archive, volume = folder / "archive", f"L25n{particles}"
    click.echo(f"Writing {len(_RUNS)} synthetic runs and their N-body twins to {archive}")
    with writing(archive):
        cl.synthetic.write_archive(
            archive,
            runs=_RUNS,
            particles=particles,
            box_size=25,
            volume=volume,
            fields=["Masses", "Velocities", "ParticleIDs", *_GAS_FIELDS],
            tracers=False,
        )
    click.echo(cl.ingest(archive, folder / "lake"))
    lake = cl.open_lake(folder / "lake", volume=volume).sel(z=0)
    click.echo(lake)
    click.echo("Computing spectra and maps. The first time, this includes compiling their kernels.")
    for name, draw in {"spectra.png": _spectra, "maps.png": _maps}.items():
        save_figure(draw(lake), folder / name, overwrite=True)
        click.echo(f"Saved {folder / name}")


def _spectra(lake: "Lake") -> "Figure":
    from camels_lake import plot

    figure, varied = plot.new_figure(columns=2, title=SYNTHETIC_TITLE), lake.sel(set="1P")
    left, right = figure.axes
    plot.spectra(lake.sel(set="SB35").power_spectrum(), hue="sigma8", ax=left)
    suppression = varied.power_spectrum() / varied.nbody.power_spectrum()
    plot.spectra(suppression, hue=_VARIED, label="hydro over N-body power", ax=right)
    return figure


def _maps(lake: "Lake") -> "Figure":
    from camels_lake import plot

    maps = lake.sel(run=_FIDUCIAL).maps(["Mtot", "Mgas", "T"], pixels=256, axis="z").compute()
    fullest = maps.isel(slab=int(maps.Mtot.sum(["axis", "u", "v"]).values.argmax()))
    figure = plot.new_figure(columns=2, title=SYNTHETIC_TITLE)
    left, right = figure.axes
    plot.image(fullest.Mtot, ax=left)
    plot.composite(fullest, ax=right)
    return figure
