"""The optical depth of one absorption line along periodic rays, summed in Fourier space.

An absorber's profile is a convolution of three shapes: a top hat for the Hubble flow across it, a
Gaussian for its thermal motion, and the line's Lorentzian. Its Fourier modes are therefore simple
products, and each follows from the one before by a few multiplications. No Voigt function is
evaluated. The Lorentzian is the same for all absorbers, so it is applied once for each ray, and
wings that span the box cost nothing.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import scipy.fft
import scipy.special

from camels_lake.kernels.intrinsics import simd
from camels_lake.kernels.intrinsics.simd import LANES
from camels_lake.runtime.compiling import inline, kernel

# An absorber's modes end where they fall below this share of the least depth on its ray.
_TOLERANCE = 1e-5
_STEP = 8  # modes between two tests of that
_LEAST_GAUSSIAN = 1e-18  # The modes of a Gaussian are never followed below this share of the first.


class Absorbers(NamedTuple):
    """The gas on some rays, as float64 arrays. Velocities are in units of the rays' extent.

    Attributes
    ----------
    starts
        The index of each ray's first absorber, followed by the number of absorbers.
    depth
        What each absorber adds to the mean optical depth of its ray.
    centre
        Its velocity, which need not lie between 0 and 1.
    width
        The full width of its top hat.
    doppler
        Its Doppler parameter b, which is above 0.
    """

    starts: np.ndarray
    depth: np.ndarray
    centre: np.ndarray
    width: np.ndarray
    doppler: np.ndarray


def mode_count(doppler: float) -> int:
    """Return a power of two that exceeds the modes of an absorber with this Doppler parameter."""
    return (
        1 << int(math.sqrt(-math.log(_LEAST_GAUSSIAN)) / (math.pi * doppler) + _STEP).bit_length()
    )


def working_bytes(rays: int, pixels: int, doppler: float) -> int:
    """Return the memory that `optical_depths` needs, if no Doppler parameter is below `doppler`."""
    return 24 * rays * pixels + (2 * LANES + 8) * 8 * mode_count(doppler)


def optical_depths(absorbers: Absorbers, damping: float, pixels: int) -> np.ndarray:
    """Return the optical depth at the centres of equal pixels, as float64 over (ray, pixel).

    `damping` is the Lorentzian's half width at half maximum, in units of the rays' extent.
    """
    count = mode_count(float(np.fmin.reduce(absorbers.doppler, initial=1.0)))
    modes = np.zeros((len(absorbers.starts) - 1, pixels // 2 + 1), complex)
    sums = simd.aligned_empty((2 * LANES * (count + 1),), np.float64)
    # The wings alone give every point at least this share of its ray's mean depth.
    least_share = 4 * damping / math.pi
    factors = _mode_factors(damping, count)
    _add_rays(modes, pixels, *absorbers, factors, _TOLERANCE * least_share, sums)
    return scipy.fft.irfft(modes, pixels, norm="forward", overwrite_x=True)


@lru_cache(16)
def _mode_factors(damping: float, count: int) -> np.ndarray:
    """Return the factors that all absorbers share, for the modes 0 to `count`.

    They are the modes of a Lorentzian that ends half a box from its centre, so that gas absorbs
    only through its nearest image, times the 1/n of a top hat's modes.
    """
    n = np.arange(count + 1)
    k = 2 * np.pi * n
    beyond = 2 * (-1.0) ** n - k * (np.pi / 2 - scipy.special.sici(k / 2)[0])
    return (np.exp(-damping * k) - 2 * damping / np.pi * beyond) / np.maximum(n, 1)


@kernel
def _add_rays(
    modes: np.ndarray,
    pixels: int,
    starts: np.ndarray,
    depth: np.ndarray,
    centre: np.ndarray,
    width: np.ndarray,
    doppler: np.ndarray,
    factors: np.ndarray,
    tolerance: float,
    sums: np.ndarray,
) -> None:
    """Add the Fourier modes of each ray's absorbers to its row of `modes`.

    `sums` is working space, with a real and an imaginary vector for each of `factors`.
    """
    lanes = simd.scratch(np.float64)
    for ray in range(len(modes)):
        mean, used = 0.0, 0
        for index in range(starts[ray], starts[ray + 1]):
            mean += depth[index]
        for first in range(starts[ray], starts[ray + 1], LANES):
            for lane in range(LANES):
                index = min(first + lane, starts[ray + 1] - 1)
                phase = -2 * math.pi * (centre[index] - 0.5 / pixels)
                angle = math.pi * width[index]
                lanes[lane] = depth[index] if index == first + lane else 0.0
                lanes[LANES + lane] = math.exp(-((math.pi * doppler[index]) ** 2))
                lanes[2 * LANES + lane] = math.cos(phase)
                lanes[3 * LANES + lane] = math.sin(phase)
                lanes[4 * LANES + lane] = 2 * math.cos(angle)
                lanes[5 * LANES + lane] = math.sin(angle) / angle if angle else 1.0
            used = _add_absorbers(sums, used, len(factors) - 1, lanes, tolerance * mean)
        modes[ray, 0] = mean * factors[0]
        for n in range(1, used + 1):
            real, imaginary = simd.load(sums, 2 * n), simd.load(sums, 2 * n + 1)
            mode = factors[n] * complex(simd.total(real), simd.total(imaginary))
            # At the pixels' centres, a mode beyond the Nyquist frequency equals one below it.
            alias = n if n < pixels else n % pixels
            if 2 * alias <= pixels:
                modes[ray, alias] += mode
            if alias == 0 or 2 * alias >= pixels:
                modes[ray, pixels - alias if alias else 0] += mode.conjugate()


@inline
def _add_absorbers(sums: np.ndarray, used: int, most: int, lanes: np.ndarray, least: float) -> int:
    """Add the modes of 16 absorbers to `sums`, until all are below `least` or `most` are done.

    `lanes` has their depths, the factor of the Gaussian's first mode, the cosine and sine of the
    first mode's phase, and two values that start the recurrence of sin(n x)/x for the top hat. Only
    the first `used` modes of `sums` hold anything. Returns how many do afterwards.
    """
    gaussian, ratio = simd.load(lanes, 0), simd.load(lanes, 1)
    turn_real, turn_imaginary = simd.load(lanes, 2), simd.load(lanes, 3)
    twice_cosine, top_hat = simd.load(lanes, 4), simd.load(lanes, 5)
    zero = simd.full(0.0)
    ratio_step, real, imaginary, previous = ratio * ratio, turn_real, turn_imaginary, zero
    done = 0
    while done < most:
        matters = gaussian > least
        if not simd.bits(matters):
            break
        # Finished lanes would otherwise sink to subnormal numbers, which are slow on some CPUs.
        gaussian, ratio = simd.where(matters, gaussian, zero), simd.where(matters, ratio, zero)
        if done == used:
            for vector in range(2 * used + 2, 2 * (used + _STEP) + 2):
                simd.store(sums, vector, zero)
            used += _STEP
        for n in range(done + 1, done + _STEP + 1):
            gaussian, ratio = gaussian * ratio, ratio * ratio_step
            size = gaussian * top_hat
            simd.store(sums, 2 * n, simd.load(sums, 2 * n) + size * real)
            simd.store(sums, 2 * n + 1, simd.load(sums, 2 * n + 1) + size * imaginary)
            previous, top_hat = top_hat, twice_cosine * top_hat - previous
            real, imaginary = (
                real * turn_real - imaginary * turn_imaginary,
                real * turn_imaginary + imaginary * turn_real,
            )
        done += _STEP
    return used
