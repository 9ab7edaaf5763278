"""Compute the fields that every massive particle has, for a block of sites at a time.

A particle depends only on its site, so any block can be computed alone, and only the fields that
are asked for.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from camels_lake.synthetic.model.epoch import HALO_OVERDENSITY, Epoch
from camels_lake.synthetic.model.halos import BOUND_SHARE, NO_HALO
from camels_lake.synthetic.model.random_draws import RandomDraws

# Maps each stored field to the function that computes it from a block of particles.
FieldMakers = Mapping[str, Callable[[Any], np.ndarray]]

_SUBFIND_NEIGHBOURS = 64


def nfw_mass(x: np.ndarray) -> np.ndarray:
    """Return the mass of an NFW halo within `x` scale radii, up to a constant."""
    return np.log1p(x) - x / (1 + x)


_NFW_RADII = np.geomspace(1e-5, 100, 256)
# The root is nearly linear in the radius at the centre, so it interpolates well.
_NFW_MASS_ROOTS = np.sqrt(nfw_mass(_NFW_RADII))


def nfw_radius(enclosed: np.ndarray, concentration: np.ndarray) -> np.ndarray:
    """Return the radius, in halo radii, that contains the share `enclosed` of an NFW halo."""
    mass_roots = np.sqrt(enclosed * nfw_mass(concentration))
    return np.interp(mass_roots, _NFW_MASS_ROOTS, _NFW_RADII) / concentration


def nfw_overdensity(radius: np.ndarray, concentration: np.ndarray) -> np.ndarray:
    """Return an NFW halo's density over the cosmic mean, at a radius given in halo radii."""
    x = np.maximum(radius, 1e-3) * concentration
    return HALO_OVERDENSITY / 3 * concentration**3 / (nfw_mass(concentration) * x * (1 + x) ** 2)


