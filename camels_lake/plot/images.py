"""Maps with a colour bar."""

import math
from typing import Any, Literal

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap
from matplotlib.figure import Figure

from camels_lake.errors import UsageError, check_choice, check_count
from camels_lake.plot.figures import UNKNOWN_COLOUR, as_text, axes_or_new, label_of, laid_out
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
    colour_bar(ax, drawn, plane.values, label_of(plane))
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
        image(plane, ax=ax).set_title(as_text(name))
    return figure
