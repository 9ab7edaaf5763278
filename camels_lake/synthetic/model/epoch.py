"""Gravity at one time: where the halos and the matter between them are, and how they move."""

from functools import cached_property

import numpy as np

from camels_lake.runtime.threads import thread_map
from camels_lake.schema.outputs import SCALE_FACTORS
from camels_lake.synthetic.model.cosmology import GRAVITY, MPC
from camels_lake.synthetic.model.halos import NO_HALO, HaloModel, follow_to_roots
from camels_lake.synthetic.model.lattice import split_into_blocks
from camels_lake.synthetic.model.random_draws import RandomDraws

HALO_OVERDENSITY = 200  # times the mean density


def output_scale_factor(snapshot: int, seed: int) -> float:
    """A run writes at one of its own time steps near the nominal time, and ends just short of 1."""
    if snapshot == len(SCALE_FACTORS) - 1:
        return float(np.nextafter(1, 0))
    miss = RandomDraws(seed, np.array([snapshot])).uniform("output time", -1e-3, 1e-3)
    return SCALE_FACTORS[snapshot] * (1 + float(miss[0]))


class Epoch:
    """One snapshot without its baryonic physics, shared by a hydro run and its twin.

    By halo: `count` (its own sites so far; 0 before it forms), `bound` (those in a subhalo),
    `holder` (the halo that it has merged into, or itself) and `central` (of its group). Of a
    holder, with all that it holds: `mass`, `radius`, `concentration`, `speed` (circular),
    `position` and `velocity`.
    By site: `displacement`. Velocities are peculiar, without the files' factor of sqrt(a).
    """

    def __init__(self, halos: HaloModel, a: float) -> None:
        self.halos, self.a, self.redshift = halos, a, 1 / a - 1
        self.lattice = lattice = halos.lattice
        self.cosmology = cosmology = lattice.cosmology
        self.growth, self.velocity_per_displacement = (
            cosmology.growth_factor(a),
            cosmology.velocity_per_displacement(a),
        )

        # Scales that have collapsed are filtered out, or shell crossing would blur the filaments.
        radii = np.geomspace(20 * MPC, 1e-3 * MPC, 64)
        self.smoothing = 0.45 * float(np.interp(2.0, self.growth * cosmology.sigma(radii), radii))
        self.displacement = lattice.displacement(self.smoothing)
        self.displacement *= self.growth

        self.site_count, self.bound_count = (
            halos.site_counts_at(self.redshift),
            halos.bound_counts_at(self.redshift),
        )
        self.central = self._last_host(self.redshift < halos.infall_redshift)
        self.merged_into = self._last_host(self.redshift < halos.merger_redshift)
        itself = halos.draws.ids
        self.is_satellite = (self.central != itself) & (self.merged_into == itself)

        self.mass = np.maximum(self.sum_over_merged(self.site_count), 1) * lattice.site_mass
        self.radius = np.cbrt(
            3 * self.mass / (4 * np.pi * HALO_OVERDENSITY * cosmology.mean_density)
        )
        self.circular_speed = np.sqrt(GRAVITY * self.mass / (a * self.radius))
        typical = 14 * (self.mass / 200) ** -0.08 * a * cosmology.sigma8 / 0.8
        typical *= (cosmology.omega_matter / 0.3) ** -0.2  # an early core, in a thinner background
        self.concentration = np.maximum(typical * halos.draws.lognormal("concentration", 0.2), 3)

        self.position, self.velocity = self._centres_of_mass()
        self._put_satellites_in_orbit()

    def halo_of(self, sites: np.ndarray) -> np.ndarray:
        """The halo that holds each site now, or NO_HALO."""
        owner = self.halos.owner[sites]
        is_held = (owner != NO_HALO) & (self.halos.rank[sites] < self.site_count[owner])
        return np.where(is_held, self.merged_into[owner], NO_HALO)

    def sum_over_merged(self, amounts: np.ndarray) -> np.ndarray:
        """Each halo's own amount plus those of the halos that have merged into it."""
        return np.bincount(self.merged_into, amounts, len(amounts))

    def member_sites(self) -> np.ndarray:
        """The sites in halos, by halo number and then by rank."""
        halos = self.halos
        return halos.member_sites(halos.draws.ids, np.zeros_like(self.site_count), self.site_count)

    @cached_property
    def diffuse_density(self) -> np.ndarray:
        """Lognormal density over the mean, by site, such that the diffuse sites fill the box."""
        lattice = self.lattice
        density = lattice.overdensity(self.smoothing, lattice.side).ravel()
        density *= 0.7 * self.growth
        np.exp(density, out=density)

        def volume(sites: np.ndarray) -> float:
            return float(np.sum(1 / density[sites[self.halo_of(sites) == NO_HALO]], dtype=float))

        density *= sum(map(volume, split_into_blocks(lattice.morton_order))) / lattice.site_count
        return density

    def _last_host(self, has_joined: np.ndarray) -> np.ndarray:
        parent = np.where(has_joined, self.halos.host, self.halos.draws.ids)
        return follow_to_roots(parent, has_joined)[0]

    def _centres_of_mass(self) -> tuple[np.ndarray, np.ndarray]:
        """Collapsing onto its own centre of mass leaves the large scales as they were."""
        halos, lattice, half = self.halos, self.lattice, self.lattice.side // 2
        peak = lattice.cells_of(halos.members[halos.first_member])

        def sums(sites: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            halo = halos.owner[sites]
            steps = (lattice.cells_of(sites) - peak[halo] + half) % lattice.side - half
            starts = np.flatnonzero(np.diff(halo, prepend=NO_HALO))
            values = np.hstack([steps * lattice.spacing, self.displacement[sites]])
            return halo[starts], np.add.reduceat(values, starts)

        totals = np.zeros((len(self.site_count), 6))
        for halo, partial in thread_map(sums, split_into_blocks(self.member_sites())):
            totals[halo] += partial
        offset, displacement = np.hsplit(totals / np.maximum(self.site_count, 1)[:, None], 2)
        return (
            peak + 0.5
        ) * lattice.spacing + offset + displacement, self.velocity_per_displacement * displacement

    def _put_satellites_in_orbit(self) -> None:
        """Circular orbits that shrink from the host's edge."""
        halos, satellites = self.halos, np.flatnonzero(self.is_satellite)
        host, draws = (
            self.merged_into[halos.host[satellites]],
            RandomDraws(self.lattice.seed, satellites),
        )
        elapsed = np.log(self.a * (1 + halos.infall_redshift[satellites]))
        left = -np.log(self.a * (1 + halos.merger_redshift[satellites]))
        distance = self.radius[host] * (0.05 + 0.85 * left / (elapsed + left))
        entry = draws.unit_vectors("entry")
        across = np.cross(entry, draws.unit_vectors("orbit"))
        across /= np.linalg.norm(across, axis=1, keepdims=True)
        cos, sin = np.cos(8 * elapsed)[:, None], np.sin(8 * elapsed)[:, None]
        outward, forward = cos * entry + sin * across, cos * across - sin * entry

        # A satellite may orbit another one.
        parent, steps = halos.draws.ids.copy(), np.zeros((len(self.site_count), 6))
        parent[satellites] = host
        steps[satellites, :3] = distance[:, None] * outward
        steps[satellites, 3:] = self.circular_speed[host, None] * forward
        central, steps = follow_to_roots(parent, steps)
        self.position = self.position[central] + steps[:, :3]
        self.velocity = self.velocity[central] + steps[:, 3:]


NO_ROW = -1


class GroupMembership:
    """Longest group first; in each its subhalos by length, and then the unbound rest.

    `lengths` has two rows: how many particles each halo's own bound sites bring, and its others.
    `groups` and `subhalos` are the halo of each catalog row, and `sites` all their members.
    """

    def __init__(self, epoch: Epoch, lengths: np.ndarray) -> None:
        self.epoch, count = epoch, len(epoch.site_count)
        self.group_lengths = np.bincount(epoch.central, lengths.sum(axis=0), count)
        self.groups = np.argsort(-self.group_lengths, kind="stable")
        self.groups = self.groups[: np.count_nonzero(self.group_lengths)]
        self.group_row = _rows(self.groups, count)[epoch.central]

        bound = epoch.sum_over_merged(lengths[0])
        alive = np.flatnonzero(bound)
        self.subhalos = alive[np.lexsort((-bound[alive], self.group_row[alive]))]
        self.subhalo_row = _rows(self.subhalos, count)[epoch.merged_into]

        # Each halo has two runs of sites, its bound ones and the rest.
        halo = np.tile(np.arange(count), 2)
        start, stop = (
            np.append(0 * epoch.bound_count, epoch.bound_count),
            np.append(epoch.bound_count, epoch.site_count),
        )
        place = np.append(self.subhalo_row, np.full(count, count))
        order = np.lexsort((place, self.group_row[halo]))
        self.sites = epoch.halos.member_sites(halo[order], start[order], stop[order])

    @classmethod
    def for_nbody(cls, epoch: Epoch) -> "GroupMembership":
        return cls(epoch, np.stack([epoch.bound_count, epoch.site_count - epoch.bound_count]))

    def group_of(self, sites: np.ndarray) -> np.ndarray:
        return self.group_row[self.epoch.halos.owner[sites]]

    def subhalo_of(self, sites: np.ndarray) -> np.ndarray:
        """NO_ROW for a group's unbound rest."""
        owner, rank = self.epoch.halos.owner[sites], self.epoch.halos.rank[sites]
        return np.where(rank < self.epoch.bound_count[owner], self.subhalo_row[owner], NO_ROW)


def _rows(halos: np.ndarray, count: int) -> np.ndarray:
    rows = np.full(count, NO_ROW)
    rows[halos] = np.arange(len(halos))
    return rows
