"""How a curve responds to the parameters that matter most to it."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from camels_lake.errors import UsageError, check_count
from camels_lake.plot.figures import as_text, axes_or_new, label_of
from camels_lake.plot.spreads import curve, resolved
from camels_lake.schema.parameters import PARAMETERS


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
    ax, label = axes_or_new(ax), label or f"{label_of(slopes)}\nover the parameter's range"
    for change in changes[np.sort(np.argsort(-strength, kind="stable")[:most])]:
        name = change.parameter.item()
        symbol = f"${PARAMETERS[name].symbol}$" if name in PARAMETERS else as_text(name)
        curve(change, name=symbol, label=label, ax=ax)
    ax.grid(axis="y", color="0.9")
    return ax
