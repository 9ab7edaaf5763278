"""Sums and radii over the particles of many groups or subhalos at once."""

from collections.abc import Mapping

import numpy as np

from camels_lake.synthetic.snapshot import PARTICLE_TYPES

Columns = dict[str, np.ndarray]


class Clumps:
    """The particles whose `row` is not negative, by row and then outwards from its centre.

    Indexing gives a column of the particles. Every row has at least one.
    """

    def __init__(
        self, particles: Mapping[str, np.ndarray], row: np.ndarray, centres: np.ndarray
    ) -> None:
        kept = np.flatnonzero(row >= 0)
        offset = particles["position"][kept] - centres[row[kept]]
        radius = np.sqrt(np.einsum("ij,ij->i", offset, offset))
        order = np.argsort(row[kept] + radius / (2 * radius.max() + 1))
        kept = kept[order]
        self.centres, self.count = centres, len(centres)
        self.row, self.offset, self.radius = row[kept], offset[order], radius[order]
        self._columns = {name: column[kept] for name, column in particles.items()}
        self._starts = np.searchsorted(self.row, np.arange(self.count))
        self.mass = self.sum(self["mass"])
        self.enclosed = self._running(self["mass"])

    def __getitem__(self, name: str) -> np.ndarray:
        return self._columns[name]

    def sum(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self._starts)

    def by_type(self, kind: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        sums = np.bincount(self.row * PARTICLE_TYPES + kind, values, self.count * PARTICLE_TYPES)
        return sums.reshape(self.count, PARTICLE_TYPES)

    def mean(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """0 where there is no weight."""
        total = self.sum(weights)
        return (self.sum((values.T * weights).T).T / np.where(total > 0, total, 1)).T

    def peak(self, values: np.ndarray) -> np.ndarray:
        """The particle with the highest value in each row."""
        highest = np.flatnonzero(values == np.maximum.reduceat(values, self._starts)[self.row])
        return highest[np.searchsorted(self.row[highest], np.arange(self.count))]

    def half_mass_radius(self, masses: np.ndarray) -> np.ndarray:
        """0 where there is no mass."""
        total = self.sum(masses)
        # Equal particles reach exactly half, which rounding must not decide.
        is_beyond = self._running(masses) >= (0.5 - 1e-8) * total[self.row]
        radius = np.minimum.reduceat(np.where(is_beyond, self.radius, np.inf), self._starts)
        return np.where(total > 0, radius, 0)

    def mass_above(self, density: float) -> np.ndarray:
        """The mass in the largest sphere whose mean density is at least this."""
        is_dense = self.enclosed >= 4 / 3 * np.pi * density * self.radius**3
        return np.maximum.reduceat(self.enclosed * is_dense, self._starts)

    def _running(self, values: np.ndarray) -> np.ndarray:
        sums = np.cumsum(values)
        return sums - (sums - values)[self._starts][self.row]
