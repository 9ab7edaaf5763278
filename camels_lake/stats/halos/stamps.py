"""Stamps: an image of any map field around each of many halos."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.box import Box, scan_bytes
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import check_choice, check_flags, check_unused
from camels_lake.kernels.imaging.disc_vectors import SPARE_PIXELS
from camels_lake.kernels.imaging.project import MAP_KERNELS
from camels_lake.results import statistic
from camels_lake.runtime.threads import cores
from camels_lake.schema.products import ROW
from camels_lake.stats.halos.samples import HALO_PRODUCTS, R200C, HaloSample, HaloStatistic, Length
from camels_lake.stats.halos.stamp_views import (
    RANDOM,
    SPIN_OPTIONS,
    SPIN_RADIUS,
    SPIN_SPECIES,
    Orientation,
    StampViews,
)
from camels_lake.stats.imaging.channels import FieldChannels, check_weighting
from camels_lake.stats.imaging.regions import (
    INTEGRATED_KERNELS,
    axes_of_sight,
    check_pixel_size,
    largest_usual_radius,
)

_LENGTH_ATTRS = {"units": "cMpc/h"}


@fill_docstring
@dataclass(frozen=True)
class Stamps(HaloStatistic):
    """Project particle fields onto an image around each chosen halo, along any direction.

    A stamp is a map of one slab. A particle counts if its centre lies within the depth, even if
    only its edge reaches in from the side. Reads the Subfind catalog, and only the parts of the
    snapshot that can reach the stamps. Except with the kernel "cic", it also needs smoothing radii:
    the box's cached ones if it has them, and otherwise they are computed and cached.

    Parameters
    ----------
    {statistics.BOX}
    {statistics.MAP_FIELDS}
    {statistics.HALO_CHOICE}
    width
        The full side of a stamp, at most that of the box: a number of comoving Mpc/h, or a multiple
        of a length of the catalog.
    depth
        The full length along the line of sight, given like `width`. The default is the width.
    pixels
        The number of pixels along each side.
    rotation
        The orientation: an axis to look along ("x", "y" or "z", with the image axes of maps); a
        3 x 3 matrix whose rows are the directions of u, v and the line of sight; "random", which
        gives each halo its own; or "face-on" or "edge-on", which put each halo's angular momentum
        along the line of sight or along v. The components of vector fields stay along the box's
        axes.
    spin_species
        The particles whose angular momentum orients a face-on or edge-on stamp: "stars", "gas",
        "dm", "bh" or "matter". It is taken about their own centre of mass and mean velocity. A
        halo without any, as with fewer than two particles, gets NaN. The coordinate
        ``spin_particles`` counts them.
    spin_radius
        The radius around the halo's position within which those particles count, given like
        `width`. The default is twice the stellar half-mass radius of the subhalo, or of a halo's
        central.
    seed
        The seed of random rotations. A halo's rotation depends only on this, its run, its snapshot
        and its ID.
    twin
        Whether to show the particles of the N-body twin, at the same positions and in the same
        orientations.
    {statistics.MAP_KERNEL}
    {statistics.WEIGHTING}

    Returns
    -------
    xarray.Dataset
        A float32 variable over (row, u, v) for each field, in the units of `cl.stats.maps`. ``u``
        and ``v`` run from the centre, in comoving Mpc/h if `width` is a number and otherwise in
        widths. Each row records its ``center``, ``rotation``, ``width`` and ``depth``.
        {statistics.HALO_ROWS}

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="SB35_0", z=0).box()
    >>> halos = {"top": 2, "by": "Group_M_Crit200"}
    >>> stamps = cl.stats.stamps(box, "Mgas", width=4, pixels=16, kernel="cic", **halos)
    >>> dict(stamps.Mgas.sizes), stamps.Mgas.units
    ({'row': 2, 'u': 16, 'v': 16}, '(Msun/h)/(cMpc/h)^2')
    """

    fields: str | Sequence[str]
    _: KW_ONLY
    width: Length = f"4 * {R200C}"
    depth: Length | None = None
    pixels: int = 64
    rotation: str | Sequence[Sequence[float]] | np.ndarray = "z"
    spin_species: str = SPIN_SPECIES
    spin_radius: Length = SPIN_RADIUS
    seed: int = 0
    twin: bool = False
    kernel: str = "sphere"
    weight: str | None = None
    species: str | None = None
    wind: bool = True

    def template(self, box: Box) -> xr.Dataset:
        """Return a table that has all its labels, and no rows."""
        check_weighting(self.fields, self.weight, self.species)
        return StampPlan(box, self, empty=True).table()

    def reads_twin(self) -> bool:
        """Return whether the particles are the twin's."""
        return self.twin

    def memory(self, box: Box) -> int:
        """Return the bytes needed to find the smoothing radii or, later, to make the stamps."""
        return StampPlan(box, self).bytes_needed

    def inputs(self, box: Box) -> int:
        """Open the fields that will be read, and return the bytes of radii that will be cached."""
        return StampPlan(box, self).channels.radii_bytes

    def compute(self, box: Box) -> xr.Dataset:
        """Read the particles around the chosen halos, and return the table of stamps."""
        return StampPlan(box, self).table()


stamps = statistic(
    Stamps,
    id="stamps",
    version=1,
    needs=HALO_PRODUCTS,
    separable="fields",
    added_options=SPIN_OPTIONS,
)


