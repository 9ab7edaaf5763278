"""Compute the positions and composition of baryons, and the fields of stars and black holes."""

from functools import cached_property

import numpy as np

from camels_lake.synthetic.model.astrophysics import MSUN_PER_CODE_MASS, Fate
from camels_lake.synthetic.model.galaxies import GalaxyModel
from camels_lake.synthetic.model.matter import DARK_MATTER_FIELDS, FieldMakers, MatterParticles
from camels_lake.synthetic.model.random_draws import RandomDraws

HYDROGEN_FRACTION = 0.76  # The primordial mass fraction.

_LIGHT_SPEED = 299792.458
_SALPETER_TIME = 0.45 / 0.978  # In code units, for a black hole that radiates all that it accretes.
_GALAXY_SIZE = 0.012  # In halo radii.

# The shares of C, N, O, Ne, Mg, Si, Fe and the rest in the metals. Then the metals' shares by
# origin, in the order of GFM_MetalsTagged.
_METAL_SHARES = np.array([0.18, 0.05, 0.43, 0.09, 0.05, 0.05, 0.10, 0.05])
_METAL_ORIGIN_SHARES = np.array([0.08, 0.80, 0.12, 1e-6, 0.05, 0.05])

# The U, B, V, K, g, r, i and z magnitudes of one solar mass after a Hubble time, and how much each
# fades per dex of age.
_OLD_MAGNITUDES = np.array([7.9, 7.3, 6.3, 3.2, 6.8, 6.0, 5.6, 5.3])
_FADING_PER_DEX = np.array([2.7, 2.4, 2.1, 1.5, 2.3, 2.0, 1.9, 1.8])


def element_fractions(metallicity: np.ndarray) -> np.ndarray:
    """Return the mass fractions of H, He and the eight kinds of metal, as an (n, 10) array.

    The metals are C, N, O, Ne, Mg, Si, Fe and all others. `metallicity` is their total mass
    fraction, not in solar units.
    """
    metals = metallicity[:, None]
    return np.hstack(
        [
            HYDROGEN_FRACTION - 2.5 * metals,
            1 - HYDROGEN_FRACTION + 1.5 * metals,
            metals * _METAL_SHARES,
        ]
    )


class BaryonParticles(MatterParticles):
    """A block of baryon particles, each moved by feedback along the ray of its site's dark matter.

    Both share the site's random draws, so the ratio of a run's spectrum to its twin's has no
    sampling noise. `mass_scale` multiplies the masses of the gas that does not form stars.

    There is one row for each of `sites`, whose fates come from `galaxies`. Values are in code
    units: comoving kpc/h, 1e10 Msun/h and km/s.
    """

    def __init__(self, galaxies: GalaxyModel, sites: np.ndarray, mass_scale: float = 1.0) -> None:
        super().__init__(galaxies.epoch, sites)
        self.galaxies, self.parameters, self.mass_scale = galaxies, galaxies.parameters, mass_scale
        self.physics, self.fate = galaxies.physics, galaxies.fate[sites]

    @cached_property
    def gas_concentration(self) -> np.ndarray:
        """The NFW concentration of the halo's hot gas, which feedback lowers (rows in halos)."""
        puffing = 1.5 + 4 * self.galaxies.ejected_share[self.halo]
        return self.epoch.concentration[self.halo] / puffing

    @cached_property
    def scaled_radius(self) -> np.ndarray:
        """The distance from the halo's centre in halo radii, according to the particle's fate.

        It covers only the rows inside halos.
        """
        fate, scatter = self.fate[self.inside], self.halo_draws.lognormal("depth", 0.5)
        reach = 1.6 * self.physics.wind**0.25 * self.physics.agn**0.15
        radii = {
            Fate.EJECTED: 1 + reach * scatter,
            Fate.HOT: self.profile_radius(self.gas_concentration),
            Fate.WIND: 6 * _GALAXY_SIZE * scatter,
            Fate.BLACK_HOLE: 1e-4 * scatter,
        }
        in_galaxy = _GALAXY_SIZE * self.physics.puffiness * scatter**2
        return np.select([fate == each for each in radii], list(radii.values()), in_galaxy)

    def lattice_jitter(self, draws: RandomDraws) -> np.ndarray:
        """Return the dark matter's offsets in cells, plus a small one that imitates pressure."""
        return super().lattice_jitter(draws) + 0.05 * self.epoch.growth * draws.unit_vectors(
            "pressure"
        )

    def random_motion(self) -> np.ndarray:
        """Return random velocities in units of the dispersion: slow for gas, and fast for winds."""
        speed_factor = np.where(self.fate < Fate.WIND, 0.4, np.where(self.fate == Fate.WIND, 3, 1))
        return speed_factor[:, None] * self.draws.normal_vectors("baryon motion")

    @cached_property
    def mass(self) -> np.ndarray:
        """The particles' masses. That of a black-hole particle includes the black hole itself."""
        mass = self.physics.mass(self.sites)
        is_black_hole = self.fate == Fate.BLACK_HOLE
        mass[is_black_hole] += self.galaxies.black_hole_mass[
            self.epoch.halos.owner[self.sites[is_black_hole]]
        ]
        return mass * np.where(self.fate <= Fate.HOT, self.mass_scale, 1)

    @cached_property
    def metallicity(self) -> np.ndarray:
        """The mass fraction of metals: the galaxy's, diluted in the halo and tiny outside it."""
        dilution = np.where(self.fate[self.inside] <= Fate.HOT, 0.25 / (1 + self.scaled_radius), 1)
        diffuse = 1e-5 * self.epoch.a**2 * np.minimum(self.overdensity[self.outside], 100)
        typical = self.combine(self.galaxies.metallicity[self.halo] * dilution, diffuse)
        return typical * self.draws.lognormal("metals", 0.3)

    def host_mass(self) -> np.ndarray:
        """Return the mass of the central halo of each particle's group, or 0 outside groups."""
        hosts = self.combine(self.epoch.mass[self.epoch.central[self.halo]], 0)
        return np.where(self.fate >= Fate.HOT, hosts, 0)


