"""What a sweep would cost, before it starts."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import dask
import numpy as np

from camels_lake.box.box import Box
from camels_lake.box.tracing import dependencies_of, stored_bytes, with_empty_trace
from camels_lake.errors import byte_size
from camels_lake.execution.batches import map_in_batches
from camels_lake.query.selections.boxes import boxes_of
from camels_lake.query.selections.selection import Selection
from camels_lake.query.sweeps.planning import plan_sweep
from camels_lake.query.sweeps.worker import run_trial
from camels_lake.results.caching.cache import Cache
from camels_lake.results.evaluate import parts_to_compute
from camels_lake.results.result import Result
from camels_lake.results.statistics.call import StatisticCall
from camels_lake.results.statistics.decorator import Statistic
from camels_lake.schema.choices import Missing

_MOST_BOXES = 4096  # of more, an even sample of this many is looked at
_BOXES_PER_TASK = 64


@dataclass(frozen=True)
class Estimate:
    """The bytes are those of the boxes that are not cached, and count whole columns."""

    statistic: str
    boxes: int
    cached: int
    bytes_to_read: int  # from the lake, as stored
    bytes_to_write: int  # to the cache, before compression
    memory_per_task: int

    def __repr__(self) -> str:
        return (
            f"{self.statistic} of {self.boxes:,} boxes, {self.cached:,} of them cached: "
            f"reads up to {byte_size(self.bytes_to_read)}, "
            f"writes up to {byte_size(self.bytes_to_write)}, and "
            f"needs {byte_size(self.memory_per_task)} of memory a task."
        )


class _TrialMeasurement(NamedTuple):
    inputs: list[str]
    result_bytes: int


def estimate(
    selection: Selection,
    cache: Cache,
    statistic: Statistic,
    options: dict[str, Any],
    missing: Missing,
    needs: tuple[str, ...],
    template: object,
) -> Estimate:
    whole, may_try = selection.with_user_fields(), template is None
    bound, selection = plan_sweep(whole, cache, statistic, options, missing, needs, may_try=may_try)
    boxes = boxes_of(selection, cache).distinct
    example = bound.template(boxes[0]) if template is None else template
    call = StatisticCall.of(bound, cache)
    if bound.declares_inputs and example is not None:
        trial = _TrialMeasurement([], Result.of(example, statistic.id).nbytes)
    else:
        # Inside a partial, the options are safe from Dask's search for collections.
        dependencies, size = dask.delayed(partial(run_trial, call, boxes[0]))().compute()
        trial = _TrialMeasurement(list(dependencies), size)
    picked = np.linspace(0, len(boxes) - 1, min(len(boxes), _MOST_BOXES)).round().astype(int)
    sample = [boxes[number] for number in picked]
    costs = np.array(
        map_in_batches(partial(_box_cost, call, trial), sample, "estimate", _BOXES_PER_TASK)
    )
    cached, read, written = (round(total) for total in costs[:, :3].mean(axis=0) * len(boxes))
    return Estimate(statistic.id, len(boxes), cached, read, written, int(costs[:, 3].max()))


def _box_cost(call: StatisticCall, trial: _TrialMeasurement, box: Box) -> tuple[int, int, int, int]:
    """Whether the box is cached, the bytes to read and to write, and the memory."""
    if not (lacking := parts_to_compute(call, box)):
        return 1, 0, 0, 0
    box, bound = with_empty_trace(box), call.bound.with_parts(lacking)
    steps = bound.open_inputs(box)
    read = stored_bytes(box, [*trial.inputs, *dependencies_of(box)])
    written = steps if call.cache.stores_steps else 0
    if call.is_cached:
        written += round(trial.result_bytes * len(lacking) / len(call.keys))
    on_host = bound.with_options({"device": "cpu"} if bound.statistic.on_gpu else {})
    return 0, read, written, on_host.memory(box)
