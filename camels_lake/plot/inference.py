"""Inferred parameters against their true values."""

import math

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from camels_lake.errors import UsageError
from camels_lake.plot.figures import laid_out

_MOST_POINTS = 200
_PANEL_INCHES = 3.8


def predictions(
    result: xr.Dataset, *, title: str | None = None, figure: Figure | None = None
) -> Figure:
    """A panel for each parameter of a model's predictions, with their 68% intervals.

    Of more than 200 samples, 200 evenly spaced ones are drawn. The RMSE is that of all.
    """
    if not isinstance(result, xr.Dataset) or "prior_mean" not in result:
        raise UsageError("This takes a model's `predict(data)`, or `test().predictions`.")
    count = result.sizes["parameter"]
    columns = count if count < 4 else math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    figure = laid_out(figure, columns, rows)
    figure.set_size_inches(_PANEL_INCHES * max(columns, 1.6), _PANEL_INCHES * rows + 0.6)
    for number, ax in enumerate(figure.axes):
        if number < count:
            _panel(result.isel(parameter=number), ax)
        else:
            ax.remove()
    figure.axes[0].legend(loc="lower right", fontsize="small")
    if title:
        figure.suptitle(title, parse_math=False, wrap=True)
    return figure


def _panel(one: xr.Dataset, ax: Axes) -> None:
    samples, prior = one.sizes["sample"], float(one.prior_mean)
    shown = one.isel(sample=np.linspace(0, samples - 1, min(samples, _MOST_POINTS), dtype=int))
    ax.vlines(shown.truth, shown.low, shown.high, color="C0", alpha=0.3, linewidth=0.8)
    ax.plot(shown.truth, shown["mean"], ".", color="C0", markersize=4)
    ends = [float(one.truth.min()), float(one.truth.max())]
    ax.plot(ends, ends, "k_-" if ends[0] == ends[1] else "k-", linewidth=1, label="truth")
    ax.axhline(prior, color="C1", linestyle="--", linewidth=1, label="prior's mean")
    if one.logarithmic:
        ax.set(xscale="log", yscale="log")
        steps = (1,) if ends[1] > 50 * ends[0] else (1, 2, 5)
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_locator(LogLocator(subs=steps))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())
    own, guess = (math.sqrt(((one.truth - value) ** 2).mean()) for value in (one["mean"], prior))
    symbol = one.symbol.item()
    ax.set(xlabel=f"true ${symbol}$", ylabel=f"inferred ${symbol}$")
    ax.set_title(f"RMSE {own:.3g}; prior's mean {guess:.3g}", fontsize="medium")
