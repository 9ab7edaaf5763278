"""Gravity at one time: where the halos and the matter between them are, and how they move."""

from functools import cached_property

import numpy as np

from camels_lake.resources import thread_map
from camels_lake.schema.outputs import SCALE_FACTORS
from camels_lake.synthetic.cosmology import GRAVITY, MPC
from camels_lake.synthetic.draws import Draws
from camels_lake.synthetic.halos import NO_HALO, Halos, follow
from camels_lake.synthetic.lattice import blocks

HALO_OVERDENSITY = 200  # times the mean density


def output_time(snapshot: int, seed: int) -> float:
    """A run writes at one of its own time steps near the nominal time, and ends just short of 1."""
    if snapshot == len(SCALE_FACTORS) - 1:
        return float(np.nextafter(1, 0))
    miss = Draws(seed, np.array([snapshot])).uniform("output time", -1e-3, 1e-3)
    return SCALE_FACTORS[snapshot] * (1 + float(miss[0]))


class Epoch:
    """One snapshot without its baryonic physics, shared by a hydro run and its twin.

    By halo: `count` (its own sites so far; 0 before it forms), `bound` (those in a subhalo),
    `holder` (the halo that it has merged into, or itself) and `central` (of its group). Of a
    holder, with all that it holds: `mass`, `radius`, `concentration`, `speed` (circular),
    `position` and `velocity`.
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

        self.count, self.bound = halos.sites_at(self.redshift), halos.bound_at(self.redshift)
        self.central = self._last_host(self.redshift < halos.last_growth)
        self.holder = self._last_host(self.redshift < halos.merger)
        itself = halos.draws.things
        self.is_satellite = (self.central != itself) & (self.holder == itself)

        self.mass = np.maximum(self.held(self.count), 1) * lattice.site_mass
        self.radius = np.cbrt(3 * self.mass / (4 * np.pi * HALO_OVERDENSITY * cosmology.density))
        self.speed = np.sqrt(GRAVITY * self.mass / (a * self.radius))
        typical = 14 * (self.mass / 200) ** -0.08 * a * cosmology.sigma8 / 0.8
        typical *= (cosmology.matter / 0.3) ** -0.2  # an early core, in a thinner background
        self.concentration = np.maximum(typical * halos.draws.scatter("concentration", 0.2), 3)

        self.position, self.velocity = self._centres_of_mass()
        self._put_satellites_in_orbit()

    def halo_of(self, sites: np.ndarray) -> np.ndarray:
        """The halo that holds each site now, or NO_HALO."""
        owner = self.halos.owner[sites]
        is_held = (owner != NO_HALO) & (self.halos.rank[sites] < self.count[owner])
        return np.where(is_held, self.holder[owner], NO_HALO)

    def held(self, amounts: np.ndarray) -> np.ndarray:
        """Each halo's own amount plus those of the halos that have merged into it."""
        return np.bincount(self.holder, amounts, len(amounts))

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

    def _last_host(self, has_joined: np.ndarray) -> np.ndarray:
        parent = np.where(has_joined, self.halos.host, self.halos.draws.things)
        return follow(parent, has_joined)[0]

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
        for halo, partial in thread_map(sums, blocks(self.members())):
            totals[halo] += partial
        offset, displacement = np.hsplit(totals / np.maximum(self.count, 1)[:, None], 2)
        return (peak + 0.5) * lattice.spacing + offset + displacement, self.flow_rate * displacement

    def _put_satellites_in_orbit(self) -> None:
        """Circular orbits that shrink from the host's edge."""
        halos, satellites = self.halos, np.flatnonzero(self.is_satellite)
        host, draws = self.holder[halos.host[satellites]], Draws(self.lattice.seed, satellites)
        elapsed = np.log(self.a * (1 + halos.last_growth[satellites]))
        left = -np.log(self.a * (1 + halos.merger[satellites]))
        distance = self.radius[host] * (0.05 + 0.85 * left / (elapsed + left))
        entry = draws.direction("entry")
        across = np.cross(entry, draws.direction("orbit"))
        across /= np.linalg.norm(across, axis=1, keepdims=True)
        cos, sin = np.cos(8 * elapsed)[:, None], np.sin(8 * elapsed)[:, None]
        outward, forward = cos * entry + sin * across, cos * across - sin * entry

        # A satellite may orbit another one.
        parent, steps = halos.draws.things.copy(), np.zeros((len(self.count), 6))
        parent[satellites] = host
        steps[satellites, :3] = distance[:, None] * outward
        steps[satellites, 3:] = self.speed[host, None] * forward
        central, steps = follow(parent, steps)
        self.position = self.position[central] + steps[:, :3]
        self.velocity = self.velocity[central] + steps[:, 3:]
