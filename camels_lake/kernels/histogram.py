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
