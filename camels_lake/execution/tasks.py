"""Running eager work, such as ingestion, on the active Dask client or on local threads."""

import sys
import traceback
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from camels_lake.errors import LakeError, ResourceError, clear_tracebacks, message_of
from camels_lake.execution.active import active_client, active_worker
from camels_lake.execution.dashboard_events import TaskReporter, announce_failure
from camels_lake.execution.progress_bar import ProgressBar, ProgressCount
from camels_lake.runtime.threads import WAKE_EVERY, cores

if TYPE_CHECKING:
    from distributed import Client

T = TypeVar("T")
R = TypeVar("R")

# Each item fans out on the shared pool, so a few at once fill any number of cores.
MOST_LOCAL_ITEMS = 8
FEWEST_FUTURES = 64  # a cluster's scheduler is kept supplied with at least so many items
_is_inline = ContextVar("is_inline", default=False)


def prepare_process() -> None:
    """Limit this process's memory budget to that of its Dask worker. Call first in every task.

    Outside a Dask worker, this does nothing.
    """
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
    """Call `work` on each item, and yield (item, result or exception) in order of completion.

    The calls run on the active Dask client, or else on local threads. Once the caller is
    interrupted or closes the iterator, no more items start.

    Parameters
    ----------
    work, items
        The function, and the argument of each call.
    name
        The prefix of each task's Dask key, or a function that returns it for an item.
    label, progress
        The label of the progress bar, and whether to show the bar.
    at_once
        The most items that may be in progress at a time.
    threads
        Without a cluster, how many items to run at a time instead of the usual number. This is
        for work that does not itself fan out on the shared thread pool.
    """
    queue = deque(items)
    client = active_client()
    task_name = name if callable(name) else lambda _: name
    runner = partial(_run_on_cluster, client) if client else partial(_run_on_threads, threads)
    if _is_inline.get():
        runner = partial(_run_inline)
    outcomes = runner(work, queue, task_name, at_once)
    done, total = 0, len(queue)
    bar = ProgressBar(lambda: ProgressCount(label, done, total)) if progress else nullcontext()
    with bar, closing(outcomes):
        for item, outcome in outcomes:
            done += 1
            if isinstance(outcome, Exception):
                announce_failure(task_name(item), getattr(item, "label", ""), message_of(outcome))
            yield item, outcome


@contextmanager
def in_calling_thread() -> Iterator[None]:
    """Make `run_each` do its work in this thread while the block runs.

    That is for a task which ingests what it lacks: it has its own worker, memory and leases.
    """
    token = _is_inline.set(True)
    try:
        yield
    finally:
        _is_inline.reset(token)


def _run_inline(
    work: Callable[[T], R], queue: deque[T], name: Callable[[T], str], at_once: int | None
) -> Generator[tuple[T, R | Exception], None, None]:
    """Work through `queue` in this thread, and yield (item, result or exception) for each."""
    for item in queue:
        try:
            yield item, work(item)
        except Exception as error:
            yield item, error


def items_at_once(limit: int | None) -> int:
    """Return how many items `run_each` runs at a time, here or on the cluster, up to `limit`."""
    client = active_client()
    width = max(1, sum(client.nthreads().values())) if client else min(cores(), MOST_LOCAL_ITEMS)
    return min(width, limit or width)


def _run_item(work: Callable[[T], R], item: T, name: str) -> R | Exception:
    """Return `work(item)` or the exception that it raises. Report a success to the dashboard."""
    prepare_process()
    try:
        with TaskReporter(name).counting():
            return work(item)
    except Exception as error:
        return portable_exception(error)


def portable_exception(error: Exception) -> Exception:
    """Prepare an exception to be raised later or in another process, and return it.

    Its frames' local variables are released. On a worker, the traceback of an unexpected error is
    added as a note.
    """
    if active_worker() and not isinstance(error, LakeError):  # pickling drops the traceback
        error.add_note("On the worker:\n" + "".join(traceback.format_tb(error.__traceback__)))
    clear_tracebacks(error)
    return error


def warn_user(message: str) -> None:
    """Issue a `RuntimeWarning`, which a Dask worker forwards to the client."""
    if active_worker():
        from distributed import warn as forward

        forward(message, RuntimeWarning)
    else:
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _run_on_threads(
    threads: int | None,
    work: Callable[[T], R],
    queue: deque[T],
    name: Callable[[T], str],
    at_once: int | None,
) -> Generator[tuple[T, R | Exception], None, None]:
    """Work through `queue` on local threads, and yield (item, outcome) as each item finishes.

    An outcome is the result or the exception. Items are removed from `queue` as they start, and at
    most `threads` and at most `at_once` run at a time.
    """
    width = min(threads, at_once or threads) if threads else items_at_once(at_once)
    pool = ThreadPoolExecutor(width, "camels-lake-task")
    running: dict[Future[R | Exception], T] = {}
    try:
        while queue or running:
            while queue and len(running) < width:
                item = queue.popleft()
                running[pool.submit(_run_item, work, item, name(item))] = item
            for future in wait(running, WAKE_EVERY, FIRST_COMPLETED).done:
                yield running.pop(future), future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _run_on_cluster(
    client: "Client",
    work: Callable[[T], R],
    queue: deque[T],
    name: Callable[[T], str],
    at_once: int | None,
) -> Generator[tuple[T, R | Exception], None, None]:
    """Work through `queue` on a cluster, and yield (item, result or exception) as each finishes.

    Items whose worker died are run again at the end, one at a time. If the worker dies again, the
    item's outcome is a `ResourceError`.
    """
    from distributed import KilledWorker

    width = at_once or max(FEWEST_FUTURES, 2 * sum(client.nthreads().values()))
    # Dask blames a worker's death on every task that the worker had been given.
    suspects: deque[T] = deque()
    with closing(_submit_in_turn(client, work, queue, name, width)) as outcomes:
        for item, outcome in outcomes:
            if isinstance(outcome, KilledWorker):
                suspects.append(item)
            else:
                yield item, outcome
    with closing(_submit_in_turn(client, work, suspects, name, 1)) as outcomes:
        for item, outcome in outcomes:
            if isinstance(outcome, KilledWorker):
                outcome = ResourceError(
                    "Every worker that ran this task died, most likely for lack of memory. "
                    "Use fewer, larger workers."
                )
            yield item, outcome


def _submit_in_turn(
    client: "Client", work: Callable[[T], R], queue: deque[T], name: Callable[[T], str], width: int
) -> Generator[tuple[T, R | Exception], None, None]:
    """Submit the items of `queue`, at most `width` at a time, and yield each (item, outcome).

    An outcome is the result or the exception, in order of completion. Items are removed from
    `queue` as they are submitted. Closing the generator cancels those that are unfinished.
    """
    from distributed import as_completed

    running: dict[Any, T] = {}
    finished = as_completed(loop=client.loop)
    try:
        while queue or running:
            while queue and len(running) < width:
                item = queue.popleft()
                # Inside a partial, the item is safe from Dask's search for keys and tasks.
                call = partial(_run_item, work, item, name(item))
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
