"""Baryonic physics at one time: what becomes of each site's baryons, and the order of the files."""

import numpy as np

from camels_lake.runtime.threads import thread_map
from camels_lake.synthetic.model.astrophysics import (
    FIRST_STAR_REDSHIFT,
    Astrophysics,
    Fate,
    StarFormationQueue,
)
from camels_lake.synthetic.model.epoch import Epoch, GroupMembership
from camels_lake.synthetic.model.lattice import split_into_blocks

_SEEDING_MASS = 5.0  # of a halo that gets a black hole


class GalaxyModel:
    """The baryons of one hydro snapshot: one particle for each site of the lattice.

    By halo: `ejected_share` (of its baryons), `black_hole_mass`, `metallicity`. By site: `fate`.
    """

    def __init__(self, epoch: Epoch, physics: Astrophysics) -> None:
        self.epoch, self.physics, self.parameters = epoch, physics, physics.parameters
        halos = epoch.halos

        retaining_mass = 6e3 * physics.agn**0.8 * physics.wind**0.5
        self.ejected_share = 0.8 * epoch.a**0.5 / (1 + (epoch.mass / retaining_mass) ** 0.8)

        stellar_mass = (
            epoch.sum_over_merged(physics.stellar_share * epoch.bound_count) * physics.particle_mass
        )
        grown = 2e-3 * physics.accretion * halos.draws.lognormal("hole", 0.4) * stellar_mass
        self.black_hole_mass = self.parameters["SeedBlackHoleMass"] + grown
        retained = stellar_mass**0.4 / (1 + stellar_mass**0.4)
        self.metallicity = 0.025 * physics.enrichment * epoch.a**0.5 * retained

        self.fate = np.zeros(epoch.lattice.site_count, np.uint8)
        lengths = 2 * np.stack([epoch.bound_count, epoch.site_count - epoch.bound_count])
        members = list(split_into_blocks(epoch.member_sites()))
        for sites, fate in zip(members, thread_map(self._decide_fate, members), strict=True):
            self.fate[sites] = fate
            ejected = sites[fate == Fate.EJECTED]
            owner = halos.owner[ejected]
            is_rest = halos.rank[ejected] >= epoch.bound_count[owner]
            np.subtract.at(lengths, (is_rest.astype(int), owner), 1)
        self.membership = GroupMembership(epoch, lengths)

    def dark_matter_sites(self) -> np.ndarray:
        """Every site, in the order of the dark matter in the files."""
        return np.concatenate([self.membership.sites, *self._ungrouped(Fate.DIFFUSE)])

    def grouped_sites(self, first: Fate, last: Fate) -> np.ndarray:
        """The sites with fates from `first` to `last` whose baryons are in groups, in order."""
        sites = self.membership.sites
        return sites[(self.fate[sites] >= max(first, Fate.HOT)) & (self.fate[sites] <= last)]

    def baryon_sites(self, first: Fate, last: Fate) -> np.ndarray:
        """The sites with fates from `first` to `last`, in the order of the files."""
        ungrouped = self._ungrouped(Fate.EJECTED) if first == Fate.DIFFUSE else []
        return np.concatenate([self.grouped_sites(first, last), *ungrouped])

    def _ungrouped(self, last: Fate) -> list[np.ndarray]:
        return [
            sites[self.fate[sites] <= last]
            for sites in split_into_blocks(self.epoch.lattice.morton_order)
        ]

    def _decide_fate(self, sites: np.ndarray) -> np.ndarray:
        epoch, queue = self.epoch, StarFormationQueue(self.physics, sites)
        if epoch.redshift > FIRST_STAR_REDSHIFT:
            return np.full(len(sites), Fate.HOT)
        halo = epoch.merged_into[queue.owner]
        is_centre = (queue.rank == 0) & (queue.owner == halo) & (epoch.bound_count[halo] > 0)
        fates = {
            Fate.BLACK_HOLE: is_centre & (epoch.mass[halo] > _SEEDING_MASS),
            **queue.fates(epoch.redshift, epoch.bound_count),
            Fate.EJECTED: self.physics.draws(sites).uniform("ejected") < self.ejected_share[halo],
        }
        return np.select(list(fates.values()), list(fates), Fate.HOT)
