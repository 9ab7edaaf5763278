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

from camels_lake.box.particles.membership import (
    PARTICLE_IDS,
    SUBFIND,
    membership_fingerprint,
    membership_is_current,
    membership_obstacle,
    types_with_positions,
)
from camels_lake.box.reader import BoxReader
from camels_lake.errors import DamagedLakeError, LakeError, OutdatedError, StorageError
from camels_lake.execution.tasks import run_each
from camels_lake.ingestion.conversion.halo_assignment import assignment_memory_needed, member_tables
from camels_lake.ingestion.conversion.packed_tables import summarise_tables, write_packed_tables
from camels_lake.ingestion.planning.plan import Conversion
from camels_lake.ingestion.publish import commit_data_folder, was_condemned, write_alias
from camels_lake.runtime.memory import memory
from camels_lake.schema.header import Attribute, TableHeader
from camels_lake.schema.products import MEMBERS, SNAPSHOT
from camels_lake.schema.suites import is_nbody
from camels_lake.sources.reader_output import TableSet
from camels_lake.store.arrays.columns import CHUNK_ROWS
from camels_lake.store.log import CommitLog, RunKey
from camels_lake.store.records import fingerprint
from camels_lake.store.stored_products import Run, StoredProduct, data_folder_path, product_label
from camels_lake.upkeep.report import Action, ConversionResult, Outcome, Report, Traffic

BoxKey = tuple[RunKey, int]  # a run and a snapshot number
INPUTS = SNAPSHOT, SUBFIND

_USUAL_FILES = 17
_USUAL_SHARE = 0.01  # of its snapshot's bytes


@dataclass(frozen=True)
class _MembershipTask:
    stored: BoxReader
    redo: bool  # trust nothing of the previous attempt
    product = MEMBERS

    @property
    def run(self) -> Run:
        return self.stored.run

    @property
    def snapshot(self) -> int:
        return self.stored.snapshot

    @property
    def box_key(self) -> BoxKey:
        return self.stored.run.key, self.stored.snapshot

    @property
    def label(self) -> str:
        return product_label(*self.box_key, MEMBERS)

    @property
    def previous(self) -> StoredProduct | None:
        return self.stored.peek_product(MEMBERS)

    @property
    def signature(self) -> str:
        return fingerprint([self.stored.require_product(product).attempt for product in INPUTS])[
            :16
        ]

    @property
    def work_key(self) -> object:
        """Equal for boxes that need the very same done."""
        return self.signature, self.previous and self.previous.version, self.redo

    @property
    def is_up_to_date(self) -> bool:
        return bool(
            self.can_reuse_previous and self.previous and self.previous.signature == self.signature
        )

    @property
    def can_reuse_previous(self) -> bool:
        return not (self.redo or (self.previous and self.previous.dropped))

    @property
    def still_fits(self) -> bool:
        with suppress(DamagedLakeError):
            return self.can_reuse_previous and membership_is_current(self.stored)
        return False

    def prefix(self, attempt: str) -> str:
        return data_folder_path(self.stored.run, self.stored.snapshot, attempt, MEMBERS)


def _outcome(place: BoxKey, action: Action, traffic: Traffic = (0, 0, 0, 0)) -> Outcome:
    return Outcome(product_label(*place, MEMBERS), action, "", *traffic, MEMBERS)


def _membership_tasks(
    log: CommitLog, places: Iterable[BoxKey], redo: Collection[BoxKey] = ()
) -> Iterator[_MembershipTask]:
    holdings = functools.cache(log.run_contents)
    for key, number in sorted(place for place in places if place[0] in log.runs):
        stored = BoxReader(log.storage, holdings(key), number, {})
        units = [stored.peek_product(product) for product in INPUTS]
        if all(unit and (not unit.dropped or (key, number) in redo) for unit in units):
            yield _MembershipTask(stored, (key, number) in redo)


def update_membership(
    log: CommitLog,
    places: Iterable[BoxKey],
    report: Report,
    progress: bool,
    redo: Collection[BoxKey] = (),
) -> None:
    """Bring the membership of these boxes up to date, where they have what it is made from."""
    while tasks := list(_membership_tasks(log, places, redo)):
        report.outcomes += [_outcome(t.box_key, "unchanged") for t in tasks if t.is_up_to_date]
        aliases = defaultdict(list)  # linked runs, such as those of 1P, share their attempts
        for task in (task for task in tasks if not task.is_up_to_date):
            aliases[task.work_key].append(task)
        places, tasks, mark = [], [same[0] for same in aliases.values()], len(log.condemned)
        for task, made in run_each(
            _build_membership,
            tasks,
            name="ingest-members",
            label="Finding members",
            progress=progress and bool(tasks),
        ):
            waiting, error = aliases[task.work_key], made if isinstance(made, Exception) else None
            try:
                if isinstance(made, ConversionResult):
                    _commit_with_aliases(waiting, made, log, report)
            except StorageError as failure:
                error = failure
            disturbed = error and was_condemned(log, mark, task.prefix(""))
            if error and not (disturbed or isinstance(error, OutdatedError)):
                report.outcomes += [
                    Outcome.failure(product_label(*t.box_key, MEMBERS), error, MEMBERS)
                    for t in waiting
                ]
            elif made:  # where gc or another writer came first, see what is there now
                places += [each.box_key for each in waiting]
    log.checkpoint()


