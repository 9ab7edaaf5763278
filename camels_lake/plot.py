"""Pictures of results."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from camels_lake.errors import UsageError, check_choice
from camels_lake.schema.parameters import PARAMETERS, canonical_name


def new_figure(columns: int = 1, rows: int = 1, title: str | None = None) -> Figure:
    """Panels that need no screen, for scripts that only save them."""
    figure = Figure(figsize=(5.2 * columns, 4.2 * rows), layout="constrained")
    figure.subplots(rows, columns)
    if title:
        figure.suptitle(title)
    return figure


def _current_axes() -> Axes:
    import matplotlib.pyplot as plt

    return plt.gca()


def _label(array: xr.DataArray) -> str:
    name, units = array.attrs.get("long_name", array.name), array.attrs.get("units")
    return f"{name} [{units}]" if units else str(name)


def spectra(power: xr.DataArray, *, hue: str = "Omega0", ax: Axes | None = None) -> Axes:
    """One curve a run up to the Nyquist frequency, coloured by the parameter `hue`."""
    if set(power.dims) != {"run", "k"}:
        raise UsageError(f"Spectra over (run, k) can be drawn, not over {power.dims}.")
    hue = canonical_name(hue)
    check_choice(
        "parameter", hue, (str(name) for name, c in power.coords.items() if c.dims == ("run",))
    )
    ax = ax or _current_axes()
    shown = power.sel(k=slice(None, power.attrs.get("k_nyquist"))).transpose("run", "k").compute()
    values, known = shown[hue].values, PARAMETERS.get(hue)
    logarithmic = known is not None and known.log and np.all(values > 0)
    colours: Any = ScalarMappable(LogNorm() if logarithmic else Normalize(), "viridis")
    colours.set_array(values)
    for curve, colour in zip(shown.values, colours.to_rgba(values), strict=True):
        ax.loglog(shown.k, curve, color=colour)
    ax.set(xlabel=_label(shown.k), ylabel=_label(shown))
    ax.figure.colorbar(colours, ax=ax, label=f"${known.symbol}$" if known else hue)
    return ax
