"""Deciding what each run needs, from file times and a header or two."""

from dataclasses import dataclass, field
from pathlib import Path

from camels_lake.errors import DamagedLakeError, MissingDataError, SourceError
from camels_lake.ingestion.labels import check_agreement
from camels_lake.ingestion.report import Outcome
from camels_lake.ingestion.request import Request, SourceRun
from camels_lake.schema.choices import snapshots_in
from camels_lake.schema.fields import PARTICLE_TYPES
from camels_lake.schema.outputs import nearest_output
from camels_lake.schema.suites import is_release_volume
from camels_lake.sources.discovery import SnapshotFiles, find_snapshots
from camels_lake.sources.snapshot import SourceSnapshot, read_snapshot
from camels_lake.sources.tables import Row
from camels_lake.store.columns import SHARD_ROWS
from camels_lake.store.manifest import read_manifest
from camels_lake.store.records import fingerprint
from camels_lake.store.storage import Storage
from camels_lake.store.units import Run, Unit, unit_label, unit_prefix


@dataclass(frozen=True)
class Job:
    """One snapshot to convert."""

    run: Run
    snapshot: int
    files: SnapshotFiles
    signature: str
    fields: frozenset[str] | None
    previous: Unit | None
    redo: bool = False  # trust nothing of the previous attempt

    @property
    def label(self) -> str:
        return unit_label(self.run, self.snapshot)


@dataclass(frozen=True)
class Situation:
    """What is known of a run before its files are looked at."""

    source: SourceRun
    row: Row
    table: Path | None
    stored: Run | None
    units: dict[int, Unit]


@dataclass
class Plan:
    jobs: list[tuple[Job, Outcome]] = field(default_factory=list)  # each with its estimate
    outcomes: list[Outcome] = field(default_factory=list)  # unchanged or failed
    notes: list[str] = field(default_factory=list)
    relabelled: Run | None = None
    fields_seen: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Found:
    """A snapshot's files, placed in time."""

    files: SnapshotFiles
    signature: str
    a: float
    rows: tuple[int, ...]
    sample: SourceSnapshot | None  # None if the lake has converted these very files


def signature_of(files: SnapshotFiles) -> str:
    stats = zip(files.paths, files.status(), strict=True)
    return fingerprint([(path.name, s.st_size, s.st_mtime_ns) for path, s in stats])[:16]


def locate(situation: Situation, request: Request, plan: Plan) -> dict[int, Found]:
    """The requested snapshots of a run by number. Those that cannot be read are noted in `plan`."""
    run, released = situation.source, is_release_volume(situation.source.volume)
    known = {unit.signature: unit for unit in situation.units.values()}
    candidates = [f for folder in run.folders for f in find_snapshots(folder, request.source)]
    choice = request.snapshot, request.z
    exact = any(c is not None and not isinstance(c, slice) for c in choice)
    wanted = set(snapshots_in(*choice, run.volume, {})) if exact and released else None
    # The likeliest names first, so that choosing one output does not open all 91.
    candidates.sort(
        key=lambda f: (f.number not in (wanted or ()), not f.has_released_name, -f.number)
    )
    found: dict[int, Found] = {}
    failures: list[tuple[int, str]] = []
    for files in candidates:
        if wanted is not None and files.number not in wanted and wanted <= found.keys():
            break
        try:
            number, item = _place(files, known, request, released)
        except SourceError as error:
            failures.append((files.number, str(error)))
            continue
        first = found.setdefault(number, item)
        if (first.a, first.rows) != (item.a, item.rows):
            both = f"{first.files.paths[0]} and {files.paths[0]}"
            failures.append((number, f"{both} are both snapshot {number}, but differ. Remove one."))
            found[number] = Found(files, "", first.a, (), None)
        elif first is not item:
            plan.notes.append(f"{files.paths[0]} was left out: it repeats {first.files.paths[0]}.")
    try:
        chosen = snapshots_in(*choice, run.volume, {n: item.a for n, item in found.items()})
    except MissingDataError as error:
        plan.notes.append(f"{' '.join(run.key)}: {error}")
        chosen = []
    # A file that cannot be read has no known time, so it counts unless all that was asked is found.
    satisfied = exact and chosen and set(chosen) <= found.keys()
    plan.outcomes += [
        Outcome(f"{' '.join(run.key)} snapshot {number}", "failed", message)
        for number, message in failures
        if number in chosen or not satisfied
    ]
    return {n: found[n] for n in sorted(set(chosen) & found.keys()) if found[n].signature}


def _place(
    files: SnapshotFiles, known: dict[str, Unit], request: Request, released: bool
) -> tuple[int, Found]:
    signature = signature_of(files)
    if unit := known.get(signature):
        return unit.snapshot, Found(files, signature, unit.a, unit.rows, None)
    sample = read_snapshot(files, request.fields, sample=True)
    a = sample.header.frame.a
    number = nearest_output(a) if released else files.number
    if number is None:
        raise SourceError(f"{files.paths[0]} is at z = {1 / a - 1:.2f}, none of the 91 outputs.")
    return number, Found(files, signature, a, sample.header.rows, sample)


def plan_run(situation: Situation, request: Request, storage: Storage) -> Plan:
    plan, source, stored = Plan(), situation.source, situation.stored

    def labelled(cosmology: Row) -> Run:
        check_agreement(source, cosmology, situation.row, situation.table)
        return Run(*source.key, source.set, cosmology, situation.row)

    for number, found in locate(situation, request, plan).items():
        unit, label = situation.units.get(number), f"{' '.join(source.key)} snapshot {number}"
        have = _fields_held(storage, stored, unit, request, plan) if found.sample is None else {}
        try:
            if have is None:
                assert stored is not None
                run = labelled(stored.cosmology)
                if run.table_row and run != stored:
                    plan.relabelled = run
                plan.outcomes.append(Outcome(label, "unchanged"))
                continue
            sample = found.sample or read_snapshot(found.files, request.fields, sample=True)
            run = labelled(sample.header.cosmology)
        except SourceError as error:
            plan.outcomes.append(Outcome(label, "failed", str(error)))
            continue
        plan.fields_seen.update(name for table in sample.tables.values() for name in table.fields)
        job = Job(run, number, found.files, found.signature, request.fields, unit)
        plan.jobs.append((job, _estimate(job, sample, have)))
    return plan


def _fields_held(
    storage: Storage, run: Run | None, unit: Unit | None, request: Request, plan: Plan
) -> dict[str, list[str]] | None:
    """The fields that a unit has of each type, or None if it has all that is requested."""
    assert run is not None and unit is not None
    if unit.complete and request.fields is None:
        return None
    try:
        tables = read_manifest(storage, unit_prefix(run, unit.snapshot, unit.attempt)).tables
    except DamagedLakeError:
        return {}
    plan.fields_seen.update(name for table in tables.values() for name in table.source_fields)
    lacking = {name for t in tables.values() for name in t.source_fields if name not in t.columns}
    if lacking if request.fields is None else lacking & request.fields:
        return {kind: table.fields for kind, table in tables.items()}
    return None


def _estimate(job: Job, sample: SourceSnapshot, have: dict[str, list[str]]) -> Outcome:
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
    return Outcome(job.label, "planned", "", len(job.files.paths), read, files + 2, written)
