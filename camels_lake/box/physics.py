"""Gas and stellar physics, as array code that NumPy and CuPy both run.

Arguments are named for the fields that they take. Inputs and results are in comoving units, and
`catalogs/fields.toml` has the powers of a and h that make each result physical.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from camels_lake.schema import load_toml
from camels_lake.schema.header import is_flat

Array = Any

PROTON = 1.67262178e-24  # g
BOLTZMANN = 1.38065e-16  # erg/K
KEV = 1.602176634e-9  # erg
SOLAR_MASS = 1.989e33  # g
MEGAPARSEC = 3.085678e24  # cm
LIGHT = 299_792.458  # km/s
CRITICAL_DENSITY = 2.77536627e11  # (Msun/h)/(Mpc/h)^3
HUBBLE_TIME = 9.777922  # Gyr/h
HYDROGEN = 0.76  # the fraction of the gas mass
HELIUM = 0.0789  # helium atoms for each hydrogen atom
SOLAR_METALLICITY = 0.0127

_KELVIN_PER_ENERGY = 2 / 3 * 1e10 * PROTON / BOLTZMANN * (1 + 4 * HELIUM)
_HYDROGEN_PER_DENSITY = HYDROGEN * SOLAR_MASS / MEGAPARSEC**3 / PROTON
HYDROGEN_TABLES = load_toml("hydrogen", dict[str, dict[str, list[float]]])

FORMULAS: dict[str, Callable[..., Array]] = {}


def hubble_rate(a: float, Omega0: float, OmegaLambda: float) -> float:
    """Return H(a) in km/s per Mpc/h, for a universe of matter and a cosmological constant."""
    if is_flat(Omega0, OmegaLambda):
        return 100 * math.sqrt(Omega0 / a**3 + 1 - Omega0)
    return 100 * math.sqrt(Omega0 / a**3 + (1 - Omega0 - OmegaLambda) / a**2 + OmegaLambda)


def transverse_distance(redshift: float, Omega0: float, OmegaLambda: float) -> float:
    """Return the comoving Mpc/h that one radian spans at a redshift."""
    # As an integral over the square root of the scale factor, it is smooth at any redshift.
    nodes, weights = np.polynomial.legendre.leggauss(32)
    half_range = (1 - (1 + redshift) ** -0.5) / 2
    roots = 1 - half_range * (1 + nodes)
    rates = np.array([hubble_rate(root**2, Omega0, OmegaLambda) for root in roots])
    distance = float(LIGHT * half_range * (2 * weights / (roots**3 * rates)).sum())
    if is_flat(Omega0, OmegaLambda):
        return distance
    curvature = 1 - Omega0 - OmegaLambda
    radius = LIGHT / 100 / math.sqrt(abs(curvature))
    return radius * (math.sinh if curvature > 0 else math.sin)(distance / radius)


def _formula(name: str) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    """Return a decorator that registers a function as the formula of the built-in field `name`."""
    return lambda function: FORMULAS.setdefault(name, function)


@_formula("Temperature")
def temperature(InternalEnergy: Array, ElectronAbundance: Array) -> Array:
    """Return the gas temperature in K.

    Star-forming cells have the temperature of their effective equation of state.
    """
    return _KELVIN_PER_ENERGY * InternalEnergy / (1 + HELIUM + ElectronAbundance)


def _share(part: Array, whole: Array) -> Array:
    """Return `part / whole` for values that are not negative, and 0 where both are 0."""
    # Adding the condition replaces a zero denominator by 1.
    return part / (whole + (whole == 0))


def neutral_share_from_species(GrackleHI: Array, GrackleHII: Array) -> Array:
    """Return the neutral share of the hydrogen, from its species in any one normalisation."""
    return _share(GrackleHI, GrackleHI + GrackleHII)


def electrons_from_species(
    GrackleHI: Array, GrackleHII: Array, GrackleHeI: Array, GrackleHeII: Array, GrackleHeIII: Array
) -> Array:
    """Return the free electrons per hydrogen nucleus, from the ionised share of each element."""
    per_helium = _share(GrackleHeII + 2 * GrackleHeIII, GrackleHeI + GrackleHeII + GrackleHeIII)
    return _share(GrackleHII, GrackleHI + GrackleHII) + HELIUM * per_helium


def electrons_from_temperature(InternalEnergy: Array, Temperature: Array) -> Array:
    """Return the free electrons per hydrogen nucleus with which `temperature` gives these values.

    The result is limited to lie between neutral and fully ionised gas.
    """
    particles = _share(_KELVIN_PER_ENERGY * InternalEnergy, Temperature)
    return np.minimum(np.maximum(particles - (1 + HELIUM), 0), 1 + 2 * HELIUM)


@_formula("Pressure")
def pressure(InternalEnergy: Array, Density: Array) -> Array:
    """Return the thermal pressure of a monatomic ideal gas, in (Msun/h) (km/s)^2/(cMpc/h)^3."""
    return 2 / 3 * Density * InternalEnergy


@_formula("ElectronDensity")
def electron_density(Density: Array, ElectronAbundance: Array, StarFormationRate: Array) -> Array:
    """Return the number density of free electrons, in a^-3 h^2 cm^-3.

    It is zero in star-forming cells, whose stored ionisation is not physical.
    """
    return _HYDROGEN_PER_DENSITY * Density * (ElectronAbundance * (StarFormationRate <= 0))


@_formula("ElectronPressure")
def electron_pressure(ElectronDensity: Array, Temperature: Array) -> Array:
    """Return the pressure of free electrons, in a^-3 h^2 keV cm^-3."""
    return BOLTZMANN / KEV * ElectronDensity * Temperature


@_formula("Volume")
def volume(Masses: Array, Density: Array) -> Array:
    """Return the volume of each gas cell, in (comoving Mpc/h)^3."""
    return Masses / Density


@_formula("Overdensity")
def overdensity(Density: Array, OmegaBaryon: float) -> Array:
    """Return the gas density divided by the mean density of baryons."""
    return Density / (CRITICAL_DENSITY * OmegaBaryon)


def _magnitude(vectors: Array) -> Array:
    """Return the magnitude of each row of an array over (particle, xyz), in the array's dtype."""
    # In float64, since the square of a seed magnetic field underflows float32.
    x, y, z = (vectors[:, axis].astype(np.float64) for axis in range(3))
    return np.sqrt(x * x + y * y + z * z).astype(vectors.dtype)


