"""Write a run's photometry file: luminosities and fluxes of the subhalos that have enough stars."""

import itertools
from collections.abc import Mapping
from pathlib import Path

import h5py
import numpy as np

from camels_lake.synthetic.model.group_catalog import SyntheticCatalog
from camels_lake.synthetic.model.lattice import Lattice

_MIN_STARS = 10  # The release lists the subhalos with more stars than this.
_TEN_PARSECS = 3.0857e19  # In cm.
_HUBBLE_DISTANCE = 9.2506e27  # In cm/h.
_AB_ZERO_POINT = 3.631e-20  # In erg/s/cm^2/Hz.

# For each band: the column of `SubhaloStellarPhotometrics` that it follows, how many magnitudes
# fainter it is, and how many more it loses to dust. A name with a slash is in a family's group.
_BANDS = {
    "GALEX FUV": (4, 4.0, 1.6),
    "UV1500": (4, 3.9, 1.6),
    "SLOAN/SDSS.g": (4, 0.0, 0.45),
    "SLOAN/SDSS.r": (5, 0.0, 0.3),
    "SLOAN/SDSS.i": (6, 0.0, 0.2),
    "UKIRT/UKIDSS.K": (3, 1.9, 0.05),
}
_MODEL_BRIGHTNESS = {"BC03": 1.0, "BPASS": 1.1}


def write_photometry(
    path: Path, lattice: Lattice, catalogs: Mapping[int, SyntheticCatalog]
) -> None:
    """Write one group `snap_NNN` for each of a run's `catalogs`, which are given by snapshot.

    Luminosities are in erg/s/Hz, and fluxes in erg/s/cm^2/Hz. The intrinsic BC03 luminosities in
    the SDSS bands are those of the catalog's AB magnitudes. An output without subhalos is left out.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w", locking=False) as file:
        for number, catalog in catalogs.items():
            if not (subhalos := catalog.subhalos):
                continue
            has_stars = subhalos["SubhaloMassType"][:, 4] > 0  # Winds are counted but not weighed.
            rows = np.flatnonzero(has_stars & (subhalos["SubhaloLenType"][:, 4] > _MIN_STARS))
            group = file.create_group(f"snap_{number:03}")
            group["SubhaloIndex"] = rows
            magnitudes = subhalos["SubhaloStellarPhotometrics"][rows].astype(np.float64)
            redshift = 1 / catalog.a - 1
            distance = max(redshift * _HUBBLE_DISTANCE / lattice.cosmology.h, _TEN_PARSECS)
            group.update(_band_columns(magnitudes, distance))


def _band_columns(magnitudes: np.ndarray, distance: float) -> dict[str, np.ndarray]:
    """Return an output's datasets by path, from (subhalo, 8) magnitudes and a distance in cm."""
    columns = {}
    for model, band in itertools.product(_MODEL_BRIGHTNESS, _BANDS):
        column, fainter, dust = _BANDS[band]
        for spectrum, dimming in {"intrinsic": fainter, "attenuated": fainter + dust}.items():
            flux_at_10_pc = _AB_ZERO_POINT * 10 ** (-0.4 * (magnitudes[:, column] + dimming))
            luminosity = _MODEL_BRIGHTNESS[model] * 4 * np.pi * _TEN_PARSECS**2 * flux_at_10_pc
            flux = luminosity / (4 * np.pi * distance**2)
            columns[f"{model}/photometry/luminosity/{spectrum}/{band}"] = luminosity
            columns[f"{model}/photometry/flux/{spectrum}/{band}"] = flux
    return columns
