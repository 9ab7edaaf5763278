"""`verify`: every checksum of a lake and, given the source, every value."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from camels_lake.errors import (
    IngestError,
    LakeError,
    MissingDataError,
    SourceError,
    UsageError,
    message_of,
)
from camels_lake.execution.tasks import run_each
from camels_lake.ingestion.conversion.packed_tables import table_differences, table_memory_needed
from camels_lake.ingestion.membership import repair_membership
from camels_lake.ingestion.planning.plan import Conversion
from camels_lake.ingestion.planning.scan import UnusableFiles, scan_run
from camels_lake.ingestion.publish import convert_and_commit, scratch_folder
from camels_lake.ingestion.readers import READERS
from camels_lake.ingestion.reorder import reorder_memory_needed
from camels_lake.ingestion.request import IngestRequest, SourceRun, make_request, requested_runs
from camels_lake.runtime.memory import memory
from camels_lake.schema.choices import NameChoice, NumberChoice
from camels_lake.schema.products import MEMBERS
from camels_lake.sources.products.snapshot import read_snapshot
from camels_lake.store.arrays.columns import ColumnReader
from camels_lake.store.log import CommitLog, RunKey
from camels_lake.store.manifest import SnapshotManifest, TableManifest, read_any_manifest
from camels_lake.store.records import digest
from camels_lake.store.storage import Location, Storage, open_for_writing, open_storage
from camels_lake.store.stored_products import (
    Run,
    RunContents,
    StoredProduct,
    data_folder_of,
    data_folder_path,
    product_label,
)
from camels_lake.store.tables.table_reader import PackedTableReader
from camels_lake.upkeep.compare import snapshot_differences
from camels_lake.upkeep.kept_results import verify_kept_results
from camels_lake.upkeep.report import Action, Outcome, Report
from camels_lake.upkeep.stored_products import select_stored_products

_ProductAndOutput = tuple[str, int | None]  # a product and a snapshot number


@dataclass(frozen=True)
class _ProductCheck:
    run: Run
    product: str
    unit: StoredProduct
    source: Conversion | UnusableFiles | None  # what would convert it again

    @property
    def label(self) -> str:
        return product_label(self.run.key, self.unit.snapshot, self.product)


def verify(
    lake: Location,
    source: Location | None = None,
    *,
    suite: NameChoice = None,
    volume: NameChoice = None,
    set: NameChoice = None,
    run: NameChoice = None,
    snapshot: NumberChoice = None,
    z: NumberChoice = None,
    products: str | Iterable[str] | None = None,
    repair: bool = False,
    scratch: Location | None = None,
    progress: bool = True,
) -> Report:
    """Read every byte of the chosen units and check it against its checksum.

    The results that their boxes keep are checked too.

    Given the `source`, also compare every value with it, bit for bit; `repair` then converts again
    the units that fail. Raises `IngestError`, with the report, if any failure remains.
    """
    if repair and source is None:
        raise UsageError("Repairing needs the source.")
    log, report = CommitLog.open((open_for_writing if repair else open_storage)(lake)), Report()
    request = make_request(source or ".", suite, volume, set, run, snapshot, z, products=products)
    report.outcomes += [Outcome("The log", "failed", problem) for problem in log.find_problems()]
    checks = list(_plan_checks(log, request, [] if source is None else requested_runs(request)[0]))
    if not checks:
        raise MissingDataError(f"{log.storage.location} has nothing in this selection.")
    sourced = [check.source is not None for check in checks if check.product != MEMBERS]
    if source is not None and not all(sourced):
        if not any(sourced):
            raise SourceError(f"None of the chosen units is under {request.source}.")
        alone = sourced.count(False)
        report.notes.append(f"{alone:,} units are not in the source: only checksums were checked.")
    folder = scratch_folder(log.storage, scratch, writing=repair)
    work = functools.partial(_find_problems, storage=log.storage, scratch=folder)
    redo, remake = [], []
    for check, problems in run_each(
        work,
        checks,
        name="verify-unit",
        label="Verifying",
        progress=progress,
        at_once=request.max_connections,
    ):
        if isinstance(problems, Exception):
            problems = [message_of(problems)]
        if problems and _was_superseded(check, log):
            report.notes.append(f"{check.label} changed while it was verified. Verify it again.")
        elif problems and repair and isinstance(check.source, Conversion):
            redo.append(check.source)
        elif problems and repair and check.product == MEMBERS:
            remake.append((check.run.key, check.unit.snapshot))
        else:
            action: Action = "failed" if problems else "verified"
            report.outcomes.append(
                Outcome(check.label, action, " ".join(problems), product=check.product)
            )
    if redo:
        convert_and_commit(redo, log, folder, report, progress)
    if repair:
        places = {(check.run.key, check.unit.snapshot) for check in checks}
        repair_membership(log, places, remake, report, progress)
    verify_kept_results(log, [(c.run.key, c.product, c.unit.snapshot) for c in checks], report)
    if report.failed:
        raise IngestError(repr(report), report)
    return report


def _was_superseded(check: _ProductCheck, log: CommitLog) -> bool:
    """Its files may then have been removed, which is no damage."""
    with suppress(LakeError):
        log.catch_up()
    unit = log.stored_product(check.run.key, check.product, check.unit.snapshot)
    return unit is not None and unit.version != check.unit.version


def _plan_checks(
    log: CommitLog, request: IngestRequest, sources: list[SourceRun]
) -> Iterator[_ProductCheck]:
    by_key = {source.key: source for source in sources}
    by_run: dict[RunKey, dict[_ProductAndOutput, StoredProduct]] = defaultdict(dict)
    for (run, product, number), unit in select_stored_products(log, request).items():
        by_run[run][product, number] = unit
    for run, units in by_run.items():
        held = log.run_contents(run)
        found = _find_in_source(by_key[run], held, units, request) if run in by_key else {}
        yield from (
            _ProductCheck(held.run, key[0], unit, found.get(key)) for key, unit in units.items()
        )


def _find_in_source(
    run: SourceRun,
    held: RunContents,
    units: dict[_ProductAndOutput, StoredProduct],
    request: IngestRequest,
) -> dict[_ProductAndOutput, Conversion | UnusableFiles]:
    try:
        located, timeline = scan_run(run, held, request)
    except SourceError as error:
        return {key: UnusableFiles(key[1], None, error) for key in units if key[0] != MEMBERS}
    found: dict[_ProductAndOutput, Conversion | UnusableFiles] = {}
    for product, seen in located.items():
        found |= {(product, item.number): item for item in seen.unusable}
        for number, item in seen.usable.items():
            identity = held.run, product, number, item.files, item.signature, frozenset[str]()
            found[product, number] = Conversion(
                *identity, units.get((product, number)), timeline, True
            )
    return found


def _find_problems(check: _ProductCheck, storage: Storage, scratch: Path) -> list[str]:
    prefix = data_folder_path(check.run, check.unit.snapshot, check.unit.attempt, check.product)
    manifest = read_any_manifest(storage, prefix, check.product)
    if check.unit.dropped:
        return []
    problems = list(find_damage(storage, manifest))
    if isinstance(check.source, UnusableFiles):
        problems.append(str(check.source.error))
    elif check.source and not problems:
        with check.source.files.on_disk(scratch) as files:
            found = _source_differences(
                replace(check.source, files=files), storage, manifest, scratch
            )
        problems += [f"{check.source.files.paths[0]}: {difference}." for difference in found]
    return problems


def _source_differences(
    job: Conversion, storage: Storage, manifest: SnapshotManifest | TableManifest, scratch: Path
) -> list[str]:
    if isinstance(manifest, TableManifest):
        with memory.reserve(table_memory_needed(job), f"Verifying {job.label}"):
            return list(table_differences(manifest, READERS[job.product].read(job.files)))
    source = read_snapshot(job.files, manifest.fields)
    with memory.reserve(
        max(map(reorder_memory_needed, source.tables.values())), f"Verifying {job.label}"
    ):
        return list(snapshot_differences(storage, manifest, source, scratch))


def find_damage(storage: Storage, manifest: SnapshotManifest | TableManifest) -> Iterator[str]:
    stored = storage.map_requests(storage.read, manifest.zarr_metadata)
    for (path, expected), data in zip(manifest.zarr_metadata.items(), stored, strict=True):
        if digest(data or b"") != expected:
            yield f"{storage.location}/{path} is missing or changed."
    if isinstance(manifest, SnapshotManifest):
        checks = [ColumnReader(storage, column).check for column in manifest.arrays]
    else:
        checks = [PackedTableReader(storage, sheet).check for sheet in manifest.sheets.values()]
    for check in checks:
        try:
            check()
        except LakeError as error:
            yield str(error)
    # Our reader would not mind, but other Zarr libraries look for the index at the file's end.
    listed = manifest.shard_sizes
    for folder in set(map(data_folder_of, listed)):
        for key, size, _ in storage.entries(folder):
            if size > listed.get(key, size):
                yield f"Shard {storage.location}/{key} is longer than its {listed[key]} bytes."
