"""The main job from end to end, on a small synthetic archive."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from camels_lake.query.lake import Lake

_FIELDS = [
    *("Masses", "Velocities", "ParticleIDs", "Density", "InternalEnergy", "ElectronAbundance"),
    *("NeutralHydrogenAbundance", "StarFormationRate", "GFM_Metallicity"),
]
_FIDUCIAL, _VARIED = "1P_p1_0", "RadioFeedbackFactor"
_ONE_PARAMETER = ["p1_n2", "p1_0", "p1_2", "p3_n2", "p3_2", "p4_n2", "p4_n1", "p4_1", "p4_2"]
_FOLLOWED = ["CV_0", "CV_1", "CV_2"]  # these have earlier outputs too, and trees
_RUNS = [*(f"1P_{step}" for step in _ONE_PARAMETER), *_FOLLOWED, *(f"SB35_{n}" for n in range(4))]
_OUTPUTS = [24, 32, 44, 61, 90]  # z = 4, 3, 2, 1 and 0
SYNTHETIC_TITLE = "Synthetic data, not CAMELS"


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default="camels-demo")
@click.option("--particles", default=48, show_default=True, help="Dark-matter particles per side.")
def demo(folder: Path, particles: int) -> None:
    """Make a small synthetic archive in FOLDER, ingest it, and draw its spectra and maps."""
    import camels_lake as cl
    from camels_lake.export.files import save_figure, writing

    archive, volume = folder / "archive", f"L25n{particles}"
    click.echo(f"Writing {len(_RUNS)} synthetic runs and their N-body twins to {archive}")
    write = partial(
        cl.synthetic.write_archive,
        archive,
        particles=particles,
        box_size=25,
        volume=volume,
        fields=_FIELDS,
        tracers=False,
    )
    with writing(archive):
        write(runs=_RUNS, products=["snapshot", "subfind", "rockstar", "sfr"])
        past = partial(write, runs=_FOLLOWED, snapshots=_OUTPUTS, pieces=1)
        past(products="snapshot", twins=False)
        past(products=["subfind", "sublink", "rockstar", "consistent_trees"])
    click.echo(cl.ingest(archive, folder / "lake"))
    lake = cl.open_lake(folder / "lake", volume=volume).sel(z=0)
    click.echo(lake)
    click.echo("Computing spectra and maps. The first time, this includes compiling their kernels.")
    for name, draw in {"spectra.png": _spectra, "maps.png": _maps}.items():
        save_figure(draw(lake), folder / name, overwrite=True)
        click.echo(f"Saved {folder / name}")


def is_synthetic(lake: "Lake") -> bool:
    """The synthetic archive borrows a real suite's name, but its headers say what they are."""
    from camels_lake.box.tracing import reader_of

    for product in filter(lake.has, ("subfind", "snapshot")):
        held = lake.having(product).thin(snapshots=1).having(product)
        stored = reader_of(held.sel(run=held.index["run"].values.ravel()[0]).box())
        if not stored.unit_of(product).dropped:
            manifest = stored.manifest if product == "snapshot" else stored.sheets(product)
            return "Synthetic" in manifest.attributes["Header"]
    return False


def _spectra(lake: "Lake") -> "Figure":
    from camels_lake import ensemble, plot

    figure, varied = plot.new_figure(columns=2, title=SYNTHETIC_TITLE), lake.vary(_VARIED)
    left, right = figure.axes
    plot.spectra(lake.sel(set="SB35").power_spectrum(), hue="sigma8", ax=left)
    suppression = ensemble.ratio(varied.power_spectrum(), varied.nbody.power_spectrum())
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
