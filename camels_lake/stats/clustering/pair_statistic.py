"""What the statistics of pairs of halos share: their options, their labels, and the counting."""

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from camels_lake.box import Box
from camels_lake.errors import (
    UsageError,
    check_choice,
    check_flags,
    check_units,
    check_unused,
    is_positive,
    short_repr,
)
from camels_lake.kernels.spatial.leaf_pairs import PairSearch
from camels_lake.kernels.spatial.pair_counts import count_pairs
from camels_lake.kernels.spatial.pair_sums import POLES, LeafWeights, sum_pairs
from camels_lake.kernels.spatial.tree import BoundingBoxTree, build_tree
from camels_lake.runtime.threads import cores, thread_map
from camels_lake.schema.halos import HALO_KINDS
from camels_lake.stats.arrays import dot
from camels_lake.stats.bins import Bins, are_edges, bin_edges, bin_labels, logarithms_error
from camels_lake.stats.clustering.weighted_halos import HaloPoints, WeightedHalos
from camels_lake.stats.whole_box import check_size_known, check_whole_box, exceeds_half_box
from camels_lake.where import parse

LENGTH_UNIT = "cMpc/h"

_LEAST_EDGE = 1e-9  # cMpc/h, far below the precision of any catalog's positions
_BYTES_PER_ROW, _BYTES_PER_ROW_AND_CORE = 256, 3
_SMALL_SAMPLE = 50_000  # points; below this, each box gets a core, and not each a share of all


class PairTotals(NamedTuple):
    """The ordered pairs of one box in each bin, each weighted by the product of its weights."""

    found: np.ndarray  # DD over (pole, bin)
    expected: np.ndarray  # RR over (bin,): the mean DD of the same points placed at random

    @property
    def excess(self) -> np.ndarray:
        """The correlation function over (pole, bin), which is NaN if the box has no pairs."""
        poles = np.array(POLES[: len(self.found)])[:, None]
        expected = np.where(self.expected == 0, np.nan, self.expected)
        return (2 * poles + 1) * self.found / expected - (poles == 0)


