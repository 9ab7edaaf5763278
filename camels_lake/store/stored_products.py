"""What the commit log records about runs and their stored products.

A stored product is one product, such as a snapshot or a halo catalog, of one run at one output.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from camels_lake.schema.fields import PARTICLE_TYPES, SPECIES
from camels_lake.schema.outputs import ListedOutputs, listed_outputs, was_renumbered
from camels_lake.schema.products import (
    CATALOG_PRODUCTS,
    KEPT_RESULTS,
    PER_OUTPUT_PRODUCTS,
    SNAPSHOT,
    TREE_PRODUCTS,
    WHOLE_RUN,
    WHOLE_RUN_PRODUCTS,
)
from camels_lake.schema.suites import describe_suite, hydro_name, is_nbody

_ROUNDING = 2e-3  # relative tolerance; parameter tables give at least four digits
NO_TABLE = -1  # in `StoredProduct.rows`, for a table that the product does not have
UNCOUNTED = -1  # in `StoredProduct.wind`, if no field of the stars was ingested

_ZEROS = (0,) * len(PARTICLE_TYPES)

RunKey = tuple[str, str, str]  # suite, volume and name
ProductKey = tuple[RunKey, str, int]  # run, product and snapshot number


class Run(msgspec.Struct, frozen=True):
    """One simulation's names, and its parameters from each source that states them."""

    suite: str
    volume: str
    name: str
    set: str
    cosmology: dict[str, float]  # from the snapshot headers
    table_row: dict[str, float] = {}  # from the parameter table, with the seed
    catalog_cosmology: dict[str, float] = {}  # from catalog headers, some of which are wrong
    # Whether the user named the parameter table, so that the source's own does not replace it.
    table_named: bool = False
    # The parameters that all runs of its set share. They are recorded at ingestion, and not looked
    # up later, so that the results that an older lake has kept stay valid.
    fixed: dict[str, float] = {}
    # Whether its outputs have the release's numbers, and not their files'. Format 1 does not say.
    renumbered: bool | None = None

    @property
    def key(self) -> tuple[str, str, str]:
        """The suite, volume and name, which together identify the run in a lake."""
        return self.suite, self.volume, self.name

    @property
    def parameters(self) -> dict[str, float]:
        """All parameters by name. The table comes first, then snapshots, catalogs and `fixed`."""
        stated = self.fixed | self.catalog_cosmology | self.cosmology
        stated.pop("OmegaLambda", None)  # only curved universes have it; see `precise_parameter`
        return stated | self.table_row

    @property
    def added_parameters(self) -> frozenset[str]:
        """The parameters that follow from the run's set or amplitudes, and that format 1 lacked.

        Ingesting a run of format 1 again adds these, although none of its files has changed.
        """
        added = self.fixed.keys() - {*self.cosmology, *self.catalog_cosmology, *self.table_row}
        if hydro_name(self.suite) != "IllustrisTNG":  # whose amplitudes format 1 expanded too
            amplitudes = describe_suite(self.suite).amplitudes.items()
            added |= {name for amplitude, name in amplitudes if amplitude in self.table_row}
        return frozenset(added & self.parameters.keys())

    @property
    def has_release_numbers(self) -> bool:
        """Whether the run's outputs are numbered by their times, as in the release."""
        return was_renumbered(self.volume) if self.renumbered is None else self.renumbered

    def listed_outputs(self, sets: Iterable[str] = ()) -> ListedOutputs | None:
        """Return the outputs that the run's set and other `sets` of its suite and volume all have.

        The result is None if the run's outputs have their files' numbers.
        """
        if not self.has_release_numbers:
            return None
        return listed_outputs(self.suite, self.volume, (self.set, *sets))

    def precise_parameter(self, name: str) -> float:
        """Return a cosmological parameter with as many correct digits as are known, or NaN.

        The snapshot headers come first. Without them, the catalog headers' value is used if it
        agrees with the parameter table's rounded value, and otherwise the table's is. If nothing
        states the parameter, the value that the run's set fixes is used.
        """
        if name == "OmegaLambda":
            # It is stated only for a curved universe, and counts only beside its header's Omega0.
            header = self.cosmology or self.catalog_cosmology
            is_trusted = header.get("Omega0") == self.precise_parameter("Omega0")
            return header.get(name, math.nan) if is_trusted else math.nan
        if name in self.cosmology:
            return self.cosmology[name]
        in_catalogs = self.catalog_cosmology.get(name, math.nan)
        in_table = self.parameters.get(name, math.nan)
        return in_catalogs if math.isclose(in_catalogs, in_table, rel_tol=_ROUNDING) else in_table

    def conflicting_parameter(
        self, header: dict[str, float], stated: dict[str, float] | None = None
    ) -> str | None:
        """Return the name of the first parameter in `header` that contradicts `stated`, or None.

        `stated` defaults to the run's own parameters. An N-body run's `OmegaBaryon` is ignored.
        Values must agree to 0.2%, and a parameter that `stated` lacks is no conflict.
        """
        stated = self.parameters if stated is None else stated
        for name, value in header.items():
            unused = name == "OmegaBaryon" and is_nbody(self.suite)
            if not unused and not math.isclose(stated.get(name, value), value, rel_tol=_ROUNDING):
                return name
        return None


