"""Deciding which conversions a run needs, from its files' sizes and times and a few headers."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from camels_lake.box.zoom_evidence import CATALOG_EVIDENCE
from camels_lake.errors import DamagedLakeError, SourceError, UnfinishedError
from camels_lake.ingestion.planning.run_parameters import (
    check_same_box_size,
    check_same_cosmology,
    check_table_matches_header,
    source_table_paths,
)
from camels_lake.ingestion.planning.scan import ScanResult, SourceFiles, scan_run
from camels_lake.ingestion.planning.timeline import Timeline
from camels_lake.ingestion.request import IngestRequest, SourceRun
from camels_lake.results.dependencies import BoxKey
from camels_lake.schema.column_choice import (
    ALL_COLUMNS,
    REQUIRED_PARTICLE_FIELDS,
    ColumnChoice,
    column_names,
)
from camels_lake.schema.fields import LENGTH_UNITS, PARTICLE_TYPES
from camels_lake.schema.halos import CATALOG_KINDS
from camels_lake.schema.products import (
    CMD_PRODUCTS,
    PRODUCTS,
    PRODUCTS_BY_COLUMN,
    SNAPSHOT,
    WHOLE_RUN_PRODUCTS,
)
from camels_lake.schema.suites import fixed_parameters, is_nbody
from camels_lake.sources.files import FileSet
from camels_lake.sources.parameter_tables import ParameterRow
from camels_lake.sources.products.cmd_arrays import chosen_paths
from camels_lake.sources.products.snapshot import SourceSnapshot, can_sample, read_snapshot
from camels_lake.sources.products.subfind import catalog_datasets
from camels_lake.sources.reorder import reorder_scratch_needed
from camels_lake.sources.web.datasets import estimate_datasets, estimate_product
from camels_lake.store.arrays.columns import SHARD_ROWS
from camels_lake.store.freed_columns import without_freed_columns
from camels_lake.store.log import ProductKey
from camels_lake.store.manifest import SnapshotManifest, TableManifest, read_any_manifest
from camels_lake.store.storage import Storage
from camels_lake.store.stored_products import (
    Run,
    RunContents,
    StoredProduct,
    data_folder_path,
    product_label,
)
from camels_lake.upkeep.report import NO_TRAFFIC, Action, Outcome, Traffic

# Typical numbers of files written, for estimates. Other tables take fewer than a Subfind catalog.
_FILES_PER_CATALOG = 14
_FILES_PER_SNAPSHOT = 200
# The fractions of a snapshot's bytes that its positions, and each further field, typically take.
_HYDRO_SHARES, _NBODY_SHARES = (0.1, 0.025), (0.4, 0.1)


@dataclass(frozen=True)
class Conversion:
    """One product of one run, at one output, to convert from its source files."""

    run: Run
    product: str
    snapshot: int
    files: FileSet
    signature: str  # of the files' names, sizes and times when they were planned
    fields: frozenset[str] | None  # the particle fields to ingest; None for all
    previous: StoredProduct | None
    timeline: Timeline  # the run's outputs, for a product that covers the whole run
    columns: frozenset[str] | None = None  # as in `IngestRequest`
    redo: bool = False  # convert everything anew, without trusting what is stored
    transient: bool = False  # the particles are fetched only on demand, so they may be freed again

    @property
    def key(self) -> ProductKey:
        """The run, product and snapshot number under which the commit log lists the product."""
        return self.run.key, self.product, self.snapshot

    @property
    def label(self) -> str:
        """The name of the product in reports and messages."""
        return product_label(self.run.key, self.snapshot, self.product)

    @property
    def restores(self) -> bool:
        """Whether the conversion brings back a dropped product from the same source files."""
        stored = self.previous
        return stored is not None and stored.dropped and stored.signature == self.signature

    @property
    def choice(self) -> ColumnChoice:
        """The columns that are asked for, whatever the lake stores already."""
        if self.columns is None or self.product not in PRODUCTS_BY_COLUMN:
            is_snapshot = self.product == SNAPSHOT
            return ColumnChoice.of_particle_fields(self.fields if is_snapshot else None)
        choice = ColumnChoice(self.columns)
        # The name of a volume of the release says whether its runs are zooms.
        if self.product == "subfind" and not self.run.has_release_numbers:
            return choice.adding(CATALOG_EVIDENCE)
        return choice

    @property
    def is_on_demand(self) -> bool:
        """Whether a query asks for these particle columns, which a size limit may then free."""
        return self.transient and self.columns is not None

    @property
    def can_extend(self) -> bool:
        """Whether the lake's columns are from these very files, and so need not be read again."""
        stored = self.previous
        if stored is None or stored.dropped or self.redo:
            return False
        return stored.signature == self.signature

    def previous_manifest(self, storage: Storage) -> SnapshotManifest | TableManifest | None:
        """Read the stored product's manifest. Return None if there is none, or it is damaged."""
        if self.previous is None:
            return None
        try:
            prefix = self.data_folder(self.previous.folder_id)
            return read_any_manifest(storage, prefix, self.product)
        except DamagedLakeError:
            return None

    def columns_to_read(self, previous: SnapshotManifest | TableManifest | None) -> ColumnChoice:
        """Return the columns to read from the source, given the `previous_manifest`.

        An extension reads only those that the lake lacks, and a fetch on demand leaves freed
        particles freed. Anything else reads those that the lake had too, which are all if its
        manifest is damaged. Reading them shows whether their results hold for files that changed.
        """
        stored, choice = self.previous, self.choice
        if stored is None:
            return choice
        if isinstance(previous, SnapshotManifest):
            if stored.signature != self.signature:
                choice = choice.adding(previous.known_columns)
            elif not (self.redo or self.transient):
                choice = choice.adding(previous.ingested_columns)
            if self.restores and not self.redo:
                return choice
        if previous and self.can_extend:
            return choice.skipping(previous.columns)
        if previous is None or stored.complete:
            return ALL_COLUMNS
        return choice.adding(previous.columns)

    def only_adopts(self, previous: SnapshotManifest | TableManifest | None) -> bool:
        """Return whether the lake has every chosen particle column, and need only keep them."""
        if not (isinstance(previous, SnapshotManifest) and self.can_extend):
            return False
        lacking = previous.chosen_columns(self.columns_to_read(previous))
        return self.adopts(self.previous) and not lacking

    def source_bytes(self, choice: ColumnChoice) -> int:
        """Return the size of the run's part of the files that contain the chosen columns."""
        files = self.files
        if self.product in CMD_PRODUCTS:
            files = replace(files, paths=chosen_paths(files, choice))
        return files.size()

    def data_folder(self, folder_id: str) -> str:
        """Return the path in the lake of the product's data folder with the given ID."""
        return data_folder_path(self.run, self.snapshot, folder_id, self.product)

    def adopts(self, stored: StoredProduct | None) -> bool:
        """Return whether a size limit may free some of `stored`, and this conversion is permanent.

        The conversion must then commit a version of its own, in which its columns are permanent.
        """
        if stored is None or stored.dropped or self.transient:
            return False
        return stored.transient or stored.added_bytes > 0

    def outcome(self, action: Action, traffic: Traffic = NO_TRAFFIC) -> Outcome:
        """Return an `Outcome` for this conversion, with the given action and traffic."""
        return Outcome(self.label, action, "", *traffic, self.product)

    def check_unchanged(self) -> None:
        """Raise `UnfinishedError` if the source files have changed since they were planned."""
        if self.files.signature() != self.signature:
            raise UnfinishedError(
                f"{self.files.paths[0]}: the files changed while they were being read."
            )


