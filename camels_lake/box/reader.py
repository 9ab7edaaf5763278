"""What a lake has of one run at one output, and the record of what has been read from it."""

import math
from collections.abc import Iterable
from functools import cache
from typing import cast

from camels_lake.box.derived_fields import BUILT_IN_FIELDS, DerivedField, UserFields
from camels_lake.box.physics import HYDROGEN_TABLES
from camels_lake.errors import MissingDataError, SourceError
from camels_lake.schema.fields import PARTICLE_TYPES, SPELLINGS, Frame, quantity_of
from camels_lake.schema.halos import halo_quantity
from camels_lake.schema.maps import MAP_FIELDS, SMOOTHING, MapField
from camels_lake.schema.outputs import log_distance
from camels_lake.schema.products import (
    CATALOG_PRODUCTS,
    KEPT_RESULTS,
    MEMBERS,
    PER_OUTPUT_PRODUCTS,
    PRODUCTS,
    SNAPSHOT,
    STORED_PRODUCTS,
    WHOLE_RUN,
)
from camels_lake.schema.suites import nominal_box_size
from camels_lake.store.arrays.columns import ColumnReader
from camels_lake.store.manifest import (
    SnapshotManifest,
    TableContents,
    manifest_key,
    read_snapshot_manifest,
    read_table_contents,
)
from camels_lake.store.product_files import DROPPED, DroppedProductFiles, ProductFiles
from camels_lake.store.records import decode_record, fingerprint
from camels_lake.store.storage import Bytes, Storage
from camels_lake.store.stored_products import (
    RunContents,
    StoredProduct,
    data_folder_path,
    product_label,
)
from camels_lake.store.tables.table_reader import PackedTableReader

Dependencies = dict[str, str]  # the fingerprint of each input that was read, by name

FRAME = "frame"
HEADER = "header"
PARAMETERS = "parameters"
COSMOLOGY = "cosmology"
LABELS = "labels"
ROWS = "rows"
DERIVED = "derived"
MAP = "map"
HAS = "has"
ALL_CATALOGS = "catalogs"  # at every output of the run
TWIN = "nbody:"  # before the name of an input of the N-body twin
NO_TWIN = "no twin"  # an input too, for a function that goes on without one

_PHYSICS_VERSION = 1  # raise it when a built-in formula changes


def is_lake_input(name: str) -> bool:
    """Whether the lake alone gives an input its fingerprint, whatever the query and its twins."""
    return not name.startswith((TWIN, NO_TWIN, f"{DERIVED}/", f"{MAP}/"))


def _definition(field: str) -> object:
    return _PHYSICS_VERSION, quantity_of(field), SPELLINGS.get(field), HYDROGEN_TABLES


@cache
def _scaling(field: str) -> str:
    """So that a corrected unit of a catalog's field outdates what was computed with the old."""
    return fingerprint(halo_quantity(field))[:8]


