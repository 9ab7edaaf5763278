"""The correlation function of painted points in shells of separation, by Fourier transforms.

The inverse transform of the power gives the correlation of the mesh's nodes at each *lag*, a vector
of whole cells. That is then averaged over the lags in each shell. Neither shells nor multipoles
depend on the signs of a lag's components, so only one octant of the power and the lags is kept.

The window is not divided out, since that would spread the many close pairs in a galaxy over all
separations. Its blur is undone to second order by a filter that reaches only the next cell.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from camels_lake.kernels.blocks import ReusedBuffers
from camels_lake.kernels.spectra.modes import legendre
from camels_lake.kernels.spectra.paint import ParticleStream, planes_per_call
from camels_lake.kernels.spectra.spectrum import (
    FFT_NORM,
    SpectrumEstimator,
    SpectrumLayout,
    add_products,
    choose_layout,
    fft_factor,
    transformed_bands,
    transformed_rows,
)
from camels_lake.kernels.spectra.windows import ORDERS
from camels_lake.runtime.compiling import kernel
from camels_lake.runtime.threads import thread_for_each

# Pairs of coincident points add nothing to a shell whose edges are at least this many cells.
RESOLVED_CELLS = 4

# A shell's edge is a smooth step of this width in cells. Between sharp edges, the few lags in a
# small shell would not be a fair sample of its volume.
_STEP_WIDTH = 1.5
_STEP_VARIANCE = _STEP_WIDTH**2 / 20
_CIC_VARIANCE = 1 / 6  # of a point's cloud along one axis, in cells squared
# The filter is 1 + _SHARPENING sum(sin^2(pi n / mesh)), which cancels the step and two clouds.
_SHARPENING = 2 * (2 * _CIC_VARIANCE + _STEP_VARIANCE)
_SHARES = 8  # the lags are summed in a fixed number of parts, so that threads change no digit


def correlation_layout(mesh: int, streams: int, slabs: int, budget: int) -> SpectrumLayout:
    """Return the passes and threads that suit `budget`, and the bytes that are then needed."""
    side = mesh // 2 + 1
    own = 4 * side**3 + 8 * 4 * (_SHARES + 1) * (side + 1) ** 2  # the octant, and the lags' sums
    layout = choose_layout(SpectrumEstimator(mesh, ORDERS["cic"]), streams, slabs, budget - own)
    return layout._replace(bytes=layout.bytes + own)


def measure_correlation(
    streams: Sequence[ParticleStream],
    mesh: int,
    multipoles: bool,
    layout: SpectrumLayout,
    edges: np.ndarray,
    shot_noise: float,
) -> np.ndarray:
    """Return the correlation function of one stream of points, or of two, over (pole, bin).

    The `edges` are in cells, up to half the mesh. A bin is right only if they are at least
    `RESOLVED_CELLS`, or 0 for the monopole. `shot_noise` is sum(w1 w2) / (sum(w1) sum(w2)) over the
    points that are in both streams. Their pairs with themselves are left out, as in a count of
    pairs, and the result is NaN if there are no others.
    """
    estimator = SpectrumEstimator(mesh, ORDERS["cic"], multipoles=multipoles)
    poles = np.array(estimator.poles)
    if not shot_noise < 1 - 1e-12:
        return np.full((len(poles), len(edges) - 1), np.nan)
    reach = math.floor(edges[-1] + _STEP_WIDTH / 2)
    octant = _folded_power(streams, estimator, layout)
    _transform_to_lags(octant, mesh, reach, layout.threads)
    shares = np.zeros((_SHARES, len(poles) + 1, (reach + 1) ** 2))
    thread_for_each(lambda n: _add_lags(octant, mesh, reach, n, shares[n]), range(_SHARES))
    by_length = shares.sum(axis=0)
    sums = np.transpose([_sum_in_shell(by_length, *pair) for pair in itertools.pairwise(edges)])
    volumes, sums = sums[-1], sums[:-1] / fft_factor(mesh) ** 3
    # A point's pair with itself lies in a shell from 0, and is missing from the mean in all shells.
    sums[0] += shot_noise * (volumes - (edges[:-1] == 0) * float(mesh) ** 3)
    return (
        (2 * poles[:, None] + 1) * sums / np.where(volumes > 0, volumes, np.nan) / (1 - shot_noise)
    )


def _folded_power(
    streams: Sequence[ParticleStream], estimator: SpectrumEstimator, layout: SpectrumLayout
) -> np.ndarray:
    """Paint the points, and return their filtered power over (|n_y|, |n_x|, n_z), in float32.

    n is the wavevector in fundamental frequencies, and the power is the mean over its signs, in
    units of the box's volume. It is 0 at n = 0, and NaN if a stream's weights sum to zero.
    """
    mesh, side, step = estimator.mesh, estimator.mesh // 2 + 1, planes_per_call(estimator.mesh)
    octant = np.zeros((side,) * 3, np.float32)
    sharpening = _SHARPENING * np.sin(np.pi * np.arange(side) / mesh) ** 2

    def add_rows(halves: np.ndarray, low: int, norm: float, ys: slice, own: ReusedBuffers) -> None:
        """Transform a slice of k_y of one band along x, and add its power to the octant."""
        parts = transformed_rows(halves, low, ys, own)
        _fold_power(parts[0], parts[-1], ys.start, low, norm, sharpening, octant)

    for low, halves, totals in transformed_bands(streams, estimator, layout):
        norm = 1 / (totals[0] * totals[-1] * fft_factor(mesh) ** 6 or math.nan)
        # The two signs of k_y share a plane of the octant, so they take turns.
        for start, stop in ((0, side), (side, mesh)):
            rows = [slice(y, min(y + step, stop)) for y in range(start, stop, step)]
            work = partial(add_rows, halves, low, norm)
            thread_for_each(work, rows, threads=layout.threads, scratch=ReusedBuffers)
    octant[0, 0, 0] *= 0
    return octant


@kernel
def _fold_power(
    first: np.ndarray,
    second: np.ndarray,
    first_y: int,
    first_z: int,
    norm: float,
    sharpening: np.ndarray,
    octant: np.ndarray,
) -> None:
    """Add the filtered Re(first conj(second)), times `norm`, to its mean in the output `octant`.

    The modes are over (k_y - first_y, k_x, k_z - first_z), as pairs of real numbers. `sharpening`
    has the filter's term for each |n| along one axis.
    """
    mesh, power = first.shape[1], np.empty(first.shape[2] // 2)
    along_z = sharpening[first_z:]
    for row in range(len(first)):
        n_y = min(first_y + row, mesh - first_y - row)
        for n_x in range(mesh // 2 + 1):
            power[:] = 0.0
            share = norm / 2 if 0 < n_y < mesh - n_y else norm
            add_products(first[row, n_x], second[row, n_x], power)
            if 0 < n_x < mesh - n_x:
                add_products(first[row, mesh - n_x], second[row, mesh - n_x], power)
                share /= 2
            line, across = octant[n_y, n_x, first_z:], 1 + sharpening[n_x] + sharpening[n_y]
            for z in range(len(power)):
                line[z] += power[z] * share * (across + along_z[z])


def _transform_to_lags(octant: np.ndarray, mesh: int, reach: int, threads: int) -> None:
    """Replace an octant of power by its inverse transform, for lags of up to `reach` on each axis.

    Each axis is scaled by `fft_factor`.
    """
    side, step = len(octant), planes_per_call(mesh)
    kept = min(reach + 1, side)

    def inverse(values: np.ndarray, axis: int) -> np.ndarray:
        """Return the transform along an axis of an even function, given its first half."""
        return np.fft.irfft(values.astype(np.complex64), mesh, axis, norm=FFT_NORM)

    def along_z_and_x(first: int) -> None:
        """Transform the planes of a batch of n_y, from `first` on."""
        planes = octant[first : first + step]
        planes[:, :kept, :kept] = inverse(inverse(planes, 2)[..., :kept], 1)[:, :kept]

    def along_y(first: int) -> None:
        """Transform the planes of a batch of lags along x, from `first` on."""
        planes = octant[:, first : first + step, :kept]
        planes[:kept] = inverse(planes, 0)[:kept]

    thread_for_each(along_z_and_x, range(0, side, step), threads=threads)
    thread_for_each(along_y, range(0, kept, step), threads=threads)


@kernel
def _add_lags(octant: np.ndarray, mesh: int, reach: int, share: int, sums: np.ndarray) -> None:
    """Add one of the `_SHARES` of the lags to the output `sums[pole, squared length]`.

    Each lag's correlation is multiplied by the pole's Legendre polynomial. The last row of `sums`
    counts the lags. Those past half the mesh, up to `reach`, are periodic images.
    """
    for y in range(share, reach + 1, _SHARES):
        for x in range(reach + 1):
            line = octant[min(y, mesh - y), min(x, mesh - x)]
            for z in range(reach + 1):
                squared = x * x + y * y + z * z
                if squared >= sums.shape[1]:
                    break
                signs = (1 + (x > 0)) * (1 + (y > 0)) * (1 + (z > 0))
                value = signs * np.float64(line[min(z, mesh - z)])
                sums[0, squared] += value
                sums[-1, squared] += signs
                for pole in range(1, len(sums) - 1):
                    sums[pole, squared] += value * legendre(2 * pole, z * z / max(1, squared))


def _sum_in_shell(by_length: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return the sums of `by_length[row, squared length]` in a shell with these edges in cells."""
    first = int(max(low - _STEP_WIDTH, 0) ** 2)
    values = by_length[:, first : int((high + _STEP_WIDTH) ** 2)]
    lengths = np.sqrt(first + np.arange(values.shape[1]))
    return (values * (_share_within(lengths, high) - _share_within(lengths, low))).sum(axis=1)


def _share_within(lengths: np.ndarray, radius: float) -> np.ndarray:
    """Return how much lags of these lengths count as lying within a sphere, from 0 to 1."""
    if radius == 0:
        return np.zeros_like(lengths)
    middle = radius - _STEP_VARIANCE / radius  # which leaves the sphere its volume
    rise = np.clip((middle - lengths) / _STEP_WIDTH + 0.5, 0, 1)
    return rise * rise * (3 - 2 * rise)
