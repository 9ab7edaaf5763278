"""Astrophysics for all time: the strength of feedback, which sites form stars, and the IGM."""

import math
from collections.abc import Mapping
from enum import IntEnum

import numpy as np

from camels_lake.schema.parameters import PARAMETERS
from camels_lake.synthetic.model.halos import HaloModel
from camels_lake.synthetic.model.random_draws import RandomDraws

MSUN_PER_CODE_MASS = 1e10
FIRST_STAR_REDSHIFT = 12.0  # the redshift before which nothing forms
MAX_COLD_GAS_RATIO = 0.5  # gas, over the stars that a halo ever forms

# Each process has one strength: a product of powers of parameters over their fiducials.
_WIND = {
    "WindEnergyIn1e51erg": 1.0,
    "VariableWindVelFactor": 0.6,
    "SNII_MinMass_Msun": -0.4,
    "ThermalWindFraction": -0.1,
    "VariableWindSpecMomentum": 0.6,
    "WindFreeTravelDensFac": -0.08,
    "MinWindVel": 0.3,
    "WindEnergyReductionFactor": 0.2,
    "WindEnergyReductionMetallicity": 0.15,
    "WindEnergyReductionExponent": -0.2,
}
_AGN = {
    "RadioFeedbackFactor": 1.0,
    "RadioFeedbackReiorientationFactor": 0.5,
    "BlackHoleRadiativeEfficiency": 0.2,
    "QuasarThreshold": 0.1,
    "QuasarThresholdPower": 0.2,
}
_ACCRETION = {
    "BlackHoleAccretionFactor": 0.3,
    "BlackHoleEddingtonFactor": 0.1,
    "BlackHoleFeedbackFactor": -0.5,
    "SeedBlackHoleMass": 0.15,
}
_ENRICHMENT = {
    "IMFslope": 2.3,
    "WindDumpFactor": 0.3,
    "SNIa_Rate_Norm": 0.15,
    "SNIa_Rate_DTD_power": 0.2,
}
_PUFFINESS = {"SofteningComovingType01": 0.4, "FactorForSofterEQS": 0.1}


class Fate(IntEnum):
    """Gas comes first, and what lies outside groups first of all."""

    DIFFUSE = 0
    EJECTED = 1
    HOT = 2
    STAR_FORMING = 3
    WIND = 4
    STAR = 5
    BLACK_HOLE = 6


class Astrophysics:
    """One run's parameters acting on its halos. By halo: `stellar_share` of its own baryons."""

    def __init__(self, halos: HaloModel, parameters: Mapping[str, float]) -> None:
        self.halos, self.parameters = halos, parameters
        self.wind, self.agn, self.accretion, self.enrichment, self.puffiness = (
            _strength(parameters, powers)
            for powers in (_WIND, _AGN, _ACCRETION, _ENRICHMENT, _PUFFINESS)
        )
        self.particle_mass = halos.lattice.site_mass * halos.lattice.cosmology.baryon_fraction

        # Winds hold back small galaxies and black holes large ones. The final mass decides, so
        # that a star stays a star.
        size = halos.final_mass / 80
        resistance = 0.7 * self.wind**0.7 / size + 1.5 * self.agn**0.25 * size**0.25
        efficiency = 0.45 * halos.draws.lognormal("efficiency", 0.2) * ~halos.is_unbound
        self.stellar_share = np.minimum(efficiency / resistance, 0.5)

    def draws(self, sites: np.ndarray) -> RandomDraws:
        return RandomDraws(self.halos.lattice.seed, sites)

    def mass(self, sites: np.ndarray) -> np.ndarray:
        return self.particle_mass * self.draws(sites).uniform("mass", 0.8, 1.2)

    def compression(self, sites: np.ndarray) -> np.ndarray:
        """The density of these sites while they form stars, over the threshold for it."""
        return self.draws(sites).uniform("clump", 0.005, 0.95) ** -0.8

    def star_formation_rate(self, sites: np.ndarray) -> np.ndarray:
        """In Msun/yr, while they form stars."""
        years = 1e9 * self.parameters["MaxSfrTimescale"] / np.sqrt(self.compression(sites))
        return self.mass(sites) * MSUN_PER_CODE_MASS / self.halos.lattice.cosmology.h / years

    def formation_redshift(self, sites: np.ndarray) -> np.ndarray:
        """When these sites, which belong to halos, turn into stars if they ever do."""
        bound = np.minimum(self.halos.binding_redshift(sites), FIRST_STAR_REDSHIFT)
        return bound * self.draws(sites).uniform("delay", 0.6, 1)


