"""Halo membership: a unit of its own, made from a stored snapshot and its Subfind catalog.

Its signature names the two attempts that it was last found to fit, so that the log alone says
when there is nothing to do. Its manifest has the fingerprint of the values that it was made from.
"""

import functools
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from camels_lake.box.members import PARTICLE_IDS, SUBFIND, basis, is_current, obstacle, placed_kinds
from camels_lake.box.snapshot import Snapshot
from camels_lake.errors import DamagedLakeError, LakeError, OutdatedError, StorageError
from camels_lake.execution.tasks import run_each
from camels_lake.ingestion.owners import member_tables, memory_for_owners
from camels_lake.ingestion.plan import Job
from camels_lake.ingestion.publish import alias_of, commit_attempt, was_condemned
from camels_lake.ingestion.report import Action, Converted, Outcome, Report, Traffic
from camels_lake.ingestion.sheets import unit_of, write_sheets
from camels_lake.resources import memory
from camels_lake.schema.header import Attribute, TableHeader
from camels_lake.schema.products import MEMBERS, SNAPSHOT
from camels_lake.schema.suites import is_nbody
from camels_lake.sources.tabular import Tabular
from camels_lake.store.columns import CHUNK_ROWS
from camels_lake.store.log import Log, RunKey
from camels_lake.store.records import fingerprint
from camels_lake.store.units import Run, Unit, unit_label, unit_prefix

Place = tuple[RunKey, int]  # a run and a snapshot number
INPUTS = SNAPSHOT, SUBFIND

_USUAL_FILES = 17
_USUAL_SHARE = 0.01  # of its snapshot's bytes


@dataclass(frozen=True)
class _Task:
    stored: Snapshot
    redo: bool  # trust nothing of the previous attempt
    product = MEMBERS

    @property
    def run(self) -> Run:
        return self.stored.run

    @property
    def snapshot(self) -> int:
        return self.stored.number

    @property
    def place(self) -> Place:
        return self.stored.run.key, self.stored.number

    @property
    def label(self) -> str:
        return unit_label(*self.place, MEMBERS)

    @property
    def previous(self) -> Unit | None:
        return self.stored.peek(MEMBERS)

    @property
    def signature(self) -> str:
        return fingerprint([self.stored.unit_of(product).attempt for product in INPUTS])[:16]

    @property
    def work(self) -> object:
        """Equal for boxes that need the very same done."""
        return self.signature, self.previous and self.previous.version, self.redo

    @property
    def is_settled(self) -> bool:
        return bool(self.is_usable and self.previous and self.previous.signature == self.signature)

    @property
    def is_usable(self) -> bool:
        return not (self.redo or (self.previous and self.previous.dropped))

    @property
    def still_fits(self) -> bool:
        with suppress(DamagedLakeError):
            return self.is_usable and is_current(self.stored)
        return False

    def prefix(self, attempt: str) -> str:
        return unit_prefix(self.stored.run, self.stored.number, attempt, MEMBERS)


def _outcome(place: Place, action: Action, traffic: Traffic = (0, 0, 0, 0)) -> Outcome:
    return Outcome(unit_label(*place, MEMBERS), action, "", *traffic, MEMBERS)


def _tasks(log: Log, places: Iterable[Place], redo: Collection[Place] = ()) -> Iterator[_Task]:
    holdings = functools.cache(log.holdings)
    for key, number in sorted(place for place in places if place[0] in log.runs):
        stored = Snapshot(log.storage, holdings(key), number, {})
        units = [stored.peek(product) for product in INPUTS]
        if all(unit and (not unit.dropped or (key, number) in redo) for unit in units):
            yield _Task(stored, (key, number) in redo)


def settle_members(
    log: Log, places: Iterable[Place], report: Report, progress: bool, redo: Collection[Place] = ()
) -> None:
    """Bring the membership of these boxes up to date, where they have what it is made from."""
    while tasks := list(_tasks(log, places, redo)):
        report.outcomes += [_outcome(t.place, "unchanged") for t in tasks if t.is_settled]
        aliases = defaultdict(list)  # linked runs, such as those of 1P, share their attempts
        for task in (task for task in tasks if not task.is_settled):
            aliases[task.work].append(task)
        places, tasks, mark = [], [same[0] for same in aliases.values()], len(log.condemned)
        for task, made in run_each(
            _make,
            tasks,
            name="ingest-members",
            describe="Finding members",
            progress=progress and bool(tasks),
        ):
            waiting, error = aliases[task.work], made if isinstance(made, Exception) else None
            try:
                if isinstance(made, Converted):
                    _commit_all(waiting, made, log, report)
            except StorageError as failure:
                error = failure
            disturbed = error and was_condemned(log, mark, task.prefix(""))
            if error and not (disturbed or isinstance(error, OutdatedError)):
                report.outcomes += [
                    Outcome.failure(unit_label(*t.place, MEMBERS), error, MEMBERS) for t in waiting
                ]
            elif made:  # where gc or another writer came first, see what is there now
                places += [each.place for each in waiting]
    log.checkpoint()


