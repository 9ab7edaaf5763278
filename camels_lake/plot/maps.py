"""Pictures of maps and planes of grids: one field, all fields, or density with temperature."""

import math
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, listing, refusing_unknown_options
from camels_lake.kernels.mesh_batches import on_host
from camels_lake.plot.figures import UNKNOWN_COLOUR, add_panels, axes_or_new, squarish_columns
from camels_lake.plot.labels import (
    axis_label,
    box_title,
    escape_mathtext,
    typeset_units,
    wrap_before_units,
)
from camels_lake.plot.legends import NamedPart, named_parts
from camels_lake.plot.scales import (
    Limits,
    Scale,
    add_colour_bar,
    check_colour_map,
    colour_norm,
    with_zeros_lowest,
)
from camels_lake.stats.clustering.mesh_arrays import as_array, checked_size

_BOX_AXES = "xyz"

_COMPOSITE_FIELDS = ["Mgas", "T"]
_TEMPERATURE_HUES = LinearSegmentedColormap.from_list(
    "cold to hot", ["#2f7bff", "#7d6bff", "#e0489c", "#ff5a2a", "#ffc02e"]
)
_FULL_COLOUR = 0.62  # the brightness above which a composite's colours fade towards white
_KEY_STEPS = 64  # cells along each side of a composite's key


