"""Histograms with bins of any width: of one value, and of two values."""

from typing import NamedTuple

import numpy as np

from camels_lake.runtime.compiling import inline, kernel

SLOT_BELOW, SLOT_ABOVE, SLOT_NAN = 0, -2, -1  # the slots of a `BinLookup` that are not bins

_BLOCK_VALUES = 1024
_SHIFT = 16  # leaves the first 16 bits of a float32


@inline
def _count_at_least(block: np.ndarray, edge: float) -> int:
    """Return the number of values in `block` that are at or above `edge`."""
    count = np.int32(0)
    for row in range(len(block)):
        count = np.int32(count + (block[row] >= edge))
    return int(count)


@kernel
def add_counts(values: np.ndarray, edges: np.ndarray, counts: np.ndarray) -> None:
    """Add the histogram of `values` to the output `counts`, as `numpy.histogram` would bin them.

    The values must be floats, and NaN is in no bin. Catalogs are roughly sorted by mass, so a block
    of rows spans few bins. Counting the values above each of their edges uses SIMD, and is faster
    than finding each value's bin.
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
    """Add each box's histogram to the output `counts` (box, bin).

    Box `i` has `values[starts[i] : starts[i + 1]]`, and its bins have the `edges[i]`.
    """
    for box in range(len(counts)):
        add_counts(values[starts[box] : starts[box + 1]], edges[box], counts[box])


@kernel
def sort_into_bins(
    values: np.ndarray, starts: np.ndarray, edges: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort the values of several boxes by box and bin, with bins as in `numpy.histogram`.

    Box `i` has `values[starts[i] : starts[i + 1]]`, and its bins have the `edges[i]`.

    Returns
    -------
    inside
        The positions of the values that lie in a bin, in ascending order.
    order
        The stable order that sorts those by box and then by bin.
    counts
        The number of values in each bin, over (box, bin).
    """
    bins = edges.shape[1] - 1
    inside, keys = np.empty(len(values), np.int64), np.empty(len(values), np.int64)
    counts, inside_count = np.zeros(len(edges) * bins, np.int64), 0
    for box in range(len(edges)):
        box_edges, first = edges[box], inside_count
        low, high = box_edges[0], box_edges[bins]
        for position in range(starts[box], starts[box + 1]):
            inside[inside_count] = position
            inside_count += (low <= values[position]) & (values[position] <= high)
        for index in range(first, inside_count):
            value, bin_index, span = values[inside[index]], 0, bins
            while span > 1:  # a binary search whose steps do not depend on the value
                half = span // 2
                bin_index += half * (box_edges[bin_index + half] <= value)
                span -= half
            keys[index] = box * bins + bin_index
            counts[keys[index]] += 1
    order, next_slot = np.empty(inside_count, np.int64), np.zeros(len(counts), np.int64)
    for key in range(1, len(counts)):
        next_slot[key] = next_slot[key - 1] + counts[key - 1]
    for index in range(inside_count):
        order[next_slot[keys[index]]] = index
        next_slot[keys[index]] += 1
    return inside[:inside_count], order, counts.reshape(len(edges), bins)


class BinLookup(NamedTuple):
    """A table that finds a value's slot without a logarithm or a search.

    Slot 0 takes values below the bins, and slot i + 1 is bin i. The last two slots take values
    above the bins, and NaN. The first 16 bits of a float32 fix it to within 1%, so a table of those
    bits gives the slot or one just below. Comparing with the edges themselves then makes the slot
    exact.
    """

    ends: np.ndarray  # for each slot, the lowest value that is past it
    guesses: np.ndarray  # the lowest possible slot, for each value of the first 16 bits
    crowded: bool  # whether a guess can be more than one slot short


def make_bin_lookup(edges: np.ndarray) -> BinLookup:
    """Return the look-up table for bins with these edges.

    A bin includes its lower edge, and the last bin its upper edge too, as in `numpy.histogram`.
    """
    ends = np.append(edges[:-1], [np.nextafter(edges[-1], np.inf), np.nan, np.nan])
    first = np.arange(1 << (32 - _SHIFT), dtype=np.uint32) << _SHIFT
    with np.errstate(all="ignore"):
        one, other = (bits.view(np.float32) for bits in (first, first + ((1 << _SHIFT) - 1)))
        # One step wider on each side, for a float64 that was rounded.
        lowest = np.nextafter(np.where(other < one, other, one), np.float32(-np.inf))
        highest = np.nextafter(np.where(other > one, other, one), np.float32(np.inf))
        low, high = (
            ends[:-2].searchsorted(end.astype(float), "right") for end in (lowest, highest)
        )
    guesses = np.where(np.isnan(lowest), len(ends) - 1, low).astype(np.uint16)
    return BinLookup(ends, guesses, bool((high - low > 1).any()))


@inline
def guess_slot(value: float, guesses: np.ndarray) -> np.uint32:
    """Return the lowest slot that a value can have, given the `guesses` of a `BinLookup`."""
    return np.uint32(guesses[np.uint32(np.float32(value).view(np.uint32) >> _SHIFT)])


@inline
def _find_slot(value: float, ends: np.ndarray, guesses: np.ndarray, crowded: bool) -> np.uint32:
    """Return the slot of a value, given the fields of a `BinLookup`."""
    slot = guess_slot(value, guesses)
    slot = np.uint32(slot + (value >= ends[slot]))  # the usual step, without a branch
    while crowded and value >= ends[slot]:
        slot = np.uint32(slot + 1)
    return slot


@kernel
def count_in_slots(rows: np.ndarray, lookup: BinLookup, counts: np.ndarray) -> None:
    """Add the number of each row's values in each slot to the output `counts[row, slot]`."""
    ends, guesses, crowded = lookup
    for number in range(len(rows)):
        row, own = rows[number], counts[number]
        for column in range(len(row)):
            own[_find_slot(row[column], ends, guesses, crowded)] += 1


@kernel
def add_weighted_pairs(
    sums: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    x_lookup: BinLookup,
    y_lookup: BinLookup,
) -> None:
    """Add each weight to the output `sums`, a two-dimensional histogram over (x slot, y slot).

    Each axis has three more slots than bins: the first is for values below the bins, and the last
    two are for values above them and for NaN.
    """
    (x_ends, x_guesses, x_crowded), (y_ends, y_guesses, y_crowded) = x_lookup, y_lookup
    for row in range(len(x)):
        column = _find_slot(x[row], x_ends, x_guesses, x_crowded)
        sums[column, _find_slot(y[row], y_ends, y_guesses, y_crowded)] += weights[row]