@dataclass(frozen=True)
class ConversionResult:
    """What a conversion wrote: the record to commit to the log, and what to report about it."""

    stored: StoredProduct
    action: Action
    traffic: Traffic
    notes: list[str]


@dataclass(frozen=True)
class RunState:
    """What is known about a run before its data files are scanned."""

    source: SourceRun
    row: ParameterRow  # its parameters; empty if no table has them, or the lake's are to stay
    table: Path | None  # the file that the row is from
    contents: RunContents | None  # what the lake stores of it

    @property
    def label(self) -> str:
        """The name of the run in reports and messages."""
        return self.source.label()

    def stored_products(self, product: str) -> dict[int, StoredProduct]:
        """Return the lake's records of one product of this run, by snapshot number."""
        return self.contents.stored_products(product) if self.contents else {}


@dataclass
class RunPlan:
    """What ingestion is to do for one run, and what it already has to report."""

    # Each conversion, with an estimate of its outcome.
    conversions: list[tuple[Conversion, Outcome]] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)  # unchanged or failed
    notes: list[str] = field(default_factory=list)
    relabelled: Run | None = None  # the run's new record, if unchanged data gets new parameters
    scratch_sizes: list[int] = field(default_factory=list)  # bytes, for each conversion with any
    fields_seen: set[str] = field(default_factory=set)  # the particle fields that the source has
    # The boxes with a snapshot or Subfind catalog in the source, which may need their membership.
    membership_boxes: set[BoxKey] = field(default_factory=set)


