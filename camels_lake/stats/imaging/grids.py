"""Three-dimensional grids of one box."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.box import Box
from camels_lake.kernels.backends.cpu import BLOCK_BYTES
from camels_lake.kernels.imaging.levels import GridLevel, add_coarse_level, plan_levels
from camels_lake.kernels.imaging.voxels import GRID_KERNELS, Voxelizer
from camels_lake.results import statistic
from camels_lake.runtime.devices import Device
from camels_lake.runtime.memory import memory
from camels_lake.runtime.threads import cores, thread_for_each
from camels_lake.stats.imaging.channels import DepositedParticles
from camels_lake.stats.imaging.deposition import DepositPlan, DepositStatistic
from camels_lake.stats.imaging.regions import AXES

_BAND_BYTES = 384 << 20


class GridPlan(DepositPlan):
    """The options of `grids`, checked against one box."""

    KERNELS, PIXELS, ZOOM = GRID_KERNELS, limits.GRID_PIXELS, limits.VOXEL_ZOOM

    def __init__(self, box: Box, options: DepositStatistic) -> None:
        super().__init__(box, options)
        # A cic grid has its nodes where the power spectrum has them: at whole multiples of a voxel.
        self.shift = self.region.pixel / 2 if self.kernel == "cic" else 0.0
        window = self.region.window(self.shift)
        levels = plan_levels(window, self.kernel, self.largest_radius)
        self.finest, *self.coarser = (Voxelizer(window, self.kernel, level) for level in levels)
        pixels = self.region.pixels
        self.shape = (pixels,) * 3
        widths = sum(source.width for source in self.channels.sources.values())
        # Refining a level takes a copy of the band, and arrays of up to the same size.
        self._plane_bytes = 8 * (widths * (3 if self.coarser else 1) + 3) * (pixels + 1) ** 2
        self.planes = self._planes_of(pixels)

    def _planes_of(self, cells: int) -> int:
        bands = 1 if self.device == "gpu" else 4 * cores()
        return max(1, min(_BAND_BYTES // self._plane_bytes, -(-cells // bands)))

    def bands(self, voxelizer: Voxelizer) -> list[slice]:
        """Return the ranges of a level's planes that a thread makes at a time."""
        cells = voxelizer.level.cells
        planes = min(self.planes, self._planes_of(cells))
        return [slice(first, min(first + planes, cells)) for first in range(0, cells, planes)]

    @property
    def _fixed_bytes(self) -> int:
        widths = sum(source.width for source in self.channels.sources.values() if source.smoothed)
        coarse = 8 * widths * sum(voxelizer.level.cells**3 for voxelizer in self.coarser)
        results = 4 * len(self.channels.fields) * self.region.pixels**3
        return self.channels.radii_bytes[0] + coarse + results

    @property
    def _lane_bytes(self) -> int:
        blocks = self.channels.staging_bytes if self.device == "gpu" else BLOCK_BYTES
        return (self.planes + 1) * self._plane_bytes + blocks

    @property
    def lanes(self) -> int:
        if self.device == "gpu":
            return 1
        return max(1, min(cores(), (memory.budget - self._fixed_bytes) // self._lane_bytes))

    @property
    def bytes(self) -> int:
        return self._fixed_bytes + self.lanes * self._lane_bytes

    def dataset(self, cubes: dict[str, np.ndarray]) -> xr.Dataset:
        region = self.region
        steps = (np.arange(region.pixels) + 0.5) * region.pixel - self.shift - region.width / 2
        coords = {
            axis: (axis, middle + steps, {"units": "cMpc/h"})
            for axis, middle in zip(AXES, region.center, strict=True)
        }
        attrs = region.attrs | {"kernel": self.kernel}
        variables = {
            name: (AXES, values, self.channels.attrs(name, 3) | attrs)
            for name, values in cubes.items()
        }
        return xr.Dataset(variables, coords, attrs)


@dataclass(frozen=True)
class Grids(DepositStatistic):
    """The fields of `maps` on a float32 grid over (x, y, z), with densities per volume.

    `kernel` is "sphere", "spline" or "cic". The coordinates are the voxels' centres in comoving
    Mpc/h. A cic grid's first is the region's corner, as in a power spectrum; that of the others is
    half a voxel in. Masses are in (Msun/h)/(cMpc/h)^3. Reads the particles, and their cached radii.
    """

    fields: str | Sequence[str]
    pixels: int | None = None
    kernel: str = "sphere"
    _: KW_ONLY
    center: Sequence[float] | None = None
    width: float | None = None
    weight: str | None = None
    species: str | None = None
    wind: bool = True
    device: Device = "auto"

    def plan(self, box: Box) -> GridPlan:
        return GridPlan(box, self)

    def compute(self, box: Box) -> xr.Dataset:
        plan = self.plan(box)
        if self.device == "gpu":
            from camels_lake.kernels.gpu.self_check import check_grids

            check_grids(self.kernel)
        plan.channels.load_radii(self.device)
        cubes = {name: np.empty(plan.shape, np.float32) for name in plan.channels.fields}
        sources = plan.channels.sources
        coarse = {name: _coarse_sums(plan, source) for name, source in sources.items()}

        def fill_band(band: slice) -> None:
            sums = {name: _band_sums(plan, plan.finest, sources[name], band) for name in sources}
            for name, levels in coarse.items():
                for level, of_level in levels.items():
                    sums[name] = np.ascontiguousarray(sums[name])
                    add_coarse_level(level, of_level, band.start, sums[name])
            for name, cube in cubes.items():
                cube[band] = plan.channels.finish(name, sums, plan.region.pixel**3)

        thread_for_each(fill_band, plan.bands(plan.finest), threads=plan.lanes)
        return plan.dataset(cubes)


grids = statistic(Grids, id="grids", version=1, needs="snapshot", separable="fields", on_gpu=True)


def _coarse_sums(plan: GridPlan, source: DepositedParticles) -> dict[GridLevel, np.ndarray]:
    """Return the whole grid of each coarse level that has any of the source's particles."""
    largest = source.largest_radius * plan.finest.window.scale
    used = [voxelizer for voxelizer in plan.coarser if voxelizer.level.above < largest]
    sums = {v.level: np.empty((*[v.level.cells] * 3, source.width)) for v in used}

    def fill_band(task: tuple[Voxelizer, slice]) -> None:
        voxelizer, band = task
        sums[voxelizer.level][band] = _band_sums(plan, voxelizer, source, band)

    tasks = [(v, band) for v in used for band in plan.bands(v)]
    thread_for_each(fill_band, tasks, threads=plan.lanes)
    return sums


def _band_sums(
    plan: GridPlan, voxelizer: Voxelizer, source: DepositedParticles, band: slice
) -> np.ndarray:
    window = voxelizer.window
    low, high = (window.origin[0] + plane / window.scale for plane in (band.start, band.stop))
    blocks = source.blocks(
        source.ranges(low, high, plan.region.stored(plan.region.pixel), plan.device)
    )
    if plan.device == "gpu":
        from camels_lake.kernels.gpu import imaging

        padded = imaging.voxelize(voxelizer, blocks, band, source.width)
    else:
        padded = np.zeros(voxelizer.sums_shape(band.stop - band.start, source.width))
        for block in blocks:
            voxelizer.add(block.read_on_host(), band.start, padded)
    return padded[:-1, :-1, :-1]
