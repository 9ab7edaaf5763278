"""Blocks of particles, and the fields that every massive particle has.

A particle is a function of its site, so any block can be made alone, and only the fields asked for.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from camels_lake.synthetic.model.epoch import HALO_OVERDENSITY, Epoch
from camels_lake.synthetic.model.halos import BOUND_SHARE, NO_HALO
from camels_lake.synthetic.model.random_draws import RandomDraws

# How each stored field follows from a block of particles.
FieldMakers = Mapping[str, Callable[[Any], np.ndarray]]

_SUBFIND_NEIGHBOURS = 64


def nfw_mass(x: np.ndarray) -> np.ndarray:
    """The mass within `x` scale radii, up to a constant."""
    return np.log1p(x) - x / (1 + x)


_NFW_RADII = np.geomspace(1e-5, 100, 256)
_NFW_MASS_ROOTS = np.sqrt(nfw_mass(_NFW_RADII))  # nearly linear in the radius at the centre


def nfw_radius(enclosed: np.ndarray, concentration: np.ndarray) -> np.ndarray:
    """The radius, over the halo's, that holds the share `enclosed` of its mass."""
    mass_roots = np.sqrt(enclosed * nfw_mass(concentration))
    return np.interp(mass_roots, _NFW_MASS_ROOTS, _NFW_RADII) / concentration


def nfw_overdensity(radius: np.ndarray, concentration: np.ndarray) -> np.ndarray:
    """Density over the mean, at a radius given over the halo's."""
    x = np.maximum(radius, 1e-3) * concentration
    return HALO_OVERDENSITY / 3 * concentration**3 / (nfw_mass(concentration) * x * (1 + x) ** 2)


