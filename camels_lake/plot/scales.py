"""Choosing linear or logarithmic scales and their limits, and drawing colour bars."""

from typing import Any, Literal, get_args

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, LogNorm, Normalize, SymLogNorm
from matplotlib.ticker import LogLocator, NullFormatter

from camels_lake.errors import UsageError, check_choice

Scale = Literal["auto", "log", "linear"]
Limits = tuple[float, float] | None

_PERCENTILES = (0.5, 99.95)  # the default limits, so that a few pixels do not take most colours
_SIGNED_PERCENTILE = 99.5  # of the absolute values, for a scale that is centred on zero
_MIN_LOG_RATIO = 30  # of the limits, above which "auto" is logarithmic
_LINEAR_PERCENTILE = 20  # of the absolute values, below which a scale of both signs is linear
# Of the largest size to that linear range: the least that needs such a scale, and the most.
_MIN_SIGNED_RATIO, _MAX_SIGNED_RATIO = 300, 1e6


def colour_norm(values: np.ndarray, scale: Scale, limits: Limits) -> Normalize:
    """Return the Matplotlib norm that maps `values` to colours, given the user's scale and limits.

    By default it is logarithmic for a wide range of positive values, and centred on zero if both
    signs occur. If "log" is asked of negative values, it is logarithmic on both sides of zero. An
    unknown scale or invalid limits raise a UsageError.
    """
    check_choice("scale", scale, get_args(Scale))
    finite = values[np.isfinite(values)].astype(float)
    positive, is_signed = finite[finite > 0], bool((finite < 0).any())
    if limits is None and is_signed and (positive.size or scale == "log"):
        extent = np.percentile(abs(finite[finite != 0]), _SIGNED_PERCENTILE)
        if scale == "log":
            return SymLogNorm(_linear_range(finite), vmin=-extent, vmax=extent)
        return Normalize(-extent, extent)
    low, high = _default_limits(positive) if limits is None else _checked_limits(limits, scale)
    if scale == "log" or (scale == "auto" and not is_signed and high > _MIN_LOG_RATIO * low > 0):
        if limits is None and (finite == 0).any():
            low /= 3  # so that the faintest filled pixel stands out from the empty ones
        return LogNorm(low, high)
    return Normalize(*(_default_limits(finite) if limits is None else limits))


def suits_log_axis(*arrays: np.ndarray) -> bool:
    """Return whether the positive values span more than a factor of ten, and none is negative."""
    values = np.concatenate([array.ravel() for array in arrays])
    positive = values[values > 0]
    return bool(positive.size and not (values < 0).any() and positive.max() > 10 * positive.min())


def below_nyquist(values: xr.DataArray) -> xr.DataArray:
    """Return `values` without the bins of k that lie beyond the Nyquist frequency of every box."""
    if "beyond_nyquist" not in values.coords or "k" not in values.dims:
        return values
    beyond = values.beyond_nyquist.variable != 0  # it is NaN for a volume that a suite lacks
    return values.isel(k=~beyond.all(set(beyond.dims) - {"k"}).values)


def has_negative(ax: Axes, *arrays: np.ndarray) -> bool:
    """Return whether any of `arrays`, or any height that `ax` shows already, is negative."""
    return bool(ax.dataLim.y0 < 0 or any((array < 0).any() for array in arrays))


def set_y_scale(ax: Axes, log: bool, *arrays: np.ndarray) -> None:
    """Give the vertical axis a scale on which all that was drawn in it can be seen.

    `arrays` are the latest values. With `log`, or if the axis is logarithmic already, it is so
    afterwards, and on both sides of zero if anything is negative.
    """
    if not (log or ax.get_yscale() == "log"):
        return
    if has_negative(ax, *arrays):
        drawn = [np.asarray(line.get_ydata(), float) for line in ax.lines]
        values = np.concatenate([array.ravel() for array in (*arrays, *drawn)])
        ax.set_yscale("symlog", linthresh=_linear_range(values))
        ax.autoscale(axis="y")
    elif ax.dataLim.y1 > 0:
        ax.set_yscale("log")


def space_log_ticks(ax: Axes) -> None:
    """Label a logarithmic horizontal axis at 1, 2 and 5 if it shows a single power of ten.

    Matplotlib's own labels would then run into one another.
    """
    low, high = ax.dataLim.intervalx
    if 0 < low < high and np.floor(np.log10(high)) == np.ceil(np.log10(low)):
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        ax.xaxis.set_major_formatter("{x:g}")
        ax.xaxis.set_minor_formatter(NullFormatter())


def spans_decades(values: np.ndarray) -> bool:
    """Return whether the sizes of values, of either sign, differ too much for a linear axis."""
    if not (values < 0).any():
        return suits_log_axis(values)
    # Values that cross zero have some tiny ones, which say nothing about their range.
    return bool(np.nanmax(abs(values)) > _MIN_SIGNED_RATIO * _linear_range(values))


def _linear_range(values: np.ndarray) -> float:
    """Return the power of ten within which a scale of both signs is linear: most values pass it."""
    sizes = abs(values[np.isfinite(values) & (values != 0)])
    if not sizes.size:
        return 1.0
    small = max(np.percentile(sizes, _LINEAR_PERCENTILE), sizes.max() / _MAX_SIGNED_RATIO)
    return float(10 ** np.floor(np.log10(small)))


def with_zeros_lowest(values: np.ndarray, norm: Normalize) -> np.ndarray:
    """Return `values` with those up to zero put just below the range, if `norm` is logarithmic.

    Empty pixels then get the lowest colour, where the logarithm would make them look like NaN.
    """
    lowest = np.float64(norm.vmin) / 2
    return np.where(values <= 0, lowest, values) if isinstance(norm, LogNorm) else values


def check_colour_map(cmap: str | Colormap) -> None:
    """Raise a UsageError unless `cmap` is a colour map, or the name of one of Matplotlib's."""
    if not isinstance(cmap, Colormap):
        check_choice("colour map", cmap, colormaps)


def add_colour_bar(ax: Axes, artist: ScalarMappable, values: np.ndarray, label: str) -> None:
    """Draw the colour bar of `artist` beside `ax`, with an arrow at each end that `values` pass."""
    norm: Any = artist.norm
    below, above = (values < norm.inverse(0.0)).any(), (values > norm.inverse(1.0)).any()
    extend: Literal["neither", "min", "max", "both"]
    if below and above:
        extend = "both"
    elif below or above:
        extend = "min" if below else "max"
    else:
        extend = "neither"
    bar_axes = ax.inset_axes((1.03, 0, 0.045, 1))
    ax.figure.colorbar(artist, cax=bar_axes, label=label, extend=extend)


def _default_limits(values: np.ndarray) -> tuple[float, float]:
    """Return the 0.5th and 99.95th percentiles of `values`, moved apart if they are equal."""
    low, high = np.percentile(values, _PERCENTILES) if values.size else (1.0, 1.0)
    if low < high:
        return low, high
    margin = abs(low) / 2 or 1.0
    return low - margin, high + margin


def _checked_limits(limits: tuple[float, float], scale: Scale) -> tuple[float, float]:
    """Return `limits`, or raise a UsageError unless they are finite and rising.

    If `scale` is "log", they must also be positive.
    """
    lower_bound = 0 if scale == "log" else -np.inf
    if np.shape(limits) != (2,) or not lower_bound < limits[0] < limits[1] < np.inf:
        raise UsageError(f"Limits are (low, high), and positive on a log scale, not {limits!r}.")
    return limits
