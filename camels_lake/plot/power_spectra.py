"""Plots of power spectra, with one curve for each run, coloured by a parameter."""

import numpy as np
import xarray as xr
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize

from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, check_choice
from camels_lake.plot.figures import UNKNOWN_COLOUR, axes_or_new
from camels_lake.plot.labels import axis_label, is_combined, parameter_label
from camels_lake.query.coordinates import suite_of_result
from camels_lake.schema.parameters import canonical_name
from camels_lake.schema.suites import known_parameters

_MAX_TICKED_VALUES = 7  # with no more values than this, as in a 1P series, each gets its own tick


@fill_docstring
def spectra(
    power: xr.DataArray, *, hue: str = "Omega0", label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the power spectrum of each run, coloured by one of its parameters.

    The curves run over k in comoving h/Mpc, up to the Nyquist frequency. A ratio of spectra is
    drawn without units. A lazy result is computed now.

    Parameters
    ----------
    power
        Spectra, or ratios of them, over (run, k) or just (k).
    hue
        The name or alias of the parameter that colours the curves. Any numeric coordinate along
        `run` will do.
    {plots.LABEL}
    {plots.AX}

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn in.

    Examples
    --------
    >>> power = cl.open_lake("demo/lake").sel(set="SB35", z=0).power_spectrum()
    >>> len(cl.plot.spectra(power, hue="sigma8").lines)
    4
    """
    dims = getattr(power, "dims", ())
    if not isinstance(power, xr.DataArray) or set(dims) - {"run"} != {"k"}:
        raise UsageError(f"Spectra over (run, k) can be drawn, not over {tuple(dims)}.")
    resolved = power.sel(k=slice(None, power.attrs.get("k_nyquist")))
    if "run" in dims:
        hue = canonical_name(hue)
        numeric_coords = [
            str(name)
            for name, coord in power.coords.items()
            if coord.dims == ("run",) and coord.dtype.kind in "iuf"
        ]
        check_choice("parameter", hue, numeric_coords)
    curves = np.atleast_2d(resolved.transpose(..., "k").values)
    ax = axes_or_new(ax)
    colours = _colours_with_bar(resolved, hue, ax) if "run" in dims else [None]
    for curve, colour in zip(curves, colours, strict=True):
        ax.plot(resolved.k, curve, color=colour)
    is_ratio, positive = _looks_like_ratio(power, curves), curves[curves > 0]
    linear = not positive.size or (is_ratio and positive.max() < 10 * positive.min())
    ax.set(xscale="log", yscale="linear" if linear else "log", xlabel=axis_label(resolved.k, "$k$"))
    ax.set_ylabel(label or ("ratio of power spectra" if is_ratio else axis_label(resolved)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(ticker.LogFormatter(minor_thresholds=(1, 0.4)))
    return ax


def _looks_like_ratio(power: xr.DataArray, curves: np.ndarray) -> bool:
    """Return whether `power`, whose values over (run, k) are `curves`, is a ratio of spectra.

    Plain division leaves a spectrum's name on the quotient, so the values are looked at too.
    """
    long_name = power.attrs.get("long_name")
    if long_name != "power spectrum":
        return long_name == "power spectrum ratio"
    # Divided by one of its own runs or their mean, the median stays near 1, as no spectrum does.
    median = np.ma.median(np.ma.masked_invalid(curves), axis=0).compressed()
    near_one = bool(median.size and np.all((median > 1 / 3) & (median < 3)))
    # A combination of two spectra that has negative values is taken for a difference.
    return near_one or (is_combined(power) and not (curves < 0).any())


def _colours_with_bar(power: xr.DataArray, name: str, ax: Axes) -> list[np.ndarray]:
    """Return an RGBA colour for each run, by its parameter `name`, and draw their colour bar.

    NaN is grey. The scale is logarithmic for a parameter that is sampled in the logarithm.
    """
    values, suite = power[name].values, suite_of_result(power)
    parameter = known_parameters(suite).get(name)
    distinct = np.unique(values[np.isfinite(values)])
    palette = colormaps["viridis"].with_extremes(bad=UNKNOWN_COLOUR)
    has_log_prior = parameter is not None and parameter.log
    logarithmic = has_log_prior and distinct.size > 1 and distinct[0] > 0
    colours = ScalarMappable(LogNorm() if logarithmic else Normalize(), palette)
    if distinct.size:
        colours.set_array(distinct)
        bar = ax.figure.colorbar(colours, ax=ax, label=parameter_label(name, suite))
        if logarithmic:
            few = distinct.size <= _MAX_TICKED_VALUES
            bar.set_ticks(distinct.tolist() if few else ticker.LogLocator(subs=(1, 2, 5)))
            bar.ax.yaxis.set_major_formatter("{x:.3g}")
            bar.minorticks_off()
    return list(colours.to_rgba(np.ma.masked_invalid(values)))
