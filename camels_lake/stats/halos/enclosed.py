"""The masses and the baryon fraction within radii of halos, and the closure radius."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.box import Box, ParticleField, Particles, scan_bytes
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import (
    MissingDataError,
    UsageError,
    check_choice,
    check_units,
    is_number,
    short_repr,
)
from camels_lake.results import statistic
from camels_lake.schema.choices import as_list
from camels_lake.schema.fields import PARTICLE_TYPES, QUANTITIES, SPECIES, Units
from camels_lake.schema.products import ROW
from camels_lake.stats.bins import checked_increasing, one_or_several
from camels_lake.stats.halos.samples import HALO_PRODUCTS, R200C, HaloSample, HaloStatistic, Length
from camels_lake.stats.halos.shells import Shells, masked

# The names by which `Box.species` opens the parts of each species. No particle is in two parts of
# one species, and stars and winds share a particle type.
_BARYON_TYPES = [SPECIES["gas"], SPECIES["stars"], SPECIES["bh"]]
_PARTS = {
    "gas": [SPECIES["gas"]],
    "stars": ["stars"],
    "wind": ["wind"],
    "bh": [SPECIES["bh"]],
    "dm": [SPECIES["dm"]],
    "baryons": _BARYON_TYPES,
    "matter": list(PARTICLE_TYPES),
}
_LONG_NAMES = {"stars": "stellar", "bh": "black-hole", "dm": "dark-matter", "baryons": "baryonic"}
_DEFAULT_SPECIES = "gas", "stars", "bh", "dm", "baryons", "matter"

# The closure radius is sought at radii of 10^(step / _STEPS_PER_DEX) times the scale. The first
# search covers the steps up to 6.3 times the scale, within which most groups close. Halos that are
# still open get spheres twice as wide, again and again.
_STEPS_PER_DEX = 50
_FIRST_STEP, _FIRST_STOP, _LATER_STEPS = -50, 40, 15


class _MassCounter:
    """The masses of some species in spheres, for which each particle type is read once."""

    def __init__(self, sample: HaloSample, species: Sequence[str]) -> None:
        """Open the masses of the species' particles, but read none."""
        self._species = species
        parts = dict.fromkeys(part for name in species for part in _PARTS[name])
        opened = {part: sample.box.species(part) for part in parts}
        self._types: dict[str, tuple[Particles, dict[str, ParticleField]]] = {}
        for part, particles in opened.items():
            if particles.is_matter:
                kind = particles.particle_type
                whole, masses = self._types.setdefault(kind, (sample.box.species(kind), {}))
                masses[part] = masked(whole.field("Masses", sample.units), particles.species_mask)

    def bytes_needed(self, halos: int, radii: int) -> int:
        """Return the bytes of the particles that are read at once, and of the sums."""
        scans = (scan_bytes(whole, len(masses) + 1) for whole, masses in self._types.values())
        return max(scans, default=0) + 8 * (2 * len(_PARTS) + 6) * halos * (radii + 1)

    def within(self, shells: Shells) -> dict[str, np.ndarray]:
        """Read the particles, and return each species' mass within each shell's outer edge."""
        of_part: dict[str, np.ndarray] = {}
        for whole, masses in self._types.values():
            sums = shells.sums(whole, list(masses.values()))
            of_part |= zip(masses, sums.cumsum(axis=-1), strict=True)
        nothing = np.where(shells.volumes > 0, 0.0, np.nan)
        return {
            name: sum((of_part[part] for part in _PARTS[name] if part in of_part), nothing)
            for name in self._species
        }


def _baryon_share(masses: dict[str, np.ndarray]) -> np.ndarray:
    """Return the mass of "baryons" over that of "matter", which is NaN in an empty sphere."""
    return masses["baryons"] / np.where(masses["matter"] > 0, masses["matter"], np.nan)


def _cosmic_fraction(box: Box) -> float:
    """Return the run's OmegaBaryon / Omega0, which is NaN for an N-body run or if unknown."""
    return np.nan if box.is_nbody else box.cosmology("OmegaBaryon") / box.cosmology("Omega0")


