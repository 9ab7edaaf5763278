"""Access to the stored products of one box, which records each input that is read."""

import math
from collections.abc import Iterable, Sequence
from typing import cast

from camels_lake.box.derived_fields import BUILT_IN_FIELDS, DerivedField, UserFields
from camels_lake.box.fingerprints import (
    formula_fingerprint,
    header_fingerprint,
    particle_fingerprint,
    table_fingerprint,
)
from camels_lake.box.supply import AbsentError, Supplier, column_of_input
from camels_lake.box.zoom_evidence import groups_are_of_zoom, snapshot_is_of_zoom
from camels_lake.errors import MissingDataError, NotIngestedError, OutdatedError, SourceError
from camels_lake.runtime.memory import retain_freed_blocks
from camels_lake.runtime.threads import io_map
from camels_lake.schema.codes import Code
from camels_lake.schema.fields import PARTICLE_TYPES, Frame
from camels_lake.schema.halos import HALO_FIELDS
from camels_lake.schema.header import Header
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
from camels_lake.schema.suites import describe_suite, nominal_box_size, with_amplitudes
from camels_lake.schema.zooms import ZOOM_VOLUME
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
    Run,
    RunContents,
    StoredProduct,
    data_folder_path,
    product_label,
)
from camels_lake.store.tables.table_reader import PackedTableReader

Dependencies = dict[str, str]  # the fingerprint of each input that was read, by name

# The names of inputs, or their first parts. `BoxReader` explains them.
FRAME = "frame"
HEADER = "header"
PARAMETERS = "parameters/"  # all of the run's or, followed by its name, one
FORMAT_1_PARAMETERS = "parameters"
COSMOLOGY = "cosmology"
LABELS = "labels"
ROWS = "rows"
DERIVED = "derived"
MAP = "map"
ABUNDANCES = "abundances"  # whether the query takes abundances as stored, or corrected
STORED_ABUNDANCES = "stored"  # that input's fingerprint if it takes them as stored
HAS = "has"
ZOOM = "zoom"
ALL_CATALOGS = "catalogs"  # which catalogs the run has, at all of its outputs
FETCHED_CATALOGS = "fetched catalogs"  # recorded with that if those of a source were at hand too
TWIN = "nbody:"  # the prefix of the name of an input of the N-body twin
NO_TWIN = "no twin"  # the twin's absence, an input of a function that goes on without one
# The inputs to which every new product may add, without changing what was read from them.
_OF_WHOLE_BOX = FRAME, ZOOM, ALL_CATALOGS, PARAMETERS, COSMOLOGY
NOT_INGESTED = "not ingested"  # the fingerprint of a column that only the source has


def is_lake_input(name: str) -> bool:
    """Return whether an input's fingerprint follows from the box's stored data alone.

    The other inputs, which are formulas, options and those of the twin, also depend on the query.
    """
    return not name.startswith((TWIN, NO_TWIN, ABUNDANCES, f"{DERIVED}/", f"{MAP}/"))


