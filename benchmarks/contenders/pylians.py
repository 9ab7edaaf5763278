"""Pylians, with the CAMELS recipes."""

import MAS_library
import numpy as np
import Pk_library
from clock import CORES, compete
from reading import MATTER, Snapshot


def _contrast(snapshot: Snapshot, mesh: int) -> np.ndarray:
    grid = np.zeros((mesh, mesh, mesh), np.float32)
    for kind in MATTER:  # one at a time, or a full-size box would not fit
        positions, masses = snapshot.read([kind], {"Coordinates": 3, "Masses": 1})
        if len(masses):
            # Its OpenMP painter needs atomics, and is slower than this one on two cores.
            MAS_library.MA(positions, grid, snapshot.size, "CIC", W=masses)
    grid /= np.mean(grid, dtype=np.float64)
    grid -= 1
    return grid


def spectrum(source: str, mesh: int) -> dict:
    snapshot = Snapshot(source)
    result = Pk_library.Pk(_contrast(snapshot, mesh), snapshot.size, 2, "CIC", CORES, False)
    return {"power": result.Pk[:, 0], "modes": result.Nmodes3D, "k": result.k3D}


compete(globals())
