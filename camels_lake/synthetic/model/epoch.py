"""The positions and velocities of halos and diffuse matter at one time, and their catalog order."""

from functools import cached_property

import numpy as np

from camels_lake.runtime.threads import thread_map
from camels_lake.synthetic.model.cosmology import GRAVITY, MPC
from camels_lake.synthetic.model.halos import NO_HALO, HaloModel, follow_to_roots
from camels_lake.synthetic.model.lattice import split_into_blocks
from camels_lake.synthetic.model.random_draws import RandomDraws

HALO_OVERDENSITY = 200  # A halo's mean density, in units of the mean density of the universe.
NO_ROW = -1  # The catalog row or tree node of something that has none.


def output_scale_factor(snapshot: int, nominal: float, seed: int) -> float:
    """Return a snapshot's scale factor, which as in real runs is slightly off the `nominal` one.

    A real run writes at one of its own time steps, and ends just short of a = 1. The run's `seed`
    fixes the offset, which is at most 0.1%.
    """
    if nominal == 1:
        return float(np.nextafter(1, 0))
    deviation = RandomDraws(seed, np.array([snapshot])).uniform("output time", -1e-3, 1e-3)
    return nominal * (1 + float(deviation[0]))


class Epoch:
    """The matter at the scale factor `a`, under gravity alone. A hydro run shares it with its twin.

    It is the state of the model `halos` at that time. Lengths are in comoving kpc/h and masses in
    1e10 Msun/h. Velocities are peculiar and in km/s, without the factor of sqrt(a) that snapshot
    files have. Arrays by halo have an entry for every halo of the model, even one not yet formed.

    Attributes
    ----------
    site_count, bound_count
        For each halo, its own sites so far (0 before it forms), and those of them in a subhalo.
    merged_into
        For each halo, the surviving halo that it has merged into, or itself.
    central, is_satellite
        For each halo, the central of its group, and whether it survives in orbit around that.
    mass, radius, concentration, circular_speed, position, velocity
        The properties of each surviving halo, including all that has merged into it.
    displacement
        For each site, its Zel'dovich displacement.
    """

    def __init__(self, halos: HaloModel, a: float) -> None:
        """Compute the displacement field, and each halo's host, mass, size and motion at `a`."""
        self.halos, self.a, self.redshift = halos, a, 1 / a - 1
        self.lattice = lattice = halos.lattice
        self.cosmology = cosmology = lattice.cosmology
        self.growth = cosmology.growth_factor(a)
        self.velocity_per_displacement = cosmology.velocity_per_displacement(a)

        # Scales that have collapsed are filtered out, or shell crossing would blur the filaments.
        radii = np.geomspace(20 * MPC, 1e-3 * MPC, 64)
        self.smoothing = 0.45 * float(np.interp(2.0, self.growth * cosmology.sigma(radii), radii))
        self.displacement = lattice.displacement(self.smoothing)
        self.displacement *= self.growth

        self.site_count = halos.site_counts_at(self.redshift)
        self.bound_count = halos.bound_counts_at(self.redshift)
        self.central = self._outermost_host(self.redshift < halos.infall_redshift)
        self.merged_into = self._outermost_host(self.redshift < halos.merger_redshift)
        itself = halos.draws.ids
        self.is_satellite = (self.central != itself) & (self.merged_into == itself)

        self.mass = np.maximum(self.sum_over_merged(self.site_count), 1) * lattice.site_mass
        self.radius = np.cbrt(
            3 * self.mass / (4 * np.pi * HALO_OVERDENSITY * cosmology.mean_density)
        )
        self.circular_speed = np.sqrt(GRAVITY * self.mass / (a * self.radius))
        typical = 14 * (self.mass / 200) ** -0.08 * a * cosmology.sigma8 / 0.8
        # With less matter, a core forms earlier and in a thinner background.
        typical *= (cosmology.omega_matter / 0.3) ** -0.2
        self.concentration = np.maximum(typical * halos.draws.lognormal("concentration", 0.2), 3)

        self.position, self.velocity = self._centres_of_mass()
        self._put_satellites_in_orbit()

    def halo_of(self, sites: np.ndarray) -> np.ndarray:
        """Return the surviving halo that each site is in at this time, or `NO_HALO`."""
        owner = self.halos.owner[sites]
        is_accreted = (owner != NO_HALO) & (self.halos.rank[sites] < self.site_count[owner])
        return np.where(is_accreted, self.merged_into[owner], NO_HALO)

    def sum_over_merged(self, amounts: np.ndarray) -> np.ndarray:
        """Return each surviving halo's amount plus the amounts of the halos merged into it.

        `amounts` and the result have an entry for every halo. One that has merged away gets 0.
        """
        return np.bincount(self.merged_into, amounts, len(amounts))

    def member_sites(self) -> np.ndarray:
        """Return all sites that are in halos at this time, by halo number and then by rank."""
        halos = self.halos
        return halos.member_sites(halos.draws.ids, np.zeros_like(self.site_count), self.site_count)

    @cached_property
    def diffuse_density(self) -> np.ndarray:
        """Each site's lognormal density over the mean, such that diffuse sites fill the box."""
        lattice = self.lattice
        density = lattice.overdensity(self.smoothing, lattice.side).ravel()
        density *= 0.7 * self.growth
        np.exp(density, out=density)

        def volume(sites: np.ndarray) -> float:
            """Return the volume, in cells, of those of the sites that are outside halos."""
            return float(np.sum(1 / density[sites[self.halo_of(sites) == NO_HALO]], dtype=float))

        density *= sum(map(volume, split_into_blocks(lattice.morton_order))) / lattice.site_count
        return density

    def _outermost_host(self, has_joined: np.ndarray) -> np.ndarray:
        """Return where each halo ends up by moving from host to host while `has_joined` is true.

        `has_joined` is a mask by halo, and the result is a halo number for each halo.
        """
        parent = np.where(has_joined, self.halos.host, self.halos.draws.ids)
        return follow_to_roots(parent, has_joined)[0]

    def _centres_of_mass(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the position and the velocity of the centre of mass of each halo's own sites.

        A halo that collapses onto its centre of mass leaves the large scales unchanged.
        """
        halos, lattice, half = self.halos, self.lattice, self.lattice.side // 2
        peak = lattice.cells_of(halos.members[halos.first_member])

        def sums(sites: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Return the halos in a block of sites, and their summed offsets and displacements."""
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
        """Move the satellites onto circular orbits that shrink from their host's edge with time."""
        halos, satellites = self.halos, np.flatnonzero(self.is_satellite)
        host = self.merged_into[halos.host[satellites]]
        draws = RandomDraws(self.lattice.seed, satellites)
        elapsed = np.log(self.a * (1 + halos.infall_redshift[satellites]))
        remaining = -np.log(self.a * (1 + halos.merger_redshift[satellites]))
        distance = self.radius[host] * (0.05 + 0.85 * remaining / (elapsed + remaining))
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


class GroupMembership:
    """Which halo each row of a group catalog is, and the order that this gives the particles.

    The longest group comes first. Within a group, the subhalos come by length, and then the unbound
    particles. `lengths` is (2, halos): the numbers of particles at each halo's own bound sites in
    `epoch`, and at its other sites.

    Attributes
    ----------
    groups, subhalos
        The halo of each catalog row.
    group_row, subhalo_row
        The catalog rows of each halo, or `NO_ROW`.
    sites
        The sites of all groups, in catalog order.
    """

    def __init__(self, epoch: Epoch, lengths: np.ndarray) -> None:
        """Order the groups and their subhalos by decreasing length, and their sites to match."""
        self.epoch, halo_count = epoch, len(epoch.site_count)
        self.group_lengths = np.bincount(epoch.central, lengths.sum(axis=0), halo_count)
        self.groups = np.argsort(-self.group_lengths, kind="stable")
        self.groups = self.groups[: np.count_nonzero(self.group_lengths)]
        self.group_row = _row_of_each_halo(self.groups, halo_count)[epoch.central]

        bound = epoch.sum_over_merged(lengths[0])
        surviving = np.flatnonzero(bound)
        self.subhalos = surviving[np.lexsort((-bound[surviving], self.group_row[surviving]))]
        self.subhalo_row = _row_of_each_halo(self.subhalos, halo_count)[epoch.merged_into]

        # Each halo has two ranges of sites: the bound ones, and the rest.
        halo = np.tile(np.arange(halo_count), 2)
        start = np.append(0 * epoch.bound_count, epoch.bound_count)
        stop = np.append(epoch.bound_count, epoch.site_count)
        order_in_group = np.append(self.subhalo_row, np.full(halo_count, halo_count))
        order = np.lexsort((order_in_group, self.group_row[halo]))
        self.sites = epoch.halos.member_sites(halo[order], start[order], stop[order])

    @classmethod
    def for_nbody(cls, epoch: Epoch) -> "GroupMembership":
        """Return the membership of an N-body run, which has one particle at each site."""
        return cls(epoch, np.stack([epoch.bound_count, epoch.site_count - epoch.bound_count]))

    def group_of(self, sites: np.ndarray) -> np.ndarray:
        """Return the group row of each site. All the sites must be in groups."""
        return self.group_row[self.epoch.halos.owner[sites]]

    def subhalo_of(self, sites: np.ndarray) -> np.ndarray:
        """Return the subhalo row of each site, or `NO_ROW` if the site is unbound in its group.

        All the sites must be in groups.
        """
        owner, rank = self.epoch.halos.owner[sites], self.epoch.halos.rank[sites]
        return np.where(rank < self.epoch.bound_count[owner], self.subhalo_row[owner], NO_ROW)


def _row_of_each_halo(halos: np.ndarray, count: int) -> np.ndarray:
    """Return the index in `halos` of each of `count` halos, or `NO_ROW` if it is not there."""
    rows = np.full(count, NO_ROW)
    rows[halos] = np.arange(len(halos))
    return rows
