"""A tree of bounding boxes over points in a periodic box, with 16 children to a node.

The points are sorted along a Hilbert curve. Each 16 consecutive points are a leaf, each 16
consecutive leaves share a node, and so on. So the tree needs no links, and one SIMD operation tests
a whole node. A point's number is 16 times its leaf plus its lane.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from camels_lake.kernels.blocks import ROWS_PER_BLOCK, block_ranges
from camels_lake.kernels.intrinsics import simd
from camels_lake.kernels.intrinsics.simd import LANES, Vector
from camels_lake.kernels.spatial.cells import wrapped_position
from camels_lake.kernels.spatial.hilbert import CurveCube, sort_along_curve
from camels_lake.runtime.compiling import inline, kernel
from camels_lake.runtime.threads import cores, thread_for_each

NO_ROW = np.iinfo(np.uint32).max  # the row of the NaN points that pad the last leaf
ROUNDING = 2e-15  # bounds float64's error in a distance, as a fraction of the box
BYTES_PER_POINT = 32  # its position, its row, and its share of the boxes or its sorting key

_TASK_NODES = 1 << 9
_MIN_BATCH_BLOCKS = 32

PositionReader = Callable[[int, int], np.ndarray]


class BoundingBoxTree(NamedTuple):
    """The arrays of a tree. Levels count up from 0, whose nodes have leaves as their children."""

    size: float  # the side of the periodic box
    points: np.ndarray  # (leaf, xyz, 16)
    rows: np.ndarray  # (leaf, 16): the caller's number for each point
    boxes: np.ndarray  # (node, 6, 16): each child's centre and half sides, as fractions of the box
    levels: np.ndarray  # the first node of each level; the last level is the root


class NodeStack(NamedTuple):
    """The nodes that a depth-first search has yet to visit: at most 16 for each level."""

    gaps: np.ndarray  # the squared distance to each node's box
    levels: np.ndarray  # -1 for a leaf
    numbers: np.ndarray  # within the level


@kernel
def _wrap_positions(positions: np.ndarray, size: float, out: np.ndarray) -> None:
    """Fill the output `out` with the `positions` (n, 3) wrapped into the periodic box."""
    for row in range(len(positions)):
        for axis in range(3):
            out[row, axis] = wrapped_position(positions[row, axis], size)


def build_tree(
    read: PositionReader, ranges: Sequence[tuple[int, int]], size: float
) -> BoundingBoxTree:
    """Build and return the tree of the points in some ranges of rows, on all cores.

    `read(start, stop)` returns the positions (n, 3) of a range, in float32 or float64. There must
    be at least one point. `size` is the side of the periodic box.
    """
    count = sum(stop - start for start, stop in ranges)
    widths = [-(-count // LANES)]  # the number of leaves, and then of nodes on each level
    while len(widths) == 1 or widths[-1] > 1:
        widths.append(-(-widths[-1] // LANES))
    points = simd.aligned_empty((widths[0] * LANES, 3), np.float64)
    rows = np.empty(len(points), np.uint32)
    points[count:], rows[count:] = np.nan, NO_ROW
    _read_sorted(read, ranges, size, points[:count], rows[:count])
    levels = np.cumsum([0, *widths[1:]])
    boxes = simd.aligned_empty((levels[-1], 6, LANES), np.float64)
    boxes[levels[1:] - 1] = np.nan  # a child that does not exist fails every comparison
    leaves = points.reshape(-1, 3, LANES)

    def make_leaves_from(node: int) -> None:
        """Transpose the leaves of `_TASK_NODES` nodes from `node` on, and write their boxes."""
        _make_leaves(leaves[node * LANES : (node + _TASK_NODES) * LANES], size, boxes[node:])

    thread_for_each(make_leaves_from, range(0, widths[1], _TASK_NODES))
    for below, level in itertools.pairwise(levels[:-1]):
        _enclose_nodes(boxes[below:level], boxes[level:])
    return BoundingBoxTree(size, leaves, rows.reshape(-1, LANES), boxes, levels[:-1])


def _read_sorted(
    read: PositionReader,
    ranges: Sequence[tuple[int, int]],
    size: float,
    points: np.ndarray,
    rows: np.ndarray,
) -> None:
    """Read the ranges into the outputs `points` and `rows`, with each batch sorted along the curve.

    Only one batch at a time is in memory twice. Stored rows are ordered by x, so the batches are
    layers that hardly overlap.
    """
    blocks = [block for span in ranges for block in block_ranges(*span)]
    starts = [0, *itertools.accumulate(stop - start for start, stop in blocks)]
    batch_rows = min(len(points), _batch_blocks() * ROWS_PER_BLOCK["cpu"])
    unsorted, numbers = np.empty((batch_rows, 3)), np.empty(batch_rows, np.uint32)

    def load(offset: int, block: int) -> None:
        """Read one block into the batch whose first point is number `offset`."""
        at = slice(starts[block] - offset, starts[block + 1] - offset)
        _wrap_positions(read(*blocks[block]), size, unsorted[at])
        numbers[at] = np.arange(*blocks[block], dtype=np.uint32)

    for first in range(0, len(blocks), _batch_blocks()):
        last = min(first + _batch_blocks(), len(blocks))
        thread_for_each(partial(load, starts[first]), range(first, last))
        at, count = slice(starts[first], starts[last]), starts[last] - starts[first]
        cube = CurveCube(0.0, 0.0, 0.0, size)
        sort_along_curve(unsorted[:count], numbers[:count], cube, points[at], rows[at])


def _batch_blocks() -> int:
    """Return the number of blocks of rows that are read and sorted together."""
    return max(_MIN_BATCH_BLOCKS, 2 * cores())


def tree_bytes(count: int) -> int:
    """Return the bytes of memory that it takes to build and search the tree of `count` points."""
    batch, running = (
        min(count, blocks * ROWS_PER_BLOCK["cpu"]) for blocks in (_batch_blocks(), cores())
    )
    return BYTES_PER_POINT * (count + batch + 2 * running) + (8 << 20)


@inline
def _set_box(boxes: np.ndarray, child: int, axis: int, lows: Vector, highs: Vector) -> None:
    """Store the centre and half side, along one axis, of the box from min(lows) to max(highs).

    The output is `boxes`, in which `child` counts through the children of all nodes. NaN is
    ignored.
    """
    low = -simd.largest(simd.maximum(0.0 - lows, -np.inf))
    high = simd.largest(simd.maximum(highs, -np.inf))
    boxes[child // LANES, axis, child % LANES] = 0.5 * (low + high)
    boxes[child // LANES, 3 + axis, child % LANES] = 0.5 * (high - low) + ROUNDING


@kernel
def _make_leaves(leaves: np.ndarray, size: float, boxes: np.ndarray) -> None:
    """Transpose each leaf in place from (16, xyz) to (xyz, 16), and write its box into `boxes`."""
    transposed = np.empty((3, LANES))
    for leaf in range(len(leaves)):
        for point in range(LANES):
            for axis in range(3):
                number = 3 * point + axis
                transposed[axis, point] = leaves[leaf, number // LANES, number % LANES]
        for axis in range(3):
            values = simd.load(transposed, axis)
            simd.store(leaves, 3 * leaf + axis, values)
            _set_box(boxes, leaf, axis, values * (1.0 / size), values * (1.0 / size))


@kernel
def _enclose_nodes(nodes: np.ndarray, parents: np.ndarray) -> None:
    """Write the box that encloses each node's children into the output `parents`."""
    for node in range(len(nodes)):
        for axis in range(3):
            centres, halves = (
                simd.load(nodes, 6 * node + axis),
                simd.load(nodes, 6 * node + 3 + axis),
            )
            _set_box(parents, node, axis, centres - halves, centres + halves)


