"""Running conversions and committing each as it finishes."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import msgspec

from camels_lake.errors import SourceError, StorageError
from camels_lake.ingestion.conversion.dispatch import convert_all
from camels_lake.ingestion.planning.plan import Conversion
from camels_lake.runtime.environment import cache_folder
from camels_lake.store.data_folders import is_disk_full
from camels_lake.store.log import CommitLog
from camels_lake.store.manifest import manifest_key
from camels_lake.store.storage import Folder, Location, Storage, local_path
from camels_lake.store.stored_products import Run, StoredProduct, data_folder_path
from camels_lake.upkeep.report import ConversionResult, Outcome, Report


def scratch_folder(storage: Storage, named: Location | None, *, writing: bool = True) -> Path:
    """Not the system's temporary folder, which is often held in memory."""
    if named is not None:
        return local_path(named)
    if writing and isinstance(storage, Folder):
        return storage.root / "scratch"
    return cache_folder() / "scratch"


def group_aliases(jobs: list[Conversion]) -> list[list[Conversion]]:
    """Group the jobs whose files are the very same, as when 1P runs link to the fiducial."""
    groups = defaultdict(list)
    for job in jobs:
        try:
            files: object = tuple(
                (status.st_dev, status.st_ino) for status in job.files.stat_results()
            )
        except SourceError:
            files = job.label
        groups[job.product, files, job.signature, _version_of(job.previous)].append(job)
    return list(groups.values())


def convert_and_commit(
    jobs: list[Conversion], log: CommitLog, scratch: Path, report: Report, progress: bool
) -> None:
    while jobs:
        log.check_writable()
        groups, mark = {group[0].label: group for group in group_aliases(jobs)}, len(log.condemned)
        originals, again = [group[0] for group in groups.values()], []
        for job, converted in convert_all(originals, log.storage, scratch, progress):
            waiting = list(groups[job.label])
            error = converted if isinstance(converted, Exception) else None
            if isinstance(converted, ConversionResult):
                try:
                    _commit_with_aliases(waiting, converted, log, report)
                except StorageError as failure:
                    error = failure
            if error and not any(_was_disturbed(each, log, mark) for each in waiting):
                report.outcomes += [Outcome.failure(j.label, error, j.product) for j in waiting]
            else:
                again += waiting
        jobs = list(_remaining_conversions(again, log, report))
    log.checkpoint()


def _version_of(unit: StoredProduct | None) -> str | None:
    return unit.version if unit else None


def was_condemned(log: CommitLog, mark: int, stem: str) -> bool:
    """Whether gc may have removed a writer's files, since `log.condemned` had `mark` items."""
    with suppress(StorageError):
        log.catch_up()
    return any(prefix.startswith(stem) for prefix in log.condemned[mark:])


def _was_disturbed(job: Conversion, log: CommitLog, mark: int) -> bool:
    """Whether a failure may be gc's doing, or that of a writer who replaced what we built on."""
    if was_condemned(log, mark, data_folder_path(job.run, job.snapshot, "", job.product)):
        return True
    return _version_of(log.stored_product(job.run.key, job.product, job.snapshot)) != _version_of(
        job.previous
    )


def commit_data_folder(
    log: CommitLog, run: Run, product: str, unit: StoredProduct, previous: StoredProduct | None
) -> bool:
    """Publish an attempt in place of `previous`, or else remove it. False means: start again."""

    def discard() -> None:
        if not (previous and previous.attempt == unit.attempt):
            log.storage.delete(data_folder_path(run, unit.snapshot, unit.attempt, product))

    try:
        done = log.commit(run, unit, _version_of(previous), product)
    except StorageError as error:
        if is_disk_full(error):  # after any other failure the entry may yet arrive
            discard()
        raise
    if not done:
        discard()
    return done


def _commit_with_aliases(
    waiting: list[Conversion], converted: ConversionResult, log: CommitLog, report: Report
) -> None:
    """Commit the first job and then its aliases, taking each that succeeds off the list."""
    original = waiting[0]
    for job in list(waiting):
        own = converted if job is original else write_alias(original, converted, job, log.storage)
        if own and commit_data_folder(log, job.run, job.product, own.unit, job.previous):
            waiting[:] = [each for each in waiting if each is not job]
            action = "repaired" if job.redo else "restored" if job.restores else own.action
            report.outcomes.append(job.outcome(action, own.traffic))
            report.notes += own.notes
        elif job is original:
            return


def _remaining_conversions(
    jobs: list[Conversion], log: CommitLog, report: Report
) -> Iterator[Conversion]:
    """Another writer may have published a unit first, perhaps with other fields. Build on that."""
    for job in jobs:
        unit = log.stored_product(job.run.key, job.product, job.snapshot)
        whole = unit and unit.signature == job.signature and unit.complete and not unit.dropped
        if whole and not job.redo and not job.adopts(unit):
            report.outcomes.append(job.outcome("unchanged"))
        else:
            yield replace(job, previous=unit)


class _ProductAddress(Protocol):
    @property
    def run(self) -> Run: ...
    @property
    def snapshot(self) -> int: ...
    @property
    def product(self) -> str: ...


def write_alias(
    job: _ProductAddress, converted: ConversionResult, alias: _ProductAddress, storage: Storage
) -> ConversionResult | None:
    """An alias gets a manifest of its own that names the original's columns, unless that went."""

    def key(owner: _ProductAddress) -> str:
        prefix = data_folder_path(owner.run, owner.snapshot, converted.unit.attempt, job.product)
        return manifest_key(prefix, job.product)

    manifest = storage.read(key(job))
    if manifest is None:
        return None
    with storage.durable() as writer:
        writer.write(key(alias), [manifest])
    unit = msgspec.structs.replace(converted.unit, snapshot=alias.snapshot)
    return ConversionResult(unit, converted.action, (0, 0, 1, 0), [])
