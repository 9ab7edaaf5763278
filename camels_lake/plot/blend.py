"""Gas density and temperature in one picture."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, Normalize

from camels_lake.errors import UsageError
from camels_lake.plot.figures import axes_or_new, label_of
from camels_lake.plot.planes import one_plane, show
from camels_lake.plot.scales import Limits, norm_for, with_zeros_lowest

_FIELDS = ["Mgas", "T"]

_HUES = LinearSegmentedColormap.from_list(
    "cold to hot", ["#2f7bff", "#7d6bff", "#e0489c", "#ff5a2a", "#ffc02e"]
)
_FULL_COLOUR = 0.62  # the brightness above which colours fade towards white
_KEY_STEPS = 64


def composite(
    maps: xr.Dataset, *, density: Limits = None, temperature: Limits = None, ax: Axes | None = None
) -> Axes:
    """One slab with brightness from `Mgas` and hue from `T`, both logarithmic, and their key.

    `density` and `temperature` are (low, high) limits. Set both to compare pictures.
    """
    if not isinstance(maps, xr.Dataset) or not set(_FIELDS) <= set(maps):
        raise UsageError(f"A composite needs a Dataset with the fields {' and '.join(_FIELDS)}.")
    gas, heat = one_plane(maps[_FIELDS], xr.Dataset).values()
    bright, hot = norm_for(gas.values, "log", density), norm_for(heat.values, "log", temperature)
    ax = axes_or_new(ax)
    show(ax, gas, _blend(_shares(gas, bright), _shares(heat, hot)))

    key, edges = ax.inset_axes((1.1, 0, 0.22, 1)), np.linspace(0, 1, _KEY_STEPS + 1)
    middles = (edges[1:] + edges[:-1]) / 2
    colours = _blend(*np.meshgrid(middles, middles))
    key.pcolormesh(bright.inverse(edges), hot.inverse(edges), colours, rasterized=True)
    key.set(xscale="log", yscale="log", ylabel=label_of(heat))
    key.set_xlabel(label_of(gas).replace(" [", "\n["), fontsize="small")
    key.tick_params(which="minor", labelbottom=False, bottom=False)
    key.tick_params(axis="x", labelsize="x-small")
    key.yaxis.tick_right()
    key.yaxis.set_label_position("right")
    return ax


def _shares(plane: xr.DataArray, norm: Normalize) -> np.ndarray:
    return np.nan_to_num(np.ma.filled(norm(with_zeros_lowest(plane.values, norm)), 0)).clip(0, 1)


def _blend(brightness: np.ndarray, hue: np.ndarray) -> np.ndarray:
    light = brightness[..., None]
    colour = _HUES(hue)[..., :3] * np.minimum(light / _FULL_COLOUR, 1)
    whiteness = 0.75 * np.maximum(light - _FULL_COLOUR, 0) / (1 - _FULL_COLOUR)
    return colour + (1 - colour) * whiteness
