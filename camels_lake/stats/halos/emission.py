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
SOFT_BAND = (0.5, 2.0)

_HYDROGEN_ATOMS = HYDROGEN * SOLAR_MASS / PROTON  # in a solar mass
# Y in Mpc^2 is the sum of this product, with masses in Msun, times Y_FACTOR.
Y_PRODUCT = "Masses*ElectronAbundance*Temperature"
Y_FACTOR = MAP_FIELDS["y"].factor / MEGAPARSEC**3 * _HYDROGEN_ATOMS * BOLTZMANN / KEV

_FREE_FREE = 1.426e-27 * 1.2 * (1 + 4 * HELIUM)  # Rybicki & Lightman 5.15, Gaunt factor 1.2
_DIMS = ("temperature", "metallicity")
_COLDEST_TABLE = 1e4


class Emissivity:
    """Power per volume over n_e n_H, in erg cm^3/s: of bremsstrahlung, or from a user's table."""

    def __init__(self, table: str | xr.DataArray, band: Sequence[float] | None) -> None:
        self._table: np.ndarray | None = None
        self._nodes: list[np.ndarray] = []
        self.attrs: dict[str, Any]
        if isinstance(table, str) and table == BREMSSTRAHLUNG:
            self._band = checked_increasing(
                "The keV in band=", SOFT_BAND if band is None else band, 2, 2
            )
            low, high = self._band.tolist()
            if low < 0:
                raise UsageError(f"band= takes photon energies in keV, not {band!r}.")
            about = f"bremsstrahlung surface brightness, {low:g} to {high:g} keV"
            self.attrs = {"long_name": about, "emissivity": table, "band_keV": [low, high]}
            return
        if band is not None:
            raise UsageError(f"band= is for {BREMSSTRAHLUNG}. A table has a band of its own.")
        self._nodes, self._table = _checked(table)
        contents = b"".join(array.tobytes() for array in (*self._nodes, self._table))
        self.attrs = {
            "long_name": "X-ray surface brightness",
            "emissivity": f"table {xxhash.xxh3_128_hexdigest(contents)}",
            "outside_table": "0 below its temperatures; otherwise the value at its nearest edge",
        }

    def _of(self, kelvin: np.ndarray, *metals: np.ndarray) -> np.ndarray:
        kelvin = np.maximum(kelvin, 1, dtype=float)
        if self._table is None:
            # Past e^-700, exponentials take far longer, and are zero for every purpose.
            low, high = (np.maximum(-kev * KEV / BOLTZMANN / kelvin, -700) for kev in self._band)
            return _FREE_FREE * np.sqrt(kelvin) * (np.exp(low) - np.exp(high))
        from scipy.ndimage import map_coordinates

        logs = np.log(kelvin)
        pairs = zip((logs, *metals), self._nodes, strict=True)
        places = [np.interp(values, nodes, np.arange(len(nodes))) for values, nodes in pairs]
        rates = map_coordinates(self._table, places, order=1, mode="nearest")
        return np.where(logs < self._nodes[0][0], 0, rates)

    def luminosity(self, gas: Particles) -> ParticleField:
        """Of each cell, in erg/s."""

        def power(mass: Any, density: Any, electrons: Any, *state: Any) -> np.ndarray:
            measure = _HYDROGEN_ATOMS**2 / MEGAPARSEC**3 * mass.astype(float) * density * electrons
            return measure * self._of(*state)

        names = ["Masses", "Density", "ElectronAbundance", "Temperature"]
        names += ["MetalFraction"] * (len(self._nodes) == 2)
        return ParticleField.computed(power, [gas.field(name, "physical") for name in names], {})


def _checked(table: Any) -> tuple[list[np.ndarray], np.ndarray]:
    """The logarithms of a table's temperatures, its metallicities if any, and its values."""
    dims = _DIMS[: table.ndim] if isinstance(table, xr.DataArray) else ()
    if not dims or set(dims) != set(table.dims) or not set(dims) <= set(table.coords):
        raise UsageError(
            f"emissivity is {BREMSSTRAHLUNG!r}, or a DataArray in erg cm^3/s over the coordinate "
            f"`temperature` in K and, if wanted, `metallicity`. This is {table!r:.200}."
        )
    table = table.transpose(*dims).sortby(list(dims))
    counts = limits.EMISSIVITIES.least, limits.EMISSIVITIES.most
    nodes = [checked_increasing(f"The table's {dim}", table[dim].values, *counts) for dim in dims]
    if nodes[0][0] <= 0 or nodes[0][-1] < _COLDEST_TABLE:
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
