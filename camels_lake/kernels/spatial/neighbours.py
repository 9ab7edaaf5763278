"""The exact distance from each point of a tree to its k-th nearest, itself included.

The 16 points of a leaf are searched together, one in each SIMD lane. Only the distance is needed,
never the neighbours, so no lane keeps a list. Squared distances to shared candidates are taken in
float32, and each lane finds its k-th by counting those below trial values. The winner's distance
is then taken again in float64. A point whose winner is uncertain, as in a tie, is searched alone.

Lengths here are fractions of the periodic box, and positions are measured from the leaf's centre.
A lane's *limit* is the squared distance beyond which it needs no candidates. It is negative in a
lane that has nothing to search for.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from camels_lake.kernels.intrinsics import simd
from camels_lake.kernels.intrinsics.simd import LANES, Vector
from camels_lake.kernels.spatial.tree import (
    ROUNDING,
    BoundingBoxTree,
    box_of_leaf,
    search_single_point,
    squared_distance,
    squared_gaps,
    wrap_offsets,
)
from camels_lake.runtime.compiling import inline, kernel
from camels_lake.runtime.threads import thread_for_each

_TASK_LEAVES = 1 << 10  # a few milliseconds of work
_MAX_LEAVES = 1024  # the most leaves that are listed around one query leaf
_MAX_CANDIDATES = 4096
_BATCH = 16  # leaves whose points are converted to float32 at a time
_FLOAT32_ERROR = 1e-6  # bounds the error, relative to a distance plus the point's own offset
_NEAR = 0.1  # leaves within this share of the squared limit are measured first
_MAX_PASSES = 16  # about five passes find the k-th in all lanes, unless there are ties


class _SearchScratch(NamedTuple):
    """One thread's working arrays for searching a leaf."""

    nodes: np.ndarray  # (2, node): the nodes to visit on this level and on the next
    boxes: np.ndarray  # (6, 16): the boxes of one node's leaves, in float32
    leaves: np.ndarray  # the leaves that may contain neighbours
    gaps: np.ndarray  # (leaf, lane): the squared distances to their boxes
    chosen: np.ndarray  # the leaves to measure next
    positions: np.ndarray  # (xyz, point): the points of a batch of the chosen leaves
    candidates: np.ndarray  # the numbers of the points that may be neighbours
    distances: np.ndarray  # (candidate, lane): the squared distances to them


class _QueryLeaf(NamedTuple):
    """The leaf being searched: its box's centre and half sides, and its points' offsets."""

    centre: tuple
    half: tuple
    x: Vector
    y: Vector
    z: Vector


def fill_kth_distances(
    tree: BoundingBoxTree,
    k: int,
    out: np.ndarray,
    first: int = 0,
    choose: Callable[[BoundingBoxTree, int, np.ndarray], np.ndarray] | None = None,
) -> None:
    """Replace each NaN in `out` by its point's distance to the k-th nearest, on all cores.

    A point counts as its own nearest. Element 0 belongs to the point whose row is `first`.
    Distances are in the unit of the positions, and infinite if the tree has fewer than k points. If
    given, `choose(tree, k, leaves)` returns those of the leaves that are worth searching, and the
    points of the others stay NaN.
    """

    def search_batch(start: int, scratch: _SearchScratch) -> None:
        """Search the batch of leaves that begins with leaf number `start`."""
        leaves = np.arange(start, min(start + _TASK_LEAVES, len(tree.points)))
        leaves = choose(tree, k, leaves) if choose else leaves
        # Only the two copies depend on the type of `out`, so the search is compiled once.
        distances = _gather_distances(tree.rows, leaves, first, out)
        _search_leaves(tree, k, leaves, distances, scratch)
        _scatter_distances(tree.rows, leaves, first, out, distances)

    thread_for_each(search_batch, range(0, len(tree.points), _TASK_LEAVES), scratch=_new_scratch)


def _new_scratch() -> _SearchScratch:
    """Allocate the working arrays for one thread."""
    leaves, candidates = _MAX_LEAVES + LANES, _MAX_CANDIDATES + (_BATCH + 1) * LANES
    return _SearchScratch(
        nodes=np.empty((2, leaves), np.int64),
        boxes=simd.aligned_empty((6, LANES), np.float32),
        leaves=np.empty(leaves, np.int64),
        gaps=simd.aligned_empty((leaves, LANES), np.float32),
        chosen=np.empty(leaves, np.int64),
        positions=simd.aligned_empty((3, _BATCH * LANES), np.float32),
        candidates=np.empty(candidates, np.uint32),
        distances=simd.aligned_empty((candidates, LANES), np.float32),
    )


