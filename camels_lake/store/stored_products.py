"""What the log says of runs and of units: one product of one run at one snapshot."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from camels_lake.schema.fields import PARTICLE_TYPES, SPECIES
from camels_lake.schema.products import (
    CATALOG_PRODUCTS,
    KEPT_RESULTS,
    PER_OUTPUT_PRODUCTS,
    SNAPSHOT,
    TREE_PRODUCTS,
    WHOLE_RUN,
    WHOLE_RUN_PRODUCTS,
)
from camels_lake.schema.suites import is_nbody

_ROUNDING = 2e-3  # parameter tables have four digits or more
NO_TABLE = -1

_ZEROS = (0,) * len(PARTICLE_TYPES)


class Run(msgspec.Struct, frozen=True):
    suite: str
    volume: str
    name: str
    set: str
    cosmology: dict[str, float]  # from the snapshot headers
    table_row: dict[str, float] = {}  # from the parameter table, with the seed
    catalog_cosmology: dict[str, float] = {}  # from catalog headers, some of which are wrong
    table_named: bool = False  # the user named that table, so the source's own does not replace it

    @property
    def key(self) -> tuple[str, str, str]:
        return self.suite, self.volume, self.name

    @property
    def parameters(self) -> dict[str, float]:
        return self.catalog_cosmology | self.cosmology | self.table_row

    def precise_parameter(self, name: str) -> float:
        """A cosmological parameter with all its digits: the snapshots', table's or catalogs'."""
        if name in self.cosmology:
            return self.cosmology[name]
        stated = self.catalog_cosmology.get(name, math.nan)
        listed = self.table_row.get(name, stated)
        return stated if math.isclose(stated, listed, rel_tol=_ROUNDING) else listed

    def conflicting_parameter(
        self, header: dict[str, float], stated: dict[str, float] | None = None
    ) -> str | None:
        """The first parameter of a header that `stated`, or else the run's own, contradicts."""
        stated = self.parameters if stated is None else stated
        for name, value in header.items():
            unused = name == "OmegaBaryon" and is_nbody(self.suite)
            if not unused and not math.isclose(stated.get(name, value), value, rel_tol=_ROUNDING):
                return name
        return None


class StoredProduct(msgspec.Struct, frozen=True):
    """Enough about a unit to select it, plan work on it and find its manifest."""

    snapshot: int  # or WHOLE_RUN
    attempt: str  # names its folder
    signature: str  # of the names, sizes and times of its source files
    complete: bool  # holds every field of the source
    a: float  # zero where the files do not say, like the size
    box_size: float  # comoving Mpc/h
    bytes: int
    wind: int  # rows of type 4 that are not stars
    rows: tuple[int, ...]  # of each particle type, or of each of the product's tables (NO_TABLE)
    # By particle type, in Msun/h. Zero where masses were not ingested.
    mass: tuple[float, ...] = _ZEROS
    squared_mass: tuple[float, ...] = _ZEROS
    dropped: bool = False  # only its manifest is left
    transient: bool = False  # fetched by a job that keeps no particles, and wanted by nobody else

    @property
    def is_kept(self) -> bool:
        return not (self.dropped or self.transient)

    @property
    def version(self) -> str:
        """What a commit names as the unit that it replaces."""
        return f"{self.attempt} dropped" if self.dropped else self.attempt

    @property
    def redshift(self) -> float:
        return float(redshift_of(self.a))


def redshift_of(a: float | np.ndarray) -> np.ndarray:
    # Rounded, because a last output is often stored as a = 0.9999999999999999.
    return np.round(1 / np.asarray(a) - 1, 12) + 0.0


# The same fields as rows of an array, which is how 200,000 units open in milliseconds.
PRODUCT_ROW = np.dtype(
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
        ("dropped", "?"),
        ("transient", "?"),
    ]
)


def products_to_rows(units: Iterable[StoredProduct]) -> np.ndarray:
    return np.array([msgspec.structs.astuple(unit) for unit in units], PRODUCT_ROW)


