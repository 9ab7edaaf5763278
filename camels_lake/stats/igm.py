"""The power law between temperature and density in the intergalactic medium."""

import math
from typing import Any

import numpy as np
import xarray as xr

from camels_lake.box.box import Box
from camels_lake.errors import UsageError
from camels_lake.kernels.gas_sums import add_moments, rows_in_window
from camels_lake.results.statistic import statistic
from camels_lake.stats.bins import increasing
from camels_lake.stats.sums import Stream, floats, opening, summing_bytes

_LEAST_SPREAD = 1e-5  # dex in density; a slope over less is one of rounding errors
_VARIABLES = {
    "T0": ("temperature at the mean density", "K"),
    "gamma": ("index of the temperature-density relation", "1"),
    "scatter": ("root mean square of log10 T about the fit", "dex"),
    "cells": ("gas cells in the fit", "1"),
}


def _stream(box: Box, weight: str | None, where: str | None, **_: Any) -> Stream:
    weights = [] if weight is None else [weight]
    return Stream(box, "gas", ["Overdensity", "Temperature", *weights], where=where)


def _window(word: str, limits: tuple[float, float]) -> list[float]:
    low, high = increasing(f"The limits in {word}=", limits, 2, 2).tolist()
    if low < 0:
        raise UsageError(f"The limits in {word}= are not logarithms, so cannot start at {low:g}.")
    return [low, high]


def _template(
    box: Box,
    overdensity: tuple[float, float],
    temperature: tuple[float, float],
    weight: str | None,
    where: str | None,
) -> xr.Dataset:
    attrs = {
        "long_name": "temperature-density relation of the IGM",
        "definition": "least squares of log10 T = log10 T0 + (gamma - 1) log10 overdensity",
        "overdensity": _window("overdensity", overdensity),
        "temperature": _window("temperature", temperature),
        "weight": weight or "none",
        "where": where or "all cells",
    }
    variables = {
        name: ((), np.nan, {"long_name": about, "units": units})
        for name, (about, units) in _VARIABLES.items()
    }
    return xr.Dataset(variables, attrs=attrs)


def _fit(sums: np.ndarray) -> dict[str, float]:
    cells, weight = sums[:2].tolist()
    fit = dict.fromkeys(_VARIABLES, math.nan) | {"cells": cells}
    if not weight > 0:
        return fit
    x, y, xx, xy, yy = sums[2:] / weight
    variance, covariance = xx - x * x, xy - x * y
    if not variance > _LEAST_SPREAD**2:
        return fit
    slope = covariance / variance
    with np.errstate(over="ignore"):
        t0 = 10 ** (y - slope * x)
    scatter = math.sqrt(max(yy - y * y - slope * covariance, 0))
    return fit | {"T0": t0, "gamma": 1 + slope, "scatter": scatter}


@statistic(
    version=1,
    needs="snapshot",
    template=_template,
    memory=lambda box, **_: summing_bytes(box, 0),
    inputs=opening(_stream),
)
def igm_temperature(
    box: Box,
    *,
    overdensity: tuple[float, float] = (0, 100),
    temperature: tuple[float, float] = (0, 1e5),
    weight: str | None = None,
    where: str | None = None,
) -> xr.Dataset:
    """`T0` in K and `gamma` of T = T0 overdensity^(gamma - 1), with `scatter` and `cells`.

    Least squares in the logarithms, over the gas cells strictly inside both windows that meet
    `where`. The default is the SB35 paper's window; `overdensity=(1, 10)` is the common narrower
    one. Cells count alike unless a field is their `weight`. Overdensity is relative to the run's
    own baryons. NaN unless there are cells of different densities. Streams three fields.
    """
    result = _template(box, overdensity, temperature, weight, where)
    limits = np.array([overdensity, temperature], float)

    def add(sums: np.ndarray, density: np.ndarray, kelvin: np.ndarray, *given: np.ndarray) -> None:
        rows = rows_in_window(floats(density), floats(kelvin), limits)
        x, y = (floats(values.take(rows)) for values in (density, kelvin))
        weights = floats(given[0].take(rows)) if given else None
        if weights is not None and (weights < 0).any():
            raise UsageError(f"{weight} cannot weight a fit, since it has negative values.")
        sums[0] += len(rows)
        add_moments(sums[1:], np.log10(x, out=x), np.log10(y, out=y), weights)

    return result.copy(data=_fit(_stream(box, weight, where).total(add, 7)))
