"""Gas statistics with h5py and NumPy: streamed, in single precision, a process for each core."""

import functools
from collections.abc import Callable

import h5py
import numpy as np
from clock import compete
from reading import Snapshot, on_all_cores, shared_array
from s3_files import open_remote

COLUMNS, ROWS, PER_DEX = 240, 180, 20
SLOTS = (COLUMNS + 2) * (ROWS + 2)
KELVIN = 2 / 3 * 1e10 * 1.67262178e-24 / 1.38065e-16 * (1 + 4 * 0.0789)
READ_ROWS, SUMMED_ROWS = 1 << 20, 1 << 17  # the second stays in the processor's cache


def summed(
    snapshot: Snapshot, fields: str, size: int, terms: Callable, url: str = ""
) -> np.ndarray:
    """With `url`, the particles come from that copy of the snapshot's folder."""
    sums = shared_array((len(snapshot.paths), size), np.float64)
    np.empty(1 << 24, np.uint8)  # as camels_lake does, so that glibc keeps the blocks' memory

    def add(piece: int) -> None:
        path = snapshot.paths[piece]
        with open_remote(url, path.name) if url else h5py.File(path) as file:
            columns = [file["PartType0"][name] for name in fields.split()]
            step = columns[0].chunks[0] * max(1, READ_ROWS // columns[0].chunks[0])
            for start in range(0, len(columns[0]), step):
                block = [column[start : start + step] for column in columns]
                for at in range(0, len(block[0]), SUMMED_ROWS):
                    sums[piece] += terms(*(values[at : at + SUMMED_ROWS] for values in block))

    on_all_cores(add, np.flatnonzero(snapshot.rows[:, 0]))
    return sums.sum(axis=0)


def mean_density(snapshot: Snapshot) -> float:
    return float(2.77536627e-8 * snapshot.header["OmegaBaryon"])


def slots(values: np.ndarray, bins: int) -> np.ndarray:
    """Values are in units of the first edge. Slots 0 and `bins` + 1 take what is outside."""
    np.log10(values, out=values)
    values *= PER_DEX
    values += 1
    return values.clip(0, bins + 1, out=values).astype(np.int32)


def phase_sums(scale: float, *block: np.ndarray) -> np.ndarray:
    density, energy, electrons, mass = block
    cell = slots(density * scale, COLUMNS) * (ROWS + 2)
    cell += slots(KELVIN * energy / (1.0789 + electrons), ROWS)
    return np.bincount(cell, mass, SLOTS)


def phase_diagram_of(sums: np.ndarray) -> dict:
    return {"value": 1e10 * sums.reshape(COLUMNS + 2, ROWS + 2)[1:-1, 1:-1]}


def phase_diagram(source: str, url: str = "") -> dict:
    snapshot, fields = Snapshot(source), "Density InternalEnergy ElectronAbundance Masses"
    terms = functools.partial(phase_sums, 1e3 / mean_density(snapshot))
    return phase_diagram_of(summed(snapshot, fields, SLOTS, terms, url))


def igm_temperature(source: str) -> dict:
    scale = 1 / mean_density(snapshot := Snapshot(source))

    def terms(density: np.ndarray, energy: np.ndarray, electrons: np.ndarray) -> tuple:
        contrast, kelvin = density * scale, KELVIN * energy / (1.0789 + electrons)
        rows = np.flatnonzero((contrast < 100) & (kelvin < 1e5))
        x, y = (np.log10(values.take(rows)).astype(float) for values in (contrast, kelvin))
        return len(x), x.sum(), y.sum(), np.einsum("i,i", x, x), np.einsum("i,i", x, y)

    count, *sums = summed(snapshot, "Density InternalEnergy ElectronAbundance", 5, terms)
    x, y, xx, xy = np.array(sums) / count
    slope = (xy - x * y) / (xx - x * x)
    return {"T0": 10 ** (y - slope * x), "gamma": 1 + slope}


def ionisation_history(source: str) -> dict:
    def terms(*block: np.ndarray) -> list:
        mass, density, neutral, electrons, rate = block
        lit = mass * (rate <= 0)
        parts = mass, mass / density, lit * (1 - neutral), lit * (1 - neutral) / density
        return [part.sum() for part in (*parts, lit * electrons)]

    fields = "Masses Density NeutralHydrogenAbundance ElectronAbundance StarFormationRate"
    sums = summed(Snapshot(source), fields, 5, terms)
    names = "ionised_by_mass", "ionised_by_volume", "electrons"
    return dict(zip(names, sums[2:] / sums[[0, 1, 0]], strict=True))


def star_formation_rate_density(source: str) -> dict:
    snapshot = Snapshot(source)
    rate = summed(snapshot, "StarFormationRate", 1, np.sum)
    return {"value": rate / (snapshot.size / snapshot.header["HubbleParam"]) ** 3}


def hot_fraction(source: str) -> dict:
    def terms(mass: np.ndarray, energy: np.ndarray, electrons: np.ndarray) -> tuple:
        return mass[KELVIN * energy / (1.0789 + electrons) > 1e6].sum(), mass.sum()

    hot, total = summed(Snapshot(source), "Masses InternalEnergy ElectronAbundance", 2, terms)
    return {"value": hot / total}


def whole_field(source: str) -> Callable:
    [positions] = Snapshot(source).read([0], {"Coordinates": 3}, as_stored=True)
    return lambda: {"sums": positions.sum(axis=0)}


if __name__ == "__main__":
    compete(globals())