class StarParticles(BaryonParticles):
    """A block of stars and wind particles, all of which are in halos."""

    @cached_property
    def birth_scale_factor(self) -> np.ndarray:
        """The scale factor at which each star formed, or the present one for a wind particle."""
        formed = 1 / (1 + np.maximum(self.physics.formation_redshift(self.sites), 0))
        return np.where(self.fate == Fate.STAR, formed, self.epoch.a)

    @cached_property
    def age(self) -> np.ndarray:
        """The stars' ages, roughly in Hubble times."""
        return self.epoch.a**1.5 - self.birth_scale_factor**1.5 + 1e-4

    def formation_time(self) -> np.ndarray:
        """Return `GFM_StellarFormationTime`: a star's birth scale factor, and negative for wind."""
        return np.where(
            self.fate == Fate.STAR, self.birth_scale_factor, -self.draws.uniform("flight", 0, 0.01)
        )

    def initial_mass(self) -> np.ndarray:
        """Return each star's mass at birth, before it lost mass with age."""
        return self.mass / (1 - 0.045 * np.log(self.age / 1e-4))

    def birth_position(self) -> np.ndarray:
        """Return where each star formed, by tracing its halo's bulk motion backwards."""
        flow = self.epoch.velocity[self.halo] / self.epoch.velocity_per_displacement
        return self.wrap(
            self.position - flow * (1 - self.birth_scale_factor / self.epoch.a)[:, None]
        )

    def magnitudes(self) -> np.ndarray:
        """Return absolute magnitudes in the bands U, B, V, K, g, r, i and z, as an (n, 8) array."""
        solar_masses = self.initial_mass() * MSUN_PER_CODE_MASS / self.epoch.cosmology.h
        return (
            _OLD_MAGNITUDES
            + np.log10(self.age)[:, None] * _FADING_PER_DEX
            - 2.5 * np.log10(solar_masses)[:, None]
        )


