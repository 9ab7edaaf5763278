"""Runs eager jobs, such as ingestion, on the active Dask client or on local threads."""

import sys
import traceback
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from camels_lake.errors import LakeError, ResourceError, clear_tracebacks, message_of
from camels_lake.execution.active import active_client, active_worker
from camels_lake.execution.dashboard_events import TaskReporter, announce_failure
from camels_lake.execution.progress_bar import ProgressCount, show_progress
from camels_lake.runtime.threads import WAKE_EVERY, cores

if TYPE_CHECKING:
    from distributed import Client

T = TypeVar("T")
R = TypeVar("R")

# Each item fans out on the shared pool, so a few at once fill any number of cores.
MOST_LOCAL_ITEMS = 8
FEWEST_FUTURES = 64


def prepare_process() -> None:
    """Call first in every task: on a Dask worker, ties the memory budget to the worker's limit."""
    if "distributed" in sys.modules:
        from camels_lake.execution.worker_memory import prepare_worker

        prepare_worker()


def run_each(
    work: Callable[[T], R],
    items: Iterable[T],
    *,
    name: str | Callable[[T], str],
    label: str,
    progress: bool = True,
    at_once: int | None = None,
    threads: int | None = None,
) -> Iterator[tuple[T, R | Exception]]:
    """Yield each item with `work(item)`, or with the exception it raised, as they finish.

    `name`, or what it gives for an item, prefixes the task's key. `describe` labels the progress
    bar. No more than `at_once` items are in progress. Once the caller is interrupted or closes
    the iterator, no more items start. Without a cluster, `threads` replaces the usual number of
    items in progress, for work that does not fan out on the shared pool.
    """
    todo = deque(items)
    client = active_client()
    named = name if callable(name) else lambda _: name
    runner = partial(_on_cluster, client) if client else partial(_on_threads, threads)
    outcomes = runner(work, todo, named, at_once)
    done, total = 0, len(todo)
    bar = show_progress(lambda: ProgressCount(label, done, total)) if progress else nullcontext()
    with bar, closing(outcomes):
        for item, outcome in outcomes:
            done += 1
            if isinstance(outcome, Exception):
                announce_failure(named(item), getattr(item, "label", ""), message_of(outcome))
            yield item, outcome


def items_at_once(limit: int | None) -> int:
    """How many items `run_each` has in progress on one machine, or on all of a cluster."""
    client = active_client()
    width = max(1, sum(client.nthreads().values())) if client else min(cores(), MOST_LOCAL_ITEMS)
    return min(width, limit or width)


def _attempt(work: Callable[[T], R], item: T, name: str) -> R | Exception:
    prepare_process()
    try:
        with TaskReporter(name).counting():
            return work(item)
    except Exception as error:
        return portable_exception(error)


def portable_exception(error: Exception) -> Exception:
    """An exception, made fit to be raised later and elsewhere."""
    if active_worker() and not isinstance(error, LakeError):  # pickling drops the traceback
        error.add_note("On the worker:\n" + "".join(traceback.format_tb(error.__traceback__)))
    clear_tracebacks(error)
    return error


def warn_user(message: str) -> None:
    """From a worker, the warning goes to the client."""
    if active_worker():
        from distributed import warn as forward

        forward(message, RuntimeWarning)
    else:
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _on_threads(
    threads: int | None,
    work: Callable[[T], R],
    todo: deque[T],
    name: Callable[[T], str],
    at_once: int | None,
) -> Generator[tuple[T, R | Exception], None, None]:
    width = min(threads, at_once or threads) if threads else items_at_once(at_once)
    pool = ThreadPoolExecutor(width, "camels-lake-task")
    running: dict[Future[R | Exception], T] = {}
    try:
        while todo or running:
            while todo and len(running) < width:
                item = todo.popleft()
                running[pool.submit(_attempt, work, item, name(item))] = item
            for future in wait(running, WAKE_EVERY, FIRST_COMPLETED).done:
                yield running.pop(future), future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _on_cluster(
    client: "Client",
    work: Callable[[T], R],
    todo: deque[T],
    name: Callable[[T], str],
    at_once: int | None,
) -> Generator[tuple[T, R | Exception], None, None]:
    from distributed import KilledWorker

    width = at_once or max(FEWEST_FUTURES, 2 * sum(client.nthreads().values()))
    # Dask blames a death on every task that the worker held, so suspects get a turn alone.
    suspects: deque[T] = deque()
    with closing(_submit(client, work, todo, name, width)) as outcomes:
        for item, outcome in outcomes:
            if isinstance(outcome, KilledWorker):
                suspects.append(item)
            else:
                yield item, outcome
    with closing(_submit(client, work, suspects, name, 1)) as outcomes:
        for item, outcome in outcomes:
            if isinstance(outcome, KilledWorker):
                outcome = ResourceError(
                    "Every worker that ran this task died, most likely for lack of memory. "
                    "Use fewer, larger workers."
                )
            yield item, outcome


def _submit(
    client: "Client", work: Callable[[T], R], todo: deque[T], name: Callable[[T], str], width: int
) -> Generator[tuple[T, R | Exception], None, None]:
    """Work through `todo` with at most `width` futures on the scheduler."""
    from distributed import as_completed

    running: dict[Any, T] = {}
    finished = as_completed(loop=client.loop)
    try:
        while todo or running:
            while todo and len(running) < width:
                item = todo.popleft()
                # Inside a partial, the item is safe from Dask's search for keys and tasks.
                call = partial(_attempt, work, item, name(item))
                future = client.submit(call, key=f"{name(item)}-{uuid.uuid4().hex}", pure=False)
                running[future] = item
                finished.add(future)
            future = next(finished)
            try:
                outcome = future.result()
            except Exception as error:
                outcome = error
            future.release()
            yield running.pop(future), outcome
    finally:
        if running and client.status == "running":
            client.cancel(list(running))
