"""A kd-tree that splits each box across the middle of its longest side."""

from typing import NamedTuple

import numpy as np

from camels_lake.jit import inline, kernel

LEAF_SIZE = 48
DEEPEST = 250


class Tree(NamedTuple):
    """Nodes are in depth-first order, so a node's first child is the next node."""

    points: np.ndarray  # (n, 4): x, y, z and a tag of the caller's, in the order of the leaves
    boxes: np.ndarray  # (node, 6): the lowest and the highest x, y, z of its points
    links: np.ndarray  # (node, 3): its first point, its last point + 1, the node after its subtree


def build_tree(points: np.ndarray) -> Tree:
    """Reorders `points` in place."""
    capacity = 16 + len(points) // 8
    while True:
        boxes, links = np.empty((capacity, 6)), np.empty((capacity, 3), np.int64)
        if nodes := _build(points, boxes, links):
            return Tree(points, boxes[:nodes], links[:nodes])
        capacity *= 4


@kernel
def _build(points: np.ndarray, boxes: np.ndarray, links: np.ndarray) -> int:
    """Returns the number of nodes, or 0 if they do not fit."""
    pending = np.empty((DEEPEST + 2, 3), np.int64)
    pending[0, 0], pending[0, 1], pending[0, 2] = 0, len(points), 0
    waiting, nodes = 1, 0
    while waiting:
        waiting -= 1
        start, stop, depth = pending[waiting, 0], pending[waiting, 1], pending[waiting, 2]
        if nodes == len(links):
            return 0
        box = boxes[nodes]
        _bound(points, start, stop, box)
        links[nodes, 0], links[nodes, 1], links[nodes, 2] = start, stop, nodes + 1
        if stop - start > LEAF_SIZE:
            axis = 0 if box[3] - box[0] >= box[4] - box[1] else 1
            axis = axis if box[3 + axis] - box[axis] >= box[5] - box[2] else 2
            middle = _partition(points, start, stop, axis, 0.5 * (box[axis] + box[3 + axis]))
            # Points that coincide, or nearly, are halved as they come.
            if middle in (start, stop) or depth > DEEPEST - 40:
                middle = (start + stop) // 2
            pending[waiting, 0], pending[waiting, 1], pending[waiting, 2] = middle, stop, depth + 1
            waiting += 1
            pending[waiting, 0], pending[waiting, 1], pending[waiting, 2] = start, middle, depth + 1
            waiting += 1
        nodes += 1
    for node in range(nodes - 1, -1, -1):
        if links[node, 1] - links[node, 0] > LEAF_SIZE:
            links[node, 2] = links[links[node + 1, 2], 2]
    return nodes


@inline
def _bound(points: np.ndarray, start: int, stop: int, box: np.ndarray) -> None:
    low_x = low_y = low_z = np.inf
    high_x = high_y = high_z = -np.inf
    for row in range(np.uint64(start), np.uint64(stop)):
        x, y, z = points[row, 0], points[row, 1], points[row, 2]
        low_x, low_y, low_z = min(low_x, x), min(low_y, y), min(low_z, z)
        high_x, high_y, high_z = max(high_x, x), max(high_y, y), max(high_z, z)
    box[0], box[1], box[2], box[3], box[4], box[5] = low_x, low_y, low_z, high_x, high_y, high_z


@inline
def _partition(points: np.ndarray, start: int, stop: int, axis: int, split: float) -> int:
    """Swaps every row, wanted or not, which is quicker than a branch that cannot be predicted."""
    middle = np.uint64(start)
    for row in range(np.uint64(start), np.uint64(stop)):
        below = points[row, np.uint64(axis)] < split
        for column in range(4):
            points[row, column], points[middle, column] = (
                points[middle, column],
                points[row, column],
            )
        middle += np.uint64(below)
    return int(np.int64(middle))


@inline
def squared_distance(points: np.ndarray, row: int, x: float, y: float, z: float) -> float:
    along_x, along_y, along_z = points[row, 0] - x, points[row, 1] - y, points[row, 2] - z
    return along_x * along_x + along_y * along_y + along_z * along_z


@inline
def squared_gap(boxes: np.ndarray, node: int, x: float, y: float, z: float) -> float:
    """From a point to a node's box."""
    along_x = max(max(boxes[node, 0] - x, x - boxes[node, 3]), 0.0)
    along_y = max(max(boxes[node, 1] - y, y - boxes[node, 4]), 0.0)
    along_z = max(max(boxes[node, 2] - z, z - boxes[node, 5]), 0.0)
    return along_x * along_x + along_y * along_y + along_z * along_z