class BoxReader:
    """The reader of one box's stored products, which records the inputs that a result depends on.

    Every input has a name and a fingerprint, and `dependencies` collects those that were read. A
    stored result is valid for as long as its inputs have the same fingerprints. Stored results
    contain these names and fingerprints, so neither may ever change.

    With a `supplier`, a product or column is fetched when it is first asked for, before it is
    recorded. So a result does not depend on what had been fetched earlier.

    | Name | Stands for |
    |---|---|
    | `frame` | a, h and the side of the box |
    | `zoom` | whether the box is a zoom |
    | `labels` | the run's name and set |
    | `parameters/`, `parameters/n_s`, `cosmology/Omega0` | all of its parameters, or one |
    | `parameters` | in results of format 1: all of them, apart from `Run.added_parameters` |
    | `has/subfind`, `rows/subfind` | a product's presence; the length of each of its tables |
    | `header`, `PartType0/`, `PartType0/Masses` | a snapshot's header, list of fields and column |
    | `subfind/`, `subfind/Group/`, `subfind/Group/GroupPos` | the same of any other product |
    | `derived/Temperature`, `map/T` | the formula of a field, or of a map |
    | `abundances` | the option of that name, if the box has abundances to correct |
    """

    def __init__(
        self,
        storage: Storage,
        run_contents: RunContents,
        snapshot: int,
        user_fields: UserFields,
        stored_abundances: bool = False,
        supplier: Supplier | None = None,
        labels: Run | None = None,
    ) -> None:
        """Start with recording on, no dependencies and no manifests. Reads nothing."""
        self.supplier = supplier
        self._labels = labels  # the hydro run whose parameters a twin has been given
        self.storage = storage
        self.run_contents = run_contents
        self.run = run_contents.run
        self.snapshot = snapshot  # WHOLE_RUN for a statistic of all outputs
        self.user_fields = user_fields
        self.stored_abundances = stored_abundances
        self.dependencies: Dependencies = {}
        self.recording = True
        self._products: dict[str, StoredProduct | None] = {}
        self._manifest: SnapshotManifest | None = None
        self._code: Code | None = None
        self._table_manifests: dict[str, TableContents] = {}
        self._supplied: set[tuple[str, str]] = set()  # the products and columns asked for so far
        self._header: Header | None = None  # the snapshot's, once it has been handed out
        self._counted: set[str] = set()  # the products whose `row_counts` have been

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle with only this output's part of the index, and no dependencies or manifests."""
        return BoxReader, (
            self.storage,
            self.run_contents.restricted_to(self.snapshot),
            self.snapshot,
            self.user_fields,
            self.stored_abundances,
            self.supplier,
            self._labels,
        )

    def cache_identity(self) -> object:
        """Return what distinguishes this box in the cache key of a function that refers to it.

        That is a hash of the run, the output and its products' versions, and the user's fields.
        """
        index_rows = self.run_contents.restricted_to(self.snapshot).rows.items()
        data_folders = {
            product: rows["folder_id"].tobytes()
            for product, rows in index_rows
            if product != KEPT_RESULTS
        }
        options = [ABUNDANCES] if self.stored_abundances else []
        return fingerprint([self.run, self.snapshot, data_folders, *options]), self.user_fields

    def with_empty_trace(self) -> "BoxReader":
        """Return a new reader of the same box, which has recorded nothing yet."""
        options = self.user_fields, self.stored_abundances, self.supplier, self._labels
        return BoxReader(self.storage, self.run_contents, self.snapshot, *options)

    def with_supplier(self, supplier: Supplier | None) -> "BoxReader":
        """Return a reader of the same box with another supplier, which records into this one."""
        reader = self.with_empty_trace()
        reader.supplier, reader.recording = supplier, self.recording
        reader.dependencies = self.dependencies
        return reader

    def without_recording(self) -> "BoxReader":
        """Return a new reader of the same box that records nothing, for work that is not cached."""
        reader = self.with_empty_trace()
        reader.recording = False
        return reader

    def labelled_as(self, run: Run) -> "BoxReader":
        """Return a reader that records nothing, and gives a twin a hydro run's parameters."""
        reader = self.without_recording()
        reader._labels = run
        reader.update(self.run_contents)
        return reader

    def at_output(self, snapshot: int) -> "BoxReader":
        """Return a reader of the same run at another output, which records no dependencies.

        It has none of the user's derived fields.
        """
        options = False, self.supplier, self._labels
        reader = BoxReader(self.storage, self.run_contents, snapshot, {}, *options)
        return reader.without_recording()

    def supply(self, product: str, columns: Iterable[str] = ()) -> None:
        """Fetch a product's header and some columns, if the lake has a source and lacks them."""
        if self.supplier is None:
            return
        asked = {(product, column) for column in columns} or {(product, "")}
        if not asked <= self._supplied:
            self.supplier.supply(self, product, frozenset(c for _, c in asked if c))
            self._supplied |= asked

    def supply_any_header(self) -> None:
        """Fetch the header that gives the box's time and cosmology, unless one is stored.

        Raises an AbsentError if the source proves to have nothing at the box's output.
        """
        if not self.supplier:
            return
        products = PRODUCTS if self.snapshot == WHOLE_RUN else PER_OUTPUT_PRODUCTS
        for product in products:
            if any(map(self.peek_product, products)):
                break
            self.supply(product)
        if self.snapshot != WHOLE_RUN and math.isnan(self.a):
            raise self._absence("snapshot or catalog")
        for product in ("subfind", SNAPSHOT) if self.snapshot == WHOLE_RUN else ():
            # A log of star formation states neither, and the release's tables lack other volumes.
            if self.size > 0 and self.run.precise_parameter("HubbleParam") > 0:
                break
            if (last := self.supplier.last_output(self.run.key, product)) is not None:
                self.at_output(last).supply(product)
                self.catch_up()

    def _absence(self, product: str) -> AbsentError:
        """Return the error for a product that neither the lake nor its source has."""
        return AbsentError(
            f"{self.label}: the source has no {product} of it. If it has been added since, open "
            "the lake with refresh=True."
        )

    def catch_up(self) -> None:
        """Go on with what the lake stores now, if it has a source and so may have grown."""
        if self.supplier:
            self.update(self.supplier.contents(self.run.key))

    def update(self, contents: RunContents, manifest: SnapshotManifest | None = None) -> None:
        """Go on with newer contents of the run and, if given, this manifest of its snapshot.

        Raises `OutdatedError` if something that is in use has been replaced from other files.
        """
        for product, old in list(self._products.items()):
            new = contents.stored_product(product, self.snapshot)
            if new == old:
                continue
            if old and new and product != MEMBERS and self._is_outdated(product, old, new):
                raise OutdatedError(
                    f"The source's {product} of {self.label} changed while it was in use. Run the "
                    "query again."
                )
            self._products[product] = new
            self._table_manifests.pop(product, None)
            if product == SNAPSHOT:
                self._manifest = None
        self._manifest = manifest or self._manifest
        if self._labels:
            contents = contents.with_parameters_of(self._labels)
        self.run_contents, self.run = contents, contents.run
        for name in [name for name in self.dependencies if name.startswith(_OF_WHOLE_BOX)]:
            self.dependencies[name] = self.fingerprint(name)

    def _is_outdated(self, product: str, old: StoredProduct, new: StoredProduct) -> bool:
        """Return whether a product's new files cannot be used with what was read of the old."""
        if old.signature == new.signature:
            return False
        if any(column for name, column in self._supplied if name == product):
            return True
        if product == SNAPSHOT and self._header:
            prefix = data_folder_path(self.run, new.snapshot, new.folder_id)
            return read_snapshot_manifest(self.storage, prefix).header != self._header
        return product in self._counted and old.rows != new.rows

    @property
    def label(self) -> str:
        """The box's name in messages: its suite, volume, run and, if it has one, output."""
        if self.snapshot == WHOLE_RUN:
            return " ".join(self.run.key)
        return product_label(self.run.key, self.snapshot)

    def peek_product(self, product: str) -> StoredProduct | None:
        """Return the index's entry for a product, or None, without recording a dependency.

        Use it only for decisions that change no result.
        """
        if product not in self._products:
            self._products[product] = self.run_contents.stored_product(product, self.snapshot)
        return self._products[product]

    def has(self, product: str) -> bool:
        """Return whether the box has a product, and record that the result depends on this."""
        if self.supplier and self.peek_product(product) is None:
            self.supply(product)
        if self.recording:
            self.record_dependency(f"{HAS}/{product}")
        return self.peek_product(product) is not None

    def require_product(self, product: str) -> StoredProduct:
        """Return the index's entry for a product. Raise a MissingDataError if it has none.

        Either way, this records a dependency on the product's presence.
        """
        self.has(product)
        if stored := self.peek_product(product):
            return stored
        if self.supplier and product != MEMBERS:
            raise self._absence(product)
        subject = "its particles were" if product == SNAPSHOT else f"its {product} was"
        to_ingest = "snapshot,subfind" if product == MEMBERS else product
        raise MissingDataError(
            f"{self.label}: {subject} never ingested. "
            f"Add that with `camels-lake ingest SOURCE LAKE --products {to_ingest}`."
        )

    @property
    def snapshot_product(self) -> StoredProduct:
        """The index's entry for the box's particles. Raises a MissingDataError if there is none."""
        return self.require_product(SNAPSHOT)

    def row_counts(self, product: str) -> tuple[int, ...]:
        """Return the length of each of a product's tables. Reads only the index.

        Records a dependency. Raises a MissingDataError if the product was not ingested.
        """
        rows = self.require_product(product).rows
        self.record_dependency(f"{ROWS}/{product}")
        self._counted.add(product)
        return rows

    @property
    def parameters(self) -> dict[str, float]:
        """The run's parameters by name. Reading them records a dependency."""
        self.record_dependency(PARAMETERS)
        return with_amplitudes(self.run.suite, self.run.parameters)

    def parameter(self, name: str) -> float:
        """Return one parameter of the run, or NaN, and record a dependency on it alone."""
        self.record_dependency(PARAMETERS + name)
        if name in (stated := self.run.parameters):
            return stated[name]
        if scaled := describe_suite(self.run.suite).amplitudes.get(name):
            self.record_dependency(PARAMETERS + scaled)
        return with_amplitudes(self.run.suite, stated).get(name, math.nan)

    def cosmology(self, name: str) -> float:
        """Return a cosmological parameter with all its digits, or NaN if nothing states it.

        Records a dependency on it. An `OmegaLambda` that nothing states is that of a flat universe.
        """
        if self.recording:
            self.record_dependency(f"{COSMOLOGY}/{name}")
        value = self.run.precise_parameter(name)
        is_flat = name == "OmegaLambda" and math.isnan(value)
        return 1 - self.cosmology("Omega0") if is_flat else value

    def derived_field(self, name: str) -> DerivedField | None:
        """Return the formula of the user's or the built-in derived field `name`, or None.

        Records a dependency on the formula, or on its absence.
        """
        self.record_dependency(f"{DERIVED}/{name}")
        if name in self.user_fields:
            return self.user_fields[name].value
        return BUILT_IN_FIELDS.get(name)

    def map_field(self, name: str) -> MapField | None:
        """Return the definition of a named map, such as `Mgas`, or None for any other name.

        Records a dependency on the definition, or on its absence.
        """
        self.record_dependency(f"{MAP}/{name}")
        return MAP_FIELDS.get(name)

    @property
    def a(self) -> float:
        """The scale factor, from the first product that is tied to this output; otherwise NaN."""
        for product in PER_OUTPUT_PRODUCTS:
            if stored := self.peek_product(product):
                return stored.a
        return math.nan

    @property
    def size(self) -> float:
        """The side of the box in comoving Mpc/h: as the run's products state it, or the nominal."""
        for product in (SNAPSHOT, *CATALOG_PRODUCTS):
            if stored := self.peek_product(product):
                return stored.box_size
        index_rows = self.run_contents.rows
        for product in PRODUCTS:
            if product in index_rows and (size := index_rows[product]["box_size"].max(initial=0)):
                return float(size)
        return float(nominal_box_size(self.run.volume))

    def is_zoom(self, *, ask_catalog: bool = True) -> bool:
        """Return whether the box is a zoom, without recording a dependency.

        It is a zoom if its volume is "zoom", or if its snapshot has coarse matter. Without a
        snapshot, and with `ask_catalog`, the members of its FoF groups decide.
        """
        if self.run.volume == ZOOM_VOLUME:
            return True
        if self.snapshot == WHOLE_RUN:
            snapshots = self.run_contents.stored_products(SNAPSHOT).values()
            return any(map(snapshot_is_of_zoom, snapshots))
        if stored := self.peek_product(SNAPSHOT):
            return snapshot_is_of_zoom(stored)
        if not (ask_catalog and self.peek_product("subfind")):
            return False
        # Opening the manifest through this reader would make the result depend on the catalog.
        manifest = self._table_manifests.get("subfind")
        manifest = manifest or self.without_recording().table_manifest("subfind")
        return groups_are_of_zoom(manifest.tables["Group"])

    def frame(self, product: str) -> Frame:
        """Return the a, h and code units that convert the values of a product's tables.

        The h is the run's, since the product's own header may state that of the fiducial run.
        """
        return Frame(
            self.a,
            self.run.precise_parameter("HubbleParam"),
            self.table_manifest(product).header.unit_ratios,
        )

    def _prefix(self, product: str) -> str:
        """Return the path within the lake of a product's data folder."""
        stored = self.require_product(product)
        return data_folder_path(self.run, stored.snapshot, stored.folder_id, product)

    def files(self, product: str, *, freed: bool = False) -> Storage:
        """Return the storage through which to read a product's files.

        It explains a failure to read data that has since been dropped or replaced, or of a
        column that was `freed`.
        """
        stored = self.require_product(product)
        files_class = DroppedProductFiles if stored.dropped or freed else ProductFiles
        version = self.run.key, product, stored.snapshot, stored.version
        files = files_class(self.storage, *version, self.dependencies, self.run_contents.fixed_at)
        return cast(Storage, files)

    @property
    def prefix(self) -> str:
        """The path within the lake of the snapshot's data folder."""
        return self._prefix(SNAPSHOT)

    @property
    def manifest(self) -> SnapshotManifest:
        """The manifest of the box's snapshot, which is read on first use.

        That records a dependency on the header, or raises a MissingDataError without a snapshot.
        """
        # Before Python 3.12, cached_property would make all boxes wait for one another's reads.
        if self._manifest is None:
            self.supply(SNAPSHOT)
        if self._manifest is None:
            self._manifest = read_snapshot_manifest(self.files(SNAPSHOT), self.prefix)
            self.record_dependency(HEADER)
        return self._manifest

    @property
    def header(self) -> Header:
        """The snapshot's header. From now on, `update` refuses files that have another."""
        self._header = header = self.manifest.header
        return header

    @property
    def code(self) -> Code:
        """The simulation code that wrote the box's snapshot. Reads the snapshot's manifest."""
        if self._code is None:
            self._code = self.manifest.code
        return self._code

    def table_manifest(self, product: str) -> TableContents:
        """Return the manifest of a product other than the snapshot, which is read on first use.

        Raises a MissingDataError if the product was not ingested, and a SourceError if its scale
        factor differs from the box's.
        """
        if product not in self._table_manifests:
            self._check_time(product)
            self._table_manifests[product] = read_table_contents(
                self.files(product), self._prefix(product)
            )
        return self._table_manifests[product]

    def unread_manifest_key(self, product: str) -> str | None:
        """Return the path of the file that `table_manifest` reads, or None if it has been read."""
        return (
            None
            if product in self._table_manifests
            else manifest_key(self._prefix(product), product)
        )

    def accept_manifest(self, product: str, key: str, data: Bytes) -> None:
        """Decode and keep a product's manifest, from bytes that the caller has read already.

        Raises a SourceError if the product's scale factor differs from the box's.
        """
        self._check_time(product)
        self._table_manifests[product] = decode_record(self.storage, key, data, TableContents)

    def _check_time(self, product: str) -> None:
        """Raise a SourceError if a product's scale factor differs from the box's."""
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
        self, product: str, table: str, fields: Sequence[str] = ()
    ) -> PackedTableReader:
        """Return the reader of one table of a product, and record a dependency on its `fields`.

        Raises a NotIngestedError if only the source has one of those, and it cannot be fetched.
        """
        if self.supplier:
            self.supply(product, [f"{table}/{field}" for field in fields if field])
        for field in fields:
            self.record_dependency(f"{product}/{table}/{field}")
            self.check_ingested(product, table, field)
        return PackedTableReader(self.files(product), self.table_manifest(product).tables[table])

    def check_ingested(self, product: str, table: str, field: str) -> None:
        """Raise a NotIngestedError if the source has a field of a table that the lake lacks."""
        if self.table_manifest(product).tables[table].is_left_out(field):
            option = f" --fields {field}" if field in HALO_FIELDS else ""
            raise NotIngestedError(
                f"{self.label}: {field} of its {product} was not ingested. Add it with "
                f"`camels-lake ingest SOURCE LAKE --products {product}{option}`."
            )

    def fingerprint(self, name: str) -> str:
        """Return the present fingerprint of the input `name`, without recording a dependency.

        It is a hash or a short text, such as "absent", that changes whenever the input does. The
        class's docstring lists the names. A manifest may have to be read.
        """
        if name == PARAMETERS:
            return fingerprint(self.run.parameters)
        if name.startswith(PARAMETERS):
            return repr(self.run.parameters.get(name.removeprefix(PARAMETERS)))
        if name == FORMAT_1_PARAMETERS:
            # Format 1's built-ins refused an unknown parameter, so none used one that was added.
            added = self.run.added_parameters
            return fingerprint({k: v for k, v in self.run.parameters.items() if k not in added})
        if name == FRAME:
            return fingerprint([self.a, self.size, self.run.precise_parameter("HubbleParam")])
        if name == ZOOM:
            return str(self.is_zoom())
        if name == FETCHED_CATALOGS:
            return str(True)
        if name == LABELS:
            return fingerprint([self.run.name, self.run.set])
        if name == ABUNDANCES:
            return STORED_ABUNDANCES if self.stored_abundances else "corrected"
        kind, _, field = name.partition("/")
        if kind == HAS:
            return str(self.peek_product(field) is not None)
        if kind == ROWS:
            return str(stored.rows) if (stored := self.peek_product(field)) else "absent"
        if kind == COSMOLOGY:
            return repr(self.run.precise_parameter(field))
        if name == ALL_CATALOGS:
            index_rows = self.run_contents.rows
            catalogs = (
                index_rows[product] for product in CATALOG_PRODUCTS if product in index_rows
            )
            return fingerprint([rows["folder_id"].tobytes() for rows in catalogs])
        if kind == DROPPED:
            stored = self.peek_product(field)
            return str(stored is not None and bool(stored.dropped))
        if kind in STORED_PRODUCTS:
            if not self.peek_product(kind):
                return "absent"
            return table_fingerprint(self.table_manifest(kind), field)
        if kind == MAP:
            return fingerprint([MAP_FIELDS.get(field), SMOOTHING])
        if kind == DERIVED:
            if user_field := self.user_fields.get(field):
                return user_field.fingerprint
            return formula_fingerprint(field)
        if not self.peek_product(SNAPSHOT):
            return "absent"
        if name == HEADER:
            return header_fingerprint(self.manifest)
        return particle_fingerprint(self.manifest, self.code, name)

    def is_current(self, name: str, recorded: str) -> bool:
        """Return whether an input still is what a result with this `recorded` fingerprint read.

        Format 1 corrected no abundances, so its results hold for a query that takes them as stored.
        """
        if self.fingerprint(name) == recorded:
            return not (self.supplier and self._source_has_more(name, recorded))
        is_of_particles = name.partition("/")[0] in PARTICLE_TYPES
        if not (self.stored_abundances and is_of_particles and self.peek_product(SNAPSHOT)):
            return False
        return particle_fingerprint(self.manifest, self.code, name, corrected=False) == recorded

    def _source_has_more(self, name: str, recorded: str) -> bool:
        """Return whether a result made do without an input that the source would supply."""
        assert self.supplier is not None
        kind, _, rest = name.partition("/")
        if kind == DROPPED or recorded == NOT_INGESTED:
            return True
        if kind == HAS and recorded == str(False):
            return rest == MEMBERS or self.supplier.may_have(self.run.key, rest, self.snapshot)
        if kind in PARTICLE_TYPES and not rest and self.peek_product(SNAPSHOT):
            table = self.manifest.tables.get(kind)
            return table is not None and not set(table.source_fields) <= set(table.fields)
        return False

    def stored_bytes(self, name: str) -> int:
        """Return the compressed size in bytes of the input `name` if it is a column, or else 0.

        For a field of a packed table, this is an estimate: its share of all columns of its dtype.
        """
        kind, _, path = name.partition("/")
        if kind in PARTICLE_TYPES and self.peek_product(SNAPSHOT) and kind in self.manifest.tables:
            column = self.manifest.tables[kind].arrays.get(path.partition("/")[0])
            return sum(column.shard_sizes) if column else 0
        if kind not in STORED_PRODUCTS or not self.peek_product(kind):
            return 0
        table_name, _, field = path.partition("/")
        table = self.table_manifest(kind).tables.get(table_name)
        if not table or not table.rows or field not in table.fields:
            return 0
        # Fields of one dtype are stored together, and are taken to compress equally well.
        group, width = table.fields[field].group, table.fields[field].width
        total_width = sum(other.width for other in table.fields.values() if other.group == group)
        return sum(table.dtype_groups[group].shard_sizes) * width // total_width

    def record_dependency(self, name: str) -> None:
        """Record that the result depends on the input `name`, which is fetched if need be."""
        if self.supplier and (column := column_of_input(name)):
            self.supply(column[0], column[1:])
        if self.recording and name not in self.dependencies:
            self.dependencies[name] = self.fingerprint(name)

    def particle_column(self, particle_type: str, field: str) -> ColumnReader:
        """Return the reader of a stored particle field, and record a dependency on the field."""
        self.record_dependency(f"{particle_type}/{field}")
        table = self.manifest.tables[particle_type]
        return ColumnReader(self.files(SNAPSHOT, freed=field in table.freed), table.arrays[field])


