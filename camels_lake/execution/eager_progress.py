"""The progress of work that a call does at once, as opposed to that of lazy results."""

import multiprocessing
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from camels_lake.execution.active import active_client, active_worker
from camels_lake.execution.client_events import send_from_client
from camels_lake.execution.dashboard_events import BEGIN_TOPIC, END_TOPIC, STEP_TOPIC
from camels_lake.execution.progress_bar import ProgressBar, is_any_bar_open, is_progress_visible
from camels_lake.execution.tally import Progress, Tally
from camels_lake.runtime.transfers import current_listener, listening


@contextmanager
def announced_work(label: str, total: int, size: int, *, is_overall: bool = False) -> Iterator[str]:
    """Tell the active cluster, if any, of work of `total` items and `size` bytes. Yield its ID.

    The work counts as stopped if the block raises, and otherwise as finished.
    """
    work_id, client, is_complete = uuid.uuid4().hex, active_client(), False
    if client:
        send_from_client([(BEGIN_TOPIC, work_id, client.id, label, total, size, is_overall)])
    try:
        yield work_id
        is_complete = True
    finally:
        if client and client.status == "running":
            send_from_client([(END_TOPIC, work_id, is_complete)])


@contextmanager
def overall_progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show on the dashboard a piece of work that is made of all that this client does in the block.

    Yields a function that takes how many more of the `total` items are done. The bytes and failures
    are those of the parts.
    """
    with announced_work(label, total, 0, is_overall=True) as work_id:
        yield lambda count: send_from_client([(STEP_TOPIC, work_id, count)])


@contextmanager
def fetch_progress(label: str) -> Iterator[None]:
    """Show a bar of the bytes that the block fetches from a source, with their rate and time left.

    Nothing is shown inside a task, under another bar, or if the block ends quickly or fetches
    nothing.
    """
    is_in_task = (
        threading.current_thread() is not threading.main_thread()
        or multiprocessing.parent_process()
        or current_listener()
        or active_worker()
    )
    if is_in_task or is_any_bar_open() or not is_progress_visible():
        yield
        return
    tally = Tally(label, 1)
    tally.add_task(label)

    def measure() -> Progress | None:
        """Return the figures without a count of items, or None while there are no bytes."""
        progress = tally.measure()
        return progress._replace(total=0) if progress.total_bytes else None

    with ProgressBar(measure), listening(partial(tally.advance, label, 0)):
        yield
