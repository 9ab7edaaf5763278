"""Counting values in bins of any width."""

from typing import NamedTuple

import numpy as np

from camels_lake.runtime.compiling import inline, kernel

_BLOCK_VALUES = 1024


@inline
def _count_at_least(block: np.ndarray, edge: float) -> int:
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
    for start in range(0, len(values), _BLOCK_VALUES):
        block = values[start : start + _BLOCK_VALUES]
        middle = min(np.searchsorted(bounds, block[0]), len(counts))
        first, in_all = _count_at_least(block, bounds[middle]), _count_at_least(block, bounds[0])
        at, above = middle, first
        while above and at < len(counts):
            higher = _count_at_least(block, bounds[at + 1])
            counts[at] += above - higher
            at, above = at + 1, higher
        at, above = middle, first
        while above < in_all:
            lower = _count_at_least(block, bounds[at - 1])
            counts[at - 1] += lower - above
            at, above = at - 1, lower


@kernel
def add_counts_per_box(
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


_SHIFT = 16
SLOT_BELOW, SLOT_ABOVE, SLOT_NAN = 0, -2, -1  # the slots around the bins


class BinLookup(NamedTuple):
    ends: np.ndarray  # of each slot: the least value that is past it
    guesses: np.ndarray
    crowded: bool  # whether a guess can be more than one slot short


def make_bin_lookup(edges: np.ndarray) -> BinLookup:
    """Bins hold their lower edge, and the last its upper one too, as in `numpy.histogram`."""
    ends = np.append(edges[:-1], [np.nextafter(edges[-1], np.inf), np.nan, np.nan])
    first = np.arange(1 << (32 - _SHIFT), dtype=np.uint32) << _SHIFT
    with np.errstate(all="ignore"):
        one, other = (bits.view(np.float32) for bits in (first, first + ((1 << _SHIFT) - 1)))
        # One step wider on each side, for a float64 that was rounded.
        least = np.nextafter(np.where(other < one, other, one), np.float32(-np.inf))
        most = np.nextafter(np.where(other > one, other, one), np.float32(np.inf))
        low, high = (ends[:-2].searchsorted(end.astype(float), "right") for end in (least, most))
    guesses = np.where(np.isnan(least), len(ends) - 1, low).astype(np.uint16)
    return BinLookup(ends, guesses, bool((high - low > 1).any()))


@inline
def _find_slot(value: float, ends: np.ndarray, guesses: np.ndarray, crowded: bool) -> np.uint32:
    slot = np.uint32(guesses[np.uint32(np.float32(value).view(np.uint32) >> _SHIFT)])
    slot = np.uint32(slot + (value >= ends[slot]))  # the usual step, without a branch
    while crowded and value >= ends[slot]:
        slot = np.uint32(slot + 1)
    return slot


@kernel
def add_weighted_pairs(
    sums: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    across: BinLookup,
    up: BinLookup,
) -> None:
    """Add each weight to `sums`, which is over the slots of x and y: three more than the bins."""
    (x_ends, x_guesses, x_crowded), (y_ends, y_guesses, y_crowded) = across, up
    for row in range(len(x)):
        column = _find_slot(x[row], x_ends, x_guesses, x_crowded)
        sums[column, _find_slot(y[row], y_ends, y_guesses, y_crowded)] += weights[row]


NO_LINE_OF_SIGHT = -1  # for a line of sight, where there is none


@kernel
def shell_indices(
    offsets: np.ndarray, edges: np.ndarray, sight: int, half_depth: float, radius: float
) -> np.ndarray:
    """Each particle's shell, counted from 1; 0 or `len(edges)` if it is in none.

    Shells hold their inner edge, and the last its outer one too. Along an axis `sight` they are
    rings, of the particles within both `half_depth` of the centre's plane and `radius` of it.
    """
    squares = np.full(1 << int(np.log2(len(edges)) + 1), np.inf)
    squares[: len(edges)] = edges * edges
    squares[len(edges) - 1] = np.nextafter(squares[len(edges) - 1], np.inf)
    shells = np.empty(len(offsets), np.uint32)
    of_x, of_y, of_z = 1.0 * (sight != 0), 1.0 * (sight != 1), 1.0 * (sight != 2)
    for row in range(len(offsets)):
        x, y, z = offsets[row, 0], offsets[row, 1], offsets[row, 2]
        squared = of_x * x * x + of_y * y * y + of_z * z * z
        shell, step = np.uint64(0), np.uint64(len(squares) >> 1)
        while step:  # a bisection without a branch to mispredict
            shell += step * np.uint64(squares[shell + step - np.uint64(1)] <= squared)
            step >>= np.uint64(1)
        along = (1 - of_x) * x + (1 - of_y) * y + (1 - of_z) * z
        within = (abs(along) <= half_depth) & (x * x + y * y + z * z <= radius * radius)
        shells[row] = shell * np.uint64(within)
    return shells


@kernel
def add_to_shells(shells: np.ndarray, values: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(shells)):
        sums[shells[row]] += values[row]
