"""Three-dimensional grids of one box."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.box import Box
from camels_lake.docstrings import fill_docstring
from camels_lake.kernels.imaging.levels import GridLevel, add_coarse_level, plan_levels
from camels_lake.kernels.imaging.voxels import GRID_KERNELS, Voxelizer
from camels_lake.results import statistic
from camels_lake.runtime.memory import memory
from camels_lake.runtime.threads import thread_for_each
from camels_lake.stats.imaging.deposited_particles import DepositedParticles
from camels_lake.stats.imaging.deposition import DepositPlan, DepositStatistic
from camels_lake.stats.imaging.regions import AXES, PixelRegion

_MAX_BAND_BYTES = 384 << 20


@fill_docstring
@dataclass(frozen=True)
class Grids(DepositStatistic):
    """Deposit particle fields on a three-dimensional grid.

    Reads the particles of the requested fields. Except with the kernel "cic", it also needs their
    smoothing radii, which are computed for a box's first map or grid and then cached.

    Parameters
    ----------
    {statistics.BOX}
    {statistics.GRIDS}

    Returns
    -------
    xarray.Dataset
        A float32 variable over (x, y, z) for each field, with its unit in the attribute ``units``.
        The coordinates are the voxels' centres in comoving Mpc/h. The first centre lies half a
        voxel inside the region, or with "cic" at its corner, as in the mesh of a power spectrum. An
        empty voxel is 0 in a sum, and NaN in a mean or ratio.

    See Also
    --------
    Lake.grids : The grids of all selected boxes, computed lazily.
    cl.stats.mesh_spectrum : The power spectrum of a grid.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="SB35_0", z=0).box()
    >>> density = cl.stats.grids(box, "Mgas", pixels=16, kernel="cic").Mgas
    >>> density.dims, density.shape, density.units
    (('x', 'y', 'z'), (16, 16, 16), '(Msun/h)/(cMpc/h)^3')
    """

    # A grid has no line of sight, so these options of maps are left out of its signature.
    slabs: int | None = field(init=False, default=None)
    axis: str | Sequence[str] = field(init=False, default=AXES)
    depth: float | None = field(init=False, default=None)

    def plan(self, box: Box) -> "GridPlan":
        """Check the options against a box, and return the plan for its grids."""
        return GridPlan(box, self)

    def compute(self, box: Box) -> xr.Dataset:
        """Read the box's particles, and return its labelled grids."""
        plan = self.plan(box)
        plan.backend.check_grids(self.kernel)
        plan.channels.load_radii()
        return plan.labelled(plan.deposit())


grids = statistic(Grids, id="grids", version=1, needs="snapshot", separable="fields", on_gpu=True)