@_formula("Speed")
def speed(Velocities: Array) -> Array:
    """Return the magnitude of the peculiar velocity, in km/s."""
    return _magnitude(Velocities)


@_formula("MagneticFieldStrength")
def magnetic_field_strength(MagneticField: Array) -> Array:
    """Return the magnitude of the magnetic field, in a^-2 h G."""
    return _magnitude(MagneticField)


@_formula("HIMass")
def atomic_hydrogen_mass(
    Masses: Array,
    Density: Array,
    NeutralHydrogenAbundance: Array,
    StarFormationRate: Array,
    MetalFraction: Array,
    a: float,
    h: float,
) -> Array:
    """Return the mass of neutral atomic hydrogen in each gas cell, in Msun/h.

    Star-forming cells are taken as self-shielded gas at 1e4 K, less their molecular hydrogen.
    """
    neutral, star_forming = NeutralHydrogenAbundance.copy(), StarFormationRate > 0
    density = Density[star_forming] * (h**2 / a**3)  # Msun/Mpc^3
    radius = np.cbrt(Masses[star_forming] / h / density * (3 / (4 * np.pi)))  # Mpc
    surface_density = density * radius * (SOLAR_MASS / MEGAPARSEC**2)
    metallicity = MetalFraction[star_forming].astype(np.float64) / SOLAR_METALLICITY
    shielded = _neutral_fraction(density * _HYDROGEN_PER_DENSITY, 1 / a - 1)
    neutral[star_forming] = shielded * (1 - _molecular_fraction(surface_density, metallicity))
    return HYDROGEN * Masses * neutral


