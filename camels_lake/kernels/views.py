"""Particles as they are seen along some line of sight."""

import numpy as np

from camels_lake.jit import kernel


@kernel
def in_view(
    offsets: np.ndarray,
    radii: np.ndarray,
    shift: np.ndarray,
    rotation: np.ndarray,
    half_width: float,
    half_depth: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that lie within the depth and reach into the square, and their places in its plane.

    The rows of `rotation` are the directions of u, v and the line of sight. Offsets are first moved
    by `shift`, to another periodic image.
    """
    rows, places, count = np.empty(len(offsets), np.int64), np.empty((len(offsets), 3)), 0
    (ux, uy, uz), (vx, vy, vz), (wx, wy, wz) = rotation[0], rotation[1], rotation[2]
    for row in range(len(offsets)):
        x, y, z = offsets[row, 0] + shift[0], offsets[row, 1] + shift[1], offsets[row, 2] + shift[2]
        u, v, w = ux * x + uy * y + uz * z, vx * x + vy * y + vz * z, wx * x + wy * y + wz * z
        rows[count], places[count, 0], places[count, 1], places[count, 2] = row, u, v, 0.0
        reaches = max(abs(u), abs(v)) <= half_width + radii[row]
        count += reaches & (-half_depth <= w) & (w < half_depth)
    return rows[:count], places[:count]
