"""Stamps: an image of any map field around each of many halos."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from camels_lake import limits
from camels_lake.box import Box, scan_bytes
from camels_lake.errors import check_choice, check_flags
from camels_lake.kernels.imaging.disc_vectors import SPARE_PIXELS
from camels_lake.kernels.imaging.project import MAP_KERNELS
from camels_lake.results import statistic
from camels_lake.runtime.threads import cores
from camels_lake.schema.products import ROW
from camels_lake.stats.halos.samples import HALO_PRODUCTS, R200C, HaloSample, HaloStatistic, Length
from camels_lake.stats.halos.stamp_views import RANDOM, StampViews, rotations_of
from camels_lake.stats.imaging.channels import FieldChannels, check_weighting
from camels_lake.stats.imaging.regions import RESOLVED_KERNELS, check_resolved, largest_usual_radius

_LENGTH = {"units": "cMpc/h"}


class StampPlan:
    """The options of `stamps`, checked against one box. Making it reads no particles."""

    def __init__(self, box: Box, options: "Stamps", *, empty: bool = False) -> None:
        self.options, self.pixels = options, options.pixels
        limits.STAMP_PIXELS.check("pixels", self.pixels)
        check_choice("kernel", options.kernel, MAP_KERNELS)
        check_flags(vars(options), "wind twin")
        self.sample = sample = HaloSample(box, options, "comoving", empty=empty)
        self.depth = options.width if options.depth is None else options.depth
        self.widths = sample.lengths("width", options.width)
        self.depths = sample.lengths("depth", self.depth)
        if options.kernel in RESOLVED_KERNELS and not isinstance(options.width, str):
            check_resolved(box, options.width / self.pixels, limits.PIXEL_ZOOM)
        words = options.fields, options.kernel, options.weight, options.species, options.wind
        self.channels = FieldChannels(box.nbody if options.twin else box, *words)

    @property
    def bytes(self) -> int:
        sources, count = self.channels.sources.values(), len(self.sample)
        image = 8 * (int(self.pixels) + 1) ** 2
        held = count * image * (sum(s.width for s in sources) + len(self.channels.fields))
        # Each layer under way returns an image for each stamp that it crosses.
        crossed = min(
            count, 1 + int(2 * np.maximum(self.widths, self.depths).sum() / self.sample.size)
        )
        # Each thread also has the sums of one stamp, with its spare cells and coarse levels.
        in_flight = cores() * (2 * crossed * image + 2 * 8 * (self.pixels + SPARE_PIXELS) ** 2)
        passing = (scan_bytes(s.particles, 2 * s.width + 2) + in_flight * s.width for s in sources)
        radii, computing = self.channels.radii_bytes
        return max(radii + held + max(passing, default=0), computing) if count else 0

    def table(self) -> xr.Dataset:
        sample, options, channels = self.sample, self.options, self.channels
        rotations = rotations_of(sample, options.rotation, options.seed)
        shape = len(sample), self.pixels, self.pixels
        images = {name: np.full(shape, np.nan, np.float32) for name in channels.fields}
        if len(shown := np.flatnonzero((self.widths > 0) & (self.depths > 0))):
            geometry = (a[shown] for a in (sample.centers, rotations, self.widths, self.depths))
            largest = largest_usual_radius(channels.box)
            views = StampViews(int(self.pixels), options.kernel, largest, *geometry)
            channels.load_radii("auto", views.surroundings(channels.box))
            sums = {name: views.sums(source) for name, source in channels.sources.items()}
            for view, row in enumerate(shown):
                of_view = {name: array[view] for name, array in sums.items()}
                area = (self.widths[row] / self.pixels) ** 2
                for name, image in images.items():
                    image[row] = channels.finish(name, of_view, area)
        variables = {n: ((ROW, "u", "v"), v, channels.attrs(n, 2)) for n, v in images.items()}
        return sample.table(variables, self._coords(rotations), self._attrs())

    def _coords(self, rotations: np.ndarray) -> dict[str, Any]:
        places, width = (np.arange(self.pixels) + 0.5) / self.pixels - 0.5, self.options.width
        places, units = (
            (places, width.replace(R200C, "R200c"))
            if isinstance(width, str)
            else (places * width, "cMpc/h")
        )
        coords = self.sample.center_labels(self.sample.centers) | {
            dim: (dim, places, {"long_name": f"{dim}, from the centre", "units": units})
            for dim in "uv"
        }
        return coords | {
            "direction": ["u", "v", "sight"],
            "rotation": ((ROW, "direction", "xyz"), rotations, {"long_name": "unit vectors"}),
            "width": (ROW, self.widths, _LENGTH),
            "depth": (ROW, self.depths, _LENGTH),
        }

    def _attrs(self) -> dict[str, Any]:
        options, rotation = self.options, self.options.rotation
        sight = rotation if isinstance(rotation, str) else "by a matrix"
        return {
            "kernel": options.kernel,
            "line_of_sight": f"random, seed {options.seed}" if sight == RANDOM else sight,
            "particles": "the N-body twin's" if options.twin else "the run's own",
            "wind": "counted in Mstar" if options.wind else "not counted in Mstar",
        }


@dataclass(frozen=True)
class Stamps(HaloStatistic):
    """Float32 images over (row, u, v) around each halo, chosen as for `aperture_sum`.

    - `fields`, `kernel`, `weight`, `species`, `wind`: as in `maps`, and in its units.
    - `width`, `depth`: full lengths, in comoving Mpc/h or as multiples of a catalog length. The
      depth is by default the width.
    - `rotation`: the axis to look along; a matrix whose rows are the directions of u, v and the
      line of sight; or "random", which gives each halo its own from `seed`.
    - `twin`: show the N-body twin's particles at the same places, along the same directions.

    Reads the cells that can reach the stamps, and the box's smoothing radii, which are cached.
    """

    fields: str | Sequence[str]
    _: KW_ONLY
    width: Length = f"4 * {R200C}"
    depth: Length | None = None
    pixels: int = 64
    rotation: str | ArrayLike = "z"
    seed: int = 0
    twin: bool = False
    kernel: str = "sphere"
    weight: str | None = None
    species: str | None = None
    wind: bool = True

    def template(self, box: Box) -> xr.Dataset:
        check_weighting(self.fields, self.weight, self.species)
        return StampPlan(box, self, empty=True).table()

    def memory(self, box: Box) -> int:
        return StampPlan(box, self).bytes

    def inputs(self, box: Box) -> int:
        return StampPlan(box, self).channels.radii_bytes[0]

    def compute(self, box: Box) -> xr.Dataset:
        return StampPlan(box, self).table()


stamps = statistic(Stamps, id="stamps", version=1, needs=HALO_PRODUCTS, separable="fields")