def repair_membership(
    log: CommitLog, places: set[BoxKey], damaged: Collection[BoxKey], report: Report, progress: bool
) -> None:
    """Remake the damaged, and those whose snapshot or catalog a repair has changed."""
    own = Report()
    update_membership(log, places, own, progress, damaged)
    report.outcomes += own.done + own.failed


def _commit_with_aliases(
    waiting: list[_MembershipTask], made: ConversionResult, log: CommitLog, report: Report
) -> None:
    """Commit the first and then its aliases, taking each that succeeds off the list."""
    original = waiting[0]
    while waiting:
        task, unit = waiting[0], msgspec.structs.replace(made.unit, snapshot=waiting[0].snapshot)
        has_manifest = task is original or made.action == "unchanged"
        own = made if has_manifest else write_alias(original, made, task, log.storage)
        log.catch_up()  # for the run's latest labels, which a commit repeats
        if not (
            own and commit_data_folder(log, log.runs[task.run.key], MEMBERS, unit, task.previous)
        ):
            return
        report.outcomes.append(_outcome(waiting.pop(0).box_key, own.action, own.traffic))


def _build_membership(task: _MembershipTask) -> ConversionResult | None:
    stored, attempt = task.stored, secrets.token_hex(6)
    if why := membership_obstacle(stored):  # such as IDs that were left out; a cutout says so
        if task.redo:
            raise DamagedLakeError(f"It is damaged, and cannot be made again: {why}")
        return None
    if task.previous and task.still_fits:
        unit = msgspec.structs.replace(task.previous, signature=task.signature)
        return ConversionResult(unit, "unchanged", (0, 0, 0, 0), [])
    header, about = (
        TableHeader(stored.a, stored.size),
        {"basis": Attribute.from_value(membership_fingerprint(stored))},
    )
    try:
        with (
            memory.reserve(assignment_memory_needed(stored), f"Ingesting {task.label}"),
            stored.storage.durable() as writer,
        ):
            heights = dict.fromkeys(
                types_with_positions(stored), CHUNK_ROWS
            )  # as the particles' own
            tables = TableSet(header, member_tables(stored), {"/": about}, chunk_rows=heights)
            manifest = write_packed_tables(writer, task.prefix(attempt), tables, [], {})
    except BaseException:
        with suppress(StorageError):
            stored.storage.delete(task.prefix(attempt))
        raise
    unit = summarise_tables(manifest, MEMBERS, stored.snapshot, attempt, task.signature)
    action: Action = "repaired" if task.redo else "replaced" if task.previous else "ingested"
    files = 1 + len(manifest.zarr_metadata) + len(manifest.shard_sizes)
    return ConversionResult(unit, action, (0, 0, files, unit.bytes), [])


def plan_membership(
    log: CommitLog | None, places: Iterable[BoxKey], jobs: Iterable[tuple[Conversion, Outcome]]
) -> Iterator[Outcome]:
    """What `update_membership` would do once the jobs are done."""
    coming = {(job.run.key, job.snapshot, job.product): (job, plan) for job, plan in jobs}
    for place in sorted(places):
        key, number = place
        held = log.run_contents(key) if log and key in log.runs else None
        units = {p: held and held.stored_product(p, number) for p in (*INPUTS, MEMBERS)}
        own = {p: coming[key, number, p] for p in INPUTS if (key, number, p) in coming}
        if not all(units[product] or product in own for product in INPUTS):
            continue
        action: Action | None = "planned"
        if log and not own:
            action = next(map(_predicted_action, _membership_tasks(log, [place])), None)
        elif units[MEMBERS] and all(_only_adds_fields(job) for job, _ in own.values()):
            action = "unchanged"
        elif is_nbody(key[0]) and SNAPSHOT in own and _leaves_out_ids(own[SNAPSHOT][0]):
            action = "planned" if units[MEMBERS] else None
        snapshot = units[SNAPSHOT]
        size = snapshot.bytes if snapshot else own[SNAPSHOT][1].bytes_written
        traffic = 0, 0, _USUAL_FILES, int(_USUAL_SHARE * size)
        if action:
            yield _outcome(place, action, traffic if action == "planned" else (0, 0, 0, 0))


def _predicted_action(task: _MembershipTask) -> Action | None:
    with suppress(LakeError):
        if not task.is_up_to_date and membership_obstacle(task.stored):
            return None
        if task.is_up_to_date or task.still_fits:
            return "unchanged"
    return "planned"


def _only_adds_fields(job: Conversion) -> bool:
    return bool(
        job.previous and not job.previous.dropped and job.previous.signature == job.signature
    )


def _leaves_out_ids(job: Conversion) -> bool:
    return job.fields is not None and PARTICLE_IDS not in job.fields
