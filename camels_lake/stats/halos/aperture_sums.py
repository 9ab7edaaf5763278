"""The sum of any particle field around each halo, and the integrated Compton parameter."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
import xarray as xr

from camels_lake.box import Box, scan_bytes, split_product
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import check_choice, check_flags, check_unused
from camels_lake.results import statistic
from camels_lake.schema.fields import QUANTITIES, Units
from camels_lake.schema.products import ROW
from camels_lake.stats.halos.emission import Y_FACTOR, Y_PRODUCT
from camels_lake.stats.halos.samples import HALO_PRODUCTS, R200C, HaloSample, HaloStatistic, Length
from camels_lake.stats.halos.shells import Shells, condition_field
from camels_lake.stats.imaging.regions import AXES
from camels_lake.stats.species import (
    NOT_STAR_FORMING,
    StarForming,
    check_star_forming,
    check_summable,
    open_components,
)


@dataclass(frozen=True, kw_only=True)
class ApertureStatistic(HaloStatistic):
    """The base of the sums in a sphere or cylinder around each halo. A subclass adds `table`."""

    radius: Length = R200C
    depth: Length | None = None
    axis: str = "z"
    members: bool = False
    units: Units = "comoving"

    def table(self, box: Box, *, empty: bool) -> xr.Dataset:
        """Return the result, or with `empty` the same table without rows, reading no particles."""
        raise NotImplementedError

    def template(self, box: Box) -> xr.Dataset:
        """Return a table that has all its labels, and no rows."""
        return self.table(box, empty=True)

    def compute(self, box: Box) -> xr.Dataset:
        """Read the particles around the chosen halos, and return the table."""
        return self.table(box, empty=False)

    def _totals(
        self, box: Box, field: str, species: str, only: str | None, empty: bool
    ) -> xr.Dataset:
        """Return a table whose `total` is the sum of `field` in each halo's sphere or cylinder.

        The particles of `species` that meet the condition `only` count; for None, all do. Invalid
        options raise a UsageError. With `empty` the table has no rows, and no particles are read.
        """
        sample, depth = HaloSample(box, self, self.units, empty=empty), self.depth
        check_flags(vars(self), "members")
        check_choice("axis", self.axis, AXES)
        if depth is None:
            check_unused(self, "axis", "on a sphere, only with depth=")
        check_summable(field, species)
        radii = sample.lengths("radius", self.radius, 0.5)
        depths = None if depth is None else sample.lengths("depth", depth)
        one_bin = np.array([0.0, 1.0])
        shells = Shells(sample, sample.centers, radii, one_bin, AXES.index(self.axis), depths)
        total = np.zeros(len(sample))
        for particles in open_components(box, species):
            values = particles.field_product(field, units=sample.units)
            mask = None if only is None else condition_field(particles, only, sample.units)
            in_sphere, in_cylinder = ([values], []) if depth is None else ([], [values])
            sums = shells.sums(particles, in_sphere, in_cylinder, mask=mask, members=self.members)
            total += sums[0, :, 0]
        shape = "sphere" if depth is None else f"cylinder along {self.axis} of depth {depth}"
        attrs = {
            "species": species,
            "radius": self.radius,
            "aperture": shape,
            "particles": "the halo's own" if self.members else "all in the aperture",
            "only": only or "no condition",
        }
        label = {"long_name": f"sum of {field}", "units": values.attrs["units"]}
        return sample.table({"total": (ROW, total, label)}, {}, attrs)


def _summing_memory(box: Box, field: str, species: str, only: str | None) -> int:
    """Return the bytes that summing a field in apertures takes, with or without a condition."""
    columns = len(split_product(str(field))) + 2
    if only is not None:
        columns += 2
    return max(scan_bytes(particles, columns) for particles in open_components(box, species))


@fill_docstring
@dataclass(frozen=True)
class ApertureSum(ApertureStatistic):
    """Sum a particle field in a sphere or cylinder around each chosen halo.

    A particle counts wholly if its position is inside. Reads the Subfind catalog, and only the
    parts of the snapshot that the apertures touch.

    Parameters
    ----------
    {statistics.BOX}
    field
        The field to sum, or a product of fields such as ``"Masses*MetalFraction"``.
    species
        The particles to sum over: "gas", "dm", "stars", "bh", "wind" or "matter".
    {statistics.HALO_CHOICE}
    {statistics.APERTURE}
    units
        The units of the total, the lengths and both conditions: "comoving" (Msun/h and comoving
        Mpc/h) or "physical" (Msun and Mpc).
    only
        A condition that chooses the particles, such as ``"Temperature > 1e6"``. By default all
        count.

    Returns
    -------
    xarray.Dataset
        The float64 ``total`` over ``row``, in the field's units.
        {statistics.HALO_ROWS}

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="SB35_0", z=0).box()
    >>> hot = cl.stats.aperture_sum(box, only="Temperature > 1e6", top=3, by="Group_M_Crit200")
    >>> dict(hot.total.sizes), hot.total.units
    ({'row': 3}, 'Msun/h')
    """

    field: str = "Masses"
    species: str = "gas"
    _: KW_ONLY
    only: str | None = None

    def memory(self, box: Box) -> int:
        """Return the bytes of the particles that are read at once."""
        return _summing_memory(box, self.field, self.species, self.only)

    def table(self, box: Box, *, empty: bool) -> xr.Dataset:
        """Return the table of totals, or with `empty` the same table without rows."""
        return self._totals(box, self.field, self.species, self.only, empty)


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class ComptonY(ApertureStatistic):
    """Compute the integrated Compton parameter Y in a sphere or cylinder around each chosen halo.

    Y is sigma_T / (m_e c^2) times the sum of N_e k T over the gas cells, where N_e is a cell's
    number of free electrons at a hydrogen mass fraction of 0.76. Reads the Subfind catalog, and
    only the gas that the apertures touch.

    Parameters
    ----------
    {statistics.BOX}
    {statistics.HALO_CHOICE}
    {statistics.APERTURE}
    units
        The units of the lengths, of `where` and of the rows' mass and radius: "comoving" (Msun/h
        and comoving Mpc/h) or "physical" (Msun and Mpc). Y is the same in both.
    star_forming
        How to treat star-forming cells. With "excluded" and "neutral" they add nothing. "stored"
        uses their effective temperature and ionisation.

    Returns
    -------
    xarray.Dataset
        ``Y`` over ``row``, in physical Mpc^2, without factors of a or h.
        {statistics.HALO_ROWS}

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> table = lake.apply(cl.stats.compton_y, top=2, by="Group_M_Crit200")
    >>> dict(table.Y.sizes), table.Y.units, table.M200c.units
    ({'row': 8}, 'Mpc^2', 'Msun/h')
    """

    star_forming: StarForming = "excluded"

    def _cell_condition(self, box: Box) -> str | None:
        """The condition that a gas cell must meet in order to add to Y, if any."""
        check_star_forming(self.star_forming)
        uses_all_gas = self.star_forming == "stored" or not box.species("gas").marks_star_formation
        return None if uses_all_gas else NOT_STAR_FORMING

    def memory(self, box: Box) -> int:
        """Return the bytes of the gas that is read at once."""
        return _summing_memory(box, Y_PRODUCT, "gas", self._cell_condition(box))

    def table(self, box: Box, *, empty: bool) -> xr.Dataset:
        """Return the table of Y, or with `empty` the same table without rows."""
        table = self._totals(box, Y_PRODUCT, "gas", self._cell_condition(box), empty)
        mass, frame = QUANTITIES["mass"], box.header.frame
        factor = Y_FACTOR * mass.scale("physical", frame) / mass.scale(self.units, frame)
        treatment = {"star_forming": self.star_forming}
        attrs = {"long_name": "integrated Compton parameter Y", "units": "Mpc^2"} | treatment
        y = table.total.copy(data=table.total.values * factor).assign_attrs(attrs)
        return table.assign(Y=y).drop_vars("total").assign_attrs(treatment)


aperture_sum = statistic(ApertureSum, id="aperture_sum", version=1, needs=HALO_PRODUCTS)
compton_y = statistic(ComptonY, id="compton_y", version=1, needs=HALO_PRODUCTS)