@kernel
def _gather_distances(
    rows: np.ndarray, leaves: np.ndarray, first: int, out: np.ndarray
) -> np.ndarray:
    """Return the values of `out` for the points of some leaves, over (leaf, point) in float64.

    `rows` is the tree's, and `out[0]` belongs to row `first`. A point outside `out` gets 0.
    """
    distances = np.empty((len(leaves), LANES))
    for slot in range(len(leaves)):
        for point in range(LANES):
            row = np.int64(rows[leaves[slot], point]) - first
            distances[slot, point] = out[row] if 0 <= row < len(out) else 0.0
    return distances


@kernel
def _scatter_distances(
    rows: np.ndarray, leaves: np.ndarray, first: int, out: np.ndarray, distances: np.ndarray
) -> None:
    """Write `distances` (leaf, point) back into `out`, as the inverse of `_gather_distances`."""
    for slot in range(len(leaves)):
        for point in range(LANES):
            row = np.int64(rows[leaves[slot], point]) - first
            if 0 <= row < len(out):
                out[row] = distances[slot, point]


@kernel
def _search_leaves(
    tree: BoundingBoxTree,
    k: int,
    leaves: np.ndarray,
    distances: np.ndarray,
    scratch: _SearchScratch,
) -> None:
    """Replace each NaN in `distances` (leaf, point) by that point's k-th neighbour distance."""
    for slot in range(len(leaves)):
        known = simd.load(distances, slot) >= 0
        if simd.bits(known) == (1 << LANES) - 1:
            continue
        limits = simd.where(known, -1, simd.full(np.float32(1)))
        winners, bounds = _search_leaf(tree, k, leaves[slot], limits, scratch)
        for point in range(LANES):
            if simd.bits(known) >> point & 1:
                continue
            query, winner = leaves[slot] * LANES + point, simd.lane(winners, point)
            if winner >= 0:
                squared = squared_distance(tree, query, scratch.candidates[winner])
            else:
                squared = search_single_point(
                    tree, query, k, simd.lane(bounds, point) * tree.size**2
                )
            distances[slot, point] = math.sqrt(squared)


