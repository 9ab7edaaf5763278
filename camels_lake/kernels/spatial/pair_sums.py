"""Summing the weights of pairs of points in bins of their separation, with Legendre multipoles.

All arithmetic is in float64. Each bin is summed by itself, and not as the difference of two running
totals, in which the heaviest pairs would swamp the light ones.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from camels_lake.kernels.intrinsics import simd
from camels_lake.kernels.intrinsics.simd import LANES, Vector
from camels_lake.kernels.spatial.leaf_pairs import (
    IMAGES,
    PairSearch,
    find_partners,
    image_of_leaf,
    squared_separations,
    sum_over_leaves,
)
from camels_lake.kernels.spatial.tree import BoundingBoxTree
from camels_lake.runtime.compiling import inline, kernel

POLES = 0, 2, 4


class LeafWeights(NamedTuple):
    """What the points of a tree carry, over (leaf, 16)."""

    weights: np.ndarray  # 0 for the padding of the last leaf
    ids: np.ndarray  # int64; points with the same ID are one object, and make no pair

    @classmethod
    def of(cls, tree: BoundingBoxTree, weights: np.ndarray, ids: np.ndarray) -> "LeafWeights":
        """Return the `weights` and `ids` of a tree's rows in the order of its leaves."""
        rows = np.minimum(tree.rows, len(weights))
        return cls(np.append(weights, 0.0)[rows], np.append(ids, -1)[rows])


def sum_pairs(
    search: PairSearch, first: LeafWeights, second: LeafWeights, multipoles: bool
) -> np.ndarray:
    """Return the sum of w1 w2 over the ordered pairs in each bin, over (pole, bin), on all cores.

    With `multipoles` there is a row for each of the `POLES`, whose terms are multiplied by that
    Legendre polynomial of the cosine to the z axis. Points that coincide have no direction, and
    add only to the first row.
    """
    zeros = np.zeros((len(POLES) if multipoles else 1, len(search.squared_edges) + 1))
    add = partial(_sum_leaves, search, first, second, second.weights.sum(axis=1))
    return sum_over_leaves(search, add, zeros)[:, 1:-1]


@kernel
def _sum_leaves(
    search: PairSearch,
    first: LeafWeights,
    second: LeafWeights,
    leaf_totals: np.ndarray,
    start: int,
    stop: int,
    sums: np.ndarray,
) -> None:
    """Add the pairs of leaves `start` to `stop` of the first tree to the output `sums[pole, slot]`.

    `leaf_totals` has the weight of each leaf of the second tree.
    """
    edges, is_isotropic = search.squared_edges, len(sums) == 1
    stack = np.empty((LANES * len(search.second.levels), 4), np.int64)
    partners = np.empty((len(leaf_totals), 5), np.int64)
    squares, terms = simd.scratch(np.float64), (simd.scratch(np.float64), simd.scratch(np.float64))
    lane_sums = np.zeros((sums.shape[1], len(POLES), LANES))
    for leaf in range(start, stop):
        weights, ids = simd.load(first.weights, leaf), simd.load(first.ids, leaf)
        for image in range(IMAGES):
            points = image_of_leaf(search.first, leaf, image)
            for row in range(find_partners(search, leaf, image, is_isotropic, stack, partners)):
                other, lowest, highest = partners[row, 0], partners[row, 2], partners[row, 3]
                own = weights * (2.0 if search.is_auto and other != leaf else 1.0)
                # Only a bin from 0 can have the pair of a point with itself.
                may_be_same = edges[0] == 0 and lowest == 1 and partners[row, 1] == 1
                if is_isotropic and lowest == highest and not (partners[row, 4] or may_be_same):
                    total = 0.0
                    for each in range(other, other + partners[row, 1]):
                        total += leaf_totals[each]
                    _add(lane_sums, lowest, 0, own * total)
                    continue
                least = _fill_squares(search, points, other, squares)
                if may_be_same:
                    _remove_same(ids, second.ids, other, squares)
                if not is_isotropic:
                    _fill_terms(search, points[2], other, second.weights, squares, terms)
                for slot in range(min(highest, len(edges) - 1), max(lowest, 1) - 1, -1):
                    limits = edges[slot - 1], edges[slot]
                    if not simd.bits(least < limits[1]):
                        break
                    if is_isotropic:
                        _add(lane_sums, slot, 0, own * _sum_bin(squares, limits, second, other))
                    else:
                        poles = _sum_poles(squares, limits, second, other, terms)
                        for pole in range(len(POLES)):
                            _add(lane_sums, slot, pole, own * poles[pole])
    for pole in range(len(sums)):
        for slot in range(sums.shape[1]):
            sums[pole, slot] += simd.total(simd.load(lane_sums, len(POLES) * slot + pole))


