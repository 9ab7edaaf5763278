"""What stands for the values of a box that failed."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from camels_lake.box.box import Box
from camels_lake.box.reader import Dependencies
from camels_lake.box.tracing import reader_of, trace, with_empty_trace
from camels_lake.errors import DamagedLakeError, ResourceError, UsageError
from camels_lake.execution.dashboard_events import TaskReporter
from camels_lake.execution.tasks import portable_exception, prepare_process, warn_user
from camels_lake.query.sweeps.result_schema import ResultSchema, cast_safely
from camels_lake.results.evaluate import evaluate, evaluate_together, recompute
from camels_lake.results.result import Result
from camels_lake.results.statistics.call import StatisticCall
from camels_lake.runtime.threads import io_map


class FailedBlock(NDArrayOperatorsMixin):
    """A block that raises its box's error once its values are wanted.

    Dask abandons a computation at the first task that raises. This passes through slicing and
    arithmetic instead, so the other boxes finish, and reach the cache, before the error does.
    """

    def __init__(self, error: Exception, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.error, self.shape, self.dtype, self.ndim = error, shape, dtype, len(shape)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self.error

    def __getattr__(self, name: str) -> NoReturn:
        # Dask looks for `flags` after slicing, and does without.
        if name.startswith("_") or name == "flags" or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        raise self.error

    def __getitem__(self, index: Any) -> "FailedBlock":
        return FailedBlock(self.error, np.broadcast_to(0, self.shape)[index].shape, self.dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method != "__call__" or ufunc.nout != 1 or ufunc.signature or "out" in kwargs:
            raise self.error
        shape = np.broadcast_shapes(*(getattr(item, "shape", ()) for item in inputs))
        return FailedBlock(self.error, shape, self.dtype)


@dataclass(frozen=True)
class SweepSpec:
    """A statistic as a sweep runs it."""

    call: StatisticCall
    form: ResultSchema | None = None
    failures_are_gaps: bool = False  # a box that fails is a gap, with a warning

    @property
    def task_name(self) -> str:
        return task_name(self.call)

    def recompute(self, box: Box, name: str | None = None) -> Result:
        """Replace a result that was evicted or damaged, or only its part `name` if it has parts."""
        result = recompute(self.call, with_empty_trace(box), warn_user, name)
        return result if name is not None and name in self.call.keys else self.conform(result, box)

    def conform(self, result: Result, box: Box) -> Result:
        return self.form.conform(result, self.result_label(box)) if self.form else result

    def result_label(self, box: Box) -> str:
        return f"{self.call.name} of {box.label}"


def task_name(call: StatisticCall) -> str:
    """Return what the dashboard calls the tasks of a statistic."""
    return call.name.replace("_", "-")


def run_trial(call: StatisticCall, box: Box) -> tuple[Dependencies, int]:
    """Evaluate one box. Return what its result depends on, and its size in bytes."""
    prepare_process()
    result, dependencies = trace(box, lambda fresh: evaluate(call, fresh, warn_user))
    return dependencies, result.nbytes


@dataclass(frozen=True)
class BoxOutcome:
    """A box's result. Its large arrays are in the cache, if there is one, and read in parts."""

    box: Box
    result: Result | Exception

    def __sizeof__(self) -> int:
        variables = self.result.variables if isinstance(self.result, Result) else {}
        arrays = (variable.data for variable in variables.values())
        return 1000 + sum(data.nbytes for data in arrays if isinstance(data, np.ndarray))


def compute_box(
    job: SweepSpec,
    box: Box,
    known: BoxOutcome | None = None,
    watch: TaskReporter | None = None,
) -> BoxOutcome:
    """Once the results' form is known, the failure of one box is held back from the others."""
    try:
        result = known.result if known else _evaluate_and_report(job, box, watch)
        assert isinstance(result, Result)
        try:
            return BoxOutcome(box, job.conform(result, box))
        except DamagedLakeError:
            return BoxOutcome(box, job.recompute(box))
    except (UsageError, ResourceError):  # the other boxes would fail in the same way
        raise
    except Exception as error:
        if job.form is None:
            raise
        if job.failures_are_gaps:
            warn_user(f"{job.result_label(box)} failed, and is left out: {error}")
        else:
            error.add_note('Pass errors="nan" to go on without the boxes that fail.')
        return BoxOutcome(box, portable_exception(error))