@inline
def wrap_offsets(offsets: Vector) -> Vector:
    """Return offsets, in fractions of the box, wrapped to between -1/2 and 1/2."""
    return offsets - simd.rint(offsets)


@inline
def _squared_gap(boxes: np.ndarray, vector: int, centre: float, half: float) -> Vector:
    """Return the squared periodic gap along one axis between an interval and 16 boxes.

    `vector` is the number of the vector in `boxes` that has their centres along that axis.
    """
    apart = simd.absolute(wrap_offsets(simd.load(boxes, vector) - centre))
    gap = simd.maximum(0.0, apart - simd.load(boxes, vector + 3) - half)
    return gap * gap


@inline
def squared_gaps(boxes: np.ndarray, node: int, centre: tuple, half: tuple) -> Vector:
    """Return the squared distance from a box to each child of a node, or NaN for a missing child.

    The box has this `centre` and these `half` sides. Lengths are fractions of the periodic box.
    """
    return (
        _squared_gap(boxes, 6 * node, centre[0], half[0])
        + _squared_gap(boxes, 6 * node + 1, centre[1], half[1])
        + _squared_gap(boxes, 6 * node + 2, centre[2], half[2])
    )


@inline
def box_of_leaf(boxes: np.ndarray, leaf: int) -> tuple[tuple, tuple]:
    """Return a leaf's centre and half sides, as fractions of the periodic box."""
    node, child = leaf // LANES, leaf % LANES
    centre = boxes[node, 0, child], boxes[node, 1, child], boxes[node, 2, child]
    return centre, (boxes[node, 3, child], boxes[node, 4, child], boxes[node, 5, child])


