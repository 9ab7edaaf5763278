"""Estimating what a sweep would read, write and hold in memory, before it starts."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from camels_lake.box.box import Box
from camels_lake.box.tracing import dependencies_of, stored_bytes, with_empty_trace
from camels_lake.errors import byte_size
from camels_lake.execution.batches import map_in_batches
from camels_lake.query.selections.boxes import boxes_of
from camels_lake.query.selections.selection import Selection
from camels_lake.query.sweeps.arguments import SweepSettings
from camels_lake.query.sweeps.planning import SweepPlan
from camels_lake.results.caching.cache import Cache
from camels_lake.results.evaluate import parts_to_compute
from camels_lake.results.result import Result
from camels_lake.results.statistics.call import StatisticCall
from camels_lake.results.statistics.statistic import Statistic

_MOST_BOXES = 4096  # a larger sweep is estimated from an even sample of this many
_BOXES_PER_TASK = 64


@dataclass(frozen=True)
class Estimate:
    """What a sweep would cost, as `Lake.estimate` returns it.

    The bytes are summed over the boxes that are not cached. They count whole columns, so a
    statistic that reads only part of a box, such as a cutout, reads less. For more than 4,096
    boxes, the figures are scaled from an even sample.

    Attributes
    ----------
    statistic
        The name of the statistic.
    boxes
        The number of distinct boxes. A twin that several runs share counts once.
    cached
        The number of boxes whose results are already cached or kept.
    bytes_to_read
        The most bytes that would be read from the lake, as they are stored there.
    bytes_to_write
        The most bytes that would be written to the cache, before compression.
    memory_per_task
        The memory that the most demanding box would reserve on a CPU, in bytes.

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake", cache=False).sel(set="CV", z=0)
    >>> cost = lake.estimate(cl.stats.power_spectrum, mesh=32)
    >>> cost.boxes, cost.cached, cost.bytes_to_read > 0
    (3, 0, True)
    """

    statistic: str
    boxes: int
    cached: int
    bytes_to_read: int
    bytes_to_write: int
    memory_per_task: int

    def __repr__(self) -> str:
        """Return a sentence with the numbers of boxes, the bytes to read and write, and memory."""
        return (
            f"{self.statistic} of {self.boxes:,} boxes, {self.cached:,} of them cached: "
            f"reads up to {byte_size(self.bytes_to_read)}, "
            f"writes up to {byte_size(self.bytes_to_write)}, and "
            f"needs {byte_size(self.memory_per_task)} of memory a task."
        )


class _TrialMeasurement(NamedTuple):
    """The names of the inputs that one box was seen to read, and the size of its result."""

    inputs: list[str]
    result_bytes: int


def estimate(
    selection: Selection,
    cache: Cache,
    statistic: Statistic,
    options: dict[str, Any],
    settings: SweepSettings,
) -> Estimate:
    """Return the cost of the `sweep` with these arguments, computing a trial box if necessary."""
    plan = SweepPlan(selection, cache, statistic, options, settings)
    boxes = boxes_of(plan.selection, cache).distinct
    example = plan.bound.template(boxes[0]) if settings.template is None else settings.template
    if plan.bound.declares_inputs and example is not None:
        trial = _TrialMeasurement([], Result.of(example, statistic.id).nbytes)
    else:
        dependencies, result_bytes = plan.try_box(boxes[0])
        trial = _TrialMeasurement(list(dependencies), result_bytes)
    indices = np.linspace(0, len(boxes) - 1, min(len(boxes), _MOST_BOXES)).round().astype(int)
    sample = [boxes[index] for index in indices]
    cost_of = partial(_box_cost, plan.call, trial)
    costs = np.array(map_in_batches(cost_of, sample, "estimate", _BOXES_PER_TASK))
    cached, read, written = (round(total) for total in costs[:, :3].mean(axis=0) * len(boxes))
    return Estimate(statistic.id, len(boxes), cached, read, written, int(costs[:, 3].max()))


def _box_cost(call: StatisticCall, trial: _TrialMeasurement, box: Box) -> tuple[int, int, int, int]:
    """Return one box's (cached, bytes to read, bytes to write, bytes of memory on a CPU).

    A box whose whole result is stored gives (1, 0, 0, 0). Any other has `cached` 0, and the costs
    of the parts that remain to be computed.
    """
    if not (parts := parts_to_compute(call, box)):
        return 1, 0, 0, 0
    box, bound = with_empty_trace(box), call.bound.with_parts(parts)
    step_bytes = bound.open_inputs(box)
    read = stored_bytes(box, [*trial.inputs, *dependencies_of(box)])
    written = step_bytes if call.cache.stores_steps else 0
    if call.is_cached:
        written += round(trial.result_bytes * len(parts) / len(call.keys))
    on_cpu = bound.with_options({"device": "cpu"} if bound.statistic.on_gpu else {})
    return 0, read, written, on_cpu.memory(box)
