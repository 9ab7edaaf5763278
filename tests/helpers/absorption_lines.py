"""The Lyman-alpha line from physical constants and SciPy's Voigt profile."""

import numpy as np
from scipy import constants
from scipy.special import voigt_profile

WAVELENGTH = 1215.6701e-10  # m
DAMPING = 6.265e8 * WAVELENGTH / (4 * np.pi) / 1e3  # km/s
_ELECTRON_RADIUS = constants.physical_constants["classical electron radius"][0]
# The integral of the cross-section over velocity, in cm^2 km/s.
STRENGTH = np.pi * _ELECTRON_RADIUS * constants.c * 0.4164 * WAVELENGTH * 10


def doppler_of(kelvin):
    """Return the Doppler parameter of hydrogen atoms, in km/s."""
    return np.sqrt(2 * constants.k * kelvin / (constants.m_p + constants.m_e)) / 1e3


def line_profile(offsets, doppler, width=0.0):
    """Return the Voigt profile in s/km, averaged over centres that are spread over `width`."""
    nodes, weights = np.polynomial.legendre.leggauss(100 if width else 1)
    return (
        voigt_profile(offsets[:, None] + nodes * width / 2, doppler / 2**0.5, DAMPING) @ weights / 2
    )
