"""How halos gained their mass, from the main branches of their merger trees."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from camels_lake.box import ID, Box, Catalog
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import MissingDataError, UsageError, check_choice, check_flags
from camels_lake.limits import BINS
from camels_lake.results import statistic
from camels_lake.schema.trees import NO_NODE, TREE_KINDS
from camels_lake.stats.bins import Bins, checked_increasing
from camels_lake.stats.catalogs.binned import QuantityLabel, quantity_label
from camels_lake.stats.catalogs.summaries import BinnedSummary
from camels_lake.where import parse

_DEFAULT_REDSHIFTS = np.geomspace(1, 11, 41) - 1
# In log(1 + z). A run's first and last outputs miss their round redshifts by a little.
_TIME_TOLERANCE = 0.01


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class MassGrowth(BinnedSummary):
    """Summarise the mass histories of host halos, in bins of the mass that they have in this box.

    A history follows the halo's main progenitors, and is 0 before its branch begins. Halos that are
    in no tree are left out. Reads the box's catalog and the run's merger trees, and no particles.

    Parameters
    ----------
    {statistics.BOX}
    x
        What is binned: a field of the catalog, or an expression of its fields. The default is
        M200c, or ``Mvir`` with "consistent_trees".
    {statistics.BINNING}
    {statistics.SUMMARY}
    y
        The field or expression to follow back in time. The default is `x`.
    trees
        The merger trees: "sublink" or "sublink_gal" for Subfind's halos, or "consistent_trees" for
        Rockstar's.
    z
        The rising redshifts to which histories are interpolated, linearly in log(1 + z). The
        default is 41 redshifts from 0 to 10.
    relative
        Whether to divide each history by its value in this box.

    Returns
    -------
    xarray.Dataset
        The progenitors' mass as ``value``, over (mass, z). Both masses are in Msun/h by default. It
        is NaN at redshifts below the box's own, and above that of the trees' first output.
        {statistics.RELATION_VARIABLES}

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> growth = cl.stats.mass_growth(box, bins=[1e12, 1e13, 1e15], z=[0, 1, 2], relative=True)
    >>> dict(growth.value.sizes)
    {'mass': 2, 'z': 3}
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
        """Check the options, and set `kind`, `x` and `where` to the host halos of the trees."""
        check_choice("kind of tree", self.trees, TREE_KINDS)
        check_flags(vars(self), "relative")
        self.use_host_halos("rockstar" if TREE_KINDS[self.trees].catalog == "rockstar" else "halos")
        super().__post_init__()
        if self.redshifts[0] < 0:
            raise UsageError(f"Redshifts start at 0 or above, not at {self.redshifts[0]:g}.")

    @property
    def redshifts(self) -> np.ndarray:
        """The redshifts of the result: the option `z`, or the default ones."""
        if self.z is None:
            return _DEFAULT_REDSHIFTS
        return checked_increasing("Redshifts", self.z, 1, BINS.most)

    def needs(self) -> tuple[str, ...]:
        """Return the products that contain the catalog and the trees."""
        return (*super().needs(), self.trees)

    @property
    def extra_coords(self) -> dict[str, Any]:
        """The coordinate `z`, along which each history runs."""
        return {"z": ("z", self.redshifts, {"long_name": "redshift", "units": "1"})}

    def describe_values(self, catalog: Catalog) -> tuple[QuantityLabel, dict[str, Any]]:
        """Return the label of the quantity that is followed, and attributes that define it."""
        long_name, units = quantity_label(catalog, self.y or self.x)
        if self.relative:
            long_name, units = f"{long_name}, over its last value", "1"
        return QuantityLabel(long_name, units), {"y": self.y or self.x, "trees": self.trees}

    def row_values(self, box: Box, catalog: Catalog, rows: np.ndarray) -> np.ndarray:
        """Read the main branches of some rows, and return their histories over (row, z).

        A history is `y` (by default `x`) interpolated to `redshifts`, and with `relative` divided
        by its value in this box. It is 0 before the branch begins, and NaN outside the trees'
        outputs or for a halo in no tree. Raises a MissingDataError if the trees lack this output,
        or the time of any earlier one.
        """
        histories = np.full((len(rows), len(self.redshifts)), np.nan)
        if not len(rows):
            return histories
        y, halos = parse(self.y or self.x), catalog.read_dataset([], rows)
        trees = box.trees(self.trees, parameters=False)
        branches = trees.main_branch(halos, y.names, units=self.units)
        # From here on, outputs run back in time from this box, and times are log(1 + z).
        branches = branches.sel(snapshot=slice(box.snapshot)).isel(snapshot=slice(None, None, -1))
        times, result_times = np.log1p(branches.redshift.values[0]), np.log1p(self.redshifts)
        if not len(times) or branches.snapshot[0] != box.snapshot:
            raise MissingDataError(f"The {self.trees} of {box.run} lack output {box.snapshot}.")
        if np.isnan(times).any():
            raise MissingDataError(
                f"Some outputs in the {self.trees} of {box.run} have no known time. "
                "Ingest the catalogs of all outputs."
            )
        exists = branches[ID].values != NO_NODE
        values = np.full(exists.shape, y.evaluate(lambda name: branches[name].values), float)
        # Before its branch begins a halo counts as 0. Leaving it out would bias early times towards
        # the halos that formed first.
        before_branch = exists[:, ::-1].cumsum(axis=1)[:, ::-1] == 0
        values[before_branch] = 0
        if self.relative:
            values /= np.where(values[:, :1] == 0, np.nan, values[:, :1])
        latest, earliest = times[0] - _TIME_TOLERANCE, times[-1] + _TIME_TOLERANCE
        covered = (latest <= result_times) & (result_times <= earliest)
        covered_times = result_times[covered]
        for row in np.flatnonzero(exists[:, 0]):
            known = exists[row] | before_branch[row]  # a branch may skip outputs
            histories[row, covered] = np.interp(covered_times, times[known], values[row, known])
        return histories


mass_growth = statistic(MassGrowth, id="mass_growth", version=1)
