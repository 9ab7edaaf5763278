"""The back end that computes with Numba kernels on all cores of the CPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import numpy as np

from camels_lake.kernels.backends.interface import Backend, SpectrumJob, StoredPositions
from camels_lake.kernels.blocks import LazyBlock, block_ranges
from camels_lake.runtime.memory import memory
from camels_lake.runtime.threads import cores, thread_for_each

if TYPE_CHECKING:
    from camels_lake.kernels.bispectra.bispectrum import BispectrumJob, Measurement
    from camels_lake.kernels.imaging.footprints import SmoothedParticles
    from camels_lake.kernels.imaging.project import Projector
    from camels_lake.kernels.imaging.voxels import Voxelizer
    from camels_lake.kernels.spatial.radii import SlabPositions
    from camels_lake.kernels.spatial.reach import TargetRegions
    from camels_lake.kernels.spectra.paint import ParticleStream
    from camels_lake.kernels.spectra.spectrum import SpectrumLayout

BLOCK_BYTES = 128 << 20  # the particles that one thread has read and is depositing
_VALUES_PER_ADDITION = 1 << 18  # how many sums a thread adds to the total at a time
_BANDS_PER_CORE = 4


class CpuBackend(Backend):
    """The CPU's kernels, and their memory needs."""

    def task(self) -> AbstractContextManager[None]:
        """Return a context manager that does nothing, since tasks share the CPU freely."""
        return nullcontext()

    def threads(self) -> int:
        """Return the number of cores."""
        return cores()

    def block_ranges(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Split a range of stored rows into blocks that fit in the CPU's cache."""
        return block_ranges(start, stop, "cpu")

    def block_bytes(self, rows: int, channels: int) -> int:
        """Return a fixed allowance of bytes for the block that a thread is depositing."""
        return BLOCK_BYTES

    def spectrum_bytes(self, job: SpectrumJob, rows: int) -> int:
        """Return the bytes for the threads and the mesh, or for as much of it as one pass keeps."""
        return _spectrum_layout(job).bytes

    def spectrum(self, streams: Sequence[ParticleStream], job: SpectrumJob) -> np.ndarray:
        """Return the spectrum over (multipole, bin), in as few passes as the memory allows."""
        from camels_lake.kernels.spectra.spectrum import measure_power

        return measure_power(streams, job.estimator, _spectrum_layout(job))

    def bispectrum_bytes(self, job: BispectrumJob, rows: int) -> int:
        """Return the bytes for as many threads as the memory budget allows."""
        from camels_lake.kernels.bispectra.bispectrum import cpu_bytes, cpu_threads

        return cpu_bytes(job, cpu_threads(job))

    def bispectrum(self, stream: ParticleStream, job: BispectrumJob) -> Measurement:
        """Return the bispectrum of a stream of particles, and the power of its shells."""
        from camels_lake.kernels.bispectra.bispectrum import measure_on_cpu

        return measure_on_cpu(stream, job)

    def project(
        self,
        projector: Projector,
        blocks: list[LazyBlock[SmoothedParticles]],
        channels: int,
        threads: int,
    ) -> np.ndarray:
        """Deposit blocks of particles on maps, and return the sums, of `projector.sums_shape`.

        Each of up to `threads` threads needs its own array of that shape.
        """
        threads = max(1, min(threads, len(blocks)))
        sums = [np.zeros(projector.sums_shape(channels)) for _ in range(threads)]

        def deposit_share(number: int) -> None:
            """Deposit one thread's share of the blocks on its array of sums."""
            for block in blocks[number::threads]:
                projector.add(block.read_on_host(), sums[number])

        # A block always goes to the same array, so the result does not depend on timing.
        thread_for_each(deposit_share, range(threads))
        return _add_to_first(sums)

    def fewest_bands(self) -> int:
        """Return several bands for each core, since bands differ in their numbers of particles."""
        return _BANDS_PER_CORE * cores()

    def voxelize(
        self,
        voxelizer: Voxelizer,
        blocks: list[LazyBlock[SmoothedParticles]],
        band: slice,
        channels: int,
    ) -> np.ndarray:
        """Deposit blocks on a band of a grid in the calling thread, and return the padded sums."""
        sums = np.zeros(voxelizer.sums_shape(band.stop - band.start, channels))
        for block in blocks:
            voxelizer.add(block.read_on_host(), band.start, sums)
        return sums

    def radii_bytes(self, positions: StoredPositions) -> int:
        """Return the bytes of the search tree and of the radii that it finds."""
        from camels_lake.kernels.spatial.radii import radii_bytes

        return radii_bytes(_as_slabs(positions))

    def neighbour_radii(
        self, positions: StoredPositions, k: int, near: TargetRegions | None = None
    ) -> np.ndarray:
        """Return each particle's distance to its k-th nearest, itself included, as float32.

        With `near`, the radii of spheres that cannot reach its regions may be left at 0.
        """
        from camels_lake.kernels.spatial.radii import neighbour_radii

        return neighbour_radii(_as_slabs(positions), k, near)


def _spectrum_layout(job: SpectrumJob) -> SpectrumLayout:
    """Return how to divide a spectrum into passes and threads within the memory budget."""
    from camels_lake.kernels.spectra.spectrum import choose_layout

    return choose_layout(job.estimator, job.streams, job.slabs, memory.budget)


def _as_slabs(positions: StoredPositions) -> SlabPositions:
    """Return the positions in the form that the CPU's neighbour search takes."""
    from camels_lake.kernels.spatial.radii import SlabPositions

    return SlabPositions(positions.box_size, positions.slab_offsets, positions.read)


def _add_to_first(arrays: list[np.ndarray]) -> np.ndarray:
    """Add all the other arrays to the first, in place and on all cores, and return the first."""
    total, *others = (array.reshape(-1) for array in arrays)

    def add_span(start: int) -> None:
        """Add one stretch of each of the other arrays to the first."""
        span = slice(start, start + _VALUES_PER_ADDITION)
        for other in others:
            total[span] += other[span]

    thread_for_each(add_span, range(0, len(total), _VALUES_PER_ADDITION))
    return arrays[0]
