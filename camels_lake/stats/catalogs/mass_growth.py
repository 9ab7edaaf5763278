"""How halos gained their mass, from the main branches of their merger trees."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from camels_lake.box import ID, Box, Catalog
from camels_lake.errors import MissingDataError, UsageError, check_choice, check_flags
from camels_lake.limits import BINS
from camels_lake.results import statistic
from camels_lake.schema.trees import NO_NODE, TREE_KINDS
from camels_lake.stats.bins import Bins, checked_increasing
from camels_lake.stats.catalogs.binned import QuantityLabel, meaning_of
from camels_lake.stats.catalogs.relations import BinnedSummary
from camels_lake.where import parse

_REDSHIFTS = np.geomspace(1, 11, 41) - 1
_SLACK = 0.01  # in log(1 + z): a run's first and last outputs miss their round redshifts a little


@dataclass(frozen=True, kw_only=True)
class MassGrowth(BinnedSummary):
    """The mass of host halos' main progenitors, over (the `mass` that they have in this box, `z`).

    `trees` is sublink or sublink_gal, for M200c, or consistent_trees, for Mvir. `y` follows another
    field back instead, and `relative` divides each history by its value in this box. Histories are
    interpolated in log(1 + z) to the redshifts `z`, are 0 before their branch begins, and NaN
    outside the trees' outputs. `summary` and the result are as for `relation`. Reads the trees.
    """

    bins: Bins = 3
    limits: tuple[float, float] | None = (1e11, 1e14)
    kind: str = field(init=False)
    x: str = ""
    y: str = ""
    trees: str = "sublink"
    z: Sequence[float] | None = None
    relative: bool = False

    def __post_init__(self) -> None:
        check_choice("kind of tree", self.trees, TREE_KINDS)
        check_flags(vars(self), "relative")
        self.of_hosts("rockstar" if TREE_KINDS[self.trees].catalog == "rockstar" else "halos")
        super().__post_init__()
        if self.redshifts[0] < 0:
            raise UsageError(f"Redshifts start at 0 or above, not at {self.redshifts[0]:g}.")

    @property
    def redshifts(self) -> np.ndarray:
        return (
            _REDSHIFTS if self.z is None else checked_increasing("Redshifts", self.z, 1, BINS.most)
        )

    def needs(self) -> tuple[str, ...]:
        return (*super().needs(), self.trees)

    @property
    def along(self) -> dict[str, Any]:
        return {"z": ("z", self.redshifts, {"long_name": "redshift", "units": "1"})}

    def about(self, catalog: Catalog) -> tuple[QuantityLabel, dict[str, Any]]:
        long_name, units = meaning_of(catalog, self.y or self.x)
        if self.relative:
            long_name, units = f"{long_name}, over its last value", "1"
        return QuantityLabel(long_name, units), {"y": self.y or self.x, "trees": self.trees}

    def values(self, box: Box, catalog: Catalog, rows: np.ndarray) -> np.ndarray:
        found = np.full((len(rows), len(self.redshifts)), np.nan)
        if not len(rows):
            return found
        y, start = parse(self.y or self.x), catalog.read_dataset([], rows)
        history = box.trees(self.trees).main_branch(start, y.names, units=self.units)
        history = history.sel(snapshot=slice(box.snapshot)).isel(snapshot=slice(None, None, -1))
        times, wanted = np.log1p(history.redshift.values[0]), np.log1p(self.redshifts)
        if not len(times) or history.snapshot[0] != box.snapshot:
            raise MissingDataError(f"The {self.trees} of {box.run} lack output {box.snapshot}.")
        if np.isnan(times).any():
            raise MissingDataError(
                f"Some outputs in the {self.trees} of {box.run} have no known time. "
                "Ingest the catalogs of all outputs."
            )
        exists = history[ID].values != NO_NODE
        values = np.full(exists.shape, y.evaluate(lambda name: history[name].values), float)
        # Before its branch begins a halo counts as nothing, or only early risers would be left.
        unborn = exists[:, ::-1].cumsum(axis=1)[:, ::-1] == 0
        values[unborn] = 0
        if self.relative:
            values /= np.where(values[:, :1] == 0, np.nan, values[:, :1])
        covered = (times[0] - _SLACK <= wanted) & (wanted <= times[-1] + _SLACK)
        for row in np.flatnonzero(exists[:, 0]):
            known = exists[row] | unborn[row]
            found[row, covered] = np.interp(wanted[covered], times[known], values[row, known])
        return found


mass_growth = statistic(MassGrowth, id="mass_growth", version=1)
