"""Particles by ID, face-on stamps and branches with h5py and NumPy, a file on each core."""

import itertools
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from clock import compete, pool
from scipy.spatial import cKDTree

CELLS = 64  # along a side of the mask that keeps most particles out of the tree


def _files(root: str, snapshot: int) -> list[Path]:
    paths = Path(root).rglob(f"*_{snapshot:03d}.*hdf5")
    return sorted(paths, key=lambda path: (len(path.name), path))


def _outputs(source: str) -> list[int]:
    return sorted(int(path.name[-3:]) for path in Path(source).rglob("snapdir_*"))


def _catalog(root: str, snapshot: int, *names: str) -> list[np.ndarray]:
    parts = []
    for path in _files(root, snapshot):
        with h5py.File(path) as file:
            if names[0] in file:
                parts.append([file[name][:] for name in names])
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def _matching(ids: np.ndarray, fields: list[str], path: Path) -> tuple[np.ndarray, list]:
    """pandas' hash table is quicker than np.isin or a binary search. Only the span is read."""
    with h5py.File(path) as file:
        dm = file["PartType1"]
        slots = pd.Index(ids).get_indexer(dm["ParticleIDs"][:])
        rows = np.flatnonzero(slots >= 0)
        span = slice(rows[0], rows[-1] + 1) if len(rows) else slice(0, 0)
        return slots[rows], [dm[name][span][rows - span.start] for name in fields]


def _in_order(parts: list) -> list[np.ndarray]:
    slots, arrays = zip(*parts, strict=True)
    order = np.concatenate(slots).argsort()
    return [np.concatenate(column)[order] for column in zip(*arrays, strict=True)]


def by_id(source: str, snapshot: int, ids: str, fields: list[str]) -> dict:
    parts = pool().map(partial(_matching, np.load(ids), fields), _files(source, snapshot), 1)
    return dict(zip(fields, _in_order(parts), strict=True))


def followed_particles(source: str, catalog: str, snapshot: int, halos: list[int]) -> dict:
    """The halos are consecutive, and the snapshot is in group order."""
    [lengths] = _catalog(catalog, snapshot, "Group/GroupLenType")
    start, stop, ids = lengths[: halos[0], 1].sum(), lengths[: halos[-1] + 1, 1].sum(), []
    for path in _files(source, snapshot):
        with h5py.File(path) as file:
            stored = file["PartType1/ParticleIDs"]
            ids.append(stored[max(start, 0) : max(stop, 0)])
            start, stop = start - len(stored), stop - len(stored)
    work = partial(_matching, np.sort(np.concatenate(ids)), ["Coordinates"])
    jobs = [pool().map_async(work, _files(source, number), 1) for number in _outputs(source)]
    return {"Coordinates": np.stack([_in_order(job.get())[0] for job in jobs], axis=1)}


def _around(centers: np.ndarray, radii: np.ndarray, fields: list[str], path: Path) -> list:
    """Each sphere's offsets and fields, from one file."""
    with h5py.File(path) as file:
        size, gas = file["Header"].attrs["BoxSize"], file["PartType0"]
        positions, mask = gas["Coordinates"][:], np.zeros((CELLS,) * 3, bool)
        ends = (
            np.floor((centers + s * radii[:, None]) * CELLS / size).astype(int) for s in (-1, 1)
        )
        for low, high in zip(*ends, strict=True):
            mask[np.ix_(*(np.arange(a, b + 1) % CELLS for a, b in zip(low, high, strict=True)))] = 1
        near = np.flatnonzero(mask[*((positions * (CELLS / size)).astype(np.int32) % CELLS).T])
        positions, values = positions[near] % size, [gas[name][:][near] for name in fields]
    tree = cKDTree(positions, 64, compact_nodes=False, balanced_tree=False, boxsize=size)
    found = []
    for center, rows in zip(
        centers, tree.query_ball_point(centers, radii, return_sorted=False), strict=True
    ):
        rows = np.array(rows, int)
        offsets = positions[rows] - center
        found.append([offsets - size * np.round(offsets / size), *(v[rows] for v in values)])
    return found