def plan_run(state: RunState, request: IngestRequest, storage: Storage) -> RunPlan:
    """Scan one run's source files, compare them with the lake, and return the run's `RunPlan`.

    Only headers and manifests are read. Files that cannot be used become failed outcomes.
    """
    source, plan = state.source, RunPlan()
    scans, timeline = scan_run(source, state.contents, request, storage)
    run = _label_run(state, scans, request)
    stored_run = state.contents.run if state.contents else None
    if stored_run and _loses_user_table(run, stored_run):
        plan.notes.append(
            f"{source.label()} is now another simulation, so the table that was named for it no "
            "longer counts. Ingest again to take the source's, or name one with --parameters."
        )
    expected_size, size_from = _expected_box_size(state, scans)
    for product, scan in scans.items():
        plan.notes += scan.notes
        if product in (SNAPSHOT, "subfind") and request.length_unit:
            plan.notes += _ignored_unit_notes(scan, request.length_unit)
        if product in (SNAPSHOT, "subfind"):
            plan.membership_boxes |= {(run.key, number) for number in scan.usable}
        failures = [(item.number, item.error) for item in scan.unusable]
        stored = state.stored_products(product)
        # Only a whole-run product needs the outputs' times, so no other takes them to a worker.
        outputs = timeline if product in WHOLE_RUN_PRODUCTS else Timeline(timeline.listed)
        for number, item in scan.usable.items():
            conversion = Conversion(
                run=run,
                product=product,
                snapshot=number,
                files=item.files,
                signature=item.signature,
                fields=request.fields,
                previous=stored.get(number),
                timeline=outputs,
                columns=request.columns_of(product),
                transient=request.transient,
            )
            try:
                check_table_matches_header(run, source.folders[0], state.table, stored_run)
                path = item.files.paths[0]
                check_same_box_size(run, path, item.box_size, expected_size, size_from)
                if product == SNAPSHOT:
                    _plan_snapshot(plan, conversion, item, storage, request.restore)
                else:
                    restore = request.restore and conversion.restores
                    _plan_packed_tables(plan, conversion, item, storage, restore)
            except SourceError as error:
                failures.append((number, error))
        plan.outcomes += [
            Outcome.failure(source.label(number, product), error, product)
            for number, error in failures
        ]
    has_unchanged = any(outcome.action == "unchanged" for outcome in plan.outcomes)
    if has_unchanged and stored_run and _has_new_parameters(run, stored_run):
        plan.relabelled = run
        origin = state.table or f"the description of the {source.set} set"
        plan.notes.append(f"{source.label()} takes new parameters from {origin}.")
    return plan


