"""Rays through the cubic cells of an adaptive mesh. Lengths are in sides of the box.

The Voronoi cells of the cubes' centres would not do. Where the level of refinement changes, they
give the small, dense cells some 40% more volume, and so make every column too high.
"""

import numpy as np

# In sides of a cube, a circle of this radius contains its face, with room for the rounding below.
CUBE_RADIUS = 0.76
_SIDE_ROUNDING, _POSITION_ROUNDING = 1e-3, 0.03  # the most that a file may have, in sides of a cube


def exact_cubes(centers: np.ndarray, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the low corners and the sides of cubes, without a file's rounding errors.

    Cubes of an octree then meet exactly, so that a ray along a face lies in just one of them. Any
    other cube is left as it is.
    """
    halved = np.exp2(np.rint(np.log2(sides)))
    sides = np.where(abs(sides / halved - 1) < _SIDE_ROUNDING, halved, sides)
    steps = centers / sides[:, None] - 0.5
    whole = np.rint(steps)
    steps = np.where(abs(steps - whole) < _POSITION_ROUNDING, whole, steps)
    return steps * sides[:, None], sides


def are_crossed(corners: np.ndarray, sides: np.ndarray, rays: np.ndarray) -> np.ndarray:
    """Return whether each cube contains its ray. `corners` and `rays` are over (cube, uv)."""
    return ((rays - corners) % 1 < sides[:, None]).all(axis=1)
