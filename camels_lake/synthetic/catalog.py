"""FoF groups and Subfind subhalos, measured from the particles that the snapshot holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from camels_lake.resources import thread_map
from camels_lake.synthetic.baryons import BlackHoles, Stars, elements
from camels_lake.synthetic.clumps import Clumps, Columns
from camels_lake.synthetic.cosmology import GRAVITY
from camels_lake.synthetic.epoch import Epoch
from camels_lake.synthetic.galaxies import Galaxies
from camels_lake.synthetic.gas import Gas
from camels_lake.synthetic.matter import Matter
from camels_lake.synthetic.membership import NO_ROW, Membership
from camels_lake.synthetic.physics import Fate
from camels_lake.synthetic.snapshot import PARTICLE_TYPES, Population, nbody_population

_BATCH = 2**17  # particles measured at a time, give or take a group
_SOFTENING = 1 / 40  # of the lattice's spacing
_NO_LIGHT = 1e37  # the magnitudes of a subhalo without stars
_BANDS = 8
_BARYON_COLUMNS = ("gas", "stars", "wind", "metallicity", "sfr", "hole", "accretion")


@dataclass(frozen=True)
class Catalog:
    """One output's `groups` and `subhalos` under Subfind's names, in its units and types.

    `extras` holds, by subhalo, what only the other finders report, and the model's `halo`.
    `row_of` gives, by halo of the model, the subhalo that holds its sites, or NO_ROW.
    """

    a: float
    groups: Columns
    subhalos: Columns
    extras: Columns
    row_of: np.ndarray


def hydro_catalog(galaxies: Galaxies, populations: Mapping[int, Population]) -> Catalog:
    members = {
        0: galaxies.grouped_sites(Fate.HOT, Fate.STAR_FORMING),
        1: galaxies.membership.sites,
        4: populations[4].sites,
        5: populations[5].sites,
    }
    grouped = {kind: replace(populations[kind], sites=sites) for kind, sites in members.items()}
    return _measure(galaxies.membership, grouped)


def nbody_catalog(membership: Membership) -> Catalog:
    population = replace(nbody_population(membership.epoch), sites=membership.sites)
    return _measure(membership, {1: population})


def sphere_radius(mass: np.ndarray, density: float | np.ndarray) -> np.ndarray:
    return np.cbrt(3 * mass / (4 * np.pi * density))


def _measure(membership: Membership, populations: Mapping[int, Population]) -> Catalog:
    epoch, count = membership.epoch, len(membership.groups)
    if not count:
        return Catalog(epoch.a, {}, {}, {}, membership.subhalo_row)
    group_rows = {kind: membership.group_of(each.sites) for kind, each in populations.items()}
    host = membership.group_row[membership.subhalos]
    first, beyond = (np.searchsorted(host, np.arange(count), side) for side in ("left", "right"))
    centres = membership.groups.copy()
    centres[first < beyond] = membership.subhalos[first[first < beyond]]

    def measure(span: tuple[int, int]) -> tuple[Columns, Columns, Columns]:
        blocks = {
            kind: each.particles(each.sites[slice(*np.searchsorted(group_rows[kind], span))])
            for kind, each in populations.items()
        }
        parts = [_columns(kind, block, populations[kind].mass) for kind, block in blocks.items()]
        particles = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        sites, is_hydro = particles.pop("site"), len(blocks) > 1
        rows = membership.group_of(sites) - span[0]
        clumps = Clumps(particles, rows, epoch.position[centres[slice(*span)]])
        groups = _groups(clumps, epoch, is_hydro)
        halos = membership.subhalos[first[span[0]] : beyond[span[1] - 1]]
        if not len(halos):
            return groups, {}, {}
        rows = membership.subhalo_of(sites) - first[span[0]]
        clumps = Clumps(particles, rows, epoch.position[halos])
        subhalos = _subhalos(clumps, epoch, is_hydro)
        if isinstance(stars := blocks.get(4), Stars):
            rows = membership.subhalo_of(stars.sites) - first[span[0]]
            subhalos["SubhaloStellarPhotometrics"] = _magnitudes(stars, rows, len(halos))
        return groups, subhalos, _extras(clumps, epoch, halos)

    lengths = membership.group_lengths[membership.groups]
    starts = np.flatnonzero(np.diff((np.cumsum(lengths) - lengths) // _BATCH, prepend=-1))
    batches = list(thread_map(measure, pairwise([*starts, count])))
    groups, subhalos, extras = (concatenate(parts) for parts in zip(*batches, strict=True))
    groups |= {"GroupFirstSub": np.where(first < beyond, first, NO_ROW)}
    groups |= {"GroupNsubs": beyond - first}
    if subhalos:
        subhalos |= {"SubhaloGrNr": host, "SubhaloParent": np.zeros_like(host)}
        innermost = epoch.halos.members[epoch.halos.first[membership.subhalos]]
        subhalos["SubhaloIDMostbound"] = Matter(epoch, innermost).identity(0)
        # Rockstar's hosts include their subhalos.
        for name in epoch.cosmology.thresholds(epoch.a):
            extras[f"host {name}"] = groups[f"Group_M_{name}"][host]
    del groups["Group_M_Crit2500"], groups["Group_R_Crit2500"]
    return Catalog(
        epoch.a, _as_stored(groups), _as_stored(subhalos), extras, membership.subhalo_row
    )


def concatenate(tables: Sequence[Columns]) -> Columns:
    """One after another. A table without rows has no columns."""
    filled = [table for table in tables if table]
    names = filled[0] if filled else ()
    return {name: np.concatenate([table[name] for table in filled]) for name in names}


def _as_stored(columns: Columns) -> Columns:
    types = {"f": np.float32, "i": np.int32, "u": np.uint64}
    return {name: columns[name].astype(types[columns[name].dtype.kind]) for name in sorted(columns)}


def _columns(kind: int, block: Matter, mass: float) -> Columns:
    """Wind is listed with the stars, but weighed with the gas."""
    count = len(block.sites)
    columns = dict.fromkeys((*_BARYON_COLUMNS, "volume", "field"), np.zeros(count))
    columns |= {"site": block.sites, "kind": np.full(count, kind), "mass": np.full(count, mass)}
    columns |= {"position": block.position, "velocity": block.velocity * block.epoch.a**0.5}
    if isinstance(block, Gas):
        columns |= {"mass": block.mass, "gas": block.mass, "metallicity": block.metallicity}
        columns |= {"sfr": block.star_formation_rate(), "field": block.field_strength}
        columns |= {"volume": block.mass / block.density}
    elif isinstance(block, Stars):
        wind = block.mass * (block.fate == Fate.WIND)
        columns |= {"mass": block.mass, "stars": block.mass - wind, "wind": wind}
        columns |= {"metallicity": block.metallicity}
    elif isinstance(block, BlackHoles):
        columns |= {"mass": block.mass, "hole": block.hole_mass}
        columns |= {"accretion": block.accretion_rate()}
    return columns | {"weighed as": np.where(columns["wind"] > 0, 0, kind)}


def _totals(clumps: Clumps, epoch: Epoch, is_hydro: bool) -> Columns:
    """What groups and subhalos have in common, without the prefix."""
    mass, counts = clumps["mass"], clumps.by_type(clumps["kind"])
    totals = {
        "Len": counts.sum(axis=1),
        "LenType": counts,
        "Mass": clumps.mass,
        "MassType": clumps.by_type(clumps["weighed as"], mass),
        "Pos": clumps.centres % epoch.lattice.size,
        "CM": (clumps.centres + clumps.mean(clumps.offset, mass)) % epoch.lattice.size,
        "Vel": clumps.mean(clumps["velocity"], mass),
    }
    sums = {"SFR": "sfr", "BHMass": "hole", "BHMdot": "accretion", "WindMass": "wind"}
    return totals | {name: clumps.sum(clumps[of]) for name, of in sums.items() if is_hydro}


def _metals(clumps: Clumps, species: str, weights: np.ndarray, ending: str = "") -> Columns:
    metallicity = clumps.mean(clumps["metallicity"], weights)
    fractions = elements(metallicity) * (clumps.sum(weights) > 0)[:, None]
    return {
        f"{species}Metallicity{ending}": metallicity,
        f"{species}MetalFractions{ending}": fractions,
    }


def _groups(clumps: Clumps, epoch: Epoch, is_hydro: bool) -> Columns:
    """Spherical overdensities count the group's own particles only."""
    columns = _totals(clumps, epoch, is_hydro)
    columns["Vel"] *= epoch.a
    for name, density in epoch.cosmology.thresholds(epoch.a).items():
        mass = clumps.mass_above(density)
        columns |= {f"_M_{name}": mass, f"_R_{name}": sphere_radius(mass, density)}
    if is_hydro:
        columns |= _metals(clumps, "Gas", clumps["gas"]) | _metals(clumps, "Star", clumps["stars"])
    return {f"Group{name}": column for name, column in columns.items()}


