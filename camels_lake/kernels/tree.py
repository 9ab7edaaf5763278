"""A kd-tree that splits each box across the middle of its longest side."""

from typing import NamedTuple

import numpy as np

from camels_lake.jit import inline, kernel

LEAF_SIZE = 48
_DEEPEST = 250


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
    pending = np.empty((_DEEPEST + 2, 3), np.int64)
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
            if middle in (start, stop) or depth > _DEEPEST - 40:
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
    # The `max` keeps a compiler from fusing the products, so every device rounds as SciPy does.
    return max(along_x * along_x, 0.0) + max(along_y * along_y, 0.0) + max(along_z * along_z, 0.0)


@inline
def squared_gap(boxes: np.ndarray, node: int, x: float, y: float, z: float) -> float:
    """From a point to a node's box."""
    along_x = max(max(boxes[node, 0] - x, x - boxes[node, 3]), 0.0)
    along_y = max(max(boxes[node, 1] - y, y - boxes[node, 4]), 0.0)
    along_z = max(max(boxes[node, 2] - z, z - boxes[node, 5]), 0.0)
    return along_x * along_x + along_y * along_y + along_z * along_z


@inline
def search_tree(
    points: np.ndarray, boxes: np.ndarray, links: np.ndarray, row: int, heap: np.ndarray, k: int
) -> float:
    """The squared distance from one of the points to its k-th nearest; infinite without k points.

    The smallest branch around the point gives a first bound. The rest is walked without a stack.
    """
    x, y, z = points[row, 0], points[row, 1], points[row, 2]
    for slot in range(k):
        heap[slot] = np.inf
    home = 0
    while links[home, 2] != home + 1:
        child = home + 1 if row < links[home + 1, 1] else links[home + 1, 2]
        if links[child, 1] - links[child, 0] < k:
            break
        home = child
    first = max(links[home, 0], min(row - k, links[home, 1] - 2 * k))
    last = min(links[home, 1], first + 2 * k)
    for other in range(first, last):
        _offer(heap, k, squared_distance(points, other, x, y, z))
    node = 0
    while node < links[0, 2]:
        if squared_gap(boxes, node, x, y, z) >= heap[0]:
            node = links[node, 2]
            continue
        if links[node, 2] == node + 1:
            for other in range(links[node, 0], links[node, 1]):
                if other < first or other >= last:
                    _offer(heap, k, squared_distance(points, other, x, y, z))
        node += 1
    return heap[0]


@inline
def _offer(heap: np.ndarray, k: int, value: float) -> None:
    """Keep the k smallest values, with the largest of them first."""
    if value < heap[0]:
        parent = 0
        child = 1
        while child < k:
            if child + 1 < k and heap[child + 1] > heap[child]:
                child += 1
            if heap[child] <= value:
                break
            heap[parent] = heap[child]
            parent = child
            child = 2 * child + 1
        heap[parent] = value
