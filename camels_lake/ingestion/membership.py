"""Keeping halo membership up to date: a product made from a stored snapshot and Subfind catalog.

Its signature in the commit log is a hash of the two data folders that it was last found to fit, so
the log alone shows when there is nothing to do. Its manifest has the fingerprint of the values that
it was made from, which shows whether it still fits after either input was written anew.
"""

import functools
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from camels_lake.box.particles.membership import (
    CATALOG_INPUTS,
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
from camels_lake.ingestion.conversion.packed_tables import (
    count_files,
    summarise_tables,
    write_packed_tables,
)
from camels_lake.ingestion.planning.plan import Conversion, ConversionResult
from camels_lake.ingestion.publish import commit_data_folder, was_condemned, write_alias
from camels_lake.results.dependencies import BoxKey
from camels_lake.runtime.memory import memory
from camels_lake.schema.header import Attribute, TableHeader
from camels_lake.schema.products import MEMBERS, SNAPSHOT
from camels_lake.schema.suites import is_nbody
from camels_lake.sources.reader_output import TableSet
from camels_lake.store.arrays.columns import CHUNK_ROWS
from camels_lake.store.log import CommitLog
from camels_lake.store.records import fingerprint
from camels_lake.store.stored_products import Run, StoredProduct, data_folder_path, product_label
from camels_lake.upkeep.report import NO_TRAFFIC, Action, Outcome, Report, Traffic

_INPUTS = SNAPSHOT, SUBFIND

_TYPICAL_FILES = 17
_TYPICAL_SHARE = 0.01  # the size of membership, as a fraction of its snapshot's


@dataclass(frozen=True)
class _MembershipTask:
    """One box whose halo membership is to be checked and, if need be, built."""

    reader: BoxReader
    redo: bool  # build it anew, without trusting the stored membership
    product = MEMBERS

    @property
    def run(self) -> Run:
        """The box's run."""
        return self.reader.run

    @property
    def snapshot(self) -> int:
        """The box's snapshot number."""
        return self.reader.snapshot

    @property
    def box_key(self) -> BoxKey:
        """The box's run key and snapshot number."""
        return self.reader.run.key, self.reader.snapshot

    @property
    def label(self) -> str:
        """The name of the box's membership in reports."""
        return product_label(*self.box_key, MEMBERS)

    @property
    def previous(self) -> StoredProduct | None:
        """The log's record of the membership that is stored now, if there is any."""
        return self.reader.peek_product(MEMBERS)

    @property
    def signature(self) -> str:
        """A hash of the data folders of the box's snapshot and Subfind catalog."""
        folder_ids = [self.reader.require_product(product).folder_id for product in _INPUTS]
        return fingerprint(folder_ids)[:16]

    @property
    def work_key(self) -> object:
        """A key that is equal for boxes that need exactly the same work, as linked runs do."""
        return self.signature, self.previous and self.previous.version, self.redo

    @property
    def is_up_to_date(self) -> bool:
        """Whether the log alone shows that the stored membership was made from these inputs."""
        return bool(
            self.can_reuse_previous and self.previous and self.previous.signature == self.signature
        )

    @property
    def can_reuse_previous(self) -> bool:
        """Whether stored membership may be reused, being neither dropped nor due for repair."""
        return not (self.redo or (self.previous and self.previous.dropped))

    @property
    def still_fits(self) -> bool:
        """Whether the manifests show that the stored membership was made from the same values."""
        with suppress(DamagedLakeError):
            return self.can_reuse_previous and membership_is_current(self.reader)
        return False

    def data_folder(self, folder_id: str) -> str:
        """Return the path of the membership's data folder with the given ID."""
        return data_folder_path(self.reader.run, self.reader.snapshot, folder_id, MEMBERS)


def _outcome(box: BoxKey, action: Action, traffic: Traffic = NO_TRAFFIC) -> Outcome:
    """Return the `Outcome` for a box's membership."""
    return Outcome(product_label(*box, MEMBERS), action, "", *traffic, MEMBERS)


def _membership_tasks(
    log: CommitLog, boxes: Iterable[BoxKey], redo: Collection[BoxKey] = ()
) -> Iterator[_MembershipTask]:
    """Yield a task for each of the boxes that stores both a snapshot and a Subfind catalog.

    A box with a dropped input is skipped, unless it is in `redo`.
    """
    contents_of = functools.cache(log.run_contents)
    for key, number in sorted(box for box in boxes if box[0] in log.runs):
        reader = BoxReader(log.storage, contents_of(key), number, {})
        inputs = [reader.peek_product(product) for product in _INPUTS]
        if all(stored and (not stored.dropped or (key, number) in redo) for stored in inputs):
            yield _MembershipTask(reader, (key, number) in redo)


def update_membership(
    log: CommitLog,
    boxes: Iterable[BoxKey],
    report: Report,
    progress: bool,
    redo: Collection[BoxKey] = (),
) -> None:
    """Build and commit the halo membership of those boxes that lack it or whose inputs changed.

    Boxes in `redo` are rebuilt in any case. A box that gc or another writer interferes with is
    tried again. The outcomes are added to `report`.
    """
    while tasks := list(_membership_tasks(log, boxes, redo)):
        report.outcomes += [
            _outcome(task.box_key, "unchanged") for task in tasks if task.is_up_to_date
        ]
        # Linked runs, such as those of 1P, share their data folders, so one task serves them all.
        aliases = defaultdict(list)
        for task in tasks:
            if not task.is_up_to_date:
                aliases[task.work_key].append(task)
        tasks = [group[0] for group in aliases.values()]
        condemned_before = len(log.condemned)
        boxes = []  # those to look at again in the next round
        for task, result in run_each(
            _build_membership,
            tasks,
            name="ingest-members",
            label="Finding members",
            progress=progress and bool(tasks),
        ):
            waiting = aliases[task.work_key]
            error = result if isinstance(result, Exception) else None
            try:
                if isinstance(result, ConversionResult):
                    _commit_with_aliases(waiting, result, log, report)
            except StorageError as failure:
                error = failure
            disturbed = error and was_condemned(log, condemned_before, task.data_folder(""))
            if error and not (disturbed or isinstance(error, OutdatedError)):
                report.outcomes += [
                    Outcome.failure(alias.label, error, MEMBERS) for alias in waiting
                ]
            elif result:  # if gc or another writer came first, look at the box again
                boxes += [alias.box_key for alias in waiting]
    log.checkpoint()


def repair_membership(
    log: CommitLog, boxes: set[BoxKey], damaged: Collection[BoxKey], report: Report, progress: bool
) -> None:
    """Rebuild the `damaged` memberships, and those of `boxes` whose inputs a repair has changed.

    Only what was rebuilt or failed is added to `report`.
    """
    updates = Report()
    update_membership(log, boxes, updates, progress, damaged)
    report.outcomes += updates.done + updates.failed


def _commit_with_aliases(
    waiting: list[_MembershipTask], built: ConversionResult, log: CommitLog, report: Report
) -> None:
    """Commit the first task's membership, and then that of the linked runs that share it.

    Each task that succeeds is removed from `waiting`, and its outcome is added to `report`. The
    first conflict with gc or another writer leaves the rest in `waiting`.
    """
    original = waiting[0]
    while waiting:
        task = waiting[0]
        stored = msgspec.structs.replace(built.stored, snapshot=task.snapshot)
        has_manifest = task is original or built.action == "unchanged"
        result = built if has_manifest else write_alias(original, built, task, log.storage)
        log.catch_up()  # a commit repeats the run's parameters, so they must be the latest
        run = log.runs[task.run.key]
        if not result or not commit_data_folder(log, run, MEMBERS, stored, task.previous):
            return
        del waiting[0]
        report.outcomes.append(_outcome(task.box_key, result.action, result.traffic))


def _build_membership(task: _MembershipTask) -> ConversionResult | None:
    """Write a box's membership into a new data folder, and return what there is to commit.

    Stored membership that still fits is reused with a new signature. Returns None if the box lacks
    what membership needs, such as particle IDs. For a task with `redo`, that raises
    `DamagedLakeError` instead. A failure deletes the new folder.
    """
    reader, folder_id = task.reader, secrets.token_hex(6)
    # A cutout of this box will report the same obstacle, such as IDs that were left out.
    if obstacle := membership_obstacle(reader, to_assign=True):
        if task.redo:
            raise DamagedLakeError(f"It is damaged, and cannot be made again: {obstacle}")
        return None
    if task.previous and task.still_fits:
        stored = msgspec.structs.replace(task.previous, signature=task.signature)
        return ConversionResult(stored, "unchanged", NO_TRAFFIC, [])
    header = TableHeader(reader.a, reader.size)
    attributes = {"/": {"basis": Attribute.from_value(membership_fingerprint(reader))}}
    try:
        with (
            memory.reserve(assignment_memory_needed(reader), f"Ingesting {task.label}"),
            reader.storage.durable() as writer,
        ):
            # The owners are chunked like the particle columns that they are read with.
            chunk_rows = dict.fromkeys(types_with_positions(reader), CHUNK_ROWS)
            tables = TableSet(header, member_tables(reader), attributes, chunk_rows=chunk_rows)
            manifest = write_packed_tables(writer, task.data_folder(folder_id), tables, [], {})
    except BaseException:
        with suppress(StorageError):
            reader.storage.delete(task.data_folder(folder_id))
        raise
    stored = summarise_tables(manifest, MEMBERS, reader.snapshot, folder_id, task.signature)
    action: Action = "replaced" if task.previous else "ingested"
    if task.redo:
        action = "repaired"
    traffic = Traffic(files_written=count_files(manifest), bytes_written=stored.bytes)
    return ConversionResult(stored, action, traffic, [])


def plan_membership(
    log: CommitLog | None, boxes: Iterable[BoxKey], planned: Iterable[tuple[Conversion, Outcome]]
) -> Iterator[Outcome]:
    """Yield the outcomes that `update_membership` is expected to have after some conversions.

    `planned` pairs each conversion with its estimate.
    """
    conversions, estimates = {}, {}
    for conversion, estimate in planned:
        conversions[conversion.key], estimates[conversion.key] = conversion, estimate
    for box in sorted(boxes):
        run, number = box
        contents = log.run_contents(run) if log and run in log.runs else None
        stored = {
            product: contents.stored_product(product, number) if contents else None
            for product in (*_INPUTS, MEMBERS)
        }
        new_inputs = {
            product: conversions[run, product, number]
            for product in _INPUTS
            if (run, product, number) in conversions
        }
        if not all(stored[product] or product in new_inputs for product in _INPUTS):
            continue
        action: Action | None = "planned"
        if log and not new_inputs:
            action = next(map(_predicted_action, _membership_tasks(log, [box])), None)
        elif (
            not stored[MEMBERS]
            and SUBFIND in new_inputs
            and _leaves_out_inputs(new_inputs[SUBFIND])
        ):
            action = None
        elif stored[MEMBERS] and all(map(_only_adds_fields, new_inputs.values())):
            action = "unchanged"
        elif is_nbody(run[0]) and SNAPSHOT in new_inputs and _leaves_out_ids(new_inputs[SNAPSHOT]):
            # The catalogs of N-body runs list their members by ID.
            action = "planned" if stored[MEMBERS] else None
        if action == "planned":
            snapshot = stored[SNAPSHOT]
            size = snapshot.bytes if snapshot else estimates[run, SNAPSHOT, number].bytes_written
            traffic = Traffic(
                files_written=_TYPICAL_FILES, bytes_written=int(_TYPICAL_SHARE * size)
            )
            yield _outcome(box, action, traffic)
        elif action:
            yield _outcome(box, action)


def _predicted_action(task: _MembershipTask) -> Action | None:
    """Return "unchanged" or "planned" for a task, or None if its membership cannot be built."""
    with suppress(LakeError):
        if not task.is_up_to_date and membership_obstacle(task.reader, to_assign=True):
            return None
        if task.is_up_to_date or task.still_fits:
            return "unchanged"
    return "planned"


def _only_adds_fields(conversion: Conversion) -> bool:
    """Return whether a conversion merely adds fields to a stored product from the same files."""
    stored = conversion.previous
    return stored is not None and not stored.dropped and stored.signature == conversion.signature


def _leaves_out_inputs(conversion: Conversion) -> bool:
    """Return whether a catalog is being converted without all the columns that membership reads."""
    if conversion.previous and conversion.previous.complete:
        return False
    return not all(conversion.choice.reads(*name.split("/")) for name in CATALOG_INPUTS)


def _leaves_out_ids(conversion: Conversion) -> bool:
    """Return whether a snapshot is being converted without its particle IDs."""
    return conversion.fields is not None and PARTICLE_IDS not in conversion.fields
