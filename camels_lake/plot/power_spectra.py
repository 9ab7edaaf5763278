"""Power spectra, one curve a run."""

import numpy as np
import xarray as xr
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize

from camels_lake.errors import UsageError, check_choice
from camels_lake.plot.figures import UNKNOWN_COLOUR, axes_or_new
from camels_lake.plot.labels import axis_label, escape_mathtext, is_combined
from camels_lake.schema.parameters import PARAMETERS, canonical_name

_MOST_STEPS = 7  # with no more values than this, as in a 1P series, each gets its own tick


def spectra(
    power: xr.DataArray, *, hue: str = "Omega0", label: str | None = None, ax: Axes | None = None
) -> Axes:
    """One curve a run over `k` in h/Mpc up to the Nyquist frequency, coloured by a parameter.

    `power` is over (run, k) or (k), and is computed now. A ratio of spectra is drawn without
    units. `label` replaces the label of the vertical axis.
    """
    dims = getattr(power, "dims", ())
    if not isinstance(power, xr.DataArray) or set(dims) - {"run"} != {"k"}:
        raise UsageError(f"Spectra over (run, k) can be drawn, not over {tuple(dims)}.")
    shown = power.sel(k=slice(None, power.attrs.get("k_nyquist")))
    if "run" in dims:
        hue = canonical_name(hue)
        along = {str(n): c for n, c in power.coords.items() if c.dims == ("run",)}
        check_choice("parameter", hue, [n for n, c in along.items() if c.dtype.kind in "iuf"])
    curves = np.atleast_2d(shown.transpose(..., "k").values)
    ax = axes_or_new(ax)
    colours = _colours(shown[hue].values, hue, ax) if "run" in dims else [None]
    for curve, colour in zip(curves, colours, strict=True):
        ax.plot(shown.k, curve, color=colour)
    ratio, positive = _is_ratio(power, curves), curves[curves > 0]
    linear = not positive.size or (ratio and positive.max() < 10 * positive.min())
    ax.set(xscale="log", yscale="linear" if linear else "log", xlabel=axis_label(shown.k, "$k$"))
    ax.set_ylabel(label or ("ratio of power spectra" if ratio else axis_label(shown)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(ticker.LogFormatter(minor_thresholds=(1, 0.4)))
    return ax


def _is_ratio(power: xr.DataArray, curves: np.ndarray) -> bool:
    if (long_name := power.attrs.get("long_name")) != "power spectrum":
        return long_name == "power spectrum ratio"
    # Over one of its own runs or their mean, the middle curve stays near 1, as no spectrum does.
    middle = np.ma.median(np.ma.masked_invalid(curves), axis=0).compressed()
    near_one = bool(middle.size and np.all((middle > 1 / 3) & (middle < 3)))
    return near_one or (is_combined(power) and not (curves < 0).any())  # unlike a difference


def _colours(values: np.ndarray, hue: str, ax: Axes) -> list[np.ndarray]:
    known, steps = PARAMETERS.get(hue), np.unique(values[np.isfinite(values)])
    palette = colormaps["viridis"].with_extremes(bad=UNKNOWN_COLOUR)
    logarithmic = known is not None and known.log and steps.size > 1 and steps[0] > 0
    colours = ScalarMappable(LogNorm() if logarithmic else Normalize(), palette)
    if steps.size:
        colours.set_array(steps)
        bar = ax.figure.colorbar(
            colours, ax=ax, label=f"${known.symbol}$" if known else escape_mathtext(hue)
        )
        if logarithmic:
            few = steps.size <= _MOST_STEPS
            bar.set_ticks(steps.tolist() if few else ticker.LogLocator(subs=(1, 2, 5)))
            bar.ax.yaxis.set_major_formatter("{x:.3g}")
            bar.minorticks_off()
    return list(colours.to_rgba(np.ma.masked_invalid(values)))