@fill_docstring
@refusing_unknown_options
def image(
    field: Any,
    *,
    size: float | None = None,
    scale: Scale = "auto",
    limits: Limits = None,
    cmap: str | Colormap | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw one map, or one plane of a grid, with a colour bar.

    The axes show the box's own coordinates, in comoving Mpc/h. NaN is grey, and on a logarithmic
    scale zero has the lowest colour. A lazy field is computed now.

    Parameters
    ----------
    field
        One field over (u, v), or over two of x, y and z. Other dimensions must have length 1.
        Or any NumPy, Dask or CuPy array of one map, whose first axis runs across the picture.
    size
        The width of a plain array in comoving Mpc/h. By default its axes count pixels.
    {plots.COLOUR_SCALE}
    cmap
        The colour map or its name. By default it is "RdBu_r" if the scale is centred on zero, and
        otherwise "magma".
    {plots.AX}

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn in.

    Examples
    --------
    >>> maps = cl.open_lake("demo/lake").sel(run="CV_0", z=0).maps("Mgas", 32, 1, kernel="cic")
    >>> cl.plot.image(maps.Mgas.sel(axis="z")).get_title()
    'CV_0, redshift 0.00, slab 0 along z'
    >>> cl.plot.image(np.random.default_rng(0).lognormal(size=(64, 64)), size=25).get_xlim()[1]
    np.float64(25.0)
    """
    plane = plane_of(field, size)
    return draw_image(ax, plane, colour_norm(plane.values, scale, limits), cmap)


def plane_of(field: Any, size: float | None = None) -> xr.DataArray:
    """Return the `field` of `image`, of this `size`, as one computed plane over (across, up)."""
    named_dims = set(getattr(field, "dims", ())) & {"u", "v", *_BOX_AXES}
    if isinstance(field, xr.Dataset) or (named_dims and named_dims <= set(field.coords)):
        if size is not None:
            raise UsageError("size= has no effect on a map that has coordinates. Leave it out.")
        return _compute_plane(field, xr.DataArray)
    array = as_array("The field of an image", field)
    labels = {}
    if isinstance(array, xr.DataArray):
        array, labels = array.data, {"name": array.name, "attrs": array.attrs}
    sides = array.shape if array.ndim == 2 else [side for side in array.shape if side != 1]
    if len(sides) != 2 or not array.size:
        raise UsageError(f"A picture shows one map, not the shape {array.shape}. Index the array.")
    pixel = 1.0 if size is None else checked_size(size) / sides[0]
    units = {"units": "pixels" if size is None else "cMpc/h"}
    coords = {d: (d, (np.arange(n) + 0.5) * pixel, units) for d, n in zip("uv", sides, strict=True)}
    return xr.DataArray(_as_floats(array.reshape(sides)), coords, ("u", "v"), **labels)


def _as_floats(array: Any) -> np.ndarray:
    """Return a NumPy, Dask or CuPy array as floats in the host's memory."""
    with on_host(array.compute() if hasattr(array, "dask") else array) as values:
        return values


def draw_image(
    ax: Axes | None, plane: xr.DataArray, norm: Normalize, cmap: str | Colormap | None
) -> Axes:
    """Draw a result of `plane_of` as `image` does, on the colour scale `norm`."""
    if not cmap:
        is_centred = math.isclose(norm.inverse(0.0), -norm.inverse(1.0))
        cmap = "RdBu_r" if is_centred else "magma"
    check_colour_map(cmap)
    palette = colormaps.get_cmap(cmap).with_extremes(bad=UNKNOWN_COLOUR)
    ax = axes_or_new(ax)
    pixels = with_zeros_lowest(plane.values, norm)
    artist = _draw_pixels(ax, plane, pixels, norm=norm, cmap=palette)
    add_colour_bar(ax, artist, plane.values, axis_label(plane))
    return ax


@fill_docstring
@refusing_unknown_options
def panel(maps: xr.Dataset, *, columns: int | None = None, figure: Figure | None = None) -> Figure:
    """Draw every field of one slab side by side, each as `cl.plot.image` would.

    Several suites or volumes get a row each. Lazy fields are computed now, all together.

    Parameters
    ----------
    maps
        The fields of one slab or plane, such as a result of `Lake.maps` at one axis and slab.
    columns
        The number of panels across. By default up to three fields make one row, and more make
        about a square.
    {plots.FIGURE}

    Returns
    -------
    matplotlib.figure.Figure
        The figure, with a panel for each field.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0)
    >>> maps = box.maps(["Mgas", "T"], 32, 1, kernel="cic").sel(axis="z")
    >>> [ax.get_title() for ax in cl.plot.panel(maps).axes]
    ['Mgas', 'T']
    """
    parts = named_parts([maps]) if isinstance(maps, xr.Dataset) else [NamedPart(maps, "", "-")]
    planes = [_compute_plane(part.values, xr.Dataset) for part in parts]
    count = len(planes[0])
    if not count:
        raise UsageError("There are no fields to draw.")
    if columns is None:
        columns = squarish_columns(count * len(parts)) if 1 in (count, len(parts)) else count
    title = box_title(planes[0]) if len(parts) == 1 else None
    figure = add_panels(figure, count * len(parts), columns, title)
    axes = iter(figure.axes)
    for part, fields in zip(parts, planes, strict=True):
        box = "" if len(parts) == 1 else f"\n{part.label(box_title(fields))}"
        for name, plane in fields.items():
            image(plane, ax=next(axes)).set_title(escape_mathtext(name) + box)
    return figure


@fill_docstring
@refusing_unknown_options
def composite(
    maps: xr.Dataset, *, density: Limits = None, temperature: Limits = None, ax: Axes | None = None
) -> Axes:
    """Draw one slab with its gas density as brightness and its temperature as hue, beside a key.

    Both scales are logarithmic. Lazy maps are computed now.

    Parameters
    ----------
    maps
        The fields `Mgas` and `T` of one slab or plane.
    density
        The values (low, high) of `Mgas`, in its own units, that are black and brightest. By default
        they leave out the most extreme pixels; set both kinds of limits to compare pictures.
    temperature
        The temperatures (low, high) in K that are blue and yellow. By default they leave out the
        most extreme pixels.
    {plots.AX}

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn in, over the box's own coordinates in comoving Mpc/h.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0)
    >>> maps = box.maps(["Mgas", "T"], 32, 1, kernel="cic").sel(axis="z")
    >>> cl.plot.composite(maps, temperature=(1e4, 1e7)).figure.savefig("gas.png")
    """
    if not isinstance(maps, xr.Dataset) or not set(_COMPOSITE_FIELDS) <= set(maps):
        fields = " and ".join(_COMPOSITE_FIELDS)
        raise UsageError(f"A composite needs a Dataset with the fields {fields}.")
    density_map, temperature_map = _compute_plane(maps[_COMPOSITE_FIELDS], xr.Dataset).values()
    if signed := [str(plane.name) for plane in (density_map, temperature_map) if (plane < 0).any()]:
        raise UsageError(
            f"{signed[0]} has negative values, which a composite's logarithmic scales cannot show. "
            "Draw it with cl.plot.image."
        )
    density_norm = colour_norm(density_map.values, "log", density)
    temperature_norm = colour_norm(temperature_map.values, "log", temperature)
    ax = axes_or_new(ax)
    brightness = _scale_to_unit_range(density_map, density_norm)
    hue = _scale_to_unit_range(temperature_map, temperature_norm)
    _draw_pixels(ax, density_map, _blend(brightness, hue))

    key, edges = ax.inset_axes((1.1, 0, 0.22, 1)), np.linspace(0, 1, _KEY_STEPS + 1)
    centres = (edges[1:] + edges[:-1]) / 2
    colours = _blend(*np.meshgrid(centres, centres))
    x_edges, y_edges = density_norm.inverse(edges), temperature_norm.inverse(edges)
    key.pcolormesh(x_edges, y_edges, colours, rasterized=True)
    key.set(xscale="log", yscale="log", ylabel=axis_label(temperature_map))
    key.set_xlabel(wrap_before_units(axis_label(density_map)), fontsize="small")
    key.tick_params(which="minor", labelbottom=False, bottom=False)
    key.tick_params(axis="x", labelsize="x-small")
    key.yaxis.tick_right()
    key.yaxis.set_label_position("right")
    return ax


def _scale_to_unit_range(plane: xr.DataArray, norm: Normalize) -> np.ndarray:
    """Return each pixel's position from 0 to 1 between the limits of `norm`; 0 if it is NaN."""
    return np.nan_to_num(np.ma.filled(norm(with_zeros_lowest(plane.values, norm)), 0)).clip(0, 1)


def _blend(brightness: np.ndarray, hue: np.ndarray) -> np.ndarray:
    """Return RGB colours over (..., 3) for arrays of brightness and hue that run from 0 to 1."""
    light = brightness[..., None]
    colour = _TEMPERATURE_HUES(hue)[..., :3] * np.minimum(light / _FULL_COLOUR, 1)
    whiteness = 0.75 * np.maximum(light - _FULL_COLOUR, 0) / (1 - _FULL_COLOUR)
    return colour + (1 - colour) * whiteness


def _compute_plane(data: Any, expected_type: Any) -> Any:
    """Return `data` computed, with only its two image dimensions, in the order (across, up).

    If it is not of the expected xarray type or holds several planes, a UsageError is raised before
    anything is read.
    """
    if not isinstance(data, expected_type):
        is_array = expected_type is xr.DataArray
        expected = 'one field, such as maps["Mgas"]' if is_array else "a Dataset of maps"
        raise UsageError(f"This draws {expected}, not a {type(data).__name__}.")
    if isinstance(data, xr.Dataset) and len(data):
        # The centre and rotation of a stamp have dimensions that no field has.
        data = data.drop_dims(set(data.dims).difference(*(field.dims for field in data.values())))
    dims = [dim for dim in ("u", "v", *_BOX_AXES) if dim in data.dims]
    sizes = data.sizes
    if len(dims) != 2:
        raise UsageError(f"A picture is over (u, v) or two of x, y and z, not ({listing(sizes)}).")
    other_dims = [dim for dim in sizes if dim not in dims]
    if extra := [f"{dim} ({sizes[dim]})" for dim in other_dims if sizes[dim] != 1]:
        raise UsageError(
            f"A picture shows one map, but there are several along {listing(extra)}. "
            "Choose one with sel."
        )
    return data.isel(dict.fromkeys(other_dims, 0)).transpose(*dims).compute()


def _name_and_extent(plane: xr.DataArray, number: int) -> tuple[str, tuple[float, float]]:
    """Return (name, (low edge, high edge)) of a plane's dimension `number`, which is 0 or 1.

    If the map records its line of sight and centre, u and v become the box's own x, y or z, and the
    edges are positions in the box.
    """
    name, attrs, offset = str(plane.dims[number]), plane.attrs, 0.0
    centres, width = plane[name].values, attrs.get("width_Mpc_h", 1.0)
    pixel = centres[1] - centres[0] if len(centres) > 1 else width / attrs.get("pixels", 1)
    if name not in _BOX_AXES and "axis" in plane.coords and "center_Mpc_h" in attrs:
        axis = (_BOX_AXES.index(plane["axis"].item()) + 1 + number) % 3
        name, offset = _BOX_AXES[axis], attrs["center_Mpc_h"][axis] - width / 2
    return name, (offset + centres[0] - pixel / 2, offset + centres[-1] + pixel / 2)


def _draw_pixels(ax: Axes, plane: xr.DataArray, pixels: np.ndarray, **style: Any) -> AxesImage:
    """Draw `pixels`, indexed as (across, up), with the extent, axis labels and title of `plane`.

    Returns the image. `style` is passed to `imshow`.
    """
    (x_name, x_extent), (y_name, y_extent) = _name_and_extent(plane, 0), _name_and_extent(plane, 1)
    extent = (*x_extent, *y_extent)
    artist = ax.imshow(pixels.swapaxes(0, 1), origin="lower", extent=extent, **style)
    units = typeset_units(plane[plane.dims[0]].attrs.get("units", "cMpc/h"))
    ax.set(xlabel=f"${x_name}$ [{units}]", ylabel=f"${y_name}$ [{units}]")
    ax.set_title(box_title(plane), fontsize="medium")
    return artist
