"""The back end that computes on an NVIDIA GPU. Only the methods that use the GPU import CuPy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from camels_lake.kernels.backends.interface import (
    Backend,
    DeviceRadii,
    SpectrumJob,
    StoredPositions,
)
from camels_lake.kernels.blocks import ROWS_PER_BLOCK, LazyBlock, block_ranges
from camels_lake.runtime.threads import cores

if TYPE_CHECKING:
    from camels_lake.kernels.bispectra.bispectrum import BispectrumJob, Measurement
    from camels_lake.kernels.imaging.footprints import SmoothedParticles
    from camels_lake.kernels.imaging.project import Projector
    from camels_lake.kernels.imaging.voxels import Voxelizer
    from camels_lake.kernels.spatial.reach import TargetRegions
    from camels_lake.kernels.spectra.paint import ParticleStream

T = TypeVar("T")


def gpu_staging_bytes(rows: int, row_bytes: int) -> int:
    """Return the bytes of host memory for the blocks that are on their way to a GPU.

    There are `rows` particles in all, of `row_bytes` each. The factor of 2 allows for pinned
    buffers, whose sizes are rounded up to a power of two.
    """
    return 2 * row_bytes * min(rows, (cores() + 4) * ROWS_PER_BLOCK["gpu"])


class GpuBackend(Backend):
    """The GPU's kernels, and the memory that they need on the host."""

    has_own_memory = True

    def task(self) -> AbstractContextManager[None]:
        """Return a context manager within which this thread may take its turn on the GPU."""
        from camels_lake.kernels.gpu import scheduling

        return scheduling.task()

    def threads(self) -> int:
        """Return 1, since a task drives the GPU from one thread."""
        return 1

    def block_ranges(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Split a range of stored rows into blocks that are long enough to be worth a launch."""
        return block_ranges(start, stop, "gpu")

    def block_bytes(self, rows: int, channels: int) -> int:
        """Return the bytes of the positions, radii and channels on their way to the GPU."""
        return gpu_staging_bytes(rows, 32 + 16 * channels)

    def take_turn(self, blocks: list[LazyBlock[T]]) -> list[LazyBlock[T]]:
        """Wait for the GPU, and return the blocks. The next task in line decodes as it waits."""
        from camels_lake.kernels.gpu import scheduling

        return scheduling.take_turn(blocks)

    def at_task_end(self, release: Callable[[], None]) -> None:
        """Have `release` drop arrays on the GPU when the task ends or fails."""
        from camels_lake.kernels.gpu import scheduling

        scheduling.at_task_end(release)

    def spectrum_bytes(self, job: SpectrumJob, rows: int) -> int:
        """Return the host's bytes for particles on their way to the GPU. The mesh is on the GPU."""
        return gpu_staging_bytes(rows, 64)

    def check_spectrum(self, job: SpectrumJob) -> None:
        """Raise a ResourceError if the mesh does not fit on the GPU, or the self-check fails."""
        from camels_lake.kernels.gpu import self_check, spectrum

        spectrum.require_memory(job.estimator, job.streams, job.slabs)
        self_check.check_spectra(job.estimator)

    def spectrum(self, streams: Sequence[ParticleStream], job: SpectrumJob) -> np.ndarray:
        """Return the spectrum over (multipole, bin), in one pass over the particles."""
        from camels_lake.kernels.gpu import spectrum

        return spectrum.measure_power(streams, job.estimator)

    def bispectrum_bytes(self, job: BispectrumJob, rows: int) -> int:
        """Return the host's bytes for counting triangles, and for particles on their way."""
        from camels_lake.kernels.bispectra.bispectrum import host_counting_bytes

        return host_counting_bytes(job.triangles) + gpu_staging_bytes(rows, 64)

    def check_bispectrum(self, job: BispectrumJob) -> None:
        """Raise a ResourceError if the job does not fit on the GPU, or the self-check fails."""
        from camels_lake.kernels.gpu import bispectrum, self_check

        bispectrum.require_memory(job)
        self_check.check_bispectra(job)

    def bispectrum(self, stream: ParticleStream, job: BispectrumJob) -> Measurement:
        """Return the bispectrum of a stream of particles, and the power of its shells."""
        from camels_lake.kernels.gpu import bispectrum

        return bispectrum.measure(stream, job)

    def check_maps(self, projector: Projector, channels: int) -> None:
        """Raise a ResourceError if the maps do not fit on the GPU, or the self-check fails."""
        from camels_lake.kernels.gpu import imaging, self_check

        def sums_shape_at(pixels: int) -> tuple[int, ...]:
            """Return the shape that the maps' sums would have with `pixels` per side."""
            window = projector.window._replace(pixels=pixels)
            return replace(projector, window=window).sums_shape(channels)

        imaging.require_memory(sums_shape_at, projector.window.pixels)
        self_check.check_maps(projector.kernel)

    def project(
        self,
        projector: Projector,
        blocks: list[LazyBlock[SmoothedParticles]],
        channels: int,
        threads: int,
    ) -> np.ndarray:
        """Deposit blocks of particles on maps on the GPU, and return the sums on the host.

        `threads` is ignored.
        """
        from camels_lake.kernels.gpu import imaging

        return imaging.project(projector, blocks, channels)

    def fewest_bands(self) -> int:
        """Return 1, since the GPU works on all planes of a band at once."""
        return 1

    def check_grids(self, kernel: str) -> None:
        """Raise a ResourceError if the GPU fails the self-check of grids with this kernel."""
        from camels_lake.kernels.gpu import self_check

        self_check.check_grids(kernel)

    def voxelize(
        self,
        voxelizer: Voxelizer,
        blocks: list[LazyBlock[SmoothedParticles]],
        band: slice,
        channels: int,
    ) -> np.ndarray:
        """Deposit blocks on a band of a grid on the GPU, and return the padded sums on the host."""
        from camels_lake.kernels.gpu import imaging

        return imaging.voxelize(voxelizer, blocks, band, channels)

    def radii_bytes(self, positions: StoredPositions) -> int:
        """Return 0, since the tree is on the GPU."""
        return 0

    def neighbour_radii(
        self, positions: StoredPositions, k: int, near: TargetRegions | None = None
    ) -> DeviceRadii:
        """Return every particle's distance to its k-th nearest, itself included. `near` is ignored.

        k is at most 32. If the particle type fits on the GPU, the result is a pair (positions,
        radii) of arrays that stay there. Otherwise it is a NumPy array of the radii.
        """
        from camels_lake.kernels.gpu import radii, self_check

        self_check.check_radii()
        size, offsets, dtype, _, read_into = positions
        return radii.neighbour_radii(radii.HostPositions(size, offsets, dtype, read_into), k)

    def radii_on_host(self, radii: DeviceRadii) -> np.ndarray:
        """Return radii as a NumPy array, copying them from the GPU if they are there."""
        from camels_lake.kernels.gpu.radii import radii_on_host

        return radii_on_host(radii)

    def keep_radii(
        self, radii: DeviceRadii, store: Callable[[np.ndarray], None] | None
    ) -> DeviceRadii:
        """Return a result of `neighbour_radii`, left on the GPU if it has room, or else in NumPy.

        `store`, if given, is called with the radii as a NumPy array. If they stay on the GPU, it
        runs in a background thread, which finishes before the task ends.
        """
        from camels_lake.kernels.gpu import scheduling

        if isinstance(radii, np.ndarray) or not scheduling.has_required_memory():
            return super().keep_radii(radii, store)
        if store is not None:
            scheduling.download_in_background(radii.radii, store)
        return radii

    def largest_radii(self, radii: Any, starts: np.ndarray) -> np.ndarray:
        """Return the largest radius from each row in `starts` to the next, as a NumPy array.

        `radii` is an array on the GPU or on the host. The last range runs to its end.
        """
        from camels_lake.kernels.gpu.radii import largest_radii

        if isinstance(radii, np.ndarray):
            return super().largest_radii(radii, starts)
        return largest_radii(radii, starts.tolist())
