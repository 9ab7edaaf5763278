"""A phase diagram with a colour bar."""

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Colormap

from camels_lake.errors import UsageError, check_choice
from camels_lake.plot.figures import axes_or_new
from camels_lake.plot.labels import axis_label
from camels_lake.plot.maps import colour_bar
from camels_lake.plot.planes import title_of
from camels_lake.plot.scales import Limits, Scale, norm_for

_MARGIN = 0.05  # of the filled bins, on each side


def phase_diagram(
    diagram: xr.DataArray,
    *,
    scale: Scale = "auto",
    limits: Limits = None,
    cmap: str | Colormap = "viridis",
    ax: Axes | None = None,
) -> Axes:
    """One result of `stats.phase_diagram`, framed around its filled bins. Empty bins are blank.

    `scale` and `limits` are those of the colours, as for `image`.
    """
    dims = getattr(diagram, "dims", ())
    binned = [d for d in dims if {f"{d}_low", f"{d}_high"} <= set(diagram.coords)]
    if not isinstance(diagram, xr.DataArray) or len(binned) != 2:
        raise UsageError(f"A phase diagram is over the bins of two fields, not over {tuple(dims)}.")
    others = [dim for dim in dims if dim not in binned]
    if several := [dim for dim in others if diagram.sizes[dim] != 1]:
        raise UsageError(
            f"One phase diagram can be drawn, but this has {diagram.sizes[several[0]]} along "
            f"{several[0]}. Choose one with sel, or take a mean."
        )
    if not isinstance(cmap, Colormap):
        check_choice("colour map", cmap, colormaps)
    diagram = diagram.squeeze(others).compute()
    filled = np.isfinite(diagram.values) & (diagram.values != 0)
    norm = norm_for(diagram.values[filled], scale, limits)
    edges = [np.append(diagram[f"{d}_low"], diagram[f"{d}_high"][-1]) for d in binned]
    ax = axes_or_new(ax)
    shown = np.ma.masked_where(~filled, diagram.values).T
    drawn = ax.pcolormesh(*edges, shown, norm=norm, cmap=cmap, rasterized=True)
    for number, (axis, dim) in enumerate(zip("xy", binned, strict=True)):
        ax.set(**{f"{axis}scale": diagram[dim].attrs.get("scale", "linear")})
        frame = _frame(edges[number], filled.any(axis=1 - number))
        ax.set(**{f"{axis}label": axis_label(diagram[dim]), f"{axis}lim": frame})
    ax.set_title(title_of(diagram))
    colour_bar(ax, drawn, diagram.values[filled], axis_label(diagram))
    return ax


def _frame(edges: np.ndarray, filled: np.ndarray) -> tuple[float, float]:
    first, stop = int(filled.argmax()), len(filled) - int(filled[::-1].argmax())
    margin = 1 + int(_MARGIN * (stop - first))
    return edges[max(first - margin, 0)], edges[min(stop + margin, len(filled))]
