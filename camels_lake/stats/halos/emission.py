"""What a gas cell adds to the Sunyaev-Zel'dovich signal and to the X-ray luminosity."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
import xxhash

from camels_lake import limits
from camels_lake.box import ParticleField, Particles
from camels_lake.box.physics import BOLTZMANN, HELIUM, HYDROGEN, KEV, MEGAPARSEC, PROTON, SOLAR_MASS
from camels_lake.errors import UsageError
from camels_lake.schema.maps import MAP_FIELDS
from camels_lake.stats.bins import checked_increasing

BREMSSTRAHLUNG = "bremsstrahlung"
SOFT_BAND = (0.5, 2.0)  # keV

_HYDROGEN_ATOMS = HYDROGEN * SOLAR_MASS / PROTON  # in a solar mass of gas
# Y in Mpc^2 is the sum of this product, with masses in Msun, times Y_FACTOR.
Y_PRODUCT = "Masses*ElectronAbundance*Temperature"
Y_FACTOR = MAP_FIELDS["y"].factor / MEGAPARSEC**3 * _HYDROGEN_ATOMS * BOLTZMANN / KEV

_FREE_FREE = 1.426e-27 * 1.2 * (1 + 4 * HELIUM)  # Rybicki & Lightman 5.15, Gaunt factor 1.2
_TABLE_DIMS = ("temperature", "metallicity")
_MIN_TOP_KELVIN = 1e4  # a table whose temperatures end below this must be in keV or logarithms


class Emissivity:
    """The X-ray power of gas per volume and per n_e n_H, in erg cm^3/s.

    It is that of bremsstrahlung in a `band` of photon energies in keV, or comes from a user's
    table. `attrs` describe it in a result.
    """

    def __init__(self, table: str | xr.DataArray, band: Sequence[float] | None) -> None:
        """Check and keep the model of the emission, and set `attrs` to describe it.

        `table` is either "bremsstrahlung", whose `band` is 0.5 to 2 keV by default, or a DataArray
        over temperature and optionally metallicity, which `attrs` identify by a hash. Raises a
        UsageError for an invalid band or table, or for a band together with a table.
        """
        self._table: np.ndarray | None = None
        self._nodes: list[np.ndarray] = []  # of the table: ln T, and perhaps metallicity
        self.attrs: dict[str, Any]
        if isinstance(table, str) and table == BREMSSTRAHLUNG:
            energies = SOFT_BAND if band is None else band
            self._band = checked_increasing("The energies in band=", energies, 2, 2)
            low, high = self._band.tolist()
            if low < 0:
                raise UsageError(f"band= takes photon energies in keV, not {band!r}.")
            long_name = f"bremsstrahlung surface brightness, {low:g} to {high:g} keV"
            self.attrs = {"long_name": long_name, "emissivity": table, "band_keV": [low, high]}
            return
        if band is not None:
            raise UsageError(f"band= is for {BREMSSTRAHLUNG}. A table has a band of its own.")
        self._nodes, self._table = _checked_table(table)
        contents = b"".join(array.tobytes() for array in (*self._nodes, self._table))
        self.attrs = {
            "long_name": "X-ray surface brightness",
            "emissivity": f"table {xxhash.xxh3_128_hexdigest(contents)}",
            "outside_table": "0 below its temperatures; otherwise the value at its nearest edge",
        }

    def _evaluate(self, kelvin: np.ndarray, *metallicity: np.ndarray) -> np.ndarray:
        """Return the emissivity in erg cm^3/s, from the bremsstrahlung formula or from the table.

        The formula is integrated over the band. A table is interpolated linearly in ln T and, if it
        has that axis, in `metallicity`. It gives 0 below its lowest temperature, and the value at
        its edge beyond its other limits. Temperatures below 1 K count as 1 K.
        """
        kelvin = np.maximum(kelvin, 1, dtype=float)
        if self._table is None:
            # Past e^-700, exponentials take far longer, and are zero for every purpose.
            low, high = (np.maximum(-kev * KEV / BOLTZMANN / kelvin, -700) for kev in self._band)
            return _FREE_FREE * np.sqrt(kelvin) * (np.exp(low) - np.exp(high))
        from scipy.ndimage import map_coordinates

        log_kelvin = np.log(kelvin)
        axes = zip((log_kelvin, *metallicity), self._nodes, strict=True)
        indices = [np.interp(values, nodes, np.arange(len(nodes))) for values, nodes in axes]
        interpolated = map_coordinates(self._table, indices, order=1, mode="nearest")
        return np.where(log_kelvin < self._nodes[0][0], 0, interpolated)

    def luminosity(self, gas: Particles) -> ParticleField:
        """Return a field with the X-ray luminosity of each gas cell, in erg/s."""

        def power(mass: Any, density: Any, electrons: Any, *state: Any) -> np.ndarray:
            """Return the cells' luminosities in erg/s: n_e n_H V times the emissivity.

            `state` is their temperature and, if the table needs it, their metallicity.
            """
            measure = _HYDROGEN_ATOMS**2 / MEGAPARSEC**3 * mass.astype(float) * density * electrons
            return measure * self._evaluate(*state)

        names = ["Masses", "Density", "ElectronAbundance", "Temperature"]
        if len(self._nodes) == 2:
            names.append("MetalFraction")
        return ParticleField.computed(power, [gas.field(name, "physical") for name in names], {})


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
            f"emissivity is {BREMSSTRAHLUNG!r}, or a DataArray in erg cm^3/s over the coordinate "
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