def _neutral_fraction(hydrogen_density: Array, redshift: float) -> Array:
    """Return the neutral fraction of hydrogen at 1e4 K, following Rahmati et al. (2013).

    `hydrogen_density` is physical, in atoms per cm^3.
    """
    fits, background = HYDROGEN_TABLES["shielding"], HYDROGEN_TABLES["background"]
    columns = (
        [10**value for value in fits["log10_density"]],
        *(fits[name] for name in ("alpha1", "alpha2", "beta", "unshielded")),
    )
    shielding_density, alpha1, alpha2, beta, unshielded = (
        float(np.interp(redshift, fits["redshift"], column)) for column in columns
    )
    log_expansion = math.log10(1 + redshift)
    rate = 1e-13 * float(
        np.interp(log_expansion, background["log10_expansion"], background["rate"])
    )
    ratio = hydrogen_density / shielding_density
    transmitted = (1 - unshielded) * (1 + ratio**beta) ** alpha1 + unshielded * (
        1 + ratio
    ) ** alpha2
    kelvin = 1e4
    energy_ratio = 315614 / kelvin
    recombination = 1.269e-13 * energy_ratio**1.503 / (1 + (energy_ratio / 0.522) ** 0.47) ** 1.923
    collisions = 1.17e-10 * kelvin**0.5 * math.exp(-157809 / kelvin) / (1 + (kelvin / 1e5) ** 0.5)
    linear = 2 * recombination + collisions + rate * transmitted / hydrogen_density
    root = np.sqrt(np.maximum(linear**2 - 4 * (recombination + collisions) * recombination, 0))
    return 2 * recombination / (linear + root)


def _molecular_fraction(surface_density: Array, metallicity: Array) -> Array:
    """Return the molecular fraction of neutral gas, following Krumholz, McKee and Tumlinson (2009).

    `surface_density` is in g/cm^2, and `metallicity` is relative to the Sun's.
    """
    metallicity = np.maximum(metallicity, 1e-30)
    radiation = 0.756 * (1 + 3.1 * metallicity**0.365)
    dust_depth = surface_density * metallicity * (1e-21 / 2.3e-24)
    s = np.log(1 + 0.6 * radiation + 0.01 * radiation**2) / (0.6 * dust_depth)
    return np.maximum(1 - 0.75 * s / (1 + 0.25 * s), 0)


def cosmic_age(a: Array, h: float, Omega0: float, OmegaLambda: float) -> Array:
    """Return the age in Gyr at `a` of a universe of matter and a cosmological constant."""
    if not is_flat(Omega0, OmegaLambda):
        # As an integral over the square root of the scale factor, the age is smooth at 0.
        curvature, total = 1 - Omega0 - OmegaLambda, 0.0
        for node, weight in np.transpose(np.polynomial.legendre.leggauss(32)).tolist():
            then = a * ((node + 1) / 2) ** 2
            total += weight * then / np.sqrt(Omega0 + curvature * then + OmegaLambda * then**3)
        return HUBBLE_TIME / h * a**0.5 * total
    vacuum = max(1 - Omega0, 1e-12)
    return 2 * HUBBLE_TIME / (3 * h * vacuum**0.5) * np.arcsinh((vacuum / Omega0) ** 0.5 * a**1.5)


@_formula("StellarAge")
def stellar_age(
    FormationScaleFactor: Array, a: float, h: float, Omega0: float, OmegaLambda: float
) -> Array:
    """Return the time since each star formed, in Gyr, or NaN for a wind particle."""
    birth_a = np.where(FormationScaleFactor > 0, FormationScaleFactor, np.nan).astype(np.float64)
    now, birth = (cosmic_age(time, h, Omega0, OmegaLambda) for time in (a, birth_a))
    # A star of the last step can round to just after the snapshot.
    return np.maximum(float(now) - birth, 0)