@inline
def _add(lane_sums: np.ndarray, slot: int, pole: int, values: Vector) -> None:
    """Add a vector to the output `lane_sums[slot, pole]`."""
    number = len(POLES) * slot + pole
    simd.store(lane_sums, number, simd.load(lane_sums, number) + values)


@inline
def _fill_squares(search: PairSearch, points: tuple, leaf: int, squares: np.ndarray) -> Vector:
    """Fill the output `squares[b, a]` for 16 `points` a and a leaf, and return each a's least."""
    least = simd.full(np.inf)
    for b in range(LANES):
        values = squared_separations(search, points, leaf, b)
        simd.store(squares, b, values)
        least = simd.minimum(values, least)
    return least


@inline
def _remove_same(ids: Vector, other_ids: np.ndarray, leaf: int, squares: np.ndarray) -> None:
    """Set `squares` to NaN where one of 16 `ids` is that of the point of a leaf."""
    for b in range(LANES):
        simd.store(squares, b, simd.where(ids == other_ids[leaf, b], np.nan, simd.load(squares, b)))


@inline
def _fill_terms(
    search: PairSearch,
    z: Vector,
    leaf: int,
    weights: np.ndarray,
    squares: np.ndarray,
    terms: tuple,
) -> None:
    """Fill the output `terms`, two arrays over (b, a), with b's weight times L_2 and L_4."""
    for b in range(LANES):
        dz, values = search.second.points[leaf, 2, b] - z, simd.load(squares, b)
        mu2 = simd.minimum(dz * dz / values, 1.0)  # which is also 1 for 0 / 0
        weight = simd.where(values > 0.0, simd.full(weights[leaf, b]), 0.0)
        simd.store(terms[0], b, weight * (1.5 * mu2 - 0.5))
        simd.store(terms[1], b, weight * ((4.375 * mu2 - 3.75) * mu2 + 0.375))


@inline
def _sum_bin(squares: np.ndarray, limits: tuple, second: LeafWeights, leaf: int) -> Vector:
    """Return, for each of 16 points, the weight of a leaf's points whose `squares` are in a bin."""
    total = simd.full(0.0)
    for b in range(LANES):
        values = simd.load(squares, b)
        is_inside = (values >= limits[0]) & (values < limits[1])
        total = simd.where(is_inside, total + second.weights[leaf, b], total)
    return total


@inline
def _sum_poles(
    squares: np.ndarray, limits: tuple, second: LeafWeights, leaf: int, terms: tuple
) -> tuple[Vector, Vector, Vector]:
    """Return what `_sum_bin` does, and the like sums of the two `terms`."""
    total = quadrupole = hexadecapole = simd.full(0.0)
    for b in range(LANES):
        values = simd.load(squares, b)
        is_inside = (values >= limits[0]) & (values < limits[1])
        total = simd.where(is_inside, total + second.weights[leaf, b], total)
        quadrupole = simd.where(is_inside, quadrupole + simd.load(terms[0], b), quadrupole)
        hexadecapole = simd.where(is_inside, hexadecapole + simd.load(terms[1], b), hexadecapole)
    return total, quadrupole, hexadecapole
