"""fake_spectra, with OpenMP on all cores."""

from pathlib import Path

import hdf5plugin  # noqa: F401
import numpy as np
from clock import compete
from fake_spectra.spectra import Spectra


def spectra(folder: str, positions_in: str, count: int, pixels: int, **options: object) -> dict:
    """Its default kernel for Arepo, a top-hat sphere, is also its quickest."""
    points = np.column_stack([1e3 * np.load(positions_in)[:count], np.zeros(count)])
    run, number = str(Path(folder).parent), int(folder[-3:])
    options |= {"res": None, "nbins": pixels, "reload_file": True, "quiet": True}
    along_z = np.full(count, 3)
    return {"value": Spectra(number, run, points, along_z, **options).get_tau("H", 1, 1215)}


compete(globals())
