"""The bispectrum of a stream of particles, with its normalisation and shot noise, on any device."""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from camels_lake.kernels.bispectra.cpu_products import BLOCK_NODES, cpu_device
from camels_lake.kernels.bispectra.series import (
    ArrayDevice,
    power_series,
    series_of_modes,
    series_of_ones,
    sums_by_length,
    sums_in_shells,
)
from camels_lake.kernels.bispectra.triangle_sums import (
    ShellField,
    pairs_bytes,
    products_bytes,
    sums_by_pairs,
    sums_by_products,
)
from camels_lake.kernels.bispectra.triangles import Triangles
from camels_lake.kernels.blocks import LazyBlock
from camels_lake.kernels.spectra.contrast_modes import contrast_modes, modes_bytes
from camels_lake.kernels.spectra.paint import ParticleStream, WeightedPoints
from camels_lake.kernels.spectra.spectrum import SpectrumEstimator
from camels_lake.runtime.blas import MOST_CALLERS
from camels_lake.runtime.memory import memory, retain_freed_blocks
from camels_lake.runtime.threads import cores, may_block_pool, thread_map

_NODE_BYTES, _EVEN_NODE_BYTES = 4, 1  # float32 at all nodes, or float64 at an eighth of them
_ZERO_MODE = (0,) * 9  # its index in a series


class BispectrumJob(NamedTuple):
    """The options and sizes of one bispectrum, which decide how much memory it needs."""

    estimator: SpectrumEstimator
    triangles: Triangles
    slabs: int  # the number of slabs along x into which the particles are sorted
    remove_shot_noise: bool


class TriangleCounts(NamedTuple):
    """The normalisation of a bispectrum, which is the same for every box. It is read-only."""

    triangles: np.ndarray  # the ordered triples of modes that sum to zero, for each triangle
    modes: np.ndarray  # in each shell, counting a mode and its conjugate as two
    mean_n: np.ndarray  # the mean |n| of each shell's modes


class Measurement(NamedTuple):
    """A bispectrum and the power of its shells, with the box's volume as the unit."""

    bispectrum: np.ndarray  # for each triangle; NaN if it has no modes
    power: np.ndarray  # for each shell


def triangle_counts(triangles: Triangles) -> TriangleCounts:
    """Return the numbers of modes and of their triangles, which a process counts only once.

    Raises a ResourceError if counting does not fit in the memory budget.
    """
    with may_block_pool(), _counting_lock(os.getpid()):
        return _count_triangles(triangles)


@cache
def _counting_lock(process: int) -> threading.Lock:
    """Return the lock that has boxes wait for one count. A forked child needs its own."""
    return threading.Lock()


@lru_cache(maxsize=16)
def _count_triangles(triangles: Triangles) -> TriangleCounts:
    """Count modes and triangles on the CPU, as the sums for a field whose modes are all 1."""
    needed = partial(_counting_bytes, triangles)
    device = cpu_device(_most_threads(needed))
    memory.check(needed(device.threads), "Counting triangles", "Ask for fewer or smaller shells.")
    ones = series_of_ones(triangles.reach, np)
    counts = _triangle_sums(triangles, [ones], triangles.sides(), device)
    by_length = sums_by_length(ones, device)
    modes = sums_in_shells(by_length, triangles.shells)
    lengths = sums_in_shells(by_length * np.sqrt(np.arange(len(by_length))), triangles.shells)
    result = TriangleCounts(
        np.rint(counts).astype(np.int64), modes.astype(np.int64), _divided(lengths, modes)
    )
    for array in result:
        array.flags.writeable = False
    return result


def measure_on_cpu(stream: ParticleStream, job: BispectrumJob) -> Measurement:
    """Return the bispectrum of particles, on as many cores as the memory budget allows."""
    threads = cpu_threads(job)
    modes_of = partial(
        contrast_modes, estimator=job.estimator, reach=job.triangles.reach, threads=threads
    )
    return measure_bispectrum(stream, job, modes_of, cpu_device(min(threads, MOST_CALLERS)))


def measure_bispectrum(
    stream: ParticleStream,
    job: BispectrumJob,
    modes_of: Callable[[ParticleStream], Any],
    device: ArrayDevice,
) -> Measurement:
    """Return the bispectrum of the density contrast of particles, and the power of its shells.

    `modes_of` returns a stream's `contrast_modes` on the device. Everything is NaN if the weights
    sum to zero.
    """
    triangles, counts = job.triangles, triangle_counts(job.triangles)
    contrast = series_of_modes(modes_of(stream), device)
    if np.isnan(float(contrast[_ZERO_MODE])):
        return Measurement(counts.triangles * np.nan, counts.modes * np.nan)
    sides = triangles.sides()
    sums = _triangle_sums(triangles, [contrast], sides, device)
    power = power_series(contrast, contrast, device)
    if job.remove_shot_noise:
        # A product of three modes has terms in which two or all three particles are the same.
        # Those with two are a mode of the squared weights times one of the weights.
        squares, cubes, squared_stream = _weight_moments(stream)
        paired = power
        if squared_stream is not None:
            paired = power_series(
                series_of_modes(modes_of(squared_stream), device), contrast, device
            )
        ones = series_of_ones(triangles.reach, device.xp)
        ones[_ZERO_MODE] = 0  # the contrast's mode k = 0 is zero, and has no noise
        noise = squares * paired - 2 / 3 * cubes * ones
        each_side = sides + len(triangles.shells) * np.eye(3, dtype=int)[:, None]
        terms = _triangle_sums(triangles, [ones, noise], each_side.reshape(-1, 3), device)
        sums -= terms.reshape(3, -1).sum(axis=0)
        power = power - squares * ones
    shell_power = sums_in_shells(sums_by_length(power, device), triangles.shells)
    return Measurement(_divided(sums, counts.triangles), _divided(shell_power, counts.modes))


