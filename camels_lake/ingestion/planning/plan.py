"""Deciding what each run needs, from file times and a header or two."""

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
from camels_lake.ingestion.reorder import reorder_scratch_needed
from camels_lake.ingestion.request import IngestRequest, SourceRun
from camels_lake.schema.fields import PARTICLE_TYPES
from camels_lake.schema.header import TableHeader
from camels_lake.schema.products import PRODUCTS, SNAPSHOT
from camels_lake.schema.suites import is_nbody
from camels_lake.sources.files import FileSet
from camels_lake.sources.parameter_tables import ParameterRow
from camels_lake.sources.products.snapshot import SourceSnapshot, read_snapshot
from camels_lake.sources.web.downloads import RemoteFileSet
from camels_lake.store.arrays.columns import SHARD_ROWS
from camels_lake.store.manifest import read_snapshot_manifest
from camels_lake.store.storage import Storage
from camels_lake.store.stored_products import (
    Run,
    RunContents,
    StoredProduct,
    data_folder_path,
    product_label,
)
from camels_lake.upkeep.report import Action, Outcome, Traffic

_FILES_PER_CATALOG = 14  # those of a Subfind catalog; the others take fewer
_FILES_PER_SNAPSHOT = 200
_HYDRO_SHARES, _NBODY_SHARES = (0.1, 0.025), (0.4, 0.1)  # of a snapshot: positions, and each field


@dataclass(frozen=True)
class Conversion:
    """One unit to convert."""

    run: Run
    product: str
    snapshot: int
    files: FileSet
    signature: str
    fields: frozenset[str] | None
    previous: StoredProduct | None
    timeline: Timeline  # for a product that spans the outputs
    redo: bool = False  # trust nothing of the previous attempt
    transient: bool = False  # as the request has it

    @property
    def label(self) -> str:
        return product_label(self.run.key, self.snapshot, self.product)

    @property
    def restores(self) -> bool:
        """Whether it brings back the data of a dropped unit, from the same files."""
        unit = self.previous
        return unit is not None and unit.dropped and unit.signature == self.signature

    def adopts(self, unit: StoredProduct | None) -> bool:
        """Whether it must commit its own version of a unit, which a job would otherwise drop."""
        return unit is not None and unit.transient and not unit.dropped and not self.transient

    def outcome(self, action: Action, traffic: Traffic = (0, 0, 0, 0)) -> Outcome:
        return Outcome(self.label, action, "", *traffic, self.product)

    def check_unchanged(self) -> None:
        if self.files.signature() != self.signature:
            raise UnfinishedError(
                f"{self.files.paths[0]}: the files changed while they were being read."
            )


@dataclass(frozen=True)
class RunState:
    """What is known of a run before its files are looked at."""

    source: SourceRun
    row: ParameterRow
    table: Path | None
    contents: RunContents | None

    def stored_products(self, product: str) -> dict[int, StoredProduct]:
        return self.contents.stored_products(product) if self.contents else {}


@dataclass
class RunPlan:
    conversions: list[tuple[Conversion, Outcome]] = field(
        default_factory=list
    )  # each with its estimate
    outcomes: list[Outcome] = field(default_factory=list)  # unchanged or failed
    notes: list[str] = field(default_factory=list)
    relabelled: Run | None = None
    scratch_sizes: list[int] = field(default_factory=list)  # the bytes that jobs hold there
    fields_seen: set[str] = field(default_factory=set)
    # The run and number of each snapshot and Subfind catalog found, whose members may be due.
    membership_boxes: set[tuple[tuple[str, str, str], int]] = field(default_factory=set)


def plan_run(situation: RunState, request: IngestRequest, storage: Storage) -> RunPlan:
    source, plan = situation.source, RunPlan()
    located, timeline = scan_run(source, situation.contents, request)
    run = _label_run(situation, located, request)
    stored = situation.contents.run if situation.contents else None
    if (
        stored
        and stored.table_named
        and not run.table_row
        and run.conflicting_parameter(run.cosmology, stored.cosmology)
    ):
        plan.notes.append(
            f"{source.label()} is now another simulation, so the table that was named for it no "
            "longer counts. Ingest again to take the source's, or name one with --parameters."
        )
    size = _expected_box_size(situation, located)
    for product, seen in located.items():
        plan.notes += seen.notes
        plan.membership_boxes |= {
            (run.key, n) for n in seen.usable if product in (SNAPSHOT, "subfind")
        }
        failures = [(item.number, item.error) for item in seen.unusable]
        units, spanning = situation.stored_products(product), PRODUCTS[product].whole_run
        for number, found in seen.usable.items():
            identity = run, product, number, found.files, found.signature
            times = timeline if spanning else Timeline(timeline.is_release_volume)
            job = Conversion(
                *identity, request.fields, units.get(number), times, transient=request.transient
            )
            try:
                check_table_matches_header(run, source.folders[0], situation.table, stored)
                check_same_box_size(run, found.files.paths[0], found.box_size, *size)
                restore = request.restore and job.restores
                if product == SNAPSHOT:
                    _plan_snapshot(plan, job, found, storage, restore)
                else:
                    _plan_packed_tables(plan, job, found, restore)
            except SourceError as error:
                failures.append((number, error))
        plan.outcomes += [
            Outcome.failure(source.label(number, product), error, product)
            for number, error in failures
        ]
    unchanged = any(outcome.action == "unchanged" for outcome in plan.outcomes)
    before = stored and (stored.table_row, stored.table_named)
    if unchanged and before and run.table_row and (run.table_row, run.table_named) != before:
        plan.relabelled = run
        plan.notes.append(f"{source.label()} takes new parameters from {situation.table}.")
    return plan


