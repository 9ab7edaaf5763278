"""Gravity at one time: where the halos and the matter between them are, and how they move."""

from functools import cached_property

import numpy as np

from camels_lake.resources import in_order
from camels_lake.schema.outputs import SCALE_FACTORS
from camels_lake.synthetic.cosmology import GRAVITY, MPC
from camels_lake.synthetic.draws import Draws
from camels_lake.synthetic.halos import NO_HALO, Halos
from camels_lake.synthetic.lattice import blocks

HALO_OVERDENSITY = 200  # times the mean density
BOUND_SHARE = 0.9  # of a central's sites; the last to arrive are the group's unbound rest


def output_time(snapshot: int, seed: int) -> float:
    """A run writes at one of its own time steps near the nominal time, and ends just short of 1."""
    if snapshot == len(SCALE_FACTORS) - 1:
        return float(np.nextafter(1, 0))
    miss = Draws(seed, np.array([snapshot])).uniform("output time", -1e-3, 1e-3)
    return SCALE_FACTORS[snapshot] * (1 + float(miss[0]))


class Epoch:
    """One snapshot without its baryonic physics, shared by a hydro run and its twin.

    By halo: `count` (sites held; 0 before it forms), `central` (of its group: itself, unless it is
    a satellite), `mass`, `radius`, `concentration`, `speed` (circular), `position` and `velocity`.
    By site: `displacement`. Velocities are peculiar, without the files' factor of sqrt(a).
    """

    def __init__(self, halos: Halos, a: float) -> None:
        self.halos, self.a, self.redshift = halos, a, 1 / a - 1
        self.lattice = lattice = halos.lattice
        self.cosmology = cosmology = lattice.cosmology
        self.growth, self.flow_rate = cosmology.growth(a), cosmology.flow_rate(a)

        # Scales that have collapsed are filtered out, or shell crossing would blur the filaments.
        radii = np.geomspace(20 * MPC, 1e-3 * MPC, 64)
        self.smoothing = 0.45 * float(np.interp(2.0, self.growth * cosmology.sigma(radii), radii))
        self.displacement = lattice.displacement(self.smoothing)
        self.displacement *= self.growth

        self.count = halos.sites_at(self.redshift)
        inside = (self.redshift < halos.last_growth) & (self.count[halos.host] > 2 * halos.size)
        self.central = np.where(inside, halos.host, halos.draws.things)
        self.is_satellite = self.central != halos.draws.things

        self.mass = np.maximum(self.count, 1) * lattice.site_mass
        self.radius = np.cbrt(3 * self.mass / (4 * np.pi * HALO_OVERDENSITY * cosmology.density))
        self.speed = np.sqrt(GRAVITY * self.mass / (a * self.radius))
        typical = 10 * (self.mass / 200) ** -0.08 * a * cosmology.sigma8 / 0.8
        self.concentration = np.maximum(typical * halos.draws.scatter("concentration", 0.2), 3)

        self.position, self.velocity = self._centres_of_mass()
        self._put_satellites_in_orbit()

    def halo_of(self, sites: np.ndarray) -> np.ndarray:
        """The halo that holds each site now, or NO_HALO."""
        owner = self.halos.owner[sites]
        return np.where(self.halos.rank[sites] < self.count[owner], owner, NO_HALO)

    def members(self) -> np.ndarray:
        """The sites in halos, by halo number and then by rank."""
        halos = self.halos
        return halos.member_sites(halos.draws.things, np.zeros_like(self.count), self.count)

    @cached_property
    def diffuse_density(self) -> np.ndarray:
        """Lognormal density over the mean, by site, such that the diffuse sites fill the box."""
        lattice = self.lattice
        density = lattice.overdensity(self.smoothing, lattice.side).ravel()
        density *= 0.7 * self.growth
        np.exp(density, out=density)

        def volume(sites: np.ndarray) -> float:
            return float(np.sum(1 / density[sites[self.halo_of(sites) == NO_HALO]], dtype=float))

        density *= sum(map(volume, blocks(lattice.curve))) / lattice.count
        return density

    def _centres_of_mass(self) -> tuple[np.ndarray, np.ndarray]:
        """Collapsing onto its own centre of mass leaves the large scales as they were."""
        halos, lattice, half = self.halos, self.lattice, self.lattice.side // 2
        peak = lattice.cells(halos.members[halos.first])

        def sums(sites: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            halo = halos.owner[sites]
            steps = (lattice.cells(sites) - peak[halo] + half) % lattice.side - half
            starts = np.flatnonzero(np.diff(halo, prepend=NO_HALO))
            values = np.hstack([steps * lattice.spacing, self.displacement[sites]])
            return halo[starts], np.add.reduceat(values, starts)

        totals = np.zeros((len(self.count), 6))
        for halo, partial in in_order(sums, blocks(self.members())):
            totals[halo] += partial
        offset, displacement = np.hsplit(totals / np.maximum(self.count, 1)[:, None], 2)
        return (peak + 0.5) * lattice.spacing + offset + displacement, self.flow_rate * displacement

    def _put_satellites_in_orbit(self) -> None:
        """Circular orbits that shrink from the host's edge."""
        satellites = np.flatnonzero(self.is_satellite)
        host, draws = self.central[satellites], Draws(self.lattice.seed, satellites)
        elapsed = np.log(self.a * (1 + self.halos.last_growth[satellites]))
        distance = self.radius[host] * np.exp(-draws.uniform("sinking", 1, 2.5) * elapsed)
        entry = draws.direction("entry")
        across = np.cross(entry, draws.direction("orbit"))
        across /= np.linalg.norm(across, axis=1, keepdims=True)
        cos, sin = np.cos(8 * elapsed)[:, None], np.sin(8 * elapsed)[:, None]
        outward, forward = cos * entry + sin * across, cos * across - sin * entry
        self.position[satellites] = self.position[host] + distance[:, None] * outward
        self.velocity[satellites] = self.velocity[host] + self.speed[host, None] * forward
