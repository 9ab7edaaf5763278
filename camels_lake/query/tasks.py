"""What runs on a worker: one statistic of one box, from the cache if it is there."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from camels_lake.box.box import Box
from camels_lake.box.snapshot import Dependencies
from camels_lake.box.tracing import reader_of, trace, with_empty_trace
from camels_lake.errors import DamagedLakeError, ResourceError, UsageError
from camels_lake.execution.events import Watch
from camels_lake.execution.tasks import kept_failure, prepare_process, warn
from camels_lake.query.failure import Failure
from camels_lake.query.form import Form, cast
from camels_lake.resources import io_map
from camels_lake.results.call import StatisticCall
from camels_lake.results.evaluate import evaluate, evaluate_together, recompute
from camels_lake.results.result import Result


@dataclass(frozen=True)
class Job:
    """A statistic as a sweep runs it."""

    call: StatisticCall
    form: Form | None = None
    lenient: bool = False  # a box that fails is a gap, with a warning

    @property
    def task_name(self) -> str:
        return task_name(self.call)

    def redo(self, box: Box, name: str | None = None) -> Result:
        """Replace a result that was evicted or damaged, or only its part `name` if it has parts."""
        result = recompute(self.call, with_empty_trace(box), warn, name)
        return result if name is not None and name in self.call.keys else self.conform(result, box)

    def conform(self, result: Result, box: Box) -> Result:
        return self.form.conform(result, self.where(box)) if self.form else result

    def where(self, box: Box) -> str:
        return f"{self.call.name} of {box.label}"


def task_name(call: StatisticCall) -> str:
    """Return what the dashboard calls the tasks of a statistic."""
    return call.name.replace("_", "-")


def try_on(call: StatisticCall, box: Box) -> tuple[Dependencies, int]:
    """Evaluate one box. Return what its result depends on, and its size in bytes."""
    prepare_process()
    result, dependencies = trace(box, lambda fresh: evaluate(call, fresh, warn))
    return dependencies, result.nbytes


@dataclass(frozen=True)
class Computed:
    """A box's result. Its large arrays are in the cache, if there is one, and read in parts."""

    box: Box
    result: Result | Exception

    def __sizeof__(self) -> int:
        variables = self.result.variables if isinstance(self.result, Result) else {}
        arrays = (variable.data for variable in variables.values())
        return 1000 + sum(data.nbytes for data in arrays if isinstance(data, np.ndarray))


def compute(
    job: Job,
    box: Box,
    known: Computed | None = None,
    watch: Watch | None = None,
) -> Computed:
    """Once the results' form is known, the failure of one box is held back from the others."""
    try:
        result = known.result if known else _watched_result(job, box, watch)
        assert isinstance(result, Result)
        try:
            return Computed(box, job.conform(result, box))
        except DamagedLakeError:
            return Computed(box, job.redo(box))
    except (UsageError, ResourceError):  # the other boxes would fail in the same way
        raise
    except Exception as error:
        if job.form is None:
            raise
        if job.lenient:
            warn(f"{job.where(box)} failed, and is left out: {error}")
        else:
            error.add_note('Pass errors="nan" to go on without the boxes that fail.')
        return Computed(box, kept_failure(error))


def _watched_result(job: Job, box: Box, watch: Watch | None) -> Result:
    """The box's result, with word to the dashboard."""
    prepare_process()
    stored = reader_of(box)
    lake = stored.storage.location, stored.run.suite, stored.run.volume
    with (watch or Watch(job.task_name)).reading(stored.label, lake):
        return evaluate(job.call, with_empty_trace(box, recording=False), warn)


def first_result(job: Job, boxes: list[Box]) -> tuple[int, Computed]:
    """The first of the boxes that does not fail, and its number."""
    for number, box in enumerate(boxes[:-1]):
        with suppress(Exception):  # it fails again in its turn, and is reported then
            return number, compute(job, box)
    return len(boxes) - 1, compute(job, boxes[-1])


def extract(job: Job, computed: Computed | None, name: str, rows: slice | None, lead: int) -> Any:
    """Part of one variable of a result, or of a gap, with `lead` new axes in front."""
    assert job.form is not None

    def read(result: Result) -> np.ndarray:
        variable = result.variables[name]
        return variable.values if rows is None else variable.data[rows]

    example = job.form.example.variables[name].data
    if computed is None or isinstance(computed.result, Exception):
        shape = (1,) * lead + (example if rows is None else example[rows]).shape
        if computed is None or job.lenient:
            return blank(shape, example.dtype)
        assert isinstance(computed.result, Exception)
        return Failure(computed.result, shape, example.dtype)
    try:
        values = read(computed.result)
    except DamagedLakeError:  # evicted from the cache since it was computed, or damaged there
        values = read(job.redo(computed.box, name))
    if values.dtype != example.dtype:
        values = cast(values, example.dtype, f"{name} in {job.where(computed.box)}")
    return values.reshape((1,) * lead + values.shape)


def blank(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.full(shape, {"O": "", "f": np.nan, "c": np.nan}.get(dtype.kind, 0), dtype)


def _compute_each(job: Job, boxes: list[Box]) -> list[Computed]:
    """Compute the boxes together if the statistic can, and else one by one."""
    if not boxes:
        return []
    watch, stored = Watch(job.task_name), reader_of(boxes[0])
    each = partial(io_map, remote=stored.storage.is_remote)
    prepare_process()
    if job.call.bound.takes_many and len(boxes) > 1:
        watch.announce((stored.storage.location, stored.run.suite, stored.run.volume))
        # After a failure each box is tried alone, so that only those at fault report an error.
        with suppress(Exception), watch.counting(len(boxes)):
            results = zip(boxes, evaluate_together(job.call, boxes, warn, each), strict=True)
            return [Computed(box, job.conform(result, box)) for box, result in results]
    return list(each(lambda box: compute(job, box, None, watch), boxes))


def compute_many(job: Job, boxes: list[Box | None]) -> dict[str, Any]:
    """Each variable over (run, one snapshot, ...), for boxes that take a moment each."""
    assert job.form is not None
    found = iter(_compute_each(job, [box for box in boxes if box]))
    results = [next(found) if box else None for box in boxes]
    stacked = {}
    for name, variable in job.form.stacked.items():
        shape, dtype = variable.data.shape, variable.data.dtype
        parts = [extract(job, computed, name, None, 2) for computed in results]
        failed = next((part.error for part in parts if isinstance(part, Failure)), None)
        whole = (len(parts), 1, *shape)
        stacked[name] = Failure(failed, whole, dtype) if failed else np.concatenate(parts)
    return stacked


def row_count(job: Job, computed: Computed, name: str) -> Any:
    if not isinstance(computed.result, Exception):
        return np.array(computed.result.variables[name].data.shape[:1])
    return np.zeros(1, int) if job.lenient else Failure(computed.result, (1,), np.dtype(int))
