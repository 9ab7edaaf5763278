"""Particles with positions and radii that no sound snapshot has, for the kernels themselves."""

import numpy as np

from camels_lake.kernels.imaging.footprints import SmoothedParticles

SIZE = 25_000.0
FAR = np.outer([1, -1], np.append(np.geomspace(1e12, 1e38, 60), [1e30, 1e200, 1.7e308])).ravel()
IMPOSSIBLE = np.append(FAR, [np.nan, np.inf, -np.inf])


def with_coordinates(values, count=300):
    """Return random positions, of which the first have one of the values along one axis."""
    positions = np.random.default_rng(0).uniform(0, SIZE, (count, 3))
    positions[np.arange(len(values)), np.arange(len(values)) % 3] = values
    return positions


def impossible_particles():
    """Return particles of unit mass: some with an impossible position, some with such a radius."""
    positions = with_coordinates(IMPOSSIBLE)
    radii = np.full(len(positions), 900, "f4")
    radii[-8:] = np.nan, np.inf, -np.inf, -1e30, 1e30, 3 * SIZE, SIZE, -900
    return SmoothedParticles(positions, radii, np.ones((len(positions), 1)))