@fill_docstring
@dataclass(frozen=True)
class EnclosedMasses(HaloStatistic):
    """Compute the mass of several species, and the baryon fraction, within radii of each halo.

    The spheres are centred on the catalog's position, and all particles in them count, whether or
    not they belong to the halo. Reads the Subfind catalog, and once the positions and masses that
    the largest spheres touch.

    Parameters
    ----------
    {statistics.BOX}
    species
        One name or several, of "gas", "stars", "wind", "bh", "dm", "baryons" and "matter". The
        default is all but "wind". Baryons are gas, stars, winds and black holes.
    {statistics.HALO_CHOICE}
    radii
        One radius, or several in rising order, in units of `scale`. They are at most half the box.
    scale
        The unit of radius: a multiple of a length of the catalog, or a number. With 1, radii are in
        the length unit of `units`.
    units
        The units of the masses, the lengths and `where`: "comoving" (Msun/h and comoving Mpc/h) or
        "physical" (Msun and Mpc).

    Returns
    -------
    xarray.Dataset
        A mass over (row, r) for each species. With both "baryons" and "matter", it also has their
        ratio ``baryon_fraction``, and ``baryon_fraction_over_cosmic``, which is that over the run's
        OmegaBaryon / Omega0.
        {statistics.HALO_ROWS}

    See Also
    --------
    cl.stats.closure_radius : The radius at which the baryon fraction reaches the cosmic one.
    cl.stats.baryon_fraction : The fraction among the members of FoF groups, from catalogs alone.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="SB35_0", z=0).box()
    >>> table = cl.stats.enclosed_masses(box, radii=[0.5, 1], top=3, by="Group_M_Crit200")
    >>> dict(table.baryon_fraction.sizes), table.gas.units
    ({'row': 3, 'r': 2}, 'Msun/h')
    """

    species: str | Sequence[str] = _DEFAULT_SPECIES
    _: KW_ONLY
    radii: float | Sequence[float] | np.ndarray = 1.0
    scale: Length = R200C
    units: Units = "comoving"

    def __post_init__(self) -> None:
        """Raise a UsageError for unknown species, or for radii that are not positive and rising."""
        for name in self._names:
            check_choice("species", name, _PARTS)
        if self._radii[0] <= 0:
            raise UsageError(f"radii= are positive, not {short_repr(self.radii)}.")

    @property
    def _names(self) -> list[str]:
        """The names of the species, each once."""
        return list(dict.fromkeys(as_list("species", self.species, str, "a name")))

    @property
    def _radii(self) -> np.ndarray:
        """The option `radii` as an array."""
        return checked_increasing("radii=", one_or_several(self.radii), 1, limits.BINS.most)

    def template(self, box: Box) -> xr.Dataset:
        """Return a table that has all its labels, and no rows."""
        return self._table(HaloSample(box, self, self.units, empty=True))

    def memory(self, box: Box) -> int:
        """Return the bytes of the particles that are read at once, and of the sums."""
        sample = HaloSample(box, self, self.units)
        return _MassCounter(sample, self._names).bytes_needed(len(sample), len(self._radii))

    def compute(self, box: Box) -> xr.Dataset:
        """Read the particles around the chosen halos, and return the table of masses."""
        return self._table(HaloSample(box, self, self.units))

    def _table(self, sample: HaloSample) -> xr.Dataset:
        """Return the labelled masses around the halos of a sample."""
        radii, radius_unit = self._radii, sample.radius_unit(self.scale)
        check_units("radii", self.radii, radius_unit)
        scales = sample.lengths("scale", self.scale, 0.5 / radii[-1])
        shells = Shells(sample, sample.centers, scales, np.append(0, radii))
        masses = _MassCounter(sample, self._names).within(shells)
        unit = QUANTITIES["mass"].label(self.units, sample.box.header.frame)
        columns = {
            name: (values, f"enclosed {_LONG_NAMES.get(name, name)} mass", unit)
            for name, values in masses.items()
        }
        if {"baryons", "matter"} <= masses.keys():
            share, label = _baryon_share(masses), "enclosed baryon fraction"
            over_cosmic = share / _cosmic_fraction(sample.box)
            columns["baryon_fraction"] = share, label, "1"
            columns["baryon_fraction_over_cosmic"] = over_cosmic, f"{label} over the cosmic", "1"
        variables = {
            name: ((ROW, "r"), values, {"long_name": long_name, "units": units})
            for name, (values, long_name, units) in columns.items()
        }
        label_of_r = {"long_name": "radius", "units": radius_unit, "scale": "log"}
        return sample.table(variables, {"r": ("r", radii, label_of_r)}, {})


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class ClosureRadius(HaloStatistic):
    """Find the radius within which each chosen halo has the cosmic baryon fraction.

    It is where the enclosed baryon fraction rises to within `tolerance` of the run's
    OmegaBaryon / Omega0 (Ayromlou et al. 2023). A halo that falls short at `scale` gets the first
    such radius outside it, and any other the last one inside, so the baryons of the central galaxy
    do not count as closure. The fraction is measured about the catalog's position at 50 radii a
    decade, from 0.1 `scale`, and interpolated. Reads the Subfind catalog, and the positions and
    masses of all matter as far out as each halo needs.

    Parameters
    ----------
    {statistics.BOX}
    {statistics.HALO_CHOICE}
    tolerance
        The share of the cosmic fraction that may be missing, from 0 to below 1.
    scale
        The radius from which the search starts: a multiple of a length of the catalog, or a number.
    max_radius
        The largest closure radius to look for, given like `scale`. The default is half the box.
    units
        The units of the result, the lengths and `where`: "comoving" (Msun/h and comoving Mpc/h) or
        "physical" (Msun and Mpc).

    Returns
    -------
    xarray.Dataset
        ``closure_radius`` over ``row``. It is NaN in an N-body run, and for a halo that does not
        close within `max_radius`. It is 0.1 `scale` for one that falls short nowhere between that
        and `scale`.
        {statistics.HALO_ROWS}

    See Also
    --------
    cl.stats.enclosed_masses : The baryon fraction within any radii.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="SB35_0", z=0).box()
    >>> table = cl.stats.closure_radius(box, top=3, by="Group_M_Crit200")
    >>> (table.closure_radius / table.R200c).shape, table.closure_radius.units
    ((3,), 'cMpc/h')
    """

    tolerance: float = 0.05
    scale: Length = R200C
    max_radius: Length | None = None
    units: Units = "comoving"

    def __post_init__(self) -> None:
        """Raise a UsageError for a tolerance that is not a fraction."""
        if not (is_number(self.tolerance) and 0 <= self.tolerance < 1):
            raise UsageError(
                "tolerance= is a fraction from 0 to below 1, such as 0.05, not "
                f"{short_repr(self.tolerance)}."
            )

    def template(self, box: Box) -> xr.Dataset:
        """Return a table that has all its labels, and no rows."""
        return self._table(HaloSample(box, self, self.units, empty=True))

    def memory(self, box: Box) -> int:
        """Return the bytes of the particles that are read at once, and of the sums."""
        sample = HaloSample(box, self, self.units)
        counter = _MassCounter(sample, ["baryons", "matter"])
        return counter.bytes_needed(len(sample), _FIRST_STOP - _FIRST_STEP + 1)

    def compute(self, box: Box) -> xr.Dataset:
        """Read the particles around the chosen halos, and return the table of radii."""
        if not _cosmic_fraction(box) > 0 and not box.is_nbody:
            raise MissingDataError(
                f"No header or table of {box.label} states its OmegaBaryon, which the closure "
                "radius needs. Ingest it again with its table of parameters."
            )
        return self._table(HaloSample(box, self, self.units))

    def _table(self, sample: HaloSample) -> xr.Dataset:
        """Return the labelled closure radii of a sample's halos."""
        label = {"long_name": "closure radius", "units": sample.length_unit}
        limit = "half the box" if self.max_radius is None else self.max_radius
        attrs = {"tolerance": self.tolerance, "max_radius": limit}
        return sample.table({"closure_radius": (ROW, self._search(sample), label)}, {}, attrs)

    def _search(self, sample: HaloSample) -> np.ndarray:
        """Return each halo's closure radius, widening the spheres of those that are still open."""
        scales = sample.lengths("scale", self.scale, 0.5)
        max_radius = sample.box_size / 2 if self.max_radius is None else self.max_radius
        largest = sample.lengths("max_radius", max_radius, 0.5)
        # The fraction at the scale decides which crossing counts, so it is measured in any case.
        reach = np.maximum(largest, scales)
        counter = _MassCounter(sample, ["baryons", "matter"])
        wanted = (1 - self.tolerance) * _cosmic_fraction(sample.box)
        found, is_open = np.full(len(sample), np.nan), (scales > 0) & (not sample.box.is_nbody)
        first, stop = _FIRST_STEP, _FIRST_STOP
        while is_open.any():
            steps = np.arange(first, stop + 1)
            edges = np.append(0, 10 ** (steps / _STEPS_PER_DEX))
            shells = Shells(sample, sample.centers, scales * is_open, edges, reach=reach)
            excess = _baryon_share(counter.within(shells)) - wanted
            radii = np.minimum(np.outer(scales, edges[1:]), reach[:, None])
            found[is_open] = _crossings(radii[is_open], excess[is_open], max(0, -first))
            is_open &= np.isnan(found) & (radii[:, -1] < reach)
            first, stop = stop, stop + _LATER_STEPS
        # Beyond the scale, the search itself stops at the largest radius.
        return np.where((largest < scales) & (largest < found), np.nan, found)


