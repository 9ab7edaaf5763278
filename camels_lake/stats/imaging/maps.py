"""Projected maps of one box."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.box import Box
from camels_lake.errors import UsageError, check_choice
from camels_lake.kernels.backends.cpu import BLOCK_BYTES
from camels_lake.kernels.imaging.project import MAP_KERNELS, MapSlabs, Projector
from camels_lake.results import statistic
from camels_lake.runtime.devices import Device
from camels_lake.runtime.memory import memory
from camels_lake.runtime.threads import cores, thread_for_each
from camels_lake.schema.choices import as_list
from camels_lake.schema.maps import SMOOTHING
from camels_lake.stats.imaging.channels import DepositedParticles
from camels_lake.stats.imaging.deposition import DepositPlan, DepositStatistic
from camels_lake.stats.imaging.regions import AXES, PixelRegion, length_within

_LENGTH = {"units": "cMpc/h"}
_PIECE = 1 << 18  # the pixels or sums that a thread finishes at a time


class MapPlan(DepositPlan):
    """The options of `maps`, checked against one box."""

    KERNELS, PIXELS, ZOOM = MAP_KERNELS, limits.MAP_PIXELS, limits.PIXEL_ZOOM

    def __init__(self, box: Box, options: "Maps") -> None:
        super().__init__(box, options)
        if options.center is None and options.depth is not None:
            raise UsageError(
                "A region of some depth needs its center=(x, y, z), in comoving Mpc/h."
            )
        self.depth = length_within(box, "depth", options.depth, self.region.width)
        usual = _nearest_count(self.depth, SMOOTHING.slab_thickness)
        self.slabs = usual if options.slabs is None else options.slabs
        limits.SLABS.check("slabs", self.slabs)
        self.axes = checked_axes(options.axis)
        region = self.region
        depth = MapSlabs(region.corner(self.depth), region.stored(self.depth), int(self.slabs))
        axes = tuple(map(AXES.index, self.axes))
        self.projector = Projector(region.window(), depth, axes, self.kernel, self.largest_radius)
        self.shape = len(self.axes), self.slabs, region.pixels, region.pixels

    def projector_of(self, source: DepositedParticles) -> Projector:
        """Return the projector for a source. Points need no coarse levels."""
        return self.projector if source.smoothed else replace(self.projector, largest_radius=0)

    def _sums_bytes(self, source: DepositedParticles) -> int:
        return 8 * math.prod(self.projector_of(source).sums_shape(source.width))

    @property
    def _fixed_bytes(self) -> int:
        sources, pixels = self.channels.sources.values(), math.prod(map(int, self.shape))
        sums, results = sum(map(self._sums_bytes, sources)), 4 * len(self.channels.fields) * pixels
        # Each thread finishes a piece at a time: a copy of its sums, and arrays of that size.
        per_pixel = 8 * (3 * sum(source.width for source in sources) + 3)
        finishing = per_pixel * min(pixels, cores() * _PIECE)
        return self.channels.radii_bytes[0] + sums + results + finishing

    def lanes(self, source: DepositedParticles) -> int:
        """Each further thread needs sums of its own."""
        spare = (memory.budget - self._fixed_bytes) // 2
        return max(1, min(cores(), 1 + spare // (self._sums_bytes(source) + BLOCK_BYTES)))

    @property
    def bytes(self) -> int:
        if self.device == "gpu":
            return self._fixed_bytes + self.channels.staging_bytes
        further = (
            (self.lanes(source) - 1) * self._sums_bytes(source) + self.lanes(source) * BLOCK_BYTES
            for source in self.channels.sources.values()
        )
        return self._fixed_bytes + max(further, default=0)

    def dataset(self, images: dict[str, np.ndarray]) -> xr.Dataset:
        fields = {name: (values, self.channels.attrs(name, 2)) for name, values in images.items()}
        geometry = self.region, self.axes, self.slabs, self.depth
        return labelled_maps(fields, *geometry, self.wind, {"kernel": self.kernel})


def checked_axes(choice: str | Sequence[str]) -> list[str]:
    axes = list(dict.fromkeys(as_list("axis", choice, str, "x, y or z")))
    for axis in axes:
        check_choice("axis", axis, AXES)
    return axes


def labelled_maps(
    fields: dict[str, tuple[np.ndarray, dict[str, str]]],
    region: PixelRegion,
    axes: list[str],
    slabs: int,
    depth: float,
    wind: bool,
    method: dict[str, Any],
) -> xr.Dataset:
    """`fields` has each one's images and attributes, and `method` attributes for them all."""
    centres = (np.arange(region.pixels) + 0.5) * region.pixel
    coords = {
        "axis": axes,
        "slab": np.arange(slabs),
        "u": ("u", centres, _LENGTH | {"long_name": "u, from the region's edge"}),
        "v": ("v", centres, _LENGTH | {"long_name": "v, from the region's edge"}),
    }
    attrs = region.attrs | method | {"slab_thickness_Mpc_h": depth / slabs}
    attrs["image_axes"] = "x: (y, z); y: (z, x); z: (x, y)"
    attrs["wind"] = "counted in Mstar" if wind else "not counted in Mstar"
    variables = {name: (tuple(coords), v, own | attrs) for name, (v, own) in fields.items()}
    return xr.Dataset(variables, coords, attrs)


