"""Choosing linear or logarithmic scales and their limits, and drawing colour bars."""

from typing import Any, Literal, get_args

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, LogNorm, Normalize

from camels_lake.errors import UsageError, check_choice

Scale = Literal["auto", "log", "linear"]
Limits = tuple[float, float] | None

_PERCENTILES = (0.5, 99.95)  # the default limits, so that a few pixels do not take most colours
_SIGNED_PERCENTILE = 99.5  # of the absolute values, for a scale that is centred on zero
_MIN_LOG_RATIO = 30  # of the limits, above which "auto" is logarithmic


def colour_norm(values: np.ndarray, scale: Scale, limits: Limits) -> Normalize:
    """Return the Matplotlib norm that maps `values` to colours, given the user's scale and limits.

    By default it is logarithmic for a wide range of positive values, and centred on zero if both
    signs occur. An unknown scale or invalid limits raise a UsageError.
    """
    check_choice("scale", scale, get_args(Scale))
    finite = values[np.isfinite(values)].astype(float)
    positive, has_negative = finite[finite > 0], bool((finite < 0).any())
    if limits is None and scale != "log" and has_negative and positive.size:
        extent = np.percentile(abs(finite[finite != 0]), _SIGNED_PERCENTILE)
        return Normalize(-extent, extent)
    low, high = _default_limits(positive) if limits is None else _checked_limits(limits, scale)
    if scale == "log" or (scale == "auto" and not has_negative and high > _MIN_LOG_RATIO * low > 0):
        if limits is None and (finite == 0).any():
            low /= 3  # so that the faintest filled pixel stands out from the empty ones
        return LogNorm(low, high)
    return Normalize(*(_default_limits(finite) if limits is None else limits))


def suits_log_axis(*arrays: np.ndarray) -> bool:
    """Return whether the positive values span more than a factor of ten, and none is negative."""
    values = np.concatenate([array.ravel() for array in arrays])
    positive = values[values > 0]
    return bool(positive.size and not (values < 0).any() and positive.max() > 10 * positive.min())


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
