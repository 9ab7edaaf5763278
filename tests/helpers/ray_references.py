"""Boxes of gas for rays, and slow integrals through them that share no code with the package."""

import numpy as np
from scipy.spatial import cKDTree

from tests.helpers.handmade_snapshots import BOX, A, H

SIZE = BOX / 1e3  # comoving Mpc/h
KILOPARSEC, PARSEC, PROTON, SUN = 3.085678e21, 3.085678e18, 1.67262178e-24, 1.989e33  # cgs


def gas_at(positions, seed=0, **fields):
    """Return the particle data of gas at `positions` in comoving Mpc/h, with random fields."""
    rng, count = np.random.default_rng(seed), len(positions)
    random = {
        "Density": 10 ** rng.uniform(-10, -8, count),
        "Masses": rng.uniform(1e-3, 2e-3, count),
        "InternalEnergy": rng.uniform(1e2, 1e5, count),
        "ElectronAbundance": rng.uniform(0.5, 1.2, count),
        "NeutralHydrogenAbundance": rng.uniform(0, 1e-3, count),
        "StarFormationRate": np.zeros(count),
        "GFM_Metallicity": np.full(count, 0.01),
    }
    columns = {
        name: np.broadcast_to(v, count).astype("f4") for name, v in (random | fields).items()
    }
    return {"PartType0": {"Coordinates": 1e3 * np.asarray(positions, float), **columns}}


def clumps_and_voids(count=3000, seed=0):
    """Return positions with a void across a corner of the box, and a dense clump across a face."""
    rng = np.random.default_rng(seed)
    field = rng.uniform(0, SIZE, (count, 3))
    from_corner = np.linalg.norm(np.minimum(field, SIZE - field), axis=1)
    clump = [12, 12, 0] + rng.normal(size=(count // 3, 3)) * rng.random((count // 3, 1)) ** 3
    return np.concatenate([field[from_corner > 9], clump % SIZE])


def hydrogen_density(gas):
    """Return the proper number of hydrogen nuclei in a cm^3 of each cell."""
    return 0.76 * gas["Density"].astype(float) * 1e10 * SUN * H**2 / (A * KILOPARSEC) ** 3 / PROTON


def electron_density(gas):
    """Return the proper number of free electrons in a cm^3 of each cell."""
    return hydrogen_density(gas) * gas["ElectronAbundance"] * (gas["StarFormationRate"] <= 0)


def to_dm(integral):
    """Return the observed DM, from the integral of the proper n_e over comoving Mpc/h."""
    return integral * 1e6 * A / H * A


def nearest_cell_integrals(positions, values, rays, axis, size=SIZE, span=None, points=256):
    """Integrate `values` along rays, over the cell that SciPy finds nearest to each point.

    Steps whose ends lie in different cells are halved until they no longer matter. That misses no
    cell, since cells are convex, and a step is too short to hold two images of one.
    """
    tree, integrals = cKDTree(np.roll(positions, -1 - axis, axis=1) % size, boxsize=size), []
    for ray in rays:

        def nearest(along, ray=ray):
            return tree.query(np.column_stack([np.tile(ray, (len(along), 1)), along]))[1]

        edges = np.linspace(*(span or (0, size)), points + 1)
        cells = nearest(edges)
        for _ in range(30):
            split = np.flatnonzero(np.diff(cells))
            middles = (edges[split] + edges[split + 1]) / 2
            edges = np.insert(edges, split + 1, middles)
            cells = np.insert(cells, split + 1, nearest(middles))
        integrals.append(np.diff(edges) @ values[cells[:-1]])
    return np.array(integrals)


def cubic_spline(q):
    """Return the cubic spline at r / radius, times radius^3."""
    return 8 / np.pi * np.where(q < 0.5, 1 - 6 * q**2 + 6 * q**3, 2 * np.maximum(1 - q, 0) ** 3)


def quintic_spline(q):
    """Return the quintic spline at r / radius, times radius^3."""
    terms = [np.maximum(knot - 3 * q, 0) ** 5 for knot in (3, 2, 1)]
    return 27 / (120 * np.pi) * (terms[0] - 6 * terms[1] + 15 * terms[2])


def wendland_c2(q):
    """Return Wendland's C2 function at r / radius, times radius^3."""
    return 21 / (2 * np.pi) * np.maximum(1 - q, 0) ** 4 * (1 + 4 * q)


def kernel_integrals(positions, radii, amounts, kernel, rays, axis, edges, size=SIZE, points=40):
    """Integrate the SPH estimate of the density of `amounts`, over (ray, step between `edges`)."""
    shifts = size * (np.indices((3, 3, 3)).reshape(3, -1).T - 1)
    images = (np.roll(positions, -1 - axis, axis=1) + shifts[:, None]).reshape(-1, 3)
    radii, amounts = np.tile(radii, 27), np.tile(amounts, 27)
    nodes, weights = np.polynomial.legendre.leggauss(points)
    along = (edges[:-1, None] + np.diff(edges)[:, None] * (nodes + 1) / 2) % size
    integrals = []
    for ray in rays:
        b = np.linalg.norm(images[:, :2] - ray, axis=1)
        near = b < radii
        q = np.hypot(b[near], along[..., None] - images[near, 2]) / radii[near]
        density = kernel(q) @ (amounts[near] / radii[near] ** 3)
        integrals.append(density @ weights * np.diff(edges) / 2)
    return np.array(integrals)
