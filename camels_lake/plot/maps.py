"""Maps with a colour bar."""

import math
from typing import Any, Literal

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure

from camels_lake.errors import UsageError, check_choice, check_count
from camels_lake.plot.figures import UNKNOWN_COLOUR, axes_or_new, laid_out
from camels_lake.plot.labels import axis_label, escape_mathtext
from camels_lake.plot.planes import one_plane, show, title_of
from camels_lake.plot.scales import Limits, Scale, norm_for, with_zeros_lowest

_ENDS: tuple[Literal["neither", "min", "max", "both"], ...] = ("neither", "min", "max", "both")


def image(
    field: xr.DataArray,
    *,
    scale: Scale = "auto",
    limits: Limits = None,
    cmap: str | Colormap | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One map, or one plane of a grid, over the box's own coordinates in comoving Mpc/h.

    By default a wide range of positive values is logarithmic, a field of both signs diverges from
    zero, and `limits` leave out the most extreme pixels. NaN is grey, and zero the lowest colour.
    A lazy `field` is computed now.
    """
    plane = one_plane(field, xr.DataArray)
    norm = norm_for(plane.values, scale, limits)
    low, high = norm.inverse(0.0), norm.inverse(1.0)
    cmap = cmap or ("RdBu_r" if math.isclose(low, -high) else "magma")
    if not isinstance(cmap, Colormap):
        check_choice("colour map", cmap, colormaps)
    palette = colormaps.get_cmap(cmap).with_extremes(bad=UNKNOWN_COLOUR)
    ax = axes_or_new(ax)
    drawn = show(ax, plane, with_zeros_lowest(plane.values, norm), norm=norm, cmap=palette)
    colour_bar(ax, drawn, plane.values, axis_label(plane))
    return ax


def colour_bar(ax: Axes, drawn: ScalarMappable, values: np.ndarray, label: str) -> None:
    """Pointed at each end that some values pass."""
    scale: Any = drawn.norm
    low, high = scale.inverse(0.0), scale.inverse(1.0)
    beyond = _ENDS[int((values < low).any()) + 2 * int((values > high).any())]
    beside = ax.inset_axes((1.03, 0, 0.045, 1))
    ax.figure.colorbar(drawn, cax=beside, label=label, extend=beyond)


def panel(maps: xr.Dataset, *, columns: int | None = None, figure: Figure | None = None) -> Figure:
    """Every field of one slab side by side, all computed together. `figure` must be empty."""
    planes = one_plane(maps, xr.Dataset)
    count = len(planes)
    if not count:
        raise UsageError("There are no fields to draw.")
    if columns is None:
        columns = count if count <= 3 else math.ceil(math.sqrt(count))
    check_count("columns", columns, 1)
    figure = laid_out(figure, columns, math.ceil(count / columns), title_of(planes))
    for ax in figure.axes[count:]:
        ax.remove()
    for ax, (name, plane) in zip(figure.axes, planes.items(), strict=True):
        image(plane, ax=ax).set_title(escape_mathtext(name))
    return figure


_FIELDS = ["Mgas", "T"]

_HUES = LinearSegmentedColormap.from_list(
    "cold to hot", ["#2f7bff", "#7d6bff", "#e0489c", "#ff5a2a", "#ffc02e"]
)
_FULL_COLOUR = 0.62  # the brightness above which colours fade towards white
_KEY_STEPS = 64


def composite(
    maps: xr.Dataset, *, density: Limits = None, temperature: Limits = None, ax: Axes | None = None
) -> Axes:
    """One slab with brightness from `Mgas` and hue from `T`, both logarithmic, and their key.

    `density` and `temperature` are (low, high) limits. Set both to compare pictures.
    """
    if not isinstance(maps, xr.Dataset) or not set(_FIELDS) <= set(maps):
        raise UsageError(f"A composite needs a Dataset with the fields {' and '.join(_FIELDS)}.")
    gas, heat = one_plane(maps[_FIELDS], xr.Dataset).values()
    bright, hot = norm_for(gas.values, "log", density), norm_for(heat.values, "log", temperature)
    ax = axes_or_new(ax)
    show(ax, gas, _blend(_shares(gas, bright), _shares(heat, hot)))

    key, edges = ax.inset_axes((1.1, 0, 0.22, 1)), np.linspace(0, 1, _KEY_STEPS + 1)
    middles = (edges[1:] + edges[:-1]) / 2
    colours = _blend(*np.meshgrid(middles, middles))
    key.pcolormesh(bright.inverse(edges), hot.inverse(edges), colours, rasterized=True)
    key.set(xscale="log", yscale="log", ylabel=axis_label(heat))
    key.set_xlabel(axis_label(gas).replace(" [", "\n["), fontsize="small")
    key.tick_params(which="minor", labelbottom=False, bottom=False)
    key.tick_params(axis="x", labelsize="x-small")
    key.yaxis.tick_right()
    key.yaxis.set_label_position("right")
    return ax


def _shares(plane: xr.DataArray, norm: Normalize) -> np.ndarray:
    return np.nan_to_num(np.ma.filled(norm(with_zeros_lowest(plane.values, norm)), 0)).clip(0, 1)


def _blend(brightness: np.ndarray, hue: np.ndarray) -> np.ndarray:
    light = brightness[..., None]
    colour = _HUES(hue)[..., :3] * np.minimum(light / _FULL_COLOUR, 1)
    whiteness = 0.75 * np.maximum(light - _FULL_COLOUR, 0) / (1 - _FULL_COLOUR)
    return colour + (1 - colour) * whiteness
