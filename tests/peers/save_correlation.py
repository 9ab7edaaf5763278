"""Save Pylians' correlation function of clumpy dark matter beside this file.

Run it with the Python that has Pylians 0.12 and h5py: python tests/peers/save_correlation.py
"""

import sys
from pathlib import Path

import MAS_library
import numpy as np
import Pk_library

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.helpers.clumpy_particles import clumpy_particles
from tests.helpers.handmade_snapshots import BOX

MESH = 96

if __name__ == "__main__":
    grid, size = np.zeros((MESH,) * 3, "f4"), BOX / 1000
    positions = clumpy_particles()["PartType1"]["Coordinates"] / 1000
    MAS_library.MA(positions.astype("f4"), grid, size, "CIC")
    grid /= np.mean(grid, dtype="f8")
    result = Pk_library.Xi(grid - 1, size, "CIC", 2, 1)
    answers = {"mesh": MESH, "xi": result.xi, "nodes": result.Nmodes3D}
    np.savez_compressed(Path(__file__).with_name("pylians_correlation.npz"), **answers)
