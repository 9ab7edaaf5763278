"""The exact distance from each point of a tree to its k-th nearest, itself included.

Only the distance is wanted, never the neighbours. So the points of a leaf share one list of
candidates, and each finds its k-th by counting float32 distances below a threshold, which is all
SIMD. The winner's distance is then taken again in float64. A point for which this fails, such as a
lone one beside a cluster, gets a search of its own.
"""

import math
from typing import Any

import numpy as np

from camels_lake.jit import inline, kernel
from camels_lake.kernels.tree import LEAF_SIZE, Tree, search_tree, squared_distance

_MOST_CANDIDATES = 3072
_PADDING = 64  # lists are whole multiples of this, which leaves no scalar remainder
_FIRST_REACH = 0.8  # in sides of the cube that would hold k points at the leaf's density
_ROUNDS = 3
_FLOAT32_ERROR = 1e-6  # of a distance, as a share of the candidates' extent; a safe bound


def kth_distances(tree: Tree, k: int, out: np.ndarray) -> None:
    """Fill `out[tag]` for each point whose tag is not negative. Infinite in a small tree."""
    if len(tree.points) < k:
        out[tree.points[tree.points[:, 3] >= 0, 3].astype(int)] = np.inf
    else:
        _search_leaves(*tree, k, out)


@kernel
def _search_leaves(
    points: np.ndarray, boxes: np.ndarray, links: np.ndarray, k: int, out: np.ndarray
) -> None:
    room = _MOST_CANDIDATES + LEAF_SIZE + _PADDING
    near, rows = np.empty((3, room), np.float32), np.empty(room, np.int32)
    distances, exact = np.empty(room, np.float32), np.empty(room)
    queries, box = np.empty(LEAF_SIZE, np.int64), np.empty(6)
    heap = np.empty(k)
    for leaf in range(len(links)):
        if links[leaf, 2] != leaf + 1:
            continue
        waiting = 0
        for row in range(links[leaf, 0], links[leaf, 1]):
            queries[waiting] = row
            waiting += points[row, 3] >= 0
        reach = _first_reach(boxes[leaf], links[leaf, 1] - links[leaf, 0], k)
        for _ in range(_ROUNDS):
            if waiting < 3 or not 1e-15 < reach < 1e15:
                break
            for axis in range(3):
                box[axis], box[3 + axis] = np.inf, -np.inf
                for row in queries[:waiting]:
                    box[axis] = min(box[axis], points[row, axis])
                    box[3 + axis] = max(box[3 + axis], points[row, axis])
            count = _gather(points, boxes, links, box, reach, near, rows)
            if count < k:
                reach *= 1.6 if count >= 0 else 0.5
                continue
            waiting, needed = _resolve(
                points, queries[:waiting], box, reach, near, rows[:count], k, distances, exact, out
            )
            reach = min(needed * 1.0001, 1.6 * reach)
        for row in queries[:waiting]:
            out[int(points[row, 3])] = _search_alone(points, boxes, links, row, heap)


@inline
def _first_reach(box: np.ndarray, count: int, k: int) -> float:
    x, y, z = box[3] - box[0], box[4] - box[1], box[5] - box[2]
    return max(_FIRST_REACH * np.cbrt(x * y * z * k / count), 0.3 * max(x, y, z))


@kernel
def _gather(
    points: np.ndarray,
    boxes: np.ndarray,
    links: np.ndarray,
    box: np.ndarray,
    reach: float,
    near: np.ndarray,
    rows: np.ndarray,
) -> int:
    """List the points within `reach` of `box`, about its centre. Returns how many, or -1."""
    x, y, z = 0.5 * (box[0] + box[3]), 0.5 * (box[1] + box[4]), 0.5 * (box[2] + box[5])
    half_x, half_y, half_z = box[3] - x, box[4] - y, box[5] - z
    row: Any
    limit, count, node = reach * reach, np.uint64(0), np.uint64(0)
    while node < len(links):
        gap_x = max(max(boxes[node, 0] - box[3], box[0] - boxes[node, 3]), 0.0)
        gap_y = max(max(boxes[node, 1] - box[4], box[1] - boxes[node, 4]), 0.0)
        gap_z = max(max(boxes[node, 2] - box[5], box[2] - boxes[node, 5]), 0.0)
        after = np.uint64(links[node, 2])
        if gap_x * gap_x + gap_y * gap_y + gap_z * gap_z > limit:
            node = after
            continue
        if after == node + np.uint64(1):
            for row in range(np.uint64(links[node, 0]), np.uint64(links[node, 1])):
                to_x, to_y, to_z = points[row, 0] - x, points[row, 1] - y, points[row, 2] - z
                gap_x, gap_y = max(abs(to_x) - half_x, 0.0), max(abs(to_y) - half_y, 0.0)
                gap_z = max(abs(to_z) - half_z, 0.0)
                rows[count] = row
                count += np.uint64(gap_x * gap_x + gap_y * gap_y + gap_z * gap_z <= limit)
            if count > _MOST_CANDIDATES:
                return -1
        node += np.uint64(1)
    for slot in range(count):
        row = np.uint64(rows[slot])
        near[0, slot], near[1, slot] = points[row, 0] - x, points[row, 1] - y
        near[2, slot] = points[row, 2] - z
    near[0, count : count + np.uint64(_PADDING)] = np.inf
    near[1:, count : count + np.uint64(_PADDING)] = 0
    return int(np.int64(count))


