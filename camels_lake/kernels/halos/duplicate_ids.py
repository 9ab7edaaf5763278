"""Pairing the entries of two lists in which an ID occurs several times, by their positions.

This uses NumPy and SciPy alone, since only a small share of a snapshot's IDs are repeated.
"""

from collections.abc import Callable, Iterator

import numpy as np

from camels_lake.kernels.spatial.cutouts import nearest_image

MAX_COPIES = 1000  # of one ID in either list; the work grows as the cube of their number
_COSTS_AT_ONCE = 1 << 20


def most_repeated(ids: np.ndarray) -> tuple[int, int]:
    """Return the ID that occurs most often in an array that is not empty, and how often it does."""
    distinct, counts = np.unique(ids, return_counts=True)
    return int(distinct[counts.argmax()]), int(counts.max())


def squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the squared periodic distances of points over (..., 3), in sides of the box."""
    return np.square(nearest_image(first - second, 1.0)).sum(axis=-1)


def pair_copies(
    ids: np.ndarray, other_ids: np.ndarray, cost: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Pair entries of two lists that have the same ID, at the least total cost.

    Each entry is used at most once, so an ID gives as many pairs as the list with fewer of it has
    copies. `cost` takes an array of indices into each list, and returns the finite cost of each
    pair as they broadcast. Returns the indices of the pairs in `ids` and in `other_ids`.
    """
    pairs, other_pairs = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for copies, other_copies in _copies_by_id(ids, other_ids):
        chosen, other_chosen = _cheapest(cost(copies[:, :, None], other_copies[:, None, :]))
        pairs.append(np.take_along_axis(copies, chosen, 1).ravel())
        other_pairs.append(np.take_along_axis(other_copies, other_chosen, 1).ravel())
    return np.concatenate(pairs), np.concatenate(other_pairs)


def _copies_by_id(
    ids: np.ndarray, other_ids: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices over (ID, copy) in both lists, for batches of the IDs that they share.

    All IDs of a batch have the same number of copies in the first list, and in the second.
    """
    shared = np.intersect1d(ids, other_ids)
    orders, starts, counts = [], [], []
    for each in (ids, other_ids):
        orders.append(np.argsort(each, kind="stable"))
        ascending = each[orders[-1]]
        starts.append(ascending.searchsorted(shared))
        counts.append(ascending.searchsorted(shared, "right") - starts[-1])
    for count, other_count in np.unique(np.column_stack(counts), axis=0).tolist():
        alike = np.flatnonzero((counts[0] == count) & (counts[1] == other_count))
        step = max(1, _COSTS_AT_ONCE // (count * other_count))
        for batch in np.split(alike, range(step, len(alike), step)):
            yield (
                orders[0][starts[0][batch, None] + np.arange(count)],
                orders[1][starts[1][batch, None] + np.arange(other_count)],
            )


def _cheapest(costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns, over (matrix, pair), of each cost matrix's best assignment."""
    if 1 in costs.shape[1:]:
        best = costs.reshape(len(costs), -1).argmin(axis=1, keepdims=True)
        return np.divmod(best, costs.shape[2])
    from scipy.optimize import linear_sum_assignment  # slow to import, and seldom needed

    assignments = np.array([linear_sum_assignment(matrix) for matrix in costs])
    return assignments[:, 0], assignments[:, 1]
