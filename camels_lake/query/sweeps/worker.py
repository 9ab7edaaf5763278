"""What a sweep's tasks run on a worker: evaluating boxes, and slicing their results."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from camels_lake.box.box import Box
from camels_lake.box.reader import Dependencies
from camels_lake.box.supply import AbsentError
from camels_lake.box.tracing import reader_of, trace, with_empty_trace
from camels_lake.errors import DamagedLakeError, ResourceError, UsageError
from camels_lake.execution.active import active_worker
from camels_lake.execution.dashboard_events import sanitise
from camels_lake.execution.task_reports import TaskReporter
from camels_lake.execution.tasks import portable_exception, prepare_process, warn_user
from camels_lake.query.failed_blocks import FailedBlock
from camels_lake.query.sweeps.examples import first_success
from camels_lake.query.sweeps.result_schema import ResultSchema, cast_safely
from camels_lake.results.evaluate import evaluate, evaluate_together, recompute
from camels_lake.results.result import Result
from camels_lake.results.statistics.call import StatisticCall
from camels_lake.runtime.threads import io_map
from camels_lake.schema.products import SNAPSHOT


@dataclass(frozen=True)
class SweepSpec:
    """What every task of a sweep needs: the statistic, its results' schema and the error policy."""

    call: StatisticCall
    schema: ResultSchema | None = None  # None until a template or a first result gives it
    failures_are_gaps: bool = False  # whether a box that fails gives a warning and a gap
    absences_are_gaps: bool = False  # whether one that proves absent from the source is a gap

    def is_gap(self, error: Exception) -> bool:
        """Return whether a box that raised this error is left out, instead of failing the sweep."""
        return self.failures_are_gaps or (self.absences_are_gaps and isinstance(error, AbsentError))

    @property
    def task_name(self) -> str:
        """The name under which Dask and the dashboard show the sweep's tasks."""
        return task_name(self.call)

    def recompute(self, box: Box, name: str | None = None) -> Result:
        """Compute again a box's result that was evicted or damaged, and return it.

        If the variable `name` is cached separately from the others, only that is computed.
        Otherwise the whole result is, and it is checked against the schema.
        """
        result = recompute(self.call, with_empty_trace(box), warn_user, name)
        is_one_part = name is not None and name in self.call.keys
        return result if is_one_part else self.conform(result, box)

    def conform(self, result: Result, box: Box) -> Result:
        """Return a box's result checked against the schema, or unchanged if there is none yet."""
        return self.schema.conform(result, self.result_label(box)) if self.schema else result

    def result_label(self, box: Box) -> str:
        """Return the phrase that names this statistic of this box in messages."""
        return f"{self.call.name} of {box.label}"


def task_name(call: StatisticCall) -> str:
    """Return the name under which Dask and the dashboard show the tasks of a statistic."""
    return call.name.replace("_", "-")


def run_trial(call: StatisticCall, box: Box) -> tuple[Dependencies, int]:
    """Evaluate one box, and return the inputs that its result depends on and its size in bytes."""
    prepare_process()
    lake = reader_of(box).storage.location
    with TaskReporter(task_name(call)).reading(box.label, lake, gaps=(AbsentError,)):
        result, dependencies = trace(box, lambda traced_box: evaluate(call, traced_box, warn_user))
    return dependencies, result.nbytes


@dataclass(frozen=True)
class BoxOutcome:
    """A box with its result, or with the error that it raised.

    The result's large arrays stay in the cache, if there is one, and are read from there in parts.
    """

    box: Box
    result: Result | Exception

    def __sizeof__(self) -> int:
        """Return the bytes held in memory, which Dask uses to decide where to run tasks."""
        variables = self.result.variables if isinstance(self.result, Result) else {}
        arrays = (variable.data for variable in variables.values())
        return 1000 + sum(data.nbytes for data in arrays if isinstance(data, np.ndarray))


def compute_box(
    spec: SweepSpec,
    box: Box,
    known: BoxOutcome | None = None,
    reporter: TaskReporter | None = None,
) -> BoxOutcome:
    """Evaluate one box, check its result against the schema, and return its `BoxOutcome`.

    `known` is the box's outcome if it was computed already, to find the schema. Once the schema is
    known, an error goes in the outcome instead of being raised, so that the other boxes can finish;
    if failures are gaps, it also gives a warning. `UsageError` and `ResourceError` are always
    raised.
    """
    try:
        result = known.result if known else _evaluate_and_report(spec, box, reporter)
        assert isinstance(result, Result)
        try:
            return BoxOutcome(box, spec.conform(result, box))
        except DamagedLakeError:
            return BoxOutcome(box, spec.recompute(box))
    except (UsageError, ResourceError):  # the other boxes would fail in the same way
        raise
    except Exception as error:
        if spec.schema is None:
            raise
        if isinstance(error, AbsentError) and not spec.failures_are_gaps:
            error.add_note('Pass missing="nan" or missing="drop" to go on without such boxes.')
        elif spec.failures_are_gaps:
            warn_user(f"{spec.result_label(box)} failed, and is left out: {error}")
        else:
            if active_worker():  # On a cluster, `persist` returns before any box can fail.
                warn_user(sanitise(f"{spec.result_label(box)} failed: {error}"))
            error.add_note('Pass errors="nan" to go on without the boxes that fail.')
        return BoxOutcome(box, portable_exception(error))


