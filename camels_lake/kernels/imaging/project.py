"""Projecting particles into slabs of maps along all the chosen axes at once.

A particle goes whole into the slab that contains its centre. The map along axis a has the axes
(a + 1, a + 2). All channels of a particle share its pixel weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from camels_lake.kernels.imaging import discs, shapes
from camels_lake.kernels.imaging.disc_vectors import SPARE_PIXELS, CapWorkspace, LocatedParticles
from camels_lake.kernels.imaging.footprints import (
    PixelWindow,
    SmoothedParticles,
    fixed_radius,
    radius_in_pixels,
    wrapped_coordinate,
)
from camels_lake.kernels.imaging.levels import CELLS, GridLevel, add_coarse_level, plan_levels
from camels_lake.kernels.imaging.project_small import SMALL_SPAN, SmallBatch, add_small
from camels_lake.kernels.imaging.project_tracers import add_tracers
from camels_lake.kernels.imaging.project_wide import WideBatch, add_wide
from camels_lake.runtime.compiling import kernel as compiled

MAP_KERNELS = ("sphere", "spline", "tracers", "cic")

_BATCH_ROWS = 4096  # particles that are sorted by size together, and stay in the CPU's cache
# In pixels. A larger sphere's shares are too small to be differences of float32 numbers.
_LARGEST_IN_FLOAT32 = 32.0
_GROUPS = 64  # of `_sorted_by_span`: one for each small span, and the rest for other particles


class MapSlabs(NamedTuple):
    """The equal slabs, one for each map, into which every line of sight is divided."""

    origin: tuple[float, float, float]  # where the first slab starts, along x, y and z
    thickness: float  # the depth of all slabs together, in the unit of the positions
    slabs: int


@dataclass(frozen=True)
class Projector:
    """A projector that adds particles into sums, and turns those sums into maps.

    `window` is the maps' pixel grid, `depth` their slabs, and `axes` their lines of sight (0 to 2).
    `kernel` is one of `MAP_KERNELS`.

    The sums are over (axis, slab, cell, channel). The cells of one map are those of all its levels
    (the map itself, and coarser grids for large particles), one level after another and row by row.
    Spare cells take what falls outside: one before them all, `SPARE_PIXELS` after each row, and a
    row after each level.
    """

    window: PixelWindow
    depth: MapSlabs
    axes: tuple[int, ...]
    kernel: str
    largest_radius: float  # the largest radius to plan levels for, in the unit of the positions

    @cached_property
    def levels(self) -> list[GridLevel]:
        """The grids that particles are deposited on, from the map itself to the coarsest."""
        return plan_levels(self.window, self.kernel, self.largest_radius)

    @cached_property
    def _starts(self) -> list[int]:
        """The index of each level's first cell, and then the number of all cells."""
        starts = [1]
        for level in self.levels:
            starts.append(starts[-1] + (level.cells + 1) * (level.cells + SPARE_PIXELS))
        return starts

    def sums_shape(self, width: int) -> tuple[int, ...]:
        """Return the shape (axis, slab, cell, channel) of the sums for `width` channels."""
        return len(self.axes), self.depth.slabs, self._starts[-1], width

    @cached_property
    def geometry(self) -> tuple[np.ndarray, np.ndarray]:
        """The (origin, scale, period) of x, y and z, as two arrays: in pixels, and in slabs."""
        window, depth = self.window, self.depth
        per_slab = depth.slabs / depth.thickness, depth.slabs * (window.size / depth.thickness)
        across = [(origin, window.scale, window.period) for origin in window.origin]
        return np.array(across), np.array([(origin, *per_slab) for origin in depth.origin])

    @cached_property
    def level_table(self) -> np.ndarray:
        """A row for each level: the fields of `GridLevel`, then the index of its first cell."""
        return np.column_stack([self.levels, self._starts[:-1]])

    def add(self, particles: SmoothedParticles, sums: np.ndarray) -> None:
        """Add particles to the output `sums`, of the shape `sums_shape`, on the CPU.

        A particle whose centre is in no slab is left out. The number of channels must be 1, 2 or a
        multiple of 4; see `padded_channel_count`.
        """
        if self.kernel == "tracers":
            width, pixels = (0,) * sums.shape[-1], self.window.pixels
            self._run(add_tracers, particles, sums, width, pixels, shapes.tracer_points())
            return
        largest = _LARGEST_IN_FLOAT32 / self.window.scale
        if self.kernel == "sphere" and particles.radii.max(initial=0) > largest:
            is_large = particles.radii > largest
            large = SmoothedParticles(*(array[is_large] for array in particles))
            self._add_discs(large, sums, np.float64, None)
            particles = SmoothedParticles(*(array[~is_large] for array in particles))
        self._add_discs(particles, sums, np.float32, SmallBatch.empty())

    def _run(
        self,
        loop: Callable[..., None],
        particles: SmoothedParticles,
        sums: np.ndarray,
        *further: object,
    ) -> None:
        """Call a compiled loop with the particles, the geometry, the sums and further arguments."""
        # Converting is cheap, and spares compiling the loops a second time for float32.
        positions = np.ascontiguousarray(particles.positions, np.float64)
        loop(positions, *particles[1:], *self.geometry, np.array(self.axes), sums, *further)

    def _add_discs(
        self, particles: SmoothedParticles, sums: np.ndarray, dtype: type, small: SmallBatch | None
    ) -> None:
        """Add particles as discs to `sums`, computing their shares in the float type `dtype`.

        `small` is the scratch space for small particles, or None if all are large.
        """
        caps = CapWorkspace.empty(
            discs.PROFILES[self.kernel], self.window.pixels + SMALL_SPAN, dtype
        )
        profile_arguments = self.level_table, fixed_radius(self.kernel), caps
        self._run(_add_discs, particles, sums, *profile_arguments, small, WideBatch.empty(dtype))

    def image(self, sums: np.ndarray, rows: slice = slice(None)) -> np.ndarray:
        """Return some rows of a map, over (u, v, channel), from its sums over (cell, channel).

        The result is a new array that includes the coarser levels. It has the sum in each pixel,
        not divided by the pixel's area. `rows` selects consecutive values of u, from a start that
        is not negative.
        """
        finest, *coarser = (
            sums[start:stop].reshape(level.cells + 1, -1, sums.shape[-1])[:-1, : level.cells]
            for level, start, stop in zip(self.levels, self._starts, self._starts[1:], strict=False)
        )
        image = finest[rows].copy()
        for level, coarse in zip(self.levels[1:], coarser, strict=True):
            add_coarse_level(level, coarse, rows.start or 0, image)
        return image


