"""Stacks of kSZ and tSZ through the whole box, with h5py, cKDTree and NumPy on all cores."""

import h5py
import numpy as np
from clock import compete
from reading import Snapshot, on_all_cores, shared_array
from scipy.integrate import quad
from scipy.spatial import cKDTree
from scipy.stats import ncx2

RADII, SIGMA = np.linspace(1, 6, 9), 1.6 / np.sqrt(8 * np.log(2))  # arcminutes
REACH, RINGS = np.sqrt(2) * RADII[-1] + 5 * SIGMA, 8192
PROTON, KEV, KILOPARSEC = 1.67262178e-24, 1.602176634e-9, 3.085678e21
THOMSON, LIGHT = 6.6524587e-25, 299_792.458


def read_gas(snapshot: Snapshot) -> tuple[np.ndarray, np.ndarray]:
    """The positions across the line of sight, and what each cell adds to kSZ and y, unscaled."""
    starts, size = np.cumsum([0, *snapshot.rows[:, 0]]), snapshot.header["BoxSize"]
    positions, signals = shared_array((starts[-1], 2), np.float64), shared_array((starts[-1], 2))

    def fill(number: int) -> None:
        rows = slice(starts[number], starts[number + 1])
        with h5py.File(snapshot.paths[number]) as file:
            gas = file["PartType0"]
            across, ionised = gas["Coordinates"][:][:, :2], gas["ElectronAbundance"][:]
            positions[rows] = np.where(across < size, across, across - size)
            electrons = gas["Masses"][:] * ionised * (gas["StarFormationRate"][:] <= 0)
            signals[rows, 0] = electrons * gas["Velocities"][:][:, 2]
            signals[rows, 1] = electrons * gas["InternalEnergy"][:] / (1.0789 + ionised)

    on_all_cores(fill, np.flatnonzero(snapshot.rows[:, 0]))
    return positions, signals


def stacks(source: str, centers: list, speeds: list[float], observed_z: float) -> dict:
    """A tree in two dimensions is quicker than one in three, and thin rings than an image."""
    snapshot = Snapshot(source)
    size, a, h, matter = (snapshot.header[n] for n in ("BoxSize", "Time", "HubbleParam", "Omega0"))
    distance = quad(lambda x: 10 * LIGHT / np.sqrt(matter * x**3 + 1 - matter), 1, 1 + observed_z)
    arcminute = distance[0] * np.radians(1 / 60) / (1 + observed_z) / a
    middles = ((np.arange(RINGS) + 0.5) * REACH / RINGS / SIGMA)[:, None] ** 2
    disc, wider = (ncx2.cdf(n * (RADII / SIGMA) ** 2, 2, middles) for n in (1, 2))
    positions, signals = read_gas(snapshot)
    tree = cKDTree(positions, 1024, compact_nodes=False, balanced_tree=False, boxsize=size)
    results = shared_array((2, len(centers), len(RADII)), np.float64)

    def measure(number: int) -> None:
        center = centers[number][:2]
        found = tree.query_ball_point(center, REACH * arcminute, return_sorted=False)
        rows = np.fromiter(found, np.intp, len(found))
        offsets = positions.take(rows, axis=0) - center
        offsets -= size * np.round(offsets / size)
        radii = np.sqrt(np.einsum("ij,ij->i", offsets, offsets))
        rings = (radii * (RINGS / REACH / arcminute)).astype(np.intp)
        for field, values in enumerate(signals.take(rows, axis=0).T):
            results[field, number] = np.bincount(rings, values, RINGS)[:RINGS] @ (2 * disc - wider)

    on_all_cores(measure, range(len(centers)))
    tau = THOMSON * 0.76 * 1.989e43 / h / PROTON / (arcminute * KILOPARSEC * a / h) ** 2
    ksz = -tau * np.sqrt(a) / LIGHT * results[0]
    y = tau * 2e10 / 3 * PROTON * 1.3156 / KEV / 510.99895 * results[1]
    v = np.array(speeds)
    return {"kSZ": -np.sqrt(np.mean(v**2)) * (v @ ksz) / (v @ v), "y": y.mean(axis=0)}


compete(globals())
