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
options = {"kernel": "voronoi", "sf_neutral": False, "res": None, "nbins": 1000, "quiet": True}
spectra = Spectra(4, str(run), points, np.full(len(points), 3), reload_file=True, **options)
np.savez_compressed(
    Path(__file__).with_name("fake_spectra.npz"),
    positions=points[:, :2] / 1000,
    extent=spectra.vmax,
    tau=spectra.get_tau("H", 1, 1215).astype("f4"),
)