def _evaluate_and_report(job: SweepSpec, box: Box, watch: TaskReporter | None) -> Result:
    """The box's result, with word to the dashboard."""
    prepare_process()
    stored = reader_of(box)
    lake = stored.storage.location, stored.run.suite, stored.run.volume
    with (watch or TaskReporter(job.task_name)).reading(stored.label, lake):
        return evaluate(job.call, with_empty_trace(box, recording=False), warn_user)


def first_successful_box(job: SweepSpec, boxes: list[Box]) -> tuple[int, BoxOutcome]:
    """The first of the boxes that does not fail, and its number."""
    for number, box in enumerate(boxes[:-1]):
        with suppress(Exception):  # it fails again in its turn, and is reported then
            return number, compute_box(job, box)
    return len(boxes) - 1, compute_box(job, boxes[-1])


def extract_block(
    job: SweepSpec, computed: BoxOutcome | None, name: str, rows: slice | None, lead: int
) -> Any:
    """Part of one variable of a result, or of a gap, with `lead` new axes in front."""
    assert job.form is not None

    def read(result: Result) -> np.ndarray:
        variable = result.variables[name]
        return variable.values if rows is None else variable.data[rows]

    example = job.form.example.variables[name].data
    if computed is None or isinstance(computed.result, Exception):
        shape = (1,) * lead + (example if rows is None else example[rows]).shape
        if computed is None or job.failures_are_gaps:
            return _gap_block(shape, example.dtype)
        assert isinstance(computed.result, Exception)
        return FailedBlock(computed.result, shape, example.dtype)
    try:
        values = read(computed.result)
    except DamagedLakeError:  # evicted from the cache since it was computed, or damaged there
        values = read(job.recompute(computed.box, name))
    if values.dtype != example.dtype:
        values = cast_safely(values, example.dtype, f"{name} in {job.result_label(computed.box)}")
    return values.reshape((1,) * lead + values.shape)


def _gap_block(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.full(shape, {"O": "", "f": np.nan, "c": np.nan}.get(dtype.kind, 0), dtype)


def _compute_boxes(job: SweepSpec, boxes: list[Box]) -> list[BoxOutcome]:
    """Compute the boxes together if the statistic can, and else one by one."""
    if not boxes:
        return []
    watch, stored = TaskReporter(job.task_name), reader_of(boxes[0])
    each = partial(io_map, remote=stored.storage.is_remote)
    prepare_process()
    if job.call.bound.can_compute_many and len(boxes) > 1:
        watch.announce((stored.storage.location, stored.run.suite, stored.run.volume))
        # After a failure each box is tried alone, so that only those at fault report an error.
        with suppress(Exception), watch.counting(len(boxes)):
            results = zip(boxes, evaluate_together(job.call, boxes, warn_user, each), strict=True)
            return [BoxOutcome(box, job.conform(result, box)) for box, result in results]
    return list(each(lambda box: compute_box(job, box, None, watch), boxes))


def compute_batch(job: SweepSpec, boxes: list[Box | None]) -> dict[str, Any]:
    """Each variable over (run, one snapshot, ...), for boxes that take a moment each."""
    assert job.form is not None
    found = iter(_compute_boxes(job, [box for box in boxes if box]))
    results = [next(found) if box else None for box in boxes]
    stacked = {}
    for name, variable in job.form.stacked.items():
        shape, dtype = variable.data.shape, variable.data.dtype
        parts = [extract_block(job, computed, name, None, 2) for computed in results]
        failed = next((part.error for part in parts if isinstance(part, FailedBlock)), None)
        whole = (len(parts), 1, *shape)
        stacked[name] = FailedBlock(failed, whole, dtype) if failed else np.concatenate(parts)
    return stacked


def row_count(job: SweepSpec, computed: BoxOutcome, name: str) -> Any:
    if not isinstance(computed.result, Exception):
        return np.array(computed.result.variables[name].data.shape[:1])
    return (
        np.zeros(1, int)
        if job.failures_are_gaps
        else FailedBlock(computed.result, (1,), np.dtype(int))
    )