def _subhalos(clumps: Clumps, epoch: Epoch, is_hydro: bool) -> Columns:
    columns, mass, kind = _totals(clumps, epoch, is_hydro), clumps["mass"], clumps["weighed as"]
    motion = clumps["velocity"] - columns["Vel"][clumps.row]
    softened = np.hypot(clumps.radius, _SOFTENING * epoch.lattice.spacing)
    circular = np.sqrt(GRAVITY * clumps.enclosed / (epoch.a * softened))
    fastest = clumps.peak(circular)
    halves = np.zeros((clumps.count, PARTICLE_TYPES))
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


def _galaxies(clumps: Clumps, within: Columns) -> Columns:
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


def _magnitudes(stars: Stars, rows: np.ndarray, count: int) -> np.ndarray:
    shines, light = stars.fate == Fate.STAR, np.zeros((count, _BANDS))
    np.add.at(light, rows[shines], 10 ** (-0.4 * stars.magnitudes()[shines]))
    return np.where(light > 0, -2.5 * np.log10(np.where(light > 0, light, 1)), _NO_LIGHT)


def _extras(clumps: Clumps, epoch: Epoch, halos: np.ndarray) -> Columns:
    thresholds = epoch.cosmology.thresholds(epoch.a)
    in_galaxy = (clumps["sfr"] > 0) | (clumps["stars"] > 0)
    return {
        "scale radius": epoch.radius[halos] / epoch.concentration[halos],
        "galaxy length": clumps.sum(in_galaxy.astype(np.int64)),
        "galaxy mass": clumps.sum(clumps["mass"] * in_galaxy),
        "halo": halos,
        **{name: clumps.mass_above(density) for name, density in thresholds.items()},
    }
