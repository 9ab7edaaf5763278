"""The rows of a group catalog, and the order that they give to the particles."""

import numpy as np

from camels_lake.synthetic.epoch import Epoch

NO_ROW = -1


class Membership:
    """Longest group first; in each its subhalos by length, and then the unbound rest.

    `lengths` has two rows: how many particles each halo's own bound sites bring, and its others.
    `groups` and `subhalos` are the halo of each catalog row, and `sites` all their members.
    """

    def __init__(self, epoch: Epoch, lengths: np.ndarray) -> None:
        self.epoch, count = epoch, len(epoch.count)
        self.group_lengths = np.bincount(epoch.central, lengths.sum(axis=0), count)
        self.groups = np.argsort(-self.group_lengths, kind="stable")
        self.groups = self.groups[: np.count_nonzero(self.group_lengths)]
        self.group_row = _rows(self.groups, count)[epoch.central]

        bound = epoch.held(lengths[0])
        alive = np.flatnonzero(bound)
        self.subhalos = alive[np.lexsort((-bound[alive], self.group_row[alive]))]
        self.subhalo_row = _rows(self.subhalos, count)[epoch.holder]

        # Each halo has two runs of sites, its bound ones and the rest.
        halo = np.tile(np.arange(count), 2)
        start, stop = np.append(0 * epoch.bound, epoch.bound), np.append(epoch.bound, epoch.count)
        place = np.append(self.subhalo_row, np.full(count, count))
        order = np.lexsort((place, self.group_row[halo]))
        self.sites = epoch.halos.member_sites(halo[order], start[order], stop[order])

    @classmethod
    def of_nbody(cls, epoch: Epoch) -> "Membership":
        return cls(epoch, np.stack([epoch.bound, epoch.count - epoch.bound]))

    def group_of(self, sites: np.ndarray) -> np.ndarray:
        return self.group_row[self.epoch.halos.owner[sites]]

    def subhalo_of(self, sites: np.ndarray) -> np.ndarray:
        """NO_ROW for a group's unbound rest."""
        owner, rank = self.epoch.halos.owner[sites], self.epoch.halos.rank[sites]
        return np.where(rank < self.epoch.bound[owner], self.subhalo_row[owner], NO_ROW)


def _rows(halos: np.ndarray, count: int) -> np.ndarray:
    rows = np.full(count, NO_ROW)
    rows[halos] = np.arange(len(halos))
    return rows
