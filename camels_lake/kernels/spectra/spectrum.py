"""The auto or cross power spectrum of streams of particles or of existing meshes, on the CPU.

Planes are transformed along z and y as soon as they are painted. The transform along x is taken a
few k_y at a time and binned at once, so the three-dimensional transform is never written out. A
mesh too large for memory is painted several times, keeping one band of k_z each time.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Final, NamedTuple

import numpy as np

from camels_lake.kernels.blocks import ReusedBuffers
from camels_lake.kernels.spectra.modes import (
    bin_count,
    bin_of_mode,
    legendre,
    mode_bins,
    mode_weight,
)
from camels_lake.kernels.spectra.paint import MeshPainter, ParticleStream, planes_per_call
from camels_lake.kernels.spectra.windows import power_correction, shift_phases
from camels_lake.runtime.compiling import inline, kernel, vector_kernel
from camels_lake.runtime.threads import cores, thread_for_each

MULTIPOLES = (0, 2, 4)
# Without a norm, NumPy would transform float32 in float64, at half the speed.
FFT_NORM: Final = "ortho"
_MAX_PASSES = 32
_NODES_PER_STRETCH = 1 << 22
# A box that is within both of these limits is too small to gain from many threads.
_SMALL_MESH, _FEW_PARTICLES = 96, 1 << 19


@dataclass(frozen=True)
class SpectrumEstimator:
    """The options of a power spectrum measurement: mesh, window, interlacing and multipoles."""

    mesh: int  # the number of nodes a side
    order: int = 2  # of the window, from 1 (NGP) to 4 (PCS); 0 for a mesh with none to remove
    interlaced: bool = False
    multipoles: bool = False  # whether to measure multipoles about the z axis

    @property
    def shifts(self) -> tuple[float, ...]:
        """The shift in cells of each mesh that is painted: two if interlaced, otherwise one."""
        return (0.0, 0.5) if self.interlaced else (0.0,)

    @property
    def poles(self) -> tuple[int, ...]:
        """The orders of the multipoles that are measured."""
        return MULTIPOLES if self.multipoles else MULTIPOLES[:1]

    def normalised(self, sums: np.ndarray, total: float, other_total: float) -> np.ndarray:
        """Return the power over (multipole, bin), in units of the box's volume, from binned sums.

        `sums` also has bin 0, which is dropped. The totals are the two fields' summed weights. If
        either is zero, the result is NaN.
        """
        norm = 1 / total / other_total if total and other_total else math.nan
        return (
            (2 * np.array(self.poles)[:, None] + 1)
            * norm
            * sums[:, 1:]
            / mode_bins(self.mesh).modes
        )


class SpectrumLayout(NamedTuple):
    """How a measurement is divided into passes and threads, and the memory that it then needs."""

    band: int  # values of k_z in each pass
    threads: int
    bytes: int


class FieldPair(NamedTuple):
    """The numbers of the two fields of a spectrum, and the `power_correction` of their windows."""

    first: int
    second: int
    correction: np.ndarray


def make_painter(estimator: SpectrumEstimator, slabs: int, shift: float) -> MeshPainter:
    """Return the painter for an estimator's mesh, shifted by `shift` cells.

    A coarse mesh is painted more planes at a time, to keep Python's overhead small.
    """
    planes = max(MeshPainter.stretch_planes, _NODES_PER_STRETCH // estimator.mesh**2)
    return MeshPainter(estimator.mesh, max(1, estimator.order), slabs, shift, planes)


def choose_layout(
    estimator: SpectrumEstimator, field_count: int, slabs: int, budget: int
) -> SpectrumLayout:
    """Return the fastest layout within `budget` bytes, or else the smallest that is practical.

    The smallest may exceed the budget. `slabs` is the number of x slabs into which the particles
    are sorted. `field_count` is 1 for an auto spectrum and 2 for a cross spectrum.
    """
    mesh, depth = estimator.mesh, estimator.mesh // 2 + 1
    per_kz = 8 * mesh**2 * field_count * len(estimator.shifts)
    per_thread = make_painter(estimator, slabs, estimator.shifts[-1]).bytes_per_thread
    spare = max(budget - per_kz * depth, budget // 4)
    threads = max(1, min(cores(), spare // per_thread))
    passes = -(-depth // max(1, (budget - threads * per_thread) // per_kz))
    band = -(-depth // min(passes, _MAX_PASSES))
    return SpectrumLayout(band, threads, band * per_kz + threads * per_thread)


def measure_power(
    fields: Sequence[ParticleStream | np.ndarray],
    estimator: SpectrumEstimator,
    layout: SpectrumLayout,
) -> np.ndarray:
    """Return the auto spectrum of one field's density contrast, or the cross spectrum of two.

    A field is a stream of particles, or a cubic array that is already a mesh. Only streams can be
    interlaced. The result is over (multipole, bin), with the bins of `mode_bins`, in units of the
    box's volume. The window is removed, but shot noise is not. The result is NaN if a field's total
    weight is zero.
    """
    pair = FieldPair(0, len(fields) - 1, power_correction(estimator.order, estimator.mesh))
    sums, totals = binned_power(fields, estimator, layout, [pair])
    return estimator.normalised(sums[0], totals[0], totals[-1])


def binned_power(
    fields: Sequence[Any],
    estimator: SpectrumEstimator,
    layout: SpectrumLayout,
    pairs: Sequence[FieldPair],
) -> tuple[np.ndarray, list[float]]:
    """Return the sums of the modes' power over (pair, multipole, bin), and each mesh's total.

    The modes are those of the unnormalised transform, and the sums include bin 0. A field is a
    stream of particles, or anything that gives a mesh's planes when it is sliced.
    """
    mesh = estimator.mesh
    sums = np.zeros((len(pairs), mesh, len(estimator.poles), bin_count(mesh) + 1))
    for low, halves, totals in transformed_bands(fields, estimator, layout):  # noqa: B007 (used below)
        _bin_band(halves, low, estimator, pairs, sums, layout.threads)
    return sums.sum(axis=1) / fft_factor(mesh) ** 6, totals


def transformed_bands(
    fields: Sequence[Any], estimator: SpectrumEstimator, layout: SpectrumLayout
) -> Iterator[tuple[int, np.ndarray, list[float]]]:
    """Paint the fields, and yield each band of k_z after their transform along y and z.

    An item has the band's first k_z, its modes over (field, shift, x, k_y, k_z), and the total of
    each mesh. The next band overwrites the modes.
    """
    if estimator.interlaced and not all(isinstance(field, ParticleStream) for field in fields):
        raise ValueError("A ready-made mesh cannot be interlaced, since it cannot be shifted.")
    mesh, depth = estimator.mesh, estimator.mesh // 2 + 1
    storage = np.empty(
        (len(fields), len(estimator.shifts), mesh * mesh * layout.band), np.complex64
    )
    for low in range(0, depth, layout.band):
        width = min(layout.band, depth - low)
        halves = storage[..., : mesh * mesh * width].reshape(*storage.shape[:2], mesh, mesh, width)
        totals = [
            transform_planes(field, estimator, shift, low, half, layout.threads)
            for field, pair in zip(fields, halves, strict=True)
            for shift, half in zip(estimator.shifts, pair, strict=True)
        ]
        yield low, halves, totals


def fft_factor(mesh: int) -> float:
    """Return the factor by which `FFT_NORM` scales a transform along one axis: 1 / sqrt(mesh)."""
    # NumPy computes the factor in float32.
    return float(np.reciprocal(np.sqrt(np.float32(mesh))))


def _plane_batches(mesh: int) -> list[slice]:
    """Return slices that split the planes along any axis into groups to transform together."""
    step = planes_per_call(mesh)
    return [slice(start, min(start + step, mesh)) for start in range(0, mesh, step)]


def transform_planes(
    field: ParticleStream | np.ndarray,
    estimator: SpectrumEstimator,
    shift: float,
    low: int,
    half: np.ndarray,
    threads: int,
) -> float:
    """Paint a field, transform it along y and z, and return the sum of its weights.

    The output is `half[x, k_y, k_z - low]`, for the band of k_z that starts at `low`.
    """
    mesh, sums = estimator.mesh, np.empty(estimator.mesh)

    def receive(xs: slice, planes: np.ndarray, means: list[float]) -> None:
        """Transform finished planes into `half`, and record their means."""
        # A plane is contiguous in `half`, or all threads would wait for the same new pages.
        modes = half[xs]
        if half.shape[2] > mesh // 2:
            np.fft.rfft(planes, norm=FFT_NORM, out=modes)
        else:
            modes[:] = np.fft.rfft(planes, norm=FFT_NORM)[..., low : low + half.shape[2]]
        np.fft.fft(modes, axis=1, norm=FFT_NORM, out=modes)
        sums[xs] = means

    def transform_mesh(cube: np.ndarray, batch: slice) -> None:
        """Pass a batch of planes of an existing mesh to `receive`, as a painter would."""
        values = cube[batch]
        means = values.mean(axis=(1, 2), dtype=np.float64)
        planes = (values - means[:, None, None]).astype(np.float32)
        receive(batch, planes, means.tolist())

    if isinstance(field, ParticleStream):
        painter = make_painter(estimator, field.slabs, shift)
        if mesh <= _SMALL_MESH and field.rows <= _FEW_PARTICLES:
            painter = replace(painter, stretch_planes=mesh, fewest_stretches=2)
        painter.paint(field, receive, threads)
    else:
        thread_for_each(partial(transform_mesh, field), _plane_batches(mesh), threads=threads)
    sums *= mesh * mesh
    if low == 0:
        # The mean never enters float32, where its rounding would swamp a smooth early box.
        half[:, 0, 0] = (sums - sums.mean()) * fft_factor(mesh) ** 2
    return float(sums.sum())


def _bin_band(
    halves: np.ndarray,
    low: int,
    estimator: SpectrumEstimator,
    pairs: Sequence[FieldPair],
    sums: np.ndarray,
    threads: int,
) -> None:
    """Transform a band of k_z along x, and add each pair's power to the output `sums`.

    `halves` is over (field, shift, x, k_y, k_z - low), and `sums` over (pair, k_y, multipole, bin).
    """

    def bin_rows(ys: slice, buffers: ReusedBuffers) -> None:
        """Transform the modes of a slice of k_y along x, and add their power to `sums`."""
        parts = transformed_rows(halves, low, ys, buffers)
        for (first, second, correction), own in zip(pairs, sums, strict=True):
            add_power(parts[first], parts[second], ys.start, low, correction, own)

    thread_for_each(
        bin_rows, _plane_batches(estimator.mesh), threads=threads, scratch=ReusedBuffers
    )


def transformed_rows(halves: np.ndarray, low: int, ys: slice, buffers: ReusedBuffers) -> np.ndarray:
    """Transform a slice of k_y of one of the `transformed_bands` along x, and interlace it.

    The result is over (field, k_y, k_x, k_z - low), as pairs of real numbers, in `buffers`.
    """
    buffers.release()
    part = halves[:, :, :, ys].swapaxes(2, 3)
    modes = buffers.empty(part.shape, part.dtype)  # (field, shift, k_y, x, k_z)
    modes[:] = part
    np.fft.fft(modes, axis=3, norm=FFT_NORM, out=modes)
    _, shifts, _, mesh, width = modes.shape
    if shifts > 1:
        phase, all_z = shift_phases(mesh)
        phase_xy = np.outer(phase[ys], phase).astype(np.complex64)
        for plain, shifted in modes:
            _interlace(plain, shifted, phase_xy, all_z[low : low + width].astype(np.complex64))
    return modes[:, 0].view(np.float32)


@vector_kernel
def _interlace(
    plain: np.ndarray, shifted: np.ndarray, phase_xy: np.ndarray, phase_z: np.ndarray
) -> None:
    """Average the modes `plain[k_y, k_x, k_z]`, in place, with those of a half-cell shifted mesh.

    The phases, over (k_y, k_x) and over k_z, undo the shift.
    """
    for y in range(plain.shape[0]):
        for x in range(plain.shape[1]):
            line, other = plain[y, x], shifted[y, x]
            for z in range(len(line)):
                line[z] = (line[z] + other[z] * phase_xy[y, x] * phase_z[z]) * np.float32(0.5)


@kernel
def add_power(
    first: np.ndarray,
    second: np.ndarray,
    first_y: int,
    first_z: int,
    correction: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add Re(first conj(second)), corrected for the window, to the output `sums[k_y, pole, bin]`.

    The modes are over (k_y - first_y, k_x, k_z - first_z), as pairs of real numbers.
    """
    mesh, width = first.shape[1], first.shape[2] // 2
    bins, power = np.empty(width, np.uint32), np.zeros(width)
    correction_z = correction[first_z:]
    for row in range(len(first)):
        y = first_y + row
        n_y, poles = min(y, mesh - y), sums[y]
        for n_x in range(mesh // 2 + 1):
            # The sign of k_x changes neither the bin nor the window.
            add_products(first[row, n_x], second[row, n_x], power)
            if 0 < n_x < mesh - n_x:
                add_products(first[row, mesh - n_x], second[row, mesh - n_x], power)
            across, correction_xy = n_x * n_x + n_y * n_y, correction[n_x] * correction[n_y]
            for z in range(width):
                n_z = first_z + z
                bins[z] = bin_of_mode(across + n_z * n_z)
                power[z] *= mode_weight(n_x, n_y, n_z, mesh) * correction_xy * correction_z[z]
            for z in range(width):
                poles[0, bins[z]] += power[z]
            for pole in range(1, len(poles)):
                for z in range(width):
                    along = (first_z + z) * (first_z + z)
                    mu2 = along / max(1, across + along)
                    poles[pole, bins[z]] += power[z] * legendre(2 * pole, mu2)
            power[:] = 0.0


@inline
def add_products(one: np.ndarray, other: np.ndarray, power: np.ndarray) -> None:
    """Add Re(one conj(other)) to the output `power`, for two lines of (real, imaginary) pairs."""
    for z in range(len(power)):
        real = np.float64(one[2 * z]) * other[2 * z]
        power[z] += real + np.float64(one[2 * z + 1]) * other[2 * z + 1]