def _label_run(situation: RunState, located: dict[str, ScanResult], request: IngestRequest) -> Run:
    """A cosmology is that of the units that stay in the lake, or else of most of the new ones."""
    source, stored = situation.source, situation.contents and situation.contents.run

    def cosmology(products: list[str], kept: ParameterRow) -> ParameterRow:
        for product in products:
            found = located.get(product, ScanResult()).usable
            new = {number: item.sample for number, item in found.items() if item.sample}
            if kept and situation.stored_products(product).keys() - new.keys():
                return kept
            headers = (s if isinstance(s, TableHeader) else s.header for s in new.values())
            if votes := Counter(tuple(h.cosmology.items()) for h in headers if h.cosmology):
                return dict(votes.most_common(1)[0][0])
        return kept

    others = [product for product in PRODUCTS if product != SNAPSHOT]
    simulated = cosmology([SNAPSHOT], stored.cosmology if stored else {})
    stated = cosmology(others, stored.catalog_cosmology if stored else {})
    named = (
        situation.table in request.parameter_tables
        and situation.table not in source_table_paths(source)
    )
    return Run(*source.key, source.set, simulated, situation.row, stated, named)


def _expected_box_size(situation: RunState, located: dict[str, ScanResult]) -> tuple[float, str]:
    """That of the units that stay in the lake, or else of most new ones, and their product."""
    new: list[tuple[float, str]] = []
    for product in PRODUCTS:
        found = located.get(product, ScanResult()).usable
        for number, unit in situation.stored_products(product).items():
            if (
                unit.box_size
                and not unit.dropped
                and not (number in found and found[number].box_size)
            ):
                return unit.box_size, product
        new = new or [(item.box_size, product) for item in found.values() if item.box_size]
    return Counter(new).most_common(1)[0][0] if new else (0.0, "")


def _plan_packed_tables(plan: RunPlan, job: Conversion, found: SourceFiles, restore: bool) -> None:
    if found.sample is None and not restore:
        plan.outcomes.append(job.outcome("unchanged"))
    else:
        size = job.files.size()
        traffic = len(job.files.paths), size, _FILES_PER_CATALOG, size
        plan.scratch_sizes += [size] * isinstance(job.files, RemoteFileSet)
        plan.conversions.append((job, job.outcome("planned", traffic)))


def _plan_snapshot(
    plan: RunPlan, job: Conversion, found: SourceFiles, storage: Storage, restore: bool
) -> None:
    due = found.sample or restore or job.adopts(job.previous)
    held = {} if due else _stored_fields(job, storage, plan)
    if held is None:
        plan.outcomes.append(job.outcome("unchanged"))
        return
    if isinstance(job.files, RemoteFileSet):
        _plan_download(plan, job, found)
        return
    sample = found.sample or read_snapshot(found.files, job.fields, sample=True)
    assert isinstance(sample, SourceSnapshot)
    check_same_cosmology(job.run, found.files.paths[0], sample.header.cosmology)
    plan.fields_seen.update(name for table in sample.tables.values() for name in table.fields)
    plan.conversions.append((job, _estimate_snapshot(job, sample, held)))
    rows = dict(zip(PARTICLE_TYPES, sample.header.rows, strict=True))
    plan.scratch_sizes.append(
        max(reorder_scratch_needed(t, rows[kind]) for kind, t in sample.tables.items())
    )


def _plan_download(plan: RunPlan, job: Conversion, found: SourceFiles) -> None:
    """Whole files are fetched, and what the chosen fields take of them can only be guessed."""
    if isinstance(found.sample, TableHeader):
        check_same_cosmology(job.run, job.files.paths[0], found.sample.cosmology)
    size, share, files = job.files.size(), 1.0, _FILES_PER_SNAPSHOT
    if job.fields is not None:
        positions, each = _NBODY_SHARES if is_nbody(job.run.suite) else _HYDRO_SHARES
        share = min(1, positions + each * len(job.fields))
    traffic = len(job.files.paths), size, round(files * share), round(size * share)
    plan.conversions.append((job, job.outcome("planned", traffic)))
    plan.scratch_sizes.append(size + size // 4)  # no column is wider than that


def _stored_fields(job: Conversion, storage: Storage, plan: RunPlan) -> dict[str, list[str]] | None:
    """The fields that the lake has of each type, or None if it has all that is requested."""
    unit = job.previous
    assert unit is not None
    if unit.complete and job.fields is None:
        return None
    try:
        tables = read_snapshot_manifest(
            storage, data_folder_path(job.run, unit.snapshot, unit.attempt)
        ).tables
    except DamagedLakeError:
        return {}
    plan.fields_seen.update(name for table in tables.values() for name in table.source_fields)
    lacking = {name for t in tables.values() for name in t.source_fields if name not in t.columns}
    if lacking if job.fields is None else lacking & job.fields:
        return {} if unit.dropped else {kind: table.fields for kind, table in tables.items()}
    return None


def _estimate_snapshot(
    job: Conversion, sample: SourceSnapshot, have: dict[str, list[str]]
) -> Outcome:
    """Scales up the sampled pieces. The lake is about as large as a compressed source."""
    read = written = files = 0
    for kind, table in sample.tables.items():
        rows = sample.header.rows[PARTICLE_TYPES.index(kind)]
        new = [column for name, column in table.columns.items() if name not in have.get(kind, ())]
        stored = sum(column.stored_bytes * rows // column.rows for column in new)
        ordering = bool(new) and not have.get(kind)
        read += stored
        written += stored + ordering * rows
        arrays = len(new) + ordering * (2 if "Coordinates" in table.columns else 1)
        files += arrays * (1 + -(-rows // SHARD_ROWS)) + bool(new)
    return job.outcome("planned", (len(job.files.paths), read, files + 2, written))
