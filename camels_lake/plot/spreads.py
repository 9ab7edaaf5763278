"""Medians over runs, with the bands around them."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from camels_lake.errors import UsageError
from camels_lake.plot.figures import axes_or_new, label_of

_LINES = ("-", "--", ":", "-.")


def bands(
    *summaries: xr.DataArray | xr.Dataset,
    names: Sequence[str] | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each set's median and band, from one or more results of `cl.ensemble.bands`.

    Of a relation, `value` is drawn. `names` tell the results apart in the legend, where suites
    and volumes do not. `label` replaces that of the vertical axis. An axis is logarithmic if its
    values span more than a factor of ten and none is negative.
    """
    curves = [_curves(summary) for summary in summaries or [None]]
    if names is not None and (isinstance(names, str) or len(names) != len(curves)):
        raise UsageError(f"names lists one name for each of {len(curves)} results, not {names!r}.")
    axes = [curve[curve.dims[-1]] for curve in curves]
    kinds = {
        (x.name, x.attrs.get("units"), c.attrs.get("units"))
        for x, c in zip(axes, curves, strict=True)
    }
    if len(kinds) > 1:
        raise UsageError(f"These results differ in their bins' kind or their units: {kinds}.")
    ax, logarithmic = axes_or_new(ax), _is_wide([curve.values[:, 1] for curve in curves])
    for number, (curve, x) in enumerate(zip(curves, axes, strict=True)):
        name = names[number] if names else _distinction(curve, curves)
        for set_name, (lower, median, upper) in zip(curve["set"].values, curve.values, strict=True):
            words = ", ".join(filter(None, [name, str(set_name)]))
            shown = np.where(logarithmic & (median == 0), np.nan, median)
            [line] = ax.plot(x, shown, _LINES[number % len(_LINES)], label=words)
            ax.fill_between(x, lower, upper, color=line.get_color(), alpha=0.25, linewidth=0)
    if _is_wide([x.values for x in axes]) and min(x.min() for x in axes) > 0:
        ax.set_xscale("log")
    if logarithmic:
        ax.set_yscale("log")
    ax.set(xlabel=label_of(axes[0]), ylabel=label or label_of(curves[0]))
    ax.legend(frameon=False)
    return ax


def _curves(summary: object) -> xr.DataArray:
    """Over (set, band, the horizontal axis), computed."""
    if isinstance(summary, xr.Dataset) and "value" in summary:
        summary = summary["value"].assign_attrs(summary.attrs | summary["value"].attrs)
    if not isinstance(summary, xr.DataArray) or not {"set", "band"} <= set(summary.coords):
        raise UsageError("Draw one variable of a result of cl.ensemble.bands(...).")
    summary = summary if "set" in summary.dims else summary.expand_dims("set")
    if summary.ndim != 3 or summary.sizes.get("band") != 3:
        raise UsageError(
            f"Bands along one dimension can be drawn, not over {summary.dims}. Choose with sel."
        )
    if "beyond_nyquist" in summary.coords:
        summary = summary.isel(k=~summary.beyond_nyquist.values)
    return summary.transpose("set", "band", ...).compute()


def _distinction(curve: xr.DataArray, curves: list[xr.DataArray]) -> str:
    differing = (w for w in ("suite", "volume") if len({c.attrs.get(w) for c in curves}) > 1)
    return " ".join(curve.attrs.get(word, "") for word in differing)


def _is_wide(arrays: list[np.ndarray]) -> bool:
    values = np.concatenate([array.ravel() for array in arrays])
    positive = values[values > 0]
    return bool(positive.size and not (values < 0).any() and positive.max() > 10 * positive.min())
