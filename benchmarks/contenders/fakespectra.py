"""fake_spectra, with OpenMP on all cores."""

from pathlib import Path

import hdf5plugin  # noqa: F401
import numpy as np
from clock import compete
from fake_spectra.spectra import Spectra


def spectra(folder: str, positions_in: str, pixels: int) -> dict:
    """Its default kernel for Arepo, a top-hat sphere, is also its quickest."""
    points = np.pad(1e3 * np.load(positions_in), [(0, 0), (0, 1)])
    run, number = str(Path(folder).parent), int(folder[-3:])
    options = {"res": None, "nbins": pixels, "reload_file": True, "quiet": True}
    along_z = np.full(len(points), 3)
    return {"value": Spectra(number, run, points, along_z, **options).get_tau("H", 1, 1215)}


compete(globals())
