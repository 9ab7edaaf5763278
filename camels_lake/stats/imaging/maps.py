"""Projected maps of one box."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.box import Box
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, check_choice
from camels_lake.kernels.imaging.project import MAP_KERNELS, MapSlabs, Projector
from camels_lake.results import statistic
from camels_lake.runtime.memory import memory
from camels_lake.runtime.threads import cores, thread_for_each
from camels_lake.schema.choices import as_list
from camels_lake.schema.maps import SMOOTHING
from camels_lake.stats.imaging.deposited_particles import DepositedParticles
from camels_lake.stats.imaging.deposition import DepositPlan, DepositStatistic
from camels_lake.stats.imaging.regions import AXES, PixelRegion, checked_length

_LENGTH_ATTRS = {"units": "cMpc/h"}
_PIXELS_PER_BAND = 1 << 18  # how many pixels a thread converts from sums to fields at a time


@fill_docstring
@dataclass(frozen=True)
class Maps(DepositStatistic):
    """Project particle fields onto two-dimensional maps, in slabs along the box's axes.

    Reads the particles once for all fields and axes. Except with the kernel "cic", it also needs
    their smoothing radii, which are computed for a box's first map and then cached.

    Parameters
    ----------
    {statistics.BOX}
    {statistics.MAPS}

    Returns
    -------
    xarray.Dataset
        A float32 variable over (axis, slab, u, v) for each field, with its unit in the attribute
        ``units``. The fields of the CAMELS Multifield Dataset have that dataset's units. ``u`` and
        ``v`` are the pixels' centres, in comoving Mpc/h from the edge of the region. An empty pixel
        is 0 in a sum, and NaN in a mean or ratio.

    See Also
    --------
    Lake.maps : The maps of all selected boxes, computed lazily.
    cl.stats.grids : The same fields in three dimensions.
    cl.stats.stamps : Images around halos, along any direction.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="SB35_0", z=0).box()
    >>> maps = cl.stats.maps(box, ["Mgas", "T"], pixels=32, kernel="cic")
    >>> dict(maps.sizes)
    {'axis': 3, 'slab': 5, 'u': 32, 'v': 32}
    >>> maps["Mgas"].units, maps["T"].units
    ('(Msun/h)/(cMpc/h)^2', 'K')
    """

    def plan(self, box: Box) -> "MapPlan":
        """Check the options against a box, and return the plan for its maps."""
        return MapPlan(box, self)

    def compute(self, box: Box) -> xr.Dataset:
        """Read the box's particles, and return its labelled maps."""
        plan = self.plan(box)
        sources = plan.channels.sources
        most_channels = max((source.channel_count for source in sources.values()), default=1)
        plan.backend.check_maps(plan.projector, most_channels)
        plan.channels.load_radii()
        sums = {name: plan.project(source) for name, source in sources.items()}
        return plan.labelled(plan.images_from(sums))


maps = statistic(Maps, id="maps", version=1, needs="snapshot", separable="fields", on_gpu=True)


