"""Sums around one halo of a zoom, with h5py and NumPy. Each core takes a file at a time."""

from functools import partial
from pathlib import Path

import h5py
import numpy as np
from clock import compete, pool
from reading import Snapshot

KEV, KILOPARSEC = 1.602176634e-9, 3.085678e21


def _near(group: h5py.Group, center: list, reach: float) -> tuple[np.ndarray, np.ndarray]:
    """The rows in a cube, and their offsets."""
    size, positions = group.file["Header"].attrs["BoxSize"], group["Coordinates"][:]
    along = np.abs(positions[:, 0] - center[0])
    rows = np.flatnonzero((along <= reach) | (along >= size - reach))
    offsets = positions[rows] - center
    offsets -= size * np.round(offsets / size)
    inside = np.abs(offsets).max(axis=1) <= reach
    return rows[inside], offsets[inside]


def _at(dataset: h5py.Dataset, rows: np.ndarray) -> np.ndarray:
    """Only the stretch from the first row to the last is read."""
    return dataset[rows[0] : rows[-1] + 1][rows - rows[0]].astype(float)


def _heat(center: list, radius: float, path: Path) -> float:
    with h5py.File(path) as file:
        rows, offsets = _near(gas := file["PartType0"], center, radius)
        if not len(rows := rows[(offsets**2).sum(axis=1) <= radius**2]):
            return 0.0
        names = "Masses", "InternalEnergy", "ElectronAbundance", "StarFormationRate"
        mass, energy, electrons, rate = (_at(gas[name], rows) for name in names)
    return (mass * electrons * (rate <= 0) * energy / (1.0789 + electrons)).sum()


def compton_y(source: str, center: list, radius: float) -> dict:
    snapshot = Snapshot(source)
    heat = sum(pool().map(partial(_heat, center, radius), snapshot.paths, 1))
    kev = 0.76 * 1.989e43 / snapshot.header["HubbleParam"] * 2e10 / 3 * 1.3156 / KEV
    return {"Y": heat * kev * 6.6524587e-25 / 510.99895 / (1000 * KILOPARSEC) ** 2}


def _image(center: list, width: float, pixels: int, path: Path) -> np.ndarray:
    """By cloud-in-cell, with a border of two pixels for what falls outside."""
    side, pixel = pixels + 4, width / pixels
    image = np.zeros(side * side)
    with h5py.File(path) as file:
        for kind, mass in enumerate(file["Header"].attrs["MassTable"][:3]):
            rows, offsets = _near(group := file[f"PartType{kind}"], center, (width + pixel) / 2)
            in_depth = np.abs(offsets[:, 2]) < width / 2
            if not in_depth.any():
                continue
            masses = mass or _at(group["Masses"], rows[in_depth])
            at = offsets[in_depth, :2] / pixel + side / 2 - 0.5
            low = at.astype(int)
            (u, v), first = (at - low).T, low[:, 0] * side + low[:, 1]
            for step_u, share_u in ((0, masses * (1 - u)), (side, masses * u)):
                for step_v, share_v in ((0, 1 - v), (1, v)):
                    image += np.bincount(first + (step_u + step_v), share_u * share_v, side * side)
    return image.reshape(side, side)[2:-2, 2:-2]


def stamp(source: str, center: list, width: float, pixels: int) -> dict:
    images = pool().map(partial(_image, center, width, pixels), Snapshot(source).paths, 1)
    return {"Mtot": 1e10 * sum(images) / (width / pixels / 1000) ** 2}


compete(globals())