def repair_members(
    log: Log, places: set[Place], damaged: Collection[Place], report: Report, progress: bool
) -> None:
    """Remake the damaged, and those whose snapshot or catalog a repair has changed."""
    own = Report()
    settle_members(log, places, own, progress, damaged)
    report.outcomes += own.done + own.failed


def _commit_all(waiting: list[_Task], made: Converted, log: Log, report: Report) -> None:
    """Commit the first and then its aliases, taking each that succeeds off the list."""
    original = waiting[0]
    while waiting:
        task, unit = waiting[0], msgspec.structs.replace(made.unit, snapshot=waiting[0].snapshot)
        has_manifest = task is original or made.action == "unchanged"
        own = made if has_manifest else alias_of(original, made, task, log.storage)
        log.catch_up()  # for the run's latest labels, which a commit repeats
        if not (own and commit_attempt(log, log.runs[task.run.key], MEMBERS, unit, task.previous)):
            return
        report.outcomes.append(_outcome(waiting.pop(0).place, own.action, own.traffic))


def _make(task: _Task) -> Converted | None:
    stored, attempt = task.stored, secrets.token_hex(6)
    if why := obstacle(stored):  # such as IDs that were left out; a cutout says so
        if task.redo:
            raise DamagedLakeError(f"It is damaged, and cannot be made again: {why}")
        return None
    if task.previous and task.still_fits:
        unit = msgspec.structs.replace(task.previous, signature=task.signature)
        return Converted(unit, "unchanged", (0, 0, 0, 0), [])
    header, about = TableHeader(stored.a, stored.size), {"basis": Attribute.of(basis(stored))}
    try:
        with (
            memory.reserve(memory_for_owners(stored), f"Ingesting {task.label}"),
            stored.storage.durable() as writer,
        ):
            heights = dict.fromkeys(placed_kinds(stored), CHUNK_ROWS)  # as the particles' own
            tables = Tabular(header, member_tables(stored), {"/": about}, chunk_rows=heights)
            manifest = write_sheets(writer, task.prefix(attempt), tables, [], {})
    except BaseException:
        with suppress(StorageError):
            stored.storage.delete(task.prefix(attempt))
        raise
    unit = unit_of(manifest, MEMBERS, stored.number, attempt, task.signature)
    action: Action = "repaired" if task.redo else "replaced" if task.previous else "ingested"
    files = 1 + len(manifest.zarr_metadata) + len(manifest.shard_sizes)
    return Converted(unit, action, (0, 0, files, unit.bytes), [])


def planned_members(
    log: Log | None, places: Iterable[Place], jobs: Iterable[tuple[Job, Outcome]]
) -> Iterator[Outcome]:
    """What `settle_members` would do once the jobs are done."""
    coming = {(job.run.key, job.snapshot, job.product): (job, plan) for job, plan in jobs}
    for place in sorted(places):
        key, number = place
        held = log.holdings(key) if log and key in log.runs else None
        units = {p: held and held.unit(p, number) for p in (*INPUTS, MEMBERS)}
        own = {p: coming[key, number, p] for p in INPUTS if (key, number, p) in coming}
        if not all(units[product] or product in own for product in INPUTS):
            continue
        action: Action | None = "planned"
        if log and not own:
            action = next(map(_foreseen, _tasks(log, [place])), None)
        elif units[MEMBERS] and all(_only_adds(job) for job, _ in own.values()):
            action = "unchanged"
        elif is_nbody(key[0]) and SNAPSHOT in own and _leaves_out_ids(own[SNAPSHOT][0]):
            action = "planned" if units[MEMBERS] else None
        snapshot = units[SNAPSHOT]
        size = snapshot.bytes if snapshot else own[SNAPSHOT][1].bytes_written
        traffic = 0, 0, _USUAL_FILES, int(_USUAL_SHARE * size)
        if action:
            yield _outcome(place, action, traffic if action == "planned" else (0, 0, 0, 0))


def _foreseen(task: _Task) -> Action | None:
    with suppress(LakeError):
        if not task.is_settled and obstacle(task.stored):
            return None
        if task.is_settled or task.still_fits:
            return "unchanged"
    return "planned"


def _only_adds(job: Job) -> bool:
    return bool(
        job.previous and not job.previous.dropped and job.previous.signature == job.signature
    )


def _leaves_out_ids(job: Job) -> bool:
    return job.fields is not None and PARTICLE_IDS not in job.fields