@compiled
def _add_discs(
    positions: np.ndarray,
    radii: np.ndarray,
    values: np.ndarray,
    across: np.ndarray,
    along: np.ndarray,
    axes: np.ndarray,
    sums: np.ndarray,
    levels: np.ndarray,
    fixed: float,
    caps: CapWorkspace,
    small: SmallBatch | None,
    wide: WideBatch,
) -> None:
    """Add particles to the output `sums` (axis, slab, cell, channel), a few thousand at a time.

    `across` and `along` are `Projector.geometry`, `levels` is `Projector.level_table`, and `fixed`
    is `fixed_radius`. The last three arguments are scratch space; `small` is None if all particles
    are large.
    """
    pixels, scale, period, slabs = int(levels[0, CELLS]), across[0, 1], across[0, 2], sums.shape[1]
    by_map = sums.reshape(-1, sums.shape[2], sums.shape[3])
    centres, maps = np.empty((3, _BATCH_ROWS)), np.empty((3, _BATCH_ROWS), np.int32)
    for first in range(0, len(radii), _BATCH_ROWS):
        rows = slice(first, first + _BATCH_ROWS)
        sizes = np.empty(len(radii[rows]))
        for row in range(np.uint64(len(sizes))):
            sizes[row] = radius_in_pixels(radii[np.uint64(first) + row], scale, fixed, period)
        located = LocatedParticles(centres, sizes, maps, values[rows])
        _locate_on_maps(positions[rows].reshape(-1), across, along, axes, slabs, located)
        order, starts = _sorted_by_span(located, pixels, period == pixels)
        if small is not None:
            for span in range(2, SMALL_SPAN + 1):
                alike = order[starts[span] : starts[span + 1]]
                add_small(located, alike, span, axes, pixels, caps, small, by_map)
        add_wide(located, order[starts[SMALL_SPAN + 1] :], axes, levels, period, caps, wide, by_map)


@compiled
def _locate_on_maps(
    coordinates: np.ndarray,
    across: np.ndarray,
    along: np.ndarray,
    axes: np.ndarray,
    slabs: int,
    located: LocatedParticles,
) -> None:
    """Fill the outputs `located.centres` and `located.maps` from flattened positions (3 * n,)."""
    count, three = np.uint64(len(located.radii)), np.uint64(3)
    for axis in range(three):
        (origin, scale, period), centres = across[axis], located.centres[axis]
        for row in range(count):
            centres[row] = wrapped_coordinate(
                coordinates[three * row + axis], origin, scale, period
            )
    for view in range(len(axes)):
        sight = np.uint64(axes[view])
        (origin, scale, period), maps = along[sight], located.maps[view]
        for row in range(count):
            slab = wrapped_coordinate(coordinates[three * row + sight], origin, scale, period)
            maps[row] = view * slabs + np.int32(slab) if slab < slabs else -1


@compiled
def _sorted_by_span(
    located: LocatedParticles, pixels: int, periodic: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the order that sorts particles into groups by span, and where each group starts.

    The span is the most pixels that a particle can cover along an axis. Particles that `add_small`
    can take come first, in the group whose number is their span.
    """
    x, y, z, count = located.centres[0], located.centres[1], located.centres[2], len(located.radii)
    groups, starts = np.empty(count, np.uint8), np.zeros(_GROUPS + 2, np.uint32)
    for row in range(np.uint64(count)):
        radius = located.radii[row]
        span = max(np.ceil(2 * radius) + 1, 2.0)
        low, high = min(x[row], y[row], z[row]) - radius, max(x[row], y[row], z[row]) - radius
        fits = periodic | ((low >= 0) & (high + span <= pixels))
        is_small = fits & (span <= min(SMALL_SPAN, pixels))
        groups[row] = np.int32(span if is_small else min(span + SMALL_SPAN, _GROUPS - 1))
    # Each group's start is built one entry up, where it then counts on to the next group's start.
    for group in groups:
        starts[group + np.uint64(2)] += 1
    for number in range(_GROUPS):
        starts[number + 2] += starts[number + 1]
    order = np.empty(count, np.uint16)
    for row in range(np.uint64(count)):
        following = groups[row] + np.uint64(1)
        order[starts[following]] = row
        starts[following] += 1
    return order, starts
