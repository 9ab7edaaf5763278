"""swiftsimio, reading what a matter spectrum needs."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import swiftsimio
from clock import compete


def matter(source: str, save_as: str) -> Callable:
    """Positions in Mpc/h and masses, in Pylians' float32. They are saved off the clock."""
    [path] = Path(source).glob("*.hdf5")
    snapshot = swiftsimio.load(path)
    h = float(snapshot.metadata.cosmology_raw["h"][0])
    arrays = {}
    for name in snapshot.metadata.present_group_names:
        particles = getattr(snapshot, name)
        masses = particles.dynamical_masses if name == "black_holes" else particles.masses
        arrays[f"{name} masses"] = masses.ndview
        arrays[f"{name} positions"] = np.multiply(particles.coordinates.ndview, h, dtype=np.float32)

    def answer() -> dict:
        np.savez(save_as, size=float(snapshot.metadata.boxsize[0]) * h, **arrays)
        return {}

    return answer


compete(globals())
