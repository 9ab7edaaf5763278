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
from camels_lake.ingestion.compare import differences
from camels_lake.ingestion.held import held_units
from camels_lake.ingestion.kept_results import verify_results
from camels_lake.ingestion.locate import Unusable, locate
from camels_lake.ingestion.members import repair_members
from camels_lake.ingestion.plan import Job
from camels_lake.ingestion.publish import publish, scratch_folder
from camels_lake.ingestion.readers import READERS
from camels_lake.ingestion.reorder import memory_needed
from camels_lake.ingestion.report import Action, Outcome, Report
from camels_lake.ingestion.request import (
    Request,
    SourceRun,
    request_for,
    requested_runs,
)
from camels_lake.ingestion.sheets import memory_for, sheet_differences
from camels_lake.resources import memory
from camels_lake.schema.choices import Choice, Names
from camels_lake.schema.products import MEMBERS
from camels_lake.sources.snapshot import read_snapshot
from camels_lake.store.columns import ColumnReader
from camels_lake.store.log import Log, RunKey
from camels_lake.store.manifest import Manifest, SheetManifest, read_any_manifest
from camels_lake.store.records import digest
from camels_lake.store.sheets import SheetReader
from camels_lake.store.storage import Location, Storage, open_for_writing, open_storage
from camels_lake.store.units import Holdings, Run, Unit, prefix_of, unit_label, unit_prefix

_Key = tuple[str, int | None]  # a product and a snapshot number


@dataclass(frozen=True)
class _Check:
    run: Run
    product: str
    unit: Unit
    source: Job | Unusable | None  # what would convert it again

    @property
    def label(self) -> str:
        return unit_label(self.run.key, self.unit.snapshot, self.product)


def verify(
    lake: Location,
    source: Location | None = None,
    *,
    suite: Names = None,
    volume: Names = None,
    set: Names = None,
    run: Names = None,
    snapshot: Choice = None,
    z: Choice = None,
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
    log, report = Log.open((open_for_writing if repair else open_storage)(lake)), Report()
    request = request_for(source or ".", suite, volume, set, run, snapshot, z, products=products)
    report.outcomes += [Outcome("The log", "failed", problem) for problem in log.problems()]
    checks = list(_checks(log, request, [] if source is None else requested_runs(request)[0]))
    if not checks:
        raise MissingDataError(f"{log.storage.location} has nothing in this selection.")
    sourced = [check.source is not None for check in checks if check.product != MEMBERS]
    if source is not None and not all(sourced):
        if not any(sourced):
            raise SourceError(f"None of the chosen units is under {request.source}.")
        alone = sourced.count(False)
        report.notes.append(f"{alone:,} units are not in the source: only checksums were checked.")
    folder = scratch_folder(log.storage, scratch, writing=repair)
    work = functools.partial(_problems, storage=log.storage, scratch=folder)
    redo, remake = [], []
    for check, problems in run_each(
        work,
        checks,
        name="verify-unit",
        describe="Verifying",
        progress=progress,
        at_once=request.at_once,
    ):
        if isinstance(problems, Exception):
            problems = [message_of(problems)]
        if problems and _was_superseded(check, log):
            report.notes.append(f"{check.label} changed while it was verified. Verify it again.")
        elif problems and repair and isinstance(check.source, Job):
            redo.append(check.source)
        elif problems and repair and check.product == MEMBERS:
            remake.append((check.run.key, check.unit.snapshot))
        else:
            action: Action = "failed" if problems else "verified"
            report.outcomes.append(
                Outcome(check.label, action, " ".join(problems), product=check.product)
            )
    if redo:
        publish(redo, log, folder, report, progress)
    if repair:
        places = {(check.run.key, check.unit.snapshot) for check in checks}
        repair_members(log, places, remake, report, progress)
    verify_results(log, [(c.run.key, c.product, c.unit.snapshot) for c in checks], report)
    if report.failed:
        raise IngestError(repr(report), report)
    return report


def _was_superseded(check: _Check, log: Log) -> bool:
    """Its files may then have been removed, which is no damage."""
    with suppress(LakeError):
        log.catch_up()
    unit = log.unit(check.run.key, check.product, check.unit.snapshot)
    return unit is not None and unit.version != check.unit.version


def _checks(log: Log, request: Request, sources: list[SourceRun]) -> Iterator[_Check]:
    by_key = {source.key: source for source in sources}
    by_run: dict[RunKey, dict[_Key, Unit]] = defaultdict(dict)
    for (run, product, number), unit in held_units(log, request).items():
        by_run[run][product, number] = unit
    for run, units in by_run.items():
        held = log.holdings(run)
        found = _in_source(by_key[run], held, units, request) if run in by_key else {}
        yield from (_Check(held.run, key[0], unit, found.get(key)) for key, unit in units.items())


def _in_source(
    run: SourceRun, held: Holdings, units: dict[_Key, Unit], request: Request
) -> dict[_Key, Job | Unusable]:
    try:
        located, timeline = locate(run, held, request)
    except SourceError as error:
        return {key: Unusable(key[1], None, error) for key in units if key[0] != MEMBERS}
    found: dict[_Key, Job | Unusable] = {}
    for product, seen in located.items():
        found |= {(product, item.number): item for item in seen.unusable}
        for number, item in seen.found.items():
            identity = held.run, product, number, item.files, item.signature, frozenset[str]()
            found[product, number] = Job(*identity, units.get((product, number)), timeline, True)
    return found


def _problems(check: _Check, storage: Storage, scratch: Path) -> list[str]:
    prefix = unit_prefix(check.run, check.unit.snapshot, check.unit.attempt, check.product)
    manifest = read_any_manifest(storage, prefix, check.product)
    if check.unit.dropped:
        return []
    problems = list(_damage(storage, manifest))
    if isinstance(check.source, Unusable):
        problems.append(str(check.source.error))
    elif check.source and not problems:
        with check.source.files.on_disk(scratch) as files:
            found = _differences(replace(check.source, files=files), storage, manifest, scratch)
        problems += [f"{check.source.files.paths[0]}: {difference}." for difference in found]
    return problems


def _differences(
    job: Job, storage: Storage, manifest: Manifest | SheetManifest, scratch: Path
) -> list[str]:
    if isinstance(manifest, SheetManifest):
        with memory.reserve(memory_for(job), f"Verifying {job.label}"):
            return list(sheet_differences(manifest, READERS[job.product].read(job.files)))
    source = read_snapshot(job.files, manifest.fields)
    with memory.reserve(max(map(memory_needed, source.tables.values())), f"Verifying {job.label}"):
        return list(differences(storage, manifest, source, scratch))


def _damage(storage: Storage, manifest: Manifest | SheetManifest) -> Iterator[str]:
    stored = storage.each(storage.read, manifest.zarr_metadata)
    for (path, expected), data in zip(manifest.zarr_metadata.items(), stored, strict=True):
        if digest(data or b"") != expected:
            yield f"{storage.location}/{path} is missing or changed."
    if isinstance(manifest, Manifest):
        checks = [ColumnReader(storage, column).check for column in manifest.arrays]
    else:
        checks = [SheetReader(storage, sheet).check for sheet in manifest.sheets.values()]
    for check in checks:
        try:
            check()
        except LakeError as error:
            yield str(error)
    # Our reader would not mind, but other Zarr libraries look for the index at the file's end.
    listed = manifest.shard_sizes
    for folder in set(map(prefix_of, listed)):
        for key, size, _ in storage.entries(folder):
            if size > listed.get(key, size):
                yield f"Shard {storage.location}/{key} is longer than its {listed[key]} bytes."