class MatterParticles:
    """Collisionless particles: in NFW halos, or else on their Zel'dovich paths.

    `halo`, `enclosed` and `depth` cover the rows `inside` halos only; the rest cover all rows.
    """

    def __init__(self, epoch: Epoch, sites: np.ndarray) -> None:
        self.epoch, self.sites = epoch, sites
        halo = epoch.halo_of(sites)
        self.inside, self.outside = np.flatnonzero(halo != NO_HALO), np.flatnonzero(halo == NO_HALO)
        self.halo = halo[self.inside]
        self.draws = RandomDraws(epoch.lattice.seed, sites)
        self.halo_draws = RandomDraws(epoch.lattice.seed, sites[self.inside])

    def merge(self, inside: np.ndarray | float, outside: np.ndarray | float) -> np.ndarray:
        """One column from the values in halos and those outside."""
        column = np.empty((len(self.sites), *np.shape(inside)[1:]))
        column[self.inside], column[self.outside] = inside, outside
        return column

    @cached_property
    def enclosed(self) -> np.ndarray:
        """The share of the mass that lies deeper: what came first. Mergers mix evenly."""
        halos, sites = self.epoch.halos, self.halo_draws.ids
        turn = halos.rank[sites] + self.halo_draws.uniform("shell")
        return turn / self.epoch.site_count[halos.owner[sites]]

    def profile(self, concentration: np.ndarray) -> np.ndarray:
        """NFW radii over the halo's, with the last arrivals spread out to soften the edge."""
        unbound = np.maximum(self.enclosed - BOUND_SHARE, 0) / (1 - BOUND_SHARE)
        return nfw_radius(self.enclosed, concentration) * (1 + unbound**2)

    @cached_property
    def depth(self) -> np.ndarray:
        """Distance from the halo's centre, over its radius. Its first site marks the centre."""
        halos = self.epoch.halos
        is_first = self.halo_draws.ids == halos.members[halos.first_member[self.halo]]
        return np.where(is_first, 1e-7, self.profile(self.epoch.concentration[self.halo]))

    def stray(self, draws: RandomDraws) -> np.ndarray:
        """Offsets in cells that blur the lattice as structure grows."""
        return 0.25 * self.epoch.growth**2 * draws.normal_vectors("stray")

    @cached_property
    def position(self) -> np.ndarray:
        epoch, lattice, sites = self.epoch, self.epoch.lattice, self.sites[self.outside]
        distance = self.depth * epoch.radius[self.halo]
        offset = distance[:, None] * self.halo_draws.unit_vectors("offset")
        cells = lattice.cells_of(sites) + 0.5 + self.stray(RandomDraws(lattice.seed, sites))
        diffuse = cells * lattice.spacing + epoch.displacement[sites]
        return self.merge(epoch.position[self.halo] + offset, diffuse)

    def wrap(self, position: np.ndarray) -> np.ndarray:
        size = self.epoch.lattice.box_size
        return position - size * np.floor(position / size)

    @cached_property
    def dispersion(self) -> np.ndarray:
        """The one-dimensional velocity dispersion of the dark matter around each particle."""
        in_halos = 0.75 * self.epoch.circular_speed[self.halo] / np.sqrt(1 + self.depth)
        return self.merge(in_halos, 20 * self.epoch.growth)

    @cached_property
    def velocity(self) -> np.ndarray:
        """As stored: peculiar velocity over sqrt(a)."""
        epoch = self.epoch
        flow = epoch.velocity_per_displacement * epoch.displacement[self.sites[self.outside]]
        bulk = self.merge(epoch.velocity[self.halo], flow)
        return (bulk + self.dispersion[:, None] * self.random_motion()) / epoch.a**0.5

    def random_motion(self) -> np.ndarray:
        """Velocities about the bulk flow, over the local dispersion."""
        return self.draws.normal_vectors("motion")

    @cached_property
    def overdensity(self) -> np.ndarray:
        """The density of all matter around each particle, over the mean."""
        in_halos = nfw_overdensity(self.depth, self.epoch.concentration[self.halo])
        return self.merge(in_halos, self.epoch.diffuse_density[self.sites[self.outside]])

    def potential(self) -> np.ndarray:
        """As stored: times a."""
        concentration = self.epoch.concentration[self.halo]
        well = np.log1p(concentration * self.depth) / (self.depth * nfw_mass(concentration))
        in_halos = -self.epoch.a * self.epoch.circular_speed[self.halo] ** 2 * well
        return self.merge(in_halos, -5e3 * np.log(self.overdensity[self.outside]))

    def identity(self, family: int) -> np.ndarray:
        """IDs from 1. Dark matter is family 0, baryons 1 and tracers 2."""
        return self.sites.astype(np.uint64) + (family * self.epoch.lattice.site_count + 1)

    def matter_density(self) -> np.ndarray:
        return self.overdensity * self.epoch.cosmology.mean_density

    def neighbour_radius(self) -> np.ndarray:
        cells = np.cbrt(3 * _SUBFIND_NEIGHBOURS / (4 * np.pi * self.overdensity))
        return cells * self.epoch.lattice.spacing

    def tracer_parents(self) -> np.ndarray:
        """Some tracers have moved on to the next site, so that parents carry none, one or two."""
        moved = self.draws.uniform("tracer") < 0.3 * self.epoch.a
        count = self.epoch.lattice.site_count
        return ((self.sites + moved) % count).astype(np.uint64) + (count + 1)


NBODY_FIELDS: FieldMakers = {
    "Coordinates": lambda p: p.wrap(p.position),
    "Velocities": lambda p: p.velocity,
    "ParticleIDs": lambda p: p.identity(0),
}

DARK_MATTER_FIELDS: FieldMakers = {
    **NBODY_FIELDS,
    "Potential": lambda p: p.potential(),
    "SubfindHsml": lambda p: p.neighbour_radius(),
    "SubfindDensity": lambda p: p.matter_density(),
    "SubfindDMDensity": lambda p: p.matter_density() * (1 - p.epoch.cosmology.baryon_fraction),
    "SubfindVelDisp": lambda p: 3**0.5 * p.dispersion,
}

TRACER_FIELDS: FieldMakers = {
    "TracerID": lambda p: p.identity(2),
    "ParentID": lambda p: p.tracer_parents(),
}
