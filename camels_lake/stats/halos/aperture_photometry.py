"""Aperture photometry of the SZ effects around each halo, through a telescope's beam."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.box import Box
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, check_choice, check_flags, check_unused
from camels_lake.results import statistic
from camels_lake.schema.choices import as_list
from camels_lake.schema.halos import CATALOG_KINDS
from camels_lake.schema.maps import MAP_FIELDS
from camels_lake.schema.products import ROW
from camels_lake.stats.halos.beam_filters import aperture_filters
from camels_lake.stats.halos.filtered_cylinders import LONGEST_REACH, FilteredCylinders
from camels_lake.stats.halos.samples import HALO_PRODUCTS, HaloSample, HaloStatistic, Length
from camels_lake.stats.halos.stacking import KSZ, VELOCITY
from camels_lake.stats.halos.stamp_views import RANDOM, rotation_matrices
from camels_lake.stats.imaging import angles
from camels_lake.stats.imaging.channels import FieldChannels
from camels_lake.stats.imaging.regions import axes_of_sight
from camels_lake.stats.whole_box import check_whole_box

_SUMMED_MAPS = [name for name, field in MAP_FIELDS.items() if field.per is None]


@dataclass(frozen=True)
class PhotometryStatistic(HaloStatistic):
    """The options and needs that `aperture_photometry` and `sz_stack` share."""

    fields: str | Sequence[str] = (KSZ, "y", "tau")
    _: KW_ONLY
    radii: float | Sequence[float] = angles.DEFAULT_RADII
    compensated: bool = True
    beam: float = 1.6
    observed_z: float | None = None
    depth: Length | None = None
    rotation: str | Sequence[Sequence[float]] | np.ndarray = "z"
    seed: int = 0

    def result(self, plan: "PhotometryPlan") -> xr.Dataset:
        """Read the particles around the plan's halos, if it has any, and return the result."""
        raise NotImplementedError

    def template(self, box: Box) -> xr.Dataset:
        """Return the result for no halos, which has all its labels."""
        return self.result(PhotometryPlan(box, self, empty=True))

    def inputs(self, box: Box) -> int:
        """Open the fields that will be read, and return the bytes that are cached on the way: 0."""
        self.template(box)
        return 0

    def memory(self, box: Box) -> int:
        """Return the bytes of the particles that are read at once, and of the sums."""
        return PhotometryPlan(box, self).bytes_needed

    def compute(self, box: Box) -> xr.Dataset:
        """Read the particles along the chosen halos' lines of sight, and return the result."""
        return self.result(PhotometryPlan(box, self))


@fill_docstring
@dataclass(frozen=True)
class AperturePhotometry(PhotometryStatistic):
    """Measure the SZ effects of each chosen halo in apertures on the sky, through a Gaussian beam.

    Each particle is a point, weighted by the aperture convolved with the beam, out to five sigma
    beyond the largest ring. No image is made, so there are no pixels, edges or smoothing radii.
    Reads the Subfind catalog, and the parts of the snapshot that the lines of sight pass through.

    Parameters
    ----------
    {statistics.BOX}
    {statistics.PHOTOMETRY}

    Returns
    -------
    xarray.Dataset
        A variable over (row, theta) for each field, in its map's unit times arcmin^2. "kSZ" is
        negative for gas that moves away from the observer. Each row records its ``center``, line of
        ``sight`` and ``depth``, the comoving Mpc/h that an ``arcminute`` spans and, with "kSZ", the
        halo's ``velocity`` away from the observer in km/s.
        {statistics.HALO_ROWS}

    See Also
    --------
    cl.stats.sz_stack : The stack of each box, in bins of a field of its catalog.
    cl.ensemble.stack : Stacks such a table over all runs of a set.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="SB35_0", z=0).box()
    >>> table = cl.stats.aperture_photometry(box, top=3, by="Group_M_Crit200", observed_z=0.5)
    >>> dict(table.kSZ.sizes), table.y.units, table.velocity.units
    ({'row': 3, 'theta': 9}, 'arcmin^2', 'km/s')
    """

    def result(self, plan: "PhotometryPlan") -> xr.Dataset:
        """Read the particles around the plan's halos, and return the table."""
        sample = plan.sample
        variables = {
            name: ((ROW, angles.THETA), values, plan.field_attrs(name))
            for name, values in plan.measure(np.arange(len(sample))).items()
        }
        arcminute = {"long_name": "length that an arcminute spans", "units": "cMpc/h"}
        coords = angles.theta_coords(plan.radii) | sample.center_coords(sample.centers)
        coords |= {
            "sight": ((ROW, "xyz"), plan.sights, {"long_name": "direction away from the observer"}),
            "depth": (ROW, plan.depths, {"units": "cMpc/h"}),
            "arcminute": (ROW, np.full(len(sample), plan.arcminute), arcminute),
        }
        if KSZ in variables:
            label = {"long_name": "velocity away from the observer", "units": "km/s"}
            coords[VELOCITY] = ROW, plan.velocities(), label
        return sample.table(variables, coords, plan.attrs)