class BoxReader:
    """Every input has a name and a fingerprint. A stored result is valid while those it read are.

    Stored results hold these names and fingerprints, so neither may ever change.

    | Name | Stands for |
    |---|---|
    | `frame` | a, h and the size |
    | `labels`, `parameters`, `cosmology/Omega0` | the run's name and set; its parameters |
    | `has/subfind`, `rows/subfind` | a product's presence; the length of each of its tables |
    | `header`, `PartType0/`, `PartType0/Masses` | a snapshot's header, list of fields and column |
    | `subfind/`, `subfind/Group/`, `subfind/Group/GroupPos` | the same of any other product |
    | `derived/Temperature`, `map/T` | the formula of a field, or of a map |
    """

    def __init__(
        self, storage: Storage, held: RunContents, number: int, derived: UserFields
    ) -> None:
        self.storage = storage
        self.run_contents = held
        self.run = held.run
        self.snapshot = number  # WHOLE_RUN for a statistic of all outputs
        self.user_fields = derived
        self.dependencies: Dependencies = {}
        self.recording = True
        self._units: dict[str, StoredProduct | None] = {}
        self._manifest: SnapshotManifest | None = None
        self._sheets: dict[str, TableContents] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return BoxReader, (
            self.storage,
            self.run_contents.restricted_to(self.snapshot),
            self.snapshot,
            self.user_fields,
        )

    def cache_identity(self) -> object:
        """Return what tells this box from others when a user's function refers to it."""
        units = self.run_contents.restricted_to(self.snapshot).rows.items()
        attempts = {
            product: rows["attempt"].tobytes() for product, rows in units if product != KEPT_RESULTS
        }
        return fingerprint([self.run, self.snapshot, attempts]), self.user_fields

    def with_empty_trace(self) -> "BoxReader":
        return BoxReader(self.storage, self.run_contents, self.snapshot, self.user_fields)

    def without_recording(self) -> "BoxReader":
        """Afresh, for work whose result is not cached."""
        other = self.with_empty_trace()
        other.recording = False
        return other

    @property
    def label(self) -> str:
        whole = self.snapshot == WHOLE_RUN
        return " ".join(self.run.key) if whole else product_label(self.run.key, self.snapshot)

    def peek_product(self, product: str) -> StoredProduct | None:
        """A product's unit, if there is one, for decisions that change no result."""
        if product not in self._units:
            self._units[product] = self.run_contents.stored_product(product, self.snapshot)
        return self._units[product]

    def has(self, product: str) -> bool:
        if self.recording:
            self.record_dependency(f"{HAS}/{product}")
        return self.peek_product(product) is not None

    def require_product(self, product: str) -> StoredProduct:
        self.has(product)
        if unit := self.peek_product(product):
            return unit
        what = "its particles were" if product == SNAPSHOT else f"its {product} was"
        wanted = "snapshot,subfind" if product == MEMBERS else product
        raise MissingDataError(
            f"{self.label}: {what} never ingested. "
            f"Add that with `camels-lake ingest SOURCE LAKE --products {wanted}`."
        )

    @property
    def snapshot_product(self) -> StoredProduct:
        return self.require_product(SNAPSHOT)

    def row_counts(self, product: str) -> tuple[int, ...]:
        """Return the length of each of a product's tables. Reads only the index."""
        rows = self.require_product(product).rows
        self.record_dependency(f"{ROWS}/{product}")
        return rows

    @property
    def parameters(self) -> dict[str, float]:
        self.record_dependency(PARAMETERS)
        return self.run.parameters

    def cosmology(self, name: str) -> float:
        """Return a cosmological parameter with all its digits, or NaN if nothing states it."""
        if self.recording:
            self.record_dependency(f"{COSMOLOGY}/{name}")
        return self.run.precise_parameter(name)

    def derived_field(self, name: str) -> DerivedField | None:
        """Return the user's or the built-in derived field of this name, if there is one."""
        self.record_dependency(f"{DERIVED}/{name}")
        return (
            self.user_fields[name].value if name in self.user_fields else BUILT_IN_FIELDS.get(name)
        )

    def map_field(self, name: str) -> MapField | None:
        self.record_dependency(f"{MAP}/{name}")
        return MAP_FIELDS.get(name)

    @property
    def a(self) -> float:
        for product in PER_OUTPUT_PRODUCTS:
            if unit := self.peek_product(product):
                return unit.a
        return math.nan

    @property
    def size(self) -> float:
        """In comoving Mpc/h, from any unit of the run that states it."""
        if unit := next(filter(None, map(self.peek_product, (SNAPSHOT, *CATALOG_PRODUCTS))), None):
            return unit.box_size
        sizes = (
            self.run_contents.rows[p]["box_size"].max(initial=0)
            for p in PRODUCTS
            if p in self.run_contents.rows
        )
        return float(next(filter(None, sizes), nominal_box_size(self.run.volume)))

    def frame(self, product: str) -> Frame:
        """For the values of a sheet. Its header's own h may be that of the fiducial run."""
        return Frame(
            self.a,
            self.run.precise_parameter("HubbleParam"),
            self.table_manifest(product).header.unit_ratios,
        )

    def _prefix(self, product: str) -> str:
        unit = self.require_product(product)
        return data_folder_path(self.run, unit.snapshot, unit.attempt, product)

    def files(self, product: str) -> Storage:
        """The storage, for reading a unit's files."""
        unit = self.require_product(product)
        kind = DroppedProductFiles if unit.dropped else ProductFiles
        files = kind(
            self.storage, self.run.key, product, unit.snapshot, unit.version, self.dependencies
        )
        return cast(Storage, files)

    @property
    def prefix(self) -> str:
        return self._prefix(SNAPSHOT)

    @property
    def manifest(self) -> SnapshotManifest:
        # Before Python 3.12, cached_property would make all boxes wait for one another's reads.
        if self._manifest is None:
            self._manifest = read_snapshot_manifest(self.files(SNAPSHOT), self.prefix)
            self.record_dependency(HEADER)
        return self._manifest

    def table_manifest(self, product: str) -> TableContents:
        if product not in self._sheets:
            self._check_time(product)
            self._sheets[product] = read_table_contents(self.files(product), self._prefix(product))
        return self._sheets[product]

    def unread_manifest_key(self, product: str) -> str | None:
        """Return the key of the file that `sheets` reads, or None if it has been read."""
        return None if product in self._sheets else manifest_key(self._prefix(product), product)

    def accept_manifest(self, product: str, key: str, data: Bytes) -> None:
        """Accept the bytes of that file from a caller who has read those of many boxes."""
        self._check_time(product)
        self._sheets[product] = decode_record(self.storage, key, data, TableContents)

    def _check_time(self, product: str) -> None:
        a = self.require_product(product).a
        if (
            product in PER_OUTPUT_PRODUCTS
            and log_distance(a, self.a) > STORED_PRODUCTS[product].tolerance
        ):
            raise SourceError(
                f"{self.label} is at a = {self.a:.5f}, but its {product} is at a = {a:.5f}. "
                "Replace the one that is wrong, and ingest again."
            )

    def table_reader(
        self, product: str, table: str, fields: Iterable[str] = ()
    ) -> PackedTableReader:
        """Return the reader of a table. A result depends on the `fields` that are named here."""
        for field in fields:
            self.record_dependency(f"{product}/{table}/{field}")
        return PackedTableReader(self.files(product), self.table_manifest(product).sheets[table])

    def fingerprint(self, name: str) -> str:
        if name == PARAMETERS:
            return fingerprint(self.run.parameters)
        if name == FRAME:
            return fingerprint([self.a, self.size, self.run.precise_parameter("HubbleParam")])
        if name == LABELS:
            return fingerprint([self.run.name, self.run.set])
        kind, _, field = name.partition("/")
        if kind == HAS:
            return str(self.peek_product(field) is not None)
        if kind == ROWS:
            return str(unit.rows) if (unit := self.peek_product(field)) else "absent"
        if kind == COSMOLOGY:
            return repr(self.run.precise_parameter(field))
        if name == ALL_CATALOGS:
            held = (
                self.run_contents.rows[p] for p in CATALOG_PRODUCTS if p in self.run_contents.rows
            )
            return fingerprint([rows["attempt"].tobytes() for rows in held])
        if kind == DROPPED:
            return str(bool((unit := self.peek_product(field)) and unit.dropped))
        if kind in STORED_PRODUCTS:
            return self._sheet_fingerprint(kind, field) if self.peek_product(kind) else "absent"
        if kind == MAP:
            return fingerprint([MAP_FIELDS.get(field), SMOOTHING])
        if kind == DERIVED:
            own = self.user_fields.get(field)
            return own.fingerprint if own else fingerprint(_definition(field))
        if not self.peek_product(SNAPSHOT):
            return "absent"
        if name == HEADER:
            return fingerprint([self.manifest.header, self.manifest.attributes])
        table = self.manifest.tables.get(kind)
        if not field:
            return fingerprint(table.fields if table else sorted(self.manifest.fields))
        if table and field in table.arrays:
            meaning = table.attributes.get(field), quantity_of(field)
            return fingerprint([table.arrays[field].fingerprint, meaning])
        return "not ingested" if table and field in table.source_fields else "absent"

    def _sheet_fingerprint(self, product: str, name: str) -> str:
        manifest = self.table_manifest(product)
        table, _, field = name.partition("/")
        if not table:
            return fingerprint([manifest.header, [*manifest.outputs.items()], [*manifest.sheets]])
        fields = manifest.sheets[table].fields if table in manifest.sheets else {}
        if not field:
            return fingerprint(list(fields))
        return fields[field].fingerprint + _scaling(field) if field in fields else "absent"

    def stored_bytes(self, name: str) -> int:
        """The size in the lake of an input that is a column. A sheet's are taken as equal."""
        kind, table, field = [*name.split("/", 2), "", ""][:3]
        if kind in PARTICLE_TYPES and self.peek_product(SNAPSHOT) and kind in self.manifest.tables:
            column = self.manifest.tables[kind].arrays.get(table)
            return sum(column.shard_sizes) if column else 0
        sheet = (
            self.table_manifest(kind).sheets.get(table)
            if kind in STORED_PRODUCTS and self.peek_product(kind)
            else None
        )
        if not sheet or not sheet.rows or field not in sheet.fields:
            return 0
        dtype, width = sheet.fields[field].dtype, sheet.fields[field].width
        columns = sum(other.width for other in sheet.fields.values() if other.dtype == dtype)
        return sum(sheet.packs[dtype].shard_sizes) * width // columns

    def record_dependency(self, name: str) -> None:
        """Record that a result depends on an input."""
        if self.recording and name not in self.dependencies:
            self.dependencies[name] = self.fingerprint(name)

    def particle_column(self, kind: str, field: str) -> ColumnReader:
        self.record_dependency(f"{kind}/{field}")
        return ColumnReader(self.files(SNAPSHOT), self.manifest.tables[kind].arrays[field])
