"""What a gas cell adds to the Sunyaev-Zel'dovich signal and to the X-ray luminosity."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
import xxhash

from camels_lake import limits
from camels_lake.box import ParticleField, Particles
from camels_lake.box.physics import BOLTZMANN, HELIUM, HYDROGEN, KEV, MEGAPARSEC, PROTON, SOLAR_MASS
from camels_lake.errors import UsageError, check_units, is_positive
from camels_lake.schema.maps import MAP_FIELDS
from camels_lake.stats.bins import checked_increasing
from camels_lake.stats.halos.plasma_tables import PlasmaTable

BREMSSTRAHLUNG = "bremsstrahlung"
SOFT_BAND = (0.5, 2.0)  # keV

_HYDROGEN_ATOMS = HYDROGEN * SOLAR_MASS / PROTON  # in a solar mass of gas
# Y in Mpc^2 is the sum of this product, with masses in Msun, times Y_FACTOR.
Y_PRODUCT = "Masses*ElectronAbundance*Temperature"
Y_FACTOR = MAP_FIELDS["y"].factor / MEGAPARSEC**3 * _HYDROGEN_ATOMS * BOLTZMANN / KEV

_FREE_FREE = 1.426e-27 * 1.2 * (1 + 4 * HELIUM)  # Rybicki & Lightman 5.15, Gaunt factor 1.2
_TABLE_DIMS = ("temperature", "metallicity")
_MIN_TOP_KELVIN = 1e4  # a table whose temperatures end below this must be in keV or logarithms
_MAX_SOLAR_METALLICITY = 0.1
_NO_EMISSION = 1e-150  # stands for a zero in a table, which has no logarithm


class Emissivity:
    """A model of the X-ray power of gas per volume. `attrs` describe it in a result."""

    attrs: dict[str, Any]
    _inputs: tuple[str, ...] = ("ElectronAbundance", "Temperature")

    def _per_hydrogen_squared(self, *inputs: np.ndarray) -> np.ndarray:
        """Return new float64 powers per volume and n_H^2 in erg cm^3/s, given the `_inputs`."""
        raise NotImplementedError

    def luminosity(self, gas: Particles) -> ParticleField:
        """Return a field with the X-ray luminosity of each gas cell, in erg/s."""

        def power(mass: np.ndarray, density: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
            """Return the cells' luminosities in erg/s: n_H^2 V times the emissivity."""
            luminosities = self._per_hydrogen_squared(*inputs)
            for factor in (_HYDROGEN_ATOMS**2 / MEGAPARSEC**3, mass, density):
                luminosities *= factor
            return luminosities

        fields = [gas.field(name, "physical") for name in ("Masses", "Density", *self._inputs)]
        return ParticleField.computed(power, fields, {})


class Bremsstrahlung(Emissivity):
    """The free-free emission of hydrogen and helium, without any lines."""

    def __init__(self, band: Sequence[float] | None) -> None:
        """Check and keep a band of photon energies in keV."""
        self._band = low, high = checked_band(band)
        long_name = f"bremsstrahlung surface brightness, {low:g} to {high:g} keV"
        self.attrs = {"long_name": long_name, "emissivity": BREMSSTRAHLUNG, "band_keV": [low, high]}

    def _per_hydrogen_squared(self, *inputs: np.ndarray) -> np.ndarray:
        """Return the formula's integral over the band. Temperatures below 1 K count as 1 K."""
        electrons, kelvin = inputs[0], np.maximum(inputs[1], 1, dtype=float)
        power, beyond = (-kev * KEV / BOLTZMANN / kelvin for kev in self._band)
        # New arrays would take longer than the arithmetic, so this works in place. Past e^-700,
        # exponentials take far longer, and are zero for every purpose.
        for exponent in (power, beyond):
            np.exp(np.maximum(exponent, -700, out=exponent), out=exponent)
        power -= beyond
        for factor in (np.sqrt(kelvin, out=kelvin), electrons, _FREE_FREE):
            power *= factor
        return power


class UserEmissivity(Emissivity):
    """The emission per n_e n_H of a user's DataArray, over temperature and perhaps metallicity."""

    def __init__(self, table: Any) -> None:
        """Check and keep the table, or raise a UsageError."""
        self._nodes, self._table = _checked_table(table)
        if len(self._nodes) == 2:
            self._inputs += ("MetalFraction",)
        self.attrs = _table_attrs(*self._nodes, self._table)

    def _per_hydrogen_squared(self, *inputs: np.ndarray) -> np.ndarray:
        """Interpolate the table linearly in ln T and metallicity. It is 0 for colder gas."""
        electrons, kelvin, *metallicity = inputs
        log_kelvin = np.log(np.maximum(kelvin, 1, dtype=float))
        [values] = _interpolate([self._table], self._nodes, [log_kelvin, *metallicity])
        return np.where(log_kelvin < self._nodes[0][0], 0, electrons * values)


