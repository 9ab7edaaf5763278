"""The gas around halos, with h5py, cKDTree and NumPy on all cores."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from clock import CORES, compete
from reading import Snapshot, on_all_cores, shared_array
from scipy.spatial import cKDTree

EDGES = np.geomspace(0.01, 2.5, 41)
FIELDS = "Masses Density InternalEnergy ElectronAbundance StarFormationRate GFM_Metallicity"
NAMES = "density", "temperature", "metallicity", "pressure", "y", "bremsstrahlung"
PROTON, BOLTZMANN, KEV, KILOPARSEC = 1.67262178e-24, 1.38065e-16, 1.602176634e-9, 3.085678e21


def periodic_tree(positions: np.ndarray, size: float) -> cKDTree:
    positions[positions >= size] -= size
    return cKDTree(positions, 256, compact_nodes=False, balanced_tree=False, boxsize=size)


def gas_tree(snapshot: Snapshot) -> cKDTree:
    [positions] = snapshot.read([0], {"Coordinates": 3}, as_stored=True)
    return periodic_tree(positions, snapshot.header["BoxSize"])


def within(tree: cKDTree, center: np.ndarray, radius: float, p: float = 2) -> tuple:
    """The rows in a sphere, or with an infinite `p` in a cube, and their periodic offsets."""
    rows = np.array(tree.query_ball_point(center, radius, p, return_sorted=False), int)
    offsets = tree.data[rows] - center
    return rows, offsets - tree.boxsize * np.round(offsets / tree.boxsize)


def cylinder(tree: cKDTree, center: np.ndarray, radius: float, size: float) -> tuple:
    """The rows and squared offsets in two cubes, which hold a cylinder four radii deep along z."""
    half, parts = min(2 * radius, size / 2), []
    for side in (-1, 1):
        shift = np.array([0, 0, side * half / 2])
        rows, offsets = within(tree, (center + shift) % size, radius, np.inf)
        is_own = abs(offsets[:, 2]) <= half / 2
        parts.append((rows[is_own], (offsets[is_own] + shift) ** 2))
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def compton_y(source: str, centers: list, radii: list[float]) -> dict:
    snapshot = Snapshot(source)
    names = "Masses", "InternalEnergy", "ElectronAbundance", "StarFormationRate"
    fields, sums = snapshot.read([0], dict.fromkeys(names, 1)), []
    for rows in map(np.array, gas_tree(snapshot).query_ball_point(centers, radii, workers=CORES)):
        mass, energy, electrons, rate = (field[rows].astype(float) for field in fields)
        sums.append((mass * electrons * (rate <= 0) * energy / (1.0789 + electrons)).sum())
    kev = 0.76 * 1.989e43 / snapshot.header["HubbleParam"] * 2e10 / 3 * 1.3156 / KEV
    return {"Y": np.array(sums) * kev * 6.6524587e-25 / 510.99895 / (1000 * KILOPARSEC) ** 2}


def profiles(source: str, centers: list, radii: list[float], projected: bool = False) -> dict:
    """About each halo's density peak. If `projected`, all are in rings."""
    snapshot = Snapshot(source)
    size, a, h = (snapshot.header[name] for name in ("BoxSize", "Time", "HubbleParam"))
    positions = (tree := gas_tree(snapshot)).data
    fields = snapshot.read([0], dict.fromkeys(FIELDS.split(), 1))
    results = shared_array((len(NAMES), len(radii), len(EDGES) - 1), np.float64)
    atoms, length = 0.76 * 1.989e43 / h / PROTON, KILOPARSEC * a / h

    def measure(number: int) -> None:
        center, edges = centers[number], EDGES * radii[number]
        if core := tree.query_ball_point(center, 0.1 * radii[number]):
            center = positions[core[fields[1][core].argmax()]]
        rows, squares = cylinder(tree, center, edges[-1], size)
        flat = squares[:, 0] + squares[:, 1]
        rings = np.searchsorted(edges**2, flat)
        shells = rings if projected else np.searchsorted(edges**2, flat + squares[:, 2])
        sizes = np.pi * np.diff(edges**2) if projected else 4 / 3 * np.pi * np.diff(edges**3)
        mass, density, energy, electrons, rate, metals = (f[rows].astype(float) for f in fields)
        kelvin = 2e10 / 3 * PROTON / BOLTZMANN * 1.3156 * energy / (1.0789 + electrons)
        free, kev = atoms * mass * electrons * (rate <= 0), kelvin * (BOLTZMANN / KEV)
        band = np.sqrt(kelvin) * (np.exp(-0.5 / kev) - np.exp(-2 / kev))

        def total(bins: np.ndarray, terms: np.ndarray) -> np.ndarray:
            return np.bincount(bins, terms, len(edges) + 1)[1:-1]

        held, areas = total(shells, mass), np.pi * np.diff(edges**2) * length**2
        emission = 1.426e-27 * 1.2 * 1.3156 * atoms / length**3 * KILOPARSEC**2
        results[:, number] = [
            (1e16 if projected else 1e19) * held / sizes,
            total(shells, mass * kelvin) / held,
            total(shells, mass * metals) / held,
            2e19 / 3 * total(shells, mass * energy) / total(shells, mass / density),
            6.6524587e-25 / 510.99895 * total(rings, free * kev) / areas,
            emission * total(rings, free * density * band) / areas,
        ]

    on_all_cores(measure, range(len(radii)))
    return dict(zip(NAMES, results, strict=True))


def closure_radii(source: str, centers: list, radii: list[float]) -> dict:
    """Each sphere is widened until the baryon fraction is within 5% of the cosmic one."""
    snapshot = Snapshot(source)
    header, kinds = snapshot.header, [(0, 4, 5), (1,)]
    with ThreadPoolExecutor(CORES) as pool:  # building a tree releases the GIL
        stored = [snapshot.read(each, {"Coordinates": 3}, as_stored=True)[0] for each in kinds]
        [masses] = snapshot.read(kinds[0], {"Masses": 1})
        baryons, dark = pool.map(partial(periodic_tree, size=header["BoxSize"]), stored)
    wanted, reach = 0.95 * header["OmegaBaryon"] / header["Omega0"], header["BoxSize"] / 2
    found = shared_array((len(radii),), np.float64)

    def excess(center: list, edges: np.ndarray) -> np.ndarray:
        sums = []
        for tree, weights in ((baryons, masses), (dark, None)):
            rows, offsets = within(tree, center, edges[-1])
            bins = np.searchsorted(edges**2, np.einsum("ij,ij->i", offsets, offsets))
            terms = None if weights is None else weights[rows]
            sums.append(np.bincount(bins, terms, len(edges) + 1)[:-1].cumsum())
        return sums[0] / (sums[0] + sums[1] * header["MassTable"][1]) - wanted

    def measure(number: int) -> None:
        found[number], stop, edges = np.nan, 40, [0]
        while np.isnan(found[number]) and edges[-1] < reach:
            edges = np.minimum(radii[number] * 10 ** (np.arange(-50, stop + 1) / 50), reach)
            over, stop = excess(centers[number], edges), stop + 15
            if (closed := np.flatnonzero(over[50:] >= 0) + 50).size:
                short = np.flatnonzero(~(over[: closed[0]] >= 0))
                pair = short[-1] + np.arange(2) if short.size else [0]
                found[number] = np.exp(np.interp(0, over[pair], np.log(edges[pair]))) / 1000

    on_all_cores(measure, range(len(radii)))
    return {"closure_radius": found}


compete(globals())
