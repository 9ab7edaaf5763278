"""The commands `maps` and `export`, which compute maps and grids."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from camels_lake.cli.compute_options import (
    estimate_option,
    flag_option,
    open_for_sweep,
    output_option,
    show_estimate,
    sweep_options,
)
from camels_lake.cli.demo import SYNTHETIC_TITLE, is_synthetic
from camels_lake.cli.selection_options import choice_option, with_options
from camels_lake.errors import UsageError, check_count, listing

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

    from camels_lake.query.lake import Lake

_PICTURE_SUFFIX = ".png"

_projection_options: Any = with_options(
    click.option(
        "--pixels", type=int, help="Pixels along a side. Default: one to each particle spacing."
    ),
    click.option(
        "--slabs", type=int, help="Slabs along each axis. Default: slabs of about 5 Mpc/h."
    ),
    click.option(
        "--kernel",
        metavar="NAME",
        help="A particle's shape: sphere (default), spline, tracers or cic.",
    ),
    click.option(
        "--weight",
        metavar="FIELD",
        help="For particle fields: the weight of their mean, such as Masses, or 'sum'.",
    ),
    click.option(
        "--species", metavar="NAME", help="For particle fields: their species. Default: gas."
    ),
)


@click.command()
@click.argument("lake")
@output_option(
    "maps.nc", "Save to NAME.nc or NAME.zarr, or NAME.png for a picture of one slab of one box."
)
@choice_option("--fields", str, "NAMES", "The fields to map, such as Mgas,T,HI. Default: Mtot.")
@_projection_options
@choice_option("--axis", str, "AXES", "Lines of sight. Default: x,y,z, or z in a picture.")
@click.option("--slab", type=int, help="Keep only this slab. Default: all, or 0 in a picture.")
@choice_option("--center", float, "X,Y,Z", "Map only a region with this centre, in comoving Mpc/h.")
@click.option("--width", type=float, help="The side of the region, in comoving Mpc/h.")
@click.option(
    "--depth", type=float, help="The region's extent along the line of sight. Default: its width."
)
@click.option("--composite", is_flag=True, help="Draw gas density and temperature as one picture.")
@flag_option("--published", "Read CMD's own maps; compute nothing.")
@sweep_options
@estimate_option
def maps(
    lake: str,
    output: Path,
    overwrite: bool,
    slab: int | None,
    composite: bool,
    estimate: bool,
    **options: Any,
) -> None:
    """Project each selected box in LAKE into maps."""
    from camels_lake.export.files import (
        XARRAY_SUFFIXES,
        check_output_path,
        save_figure,
        save_xarray,
    )

    if output.suffix not in (*XARRAY_SUFFIXES, _PICTURE_SUFFIX):
        raise UsageError(
            f"Maps are saved as .nc, .zarr or .png, not as {output}. "
            "`camels-lake export` writes .npy files."
        )
    picture = output.suffix == _PICTURE_SUFFIX
    if composite and (options["fields"] or not picture):
        raise UsageError("--composite chooses its own fields, and needs -o NAME.png.")
    check_output_path(output, overwrite or estimate)
    defaults: dict[str, Any] = {"fields": ["Mgas", "T"] if composite else "Mtot"}
    if picture:
        defaults["axis"], slab = "z", slab or 0
    with open_for_sweep(lake, options) as (selected, chosen):
        if estimate:
            show_estimate(selected, "maps", defaults | chosen)
            return
        if picture:
            selected, *others = selected.split()
            if others:
                raise UsageError("A picture shows one box. Name one --suite and one --volume.")
        result = selected.maps(**defaults | chosen)
        if slab is not None:
            check_count("slab", slab, 0, result.sizes["slab"] - 1)
            result = result.sel(slab=[slab])
        if picture:
            save_figure(_draw_picture(selected, result, composite), output, overwrite)
        else:
            save_xarray(result, output, overwrite)
    click.echo(f"Saved maps ({result.attrs['runs']}) to {output}.")


def _draw_picture(lake: "Lake", result: "xr.Dataset", composite: bool) -> "Figure":
    """Return a figure of one box's maps: a panel for each field, or one composite of the gas.

    Its title starts with the suite's name, or says that the data are synthetic.
    """
    from matplotlib.figure import Figure

    from camels_lake import plot
    from camels_lake.plot.labels import escape_mathtext

    if composite:
        figure = plot.new_figure()
        plot.composite(result, ax=figure.axes[0])
    else:
        figure = plot.panel(result, figure=Figure())
    synthetic = is_synthetic(lake.sel(run=result.run.item(), snapshot=result.snapshot.item()))
    origin = SYNTHETIC_TITLE if synthetic else escape_mathtext(result.attrs["suite"])
    figure.suptitle(f"{origin}\n{figure.get_suptitle()}".strip())
    return figure


@click.command()
@click.argument("lake")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@choice_option(
    "--fields", str, "NAMES", "The fields to map. Default: CMD's 13, or Mtot for N-body runs."
)
@click.option("--grids", is_flag=True, help="Write 3D grids in place of maps.")
@_projection_options
@sweep_options
def export(lake: str, folder: Path, **options: Any) -> None:
    """Write maps and labels to FOLDER, as in the CAMELS Multifield Dataset."""
    from camels_lake.export.cmd import export_cmd
    from camels_lake.query.provenance.files import sidecar_of

    with open_for_sweep(lake, options) as (selected, chosen):
        paths = export_cmd(selected, folder, **chosen)
    sidecars = set(map(sidecar_of, paths))
    paths = [path for path in paths if path not in sidecars]
    click.echo(f"Saved {len(paths)} files to {folder}. Each array's provenance is beside it.")
    for path in paths:
        if path.suffix == ".json":
            runs = json.loads(path.read_text())["runs"]
            click.echo(f"The rows are {listing(runs, 4)}, as {path.name} lists.")
