"""Halos for all time: patches of the lattice around its peaks, which collapse from the inside out.

A halo's number and its sites never change, so that catalogs, trees and twins agree by construction.
Nothing here depends on astrophysics.
"""

import numpy as np

from camels_lake.runtime.compiling import kernel
from camels_lake.synthetic.model.lattice import Lattice
from camels_lake.synthetic.model.random_draws import RandomDraws

NO_HALO = -1
BOUND_SHARE = 0.9  # of a central's own sites; the last to arrive are the group's unbound rest

_HALO_SHARE = 0.5  # of today's mass, at any resolution, in the fiducial cosmology
_LARGEST_SHARE = 0.06  # of the box, for one halo
_SEARCH = 4  # a halo looks for free sites in this many times its own volume
_BAND_SHARE = 0.1  # of the box, roughly, in each fourfold step of the cumulative halo count


class HaloModel:
    """Every halo that ever forms, roughly largest first.

    By halo: `size` (final number of sites), `first` (its start in `members`), `host` (the halo that
    it falls into, or its own number), `last_growth` (the redshift at which it is complete and falls
    in), `merger` (the redshift at which it dissolves in its host; negative if not by today) and
    `is_loose` (a group that never holds a subhalo).
    By site: `owner` (a halo or NO_HALO) and `rank` (its turn to be accreted).
    """

    def __init__(self, lattice: Lattice) -> None:
        self.lattice = lattice
        # Coarse boxes accept smaller halos than a finder would, or they would have next to none.
        self.min_sites = int(np.clip(lattice.side // 8, 2, 10))
        wanted = _draw_sizes(lattice, 2 * self.min_sites)
        self.draws = RandomDraws(lattice.seed, np.arange(len(wanted)))

        self.owner = np.full(lattice.site_count, NO_HALO, np.int32)
        self.rank = np.zeros(lattice.site_count, np.int32)
        self.members = np.zeros(wanted.sum(), lattice.index_type)
        self.first_member = np.cumsum(wanted) - wanted
        self.final_site_count = np.zeros_like(wanted)
        neighbour = self._claim_patches(wanted)

        self.final_mass = wanted * lattice.site_mass
        # With less matter, structure stops growing sooner, so more of it was in place early.
        pace = (
            0.6 * (self.final_mass / 1e3) ** 0.06 * (lattice.cosmology.omega_matter / 0.3) ** 0.25
        )
        self.growth_rate = pace * self.draws.lognormal("rate", 0.15)

        falls = (2 * self.final_site_count <= self.final_site_count[neighbour]) & (
            self.final_site_count >= self.min_sites
        )
        falls &= self.draws.uniform("falls") < 0.75
        self.host = np.where(falls, neighbour, self.draws.ids)
        self.infall_redshift, self.merger_redshift = self._schedule_mergers(falls)
        self.is_unbound = (self.final_site_count < 4 * self.min_sites) & (
            self.draws.uniform("loose") < 0.1
        )
        self.is_unbound[falls] = self.is_unbound[self.host[falls]] = False

    def site_counts_at(self, redshift: float) -> np.ndarray:
        """How many sites each halo holds; 0 for one that is still too small to count."""
        share = np.exp(-self.growth_rate * np.maximum(redshift - self.infall_redshift, 0))
        counts = np.ceil(self.final_site_count * share).astype(np.int64)
        return np.where(counts >= self.min_sites, counts, 0)

    def bound_counts_at(self, redshift: float) -> np.ndarray:
        """How many of those are in a subhalo: all, once it has fallen into another."""
        share = np.where(redshift < self.infall_redshift, 1, BOUND_SHARE) * ~self.is_unbound
        return np.ceil(share * self.site_counts_at(redshift)).astype(np.int64)

    def binding_redshift(self, sites: np.ndarray) -> np.ndarray:
        """A redshift below which each of these sites is bound to its halo; negative if never."""
        halo = self.owner[sites]
        share = (
            np.maximum(self.rank[sites] / BOUND_SHARE, self.min_sites - 1)
            / self.final_site_count[halo]
        )
        return self.infall_redshift[halo] - np.log(share) / self.growth_rate[halo]

    def member_sites(self, halos: np.ndarray, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """The sites of ranks `start` to `stop` of each of `halos`, one halo after another."""
        lengths = stop - start
        shift = self.first_member[halos] + start - (np.cumsum(lengths) - lengths)
        rows = np.repeat(shift.astype(self.members.dtype), lengths)
        rows += np.arange(len(rows), dtype=rows.dtype)
        return self.members[rows]

    def _schedule_mergers(self, falls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A halo falls in while its host still grows, but is the larger. Heavy ones sink fast."""
        ratio = np.where(
            falls, self.final_site_count[self.host] / np.maximum(self.final_site_count, 1), np.inf
        )
        earliest = np.minimum(np.log(ratio / 1.3) / self.growth_rate[self.host], 2.5)
        _, infall = follow_to_roots(self.host, falls * earliest * self.draws.uniform("infall"))
        sinking = 0.12 * ratio**0.6 * self.draws.lognormal("sinking", 0.3)  # in ln a
        return infall, (1 + infall) * np.exp(-np.minimum(sinking, 10)) - 1  # -1 itself is no time

    def _claim_patches(self, wanted: np.ndarray) -> np.ndarray:
        """Give each halo its sites. Returns the earlier halo that each touches, or itself."""
        lattice, neighbour = self.lattice, np.arange(len(wanted))
        offsets = _ball(_SEARCH * wanted[0], lattice.side)
        # The scales ignore the cosmology, so that runs with the same phases pick the same peaks.
        start, stop = 0, 4
        while start < len(wanted):
            halos = np.arange(start, min(stop, len(wanted)))
            typical = max(_BAND_SHARE * lattice.site_count / (stop - start), 2 * self.min_sites)
            peaks = _peaks(lattice, _ball_radius(typical))
            outputs = self.owner, self.rank, self.members, self.final_site_count, neighbour
            _claim(halos, wanted, self.first_member, peaks, offsets, lattice.side, *outputs)
            start, stop = stop, 4 * stop
        return neighbour


def follow_to_roots(parent: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each chain of parents ends, and the sum of its steps. An end has a step of 0."""
    while (parent[parent] != parent).any():
        parent, steps = parent[parent], steps + steps[parent]
    return parent, steps


def _draw_sizes(lattice: Lattice, least: int) -> np.ndarray:
    """Sizes in sites, descending, from a mass function scaled to hold a share of the mass."""
    sizes = np.geomspace(max(_LARGEST_SHARE * lattice.site_count, 2 * least), least, 128)
    log_abundance = lattice.cosmology.log_mass_function(sizes * lattice.site_mass)
    abundance = np.exp(log_abundance - log_abundance.max())
    # The power makes spectra follow Omega0 and sigma8 about as those of CAMELS do.
    share = np.clip(
        _HALO_SHARE * lattice.cosmology.relative_halo_scale_amplitude() ** 1.1, 0.15, 0.7
    )
    total = share * lattice.site_count
    larger = np.cumsum(abundance) * total / (abundance @ sizes)
    # One draw for each unit of the cumulative count: scatter, but never a wild box.
    order = np.arange(int(np.ceil(larger[-1])))
    drawn = np.interp(
        order + RandomDraws(lattice.seed, order).uniform("size", 0.2, 0.8), larger, sizes
    )
    return np.rint(drawn).astype(np.int64)


def _ball_radius(volume: float) -> float:
    return float(np.cbrt(3 * volume / (4 * np.pi)))


def _ball(volume: int, side: int) -> np.ndarray:
    """The `volume` lattice offsets nearest to the origin, nearest first."""
    width = min(2 * int(_ball_radius(volume)) + 3, side)
    steps = np.arange(width, dtype=np.int32) - width // 2
    x, y, z = np.ix_(steps, steps, steps)
    nearest = np.argsort(x * x + y * y + z * z, axis=None, kind="stable")[:volume]
    return np.stack([steps[index] for index in np.unravel_index(nearest, (width,) * 3)], axis=1)


def _peaks(lattice: Lattice, radius: float) -> np.ndarray:
    """Sites about `radius` cells apart: the maxima of the field, then the rest, highest first."""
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
def _claim(
    halos: np.ndarray,
    wanted: np.ndarray,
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
    """Each halo in turn takes the next free peak and the free sites nearest to it."""
    placed = 0
    for peak in peaks:
        if placed == len(halos):
            return
        if owner[peak] != NO_HALO:
            continue
        halo = halos[placed]
        placed += 1
        x, y, z = peak // side**2, peak // side % side, peak % side
        for step in range(min(_SEARCH * wanted[halo], len(offsets))):
            row = (x + offsets[step, 0]) % side * side + (y + offsets[step, 1]) % side
            site = row * side + (z + offsets[step, 2]) % side
            if owner[site] != NO_HALO:
                neighbour[halo] = min(neighbour[halo], owner[site])
                continue
            owner[site], rank[site] = halo, size[halo]
            members[first[halo] + size[halo]] = site
            size[halo] += 1
            if size[halo] == wanted[halo]:
                break
