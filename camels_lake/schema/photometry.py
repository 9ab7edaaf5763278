"""How the published photometry is named, and the layout in which a lake stores it."""

import re
from collections.abc import Iterable

PHOTOMETRY = "photometry"
# A row for each galaxy of each output, in order: its subhalo's ID, and a field for each band.
GALAXIES, SUBHALO_INDEX = "galaxies", "SubhaloIndex"
# A row for each output: its `snapshot` number, and the row of GALAXIES after its last, `stop`.
OUTPUTS = "outputs"
FEWEST_STARS = 10  # The release has photometry of the subhalos with more star particles than this.

_UNITS = {"luminosity": "erg/s/Hz", "flux": "erg/s/cm^2/Hz"}
_BAND = re.compile(rf"\w+?_(?P<emission>{'|'.join(_UNITS)})_(intrinsic|attenuated)_\w+")


def band_name(dataset: str) -> str:
    """Return the column name for a dataset, given by its path within an output's group.

    "BC03/photometry/flux/intrinsic/SLOAN/SDSS.g" gives "BC03_flux_intrinsic_SLOAN_SDSS_g", which
    needs no quoting in a condition, and can be saved in any format.
    """
    return re.sub(r"\W+", "_", dataset.replace("/photometry/", "/", 1))


def band_units(name: str) -> str | None:
    """Return the unit of a column of photometry, or None if `name` is not such a column."""
    match = _BAND.fullmatch(name)
    return _UNITS[match["emission"]] if match else None


def with_photometry(products: tuple[str, ...], names: Iterable[str]) -> tuple[str, ...]:
    """Return the products that a query needs, with the photometry if it names any of its bands."""
    has_band = "subfind" in products and any(map(band_units, names))
    return (*products, PHOTOMETRY) if has_band else products
