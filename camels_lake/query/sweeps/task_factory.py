"""How each task of a sweep's graph is made from its key."""

from typing import Any

import numpy as np
from dask.task_spec import Task, TaskRef
from dask.typing import Key

from camels_lake.box.box import BoxList
from camels_lake.query.library_internals import BlockKey
from camels_lake.query.selections.boxes import GAP
from camels_lake.query.sweeps.worker import (
    BoxOutcome,
    SweepSpec,
    compute_batch,
    compute_box,
    extract_block,
    row_count,
)

Axes = tuple[int, ...]  # those of (run, snapshot) that an array has


class SweepTaskFactory:
    """Each method makes the task of one key. The tasks refer to the job and the list of boxes.

    `results` names the layer that computes, and `places` numbers the box of each (run, snapshot).
    `known` has the key of each box that has been computed already.
    """

    def __init__(self, results: str, token: str, places: np.ndarray, known: dict[int, Key]) -> None:
        self._results, self._places, self._known = results, places, known
        self.job_key, self.boxes_key = f"recipe-{token}", f"boxes-{token}"
        self._job, self._boxes = TaskRef(self.job_key), TaskRef(self.boxes_key)

    def compute_box_task(self, key: BlockKey) -> Task:
        """Compute one box."""
        return Task(key, _compute_listed_box, *self._arguments_of(key[1]))

    def extract_variable_task(
        self, variable: str, axes: Axes, pieces: list[slice], key: BlockKey
    ) -> Task:
        """Take some rows of one variable from a box's result, or fill a gap."""
        number = self._places.item(_grid_cell(axes, key))
        computed = None if number == GAP else TaskRef((self._results, number))
        rows = pieces[key[1 + len(axes)]] if pieces else None
        return Task(key, extract_block, self._job, computed, variable, rows, len(axes))

    def compute_variable_task(self, variable: str, axes: Axes, key: BlockKey) -> Task:
        """Compute one box, and take its only variable."""
        arguments = self._arguments_of(self._places.item(_grid_cell(axes, key)))
        return Task(key, _compute_variable, *arguments, variable, len(axes))

    def compute_batch_task(self, spans: list[slice], key: BlockKey) -> Task:
        """Compute the boxes of one span of runs at one output."""
        _, span, column = key
        numbers = self._places[spans[span], column].copy()
        return Task(key, _compute_listed_boxes, self._job, self._boxes, numbers)

    def extract_from_batch_task(self, variable: str, axes: Axes, key: BlockKey) -> Task:
        """Take one variable from the results of a batch."""
        return Task(
            key,
            _extract_from_batch,
            TaskRef((self._results, *_grid_cell(axes, key))),
            variable,
            axes,
        )

    def count_rows_task(self, column: str, key: BlockKey) -> Task:
        """Count the rows of a box's table."""
        return Task(key, row_count, self._job, TaskRef((self._results, key[1])), column)

    def extract_rows_task(
        self, column: str, pieces: list[tuple[int, slice]], key: BlockKey
    ) -> Task:
        """Take some rows of one column from a box's table."""
        number, rows = pieces[key[1]]
        return Task(
            key, extract_block, self._job, TaskRef((self._results, number)), column, rows, 0
        )

    def _arguments_of(self, number: int) -> tuple[Any, ...]:
        known = TaskRef(self._known[number]) if number in self._known else None
        return self._job, self._boxes, number, known


def _grid_cell(axes: Axes, key: BlockKey) -> tuple[int, int]:
    """Return a block's row and column in the grid of runs and snapshots."""
    indices = dict(zip(axes, key[1:], strict=False))
    return indices.get(0, 0), indices.get(1, 0)


def _compute_listed_box(
    job: SweepSpec, boxes: BoxList, number: int, known: BoxOutcome | None
) -> BoxOutcome:
    return compute_box(job, boxes[number], known)


def _compute_variable(
    job: SweepSpec, boxes: BoxList, number: int, known: BoxOutcome | None, variable: str, lead: int
) -> Any:
    return extract_block(job, compute_box(job, boxes[number], known), variable, None, lead)


def _compute_listed_boxes(job: SweepSpec, boxes: BoxList, numbers: np.ndarray) -> dict[str, Any]:
    return compute_batch(job, [None if n == GAP else boxes[n] for n in numbers.tolist()])


def _extract_from_batch(results: dict[str, Any], variable: str, axes: Axes) -> Any:
    return results[variable][*(slice(None) if axis in axes else 0 for axis in (0, 1)), ...]
