"""What the log says of runs and of units: one product of one run at one snapshot."""

from collections.abc import Iterable

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from camels_lake.schema.fields import PARTICLE_TYPES, SPECIES


class Run(msgspec.Struct, frozen=True):
    suite: str
    volume: str
    name: str
    set: str
    cosmology: dict[str, float]  # from the snapshot headers
    table_row: dict[str, float] = {}  # from the parameter table, with the seed

    @property
    def key(self) -> tuple[str, str, str]:
        return self.suite, self.volume, self.name

    @property
    def parameters(self) -> dict[str, float]:
        return self.cosmology | self.table_row


class Unit(msgspec.Struct, frozen=True):
    """Enough about a snapshot to select it, plan work on it and find its manifest."""

    snapshot: int
    attempt: str  # names its folder
    signature: str  # of the names, sizes and times of its source files
    complete: bool  # holds every field of the source
    a: float
    box_size: float  # comoving Mpc/h
    bytes: int
    wind: int  # rows of type 4 that are not stars
    # By particle type. Masses are in Msun/h, and zero where they were not ingested.
    rows: tuple[int, ...]
    mass: tuple[float, ...]
    squared_mass: tuple[float, ...]

    @property
    def redshift(self) -> float:
        return float(redshift_of(self.a))


def redshift_of(a: float | np.ndarray) -> np.ndarray:
    # Rounded, because a last output is often stored as a = 0.9999999999999999.
    return np.round(1 / np.asarray(a) - 1, 12) + 0.0


# The same fields as rows of an array, which is how 200,000 units open in milliseconds.
UNIT_ROW = np.dtype(
    [
        ("snapshot", "<i4"),
        ("attempt", "S12"),
        ("signature", "S16"),
        ("complete", "?"),
        ("a", "<f8"),
        ("box_size", "<f8"),
        ("bytes", "<i8"),
        ("wind", "<i8"),
        ("rows", "<i8", len(PARTICLE_TYPES)),
        ("mass", "<f8", len(PARTICLE_TYPES)),
        ("squared_mass", "<f8", len(PARTICLE_TYPES)),
    ]
)


def to_rows(units: Iterable[Unit]) -> np.ndarray:
    return np.array([msgspec.structs.astuple(unit) for unit in units], UNIT_ROW)


def from_rows(rows: np.ndarray) -> list[Unit]:
    def plain(values: np.ndarray) -> Iterable:
        if values.dtype.kind == "S":
            return values.astype(str).tolist()
        return map(tuple, values.tolist()) if values.ndim > 1 else values.tolist()

    columns = [plain(rows[name]) for name in Unit.__struct_fields__]
    return [Unit(*values) for values in zip(*columns, strict=True)]


def species_counts(rows: ArrayLike, wind: ArrayLike) -> dict[str, np.ndarray]:
    """Particles of each species, from the `rows` and `wind` of one unit or of an array of them."""
    by_type = dict(zip(PARTICLE_TYPES, np.moveaxis(np.asarray(rows), -1, 0), strict=True))
    counts = {species: by_type[kind] for species, kind in SPECIES.items()}
    return counts | {"stars": counts["stars"] - wind, "wind": np.asarray(wind)}


def unit_prefix(run: Run, snapshot: int, attempt: str) -> str:
    """The folder of one attempt at a unit."""
    return f"data/{run.suite}/{run.volume}/{run.name}/snapshot_{snapshot:03d}-{attempt}"


def unit_label(run: Run, snapshot: int) -> str:
    """How messages name a unit."""
    return f"{run.suite} {run.volume} {run.name} snapshot {snapshot}"
