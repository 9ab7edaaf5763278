"""Compute the state of the gas: a power-law IGM, hot halos, warm ejecta and star-forming gas."""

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

_PROTONS_PER_CODE_DENSITY = 6.7699e-22 / 1.6726e-24  # Proton masses per cm^3.
# Boltzmann's constant over the proton mass, in (km/s)^2 per K.
_ENERGY_PER_KELVIN = 1.3807e-16 / 1.6726e-24 / 1e10
_IONISED_ELECTRONS = 1 + (1 - HYDROGEN_FRACTION) / (2 * HYDROGEN_FRACTION)
_STAR_FORMING_DENSITY = 0.13  # Hydrogen atoms per cm^3.


class GasParticles(BaryonParticles):
    """A block of gas cells, in code units unless stated: comoving kpc/h, 1e10 Msun/h and km/s."""

    @cached_property
    def is_star_forming(self) -> np.ndarray:
        """Whether each cell is forming stars."""
        return self.fate == Fate.STAR_FORMING

    @property
    def mean_density(self) -> float:
        """The mean comoving density of the baryons in the box."""
        return self.epoch.cosmology.mean_density * self.epoch.cosmology.baryon_fraction

    @property
    def threshold_density(self) -> float:
        """The comoving density above which stars form, in code units."""
        hydrogen = HYDROGEN_FRACTION * _PROTONS_PER_CODE_DENSITY * self.epoch.cosmology.h**2
        return _STAR_FORMING_DENSITY * self.epoch.a**3 / hydrogen

    @cached_property
    def density(self) -> np.ndarray:
        """The comoving density, which exceeds the threshold only in star-forming cells."""
        retained_share = 1 - self.galaxies.ejected_share[self.halo]
        share = np.where(self.fate[self.inside] == Fate.EJECTED, 1, retained_share)
        in_halos = share * nfw_overdensity(self.scaled_radius, self.gas_concentration)
        in_halos += 2 * self.halo_draws.lognormal("background", 0.5)
        smooth = self.mean_density * self.combine(in_halos, self.overdensity[self.outside])
        dense = self.threshold_density * self.physics.density_over_threshold(self.sites)
        return np.where(
            self.is_star_forming, dense, np.minimum(smooth, 0.9 * self.threshold_density)
        )

    @cached_property
    def temperature(self) -> np.ndarray:
        """The temperature in K: a power law in the IGM, virial in halos, effective in galaxies."""
        t0, gamma = igm_state(self.parameters, self.epoch.redshift)
        igm = t0 * (self.density / self.mean_density) ** (gamma - 1)
        virial = 0.3 * self.epoch.circular_speed[self.halo] ** 2 / _ENERGY_PER_KELVIN
        in_halos = np.maximum(1.3 * virial / (1 + self.scaled_radius), 1e4)
        stiffness = self.parameters["FactorForSofterEQS"]
        effective = 1e4 + 1e5 * stiffness * np.sqrt(self.density / self.threshold_density)
        smooth = self.combine(in_halos, igm[self.outside]) * self.draws.lognormal("heat", 0.1)
        return np.where(self.is_star_forming, effective, smooth)

    @cached_property
    def neutral_fraction(self) -> np.ndarray:
        """The neutral hydrogen fraction, from photoionisation equilibrium with self-shielding."""
        balance = 30 * self.density / self.threshold_density * (self.temperature / 1e4) ** -0.7
        balance /= 1 + (self.temperature / 5e4) ** 2
        reionised = self.combine(1, ionised_fraction(self.parameters, self.epoch.redshift))
        return np.where(self.is_star_forming, 0.9, 1 - reionised / (1 + balance))

    @cached_property
    def electron_abundance(self) -> np.ndarray:
        """The number of free electrons per hydrogen nucleus."""
        return _IONISED_ELECTRONS * (1 - self.neutral_fraction)

    @cached_property
    def internal_energy(self) -> np.ndarray:
        """The thermal energy per unit mass, in (km/s)^2."""
        molecular_weight = 4 / (
            1 + 3 * HYDROGEN_FRACTION + 4 * HYDROGEN_FRACTION * self.electron_abundance
        )
        return 1.5 * _ENERGY_PER_KELVIN * self.temperature / molecular_weight

    def star_formation_rate(self) -> np.ndarray:
        """Return each cell's star-formation rate in Msun/yr."""
        return np.where(self.is_star_forming, self.physics.star_formation_rate(self.sites), 0)

    @cached_property
    def magnetic_field_strength(self) -> np.ndarray:
        """The magnetic field in Gaussian code units: 1% of the pressure in halos, less outside."""
        pressure = 2 / 3 * self.density * self.internal_energy * self.epoch.a
        return np.sqrt(8 * np.pi * pressure * self.combine(1e-2, 1e-9))

    @cached_property
    def cell_size(self) -> np.ndarray:
        """The comoving side of a cube with each cell's volume."""
        return np.cbrt(self.mass / self.density)

    def magnetic_divergence(self) -> np.ndarray:
        """Return a random error in the magnetic field's divergence, about 1% of B per cell."""
        return (
            0.01 * self.magnetic_field_strength / self.cell_size * self.draws.normal("divergence")
        )

    @cached_property
    def mach_number(self) -> np.ndarray:
        """The Mach number of the few cells that are shocked, chosen at random, and 0 elsewhere."""
        is_shocked = self.draws.uniform("shocked") < 0.05 * self.epoch.a
        return np.where(is_shocked, 1.3 + self.draws.lognormal("mach", 1), 0)

    def shock_dissipation(self) -> np.ndarray:
        """Return the rate at which the shock in each cell dissipates energy."""
        inflow = self.mach_number * np.sqrt(10 / 9 * self.internal_energy)
        return 0.1 * self.density * self.cell_size**2 * inflow**3 * self.epoch.a

    def cooling_rate(self) -> np.ndarray:
        """Return the cooling rate (negative) from lines around 2e5 K and from bremsstrahlung.

        It is the rate per volume over the squared hydrogen number density, in erg cm^3/s.
        """
        lines = (1e-22 + 5e-20 * self.metallicity) * np.exp(
            -(np.log(self.temperature / 2e5) ** 2) / 4
        )
        return -(lines + 2e-27 * np.sqrt(self.temperature))

    def agn_radiation(self) -> np.ndarray:
        """Return the flux from the halo's black hole, which falls as 1/r^2, and 0 outside halos.

        The scale is arbitrary.
        """
        return self.combine(
            self.galaxies.black_hole_mass[self.halo] * 1e-3 / self.scaled_radius**2, 0
        )


GAS_FIELDS: FieldMakers = {
    **BARYON_FIELDS,
    **METAL_FIELDS,
    "Density": lambda block: block.density,
    "InternalEnergy": lambda block: block.internal_energy,
    "ElectronAbundance": lambda block: block.electron_abundance,
    "NeutralHydrogenAbundance": lambda block: block.neutral_fraction,
    "StarFormationRate": lambda block: block.star_formation_rate(),
    "Machnumber": lambda block: block.mach_number,
    "EnergyDissipation": lambda block: block.shock_dissipation(),
    "MagneticField": lambda block: (
        block.magnetic_field_strength[:, None] * block.draws.unit_vectors("field")
    ),
    "MagneticFieldDivergence": lambda block: block.magnetic_divergence(),
    "GFM_CoolingRate": lambda block: block.cooling_rate(),
    "GFM_AGNRadiation": lambda block: block.agn_radiation(),
    "GFM_WindHostHaloMass": lambda block: block.host_mass(),
    "GFM_WindDMVelDisp": lambda block: block.dispersion,
}
