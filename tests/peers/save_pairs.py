"""Save Corrfunc's answers for a hand-made catalog, so that the tests need no peer.

Run it with a Python that has Corrfunc 2.5.3 and h5py:

    python tests/peers/save_pairs.py
"""

import sys
from pathlib import Path

import numpy as np
from Corrfunc import theory

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.helpers.clustered_galaxies import EDGES, PI_MAX, SIZE, clustered_catalog, positions_of

catalog = clustered_catalog()
real, moved, groups = (
    positions_of(catalog, *choice).T.copy() for choice in ((), ("Subhalo", True), ("Group",))
)
others = dict(zip(("X2", "Y2", "Z2"), groups, strict=True))
weights = {"weights1": catalog["Subhalo"]["SubhaloVmax"].astype(float)}
weighted = theory.DD(1, 1, EDGES, *real, boxsize=SIZE, weight_type="pair_product", **weights)
projected = theory.wp(SIZE, PI_MAX, 1, EDGES, *moved)
by_angle = theory.DDsmu(1, 1, EDGES, 1.0, 1000, *moved, boxsize=SIZE)["npairs"].reshape(-1, 1000)
mu = (np.arange(1000) + 0.5) / 1000
np.savez_compressed(
    Path(__file__).with_name("corrfunc.npz"),
    pairs=theory.DD(1, 1, EDGES, *real, boxsize=SIZE)["npairs"],
    from_zero=theory.DD(1, 1, [0, 0.5, 1], *real, boxsize=SIZE)["npairs"],
    cross=theory.DD(0, 1, EDGES, *real, boxsize=SIZE, **others)["npairs"],
    weighted=weighted["npairs"] * weighted["weightavg"],
    xi=theory.xi(SIZE, 1, EDGES, *real)["xi"],
    projected_pairs=projected["npairs"],
    wp=projected["wp"],
    multipoles=[by_angle @ np.polynomial.Legendre.basis(ell)(mu) for ell in (0, 2, 4)],
)
