"""Plots of phase diagrams, which are two-dimensional histograms of the gas."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import Colormap

from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, refusing_unknown_options
from camels_lake.plot.figures import axes_or_new
from camels_lake.plot.labels import axis_label, box_title
from camels_lake.plot.scales import (
    Limits,
    Scale,
    add_colour_bar,
    check_colour_map,
    colour_norm,
    with_zeros_lowest,
)
from camels_lake.query.selections.selection_list import LIST_DIMS

_MARGIN = 0.05  # on each side, as a fraction of the range of filled bins


@fill_docstring
@refusing_unknown_options
def phase_diagram(
    diagram: xr.DataArray,
    *,
    scale: Scale = "auto",
    limits: Limits = None,
    cmap: str | Colormap = "viridis",
    ax: Axes | None = None,
) -> Axes:
    """Draw one phase diagram with a colour bar, framed around its filled bins.

    Empty bins are left blank. A lazy diagram is computed now.

    Parameters
    ----------
    diagram
        A result of `cl.stats.phase_diagram`, over the bins of two fields. Other dimensions must
        have length 1.
    {plots.COLOUR_SCALE}
    cmap
        The colour map or its name.
    {plots.AX}

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn in.

    Examples
    --------
    >>> diagram = cl.open_lake("demo/lake").sel(run="CV_0", z=0).apply(cl.stats.phase_diagram)
    >>> cl.plot.phase_diagram(diagram).get_title()
    'CV_0, redshift 0.00'
    """
    dims = getattr(diagram, "dims", ())
    bin_dims = [dim for dim in dims if {f"{dim}_low", f"{dim}_high"} <= set(diagram.coords)]
    if not isinstance(diagram, xr.DataArray) or len(bin_dims) != 2:
        raise UsageError(f"A phase diagram is over the bins of two fields, not over {tuple(dims)}.")
    other_dims = [dim for dim in dims if dim not in bin_dims]
    if extra := [dim for dim in other_dims if diagram.sizes[dim] != 1]:
        advice = "" if extra[0] in LIST_DIMS else ", or take a mean"
        raise UsageError(
            f"One phase diagram can be drawn, but this has {diagram.sizes[extra[0]]} along "
            f"{extra[0]}. Choose one with sel{advice}."
        )
    check_colour_map(cmap)
    diagram = diagram.squeeze(other_dims).compute()
    filled = np.isfinite(diagram.values) & (diagram.values != 0)
    norm = colour_norm(diagram.values[filled], scale, limits)
    edges = [np.append(diagram[f"{dim}_low"], diagram[f"{dim}_high"][-1]) for dim in bin_dims]
    ax = axes_or_new(ax)
    cells = np.ma.masked_where(~filled, with_zeros_lowest(diagram.values, norm)).T
    artist = ax.pcolormesh(*edges, cells, norm=norm, cmap=cmap, rasterized=True)
    for number, (axis, dim) in enumerate(zip("xy", bin_dims, strict=True)):
        ax.set(**{f"{axis}scale": diagram[dim].attrs.get("scale", "linear")})
        frame = _limits_around_filled(edges[number], filled.any(axis=1 - number))
        ax.set(**{f"{axis}label": axis_label(diagram[dim]), f"{axis}lim": frame})
    ax.set_title(box_title(diagram))
    add_colour_bar(ax, artist, diagram.values[filled], axis_label(diagram))
    return ax


def _limits_around_filled(edges: np.ndarray, filled: np.ndarray) -> tuple[float, float]:
    """Return the two bin `edges` that enclose all `filled` bins of an axis, with a small margin."""
    first, stop = int(filled.argmax()), len(filled) - int(filled[::-1].argmax())
    margin = 1 + int(_MARGIN * (stop - first))
    return edges[max(first - margin, 0)], edges[min(stop + margin, len(filled))]