aperture_photometry = statistic(
    AperturePhotometry, id="aperture_photometry", version=1, needs=HALO_PRODUCTS
)


class PhotometryPlan:
    """The steps that measure one box's halos in apertures. Making it reads no particles."""

    def __init__(self, box: Box, options: PhotometryStatistic, *, empty: bool = False) -> None:
        """Check the options, choose the halos and their lines of sight, and open the fields.

        With `empty`, no halos are chosen.
        """
        self.options, rotation = options, options.rotation
        for name in as_list("fields", options.fields, str, "a name"):
            check_choice("field for aperture photometry", name, _SUMMED_MAPS)
        check_flags(vars(options), "compensated")
        if not (isinstance(rotation, str) and rotation == RANDOM):
            check_unused(options, "seed", f'without rotation="{RANDOM}"')
        if options.depth is None:
            advice = 'Pass where="is_target", and a depth= within its resolved region.'
            check_whole_box(box, "a line of sight through its whole box", advice)
        self.radii, beam = angles.checked_radii(options.radii), angles.checked_beam(options.beam)
        if 0 < beam * limits.BEAMS.most < self.radii[-1]:
            raise UsageError(
                f"A beam of {beam:g} arcminutes is under 1/{limits.BEAMS.most} of the largest "
                f"radius, {self.radii[-1]:g}. Check that both are in arcminutes, or pass beam=0."
            )
        self.arcminute = angles.arcminute_in(box, options.observed_z)
        filters = aperture_filters(tuple(self.radii.tolist()), beam, bool(options.compensated))
        self._filters = filters._replace(reach=filters.reach * self.arcminute)
        if self._filters.reach > LONGEST_REACH * box.size:
            raise UsageError(
                f"{box.label}: with its ring and the beam's wings, the largest aperture reaches "
                f"{filters.reach:.3g} arcminutes, or {self._filters.reach:.3g} cMpc/h, and would "
                f"meet itself in this box of {box.size:g}. It may reach "
                f"{LONGEST_REACH * box.size / self.arcminute:.3g} arcminutes. Use smaller radii, "
                "a smaller beam or a lower observed_z."
            )
        self.sample = sample = HaloSample(box, options, "comoving", empty=empty)
        self.depths = sample.lengths("depth", box.size if options.depth is None else options.depth)
        sights = rotation_matrices(sample, rotation, options.seed)[:, 2]
        self.sights = sights / np.linalg.norm(sights, axis=1, keepdims=True)
        self.channels = FieldChannels(
            box, options.fields, "cic", None, None, wind=True, axes=axes_of_sight(rotation)
        )

    def _cylinders(self, rows: np.ndarray | slice) -> FilteredCylinders:
        """Return the cylinders around some of the sample's halos."""
        centers, sights, depths = self.sample.centers[rows], self.sights[rows], self.depths[rows]
        return FilteredCylinders(self.sample.box_size, centers, sights, depths, self._filters)

    @property
    def bytes_needed(self) -> int:
        """The bytes of the particles that are read at once, and of the sums."""
        channels = sum(len(source.channels) for source in self.channels.sources.values())
        return self._cylinders(slice(None)).bytes_needed(channels) if len(self.sample) else 0

    def measure(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Read the particles around some of the sample's halos, and return each field by name.

        The values are over (halo, radius), and NaN for a halo whose depth is zero.
        """
        channels = self.channels
        results = {name: np.full((len(rows), len(self.radii)), np.nan) for name in channels.fields}
        has_depth = self.depths[rows] > 0
        if has_depth.any():
            cylinders = self._cylinders(rows[has_depth])
            sums = {name: cylinders.sums(source) for name, source in channels.sources.items()}
            sights = cylinders.sights[:, None]
            for name, values in results.items():
                values[has_depth] = channels.field_values(name, sums, self.arcminute**2, sights)
        return results

    def velocities(self) -> np.ndarray:
        """Read each halo's peculiar velocity away from the observer, in km/s."""
        sample = self.sample
        _, velocity_field = CATALOG_KINDS[sample.kind].motion_fields
        vectors = sample.box.catalog_columns(sample.kind).read(velocity_field, sample.ids)
        return (vectors * self.sights).sum(axis=1)

    def field_attrs(self, name: str) -> dict[str, Any]:
        """Return the long name, units and definition of a field's photometry."""
        return angles.photometry_attrs(self.channels.attrs(name, 2), self.options.compensated)

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes that record the beam, the observer and the line of sight."""
        options = self.options
        sight = options.rotation if isinstance(options.rotation, str) else "by a matrix"
        return angles.observer_attrs(options.observed_z) | {
            "beam_arcmin": options.beam,
            "line_of_sight": f"random, seed {options.seed}" if sight == RANDOM else sight,
            "depth": "the box's side" if options.depth is None else options.depth,
        }
