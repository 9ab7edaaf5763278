"""The Fourier modes of the density contrast of a stream of particles, with the window removed."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from camels_lake.kernels.spectra.paint import ParticleStream, planes_per_call
from camels_lake.kernels.spectra.spectrum import (
    FFT_NORM,
    SpectrumEstimator,
    fft_factor,
    make_painter,
    transform_planes,
)
from camels_lake.kernels.spectra.windows import power_correction, shift_phases
from camels_lake.runtime.threads import thread_for_each


def modes_shape(mesh: int, reach: int) -> tuple[int, int, int]:
    """Return the shape of a mesh's modes whose components are at most `reach` in size."""
    side = min(2 * reach + 1, mesh)
    return side, side, side // 2 + 1


def modes_bytes(estimator: SpectrumEstimator, reach: int, slabs: int, threads: int) -> int:
    """Return the bytes that `contrast_modes` needs, its result included."""
    mesh, shape = estimator.mesh, modes_shape(estimator.mesh, reach)
    per_thread = make_painter(estimator, slabs, estimator.shifts[-1]).bytes_per_thread
    return 8 * (mesh**2 * shape[2] + math.prod(shape)) + threads * per_thread


def contrast_modes(
    stream: ParticleStream, estimator: SpectrumEstimator, reach: int, threads: int
) -> np.ndarray:
    """Paint particles on the CPU, and return the modes sum(w exp(-i k.x)) / sum(w) as complex64.

    The modes are those whose components are at most `reach` fundamental frequencies in size, in
    the order of `numpy.fft.rfftn` for a mesh of their `modes_shape`. The mode k = 0 is 0, and the
    volume times a mode's squared modulus is its power. All are NaN if the weights sum to zero.
    """
    mesh, shape = estimator.mesh, modes_shape(estimator.mesh, reach)
    modes, half = np.zeros(shape, np.complex64), np.empty((mesh, mesh, shape[2]), np.complex64)
    for shift in estimator.shifts:
        total = transform_planes(stream, estimator, shift, 0, half, threads)
        add_rows = row_adder(modes, half, total * fft_factor(mesh) ** 3, estimator, shift, _along_x)
        step = planes_per_call(mesh)
        rows = [slice(first, first + step) for first in range(0, shape[1], step)]
        thread_for_each(add_rows, rows, threads=threads)
    modes[0, 0, 0] *= 0
    return modes


def _along_x(values: np.ndarray) -> np.ndarray:
    """Return the Fourier transform of an array along its first axis, in place."""
    return np.fft.fft(values, axis=0, norm=FFT_NORM, out=values)


def row_adder(
    modes: Any,
    half: Any,
    total: float,
    estimator: SpectrumEstimator,
    shift: float,
    along_x: Callable[[Any], Any],
) -> Callable[[slice], None]:
    """Return a function that adds one painted mesh's share to a slice of k_y of the output `modes`.

    `half` is the mesh that was painted with `shift`, over (x, k_y, k_z), and `along_x` transforms
    its first axis. The result is divided by `total`. The arrays may be NumPy's or CuPy's.
    """
    mesh, (side, _, depth) = estimator.mesh, modes.shape
    numbers = np.fft.ifftshift(np.arange(side) - side // 2)
    correction = np.sqrt(power_correction(estimator.order, mesh))
    phase_xy, phase_z = shift_phases(mesh) if shift else (np.ones(mesh), np.ones(mesh))
    norm = 1 / (total * len(estimator.shifts)) if total else math.nan
    factor_xy, factor_z = (
        np.asarray(factor.astype(np.complex64), like=modes)
        for factor in (
            correction[abs(numbers)] * phase_xy[numbers],
            correction[:depth] * phase_z[:depth] * norm,
        )
    )
    kept = np.asarray(numbers % mesh, like=modes)

    def add_rows(rows: slice) -> None:
        """Transform some k_y along x, remove the window and the shift, and add them to `modes`."""
        part = along_x(half[:, kept[rows], :depth])[kept]
        part *= factor_z
        part *= factor_xy[:, None, None] * factor_xy[rows, None]
        modes[:, rows] += part

    return add_rows