class MapPlan(DepositPlan):
    """The geometry and memory needs of one box's maps, and the steps that compute them."""

    KERNELS, PIXEL_LIMIT, ZOOM_LIMIT = MAP_KERNELS, limits.MAP_PIXELS, limits.PIXEL_ZOOM

    def __init__(self, box: Box, options: DepositStatistic) -> None:
        """Check the options, and set the `depth`, `slabs`, `axes`, `projector` and `shape`.

        By default the depth is the region's width, in slabs of about 5 comoving Mpc/h. A depth
        without a centre raises a UsageError.
        """
        self.axes = checked_axes(options.axis)
        axes = tuple(map(AXES.index, self.axes))
        super().__init__(box, options, axes)
        if options.center is None and options.depth is not None:
            raise UsageError("depth= needs the region's center=(x, y, z), in comoving Mpc/h.")
        region = self.region
        self.depth = checked_length(box, "depth", options.depth, region.width)
        default_slabs = _slab_count_for(self.depth, SMOOTHING.slab_thickness)
        self.slabs = default_slabs if options.slabs is None else options.slabs
        limits.SLABS.check("slabs", self.slabs)
        depth = MapSlabs(
            region.corner(self.depth), region.in_code_units(self.depth), int(self.slabs)
        )
        self.projector = Projector(region.window(), depth, axes, self.kernel, self.largest_radius)
        self.shape = len(self.axes), self.slabs, region.pixels, region.pixels

    def _projector_of(self, source: DepositedParticles) -> Projector:
        """Return the projector for a particle type: without coarse levels if it is not smoothed."""
        return self.projector if source.smoothed else replace(self.projector, largest_radius=0)

    def _sums_bytes(self, source: DepositedParticles) -> int:
        """Return the bytes of one array of float64 sums for all channels of a particle type."""
        return 8 * math.prod(self._projector_of(source).sums_shape(source.channel_count))

    @property
    def _fixed_bytes(self) -> int:
        """The bytes that do not depend on how many threads deposit: radii, sums and results."""
        sources, pixels = self.channels.sources.values(), math.prod(map(int, self.shape))
        sums, results = sum(map(self._sums_bytes, sources)), 4 * len(self.channels.fields) * pixels
        # Each thread converts a band at a time, with a copy of its sums and arrays of that size.
        per_pixel = 8 * (3 * sum(source.channel_count for source in sources) + 3)
        converting = per_pixel * min(pixels, cores() * _PIXELS_PER_BAND)
        return self.channels.radii_bytes + sums + results + converting

    def _threads(self, source: DepositedParticles) -> int:
        """Return how many threads can deposit a particle type within the memory budget.

        Each has its own array of sums. There is always at least one.
        """
        spare = (memory.budget - self._fixed_bytes) // 2
        affordable = 1 + spare // (self._sums_bytes(source) + source.block_bytes)
        return max(1, min(self.backend.threads(), affordable))

    def _thread_bytes(self, source: DepositedParticles) -> int:
        """Return the bytes of the threads' blocks, and of the sums of all threads but the first."""
        threads = self._threads(source)
        return (threads - 1) * self._sums_bytes(source) + threads * source.block_bytes

    @property
    def deposit_bytes(self) -> int:
        """The bytes of host memory that projecting takes, including the loaded radii."""
        sources = self.channels.sources.values()
        return self._fixed_bytes + max(map(self._thread_bytes, sources), default=0)

    def project(self, source: DepositedParticles) -> np.ndarray:
        """Read the particles of one type that can reach the maps, and return the channels' sums."""
        region = self.region
        # The region extends along x by its depth if x is a line of sight, and else by its width.
        extent = max(self.depth if axis == "x" else region.width for axis in self.axes)
        low = region.corner(extent)[0]
        high, margin = low + region.in_code_units(extent), region.in_code_units(region.pixel_size)
        return self.backend.project(
            self._projector_of(source),
            source.blocks_reaching(low, high, margin),
            source.channel_count,
            self._threads(source),
        )

    def images_from(self, sums: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Convert the sums of each particle type to a float32 array of `shape` for each field."""
        channels, pixels, area = self.channels, self.region.pixels, self.region.pixel_size**2
        images = {name: np.empty(self.shape, np.float32) for name in channels.fields}
        projectors = {name: self._projector_of(source) for name, source in channels.sources.items()}
        step = max(1, _PIXELS_PER_BAND // pixels)
        bands = [slice(first, first + step) for first in range(0, pixels, step)]

        def convert_band(task: tuple[tuple[int, ...], slice]) -> None:
            """Fill one band of every field's image, given its (axis, slab) and its rows."""
            index, rows = task
            band_sums = {name: projectors[name].image(sums[name][index], rows) for name in sums}
            sight = np.eye(3)[AXES.index(self.axes[index[0]])]
            for name, image in images.items():
                image[index][rows] = channels.field_values(name, band_sums, area, sight)

        thread_for_each(convert_band, product(np.ndindex(self.shape[:2]), bands))
        return images

    def labelled(self, images: dict[str, np.ndarray]) -> xr.Dataset:
        """Return a Dataset of the images of each field, with coordinates and units."""
        fields = {name: (values, self.channels.attrs(name, 2)) for name, values in images.items()}
        geometry = self.region, self.axes, self.slabs, self.depth
        return labelled_maps(fields, *geometry, self.wind, {"kernel": self.kernel})


def checked_axes(axis: str | Sequence[str]) -> list[str]:
    """Return the option `axis` as a list of distinct names among "x", "y" and "z".

    Repeats are dropped, and any other name raises a UsageError.
    """
    axes = list(dict.fromkeys(as_list("axis", axis, str, "x, y or z")))
    for name in axes:
        check_choice("axis", name, AXES)
    return axes


def labelled_maps(
    fields: dict[str, tuple[np.ndarray, dict[str, str]]],
    region: PixelRegion,
    axes: list[str],
    slabs: int,
    depth: float,
    wind: bool,
    method_attrs: dict[str, Any],
) -> xr.Dataset:
    """Return a Dataset of maps over (axis, slab, u, v), whether computed or published.

    `fields` has the images and the attributes of each field. `method_attrs` say how all of them
    were made. `depth` is that of all slabs together, in comoving Mpc/h.
    """
    centers = (np.arange(region.pixels) + 0.5) * region.pixel_size
    coords = {
        "axis": axes,
        "slab": np.arange(slabs),
        "u": ("u", centers, _LENGTH_ATTRS | {"long_name": "u, from the region's edge"}),
        "v": ("v", centers, _LENGTH_ATTRS | {"long_name": "v, from the region's edge"}),
    }
    attrs = region.attrs | method_attrs | {"slab_thickness_Mpc_h": depth / slabs}
    attrs["image_axes"] = "x: (y, z); y: (z, x); z: (x, y)"
    attrs["wind"] = "counted in Mstar" if wind else "not counted in Mstar"
    variables = {
        name: (tuple(coords), images, field_attrs | attrs)
        for name, (images, field_attrs) in fields.items()
    }
    return xr.Dataset(variables, coords, attrs)


def _slab_count_for(depth: float, thickness: float) -> int:
    """Return the number of equal slabs in `depth` whose thickness is nearest to `thickness`."""
    fewer = max(1, int(depth / thickness))
    return min(fewer, fewer + 1, key=lambda count: abs(depth / count - thickness))
