"""Making each task of a sweep's Dask graph from its key."""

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

Axes = tuple[int, ...]  # which of the axes run (0) and snapshot (1) an array has


class SweepTaskFactory:
    """Makes the Dask task of one key of a sweep. Tasks refer by key to the spec and to the boxes.

    `results` is the name of the layer that computes the boxes. `box_indices` gives the box of each
    (run, snapshot), or GAP. `known` has the Dask key of each box that has been computed already.
    """

    def __init__(
        self, results: str, token: str, box_indices: np.ndarray, known: dict[int, Key]
    ) -> None:
        """Keep the arguments, and name the keys of the spec and of the boxes after `token`."""
        self._results_layer, self._box_indices, self._known = results, box_indices, known
        self.spec_key, self.boxes_key = f"spec-{token}", f"boxes-{token}"
        self._spec, self._boxes = TaskRef(self.spec_key), TaskRef(self.boxes_key)

    def compute_box_task(self, key: BlockKey) -> Task:
        """Return the task that computes one box, giving its `BoxOutcome`."""
        return Task(key, _compute_listed_box, *self._arguments_of(key[1]))

    def extract_variable_task(
        self, variable: str, axes: Axes, pieces: list[slice], key: BlockKey
    ) -> Task:
        """Return the task that takes a chunk of a variable from a box's result, or fills a gap.

        `pieces` are the slices into which the variable's first axis is chunked; empty for a scalar.
        """
        index = self._box_indices.item(grid_cell(axes, key))
        outcome = None if index == GAP else TaskRef((self._results_layer, index))
        rows = pieces[key[1 + len(axes)]] if pieces else None
        return Task(key, extract_block, self._spec, outcome, variable, rows, len(axes))

    def compute_variable_task(self, variable: str, axes: Axes, key: BlockKey) -> Task:
        """Return the task that both computes one box and takes its only variable."""
        arguments = self._arguments_of(self._box_indices.item(grid_cell(axes, key)))
        return Task(key, _compute_variable, *arguments, variable, len(axes))

    def compute_batch_task(self, run_slices: list[slice], key: BlockKey) -> Task:
        """Return the task that computes the boxes of one slice of runs at one snapshot."""
        _, batch, column = key
        indices = self._box_indices[run_slices[batch], column].copy()
        return Task(key, _compute_listed_boxes, self._spec, self._boxes, indices)

    def extract_from_batch_task(self, variable: str, axes: Axes, key: BlockKey) -> Task:
        """Return the task that takes one variable from the results of a batch."""
        batch = TaskRef((self._results_layer, *grid_cell(axes, key)))
        return Task(key, _extract_from_batch, batch, variable, axes)

    def count_rows_task(self, column: str, key: BlockKey) -> Task:
        """Return the task that counts the rows of one box's table."""
        return Task(key, row_count, self._spec, TaskRef((self._results_layer, key[1])), column)

    def extract_rows_task(
        self, column: str, pieces: list[tuple[int, slice]], key: BlockKey
    ) -> Task:
        """Return the task that takes some rows of one column from a box's table.

        `pieces` gives the box's index and the rows for each chunk of the column.
        """
        index, rows = pieces[key[1]]
        outcome = TaskRef((self._results_layer, index))
        return Task(key, extract_block, self._spec, outcome, column, rows, 0)

    def _arguments_of(self, index: int) -> tuple[Any, ...]:
        """Return the task arguments for computing a box: spec, boxes, index and known outcome.

        All but the index are references to Dask keys. The last is None if the box is not computed
        yet.
        """
        known = TaskRef(self._known[index]) if index in self._known else None
        return self._spec, self._boxes, index, known


def boxes_of_tasks(tasks: list[Task]) -> list[int]:
    """Return the indices of the boxes that some tasks compute, each of which has them third."""
    indices = np.unique(np.hstack([task.args[2] for task in tasks]))
    return indices[indices != GAP].tolist()


def grid_cell(axes: Axes, key: BlockKey) -> tuple[int, int]:
    """Return the (run, snapshot) position of the chunk with this key; 0 along a dropped axis."""
    indices = dict(zip(axes, key[1:], strict=False))
    return indices.get(0, 0), indices.get(1, 0)


def _compute_listed_box(
    spec: SweepSpec, boxes: BoxList, index: int, known: BoxOutcome | None
) -> BoxOutcome:
    """Return `compute_box` of the box at `index`, reusing its `known` outcome if there is one."""
    return compute_box(spec, boxes[index], known)


def _compute_variable(
    spec: SweepSpec,
    boxes: BoxList,
    index: int,
    known: BoxOutcome | None,
    variable: str,
    new_axes: int,
) -> Any:
    """Compute the box at `index`, and return one whole variable of it as a chunk."""
    return extract_block(spec, compute_box(spec, boxes[index], known), variable, None, new_axes)


def _compute_listed_boxes(spec: SweepSpec, boxes: BoxList, indices: np.ndarray) -> dict[str, Any]:
    """Return `compute_batch` of the boxes at these indices, in which GAP stands for a gap."""
    return compute_batch(
        spec, [None if index == GAP else boxes[index] for index in indices.tolist()]
    )


def _extract_from_batch(results: dict[str, Any], variable: str, axes: Axes) -> Any:
    """Return one variable of a batch's results, without the grid axes that are not in `axes`."""
    return results[variable][*(slice(None) if axis in axes else 0 for axis in (0, 1)), ...]
