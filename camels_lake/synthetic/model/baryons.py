"""Where baryons lie and what they are made of; the fields of stars, winds and black holes."""

from functools import cached_property

import numpy as np

from camels_lake.synthetic.model.astrophysics import MSUN_PER_CODE_MASS, Fate
from camels_lake.synthetic.model.galaxies import GalaxyModel
from camels_lake.synthetic.model.matter import DARK_MATTER_FIELDS, FieldMakers, MatterParticles
from camels_lake.synthetic.model.random_draws import RandomDraws

HYDROGEN_FRACTION = 0.76  # primordial mass fraction

_LIGHT_SPEED = 299792.458
_SALPETER_TIME = 0.45 / 0.978  # of a hole that radiates all it takes, in code units
_GALAXY_SIZE = 0.012  # over the halo's radius

# Shares of the metals: C, N, O, Ne, Mg, Si, Fe and the rest; then by origin, as GFM_MetalsTagged.
_ELEMENTS = np.array([0.18, 0.05, 0.43, 0.09, 0.05, 0.05, 0.10, 0.05])
_ORIGINS = np.array([0.08, 0.80, 0.12, 1e-6, 0.05, 0.05])

# U, B, V, K, g, r, i, z of one solar mass after a Hubble time, and how much each has faded per dex.
_OLD_MAGNITUDES = np.array([7.9, 7.3, 6.3, 3.2, 6.8, 6.0, 5.6, 5.3])
_FADING = np.array([2.7, 2.4, 2.1, 1.5, 2.3, 2.0, 1.9, 1.8])


def element_fractions(metallicity: np.ndarray) -> np.ndarray:
    """The mass fractions of H, He and the eight kinds of metal."""
    metals = metallicity[:, None]
    return np.hstack(
        [HYDROGEN_FRACTION - 2.5 * metals, 1 - HYDROGEN_FRACTION + 1.5 * metals, metals * _ELEMENTS]
    )


class BaryonParticles(MatterParticles):
    """Each shares its site's draws with the dark matter, and feedback moves it along that ray.

    The ratio of a run's spectrum to its twin's is then free of sampling noise.
    """

    def __init__(self, galaxies: GalaxyModel, sites: np.ndarray, mass_scale: float = 1.0) -> None:
        super().__init__(galaxies.epoch, sites)
        self.galaxies, self.parameters, self.mass_scale = galaxies, galaxies.parameters, mass_scale
        self.physics, self.fate = galaxies.physics, galaxies.fate[sites]

    @cached_property
    def gas_concentration(self) -> np.ndarray:
        puffing = 1.5 + 4 * self.galaxies.ejected_share[self.halo]
        return self.epoch.concentration[self.halo] / puffing

    @cached_property
    def depth(self) -> np.ndarray:
        fate, spread = self.fate[self.inside], self.halo_draws.lognormal("depth", 0.5)
        reach = 1.6 * self.physics.wind**0.25 * self.physics.agn**0.15
        depths = {
            Fate.EJECTED: 1 + reach * spread,
            Fate.HOT: self.profile(self.gas_concentration),
            Fate.WIND: 6 * _GALAXY_SIZE * spread,
            Fate.BLACK_HOLE: 1e-4 * spread,
        }
        in_galaxy = _GALAXY_SIZE * self.physics.puffiness * spread**2
        return np.select([fate == each for each in depths], list(depths.values()), in_galaxy)

    def stray(self, draws: RandomDraws) -> np.ndarray:
        return super().stray(draws) + 0.05 * self.epoch.growth * draws.unit_vectors("pressure")

    def random_motion(self) -> np.ndarray:
        """Pressure holds gas up, and winds outrun everything."""
        vigour = np.where(self.fate < Fate.WIND, 0.4, np.where(self.fate == Fate.WIND, 3, 1))
        return vigour[:, None] * self.draws.normal_vectors("baryon motion")

    @cached_property
    def mass(self) -> np.ndarray:
        mass = self.physics.mass(self.sites)
        holes = self.fate == Fate.BLACK_HOLE
        mass[holes] += self.galaxies.black_hole_mass[self.epoch.halos.owner[self.sites[holes]]]
        return mass * np.where(self.fate <= Fate.HOT, self.mass_scale, 1)

    @cached_property
    def metallicity(self) -> np.ndarray:
        dilution = np.where(self.fate[self.inside] <= Fate.HOT, 0.25 / (1 + self.depth), 1)
        diffuse = 1e-5 * self.epoch.a**2 * np.minimum(self.overdensity[self.outside], 100)
        typical = self.merge(self.galaxies.metallicity[self.halo] * dilution, diffuse)
        return typical * self.draws.lognormal("metals", 0.3)

    def host_mass(self) -> np.ndarray:
        hosts = self.merge(self.epoch.mass[self.epoch.central[self.halo]], 0)
        return np.where(self.fate >= Fate.HOT, hosts, 0)


