"""Medians over runs, with the bands around them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from camels_lake.errors import UsageError, check_count
from camels_lake.plot.figures import axes_or_new
from camels_lake.plot.labels import axis_label, check_names, escape_mathtext
from camels_lake.plot.scales import is_wide
from camels_lake.schema.parameters import PARAMETERS

_LINES = ("-", "--", ":", "-.")
_LONGEST_LABEL = 55
_COUNTED = {"row": "halo", "run": "run"}


def bands(
    *summaries: xr.DataArray | xr.Dataset,
    names: Sequence[str] | None = None,
    label: str | None = None,
    log: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each set's median and band, from one or more results of `cl.ensemble.bands`.

    Of a relation, `value` is drawn. `names` tell the results apart in the legend, where suites
    and volumes do not. `label` replaces that of the vertical axis. An axis is logarithmic if its
    values span more than a factor of ten and none is negative; `log` decides for the vertical one.
    There, a bin whose median is zero is left out.
    """
    curves = [_curves(summary) for summary in summaries or [None]]
    check_names(names, len(curves))
    axes = [curve[curve.dims[-1]] for curve in curves]
    kinds = {
        (x.name, x.attrs.get("units"), c.attrs.get("units"))
        for x, c in zip(axes, curves, strict=True)
    }
    if len(kinds) > 1:
        raise UsageError(f"These results differ in their bins' kind or their units: {kinds}.")
    ax, medians = axes_or_new(ax), [curve.values[:, 1] for curve in curves]
    logarithmic = ax.get_yscale() == "log" or is_wide(*medians) if log is None else log
    for number, (sets, x) in enumerate(zip(curves, axes, strict=True)):
        name = names[number] if names else escape_mathtext(_distinction(sets, curves))
        for of_set in sets:
            lower, median, upper = np.where(logarithmic & (of_set[1] <= 0), np.nan, of_set)
            words = ", ".join(filter(None, [name, escape_mathtext(_sample(of_set))]))
            line = _line(ax, x, median, words, _LINES[number % len(_LINES)])
            shade: dict[str, Any] = {"color": line.get_color(), "alpha": 0.25}
            ax.fill_between(x, lower, upper, linewidth=0, **shade)
            if (alone := _alone(median)).any():
                ax.vlines(x[alone], lower[alone], upper[alone], linewidth=5, **shade)
    _scale_across(ax, axes)
    if logarithmic and any((median > 0).any() for median in medians):
        ax.set_yscale("log")
    ax.set(xlabel=axis_label(axes[0]), ylabel=label or _upright(curves[0]))
    ax.legend(frameon=False)
    return ax


def curve(
    values: xr.DataArray, *, name: str = "", label: str | None = None, ax: Axes | None = None
) -> Axes:
    """A result along one dimension, such as a cosmic variance, with `name` in the legend."""
    if not isinstance(values, xr.DataArray) or values.ndim != 1:
        raise UsageError("A curve is a DataArray along one dimension. Choose with sel.")
    values, ax = resolved(values).compute(), axes_or_new(ax)
    x = values[values.dims[0]]
    _line(ax, x, values.values, name)
    _scale_across(ax, [x])
    ax.set(xlabel=axis_label(x), ylabel=label or _upright(values))
    if name:
        ax.legend(frameon=False)
    return ax


def resolved(values: xr.DataArray) -> xr.DataArray:
    """Spectra end at the Nyquist frequency, and a history runs along redshift."""
    if "beyond_nyquist" in values.coords:
        values = values.isel(k=~values.beyond_nyquist.values)
    if "redshift" in values.coords and values.redshift.dims == ("snapshot",):
        values = values.swap_dims(snapshot="redshift")
    return values


def _line(ax: Axes, x: xr.DataArray, y: np.ndarray, label: str, style: str = "-") -> Line2D:
    """A value between gaps, which no line would show, is a dot."""
    alone = _alone(y)
    dots: dict[str, Any] = {"marker": "o", "markersize": 4, "markevery": alone.tolist()}
    return ax.plot(x, y, style, label=label, **dots if alone.any() else {})[0]


def _upright(values: xr.DataArray) -> str:
    """A label that fits along the vertical axis."""
    label = axis_label(values)
    return label.replace(" [", "\n[") if len(label) > _LONGEST_LABEL else label


def _alone(y: np.ndarray) -> np.ndarray:
    known = np.pad(np.isfinite(y), 1)
    return known[1:-1] & ~known[:-2] & ~known[2:]


def _sample(of_set: xr.DataArray) -> str:
    counts = [
        (int(of_set[f"n_{what}s"]), what) for what in _COUNTED if f"n_{what}s" in of_set.coords
    ]
    words = " in ".join(f"{count:,} {_COUNTED[what]}{'s' * (count != 1)}" for count, what in counts)
    return f"{of_set['set'].item()} ({words})" if words else str(of_set["set"].item())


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
    return resolved(summary).transpose("set", "band", ...).compute()


def _distinction(curve: xr.DataArray, curves: list[xr.DataArray]) -> str:
    differing = (w for w in ("suite", "volume") if len({c.attrs.get(w) for c in curves}) > 1)
    return " ".join(curve.attrs.get(word, "") for word in differing)


def _scale_across(ax: Axes, axes: list[xr.DataArray]) -> None:
    is_time = axes[0].name in ("z", "redshift")  # whose last output may lie just above 0
    if is_wide(*(x.values for x in axes)) and min(x.min() for x in axes) > 0 and not is_time:
        ax.set_xscale("log")


def responses(
    slopes: xr.DataArray, *, most: int = 5, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """A result of `cl.ensemble.response` times each parameter's `span`: the change over its range.

    Only the `most` parameters with the largest mean absolute change are drawn.
    """
    check_count("most", most, 1)
    if not isinstance(slopes, xr.DataArray) or "span" not in slopes.coords or slopes.ndim != 2:
        raise UsageError("Draw a result of cl.ensemble.response(...) along one more dimension.")
    changes = resolved(slopes * slopes.span).transpose("parameter", ...).compute()
    strength = np.ma.masked_invalid(abs(changes.values)).mean(axis=1).filled(0)
    ax, label = axes_or_new(ax), label or f"{axis_label(slopes)}\nover the parameter's range"
    for change in changes[np.sort(np.argsort(-strength, kind="stable")[:most])]:
        name = change.parameter.item()
        symbol = f"${PARAMETERS[name].symbol}$" if name in PARAMETERS else escape_mathtext(name)
        curve(change, name=symbol, label=label, ax=ax)
    ax.grid(axis="y", color="0.9")
    return ax
