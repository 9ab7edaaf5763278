"""The background, the growth factor and the linear power spectrum of a flat LCDM universe."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import hyp2f1

from camels_lake.schema.parameters import PARAMETERS

# One Mpc/h, Newton's constant, H0 and today's critical density, all in code units.
MPC = 1000.0
GRAVITY = 43007.1
HUBBLE = 0.1
CRITICAL_DENSITY = 3 * HUBBLE**2 / (8 * np.pi * GRAVITY)

_COLLAPSE_THRESHOLD = 1.686
_CMB_TEMPERATURE = 2.7255
_HUBBLE_YEARS = 9.7779e9  # The Hubble time in years, multiplied by h.


@dataclass(frozen=True)
class LinearCosmology:
    """A flat LCDM cosmology in linear theory.

    Unless stated otherwise, values are in code units: lengths in comoving kpc/h, masses in
    1e10 Msun/h and velocities in km/s. The density parameters and `sigma8` are today's, and `h` is
    H0 in units of 100 km/s/Mpc.
    """

    omega_matter: float
    omega_baryon: float
    h: float
    spectral_index: float
    sigma8: float

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, float]) -> "LinearCosmology":
        """Return the cosmology of a run with these parameters.

        The keys "Omega0", "OmegaBaryon", "HubbleParam", "n_s" and "sigma8" are required, and all
        others are ignored.
        """
        names = ("Omega0", "OmegaBaryon", "HubbleParam", "n_s", "sigma8")
        return cls(*(parameters[name] for name in names))

    @property
    def mean_density(self) -> float:
        """The mean comoving density of all matter, in 1e10 Msun/h per (kpc/h)^3."""
        return self.omega_matter * CRITICAL_DENSITY

    @property
    def baryon_fraction(self) -> float:
        """The baryons' share of all matter."""
        return self.omega_baryon / self.omega_matter

    def growth_factor(self, a: float) -> float:
        """Return the linear growth factor at the scale factor `a`, normalised to 1 today."""
        lambda_ratio = 1 / self.omega_matter - 1
        then, today = hyp2f1(1 / 3, 1, 11 / 6, [-lambda_ratio * a**3, -lambda_ratio])
        return float(a * then / today)

    def expansion_squared(self, a: float) -> float:
        """Return (H / H0)^2 at the scale factor `a`."""
        return self.omega_matter / a**3 + 1 - self.omega_matter

    def age(self, a: np.ndarray) -> np.ndarray:
        """Return the age of the universe in years at each scale factor."""
        omega_lambda = 1 - self.omega_matter
        phase = np.arcsinh(np.sqrt(omega_lambda / self.omega_matter * a**3))
        return 2 / 3 * _HUBBLE_YEARS / self.h / np.sqrt(omega_lambda) * phase

    def halo_density_thresholds(self, a: float) -> dict[str, float]:
        """Return the mean comoving density inside a halo's edge, for each of Subfind's definitions.

        The keys are "Mean200", "TopHat200" (the virial one), "Crit200", "Crit500" and "Crit2500".
        The densities are in 1e10 Msun/h per (kpc/h)^3.
        """
        critical = CRITICAL_DENSITY * self.expansion_squared(a) * a**3
        x = self.mean_density / critical - 1
        return {
            "Mean200": 200 * self.mean_density,
            "TopHat200": (18 * np.pi**2 + 82 * x - 39 * x**2) * critical,
            **{f"Crit{factor}": factor * critical for factor in (200, 500, 2500)},
        }

    def velocity_per_displacement(self, a: float) -> float:
        """Return a H f: the peculiar velocity in km/s per comoving kpc/h of linear displacement."""
        expansion_squared = self.expansion_squared(a)
        growth_rate = (self.omega_matter / a**3 / expansion_squared) ** 0.55
        return a * HUBBLE * expansion_squared**0.5 * growth_rate

    def power(self, k: np.ndarray) -> np.ndarray:
        """Return today's linear power spectrum in (kpc/h)^3, at wavenumbers in h/kpc."""
        return self._amplitude * self._unnormalised_power(k)

    def sigma(self, radii: np.ndarray) -> np.ndarray:
        """Return the rms of today's linear overdensity in spheres of these radii, in kpc/h."""
        return np.sqrt(self._amplitude * self._unnormalised_variance(radii))

    def relative_halo_scale_amplitude(self) -> float:
        """Return the rms linear amplitude at k = 0.5 to 3 h/Mpc, relative to the fiducial one.

        These are the scales that collapse into halos.
        """
        fiducial = LinearCosmology.from_parameters(
            {name: parameter.fiducial for name, parameter in PARAMETERS.items()}
        )
        k = np.geomspace(0.5, 3, 8) / MPC
        return float(np.sqrt(np.mean(self.power(k) / fiducial.power(k))))

    def log_mass_function(self, masses: np.ndarray) -> np.ndarray:
        """Return ln of Sheth and Tormen's dn/dlnM today, up to a constant, on a grid of masses.

        `masses` is an ordered array of two or more values in 1e10 Msun/h, since a derivative is
        taken along it.
        """
        sigma = self.sigma(np.cbrt(3 * masses / (4 * np.pi * self.mean_density)))
        height = 0.707 * (_COLLAPSE_THRESHOLD / sigma) ** 2
        slope = np.abs(np.gradient(np.log(sigma), np.log(masses)))
        return np.log((1 + height**-0.3) * np.sqrt(height) * slope / masses) - height / 2

    @cached_property
    def _amplitude(self) -> float:
        """The factor that normalises the power spectrum to `sigma8`."""
        return float(self.sigma8**2 / self._unnormalised_variance(np.array([8 * MPC]))[0])

    def _unnormalised_variance(self, radii: np.ndarray) -> np.ndarray:
        """Return the variance of the unnormalised spectrum in top-hat spheres of radii in kpc/h."""
        kr = np.geomspace(1e-3, 60, 512)
        window = 3 * (np.sin(kr) - kr * np.cos(kr)) / kr**3
        k = kr / radii[:, None]
        return np.trapezoid(k**3 * self._unnormalised_power(k) * window**2, np.log(kr)) / (
            2 * np.pi**2
        )

    def _unnormalised_power(self, k: np.ndarray) -> np.ndarray:
        """Return k^n T^2, with Eisenstein and Hu's transfer function without baryon wiggles.

        The argument is in h/kpc, but the factor k^n is taken in h/Mpc.
        """
        k = k * MPC
        omega_h2, baryon_fraction = self.omega_matter * self.h**2, self.baryon_fraction
        sound_horizon = (
            44.5 * np.log(9.83 / omega_h2) / np.sqrt(1 + 10 * (baryon_fraction * omega_h2) ** 0.75)
        )
        alpha = (
            1
            - 0.328 * np.log(431 * omega_h2) * baryon_fraction
            + 0.38 * np.log(22.3 * omega_h2) * baryon_fraction**2
        )
        damping = alpha + (1 - alpha) / (1 + (0.43 * k * self.h * sound_horizon) ** 4)
        q = k * (_CMB_TEMPERATURE / 2.7) ** 2 / (self.omega_matter * self.h * damping)
        log = np.log(2 * np.e + 1.8 * q)
        return k**self.spectral_index * (log / (log + (14.2 + 731 / (1 + 62.5 * q)) * q**2)) ** 2