def products_from_rows(rows: np.ndarray) -> list[StoredProduct]:
    def plain(values: np.ndarray) -> Iterable:
        if values.dtype.kind == "S":
            return values.astype(str).tolist()
        return map(tuple, values.tolist()) if values.ndim > 1 else values.tolist()

    columns = [plain(rows[name]) for name in StoredProduct.__struct_fields__]
    return [StoredProduct(*values) for values in zip(*columns, strict=True)]


@dataclass(frozen=True)
class RunContents:
    """All that a lake has of one run."""

    run: Run
    rows: dict[str, np.ndarray]  # by product: UNIT_ROW, sorted by snapshot

    def stored_product(self, product: str, snapshot: int) -> StoredProduct | None:
        rows = self.rows.get(product)
        if rows is None:
            return None
        number, numbers = WHOLE_RUN if product in WHOLE_RUN_PRODUCTS else snapshot, rows["snapshot"]
        place = numbers.searchsorted(number)
        if place == len(rows) or numbers[place] != number:
            return None
        row = rows[place].item()
        _, attempt, signature, *scalars, counts, mass, squared, dropped, transient = row
        by_type = tuple(counts.tolist()), tuple(mass.tolist()), tuple(squared.tolist())
        rest: list = [*scalars, *by_type, dropped, transient]
        return StoredProduct(number, attempt.decode(), signature.decode(), *rest)

    def stored_products(self, product: str) -> dict[int, StoredProduct]:
        """By snapshot number."""
        rows = self.rows.get(product)
        return {} if rows is None else {unit.snapshot: unit for unit in products_from_rows(rows)}

    def scale_factors(self) -> dict[int, float]:
        """The scale factor of each output that some product gives."""
        held = (
            self.rows[product] for product in reversed(PER_OUTPUT_PRODUCTS) if product in self.rows
        )
        pairs = (zip(rows["snapshot"].tolist(), rows["a"].tolist(), strict=True) for rows in held)
        return dict(sorted({n: a for of_product in pairs for n, a in of_product}.items()))

    def with_parameters_of(self, run: Run) -> "RunContents":
        """A twin with the parameters of one of the runs that share it."""
        row = self.run.table_row | run.table_row
        return RunContents(msgspec.structs.replace(self.run, table_row=row), self.rows)

    def restricted_to(self, *snapshots: int) -> "RunContents":
        """Return only what boxes at these outputs can reach, which is less to send to a worker."""
        if WHOLE_RUN in snapshots:
            return self
        whole = CATALOG_PRODUCTS if self.rows.keys() & TREE_PRODUCTS else ()
        wanted = set(snapshots)
        kept = {
            product: rows[[number in wanted for number in rows["snapshot"].tolist()]]
            for product, rows in self.rows.items()
            if product not in whole and product not in WHOLE_RUN_PRODUCTS
        }
        return RunContents(self.run, self.rows | kept)


def species_counts(rows: ArrayLike, wind: ArrayLike) -> dict[str, np.ndarray]:
    """Particles of each species, from the `rows` and `wind` of one unit or of an array of them."""
    by_type = dict(zip(PARTICLE_TYPES, np.moveaxis(np.asarray(rows), -1, 0), strict=True))
    counts = {species: by_type[kind] for species, kind in SPECIES.items()}
    return counts | {"stars": counts["stars"] - wind, "wind": np.asarray(wind)}


def data_folder_path(run: Run, snapshot: int, folder_id: str, product: str = SNAPSHOT) -> str:
    """The folder of one attempt at a unit."""
    name = product if snapshot == WHOLE_RUN else f"{product}_{snapshot:03d}"
    root = "results" if product == KEPT_RESULTS else "data"
    return f"{root}/{run.suite}/{run.volume}/{run.name}/{name}-{folder_id}"


def data_folder_of(key: str) -> str:
    """The folder of the attempt that holds a file."""
    return "/".join(key.split("/")[:5])


def folder_id_of(key: str) -> str:
    return data_folder_of(key).rpartition("-")[2]


def product_label(run: tuple[str, str, str], snapshot: int | None, product: str = SNAPSHOT) -> str:
    """How messages name a unit of the run with this key."""
    return " ".join([*run, product] + ([] if snapshot in (None, WHOLE_RUN) else [str(snapshot)]))
