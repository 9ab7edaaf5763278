"""Depositing particles in the voxels of a grid on the CPU, one band of x planes at a time."""

from dataclasses import dataclass

import numpy as np

from camels_lake.kernels.imaging import shapes
from camels_lake.kernels.imaging.footprints import (
    SMALLEST_SHARE,
    EdgeList,
    PixelWindow,
    SmoothedParticles,
    edge_lookup,
    fixed_radius,
    list_footprint_edges,
    radius_in_pixels,
    wrapped_coordinate,
)
from camels_lake.kernels.imaging.levels import GridLevel, radius_on_level
from camels_lake.kernels.imaging.shapes import bilinear
from camels_lake.kernels.intrinsics.memory import add_scaled
from camels_lake.kernels.spectra.windows import node_weight
from camels_lake.runtime.compiling import inline, kernel

GRID_KERNELS = ("sphere", "spline", "cic")
OCTANT_CELLS = 64


@dataclass(frozen=True)
class Voxelizer:
    """A depositor of the particles of one level into a band of that level's x planes.

    `grid` is the final voxel grid, and `kernel` is one of `GRID_KERNELS`. `level` comes from
    `plan_levels`: it is that grid or a coarser one, with the range of radii deposited on it.
    """

    grid: PixelWindow
    kernel: str
    level: GridLevel

    @property
    def window(self) -> PixelWindow:
        """The window whose pixels are this level's cells."""
        return self.level.window(self.grid)

    def sums_shape(self, planes: int, width: int) -> tuple[int, ...]:
        """Return the shape (x, y, z, channel) of the sums for a band of x planes.

        `width` is the number of channels. Each spatial axis ends in a spare voxel, to be discarded.
        """
        return planes + 1, self.level.cells + 1, self.level.cells + 1, width

    @property
    def table(self) -> np.ndarray:
        """The octant table of the smoothing kernel; see `shapes.py`."""
        if self.kernel == "cic":
            return shapes.cube_octant()
        octant = shapes.spline_octant if self.kernel == "spline" else shapes.sphere_octant
        return octant(OCTANT_CELLS)

    @property
    def sizing(self) -> np.ndarray:
        """The seven numbers with which `radius_in_cells` converts a radius to this level."""
        level, grid = self.level, self.grid
        to_level = level.above, level.up_to, level.cells_per_pixel, level.shrinkage
        return np.array([grid.scale, fixed_radius(self.kernel), *to_level, grid.period])

    def add(self, particles: SmoothedParticles, first_plane: int, sums: np.ndarray) -> None:
        """Add particles to the output `sums`, a band that starts at x = `first_plane`.

        `sums` has the shape `sums_shape`. Particles whose radii belong to another level are
        skipped.
        """
        window = self.window
        positions, radii, values = particles
        geometry = np.array(window.origin), window.scale, window.period, first_plane
        width = (0,) * sums.shape[-1]
        _add_to_voxels(positions, radii, values, *geometry, sums, width, self.table, self.sizing)


@inline
def radius_in_cells(radius: float, sizing: np.ndarray) -> float:
    """Return a radius in the cells of a `Voxelizer`'s level, or -1 if another level takes it."""
    pixels = radius_in_pixels(radius, sizing[0], sizing[1], sizing[6])
    if pixels <= sizing[2] or pixels > sizing[3]:
        return -1.0
    return radius_on_level(pixels, sizing[4], sizing[5])


@inline
def _add_cube(
    x: float,
    y: float,
    z: float,
    first_plane: int,
    sums: np.ndarray,
    values: np.ndarray,
    row: int,
    width: tuple[int, ...],
) -> None:
    """Add `values[row]` to `sums` by cloud-in-cell, for a cube whose lowest corner is (x, y, z).

    Whatever lies beyond the window goes to the spare voxels.
    """
    planes, side = sums.shape[0] - 1, sums.shape[1]
    plane, line, cell = int(x), int(y), int(z)
    for i in range(2):
        if 0 <= plane + i - first_plane < planes:
            for j in range(2):
                start = ((plane + i - first_plane) * side + min(line + j, side - 1)) * side
                across = node_weight(2, i, x - plane) * node_weight(2, j, y - line)
                for k in range(2):
                    share = across * node_weight(2, k, z - cell)
                    if share > SMALLEST_SHARE:
                        target = (start + min(cell + k, side - 1)) * len(width)
                        add_scaled(sums, target, values, row * len(width), share, width)


@kernel
def _add_to_voxels(
    positions: np.ndarray,
    radii: np.ndarray,
    values: np.ndarray,
    origin: np.ndarray,
    scale: float,
    period: float,
    first_plane: int,
    sums: np.ndarray,
    width: tuple[int, ...],
    table: np.ndarray,
    sizing: np.ndarray,
) -> None:
    """Add each particle of one level to the output `sums` (x - first_plane, y, z, channel).

    `origin`, `scale` and `period` are those of the level's window. The length of `width` is the
    number of channels. `table` and `sizing` are those of the `Voxelizer`.
    """
    planes, side, cells = sums.shape[0] - 1, sums.shape[1], len(table) - 1
    is_cic = sizing[1] == 0.5
    max_edges = 3 * (side + 1)
    edges = EdgeList(
        np.empty(3 * max_edges, np.int64),
        np.empty((3 * max_edges, 2)),
        np.empty(3 * max_edges, np.int64),
    )
    above, behind = np.empty(max_edges), np.empty(max_edges * max_edges)
    for row in range(len(positions)):
        radius = radius_in_cells(radii[row], sizing)
        if radius < 0:
            continue
        at_x = wrapped_coordinate(positions[row, 0], origin[0], scale, period)
        at_y = wrapped_coordinate(positions[row, 1], origin[1], scale, period)
        at_z = wrapped_coordinate(positions[row, 2], origin[2], scale, period)
        # Away from the faces, a cube of one voxel has one image, whose shares need no table.
        if is_cic and min(at_x, at_y, at_z) >= 0.5 and max(at_x, at_y, at_z) < period - 0.5:
            _add_cube(at_x - 0.5, at_y - 0.5, at_z - 0.5, first_plane, sums, values, row, width)
            continue
        count_x = list_footprint_edges(
            at_x, radius, period, first_plane, first_plane + planes, cells, edges, 0
        )
        if count_x == 0:
            continue
        count_y = list_footprint_edges(at_y, radius, period, 0, side - 1, cells, edges, max_edges)
        count_z = list_footprint_edges(
            at_z, radius, period, 0, side - 1, cells, edges, 2 * max_edges
        )
        for x in range(count_x):
            plane, lower, upper = edge_lookup(edges, x)
            near, far = table[plane], table[plane + 1]
            for y in range(count_y):
                line = (edges.pixels[x] * side + edges.pixels[max_edges + y]) * side
                of_y, left = edge_lookup(edges, max_edges + y), 0.0
                for z in range(np.uint64(count_z)):
                    at, slot = np.uint64(2 * max_edges) + z, np.uint64(y * count_z) + z
                    lookups = of_y + edge_lookup(edges, at)
                    corner = lower * bilinear(near, *lookups) + upper * bilinear(far, *lookups)
                    strip, left = corner - left, corner
                    face, above[z] = strip - above[z], strip
                    share, behind[slot] = face - behind[slot], face
                    if x and y and z and share > SMALLEST_SHARE:
                        target = (line + edges.pixels[at]) * len(width)
                        add_scaled(sums, target, values, row * len(width), share, width)
