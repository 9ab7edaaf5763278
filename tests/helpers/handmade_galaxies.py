"""A hand-made Subfind catalog with the fields of galaxies, metals and black holes among them."""

import numpy as np

from tests.helpers.handmade_snapshots import BOX

FIDUCIAL = {"Omega0": 0.3, "OmegaLambda": 0.7, "HubbleParam": 0.6711}


def random_galaxies(count=900):
    """Return the tables of a random catalog whose groups have two subhalos each.

    It uses RandomState, whose stream never changes, since saved answers depend on these values.
    """
    random, total = np.random.RandomState(5), 2 * count

    def uniform(low, high, *shape):
        return random.uniform(low, high, shape).astype("f4")

    mass = np.sort(10 ** uniform(-0.7, 3.2, count))[::-1]
    shares = uniform(0, 0.08, count, 6) * np.float32([1, 0, 0, 0, 1, 0.01])
    shares[:, 1] = 1 - shares.sum(axis=1)
    is_nonzero = (random.uniform(size=(3, total)) > 0.3).astype("f4")
    return {
        "Group": {
            "GroupMass": mass,
            "GroupMassType": mass[:, None] * shares,
            "GroupLenType": (mass[:, None] * shares * 120).astype("i4"),
            "Group_M_Crit200": mass * uniform(0.6, 1, count),
            "GroupFirstSub": np.arange(0, total, 2, dtype="i4"),
        },
        "Subhalo": {
            "SubhaloGrNr": np.arange(count, dtype="i4").repeat(2),
            "SubhaloPos": uniform(0, BOX, total, 3),
            "SubhaloMassType": 10 ** uniform(-2.5, 1.3, total, 6),
            "SubhaloMassInRadType": uniform(0.1, 1, total, 6) * is_nonzero[0, :, None],
            "SubhaloGasMetallicity": uniform(0.001, 0.04, total) * is_nonzero[0],
            "SubhaloHalfmassRadType": uniform(1, 30, total, 6),
            "SubhaloBHMass": 10 ** uniform(-4, -1, total) * is_nonzero[1],
            "SubhaloSFR": uniform(0, 9, total) * is_nonzero[2],
            "SubhaloVmax": uniform(40, 400, total),
        },
    }
