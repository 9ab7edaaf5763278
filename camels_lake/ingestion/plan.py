"""Deciding what each run needs, from file times and a header or two."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from camels_lake.errors import DamagedLakeError, SourceError
from camels_lake.ingestion.labels import check_same_run, check_table
from camels_lake.ingestion.locate import Found, locate
from camels_lake.ingestion.report import Outcome
from camels_lake.ingestion.request import Request, SourceRun
from camels_lake.schema.fields import PARTICLE_TYPES
from camels_lake.sources.discovery import SnapshotFiles
from camels_lake.sources.snapshot import SourceSnapshot, read_snapshot
from camels_lake.sources.tables import Row
from camels_lake.store.columns import SHARD_ROWS
from camels_lake.store.manifest import read_manifest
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


def plan_run(situation: Situation, request: Request, storage: Storage) -> Plan:
    source, stored = situation.source, situation.stored
    located = locate(source, situation.units.values(), request)
    failures = [Outcome(source.label(u.number), "failed", u.message) for u in located.unusable]
    plan = Plan(outcomes=failures, notes=located.notes)
    if not located.found:
        return plan
    run = Run(*source.key, source.set, _cosmology(situation, located.found), situation.row)
    for number, found in located.found.items():
        try:
            check_table(source, run.cosmology, situation.row, situation.table)
            _plan_snapshot(plan, run, found, situation.units.get(number), request, storage)
        except SourceError as error:
            plan.outcomes.append(Outcome(source.label(number), "failed", str(error)))
    unchanged = any(outcome.action == "unchanged" for outcome in plan.outcomes)
    if unchanged and run.table_row and run != stored:
        plan.relabelled = run
        plan.notes.append(f"{source.label()} takes new parameters from {situation.table}.")
    return plan


def _cosmology(situation: Situation, found: dict[int, Found]) -> Row:
    """That of the snapshots that stay in the lake, or else that of most of the new ones."""
    new = {number: item.sample for number, item in found.items() if item.sample}
    if situation.stored and situation.units.keys() - new.keys():
        return situation.stored.cosmology
    votes = Counter(tuple(sample.header.cosmology.items()) for sample in new.values())
    return dict(votes.most_common(1)[0][0])


def _plan_snapshot(
    plan: Plan, run: Run, found: Found, unit: Unit | None, request: Request, storage: Storage
) -> None:
    job = Job(run, found.number, found.files, found.signature, request.fields, unit)
    held = {} if found.sample else _fields_held(job, storage, plan)
    if held is None:
        plan.outcomes.append(Outcome(job.label, "unchanged"))
        return
    sample = found.sample or read_snapshot(found.files, request.fields, sample=True)
    check_same_run(run, found.files.paths[0], sample.header.cosmology)
    plan.fields_seen.update(name for table in sample.tables.values() for name in table.fields)
    plan.jobs.append((job, _estimate(job, sample, held)))


def _fields_held(job: Job, storage: Storage, plan: Plan) -> dict[str, list[str]] | None:
    """The fields that the lake has of each type, or None if it has all that is requested."""
    unit = job.previous
    assert unit is not None
    if unit.complete and job.fields is None:
        return None
    try:
        tables = read_manifest(storage, unit_prefix(job.run, unit.snapshot, unit.attempt)).tables
    except DamagedLakeError:
        return {}
    plan.fields_seen.update(name for table in tables.values() for name in table.source_fields)
    lacking = {name for t in tables.values() for name in t.source_fields if name not in t.columns}
    if lacking if job.fields is None else lacking & job.fields:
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
