"""Sums and radii over the particles of many groups or subhalos at once."""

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


class GroupedParticles:
    """The particles whose `row` is not negative, by row and then outwards from its centre.

    Indexing gives a column of the particles. Every row has at least one.
    """

    def __init__(
        self, particles: Mapping[str, np.ndarray], row: np.ndarray, centres: np.ndarray
    ) -> None:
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
        self.enclosed = self._running(self["mass"])

    def __getitem__(self, name: str) -> np.ndarray:
        return self._columns[name]

    def sum(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self._starts)

    def by_type(self, kind: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        sums = np.bincount(
            self.row * PARTICLE_TYPE_COUNT + kind, values, self.count * PARTICLE_TYPE_COUNT
        )
        return sums.reshape(self.count, PARTICLE_TYPE_COUNT)

    def mean(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """0 where there is no weight."""
        total = self.sum(weights)
        return (self.sum((values.T * weights).T).T / np.where(total > 0, total, 1)).T

    def peak(self, values: np.ndarray) -> np.ndarray:
        """The particle with the highest value in each row."""
        highest = np.flatnonzero(values == np.maximum.reduceat(values, self._starts)[self.row])
        return highest[np.searchsorted(self.row[highest], np.arange(self.count))]

    def half_mass_radius(self, masses: np.ndarray) -> np.ndarray:
        """0 where there is no mass."""
        total = self.sum(masses)
        # Equal particles reach exactly half, which rounding must not decide.
        is_beyond = self._running(masses) >= (0.5 - 1e-8) * total[self.row]
        radius = np.minimum.reduceat(np.where(is_beyond, self.radius, np.inf), self._starts)
        return np.where(total > 0, radius, 0)

    def mass_above(self, density: float) -> np.ndarray:
        """The mass in the largest sphere whose mean density is at least this."""
        is_dense = self.enclosed >= 4 / 3 * np.pi * density * self.radius**3
        return np.maximum.reduceat(self.enclosed * is_dense, self._starts)

    def _running(self, values: np.ndarray) -> np.ndarray:
        sums = np.cumsum(values)
        return sums - (sums - values)[self._starts][self.row]


_BATCH_PARTICLES = 2**17  # particles measured at a time, give or take a group
_SOFTENING = 1 / 40  # of the lattice's spacing
_NO_LIGHT = 1e37  # the magnitudes of a subhalo without stars
_BANDS = 8
_BARYON_COLUMNS = ("gas", "stars", "wind", "metallicity", "sfr", "hole", "accretion")


@dataclass(frozen=True)
class SyntheticCatalog:
    """One output's `groups` and `subhalos` under Subfind's names, in its units and types.

    `extras` holds, by subhalo, what only the other finders report, and the model's `halo`.
    `row_of` gives, by halo of the model, the subhalo that holds its sites, or NO_ROW.
    """

    a: float
    groups: ColumnArrays
    subhalos: ColumnArrays
    extras: ColumnArrays
    subhalo_of_halo: np.ndarray


def hydro_catalog(
    galaxies: GalaxyModel, populations: Mapping[int, ParticlePopulation]
) -> SyntheticCatalog:
    members = {
        0: galaxies.grouped_sites(Fate.HOT, Fate.STAR_FORMING),
        1: galaxies.membership.sites,
        4: populations[4].sites,
        5: populations[5].sites,
    }
    grouped = {kind: replace(populations[kind], sites=sites) for kind, sites in members.items()}
    return _measure(galaxies.membership, grouped)


def nbody_catalog(membership: GroupMembership) -> SyntheticCatalog:
    population = replace(nbody_population(membership.epoch), sites=membership.sites)
    return _measure(membership, {1: population})


def sphere_radius(mass: np.ndarray, density: float | np.ndarray) -> np.ndarray:
    return np.cbrt(3 * mass / (4 * np.pi * density))


def _measure(
    membership: GroupMembership, populations: Mapping[int, ParticlePopulation]
) -> SyntheticCatalog:
    epoch, count = membership.epoch, len(membership.groups)
    if not count:
        return SyntheticCatalog(epoch.a, {}, {}, {}, membership.subhalo_row)
    group_rows = {kind: membership.group_of(each.sites) for kind, each in populations.items()}
    host = membership.group_row[membership.subhalos]
    first, beyond = (np.searchsorted(host, np.arange(count), side) for side in ("left", "right"))
    centres = membership.groups.copy()
    centres[first < beyond] = membership.subhalos[first[first < beyond]]

    def measure(span: tuple[int, int]) -> tuple[ColumnArrays, ColumnArrays, ColumnArrays]:
        blocks = {
            kind: each.make_particles(each.sites[slice(*np.searchsorted(group_rows[kind], span))])
            for kind, each in populations.items()
        }
        parts = [_columns(kind, block, populations[kind].mass) for kind, block in blocks.items()]
        particles = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        sites, is_hydro = particles.pop("site"), len(blocks) > 1
        rows = membership.group_of(sites) - span[0]
        clumps = GroupedParticles(particles, rows, epoch.position[centres[slice(*span)]])
        groups = _groups(clumps, epoch, is_hydro)
        halos = membership.subhalos[first[span[0]] : beyond[span[1] - 1]]
        if not len(halos):
            return groups, {}, {}
        rows = membership.subhalo_of(sites) - first[span[0]]
        clumps = GroupedParticles(particles, rows, epoch.position[halos])
        subhalos = _subhalos(clumps, epoch, is_hydro)
        if isinstance(stars := blocks.get(4), StarParticles):
            rows = membership.subhalo_of(stars.sites) - first[span[0]]
            subhalos["SubhaloStellarPhotometrics"] = _magnitudes(stars, rows, len(halos))
        return groups, subhalos, _extras(clumps, epoch, halos)

    lengths = membership.group_lengths[membership.groups]
    starts = np.flatnonzero(np.diff((np.cumsum(lengths) - lengths) // _BATCH_PARTICLES, prepend=-1))
    batches = list(thread_map(measure, pairwise([*starts, count])))
    groups, subhalos, extras = (concatenate_tables(parts) for parts in zip(*batches, strict=True))
    groups |= {"GroupFirstSub": np.where(first < beyond, first, NO_ROW)}
    groups |= {"GroupNsubs": beyond - first}
    if subhalos:
        subhalos |= {"SubhaloGrNr": host, "SubhaloParent": np.zeros_like(host)}
        innermost = epoch.halos.members[epoch.halos.first_member[membership.subhalos]]
        subhalos["SubhaloIDMostbound"] = MatterParticles(epoch, innermost).identity(0)
        # Rockstar's hosts include their subhalos.
        for name in epoch.cosmology.halo_density_thresholds(epoch.a):
            extras[f"host {name}"] = groups[f"Group_M_{name}"][host]
    del groups["Group_M_Crit2500"], groups["Group_R_Crit2500"]
    return SyntheticCatalog(
        epoch.a, _as_stored(groups), _as_stored(subhalos), extras, membership.subhalo_row
    )


def concatenate_tables(tables: Sequence[ColumnArrays]) -> ColumnArrays:
    """One after another. A table without rows has no columns."""
    filled = [table for table in tables if table]
    names = filled[0] if filled else ()
    return {name: np.concatenate([table[name] for table in filled]) for name in names}


def _as_stored(columns: ColumnArrays) -> ColumnArrays:
    types = {"f": np.float32, "i": np.int32, "u": np.uint64}
    return {name: columns[name].astype(types[columns[name].dtype.kind]) for name in sorted(columns)}


def _columns(kind: int, block: MatterParticles, mass: float) -> ColumnArrays:
    """Wind is listed with the stars, but weighed with the gas."""
    count = len(block.sites)
    columns = dict.fromkeys((*_BARYON_COLUMNS, "volume", "field"), np.zeros(count))
    columns |= {"site": block.sites, "kind": np.full(count, kind), "mass": np.full(count, mass)}
    columns |= {"position": block.position, "velocity": block.velocity * block.epoch.a**0.5}
    if isinstance(block, GasParticles):
        columns |= {"mass": block.mass, "gas": block.mass, "metallicity": block.metallicity}
        columns |= {"sfr": block.star_formation_rate(), "field": block.field_strength}
        columns |= {"volume": block.mass / block.density}
    elif isinstance(block, StarParticles):
        wind = block.mass * (block.fate == Fate.WIND)
        columns |= {"mass": block.mass, "stars": block.mass - wind, "wind": wind}
        columns |= {"metallicity": block.metallicity}
    elif isinstance(block, BlackHoleParticles):
        columns |= {"mass": block.mass, "hole": block.hole_mass}
        columns |= {"accretion": block.accretion_rate()}
    return columns | {"weighed as": np.where(columns["wind"] > 0, 0, kind)}


def _totals(clumps: GroupedParticles, epoch: Epoch, is_hydro: bool) -> ColumnArrays:
    """What groups and subhalos have in common, without the prefix."""
    mass, counts = clumps["mass"], clumps.by_type(clumps["kind"])
    totals = {
        "Len": counts.sum(axis=1),
        "LenType": counts,
        "Mass": clumps.mass,
        "MassType": clumps.by_type(clumps["weighed as"], mass),
        "Pos": clumps.centres % epoch.lattice.box_size,
        "CM": (clumps.centres + clumps.mean(clumps.offset, mass)) % epoch.lattice.box_size,
        "Vel": clumps.mean(clumps["velocity"], mass),
    }
    sums = {"SFR": "sfr", "BHMass": "hole", "BHMdot": "accretion", "WindMass": "wind"}
    return totals | {name: clumps.sum(clumps[of]) for name, of in sums.items() if is_hydro}


def _metals(
    clumps: GroupedParticles, species: str, weights: np.ndarray, ending: str = ""
) -> ColumnArrays:
    metallicity = clumps.mean(clumps["metallicity"], weights)
    fractions = element_fractions(metallicity) * (clumps.sum(weights) > 0)[:, None]
    return {
        f"{species}Metallicity{ending}": metallicity,
        f"{species}MetalFractions{ending}": fractions,
    }


def _groups(clumps: GroupedParticles, epoch: Epoch, is_hydro: bool) -> ColumnArrays:
    """Spherical overdensities count the group's own particles only."""
    columns = _totals(clumps, epoch, is_hydro)
    columns["Vel"] *= epoch.a
    for name, density in epoch.cosmology.halo_density_thresholds(epoch.a).items():
        mass = clumps.mass_above(density)
        columns |= {f"_M_{name}": mass, f"_R_{name}": sphere_radius(mass, density)}
    if is_hydro:
        columns |= _metals(clumps, "Gas", clumps["gas"]) | _metals(clumps, "Star", clumps["stars"])
    return {f"Group{name}": column for name, column in columns.items()}


def _subhalos(clumps: GroupedParticles, epoch: Epoch, is_hydro: bool) -> ColumnArrays:
    columns, mass, kind = _totals(clumps, epoch, is_hydro), clumps["mass"], clumps["weighed as"]
    motion = clumps["velocity"] - columns["Vel"][clumps.row]
    softened = np.hypot(clumps.radius, _SOFTENING * epoch.lattice.spacing)
    circular = np.sqrt(GRAVITY * clumps.enclosed / (epoch.a * softened))
    fastest = clumps.peak(circular)
    halves = np.zeros((clumps.count, PARTICLE_TYPE_COUNT))
    for each in np.flatnonzero(columns["MassType"].any(axis=0)):
        halves[:, each] = clumps.half_mass_radius(mass * (kind == each))
    columns |= {
        "Spin": epoch.a * clumps.mean(np.cross(clumps.offset, motion), mass),
        "VelDisp": np.sqrt(clumps.mean((motion**2).mean(axis=1), mass)),
        "Vmax": circular[fastest],
        "VmaxRad": softened[fastest],
        "HalfmassRad": clumps.half_mass_radius(mass),
        "HalfmassRadType": halves,
    }
    apertures = {"Rad": 2 * halves[:, 4], "HalfRad": halves[:, 4], "MaxRad": softened[fastest]}
    within = {name: clumps.radius <= radius[clumps.row] for name, radius in apertures.items()}
    for name, inside in within.items():
        masses = clumps.by_type(kind, mass * inside)
        columns |= {f"MassIn{name}": masses.sum(axis=1), f"MassIn{name}Type": masses}
    if is_hydro:
        columns |= _galaxies(clumps, within)
        columns["StellarPhotometricsRad"] = apertures["Rad"]
        columns["StellarPhotometricsMassInRad"] = columns["MassInRadType"][:, 4]
    return {f"Subhalo{name}": column for name, column in columns.items()}


def _galaxies(clumps: GroupedParticles, within: ColumnArrays) -> ColumnArrays:
    gas, sfr = clumps["gas"], clumps["sfr"]
    columns = _metals(clumps, "Gas", gas * (sfr > 0), "Sfr")
    columns |= _metals(clumps, "Gas", sfr, "SfrWeighted")
    for name, inside in within.items():
        ending = "" if name == "Rad" else name
        columns |= _metals(clumps, "Gas", gas * inside, ending)
        columns |= _metals(clumps, "Star", clumps["stars"] * inside, ending)
        columns[f"SFRin{name}"] = clumps.sum(sfr * inside)
    volumes = {"BfldDisk": clumps["volume"] * within["Rad"], "BfldHalo": clumps["volume"]}
    for name, volume in volumes.items():
        columns[name] = np.sqrt(clumps.mean(clumps["field"] ** 2, volume))
    return columns


def _magnitudes(stars: StarParticles, rows: np.ndarray, count: int) -> np.ndarray:
    shines, light = stars.fate == Fate.STAR, np.zeros((count, _BANDS))
    np.add.at(light, rows[shines], 10 ** (-0.4 * stars.magnitudes()[shines]))
    return np.where(light > 0, -2.5 * np.log10(np.where(light > 0, light, 1)), _NO_LIGHT)


def _extras(clumps: GroupedParticles, epoch: Epoch, halos: np.ndarray) -> ColumnArrays:
    thresholds = epoch.cosmology.halo_density_thresholds(epoch.a)
    in_galaxy = (clumps["sfr"] > 0) | (clumps["stars"] > 0)
    return {
        "scale radius": epoch.radius[halos] / epoch.concentration[halos],
        "galaxy length": clumps.sum(in_galaxy.astype(np.int64)),
        "galaxy mass": clumps.sum(clumps["mass"] * in_galaxy),
        "halo": halos,
        **{name: clumps.mass_above(density) for name, density in thresholds.items()},
    }
