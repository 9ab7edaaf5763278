"""Running conversions and committing each as it finishes."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec
import platformdirs

from camels_lake.errors import LakeError, SourceError
from camels_lake.execution.tasks import run_each
from camels_lake.ingestion.convert import convert
from camels_lake.ingestion.plan import Job
from camels_lake.ingestion.report import Converted, Report
from camels_lake.store.log import Log
from camels_lake.store.manifest import manifest_key
from camels_lake.store.storage import Folder, Location, Storage
from camels_lake.store.units import unit_prefix


def scratch_folder(storage: Storage, named: Location | None, *, writing: bool = True) -> Path:
    """Not the system's temporary folder, which is often held in memory."""
    if named is not None:
        return Path(named).expanduser().absolute()
    if writing and isinstance(storage, Folder):
        return storage.root / "scratch"
    return platformdirs.user_cache_path("camels_lake") / "scratch"


def message_of(error: Exception) -> str:
    return str(error) if isinstance(error, LakeError) else f"{type(error).__name__}: {error}"


def group_aliases(jobs: list[Job]) -> list[list[Job]]:
    """Group the jobs whose files are the very same, as when 1P runs link to the fiducial."""
    groups = defaultdict(list)
    for job in jobs:
        try:
            files: object = tuple((status.st_dev, status.st_ino) for status in job.files.status())
        except SourceError:
            files = job.label
        groups[job.product, files, job.signature, job.previous and job.previous.attempt].append(job)
    return list(groups.values())


def publish(jobs: list[Job], log: Log, scratch: Path, report: Report, progress: bool) -> None:
    work = functools.partial(convert, storage=log.storage, scratch=scratch)
    while jobs:
        groups, jobs = {group[0].label: group for group in group_aliases(jobs)}, []
        originals = [group[0] for group in groups.values()]
        for job, converted in run_each(
            work, originals, name=_task_name, describe="Ingesting", progress=progress
        ):
            same_files = groups[job.label]
            if isinstance(converted, Exception):
                message = message_of(converted)
                report.outcomes += [each.outcome("failed", message) for each in same_files]
            elif _commit(job, converted, log, report):
                for alias, copy in _copies(job, converted, same_files[1:], log.storage):
                    if not _commit(alias, copy, log, report):
                        jobs.append(_again(alias, log))
            else:
                jobs += [_again(each, log) for each in same_files]
    log.checkpoint()


def _task_name(job: Job) -> str:
    return f"ingest-{job.product.replace('_', '-')}"


def _commit(job: Job, converted: Converted, log: Log, report: Report) -> bool:
    unit = converted.unit
    if not log.commit(job.run, unit, job.previous.attempt if job.previous else None, job.product):
        log.storage.delete(unit_prefix(job.run, job.snapshot, unit.attempt, job.product))
        return False
    action = "repaired" if job.redo else converted.action
    report.outcomes.append(job.outcome(action, "", converted.traffic))
    report.notes += converted.notes
    return True


def _again(job: Job, log: Log) -> Job:
    """Another writer published the unit first, perhaps with other fields. Build on theirs."""
    return replace(job, previous=log.units(job.run.key, job.product).get(job.snapshot))


def _copies(
    job: Job, converted: Converted, aliases: list[Job], storage: Storage
) -> Iterator[tuple[Job, Converted]]:
    """An alias gets a manifest of its own that names the original's columns."""

    def key(owner: Job) -> str:
        prefix = unit_prefix(owner.run, owner.snapshot, converted.unit.attempt, job.product)
        return manifest_key(prefix, job.product)

    for alias in aliases:
        manifest = storage.read(key(job))
        assert manifest is not None
        with storage.durable() as writer:
            writer.write(key(alias), [manifest])
        unit = msgspec.structs.replace(converted.unit, snapshot=alias.snapshot)
        yield alias, Converted(unit, converted.action, (0, 0, 1, 0), [])
