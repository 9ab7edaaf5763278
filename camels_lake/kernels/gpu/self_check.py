"""Comparing this process's GPU with the CPU on a tiny box, before each kind of job first runs.

Tests cannot cover every GPU, driver and release of CuPy. After one difference, the process refuses
all further work on its GPU. Call these functions within a task on the GPU.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from camels_lake.errors import ResourceError
from camels_lake.kernels.bispectra.bispectrum import BispectrumJob, measure_on_cpu
from camels_lake.kernels.bispectra.triangles import Shell, Triangles
from camels_lake.kernels.blocks import LazyBlock
from camels_lake.kernels.gpu import bispectrum, imaging, radii, scheduling, spectrum
from camels_lake.kernels.gpu.neighbours import MAX_NEIGHBOURS
from camels_lake.kernels.imaging.footprints import PixelWindow, SmoothedParticles
from camels_lake.kernels.imaging.levels import plan_levels
from camels_lake.kernels.imaging.project import MapSlabs, Projector
from camels_lake.kernels.imaging.voxels import Voxelizer
from camels_lake.kernels.spatial import radii as cpu_radii
from camels_lake.kernels.spectra import spectrum as cpu_spectrum
from camels_lake.kernels.spectra.paint import ParticleStream, WeightedPoints
from camels_lake.runtime.memory import memory

_SIZE, _SLABS, _COUNT = 7.5, 16, 4000
_BLOCK_ROWS = 500  # several blocks are in flight at once, as in a real job
_MESH, _MAP_PIXELS, _GRID_PIXELS = 40, 96, 32
_BINS = 24  # further past the Nyquist frequency, dividing by the window magnifies rounding
_SHELLS = Shell(1, 9), Shell(9, 30), Shell(30, 64)
_DTYPES = np.float32, np.float64  # of positions; each has its own compiled kernels
_TOLERANCE = 1e-4  # the devices round in different orders, which leaves about 1e-6

_passed: set[tuple[object, ...]] = set()
_failures: list[str] = []


def _run_once(what: str) -> Callable[[Callable[..., Iterator[float]]], Callable[..., None]]:
    """Return a decorator that turns a generator of GPU-CPU differences into a self-check.

    The check raises `ResourceError` if a difference is too large, or if any check has failed
    before. Once it has passed for some arguments, it is not run for them again. `what` names the
    results.
    """

    def decorate(differences: Callable[..., Iterator[float]]) -> Callable[..., None]:
        """Wrap the generator of differences as a check."""

        @functools.wraps(differences)
        def check(*options: object) -> None:
            """Compare the devices for these options unless that was done. Raise on failure."""
            if (what, *options) not in _passed:
                scheduling.take_turn()  # the task before may be running this very check
            if (what, *options) not in _passed and not _failures:
                worst = np.max(list(differences(*options)))
                if worst <= _TOLERANCE:
                    _passed.add((what, *options))
                else:
                    _failures.append(f"its {what} differ from the CPU's by {worst:.1e}")
            if _failures:
                raise ResourceError(
                    f"The GPU failed its self-check on a tiny box: {_failures[0]} of their value. "
                    'This process will compute nothing on it. Use device="cpu", and please report '
                    "this with the output of `nvidia-smi` and of `cupy.show_config()`."
                )

        return check

    return decorate


@functools.cache
def _tiny_box() -> tuple[SmoothedParticles, list[int]]:
    """Return particles in slabs along x, and the first row of each slab.

    Half lie in a halo across a corner, and some coincide. Their radii span those of every method
    of depositing, from far less than a pixel to a third of the box.
    """
    random = np.random.default_rng(0)
    positions = random.uniform(0, _SIZE, (_COUNT, 3))
    positions[::2] = random.normal(0, 0.1, (_COUNT // 2, 3)) % _SIZE
    positions[:40] = positions[41]
    positions = positions.astype(np.float32).astype(np.float64) % _SIZE
    positions = positions[positions[:, 0].argsort()]
    offsets = positions[:, 0].searchsorted(np.linspace(0, _SIZE, _SLABS + 1)).tolist()
    sizes = (_SIZE / 3 * 1e-3 ** np.sqrt(random.random(_COUNT))).astype(np.float32)
    return SmoothedParticles(positions, sizes, random.uniform(1, 2, (_COUNT, 2))), offsets


def _copy_rows(arrays: list[np.ndarray], start: int, stop: int, empty: Any = np.empty) -> list[Any]:
    """Return copies of the rows `start` to `stop` of each array, allocated by `empty`."""
    columns = [empty(array[start:stop].shape, array.dtype) for array in arrays]
    for column, array in zip(columns, arrays, strict=True):
        column[:] = array[start:stop]
    return columns


def _lazy_blocks(
    kind: Any, arrays: list[np.ndarray], start: int = 0, stop: int = _COUNT
) -> list[LazyBlock]:
    """Return small lazy blocks of some rows of the arrays, each read as `kind(*columns)`."""
    spans = ((first, min(first + _BLOCK_ROWS, stop)) for first in range(start, stop, _BLOCK_ROWS))
    return [
        LazyBlock(functools.partial(_copy_rows, arrays, *span), lambda c: kind(*c))
        for span in spans
    ]


def _particle_blocks() -> Iterator[list[LazyBlock[SmoothedParticles]]]:
    """Yield the tiny box as lazy blocks: with float32 positions, and then with float64 ones."""
    positions, *others = _tiny_box()[0]
    return (
        _lazy_blocks(SmoothedParticles, [positions.astype(dtype), *others]) for dtype in _DTYPES
    )


def _tiny_stream(dtype: type) -> ParticleStream:
    """Return the tiny box as a stream of particles with positions of this type."""
    particles, offsets = _tiny_box()
    arrays = [particles.positions.astype(dtype), particles.values[:, 0].astype(np.float32)]
    return ParticleStream(
        _SIZE,
        _SLABS,
        lambda first, last: _lazy_blocks(WeightedPoints, arrays, offsets[first], offsets[last]),
    )


def _relative_difference(actual: np.ndarray, expected: np.ndarray, floor: float = 0.01) -> float:
    """Return the largest |actual - expected| / (|expected| + floor * mean(|expected|))."""
    return float(np.max(abs(actual - expected) / (abs(expected) + floor * abs(expected).mean())))


def check_spectra(estimator: cpu_spectrum.SpectrumEstimator) -> None:
    """Raise `ResourceError` unless the GPU's spectra with these options match the CPU's."""
    _check_spectra(replace(estimator, mesh=_MESH))


@_run_once("spectra")
def _check_spectra(estimator: cpu_spectrum.SpectrumEstimator) -> Iterator[float]:
    """Raise `ResourceError` unless the GPU's spectra match the CPU's, for both position dtypes.

    A call returns None, since the decorator consumes the differences that this yields.
    """
    layout = cpu_spectrum.choose_layout(estimator, 1, _SLABS, memory.budget)
    expected = cpu_spectrum.measure_power([_tiny_stream(np.float32)], estimator, layout)
    for dtype in _DTYPES:
        errors = (
            abs(spectrum.measure_power([_tiny_stream(dtype)], estimator) - expected) / expected[0]
        )
        yield np.max(errors[:, :_BINS])


def check_bispectra(job: BispectrumJob) -> None:
    """Raise `ResourceError` unless the GPU's bispectra with these options match the CPU's."""
    listed = None if job.triangles.listed is None else ((0, 0, 0), (0, 1, 1), (0, 1, 2))
    triangles, estimator = Triangles(_SHELLS, listed), replace(job.estimator, mesh=_MESH)
    _check_bispectra(BispectrumJob(estimator, triangles, _SLABS, job.remove_shot_noise))


@_run_once("bispectra")
def _check_bispectra(job: BispectrumJob) -> Iterator[float]:
    """Raise `ResourceError` unless the GPU's bispectra match the CPU's, for both position dtypes.

    A call returns None, since the decorator consumes the differences that this yields.
    """
    expected = measure_on_cpu(_tiny_stream(np.float32), job)
    for dtype in _DTYPES:
        yield from map(_relative_difference, bispectrum.measure(_tiny_stream(dtype), job), expected)


@_run_once("radii")
def check_radii() -> Iterator[float]:
    """Raise `ResourceError` unless the GPU's radii match the CPU's, searched whole and in parts.

    A call returns None, since the decorator consumes the differences that this yields.
    """
    particles, offsets = _tiny_box()

    def reader(dtype: type) -> Callable[..., np.ndarray]:
        """Return a `read(start, stop[, empty])` that copies the tiny box's positions as `dtype`."""
        return lambda *rows: _copy_rows([particles.positions.astype(dtype)], *rows)[0]

    slabs = cpu_radii.SlabPositions(_SIZE, offsets, reader(np.float32))
    expected = cpu_radii.neighbour_radii(slabs, MAX_NEIGHBOURS)
    for dtype in _DTYPES:
        positions = radii.HostPositions(_SIZE, offsets, np.dtype(dtype), reader(dtype))
        at_once = radii.neighbour_radii(positions, MAX_NEIGHBOURS)
        yield _relative_difference(radii.radii_on_host(at_once), expected)
        yield _relative_difference(
            radii.radii_in_parts(positions, MAX_NEIGHBOURS, _COUNT // 3), expected
        )


@_run_once("maps")
def check_maps(kernel: str) -> Iterator[float]:
    """Raise `ResourceError` unless the GPU's maps with this smoothing kernel match the CPU's.

    A call returns None, since the decorator consumes the differences that this yields.
    """
    particles, corner = _tiny_box()[0], (0.0, 0.0, 0.0)
    window, depth = PixelWindow(_SIZE, corner, _SIZE, _MAP_PIXELS), MapSlabs(corner, _SIZE, 2)
    projector = Projector(window, depth, (0, 1, 2), kernel, _SIZE)
    expected = np.zeros(projector.sums_shape(2))
    projector.add(particles, expected)
    for blocks in _particle_blocks():
        actual = imaging.project(projector, blocks, 2)
        for index in np.ndindex(actual.shape[:2]):
            images = projector.image(actual[index]), projector.image(expected[index])
            # The CPU finds each pixel's share in float32, hence the high floor.
            yield _relative_difference(*images, floor=1)


@_run_once("grids")
def check_grids(kernel: str) -> Iterator[float]:
    """Raise `ResourceError` unless the GPU's grids with this smoothing kernel match the CPU's.

    A call returns None, since the decorator consumes the differences that this yields.
    """
    window = PixelWindow(_SIZE, (0.0, 0.0, 0.0), _SIZE, _GRID_PIXELS)
    for level in plan_levels(window, kernel, _SIZE / 3):
        voxelizer = Voxelizer(window, kernel, level)
        expected = np.zeros(voxelizer.sums_shape(level.cells, 2))
        voxelizer.add(_tiny_box()[0], 0, expected)
        for blocks in _particle_blocks():
            actual = imaging.voxelize(voxelizer, blocks, slice(0, level.cells), 2)
            yield _relative_difference(actual[:-1, :-1, :-1], expected[:-1, :-1, :-1])
