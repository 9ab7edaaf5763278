"""Describing a sweep's tasks, so that progress bars and the dashboard can count and name them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import dask
from dask.delayed import Delayed
from dask.task_spec import Task

from camels_lake.box.box import Box
from camels_lake.box.tracing import reader_of
from camels_lake.execution.dask_internals import with_function
from camels_lake.execution.progress import show_bars
from camels_lake.execution.task_descriptions import ANY_PRODUCT, WorkKind
from camels_lake.execution.tracked_tasks import TrackedCall
from camels_lake.query.library_internals import BlockKey
from camels_lake.query.selections.boxes import GAP, BoxLookup
from camels_lake.query.sweeps.task_factory import Axes, grid_cell
from camels_lake.query.sweeps.worker import task_name
from camels_lake.results.statistics.call import StatisticCall

MakeTask = Callable[[BlockKey], Task]


def _work_kind(call: StatisticCall, lake: str, *, has_source: bool) -> WorkKind:
    """Return the description of the tasks that compute a statistic in the lake at `lake`."""
    label = call.name.replace("_", " ").strip().capitalize()
    products = call.bound.needs or ([ANY_PRODUCT] if has_source else [])
    return WorkKind(task_name(call), label, lake, tuple(products))


def trial_task(compute: Callable[[], Any], call: StatisticCall, box: Box, token: str) -> Delayed:
    """Return the task that runs `compute` to try a statistic on one box, with a bar of its own."""
    show_bars()
    reader = reader_of(box)
    kind = _work_kind(call, reader.storage.location, has_source=bool(reader.supplier))
    kind = kind._replace(label=f"{kind.label} (first box)")
    tracked = TrackedCall(compute, kind, boxes=((reader.run.key, reader.snapshot),))
    return dask.delayed(tracked)(dask_key_name=f"{kind.name}-trial-{token}")


class TaskTracker:
    """Wraps the functions that make a sweep's tasks, so that each task says which boxes it does.

    It is pickled with the graph, and on a cluster it runs on the scheduler.
    """

    def __init__(self, call: StatisticCall, boxes: BoxLookup) -> None:
        """Keep the boxes' names, and switch progress bars on where they would be seen."""
        self._names, self._indices = boxes.distinct.names(), boxes.indices
        self._kind = _work_kind(call, self._names.lake, has_source=bool(boxes.distinct.source))
        show_bars()

    def of_boxes(self, make: MakeTask) -> MakeTask:
        """Return `make` with tracking, for a layer that has a task for each distinct box."""
        return partial(self._box_task, make)

    def of_cells(self, make: MakeTask, axes: Axes) -> MakeTask:
        """Return `make` with tracking, for a layer over the given axes of (run, snapshot)."""
        return partial(self._cell_task, make, axes)

    def of_batches(self, make: MakeTask, run_slices: list[slice]) -> MakeTask:
        """Return `make` with tracking, for a layer over slices of runs and over snapshots."""
        return partial(self._batch_task, make, run_slices)

    def of_planning(self, function: Callable[..., object]) -> TrackedCall:
        """Return the tracked function of the task that plans fetches, whose bytes count."""
        return TrackedCall(function, self._kind, items=0)

    def _box_task(self, make: MakeTask, key: BlockKey) -> Task:
        """Return the tracked task of one distinct box."""
        return self._tracked(make(key), [key[1]])

    def _cell_task(self, make: MakeTask, axes: Axes, key: BlockKey) -> Task:
        """Return the tracked task of one run at one snapshot."""
        return self._tracked(make(key), [self._indices.item(grid_cell(axes, key))])

    def _batch_task(self, make: MakeTask, run_slices: list[slice], key: BlockKey) -> Task:
        """Return the tracked task of one slice of runs at one snapshot."""
        _, batch, column = key
        return self._tracked(make(key), self._indices[run_slices[batch], column].tolist())

    def _tracked(self, task: Task, indices: Iterable[int]) -> Task:
        """Return a task that says that it computes the boxes at `indices`, gaps aside."""
        boxes = tuple(self._names.of(index) for index in indices if index != GAP)
        describe = partial(TrackedCall, kind=self._kind, items=len(boxes), boxes=boxes)
        return with_function(task, describe)
