"""`verify`: every checksum of a lake and, given the source, every value."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from camels_lake.errors import IngestError, LakeError, MissingDataError, SourceError, UsageError
from camels_lake.execution.tasks import run_each
from camels_lake.ingestion.compare import differences
from camels_lake.ingestion.locate import Found, Unusable, locate
from camels_lake.ingestion.plan import Job
from camels_lake.ingestion.publish import message_of, publish, scratch_folder
from camels_lake.ingestion.reorder import memory_needed
from camels_lake.ingestion.report import Action, Outcome, Report
from camels_lake.ingestion.request import (
    Request,
    SourceRun,
    chosen_runs,
    local_path,
    requested_runs,
)
from camels_lake.ingestion.tables import read_blocks
from camels_lake.resources import memory
from camels_lake.schema.choices import Choice, Names, snapshots_in
from camels_lake.sources.snapshot import read_snapshot
from camels_lake.store.columns import Column
from camels_lake.store.log import Log
from camels_lake.store.manifest import read_manifest
from camels_lake.store.records import digest
from camels_lake.store.storage import Location, Storage, open_storage
from camels_lake.store.units import Run, Unit, unit_label, unit_prefix


@dataclass(frozen=True)
class _Check:
    run: Run
    unit: Unit
    source: Found | Unusable | None

    @property
    def label(self) -> str:
        return unit_label(self.run, self.unit.snapshot)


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
    repair: bool = False,
    scratch: Location | None = None,
    progress: bool = True,
) -> Report:
    """Read every byte of the chosen snapshots and check it against its checksum.

    Given the `source`, also compare every value with it, bit for bit; `repair` then converts again
    the snapshots that fail. Raises `IngestError`, with the report, if any failure remains.
    """
    if repair and source is None:
        raise UsageError("Repairing needs the source.")
    log, report = Log.open(open_storage(lake)), Report()
    request = Request(local_path(source or "."), suite, volume, set, run, snapshot, z)
    report.outcomes += [Outcome("The log", "failed", problem) for problem in log.problems()]
    checks = list(_checks(log, request, [] if source is None else requested_runs(request)[0]))
    if not checks:
        raise MissingDataError(f"{log.storage.location} has no snapshot in this selection.")
    if source is not None and (alone := sum(check.source is None for check in checks)):
        if alone == len(checks):
            raise SourceError(f"None of the chosen snapshots is under {source}.")
        report.notes.append(
            f"{alone:,} snapshots are not in the source: only checksums were checked."
        )
    folder = scratch_folder(log.storage, scratch, writing=repair)
    work = functools.partial(_problems, storage=log.storage, scratch=folder)
    redo = []
    for check, problems in run_each(
        work, checks, name="verify-snapshot", describe="Verifying", progress=progress
    ):
        if isinstance(problems, Exception):
            problems = [message_of(problems)]
        if problems and repair and isinstance(found := check.source, Found):
            identity = check.run, found.number, found.files, found.signature
            redo.append(Job(*identity, frozenset(), check.unit, redo=True))
        else:
            action: Action = "failed" if problems else "verified"
            report.outcomes.append(Outcome(check.label, action, " ".join(problems)))
    if redo:
        publish(redo, log, folder, report, progress)
    if report.failed:
        raise IngestError(repr(report), report)
    return report


def _checks(log: Log, request: Request, sources: list[SourceRun]) -> Iterator[_Check]:
    by_key = {source.key: source for source in sources}
    place = f"in {log.storage.location}"
    for run in chosen_runs(list(log.runs.values()), request, place, MissingDataError):
        units = log.units(run.key)
        times = {number: unit.a for number, unit in units.items()}
        numbers = []
        with suppress(MissingDataError):
            numbers = snapshots_in(request.snapshot, request.z, run.volume, times)
        found = _in_source(by_key[run.key], units, request) if run.key in by_key else {}
        yield from (_Check(run, units[n], found.get(n)) for n in sorted(units.keys() & numbers))


def _in_source(
    run: SourceRun, units: dict[int, Unit], request: Request
) -> dict[int, Found | Unusable]:
    try:
        located = locate(run, units.values(), request)
    except SourceError as error:
        return {number: Unusable(number, None, str(error)) for number in units}
    return {**{item.number: item for item in located.unusable}, **located.found}


def _problems(check: _Check, storage: Storage, scratch: Path) -> list[str]:
    unit = check.unit
    manifest = read_manifest(storage, unit_prefix(check.run, unit.snapshot, unit.attempt))
    problems = [
        f"{storage.location}/{path} is missing or changed."
        for path, expected in manifest.zarr_metadata.items()
        if digest(storage.read(path) or b"") != expected
    ]
    problems += [problem for column in manifest.arrays for problem in _damage(storage, column)]
    if isinstance(check.source, Unusable):
        problems.append(check.source.message)
    elif check.source and not problems:
        source = read_snapshot(check.source.files, manifest.fields)
        needed = max(map(memory_needed, source.tables.values()))
        with memory.reserve(needed, f"Verifying {check.label}"):
            found = differences(storage, manifest, source, scratch)
            problems += [f"{check.source.files.paths[0]}: {difference}." for difference in found]
    return problems


def _damage(storage: Storage, column: Column) -> Iterator[str]:
    try:
        for _ in read_blocks(storage, column):
            pass
    except LakeError as error:
        yield str(error)
    # Our reader would not mind, but other Zarr libraries look for the index at the file's end.
    sizes = {entry.key: entry.size for entry in storage.entries(column.path)}
    for shard, size in enumerate(column.shard_sizes):
        if sizes.get(key := column.shard_key(shard), 0) > size:
            yield f"Shard {storage.location}/{key} is longer than its {size} bytes."