@inline
def squared_distance(tree: BoundingBoxTree, query: int, other: int) -> float:
    """Return the exact squared distance from one point to the nearest image of another.

    Both are given by their numbers in the tree, not their rows. The unit is that of the positions,
    squared.
    """
    total = 0.0
    for axis in range(3):
        start = tree.points[query // LANES, axis, query % LANES]
        end = tree.points[other // LANES, axis, other % LANES]
        step = end + tree.size * np.rint((start - end) * (1.0 / tree.size)) - start
        total += step * step
    return total


@kernel
def search_single_point(tree: BoundingBoxTree, query: int, k: int, bound: float) -> float:
    """Return the squared distance from point `query` to its k-th nearest, but at most `bound`.

    `query` is the point's number in the tree, not its row, and the point counts as its own nearest.
    `bound` is squared too, and lengths are in the unit of the positions. The nearest child of a
    node is visited first, so that the bound falls early.
    """
    heap = np.full(k, bound)
    stack_size = LANES * len(tree.levels) + 1
    gaps, levels, numbers = (
        np.empty(stack_size),
        np.empty(stack_size, np.int64),
        np.empty(stack_size, np.int64),
    )
    stack = NodeStack(gaps, levels, numbers)
    leaf, point, scale = query // LANES, query % LANES, 1.0 / tree.size
    x, y, z = tree.points[leaf, 0, point], tree.points[leaf, 1, point], tree.points[leaf, 2, point]
    gaps[0], levels[0], numbers[0], waiting = 0.0, len(tree.levels) - 1, 0, 1
    while waiting:
        waiting -= 1
        level, number, limit = levels[waiting], numbers[waiting], heap[0] * scale * scale
        if gaps[waiting] >= limit:
            continue
        if level < 0:
            for other in range(number * LANES, (number + 1) * LANES):
                _push_if_smaller(heap, squared_distance(tree, query, other))
            continue
        child_gaps = squared_gaps(
            tree.boxes,
            tree.levels[level] + number,
            (x * scale, y * scale, z * scale),
            (0.0, 0.0, 0.0),
        )
        waiting = push_children(stack, waiting, simd.bits(child_gaps < limit), child_gaps)
    return heap[0]


@inline
def push_children(stack: NodeStack, top: int, children: int, child_gaps: Vector) -> int:
    """Replace the node in slot `top` of a stack by some of its children, with the nearest on top.

    `children` has a bit set for each of them. Returns the number of entries on the stack.
    """
    gaps, levels, numbers = stack
    level, number, waiting = levels[top], numbers[top], top
    while children:
        child, slot = simd.lowest_bit(children), waiting
        gap = simd.lane(child_gaps, child)
        while slot > top and gaps[slot - 1] < gap:
            gaps[slot], numbers[slot] = gaps[slot - 1], numbers[slot - 1]
            slot -= 1
        gaps[slot], numbers[slot], levels[waiting] = gap, number * LANES + child, level - 1
        waiting += 1
        children &= children - 1
    return waiting


@inline
def _push_if_smaller(heap: np.ndarray, value: float) -> None:
    """Replace the largest value of a max-heap by `value`, if `value` is smaller."""
    if value < heap[0]:
        parent, child = 0, 1
        while child < len(heap):
            if child + 1 < len(heap):
                child += heap[child + 1] > heap[child]
            if heap[child] <= value:
                break
            heap[parent] = heap[child]
            parent, child = child, 2 * child + 1
        heap[parent] = value