class MatterParticles:
    """A block of collisionless particles, which lie in NFW halos or on their Zel'dovich paths.

    There is one row for each of `sites`, which are numbers of lattice points, at the time of
    `epoch`. Values are in code units: comoving kpc/h, 1e10 Msun/h and km/s.

    `inside` and `outside` index the rows that are in halos and those that are not. `halo`,
    `enclosed_share` and `scaled_radius` cover only the rows inside. Other values cover all rows.
    """

    def __init__(self, epoch: Epoch, sites: np.ndarray) -> None:
        """Divide the sites into those inside and outside halos, and set up their random draws."""
        self.epoch, self.sites = epoch, sites
        halo = epoch.halo_of(sites)
        self.inside, self.outside = np.flatnonzero(halo != NO_HALO), np.flatnonzero(halo == NO_HALO)
        self.halo = halo[self.inside]
        self.draws = RandomDraws(epoch.lattice.seed, sites)
        self.halo_draws = RandomDraws(epoch.lattice.seed, sites[self.inside])

    def combine(self, inside: np.ndarray | float, outside: np.ndarray | float) -> np.ndarray:
        """Return one column for all rows, from the values inside halos and the values outside."""
        column = np.empty((len(self.sites), *np.shape(inside)[1:]))
        column[self.inside], column[self.outside] = inside, outside
        return column

    @cached_property
    def enclosed_share(self) -> np.ndarray:
        """The share of the halo's mass that lies further in, which is what was accreted earlier.

        The particles of a merged halo keep their shares, and so mix evenly with those of the host.
        """
        halos, sites = self.epoch.halos, self.halo_draws.ids
        rank = halos.rank[sites] + self.halo_draws.uniform("shell")
        return rank / self.epoch.site_count[halos.owner[sites]]

    def profile_radius(self, concentration: np.ndarray) -> np.ndarray:
        """Return NFW radii in halo radii, with the last arrivals moved out to soften the edge.

        `concentration` and the result cover only the rows inside halos.
        """
        unbound = np.maximum(self.enclosed_share - BOUND_SHARE, 0) / (1 - BOUND_SHARE)
        return nfw_radius(self.enclosed_share, concentration) * (1 + unbound**2)

    @cached_property
    def scaled_radius(self) -> np.ndarray:
        """The distance from the halo's centre in halo radii. Its first site is at the centre."""
        halos = self.epoch.halos
        is_first = self.halo_draws.ids == halos.members[halos.first_member[self.halo]]
        return np.where(is_first, 1e-7, self.profile_radius(self.epoch.concentration[self.halo]))

    def lattice_jitter(self, draws: RandomDraws) -> np.ndarray:
        """Return random offsets in cells, which blur the lattice as structure grows."""
        return 0.25 * self.epoch.growth**2 * draws.normal_vectors("stray")

    @cached_property
    def position(self) -> np.ndarray:
        """The comoving positions, (n, 3), not yet wrapped into the box."""
        epoch, lattice, sites = self.epoch, self.epoch.lattice, self.sites[self.outside]
        distance = self.scaled_radius * epoch.radius[self.halo]
        offset = distance[:, None] * self.halo_draws.unit_vectors("offset")
        cells = (
            lattice.cells_of(sites) + 0.5 + self.lattice_jitter(RandomDraws(lattice.seed, sites))
        )
        diffuse = cells * lattice.spacing + epoch.displacement[sites]
        return self.combine(epoch.position[self.halo] + offset, diffuse)

    def wrap(self, position: np.ndarray) -> np.ndarray:
        """Return positions wrapped into the periodic box."""
        size = self.epoch.lattice.box_size
        return position - size * np.floor(position / size)

    @cached_property
    def dispersion(self) -> np.ndarray:
        """The one-dimensional velocity dispersion of the dark matter around each particle."""
        in_halos = 0.75 * self.epoch.circular_speed[self.halo] / np.sqrt(1 + self.scaled_radius)
        return self.combine(in_halos, 20 * self.epoch.growth)

    @cached_property
    def velocity(self) -> np.ndarray:
        """The velocities as snapshots store them: peculiar, and divided by sqrt(a)."""
        epoch = self.epoch
        flow = epoch.velocity_per_displacement * epoch.displacement[self.sites[self.outside]]
        bulk = self.combine(epoch.velocity[self.halo], flow)
        return (bulk + self.dispersion[:, None] * self.random_motion()) / epoch.a**0.5

    def random_motion(self) -> np.ndarray:
        """Return the velocities about the bulk flow, in units of the local dispersion."""
        return self.draws.normal_vectors("motion")

    @cached_property
    def overdensity(self) -> np.ndarray:
        """The density of all matter around each particle, over the mean."""
        in_halos = nfw_overdensity(self.scaled_radius, self.epoch.concentration[self.halo])
        return self.combine(in_halos, self.epoch.diffuse_density[self.sites[self.outside]])

    def potential(self) -> np.ndarray:
        """Return the gravitational potential as snapshots store it: multiplied by a."""
        concentration = self.epoch.concentration[self.halo]
        well = np.log1p(concentration * self.scaled_radius) / (
            self.scaled_radius * nfw_mass(concentration)
        )
        in_halos = -self.epoch.a * self.epoch.circular_speed[self.halo] ** 2 * well
        return self.combine(in_halos, -5e3 * np.log(self.overdensity[self.outside]))

    def particle_ids(self, family: int) -> np.ndarray:
        """Return each particle's ID, which is 1 + its site + `family` times the number of sites.

        `family` is 0 for dark matter, 1 for baryons and 2 for tracers.
        """
        return self.sites.astype(np.uint64) + (family * self.epoch.lattice.site_count + 1)

    def matter_density(self) -> np.ndarray:
        """Return the comoving density of all matter around each particle."""
        return self.overdensity * self.epoch.cosmology.mean_density

    def neighbour_radius(self) -> np.ndarray:
        """Return the radius that contains 64 dark-matter neighbours, as Subfind's `Hsml` does."""
        cells = np.cbrt(3 * _SUBFIND_NEIGHBOURS / (4 * np.pi * self.overdensity))
        return cells * self.epoch.lattice.spacing

    def tracer_parent_ids(self) -> np.ndarray:
        """Return the ID of the baryon particle that carries each tracer.

        Some tracers have moved on to the next site, so that a parent carries none, one or two.
        """
        moved = self.draws.uniform("tracer") < 0.3 * self.epoch.a
        count = self.epoch.lattice.site_count
        return ((self.sites + moved) % count).astype(np.uint64) + (count + 1)


NBODY_FIELDS: FieldMakers = {
    "Coordinates": lambda block: block.wrap(block.position),
    "Velocities": lambda block: block.velocity,
    "ParticleIDs": lambda block: block.particle_ids(0),
}

DARK_MATTER_FIELDS: FieldMakers = {
    **NBODY_FIELDS,
    "Potential": lambda block: block.potential(),
    "SubfindHsml": lambda block: block.neighbour_radius(),
    "SubfindDensity": lambda block: block.matter_density(),
    "SubfindDMDensity": lambda block: (
        block.matter_density() * (1 - block.epoch.cosmology.baryon_fraction)
    ),
    "SubfindVelDisp": lambda block: 3**0.5 * block.dispersion,
}

TRACER_FIELDS: FieldMakers = {
    "TracerID": lambda block: block.particle_ids(2),
    "ParentID": lambda block: block.tracer_parent_ids(),
}
