"""The correlation function of painted points in shells of separation, from their Fourier modes.

The mean of exp(i k.r) over a shell is known exactly, and depends only on |k|. So the modes' power
is summed for each whole number n^2, and those sums are weighted by that mean. No inverse transform
is needed, and the bins are true shells, not the few separations that the mesh's nodes have.

n is a mode's wavevector in units of the fundamental frequency. Lengths are fractions of the box.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from camels_lake.kernels.blocks import ReusedBuffers
from camels_lake.kernels.spectra.modes import legendre
from camels_lake.kernels.spectra.paint import ParticleStream
from camels_lake.kernels.spectra.spectrum import (
    SpectrumEstimator,
    SpectrumLayout,
    add_products,
    choose_layout,
    fft_factor,
    plane_batches,
    transformed_bands,
    transformed_rows,
)
from camels_lake.kernels.spectra.windows import ORDERS, power_correction
from camels_lake.runtime.compiling import kernel
from camels_lake.runtime.threads import cores, thread_for_each, thread_map

# In units of the Nyquist frequency, the modes' weights fall from 1 to 0 over this range. A sharp
# end would make the many close pairs of a halo ring through all the larger separations.
_TAPER = (0.3, 1.3)
_TEMPORARIES = 10  # the arrays over n^2 that a thread needs to weight the sums


def correlation_layout(
    mesh: int, multipoles: bool, streams: int, slabs: int, budget: int
) -> SpectrumLayout:
    """Return the passes and threads that suit `budget`, and the bytes that are then needed."""
    estimator = SpectrumEstimator(mesh, ORDERS["cic"], multipoles=multipoles)
    per_thread = 8 * _sum_count(mesh) * (len(estimator.poles) + _TEMPORARIES)
    threads = max(1, min(cores(), budget // 4 // per_thread))
    layout = choose_layout(estimator, streams, slabs, budget - threads * per_thread)
    threads = min(threads, layout.threads)
    return SpectrumLayout(layout.band, threads, layout.bytes + threads * per_thread)


def measure_correlation(
    streams: Sequence[ParticleStream],
    mesh: int,
    multipoles: bool,
    layout: SpectrumLayout,
    edges: np.ndarray,
    shot_noise: float,
) -> np.ndarray:
    """Return the correlation function of one stream of points, or of two, over (pole, bin).

    The points are painted by cloud-in-cell. `shot_noise` is sum(w1 w2) / (sum(w1) sum(w2)) over
    the points that are in both streams. Their pairs with themselves are left out, as they are in a
    count of pairs. The result is NaN if there are no other pairs.
    """
    estimator = SpectrumEstimator(mesh, ORDERS["cic"], multipoles=multipoles)
    if not shot_noise < 1 - 1e-12:
        return np.full((len(estimator.poles), len(edges) - 1), np.nan)
    power = _power_by_squared_n(streams, estimator, layout, shot_noise) / (1 - shot_noise)
    squares = np.flatnonzero(power.any(axis=0)[1:]) + 1  # the mode k = 0 is the mean density
    n = np.sqrt(squares)
    fall = np.clip((2 * n / mesh - _TAPER[0]) / (_TAPER[1] - _TAPER[0]), 0, 1)
    k = 2 * np.pi * n
    weights = power[:, squares] * np.cos(np.pi / 2 * fall) ** 2 * 3 / k**3
    within = thread_map(partial(_sum_within, k, weights), edges, ahead=layout.threads)
    return np.diff(np.transpose(list(within))) / np.diff(edges**3)


def _sum_count(mesh: int) -> int:
    """Return how many values of n^2, from 0 on, lie below the end of the taper."""
    return math.ceil((_TAPER[1] * mesh / 2) ** 2)


def _sum_within(k: np.ndarray, weights: np.ndarray, radius: float) -> np.ndarray:
    """Return, for each pole l, the sum of `weights` times (2l + 1) i^l times an integral.

    That is the integral of x^2 j_l(x) from 0 to k `radius`. `weights` is over (pole, k).
    """
    if radius == 0:
        return np.zeros(len(weights))
    x = k * radius
    sine, cosine = np.sin(x), np.cos(x)
    integrals = [sine - x * cosine]
    if len(weights) > 1:
        from scipy.special import sici

        si = sici(x)[0]
        integrals.append(-5 * (x * cosine - 4 * sine + 3 * si))
        integrals.append(9 * (11 * sine - x * cosine + 52.5 * (cosine - sine / x) / x + 7.5 * si))
    return np.array([np.einsum("i,i", *pair) for pair in zip(integrals, weights, strict=True)])


def _power_by_squared_n(
    streams: Sequence[ParticleStream],
    estimator: SpectrumEstimator,
    layout: SpectrumLayout,
    shot_noise: float,
) -> np.ndarray:
    """Return the summed power of the modes over (pole, n^2), in units of the box's volume.

    Each mode is without shot noise and window, and is multiplied by its Legendre polynomial.
    """
    mesh, batches = estimator.mesh, plane_batches(estimator.mesh)
    threads = min(layout.threads, len(batches))
    sums = np.zeros((threads, len(estimator.poles), _sum_count(mesh)))
    correction = power_correction(estimator.order, mesh)
    # Shot noise is white only before painting: this is its spectrum on the mesh, with its aliases.
    aliases = 1 - 2 / 3 * np.sin(np.pi * np.arange(mesh // 2 + 1) / mesh) ** 2

    def add_share(halves: np.ndarray, low: int, noise: float, thread: int) -> None:
        """Add one thread's rows of a band to its sums. Fixed shares make the result repeatable."""
        buffers = ReusedBuffers()
        for ys in batches[thread::threads]:
            parts = transformed_rows(halves, low, ys, buffers)
            _add_power(parts[0], parts[-1], ys.start, low, noise, aliases, correction, sums[thread])

    for low, halves, totals in transformed_bands(streams, estimator, layout):
        scale = totals[0] * totals[-1] * fft_factor(mesh) ** 6
        thread_for_each(partial(add_share, halves, low, shot_noise * scale), range(threads))
    return sums.sum(axis=0) / (scale or math.nan)