def _ignored_unit_notes(scan: ScanResult, unit: str) -> list[str]:
    """Return a list with one note if a new header states another unit of length than the user."""
    for item in scan.usable.values():
        if not (item.header and item.box_size):
            continue
        ratio = item.header.unit_ratios[0]
        if not math.isclose(ratio, LENGTH_UNITS[unit]):
            return [
                f"{item.files.paths[0]} states its own unit of length, {ratio:g} kpc/h, which is "
                f"used instead of --length-unit {unit}. If it is wrong, correct the header."
            ]
    return []


def _loses_user_table(run: Run, stored_run: Run) -> bool:
    """Return whether new snapshots of another cosmology void the row from the user's table."""
    if not stored_run.table_named or run.table_row:
        return False
    return run.conflicting_parameter(run.cosmology, stored_run.cosmology) is not None


def _has_new_parameters(run: Run, stored_run: Run) -> bool:
    """Return whether a run's table row, or who named its table, differs from what is stored.

    A value that its set fixes, and that the stored run lacks, counts too.
    """
    if run.fixed.keys() - stored_run.parameters.keys():
        return True
    if not run.table_row:
        return False
    return (run.table_row, run.table_named) != (stored_run.table_row, stored_run.table_named)


def _label_run(state: RunState, scans: dict[str, ScanResult], request: IngestRequest) -> Run:
    """Return the log's record of a run, with its parameters and cosmology.

    The snapshots and the other products each give a cosmology of their own. It is that of the
    stored products that are not being replaced or, if there are none, the one that most of the new
    headers state.
    """
    source, stored_run = state.source, state.contents and state.contents.run

    def choose_cosmology(products: list[str], stored_cosmology: ParameterRow) -> ParameterRow:
        """Return the cosmology from the first of the products that gives one.

        A product with stored outputs that are not being replaced gives `stored_cosmology`, which is
        also the fallback. Any other gives the most common one in its new headers.
        """
        for product in products:
            usable = scans.get(product, ScanResult()).usable
            new = {number: item.header for number, item in usable.items() if item.header}
            if stored_cosmology and state.stored_products(product).keys() - new.keys():
                return stored_cosmology
            if votes := Counter(tuple(h.cosmology.items()) for h in new.values() if h.cosmology):
                return dict(votes.most_common(1)[0][0])
        return stored_cosmology

    others = [product for product in PRODUCTS if product != SNAPSHOT]
    of_snapshots = choose_cosmology([SNAPSHOT], stored_run.cosmology if stored_run else {})
    of_catalogs = choose_cosmology(others, stored_run.catalog_cosmology if stored_run else {})
    is_user_table = (
        state.table in request.parameter_tables
        and state.table not in source_table_paths(source, request.filesystem)
    )
    return Run(
        *source.key,
        source.set,
        cosmology=of_snapshots,
        table_row=state.row,
        catalog_cosmology=of_catalogs,
        table_named=is_user_table,
        fixed=fixed_parameters(source.suite, source.volume, source.set),
        renumbered=source.renumbered,
    )


def _expected_box_size(state: RunState, scans: dict[str, ScanResult]) -> tuple[float, str]:
    """Return the box size in comoving Mpc/h that a run must have, and the product that gave it.

    It is that of a stored product that is not being replaced, or else the most common one among the
    new files of the first product that states any. If nothing does, the result is `(0.0, "")`.
    """
    new: list[tuple[float, str]] = []
    for product in PRODUCTS:
        usable = scans.get(product, ScanResult()).usable
        for number, stored in state.stored_products(product).items():
            is_replaced = number in usable and usable[number].box_size
            if stored.box_size and not stored.dropped and not is_replaced:
                return stored.box_size, product
        new = new or [(item.box_size, product) for item in usable.values() if item.box_size]
    return Counter(new).most_common(1)[0][0] if new else (0.0, "")


