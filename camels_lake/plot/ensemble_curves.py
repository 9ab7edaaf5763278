"""Plots of the summaries in `cl.ensemble`: percentile bands, single curves and responses."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, check_count, refusing_unknown_options
from camels_lake.plot.figures import axes_or_new
from camels_lake.plot.labels import (
    axis_label,
    escape_mathtext,
    parameter_label,
    wrap_before_units,
)
from camels_lake.plot.legends import NamedPart, named_parts
from camels_lake.plot.scales import (
    below_nyquist,
    has_negative,
    set_y_scale,
    space_log_ticks,
    suits_log_axis,
)
from camels_lake.query.coordinates import suite_of_result
from camels_lake.query.suite_parts import split_suites

_MAX_LABEL_LENGTH = 55  # characters that fit on one line along the vertical axis
_COUNTED_NOUNS = {"n_rows": "halo", "n_runs": "run"}  # what each of these coordinates counts


@fill_docstring
@refusing_unknown_options
def bands(
    *summaries: xr.DataArray | xr.Dataset,
    names: Sequence[str] | None = None,
    label: str | None = None,
    log: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the median of each set as a line, with its percentile band shaded around it.

    Spectra end at the Nyquist frequency, and results over snapshots are drawn against redshift.
    Each suite and volume gets its own lines. Lazy summaries are computed now.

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
        Whether the vertical axis is logarithmic, in which case bins whose median is zero are left
        out. By default it is if the medians span more than a factor of ten and none is negative,
        or if `ax` is so already. With negative values, it is logarithmic on both sides of zero.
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
    parts = named_parts([_compute_bands(summary) for summary in summaries], names)
    arrays = [_prepare_x_axis(part.values).transpose("set", "band", ...) for part in parts]
    x_coords = [array[array.dims[-1]] for array in arrays]
    kinds = {
        (x.name, x.attrs.get("units"), array.attrs.get("units"))
        for x, array in zip(x_coords, arrays, strict=True)
    }
    if len(kinds) > 1:
        raise UsageError(f"These results differ in their bins' kind or their units: {kinds}.")
    ax, medians = axes_or_new(ax), [array.values[:, 1] for array in arrays]
    if log is None:
        log = ax.get_yscale() == "log" or (suits_log_axis(*medians) and not has_negative(ax))
    hides_zeros = log and not has_negative(ax, *(array.values for array in arrays))
    for part, array, x in zip(parts, arrays, x_coords, strict=True):
        for one_set in array:
            if one_set.coords.get("n_runs", 1) == 0:  # a set that only other suites have
                continue
            values = np.where(one_set[1] == 0, np.nan, one_set) if hides_zeros else one_set.values
            text = part.label(escape_mathtext(_set_and_size(one_set)))
            draw_band(ax, x, values, text, part.style)
    _choose_x_scale(ax, x_coords)
    set_y_scale(ax, log, *(array.values for array in arrays))
    ax.set(xlabel=axis_label(x_coords[0]), ylabel=label or _vertical_label(arrays[0]))
    ax.legend(frameon=False)
    return ax


@fill_docstring
@refusing_unknown_options
def curve(
    values: xr.DataArray, *, name: str = "", label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a result that has one dimension, such as a cosmic variance, as a line.

    Spectra end at the Nyquist frequency, and results over snapshots are drawn against redshift.
    Each suite and volume gets a line, and a name in the legend. A lazy result is computed now.

    Parameters
    ----------
    values
        The result. The coordinate of its dimension, other than `suite` and `volume`, gives the
        horizontal axis.
    name
        The line's name in the legend, which may contain mathtext. By default a lone line has none.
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
    if not isinstance(values, xr.DataArray) or _dims_of_one_suite(values) != 1:
        raise UsageError("A curve is a DataArray along one dimension. Choose with sel.")
    parts, ax = named_parts([below_nyquist(values).compute()], [name]), axes_or_new(ax)
    for part in _with_values(parts):
        _draw_curve(ax, part.values, part.name, part.style)
    ax.set_ylabel(label or _vertical_label(values))
    if any(part.name for part in parts):
        ax.legend(frameon=False)
    return ax


@fill_docstring
@refusing_unknown_options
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
        The number of parameters to draw: those with the largest mean absolute change. Each suite
        and volume gets that many, in its own style of line.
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
    is_response = isinstance(slopes, xr.DataArray) and "span" in slopes.coords
    if not is_response or _dims_of_one_suite(slopes) != 2:
        raise UsageError("Draw a result of cl.ensemble.response(...) along one more dimension.")
    parts, ax = named_parts([below_nyquist(slopes).compute()]), axes_or_new(ax)
    colours: dict[str, Any] = {}  # so that a parameter has the same colour in every suite
    for part in _with_values(parts):
        own = part.values.transpose("parameter", ...)
        if len(parts) > 1:  # The parameters of the other suites have no number in this one.
            own = own.isel(parameter=own["number"].values != "")
        changes = _prepare_x_axis(own * own.span)
        strength = np.ma.masked_invalid(abs(changes.values)).mean(axis=1).filled(0)
        for change in changes[np.sort(np.argsort(-strength, kind="stable")[:most])]:
            name = change.parameter.item()
            text = part.label(parameter_label(name, suite_of_result(own)))
            line = _draw_curve(ax, change, text, part.style, colours.get(name))
            colours[name] = line.get_color()
    ax.set_ylabel(label or f"{axis_label(slopes)}\nover the parameter's range")
    if ax.lines:
        ax.legend(frameon=False)
    ax.grid(axis="y", color="0.9")
    return ax


def _dims_of_one_suite(values: xr.DataArray) -> int:
    """Return the number of dimensions that the part of one suite and volume has."""
    return split_suites(values)[0].ndim


def _with_values(parts: list[NamedPart]) -> list[NamedPart]:
    """Return the parts that are not all NaN, as one without the needed runs is; or else all."""
    return [part for part in parts if part.values.notnull().any()] or parts


def _draw_curve(
    ax: Axes, values: xr.DataArray, label: str, style: Any, colour: Any = None
) -> Line2D:
    """Draw and return the line of a result along one dimension, and fit the axes to it."""
    values = _prepare_x_axis(values)
    x = values[values.dims[0]]
    line = _draw_line(ax, x, values.values, label, style, colour)
    _choose_x_scale(ax, [x])
    set_y_scale(ax, False, values.values)
    ax.set_xlabel(axis_label(x))
    return line


def _prepare_x_axis(values: xr.DataArray) -> xr.DataArray:
    """Return `values` cut at any Nyquist frequency, and with redshift in place of `snapshot`."""
    values = below_nyquist(values)
    if "redshift" in values.coords and values.redshift.dims == ("snapshot",):
        # The outputs of other suites have no redshift in this one, and would break its line.
        known = values.redshift.notnull().values
        values = values.isel(snapshot=known if known.any() else slice(None))
        values = values.swap_dims(snapshot="redshift")
    return values


def _compute_bands(summary: object) -> xr.DataArray:
    """Check a result of `cl.ensemble.bands`, and return it computed, with a dimension `set`.

    Of a Dataset, the variable `value` is taken. Anything that cannot be drawn raises a UsageError.
    """
    if isinstance(summary, xr.Dataset) and "value" in summary:
        summary = summary["value"].assign_attrs(summary.attrs | summary["value"].attrs)
    if not isinstance(summary, xr.DataArray) or not {"set", "band"} <= set(summary.coords):
        raise UsageError("Draw one variable of a result of cl.ensemble.bands(...).")
    summary = summary if "set" in summary.dims else summary.expand_dims("set")
    if _dims_of_one_suite(summary) != 3 or summary.sizes.get("band") != 3:
        raise UsageError(
            f"Bands along one dimension can be drawn, not over {summary.dims}. Choose with sel."
        )
    return below_nyquist(summary).compute()


def draw_band(ax: Axes, x: xr.DataArray, values: np.ndarray, label: str, style: Any) -> None:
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


def _draw_line(
    ax: Axes, x: xr.DataArray, y: np.ndarray, label: str, style: Any, colour: Any = None
) -> Line2D:
    """Draw and return a line, with a dot at each finite value that has no finite neighbour."""
    isolated = _is_isolated(y)
    dots: dict[str, Any] = {}
    if isolated.any():
        dots = {"marker": "o", "markersize": 4, "markevery": isolated.tolist()}
    return ax.plot(x, y, linestyle=style, color=colour, label=label, **dots)[0]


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


def _choose_x_scale(ax: Axes, x_coords: list[xr.DataArray]) -> None:
    """Make the horizontal axis logarithmic if its values are positive and span a factor of ten.

    Redshift stays linear, since the last output may lie just above 0.
    """
    if x_coords[0].name in ("z", "redshift"):
        return
    if x_coords[0].dtype.kind not in "iuf":
        return
    if ax.dataLim.x0 <= 0:  # which includes what was drawn earlier
        if ax.get_xscale() == "log":
            ax.set_xscale("linear")
    elif suits_log_axis(*(x.values for x in x_coords)) and min(x.min() for x in x_coords) > 0:
        ax.set_xscale("log")
        space_log_ticks(ax)
