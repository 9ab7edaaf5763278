"""Sums over the particles along each halo's line of sight, weighted by radial filters."""

import math
from dataclasses import dataclass

import numpy as np

from camels_lake.box import Apertures, ApertureScan
from camels_lake.kernels.reductions.radial_filters import Cylinders, TabulatedFilters, add_filtered
from camels_lake.runtime.threads import cores, thread_map
from camels_lake.schema.fields import QUANTITIES
from camels_lake.stats.imaging.deposited_particles import DepositedParticles

# As a fraction of the box. Nearer to a half, a slanted cylinder would need very many sections.
LONGEST_REACH = 0.49

_BLOCK_ROWS = 1 << 17  # longer blocks leave the processor's cache, and shorter ones hold the GIL
_ROW_BYTES, _CHANNEL_BYTES = 256, 32
_SECTION_BYTES = 512


@dataclass(frozen=True)
class FilteredCylinders:
    """A cylinder around each of many halos, in a periodic box. Lengths are in comoving Mpc/h."""

    box_size: float
    centers: np.ndarray  # (halo, xyz)
    sights: np.ndarray  # (halo, xyz)
    depths: np.ndarray
    filters: TabulatedFilters  # whose reach is the radius of all cylinders

    @property
    def _section_counts(self) -> np.ndarray:
        """Into how many sections each cylinder is cut.

        A slanted one is cut so that the cuboids around its sections are small, and contain no
        particle twice. One along an axis fills its cuboid, and stays whole.
        """
        reach = self.filters.reach
        longest = 2 * min(reach, math.sqrt(self.box_size**2 / 4 - reach**2))
        counts = np.ceil(self.depths / max(longest, self.box_size / 32)).astype(int)
        return np.where(np.count_nonzero(self.sights, axis=1) == 1, 1, counts)

    def bytes_needed(self, channels: int) -> int:
        """Return the bytes of the blocks that are read at once, and of the sections and sums."""
        blocks = cores() * _BLOCK_ROWS * (_ROW_BYTES + channels * _CHANNEL_BYTES)
        sums = 8 * channels * len(self.filters.values) * len(self.centers)
        return (
            blocks
            + (3 * cores() + 2) * sums
            + cores() * _SECTION_BYTES * int(self._section_counts.sum())
        )

    def _sections(self, scale: float) -> tuple[np.ndarray, Cylinders, Apertures]:
        """Return the halo of each section, the sections in code units, and the cuboids around them.

        `scale` converts code units to comoving Mpc/h.
        """
        counts = self._section_counts
        halos = np.arange(len(counts)).repeat(counts)
        steps = np.arange(len(halos)) - (counts.cumsum() - counts)[halos]
        ends = ((steps[:, None] + [0, 1]) / counts[halos, None] - 0.5) * self.depths[halos, None]
        centers, sights = self.centers[halos], self.sights[halos]
        middles = sights * ends.mean(axis=1, keepdims=True)
        across = self.filters.reach * np.sqrt(np.maximum(1 - sights**2, 0))
        half_widths = abs(sights) * np.diff(ends) / 2 + across
        no_radius = np.full(len(halos), np.inf)
        cuboids = Apertures(scale, self.box_size, centers + middles, no_radius, half_widths)
        # Rounding must not lose a particle on the face at which a cylinder joins itself.
        ends[(counts == 1)[halos] & (self.depths[halos] == self.box_size)] = -np.inf, np.inf
        in_code = self.box_size / scale, centers / scale, sights, middles / scale, ends / scale
        return halos, Cylinders(*in_code), cuboids

    def sums(self, source: DepositedParticles) -> np.ndarray:
        """Read one particle type around the halos, and return sums over (halo, filter, channel)."""
        particles = source.particles
        scale = QUANTITIES["length"].scale("comoving", particles.header.frame)
        halos, cylinders, cuboids = self._sections(scale)
        filters = self.filters._replace(reach=self.filters.reach / scale)
        scan = ApertureScan(particles, cuboids, list(map(particles.field_product, source.channels)))
        shape = len(filters.values), len(source.channels)

        def sum_layer(layer: range) -> tuple[np.ndarray, np.ndarray]:
            """Read one layer, and return the halos that reach it and their sums in it."""
            reaching = np.unique(halos[scan.reaching(layer)])
            sums = np.zeros((len(reaching), *shape))
            for positions, values, numbers, spans in scan.blocks(layer, _BLOCK_ROWS):
                arrays = np.ascontiguousarray(positions, float).ravel(), np.array(values, float)
                slots = reaching.searchsorted(halos[numbers])
                add_filtered(*arrays, numbers, spans, cylinders, filters, slots, sums)
            return reaching, sums

        totals = np.zeros((len(self.centers), *shape))
        for reaching, sums in thread_map(sum_layer, scan.layers, ahead=2 * cores()):
            totals[reaching] += sums
        return totals
