"""Choosing where conversions run: on the active cluster, on threads, or in worker processes."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from camels_lake.errors import SourceError
from camels_lake.execution.active import active_client, active_worker
from camels_lake.execution.tasks import run_each
from camels_lake.execution.worker_processes import run_in_worker_process, worker_count
from camels_lake.ingestion.conversion.convert import convert
from camels_lake.ingestion.conversion.packed_tables import table_memory_needed
from camels_lake.ingestion.planning.plan import Conversion, ConversionResult
from camels_lake.runtime.memory import memory
from camels_lake.store.storage import Storage

# A Subfind catalog has about 70 datasets in each file, and h5py can open only one at a time in a
# process. Worker processes are used if that would take longer than they take to start.
_SECONDS_PER_FILE, _SECONDS_PER_CATALOG = 0.0035, 0.02
START_SECONDS = 1.0


def convert_all(
    conversions: list[Conversion],
    storage: Storage,
    scratch: Path,
    progress: bool,
    sizes: Mapping[str, int] | None = None,
) -> Iterator[tuple[Conversion, ConversionResult | Exception]]:
    """Run conversions in parallel, and yield each with its result or exception as it finishes.

    Many Subfind catalogs may go to worker processes, after the other products. `conversions` must
    not be empty, and nothing is committed. `sizes` are as in `convert_and_commit`.
    """
    work = partial(convert, storage=storage, scratch=scratch)
    run = partial(
        run_each,
        name=_task_name,
        progress=progress,
        size=lambda each: sizes[each.label] if sizes else _size_of_files(each),
        at_once=conversions[0].files.filesystem.connections,
    )
    catalogs = [conversion for conversion in conversions if conversion.product == "subfind"]
    if not _should_use_processes(catalogs):
        yield from run(work, conversions, label="Ingesting")
        return
    if others := [conversion for conversion in conversions if conversion.product != "subfind"]:
        yield from run(work, others, label="Ingesting")
    delegate = partial(_convert_in_worker, work)
    yield from run(delegate, catalogs, label="Ingesting catalogs", threads=worker_count())


def _should_use_processes(catalogs: list[Conversion]) -> bool:
    """Return whether worker processes would convert these Subfind catalogs sooner than threads.

    They never do on a cluster, which has its own processes, or for downloads, which their server
    limits.
    """
    is_remote = any(conversion.files.filesystem.is_remote for conversion in catalogs)
    if active_client() or active_worker() or is_remote:
        return False
    files = sum(len(conversion.files.paths) for conversion in catalogs)
    serial_seconds = files * _SECONDS_PER_FILE + len(catalogs) * _SECONDS_PER_CATALOG
    return len(catalogs) > 1 and serial_seconds > START_SECONDS and worker_count() > 1


def _convert_in_worker(
    work: Callable[[Conversion], ConversionResult], conversion: Conversion
) -> ConversionResult:
    """Run one conversion in a worker process, while its memory is reserved in this process."""
    with memory.reserve(table_memory_needed(conversion), f"Ingesting {conversion.label}"):
        return run_in_worker_process(work, conversion)


def _size_of_files(conversion: Conversion) -> int:
    """Return the bytes of a conversion's files, or 0 if they cannot be read, as it will report."""
    try:
        return conversion.files.size()
    except SourceError:
        return 0


def _task_name(conversion: Conversion) -> str:
    """Return the name under which a conversion appears on Dask's dashboard."""
    return f"ingest-{conversion.product.replace('_', '-')}"
