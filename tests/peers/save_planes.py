"""Save Pylians' spectra of maps beside this file, so that the tests need no Pylians.

Run it with a Python that has Pylians 0.12:

    python tests/peers/save_planes.py
"""

import sys
from pathlib import Path

import numpy as np
import Pk_library

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.helpers.handmade_meshes import SIZE, contrast, lognormal

answers = {}
for side in (15, 48, 64, 255, 256):
    first, second = lognormal(side, count=2)
    one, other = (contrast(mesh).astype(np.float32) for mesh in (first, first + second))
    for window in ("None", "CIC"):
        auto = Pk_library.Pk_plane(one, SIZE, window, 1, False)
        cross = Pk_library.XPk_plane(one, other, SIZE, window, window, 1)
        answers[f"{side}/{window.lower()}"] = np.array([auto.k, auto.Nmodes, auto.Pk, cross.XPk])
np.savez_compressed(Path(__file__).with_name("pylians_planes.npz"), **answers)