def supply_together(
    readers: Sequence[BoxReader], product: str, columns: Sequence[str] = ()
) -> None:
    """Call `BoxReader.supply` for many boxes, whose requests then overlap."""
    if readers and readers[0].supplier:
        list(io_map(lambda reader: reader.supply(product, columns), readers, remote=False))


def open_manifests(readers: Sequence[BoxReader], product: str) -> bool:
    """Read a product's manifest for many boxes at once, and return whether reading was slow.

    Local files are read in one compiled loop. Once that has to wait, and for remote files, the rest
    are requested many at a time. A single box is left to read its manifest on first use. Each
    reader keeps its own manifest.
    """
    if len(readers) == 1:
        return False
    unread = [(reader, key) for reader in readers if (key := reader.unread_manifest_key(product))]
    contents: list[memoryview] = []
    if unread and (folder := readers[0].storage.readable_folder):
        from camels_lake.kernels.io.files import read_files_until_slow  # Numba is slow to import

        retain_freed_blocks()
        contents = read_files_until_slow([f"{folder}/{key}" for _, key in unread])
    for (reader, key), data in zip(unread, contents, strict=False):
        reader.accept_manifest(product, key, data)
    remaining = [reader for reader, _ in unread[len(contents) :]]
    list(io_map(lambda reader: reader.table_manifest(product), remaining))
    return bool(remaining)
