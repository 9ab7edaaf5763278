"""Choosing where conversions run: on the active cluster, on threads, or in worker processes."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from camels_lake.execution.active import active_client, active_worker
from camels_lake.execution.processes import in_worker, worker_count
from camels_lake.execution.tasks import run_each
from camels_lake.ingestion.convert import convert
from camels_lake.ingestion.plan import Job
from camels_lake.ingestion.report import Converted
from camels_lake.ingestion.sheets import memory_for
from camels_lake.resources import memory
from camels_lake.store.storage import Storage

# A Subfind catalog has about 70 datasets in each file, and h5py opens them one at a time in a whole
# process. Workers are started if that would take longer than they take to start.
_SECONDS_PER_FILE, _SECONDS_PER_CATALOG = 0.0035, 0.02
START_SECONDS = 1.0


def convert_all(
    jobs: list[Job], storage: Storage, scratch: Path, progress: bool
) -> Iterator[tuple[Job, Converted | Exception]]:
    """Yield each job with what it wrote, or with the exception that it raised, as they finish."""
    work = partial(convert, storage=storage, scratch=scratch)
    run = partial(run_each, name=_task_name, progress=progress, at_once=jobs[0].files.at_once)
    catalogs = [job for job in jobs if job.product == "subfind"]
    if not _is_worth_processes(catalogs):
        yield from run(work, jobs, describe="Ingesting")
        return
    if others := [job for job in jobs if job.product != "subfind"]:
        yield from run(work, others, describe="Ingesting")
    delegate = partial(_convert_in_worker, work)
    yield from run(delegate, catalogs, describe="Ingesting catalogs", threads=worker_count())


def _is_worth_processes(catalogs: list[Job]) -> bool:
    """A cluster has its own processes, and downloads are limited by their server."""
    if active_client() or active_worker() or any(job.files.at_once for job in catalogs):
        return False
    files = sum(len(job.files.paths) for job in catalogs)
    serial_seconds = files * _SECONDS_PER_FILE + len(catalogs) * _SECONDS_PER_CATALOG
    return len(catalogs) > 1 and serial_seconds > START_SECONDS and worker_count() > 1


def _convert_in_worker(work: Callable[[Job], Converted], job: Job) -> Converted:
    with memory.reserve(memory_for(job), f"Ingesting {job.label}"):
        return in_worker(work, job)


def _task_name(job: Job) -> str:
    return f"ingest-{job.product.replace('_', '-')}"
