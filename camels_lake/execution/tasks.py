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

from camels_lake.errors import LakeError, clear_tracebacks
from camels_lake.execution.active import active_client, active_worker
from camels_lake.execution.client_events import send_from_client
from camels_lake.execution.dashboard_events import FAILED_TOPIC
from camels_lake.execution.eager_progress import announced_work
from camels_lake.execution.outcome_reports import outcome_sender
from camels_lake.execution.progress_bar import ProgressBar
from camels_lake.execution.tally import Progress, Tally
from camels_lake.execution.task_descriptions import WorkKind
from camels_lake.execution.task_reports import TaskReporter, running_task
from camels_lake.execution.tracked_tasks import TrackedCall
from camels_lake.execution.worker_deaths import killed_worker_error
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
    size: Callable[[T], int] = lambda _: 0,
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
        The work's label in its progress bar and on the dashboard, and whether to show the bar.
    size
        A function that returns the bytes that an item is expected to read.
    at_once
        The most items that may be in progress at a time.
    threads
        Without a cluster, how many items to run at a time instead of the usual number. This is
        for work that does not itself fan out on the shared thread pool.
    """
    if _is_inline.get():
        yield from _run_inline(work, items)
        return
    queue = deque((item, size(item)) for item in items)
    if not queue:
        return
    client, sender = active_client(), outcome_sender()
    total, total_size = len(queue), sum(item_size for _, item_size in queue)
    if sender:
        sender.send(everything=True)  # these belong to the work before this one
    with announced_work(label, total, total_size) as work_id:

        def call_of(item: T, item_size: int) -> TrackedCall:
            """Return the function of an item's task."""
            kind = WorkKind(name(item) if callable(name) else name, label, work_id=work_id)
            # Inside a partial, the item is safe from Dask's search for keys and tasks.
            call = partial(_run_item, work, item, kind.name, lists_failures=sender is None)
            return TrackedCall(call, kind, size=item_size, label=label_of(item))

        outcomes: Generator[tuple[T, R | Exception], None, None]
        measure: Callable[[], Progress | None]
        if client:
            from camels_lake.execution.cluster_progress import poll_work

            outcomes = _run_on_cluster(client, call_of, queue, at_once)
            measure = partial(poll_work, client, work_id)
        else:
            tally = Tally(label, total, total_size)
            outcomes = _run_on_threads(threads, call_of, queue, at_once, tally)
            measure = tally.measure
        if sender:
            sender.work_id = work_id
        with ProgressBar(measure) if progress else nullcontext(), closing(outcomes):
            for outcome in outcomes:
                yield outcome
                if sender:
                    sender.send()
            if sender:
                sender.send(everything=True)


def label_of(item: object) -> str:
    """Return an item's name in messages, which is its `label`, or "" if it has none."""
    label = getattr(item, "label", "")
    return label if isinstance(label, str) else ""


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


def _run_inline(work: Callable[[T], R], items: Iterable[T]) -> Iterator[tuple[T, R | Exception]]:
    """Yield (item, result or exception) for each item, working in this thread."""
    for item in items:
        try:
            yield item, work(item)
        except Exception as error:
            yield item, error


def items_at_once(limit: int | None) -> int:
    """Return how many items `run_each` runs at a time, here or on the cluster, up to `limit`."""
    client = active_client()
    width = max(1, sum(client.nthreads().values())) if client else min(cores(), MOST_LOCAL_ITEMS)
    return min(width, limit or width)


def _run_item(work: Callable[[T], R], item: T, name: str, *, lists_failures: bool) -> R | Exception:
    """Return `work(item)` or the exception that it raises, and report either to the dashboard."""
    prepare_process()
    try:
        with TaskReporter(name, lists_failures=lists_failures).reading(label_of(item)):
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
    call_of: Callable[[T, int], TrackedCall],
    queue: deque[tuple[T, int]],
    at_once: int | None,
    tally: Tally,
) -> Generator[tuple[T, Any], None, None]:
    """Work through `queue` on local threads, and yield (item, outcome) as each item finishes.

    An outcome is the result or the exception. Items are removed from `queue` as they start, and at
    most `threads` and at most `at_once` run at a time. Their progress goes to `tally`.
    """

    def run(call: TrackedCall) -> Any:
        """Return the outcome of one item's call, and count it."""
        tally.add_task(call, size=call.size)
        with running_task(partial(tally.advance, call)):
            outcome = call.function()
        tally.finish(call, failed=isinstance(outcome, Exception))
        return outcome

    width = min(threads, at_once or threads) if threads else items_at_once(at_once)
    pool = ThreadPoolExecutor(width, "camels-lake-task")
    running: dict[Future[Any], T] = {}
    try:
        while queue or running:
            while queue and len(running) < width:
                item, size = queue.popleft()
                running[pool.submit(run, call_of(item, size))] = item
            for future in wait(running, WAKE_EVERY, FIRST_COMPLETED).done:
                yield running.pop(future), future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _run_on_cluster(
    client: "Client",
    call_of: Callable[[T, int], TrackedCall],
    queue: deque[tuple[T, int]],
    at_once: int | None,
) -> Generator[tuple[T, Any], None, None]:
    """Work through `queue` on a cluster, and yield (item, result or exception) as each finishes.

    Items that Dask gives up on, since their workers died, are run again at the end, one at a time.
    If the worker dies again, the item's outcome is a `ResourceError`.
    """
    from distributed import KilledWorker

    width = at_once or max(FEWEST_FUTURES, 2 * sum(client.nthreads().values()))
    # Dask blames a worker's death on every task that the worker had been given.
    suspects: deque[tuple[T, int]] = deque()
    with closing(_submit_in_turn(client, call_of, queue, width)) as outcomes:
        for (item, size), outcome in outcomes:
            if isinstance(outcome, KilledWorker):
                suspects.append((item, size))
            else:
                yield item, outcome
    with closing(_submit_in_turn(client, call_of, suspects, 1)) as outcomes:
        for (item, size), outcome in outcomes:
            if isinstance(outcome, KilledWorker):
                call = call_of(item, size)
                outcome = killed_worker_error(call.label)
                message = None if outcome_sender() else str(outcome)
                send_from_client([(FAILED_TOPIC, call.kind.name, "", "", call.label, message)])
            yield item, outcome


def _submit_in_turn(
    client: "Client",
    call_of: Callable[[T, int], TrackedCall],
    queue: deque[tuple[T, int]],
    width: int,
) -> Generator[tuple[tuple[T, int], Any], None, None]:
    """Submit the items of `queue`, at most `width` at a time, and yield each with its outcome.

    An outcome is the result or the exception, in order of completion. Items are removed from
    `queue` as they are submitted. Closing the generator cancels those that are unfinished.
    """
    from distributed import as_completed

    running: dict[Any, tuple[T, int]] = {}
    finished = as_completed(loop=client.loop)
    try:
        while queue or running:
            while queue and len(running) < width:
                entry = queue.popleft()
                call = call_of(*entry)
                future = client.submit(call, key=f"{call.kind.name}-{uuid.uuid4().hex}", pure=False)
                running[future] = entry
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
