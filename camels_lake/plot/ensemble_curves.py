"""Plots of the summaries in `cl.ensemble`: percentile bands, single curves and responses."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, check_count
from camels_lake.plot.figures import axes_or_new
from camels_lake.plot.labels import (
    axis_label,
    check_legend_names,
    escape_mathtext,
    parameter_label,
    wrap_before_units,
)
from camels_lake.plot.scales import suits_log_axis
from camels_lake.query.coordinates import suite_of_result

_LINE_STYLES = ("-", "--", ":", "-.")
_MAX_LABEL_LENGTH = 55  # characters that fit on one line along the vertical axis
_COUNTED_NOUNS = {"n_rows": "halo", "n_runs": "run"}  # what each of these coordinates counts


@fill_docstring
def bands(
    *summaries: xr.DataArray | xr.Dataset,
    names: Sequence[str] | None = None,
    label: str | None = None,
    log: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the median of each set as a line, with its percentile band shaded around it.

    Spectra end at the Nyquist frequency, and results over snapshots are drawn against redshift.
    Lazy summaries are computed now.

    Parameters
    ----------
    *summaries
        One or more results of `cl.ensemble.bands` with one further dimension, and the same units.
        Of a Dataset, such as a relation, the variable `value` is drawn.
    names
        A name for each summary in the legend, which may contain mathtext. By default they are told
        apart by their suites and volumes, where those differ.
    {plots.LABEL}
    log
        Whether the vertical axis is logarithmic, in which case bins whose median is not positive
        are left out. By default it is if the medians span more than a factor of ten and none is
        negative, or if `ax` is so already.
    {plots.AX}

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn in.

    Examples
    --------
    >>> power = cl.open_lake("demo/lake").sel(set=["CV", "SB35"], z=0).power_spectrum()
    >>> ax = cl.plot.bands(cl.ensemble.bands(power))
    >>> [line.get_label() for line in ax.lines]
    ['CV (3 runs)', 'SB35 (4 runs)']
    """
    if not summaries:
        raise UsageError("Draw one or more results of cl.ensemble.bands(...).")
    arrays = [_compute_bands(summary) for summary in summaries]
    check_legend_names(names, len(arrays))
    x_coords = [array[array.dims[-1]] for array in arrays]
    kinds = {
        (x.name, x.attrs.get("units"), array.attrs.get("units"))
        for x, array in zip(x_coords, arrays, strict=True)
    }
    if len(kinds) > 1:
        raise UsageError(f"These results differ in their bins' kind or their units: {kinds}.")
    ax, medians = axes_or_new(ax), [array.values[:, 1] for array in arrays]
    if log is None:
        log = ax.get_yscale() == "log" or suits_log_axis(*medians)
    for number, (array, x) in enumerate(zip(arrays, x_coords, strict=True)):
        name = names[number] if names else escape_mathtext(_distinguishing_name(array, arrays))
        for one_set in array:
            legend_label = ", ".join(filter(None, [name, escape_mathtext(_set_and_size(one_set))]))
            values = np.where(one_set[1] <= 0, np.nan, one_set) if log else one_set.values
            _draw_band(ax, x, values, legend_label, _LINE_STYLES[number % len(_LINE_STYLES)])
    _choose_x_scale(ax, x_coords)
    if log and any((median > 0).any() for median in medians):
        ax.set_yscale("log")
    ax.set(xlabel=axis_label(x_coords[0]), ylabel=label or _vertical_label(arrays[0]))
    ax.legend(frameon=False)
    return ax