@kernel
def _resolve(
    points: np.ndarray,
    queries: np.ndarray,
    box: np.ndarray,
    reach: float,
    near: np.ndarray,
    rows: np.ndarray,
    k: int,
    distances: np.ndarray,
    exact: np.ndarray,
    out: np.ndarray,
) -> tuple[int, float]:
    """Answer the queries whose k-th candidate is provably their k-th neighbour.

    The others move to the front. Returns how many they are, and a reach that would settle them.
    """
    distances = distances[: (len(rows) + _PADDING - 1) // _PADDING * _PADDING]
    bits, near_x, near_y, near_z = distances.view(np.int32), near[0], near[1], near[2]
    error = _FLOAT32_ERROR * (reach + max(box[3] - box[0], box[4] - box[1], box[5] - box[2]))
    waiting, needed, guess = 0, 0.0, np.float32(0.6 * reach * reach)
    for row in queries:
        x, y, z = points[row, 0], points[row, 1], points[row, 2]
        own_x = np.float32(x - 0.5 * (box[0] + box[3]))
        own_y = np.float32(y - 0.5 * (box[1] + box[4]))
        own_z = np.float32(z - 0.5 * (box[2] + box[5]))
        for slot in range(len(distances)):
            to_x, to_y, to_z = near_x[slot] - own_x, near_y[slot] - own_y, near_z[slot] - own_z
            distances[slot] = to_x * to_x + to_y * to_y + to_z * to_z
        guess = _kth_smallest(bits, k, guess)
        rough = math.sqrt(guess)
        depth = min(x - box[0], box[3] - x, y - box[1], box[4] - y, z - box[2], box[5] - z)
        if rough + error > reach + depth:
            queries[waiting], needed = row, max(needed, rough + 3 * error)
            waiting += 1
            continue
        low, high = (
            np.float32(max(rough - 2 * error, 0.0) ** 2),
            np.float32((rough + 2 * error) ** 2),
        )
        rivals, slots = _between(bits, low.view(np.int32), high.view(np.int32))
        if rivals == 1:
            squared = squared_distance(points, rows[slots], x, y, z)
        else:
            for slot in range(len(rows)):
                exact[slot] = squared_distance(points, rows[slot], x, y, z)
            squared = _kth_by_value(exact[: len(rows)], k, max(rough - 2 * error, 0.0) ** 2)
        out[int(points[row, 3])] = math.sqrt(squared)
    return waiting, needed


@kernel
def _kth_smallest(bits: np.ndarray, k: int, guess: np.float32) -> np.float32:
    """Of positive floats, compared as integers. Counts grow about as the 3/2 power of the value."""
    low, high = np.int32(0), np.int32(0x7F000000)  # the answer lies between them, inclusive
    threshold = np.float32(guess).view(np.int32)
    while low < high:
        threshold = max(low, min(threshold, np.int32(high - 1)))
        count, below, above = np.int32(0), np.int32(0), np.int32(0x7FFFFFFF)
        for slot in range(len(bits)):
            value = bits[slot]
            count = np.int32(count + np.int32(value <= threshold))
            below = max(below, value if value <= threshold else np.int32(0))
            above = min(above, value if value > threshold else np.int32(0x7FFFFFFF))
        if count == k or count == k - 1:
            low = below if count == k else above
            break
        low, high = (low, below) if count > k else (above, high)
        # A float's bits are close to its logarithm, in units of 2^-23.
        ratio = np.float32((k - 0.5) / (count + 0.01)).view(np.int32) - 0x3F800000
        step = np.int64(threshold) + ratio * 2 // 3
        threshold = np.int32(step if low <= step <= high else (np.int64(low) + high) // 2)
        if (low == 0 or high == 0x7F000000) and not low <= step <= high:
            threshold = low if step < low else high
    return np.int32(low).view(np.float32)


@kernel
def _between(bits: np.ndarray, low: np.int32, high: np.int32) -> tuple[np.int32, np.int32]:
    """How many values lie in a range, and the sum of their places."""
    count, places = np.int32(0), np.int32(0)
    for slot in range(len(bits)):
        inside = (bits[slot] >= low) & (bits[slot] <= high)
        count = np.int32(count + np.int32(inside))
        places = np.int32(places + (np.int32(slot) if inside else np.int32(0)))
    return count, places


@inline
def _kth_by_value(values: np.ndarray, k: int, start: float) -> float:
    """The k-th smallest, which is at least `start` and only a few values above it."""
    while True:
        count, above = 0, np.inf
        for value in values:
            count += value <= start
            above = min(above, value if value > start else np.inf)
        if count >= k:
            return start
        start = above


@kernel
def _search_alone(
    points: np.ndarray, boxes: np.ndarray, links: np.ndarray, row: int, heap: np.ndarray
) -> float:
    return math.sqrt(search_tree(points, boxes, links, row, heap, len(heap)))
