"""Plots of a bispectrum over the shapes of its triangles."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import Colormap

from camels_lake.docstrings import fill_docstring
from camels_lake.errors import (
    UsageError,
    check_units,
    is_positive,
    refusing_unknown_options,
    short_repr,
)
from camels_lake.plot.figures import UNKNOWN_COLOUR, axes_or_new
from camels_lake.plot.labels import axis_label
from camels_lake.plot.scales import Limits, Scale, add_colour_bar, check_colour_map, colour_norm

_EDGES = [f"k{side}_{end}" for side in "321" for end in ("low", "high")]


@fill_docstring
@refusing_unknown_options
def triangles(
    values: xr.DataArray,
    *,
    k1: float | None = None,
    scale: Scale = "auto",
    limits: Limits = None,
    cmap: str | Colormap = "viridis",
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a bispectrum over k3 / k1 and k2 / k1, for all triangles of one longest side k1.

    Squeezed triangles are at the upper left, equilateral ones at the upper right, and folded ones
    at the bottom. Each cell spans the edges of its shells. A lazy result is computed now.

    Parameters
    ----------
    values
        ``B`` or ``Q`` of `cl.stats.bispectrum`, or a ratio or summary of them, over `triangle`
        alone.
    k1
        A wavenumber in comoving h/Mpc, whose shell is the longest side. By default it is the last.
    {plots.COLOUR_SCALE}
    cmap
        A Matplotlib colour map, or its name.
    label
        The label of the colour bar, which may contain mathtext. By default it is made from the
        result's `long_name` and `units`.
    {plots.AX}

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn in.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> cl.plot.triangles(cl.stats.bispectrum(box, mesh=32).Q).get_xlabel()
    '$k_3 / k_1$'
    """
    is_array = isinstance(values, xr.DataArray)
    if not is_array or values.dims != ("triangle",) or not set(_EDGES) <= set(values.coords):
        found = f"an array over {values.dims}" if is_array else f"a {type(values).__name__}"
        raise UsageError(
            f"Draw B or Q of all triangles of shells, over `triangle` alone, not {found}. Choose "
            "with sel, or average. `cl.plot.curve` draws B(k1, k2, mu) along one dimension."
        )
    check_colour_map(cmap)
    chosen = values.isel(triangle=_has_longest_side(values, k1)).compute()
    longest = float(chosen.k1[0])
    left, right, bottom, top = (chosen[name].values / longest for name in _EDGES[:4])
    corners = np.transpose([[left, right, right, left], [bottom, bottom, top, top]])
    norm = colour_norm(chosen.values, scale, limits)
    cells = PolyCollection(
        list(corners), array=chosen.values, cmap=cmap, norm=norm, edgecolor="face"
    )
    cells.set_cmap(cells.get_cmap().with_extremes(bad=UNKNOWN_COLOUR))
    ax = axes_or_new(ax)
    ax.add_collection(cells)
    ax.autoscale(tight=True)
    ax.set(xlabel="$k_3 / k_1$", ylabel="$k_2 / k_1$", title=f"$k_1$ = {longest:.3g} $h$/Mpc")
    add_colour_bar(ax, cells, chosen.values, label or axis_label(values))
    return ax


def _has_longest_side(values: xr.DataArray, k1: float | None) -> np.ndarray:
    """Return the mask of the triangles whose first shell contains `k1`, or else is the last."""
    low, high = values.k1_low.values, values.k1_high.values
    check_units("k1", k1, "h/Mpc")
    wanted = low.max(initial=0) if k1 is None else np.asarray(k1)[()]
    if k1 is None or is_positive(wanted):
        inside = (low <= wanted) & (wanted < high)
        if inside.any():
            return inside
    raise UsageError(
        f"No triangle has k1={short_repr(k1)} in its first shell. Those shells run from "
        f"{low.min(initial=np.inf):.4g} to {high.max(initial=0):.4g} h/Mpc."
    )
