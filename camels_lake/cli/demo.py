"""The main job from end to end, on a small synthetic archive."""

from pathlib import Path

import click

_FIELDS = ["Masses", "Velocities", "Density", "InternalEnergy", "ElectronAbundance"]
_VARIED = "RadioFeedbackFactor"
_RUNS = ["1P_p4_n2", "1P_p4_n1", "1P_p1_0", "1P_p4_1", "1P_p4_2", *(f"SB35_{n}" for n in range(6))]


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default="camels-demo")
def demo(folder: Path) -> None:
    """Make a small synthetic archive in FOLDER, ingest it, and plot its spectra."""
    import camels_lake as cl
    from camels_lake import plot
    from camels_lake.export.files import writing

    archive, picture = folder / "archive", folder / "spectra.png"
    click.echo(f"Writing {len(_RUNS)} synthetic runs and their N-body twins to {archive}")
    with writing(archive):
        cl.synthetic.write_archive(
            archive,
            runs=_RUNS,
            particles=64,
            box_size=25,
            volume="L25n64",
            fields=_FIELDS,
            tracers=False,
        )
    click.echo(cl.ingest(archive, folder / "lake"))
    lake = cl.open_lake(folder / "lake").sel(z=0)
    click.echo(lake)
    power, nbody = lake.power_spectrum().compute(), lake.nbody.power_spectrum().compute()
    suppression = (power / nbody).assign_attrs(long_name="hydro over N-body power", units="")
    figure = plot.new_figure(columns=2, title="Synthetic data, not CAMELS")
    plot.spectra(power.where(power.set == "SB35", drop=True), hue="sigma8", ax=figure.axes[0])
    plot.spectra(suppression.where(power.set == "1P", drop=True), hue=_VARIED, ax=figure.axes[1])
    figure.axes[1].set_yscale("linear")
    with writing(picture):
        figure.savefig(picture, dpi=130)
    click.echo(f"Saved {picture}")
