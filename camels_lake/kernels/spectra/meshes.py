"""The auto and cross spectra of ready-made maps and grids, many at a time."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from camels_lake.errors import UsageError
from camels_lake.kernels.intrinsics.simd import aligned_empty
from camels_lake.kernels.mesh_batches import Index, batch_length, batches, for_any_thread, on_host
from camels_lake.kernels.spectra.map_fft import can_transform, make_transform, transform_map
from camels_lake.kernels.spectra.modes import bin_count, mode_bins
from camels_lake.kernels.spectra.spectrum import (
    FFT_NORM,
    FieldPair,
    SpectrumEstimator,
    add_power,
    binned_power,
    choose_layout,
    fft_factor,
)
from camels_lake.kernels.spectra.windows import power_correction
from camels_lake.runtime.compiling import kernel, vector_kernel
from camels_lake.runtime.memory import memory
from camels_lake.runtime.threads import cores, thread_for_each

_LARGEST_GRID_OF_ONE_THREAD = 128  # voxels a side; a larger grid has enough work for all threads
_SAFE_MAGNITUDE = 1e25  # within this factor of 1, a grid's transform fits in float32
# The most that one thread takes at a time, and all threads together, in units of `batch_length`.
_MAX_FUSED_BATCHES, _BATCHES_AT_ONCE = 8, 128


class _MapBuffers(NamedTuple):
    """The arrays in which one thread works on maps."""

    centred: np.ndarray  # over (map, row, column)
    modes: np.ndarray  # over (field, map, row, column), as pairs of float32
    transform: Any  # a `MapTransform`, or None if NumPy transforms the maps


@dataclass(frozen=True)
class MeshEstimator:
    """The spectra to measure of one or two fields on meshes of the same size."""

    mesh: int  # the number of pixels a side
    ndim: int
    orders: tuple[int, ...]  # of each field's window, or 0 for none
    contrasts: tuple[bool, ...]  # whether each field is divided by its mean
    pairs: tuple[tuple[int, int], ...]  # the numbers of the two fields of each spectrum
    tapered: bool = False

    @cached_property
    def taper(self) -> np.ndarray:
        """The weights along each axis: a Hann window with a mean square of 1, or else ones."""
        if not self.tapered:
            return np.ones(self.mesh)
        hann = np.sin(np.pi * (np.arange(self.mesh) + 0.5) / self.mesh) ** 2
        return hann / np.sqrt(np.mean(hann**2))

    @cached_property
    def field_pairs(self) -> list[FieldPair]:
        """The `pairs`, each with the correction for its two windows."""
        orders = [(self.orders[a] + self.orders[b]) / 2 for a, b in self.pairs]
        return [
            FieldPair(*pair, power_correction(order, self.mesh))
            for pair, order in zip(self.pairs, orders, strict=True)
        ]

    def measure(self, *fields: Any) -> np.ndarray:
        """Return the spectra of arrays of meshes over (..., pair, bin), in units of their volume.

        The arrays' leading axes are broadcast. A mesh with a value that is not finite gives NaN.
        """
        shape = np.broadcast_shapes(*(field.shape for field in fields))
        fields = tuple(for_any_thread(field, shape) for field in fields)
        leading = shape[: -self.ndim]
        sums = np.zeros((*leading, len(self.pairs), bin_count(self.mesh, self.ndim) + 1))
        levels = np.empty((*leading, len(fields), 3))
        sum_power = self._sum_power_of_maps if self.ndim == 2 else self._sum_power_of_grids
        if sums.size:  # or there is no need to wait for memory
            sum_power(fields, sums, levels)
        factors, power = self._factors(levels), sums[..., 1:]
        for number, (a, b) in enumerate(self.pairs):
            power[..., number, :] *= (factors[..., a] * factors[..., b])[..., None]
        power /= mode_bins(self.mesh, self.ndim).modes * float(self.mesh) ** (2 * self.ndim)
        return power

    def _factors(self, levels: np.ndarray) -> np.ndarray:
        """Return what turns the transformed values into the wanted ones, over (..., field).

        `levels` has each mesh's mean, its mean absolute value, and the number by which its values
        were divided. A contrast is refused where the values mostly cancel or are negative.
        """
        mean, magnitude, divisor = np.moveaxis(levels, -1, 0)
        is_signed = (mean < magnitude / 2) & np.isfinite(magnitude) & self.contrasts
        if is_signed.any():
            raise UsageError(
                f"A spectrum of the contrast divides by the mean, but a mesh has a mean of "
                f"{mean[is_signed][0]:.3g} and a mean absolute value of "
                f"{magnitude[is_signed][0]:.3g}. For a field that is already a contrast, a "
                "logarithm or a velocity, pass contrast=False."
            )
        unit = np.where(self.contrasts, mean, 1.0)
        return divisor / np.where(np.isfinite(magnitude) & (unit > 0), unit, np.nan)

    def _sum_power_of_maps(
        self, fields: Sequence[Any], sums: np.ndarray, levels: np.ndarray
    ) -> None:
        """Fill the outputs `sums[..., pair, bin]`, and `levels[..., field, :]` for `_factors`."""
        side, count, is_fused = self.mesh, math.prod(sums.shape[:-2]), can_transform(self.mesh)
        length = batch_length(len(fields) * side**2)
        if is_fused:  # whose buffers hold one map, so long batches cost little and spare the GIL
            longer = min(_MAX_FUSED_BATCHES, _BATCHES_AT_ONCE // cores())
            length = max(1, min(length * max(1, longer), -(-count // cores())))
        buffered = 1 if is_fused else length

        def make_buffers() -> _MapBuffers:
            """Return one thread's buffers."""
            modes = aligned_empty((len(fields), buffered, side, 2 * (side // 2 + 1)), np.float32)
            centred = aligned_empty((buffered, side, side), np.float32)
            return _MapBuffers(centred, modes, make_transform(side) if is_fused else None)

        def measure_batch(index: Index, buffers: _MapBuffers) -> None:
            """Transform one batch of each field's maps, and bin their power."""
            own_levels = levels[index].reshape(-1, len(fields), 3)
            own_sums = sums[index].reshape(-1, *sums.shape[-2:])
            with ExitStack() as stack:
                maps = [stack.enter_context(on_host(field[index])) for field in fields]
                maps = [each.reshape(-1, side, side) for each in maps]
                measure = _measure_maps if is_fused else _measure_maps_with_numpy
                measure(maps[0], maps[-1], taper, pairs, corrections, buffers, own_levels, own_sums)

        corrections = np.array([pair.correction for pair in self.field_pairs])
        taper, pairs = self.taper, np.array(self.pairs)
        parts = batches(sums.shape[:-2], length)
        # For each pixel: up to two copies as it is read, a centred one, and its transforms.
        per_thread = side**2 * (12 * length * len(fields) + buffered * (8 + 4 * len(fields)))
        threads = max(1, min(cores(), len(parts), memory.budget // per_thread))
        with memory.reserve(threads * per_thread, f"The spectrum of a map of {side} pixels a side"):
            thread_for_each(measure_batch, parts, threads=threads, scratch=make_buffers)

    def _sum_power_of_grids(
        self, fields: Sequence[Any], sums: np.ndarray, levels: np.ndarray
    ) -> None:
        """Fill the outputs `sums[..., pair, bin]`, and `levels[..., field, :]` for `_factors`."""
        estimator = SpectrumEstimator(self.mesh, max(self.orders))
        layout = choose_layout(estimator, len(fields), self.mesh, memory.budget)

        def measure_grid(index: Index) -> None:
            """Bin the power of one grid of each field, unless a value is not finite."""
            grids = [_Grid(field[index], self.taper, self.tapered) for field in fields]
            levels[index] = [grid.levels for grid in grids]
            self._factors(levels[index])  # refuses a field before it is transformed
            if any(grid.is_finite for grid in grids):
                sums[index] = binned_power(grids, estimator, layout, self.field_pairs)[0][:, 0]

        indices, at_once = list(np.ndindex(sums.shape[:-2])), 1
        if self.mesh <= _LARGEST_GRID_OF_ONE_THREAD and len(indices) >= cores():
            alone = layout.bytes // layout.threads + 4 * len(fields) * self.mesh**3
            at_once = max(1, min(cores(), memory.budget // alone))
            if at_once > 1:
                layout = layout._replace(threads=1, bytes=alone)
        with memory.reserve(at_once * layout.bytes, "The spectrum of a grid"):
            thread_for_each(measure_grid, indices, threads=at_once)


class _Grid:
    """A grid whose planes are read when it is sliced, and tapered and scaled as need be."""

    def __init__(self, values: Any, taper: np.ndarray, tapered: bool) -> None:
        """Read the grid once, to find the `levels` that `MeshEstimator._factors` takes."""
        self._values, self._taper, self._tapered = values, taper, tapered
        sums = np.empty((len(taper), 3))

        def sum_planes(index: Index) -> None:
            """Record the sums of a batch of planes."""
            with on_host(values[index]) as planes:
                _sum_planes(planes, taper, sums[index])

        thread_for_each(sum_planes, batches((len(taper),), batch_length(len(taper) ** 2)))
        with np.errstate(invalid="ignore"):  # for infinities of both signs
            mean, magnitude = sums[:, :2].sum(axis=0) / len(taper) ** 3
            self._centre = (sums[:, 2] * taper).sum() / taper.sum() ** 3
        self.is_finite = bool(np.isfinite(magnitude))
        is_safe = not magnitude or 1 / _SAFE_MAGNITUDE < magnitude < _SAFE_MAGNITUDE
        self._divisor = 1.0 if is_safe else magnitude
        self.levels = mean, magnitude, self._divisor

    def __getitem__(self, planes: slice) -> np.ndarray:
        """Return some planes as they are to be transformed: as zeros if the grid is not finite."""
        if not self.is_finite:
            return np.zeros(self._values[planes].shape, np.float32)
        with on_host(self._values[planes]) as values:
            if not self._tapered and self._divisor == 1:
                return values.copy()  # since the pages of a mapped file are given back
            taper = self._taper
            weights = (taper[planes] / self._divisor)[:, None, None] * np.outer(taper, taper)
            return (values - self._centre) * weights


@vector_kernel
def _sum_planes(planes: np.ndarray, taper: np.ndarray, sums: np.ndarray) -> None:
    """Set the output `sums[plane]` to the plain, the absolute and the tapered sum of a plane."""
    for number in range(len(planes)):
        total = absolute = tapered = 0.0
        for row in range(len(taper)):
            line, weight = planes[number, row], taper[row]
            for column in range(len(line)):
                value = np.float64(line[column])
                total += value
                absolute += abs(value)
                tapered += value * weight * taper[column]
        sums[number, 0], sums[number, 1], sums[number, 2] = total, absolute, tapered


@kernel
def _centre_maps(
    maps: np.ndarray, taper: np.ndarray, centred: np.ndarray, levels: np.ndarray, field: int
) -> None:
    """Write each map to the output `centred`: less its mean, tapered, and scaled to about 1.

    The output `levels[map, field]` gets the mean, the mean absolute value and the divisor. The mean
    is taken off in float64, since its rounding would swamp a smooth map. A map with a value that is
    not finite becomes zero.
    """
    side, sums, total_weight = len(taper), np.empty((1, 3)), taper.sum() ** 2
    for number in range(len(maps)):
        _sum_planes(maps[number : number + 1], taper, sums)
        magnitude, centre = sums[0, 1] / side**2, sums[0, 2] / total_weight
        own = levels[number, field]
        own[0], own[1], own[2] = sums[0, 0] / side**2, magnitude, magnitude
        if not 0 < magnitude < np.inf:
            centred[number] = 0
            continue
        for row in range(side):
            line, out, weight = maps[number, row], centred[number, row], taper[row] / magnitude
            for column in range(side):
                out[column] = (line[column] - centre) * weight * taper[column]


@kernel
def _add_power_of_maps(
    modes: np.ndarray, pairs: np.ndarray, corrections: np.ndarray, sums: np.ndarray
) -> None:
    """Add the binned power of each pair of `modes[field, map]` to the output `sums[map, pair]`.

    The modes of a map are binned as the plane k_y = 0 of a grid's are.
    """
    for n in range(len(sums)):
        for pair in range(len(pairs)):
            first, second = modes[pairs[pair, 0], n : n + 1], modes[pairs[pair, 1], n : n + 1]
            add_power(first, second, 0, 0, corrections[pair], sums[n, pair].reshape(1, 1, -1))


@kernel
def _measure_maps(
    first: np.ndarray,
    last: np.ndarray,
    taper: np.ndarray,
    pairs: np.ndarray,
    corrections: np.ndarray,
    buffers: _MapBuffers,
    levels: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Fill the outputs `levels[map, field]` and `sums[map, pair]` for the maps of the fields.

    One map at a time passes through all the steps, so that it stays in the CPU's cache.
    """
    centred, modes, transform = buffers
    for n in range(len(first)):
        _centre_maps(first[n : n + 1], taper, centred, levels[n : n + 1], 0)
        transform_map(centred[0], transform, modes[0, 0])
        if len(modes) > 1:
            _centre_maps(last[n : n + 1], taper, centred, levels[n : n + 1], 1)
            transform_map(centred[0], transform, modes[1, 0])
        _add_power_of_maps(modes, pairs, corrections, sums[n : n + 1])


def _measure_maps_with_numpy(
    first: np.ndarray,
    last: np.ndarray,
    taper: np.ndarray,
    pairs: np.ndarray,
    corrections: np.ndarray,
    buffers: _MapBuffers,
    levels: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Do as `_measure_maps` does, for maps of any size: each step for all the maps at once."""
    centred = buffers.centred[: len(first)]
    for field, maps in enumerate([first, last][: len(buffers.modes)]):
        _centre_maps(maps, taper, centred, levels, field)
        modes: Any = buffers.modes[field, : len(first)].view(np.complex64)
        np.fft.rfft(centred, norm=FFT_NORM, out=modes)
        np.fft.fft(modes, axis=1, norm=FFT_NORM, out=modes)
    levels[..., 2] /= fft_factor(len(taper)) ** 2
    _add_power_of_maps(buffers.modes, pairs, corrections, sums)
