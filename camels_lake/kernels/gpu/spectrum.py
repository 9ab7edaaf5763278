"""The power spectrum on the GPU, in little more memory than the half-transformed mesh.

A few slabs at a time are painted in float64, transformed along y and z, and added to that mesh. The
transform is linear, so a plane that is painted in several parts is simply their sum. The transform
along x is then taken a few k_y at a time.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import cupy
import numpy as np
from cupyx import jit

from camels_lake.kernels.gpu import fft, scheduling
from camels_lake.kernels.gpu.paint import deposit
from camels_lake.kernels.gpu.translation import GpuKernel
from camels_lake.kernels.spectra.contrast_modes import modes_shape, row_adder
from camels_lake.kernels.spectra.modes import bin_count, bin_of_mode, legendre, mode_weight
from camels_lake.kernels.spectra.paint import MeshPainter, ParticleStream
from camels_lake.kernels.spectra.spectrum import SpectrumEstimator
from camels_lake.kernels.spectra.windows import power_correction, shift_phases

_BATCH_PLANES = 32
# For each node of a batch: float64 planes and the last batch's, a float32 copy, the transform,
# and cuFFT's work area, which can be eight times the data for a side with large prime factors.
_BATCH_BYTES_PER_NODE = 8 + 8 + 4 + 4 + 32
_BLOCK_BYTES = 256 << 20  # the GPU memory that is allowed for one block of particles


def bytes_needed(estimator: SpectrumEstimator, field_count: int, slabs: int) -> int:
    """Return the bytes of GPU memory for the spectrum of one field or the cross spectrum of two."""
    mesh = estimator.mesh
    halves = 8 * mesh**2 * (mesh // 2 + 1) * field_count * len(estimator.shifts)
    planes = max(_BATCH_PLANES, mesh // slabs + 1) * 2 + estimator.order
    return halves + planes * mesh**2 * _BATCH_BYTES_PER_NODE + scheduling.IN_FLIGHT * _BLOCK_BYTES


def require_memory(estimator: SpectrumEstimator, field_count: int, slabs: int) -> None:
    """Raise `ResourceError` if this spectrum needs more memory than the GPU has."""

    def needed(mesh: int) -> int:
        """Return the bytes of GPU memory that the spectrum needs with `mesh` cells per side."""
        return bytes_needed(replace(estimator, mesh=mesh), field_count, slabs)

    scheduling.require_memory(needed, estimator.mesh, "mesh")


def measure_power(streams: Sequence[ParticleStream], estimator: SpectrumEstimator) -> np.ndarray:
    """Return the auto spectrum of one particle stream, or the cross spectrum of two, in a GPU task.

    The result is on the host, over (multipole, bin), in units of the box's volume, as on the CPU.
    Shot noise is not subtracted.
    """
    mesh = estimator.mesh
    fields = [
        [_half_transform(stream, estimator, shift) for shift in estimator.shifts]
        for stream in streams
    ]
    sums = cupy.zeros((mesh, len(estimator.poles), bin_count(mesh) + 1))
    correction = cupy.asarray(power_correction(estimator.order, mesh))
    phase_xy, phase_z = (cupy.asarray(phase.astype(np.complex64)) for phase in shift_phases(mesh))

    def modes(halves: list[tuple[Any, float]], rows: slice) -> Any:
        """Return one field's modes (k_x, k_y, k_z) for a slice of k_y, as flat pairs of float32."""
        plain, *shifted = (fft.transform_along_x(half[:, rows]) for half, _ in halves)
        if shifted:
            phase = phase_xy[:, None, None] * phase_xy[rows, None] * phase_z
            plain = (plain + shifted[0] * phase) * np.float32(0.5)
        return cupy.ascontiguousarray(plain).view(np.float32).ravel()

    for first in range(0, mesh, _BATCH_PLANES):
        rows = slice(first, min(first + _BATCH_PLANES, mesh))
        batch = [modes(halves, rows) for halves in fields]
        lines = (rows.stop - first) * (mesh // 2 + 1)
        shape = mesh, first, *sums.shape[1:]
        _bin_power.launch_per_item(
            lines, batch[0], batch[-1], *shape, correction, sums.ravel(), threads=64
        )
    return estimator.normalised(cupy.asnumpy(sums.sum(axis=0)), fields[0][0][1], fields[-1][0][1])


def contrast_modes(stream: ParticleStream, estimator: SpectrumEstimator, reach: int) -> Any:
    """Return what the CPU's `contrast_modes` does, as an array on the GPU."""
    modes: Any = None
    for shift in estimator.shifts:
        half, total = _half_transform(stream, estimator, shift)
        if modes is None:  # only now has this task its turn on the GPU
            modes = cupy.zeros(modes_shape(estimator.mesh, reach), np.complex64)
        add_rows = row_adder(modes, half, total, estimator, shift, fft.transform_along_x)
        for first in range(0, len(modes), _BATCH_PLANES):
            add_rows(slice(first, first + _BATCH_PLANES))
        del half, add_rows  # before the next mesh is painted
    modes[0, 0, 0] *= 0
    return modes


def _half_transform(
    stream: ParticleStream, estimator: SpectrumEstimator, shift: float
) -> tuple[Any, float]:
    """Paint particles on a mesh, shifted by `shift` cells, and transform it along y and z.

    Returns the mesh minus its mean, over (x, k_y, k_z) on the GPU, and the sum of the weights.
    """
    mesh = estimator.mesh
    painter = MeshPainter(mesh, estimator.order, stream.slabs, shift, _BATCH_PLANES)
    blocks = [list(stream.read(part.first_slab, part.last_slab)) for part in painter.stretches]
    with scheduling.stream_blocks(
        block for stretch_blocks in blocks for block in stretch_blocks
    ) as arriving:
        half, means = cupy.zeros((mesh, mesh, mesh // 2 + 1), np.complex64), cupy.zeros(mesh)
        for stretch, stretch_blocks in zip(painter.stretches, blocks, strict=True):
            planes = cupy.zeros((stretch.planes, mesh, mesh))
            for points in islice(arriving, len(stretch_blocks)):
                deposit(painter, points, stream.size, stretch.first_plane, planes)
            mean = planes.mean(axis=(1, 2))
            planes -= mean[:, None, None]
            transform = fft.transform_planes(planes.astype(np.float32))
            done = 0
            while done < stretch.planes:  # in pieces that do not wrap around the box
                x = (stretch.first_plane + done) % mesh
                count = min(stretch.planes - done, mesh - x)
                half[x : x + count] += transform[done : done + count]
                means[x : x + count] += mean[done : done + count]
                done += count
    half[:, 0, 0] = ((means - means.mean()) * mesh**2).astype(np.complex64)
    return half, float(means.sum()) * mesh**2


@GpuKernel
def _bin_power(
    lines: int,
    first: Any,
    second: Any,
    mesh: int,
    first_y: int,
    poles: int,
    bins: int,
    correction: Any,
    sums: Any,
) -> None:
    """Add Re(first conj(second)), corrected for the window, to the output `sums[k_y, pole, bin]`.

    The modes are over (k_x, k_y - first_y, k_z), as pairs of real numbers, and all arrays are
    flattened. Each thread follows one of the `lines` (k_y, k_z) along |k_x|, and adds to a bin only
    as it leaves that bin.
    """
    line = int(jit.grid(1))
    if line >= lines:
        return
    y = first_y + line // (mesh // 2 + 1)
    n_y = min(y, mesh - y)
    n_z = line % (mesh // 2 + 1)
    monopole = 0.0
    quadrupole = 0.0
    hexadecapole = 0.0
    for n_x in range(mesh // 2 + 1):
        power = 0.0
        for sign in range(2 if n_x > 0 and 2 * n_x < mesh else 1):
            at = 2 * ((mesh - n_x if sign == 1 else n_x) * lines + line)
            power += np.float64(first[at]) * second[at] + np.float64(first[at + 1]) * second[at + 1]
        power *= (
            mode_weight(n_x, n_y, n_z, mesh) * correction[n_x] * correction[n_y] * correction[n_z]
        )
        squared = n_x * n_x + n_y * n_y + n_z * n_z
        mu2 = n_z * n_z / max(1, squared)
        monopole += power
        quadrupole += power * legendre(2, mu2)
        hexadecapole += power * legendre(4, mu2)
        if n_x == mesh // 2 or bin_of_mode(squared + 2 * n_x + 1) != bin_of_mode(squared):
            at = y * poles * bins + bin_of_mode(squared)
            jit.atomic_add(sums, at, monopole)
            if poles > 1:
                jit.atomic_add(sums, at + bins, quadrupole)
                jit.atomic_add(sums, at + 2 * bins, hexadecapole)
            monopole = 0.0
            quadrupole = 0.0
            hexadecapole = 0.0
