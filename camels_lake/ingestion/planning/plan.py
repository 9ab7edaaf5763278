"""Deciding which conversions a run needs, from its files' sizes and times and a few headers."""

import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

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
from camels_lake.schema.fields import LENGTH_UNITS, PARTICLE_TYPES
from camels_lake.schema.products import PRODUCTS, SNAPSHOT, WHOLE_RUN_PRODUCTS
from camels_lake.schema.suites import fixed_parameters, is_nbody
from camels_lake.sources.files import FileSet
from camels_lake.sources.parameter_tables import ParameterRow
from camels_lake.sources.products.snapshot import SourceSnapshot, read_snapshot
from camels_lake.sources.reorder import reorder_scratch_needed
from camels_lake.store.arrays.columns import SHARD_ROWS
from camels_lake.store.log import ProductKey
from camels_lake.store.manifest import read_snapshot_manifest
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
    transient: bool = False  # the particles are to be dropped once their statistics are computed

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

    def data_folder(self, folder_id: str) -> str:
        """Return the path in the lake of the product's data folder with the given ID."""
        return data_folder_path(self.run, self.snapshot, folder_id, self.product)

    def adopts(self, stored: StoredProduct | None) -> bool:
        """Return whether `stored` is transient and undropped, and this conversion is permanent.

        The conversion must then commit a version of its own, or the job that ingested `stored`
        would drop the data.
        """
        return stored is not None and stored.transient and not stored.dropped and not self.transient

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
                columns=request.columns,
                transient=request.transient,
            )
            try:
                check_table_matches_header(run, source.folders[0], state.table, stored_run)
                path = item.files.paths[0]
                check_same_box_size(run, path, item.box_size, expected_size, size_from)
                restore = request.restore and conversion.restores
                if product == SNAPSHOT:
                    _plan_snapshot(plan, conversion, item, storage, restore)
                else:
                    _plan_packed_tables(plan, conversion, item, restore)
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
    plan: RunPlan, conversion: Conversion, source_files: SourceFiles, restore: bool
) -> None:
    """Add a product other than a snapshot to the plan, as a conversion or as unchanged.

    It is unchanged if the lake has already converted these files, unless `restore` is set. The size
    of a download is added to `plan.scratch_sizes`.
    """
    if source_files.header is None and not restore:
        plan.outcomes.append(conversion.outcome("unchanged"))
    else:
        size = conversion.files.size()
        traffic = Traffic(len(conversion.files.paths), size, _FILES_PER_CATALOG, size)
        if conversion.files.is_downloaded:
            plan.scratch_sizes.append(size)
        plan.conversions.append((conversion, conversion.outcome("planned", traffic)))


def _plan_snapshot(
    plan: RunPlan,
    conversion: Conversion,
    source_files: SourceFiles,
    storage: Storage,
    restore: bool,
) -> None:
    """Add a snapshot to the plan, as a conversion with its estimate or as unchanged.

    It is converted if its files are new, requested fields are missing, `restore` is set, or it must
    replace a transient copy. The plan's `scratch_sizes` and `fields_seen` are extended too. Raises
    `SourceError` if the snapshot's cosmology is not the run's.
    """
    must_convert = source_files.header or restore or conversion.adopts(conversion.previous)
    stored_fields = {} if must_convert else _stored_fields(conversion, storage, plan)
    if stored_fields is None:
        plan.outcomes.append(conversion.outcome("unchanged"))
        return
    if source_files.header:
        path = conversion.files.paths[0]
        check_same_cosmology(conversion.run, path, source_files.header.cosmology)
    if conversion.files.is_downloaded:
        _plan_download(plan, conversion)
        return
    sample = read_snapshot(conversion.files, conversion.fields, sample=True)
    for table in sample.tables.values():
        plan.fields_seen |= sample.code.served_names(table.fields)
    plan.conversions.append((conversion, _estimate_snapshot(conversion, sample, stored_fields)))
    rows = dict(zip(PARTICLE_TYPES, sample.header.rows, strict=True))
    sizes = (reorder_scratch_needed(table, rows[name]) for name, table in sample.tables.items())
    plan.scratch_sizes.append(max(sizes))


def _plan_download(plan: RunPlan, conversion: Conversion) -> None:
    """Add a snapshot on a web server to the plan, with a rough estimate.

    Whole files are downloaded, and the share of them that the chosen fields take is a guess. The
    scratch space for the download is added to `plan.scratch_sizes`.
    """
    size, share, files = conversion.files.size(), 1.0, _FILES_PER_SNAPSHOT
    if conversion.fields is not None:
        positions, per_field = _NBODY_SHARES if is_nbody(conversion.run.suite) else _HYDRO_SHARES
        share = min(1, positions + per_field * len(conversion.fields))
    traffic = Traffic(len(conversion.files.paths), size, round(files * share), round(size * share))
    plan.conversions.append((conversion, conversion.outcome("planned", traffic)))
    # Sorting needs space for one column, and none is more than a quarter of the download.
    plan.scratch_sizes.append(size + size // 4)


def _stored_fields(
    conversion: Conversion, storage: Storage, plan: RunPlan
) -> dict[str, list[str]] | None:
    """Return the stored fields of each particle type, or None if no requested field is missing.

    The result is empty if nothing stored can be reused. The source's fields, as the manifest lists
    them, are added to `plan.fields_seen`.
    """
    stored = conversion.previous
    assert stored is not None
    if stored.complete and conversion.fields is None:
        return None
    try:
        manifest = read_snapshot_manifest(storage, conversion.data_folder(stored.folder_id))
    except DamagedLakeError:
        return {}
    tables, code = manifest.tables, manifest.code
    missing: set[str] = set()
    for table in tables.values():
        plan.fields_seen |= code.served_names(table.source_fields)
        wanted = table.source_fields if conversion.fields is None else conversion.fields
        missing |= code.fields_serving(wanted, table.source_fields) - table.columns.keys()
    if not missing:
        return None
    if stored.dropped:
        return {}
    return {particle_type: table.fields for particle_type, table in tables.items()}


def _estimate_snapshot(
    conversion: Conversion, sample: SourceSnapshot, stored_fields: dict[str, list[str]]
) -> Outcome:
    """Return a planned `Outcome` with the traffic of converting a snapshot's missing fields.

    The sizes of the sampled files are scaled up to all rows. The lake is taken to be as large as
    the source, which is about right if that is compressed.
    """
    read = written = files = 0
    for particle_type, table in sample.tables.items():
        rows = sample.header.rows[PARTICLE_TYPES.index(particle_type)]
        new = [
            column
            for name, column in table.columns.items()
            if name not in stored_fields.get(particle_type, ())
        ]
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
    return conversion.outcome("planned", Traffic(len(conversion.files.paths), read, files, written))
