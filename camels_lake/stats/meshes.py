"""Three-dimensional grids of one box."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.box.box import Box
from camels_lake.devices import Device
from camels_lake.kernels.voxels import KERNELS, Voxelizer
from camels_lake.resources import cores, in_lanes, memory
from camels_lake.stats.regions import AXES
from camels_lake.stats.spreading import BLOCK_BYTES, Spreading
from camels_lake.stats.statistic import statistic

_BAND_BYTES = 384 << 20


class _Plan(Spreading):
    """The options of `grids`, checked against one box."""

    KERNELS, PIXELS, ZOOM = KERNELS, limits.GRID_PIXELS, limits.VOXEL_ZOOM

    def __init__(self, box: Box, **options: Any) -> None:
        super().__init__(box, **options)
        # A cic grid has its nodes where the power spectrum has them: at whole multiples of a voxel.
        self.shift = self.region.pixel / 2 if self.kernel == "cic" else 0.0
        self.voxelizer = Voxelizer(self.region.window(self.shift), self.kernel)
        pixels = self.region.pixels
        self.shape = (pixels,) * 3
        widths = sum(source.width for source in self.channels.sources.values())
        self._plane_bytes = 8 * (widths + 3) * (pixels + 1) ** 2
        bands = 1 if self.device == "gpu" else 4 * cores()
        self.planes = max(1, min(_BAND_BYTES // self._plane_bytes, -(-pixels // bands)))

    @property
    def _fixed_bytes(self) -> int:
        return self.channels.radii_bytes[0] + 4 * len(self.channels.fields) * self.region.pixels**3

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


@statistic(
    version=1,
    needs="snapshot",
    template=_Plan.template,
    memory=_Plan.peak_bytes,
    inputs=_Plan.inputs,
    separable="fields",
    on_gpu=True,
)
def grids(
    box: Box,
    fields: str | Sequence[str],
    pixels: int | None = None,
    kernel: str = "sphere",
    *,
    center: Sequence[float] | None = None,
    width: float | None = None,
    weight: str | None = None,
    species: str | None = None,
    wind: bool = True,
    device: Device = "auto",
) -> xr.Dataset:
    """The fields of `maps` on a float32 grid over (x, y, z), with densities per volume.

    `kernel` is "sphere" or "cic". The coordinates are the voxels' centres in comoving Mpc/h. A cic
    grid's first is the region's corner, as in a power spectrum; a sphere grid's is half a voxel in.
    Masses are in (Msun/h)/(cMpc/h)^3. Reads the particles, and their cached radii.
    """
    plan = _Plan(**locals())
    if device == "gpu":
        from camels_lake.kernels.gpu.self_check import check_grids

        check_grids(kernel)
    plan.channels.load_radii(device)
    cubes = {name: np.empty(plan.shape, np.float32) for name in plan.channels.fields}

    def lane(firsts: Iterator[int]) -> None:
        for first in firsts:
            band = slice(first, min(first + plan.planes, plan.region.pixels))
            sums = _band_sums(plan, band)
            for name, cube in cubes.items():
                cube[band] = plan.channels.finish(name, sums, plan.region.pixel**3)

    in_lanes(lane, range(0, plan.region.pixels, plan.planes), plan.lanes)
    return plan.dataset(cubes)


def _band_sums(plan: _Plan, band: slice) -> dict[str, np.ndarray]:
    window, sums = plan.voxelizer.window, {}
    low, high = (window.origin[0] + plane / window.scale for plane in (band.start, band.stop))
    for name, source in plan.channels.sources.items():
        blocks = source.blocks(source.ranges(low, high, 1 / window.scale, plan.device))
        if plan.device == "gpu":
            from camels_lake.kernels.gpu import spread

            padded = spread.voxelize(plan.voxelizer, blocks, band, source.width)
        else:
            padded = np.zeros(plan.voxelizer.shape(band.stop - band.start, source.width))
            for block in blocks:
                plan.voxelizer.add(block.on_host(), band.start, padded)
        sums[name] = padded[:-1, :-1, :-1]
    return sums
