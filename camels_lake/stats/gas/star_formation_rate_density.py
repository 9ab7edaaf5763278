"""The cosmic density of star formation, from a run's log or from its gas."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.box import Box, FieldStream
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import MissingDataError, UsageError, check_choice
from camels_lake.results import SelectionContext, statistic
from camels_lake.schema.products import SNAPSHOT
from camels_lake.stats.bins import checked_increasing
from camels_lake.stats.gas.streamed import StreamedStatistic
from camels_lake.stats.whole_box import check_whole_box

_LOG_TOLERANCE = 1e-3  # relative, in a: a log may end one time step short of the last output
_BYTES_PER_STEP = 200  # the columns of a log, and their copies
_SUBJECT = "its star formation per volume"
_PRODUCTS = {"log": "sfr", "gas": SNAPSHOT}
_DEFINITIONS = {
    "log": "the rate of all gas in sfr.txt, linear in z between its steps, over the volume",
    "gas": "the sum of StarFormationRate over the gas, over the volume",
}


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class StarFormationRateDensity(StreamedStatistic):
    """Compute the cosmic star-formation-rate density, from a run's log or from a box's gas.

    Reads the run's ``sfr.txt``, or the ``StarFormationRate`` of all gas, a block at a time.

    Parameters
    ----------
    {statistics.BOX}
    source
        "log" gives one curve for a run, whichever snapshots are selected. "gas" gives one number
        for each box. "auto" uses the log if any selected run has one or if `z` is given, and
        otherwise the gas.
    z
        The rising redshifts to which the log is interpolated, linearly in z. The default is 10,000
        even steps from 0 to 10. It cannot be used with the gas.

    Returns
    -------
    xarray.DataArray
        The density in Msun/yr per comoving Mpc^3, without h, since the volume is computed with the
        run's own h. From the log it is over ``z``, and NaN where the log does not reach. From the
        gas it is a scalar. The attribute ``source`` says which was used.

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> history = lake.apply(cl.stats.star_formation_rate_density, z=[0, 1, 2])
    >>> history.dims, history.units
    (('run', 'z'), 'Msun/yr/cMpc^3')
    """

    source: Literal["auto", "log", "gas"] = "auto"
    z: Sequence[float] | np.ndarray | None = None

    def settle(self, scope: SelectionContext) -> dict[str, str]:
        """Return the options to replace: `source` as "log" or "gas" if it is "auto", and else {}.

        The log is chosen if `z` is given or any selected run has one. An unknown source raises a
        UsageError.
        """
        check_choice("source", self.source, ("auto", *_PRODUCTS))
        if self.source != "auto":
            return {}
        return {"source": "log" if self.z is not None or scope.has("sfr") else "gas"}

    def needs(self) -> list[str]:
        """Return the product to read, in a list: "sfr" for the log, or the snapshot for the gas."""
        return [_PRODUCTS[self.source]]

    @property
    def redshifts(self) -> np.ndarray:
        """The redshifts of a curve from the log: the option `z`, or the default ones."""
        if self.z is None:
            return np.linspace(0, 10, 10_000)
        return checked_increasing("The redshifts in z=", self.z, 1, limits.REDSHIFTS.most)

    def stream(self, box: Box) -> FieldStream:
        """Open the star-formation rate of the gas."""
        return box.stream("gas", "StarFormationRate")

    def template(self, box: Box) -> xr.DataArray:
        """Return a curve or a scalar that has all its labels, and NaN for its values.

        The log gives a curve over `z`. The gas gives a scalar, and raises a UsageError if `z` is
        given.
        """
        check_whole_box(box, _SUBJECT)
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
                    'source="gas" gives one number a snapshot, so it takes no z=. Choose the '
                    "snapshots with sel(z=...)."
                )
            return xr.DataArray(np.nan, name=name, attrs=attrs)
        redshifts = self.redshifts
        coords = {"z": ("z", redshifts, {"long_name": "redshift", "units": "1"})}
        return xr.DataArray(np.full(len(redshifts), np.nan), coords, "z", name, attrs)

    def memory(self, box: Box) -> int:
        """Return the bytes that summing the gas, or interpolating the log, takes."""
        if self.source == "gas":
            return super().memory(box)
        return _BYTES_PER_STEP * (sum(box.row_counts("sfr")) + limits.REDSHIFTS.most)

    def inputs(self, box: Box) -> int:
        """Open the gas or the log, and return the bytes that are cached on the way: 0."""
        if self.source == "gas":
            return super().inputs(box)
        box.sfr_columns()
        return 0

    def compute(self, box: Box) -> np.ndarray:
        """Return the unlabelled density in Msun/yr/cMpc^3: over z from the log, or of the gas."""
        check_whole_box(box, _SUBJECT)
        if self.source == "log":
            return _logged_rates(box, self.redshifts) / _comoving_volume(box)
        return np.asarray(self.stream(box).total(_add_rates, ()) / _comoving_volume(box))


star_formation_rate_density = statistic(
    StarFormationRateDensity, id="star_formation_rate_density", version=1
)


def _comoving_volume(box: Box) -> float:
    """Return the volume of a box in comoving Mpc^3, without h.

    Raises a MissingDataError if the lake lacks the box's size or h.
    """
    side = box.size / box.h
    if not side > 0:
        raise MissingDataError(
            f"The volume of {box.label} needs its size and h, which the lake lacks. "
            "Ingest one of its catalogs or snapshots."
        )
    return side**3


def _add_rates(total: np.ndarray, rates: np.ndarray) -> None:
    """Add the star-formation rates of one block of cells to `total`."""
    total += rates.sum(dtype=float)


def _logged_rates(box: Box, z: np.ndarray) -> np.ndarray:
    """Return the run's total star-formation rate in Msun/yr, interpolated from its log to `z`.

    It is NaN at redshifts that the log does not reach.
    """
    a, rates = (values[::-1] for values in box.sfr_columns().rates())  # latest first
    if not len(a):
        return np.full(len(z), np.nan)
    covered = (a[0] * (1 + z) >= 1 - _LOG_TOLERANCE) & (a[-1] * (1 + z) <= 1 + _LOG_TOLERANCE)
    return np.where(covered, np.interp(z, 1 / a - 1, rates), np.nan)
