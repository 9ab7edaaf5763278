"""Counting pairs of points in bins of their separation, in a periodic box.

Leaves whose pairs all fall in one bin are counted from their bounding boxes. For two other leaves,
the 256 squared separations are formed in float32, and compared with each edge that they span. Where
one is too near an edge for float32 to decide, they are compared again in float64. So the counts are
exactly those of float64.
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
from camels_lake.kernels.spatial.tree import NO_ROW, BoundingBoxTree, box_of_leaf
from camels_lake.runtime.compiling import inline, kernel

# With a and b measured from a leaf's centre, this times a^2 + b^2 bounds the error of comparing
# b^2 - 2 a.b with an edge's square less a^2 in float32. It is 32 roundings.
_FLOAT32_ERROR = np.float32(2e-6)
_LEAST_SQUARE = 1e-24  # keeps that bound clear of underflow


class _CentredLeaves(NamedTuple):
    """The points b of each leaf, measured from its centre, as the terms of b^2 - 2 a.b."""

    centres: np.ndarray  # (leaf, 4): x, y, z, and an upper bound on b^2
    terms: np.ndarray  # (leaf, 4, 16) in float32: -2 b along each axis, and b^2; inf for padding


def count_pairs(search: PairSearch, shared: int) -> np.ndarray:
    """Return the number of ordered pairs in each bin, counted on all cores.

    `shared` is the number of points that are in both trees, which are not paired with themselves.
    """
    leaves = len(search.second.points)
    centred = _CentredLeaves(np.empty((leaves, 4)), np.empty((leaves, 4, LANES), np.float32))
    _centre_leaves(search.second, 3 if search.max_dz == np.inf else 2, centred)
    totals = np.zeros(len(search.squared_edges) + 1, np.int64)
    counts = sum_over_leaves(search, partial(_count_leaves, search, centred), totals)[1:-1]
    if search.squared_edges[0] == 0:
        counts[0] -= shared
    return counts


@kernel
def _centre_leaves(tree: BoundingBoxTree, axes: int, out: _CentredLeaves) -> None:
    """Fill the output `out` for separations that are measured along the first `axes` axes."""
    for leaf in range(len(tree.points)):
        centre, _ = box_of_leaf(tree.boxes, leaf)
        squares, is_point = simd.full(0.0), simd.load(tree.points, 3 * leaf) < np.inf
        for axis in range(3):
            out.centres[leaf, axis] = centre[axis] * tree.size
            offsets = simd.load(tree.points, 3 * leaf + axis) - out.centres[leaf, axis]
            if axis < axes:
                squares += offsets * offsets
            terms = simd.where(is_point, -2.0 * offsets, 0.0)
            simd.store(out.terms, 4 * leaf + axis, simd.to_float32(terms))
        simd.store(out.terms, 4 * leaf + 3, simd.to_float32(simd.where(is_point, squares, np.inf)))
        out.centres[leaf, 3] = simd.largest(simd.maximum(squares, _LEAST_SQUARE))


@kernel
def _count_leaves(
    search: PairSearch, centred: _CentredLeaves, start: int, stop: int, counts: np.ndarray
) -> None:
    """Add the pairs of leaves `start` to `stop` of the first tree to the output `counts[slot]`.

    The first and last slots are left incomplete.
    """
    first, second = search.first, search.second
    stack = np.empty((LANES * len(second.levels), 4), np.int64)
    partners = np.empty((len(second.points), 5), np.int64)
    squares = simd.scratch(np.float32)
    last = len(second.points) - 1
    second_count = LANES * last + _points_in_leaf(second, last)
    for leaf in range(start, stop):
        own_count = _points_in_leaf(first, leaf)
        for image in range(IMAGES):
            points = image_of_leaf(first, leaf, image)
            for row in range(find_partners(search, leaf, image, True, stack, partners)):
                other, lowest, highest = partners[row, 0], partners[row, 2], partners[row, 3]
                factor = 2 if search.is_auto and other != leaf else 1
                pairs = own_count * min(LANES * partners[row, 1], second_count - LANES * other)
                is_cut = partners[row, 4]
                if lowest == highest and not is_cut:
                    counts[highest] += factor * pairs
                    continue
                own_squares, error, least = _fill_squares(search, centred, points, other, squares)
                if is_cut:
                    pairs = _remove_beyond_max_dz(search, points[2], other, squares)
                counts[highest] += factor * pairs
                for edge in range(highest - 1, lowest - 1, -1):
                    limit = np.float32(search.squared_edges[edge]) - own_squares
                    if not simd.bits(least < limit + error):
                        break
                    below = _count_below(squares, limit, error)
                    if below < 0:
                        below = _count_below_exactly(search, points, other, edge)
                    counts[edge] += factor * below
                    counts[edge + 1] -= factor * below


@inline
def _points_in_leaf(tree: BoundingBoxTree, leaf: int) -> int:
    """Return the number of points in a leaf, which is below 16 only for the last."""
    count = LANES
    while tree.rows[leaf, count - 1] == NO_ROW:
        count -= 1
    return count


@inline
def _fill_squares(
    search: PairSearch, centred: _CentredLeaves, points: tuple, leaf: int, squares: np.ndarray
) -> tuple[Vector, Vector, Vector]:
    """Fill the output `squares[b, a]` with b^2 - 2 a.b, for 16 `points` a and the b of a leaf.

    For each a, returns the a^2 that completes the squared separations, the bound on their error,
    and the least of its `squares`.
    """
    centres, terms = centred
    x = simd.to_float32(points[0] - centres[leaf, 0])
    y = simd.to_float32(points[1] - centres[leaf, 1])
    z = simd.to_float32(points[2] - centres[leaf, 2]) * np.float32(search.max_dz == np.inf)
    least = simd.full(np.float32(np.inf))
    for b in range(LANES):
        value = terms[leaf, 3, b] + x * terms[leaf, 0, b] + y * terms[leaf, 1, b]
        value += z * terms[leaf, 2, b]
        simd.store(squares, b, value)
        least = simd.minimum(value, least)
    own_squares = x * x + y * y + z * z
    return own_squares, _FLOAT32_ERROR * (own_squares + centres[leaf, 3]), least


@inline
def _remove_beyond_max_dz(search: PairSearch, z: Vector, leaf: int, squares: np.ndarray) -> int:
    """Make `squares` infinite for the pairs too far apart along z, and count the others."""
    kept = simd.full(np.int32(0))
    for b in range(LANES):
        is_near = simd.absolute(search.second.points[leaf, 2, b] - z) < search.max_dz
        simd.store(squares, b, simd.where(is_near, simd.load(squares, b), np.inf))
        kept = simd.where(is_near, kept + 1, kept)
    return simd.total(kept)


@inline
def _count_below(squares: np.ndarray, limit: Vector, error: Vector) -> int:
    """Return how many `squares` are below `limit`, or -1 if any is within `error` of it."""
    low = limit - error
    below, closest = simd.full(np.int32(0)), simd.full(np.float32(np.inf))
    for b in range(LANES):
        excess = simd.load(squares, b) - low
        below += simd.sign_bits(excess)
        closest = simd.least_positive(closest, excess)
    if simd.bits(closest < 2.0 * error):
        return -1
    return simd.total(simd.where(error > 0.0, below, 0))  # the padding is NaN, of either sign


@inline
def _count_below_exactly(search: PairSearch, points: tuple, leaf: int, edge: int) -> int:
    """Return the number of pairs of 16 `points` with a leaf that are closer than an edge."""
    below = simd.full(np.int32(0))
    for b in range(LANES):
        is_below = squared_separations(search, points, leaf, b) < search.squared_edges[edge]
        below = simd.where(is_below, below + 1, below)
    return simd.total(below)
