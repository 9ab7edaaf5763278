"""Finding the leaves of a tree that may pair with one leaf, and the bins that the pairs span.

The number of edges at or below a pair's separation is called its slot, as in `numpy.digitize`. So
slot 1 is the first bin, and the first and the last slot are outside all bins. Separations reach at
most half the box, so at most one periodic image of a pair is in a bin. Each image of a leaf can
therefore be searched by itself, and no separation needs wrapping.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from camels_lake.kernels.intrinsics import simd
from camels_lake.kernels.intrinsics.simd import LANES, Vector
from camels_lake.kernels.spatial.tree import BoundingBoxTree, box_of_leaf
from camels_lake.runtime.compiling import inline
from camels_lake.runtime.threads import thread_for_each

IMAGES = 27
_LEVEL_BITS = 4  # a node has 2^4 children
_MIN_TASK_LEAVES, _MAX_TASKS = 64, 1024


class PairSearch(NamedTuple):
    """The two sets of points whose pairs are sought, and the bins of their separation."""

    first: BoundingBoxTree
    second: BoundingBoxTree
    is_auto: bool  # whether the trees are the same, so that half the pairs give the other half
    squared_edges: np.ndarray  # in the unit of the positions, squared
    # Infinite for shells. Otherwise bins are cylindrical: separations are measured in x and y, and
    # a pair counts if |dz| is below this.
    max_dz: float


def sum_over_leaves(
    search: PairSearch, add: Callable[[int, int, np.ndarray], None], zeros: np.ndarray
) -> np.ndarray:
    """Call `add(start, stop, out)` for ranges of the first tree's leaves, and sum the outputs.

    Each `out` is a copy of `zeros`. The ranges run on all cores, but do not depend on how many
    there are, so neither does the rounding.
    """
    leaves = len(search.first.points)
    step = max(_MIN_TASK_LEAVES, -(-leaves // _MAX_TASKS))
    outputs = {start: zeros.copy() for start in range(0, leaves, step)}
    thread_for_each(lambda start: add(start, min(start + step, leaves), outputs[start]), outputs)
    return sum(outputs.values(), zeros)


@inline
def image_shift(image: int) -> tuple[int, int, int]:
    """Return the shift of one of the 27 periodic images along each axis, in sides of the box."""
    return image // 9 - 1, image // 3 % 3 - 1, image % 3 - 1


@inline
def image_of_leaf(tree: BoundingBoxTree, leaf: int, image: int) -> tuple[Vector, Vector, Vector]:
    """Return the x, y and z of a leaf's points in one periodic image."""
    x, y, z = image_shift(image)
    return (
        simd.load(tree.points, 3 * leaf) + x * tree.size,
        simd.load(tree.points, 3 * leaf + 1) + y * tree.size,
        simd.load(tree.points, 3 * leaf + 2) + z * tree.size,
    )


@inline
def _offset_range(
    boxes: np.ndarray, vector: int, centre: float, half: float, size: float
) -> tuple[Vector, Vector]:
    """Return the least and greatest distance along one axis from an interval to 16 boxes.

    `vector` is the number of the vector in `boxes` that has their centres along that axis. The
    arguments are fractions of the box, and the results are in the unit of its `size`.
    """
    apart, extent = simd.absolute(simd.load(boxes, vector) - centre), simd.load(boxes, vector + 3)
    return size * simd.maximum(0.0, apart - extent - half), size * (apart + extent + half)


@inline
def find_partners(
    search: PairSearch,
    leaf: int,
    image: int,
    joins_leaves: bool,
    stack: np.ndarray,
    partners: np.ndarray,
) -> int:
    """List the leaves of the second tree that may pair with an image of a leaf of the first.

    Returns the number of rows that were written to the output `partners`. A row is (first leaf,
    number of leaves, lowest slot, highest slot, whether some pair may exceed `max_dz`). If
    `joins_leaves`, a row can have several leaves, whose pairs are then all in one bin. In an
    auto-correlation the leaves before `leaf` are left out. `stack` (16 x levels, 4) is scratch.
    """
    tree, edges, size = search.second, search.squared_edges, search.second.size
    (x, y, z), half = box_of_leaf(search.first.boxes, leaf)
    shift = image_shift(image)
    centre = x + shift[0], y + shift[1], z + shift[2]
    is_cylinder = search.max_dz < np.inf
    for axis in range(3):
        reach = search.max_dz if is_cylinder and axis == 2 else np.sqrt(edges[-1])
        if (abs(centre[axis] - 0.5) - 0.5 - half[axis] - 1e-9) * size > reach:
            return 0
    own_leaf = leaf if search.is_auto else -1
    stack[0, 0], stack[0, 1], stack[0, 2], stack[0, 3] = len(tree.levels) - 1, 0, 0, len(edges)
    waiting, found = 1, 0
    while waiting:
        waiting -= 1
        level, number = stack[waiting, 0], stack[waiting, 1]
        node = 6 * (tree.levels[level] + number)
        near_x, far_x = _offset_range(tree.boxes, node, centre[0], half[0], size)
        near_y, far_y = _offset_range(tree.boxes, node + 1, centre[1], half[1], size)
        near_z, far_z = _offset_range(tree.boxes, node + 2, centre[2], half[2], size)
        near, far = near_x * near_x + near_y * near_y, far_x * far_x + far_y * far_y
        if not is_cylinder:
            near, far = near + near_z * near_z, far + far_z * far_z
        children = simd.bits((near < edges[-1]) & (far >= edges[0]) & (near_z < search.max_dz))
        span = 1 << _LEVEL_BITS * level  # the leaves of a child
        children &= -1 << min(max((own_leaf >> _LEVEL_BITS * level) - number * LANES, 0), LANES)
        if not children:
            continue
        lowest = highest = simd.full(np.int32(stack[waiting, 2]))
        for edge in range(stack[waiting, 2], stack[waiting, 3]):  # the parent's range
            lowest = simd.where(near >= edges[edge], lowest + 1, lowest)
            highest = simd.where(far >= edges[edge], highest + 1, highest)
        are_cut = simd.bits(far_z >= search.max_dz)
        # Boxes that touch may share a point, which must not be paired with itself.
        are_in_one_bin = simd.bits((lowest == highest) & (near > 0.0)) & ~are_cut
        while children:
            child = simd.lowest_bit(children)
            children &= children - 1
            start = (number * LANES + child) * span
            if level == 0 or (joins_leaves and are_in_one_bin >> child & 1 and start > own_leaf):
                partners[found, 0], partners[found, 1] = start, min(span, len(tree.points) - start)
                partners[found, 2] = simd.lane(lowest, child)
                partners[found, 3] = simd.lane(highest, child)
                partners[found, 4] = are_cut >> child & 1
                found += 1
            else:
                stack[waiting, 0], stack[waiting, 1] = level - 1, number * LANES + child
                stack[waiting, 2] = simd.lane(lowest, child)
                stack[waiting, 3] = simd.lane(highest, child)
                waiting += 1
    return found


@inline
def squared_separations(search: PairSearch, points: tuple, leaf: int, point: int) -> Vector:
    """Return the squared separations of 16 `points` from one point of the second tree, in float64.

    They are NaN for a pair beyond `max_dz`, and for the padding of a last leaf.
    """
    others = search.second.points
    dx, dy = others[leaf, 0, point] - points[0], others[leaf, 1, point] - points[1]
    dz = others[leaf, 2, point] - points[2]
    if search.max_dz < np.inf:
        return simd.where(simd.absolute(dz) < search.max_dz, dx * dx + dy * dy, np.nan)
    return dx * dx + dy * dy + dz * dz
