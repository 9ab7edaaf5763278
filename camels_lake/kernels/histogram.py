"""Counting values in bins of any width."""

import numpy as np

from camels_lake.jit import inline, kernel

_BLOCK = 1024


@inline
def _count_from(block: np.ndarray, edge: float) -> int:
    count = np.int32(0)
    for row in range(len(block)):
        count = np.int32(count + (block[row] >= edge))
    return int(count)


@kernel
def add_counts(values: np.ndarray, edges: np.ndarray, counts: np.ndarray) -> None:
    """Add to `counts` as `numpy.histogram` would count. NaN is in no bin.

    Catalogs are roughly sorted by mass, so a block of rows spans few bins. Counting the values
    above each of those edges is all SIMD, and quicker than finding each value's bin.
    """
    # The least number of the values' type that is at or above each edge, and above the last.
    bounds = edges.astype(values.dtype)
    infinity = np.full(1, np.inf, values.dtype)[0]
    for at in range(len(edges)):
        if bounds[at] < edges[at] or (at == len(counts) and bounds[at] == edges[at]):
            bounds[at] = np.nextafter(bounds[at], infinity)
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        middle = min(np.searchsorted(bounds, block[0]), len(counts))
        first, in_all = _count_from(block, bounds[middle]), _count_from(block, bounds[0])
        at, above = middle, first
        while above and at < len(counts):
            higher = _count_from(block, bounds[at + 1])
            counts[at] += above - higher
            at, above = at + 1, higher
        at, above = middle, first
        while above < in_all:
            lower = _count_from(block, bounds[at - 1])
            counts[at - 1] += lower - above
            at, above = at - 1, lower


@kernel
def add_counts_of_boxes(
    values: np.ndarray, starts: np.ndarray, edges: np.ndarray, counts: np.ndarray
) -> None:
    """Call `add_counts` for each box, whose values lie from its place in `starts` to the next."""
    for box in range(len(counts)):
        add_counts(values[starts[box] : starts[box + 1]], edges[box], counts[box])


@kernel
def sort_into_bins(
    values: np.ndarray, starts: np.ndarray, edges: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Bin the values of several boxes as `numpy.histogram` would.

    Box `i` has `values[starts[i] : starts[i + 1]]`, and its bins have the `edges[i]`.

    Returns
    -------
    inside
        The positions of the values that lie in a bin, in ascending order.
    order
        The stable order that sorts those by box and then by bin.
    counts
        How many each bin has, over (box, bin).
    """
    bins = edges.shape[1] - 1
    inside, keys = np.empty(len(values), np.int64), np.empty(len(values), np.int64)
    counts, found = np.zeros(len(edges) * bins, np.int64), 0
    for box in range(len(edges)):
        own, first = edges[box], found
        low, high = own[0], own[bins]
        for position in range(starts[box], starts[box + 1]):
            inside[found] = position
            found += (low <= values[position]) & (values[position] <= high)
        for index in range(first, found):
            value, place, span = values[inside[index]], 0, bins
            while span > 1:  # a binary search whose steps do not depend on the value
                half = span // 2
                place += half * (own[place + half] <= value)
                span -= half
            keys[index] = box * bins + place
            counts[keys[index]] += 1
    order, free = np.empty(found, np.int64), np.zeros(len(counts), np.int64)
    for key in range(1, len(counts)):
        free[key] = free[key - 1] + counts[key - 1]
    for index in range(found):
        order[free[keys[index]]] = index
        free[keys[index]] += 1
    return inside[:found], order, counts.reshape(len(edges), bins)
