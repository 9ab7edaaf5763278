"""A weighted histogram of two values, in bins of any width and without a logarithm.

The first 16 bits of a float32 place it within 1%, so a table of them gives the bin or one just
below. Comparing with the edges themselves then makes it exact.
"""

from typing import NamedTuple

import numpy as np

from camels_lake.jit import inline, kernel

_SHIFT = 16
BELOW, ABOVE, UNDEFINED = 0, -2, -1  # the slots around the bins


class Ruler(NamedTuple):
    ends: np.ndarray  # of each slot: the least value that is past it
    guesses: np.ndarray
    crowded: bool  # whether a guess can be more than one slot short


def ruler_of(edges: np.ndarray) -> Ruler:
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
    return Ruler(ends, guesses, bool((high - low > 1).any()))


@inline
def _slot(value: float, ends: np.ndarray, guesses: np.ndarray, crowded: bool) -> np.uint32:
    slot = np.uint32(guesses[np.uint32(np.float32(value).view(np.uint32) >> _SHIFT)])
    slot = np.uint32(slot + (value >= ends[slot]))  # the usual step, without a branch
    while crowded and value >= ends[slot]:
        slot = np.uint32(slot + 1)
    return slot


@kernel
def add_pairs(
    sums: np.ndarray, x: np.ndarray, y: np.ndarray, weights: np.ndarray, across: Ruler, up: Ruler
) -> None:
    """Add each weight to `sums`, which is over the slots of x and y: three more than the bins."""
    (x_ends, x_guesses, x_crowded), (y_ends, y_guesses, y_crowded) = across, up
    for row in range(len(x)):
        column = _slot(x[row], x_ends, x_guesses, x_crowded)
        sums[column, _slot(y[row], y_ends, y_guesses, y_crowded)] += weights[row]