class StoredProduct(msgspec.Struct, frozen=True):
    """The commit log's summary of a stored product: enough to select it and find its manifest."""

    snapshot: int  # or WHOLE_RUN
    folder_id: str = msgspec.field(name="attempt")  # the random end of its data folder's name
    signature: str  # a hash of the names, sizes and times of its source files
    complete: bool  # whether every field of the source is stored
    a: float  # the scale factor; this and the box size are zero if the files do not state them
    box_size: float  # comoving Mpc/h
    bytes: int  # its size in the lake
    wind: int  # the number of type 4 particles that are winds, not stars; or UNCOUNTED
    rows: tuple[int, ...]  # of each particle type, or of each of the product's tables
    # Sums over each particle type, in Msun/h and its square. Zero if masses were not ingested.
    mass: tuple[float, ...] = _ZEROS
    squared_mass: tuple[float, ...] = _ZEROS
    dropped: bool = False  # only its manifest is left
    transient: bool = False  # fetched only on demand, so that a size limit may drop it
    # For a snapshot that is not transient, the part of `bytes` that was fetched into it on demand.
    added_bytes: int = 0
    # Stays the same for as long as the values do, whichever fields are stored. Format 1 has none.
    content_id: str = ""

    @property
    def content(self) -> str:
        """The content ID or, for a product that has none, the ID of its data folder."""
        return self.content_id or self.folder_id

    @property
    def freeable_bytes(self) -> int:
        """The bytes that count towards a size limit: all if transient, or else those added."""
        return self.bytes if self.transient else self.added_bytes

    @property
    def is_kept(self) -> bool:
        """Whether the data is in the lake to stay: neither dropped nor transient."""
        return not (self.dropped or self.transient)

    @property
    def version(self) -> str:
        """The folder ID, followed by " dropped" if dropped. Commits name versions by this."""
        return f"{self.folder_id} dropped" if self.dropped else self.folder_id

    @property
    def redshift(self) -> float:
        """The redshift, computed from the scale factor `a`."""
        return float(redshift_of(self.a))


def redshift_of(a: float | np.ndarray) -> np.ndarray:
    """Return the redshift at the scale factor `a`, rounded to 12 decimals."""
    # A last output is often stored as a = 0.9999999999999999. Adding zero turns -0.0 into 0.0.
    return np.round(1 / np.asarray(a) - 1, 12) + 0.0


# The fields of `StoredProduct` as a NumPy record, so that 200,000 of them open in milliseconds.
PRODUCT_ROW = np.dtype(
    [
        ("snapshot", "<i4"),
        ("folder_id", "S12"),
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
        ("added_bytes", "<i8"),
        ("content_id", "S12"),
    ]
)
FORMAT_1_ROW = np.dtype(PRODUCT_ROW.descr[:-2])


def products_to_rows(products: Iterable[StoredProduct]) -> np.ndarray:
    """Return stored products as a structured array of type `PRODUCT_ROW`."""
    return np.array([msgspec.structs.astuple(stored) for stored in products], PRODUCT_ROW)


def products_from_rows(rows: np.ndarray) -> list[StoredProduct]:
    """Return the stored products in a structured array of type `PRODUCT_ROW`."""

    def to_python(values: np.ndarray) -> Iterable:
        """Return one field of all rows as Python strings, numbers or tuples."""
        if values.dtype.kind == "S":
            return values.astype(str).tolist()
        return map(tuple, values.tolist()) if values.ndim > 1 else values.tolist()

    columns = [to_python(rows[name]) for name in StoredProduct.__struct_fields__]
    return [StoredProduct(*values) for values in zip(*columns, strict=True)]


