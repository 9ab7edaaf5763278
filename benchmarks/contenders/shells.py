"""The radial profile that both contenders compute."""

import numpy as np

BINS = 30


def mass_in_shells(offsets: np.ndarray, masses: np.ndarray, radius: float) -> np.ndarray:
    shells = np.sqrt(np.einsum("ij,ij->i", offsets, offsets)) * (BINS / radius)
    return np.bincount(shells.astype(np.intp).clip(max=BINS - 1), masses, BINS)
