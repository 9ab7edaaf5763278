"""Baryonic physics at one time: what becomes of each site's baryons, and the order of the files."""

from collections.abc import Mapping
from enum import IntEnum

import numpy as np

from camels_lake.resources import in_order
from camels_lake.schema.parameters import PARAMETERS
from camels_lake.synthetic.draws import Draws
from camels_lake.synthetic.epoch import BOUND_SHARE, Epoch
from camels_lake.synthetic.lattice import blocks

_FIRST_LIGHT = 12.0  # the redshift before which nothing forms
_SEEDING_MASS = 5.0  # of a halo that gets a black hole

# Each kind of feedback has one strength: a product of powers of parameters over their fiducials.
_WIND = {
    "WindEnergyIn1e51erg": 1.0,
    "VariableWindVelFactor": 0.6,
    "SNII_MinMass_Msun": -0.4,
    "WindEnergyReductionFactor": 0.2,
}
_AGN = {
    "RadioFeedbackFactor": 1.0,
    "RadioFeedbackReiorientationFactor": 0.5,
    "BlackHoleRadiativeEfficiency": 0.2,
    "QuasarThreshold": 0.1,
}
_ACCRETION = {"BlackHoleAccretionFactor": 0.3, "BlackHoleFeedbackFactor": -0.5}


class Fate(IntEnum):
    """Gas comes first, and what lies outside groups first of all."""

    DIFFUSE = 0
    EJECTED = 1
    HOT = 2
    STAR_FORMING = 3
    WIND = 4
    STAR = 5
    BLACK_HOLE = 6


class Galaxies:
    """The baryons of one hydro snapshot: one particle for each site of the lattice.

    By halo: `stellar_share` and `ejected_share` (of its baryons), `black_hole_mass`, `metallicity`.
    By site: `fate`.
    """

    def __init__(self, epoch: Epoch, parameters: Mapping[str, float]) -> None:
        self.epoch, self.parameters = epoch, parameters
        self.wind, self.agn = self._strength(_WIND), self._strength(_AGN)
        self.particle_mass = epoch.lattice.site_mass * epoch.cosmology.baryon_fraction
        halos = epoch.halos

        # Winds hold back small galaxies and black holes large ones. The final mass decides, so
        # that a star stays a star.
        size = halos.final_mass / 80
        resistance = 0.7 * self.wind**0.7 / size + 1.5 * self.agn**0.25 * size**0.25
        efficiency = 0.45 * halos.draws.scatter("efficiency", 0.2)
        self.stellar_share = np.minimum(efficiency / resistance, 0.5)

        retaining_mass = 6e3 * self.agn**0.8 * self.wind**0.5
        self.ejected_share = 0.8 * epoch.a**0.5 / (1 + (epoch.mass / retaining_mass) ** 0.8)

        stellar_mass = self.stellar_share * epoch.cosmology.baryon_fraction * epoch.mass
        grown = 2e-3 * self._strength(_ACCRETION) * halos.draws.scatter("hole", 0.4) * stellar_mass
        self.black_hole_mass = parameters["SeedBlackHoleMass"] + grown
        heavy_stars = np.exp(parameters["IMFslope"] - PARAMETERS["IMFslope"].fiducial)
        self.metallicity = 0.025 * heavy_stars * epoch.a**0.5 / (1 + stellar_mass**-0.4)

        self.fate = np.zeros(epoch.lattice.count, np.uint8)
        ejected = np.zeros_like(epoch.count)
        members = list(blocks(epoch.members()))
        for sites, fate in zip(members, in_order(self._decide_fate, members), strict=True):
            self.fate[sites] = fate
            np.add.at(ejected, halos.owner[sites[fate == Fate.EJECTED]], 1)
        self._grouped = self._group_order(2 * epoch.count - ejected)

    def formation_redshift(self, sites: np.ndarray) -> np.ndarray:
        """When these sites, which belong to halos, turn into stars if they ever do."""
        accreted = np.minimum(self.epoch.halos.accretion_redshift(sites), _FIRST_LIGHT)
        return accreted * Draws(self.epoch.lattice.seed, sites).uniform("delay", 0.6, 1)

    def dark_matter_sites(self) -> np.ndarray:
        """Every site, in the order of the dark matter in the files."""
        return np.concatenate([self._grouped, *self._ungrouped(Fate.DIFFUSE)])

    def baryon_sites(self, first: Fate, last: Fate) -> np.ndarray:
        """The sites with fates from `first` to `last`, in the order of the files."""
        fate = self.fate[self._grouped]
        grouped = self._grouped[(fate >= max(first, Fate.HOT)) & (fate <= last)]
        ungrouped = self._ungrouped(Fate.EJECTED) if first == Fate.DIFFUSE else []
        return np.concatenate([grouped, *ungrouped])

    def _ungrouped(self, last: Fate) -> list[np.ndarray]:
        return [sites[self.fate[sites] <= last] for sites in blocks(self.epoch.lattice.curve)]

    def _strength(self, powers: Mapping[str, float]) -> float:
        ratios = [self.parameters[name] / PARAMETERS[name].fiducial for name in powers]
        return float(np.prod(np.power(ratios, list(powers.values()))))

    def _decide_fate(self, sites: np.ndarray) -> np.ndarray:
        epoch = self.epoch
        if epoch.redshift > _FIRST_LIGHT:
            return np.full(len(sites), Fate.HOT)
        halo, draws = epoch.halos.owner[sites], Draws(epoch.lattice.seed, sites)
        stellar, turn = self.stellar_share[halo], draws.uniform("star")
        # The gas that is next in line to form stars is cold now, and the gas after it is wind.
        cold = stellar * min(0.08 * epoch.a**-1.5, 0.5)
        is_seed = (epoch.halos.rank[sites] == 0) & (epoch.mass[halo] > _SEEDING_MASS)
        is_star = (turn < stellar) & (self.formation_redshift(sites) > epoch.redshift)
        fates = {
            Fate.BLACK_HOLE: is_seed,
            Fate.STAR: is_star & (epoch.halos.rank[sites] > 0),
            Fate.STAR_FORMING: turn < stellar + cold,
            Fate.WIND: turn < stellar + cold * (1 + 0.4 * self.wind**0.5),
            Fate.EJECTED: draws.uniform("ejected") < self.ejected_share[halo],
        }
        return np.select(list(fates.values()), list(fates), Fate.HOT)

    def _group_order(self, lengths: np.ndarray) -> np.ndarray:
        """Longest group first; in each the central, its satellites by length, the unbound rest."""
        epoch = self.epoch
        group_lengths = np.bincount(epoch.central, lengths, len(lengths))
        bound = np.where(epoch.is_satellite, epoch.count, np.ceil(BOUND_SHARE * epoch.count))
        bound = bound.astype(np.int64)
        # Each halo has two runs of sites, its bound ones and the rest.
        halo = np.tile(np.arange(len(lengths)), 2)
        start, stop = np.append(0 * bound, bound), np.append(bound, epoch.count)
        role = np.append(epoch.is_satellite, np.full(len(lengths), 2))
        group = epoch.central[halo]
        order = np.lexsort((-lengths[halo], role, group, -group_lengths[group]))
        return epoch.halos.member_sites(halo[order], start[order], stop[order])
