"""The state of the gas: a power-law IGM, virial halos, warm ejecta and a star-forming phase."""

from functools import cached_property

import numpy as np

from camels_lake.synthetic.model.astrophysics import Fate, igm_state, ionised_fraction
from camels_lake.synthetic.model.baryons import (
    BARYON_FIELDS,
    HYDROGEN_FRACTION,
    METAL_FIELDS,
    BaryonParticles,
)
from camels_lake.synthetic.model.matter import FieldMakers, nfw_overdensity

_PROTONS_PER_CODE_DENSITY = 6.7699e-22 / 1.6726e-24  # per cm^3
_ENERGY_PER_KELVIN = 1.3807e-16 / 1.6726e-24 / 1e10  # k over the proton mass, in (km/s)^2
_IONISED_ELECTRONS = 1 + (1 - HYDROGEN_FRACTION) / (2 * HYDROGEN_FRACTION)
_STAR_FORMING_DENSITY = 0.13  # hydrogen per cm^3


class GasParticles(BaryonParticles):
    @cached_property
    def is_star_forming(self) -> np.ndarray:
        return self.fate == Fate.STAR_FORMING

    @property
    def mean_density(self) -> float:
        return self.epoch.cosmology.mean_density * self.epoch.cosmology.baryon_fraction

    @property
    def threshold(self) -> float:
        """The density at which stars form, in code units."""
        hydrogen = HYDROGEN_FRACTION * _PROTONS_PER_CODE_DENSITY * self.epoch.cosmology.h**2
        return _STAR_FORMING_DENSITY * self.epoch.a**3 / hydrogen

    @cached_property
    def density(self) -> np.ndarray:
        kept = 1 - self.galaxies.ejected_share[self.halo]
        share = np.where(self.fate[self.inside] == Fate.EJECTED, 1, kept)
        in_halos = share * nfw_overdensity(self.depth, self.gas_concentration)
        in_halos += 2 * self.halo_draws.lognormal("background", 0.5)
        smooth = self.mean_density * self.merge(in_halos, self.overdensity[self.outside])
        dense = self.threshold * self.physics.compression(self.sites)
        return np.where(self.is_star_forming, dense, np.minimum(smooth, 0.9 * self.threshold))

    @cached_property
    def temperature(self) -> np.ndarray:
        t0, gamma = igm_state(self.parameters, self.epoch.redshift)
        igm = t0 * (self.density / self.mean_density) ** (gamma - 1)
        virial = 0.3 * self.epoch.circular_speed[self.halo] ** 2 / _ENERGY_PER_KELVIN
        in_halos = np.maximum(1.3 * virial / (1 + self.depth), 1e4)
        stiffness = self.parameters["FactorForSofterEQS"]
        effective = 1e4 + 1e5 * stiffness * np.sqrt(self.density / self.threshold)
        smooth = self.merge(in_halos, igm[self.outside]) * self.draws.lognormal("heat", 0.1)
        return np.where(self.is_star_forming, effective, smooth)

    @cached_property
    def neutral(self) -> np.ndarray:
        """Photoionisation equilibrium, which turns over to self-shielding in dense, cool gas."""
        balance = 30 * self.density / self.threshold * (self.temperature / 1e4) ** -0.7
        balance /= 1 + (self.temperature / 5e4) ** 2
        lit = self.merge(1, ionised_fraction(self.parameters, self.epoch.redshift))
        return np.where(self.is_star_forming, 0.9, 1 - lit / (1 + balance))

    @cached_property
    def electrons(self) -> np.ndarray:
        return _IONISED_ELECTRONS * (1 - self.neutral)

    @cached_property
    def energy(self) -> np.ndarray:
        molecular_weight = 4 / (1 + 3 * HYDROGEN_FRACTION + 4 * HYDROGEN_FRACTION * self.electrons)
        return 1.5 * _ENERGY_PER_KELVIN * self.temperature / molecular_weight

    def star_formation_rate(self) -> np.ndarray:
        return np.where(self.is_star_forming, self.physics.star_formation_rate(self.sites), 0)

    @cached_property
    def field_strength(self) -> np.ndarray:
        """In Gaussian code units: 1% of the thermal pressure in halos, far less outside."""
        pressure = 2 / 3 * self.density * self.energy * self.epoch.a
        return np.sqrt(8 * np.pi * pressure * self.merge(1e-2, 1e-9))

    @cached_property
    def cell_size(self) -> np.ndarray:
        return np.cbrt(self.mass / self.density)

    def field_divergence(self) -> np.ndarray:
        return 0.01 * self.field_strength / self.cell_size * self.draws.normal("divergence")

    @cached_property
    def mach_number(self) -> np.ndarray:
        is_shocked = self.draws.uniform("shocked") < 0.05 * self.epoch.a
        return np.where(is_shocked, 1.3 + self.draws.lognormal("mach", 1), 0)

    def dissipation(self) -> np.ndarray:
        inflow = self.mach_number * np.sqrt(10 / 9 * self.energy)
        return 0.1 * self.density * self.cell_size**2 * inflow**3 * self.epoch.a

    def cooling_rate(self) -> np.ndarray:
        """Lines around 2e5 K and bremsstrahlung; negative means cooling."""
        lines = (1e-22 + 5e-20 * self.metallicity) * np.exp(
            -(np.log(self.temperature / 2e5) ** 2) / 4
        )
        return -(lines + 2e-27 * np.sqrt(self.temperature))

    def agn_radiation(self) -> np.ndarray:
        return self.merge(self.galaxies.black_hole_mass[self.halo] * 1e-3 / self.depth**2, 0)


GAS_FIELDS: FieldMakers = {
    **BARYON_FIELDS,
    **METAL_FIELDS,
    "Density": lambda p: p.density,
    "InternalEnergy": lambda p: p.energy,
    "ElectronAbundance": lambda p: p.electrons,
    "NeutralHydrogenAbundance": lambda p: p.neutral,
    "StarFormationRate": lambda p: p.star_formation_rate(),
    "Machnumber": lambda p: p.mach_number,
    "EnergyDissipation": lambda p: p.dissipation(),
    "MagneticField": lambda p: p.field_strength[:, None] * p.draws.unit_vectors("field"),
    "MagneticFieldDivergence": lambda p: p.field_divergence(),
    "GFM_CoolingRate": lambda p: p.cooling_rate(),
    "GFM_AGNRadiation": lambda p: p.agn_radiation(),
    "GFM_WindHostHaloMass": lambda p: p.host_mass(),
    "GFM_WindDMVelDisp": lambda p: p.dispersion,
}
