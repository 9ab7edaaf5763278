"""Progress bars for lazy results, whichever call computes them.

Dask's local schedulers report to a callback, which is here. A distributed scheduler reports through
a plugin, which is in `progress_plugin.py`. Neither changes a graph.
"""

import logging
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import dask.config
from dask.callbacks import Callback
from dask.task_spec import GraphNode
from dask.typing import Key

from camels_lake.execution.progress_bar import ProgressBar, is_progress_visible, lazy_bars_wanted
from camels_lake.execution.tally import Tally
from camels_lake.execution.task_descriptions import DescribedCall, find_tracked, tally_of
from camels_lake.execution.tracked_tasks import local_reports

_CLIENT_PRELOAD = "camels_lake.execution.cluster_progress"


def show_bars() -> None:
    """From now on, show a bar whenever a computation has tasks with a `TrackedCall`.

    This does nothing where no bar would be seen, as in a batch job.
    """
    if not is_progress_visible():
        return
    lazy_bars_wanted.set()
    _local_bars.register()
    _watch_later_clients()
    if "distributed" in sys.modules:  # otherwise there is no client, and the import is slow
        from camels_lake.execution.cluster_progress import watch_existing_clients

        watch_existing_clients()


def _watch_later_clients() -> None:
    """Add our preload to Dask's settings, so that clients created from now on show bars.

    Dask's log messages about that preload are also silenced. A second call does nothing.
    """
    setting = "distributed.client.preload"
    preloads = dask.config.get(setting, None) or []
    if isinstance(preloads, str):
        preloads = [preloads]
    if _CLIENT_PRELOAD in preloads:
        return
    dask.config.set({setting: [*preloads, _CLIENT_PRELOAD]})
    logging.getLogger("distributed.preloading").addFilter(_is_worth_logging)
    arguments = dask.config.get(f"{setting}-argv", None)
    if arguments and not isinstance(arguments[0], str):  # Dask then needs a list for each preload
        dask.config.set({f"{setting}-argv": [*arguments, []]})


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Return False for Dask's notices about our preload, which every new client would print."""
    return record.levelno > logging.INFO or _CLIENT_PRELOAD not in record.getMessage()


class _Computation(NamedTuple):
    """A computation on a local scheduler: its tracked calls by task, its tally and its bar."""

    tracked: dict[Key, list[DescribedCall]]
    tally: Tally
    bar: ProgressBar


class _LocalBars(Callback):
    """The Dask callback that shows a bar for each computation on a local scheduler.

    The methods' names start with an underscore because Dask's documented interface has them so.
    """

    def __init__(self) -> None:
        self._open: dict[int, _Computation] = {}  # by the identity of the scheduler's state

    def _start(self, graph: Mapping[Key, GraphNode]) -> None:
        """Register this callback again, because Dask removes global ones while it computes.

        That would leave another thread's computation without a bar, and can lose them for good.
        """
        self.register()

    def _start_state(self, graph: Mapping[Key, GraphNode], state: dict[str, Any]) -> None:
        """Open a bar if the computation needs any tracked task."""
        if tracked := find_tracked((key, graph.get(key)) for key in state["dependencies"]):
            tally = tally_of(tracked)
            for key, calls in tracked.items():
                local_reports.update(dict.fromkeys(map(id, calls), partial(tally.advance, key)))
            self._open[id(state)] = _Computation(tracked, tally, ProgressBar(tally.measure))

    def _posttask(
        self, key: Key, result: Any, graph: Any, state: dict[str, Any], worker: Any
    ) -> None:
        """Count a task that has finished."""
        if computation := self._open.get(id(state)):
            computation.tally.finish(key)

    def _finish(self, graph: Mapping[Key, GraphNode], state: dict[str, Any], failed: bool) -> None:
        """Close the computation's bar, if it has one."""
        if computation := self._open.pop(id(state), None):
            computation.bar.close()
            for calls in computation.tracked.values():
                for call in calls:
                    local_reports.pop(id(call), None)


_local_bars = _LocalBars()
