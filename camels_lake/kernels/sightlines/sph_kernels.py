"""The smoothing kernels of SPH codes, and tables of their integrals along a ray."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

_COLUMN_NODES = 4097
_SHARE_NODES = 257, 513  # over the impact, and along the chord


class SphKernel(NamedTuple):
    """A kernel, as Dehnen and Aly (2012) list them."""

    shape: Callable[[np.ndarray], np.ndarray]  # of r over the radius of its support, unnormalised
    support: float  # that radius over their smoothing length, which SWIFT stores


def _spline(power: int, *terms: tuple[float, float]) -> Callable[[np.ndarray], np.ndarray]:
    """Return the sum of factor * max(knot - r, 0)^power over `terms` of (knot, factor)."""
    return lambda r: sum(factor * np.maximum(knot - r, 0) ** power for knot, factor in terms)  # type: ignore[return-value]


def _wendland(power: int, *factors: float) -> Callable[[np.ndarray], np.ndarray]:
    """Return (1 - r)^power times the polynomial with these `factors`, the highest power first."""
    return lambda r: np.maximum(1 - r, 0) ** power * np.polyval(factors, r)


TOP_HAT = "top_hat"  # fake_spectra's sphere for a cell, whose radius is the cube root of its volume

SPH_KERNELS = {
    "cubic": SphKernel(_spline(3, (1, 1), (1 / 2, -4)), 1.825742),
    "quartic": SphKernel(_spline(4, (1, 1), (3 / 5, -5), (1 / 5, 10)), 2.018932),
    "quintic": SphKernel(_spline(5, (1, 1), (2 / 3, -6), (1 / 3, 15)), 2.195775),
    "wendland_c2": SphKernel(_wendland(4, 4, 1), 1.936492),
    "wendland_c4": SphKernel(_wendland(6, 35 / 3, 6, 1), 2.207940),
    "wendland_c6": SphKernel(_wendland(8, 32, 25, 8, 1), 2.449490),
    TOP_HAT: SphKernel(np.ones_like, 1.118034),
}

EVEN_SHARES = np.array([[0.0, 1.0], [0.0, 1.0]])  # of a Voronoi cell, whose density is uniform


def _along_chords(name: str, impacts: np.ndarray, steps: int) -> np.ndarray:
    """Return a kernel's integral over each of `steps` equal parts of the chords at `impacts`."""
    half_chords = np.sqrt(1 - impacts[:, None] ** 2)
    along = half_chords * ((2 * np.arange(steps) + 1) / steps - 1)
    return SPH_KERNELS[name].shape(np.hypot(impacts[:, None], along)) * (2 * half_chords / steps)


@cache
def kernel_tables(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the `columns` of `fill_kernel_segments`, and the `shares` of `Segments`."""
    impacts = np.linspace(0, 1, _COLUMN_NODES)
    columns = _along_chords(name, impacts, 64).sum(axis=1)
    columns /= 2 * np.pi * (impacts * columns).sum() / (_COLUMN_NODES - 1)
    impacts = np.linspace(0, 1 - 1e-6, _SHARE_NODES[0])  # the last chord must have a length
    sums = _along_chords(name, impacts, _SHARE_NODES[1] - 1).cumsum(axis=1)
    return columns, np.pad(sums / sums[:, -1:], [(0, 0), (1, 0)])
