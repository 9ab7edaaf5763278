"""A hand-made catalog of clustered galaxies, and sums over all pairs of points by brute force."""

import numpy as np
from numpy.polynomial import Legendre

from tests.helpers.handmade_snapshots import BOX, COSMOLOGY, A

SIZE = BOX / 1000
EDGES = np.geomspace(0.02, 12.4, 13)
PI_MAX = 4.0
_RATE = 100 * A * np.sqrt(COSMOLOGY["Omega0"] / A**3 + COSMOLOGY["OmegaLambda"])


def clustered_catalog(groups=60, subhalos=700, seed=3):
    """Return the tables of a catalog whose subhalos crowd around their groups, some across a face.

    Each group's first subhalo is at its centre. It uses RandomState, whose stream never changes,
    since saved answers depend on these values.
    """
    random = np.random.RandomState(seed)
    centres = random.uniform(0, BOX, (groups, 3))
    centres[0] = 10, BOX - 10, 10
    hosts = np.sort(np.r_[:groups, (groups * random.rand(subhalos - groups) ** 3).astype(int)])
    firsts = hosts.searchsorted(np.arange(groups))
    offsets = random.normal(size=(subhalos, 3)) * 10 ** random.uniform(1, 3.3, (subhalos, 1))
    offsets[firsts] = 0
    return {
        "Group": {
            "GroupPos": centres.astype("f4"),
            "GroupVel": random.normal(0, 100, (groups, 3)).astype("f4"),
            "GroupMass": 10 ** random.uniform(0, 4, groups).astype("f4"),
            "GroupNsubs": np.bincount(hosts).astype("i4"),
            "GroupFirstSub": firsts.astype("i4"),
        },
        "Subhalo": {
            "SubhaloGrNr": hosts.astype("i4"),
            "SubhaloPos": ((centres[hosts] + offsets) % BOX).astype("f4"),
            "SubhaloVel": random.normal(0, 300, (subhalos, 3)).astype("f4"),
            "SubhaloVmax": random.uniform(40, 400, subhalos).astype("f4"),
        },
    }


def positions_of(catalog, table="Subhalo", redshift_space=False):
    """Return the positions in Mpc/h, rounded to float32 as a lake's catalog gives them."""
    positions = (catalog[table][f"{table}Pos"] * np.float32(1e-3)).astype(float)
    if redshift_space:
        velocities = catalog[table][f"{table}Vel"][:, 2].astype(float)
        positions[:, 2] += velocities / (A if table == "Group" else 1) / _RATE
    return positions % SIZE


def all_pairs(first, second, products, edges, size=SIZE, pi_max=None, ell=0):
    """Return the sum of `products[i, j]` times a Legendre polynomial over the pairs in each bin."""
    offsets = abs(first[:, None] - second) % size
    dx, dy, dz = np.moveaxis(np.minimum(offsets, size - offsets), -1, 0)
    squares = dx**2 + dy**2 + (0 if pi_max else dz**2)
    terms = products * (dz < (pi_max or np.inf))
    if ell:
        terms = terms * Legendre.basis(ell)(dz / np.sqrt(squares + 1e-300)) * (squares > 0)
    slots = np.digitize(squares, np.square(edges))
    return np.bincount(slots.ravel(), terms.ravel(), len(edges) + 1)[1:-1]
