"""A tuned loop over catalogs: h5py's low-level calls, the cut's column first, a pool kept warm."""

import functools
from collections.abc import Callable, Iterator

import h5py
import numpy as np
from clock import REQUEST, compete, pool
from s3_files import open_remote

SCALES = {"Group_M_Crit200": 1e10, "Group_R_Crit200": 1e-3, "GroupPos": 1e-3}


def opened(catalogs: str, name: str) -> h5py.h5f.FileID:
    if REQUEST["way"] != "s3":
        return h5py.h5f.open(f"{catalogs}/{name}".encode(), h5py.h5f.ACC_RDONLY)
    return open_remote(catalogs, name).id


def pieces(catalogs: str, run: int) -> Iterator[h5py.h5g.GroupID]:
    folder = f"FOF_Subfind/IllustrisTNG/L50n512/SB35/SB35_{run}/groups_090"
    for piece in range(16):
        file = opened(catalogs, f"{folder}/groups_090.{piece}.hdf5")
        if len(group := h5py.h5g.open(file, b"Group")):
            yield group


def read(group: h5py.h5g.GroupID, name: str, dtype: str = "f4") -> np.ndarray:
    dataset = h5py.h5d.open(group, name.encode())
    values = np.empty(dataset.shape, dtype)
    dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
    return values


def cut_one(catalogs: str, fields: list[str], least: float, run: int) -> list[dict]:
    parts, first = [], 0
    for group in pieces(catalogs, run):
        mass = read(group, fields[0]) * np.float32(SCALES[fields[0]])
        if len(rows := np.flatnonzero(mass > np.float64(least))):
            rest = {name: read(group, name)[rows] * np.float32(SCALES[name]) for name in fields[1:]}
            parts.append({fields[0]: mass[rows], "id": first + rows, **rest})
        first += len(mass)
    return [joined(parts)] if parts else []


def joined(parts: list[dict]) -> dict:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def each_run(work: Callable, runs: int) -> list:
    return pool().map(work, range(runs))


def cut(catalogs: str, fields: list[str], runs: int, least: float) -> dict:
    found = each_run(functools.partial(cut_one, catalogs, fields, least), runs)
    return joined([part for parts in found for part in parts])


def mass_function(catalogs: str, run: int) -> np.ndarray:
    """Spared the header: Omega0 and the size are known."""
    edges, masses = np.geomspace(1e10, 1e14, 31) * 0.3, []
    for group in pieces(catalogs, run):
        resolved = read(group, "GroupLenType", "i4")[:, 1] > 50
        masses.append(read(group, "GroupMass")[resolved])
    counts, _ = np.histogram(np.concatenate(masses) * np.float32(1e10), edges)
    return counts / np.diff(edges) / 50**3


def relation(catalogs: str, run: int) -> list[float]:
    parts = [[read(g, f"Group_{word}_Crit200") for word in "MR"] for g in pieces(catalogs, run)]
    masses, radii = map(np.concatenate, zip(*parts, strict=True))
    places = np.geomspace(1e10, 1e13, 21).searchsorted(masses * np.float32(1e10), "right") - 1
    return [np.median(radii[places == place]) * 1e-3 for place in range(20)]


def of_each_run(catalogs: str, runs: int, statistic: str) -> dict:
    return {"value": np.array(each_run(functools.partial(globals()[statistic], catalogs), runs))}


compete(globals())