class BlackHoleParticles(BaryonParticles):
    """A block of black holes, of which each large enough halo has one at its centre."""

    @cached_property
    def hole_mass(self) -> np.ndarray:
        """The mass of each black hole itself (`BH_Mass`), without the gas of its particle."""
        return self.galaxies.black_hole_mass[self.halo]

    def eddington_rate(self) -> np.ndarray:
        """Return the Eddington accretion rate in code units, 1e10 Msun per 0.978 Gyr."""
        efficiency = self.parameters["BlackHoleRadiativeEfficiency"]
        return self.hole_mass / self.epoch.cosmology.h / (efficiency * _SALPETER_TIME)

    def bondi_rate(self) -> np.ndarray:
        """Return a stand-in for the Bondi rate: a random fraction of the Eddington rate."""
        return (
            1e-3 * self.epoch.a**-2 * self.draws.lognormal("feeding", 1.5) * self.eddington_rate()
        )

    def accretion_rate(self) -> np.ndarray:
        """Return the Bondi rate, capped at the run's multiple of the Eddington rate."""
        limit = self.parameters["BlackHoleEddingtonFactor"] * self.eddington_rate()
        return np.minimum(self.bondi_rate(), limit)

    def accreted_mass(self, *, kinetic: bool) -> np.ndarray:
        """Return the mass accreted so far in the kinetic mode, or else in the thermal mode.

        Black holes above about 1e8 Msun have switched to the kinetic mode.
        """
        kinetic_share = 0.2 * self.hole_mass / (self.hole_mass + 0.01)
        grown = self.hole_mass - self.parameters["SeedBlackHoleMass"]
        return grown * (kinetic_share if kinetic else 1 - kinetic_share)

    def injected_energy(self, *, kinetic: bool) -> np.ndarray:
        """Return the feedback energy so far in the kinetic mode, or else in the thermal mode.

        The unit is 1e10 Msun/h (km/s)^2.
        """
        coupling = self.parameters["RadioFeedbackFactor" if kinetic else "BlackHoleFeedbackFactor"]
        efficiency = self.parameters["BlackHoleRadiativeEfficiency"]
        return coupling * efficiency * self.accreted_mass(kinetic=kinetic) * _LIGHT_SPEED**2

    def gas_density(self) -> np.ndarray:
        """Return the comoving density of the gas around each black hole."""
        return self.matter_density() * self.epoch.cosmology.baryon_fraction

    def gas_energy(self) -> np.ndarray:
        """Return the thermal energy per unit mass of the gas around each black hole."""
        return 0.75 * self.epoch.circular_speed[self.halo] ** 2

    def gas_pressure(self) -> np.ndarray:
        """Return the thermal pressure of the gas around each black hole."""
        return 2 / 3 * self.gas_density() * self.gas_energy()


BARYON_FIELDS: FieldMakers = {
    **DARK_MATTER_FIELDS,
    "ParticleIDs": lambda block: block.particle_ids(1),
    "Masses": lambda block: block.mass,
}

METAL_FIELDS: FieldMakers = {
    "GFM_Metallicity": lambda block: block.metallicity,
    "GFM_Metals": lambda block: element_fractions(block.metallicity),
    "GFM_MetalsTagged": lambda block: block.metallicity[:, None] * _METAL_ORIGIN_SHARES,
}

STAR_FIELDS: FieldMakers = {
    **BARYON_FIELDS,
    **METAL_FIELDS,
    "BirthPos": lambda block: block.birth_position(),
    "BirthVel": lambda block: (
        block.velocity * np.sqrt(block.birth_scale_factor / block.epoch.a)[:, None]
    ),
    "GFM_InitialMass": lambda block: block.initial_mass(),
    "GFM_StellarFormationTime": lambda block: block.formation_time(),
    "GFM_StellarPhotometrics": lambda block: block.magnitudes(),
}

BLACK_HOLE_FIELDS: FieldMakers = {
    **BARYON_FIELDS,
    "BH_Mass": lambda block: block.hole_mass,
    "BH_HostHaloMass": lambda block: block.host_mass(),
    "BH_CumMassGrowth_QM": lambda block: block.accreted_mass(kinetic=False),
    "BH_CumMassGrowth_RM": lambda block: block.accreted_mass(kinetic=True),
    "BH_CumEgyInjection_QM": lambda block: block.injected_energy(kinetic=False),
    "BH_CumEgyInjection_RM": lambda block: block.injected_energy(kinetic=True),
    "BH_Mdot": lambda block: block.accretion_rate(),
    "BH_MdotBondi": lambda block: block.bondi_rate(),
    "BH_MdotEddington": lambda block: block.eddington_rate(),
    "BH_Hsml": lambda block: block.neighbour_radius(),
    "BH_Density": lambda block: block.gas_density(),
    "BH_U": lambda block: block.gas_energy(),
    "BH_Pressure": lambda block: block.gas_pressure(),
    "BH_BPressure": lambda block: 0.01 * block.epoch.a * block.gas_pressure(),
    "BH_Progs": lambda block: (1 + block.hole_mass // 0.01).astype(np.uint32),
}
