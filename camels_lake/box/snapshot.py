"""What a lake has of one run at one output, and the record of what has been read from it."""

import math
from collections.abc import Iterable
from functools import cache
from typing import cast

from camels_lake.box.derived import BUILT_IN, Derived, UserFields
from camels_lake.box.physics import HYDROGEN_TABLES
from camels_lake.errors import MissingDataError, SourceError
from camels_lake.schema.fields import PARTICLE_TYPES, SPELLINGS, Frame, quantity_of
from camels_lake.schema.halos import halo_quantity
from camels_lake.schema.maps import MAP_FIELDS, SMOOTHING, MapField
from camels_lake.schema.outputs import distance
from camels_lake.schema.products import (
    CATALOGS,
    KEPT,
    MEMBERS,
    PRODUCTS,
    SNAPSHOT,
    STORED,
    TIMED,
    WHOLE_RUN,
)
from camels_lake.schema.suites import nominal_size
from camels_lake.store.columns import ColumnReader
from camels_lake.store.manifest import (
    Manifest,
    SheetContents,
    manifest_key,
    read_manifest,
    read_sheet_contents,
)
from camels_lake.store.records import fingerprint, unseal
from camels_lake.store.sheets import SheetReader
from camels_lake.store.storage import Bytes, Storage
from camels_lake.store.unit_files import DROPPED, DroppedFiles, UnitFiles
from camels_lake.store.units import Holdings, Unit, unit_label, unit_prefix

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
CATALOGS_HELD = "catalogs"  # at every output of the run
TWIN = "nbody:"  # before the name of an input of the N-body twin
NO_TWIN = "no twin"  # an input too, for a function that goes on without one

_PHYSICS_VERSION = 1  # raise it when a built-in formula changes


def is_own_input(name: str) -> bool:
    """Whether the lake alone gives an input its fingerprint, whatever the query and its twins."""
    return not name.startswith((TWIN, NO_TWIN, f"{DERIVED}/", f"{MAP}/"))


def _definition(field: str) -> object:
    return _PHYSICS_VERSION, quantity_of(field), SPELLINGS.get(field), HYDROGEN_TABLES


@cache
def _scaling(field: str) -> str:
    """So that a corrected unit of a catalog's field outdates what was computed with the old."""
    return fingerprint(halo_quantity(field))[:8]


