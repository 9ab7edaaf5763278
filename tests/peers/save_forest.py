"""Save fake_spectra's optical depths of the box that Arepo wrote, so that the tests need no peer.

Run it with a Python that has fake-spectra 2.3.1 and SciPy:

    python tests/peers/save_forest.py ../shared/data
"""

import sys
from pathlib import Path

import numpy as np
from fake_spectra.spectra import Spectra

run = Path(sys.argv[1], "arepo/Sims/IllustrisTNG/L10n24/CV/CV_0")
points = 10_000 * np.random.default_rng(0).random((8, 3))
options = {"sf_neutral": False, "res": None, "nbins": 1000, "reload_file": True, "quiet": True}
spheres, cells = (
    Spectra(4, str(run), points, np.full(len(points), 3), kernel=kernel, **options)
    for kernel in (None, "voronoi")
)
np.savez_compressed(
    Path(__file__).with_name("fake_spectra.npz"),
    positions=points[:, :2] / 1000,
    extent=spheres.vmax,
    spheres=spheres.get_tau("H", 1, 1215).astype("f4"),
    cells=cells.get_tau("H", 1, 1215).astype("f4"),
)