def _nearest_count(depth: float, thickness: float) -> int:
    fewer = max(1, int(depth / thickness))
    return min(fewer, fewer + 1, key=lambda count: abs(depth / count - thickness))


@dataclass(frozen=True)
class Maps(DepositStatistic):
    """Maps over (axis, slab, u, v), as float32, all from one read of the box's particles.

    - `fields`: Mgas, Mcdm, Mstar, Mtot, HI, ne, Vgas, Vcdm, T, P, Z, B, MgFe, y or tau. Any other
      name is a particle field of `species` (default gas), and needs a `weight`: a field such as
      "Masses" for a weighted mean, or "sum" for its surface density. A mean of nothing is NaN.
      Masses are in (Msun/h)/(cMpc/h)^2, and each field has its `units`.
    - `pixels`, `slabs`: by default one to each particle spacing, and about 5 Mpc/h thick.
    - `kernel`: "sphere" projects uniform spheres, and "spline" the SPH cubic spline of the same
      radius. "tracers" samples spheres with the 1,000 points of the published maps, and "cic" needs
      no radii.
    - `axis`: the lines of sight. Along x, (u, v) is (y, z); along y, (z, x); along z, (x, y).
    - `center`, `width`, `depth`: a region in comoving Mpc/h, which wraps around the box.
    - `wind`: count winds in Mstar, as CAMELS does.
    - `device`: "auto" takes the GPU of a worker that has one; "cpu" and "gpu" insist.
    """

    fields: str | Sequence[str]
    pixels: int | None = None
    slabs: int | None = None
    kernel: str = "sphere"
    _: KW_ONLY
    axis: str | Sequence[str] = AXES
    center: Sequence[float] | None = None
    width: float | None = None
    depth: float | None = None
    weight: str | None = None
    species: str | None = None
    wind: bool = True
    device: Device = "auto"

    def plan(self, box: Box) -> MapPlan:
        return MapPlan(box, self)

    def compute(self, box: Box) -> xr.Dataset:
        plan = self.plan(box)
        channels = plan.channels
        if self.device == "gpu":
            from camels_lake.kernels.gpu.self_check import check_maps

            _require_room(plan)
            check_maps(self.kernel)
        channels.load_radii(self.device)
        sums = {name: _project(plan, source) for name, source in channels.sources.items()}
        images = {name: np.empty(plan.shape, np.float32) for name in channels.fields}

        projectors = {name: plan.projector_of(source) for name, source in channels.sources.items()}
        step = max(1, _PIECE // plan.region.pixels)
        bands = [slice(first, first + step) for first in range(0, plan.region.pixels, step)]

        def finish(piece: tuple[tuple[int, ...], slice]) -> None:
            place, rows = piece
            of_band = {name: projectors[name].image(sums[name][place], rows) for name in sums}
            for name, image in images.items():
                image[place][rows] = channels.finish(name, of_band, plan.region.pixel**2)

        thread_for_each(finish, product(np.ndindex(plan.shape[:2]), bands))
        return plan.dataset(images)


maps = statistic(Maps, id="maps", version=1, needs="snapshot", separable="fields", on_gpu=True)


def _require_room(plan: MapPlan) -> None:
    from camels_lake.kernels.gpu import imaging

    width = max((source.width for source in plan.channels.sources.values()), default=1)

    def shape_at(pixels: int) -> tuple[int, ...]:
        window = plan.projector.window._replace(pixels=pixels)
        return replace(plan.projector, window=window).sums_shape(width)

    imaging.require_memory(shape_at, plan.region.pixels)


def _project(plan: MapPlan, source: DepositedParticles) -> np.ndarray:
    region, projector = plan.region, plan.projector_of(source)
    extent = max(plan.depth * ("x" in plan.axes), region.width * (plan.axes != ["x"]))
    low = region.corner(extent)[0]
    ranges = source.ranges(
        low, low + region.stored(extent), region.stored(region.pixel), plan.device
    )
    if plan.device == "gpu":
        from camels_lake.kernels.gpu import imaging

        return imaging.project(projector, source.blocks(ranges), source.width)
    lanes = max(1, min(plan.lanes(source), len(ranges)))
    sums = [np.zeros(projector.sums_shape(source.width)) for _ in range(lanes)]

    def project_share(number: int) -> None:
        # Each block always goes to the same sums, so the result does not depend on timing.
        for block in source.blocks(ranges[number::lanes]):
            projector.add(block.read_on_host(), sums[number])

    thread_for_each(project_share, range(lanes))
    return _added_up(sums)


def _added_up(sums: list[np.ndarray]) -> np.ndarray:
    """Add all the lanes' sums to the first, on all cores."""
    total, *others = (array.reshape(-1) for array in sums)

    def add(start: int) -> None:
        for other in others:
            total[start : start + _PIECE] += other[start : start + _PIECE]

    thread_for_each(add, range(0, len(total), _PIECE))
    return sums[0]
