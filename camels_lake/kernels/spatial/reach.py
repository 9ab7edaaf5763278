"""Finding the particles whose neighbour spheres could reach some regions of a periodic box."""

from typing import NamedTuple

import numpy as np

from camels_lake.kernels.intrinsics.simd import LANES
from camels_lake.kernels.spatial.tree import BoundingBoxTree, box_of_leaf
from camels_lake.runtime.compiling import inline, kernel


class TargetRegions(NamedTuple):
    """Axis-aligned regions around which radii are needed, in the unit of the positions."""

    size: float  # the side of the periodic box
    centers: np.ndarray  # (region, xyz)
    halves: np.ndarray  # (region, xyz): the half sides

    @property
    def cache_key_parts(self) -> list[bytes]:
        """The bytes that identify these regions in a cache key."""
        return [self.centers.tobytes(), self.halves.tobytes()]

    def leaves_in_reach(self, tree: BoundingBoxTree, k: int, leaves: np.ndarray) -> np.ndarray:
        """Return those of the leaves in which a point's k-neighbour sphere may reach a region."""
        return leaves[
            _may_reach(tree, k, leaves, self.centers / self.size, self.halves / self.size)
        ]


@inline
def _squared_radius_bound(tree: BoundingBoxTree, k: int, leaf: int) -> float:
    """Return an upper bound on the squared k-th neighbour distance of a leaf's points.

    The bound reaches the farthest corner of adjacent leaves on the Hilbert curve that have k points
    between them. Lengths are fractions of the periodic box.
    """
    needed, full = -(-k // LANES), len(tree.points) - 1
    if needed > full:
        return np.inf
    first = max(0, min(leaf - (needed - 1) // 2, full - needed))
    (centre, half), bound = box_of_leaf(tree.boxes, leaf), 0.0
    for other in range(first, first + needed):
        (other_centre, other_half), squared = box_of_leaf(tree.boxes, other), 0.0
        for axis in range(3):
            squared += (abs(centre[axis] - other_centre[axis]) + half[axis] + other_half[axis]) ** 2
        bound = max(bound, squared)
    return bound


@inline
def _squared_gap(
    centre: tuple, half: tuple, other_centre: np.ndarray, other_half: np.ndarray
) -> float:
    """Return the squared periodic distance between two boxes, all in fractions of the box side."""
    squared = 0.0
    for axis in range(3):
        offset = centre[axis] - other_centre[axis]
        squared += max(abs(offset - np.rint(offset)) - half[axis] - other_half[axis], 0.0) ** 2
    return squared


@kernel
def _may_reach(
    tree: BoundingBoxTree, k: int, leaves: np.ndarray, centres: np.ndarray, halves: np.ndarray
) -> np.ndarray:
    """Return a flag for each leaf: whether a point's k-neighbour sphere may reach any region.

    The regions' `centres` and `halves` (region, xyz) are fractions of the periodic box.
    """
    bounds, reaches = np.empty(len(leaves)), np.zeros(len(leaves), np.bool_)
    low, high, widest = np.full(3, np.inf), np.full(3, -np.inf), 0.0
    for slot in range(len(leaves)):
        bounds[slot] = _squared_radius_bound(tree, k, leaves[slot])
        (centre, half), widest = box_of_leaf(tree.boxes, leaves[slot]), max(widest, bounds[slot])
        for axis in range(3):
            low[axis] = min(low[axis], centre[axis] - half[axis])
            high[axis] = max(high[axis], centre[axis] + half[axis])
    middle = (low[0] + high[0]) / 2, (low[1] + high[1]) / 2, (low[2] + high[2]) / 2
    extent = high[0] - middle[0], high[1] - middle[1], high[2] - middle[2]
    for region in range(len(centres)):
        # The leaves lie close together, so one test rules out most regions for all of them.
        if _squared_gap(middle, extent, centres[region], halves[region]) <= widest:
            for slot in range(len(leaves)):
                centre, half = box_of_leaf(tree.boxes, leaves[slot])
                reaches[slot] |= (
                    _squared_gap(centre, half, centres[region], halves[region]) <= bounds[slot]
                )
    return reaches
