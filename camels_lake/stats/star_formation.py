"""The cosmic density of star formation, from a run's log or from its gas."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.box.box import Box
from camels_lake.box.sfr import logged_rates, opened_log
from camels_lake.errors import MissingDataError, UsageError, check_choice
from camels_lake.results.statistic import Scope, statistic
from camels_lake.schema.products import SNAPSHOT
from camels_lake.stats.bins import increasing
from camels_lake.stats.sums import Stream, summing_bytes

Redshifts = Sequence[float] | np.ndarray | None

_REACH = 1e-3  # in a: a log may end one time step short of its last output
_STEP_BYTES = 200  # the columns of a log, and their copies
_PRODUCTS = {"log": "sfr", "gas": SNAPSHOT}
_DEFINITIONS = {
    "log": "the rate of all gas in sfr.txt, linear in z between its steps, over the volume",
    "gas": "the sum of StarFormationRate over the gas, over the volume",
}


def _settle(scope: Scope, source: str, z: Redshifts) -> dict[str, str]:
    check_choice("source", source, ("auto", *_PRODUCTS))
    if source == "auto":
        source = "log" if z is not None or scope.has("sfr") else "gas"
    return {"source": source}


def _needs(source: str, **_: Any) -> list[str]:
    return [_PRODUCTS[source]]


def _grid(z: Redshifts) -> np.ndarray:
    if z is None:
        return np.linspace(0, 10, 10_000)
    return increasing("The redshifts in z=", z, 1, limits.REDSHIFTS.most)


def _template(box: Box, source: str, z: Redshifts) -> xr.DataArray:
    attrs = {
        "long_name": "star-formation-rate density",
        "units": "Msun/yr/cMpc^3",
        "source": source,
        "definition": _DEFINITIONS[source],
    }
    name = "star_formation_rate_density"
    if source == "gas":
        if z is not None:
            raise UsageError("The gas gives one number a snapshot. Choose those with sel(z=...).")
        return xr.DataArray(np.nan, name=name, attrs=attrs)
    grid = _grid(z)
    coords = {"z": ("z", grid, {"long_name": "redshift", "units": "1"})}
    return xr.DataArray(np.full(len(grid), np.nan), coords, "z", name, attrs)


def _bytes(box: Box, source: str, **_: Any) -> int:
    if source == "gas":
        return summing_bytes(box, 0)
    return _STEP_BYTES * (sum(box.stored.unit_of("sfr").rows) + limits.REDSHIFTS.most)


def _gas(box: Box) -> Stream:
    return Stream(box, "gas", ["StarFormationRate"])


def _inputs(box: Box, source: str, **_: Any) -> int:
    if source == "gas":
        _gas(box)
    else:
        opened_log(box.stored)
    return 0


def _volume(box: Box) -> float:
    if math.isnan(side := box.size / box.h):
        raise MissingDataError(
            f"The volume of {box.stored.label} needs its size and h, which the lake lacks. "
            "Ingest one of its catalogs or snapshots."
        )
    return side**3


def _add_rates(sums: np.ndarray, rates: np.ndarray) -> None:
    sums += rates.sum(dtype=float)


def _logged_rate(box: Box, z: np.ndarray) -> np.ndarray:
    times, rates = (values[::-1] for values in logged_rates(box.stored))
    if not len(times):
        return np.full(len(z), np.nan)
    covered = (times[0] * (1 + z) >= 1 - _REACH) & (times[-1] * (1 + z) <= 1 + _REACH)
    return np.where(covered, np.interp(z, 1 / times - 1, rates), np.nan)


@statistic(
    version=1, settle=_settle, needs=_needs, template=_template, memory=_bytes, inputs=_inputs
)
def star_formation_rate_density(
    box: Box, *, source: Literal["auto", "log", "gas"] = "auto", z: Redshifts = None
) -> np.ndarray:
    """In Msun/yr per comoving Mpc^3, without h: the volume is worked out with the run's own.

    From the "log" it is one curve a run over `z`, by default 10,000 redshifts from 0 to 10, and
    NaN where the log does not reach. From the "gas" it is one number a box, for which one field
    is streamed. "auto" takes the log if a selected run has one or `z` is given.
    """
    rate = _logged_rate(box, _grid(z)) if source == "log" else _gas(box).total(_add_rates, ())
    return np.asarray(rate / _volume(box))
