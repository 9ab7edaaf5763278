"""Shells of Fourier modes, and the triangles of shells whose bispectrum is measured.

A mode's vector n is its wavevector in units of the box's fundamental frequency.
"""

import math
from typing import NamedTuple

import numpy as np


class Shell(NamedTuple):
    """The modes with `start` <= |n|^2 < `stop`."""

    start: int
    stop: int

    @property
    def reach(self) -> int:
        """The largest size that a component of a mode can have."""
        return math.isqrt(max(0, self.stop - 1))


def squared_edges(edges: np.ndarray) -> np.ndarray:
    """Return the least whole |n|^2 whose square root, in floating point, reaches each edge."""
    below = np.floor(np.maximum(edges, 0) ** 2)
    return (below + (np.sqrt(below) < edges)).astype(np.int64)


class Triangles(NamedTuple):
    """Triples of shells: those that are `listed`, or else all that can form a closed triangle."""

    shells: tuple[Shell, ...]  # in rising order, unless the triangles are listed
    listed: tuple[tuple[int, ...], ...] | None = None  # three indices into `shells` for each

    @property
    def reach(self) -> int:
        """The largest size that a component of a mode can have, in any shell."""
        return Shell(0, max(stop for _, stop in self.shells)).reach

    def sides(self) -> np.ndarray:
        """Return the indices into `shells`, over (triangle, side).

        Unless they are listed, the first side is the longest and varies slowest, and the third is
        the shortest. A few of those triangles may turn out to contain no modes.
        """
        if self.listed is not None:
            return np.array(self.listed, np.int64).reshape(-1, 3)
        low, high = np.sqrt(np.transpose(self.shells))
        first, second, third = np.ogrid[: len(low), : len(low), : len(low)]
        closes = low[first] < high[second] + high[third]
        return np.argwhere(closes & (first >= second) & (second >= third))
