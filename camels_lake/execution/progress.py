"""Progress bars for lazy results, whichever call computes them.

Dask's local schedulers have callbacks. A distributed client has none, so `Client.get`, which
every blocking computation goes through, is wrapped. Neither hook changes a graph.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from dask.callbacks import Callback
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import GraphNode, Task
from dask.typing import Key

from camels_lake.execution.progress_bar import ProgressCount, is_progress_visible, show_progress

if TYPE_CHECKING:
    from distributed import Client, Scheduler

MOST_LAYERS = 4096  # the oldest are forgotten, and compute without a bar

Jobs = dict[Key, list[str]]  # for each task that runs, a description of each of ours inside it

_tracked: OrderedDict[str, str] = OrderedDict()


def track_layer(layer_name: str, describe: str) -> None:
    """Show a bar labelled `describe` whenever tasks keyed `(layer_name, ...)` are computed."""
    if not is_progress_visible():
        return
    _tracked.pop(layer_name, None)
    _tracked[layer_name] = describe
    if len(_tracked) > MOST_LAYERS:
        _tracked.popitem(last=False)
    _local_bars.register()
    _wrap_client()


def _find_jobs(tasks: Iterable[tuple[Key, object]], tracked: Mapping[str, str]) -> Jobs:
    def inside(task: object) -> Iterator[str]:
        if not isinstance(task, Task):
            return
        layer = task.key[0] if isinstance(task.key, tuple) else None
        if layer in tracked:
            yield tracked[str(layer)]
        elif task.has_subgraph():  # fused and renamed: the originals are its first argument
            for part in task.args[0].values():
                yield from inside(part)

    return {key: found for key, task in tasks if (found := list(inside(task)))}


def _reading(jobs: Jobs, finished: Callable[[Key], bool]) -> ProgressCount:
    labels = sorted({label for found in jobs.values() for label in found})
    done = sum(len(found) for key, found in jobs.items() if finished(key))
    return ProgressCount(", ".join(labels), done, sum(map(len, jobs.values())))


class _LocalBars(Callback):
    """One bar for each computation on a local scheduler."""

    def __init__(self) -> None:
        self._open: dict[int, ExitStack] = {}

    def _start(self, graph: Mapping[Key, GraphNode]) -> None:
        # Dask takes the global callbacks away while it computes, which would leave another
        # thread's computation without a bar and can lose them for good.
        self.register()

    def _start_state(self, graph: Mapping[Key, GraphNode], state: dict[str, Any]) -> None:
        needed = ((key, graph.get(key)) for key in state["dependencies"])
        if jobs := _find_jobs(needed, _tracked.copy()):
            finished = state["finished"].__contains__
            stack = self._open[id(state)] = ExitStack()
            stack.enter_context(show_progress(lambda: _reading(jobs, finished)))

    def _finish(self, graph: Mapping[Key, GraphNode], state: dict[str, Any], failed: bool) -> None:
        if stack := self._open.pop(id(state), None):
            stack.close()


_local_bars = _LocalBars()


@functools.cache
def _wrap_client() -> None:
    from distributed import Client

    plain_get = Client.get

    @functools.wraps(plain_get)
    def get(client: Client, dsk: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        tracked = {name: label for name in _layer_names(dsk) if (label := _tracked.get(name))}
        with ExitStack() as stack:
            if tracked:
                stack.enter_context(
                    show_progress(_ClusterMeter(client, list(flatten([keys])), tracked))
                )
            return plain_get(client, dsk, keys, *args, **kwargs)

    Client.get = get  # type: ignore[method-assign, assignment]


def _layer_names(graph: object) -> Iterator[str]:
    """The layers of a graph, or of the graphs within an expression, without building any task."""
    if isinstance(graph, HighLevelGraph):
        yield from graph.layers
    else:
        for operand in getattr(graph, "operands", ()):
            yield from _layer_names(operand)


class _ClusterMeter:
    """Asks the scheduler, which alone knows the graph as it is after culling and fusion."""

    def __init__(self, client: "Client", outputs: list[Key], tracked: dict[str, str]) -> None:
        self._client = client
        self._outputs = outputs
        self._tracked = tracked
        self._jobs: Jobs | None = None
        self._pending: set[Key] = set()

    def __call__(self) -> ProgressCount | None:
        ask = self._client.run_on_scheduler
        try:
            if self._jobs is None:
                self._jobs = ask(_scheduled_jobs, self._outputs, self._tracked)
                self._pending = set(self._jobs or ())
            if not self._jobs:
                return None
            self._pending = set(ask(_unfinished, self._pending))
        except Exception:  # a lost connection is for the computation to report
            return None
        return _reading(self._jobs, lambda key: key not in self._pending)


def _scheduled_jobs(
    outputs: list[Key], tracked: dict[str, str], dask_scheduler: "Scheduler"
) -> Jobs | None:
    """Runs on the scheduler. None until the graph has arrived."""
    if not all(
        key in dask_scheduler.tasks and dask_scheduler.tasks[key].run_spec for key in outputs
    ):
        return None
    stack = [dask_scheduler.tasks[key] for key in outputs]
    needed = set(stack)
    while stack:
        fresh = stack.pop().dependencies - needed
        needed |= fresh
        stack += fresh
    return _find_jobs(((task.key, task.run_spec) for task in needed), tracked)


def _unfinished(keys: set[Key], dask_scheduler: "Scheduler") -> list[Key]:
    """Runs on the scheduler."""
    states = dask_scheduler.get_task_status(keys)
    return [key for key, state in states.items() if state not in ("memory", "released", None)]
