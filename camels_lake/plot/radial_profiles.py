"""Radial profiles, as medians and bands over halos."""

import math
from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from camels_lake.errors import UsageError
from camels_lake.plot.figures import laid_out
from camels_lake.plot.labels import axis_label, check_names
from camels_lake.stats.arrays import nan_percentiles

_RANKS = (16, 50, 84)
_MOST_COLUMNS = 3
_DEEPEST, _ROOM = 1e12, 5  # factors: the range of medians that is shown, and the space around it


def profiles(
    *tables: xr.Dataset, names: Sequence[str] | None = None, figure: Figure | None = None
) -> Figure:
    """A panel for each profile of `cl.stats.profiles`: the median and 16th to 84th percentiles.

    Several tables are drawn over one another, and `names` label them. `figure` must be empty.
    """
    if not tables or not all(
        isinstance(t, xr.Dataset) and {"row", "r"} <= set(t.dims) for t in tables
    ):
        raise UsageError("Draw one or more results of cl.stats.profiles, over (row, r).")
    check_names(names, len(tables))
    panels: dict[str, list[tuple[int, xr.DataArray]]] = {}
    for number, table in enumerate(tables):
        for name, profile in table.compute().items():
            if set(profile.dims) == {"row", "r"}:
                panels.setdefault(str(name), []).append((number, profile))
    for name, drawn in panels.items():
        if len(units := {(p.r.attrs.get("units"), p.attrs.get("units")) for _, p in drawn}) > 1:
            raise UsageError(f"These tables differ in the units of r or of {name}: {units}.")
    columns = min(len(panels), _MOST_COLUMNS)
    figure = laid_out(figure, columns, math.ceil(len(panels) / columns))
    for ax in figure.axes[len(panels) :]:
        ax.remove()
    for ax, drawn in zip(figure.axes, panels.values(), strict=True):
        medians = [np.empty(0)]
        for number, profile in drawn:
            if not (count := profile.sizes["row"]):
                continue
            lower, median, upper = nan_percentiles(profile.transpose("r", "row").values, _RANKS).T
            medians.append(median)
            label = f"{names[number]}, " if names else ""
            ax.plot(profile.r, median, f"C{number}", label=f"{label}{count:,} halos")
            ax.fill_between(profile.r, lower, upper, color=f"C{number}", alpha=0.25, linewidth=0)
        values = np.concatenate(medians)
        if (values > 0).any() and not (values < 0).any():
            ax.set_yscale("log", nonpositive="clip")
            # X-rays from cold gas alone are fainter by dozens of decades.
            shown = values[values > np.nanmax(values) / _DEEPEST]
            ax.set_ylim(shown.min() / _ROOM, shown.max() * _ROOM)
        ax.set(xscale=profile.r.attrs.get("scale", "log"), xlabel=axis_label(profile.r))
        ax.set_ylabel(axis_label(profile).replace(" [", "\n["))
    if figure.axes[0].lines:
        figure.axes[0].legend(frameon=False)
    return figure
