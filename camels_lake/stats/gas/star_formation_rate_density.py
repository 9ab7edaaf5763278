"""The cosmic density of star formation, from a run's log or from its gas."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.box import Box, stream_bytes
from camels_lake.errors import MissingDataError, UsageError, check_choice
from camels_lake.results import SelectionContext, statistic
from camels_lake.schema.products import SNAPSHOT
from camels_lake.stats.bins import checked_increasing

Redshifts = Sequence[float] | np.ndarray | None

_REACH = 1e-3  # in a: a log may end one time step short of its last output
_STEP_BYTES = 200  # the columns of a log, and their copies
_PRODUCTS = {"log": "sfr", "gas": SNAPSHOT}
_DEFINITIONS = {
    "log": "the rate of all gas in sfr.txt, linear in z between its steps, over the volume",
    "gas": "the sum of StarFormationRate over the gas, over the volume",
}


def _grid(z: Redshifts) -> np.ndarray:
    if z is None:
        return np.linspace(0, 10, 10_000)
    return checked_increasing("The redshifts in z=", z, 1, limits.REDSHIFTS.most)


def _volume(box: Box) -> float:
    if math.isnan(side := box.size / box.h):
        raise MissingDataError(
            f"The volume of {box.label} needs its size and h, which the lake lacks. "
            "Ingest one of its catalogs or snapshots."
        )
    return side**3


def _add_rates(sums: np.ndarray, rates: np.ndarray) -> None:
    sums += rates.sum(dtype=float)


def _logged_rate(box: Box, z: np.ndarray) -> np.ndarray:
    times, rates = (values[::-1] for values in box.sfr_columns().rates())
    if not len(times):
        return np.full(len(z), np.nan)
    covered = (times[0] * (1 + z) >= 1 - _REACH) & (times[-1] * (1 + z) <= 1 + _REACH)
    return np.where(covered, np.interp(z, 1 / times - 1, rates), np.nan)


@dataclass(frozen=True, kw_only=True)
class StarFormationRateDensity:
    """In Msun/yr per comoving Mpc^3, without h: the volume is worked out with the run's own.

    From the "log" it is one curve a run over `z`, by default 10,000 redshifts from 0 to 10, and
    NaN where the log does not reach. From the "gas" it is one number a box, for which one field
    is streamed. "auto" takes the log if a selected run has one or `z` is given.
    """

    source: Literal["auto", "log", "gas"] = "auto"
    z: Redshifts = None

    def settle(self, scope: SelectionContext) -> dict[str, str]:
        check_choice("source", self.source, ("auto", *_PRODUCTS))
        if self.source != "auto":
            return {}
        return {"source": "log" if self.z is not None or scope.has("sfr") else "gas"}

    def needs(self) -> list[str]:
        return [_PRODUCTS[self.source]]

    def template(self, box: Box) -> xr.DataArray:
        attrs = {
            "long_name": "star-formation-rate density",
            "units": "Msun/yr/cMpc^3",
            "source": self.source,
            "definition": _DEFINITIONS[self.source],
        }
        name = "star_formation_rate_density"
        if self.source == "gas":
            if self.z is not None:
                raise UsageError(
                    "The gas gives one number a snapshot. Choose those with sel(z=...)."
                )
            return xr.DataArray(np.nan, name=name, attrs=attrs)
        grid = _grid(self.z)
        coords = {"z": ("z", grid, {"long_name": "redshift", "units": "1"})}
        return xr.DataArray(np.full(len(grid), np.nan), coords, "z", name, attrs)

    def memory(self, box: Box) -> int:
        if self.source == "gas":
            return stream_bytes(box.row_counts(), 0)
        return _STEP_BYTES * (sum(box.row_counts("sfr")) + limits.REDSHIFTS.most)

    def inputs(self, box: Box) -> int:
        if self.source == "gas":
            box.stream("gas", "StarFormationRate")
        else:
            box.sfr_columns()
        return 0

    def compute(self, box: Box) -> np.ndarray:
        if self.source == "log":
            return _logged_rate(box, _grid(self.z)) / _volume(box)
        return np.asarray(
            box.stream("gas", "StarFormationRate").total(_add_rates, ()) / _volume(box)
        )


star_formation_rate_density = statistic(
    StarFormationRateDensity, id="star_formation_rate_density", version=1
)
