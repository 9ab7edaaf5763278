"""`verify`: every checksum of a lake and, given the source, every value."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from camels_lake.errors import DamagedLakeError, IngestError, LakeError, SourceError, UsageError
from camels_lake.execution.tasks import run_each
from camels_lake.ingestion.compare import differences
from camels_lake.ingestion.ingest import local_path
from camels_lake.ingestion.plan import Found, Job, Plan, Situation, locate
from camels_lake.ingestion.publish import message_of, publish, scratch_folder
from camels_lake.ingestion.reorder import memory_needed
from camels_lake.ingestion.report import Outcome, Report
from camels_lake.ingestion.request import Request, requested_runs
from camels_lake.ingestion.tables import read_blocks
from camels_lake.resources import memory
from camels_lake.schema.choices import Choice, Names, names_in, snapshots_in
from camels_lake.schema.suites import hydro_name
from camels_lake.sources.snapshot import read_snapshot
from camels_lake.store.log import Commit, Log, entry_key
from camels_lake.store.manifest import read_manifest
from camels_lake.store.records import digest, read_record
from camels_lake.store.storage import Location, Storage, open_storage
from camels_lake.store.units import Run, Unit, unit_label, unit_prefix


@dataclass(frozen=True)
class _Check:
    run: Run
    unit: Unit
    source: Found | None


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
    report.outcomes += [Outcome("The log", "failed", problem) for problem in _log_problems(log)]
    units = list(_chosen_units(log, request))
    if not units:
        raise UsageError(f"{log.storage.location} has no snapshot in this selection.")
    found = {} if source is None else _sources(log, request, report)
    checks = [_Check(r, unit, found.get((r.key, unit.snapshot))) for r, unit in units]
    if source is not None and (alone := sum(check.source is None for check in checks)):
        if alone == len(checks):
            cause = f" {report.notes[0]}" if report.notes else ""
            raise SourceError(f"None of the chosen snapshots can be read under {source}.{cause}")
        report.notes.append(
            f"{alone:,} snapshots are not in the source: only checksums were checked."
        )
    folder = scratch_folder(log.storage, scratch, writing=repair)
    work = functools.partial(_check, storage=log.storage, scratch=folder)
    redo = []
    for check, problems in run_each(
        work, checks, name="verify-snapshot", describe="Verifying", progress=progress
    ):
        label = unit_label(check.run, check.unit.snapshot)
        if problems and repair and check.source:
            files, signature = check.source.files, check.source.signature
            redo.append(
                Job(check.run, check.unit.snapshot, files, signature, frozenset(), check.unit, True)
            )
        elif problems:
            message = (
                message_of(problems) if isinstance(problems, Exception) else "; ".join(problems)
            )
            report.outcomes.append(Outcome(label, "failed", message))
        else:
            report.outcomes.append(Outcome(label, "verified"))
    if redo:
        publish(redo, log, folder, report, progress)
    if report.failed:
        raise IngestError(repr(report), report)
    return report


def _log_problems(log: Log) -> Iterator[str]:
    """Readers stop at the first missing entry, and so would not see those after it."""
    held = {entry.key for entry in log.storage.entries("log") if "/." not in entry.key}
    for key in map(entry_key, range(max(len(held), log.entries))):
        try:
            if read_record(log.storage, key, Commit) is None:
                yield f"{log.storage.location}/{key} is missing. Restore it from a backup."
        except DamagedLakeError as error:
            yield str(error)


def _chosen_units(log: Log, request: Request) -> Iterator[tuple[Run, Unit]]:
    runs = list(log.runs.values())
    suites, volumes = names_in("suite", request.suite), names_in("volume", request.volume)
    sets = names_in("set", request.set)
    names = names_in("run", request.run, {run.name for run in runs})
    for run in runs:
        words = (suites, hydro_name(run.suite)), (volumes, run.volume), (sets, run.set)
        if all(
            chosen is None or word in chosen or (chosen is suites and run.suite in chosen)
            for chosen, word in (*words, (names, run.name))
        ):
            units = log.units(run.key)
            times = {number: unit.a for number, unit in units.items()}
            numbers = snapshots_in(request.snapshot, request.z, run.volume, times)
            yield from ((run, units[number]) for number in numbers if number in units)


def _sources(log: Log, request: Request, report: Report) -> dict[tuple[object, int], Found]:
    found: dict[tuple[object, int], Found] = {}
    for run in requested_runs(request)[0]:
        if run.key in log.runs:
            plan, units = Plan(), log.units(run.key)
            situation = Situation(run, {}, None, log.runs[run.key], units)
            found |= {(run.key, n): item for n, item in locate(situation, request, plan).items()}
            report.outcomes += plan.outcomes
            report.notes += [outcome.message for outcome in plan.outcomes]
    return found


def _check(check: _Check, storage: Storage, scratch: Path) -> list[str]:
    manifest = read_manifest(
        storage, unit_prefix(check.run, check.unit.snapshot, check.unit.attempt)
    )
    problems = [
        f"{storage.location}/{path} is missing or changed"
        for path, expected in manifest.zarr_metadata.items()
        if digest(storage.read(path) or b"") != expected
    ]
    for column in manifest.arrays:
        try:
            for _ in read_blocks(storage, column):
                pass
        except LakeError as error:
            problems.append(str(error))
    if check.source and not problems:
        source = read_snapshot(check.source.files, manifest.fields)
        needed = max(map(memory_needed, source.tables.values()))
        with memory.reserve(needed, f"Verifying {unit_label(check.run, check.unit.snapshot)}"):
            problems += differences(storage, manifest, source, scratch)
    return problems
