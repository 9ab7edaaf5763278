"""The power law between temperature and density in the intergalactic medium."""

import math
from dataclasses import dataclass

import numpy as np
import xarray as xr

from camels_lake.box import Box, FieldStream, stream_bytes
from camels_lake.errors import UsageError
from camels_lake.kernels.reductions.gas_sums import add_line_fit_sums, rows_within_limits
from camels_lake.results import statistic
from camels_lake.stats.arrays import floats
from camels_lake.stats.bins import checked_increasing

_LEAST_SPREAD = 1e-5  # dex in density; a slope over less is one of rounding errors
_VARIABLES = {
    "T0": ("temperature at the mean density", "K"),
    "gamma": ("index of the temperature-density relation", "1"),
    "scatter": ("root mean square of log10 T about the fit", "dex"),
    "cells": ("gas cells in the fit", "1"),
}


def _window(word: str, limits: tuple[float, float]) -> list[float]:
    low, high = checked_increasing(f"The limits in {word}=", limits, 2, 2).tolist()
    if low < 0:
        raise UsageError(f"The limits in {word}= are not logarithms, so cannot start at {low:g}.")
    return [low, high]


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


@dataclass(frozen=True, kw_only=True)
class IgmTemperature:
    """`T0` in K and `gamma` of T = T0 overdensity^(gamma - 1), with `scatter` and `cells`.

    Least squares in the logarithms, over the gas cells strictly inside both windows that meet
    `where`. The default is the SB35 paper's window; `overdensity=(1, 10)` is the common narrower
    one. Cells count alike unless a field is their `weight`. Overdensity is relative to the run's
    own baryons. NaN unless there are cells of different densities. Streams three fields.
    """

    overdensity: tuple[float, float] = (0, 100)
    temperature: tuple[float, float] = (0, 1e5)
    weight: str | None = None
    where: str | None = None

    def _stream(self, box: Box) -> FieldStream:
        weights = [] if self.weight is None else [self.weight]
        return box.stream("gas", ["Overdensity", "Temperature", *weights], where=self.where)

    def template(self, box: Box) -> xr.Dataset:
        attrs = {
            "long_name": "temperature-density relation of the IGM",
            "definition": "least squares of log10 T = log10 T0 + (gamma - 1) log10 overdensity",
            "overdensity": _window("overdensity", self.overdensity),
            "temperature": _window("temperature", self.temperature),
            "weight": self.weight or "none",
            "where": self.where or "all cells",
        }
        variables = {
            name: ((), np.nan, {"long_name": about, "units": units})
            for name, (about, units) in _VARIABLES.items()
        }
        return xr.Dataset(variables, attrs=attrs)

    def memory(self, box: Box) -> int:
        return stream_bytes(box.row_counts(), 0)

    def inputs(self, box: Box) -> int:
        self._stream(box)
        return 0

    def compute(self, box: Box) -> xr.Dataset:
        result, limits = self.template(box), np.array([self.overdensity, self.temperature], float)

        def add(
            sums: np.ndarray, density: np.ndarray, kelvin: np.ndarray, *given: np.ndarray
        ) -> None:
            rows = rows_within_limits(floats(density), floats(kelvin), limits)
            x, y = (floats(values.take(rows)) for values in (density, kelvin))
            weights = floats(given[0].take(rows)) if given else None
            if weights is not None and (weights < 0).any():
                raise UsageError(
                    f"{self.weight} cannot weight a fit, since it has negative values."
                )
            sums[0] += len(rows)
            add_line_fit_sums(sums[1:], np.log10(x, out=x), np.log10(y, out=y), weights)

        return result.copy(data=_fit(self._stream(box).total(add, 7)))


igm_temperature = statistic(IgmTemperature, id="igm_temperature", version=1, needs="snapshot")