def _triangle_sums(
    triangles: Triangles, series: Sequence[Any], sides: np.ndarray, device: ArrayDevice
) -> np.ndarray:
    """Return the sums over triangles of modes. `sides` numbers each series' shells in turn."""
    retain_freed_blocks()
    fields = [ShellField(n, shell) for n in range(len(series)) for shell in triangles.shells]
    sums = sums_by_products if triangles.listed is None else sums_by_pairs
    with device.matrix_context():
        return sums(series, fields, sides, device)


def _divided(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return sums over counts, and NaN where a count is zero."""
    return sums / np.where(counts, counts, np.nan)


def _weight_moments(stream: ParticleStream) -> tuple[float, float, ParticleStream | None]:
    """Read a stream, and return sum(w^2) and sum(w^3) for weights w that are scaled to sum to 1.

    The third item is the stream with its weights squared, or None if they are all equal.
    """

    def moments_of(block: LazyBlock[WeightedPoints]) -> list[float]:
        """Return a block's sums of w, w^2 and w^3, its largest w, and minus its least."""
        positions, weights, scale = block.read_on_host()
        w, copies = weights.astype(np.float64) * scale, len(positions) / max(1, len(weights))
        sums = [copies * power.sum() for power in (w, w * w, w * w * w)]
        return [*sums, w.max(initial=-np.inf), (-w).max(initial=-np.inf)]

    moments = np.array(list(thread_map(moments_of, stream.read(0, stream.slabs))))
    total, squares, cubes = moments[:, :3].sum(axis=0).tolist()

    def squared(block: LazyBlock[WeightedPoints], columns: list[Any]) -> WeightedPoints:
        """Return a block's points with weights that are squared, and scaled to sum to 1."""
        positions, weights, scale = block.make(columns)
        return WeightedPoints(positions, (weights.astype(np.float64) * scale) ** 2, 1 / squares)

    def read_squared(first: int, last: int) -> list[LazyBlock[WeightedPoints]]:
        """Return the unread blocks of a range of slabs, with squared weights."""
        return [replace(block, make=partial(squared, block)) for block in stream.read(first, last)]

    are_equal = moments[:, 3].max() == -moments[:, 4].max()
    squared_stream = None if are_equal else replace(stream, read=read_squared)
    return squares / total**2, cubes / total**3, squared_stream


def cpu_threads(job: BispectrumJob) -> int:
    """Return the most threads with which a job fits in the memory budget, and at least 1."""
    return _most_threads(partial(cpu_bytes, job), cores())


def _most_threads(needed: Callable[[int], int], most: int = MOST_CALLERS) -> int:
    """Return `most` or the cores, halved until `needed(threads)` bytes fit in the memory budget."""
    threads = min(most, cores())
    while threads > 1 and needed(threads) > memory.budget:
        threads //= 2
    return threads


def cpu_bytes(job: BispectrumJob, threads: int) -> int:
    """Return the bytes that a job needs on this many of the CPU's threads."""
    painting = modes_bytes(job.estimator, job.triangles.reach, job.slabs, threads)
    return device_bytes(job, painting, min(threads, MOST_CALLERS), BLOCK_NODES)


def device_bytes(job: BispectrumJob, painting: int, threads: int, block_nodes: int) -> int:
    """Return the bytes that `measure_bispectrum` needs, if getting the modes takes `painting`."""
    amplitudes, layout = (2 * job.triangles.reach + 4) ** 3, (threads, block_nodes)
    working = _sums_bytes(job.triangles, 1, _NODE_BYTES, *layout)
    held = amplitudes * (_NODE_BYTES + 4 * _EVEN_NODE_BYTES)
    if job.remove_shot_noise:
        working = max(working, _sums_bytes(job.triangles, 2, _EVEN_NODE_BYTES, *layout))
        held *= 2
    return held + max(painting, working)


def host_counting_bytes(triangles: Triangles) -> int:
    """Return the bytes of host memory that `triangle_counts` needs."""
    needed = partial(_counting_bytes, triangles)
    return needed(_most_threads(needed))


def _counting_bytes(triangles: Triangles, threads: int) -> int:
    """Return the bytes that counting triangles needs on this many threads."""
    held = (2 * triangles.reach + 4) ** 3 * 4 * _EVEN_NODE_BYTES
    return held + _sums_bytes(triangles, 1, _EVEN_NODE_BYTES, threads, BLOCK_NODES)


def _sums_bytes(
    triangles: Triangles, series_count: int, node_bytes: int, threads: int, block_nodes: int
) -> int:
    """Return the bytes that `_triangle_sums` needs for one series, or for the noise's two."""
    reaches = np.array([shell.reach for shell in triangles.shells] * series_count)
    sides = np.tile(triangles.sides(), (1 if series_count == 1 else 3, 1))
    needed = products_bytes if triangles.listed is None else pairs_bytes
    return needed(reaches, sides, node_bytes, threads, block_nodes)
