"""The command `demo`, which writes a small synthetic archive, ingests it and draws two figures."""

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
_FIDUCIAL_RUN, _VARIED_PARAMETER = "1P_p1_0", "RadioFeedbackFactor"
_STEPS_OF_1P = ["p1_n2", "p1_0", "p1_2", "p3_n2", "p3_2", "p4_n2", "p4_n1", "p4_1", "p4_2"]
_RUNS_WITH_TREES = ["CV_0", "CV_1", "CV_2"]  # these also have the earlier outputs
_RUNS = [
    *(f"1P_{step}" for step in _STEPS_OF_1P),
    *_RUNS_WITH_TREES,
    *(f"SB35_{n}" for n in range(4)),
]
_OUTPUTS = [24, 32, 44, 61, 90]  # z = 4, 3, 2, 1 and 0
SYNTHETIC_TITLE = "Synthetic data, not CAMELS"


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default="camels-demo")
@click.option("--particles", default=48, show_default=True, help="Dark-matter particles per side.")
def demo(folder: Path, particles: int) -> None:
    """Make a small synthetic archive in FOLDER, ingest it, and draw its spectra and maps."""
    import camels_lake as cl
    from camels_lake.export.files import report_write_errors, save_figure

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
    with report_write_errors(archive):
        write(runs=_RUNS, products=["snapshot", "subfind", "rockstar", "sfr"])
        write_history = partial(write, runs=_RUNS_WITH_TREES, snapshots=_OUTPUTS, pieces=1)
        write_history(products="snapshot", twins=False)
        write_history(products=["subfind", "sublink", "rockstar", "consistent_trees"])
    click.echo(cl.ingest(archive, folder / "lake"))
    lake = cl.open_lake(folder / "lake", volume=volume).sel(z=0)
    click.echo(lake)
    click.echo("Computing spectra and maps. The first time, this includes compiling their kernels.")
    for name, draw in {"spectra.png": _draw_spectra, "maps.png": _draw_maps}.items():
        save_figure(draw(lake), folder / name, overwrite=True)
        click.echo(f"Saved {folder / name}")


def is_synthetic(lake: "Lake") -> bool:
    """Return whether a lake was ingested from the synthetic archive, judged by one box's header.

    The suite's name cannot tell, since the synthetic archive borrows that of a real suite. The
    result is False if there is no Subfind catalog or snapshot to look at.
    """
    from camels_lake.box.tracing import reader_of

    if len(parts := lake.split()) > 1:
        return any(map(is_synthetic, parts))
    lake = parts[0]
    if (selection := lake._selection).source:  # `having` would list the folder of every run.
        fetched_first = sorted(selection.runs, key=lambda run: run.key not in selection.log.runs)
        lake = lake.sel(run=[run.name for run in fetched_first[:2]])
    for product in filter(lake.has, ("subfind", "snapshot")):
        latest = lake.having(product).thin(snapshots=1).having(product)
        reader = reader_of(latest.sel(run=latest.index["run"].values.ravel()[0]).box())
        if not reader.require_product(product).dropped:
            manifest = reader.manifest if product == "snapshot" else reader.table_manifest(product)
            return "Synthetic" in manifest.attributes["Header"]
    return False


def _draw_spectra(lake: "Lake") -> "Figure":
    """Compute power spectra, and return a figure of two panels.

    The left has the SB35 runs' matter spectra, coloured by sigma8. The right has the ratio of each
    hydro run's spectrum to its N-body twin's, for the 1P runs that vary RadioFeedbackFactor (the
    strength of AGN feedback), coloured by that parameter.
    """
    from camels_lake import plot

    figure, varied = plot.new_figure(columns=2, title=SYNTHETIC_TITLE), lake.vary(_VARIED_PARAMETER)
    left, right = figure.axes
    plot.spectra(lake.sel(set="SB35").power_spectrum(), hue="sigma8", ax=left)
    plot.spectra(varied.suppression(), hue=_VARIED_PARAMETER, ax=right)
    return figure


def _draw_maps(lake: "Lake") -> "Figure":
    """Compute the fiducial run's maps along z, and return a figure of the most massive slab.

    The left panel shows all matter, and the right a composite of gas density and temperature.
    """
    from camels_lake import plot

    maps = lake.sel(run=_FIDUCIAL_RUN).maps(["Mtot", "Mgas", "T"], pixels=256, axis="z").compute()
    fullest = maps.isel(slab=int(maps.Mtot.sum(["axis", "u", "v"]).values.argmax()))
    figure = plot.new_figure(columns=2, title=SYNTHETIC_TITLE)
    left, right = figure.axes
    plot.image(fullest.Mtot, ax=left)
    plot.composite(fullest, ax=right)
    return figure