def _plan_packed_tables(
    plan: RunPlan,
    conversion: Conversion,
    source_files: SourceFiles,
    storage: Storage,
    restore: bool,
) -> None:
    """Add a product other than a snapshot to the plan, as a conversion or as unchanged.

    It is unchanged if the lake has already converted the chosen columns of these files, unless
    `restore` is set. The size of a download is added to `plan.scratch_sizes`.
    """
    stored = conversion.previous
    previous = conversion.previous_manifest(storage) if stored and not stored.complete else None
    if source_files.header is None and not restore and not _lacks_columns(conversion, previous):
        plan.outcomes.append(conversion.outcome("unchanged"))
    else:
        choice = conversion.columns_to_read(previous)
        size = conversion.source_bytes(choice)
        chosen_bytes = (
            round(size * _catalog_share(choice)) if conversion.product == "subfind" else size
        )
        read, files = chosen_bytes, conversion.files
        if files.is_downloaded:
            read = size
            if conversion.product == "subfind" and choice != ALL_COLUMNS:
                stored_bytes, fetch = estimate_datasets(files, catalog_datasets(files, choice))
                read = fetch.bytes
                chosen_bytes = chosen_bytes if stored_bytes is None else stored_bytes
            plan.scratch_sizes.append(read)
        traffic = Traffic(len(files.paths), read, _FILES_PER_CATALOG, chosen_bytes)
        plan.conversions.append((conversion, conversion.outcome("planned", traffic)))


def _lacks_columns(
    conversion: Conversion, previous: SnapshotManifest | TableManifest | None
) -> bool:
    """Return whether stored tables lack a chosen column, or may since their manifest is damaged."""
    if conversion.previous and conversion.previous.complete:
        return False
    if not isinstance(previous, TableManifest):
        return True
    choice, tables = conversion.choice.skipping(previous.columns), previous.source_fields
    return any(choice.reads(table, name) for table, names in tables.items() for name in names)


def _catalog_share(choice: ColumnChoice) -> float:
    """Return a guess at the fraction of a Subfind catalog's bytes that the chosen columns take."""
    tables = {
        kind.tables[0]: kind.fields for kind in CATALOG_KINDS.values() if kind.product == "subfind"
    }
    columns = [
        (table, name, spec.width) for table in tables for name, spec in tables[table].items()
    ]
    chosen = sum(width for table, name, width in columns if choice.reads(table, name))
    return 1.0 if choice.reads("IDs", "ID") else chosen / sum(width for *_, width in columns)


def _plan_snapshot(
    plan: RunPlan,
    conversion: Conversion,
    source_files: SourceFiles,
    storage: Storage,
    restore: bool,
) -> None:
    """Add a snapshot to the plan, as a conversion with its estimate or as unchanged.

    It is converted if its files are new, or requested fields are missing or transient. Fields that
    were dropped or freed are missing only if `restore` is set.
    The plan's `scratch_sizes` and `fields_seen` are extended too. Raises
    `SourceError` if the snapshot's cosmology is not the run's.
    """
    must_convert = source_files.header or (restore and conversion.restores)
    stored_fields = {} if must_convert else _stored_fields(conversion, storage, plan, restore)
    if stored_fields is None:
        plan.outcomes.append(conversion.outcome("unchanged"))
        return
    adopts = conversion.adopts(conversion.previous)
    if adopts and conversion.only_adopts(conversion.previous_manifest(storage)):
        plan.conversions.append((conversion, conversion.outcome("planned")))
        return
    if source_files.header:
        path = conversion.files.paths[0]
        check_same_cosmology(conversion.run, path, source_files.header.cosmology)
    files, choice = conversion.files, conversion.choice
    if files.is_downloaded:
        choice = conversion.columns_to_read(conversion.previous_manifest(storage))
        if choice == ALL_COLUMNS or not can_sample(files, choice):
            _plan_whole_download(plan, conversion, choice)
            return
    sample = read_snapshot(files, choice.skipping(column_names(stored_fields)), sample=True)
    for table in sample.tables.values():
        plan.fields_seen |= sample.code.served_names(table.fields)
    traffic, downloaded = _estimate_snapshot(conversion, sample, stored_fields), 0
    if files.is_downloaded:
        downloaded = estimate_product(files, traffic.bytes_read).bytes
        traffic = traffic._replace(bytes_read=downloaded)
    plan.conversions.append((conversion, conversion.outcome("planned", traffic)))
    rows = dict(zip(PARTICLE_TYPES, sample.header.rows, strict=True))
    sizes = (reorder_scratch_needed(table, rows[name]) for name, table in sample.tables.items())
    plan.scratch_sizes.append(downloaded + max(sizes, default=0))


