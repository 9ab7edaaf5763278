"""Bispectra as direct sums over triangles of modes. Nothing here imports the package.

A shell is (low, high), and has the integer vectors n with low <= |n| < high.
"""

import numpy as np

from tests.helpers.reference_statistics import SIZE

# The options for which tests/peers/save.py saved Pylians' bispectrum of `sample_box`.
PYLIANS_CASE = {
    "mesh": 32,
    "k1": [0.3, 7 * (2 * np.pi / SIZE), 1.3],
    "k2": [0.4, 4 * (2 * np.pi / SIZE), 2 * (2 * np.pi / SIZE)],
    "mu": np.linspace(-0.9, 0.9, 10),
}


def shell_modes(low, high):
    """Return the vectors of a shell, over (mode, axis)."""
    reach = int(high)
    n = np.indices((2 * reach + 1,) * 3).reshape(3, -1).T - reach
    length = np.sqrt((n**2).sum(axis=1))
    return n[(low <= length) & (length < high)]


def closed_triangles(shells):
    """Return the three vectors of every triple from three shells that sums to zero."""
    first, second = shell_modes(*shells[0]), shell_modes(*shells[1])
    length = np.sqrt(
        (first**2).sum(axis=1)[:, None] + (second**2).sum(axis=1) + 2 * first @ second.T
    )
    one, other = np.nonzero((shells[2][0] <= length) & (length < shells[2][1]))
    return first[one], second[other], -first[one] - second[other]


def direct_bispectrum(modes, shells):
    """Return the number of triangles, B and Q, given a contrast's unnormalised complex FFT."""
    modes = modes / modes.size
    first, second, third = (modes[tuple(n.T)] for n in closed_triangles(shells))
    mean = (first * second * third).real.mean()
    p1, p2, p3 = (np.mean(abs(modes[tuple(shell_modes(*s).T)]) ** 2) for s in shells)
    return len(first), mean * SIZE**6, mean / (p1 * p2 + p2 * p3 + p3 * p1)
