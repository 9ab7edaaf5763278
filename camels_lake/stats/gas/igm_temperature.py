"""The power law between temperature and density in the intergalactic medium."""

import math
from dataclasses import dataclass

import numpy as np
import xarray as xr

from camels_lake.box import Box, FieldStream
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError
from camels_lake.kernels.reductions.gas_sums import add_line_fit_sums, rows_within_limits
from camels_lake.results import statistic
from camels_lake.stats.arrays import as_floats
from camels_lake.stats.bins import check_not_logarithms, checked_increasing
from camels_lake.stats.gas.streamed import StreamedStatistic
from camels_lake.stats.whole_box import check_whole_box

_MIN_DENSITY_SPREAD = 1e-5  # in dex of density; a slope over a smaller range is only rounding error
_VARIABLES = {
    "T0": ("temperature at the mean density", "K"),
    "gamma": ("index of the temperature-density relation", "1"),
    "scatter": ("root mean square of log10 T about the fit", "dex"),
    "cells": ("gas cells in the fit", "1"),
}


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class IgmTemperature(StreamedStatistic):
    """Fit the relation T = T0 overdensity^(gamma - 1) to the intergalactic gas.

    The fit is by least squares of log T on log overdensity, over the cells that lie strictly inside
    both windows. The default windows are those of the SB35 paper. Reads the density and temperature
    of all gas, a block at a time.

    Parameters
    ----------
    {statistics.BOX}
    overdensity
        The lower and upper limit of a cell's density, over the run's own mean density of baryons.
        (1, 10) is a common narrower window.
    temperature
        The lower and upper limit of a cell's temperature, in K.
    weight
        A field that weights the cells, such as "Masses" or "Volume". By default all count equally.
    where
        A further condition on the cells, in comoving units. By default there is none.

    Returns
    -------
    xarray.Dataset
        The scalars ``T0`` in K, ``gamma``, the ``scatter`` about the fit in dex, and the number of
        ``cells``. The first three are NaN unless there are cells of different densities.

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> fit = lake.apply(cl.stats.igm_temperature, overdensity=(1, 10))
    >>> list(fit), fit.T0.dims, fit.T0.units
    (['T0', 'gamma', 'scatter', 'cells'], ('run',), 'K')
    """

    overdensity: tuple[float, float] = (0, 100)
    temperature: tuple[float, float] = (0, 1e5)
    weight: str | None = None
    where: str | None = None

    def stream(self, box: Box) -> FieldStream:
        """Open the gas's overdensity and temperature, and its weight if there is one."""
        weights = [] if self.weight is None else [self.weight]
        return box.stream("gas", ["Overdensity", "Temperature", *weights], where=self.where)

    def template(self, box: Box) -> xr.Dataset:
        """Check the density and temperature limits, and return a labelled result of NaN."""
        check_whole_box(box, "the temperature of its intergalactic gas")
        check_not_logarithms("temperature=", _checked_window("temperature", self.temperature), "K")
        attrs = {
            "long_name": "temperature-density relation of the IGM",
            "definition": "least squares of log10 T = log10 T0 + (gamma - 1) log10 overdensity",
            "overdensity": _checked_window("overdensity", self.overdensity),
            "temperature": _checked_window("temperature", self.temperature),
            "weight": self.weight or "none",
            "where": self.where or "all cells",
        }
        variables = {
            name: ((), np.nan, {"long_name": long_name, "units": units})
            for name, (long_name, units) in _VARIABLES.items()
        }
        return xr.Dataset(variables, attrs=attrs)

    def compute(self, box: Box) -> xr.Dataset:
        """Read the gas, and return the labelled fit."""
        result, limits = self.template(box), np.array([self.overdensity, self.temperature], float)

        def add_block(
            sums: np.ndarray,
            density: np.ndarray,
            kelvin: np.ndarray,
            weights: np.ndarray | None = None,
        ) -> None:
            """Add the cells within the density and temperature limits to the fit's `sums`.

            `sums` is changed in place, and is laid out as `_fit_from` takes it. A negative weight
            raises a UsageError.
            """
            rows = rows_within_limits(as_floats(density), as_floats(kelvin), limits)
            x, y = (as_floats(values.take(rows)) for values in (density, kelvin))
            if weights is not None:
                weights = as_floats(weights.take(rows))
                if (weights < 0).any():
                    raise UsageError(
                        f"{self.weight} cannot weight a fit, since it has negative values."
                    )
            sums[0] += len(rows)
            add_line_fit_sums(sums[1:], np.log10(x, out=x), np.log10(y, out=y), weights)

        return result.copy(data=_fit_from(self.stream(box).total(add_block, 7)))


igm_temperature = statistic(IgmTemperature, id="igm_temperature", version=1, needs="snapshot")


def _checked_window(option: str, limits: tuple[float, float]) -> list[float]:
    """Return `limits` as [low, high], or raise a UsageError unless 0 <= low < high < inf."""
    low, high = checked_increasing(f"The limits in {option}=", limits, 2, 2).tolist()
    if low < 0:
        raise UsageError(f"The limits in {option}= are not logarithms, so cannot start at {low:g}.")
    return [low, high]


def _fit_from(sums: np.ndarray) -> dict[str, float]:
    """Return T0, gamma, scatter and cells from the sums of a least-squares fit.

    `sums` has the number of cells, and then the weighted sums of 1, x, y, x^2, xy and y^2, where x
    and y are log10 of the overdensity and of the temperature. All but `cells` are NaN if there is
    no weight, or almost no spread in density.
    """
    cells, weight = sums[:2].tolist()
    no_fit = dict.fromkeys(_VARIABLES, math.nan) | {"cells": cells}
    if not weight > 0:
        return no_fit
    x, y, xx, xy, yy = sums[2:] / weight
    variance, covariance = xx - x * x, xy - x * y
    if not variance > _MIN_DENSITY_SPREAD**2:
        return no_fit
    slope = covariance / variance
    with np.errstate(over="ignore"):
        t0 = 10 ** (y - slope * x)
    scatter = math.sqrt(max(yy - y * y - slope * covariance, 0))
    return {"T0": t0, "gamma": 1 + slope, "scatter": scatter, "cells": cells}
