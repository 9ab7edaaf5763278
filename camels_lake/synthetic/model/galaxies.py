"""Decide what each site's baryons are at one time, and in which order the files list them."""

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

_SEEDING_MASS = 5.0  # A halo above this mass gets a black hole.


class GalaxyModel:
    """The baryons of one hydro snapshot, which has one baryon particle for each lattice site.

    `epoch` gives the halos at the snapshot's time, and `physics` the run's feedback. Masses are in
    1e10 Msun/h, and metallicities are mass fractions.

    Attributes
    ----------
    ejected_share, black_hole_mass, metallicity
        For each halo, the share of its baryons that feedback has ejected, the mass of its black
        hole, and its galaxy's metallicity.
    fate
        For each site, the `Fate` of its baryon particle.
    membership
        The groups and subhalos. Ejected gas does not count in their lengths.
    """

    def __init__(self, epoch: Epoch, physics: Astrophysics) -> None:
        """Compute the halos' black holes and metallicities, each baryon's fate, and the groups."""
        self.epoch, self.physics, self.parameters = epoch, physics, physics.parameters
        halos = epoch.halos

        retaining_mass = 6e3 * physics.agn**0.8 * physics.wind**0.5
        self.ejected_share = 0.8 * epoch.a**0.5 / (1 + (epoch.mass / retaining_mass) ** 0.8)

        stellar_mass = (
            epoch.sum_over_merged(physics.stellar_share * epoch.bound_count) * physics.particle_mass
        )
        accreted_mass = 2e-3 * physics.accretion * halos.draws.lognormal("hole", 0.4) * stellar_mass
        self.black_hole_mass = self.parameters["SeedBlackHoleMass"] + accreted_mass
        retained = stellar_mass**0.4 / (1 + stellar_mass**0.4)
        self.metallicity = 0.025 * physics.enrichment * epoch.a**0.5 * retained

        self.fate = np.zeros(epoch.lattice.site_count, np.uint8)
        # Each site has a dark-matter and a baryon particle. Ejected gas is subtracted below.
        lengths = 2 * np.stack([epoch.bound_count, epoch.site_count - epoch.bound_count])
        members = list(split_into_blocks(epoch.member_sites()))
        for sites, fate in zip(members, thread_map(self._decide_fate, members), strict=True):
            self.fate[sites] = fate
            ejected = sites[fate == Fate.EJECTED]
            owner = halos.owner[ejected]
            is_unbound = halos.rank[ejected] >= epoch.bound_count[owner]
            np.subtract.at(lengths, (is_unbound.astype(int), owner), 1)
        self.membership = GroupMembership(epoch, lengths)

    def dark_matter_sites(self) -> np.ndarray:
        """Return every site, in the order of the dark matter in the files."""
        return np.concatenate([self.membership.sites, *self._ungrouped_site_blocks(Fate.DIFFUSE)])

    def grouped_sites(self, first: Fate, last: Fate) -> np.ndarray:
        """Return the sites in groups with fates from `first` to `last`, in the files' order.

        Both ends are included. Diffuse and ejected gas is in no group, so it is never returned.
        """
        sites = self.membership.sites
        return sites[(self.fate[sites] >= max(first, Fate.HOT)) & (self.fate[sites] <= last)]

    def baryon_sites(self, first: Fate, last: Fate) -> np.ndarray:
        """Return the sites with fates from `first` to `last`, in the order of the files.

        Both ends are included. The gas outside groups, both diffuse and ejected, comes last, and
        only if `first` is `Fate.DIFFUSE`.
        """
        ungrouped = self._ungrouped_site_blocks(Fate.EJECTED) if first == Fate.DIFFUSE else []
        return np.concatenate([self.grouped_sites(first, last), *ungrouped])

    def _ungrouped_site_blocks(self, last: Fate) -> list[np.ndarray]:
        """Return blocks of the ungrouped sites, whose fates go up to `last`, in Morton order."""
        return [
            sites[self.fate[sites] <= last]
            for sites in split_into_blocks(self.epoch.lattice.morton_order)
        ]

    def _decide_fate(self, sites: np.ndarray) -> np.ndarray:
        """Return the `Fate` of each of these sites, all of which are in halos."""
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
