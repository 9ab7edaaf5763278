"""A run's astrophysics over its whole history: feedback, which sites form stars, and the IGM."""

import math
from collections.abc import Mapping
from enum import IntEnum

import numpy as np

from camels_lake.schema.parameters import PARAMETERS
from camels_lake.synthetic.model.halos import HaloModel
from camels_lake.synthetic.model.random_draws import RandomDraws

MSUN_PER_CODE_MASS = 1e10
FIRST_STAR_REDSHIFT = 12.0  # No star or black hole forms before this redshift.
MAX_COLD_GAS_RATIO = 0.5  # The most cold gas that a halo has, over the stars that it ever forms.

# Each process has one strength: a product of powers of parameters over their fiducials.
_WIND_POWERS = {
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
_AGN_POWERS = {
    "RadioFeedbackFactor": 1.0,
    "RadioFeedbackReiorientationFactor": 0.5,
    "BlackHoleRadiativeEfficiency": 0.2,
    "QuasarThreshold": 0.1,
    "QuasarThresholdPower": 0.2,
}
_ACCRETION_POWERS = {
    "BlackHoleAccretionFactor": 0.3,
    "BlackHoleEddingtonFactor": 0.1,
    "BlackHoleFeedbackFactor": -0.5,
    "SeedBlackHoleMass": 0.15,
}
_ENRICHMENT_POWERS = {
    "IMFslope": 2.3,
    "WindDumpFactor": 0.3,
    "SNIa_Rate_Norm": 0.15,
    "SNIa_Rate_DTD_power": 0.2,
}
_PUFFINESS_POWERS = {"SofteningComovingType01": 0.4, "FactorForSofterEQS": 0.1}


class Fate(IntEnum):
    """What the baryon particle of a site is at one time.

    The order matters, since ranges are selected: gas outside groups, gas in groups, then the rest.
    """

    DIFFUSE = 0
    EJECTED = 1
    HOT = 2
    STAR_FORMING = 3
    WIND = 4
    STAR = 5
    BLACK_HOLE = 6


class Astrophysics:
    """The effect of one run's astrophysical parameters on its halos.

    `parameters` has the run's values by their names in the parameter table. Methods take `sites`,
    the numbers of lattice points, each of which has one baryon particle. Without
    `wind_particles`, what would be wind stays gas.

    Attributes
    ----------
    wind, agn, accretion, enrichment, puffiness
        The strength of each process, which is 1 for the fiducial parameters. Puffiness scales the
        sizes of galaxies.
    stellar_share
        For each halo, the share of its own baryons that ever become stars.
    """

    def __init__(
        self, halos: HaloModel, parameters: Mapping[str, float], *, wind_particles: bool = True
    ) -> None:
        """Compute the feedback strengths relative to fiducial, and each halo's share of stars."""
        self.halos, self.parameters, self.wind_particles = halos, parameters, wind_particles
        self.wind, self.agn, self.accretion, self.enrichment, self.puffiness = (
            _relative_strength(parameters, powers)
            for powers in (
                _WIND_POWERS,
                _AGN_POWERS,
                _ACCRETION_POWERS,
                _ENRICHMENT_POWERS,
                _PUFFINESS_POWERS,
            )
        )
        self.particle_mass = halos.lattice.site_mass * halos.lattice.cosmology.baryon_fraction

        # Winds hold back small galaxies and black holes large ones. The final mass decides, so
        # that a star stays a star.
        scaled_mass = halos.final_mass / 80
        resistance = 0.7 * self.wind**0.7 / scaled_mass + 1.5 * self.agn**0.25 * scaled_mass**0.25
        efficiency = 0.45 * halos.draws.lognormal("efficiency", 0.2) * ~halos.is_unbound
        self.stellar_share = np.minimum(efficiency / resistance, 0.5)

    def draws(self, sites: np.ndarray) -> RandomDraws:
        """Return the source of random values for these sites."""
        return RandomDraws(self.halos.lattice.seed, sites)

    def mass(self, sites: np.ndarray) -> np.ndarray:
        """Return the mass of each site's baryon particle in 1e10 Msun/h, within 20% of the mean."""
        return self.particle_mass * self.draws(sites).uniform("mass", 0.8, 1.2)

    def density_over_threshold(self, sites: np.ndarray) -> np.ndarray:
        """Return each site's gas density while it forms stars, over the threshold for that."""
        return self.draws(sites).uniform("clump", 0.005, 0.95) ** -0.8

    def star_formation_rate(self, sites: np.ndarray) -> np.ndarray:
        """Return each site's star-formation rate in Msun/yr, for the time when it forms stars."""
        years = (
            1e9 * self.parameters["MaxSfrTimescale"] / np.sqrt(self.density_over_threshold(sites))
        )
        return self.mass(sites) * MSUN_PER_CODE_MASS / self.halos.lattice.cosmology.h / years

    def formation_redshift(self, sites: np.ndarray) -> np.ndarray:
        """Return the redshift at which each site of a halo would become a star.

        Every site gets a value. `StarFormationQueue` decides which of them do become stars.
        """
        binding_redshift = np.minimum(self.halos.binding_redshift(sites), FIRST_STAR_REDSHIFT)
        return binding_redshift * self.draws(sites).uniform("delay", 0.6, 1)


class StarFormationQueue:
    """Ranks sites in halos by a random `priority`, which decides what their baryons become.

    A site with a priority below 1 becomes a star in time. One slightly above 1 is cold gas or wind.

    `sites` are the numbers of lattice points that belong to halos, and `physics` is their run's.
    """

    def __init__(self, physics: Astrophysics, sites: np.ndarray) -> None:
        """Draw each site's priority and formation redshift, which is -1 if it forms no star."""
        self.physics = physics
        self.owner, self.rank = physics.halos.owner[sites], physics.halos.rank[sites]
        share = np.maximum(physics.stellar_share[self.owner], 1e-30)
        # A halo's first site is kept for its black hole.
        self.priority = np.where(
            self.rank > 0, physics.draws(sites).uniform("star") / share, np.inf
        )
        self.formation_redshift = np.where(self.priority < 1, physics.formation_redshift(sites), -1)

    def fates(self, redshift: float, bound_count: np.ndarray) -> dict[Fate, np.ndarray]:
        """Return masks of the sites that qualify as stars, star-forming gas and wind at a redshift.

        The masks overlap, and the first that is true applies. `bound_count` gives the number of
        bound sites of each halo.
        """
        is_ready = (self.rank < bound_count[self.owner]) & (redshift < FIRST_STAR_REDSHIFT)
        cold_ratio = min(0.08 * (1 + redshift) ** 1.5, MAX_COLD_GAS_RATIO)
        return {
            Fate.STAR: is_ready & (self.formation_redshift > redshift),
            Fate.STAR_FORMING: is_ready & (self.priority < 1 + cold_ratio),
            Fate.WIND: is_ready
            & self.physics.wind_particles
            & (self.priority < 1 + cold_ratio * (1 + 0.4 * self.physics.wind**0.5)),
        }


def ionised_fraction(parameters: Mapping[str, float], redshift: float) -> float:
    """Return how far hydrogen reionisation has come at a redshift, from 0 to 1."""
    return 1 / (1 + math.exp(-2 * _redshift_since_reionisation(parameters, redshift)))


def igm_state(parameters: Mapping[str, float], redshift: float) -> tuple[float, float]:
    """Return T0 in K and gamma of the gas outside halos, where T = T0 (density / mean)^(gamma - 1).

    The gas is adiabatic at first. The reionisations of hydrogen and of helium each heat all
    densities alike, and that heat then fades.
    """
    ionised = ionised_fraction(parameters, redshift)
    hydrogen = math.exp(-max(_redshift_since_reionisation(parameters, redshift), 0) / 2)
    helium = math.exp(-(((redshift - 3.2 - parameters["UVBHepDeltaz"]) / 1.3) ** 2))
    hydrogen_heating, helium_heating = parameters["UVBH0beta"], parameters["UVBHepbeta"]
    heated = (4.5e3 * (1 + min(redshift, 6)) ** 0.3 + 6e3 * hydrogen) * hydrogen_heating**0.3
    heated += 6e3 * helium * helium_heating**0.6
    slope = (
        0.6
        * hydrogen_heating**-0.03
        * (1 - 0.9 * hydrogen)
        * (1 - helium * helium_heating / (2 + 2 * helium_heating))
    )
    t0 = ionised * heated + 0.02 * (1 + redshift) ** 2
    return t0, 1 + ionised * slope + (1 - ionised) * 2 / 3


def _redshift_since_reionisation(parameters: Mapping[str, float], redshift: float) -> float:
    """Return the redshift of hydrogen reionisation minus `redshift`; negative before it."""
    return 8 + parameters["UVBH0Deltaz"] / 2 - redshift


def _relative_strength(parameters: Mapping[str, float], powers: Mapping[str, float]) -> float:
    """Return the product of each parameter over its fiducial value, raised to its power.

    A parameter on a linear scale may be 0 or negative, so its factor is instead the exponential of
    its relative distance from the fiducial value.
    """
    log_strength = 0.0
    for name, power in powers.items():
        parameter, value = PARAMETERS[name], parameters[name]
        if parameter.log:
            log_strength += power * math.log(value / parameter.fiducial)
        else:
            log_strength += (
                power
                * (value - parameter.fiducial)
                / (abs(parameter.fiducial) or parameter.range[1])
            )
    return math.exp(log_strength)