@dataclass(frozen=True)
class PairStatistic:
    """The options of a statistic of pairs. A subclass adds `template` and `from_totals`."""

    kind: str = "subhalos"
    _: KW_ONLY
    where: str | None = None
    top: int | None = None
    by: str | None = None
    weight: str | None = None
    bins: Bins = 20
    limits: tuple[float, float] | None = (0.1, 12.5)
    log: bool = True
    cross: str | None = None
    cross_where: str | None = None
    cross_top: int | None = None
    cross_by: str | None = None
    cross_weight: str | None = None
    redshift_space: bool = False

    def __post_init__(self) -> None:
        """Raise a UsageError if an option is invalid, or has no effect."""
        check_flags(vars(self), "log redshift_space")
        if self.cross is None:
            check_unused(self, "cross_where cross_top cross_by cross_weight", "without cross=")
        self.check_samples()
        for option in ("bins", "limits"):
            check_units(option, getattr(self, option), LENGTH_UNIT)
        if are_edges(self.bins):
            check_unused(self, "limits log", "if bins= lists the edges")
        if self.edges[0] < 0:
            raise logarithms_error("the bins", self.edges, "separations are never negative")
        if (least := self.edges[self.edges > 0][0]) < _LEAST_EDGE:
            raise UsageError(
                f"The edge of a bin is 0 or at least {_LEAST_EDGE:g} {LENGTH_UNIT}, not {least:g}."
            )

    def check_samples(self) -> None:
        """Raise a UsageError if the kind, cut or weight of a sample is invalid."""
        for sample in self.samples:
            check_choice("kind of catalog", sample.kind, HALO_KINDS)
            parse(sample.weight)
            sample.cut  # noqa: B018 (parsing it is the check)

    @functools.cached_property
    def edges(self) -> np.ndarray:
        """The edges of the bins in comoving Mpc/h."""
        return bin_edges("bins", self.bins, self.limits, self.log)

    @property
    def samples(self) -> list[WeightedHalos]:
        """The sample whose pairs are counted, or the two of a cross-correlation."""
        weight, cross_weight = ("1" if w is None else w for w in (self.weight, self.cross_weight))
        first = WeightedHalos(self.kind, weight, self.where, self.top, self.by)
        if self.cross is None:
            return [first]
        cross_cut = self.cross_where, self.cross_top, self.cross_by
        return [first, WeightedHalos(self.cross, cross_weight, *cross_cut)]

    @property
    def has_multipoles(self) -> bool:
        """Whether pairs are also summed with the Legendre polynomials of their direction."""
        return False

    def max_dz(self, box: Box) -> float | None:
        """Return half the depth of cylindrical bins along z, or None if the bins are shells."""
        return None

    def needs(self) -> tuple[str, ...]:
        """Return the products that contain the catalogs."""
        return tuple(dict.fromkeys(HALO_KINDS[sample.kind].product for sample in self.samples))

    def inputs(self, box: Box) -> int:
        """Open the fields that will be read, and return the bytes that are cached on the way: 0."""
        for sample in self.samples:
            sample.open_fields(box, self.redshift_space)
        return 0

    def memory(self, box: Box) -> int:
        """Return the bytes that the pairs of this box need, if all its rows pass the cuts."""
        rows = sum(box.catalog_columns(sample.kind).rows for sample in self.samples)
        return rows * (_BYTES_PER_ROW + _BYTES_PER_ROW_AND_CORE * cores())

    def check_box(self, box: Box) -> None:
        """Raise an error for a zoom, a box of unknown size, or one too small for the bins."""
        check_whole_box(box, "a count of pairs against that of random points")
        check_size_known(box)
        check_within_half_box(box, "The last edge of the bins", self.edges[-1])

    def describe(self, box: Box) -> tuple[list[str], dict[str, Any], dict[str, Any]]:
        """Return a result's dimensions, its coordinates, and the attributes that define it.

        A box that does not suit the options, or lacks a field, raises an error.
        """
        self.check_box(box)
        self.inputs(box)
        max_dz = self.max_dz(box)
        dim, name = ("r", "separation") if max_dz is None else ("r_p", "projected separation")
        coords = bin_labels(dim, self.edges, {"long_name": name, "units": LENGTH_UNIT})
        attrs: dict[str, Any] = {"space": "redshift, along z" if self.redshift_space else "real"}
        for sample, prefix in zip(self.samples, ("", "cross_"), strict=False):
            stated = sample._asdict() | {"where": sample.where or "all rows"}
            attrs |= {prefix + key: value for key, value in stated.items() if value is not None}
        if max_dz is not None:
            attrs["pi_max"] = max_dz
        if self.has_multipoles:
            return ["ell", dim], coords | {"ell": list(POLES)}, attrs
        return [dim], coords, attrs

    def from_totals(self, box: Box, totals: PairTotals) -> Any:
        """Return a box's unlabelled arrays, given its pairs. A subclass must implement this."""
        raise NotImplementedError

    def compute(self, box: Box) -> Any:
        """Return the unlabelled arrays of one box."""
        return self.compute_many([box])[0]

    def compute_many(self, boxes: Sequence[Box]) -> list[Any]:
        """Read the boxes' catalogs together, and return the unlabelled arrays of each."""
        for box in boxes:
            self.check_box(box)
        samples = [s.read_points(boxes, self.redshift_space) for s in dict.fromkeys(self.samples)]
        jobs = [
            functools.partial(self._count, box.size, self.max_dz(box), first, second)
            for box, first, second in zip(boxes, samples[0], samples[-1], strict=True)
        ]
        is_small = max(len(points.rows) for each in samples for points in each) < _SMALL_SAMPLE
        totals = (thread_map if is_small else map)(lambda job: job(), jobs)
        return list(map(self.from_totals, boxes, totals))

    def _count(
        self, size: float, max_dz: float | None, first: HaloPoints, second: HaloPoints
    ) -> PairTotals:
        """Return the pairs of two samples, which may be the same object, in a box of this size.

        A row of a catalog that is in both samples is not paired with itself, in DD or in RR.
        """
        edges = np.minimum(self.edges, size / 2)
        if max_dz is None:
            volumes = 4 / 3 * np.pi * np.diff(edges**3)
        else:
            volumes = 2 * max_dz * np.pi * np.diff(edges**2)
        if not (len(first.rows) and len(second.rows)):
            poles = len(POLES) if self.has_multipoles else 1
            return PairTotals(np.zeros((poles, len(volumes))), np.zeros(len(volumes)))
        is_auto, first_tree = first is second, _tree_of(first, size)
        if self.cross not in (None, self.kind):  # rows of different catalogs are different objects
            second = second._replace(rows=second.rows + first.rows.max() + 1)
        second_tree = first_tree if is_auto else _tree_of(second, size)
        search = PairSearch(first_tree, second_tree, is_auto, edges**2, max_dz or np.inf)
        shared = _shared_weight(first, second)
        if self.has_multipoles or self.weight or self.cross_weight:
            first_weights = LeafWeights.of(first_tree, first.weights, first.rows)
            second_weights = LeafWeights.of(second_tree, second.weights, second.rows)
            found = sum_pairs(search, first_weights, second_weights, self.has_multipoles)
        else:
            found = count_pairs(search, round(shared))[None].astype(np.float64)
        all_pairs = first.weights.sum() * second.weights.sum() - shared
        return PairTotals(found, all_pairs * volumes / size**3)


def _tree_of(points: HaloPoints, size: float) -> BoundingBoxTree:
    """Return the tree of some points, of which there is at least one, in a box of this size."""
    return build_tree(
        lambda start, stop: points.positions[start:stop], [(0, len(points.rows))], size
    )


def _shared_weight(first: HaloPoints, second: HaloPoints) -> float:
    """Return the sum of w1 w2 over the rows that are in both samples."""
    if first is second:
        return dot(first.weights, first.weights)
    weight_of_row = np.zeros(max(first.rows.max(), second.rows.max()) + 1)
    weight_of_row[first.rows] = first.weights
    return dot(weight_of_row[second.rows], second.weights)


def check_pi_max(pi_max: Any) -> None:
    """Raise a UsageError unless the option `pi_max` is a positive length."""
    check_units("pi_max", pi_max, LENGTH_UNIT)
    is_scalar_array = getattr(pi_max, "shape", None) == ()
    if not is_positive(pi_max.item() if is_scalar_array else pi_max):
        raise UsageError(f"pi_max is a length above 0 in {LENGTH_UNIT}, not {short_repr(pi_max)}.")


def check_within_half_box(box: Box, subject: str, length: float) -> None:
    """Raise a UsageError if a separation, which `subject` names, exceeds half a box's side."""
    if exceeds_half_box(box, length):
        raise UsageError(
            f"{subject} is {length:g} {LENGTH_UNIT}, but {box.label} has a side of {box.size:g}. "
            f"A periodic box repeats its pairs beyond half of that, so choose at most "
            f"{box.size / 2:g}."
        )


def checked_max_dz(box: Box, pi_max: float) -> float:
    """Return the option `pi_max` for a box, or raise a UsageError if it exceeds half its side."""
    check_within_half_box(box, "pi_max", float(pi_max))
    return min(float(pi_max), box.size / 2)