@fill_docstring
def curve(
    values: xr.DataArray, *, name: str = "", label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a result that has one dimension, such as a cosmic variance, as a line.

    Spectra end at the Nyquist frequency, and results over snapshots are drawn against redshift.
    A lazy result is computed now.

    Parameters
    ----------
    values
        The result. Its dimension's coordinate gives the horizontal axis.
    name
        The line's name in the legend, which may contain mathtext. By default there is no legend.
    {plots.LABEL}
    {plots.AX}

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn in.

    Examples
    --------
    >>> power = cl.open_lake("demo/lake").sel(set="CV", z=0).power_spectrum()
    >>> cl.plot.curve(cl.ensemble.cosmic_variance(power, relative=True)).get_ylabel()
    'relative scatter of power spectrum'
    """
    if not isinstance(values, xr.DataArray) or values.ndim != 1:
        raise UsageError("A curve is a DataArray along one dimension. Choose with sel.")
    values, ax = _prepare_x_axis(values).compute(), axes_or_new(ax)
    x = values[values.dims[0]]
    _draw_line(ax, x, values.values, name)
    _choose_x_scale(ax, [x])
    ax.set(xlabel=axis_label(x), ylabel=label or _vertical_label(values))
    if name:
        ax.legend(frameon=False)
    return ax


@fill_docstring
def responses(
    slopes: xr.DataArray, *, most: int = 5, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw how much a result changes over the range of each parameter that affects it most.

    Each curve is a derivative times its parameter's `span`. A lazy result is computed now.

    Parameters
    ----------
    slopes
        A result of `cl.ensemble.response`, over `parameter` and one further dimension.
    most
        The number of parameters to draw: those with the largest mean absolute change.
    {plots.LABEL}
    {plots.AX}

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn in.

    Examples
    --------
    >>> counts = cl.open_lake("demo/lake").sel(set="1P", z=0).apply(cl.stats.mass_function)
    >>> len(cl.plot.responses(cl.ensemble.response(counts), most=2).lines)
    2
    """
    check_count("most", most, 1)
    if not isinstance(slopes, xr.DataArray) or "span" not in slopes.coords or slopes.ndim != 2:
        raise UsageError("Draw a result of cl.ensemble.response(...) along one more dimension.")
    changes = _prepare_x_axis(slopes * slopes.span).transpose("parameter", ...).compute()
    strength = np.ma.masked_invalid(abs(changes.values)).mean(axis=1).filled(0)
    strongest = np.sort(np.argsort(-strength, kind="stable")[:most])
    ax, label = axes_or_new(ax), label or f"{axis_label(slopes)}\nover the parameter's range"
    for change in changes[strongest]:
        name = parameter_label(change.parameter.item(), suite_of_result(slopes))
        curve(change, name=name, label=label, ax=ax)
    ax.grid(axis="y", color="0.9")
    return ax


def _prepare_x_axis(values: xr.DataArray) -> xr.DataArray:
    """Return `values` cut at any Nyquist frequency, and with redshift in place of `snapshot`."""
    if "beyond_nyquist" in values.coords:
        values = values.isel(k=~values.beyond_nyquist.values)
    if "redshift" in values.coords and values.redshift.dims == ("snapshot",):
        values = values.swap_dims(snapshot="redshift")
    return values


def _compute_bands(summary: object) -> xr.DataArray:
    """Check a result of `cl.ensemble.bands`, and return it computed, over (set, band, x).

    Of a Dataset, the variable `value` is taken. Spectra are cut at the Nyquist frequency, and
    redshift replaces `snapshot`. Anything that cannot be drawn raises a UsageError.
    """
    if isinstance(summary, xr.Dataset) and "value" in summary:
        summary = summary["value"].assign_attrs(summary.attrs | summary["value"].attrs)
    if not isinstance(summary, xr.DataArray) or not {"set", "band"} <= set(summary.coords):
        raise UsageError("Draw one variable of a result of cl.ensemble.bands(...).")
    summary = summary if "set" in summary.dims else summary.expand_dims("set")
    if summary.ndim != 3 or summary.sizes.get("band") != 3:
        raise UsageError(
            f"Bands along one dimension can be drawn, not over {summary.dims}. Choose with sel."
        )
    return _prepare_x_axis(summary).transpose("set", "band", ...).compute()


def _draw_band(ax: Axes, x: xr.DataArray, values: np.ndarray, label: str, style: str) -> None:
    """Draw `values` over (lower, median and upper; x) as a line in a shaded band.

    A bin between gaps, which has no band on either side, gets a vertical bar.
    """
    lower, median, upper = values
    line = _draw_line(ax, x, median, label, style)
    shade: dict[str, Any] = {"color": line.get_color(), "alpha": 0.25}
    ax.fill_between(x, lower, upper, linewidth=0, **shade)
    isolated = _is_isolated(median)
    if isolated.any():
        ax.vlines(x[isolated], lower[isolated], upper[isolated], linewidth=5, **shade)


def _draw_line(ax: Axes, x: xr.DataArray, y: np.ndarray, label: str, style: str = "-") -> Line2D:
    """Draw and return a line, with a dot at each finite value that has no finite neighbour."""
    isolated = _is_isolated(y)
    dots: dict[str, Any] = {}
    if isolated.any():
        dots = {"marker": "o", "markersize": 4, "markevery": isolated.tolist()}
    return ax.plot(x, y, style, label=label, **dots)[0]


def _is_isolated(y: np.ndarray) -> np.ndarray:
    """Return the mask of the finite values that have no finite neighbour."""
    finite = np.pad(np.isfinite(y), 1)
    return finite[1:-1] & ~finite[:-2] & ~finite[2:]


def _vertical_label(values: xr.DataArray) -> str:
    """Return the label of the vertical axis, with its units on a second line if it is long."""
    label = axis_label(values)
    return wrap_before_units(label) if len(label) > _MAX_LABEL_LENGTH else label


def _set_and_size(one_set: xr.DataArray) -> str:
    """Return a set's legend text, such as "CV (27 runs)" or "CV (90 halos in 27 runs)"."""
    counts = []
    for coord, noun in _COUNTED_NOUNS.items():
        if coord in one_set.coords:
            count = int(one_set[coord])
            counts.append(f"1 {noun}" if count == 1 else f"{count:,} {noun}s")
    name = str(one_set["set"].item())
    return f"{name} ({' in '.join(counts)})" if counts else name


def _distinguishing_name(array: xr.DataArray, arrays: list[xr.DataArray]) -> str:
    """Return the suite and the volume of `array`, leaving out whichever all `arrays` share."""
    keys = (key for key in ("suite", "volume") if len({a.attrs.get(key) for a in arrays}) > 1)
    return " ".join(array.attrs.get(key, "") for key in keys)


def _choose_x_scale(ax: Axes, x_coords: list[xr.DataArray]) -> None:
    """Make the horizontal axis logarithmic if its values are positive and span a factor of ten.

    Redshift stays linear, since the last output may lie just above 0.
    """
    if x_coords[0].name in ("z", "redshift"):
        return
    if suits_log_axis(*(x.values for x in x_coords)) and min(x.min() for x in x_coords) > 0:
        ax.set_xscale("log")
