"""The sum of any particle field around each halo, and the integrated Compton parameter."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
import xarray as xr

from camels_lake.box import Box, Particles, scan_bytes, split_product
from camels_lake.errors import check_choice, check_flags
from camels_lake.results import statistic
from camels_lake.schema.fields import QUANTITIES, Units
from camels_lake.schema.products import ROW
from camels_lake.stats.clustering.weighted_particles import MASSIVE, members_of
from camels_lake.stats.halos.emission import Y_FACTOR, Y_PRODUCT
from camels_lake.stats.halos.samples import HALO_PRODUCTS, R200C, HaloSample, HaloStatistic, Length
from camels_lake.stats.halos.shells import Shells, condition
from camels_lake.stats.imaging.regions import AXES
from camels_lake.stats.species import NOT_FORMING, StarForming, check_star_forming


def parts_of(box: Box, species: str) -> list[Particles]:
    """The particle types of a species that hold matter or, if none does, one without rows."""
    check_choice("species", species, (*MASSIVE, "wind"))
    parts = [box.species(name) for name in members_of(species, wind=False)]
    return [part for part in parts if part.is_matter] or parts[:1]


@dataclass(frozen=True, kw_only=True)
class _InApertures(HaloStatistic):
    """A sum in a sphere or cylinder around each halo."""

    radius: Length = R200C
    depth: Length | None = None
    axis: str = "z"
    members: bool = False
    units: Units = "comoving"

    def table(self, box: Box, *, empty: bool) -> xr.Dataset:
        raise NotImplementedError

    def template(self, box: Box) -> xr.Dataset:
        return self.table(box, empty=True)

    def compute(self, box: Box) -> xr.Dataset:
        return self.table(box, empty=False)

    def _sum(self, box: Box, field: str, species: str, only: str | None, empty: bool) -> xr.Dataset:
        sample, depth = HaloSample(box, self, self.units, empty=empty), self.depth
        check_flags(vars(self), "members")
        check_choice("axis", self.axis, AXES)
        radii = sample.lengths("radius", self.radius, 0.5)
        depths = None if depth is None else sample.lengths("depth", depth)
        sight = AXES.index(self.axis)
        shells = Shells(sample, sample.centers, radii, np.array([0.0, 1.0]), sight, depths)
        total = np.zeros(len(sample))
        for particles in parts_of(box, species):
            values = particles.field_product(field, units=sample.units)
            kept = None if only is None else condition(particles, only, sample)
            fields = ([values], []) if depth is None else ([], [values])
            total += shells.sums(particles, *fields, kept=kept, members=self.members)[0, :, 0]
        shape = "sphere" if depth is None else f"cylinder along {self.axis} of depth {depth}"
        attrs = {"species": species, "radius": self.radius, "aperture": shape}
        attrs["particles"] = "the halo's own" if self.members else "all in the aperture"
        attrs["only"] = only or "no condition"
        about = {"long_name": f"sum of {field}", "units": values.attrs["units"]}
        return sample.table({"total": (ROW, total, about)}, {}, attrs)


def _bytes(box: Box, field: str, species: str, only: str | None) -> int:
    fields = len(split_product(str(field))) + 2 + 2 * (only is not None)
    return max(scan_bytes(particles, fields) for particles in parts_of(box, species))


@dataclass(frozen=True)
class ApertureSum(_InApertures):
    """A `row` for each chosen halo, with the float64 `total` of a field or a product of fields.

    - `where`, `top`, `by`, `kind`: as in `Lake.catalog`; or `catalog`, a result of that.
    - `radius`: a number or a multiple of a catalog length. All particles in that sphere count.
    - `depth`: makes it a cylinder of this full length along `axis`.
    - `only`: a condition on particles, such as "Temperature > 1e6". `members`: only its own.
    - `units`: "comoving" or "physical", for the total, the lengths and both conditions.

    Rows carry `id`, `M200c` and `R200c`. Reads the cells that the apertures touch.
    """

    field: str = "Masses"
    species: str = "gas"
    _: KW_ONLY
    only: str | None = None

    def memory(self, box: Box) -> int:
        return _bytes(box, self.field, self.species, self.only)

    def table(self, box: Box, *, empty: bool) -> xr.Dataset:
        return self._sum(box, self.field, self.species, self.only, empty)


@dataclass(frozen=True, kw_only=True)
class ComptonY(_InApertures):
    """A `row` for each chosen halo, with `Y` in physical Mpc^2, free of a and h in any `units`.

    Y is sigma_T / (m_e c^2) times the sum of N_e k T. Star-forming cells are left out, unless
    `star_forming` is "stored". The other options are those of `aperture_sum`. Reads the gas that
    the apertures touch.
    """

    star_forming: StarForming = "excluded"

    @property
    def _condition(self) -> str | None:
        check_star_forming(self.star_forming)
        return None if self.star_forming == "stored" else NOT_FORMING

    def memory(self, box: Box) -> int:
        return _bytes(box, Y_PRODUCT, "gas", self._condition)

    def table(self, box: Box, *, empty: bool) -> xr.Dataset:
        table, mass = self._sum(box, Y_PRODUCT, "gas", self._condition, empty), QUANTITIES["mass"]
        physical, chosen = (
            mass.scale(units, box.header.frame) for units in ("physical", self.units)
        )
        treatment = {"star_forming": self.star_forming}
        about = {"long_name": "integrated Compton parameter Y", "units": "Mpc^2"} | treatment
        y = table.total.copy(data=table.total.values * (Y_FACTOR * physical / chosen))
        return table.assign(Y=y.assign_attrs(about)).drop_vars("total").assign_attrs(treatment)


aperture_sum = statistic(ApertureSum, id="aperture_sum", version=1, needs=HALO_PRODUCTS)
compton_y = statistic(ComptonY, id="compton_y", version=1, needs=HALO_PRODUCTS)
