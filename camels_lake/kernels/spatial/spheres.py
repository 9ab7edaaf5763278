"""How many of the spheres around some centres contain at least k points of a tree.

A sphere contains k points if its centre's k-th nearest point lies within its radius, so one search
for the nearest points serves every radius and every k. The centres have a tree too, and the 16 of a
leaf are searched together, one in each SIMD lane. Each lane keeps the sorted squared distances to
its nearest points, in float64. The last of them is its *limit*, beyond which it needs no more.

Lengths here are fractions of the periodic box.
"""

from typing import NamedTuple

import numpy as np

from camels_lake.kernels.intrinsics import simd
from camels_lake.kernels.intrinsics.simd import LANES, Vector
from camels_lake.kernels.spatial.tree import (
    ROUNDING,
    BoundingBoxTree,
    NodeStack,
    box_of_leaf,
    push_children,
    squared_gaps,
    wrap_offsets,
)
from camels_lake.runtime.compiling import inline, kernel
from camels_lake.runtime.threads import cores, thread_for_each

_GROUP = 4  # ranks whose distances stay in registers while new ones are merged into them
_LEAST_TASK_LEAVES, _MOST_TASK_LEAVES = 1 << 7, 1 << 12
_TASKS_PER_CORE = 4


class _Scratch(NamedTuple):
    """One thread's working arrays, and its share of the counts."""

    stack: NodeStack
    nearest: np.ndarray  # (rank, lane): the smallest squared distances so far, in rising order
    candidates: np.ndarray  # (point, lane): squared distances that are yet to be merged into those
    steps: np.ndarray  # (rank, radius): how many more spheres count than at the radius before


