"""How much coarse matter lies around the halos of a zoom, and how near it comes."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from camels_lake.box import AperturePiece, ApertureScan, Box, Particles, scan_bytes
from camels_lake.docstrings import fill_docstring
from camels_lake.results import statistic
from camels_lake.schema.fields import Units
from camels_lake.schema.products import ROW
from camels_lake.schema.zooms import COARSE_TYPE
from camels_lake.stats.halos.samples import HALO_PRODUCTS, R200C, HaloSample, HaloStatistic, Length
from camels_lake.stats.halos.shells import Shells
from camels_lake.stats.species import open_components

# The radii, as fractions of the box's side, within which coarse particles are sought in turn.
_SEARCH_RADII = 1 / 128, 1 / 32, 1 / 8, 1 / 2


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class Contamination(HaloStatistic):
    """Measure the coarse matter around each chosen halo of a zoom.

    The catalogs' column ``contamination`` counts a halo's own members. This counts all particles
    around it, and so tells how far out a profile or stamp can be trusted. Reads the Subfind
    catalog, and the positions and masses near the halos.

    Parameters
    ----------
    {statistics.BOX}
    {statistics.HALO_CHOICE}
    radius
        The radius of the sphere for ``coarse_fraction``, at most half the box: a number (in
        comoving Mpc/h by default), or a multiple of a length of the catalog.
    units
        The units of the lengths, of `where` and of the rows' mass: "comoving" (Msun/h and comoving
        Mpc/h) or "physical" (Msun and Mpc).

    Returns
    -------
    xarray.Dataset
        Two variables over ``row``. ``coarse_fraction`` is the share of all mass in the sphere that
        is coarse matter, and NaN if the sphere is empty. ``clean_radius`` is the distance from the
        halo's position to the nearest coarse particle, and infinite if there is none within half
        the box, as in a box that is not a zoom.
        {statistics.HALO_ROWS}

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="SB35_0", z=0).box()
    >>> table = cl.stats.contamination(box, top=2, by="Group_M_Crit200")
    >>> table.coarse_fraction.values, table.clean_radius.units
    (array([0., 0.]), 'cMpc/h')
    """

    radius: Length = R200C
    units: Units = "comoving"

    def template(self, box: Box) -> xr.Dataset:
        """Return a table that has all its labels, and no rows."""
        return self._table(HaloSample(box, self, self.units, empty=True))

    def memory(self, box: Box) -> int:
        """Return the bytes of the particles that are read at once."""
        return max(scan_bytes(particles, 3) for particles in open_components(box, "matter"))

    def compute(self, box: Box) -> xr.Dataset:
        """Read the particles around the chosen halos, and return the table."""
        return self._table(HaloSample(box, self, self.units))

    def _table(self, sample: HaloSample) -> xr.Dataset:
        """Return the labelled table of a sample's halos."""
        radii = sample.lengths("radius", self.radius, 0.5)
        spheres = Shells(sample, sample.centers, radii, np.array([0.0, 1.0]))
        coarse, total = np.zeros((2, len(sample)))
        nearest = np.full(len(sample), np.inf)
        for particles in open_components(sample.box, "matter"):
            mass = spheres.sums(particles, [particles.field("Masses", self.units)])[0, :, 0]
            total += mass
            if particles.particle_type == COARSE_TYPE and sample.box.is_zoom:
                coarse, nearest = mass, _nearest_distances(sample, particles)
        fraction = coarse / np.where(total > 0, total, np.nan)
        fraction_attrs = {"long_name": "share of coarse matter in the sphere", "units": "1"}
        radius_attrs = {"long_name": "distance to coarse matter", "units": sample.length_unit}
        variables = {
            "coarse_fraction": (ROW, fraction, fraction_attrs),
            "clean_radius": (ROW, nearest, radius_attrs),
        }
        return sample.table(variables, {}, {"radius": self.radius})


contamination = statistic(Contamination, id="contamination", version=1, needs=HALO_PRODUCTS)


def _nearest_distances(sample: HaloSample, particles: Particles) -> np.ndarray:
    """Return the distance from each halo to the nearest particle, or infinity past half the box."""

    def least_distance(piece: AperturePiece) -> float:
        """Return the distance from a halo to the nearest of some particles."""
        assert piece.offsets is not None
        return float(np.sqrt(np.einsum("ij,ij->i", piece.offsets, piece.offsets).min()))

    nearest = np.full(len(sample), np.inf)
    for fraction in _SEARCH_RADII:
        if not len(pending := np.flatnonzero(np.isinf(nearest))):
            break
        spheres = sample.box.apertures(
            center=sample.centers[pending], radius=fraction * sample.box_size, units=sample.units
        )
        for number, distance in ApertureScan(particles, spheres).map(least_distance):
            nearest[pending[number]] = min(nearest[pending[number]], distance)
    return nearest