@kernel
def _add_power(
    first: np.ndarray,
    second: np.ndarray,
    first_y: int,
    first_z: int,
    noise: float,
    aliases: np.ndarray,
    correction: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add Re(first conj(second)), less shot noise and window, to the output `sums[pole, n^2]`.

    The modes are over (k_y - first_y, k_x, k_z - first_z), as pairs of real numbers. `aliases` and
    `correction` are the factors of the `noise` and of the window along one axis.
    """
    mesh, depth = first.shape[1], first.shape[2] // 2
    line = np.empty(depth)
    for row in range(len(first)):
        n_y = min(first_y + row, mesh - first_y - row)
        for n_x in range(mesh // 2 + 1):
            across = n_x * n_x + n_y * n_y
            if across >= sums.shape[1]:
                break
            end = int(math.sqrt(sums.shape[1] - 1 - across)) + 1
            power = line[: max(0, min(depth, end - first_z))]
            power[:] = 0.0
            signs = 2 if 0 < n_x < mesh - n_x else 1
            add_products(first[row, n_x], second[row, n_x], power)
            if signs == 2:
                add_products(first[row, mesh - n_x], second[row, mesh - n_x], power)
            noise_xy = signs * noise * aliases[n_x] * aliases[n_y]
            correction_xy = correction[n_x] * correction[n_y]
            for z in range(len(power)):
                n_z = first_z + z
                # The real transform leaves out the conjugates, except at k_z = 0 and Nyquist.
                factor = correction_xy * correction[n_z] * (2 if 0 < 2 * n_z < mesh else 1)
                power[z] = (power[z] - noise_xy * aliases[n_z]) * factor
            for pole in range(len(sums)):
                for z in range(len(power)):
                    along = (first_z + z) * (first_z + z)
                    weight = legendre(2 * pole, along / max(1, across + along)) if pole else 1.0
                    sums[pole, np.uint64(across + along)] += power[z] * weight
