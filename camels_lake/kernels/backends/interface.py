"""What a device must provide in order to compute spectra, maps, grids and smoothing radii."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

if TYPE_CHECKING:
    from camels_lake.kernels.bispectra.bispectrum import BispectrumJob, Measurement
    from camels_lake.kernels.blocks import LazyBlock
    from camels_lake.kernels.imaging.footprints import SmoothedParticles
    from camels_lake.kernels.imaging.project import Projector
    from camels_lake.kernels.imaging.voxels import Voxelizer
    from camels_lake.kernels.spatial.reach import TargetRegions
    from camels_lake.kernels.spectra.paint import ParticleStream
    from camels_lake.kernels.spectra.spectrum import SpectrumEstimator

T = TypeVar("T")

# The radii of all stored rows of a particle type. Either a NumPy array, or a pair of arrays
# (positions, radii) that stay in the device's own memory.
DeviceRadii = Any


class StoredPositions(NamedTuple):
    """The positions of one particle type in a periodic box, sorted into equal slabs along x."""

    box_size: float
    slab_offsets: Sequence[int]  # the first row of each slab, then the number of rows
    dtype: np.dtype
    read: Callable[[int, int], np.ndarray]  # read(start, stop) returns positions (n, 3)
    read_into: Callable[..., np.ndarray]  # also takes an allocator like `numpy.empty`


class SpectrumJob(NamedTuple):
    """The options and sizes of one power spectrum, which decide how much memory it needs."""

    estimator: SpectrumEstimator
    streams: int  # 1, or 2 for a cross spectrum
    slabs: int  # the number of slabs along x into which the particles are sorted


class Backend(ABC):
    """The kernels of one device, and their memory needs.

    Methods that return bytes give memory on the host, and work without the device. Methods that
    compute are called within `task`. Lengths are in the snapshot's own unit.
    """

    # Whether positions and radii may stay in the device's memory until particles are deposited.
    has_own_memory = False

    # Tasks and blocks of particles

    @abstractmethod
    def task(self) -> AbstractContextManager[None]:
        """Return a context manager that encloses the work on one box."""

    @abstractmethod
    def threads(self) -> int:
        """Return the largest number of host threads that may deposit particles at once."""

    @abstractmethod
    def block_ranges(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Split a range of stored rows into blocks of the length that suits the device."""

    @abstractmethod
    def block_bytes(self, rows: int, channels: int) -> int:
        """Return the bytes that one thread's blocks take while it deposits a particle type.

        `rows` is the number of particles of that type, and `channels` that of the quantities
        deposited.
        """

    def take_turn(self, blocks: list[LazyBlock[T]]) -> list[LazyBlock[T]]:
        """Wait until this task may use the device, and return the blocks, perhaps read ahead."""
        return blocks

    def at_task_end(self, release: Callable[[], None]) -> None:  # noqa: B027
        """Have `release` drop arrays in the device's own memory when the task ends or fails."""

    # Power spectra

    @abstractmethod
    def spectrum_bytes(self, job: SpectrumJob, rows: int) -> int:
        """Return the bytes of host memory that the spectrum of a box of `rows` particles takes."""

    def check_spectrum(self, job: SpectrumJob) -> None:  # noqa: B027
        """Raise a ResourceError if the device lacks the memory for a spectrum, or is faulty."""

    @abstractmethod
    def spectrum(self, streams: Sequence[ParticleStream], job: SpectrumJob) -> np.ndarray:
        """Return the auto spectrum of one stream of particles, or the cross spectrum of two.

        The result is over (multipole, bin), in units of the box's volume. Shot noise is not
        subtracted.
        """

    # Bispectra

    @abstractmethod
    def bispectrum_bytes(self, job: BispectrumJob, rows: int) -> int:
        """Return the bytes of host memory that the bispectrum of `rows` particles takes."""

    def check_bispectrum(self, job: BispectrumJob) -> None:  # noqa: B027
        """Raise a ResourceError if the device lacks the memory for a bispectrum, or is faulty."""

    @abstractmethod
    def bispectrum(self, stream: ParticleStream, job: BispectrumJob) -> Measurement:
        """Return the bispectrum of a stream of particles, and the power of its shells."""

    # Maps

    def check_maps(self, projector: Projector, channels: int) -> None:  # noqa: B027
        """Raise a ResourceError if the device lacks the memory for these maps, or is faulty."""

    @abstractmethod
    def project(
        self,
        projector: Projector,
        blocks: list[LazyBlock[SmoothedParticles]],
        channels: int,
        threads: int,
    ) -> np.ndarray:
        """Deposit blocks of particles on maps, and return the sums, of `projector.sums_shape`.

        `projector.image` turns the sums into maps. `threads` is the most host threads to use.
        """

    # Grids

    @abstractmethod
    def fewest_bands(self) -> int:
        """Return how many bands of x planes a grid needs at least, to keep the device busy."""

    def check_grids(self, kernel: str) -> None:  # noqa: B027
        """Raise a ResourceError if the device makes faulty grids with this smoothing kernel."""

    @abstractmethod
    def voxelize(
        self,
        voxelizer: Voxelizer,
        blocks: list[LazyBlock[SmoothedParticles]],
        band: slice,
        channels: int,
    ) -> np.ndarray:
        """Deposit blocks of particles on a band of a grid's planes along x, and return the sums.

        They are over (x, y, z, channel), with one plane of padding at the end of each spatial axis.
        """

    # Smoothing radii

    @abstractmethod
    def radii_bytes(self, positions: StoredPositions) -> int:
        """Return the bytes that the search for the smoothing radii of a particle type takes."""

    @abstractmethod
    def neighbour_radii(
        self, positions: StoredPositions, k: int, near: TargetRegions | None = None
    ) -> DeviceRadii:
        """Return the distance from each particle to its k-th nearest neighbour, counting itself.

        The result is a NumPy array, or a pair (positions, radii) in the device's own memory;
        `radii_on_host` takes either. With `near`, the radii of spheres that cannot reach its
        regions may be left at 0.
        """

    def radii_on_host(self, radii: DeviceRadii) -> np.ndarray:
        """Return a result of `neighbour_radii` as a NumPy array."""
        return radii

    def keep_radii(
        self, radii: DeviceRadii, store: Callable[[np.ndarray], None] | None
    ) -> DeviceRadii:
        """Return radii for the rest of the task, left on the device if it has room for them.

        `store`, if given, is called with the radii as a NumPy array before the task ends.
        """
        on_host = self.radii_on_host(radii)
        if store is not None:
            store(on_host)
        return on_host

    def largest_radii(self, radii: Any, starts: np.ndarray) -> np.ndarray:
        """Return the largest value in an array of radii from each row in `starts` to the next.

        `starts` must be strictly ascending, and the last range runs to the end of the array.
        """
        return np.maximum.reduceat(radii, starts)
