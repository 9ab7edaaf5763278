"""The shape of an SPH kernel along a ray, as a top hat convolved with a Gaussian."""

import numpy as np


def chord_shapes(shares: np.ndarray) -> np.ndarray:
    """Return rows of impact parameters, and at each the top hat's width and Gaussian's variance.

    `shares` is the table of `Segments`, and lengths are in units of the chord. The convolution has
    the kernel's second and fourth moments.
    """
    weights = np.diff(shares)
    step = 1 / weights.shape[1]
    offsets = (np.arange(weights.shape[1]) + 0.5) * step - 0.5
    second, fourth = weights @ offsets**2, weights @ offsets**4
    # The fourth cumulant of a top hat, as each step is, is -width^4 / 120. A Gaussian has none.
    widths = np.maximum(120 * (3 * second**2 - fourth) + step**4, 0) ** 0.25
    variances = np.maximum(second + (step**2 - widths**2) / 12, 0)
    return np.array([np.linspace(0, 1, len(shares)), widths, variances])
