"""Plots of radial profiles, as medians and percentile bands over halos."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, refusing_unknown_options
from camels_lake.plot.figures import add_panels
from camels_lake.plot.labels import axis_label, wrap_before_units
from camels_lake.plot.legends import NamedPart, named_parts
from camels_lake.plot.scales import set_y_scale
from camels_lake.stats.arrays import nan_percentiles

_PERCENTILES = (16, 50, 84)
_MAX_COLUMNS = 3
_MAX_RANGE = 1e12  # the greatest ratio of medians that a logarithmic axis shows
_MARGIN = 5  # the factor by which that axis extends beyond them

# The values of one quantity over (row, r), by the index of the part that they are from.
ProfilesByTable = dict[int, xr.DataArray]


@fill_docstring
@refusing_unknown_options
def profiles(
    *tables: xr.Dataset, names: Sequence[str] | None = None, figure: Figure | None = None
) -> Figure:
    """Draw the median radial profile of halos and its 16th to 84th percentiles, for each quantity.

    Each suite and volume gets its own curve. Lazy tables are computed now.

    Parameters
    ----------
    *tables
        One or more results of `cl.stats.profiles`, over (row, r). Several are drawn over one
        another, and must have the same units.
    names
        A name for each table in the legend, which may contain mathtext. By default the legend
        counts the halos, and names the suites and volumes where those differ.
    {plots.FIGURE}

    Returns
    -------
    matplotlib.figure.Figure
        The figure, with a panel for each quantity.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0)
    >>> table = box.apply(cl.stats.profiles, fields=["density", "temperature"])
    >>> len(cl.plot.profiles(table, names=["CV_0"]).axes)
    2
    """
    if not tables or not all(
        isinstance(table, xr.Dataset) and {"row", "r"} <= set(table.dims) for table in tables
    ):
        raise UsageError("Draw one or more results of cl.stats.profiles, over (row, r).")
    parts = named_parts(tables, names)
    quantities: dict[str, ProfilesByTable] = {}
    for number, part in enumerate(parts):
        for name, profile in part.values.compute().items():
            if set(profile.dims) == {"row", "r"}:
                quantities.setdefault(str(name), {})[number] = profile
    for name, by_table in quantities.items():
        units = {(p.r.attrs.get("units"), p.attrs.get("units")) for p in by_table.values()}
        if len(units) > 1:
            raise UsageError(f"These tables differ in the units of r or of {name}: {units}.")
    figure = add_panels(figure, len(quantities), min(len(quantities), _MAX_COLUMNS))
    for ax, by_table in zip(figure.axes, quantities.values(), strict=True):
        _draw_quantity(ax, by_table, parts)
    if figure.axes[0].lines:
        figure.axes[0].legend(frameon=False)
    return figure


def _draw_quantity(ax: Axes, by_table: ProfilesByTable, parts: list[NamedPart]) -> None:
    """Draw each table's median and 16th to 84th percentiles over halos, and label the axes.

    Tables without rows are skipped. The vertical axis is logarithmic if some median is positive and
    none is negative, and so on both sides of zero if a band reaches below it.
    """
    all_medians = [np.empty(0)]
    for number, profile in by_table.items():
        count = profile.sizes["row"]
        if not count:
            continue
        lower, median, upper = nan_percentiles(profile.transpose("r", "row").values, _PERCENTILES).T
        all_medians.append(median)
        label = parts[number].label(f"{count:,} halos")
        ax.plot(profile.r, median, f"C{number}", label=label)
        ax.fill_between(profile.r, lower, upper, color=f"C{number}", alpha=0.25, linewidth=0)
    medians = np.concatenate(all_medians)
    if (medians > 0).any() and not (medians < 0).any():
        set_y_scale(ax, True, medians)
    if ax.get_yscale() == "log":
        # X-rays from cold gas alone are fainter by dozens of decades, and would flatten the rest.
        visible = medians[medians > np.nanmax(medians) / _MAX_RANGE]
        ax.set_ylim(visible.min() / _MARGIN, visible.max() * _MARGIN)
    ax.set(xscale=profile.r.attrs.get("scale", "log"), xlabel=axis_label(profile.r))
    ax.set_ylabel(wrap_before_units(axis_label(profile)))
