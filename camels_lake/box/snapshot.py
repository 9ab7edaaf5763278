"""One stored snapshot, and the record of what has been read from it."""

from camels_lake.box.derived import Derived
from camels_lake.box.physics import HYDROGEN_TABLES
from camels_lake.box.recipes import recipe_of
from camels_lake.schema.fields import SPELLINGS, quantity_of
from camels_lake.schema.maps import MAP_FIELDS, SMOOTHING
from camels_lake.store.cache import Reads
from camels_lake.store.columns import ColumnReader
from camels_lake.store.manifest import Manifest, read_manifest
from camels_lake.store.records import fingerprint
from camels_lake.store.storage import Storage
from camels_lake.store.units import Run, Unit, unit_label, unit_prefix

HEADER = "header"
PARAMETERS = "parameters"
DERIVED = "derived"
MAP = "map"

_PHYSICS_VERSION = 1  # raise it when a built-in formula changes


def _definition(field: str) -> object:
    return _PHYSICS_VERSION, quantity_of(field), SPELLINGS.get(field), HYDROGEN_TABLES


class Snapshot:
    """Every input has a name and a fingerprint. A cached result is valid while those it read are.

    The names are HEADER, PARAMETERS, `PartType0/` for the list of a type's fields,
    `PartType0/Masses` for a column, `derived/Temperature` for a formula, and `map/T` for a map's.
    """

    def __init__(self, storage: Storage, run: Run, unit: Unit, derived: dict[str, Derived]) -> None:
        self.storage = storage
        self.run = run
        self.unit = unit
        self.derived = derived  # the user's own fields
        self.label = unit_label(run, unit.snapshot)
        self.reads: Reads = {}
        self._manifest: Manifest | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return Snapshot, (self.storage, self.run, self.unit, self.derived)

    def afresh(self) -> "Snapshot":
        return Snapshot(self.storage, self.run, self.unit, self.derived)

    @property
    def prefix(self) -> str:
        return unit_prefix(self.run, self.unit.snapshot, self.unit.attempt)

    @property
    def manifest(self) -> Manifest:
        # Before Python 3.12, cached_property would make all boxes wait for one another's reads.
        self._manifest = self._manifest or read_manifest(self.storage, self.prefix)
        return self._manifest

    def fingerprint(self, name: str) -> str:
        if name == PARAMETERS:
            return fingerprint(self.run.parameters)
        if name == HEADER:
            return fingerprint([self.manifest.header, self.manifest.attributes])
        kind, _, field = name.partition("/")
        if kind == MAP:
            return fingerprint([MAP_FIELDS.get(field), SMOOTHING])
        if kind == DERIVED:
            own = self.derived.get(field)
            return recipe_of(own) if own else fingerprint(_definition(field))
        table = self.manifest.tables.get(kind)
        if not field:
            return fingerprint(table.fields if table else sorted(self.manifest.fields))
        if table and field in table.arrays:
            meaning = table.attributes.get(field), quantity_of(field)
            return fingerprint([table.arrays[field].fingerprint, meaning])
        return "not ingested" if table and field in table.source_fields else "absent"

    def note(self, name: str) -> None:
        """Record that a result depends on an input."""
        if name not in self.reads:
            self.reads[name] = self.fingerprint(name)

    def column(self, kind: str, field: str) -> ColumnReader:
        self.note(f"{kind}/{field}")
        return ColumnReader(self.storage, self.manifest.tables[kind].arrays[field])
