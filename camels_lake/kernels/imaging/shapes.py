"""The shapes over which a particle's mass is distributed, in units of its radius and its mass.

For grids, an octant table has the mass between the centre and each point of a lattice over the
positive octant. Taken with signs, the share of any voxel is then a difference of its corners, so
shares add up to one whatever the table's resolution. The tables of maps are in `discs.py`.
"""

from functools import cache

import numpy as np

from camels_lake.runtime.compiling import inline

RINGS, SPOKES = 20, 50


def sphere_beyond(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the mass of a uniform sphere that lies beyond both x >= 0 and y >= 0.

    x and y are in radii from the centre, and the whole mass is 1.
    """
    z = np.sqrt(np.maximum(0, 1 - x * x - y * y))
    sides = x * (3 - x * x) * np.arctan2(z, y) + y * (3 - y * y) * np.arctan2(z, x)
    return (x * y * z - sides / 2 + np.arctan2(z, x * y)) / (2 * np.pi)


def spline_beyond(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the mass of a cubic spline that lies beyond both x >= 0 and y >= 0.

    The spline is integrated as a sum of concentric uniform spheres. x and y are in radii from the
    centre, and the whole mass is 1.
    """
    nodes, weights = np.polynomial.legendre.leggauss(12)
    x, y = x[..., None], y[..., None]
    distance, total = np.hypot(x, y), np.zeros(np.broadcast(x, y).shape[:-1])
    for low, high in ((np.minimum(distance, 0.5), 0.5), (np.clip(distance, 0.5, 1), 1.0)):
        radius = low + (high - low) * (nodes + 1) / 2
        slope = np.where(radius < 0.5, 12 * radius - 18 * radius**2, 6 * (1 - radius) ** 2)
        masses = 32 / 3 * radius**3 * slope * weights * (high - low) / 2
        total += (masses * sphere_beyond(x / radius, y / radius)).sum(axis=-1)
    return total


@cache
def spline_octant(cells: int) -> np.ndarray:
    """Return the cubic spline's octant table, with `cells + 1` points a side.

    Entry (i, j, k) is the share of the mass between the centre and (i, j, k) / cells radii. Each
    cell is integrated with 2 x 2 x 2 Gauss-Legendre nodes.
    """
    nodes = (np.arange(cells)[:, None] + 0.5 + np.array([-1, 1]) / 12**0.5).ravel() / cells
    radius = np.sqrt(np.add.outer(np.add.outer(nodes**2, nodes**2), nodes**2))
    outer, inner = np.maximum(1 - radius, 0), np.maximum(0.5 - radius, 0)
    density = outer * outer * outer - 4 * inner * inner * inner
    table = np.zeros((cells + 1,) * 3)
    masses = density.reshape((cells, 2) * 3).sum(axis=(1, 3, 5))
    table[1:, 1:, 1:] = masses.cumsum(axis=0).cumsum(axis=1).cumsum(axis=2)
    return table / (8 * table[-1, -1, -1])


@cache
def sphere_octant(cells: int) -> np.ndarray:
    """Return a uniform sphere's octant table, with `cells + 1` points a side.

    Entry (i, j, k) is the share of the mass between the centre and (i, j, k) / cells radii. Each
    cell's volume is exact along z and sampled 6 x 6 times across it.
    """
    samples = 6
    across = (np.arange(cells * samples) + 0.5) / samples
    height = np.sqrt(np.maximum(0, cells**2 - across[:, None] ** 2 - across**2))
    table = np.zeros((cells + 1,) * 3)
    for z in range(1, cells + 1):
        columns = np.minimum(height, z).reshape(cells, samples, cells, samples).sum(axis=(1, 3))
        table[1:, 1:, z] = columns.cumsum(axis=0).cumsum(axis=1)
    return table / (8 * table[-1, -1, -1])


def cube_octant() -> np.ndarray:
    """Return a uniform cube's octant table. With a radius of half a voxel, it is cloud-in-cell."""
    table = np.zeros((2, 2, 2))
    table[1, 1, 1] = 1 / 8
    return table


@cache
def tracer_points() -> np.ndarray:
    """Return the 1,000 points that stand for a projected sphere in CAMELS' maps.

    The array is over (3, point): the offsets u and v in radii, and the share of the mass. Outer
    rings come first.
    """
    radius = np.repeat((np.arange(RINGS)[::-1] + 0.5) / RINGS, SPOKES)
    angle = np.tile(2 * np.pi * (np.arange(SPOKES) + 0.5) / SPOKES, RINGS)
    share = radius * np.sqrt(1 - radius**2)
    return np.array([radius * np.cos(angle), radius * np.sin(angle), share / share.sum()])


@inline
def table_lookup(offset: float, cells: int) -> tuple[int, float, float]:
    """Return where to interpolate a table of `cells` cells, at `offset` radii from the centre.

    The result is a row, and the weights of that row and of the next, with the sign of the offset.
    """
    coordinate = min(abs(offset), 1.0) * cells
    row = min(int(coordinate), cells - 1)
    sign = 1.0 if offset >= 0 else -1.0
    upper = sign * (coordinate - row)
    return row, sign - upper, upper


@inline
def bilinear(
    table: np.ndarray,
    u: int,
    lower_u: float,
    upper_u: float,
    v: int,
    lower_v: float,
    upper_v: float,
) -> float:
    """Return a two-dimensional table interpolated at two results of `table_lookup`, u and v."""
    # Unsigned indices spare a check for negative ones.
    row, column, one = np.uint64(u), np.uint64(v), np.uint64(1)
    lower = lower_u * table[row, column] + upper_u * table[row + one, column]
    upper = lower_u * table[row, column + one] + upper_u * table[row + one, column + one]
    return lower_v * lower + upper_v * upper


@inline
def quadrant_at(table: np.ndarray, u: float, v: float) -> float:
    """Return one plane of an octant table interpolated at (u, v), with the sign of u * v."""
    row, lower_u, upper_u = table_lookup(u, len(table) - 1)
    column, lower_v, upper_v = table_lookup(v, len(table) - 1)
    return bilinear(table, row, lower_u, upper_u, column, lower_v, upper_v)


@inline
def octant_at(table: np.ndarray, x: float, y: float, z: float) -> float:
    """Return the mass in the box between the centre and (x, y, z), with the sign of x * y * z."""
    plane, lower, upper = table_lookup(x, len(table) - 1)
    return lower * quadrant_at(table[plane], y, z) + upper * quadrant_at(table[plane + 1], y, z)
