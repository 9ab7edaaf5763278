"""Random numbers that depend on an object's ID, and not on the order in which they are drawn.

A particle or a halo gets the same number in every snapshot, in its twin and under other
parameters, whatever the order or the size of the blocks in which it is computed.
"""

import hashlib
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class RandomDraws:
    """Draws one random value for each of the integers `ids`.

    Each `purpose` string gives an independent stream. Changing a string changes the archive's
    values.
    """

    seed: int
    ids: np.ndarray

    def uniform(self, purpose: str, low: float = 0.0, high: float = 1.0) -> np.ndarray:
        """Return uniform values strictly between `low` and `high`."""
        fraction = ((self._bits(purpose) >> 12).view(np.int64) + 0.5) * 2.0**-52
        return low + (high - low) * fraction

    def normal(self, purpose: str) -> np.ndarray:
        """Return standard normal values, by the Box-Muller transform."""
        halves = self._bits(purpose).view(np.uint32).astype(np.float32)
        radius = np.sqrt(-2 * np.log((halves[::2] + 1) * 2.0**-32))
        return (radius * np.cos(halves[1::2] * (2 * np.pi * 2.0**-32))).astype(np.float64)

    def lognormal(self, purpose: str, width: float) -> np.ndarray:
        """Return lognormal factors with a median of 1, whose logarithms have the rms `width`."""
        return np.exp(width * self.normal(purpose))

    def normal_vectors(self, purpose: str) -> np.ndarray:
        """Return an (n, 3) array of standard normal values."""
        return np.stack([self.normal(purpose + axis) for axis in "xyz"], axis=1)

    def unit_vectors(self, purpose: str) -> np.ndarray:
        """Return an (n, 3) array of isotropic unit vectors."""
        height = self.uniform(purpose + "height", -1, 1)
        angle = self.uniform(purpose + "angle", 0, 2 * np.pi).astype(np.float32)
        ring = np.sqrt(1 - height**2)
        return np.stack([ring * np.cos(angle), ring * np.sin(angle), height], axis=1)

    def _bits(self, purpose: str) -> np.ndarray:
        """Return 64 random bits for each ID, from SplitMix64 with the ID as its counter."""
        start = hashlib.blake2b(f"{self.seed} {purpose}".encode(), digest_size=8).digest()
        bits = self.ids.astype(np.uint64)
        bits *= 0x9E3779B97F4A7C15
        bits += int.from_bytes(start)
        bits ^= bits >> 30
        bits *= 0xBF58476D1CE4E5B9
        bits ^= bits >> 27
        bits *= 0x94D049BB133111EB
        bits ^= bits >> 31
        return bits
