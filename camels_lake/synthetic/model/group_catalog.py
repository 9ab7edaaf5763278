"""Measure FoF groups and Subfind subhalos from the particles of a synthetic snapshot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from camels_lake.runtime.threads import thread_map
from camels_lake.synthetic.model.astrophysics import Fate
from camels_lake.synthetic.model.baryons import BlackHoleParticles, StarParticles, element_fractions
from camels_lake.synthetic.model.cosmology import GRAVITY
from camels_lake.synthetic.model.epoch import NO_ROW, Epoch, GroupMembership
from camels_lake.synthetic.model.galaxies import GalaxyModel
from camels_lake.synthetic.model.gas import GasParticles
from camels_lake.synthetic.model.matter import MatterParticles
from camels_lake.synthetic.model.populations import (
    PARTICLE_TYPE_COUNT,
    ParticlePopulation,
    nbody_population,
)

ColumnArrays = dict[str, np.ndarray]

_BATCH_PARTICLES = 2**17  # About this many particles, in whole groups, are measured at a time.
_SOFTENING_IN_SPACINGS = 1 / 40
_NO_STARS_MAGNITUDE = 1e37  # Subfind's magnitude for a subhalo without stars.
_BAND_COUNT = 8
_BARYON_COLUMNS = ("gas", "stars", "wind", "metallicity", "sfr", "hole", "accretion")


class GroupedParticles:
    """Particles sorted by catalog row and then by radius, for sums over many halos at once.

    `row` gives each particle's group or subhalo, and particles with a negative one are left out.
    Every row must have a particle. Indexing by name returns a sorted column of the particles.

    `particles` maps names to columns, which must include "position" and "mass". Radii are measured
    from `centres`, (row, 3), without periodic wrapping. The methods' per-particle arguments and
    indices are in the sorted order.
    """

    def __init__(
        self, particles: Mapping[str, np.ndarray], row: np.ndarray, centres: np.ndarray
    ) -> None:
        """Sort the particles that have a row, and compute radii and total and enclosed masses."""
        kept = np.flatnonzero(row >= 0)
        offset = particles["position"][kept] - centres[row[kept]]
        radius = np.sqrt(np.einsum("ij,ij->i", offset, offset))
        order = np.argsort(row[kept] + radius / (2 * radius.max() + 1))
        kept = kept[order]
        self.centres, self.count = centres, len(centres)
        self.row, self.offset, self.radius = row[kept], offset[order], radius[order]
        self._columns = {name: column[kept] for name, column in particles.items()}
        self._starts = np.searchsorted(self.row, np.arange(self.count))
        self.mass = self.sum(self["mass"])
        self.enclosed_mass = self._cumulative_sum(self["mass"])

    def __getitem__(self, name: str) -> np.ndarray:
        """Return the named column of the particles, in sorted order."""
        return self._columns[name]

    def sum(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of the particles' values in each row."""
        return np.add.reduceat(values, self._starts)

    def sum_by_type(
        self, particle_type: np.ndarray, values: np.ndarray | None = None
    ) -> np.ndarray:
        """Return sums of `values` over (row, particle type), or particle counts if it is None."""
        sums = np.bincount(
            self.row * PARTICLE_TYPE_COUNT + particle_type, values, self.count * PARTICLE_TYPE_COUNT
        )
        return sums.reshape(self.count, PARTICLE_TYPE_COUNT)

    def mean(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the weighted mean of each row, or 0 where the weights sum to 0."""
        total = self.sum(weights)
        return (self.sum((values.T * weights).T).T / np.where(total > 0, total, 1)).T

    def argmax(self, values: np.ndarray) -> np.ndarray:
        """Return for each row the index, among all the sorted particles, of its highest value."""
        highest = np.flatnonzero(values == np.maximum.reduceat(values, self._starts)[self.row])
        return highest[np.searchsorted(self.row[highest], np.arange(self.count))]

    def half_mass_radius(self, masses: np.ndarray) -> np.ndarray:
        """Return the radius that contains half of each row's `masses`, or 0 if it has no mass."""
        total = self.sum(masses)
        # With equal masses the sum reaches exactly half, so rounding must not decide.
        is_beyond = self._cumulative_sum(masses) >= (0.5 - 1e-8) * total[self.row]
        radius = np.minimum.reduceat(np.where(is_beyond, self.radius, np.inf), self._starts)
        return np.where(total > 0, radius, 0)

    def spherical_overdensity_mass(self, density: float) -> np.ndarray:
        """Return each row's mass in the largest sphere whose mean density is at least `density`."""
        is_dense = self.enclosed_mass >= 4 / 3 * np.pi * density * self.radius**3
        return np.maximum.reduceat(self.enclosed_mass * is_dense, self._starts)

    def _cumulative_sum(self, values: np.ndarray) -> np.ndarray:
        """Return the cumulative sum of `values` outwards, restarting in each row."""
        sums = np.cumsum(values)
        return sums - (sums - values)[self._starts][self.row]


@dataclass(frozen=True)
class SyntheticCatalog:
    """The groups and subhalos of one output.

    Attributes
    ----------
    a
        The scale factor.
    groups, subhalos
        The columns, with Subfind's names, units and dtypes. A table without rows has no columns.
    extras
        For each subhalo, the values that only other finders report, and its `halo` in the model.
    subhalo_of_halo
        For each halo of the model, the row of the subhalo that contains its sites, or `NO_ROW`.
    """

    a: float
    groups: ColumnArrays
    subhalos: ColumnArrays
    extras: ColumnArrays
    subhalo_of_halo: np.ndarray


def hydro_catalog(
    galaxies: GalaxyModel, populations: Mapping[int, ParticlePopulation]
) -> SyntheticCatalog:
    """Measure the groups and subhalos of a hydro snapshot."""
    members = {
        0: galaxies.grouped_sites(Fate.HOT, Fate.STAR_FORMING),
        1: galaxies.membership.sites,
        4: populations[4].sites,
        5: populations[5].sites,
    }
    in_groups = {
        particle_type: replace(populations[particle_type], sites=sites)
        for particle_type, sites in members.items()
    }
    return _measure_catalog(galaxies.membership, in_groups)


def nbody_catalog(membership: GroupMembership) -> SyntheticCatalog:
    """Measure the groups and subhalos of an N-body twin."""
    population = replace(nbody_population(membership.epoch), sites=membership.sites)
    return _measure_catalog(membership, {1: population})


def sphere_radius(mass: np.ndarray, density: float | np.ndarray) -> np.ndarray:
    """Return the radius of a sphere with this mass and mean density."""
    return np.cbrt(3 * mass / (4 * np.pi * density))


def _measure_catalog(
    membership: GroupMembership, populations: Mapping[int, ParticlePopulation]
) -> SyntheticCatalog:
    """Measure a catalog on all cores, from populations that contain only the groups' particles."""
    epoch, group_count = membership.epoch, len(membership.groups)
    if not group_count:
        return SyntheticCatalog(epoch.a, {}, {}, {}, membership.subhalo_row)
    group_rows = {
        particle_type: membership.group_of(population.sites)
        for particle_type, population in populations.items()
    }
    host = membership.group_row[membership.subhalos]
    first_subhalo, end_subhalo = (
        np.searchsorted(host, np.arange(group_count), side) for side in ("left", "right")
    )
    centres = membership.groups.copy()
    has_subhalos = first_subhalo < end_subhalo
    centres[has_subhalos] = membership.subhalos[first_subhalo[has_subhalos]]

    def measure(span: tuple[int, int]) -> tuple[ColumnArrays, ColumnArrays, ColumnArrays]:
        """Return the group, subhalo and extra columns of the groups in the range `span`."""
        blocks = {
            particle_type: population.make_particles(
                population.sites[slice(*np.searchsorted(group_rows[particle_type], span))]
            )
            for particle_type, population in populations.items()
        }
        parts = [
            _particle_columns(particle_type, block, populations[particle_type].mass)
            for particle_type, block in blocks.items()
        ]
        particles = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        sites, is_hydro = particles.pop("site"), len(blocks) > 1
        rows = membership.group_of(sites) - span[0]
        grouped = GroupedParticles(particles, rows, epoch.position[centres[slice(*span)]])
        groups = _group_columns(grouped, epoch, is_hydro)
        halos = membership.subhalos[first_subhalo[span[0]] : end_subhalo[span[1] - 1]]
        if not len(halos):
            return groups, {}, {}
        rows = membership.subhalo_of(sites) - first_subhalo[span[0]]
        grouped = GroupedParticles(particles, rows, epoch.position[halos])
        subhalos = _subhalo_columns(grouped, epoch, is_hydro)
        if isinstance(stars := blocks.get(4), StarParticles):
            rows = membership.subhalo_of(stars.sites) - first_subhalo[span[0]]
            subhalos["SubhaloStellarPhotometrics"] = _subhalo_magnitudes(stars, rows, len(halos))
        return groups, subhalos, _extra_columns(grouped, epoch, halos)

    lengths = membership.group_lengths[membership.groups]
    starts = np.flatnonzero(np.diff((np.cumsum(lengths) - lengths) // _BATCH_PARTICLES, prepend=-1))
    batches = list(thread_map(measure, pairwise([*starts, group_count])))
    groups, subhalos, extras = (concatenate_tables(parts) for parts in zip(*batches, strict=True))
    groups |= {"GroupFirstSub": np.where(has_subhalos, first_subhalo, NO_ROW)}
    groups |= {"GroupNsubs": end_subhalo - first_subhalo}
    if subhalos:
        subhalos |= {"SubhaloGrNr": host, "SubhaloParent": np.zeros_like(host)}
        innermost = epoch.halos.members[epoch.halos.first_member[membership.subhalos]]
        subhalos["SubhaloIDMostbound"] = MatterParticles(epoch, innermost).particle_ids(0)
        # Rockstar's hosts include their subhalos.
        for name in epoch.cosmology.halo_density_thresholds(epoch.a):
            extras[f"host {name}"] = groups[f"Group_M_{name}"][host]
    del groups["Group_M_Crit2500"], groups["Group_R_Crit2500"]
    return SyntheticCatalog(
        epoch.a,
        _cast_to_stored_dtypes(groups),
        _cast_to_stored_dtypes(subhalos),
        extras,
        membership.subhalo_row,
    )


def concatenate_tables(tables: Sequence[ColumnArrays]) -> ColumnArrays:
    """Join the rows of several tables, skipping empty ones, which have no columns."""
    non_empty = [table for table in tables if table]
    names = non_empty[0] if non_empty else ()
    return {name: np.concatenate([table[name] for table in non_empty]) for name in names}


def _cast_to_stored_dtypes(columns: ColumnArrays) -> ColumnArrays:
    """Return the columns sorted by name, and cast to float32, int32 or uint64 as in Subfind."""
    types = {"f": np.float32, "i": np.int32, "u": np.uint64}
    return {name: columns[name].astype(types[columns[name].dtype.kind]) for name in sorted(columns)}


def _particle_columns(particle_type: int, block: MatterParticles, mass: float) -> ColumnArrays:
    """Return the columns that catalogs are measured from, for a block of one particle type.

    Values that do not apply to the type are 0. Wind is counted with the stars, but weighed as gas.
    `mass` is that of every particle, and is ignored for baryons. Velocities are peculiar, in km/s.
    """
    count = len(block.sites)
    columns = dict.fromkeys((*_BARYON_COLUMNS, "volume", "field"), np.zeros(count))
    columns |= {
        "site": block.sites,
        "type": np.full(count, particle_type),
        "mass": np.full(count, mass),
    }
    columns |= {"position": block.position, "velocity": block.velocity * block.epoch.a**0.5}
    if isinstance(block, GasParticles):
        columns |= {"mass": block.mass, "gas": block.mass, "metallicity": block.metallicity}
        columns |= {"sfr": block.star_formation_rate(), "field": block.magnetic_field_strength}
        columns |= {"volume": block.mass / block.density}
    elif isinstance(block, StarParticles):
        wind = block.mass * (block.fate == Fate.WIND)
        columns |= {"mass": block.mass, "stars": block.mass - wind, "wind": wind}
        columns |= {"metallicity": block.metallicity}
    elif isinstance(block, BlackHoleParticles):
        columns |= {"mass": block.mass, "hole": block.hole_mass}
        columns |= {"accretion": block.accretion_rate()}
    return columns | {"weighed as": np.where(columns["wind"] > 0, 0, particle_type)}


def _common_columns(grouped: GroupedParticles, epoch: Epoch, is_hydro: bool) -> ColumnArrays:
    """Return the columns that both groups and subhalos have, without the names' prefix."""
    mass, counts = grouped["mass"], grouped.sum_by_type(grouped["type"])
    totals = {
        "Len": counts.sum(axis=1),
        "LenType": counts,
        "Mass": grouped.mass,
        "MassType": grouped.sum_by_type(grouped["weighed as"], mass),
        "Pos": grouped.centres % epoch.lattice.box_size,
        "CM": (grouped.centres + grouped.mean(grouped.offset, mass)) % epoch.lattice.box_size,
        "Vel": grouped.mean(grouped["velocity"], mass),
    }
    if is_hydro:
        sums = {"SFR": "sfr", "BHMass": "hole", "BHMdot": "accretion", "WindMass": "wind"}
        totals |= {name: grouped.sum(grouped[column]) for name, column in sums.items()}
    return totals


def _metal_columns(
    grouped: GroupedParticles, species: str, weights: np.ndarray, suffix: str = ""
) -> ColumnArrays:
    """Return the weighted metallicity and element fractions, named for "Gas" or "Star".

    The two keys are `species` + "Metallicity" and `species` + "MetalFractions", each followed by
    `suffix`. Rows whose `weights` sum to 0 get zeros.
    """
    metallicity = grouped.mean(grouped["metallicity"], weights)
    fractions = element_fractions(metallicity) * (grouped.sum(weights) > 0)[:, None]
    return {
        f"{species}Metallicity{suffix}": metallicity,
        f"{species}MetalFractions{suffix}": fractions,
    }


def _group_columns(grouped: GroupedParticles, epoch: Epoch, is_hydro: bool) -> ColumnArrays:
    """Return the `Group*` columns. Spherical overdensities count only a group's own particles."""
    columns = _common_columns(grouped, epoch, is_hydro)
    columns["Vel"] *= epoch.a
    for name, density in epoch.cosmology.halo_density_thresholds(epoch.a).items():
        mass = grouped.spherical_overdensity_mass(density)
        columns |= {f"_M_{name}": mass, f"_R_{name}": sphere_radius(mass, density)}
    if is_hydro:
        columns |= _metal_columns(grouped, "Gas", grouped["gas"])
        columns |= _metal_columns(grouped, "Star", grouped["stars"])
    return {f"Group{name}": column for name, column in columns.items()}


def _subhalo_columns(grouped: GroupedParticles, epoch: Epoch, is_hydro: bool) -> ColumnArrays:
    """Return the `Subhalo*` columns that follow from sums and radii of the particles."""
    columns = _common_columns(grouped, epoch, is_hydro)
    mass = grouped["mass"]
    weighed_as = grouped["weighed as"]
    motion = grouped["velocity"] - columns["Vel"][grouped.row]
    softened = np.hypot(grouped.radius, _SOFTENING_IN_SPACINGS * epoch.lattice.spacing)
    circular = np.sqrt(GRAVITY * grouped.enclosed_mass / (epoch.a * softened))
    at_vmax = grouped.argmax(circular)
    half_mass_radii = np.zeros((grouped.count, PARTICLE_TYPE_COUNT))
    for particle_type in np.flatnonzero(columns["MassType"].any(axis=0)):
        half_mass_radii[:, particle_type] = grouped.half_mass_radius(
            mass * (weighed_as == particle_type)
        )
    columns |= {
        "Spin": epoch.a * grouped.mean(np.cross(grouped.offset, motion), mass),
        "VelDisp": np.sqrt(grouped.mean((motion**2).mean(axis=1), mass)),
        "Vmax": circular[at_vmax],
        "VmaxRad": softened[at_vmax],
        "HalfmassRad": grouped.half_mass_radius(mass),
        "HalfmassRadType": half_mass_radii,
    }
    apertures = {
        "Rad": 2 * half_mass_radii[:, 4],
        "HalfRad": half_mass_radii[:, 4],
        "MaxRad": softened[at_vmax],
    }
    within = {name: grouped.radius <= radius[grouped.row] for name, radius in apertures.items()}
    for name, inside in within.items():
        masses = grouped.sum_by_type(weighed_as, mass * inside)
        columns |= {f"MassIn{name}": masses.sum(axis=1), f"MassIn{name}Type": masses}
    if is_hydro:
        columns |= _galaxy_columns(grouped, within)
        columns["StellarPhotometricsRad"] = apertures["Rad"]
        columns["StellarPhotometricsMassInRad"] = columns["MassInRadType"][:, 4]
    return {f"Subhalo{name}": column for name, column in columns.items()}


def _galaxy_columns(grouped: GroupedParticles, within: ColumnArrays) -> ColumnArrays:
    """Return the subhalos' metallicities, star-formation rates and magnetic fields.

    `within` has a mask of the particles inside each aperture.
    """
    gas, sfr = grouped["gas"], grouped["sfr"]
    columns = _metal_columns(grouped, "Gas", gas * (sfr > 0), "Sfr")
    columns |= _metal_columns(grouped, "Gas", sfr, "SfrWeighted")
    for name, inside in within.items():
        suffix = "" if name == "Rad" else name
        columns |= _metal_columns(grouped, "Gas", gas * inside, suffix)
        columns |= _metal_columns(grouped, "Star", grouped["stars"] * inside, suffix)
        columns[f"SFRin{name}"] = grouped.sum(sfr * inside)
    volumes = {"BfldDisk": grouped["volume"] * within["Rad"], "BfldHalo": grouped["volume"]}
    for name, volume in volumes.items():
        columns[name] = np.sqrt(grouped.mean(grouped["field"] ** 2, volume))
    return columns


def _subhalo_magnitudes(stars: StarParticles, rows: np.ndarray, count: int) -> np.ndarray:
    """Return the total magnitudes of the stars in each of `count` subhalos, as (count, 8).

    `rows` gives each particle's subhalo. Winds do not count, and a subhalo without stars gets 1e37.
    """
    is_star, light = stars.fate == Fate.STAR, np.zeros((count, _BAND_COUNT))
    np.add.at(light, rows[is_star], 10 ** (-0.4 * stars.magnitudes()[is_star]))
    return np.where(light > 0, -2.5 * np.log10(np.where(light > 0, light, 1)), _NO_STARS_MAGNITUDE)


def _extra_columns(grouped: GroupedParticles, epoch: Epoch, halos: np.ndarray) -> ColumnArrays:
    """Return the subhalo values that Rockstar and SubLink need, but that Subfind does not store."""
    thresholds = epoch.cosmology.halo_density_thresholds(epoch.a)
    in_galaxy = (grouped["sfr"] > 0) | (grouped["stars"] > 0)
    return {
        "scale radius": epoch.radius[halos] / epoch.concentration[halos],
        "galaxy length": grouped.sum(in_galaxy.astype(np.int64)),
        "galaxy mass": grouped.sum(grouped["mass"] * in_galaxy),
        "halo": halos,
        **{
            name: grouped.spherical_overdensity_mass(density)
            for name, density in thresholds.items()
        },
    }
