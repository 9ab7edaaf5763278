"""Choosing where conversions run: on the active cluster, on threads, or in worker processes."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from camels_lake.execution.active import active_client, active_worker
from camels_lake.execution.tasks import run_each
from camels_lake.execution.worker_processes import run_in_worker_process, worker_count
from camels_lake.ingestion.conversion.convert import convert
from camels_lake.ingestion.conversion.packed_tables import table_memory_needed
from camels_lake.ingestion.planning.plan import Conversion
from camels_lake.runtime.memory import memory
from camels_lake.store.storage import Storage
from camels_lake.upkeep.report import ConversionResult

# A Subfind catalog has about 70 datasets in each file, and h5py opens them one at a time in a whole
# process. Workers are started if that would take longer than they take to start.
_SECONDS_PER_FILE, _SECONDS_PER_CATALOG = 0.0035, 0.02
START_SECONDS = 1.0


def convert_all(
    jobs: list[Conversion], storage: Storage, scratch: Path, progress: bool
) -> Iterator[tuple[Conversion, ConversionResult | Exception]]:
    """Yield each job with what it wrote, or with the exception that it raised, as they finish."""
    work = partial(convert, storage=storage, scratch=scratch)
    run = partial(
        run_each, name=_task_name, progress=progress, at_once=jobs[0].files.max_concurrent
    )
    catalogs = [job for job in jobs if job.product == "subfind"]
    if not _should_use_processes(catalogs):
        yield from run(work, jobs, label="Ingesting")
        return
    if others := [job for job in jobs if job.product != "subfind"]:
        yield from run(work, others, label="Ingesting")
    delegate = partial(_convert_in_worker, work)
    yield from run(delegate, catalogs, label="Ingesting catalogs", threads=worker_count())


def _should_use_processes(catalogs: list[Conversion]) -> bool:
    """A cluster has its own processes, and downloads are limited by their server."""
    if active_client() or active_worker() or any(job.files.max_concurrent for job in catalogs):
        return False
    files = sum(len(job.files.paths) for job in catalogs)
    serial_seconds = files * _SECONDS_PER_FILE + len(catalogs) * _SECONDS_PER_CATALOG
    return len(catalogs) > 1 and serial_seconds > START_SECONDS and worker_count() > 1


def _convert_in_worker(
    work: Callable[[Conversion], ConversionResult], job: Conversion
) -> ConversionResult:
    with memory.reserve(table_memory_needed(job), f"Ingesting {job.label}"):
        return run_in_worker_process(work, job)


def _task_name(job: Conversion) -> str:
    return f"ingest-{job.product.replace('_', '-')}"