class PlasmaEmissivity(Emissivity):
    """The emission of primordial gas, plus that of metals in proportion to the metallicity."""

    def __init__(
        self, table: PlasmaTable, band: Sequence[float] | None, solar_metallicity: float | None
    ) -> None:
        """Keep a table that was read for `band`. `solar_metallicity` replaces the table's own."""
        self._table = table
        self._solar = table.solar_metallicity if solar_metallicity is None else solar_metallicity
        if not is_positive(self._solar) or self._solar > _MAX_SOLAR_METALLICITY:
            raise UsageError(
                f"solar_metallicity= is a mass fraction, such as 0.0127, not {self._solar!r}."
            )
        state = "Density" if table.is_photoionised else "ElectronAbundance"
        self._inputs = state, "Temperature", "MetalFraction"
        self._logs = list(np.log(np.maximum(table.emissivity, _NO_EMISSION)))
        low, high = checked_band(band)
        self.attrs = _table_attrs(table.kelvin, table.hydrogen_density, table.emissivity) | {
            "long_name": f"X-ray surface brightness, {low:g} to {high:g} keV",
            "band_keV": [low, high],
            "solar_metallicity": self._solar,
        }

    def _per_hydrogen_squared(self, *inputs: np.ndarray) -> np.ndarray:
        """Interpolate both parts linearly in the logarithms, as yt does. Colder gas gives 0."""
        table, (state, kelvin, metallicity) = self._table, inputs
        is_cold = kelvin < table.kelvin[0]
        power, hot = np.zeros(len(kelvin)), np.flatnonzero(~is_cold)
        nodes, points = [table.kelvin], [kelvin.take(hot).astype(float)]
        state = state.take(hot).astype(float)
        if table.is_photoionised:
            nodes.insert(0, table.hydrogen_density)
            points.insert(0, np.maximum(state * (_HYDROGEN_ATOMS / MEGAPARSEC**3), nodes[0][0]))
        logs = _interpolate(self._logs, list(map(np.log, nodes)), list(map(np.log, points)))
        solar_units = np.maximum(metallicity.take(hot), 0, dtype=float) / self._solar
        total = np.exp(logs[0]) + solar_units * np.exp(logs[1])
        power[hot] = total if table.is_photoionised else state * total
        return power


def checked_band(band: Sequence[float] | None) -> tuple[float, float]:
    """Return the lowest and highest energy of the option `band` in keV, or raise a UsageError."""
    check_units("band", band, "keV")
    energies = SOFT_BAND if band is None else band
    low, high = checked_increasing("The energies in band=", energies, 2, 2).tolist()
    if low < 0:
        raise UsageError(f"band= takes photon energies in keV, not {band!r}.")
    return low, high


def _table_attrs(*arrays: np.ndarray) -> dict[str, Any]:
    """Return the attributes of a result that comes from a table, with a hash of its arrays."""
    contents = b"".join(array.tobytes() for array in arrays)
    return {
        "long_name": "X-ray surface brightness",
        "emissivity": f"table {xxhash.xxh3_128_hexdigest(contents)}",
        "outside_table": "0 below its temperatures; otherwise the value at its nearest edge",
    }


def _interpolate(
    tables: list[np.ndarray], nodes: list[np.ndarray], points: list[np.ndarray]
) -> list[np.ndarray]:
    """Interpolate tables linearly at some points, with the value at the nearest edge outside.

    `nodes` and `points` have an array for each axis of the tables.
    """
    if len(nodes) == 1:
        return [np.interp(points[0], nodes[0], table) for table in tables]
    from scipy.ndimage import map_coordinates

    axes = zip(points, nodes, strict=True)
    indices = [np.interp(values, axis, np.arange(len(axis))) for values, axis in axes]
    return [map_coordinates(table, indices, order=1, mode="nearest") for table in tables]


def _checked_table(table: Any) -> tuple[list[np.ndarray], np.ndarray]:
    """Check a user's table of emissivities, and return (its axes, its values as floats).

    The axes are a list: ln T and then, if the table has one, the metallicity. Each is sorted to
    rise, and the values are transposed and sorted to match. Raises a UsageError unless the table is
    a DataArray over `temperature` in K and optionally `metallicity` as a mass fraction, with finite
    values that are not negative.
    """
    dims = _TABLE_DIMS[: table.ndim] if isinstance(table, xr.DataArray) else ()
    if not dims or set(dims) != set(table.dims) or not set(dims) <= set(table.coords):
        raise UsageError(
            "emissivity is a file's name, or a DataArray in erg cm^3/s over the coordinate "
            f"`temperature` in K and, optionally, `metallicity`. This is {table!r:.200}."
        )
    table = table.transpose(*dims).sortby(list(dims))
    counts = limits.EMISSIVITIES.least, limits.EMISSIVITIES.most
    nodes = [checked_increasing(f"The table's {dim}", table[dim].values, *counts) for dim in dims]
    if nodes[0][0] <= 0 or nodes[0][-1] < _MIN_TOP_KELVIN:
        raise UsageError(
            f"The table's temperatures run from {nodes[0][0]:g} to {nodes[0][-1]:g}. They must be "
            "positive and in K, not in keV or logarithms."
        )
    if len(nodes) == 2 and not 0 <= nodes[1][0] < nodes[1][-1] < 1:
        raise UsageError(
            f"The table's metallicities run from {nodes[1][0]:g} to {nodes[1][-1]:g}. They must be "
            "mass fractions, such as 0.0127 for the Sun."
        )
    values = table.values
    if values.dtype.kind not in "iuf" or not (np.isfinite(values) & (values >= 0)).all():
        raise UsageError("The table's emissivities must be finite numbers, and none negative.")
    return [np.log(nodes[0]), *nodes[1:]], values.astype(float)
