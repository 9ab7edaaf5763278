"""Plots of power spectra, with one curve for each run, coloured by a parameter."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize
from matplotlib.lines import Line2D

from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, check_choice, refusing_unknown_options
from camels_lake.plot.figures import UNKNOWN_COLOUR, axes_or_new
from camels_lake.plot.labels import axis_label, is_combined, parameter_label
from camels_lake.plot.legends import named_parts
from camels_lake.plot.scales import (
    below_nyquist,
    has_negative,
    set_y_scale,
    space_log_ticks,
    spans_decades,
)
from camels_lake.query.coordinates import suite_of_result
from camels_lake.query.suite_parts import split_suites
from camels_lake.schema.parameters import canonical_name
from camels_lake.schema.suites import known_parameters

_MAX_TICKED_VALUES = 7  # with no more values than this, as in a 1P series, each gets its own tick
_RATIO_LABELS = {
    "power spectrum ratio": "ratio of power spectra",
    "baryonic suppression": r"baryonic suppression, $P\,/\,P_\mathrm{N\text{-}body}$",
}


@fill_docstring
@refusing_unknown_options
def spectra(
    power: xr.DataArray, *, hue: str | None = None, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the power spectrum of each run, coloured by one of its parameters.

    The curves run over k in comoving h/Mpc, up to the Nyquist frequency. The vertical axis never
    hides a negative value, such as a quadrupole's: it is then linear, or logarithmic on both sides
    of zero. A lazy result is computed now.

    The label comes from the result's attributes. That of `cl.ensemble.ratio` says that it is a
    ratio. Arithmetic on two different results, as in `hydro / nbody`, is labelled as "combined",
    without units.

    Parameters
    ----------
    power
        Spectra, or ratios of them, over (run, k) or just (k), and perhaps `suite` and `volume`.
    hue
        The name or alias of the parameter that colours the curves. Any numeric coordinate along
        `run` will do. By default it is "Omega0", but several suites or volumes get a colour each.
        If you name a parameter for them, they get a style of line each.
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
    if not isinstance(power, xr.DataArray) or set(split_suites(power)[0].dims) - {"run"} != {"k"}:
        dims = tuple(getattr(power, "dims", ()))
        raise UsageError(f"Spectra over (run, k) can be drawn, not over {dims}.")
    name = _checked_hue(split_suites(power), hue)
    resolved = below_nyquist(power.sel(k=slice(None, power.attrs.get("k_nyquist"))))
    parts, ax = named_parts([resolved.compute()]), axes_or_new(ax)
    arrays = [below_nyquist(part.values).transpose(..., "k") for part in parts]
    colours = _colours_with_bar(arrays, name, ax) if name else None
    keys = []
    for number, (part, array) in enumerate(zip(parts, arrays, strict=True)):
        own = f"C{number}" if part.name and not name else None
        style: Any = part.style if name else "-"
        for row, curve in enumerate(np.atleast_2d(array.values)):
            if not part.name or np.isfinite(curve).any():
                colour = colours[number][row] if colours else own
                ax.plot(array.k, curve, color=colour, linestyle=style)
        if part.name and array.notnull().any():  # The legend gets one line for all of its runs.
            keys.append(Line2D([], [], color=own or "0.2", linestyle=style, label=part.name))
    if keys:
        ax.legend(handles=keys, frameon=False)
    values = np.concatenate([array.values.ravel() for array in arrays])
    long_name = None if is_combined(power) else power.attrs.get("long_name")
    is_positive_spectrum = long_name == "power spectrum" and not has_negative(ax, values)
    set_y_scale(ax, is_positive_spectrum or spans_decades(values), values)
    set_k_axis(ax, resolved.k)
    ax.set_ylabel(label or _RATIO_LABELS.get(str(long_name)) or axis_label(resolved))
    return ax


def set_k_axis(ax: Axes, k: xr.DataArray) -> None:
    """Make the horizontal axis a logarithmic one of `k`, with plain numbers at its ticks."""
    ax.set(xscale="log", xlabel=axis_label(k, "$k$"))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(ticker.LogFormatter(minor_thresholds=(1, 0.4)))
    space_log_ticks(ax)


def _checked_hue(parts: list[xr.DataArray], hue: str | None) -> str | None:
    """Return the coordinate that colours the runs of some suites and volumes, if there is one."""
    if "run" not in parts[0].dims or (hue is None and len(parts) > 1):
        return None
    name = canonical_name(hue or "Omega0")
    numeric_coords = [
        str(key)
        for key, coord in parts[0].coords.items()
        if coord.dims == ("run",) and coord.dtype.kind in "iuf"
    ]
    check_choice("parameter", name, numeric_coords)
    return name


def _colours_with_bar(parts: list[xr.DataArray], name: str, ax: Axes) -> list[np.ndarray]:
    """Return each part's RGBA colours of its runs, by the parameter `name`, and draw their bar.

    NaN is grey. The scale is logarithmic for a parameter that is sampled in the logarithm.
    """
    values = np.concatenate([part[name].values for part in parts])
    suite = suite_of_result(next((p for p in parts if p[name].notnull().any()), parts[0]))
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
    return [colours.to_rgba(np.ma.masked_invalid(part[name].values)) for part in parts]