class StarParticles(BaryonParticles):
    """Stars and winds, all of which are in halos."""

    @cached_property
    def birth(self) -> np.ndarray:
        """The scale factor at birth; for a wind, the present one."""
        formed = 1 / (1 + np.maximum(self.physics.formation_redshift(self.sites), 0))
        return np.where(self.fate == Fate.STAR, formed, self.epoch.a)

    @cached_property
    def age(self) -> np.ndarray:
        """In Hubble times, roughly."""
        return self.epoch.a**1.5 - self.birth**1.5 + 1e-4

    def formation_time(self) -> np.ndarray:
        return np.where(self.fate == Fate.STAR, self.birth, -self.draws.uniform("flight", 0, 0.01))

    def initial_mass(self) -> np.ndarray:
        return self.mass / (1 - 0.045 * np.log(self.age / 1e-4))

    def birth_position(self) -> np.ndarray:
        flow = self.epoch.velocity[self.halo] / self.epoch.velocity_per_displacement
        return self.wrap(self.position - flow * (1 - self.birth / self.epoch.a)[:, None])

    def magnitudes(self) -> np.ndarray:
        suns = self.initial_mass() * MSUN_PER_CODE_MASS / self.epoch.cosmology.h
        return (
            _OLD_MAGNITUDES + np.log10(self.age)[:, None] * _FADING - 2.5 * np.log10(suns)[:, None]
        )


class BlackHoleParticles(BaryonParticles):
    """One at the centre of each large enough halo."""

    @cached_property
    def hole_mass(self) -> np.ndarray:
        return self.galaxies.black_hole_mass[self.halo]

    def eddington_rate(self) -> np.ndarray:
        efficiency = self.parameters["BlackHoleRadiativeEfficiency"]
        return self.hole_mass / self.epoch.cosmology.h / (efficiency * _SALPETER_TIME)

    def bondi_rate(self) -> np.ndarray:
        return (
            1e-3 * self.epoch.a**-2 * self.draws.lognormal("feeding", 1.5) * self.eddington_rate()
        )

    def accretion_rate(self) -> np.ndarray:
        limit = self.parameters["BlackHoleEddingtonFactor"] * self.eddington_rate()
        return np.minimum(self.bondi_rate(), limit)

    def accreted(self, *, kinetic: bool) -> np.ndarray:
        """Holes above about 1e8 Msun have switched to the kinetic mode."""
        kinetic_share = 0.2 * self.hole_mass / (self.hole_mass + 0.01)
        grown = self.hole_mass - self.parameters["SeedBlackHoleMass"]
        return grown * (kinetic_share if kinetic else 1 - kinetic_share)

    def injected(self, *, kinetic: bool) -> np.ndarray:
        coupling = self.parameters["RadioFeedbackFactor" if kinetic else "BlackHoleFeedbackFactor"]
        efficiency = self.parameters["BlackHoleRadiativeEfficiency"]
        return coupling * efficiency * self.accreted(kinetic=kinetic) * _LIGHT_SPEED**2

    def gas_density(self) -> np.ndarray:
        return self.matter_density() * self.epoch.cosmology.baryon_fraction

    def gas_energy(self) -> np.ndarray:
        return 0.75 * self.epoch.circular_speed[self.halo] ** 2

    def gas_pressure(self) -> np.ndarray:
        return 2 / 3 * self.gas_density() * self.gas_energy()


BARYON_FIELDS: FieldMakers = {
    **DARK_MATTER_FIELDS,
    "ParticleIDs": lambda p: p.identity(1),
    "Masses": lambda p: p.mass,
}

METAL_FIELDS: FieldMakers = {
    "GFM_Metallicity": lambda p: p.metallicity,
    "GFM_Metals": lambda p: element_fractions(p.metallicity),
    "GFM_MetalsTagged": lambda p: p.metallicity[:, None] * _ORIGINS,
}

STAR_FIELDS: FieldMakers = {
    **BARYON_FIELDS,
    **METAL_FIELDS,
    "BirthPos": lambda p: p.birth_position(),
    "BirthVel": lambda p: p.velocity * np.sqrt(p.birth / p.epoch.a)[:, None],
    "GFM_InitialMass": lambda p: p.initial_mass(),
    "GFM_StellarFormationTime": lambda p: p.formation_time(),
    "GFM_StellarPhotometrics": lambda p: p.magnitudes(),
}

BLACK_HOLE_FIELDS: FieldMakers = {
    **BARYON_FIELDS,
    "BH_Mass": lambda p: p.hole_mass,
    "BH_HostHaloMass": lambda p: p.host_mass(),
    "BH_CumMassGrowth_QM": lambda p: p.accreted(kinetic=False),
    "BH_CumMassGrowth_RM": lambda p: p.accreted(kinetic=True),
    "BH_CumEgyInjection_QM": lambda p: p.injected(kinetic=False),
    "BH_CumEgyInjection_RM": lambda p: p.injected(kinetic=True),
    "BH_Mdot": lambda p: p.accretion_rate(),
    "BH_MdotBondi": lambda p: p.bondi_rate(),
    "BH_MdotEddington": lambda p: p.eddington_rate(),
    "BH_Hsml": lambda p: p.neighbour_radius(),
    "BH_Density": lambda p: p.gas_density(),
    "BH_U": lambda p: p.gas_energy(),
    "BH_Pressure": lambda p: p.gas_pressure(),
    "BH_BPressure": lambda p: 0.01 * p.epoch.a * p.gas_pressure(),
    "BH_Progs": lambda p: (1 + p.hole_mass // 0.01).astype(np.uint32),
}