@inline
def _search_leaf(
    tree: BoundingBoxTree, k: int, leaf: int, limits: Vector, scratch: _SearchScratch
) -> tuple[Vector, Vector]:
    """Search one leaf. Return each lane's k-th candidate and a bound on its squared distance.

    The candidate is an index into `scratch.candidates`, or -1 if it is uncertain. The limits fall
    as points are measured: first those of the adjacent leaves on the Hilbert curve, then those of
    the nearest leaves, then the rest.
    """
    centre, half = box_of_leaf(tree.boxes, leaf)
    x, y, z = _leaf_offsets(tree, leaf, centre)
    queries = _QueryLeaf(centre, half, x, y, z)
    # Farther than this, the image nearest to the centre may not be the nearest to each point.
    limits = simd.minimum(limits, max(0.49 - max(half[0], half[1], half[2]), 0.0) ** 2)

    beside = min(k // LANES + 1, _MAX_LEAVES // 2)
    start, stop = max(leaf - beside, 0), min(leaf + beside + 1, len(tree.points))
    for other in range(start, stop):
        scratch.chosen[other - start] = other
    chosen, leaf_count, count = stop - start, 0, 0
    for stage in range(3):  # a loop, so that `_collect_candidates` is compiled only once
        count, limits = _collect_candidates(tree, queries, chosen, count, k, limits, scratch)
        if stage == 0:
            if count >= k:
                limits = simd.minimum(_farthest(scratch.distances, count), limits)
            limits = _lower_limits(scratch.distances, count, k, limits, 3)
            leaf_count, limits = _find_leaves(tree, queries, limits, start, stop, scratch)
            chosen = _choose_leaves(leaf_count, _widen_limits(queries, limits) * _NEAR, scratch)
        elif stage == 1:
            limits = _lower_limits(scratch.distances, count, k, limits, 2)
            count = _drop_distant(count, _widen_limits(queries, limits), scratch)
            chosen = _choose_leaves(leaf_count, _widen_limits(queries, limits), scratch)
    return _select_kth(queries, count, k, limits, scratch)


@inline
def _leaf_offsets(tree: BoundingBoxTree, leaf: int, centre: tuple) -> tuple[Vector, Vector, Vector]:
    """Return the periodic x, y and z offsets of a leaf's points from `centre`, in float32."""
    scale = 1.0 / tree.size
    return (
        simd.to_float32(wrap_offsets(simd.load(tree.points, 3 * leaf) * scale - centre[0])),
        simd.to_float32(wrap_offsets(simd.load(tree.points, 3 * leaf + 1) * scale - centre[1])),
        simd.to_float32(wrap_offsets(simd.load(tree.points, 3 * leaf + 2) * scale - centre[2])),
    )


@inline
def _float32_error(queries: _QueryLeaf, distances: Vector) -> Vector:
    """Return an upper bound on the error of distances that were computed in float32."""
    offsets = simd.absolute(queries.x) + simd.absolute(queries.y) + simd.absolute(queries.z)
    return (offsets + distances) * _FLOAT32_ERROR + ROUNDING


@inline
def _widen_limits(queries: _QueryLeaf, limits: Vector) -> Vector:
    """Return the limits increased to allow for rounding. A negative limit stays negative."""
    distances = simd.sqrt(limits)
    distances += 4 * _float32_error(queries, distances)
    return simd.maximum(distances * distances, -1.0)


@inline
def _find_leaves(
    tree: BoundingBoxTree,
    queries: _QueryLeaf,
    limits: Vector,
    start: int,
    stop: int,
    scratch: _SearchScratch,
) -> tuple[int, Vector]:
    """List in `scratch.leaves` the leaves within any lane's limit, except `start` to `stop`.

    Returns their number, and the limits. The highest limits are lowered until the list fits, so a
    lone point beside a cluster may be left with too few candidates.
    """
    while True:
        leaf_count = _walk_tree(tree, queries, _widen_limits(queries, limits), start, stop, scratch)
        if leaf_count >= 0:
            return leaf_count, limits
        highest = simd.largest(limits)
        limits = simd.minimum(limits, highest / 2 if highest > ROUNDING**2 else -1.0)


@inline
def _walk_tree(
    tree: BoundingBoxTree,
    queries: _QueryLeaf,
    limits: Vector,
    start: int,
    stop: int,
    scratch: _SearchScratch,
) -> int:
    """Descend the tree a level at a time, to fill `scratch.leaves` and `scratch.gaps`.

    Returns the number of leaves within any lane's limit, apart from those from `start` to `stop`,
    or -1 if there are too many.
    """
    nodes, boxes, limit = scratch.nodes, scratch.boxes, simd.largest(limits)
    nodes[(len(tree.levels) - 1) & 1, 0], count = 0, 1
    for level in range(len(tree.levels) - 1, 0, -1):
        parents, count = count, 0
        for slot in range(parents):
            node = nodes[level & 1, slot]
            gaps = squared_gaps(tree.boxes, tree.levels[level] + node, queries.centre, queries.half)
            children = simd.bits(gaps <= limit)
            while children:
                nodes[~level & 1, np.uint64(count)] = node * LANES + simd.lowest_bit(children)
                count += 1
                children &= children - 1
            if count > _MAX_LEAVES:
                return -1
    leaf_count, reach = 0, math.sqrt(max(limit, 0.0))
    for slot in range(count):
        node = nodes[0, slot]
        children = simd.bits(squared_gaps(tree.boxes, node, queries.centre, queries.half) <= limit)
        for axis in range(3):
            centres = wrap_offsets(simd.load(tree.boxes, 6 * node + axis) - queries.centre[axis])
            halves = simd.load(tree.boxes, 6 * node + 3 + axis)
            halves += (simd.absolute(centres) + halves) * _FLOAT32_ERROR
            # A box this wide could also be reached the other way around the periodic box.
            halves = simd.where(halves < 0.499 - queries.half[axis] - reach, halves, 1.0)
            simd.store(boxes, axis, simd.to_float32(centres))
            simd.store(boxes, 3 + axis, simd.to_float32(halves))
        while children:
            child = np.uint64(simd.lowest_bit(children))
            x = simd.maximum(simd.absolute(queries.x - boxes[0, child]) - boxes[3, child], 0.0)
            y = simd.maximum(simd.absolute(queries.y - boxes[1, child]) - boxes[4, child], 0.0)
            z = simd.maximum(simd.absolute(queries.z - boxes[2, child]) - boxes[5, child], 0.0)
            gaps, leaf = x * x + y * y + z * z, node * LANES + np.int64(child)
            simd.store(scratch.gaps, leaf_count, gaps)
            scratch.leaves[np.uint64(leaf_count)] = leaf
            leaf_count += (simd.bits(gaps <= limits) != 0) & ((leaf < start) | (leaf >= stop))
            children &= children - 1
        if leaf_count > _MAX_LEAVES:
            return -1
    return leaf_count


@inline
def _choose_leaves(leaf_count: int, limits: Vector, scratch: _SearchScratch) -> int:
    """Move the listed leaves within any lane's limit to `scratch.chosen`, and return their number.

    A leaf that was chosen before is not chosen again.
    """
    chosen = 0
    for slot in range(leaf_count):
        leaf = scratch.leaves[slot]
        is_chosen = (simd.bits(simd.load(scratch.gaps, slot) <= limits) != 0) & (leaf >= 0)
        scratch.chosen[np.uint64(chosen)] = leaf
        scratch.leaves[slot] = leaf | -np.int64(is_chosen)
        chosen += is_chosen
    return chosen


@inline
def _collect_candidates(
    tree: BoundingBoxTree,
    queries: _QueryLeaf,
    chosen: int,
    count: int,
    k: int,
    limits: Vector,
    scratch: _SearchScratch,
) -> tuple[int, Vector]:
    """Append the chosen leaves' points that are within any lane's limit to the candidates.

    `count` candidates are in `scratch` already. Returns their new count, and the limits, which are
    lowered if the scratch space runs out.
    """
    positions, widened = scratch.positions, _widen_limits(queries, limits)
    for first in range(0, chosen, _BATCH):
        batch = min(_BATCH, chosen - first)
        for slot in range(batch):
            x, y, z = _leaf_offsets(tree, scratch.chosen[first + slot], queries.centre)
            simd.store(positions, slot, x)
            simd.store(positions, _BATCH + slot, y)
            simd.store(positions, 2 * _BATCH + slot, z)
        for slot in range(batch):
            number = scratch.chosen[np.uint64(first + slot)] * LANES
            for point in range(LANES):
                at = np.uint64(slot * LANES + point)
                x, y = queries.x - positions[0, at], queries.y - positions[1, at]
                z = queries.z - positions[2, at]
                distances = x * x + y * y + z * z
                simd.store(scratch.distances, count, distances)
                scratch.candidates[np.uint64(count)] = number + point
                count += simd.bits(distances <= widened) != 0
        if count > _MAX_CANDIDATES:
            limits = _lower_limits(scratch.distances, count, k, limits, _MAX_PASSES)
            count = _drop_distant(count, _widen_limits(queries, limits), scratch)
            if count > _MAX_CANDIDATES // 2:  # a great many ties
                return 0, simd.full(np.float32(-1))
            widened = _widen_limits(queries, limits)
    return count, limits


@inline
def _drop_distant(count: int, limits: Vector, scratch: _SearchScratch) -> int:
    """Remove the candidates beyond every lane's limit from `scratch`. Return how many remain."""
    kept = 0
    for slot in range(count):
        distances = simd.load(scratch.distances, slot)
        simd.store(scratch.distances, kept, distances)
        scratch.candidates[np.uint64(kept)] = scratch.candidates[slot]
        kept += simd.bits(distances <= limits) != 0
    return kept


@inline
def _pad_candidates(distances: np.ndarray, count: int) -> None:
    """Append three infinite distances, so that loops can take the candidates four at a time."""
    for slot in range(3):
        simd.store(distances, count + slot, simd.full(np.float32(np.inf)))


@inline
def _count_within(distances: np.ndarray, count: int, limits: Vector) -> Vector:
    """Return, as float32, how many of the first `count` candidates are within each lane's limit.

    There are four partial sums, so that no addition waits for the one before.
    """
    a = b = c = d = simd.full(np.int32(0))
    for slot in range(0, count, 4):
        a = simd.where(simd.load(distances, slot) <= limits, a + 1, a)
        b = simd.where(simd.load(distances, slot + 1) <= limits, b + 1, b)
        c = simd.where(simd.load(distances, slot + 2) <= limits, c + 1, c)
        d = simd.where(simd.load(distances, slot + 3) <= limits, d + 1, d)
    return simd.to_float32(a + b + c + d)


class _Bracket(NamedTuple):
    """Two squared distances around each lane's k-th, and the number of candidates within each."""

    low: Vector
    within_low: Vector
    high: Vector
    within_high: Vector


@inline
def _open_bracket(distances: np.ndarray, count: int, limits: Vector) -> _Bracket:
    """Return the first bracket, from zero to the limits, after padding the `distances`."""
    _pad_candidates(distances, count)
    zero = simd.full(np.float32(0))
    return _Bracket(zero, zero, limits, _count_within(distances, count, limits))


@inline
def _narrow_bracket(
    distances: np.ndarray, count: int, k: int, aim: float, bracket: _Bracket
) -> _Bracket:
    """Return the bracket with one end moved to a distance that should contain `aim` candidates."""
    low, within_low, high, within_high = bracket
    share = (aim - within_low) / (within_high - within_low)
    # From zero, counts grow as the 3/2 power of the squared distance.
    share = simd.where(low > 0, share, (2 * simd.sqrt(share) + share) * (1 / 3))
    trial = low + (high - low) * simd.minimum(simd.maximum(share, 0.1), 0.9)
    within = _count_within(distances, count, trial)
    enough = within >= k
    return _Bracket(
        simd.where(enough, low, trial),
        simd.where(enough, within_low, within),
        simd.where(enough, trial, high),
        simd.where(enough, within, within_high),
    )


@inline
def _farthest(distances: np.ndarray, count: int) -> Vector:
    """Return each lane's largest squared distance to the first `count` candidates."""
    farthest = simd.full(np.float32(0))
    for slot in range(count):
        farthest = simd.maximum(simd.load(distances, slot), farthest)
    return farthest


@inline
def _lower_limits(distances: np.ndarray, count: int, k: int, limits: Vector, passes: int) -> Vector:
    """Return the limits lowered by `passes` trial counts, keeping k candidates within each."""
    bracket = _open_bracket(distances, count, limits)
    for _ in range(passes):
        bracket = _narrow_bracket(distances, count, k, 1.1 * k, bracket)
    return bracket.high


@inline
def _select_kth(
    queries: _QueryLeaf, count: int, k: int, limits: Vector, scratch: _SearchScratch
) -> tuple[Vector, Vector]:
    """Select each lane's k-th nearest among the `count` candidates in `scratch`.

    Returns its index, or -1 if rounding leaves it uncertain, and a bound on its squared distance.
    """
    distances = scratch.distances
    bracket = _open_bracket(distances, count, limits)
    has_enough = bracket.within_high >= k
    for _ in range(_MAX_PASSES):
        if not simd.bits((bracket.within_high > k) & (bracket.within_low < k - 1)):
            break
        bracket = _narrow_bracket(distances, count, k, k - 0.5, bracket)

    # The k-th is now the last within the high end, or the first beyond the low end.
    is_last = bracket.within_high == k
    sign = simd.where(is_last, simd.full(np.float32(-1)), 1.0)
    edge = simd.where(is_last, 0.0 - bracket.high, bracket.low)
    even = odd = simd.full(np.float32(np.inf))
    for slot in range(0, count, 2):
        a, b = simd.load(distances, slot) * sign, simd.load(distances, slot + 1) * sign
        even = simd.where(a >= edge, simd.minimum(a, even), even)
        odd = simd.where(b >= edge, simd.minimum(b, odd), odd)
    rough = simd.sqrt(simd.absolute(simd.minimum(even, odd)))

    # It is certain if exactly k - 1 are clearly nearer, and all others are clearly farther.
    error = 2 * _float32_error(queries, rough)
    inner, outer = simd.maximum(rough - error, 0.0), rough + error
    inner, outer = inner * inner, outer * outer
    nearer = within = winners = simd.full(np.int32(0))
    for slot in range(count):
        values = simd.load(distances, slot)
        nearer = simd.where(values < inner, nearer + 1, nearer)
        within = simd.where(values <= outer, within + 1, within)
        winners = simd.where((values >= inner) & (values <= outer), slot, winners)
    is_certain = has_enough & (nearer == k - 1) & (within == k)
    bounds = simd.where(has_enough, _widen_limits(queries, bracket.high), np.inf)
    return simd.where(is_certain, winners, -1), bounds