def _plan_whole_download(plan: RunPlan, conversion: Conversion, choice: ColumnChoice) -> None:
    """Add a remote snapshot whose files come whole to the plan, with a rough estimate.

    The share of them that the chosen columns take is a guess. The scratch space for the download is
    added to `plan.scratch_sizes`.
    """
    size, share, files = conversion.files.size(), 1.0, _FILES_PER_SNAPSHOT
    if choice.columns is not None and not any(name.endswith("/") for name in choice.columns):
        fields = choice.particle_fields | {name.rpartition("/")[2] for name in choice.columns}
        further = fields.difference(REQUIRED_PARTICLE_FIELDS)
        positions, per_field = _NBODY_SHARES if is_nbody(conversion.run.suite) else _HYDRO_SHARES
        share = min(1, positions + per_field * len(further)) if fields else 0
    traffic = Traffic(len(conversion.files.paths), size, round(files * share), round(size * share))
    plan.conversions.append((conversion, conversion.outcome("planned", traffic)))
    # Sorting needs space for one column, and none is more than a quarter of the download.
    plan.scratch_sizes.append(size + size // 4)


def _stored_fields(
    conversion: Conversion, storage: Storage, plan: RunPlan, restore: bool
) -> dict[str, list[str]] | None:
    """Return the stored fields of each particle type, or None if there is nothing to convert.

    The result is empty if nothing stored can be reused. The source's fields, as the manifest lists
    them, are added to `plan.fields_seen`.
    """
    stored = conversion.previous
    assert stored is not None
    adopts = conversion.adopts(stored)
    if stored.complete and conversion.fields is None and not adopts:
        return None
    manifest = conversion.previous_manifest(storage)
    if not isinstance(manifest, SnapshotManifest):
        return {}
    tables, code = manifest.tables, manifest.code
    for table in tables.values():
        plan.fields_seen |= code.served_names(table.source_fields)
    done = manifest.columns if restore else manifest.known_columns
    if adopts:
        done = done.difference(manifest.transient_arrays)
    if manifest.chosen_columns(conversion.choice) <= done and not (adopts and stored.transient):
        return None
    if stored.dropped:
        return {}
    return {name: table.fields for name, table in without_freed_columns(manifest).tables.items()}


def _estimate_snapshot(
    conversion: Conversion, sample: SourceSnapshot, stored_fields: dict[str, list[str]]
) -> Traffic:
    """Return the traffic of converting a snapshot's missing fields.

    The sizes of the sampled files are scaled up to all rows. The lake is taken to be as large as
    the source, which is about right if that is compressed.
    """
    read = written = files = 0
    for particle_type, table in sample.tables.items():
        rows = sample.header.rows[PARTICLE_TYPES.index(particle_type)]
        new = table.columns.values()
        source_bytes = sum(column.stored_bytes * rows // column.rows for column in new)
        needs_sorting = bool(new) and not stored_fields.get(particle_type)
        read += source_bytes
        written += source_bytes
        arrays = len(new)
        if needs_sorting:  # which adds the source's row numbers and, with positions, cell offsets
            written += rows
            arrays += 2 if "Coordinates" in table.columns else 1
        if new:  # each array has its shards and a zarr.json, and so has their group
            files += arrays * (1 + math.ceil(rows / SHARD_ROWS)) + 1
    files += 2  # the manifest, and the zarr.json of the snapshot's own group
    return Traffic(len(conversion.files.paths), read, files, written)