@dataclass(frozen=True)
class RunContents:
    """One run and all of its stored products."""

    run: Run
    rows: dict[str, np.ndarray]  # by product: PRODUCT_ROW, sorted by snapshot
    fixed_at: int | None = None  # the commit number, if the lake was opened at a fixed state

    def stored_product(self, product: str, snapshot: int) -> StoredProduct | None:
        """Return the product stored at an output, or None. Whole-run products match any output."""
        rows = self.rows.get(product)
        if rows is None:
            return None
        number, numbers = WHOLE_RUN if product in WHOLE_RUN_PRODUCTS else snapshot, rows["snapshot"]
        index = numbers.searchsorted(number)
        if index == len(rows) or numbers[index] != number:
            return None
        *row, content_id = rows[index].item()
        _, folder_id, signature, *scalars, counts, mass, squared, dropped, transient, added = row
        by_type = tuple(counts.tolist()), tuple(mass.tolist()), tuple(squared.tolist())
        rest: list = [*scalars, *by_type, dropped, transient, added, content_id.decode()]
        return StoredProduct(number, folder_id.decode(), signature.decode(), *rest)

    def stored_products(self, product: str) -> dict[int, StoredProduct]:
        """Return every stored output of one product, by snapshot number."""
        if product not in self.rows:
            return {}
        return {stored.snapshot: stored for stored in products_from_rows(self.rows[product])}

    def scale_factors(self) -> dict[int, float]:
        """Return the scale factor of each output for which a product states one, by its number."""
        by_snapshot: dict[int, float] = {}
        for product in reversed(PER_OUTPUT_PRODUCTS):  # so that earlier products take precedence
            if product in self.rows:
                rows = self.rows[product]
                by_snapshot.update(zip(rows["snapshot"].tolist(), rows["a"].tolist(), strict=True))
        return dict(sorted(by_snapshot.items()))

    def with_parameters_of(self, run: Run) -> "RunContents":
        """Return a copy whose run has its parameter-table values overridden by those of `run`.

        This gives a shared N-body twin the parameters of one of the hydro runs that share it.
        """
        row = self.run.table_row | run.table_row
        return RunContents(
            msgspec.structs.replace(self.run, table_row=row), self.rows, self.fixed_at
        )

    def restricted_to(self, *snapshots: int) -> "RunContents":
        """Return only what boxes at these outputs can read, which is less to send to a worker.

        Whole-run products stay, and so do all catalogs if the run has trees, which link them. If
        `WHOLE_RUN` is among the outputs, everything stays.
        """
        if WHOLE_RUN in snapshots:
            return self
        unrestricted = CATALOG_PRODUCTS if self.rows.keys() & TREE_PRODUCTS else ()
        selected = set(snapshots)
        restricted = {
            product: rows[[number in selected for number in rows["snapshot"].tolist()]]
            for product, rows in self.rows.items()
            if product not in unrestricted and product not in WHOLE_RUN_PRODUCTS
        }
        return RunContents(self.run, self.rows | restricted, self.fixed_at)


def species_counts(rows: ArrayLike, wind: ArrayLike) -> dict[str, np.ndarray]:
    """Return the number of particles of each species, with winds counted apart from stars.

    `rows` has shape (..., particle type) and `wind` has shape (...), as in one `StoredProduct` or
    an array of them. Stars and winds are NaN where `wind` is `UNCOUNTED`.
    """
    if (is_unknown := np.asarray(wind) == UNCOUNTED).any():
        wind = np.where(is_unknown, np.nan, wind)
    by_type = dict(zip(PARTICLE_TYPES, np.moveaxis(np.asarray(rows), -1, 0), strict=True))
    counts = {species: by_type[particle_type] for species, particle_type in SPECIES.items()}
    return counts | {"stars": counts["stars"] - wind, "wind": np.asarray(wind)}


def product_name(product: str, snapshot: int) -> str:
    """Return a stored product's name in paths, such as "snapshot_090" or "sublink"."""
    return product if snapshot == WHOLE_RUN else f"{product}_{snapshot:03d}"


def data_folder_path(run: Run, snapshot: int, folder_id: str, product: str = SNAPSHOT) -> str:
    """Return the path, within the lake, of the data folder of one version of a stored product."""
    root = "results" if product == KEPT_RESULTS else "data"
    return (
        f"{root}/{run.suite}/{run.volume}/{run.name}/{product_name(product, snapshot)}-{folder_id}"
    )


def data_folder_of(key: str) -> str:
    """Return the path of the data folder that contains the file `key`."""
    return "/".join(key.split("/")[:5])


def folder_id_of(key: str) -> str:
    """Return the random ID of the data folder that is, or contains, `key`."""
    return data_folder_of(key).rpartition("-")[2]


def product_label(run: tuple[str, str, str], snapshot: int | None, product: str = SNAPSHOT) -> str:
    """Return a stored product's name in messages, such as "SIMBA L25n256 CV_0 snapshot 90"."""
    label = " ".join([*run, product])
    return label if snapshot in (None, WHOLE_RUN) else f"{label} {snapshot}"


def parse_label(label: str) -> tuple[tuple[str, str, str], str, int | None] | None:
    """Return the run, product and snapshot that a `product_label` or a run's label names.

    The product is "" for a whole run, and the snapshot None if the label does not tell it. Any
    other text gives None.
    """
    match label.split(" "):
        case [suite, volume, name]:
            return (suite, volume, name), "", None
        case [suite, volume, name, product]:
            number = WHOLE_RUN if product in WHOLE_RUN_PRODUCTS else None
            return (suite, volume, name), product, number
        case [suite, volume, name, product, digits] if digits.isdecimal():
            return (suite, volume, name), product, int(digits)
    return None
