"""A phase diagram with h5py and NumPy: streamed, in single precision, binned by arithmetic."""

import h5py
import numpy as np
from clock import compete
from reading import Snapshot, on_all_cores, shared_array

FIELDS = ("Density", "InternalEnergy", "ElectronAbundance", "Masses")
COLUMNS, ROWS, PER_DEX = 240, 180, 20
KELVIN = 2 / 3 * 1e10 * 1.67262178e-24 / 1.38065e-16 * (1 + 4 * 0.0789)
READ_ROWS, BINNED_ROWS = 1 << 20, 1 << 17  # the second stays in the processor's cache


def slots(values: np.ndarray, bins: int) -> np.ndarray:
    """Values are in units of the first edge. Slots 0 and `bins` + 1 take what is outside."""
    np.log10(values, out=values)
    values *= PER_DEX
    values += 1
    return values.clip(0, bins + 1, out=values).astype(np.int32)


def diagram(source: str) -> dict:
    snapshot, size = Snapshot(source), (COLUMNS + 2) * (ROWS + 2)
    thinnest = float(1e-3 * 2.77536627e-8 * snapshot.header["OmegaBaryon"])
    sums = shared_array((len(snapshot.paths), size), np.float64)
    np.empty(1 << 24, np.uint8)  # as camels_lake does, so that glibc keeps the blocks' memory

    def add(piece: int) -> None:
        with h5py.File(snapshot.paths[piece]) as file:
            columns = [file["PartType0"][name] for name in FIELDS]
            step = columns[0].chunks[0] * max(1, READ_ROWS // columns[0].chunks[0])
            for start in range(0, len(columns[0]), step):
                block = [column[start : start + step] for column in columns]
                for at in range(0, len(block[0]), BINNED_ROWS):
                    density, energy, electrons, mass = (v[at : at + BINNED_ROWS] for v in block)
                    cell = slots(density * (1 / thinnest), COLUMNS) * (ROWS + 2)
                    cell += slots(KELVIN * energy / (1.0789 + electrons), ROWS)
                    sums[piece] += np.bincount(cell, mass, size)

    on_all_cores(add, np.flatnonzero(snapshot.rows[:, 0]))
    return {"mass": 1e10 * sums.sum(axis=0).reshape(COLUMNS + 2, ROWS + 2)[1:-1, 1:-1]}


compete(globals())