class StampPlan:
    """The steps that compute one box's images around halos. Making it reads no particles."""

    def __init__(self, box: Box, options: Stamps, *, empty: bool = False) -> None:
        """Check the options, choose the halos, and find each stamp's width and depth.

        The fields are opened in the box or, with `twin`, in its N-body twin. With `empty`, no halos
        are chosen.
        """
        self.options, self.pixels = options, options.pixels
        limits.STAMP_PIXELS.check("pixels", self.pixels)
        check_choice("kernel", options.kernel, MAP_KERNELS)
        check_flags(vars(options), "wind twin")
        if not (isinstance(options.rotation, str) and options.rotation == RANDOM):
            check_unused(options, "seed", f'without rotation="{RANDOM}"')
        self.sample = sample = HaloSample(box, options, "comoving", empty=empty)
        self.orientation = Orientation(sample, options)
        depth = options.width if options.depth is None else options.depth
        self.widths = sample.lengths("width", options.width)
        self.depths = sample.lengths("depth", depth)
        if options.kernel in INTEGRATED_KERNELS and not isinstance(options.width, str):
            check_pixel_size(box, options.width / self.pixels, limits.PIXEL_ZOOM)
        particle_box = box.nbody if options.twin else box
        weighting = options.weight, options.species, options.wind
        self.channels = FieldChannels(
            particle_box,
            options.fields,
            options.kernel,
            *weighting,
            axes=axes_of_sight(options.rotation),
        )

    @property
    def bytes_needed(self) -> int:
        """The bytes needed to find the smoothing radii or, later, to make the stamps."""
        channels, halos = self.channels, len(self.sample)
        if not halos:
            return 0
        sources = channels.sources.values()
        image = 8 * (int(self.pixels) + 1) ** 2
        results = halos * image * (sum(s.channel_count for s in sources) + len(channels.fields))
        # Each layer of the box that is being scanned returns an image for each stamp that it cuts.
        extents = np.maximum(self.widths, self.depths)
        per_layer = min(halos, 1 + int(2 * extents.sum() / self.sample.box_size))
        # Each thread also has the sums of one stamp, with its spare cells and coarse levels.
        per_channel = cores() * (2 * per_layer * image + 2 * 8 * (self.pixels + SPARE_PIXELS) ** 2)
        scans = (
            scan_bytes(s.particles, 2 * s.channel_count + 2) + per_channel * s.channel_count
            for s in sources
        )
        projecting = channels.radii_bytes + results + max(scans, default=0)
        return max(projecting, channels.radii_search_bytes, self.orientation.bytes_needed)

    def table(self) -> xr.Dataset:
        """Read the particles around the sample's halos, and return the labelled stamps."""
        rotations, spin_coords = self.orientation.measure()
        variables = {
            name: ((ROW, "u", "v"), images, self.channels.attrs(name, 2))
            for name, images in self._images(rotations).items()
        }
        return self.sample.table(variables, self._coords(rotations) | spin_coords, self._attrs())

    def _images(self, rotations: np.ndarray) -> dict[str, np.ndarray]:
        """Read and project the particles, and return each field's float32 images, by name.

        They are over (halo, u, v), and NaN for a halo whose width or depth is zero, or that has no
        orientation. Any smoothing radii are loaded or computed first.
        """
        sample, channels = self.sample, self.channels
        shape = len(sample), self.pixels, self.pixels
        images = {name: np.full(shape, np.nan, np.float32) for name in channels.fields}
        rows = np.flatnonzero((self.widths > 0) & (self.depths > 0) & ~np.isnan(rotations[:, 0, 0]))
        if not len(rows):
            return images
        geometry = (array[rows] for array in (sample.centers, rotations, self.widths, self.depths))
        largest_radius = largest_usual_radius(channels.box)
        settings = int(self.pixels), self.options.kernel, largest_radius
        views = StampViews(*settings, *geometry, is_zoom=channels.box.is_zoom)
        channels.load_radii_near(views.regions_needing_radii(channels.box))
        sums = {name: views.project(source) for name, source in channels.sources.items()}
        for view, row in enumerate(rows):
            view_sums = {name: array[view] for name, array in sums.items()}
            pixel_area = (self.widths[row] / self.pixels) ** 2
            for name, image in images.items():
                image[row] = channels.field_values(name, view_sums, pixel_area, rotations[row, 2])
        return images

    def _coords(self, rotations: np.ndarray) -> dict[str, Any]:
        """Return the coordinates `u` and `v`, and those that record each stamp's geometry."""
        offsets, width = (np.arange(self.pixels) + 0.5) / self.pixels - 0.5, self.options.width
        if isinstance(width, str):  # it differs between halos, so it becomes the unit
            units = width.replace(R200C, "R200c")
        else:
            offsets, units = offsets * width, "cMpc/h"
        coords = self.sample.center_coords(self.sample.centers)
        for dim in "uv":
            coords[dim] = dim, offsets, {"long_name": f"{dim}, from the centre", "units": units}
        return coords | {
            "direction": ["u", "v", "sight"],
            "rotation": ((ROW, "direction", "xyz"), rotations, {"long_name": "unit vectors"}),
            "width": (ROW, self.widths, _LENGTH_ATTRS),
            "depth": (ROW, self.depths, _LENGTH_ATTRS),
        }

    def _attrs(self) -> dict[str, Any]:
        """Return the attributes that record the kernel, the orientation and the particles shown."""
        options, rotation = self.options, self.options.rotation
        sight = rotation if isinstance(rotation, str) else "by a matrix"
        return {
            "kernel": options.kernel,
            "line_of_sight": f"random, seed {options.seed}" if sight == RANDOM else sight,
            "particles": "the N-body twin's" if options.twin else "the run's own",
            "wind": "counted in Mstar" if options.wind else "not counted in Mstar",
        }
