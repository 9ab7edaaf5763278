"""Sums in spherical shells and in rings."""

import numpy as np

from camels_lake.jit import kernel

SPHERE = -1  # for a line of sight, where there is none


@kernel
def shells_of(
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