def _evaluate_and_report(spec: SweepSpec, box: Box, reporter: TaskReporter | None) -> Result:
    """Return the result of one box, and report its progress to the dashboard."""
    prepare_process()
    reader, reporter = reader_of(box), reporter or TaskReporter(spec.task_name)
    gaps = (AbsentError,) if spec.absences_are_gaps else ()
    with reporter.reading(reader.label, reader.storage.location, gaps=gaps):
        return evaluate(spec.call, with_empty_trace(box, recording=False), warn_user)


def first_successful_box(spec: SweepSpec, boxes: dict[int, Box]) -> tuple[int, BoxOutcome]:
    """Compute boxes, given by index, until one succeeds, and return its index and outcome."""
    return first_success(lambda index: (index, compute_box(spec, boxes[index])), list(boxes))


def extract_block(
    spec: SweepSpec, outcome: BoxOutcome | None, name: str, rows: slice | None, new_axes: int
) -> Any:
    """Return the variable `name` of a box's result, or only its `rows`, as a chunk of the sweep.

    The chunk has the schema's dtype, and `new_axes` axes of length 1 in front. A gap, for which
    `outcome` is None, is filled with NaN, or "" for text. A box that failed gives a `FailedBlock`,
    unless failures are gaps. Values that were evicted from the cache are computed again.
    """
    assert spec.schema is not None

    def read(result: Result) -> np.ndarray:
        """Return the variable `name` of a result in memory: its `rows`, or all if that is None."""
        variable = result.variables[name]
        return variable.values if rows is None else variable.data[rows]

    example = spec.schema.example.variables[name].data
    if outcome is None or isinstance(outcome.result, Exception):
        shape = (1,) * new_axes + (example if rows is None else example[rows]).shape
        if outcome is None or spec.is_gap(cast(Exception, outcome.result)):
            return _gap_block(shape, example.dtype)
        assert isinstance(outcome.result, Exception)
        return FailedBlock(outcome.result, shape, example.dtype)
    try:
        values = read(outcome.result)
    except DamagedLakeError:  # evicted from the cache since it was computed, or damaged there
        values = read(spec.recompute(outcome.box, name))
    if values.dtype != example.dtype:
        values = cast_safely(values, example.dtype, f"{name} in {spec.result_label(outcome.box)}")
    return values.reshape((1,) * new_axes + values.shape)


def _gap_block(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return the array that stands for a gap: NaN for floats, "" for text, and otherwise zeros."""
    return np.full(shape, {"O": "", "f": np.nan, "c": np.nan}.get(dtype.kind, 0), dtype)


def _compute_boxes(spec: SweepSpec, boxes: list[Box]) -> list[BoxOutcome]:
    """Return each box's outcome, computing them in one call if the statistic can, else singly."""
    if not boxes:
        return []
    reporter, reader = TaskReporter(spec.task_name), reader_of(boxes[0])
    map_boxes = partial(io_map, remote=reader.storage.is_remote)
    # Boxes that are computed together would all have to be on disk together.
    fetches_particles = reader.supplier and SNAPSHOT in (spec.call.bound.needs or [SNAPSHOT])
    prepare_process()
    is_together = spec.call.bound.can_compute_many and len(boxes) > 1
    if is_together and not (reporter.is_suspect or fetches_particles):
        labels = [box.label for box in boxes]
        # After a failure each box is tried alone, so that only those at fault report an error.
        with suppress(Exception), reporter.counting(labels, reader.storage.location):
            results = evaluate_together(spec.call, boxes, warn_user, map_boxes)
            pairs = zip(boxes, results, strict=True)
            return [BoxOutcome(box, spec.conform(result, box)) for box, result in pairs]
    return list(map_boxes(lambda box: compute_box(spec, box, None, reporter), boxes))


def compute_batch(spec: SweepSpec, boxes: list[Box | None]) -> dict[str, Any]:
    """Compute several runs at one snapshot, and return each variable over (run, 1, ...).

    An item of `boxes` is None for a gap. This is for boxes too quick to be worth a task each. If
    any box fails, each variable is one `FailedBlock` for the whole batch, unless failures are gaps.
    """
    assert spec.schema is not None
    computed_outcomes = iter(_compute_boxes(spec, [box for box in boxes if box]))
    outcomes = [next(computed_outcomes) if box else None for box in boxes]
    stacked = {}
    for name, variable in spec.schema.stacked.items():
        shape, dtype = variable.data.shape, variable.data.dtype
        parts = [extract_block(spec, outcome, name, None, 2) for outcome in outcomes]
        error = next((part.error for part in parts if isinstance(part, FailedBlock)), None)
        batch_shape = (len(parts), 1, *shape)
        stacked[name] = FailedBlock(error, batch_shape, dtype) if error else np.concatenate(parts)
    return stacked


def row_count(spec: SweepSpec, outcome: BoxOutcome, name: str) -> Any:
    """Return the length of column `name` in a box's table, as an array of one element.

    A box that failed gives a `FailedBlock`, or -1 if failures are gaps.
    """
    if not isinstance(outcome.result, Exception):
        return np.array(outcome.result.variables[name].data.shape[:1])
    if spec.is_gap(outcome.result):
        return np.full(1, -1)
    return FailedBlock(outcome.result, (1,), np.dtype(int))
