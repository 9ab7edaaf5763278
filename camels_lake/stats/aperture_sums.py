"""The sum of any particle field around each halo, and the integrated Compton parameter."""

from typing import Any

import numpy as np
import xarray as xr

from camels_lake.box.box import Box
from camels_lake.box.particles import Particles, factors_of
from camels_lake.box.visits import visiting_bytes
from camels_lake.errors import check_choice, check_flags
from camels_lake.results.statistic import statistic
from camels_lake.schema.fields import QUANTITIES, Units
from camels_lake.schema.products import ROW
from camels_lake.stats.clouds import MASSIVE, members_of
from camels_lake.stats.emission import Y_FACTOR, Y_PRODUCT
from camels_lake.stats.regions import AXES
from camels_lake.stats.samples import NEEDS, R200C, Length, Sample, settle_catalog
from camels_lake.stats.shells import Shells, condition
from camels_lake.stats.star_forming import NOT_FORMING, StarForming, check_star_forming


def parts_of(box: Box, species: str) -> list[Particles]:
    """The particle types of a species that hold matter or, if none does, one without rows."""
    check_choice("species", species, (*MASSIVE, "wind"))
    parts = [Particles(box.stored, name) for name in members_of(species, wind=False)]
    return [part for part in parts if part.is_matter] or parts[:1]


def _sum(box: Box, options: dict[str, Any], *, empty: bool = False) -> xr.Dataset:
    sample, field, only, depth = (
        Sample(box, options, empty=empty),
        *(options[word] for word in ("field", "only", "depth")),
    )
    check_flags(options, "members")
    check_choice("axis", options["axis"], AXES)
    radii = sample.lengths("radius", options["radius"], 0.5)
    depths = None if depth is None else sample.lengths("depth", depth)
    sight = AXES.index(options["axis"])
    shells = Shells(sample, sample.centers, radii, np.array([0.0, 1.0]), sight, depths)
    total = np.zeros(len(sample))
    for particles in parts_of(box, options["species"]):
        values = particles.product(field, units=sample.units)
        kept = None if only is None else condition(particles, only, sample)
        fields = ([values], []) if depth is None else ([], [values])
        total += shells.sums(particles, *fields, kept=kept, members=options["members"])[0, :, 0]
    shape = "sphere" if depth is None else f"cylinder along {options['axis']} of depth {depth}"
    attrs = {"species": options["species"], "radius": options["radius"], "aperture": shape}
    attrs["particles"] = "the halo's own" if options["members"] else "all in the aperture"
    attrs["only"] = only or "no condition"
    about = {"long_name": f"sum of {field}", "units": values.attrs["units"]}
    return sample.table({"total": (ROW, total, about)}, {}, attrs)


def _bytes(box: Box, species: str, field: str, only: str | None, **_: Any) -> int:
    fields = len(factors_of(str(field))) + 2 + 2 * (only is not None)
    return max(visiting_bytes(particles, fields) for particles in parts_of(box, species))


@statistic(
    version=1,
    needs=NEEDS,
    settle=settle_catalog,
    template=lambda box, **options: _sum(box, options, empty=True),
    memory=_bytes,
)
def aperture_sum(
    box: Box,
    field: str = "Masses",
    species: str = "gas",
    *,
    where: str | None = None,
    top: int | None = None,
    by: str | None = None,
    kind: str | None = None,
    catalog: xr.Dataset | None = None,
    radius: Length = R200C,
    depth: Length | None = None,
    axis: str = "z",
    only: str | None = None,
    members: bool = False,
    units: Units = "comoving",
) -> xr.Dataset:
    """A `row` for each chosen halo, with the float64 `total` of a field or a product of fields.

    - `where`, `top`, `by`, `kind`: as in `Lake.catalog`; or `catalog`, a result of that.
    - `radius`: a number or a multiple of a catalog length. All particles in that sphere count.
    - `depth`: makes it a cylinder of this full length along `axis`.
    - `only`: a condition on particles, such as "Temperature > 1e6". `members`: only its own.
    - `units`: "comoving" or "physical", for the total, the lengths and both conditions.

    Rows carry `id`, `M200c` and `R200c`. Reads the cells that the apertures touch.
    """
    return _sum(box, locals())


def _of_electrons(star_forming: str, **options: Any) -> dict[str, Any]:
    check_star_forming(star_forming)
    only = None if star_forming == "stored" else NOT_FORMING
    return options | {"field": Y_PRODUCT, "species": "gas", "only": only}


def _y(box: Box, *, empty: bool = False, **options: Any) -> xr.Dataset:
    table, frame = (
        _sum(box, _of_electrons(**options), empty=empty),
        box.stored.manifest.header.frame,
    )
    physical, chosen = (QUANTITIES["mass"].scale(u, frame) for u in ("physical", options["units"]))
    treatment = {"star_forming": options["star_forming"]}
    about = {"long_name": "integrated Compton parameter Y", "units": "Mpc^2"} | treatment
    y = table.total.copy(data=table.total.values * (Y_FACTOR * physical / chosen))
    return table.assign(Y=y.assign_attrs(about)).drop_vars("total").assign_attrs(treatment)


@statistic(
    version=1,
    needs=NEEDS,
    settle=settle_catalog,
    template=lambda box, **options: _y(box, empty=True, **options),
    memory=lambda box, **options: _bytes(box, **_of_electrons(**options)),
)
def compton_y(
    box: Box,
    *,
    where: str | None = None,
    top: int | None = None,
    by: str | None = None,
    kind: str | None = None,
    catalog: xr.Dataset | None = None,
    radius: Length = R200C,
    depth: Length | None = None,
    axis: str = "z",
    star_forming: StarForming = "excluded",
    members: bool = False,
    units: Units = "comoving",
) -> xr.Dataset:
    """A `row` for each chosen halo, with `Y` in physical Mpc^2, free of a and h in any `units`.

    Y is sigma_T / (m_e c^2) times the sum of N_e k T. Star-forming cells are left out, unless
    `star_forming` is "stored". The other options are those of `aperture_sum`. Reads the gas that
    the apertures touch.
    """
    return _y(**locals())