def _crossings(radii: np.ndarray, excess: np.ndarray, start: int) -> np.ndarray:
    """Return where each row of `excess` rises through zero, or NaN if it does not.

    Both arrays are over (halo, step). The crossing is the first after the step `start` for a row
    that is negative there, and otherwise the last before it; without one, it is the first radius.
    An empty sphere, whose `excess` is NaN, counts as negative.
    """
    steps, is_closed = np.arange(radii.shape[1]), excess >= 0
    closed_outside = is_closed & (steps >= start)
    is_open_before = ~is_closed & (steps < closed_outside.argmax(axis=1)[:, None])
    last_open = np.where(is_open_before, steps, -1).max(axis=1)
    halos, inner, outer = np.arange(len(radii)), last_open.clip(0), last_open + 1
    below, above = excess[halos, inner], excess[halos, outer]
    rises = (below < 0) & (above >= 0)
    share = np.divide(below, below - above, out=np.ones(len(radii)), where=rises)
    crossing = radii[halos, inner] ** (1 - share) * radii[halos, outer] ** share
    return np.where(closed_outside.any(axis=1), crossing, np.nan)


enclosed_masses = statistic(EnclosedMasses, id="enclosed_masses", version=1, needs=HALO_PRODUCTS)
closure_radius = statistic(ClosureRadius, id="closure_radius", version=1, needs=HALO_PRODUCTS)