class Snapshot:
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

    def __init__(self, storage: Storage, held: Holdings, number: int, derived: UserFields) -> None:
        self.storage = storage
        self.held = held
        self.run = held.run
        self.number = number  # WHOLE_RUN for a statistic of all outputs
        self.derived = derived
        self.reads: Dependencies = {}
        self.recording = True
        self._units: dict[str, Unit | None] = {}
        self._manifest: Manifest | None = None
        self._sheets: dict[str, SheetContents] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Snapshot, (self.storage, self.held.around(self.number), self.number, self.derived)

    def cache_identity(self) -> object:
        """Return what tells this box from others when a user's function refers to it."""
        units = self.held.around(self.number).rows.items()
        attempts = {
            product: rows["attempt"].tobytes() for product, rows in units if product != KEPT
        }
        return fingerprint([self.run, self.number, attempts]), self.derived

    def afresh(self) -> "Snapshot":
        return Snapshot(self.storage, self.held, self.number, self.derived)

    def unrecorded(self) -> "Snapshot":
        """Afresh, for work whose result is not cached."""
        other = self.afresh()
        other.recording = False
        return other

    @property
    def label(self) -> str:
        whole = self.number == WHOLE_RUN
        return " ".join(self.run.key) if whole else unit_label(self.run.key, self.number)

    def peek(self, product: str) -> Unit | None:
        """A product's unit, if there is one, for decisions that change no result."""
        if product not in self._units:
            self._units[product] = self.held.unit(product, self.number)
        return self._units[product]

    def has(self, product: str) -> bool:
        if self.recording:
            self.record(f"{HAS}/{product}")
        return self.peek(product) is not None

    def unit_of(self, product: str) -> Unit:
        self.has(product)
        if unit := self.peek(product):
            return unit
        what = "its particles were" if product == SNAPSHOT else f"its {product} was"
        wanted = "snapshot,subfind" if product == MEMBERS else product
        raise MissingDataError(
            f"{self.label}: {what} never ingested. "
            f"Add that with `camels-lake ingest SOURCE LAKE --products {wanted}`."
        )

    @property
    def unit(self) -> Unit:
        return self.unit_of(SNAPSHOT)

    def row_counts(self, product: str) -> tuple[int, ...]:
        """Return the length of each of a product's tables. Reads only the index."""
        rows = self.unit_of(product).rows
        self.record(f"{ROWS}/{product}")
        return rows

    @property
    def parameters(self) -> dict[str, float]:
        self.record(PARAMETERS)
        return self.run.parameters

    def cosmology(self, name: str) -> float:
        """Return a cosmological parameter with all its digits, or NaN if nothing states it."""
        if self.recording:
            self.record(f"{COSMOLOGY}/{name}")
        return self.run.simulated(name)

    def formula(self, name: str) -> Derived | None:
        """Return the user's or the built-in derived field of this name, if there is one."""
        self.record(f"{DERIVED}/{name}")
        return self.derived[name].value if name in self.derived else BUILT_IN.get(name)

    def map_field(self, name: str) -> MapField | None:
        self.record(f"{MAP}/{name}")
        return MAP_FIELDS.get(name)

    @property
    def a(self) -> float:
        for product in TIMED:
            if unit := self.peek(product):
                return unit.a
        return math.nan

    @property
    def size(self) -> float:
        """In comoving Mpc/h, from any unit of the run that states it."""
        if unit := next(filter(None, map(self.peek, (SNAPSHOT, *CATALOGS))), None):
            return unit.box_size
        sizes = (
            self.held.rows[p]["box_size"].max(initial=0) for p in PRODUCTS if p in self.held.rows
        )
        return float(next(filter(None, sizes), nominal_size(self.run.volume)))

    def frame(self, product: str) -> Frame:
        """For the values of a sheet. Its header's own h may be that of the fiducial run."""
        return Frame(
            self.a, self.run.simulated("HubbleParam"), self.sheets(product).header.unit_ratios
        )

    def _prefix(self, product: str) -> str:
        unit = self.unit_of(product)
        return unit_prefix(self.run, unit.snapshot, unit.attempt, product)

    def files(self, product: str) -> Storage:
        """The storage, for reading a unit's files."""
        unit = self.unit_of(product)
        kind = DroppedFiles if unit.dropped else UnitFiles
        files = kind(self.storage, self.run.key, product, unit.snapshot, unit.version, self.reads)
        return cast(Storage, files)

    @property
    def prefix(self) -> str:
        return self._prefix(SNAPSHOT)

    @property
    def manifest(self) -> Manifest:
        # Before Python 3.12, cached_property would make all boxes wait for one another's reads.
        if self._manifest is None:
            self._manifest = read_manifest(self.files(SNAPSHOT), self.prefix)
            self.record(HEADER)
        return self._manifest

    def sheets(self, product: str) -> SheetContents:
        if product not in self._sheets:
            self._check_time(product)
            self._sheets[product] = read_sheet_contents(self.files(product), self._prefix(product))
        return self._sheets[product]

    def unread_manifest(self, product: str) -> str | None:
        """Return the key of the file that `sheets` reads, or None if it has been read."""
        return None if product in self._sheets else manifest_key(self._prefix(product), product)

    def take_manifest(self, product: str, key: str, data: Bytes) -> None:
        """Accept the bytes of that file from a caller who has read those of many boxes."""
        self._check_time(product)
        self._sheets[product] = unseal(self.storage, key, data, SheetContents)

    def _check_time(self, product: str) -> None:
        a = self.unit_of(product).a
        if product in TIMED and distance(a, self.a) > STORED[product].tolerance:
            raise SourceError(
                f"{self.label} is at a = {self.a:.5f}, but its {product} is at a = {a:.5f}. "
                "Replace the one that is wrong, and ingest again."
            )

    def sheet(self, product: str, table: str, fields: Iterable[str] = ()) -> SheetReader:
        """Return the reader of a table. A result depends on the `fields` that are named here."""
        for field in fields:
            self.record(f"{product}/{table}/{field}")
        return SheetReader(self.files(product), self.sheets(product).sheets[table])

    def fingerprint(self, name: str) -> str:
        if name == PARAMETERS:
            return fingerprint(self.run.parameters)
        if name == FRAME:
            return fingerprint([self.a, self.size, self.run.simulated("HubbleParam")])
        if name == LABELS:
            return fingerprint([self.run.name, self.run.set])
        kind, _, field = name.partition("/")
        if kind == HAS:
            return str(self.peek(field) is not None)
        if kind == ROWS:
            return str(unit.rows) if (unit := self.peek(field)) else "absent"
        if kind == COSMOLOGY:
            return repr(self.run.simulated(field))
        if name == CATALOGS_HELD:
            held = (self.held.rows[p] for p in CATALOGS if p in self.held.rows)
            return fingerprint([rows["attempt"].tobytes() for rows in held])
        if kind == DROPPED:
            return str(bool((unit := self.peek(field)) and unit.dropped))
        if kind in STORED:
            return self._sheet_fingerprint(kind, field) if self.peek(kind) else "absent"
        if kind == MAP:
            return fingerprint([MAP_FIELDS.get(field), SMOOTHING])
        if kind == DERIVED:
            own = self.derived.get(field)
            return own.fingerprint if own else fingerprint(_definition(field))
        if not self.peek(SNAPSHOT):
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
        manifest = self.sheets(product)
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
        if kind in PARTICLE_TYPES and self.peek(SNAPSHOT) and kind in self.manifest.tables:
            column = self.manifest.tables[kind].arrays.get(table)
            return sum(column.shard_sizes) if column else 0
        sheet = self.sheets(kind).sheets.get(table) if kind in STORED and self.peek(kind) else None
        if not sheet or not sheet.rows or field not in sheet.fields:
            return 0
        dtype, width = sheet.fields[field].dtype, sheet.fields[field].width
        columns = sum(other.width for other in sheet.fields.values() if other.dtype == dtype)
        return sum(sheet.packs[dtype].shard_sizes) * width // columns

    def record(self, name: str) -> None:
        """Record that a result depends on an input."""
        if self.recording and name not in self.reads:
            self.reads[name] = self.fingerprint(name)

    def column(self, kind: str, field: str) -> ColumnReader:
        self.record(f"{kind}/{field}")
        return ColumnReader(self.files(SNAPSHOT), self.manifest.tables[kind].arrays[field])