class StarFormationQueue:
    """Sites of halos in line to form stars. A `turn` below 1 comes; a little above is cold gas."""

    def __init__(self, physics: Astrophysics, sites: np.ndarray) -> None:
        self.physics = physics
        self.owner, self.rank = physics.halos.owner[sites], physics.halos.rank[sites]
        share = np.maximum(physics.stellar_share[self.owner], 1e-30)
        # A halo's first site is kept for its black hole.
        self.turn = np.where(self.rank > 0, physics.draws(sites).uniform("star") / share, np.inf)
        self.formation = np.where(self.turn < 1, physics.formation_redshift(sites), -1)

    def fates(self, redshift: float, bound: np.ndarray) -> dict[Fate, np.ndarray]:
        """Who qualifies for each, given each halo's bound sites. The first that fits holds."""
        is_ready = (self.rank < bound[self.owner]) & (redshift < FIRST_STAR_REDSHIFT)
        cold = min(0.08 * (1 + redshift) ** 1.5, MAX_COLD_GAS_RATIO)
        return {
            Fate.STAR: is_ready & (self.formation > redshift),
            Fate.STAR_FORMING: is_ready & (self.turn < 1 + cold),
            Fate.WIND: is_ready & (self.turn < 1 + cold * (1 + 0.4 * self.physics.wind**0.5)),
        }


def ionised_fraction(parameters: Mapping[str, float], redshift: float) -> float:
    """How far hydrogen reionisation has come, from 0 to 1."""
    return 1 / (1 + math.exp(-2 * _since_reionisation(parameters, redshift)))


def igm_state(parameters: Mapping[str, float], redshift: float) -> tuple[float, float]:
    """T0 in K and gamma of the gas outside halos, where T = T0 (density / mean)^(gamma - 1).

    It is adiabatic at first. Each reionisation heats all densities alike, and then fades.
    """
    ionised = ionised_fraction(parameters, redshift)
    hydrogen = math.exp(-max(_since_reionisation(parameters, redshift), 0) / 2)
    helium = math.exp(-(((redshift - 3.2 - parameters["UVBHepDeltaz"]) / 1.3) ** 2))
    first, second = parameters["UVBH0beta"], parameters["UVBHepbeta"]
    heated = (4.5e3 * (1 + min(redshift, 6)) ** 0.3 + 6e3 * hydrogen) * first**0.3
    heated += 6e3 * helium * second**0.6
    slope = 0.6 * first**-0.03 * (1 - 0.9 * hydrogen) * (1 - helium * second / (2 + 2 * second))
    t0 = ionised * heated + 0.02 * (1 + redshift) ** 2
    return t0, 1 + ionised * slope + (1 - ionised) * 2 / 3


def _since_reionisation(parameters: Mapping[str, float], redshift: float) -> float:
    return 8 + parameters["UVBH0Deltaz"] / 2 - redshift


def _strength(parameters: Mapping[str, float], powers: Mapping[str, float]) -> float:
    """A linear parameter may be 0 or negative, so it counts by its distance from the fiducial."""
    total = 0.0
    for name, power in powers.items():
        known, value = PARAMETERS[name], parameters[name]
        if known.log:
            total += power * math.log(value / known.fiducial)
        else:
            total += power * (value - known.fiducial) / (abs(known.fiducial) or known.range[1])
    return math.exp(total)