class GridPlan(DepositPlan):
    """The geometry and memory needs of one box's grids, and the steps that compute them.

    A thread computes one band of planes along x at a time. Large splines are deposited on coarser
    levels, which are then refined and added to each band.
    """

    KERNELS, PIXEL_LIMIT, ZOOM_LIMIT = GRID_KERNELS, limits.GRID_PIXELS, limits.VOXEL_ZOOM

    def __init__(self, box: Box, options: DepositStatistic) -> None:
        """Check the options, and plan the grid's fine and coarse levels and the size of a band."""
        super().__init__(box, options)
        # A cic grid has its nodes where the power spectrum has them: at whole multiples of a voxel.
        self._shift = self.region.pixel_size / 2 if self.kernel == "cic" else 0.0
        window = self.region.window(self._shift)
        levels = plan_levels(window, self.kernel, self.largest_radius)
        self._finest, *self._coarser = (Voxelizer(window, self.kernel, level) for level in levels)
        pixels = self.region.pixels
        self.shape = (pixels,) * 3
        channels = sum(source.channel_count for source in self.channels.sources.values())
        # Refining a level takes a copy of the band, and arrays of up to the same size.
        copies = 3 if self._coarser else 1
        self._plane_bytes = 8 * (channels * copies + 3) * (pixels + 1) ** 2
        self._band_planes = self._planes_per_band(pixels)

    def _planes_per_band(self, planes: int) -> int:
        """Return how many of a level's planes to put in one band, given how many it has."""
        evenly_shared = -(-planes // self.backend.fewest_bands())
        return max(1, min(_MAX_BAND_BYTES // self._plane_bytes, evenly_shared))

    def _bands(self, voxelizer: Voxelizer) -> list[slice]:
        """Return slices that split one level's planes along x into bands, each a thread's task."""
        planes = voxelizer.level.cells
        step = min(self._band_planes, self._planes_per_band(planes))
        return [slice(first, min(first + step, planes)) for first in range(0, planes, step)]

    @property
    def _fixed_bytes(self) -> int:
        """The bytes that do not depend on the number of threads: radii, coarse levels, results."""
        sources = self.channels.sources.values()
        channels = sum(source.channel_count for source in sources if source.smoothed)
        coarse = 8 * channels * sum(voxelizer.level.cells**3 for voxelizer in self._coarser)
        results = 4 * len(self.channels.fields) * self.region.pixels**3
        return self.channels.radii_bytes + coarse + results

    @property
    def _thread_bytes(self) -> int:
        """The bytes that each thread needs for its band and its blocks of particles."""
        blocks = max((source.block_bytes for source in self.channels.sources.values()), default=0)
        return (self._band_planes + 1) * self._plane_bytes + blocks

    @property
    def _threads(self) -> int:
        """The number of threads that can compute bands within the memory budget; at least 1."""
        affordable = (memory.budget - self._fixed_bytes) // self._thread_bytes
        return max(1, min(self.backend.threads(), affordable))

    @property
    def deposit_bytes(self) -> int:
        """The bytes of host memory that filling the grids takes, including the loaded radii."""
        return self._fixed_bytes + self._threads * self._thread_bytes

    def deposit(self) -> dict[str, np.ndarray]:
        """Read the particles, and return a float32 array of `shape` for each field."""
        channels, sources = self.channels, self.channels.sources
        cubes = {name: np.empty(self.shape, np.float32) for name in channels.fields}
        coarse = {name: self._coarse_sums(source) for name, source in sources.items()}

        def fill_band(band: slice) -> None:
            """Compute one band of every field, from the finest level and the coarse ones."""
            sums = {n: self._band_sums(self._finest, source, band) for n, source in sources.items()}
            for name, levels in coarse.items():
                for level, level_sums in levels.items():
                    sums[name] = np.ascontiguousarray(sums[name])
                    add_coarse_level(level, level_sums, band.start, sums[name])
            for name, cube in cubes.items():
                cube[band] = channels.field_values(name, sums, self.region.pixel_size**3)

        thread_for_each(fill_band, self._bands(self._finest), threads=self._threads)
        return cubes

    def _coarse_sums(self, source: DepositedParticles) -> dict[GridLevel, np.ndarray]:
        """Deposit a particle type's large particles on the coarse levels, and return their sums.

        The sums are over (x, y, z, channel), by level. Levels for radii above the largest are left
        out.
        """
        largest = source.largest_radius * self._finest.window.scale  # in voxels
        used = [voxelizer for voxelizer in self._coarser if voxelizer.level.above < largest]
        sums = {v.level: np.empty((*[v.level.cells] * 3, source.channel_count)) for v in used}

        def fill_band(task: tuple[Voxelizer, slice]) -> None:
            """Deposit the particles on one band of one coarse level, and store it in `sums`."""
            voxelizer, band = task
            sums[voxelizer.level][band] = self._band_sums(voxelizer, source, band)

        tasks = [(voxelizer, band) for voxelizer in used for band in self._bands(voxelizer)]
        thread_for_each(fill_band, tasks, threads=self._threads)
        return sums

    def _band_sums(
        self, voxelizer: Voxelizer, source: DepositedParticles, band: slice
    ) -> np.ndarray:
        """Deposit one particle type on a band of one level, and return (x, y, z, channel) sums."""
        window, margin = voxelizer.window, self.region.in_code_units(self.region.pixel_size)
        low, high = (window.origin[0] + plane / window.scale for plane in (band.start, band.stop))
        blocks = source.blocks_reaching(low, high, margin)
        padded = self.backend.voxelize(voxelizer, blocks, band, source.channel_count)
        return padded[:-1, :-1, :-1]

    def labelled(self, cubes: dict[str, np.ndarray]) -> xr.Dataset:
        """Return a Dataset of the grid of each field, with coordinates and units."""
        variables = {name: (cube, self.channels.attrs(name, 3)) for name, cube in cubes.items()}
        return labelled_grids(variables, self.region, self._shift, {"kernel": self.kernel})


def labelled_grids(
    variables: dict[str, tuple[np.ndarray, dict[str, Any]]],
    region: PixelRegion,
    shift: float,
    method_attrs: dict[str, Any],
) -> xr.Dataset:
    """Return a Dataset over (x, y, z) of some grids, each given as its values and attributes.

    The coordinates are the voxels' centres less `shift`, in comoving Mpc/h. The region's attributes
    and `method_attrs` are added to the Dataset and to each variable.
    """
    centers = (np.arange(region.pixels) + 0.5) * region.pixel_size
    offsets = centers - shift - region.width / 2
    coords = {
        axis: (axis, middle + offsets, {"units": "cMpc/h"})
        for axis, middle in zip(AXES, region.center, strict=True)
    }
    attrs = region.attrs | method_attrs
    labelled = {name: (AXES, cube, own | attrs) for name, (cube, own) in variables.items()}
    return xr.Dataset(labelled, coords, attrs)
