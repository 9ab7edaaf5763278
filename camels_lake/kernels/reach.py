"""Neighbour radii for only the particles whose spheres could reach some periodic boxes."""

from typing import NamedTuple

import numpy as np

from camels_lake.jit import inline, kernel
from camels_lake.kernels.neighbours import kth_distances
from camels_lake.kernels.tree import Tree


class Surroundings(NamedTuple):
    """Boxes along x, y and z, in the unit of the positions."""

    size: float  # of the periodic box
    centers: np.ndarray  # (box, xyz)
    halves: np.ndarray  # (box, xyz)

    @property
    def recipe(self) -> list[bytes]:
        return [self.centers.tobytes(), self.halves.tobytes()]

    def search(self, tree: Tree, k: int, out: np.ndarray) -> None:
        """As `kth_distances`, but with 0 for many of the points that cannot reach a box."""
        tags = tree.points[:, 3]
        spared = np.flatnonzero((tags >= 0) & ~_may_reach(*tree, k, *self))
        numbers, tags[spared] = tags[spared], -1
        kth_distances(tree, k, out)
        out[numbers.astype(int)], tags[spared] = 0, numbers


@inline
def _gap(offset: float, extent: float, size: float) -> float:
    return max(abs(offset - size * np.rint(offset / size)) - extent, 0.0)


@kernel
def _may_reach(
    points: np.ndarray,
    boxes: np.ndarray,
    links: np.ndarray,
    k: int,
    size: float,
    centers: np.ndarray,
    halves: np.ndarray,
) -> np.ndarray:
    """A radius is at most the distance to the far corner of any node that holds k points."""
    homes, squares = np.zeros(len(links), np.int64), np.zeros(len(links))
    if len(points) < k:
        return np.ones(len(points), np.bool_)
    for node in range(len(links)):
        if links[node, 2] != node + 1:
            for child in (node + 1, links[node + 1, 2]):
                homes[child] = child if links[child, 1] - links[child, 0] >= k else homes[node]
    for node in range(len(links) - 1, -1, -1):  # the largest bound among each node's points
        if links[node, 2] != node + 1:
            squares[node] = max(squares[node + 1], squares[links[node + 1, 2]])
            continue
        for axis in range(3):
            squares[node] += (boxes[homes[node], 3 + axis] - boxes[homes[node], axis]) ** 2
    reaches = np.zeros(len(points), np.bool_)
    for box in range(len(centers)):
        node = 0
        while node < len(links):
            apart = 0.0
            for axis in range(3):
                half = (boxes[node, 3 + axis] - boxes[node, axis]) / 2
                offset = boxes[node, axis] + half - centers[box, axis]
                apart += _gap(offset, half + halves[box, axis], size) ** 2
            if apart > squares[node]:
                node = links[node, 2]
                continue
            for row in range(links[node, 0], links[node, 1] * (links[node, 2] == node + 1)):
                apart, bound, home = 0.0, 0.0, homes[node]
                for axis in range(3):
                    place = points[row, axis]
                    apart += _gap(place - centers[box, axis], halves[box, axis], size) ** 2
                    bound += max(place - boxes[home, axis], boxes[home, 3 + axis] - place) ** 2
                # A node as wide as the periodic box may count two images of one particle.
                reaches[row] |= apart <= bound or squares[node] >= size * size
            node += 1
    return reaches