def count_filled_spheres(
    tree: BoundingBoxTree, centres: BoundingBoxTree, radii: np.ndarray, most: int
) -> np.ndarray:
    """Return how many spheres contain at least k points of `tree`, over (k - 1, radius).

    k runs from 1 to `most`. There is a sphere of each of the rising `radii` around each point of
    `centres`, which is a tree in a box of side 1. A sphere includes its surface, and counts only a
    point's nearest periodic image. The radii are in the unit of the positions. Uses all cores.
    """
    squared_radii = np.append((radii / tree.size) ** 2, np.inf)
    leaves, shares = len(centres.points), []
    step = -(-leaves // (_TASKS_PER_CORE * cores()))
    step = min(max(step, _LEAST_TASK_LEAVES), _MOST_TASK_LEAVES)

    def new_scratch() -> _Scratch:
        """Allocate one thread's arrays, and list its counts among the `shares`."""
        depth = LANES * len(tree.levels)
        scratch = _Scratch(
            NodeStack(np.empty(depth), np.empty(depth, np.int64), np.empty(depth, np.int64)),
            simd.aligned_empty((-(-most // _GROUP) * _GROUP, LANES), np.float64),
            simd.aligned_empty((LANES + 1, LANES), np.float64),
            np.zeros((most, len(squared_radii)), np.int64),
        )
        shares.append(scratch.steps)
        return scratch

    def count_from(start: int, scratch: _Scratch) -> None:
        """Count the spheres of one task's leaves of centres, from number `start` on."""
        _count_leaves(tree, centres, start, min(start + step, leaves), squared_radii, scratch)

    thread_for_each(count_from, range(0, leaves, step), scratch=new_scratch)
    return np.sum(shares, axis=0)[:, :-1].cumsum(axis=1)


def counting_bytes(radii: int, most: int) -> int:
    """Return the bytes that `count_filled_spheres` needs for this many radii, besides the trees."""
    return 8 * (2 * cores() + 2) * (most + LANES) * (radii + LANES)


@kernel
def _count_leaves(
    tree: BoundingBoxTree,
    centres: BoundingBoxTree,
    start: int,
    stop: int,
    squared_radii: np.ndarray,
    scratch: _Scratch,
) -> None:
    """Add the spheres of the leaves of `centres` from `start` to `stop` to `scratch.steps`.

    The last of the `squared_radii` is infinite.
    """
    most, beyond = len(scratch.steps), squared_radii[-2] + ROUNDING
    reach, previous = 1.0, (0.0, 0.0, 0.0)
    for leaf in range(start, stop):
        x, y = simd.load(centres.points, 3 * leaf), simd.load(centres.points, 3 * leaf + 1)
        lanes = x, y, simd.load(centres.points, 3 * leaf + 2)
        # The points that were found around the previous centre cannot be farther than this.
        bounds = simd.sqrt(_squared_distances(lanes, previous)) + (reach + ROUNDING)
        limits = simd.where(x >= 0, simd.minimum(bounds * bounds, beyond), -1.0)
        for rank in range(len(scratch.nearest)):
            simd.store(scratch.nearest, rank, limits)
        _find_nearest(tree, lanes, box_of_leaf(centres.boxes, leaf), most, scratch)
        _tally(simd.bits(x >= 0), squared_radii, scratch)
        previous = (
            centres.points[leaf, 0, -1],
            centres.points[leaf, 1, -1],
            centres.points[leaf, 2, -1],
        )
        reach = np.sqrt(scratch.nearest[most - 1, -1])


@inline
def _squared_distances(lanes: tuple, point: tuple) -> Vector:
    """Return the squared periodic distances from each lane's centre to one point."""
    x, y = wrap_offsets(lanes[0] - point[0]), wrap_offsets(lanes[1] - point[1])
    z = wrap_offsets(lanes[2] - point[2])
    return x * x + y * y + z * z


@inline
def _squared_gaps_to_box(lanes: tuple, centre: tuple, half: tuple) -> Vector:
    """Return the squared periodic distances from each lane's centre to one box."""
    x = simd.maximum(0.0, simd.absolute(wrap_offsets(lanes[0] - centre[0])) - half[0])
    y = simd.maximum(0.0, simd.absolute(wrap_offsets(lanes[1] - centre[1])) - half[1])
    z = simd.maximum(0.0, simd.absolute(wrap_offsets(lanes[2] - centre[2])) - half[2])
    return x * x + y * y + z * z


@inline
def _find_nearest(
    tree: BoundingBoxTree, lanes: tuple, box: tuple, most: int, scratch: _Scratch
) -> None:
    """Merge into `scratch.nearest` the distances to all points within each lane's limit.

    `box` has the centre and half sides of a box around the lanes' centres. The nearest child of a
    node is visited first, so that the limits fall early.
    """
    stack, scale, (middle, half) = scratch.stack, 1.0 / tree.size, box
    stack.levels[0], stack.numbers[0], waiting = len(tree.levels) - 1, 0, 1
    while waiting:
        waiting -= 1
        level, number = stack.levels[waiting], stack.numbers[waiting]
        limits = simd.load(scratch.nearest, most - 1)
        if level + 1 < len(tree.levels):  # the root has no box
            sides = box_of_leaf(tree.boxes, LANES * tree.levels[level + 1] + number)
            if not simd.bits(_squared_gaps_to_box(lanes, sides[0], sides[1]) < limits):
                continue
        if level >= 0:
            node = tree.levels[level] + number
            children = simd.bits(
                squared_gaps(tree.boxes, node, middle, half) < simd.largest(limits)
            )
            gaps = squared_gaps(tree.boxes, node, middle, (0.0, 0.0, 0.0))
            waiting = push_children(stack, waiting, children, gaps)
            continue
        points, count = tree.points, 0
        for at in range(LANES):
            x, y, z = points[number, 0, at], points[number, 1, at], points[number, 2, at]
            distances = _squared_distances(lanes, (x * scale, y * scale, z * scale))
            simd.store(scratch.candidates, count, distances)
            count += simd.bits(distances < limits) != 0
        _merge_candidates(scratch.candidates, count, scratch.nearest)


@inline
def _merge_candidates(candidates: np.ndarray, count: int, nearest: np.ndarray) -> None:
    """Merge the first `count` vectors of `candidates` into the sorted `nearest`, lane by lane.

    Each group of ranks keeps the smallest distances, and leaves the others in `candidates` for the
    next group.
    """
    least = simd.full(np.inf)
    for slot in range(count):
        least = simd.minimum(simd.load(candidates, slot), least)
    for rank in range(0, len(nearest), _GROUP):
        d = simd.load(nearest, rank + 3)
        if not simd.bits(least < d):
            continue
        a, b = simd.load(nearest, rank), simd.load(nearest, rank + 1)
        c = simd.load(nearest, rank + 2)
        for slot in range(count):
            new = simd.load(candidates, slot)
            simd.store(candidates, slot, simd.maximum(new, d))
            d = simd.minimum(simd.maximum(new, c), d)
            c = simd.minimum(simd.maximum(new, b), c)
            b = simd.minimum(simd.maximum(new, a), b)
            a = simd.minimum(new, a)
        least = simd.maximum(least, d)  # no distance that is left is smaller
        simd.store(nearest, rank, a)
        simd.store(nearest, rank + 1, b)
        simd.store(nearest, rank + 2, c)
        simd.store(nearest, rank + 3, d)


@inline
def _tally(used: int, squared_radii: np.ndarray, scratch: _Scratch) -> None:
    """Add each distance in `scratch.nearest` to `scratch.steps`, at the first radius to reach it.

    `used` has a bit set for each lane that has a centre.
    """
    first = 0
    for rank in range(len(scratch.steps)):
        distances = simd.load(scratch.nearest, rank)
        while not simd.bits(distances <= squared_radii[first]) & used:
            first += 1
        radius, counted = first, 0
        while counted != used:
            within = simd.bits(distances <= squared_radii[radius]) & used
            scratch.steps[rank, radius] += simd.count_bits(within ^ counted)
            radius, counted = radius + 1, within
