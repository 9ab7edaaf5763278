"""Plots of inferred parameters against their true values."""

import math

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, refusing_unknown_options
from camels_lake.plot.figures import add_panels, squarish_columns

_MAX_POINTS = 200
_PANEL_INCHES = 3.8


@fill_docstring
@refusing_unknown_options
def predictions(
    result: xr.Dataset, *, title: str | None = None, figure: Figure | None = None
) -> Figure:
    """Draw a model's predictions against the truth, with their 68% intervals, for each parameter.

    Of more than 200 samples, 200 evenly spaced ones are drawn. Each panel's title gives the RMSE
    of all samples, beside that of always guessing the prior's mean. This reads no data.

    Parameters
    ----------
    result
        The result of `cl.learn.Model.predict`, or the `predictions` of a `cl.learn.Evaluation`.
    title
        A title above all the panels, which is drawn literally. By default there is none.
    {plots.FIGURE}

    Returns
    -------
    matplotlib.figure.Figure
        The figure, with a panel for each parameter.

    Examples
    --------
    This uses a stand-in for a model's result, so that it runs without PyTorch.

    >>> truth = xr.DataArray([[0.2], [0.4]], dims=("sample", "parameter"))
    >>> result = xr.Dataset(
    ...     {"truth": truth, "mean": truth + 0.01, "low": truth - 0.03, "high": truth + 0.05},
    ...     {"symbol": "Omega", "logarithmic": False, "prior_mean": 0.3},
    ... )
    >>> cl.plot.predictions(result).axes[0].get_title()
    "RMSE 0.01; prior's mean 0.1"
    """
    if not isinstance(result, xr.Dataset) or "prior_mean" not in result:
        raise UsageError("This takes a model's `predict(data)`, or `test().predictions`.")
    count = result.sizes["parameter"]
    columns = squarish_columns(count)
    rows = math.ceil(count / columns)
    figure = add_panels(figure, count, columns)
    figure.set_size_inches(_PANEL_INCHES * max(columns, 1.6), _PANEL_INCHES * rows + 0.6)
    for number, ax in enumerate(figure.axes):
        _draw_parameter(result.isel(parameter=number), ax)
    figure.axes[0].legend(loc="lower right", fontsize="small")
    if title:
        figure.suptitle(title, parse_math=False, wrap=True)
    return figure


def _draw_parameter(result: xr.Dataset, ax: Axes) -> None:
    """Draw the predictions of one parameter, over `sample`, against its true values.

    At most 200 samples are drawn with their intervals, along with lines for the truth and the
    prior's mean. The title gives the RMSE of all samples, beside that of the prior's mean.
    """
    count, prior_mean = result.sizes["sample"], float(result.prior_mean)
    drawn = result.isel(sample=np.linspace(0, count - 1, min(count, _MAX_POINTS), dtype=int))
    ax.vlines(drawn.truth, drawn.low, drawn.high, color="C0", alpha=0.3, linewidth=0.8)
    ax.plot(drawn.truth, drawn["mean"], ".", color="C0", markersize=4)
    ends = [float(result.truth.min()), float(result.truth.max())]
    # If the truth is the same in all samples, its line has no length and needs a marker.
    ax.plot(ends, ends, "k_-" if ends[0] == ends[1] else "k-", linewidth=1, label="truth")
    ax.axhline(prior_mean, color="C1", linestyle="--", linewidth=1, label="prior's mean")
    if result.logarithmic and min(ax.dataLim.x0, ax.dataLim.y0) > 0:
        ax.set(xscale="log", yscale="log")
        ticks_in_decade = (1,) if ends[1] > 50 * ends[0] else (1, 2, 5)
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_locator(LogLocator(subs=ticks_in_decade))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())
    rmse = math.sqrt(((result.truth - result["mean"]) ** 2).mean())
    prior_rmse = math.sqrt(((result.truth - prior_mean) ** 2).mean())
    symbol = result.symbol.item()
    ax.set(xlabel=f"true ${symbol}$", ylabel=f"inferred ${symbol}$")
    ax.set_title(f"RMSE {rmse:.3g}; prior's mean {prior_rmse:.3g}", fontsize="medium")
