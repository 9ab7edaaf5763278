"""Reference maps, from a fine table of each kernel that is made by plain quadrature."""

from collections.abc import Callable

import numba
import numpy as np

_STEPS = 2048

# Densities at a distance of q radii, up to a constant factor.
DENSITIES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "sphere": np.ones_like,
    "spline": lambda q: np.where(q < 0.5, 1 - 6 * q**2 + 6 * q**3, 2 * (1 - q) ** 3),
    "epanechnikov": lambda q: 1 - q**2,  # py-sphviewer2's
}


def converged_map(kernel: str, centres: np.ndarray, radii: np.ndarray, pixels: int) -> np.ndarray:
    """Return the number of particles in each pixel of a periodic map. Lengths are in pixels."""
    distances = np.linspace(0, 1, 16 * _STEPS)
    nodes, weights = np.polynomial.legendre.leggauss(32)
    chords = np.sqrt(1 - distances**2)
    along = np.hypot(distances[:, None], chords[:, None] * (nodes + 1) / 2)
    columns = DENSITIES[kernel](along) @ weights * chords
    middles = (np.arange(_STEPS) + 0.5) / _STEPS
    table = np.zeros((_STEPS + 1, _STEPS + 1))
    table[1:, 1:] = np.interp(np.hypot.outer(middles, middles), distances, columns)
    table = table.cumsum(axis=0).cumsum(axis=1)
    return _project(table / (4 * table[-1, -1]), centres, radii, pixels)


@numba.njit
def _mass_to(table: np.ndarray, x: float, y: float) -> float:
    """Return the signed mass in the rectangle between the centre and a point."""
    u, v = min(abs(x), 1) * _STEPS, min(abs(y), 1) * _STEPS
    i, j = min(int(u), _STEPS - 1), min(int(v), _STEPS - 1)
    low = table[i, j] + (v - j) * (table[i, j + 1] - table[i, j])
    high = table[i + 1, j] + (v - j) * (table[i + 1, j + 1] - table[i + 1, j])
    return np.sign(x) * np.sign(y) * (low + (u - i) * (high - low))


@numba.njit
def _project(table: np.ndarray, centres: np.ndarray, radii: np.ndarray, pixels: int) -> np.ndarray:
    image = np.zeros((pixels, pixels))
    for (u, v), radius in zip(centres, radii):  # noqa: B905 (Numba's zip has no `strict`)
        first_u, first_v = int(np.floor(u - radius)), int(np.floor(v - radius))
        edges = int(2 * radius) + 3
        corners = np.empty((edges, edges))
        for i, j in np.ndindex(corners.shape):
            corners[i, j] = _mass_to(table, (first_u + i - u) / radius, (first_v + j - v) / radius)
            if i and j:
                share = (
                    corners[i, j] - corners[i - 1, j] - corners[i, j - 1] + corners[i - 1, j - 1]
                )
                image[(first_u + i - 1) % pixels, (first_v + j - 1) % pixels] += share
    return image
