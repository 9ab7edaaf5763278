"""One particle type on its way onto a map or grid: its smoothing radii and its blocks of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import numpy as np

from camels_lake.box import ParticleField, Particles
from camels_lake.kernels.backends.interface import Backend, DeviceRadii
from camels_lake.kernels.blocks import LazyBlock
from camels_lake.kernels.imaging import footprints


@dataclass
class DepositedParticles:
    """One particle type, with the channels that are deposited from it.

    A channel is a product of fields that is summed in each pixel, such as "Masses*Temperature".
    Lengths are in the snapshot's own unit.
    """

    particles: Particles
    channels: list[str]
    smoothed: bool  # whether the particles have smoothing radii, rather than being points
    backend: Backend
    radii: Any = None  # on the host, or on the device together with the positions
    _positions_on_device: Any = None
    _slab_radii: np.ndarray | float = 0.0  # the largest radius in each slab that has rows

    @property
    def channel_count(self) -> int:
        """The number of channels, padded to a number for which the kernels are compiled."""
        return footprints.padded_channel_count(len(self.channels))

    @property
    def largest_radius(self) -> float:
        """The largest smoothing radius, or 0 for points."""
        return float(np.max(self._slab_radii, initial=0))

    @property
    def block_bytes(self) -> int:
        """The bytes of host memory that one thread's blocks of these particles take."""
        return self.backend.block_bytes(self.particles.stored_rows, self.channel_count)

    def set_radii(self, radii: DeviceRadii) -> None:
        """Keep the smoothing radii of all stored rows, and find the largest in each slab.

        `radii` is a NumPy array, or (positions, radii) on a GPU, which are dropped when the task
        ends.
        """
        if isinstance(radii, np.ndarray):
            self.radii = radii
        else:
            self._positions_on_device, self.radii = radii
            self.backend.at_task_end(self._release_device_arrays)
        starts = np.unique(self.particles.slab_offsets)[:-1]
        self._slab_radii = self.backend.largest_radii(self.radii, starts)

    def _release_device_arrays(self) -> None:
        """Drop the arrays on the device, which a failed box's traceback would keep alive."""
        self._positions_on_device = self.radii = None

    def blocks_reaching(
        self, low: float, high: float, margin: float
    ) -> list[LazyBlock[footprints.SmoothedParticles]]:
        """Return the blocks whose particles can come within `margin` of a periodic range of x.

        The blocks are read when they are used. On a GPU, this waits for the task's turn.
        """
        return self.backend.take_turn(self._blocks_of(self._row_ranges(low, high, margin)))

    def _row_ranges(self, low: float, high: float, margin: float) -> list[tuple[int, int]]:
        """Return (start, stop) for each block of rows that can reach from `low` to `high` in x.

        A slab counts if it lies within `margin` plus its largest radius of that periodic range.
        """
        offsets, box_size = np.array(self.particles.slab_offsets), self.particles.header.box_size
        slabs = np.flatnonzero(np.diff(offsets))  # those that have rows
        half_slab = box_size / (len(offsets) - 1) / 2
        separations = (2 * slabs + 1) * half_slab - (low + high) / 2
        distances = abs((separations + box_size / 2) % box_size - box_size / 2)
        reach = half_slab + (high - low) / 2 + self._slab_radii + margin
        near = slabs[distances <= reach * (1 + 1e-6)]
        # Slabs whose rows follow one another are read together.
        breaks = np.flatnonzero(offsets[near[1:]] != offsets[near[:-1] + 1]) + 1
        ranges: list[tuple[int, int]] = []
        for group in np.split(near, breaks):
            if len(group):
                start, stop = int(offsets[group[0]]), int(offsets[group[-1] + 1])
                ranges += self.backend.block_ranges(start, stop)
        return ranges

    def _blocks_of(
        self, ranges: Sequence[tuple[int, int]]
    ) -> list[LazyBlock[footprints.SmoothedParticles]]:
        """Return an unread block of positions, radii and channels for each range of rows."""

        def radii_of(start: int, stop: int) -> np.ndarray | float:
            """Return the smoothing radii of a range of rows, or 0.0 if there are none."""
            return 0.0 if self.radii is None else self.radii[start:stop]

        def as_smoothed_particles(
            positions: Any, radii: Any, *channels: Any
        ) -> footprints.SmoothedParticles:
            """Return a block's particles, with its channels stacked into one padded array."""
            values = footprints.interleave_channels(channels, self.channel_count)
            return footprints.SmoothedParticles(positions, radii, values)

        if self._positions_on_device is None:
            positions = self.particles.field("Coordinates", "code")
            radii = ParticleField.generated(radii_of, np.dtype("f4"), (), {})
        else:
            positions = _field_on_device(lambda: self._positions_on_device)
            radii = _field_on_device(lambda: self.radii)
        fields = [positions, radii, *map(self.particles.field_product, self.channels)]
        return list(starmap(self.particles.block_reader(fields, as_smoothed_particles), ranges))


def _field_on_device(get_array: Callable[[], Any]) -> ParticleField:
    """Return a field that reads an array on the device, without keeping that array alive."""

    def slice_rows(start: int, stop: int, empty: Any) -> Any:
        """Return a view of some rows of the device's array. The allocator `empty` is not used."""
        return get_array()[start:stop]

    return ParticleField(slice_rows, get_array().dtype, get_array().shape[1:])