def face_on(source: str, catalog: str, snapshot: int, top: int, pixels: int) -> dict:
    names = "Group/Group_M_Crit200", "Group/GroupPos", "Group/Group_R_Crit200"
    masses, centers, radii = _catalog(catalog, snapshot, *names)
    chosen = np.argsort(-masses, kind="stable")[:top]
    centers, radii = centers[chosen].astype(float), radii[chosen].astype(float)
    reach = 3**0.5 * radii * (1 + 1 / pixels)
    work = partial(_around, centers, reach, ["Masses", "Velocities"])
    by_file, images = pool().map(work, _files(source, snapshot), 1), []
    for radius, *parts in zip(radii, *by_file, strict=True):
        offsets, mass, velocity = (
            np.concatenate(c).astype(float) for c in zip(*parts, strict=True)
        )
        inside = (offsets**2).sum(axis=1) <= radius**2
        motion = velocity[inside] - np.average(velocity[inside], 0, mass[inside])
        sight = mass[inside] @ np.cross(offsets[inside], motion)
        v = np.cross(sight, [1, 0, 0])
        axes = np.array([np.cross(v, sight), v, sight])
        turned = offsets @ (axes / np.linalg.norm(axes, axis=1, keepdims=True)).T / radius
        in_depth = abs(turned[:, 2]) < 1
        place = (turned[in_depth, :2] + 1) * pixels / 2 - 0.5
        corner, image = np.floor(place).astype(int), np.zeros(pixels**2)
        for step in itertools.product((0, 1), repeat=2):
            cell = corner + step
            kept = ((cell >= 0) & (cell < pixels)).all(axis=1)
            weights = mass[in_depth] * (1 - abs(place - cell)).prod(axis=1)
            image += np.bincount(cell[kept] @ [pixels, 1], weights[kept], pixels**2)
        images.append(image.reshape(pixels, pixels) * 1e10 / (2e-3 * radius / pixels) ** 2)
    return {"Mgas": np.array(images)}


def _gas_masses(centers: np.ndarray, radii: np.ndarray, path: Path) -> list[float]:
    return [masses.sum(dtype=float) for _, masses in _around(centers, radii, ["Masses"], path)]


def followed_sums(source: str, catalog: str, trees: str, snapshot: int, halos: int) -> dict:
    """SubLink stores a main branch as consecutive rows."""
    names = "SnapNum SubfindID SubhaloID MainLeafProgenitorID GroupPos Group_R_Crit200"
    with h5py.File(next(Path(trees).rglob("tree_extended*.hdf5"))) as file:
        numbers, subhalos, own, leaves, centers, radii = (file[name][:] for name in names.split())
    [centrals], outputs = _catalog(catalog, snapshot, "Group/GroupFirstSub"), _outputs(source)
    roots = np.flatnonzero(numbers == snapshot)
    root_of, nodes = (
        dict(zip(subhalos[roots].tolist(), roots, strict=True)),
        np.full((halos, len(outputs)), -1),
    )
    for row, central in enumerate(centrals[:halos].tolist()):
        if (root := root_of.get(central)) is not None:
            branch = np.arange(root, root + leaves[root] - own[root] + 1)
            nodes[row, np.searchsorted(outputs, numbers[branch])] = branch
    totals, jobs = np.full(nodes.shape, np.nan), []
    for number, column in zip(outputs, nodes.T, strict=True):
        spheres = (values[column[column >= 0]].astype(float) for values in (centers, radii))
        jobs.append(pool().map_async(partial(_gas_masses, *spheres), _files(source, number), 1))
    for column, job in enumerate(jobs):
        totals[nodes[:, column] >= 0, column] = 1e10 * np.sum(job.get(), axis=0)
    return {"total": totals}


compete(globals())
