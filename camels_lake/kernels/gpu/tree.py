"""A tree of bounding boxes over particles that are sorted along a Hilbert curve, on the GPU.

Each leaf is a run of consecutive particles, and each other node bounds its two children.
"""

from typing import Any, NamedTuple

import cupy
import numpy as np
from cupyx import jit

from camels_lake.kernels.gpu.translation import GpuKernel
from camels_lake.kernels.spatial.cells import box_fraction, wrapped_position
from camels_lake.runtime.compiling import inline

_LEAF_LEVELS = 3
LEAF_SIZE = 1 << _LEAF_LEVELS
_CURVE_BITS = 21  # the bits of a curve key for each axis
# Boxes are widened by this share of the periodic box, which is more than rounding can move them.
_SLACK = 4e-15


class GpuTree(NamedTuple):
    """A binary tree of bounding boxes, as arrays on the GPU.

    Node 1 is the root, and node n has the children 2n and 2n + 1. The last half of the nodes are
    leaves.
    """

    points: Any  # (n, 3) of float64, wrapped into the periodic box, in the order of the curve
    rows: Any  # the row of each point in the unsorted positions
    boxes: Any  # (node, 6): the centre, then the half sides, which are -inf for an empty node


def build_tree(positions: Any, size: float) -> GpuTree:
    """Build and return the tree of `positions` (n, 3) in a periodic box of side `size`."""
    rows = curve_order(positions, size)
    points = cupy.empty(positions.shape, np.float64)
    _gather.launch_per_item(len(rows), positions.ravel(), rows, size, points.ravel())
    return GpuTree(points, rows, bounding_boxes(points, size))


def curve_order(positions: Any, size: float) -> Any:
    """Return the rows in their order along a Hilbert curve through the periodic box."""
    keys = cupy.empty(len(positions), np.int64)
    _curve_keys.launch_per_item(len(keys), positions.ravel(), 1.0 / size, keys)
    return cupy.argsort(keys)


def bounding_boxes(points: Any, size: float) -> Any:
    """Return the `boxes` (node, 6) of the tree of sorted points, computed from the leaves up.

    Each box is a centre and three half sides, as in `GpuTree`. They are widened for rounding by a
    tiny fraction of `size`, the side of the periodic box.
    """
    low = high = points
    for _ in range(_LEAF_LEVELS):
        low, high = _pairwise(cupy.minimum, low), _pairwise(cupy.maximum, high)
    first = 1 << (len(low) - 1).bit_length()  # the first node of this level
    boxes = cupy.zeros((2 * first, 6))
    boxes[:, 3:] = -np.inf
    while first:
        boxes[first : first + len(low), :3] = 0.5 * (low + high)
        boxes[first : first + len(low), 3:] = 0.5 * (high - low) + _SLACK * size
        low, high, first = _pairwise(cupy.minimum, low), _pairwise(cupy.maximum, high), first // 2
    return boxes


def _pairwise(combine: Any, values: Any) -> Any:
    """Return `combine` of rows 0 and 1, of rows 2 and 3, and so on. An odd last row is kept."""
    pairs = len(values) // 2
    combined = cupy.empty((len(values) - pairs, 3), np.float64)
    combine(values[: 2 * pairs : 2], values[1::2], out=combined[:pairs])
    combined[pairs:] = values[2 * pairs :]
    return combined


@inline
def _curve_cell(position: float, inverse_size: float) -> int:
    """Return the cell of a coordinate along one axis of the grid that the curve runs through."""
    return int(box_fraction(position, inverse_size) * (1 << _CURVE_BITS))


@GpuKernel
def _curve_keys(count: int, positions: Any, inverse_size: float, keys: Any) -> None:
    """Fill the output `keys` with the rank of each flattened position along the Hilbert curve.

    Each halving of the box adds three bits, and reflects or turns the curve inside the half.
    """
    row = int(jit.grid(1))
    if row >= count:
        return
    x = _curve_cell(positions[3 * row], inverse_size)
    y = _curve_cell(positions[3 * row + 1], inverse_size)
    z = _curve_cell(positions[3 * row + 2], inverse_size)
    key = 0
    for bit in range(_CURVE_BITS - 1, -1, -1):
        key = key << 1 | (key ^ x >> bit) & 1  # these three lines undo a Gray code
        key = key << 1 | (key ^ y >> bit) & 1
        key = key << 1 | (key ^ z >> bit) & 1
        lower = (1 << bit) - 1
        if x >> bit & 1:
            x ^= lower
        if y >> bit & 1:
            x ^= lower
        else:
            swapped = (x ^ y) & lower
            x ^= swapped
            y ^= swapped
        if z >> bit & 1:
            x ^= lower
        else:
            swapped = (x ^ z) & lower
            x ^= swapped
            z ^= swapped
    keys[row] = key


@GpuKernel
def _gather(count: int, positions: Any, rows: Any, size: float, points: Any) -> None:
    """Fill the output `points` with `positions[rows]` wrapped into the box. Both are flattened."""
    point = int(jit.grid(1))
    if point < count:
        for axis in range(3):
            points[3 * point + axis] = wrapped_position(positions[3 * rows[point] + axis], size)
