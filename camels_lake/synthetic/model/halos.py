"""The halos' whole history: patches of the lattice around its peaks collapse from the inside out.

A halo's number and its sites never change, so catalogs, trees and twins agree by construction.
Nothing here depends on astrophysics.
"""

import numpy as np

from camels_lake.runtime.compiling import kernel
from camels_lake.synthetic.model.lattice import Lattice
from camels_lake.synthetic.model.random_draws import RandomDraws

NO_HALO = -1
# The share of a central's own sites that is bound. The last to arrive stay unbound in its group.
BOUND_SHARE = 0.9

# The share of today's mass that is in halos, at any resolution, in the fiducial cosmology.
_HALO_SHARE = 0.5
_LARGEST_SHARE = 0.06  # The largest share of the box that one halo may have.
_SEARCH_VOLUME_FACTOR = 4  # A halo looks for free sites within this many times its own volume.
# Roughly this share of the box is in each fourfold step of the cumulative halo count.
_BAND_SHARE = 0.1


class HaloModel:
    """Every halo that ever forms in a box, roughly the largest first.

    Each halo is a fixed patch of the sites (the particles) of `lattice`, which it accretes in turn.

    Attributes
    ----------
    members
        The sites of all halos, one halo after another, each in order of accretion.
    first_member, final_site_count
        For each halo, where its sites start in `members`, and how many it ends up with.
    host
        For each halo, the halo that it falls into, or its own number.
    infall_redshift
        For each halo, the redshift at which it stops growing and falls into its host.
    merger_redshift
        For each halo, the redshift at which it dissolves in its host; negative if not by today.
    is_unbound
        For each halo, whether it is a group that never contains a subhalo.
    owner, rank
        For each site, its halo or `NO_HALO`, and its position in that halo's order of accretion.
    """

    def __init__(self, lattice: Lattice) -> None:
        """Draw the halos, and give them lattice sites, growth rates, hosts and merger times."""
        self.lattice = lattice
        # Coarse boxes accept smaller halos than a finder would, or they would have next to none.
        self.min_sites = int(np.clip(lattice.side // 8, 2, 10))
        target_sizes = _draw_halo_sizes(lattice, 2 * self.min_sites)
        self.draws = RandomDraws(lattice.seed, np.arange(len(target_sizes)))

        self.owner = np.full(lattice.site_count, NO_HALO, np.int32)
        self.rank = np.zeros(lattice.site_count, np.int32)
        self.members = np.zeros(target_sizes.sum(), lattice.index_type)
        self.first_member = np.cumsum(target_sizes) - target_sizes
        self.final_site_count = np.zeros_like(target_sizes)
        neighbour = self._claim_patches(target_sizes)

        self.final_mass = target_sizes * lattice.site_mass
        # With less matter, structure stops growing sooner, so more of it was in place early.
        typical_rate = (
            0.6 * (self.final_mass / 1e3) ** 0.06 * (lattice.cosmology.omega_matter / 0.3) ** 0.25
        )
        self.growth_rate = typical_rate * self.draws.lognormal("rate", 0.15)

        sizes = self.final_site_count
        falls_in = (2 * sizes <= sizes[neighbour]) & (sizes >= self.min_sites)
        falls_in &= self.draws.uniform("falls") < 0.75
        self.host = np.where(falls_in, neighbour, self.draws.ids)
        self.infall_redshift, self.merger_redshift = self._schedule_mergers(falls_in)
        self.is_unbound = (sizes < 4 * self.min_sites) & (self.draws.uniform("loose") < 0.1)
        self.is_unbound[falls_in] = self.is_unbound[self.host[falls_in]] = False

    def site_counts_at(self, redshift: float) -> np.ndarray:
        """Return how many sites each halo has at a redshift, or 0 if it is too small to count.

        Only its own sites count, and not those of the halos that have fallen into it.
        """
        share = np.exp(-self.growth_rate * np.maximum(redshift - self.infall_redshift, 0))
        counts = np.ceil(self.final_site_count * share).astype(np.int64)
        return np.where(counts >= self.min_sites, counts, 0)

    def bound_counts_at(self, redshift: float) -> np.ndarray:
        """Return how many of each halo's sites are bound in a subhalo: all of them after infall."""
        share = np.where(redshift < self.infall_redshift, 1, BOUND_SHARE) * ~self.is_unbound
        return np.ceil(share * self.site_counts_at(redshift)).astype(np.int64)

    def binding_redshift(self, sites: np.ndarray) -> np.ndarray:
        """Return a redshift below which each site is bound to its halo, which may be negative.

        All the sites must belong to halos. The value means nothing in a halo that `is_unbound`.
        """
        halo = self.owner[sites]
        share = (
            np.maximum(self.rank[sites] / BOUND_SHARE, self.min_sites - 1)
            / self.final_site_count[halo]
        )
        return self.infall_redshift[halo] - np.log(share) / self.growth_rate[halo]

    def member_sites(self, halos: np.ndarray, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """Return the sites of ranks `start` to `stop` of each of `halos`, halo after halo.

        A rank is a position in the halo's order of accretion. `start` and `stop` have an entry for
        each of `halos`, and `stop` is excluded.
        """
        lengths = stop - start
        shift = self.first_member[halos] + start - (np.cumsum(lengths) - lengths)
        rows = np.repeat(shift.astype(self.members.dtype), lengths)
        rows += np.arange(len(rows), dtype=rows.dtype)
        return self.members[rows]

    def _schedule_mergers(self, falls_in: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the infall redshift and the merger redshift of each halo.

        A halo falls in while its host is still growing but is already the larger. Heavy halos sink
        faster. Halos for which the mask `falls_in` is false get 0 and a negative redshift.
        """
        ratio = np.where(
            falls_in,
            self.final_site_count[self.host] / np.maximum(self.final_site_count, 1),
            np.inf,
        )
        earliest = np.minimum(np.log(ratio / 1.3) / self.growth_rate[self.host], 2.5)
        _, infall = follow_to_roots(self.host, falls_in * earliest * self.draws.uniform("infall"))
        # The time to sink, in ln a.
        sinking = 0.12 * ratio**0.6 * self.draws.lognormal("sinking", 0.3)
        # The cap keeps the redshift above -1, which would be infinitely far in the future.
        return infall, (1 + infall) * np.exp(-np.minimum(sinking, 10)) - 1

    def _claim_patches(self, target_sizes: np.ndarray) -> np.ndarray:
        """Assign each halo up to `target_sizes` sites, and return each one's neighbour.

        The neighbour is the first earlier halo that it touches, or itself. This fills `owner`,
        `rank`, `members` and `final_site_count` in place.
        """
        lattice, neighbour = self.lattice, np.arange(len(target_sizes))
        offsets = _nearest_offsets(_SEARCH_VOLUME_FACTOR * target_sizes[0], lattice.side)
        # The scales ignore the cosmology, so that runs with the same phases pick the same peaks.
        start, stop = 0, 4
        while start < len(target_sizes):
            halos = np.arange(start, min(stop, len(target_sizes)))
            typical = max(_BAND_SHARE * lattice.site_count / (stop - start), 2 * self.min_sites)
            peaks = _candidate_centres(lattice, _radius_of_volume(typical))
            outputs = self.owner, self.rank, self.members, self.final_site_count, neighbour
            _claim_sites(
                halos, target_sizes, self.first_member, peaks, offsets, lattice.side, *outputs
            )
            start, stop = stop, 4 * stop
        return neighbour


def follow_to_roots(parent: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the root of each element's chain of parents, and the sum of `steps` along the chain.

    A root is its own parent, and must have a step of 0.
    """
    while (parent[parent] != parent).any():
        parent, steps = parent[parent], steps + steps[parent]
    return parent, steps


def _draw_halo_sizes(lattice: Lattice, min_size: int) -> np.ndarray:
    """Return halo sizes in sites, descending, from a mass function scaled to a share of the box."""
    sizes = np.geomspace(max(_LARGEST_SHARE * lattice.site_count, 2 * min_size), min_size, 128)
    log_abundance = lattice.cosmology.log_mass_function(sizes * lattice.site_mass)
    abundance = np.exp(log_abundance - log_abundance.max())
    # This exponent makes the spectra depend on Omega0 and sigma8 about as those of CAMELS do.
    share = np.clip(
        _HALO_SHARE * lattice.cosmology.relative_halo_scale_amplitude() ** 1.1, 0.15, 0.7
    )
    total = share * lattice.site_count
    cumulative_count = np.cumsum(abundance) * total / (abundance @ sizes)
    # Draw one halo in each unit interval of the cumulative count, so that no box is extreme.
    order = np.arange(int(np.ceil(cumulative_count[-1])))
    drawn = np.interp(
        order + RandomDraws(lattice.seed, order).uniform("size", 0.2, 0.8), cumulative_count, sizes
    )
    return np.rint(drawn).astype(np.int64)


def _radius_of_volume(volume: float) -> float:
    """Return the radius of a sphere with this volume."""
    return float(np.cbrt(3 * volume / (4 * np.pi)))


def _nearest_offsets(volume: int, side: int) -> np.ndarray:
    """Return the `volume` lattice offsets nearest to the origin, (n, 3), the nearest first."""
    width = min(2 * int(_radius_of_volume(volume)) + 3, side)
    steps = np.arange(width, dtype=np.int32) - width // 2
    x, y, z = np.ix_(steps, steps, steps)
    nearest = np.argsort(x * x + y * y + z * z, axis=None, kind="stable")[:volume]
    return np.stack([steps[index] for index in np.unravel_index(nearest, (width,) * 3)], axis=1)


def _candidate_centres(lattice: Lattice, radius: float) -> np.ndarray:
    """Return sites about `radius` cells apart: first density maxima, then the rest, by height."""
    side = max(lattice.side // round(radius), 2)
    height = lattice.overdensity(0.45 * radius * lattice.spacing, side)
    is_peak = height > 0
    for axis in range(3):
        for step in (-1, 1):
            is_peak &= height > np.roll(height, step, axis)
    height[is_peak] += height.max()
    order = np.argsort(-height, axis=None, kind="stable")
    steps = np.arange(side) * lattice.side // side
    x, y, z = np.ix_(steps, steps, steps)
    return ((x * lattice.side + y) * lattice.side + z).ravel()[order]


@kernel
def _claim_sites(
    halos: np.ndarray,
    target_sizes: np.ndarray,
    first: np.ndarray,
    peaks: np.ndarray,
    offsets: np.ndarray,
    side: int,
    owner: np.ndarray,
    rank: np.ndarray,
    members: np.ndarray,
    size: np.ndarray,
    neighbour: np.ndarray,
) -> None:
    """Let each of `halos` in turn take the next free site of `peaks` and the free sites near it.

    `target_sizes` and `first` (the start in `members`) are by halo, and `offsets` is (n, 3) in
    cells, the nearest first. The outputs are `owner` and `rank` by site, `members`, and `size` and
    `neighbour` (the lowest-numbered halo that it touches) by halo.
    """
    placed = 0
    for peak in peaks:
        if placed == len(halos):
            return
        if owner[peak] != NO_HALO:
            continue
        halo = halos[placed]
        placed += 1
        x, y, z = peak // side**2, peak // side % side, peak % side
        for step in range(min(_SEARCH_VOLUME_FACTOR * target_sizes[halo], len(offsets))):
            row = (x + offsets[step, 0]) % side * side + (y + offsets[step, 1]) % side
            site = row * side + (z + offsets[step, 2]) % side
            if owner[site] != NO_HALO:
                neighbour[halo] = min(neighbour[halo], owner[site])
                continue
            owner[site], rank[site] = halo, size[halo]
            members[first[halo] + size[halo]] = site
            size[halo] += 1
            if size[halo] == target_sizes[halo]:
                break
