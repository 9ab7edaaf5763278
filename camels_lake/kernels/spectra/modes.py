"""The k bins of a power spectrum, which depend only on the size of the mesh.

A mode's vector n is its wavevector in units of the box's fundamental frequency.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from camels_lake.runtime.compiling import inline


class ModeBins(NamedTuple):
    """The number of modes and their mean |n| in each bin.

    Bin b has the modes with b <= |n| < b + 1, from b = 1 to the corner of the mesh. The mode n = 0
    is left out, so element i of each array is bin i + 1.
    """

    modes: np.ndarray  # counting each conjugate pair once
    mean_n: np.ndarray


def bin_count(mesh: int, ndim: int = 3) -> int:
    """Return the number of k bins for a mesh of this many nodes a side, in 2 or 3 dimensions.

    The bins are one fundamental frequency wide, and reach the corner of the mesh, beyond the
    Nyquist frequency. The bin of k = 0 is not counted.
    """
    return math.isqrt(ndim * (mesh // 2) ** 2)


@lru_cache(maxsize=16)
def mode_bins(mesh: int, ndim: int = 3) -> ModeBins:
    """Return the number of modes and their mean |n| in each k bin of a mesh, read-only.

    |n| is k in units of the box's fundamental frequency. The first bin has 1 <= |n| < 2.
    """
    if ndim == 2:
        return _bins_of_plane(mesh)
    half = mesh // 2
    length = 3 * half**2 + 1
    # The modes of each n^2 on three axes are those on one axis, convolved three times.
    on_axis = np.bincount((np.arange(mesh) - half) ** 2)
    padded = 1 << length.bit_length()
    counts = np.fft.irfft(np.fft.rfft(on_axis, padded) ** 3, padded)[:length].round()
    if mesh % 2 == 0:
        counts[half**2 :: half**2] += 3, 3, 1  # the modes that are their own conjugates
    n = np.sqrt(np.arange(length))
    bins = n.astype(int)
    modes = np.bincount(bins, counts / 2)[1:]
    return _read_only_bins(modes, np.bincount(bins, n * counts / 2)[1:])


def _bins_of_plane(mesh: int) -> ModeBins:
    """Return `mode_bins` in two dimensions, a line at a time: a large map has too many n^2."""
    along, length = np.arange(mesh // 2 + 1), bin_count(mesh, 2) + 1
    signs = np.where((along == 0) | (2 * along == mesh), 1, 2)  # how many n have each |n|
    modes, summed_n = np.zeros((2, length))
    for across, count in zip(along, signs, strict=True):
        n = np.sqrt(across**2 + along**2)
        pairs = np.maximum(1, count * signs / 2)  # a mode that is its own conjugate counts as one
        modes += np.bincount(n.astype(int), pairs, length)
        summed_n += np.bincount(n.astype(int), pairs * n, length)
    return _read_only_bins(modes[1:], summed_n[1:])


def _read_only_bins(modes: np.ndarray, summed_n: np.ndarray) -> ModeBins:
    """Return bins that may be cached, given how many modes each has and the sum of their |n|."""
    result = ModeBins(modes.astype(np.int64), summed_n / modes)
    for array in result:
        array.flags.writeable = False
    return result


@inline
def bin_of_mode(squared: int) -> int:
    """Return the bin of a mode, floor(|n|), from its |n| squared.

    This is exact, since a square root is correctly rounded and these are small whole numbers.
    """
    return int(np.sqrt(np.float64(squared)))


@inline
def mode_weight(n_x: int, n_y: int, n_z: int, mesh: int) -> float:
    """Return the weight, 1 or 1/2, of a mode of a real FFT, so that a conjugate pair counts once.

    The mode's components are absolute values, from 0 to mesh // 2. The planes k_z = 0 and k_z =
    Nyquist contain both members of each pair.
    """
    if n_z != 0 and 2 * n_z != mesh:
        return 1.0
    own_conjugate = (n_x == 0 or 2 * n_x == mesh) and (n_y == 0 or 2 * n_y == mesh)
    return 1.0 if own_conjugate else 0.5


@inline
def legendre(multipole: int, mu2: float) -> float:
    """Return the Legendre polynomial of order 2 or 4 at mu, given mu squared."""
    return 1.5 * mu2 - 0.5 if multipole == 2 else (35.0 * mu2 * mu2 - 30.0 * mu2 + 3.0) / 8.0
