"""The shape of an SPH kernel along a ray, as a top hat convolved with a Gaussian."""

import numpy as np

from camels_lake.kernels.sightlines.segments import share_before
from camels_lake.runtime.compiling import kernel

_IMPACTS = 64
_STEPS = 256  # along a chord


def chord_shapes(shares: np.ndarray) -> np.ndarray:
    """Return rows of impact parameters, and at each the top hat's width and Gaussian's variance.

    `shares` is the table of `Segments`, and lengths are in units of the chord. The convolution has
    the kernel's second and fourth moments.
    """
    impacts, edges = (np.arange(_IMPACTS) + 0.5) / _IMPACTS, np.linspace(0, 1, _STEPS + 1)
    cumulative = np.empty((_IMPACTS, _STEPS + 1))
    _fill_shares(cumulative, shares, impacts, edges)
    weights, offsets = np.diff(cumulative), (edges[1:] + edges[:-1] - 1) / 2
    second, fourth = weights @ offsets**2, weights @ offsets**4
    # A Gaussian has no fourth cumulant, and that of a top hat is -width^4 / 120.
    widths = (120 * np.maximum(3 * second**2 - fourth, 0)) ** 0.25
    return np.array([impacts, widths, np.maximum(second - widths**2 / 12, 0)])


@kernel
def _fill_shares(
    cumulative: np.ndarray, shares: np.ndarray, impacts: np.ndarray, edges: np.ndarray
) -> None:
    """Fill an array over (impact, edge) with the share of a chord's gas before each edge."""
    for row in range(len(impacts)):
        for column in range(len(edges)):
            cumulative[row, column] = share_before(shares, impacts[row], edges[column])
