"""Estimating what a sweep would read, write and hold in memory, before it starts."""

from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from camels_lake.box.box import Box
from camels_lake.box.tracing import (
    dependencies_of,
    fetched_inputs,
    stored_bytes,
    supply_inputs,
    with_empty_trace,
)
from camels_lake.errors import byte_size, counted
from camels_lake.execution.batches import map_in_batches
from camels_lake.query.fetching.plan import (
    FetchPlan,
    Inputs,
    even_sample,
    lacks_inputs,
    on_preview,
    plan_fetches,
)
from camels_lake.query.selections.boxes import boxes_of
from camels_lake.query.selections.selection_list import SelectionList
from camels_lake.query.sweeps.arguments import SweepSettings
from camels_lake.query.sweeps.planning import SweepPlan
from camels_lake.query.sweeps.terms import plan_terms
from camels_lake.results.caching.cache import Cache
from camels_lake.results.evaluate import parts_to_compute
from camels_lake.results.result import Result
from camels_lake.results.statistics.call import StatisticCall
from camels_lake.results.statistics.statistic import Statistic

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
    bytes_to_fetch, requests
        The bytes that would be fetched from the lake's source, and the requests to its server.
        They are scaled up from the files of up to three boxes.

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
    bytes_to_fetch: int = 0
    requests: int = 0

    def __repr__(self) -> str:
        """Return a sentence with the numbers of boxes, the bytes to read and write, and memory."""
        requests = f" in {counted(self.requests, 'request')}" if self.requests else ""
        fetch = f"fetches about {byte_size(self.bytes_to_fetch)}{requests}, "
        return (
            f"{self.statistic} of {self.boxes:,} boxes, {self.cached:,} of them cached: "
            f"{fetch if self.bytes_to_fetch else ''}"
            f"reads up to {byte_size(self.bytes_to_read)}, "
            f"writes up to {byte_size(self.bytes_to_write)}, and "
            f"needs {byte_size(self.memory_per_task)} of memory a task."
        )


class _TrialMeasurement(NamedTuple):
    """The names of the inputs that one box was seen to read, and the size of its result."""

    inputs: list[str]
    result_bytes: int


def estimate(
    listed: SelectionList,
    cache: Cache,
    statistic: Statistic,
    options: dict[str, Any],
    settings: SweepSettings,
) -> Estimate:
    """Return the cost of the `sweep` with these arguments, computing a trial box if necessary."""
    planned = plan_terms(listed, cache, statistic, options, settings)
    parts = [_estimate_part(plan, cache, settings) for _, plans in planned for plan in plans]
    sums = {f.name: sum(getattr(part, f.name) for part in parts) for f in fields(Estimate)[1:]}
    return Estimate(
        statistic.id, **sums | {"memory_per_task": max(p.memory_per_task for p in parts)}
    )


def _estimate_part(plan: SweepPlan, cache: Cache, settings: SweepSettings) -> Estimate:
    """Return the cost of the sweep of one suite and volume."""
    boxes, statistic = boxes_of(plan.selection, cache).distinct, plan.bound.statistic
    example = settings.template
    if example is None:
        example = plan.on_example(boxes, lambda box: on_preview(box, plan.bound.template))
    if plan.bound.declares_inputs and example is not None:
        trial, inputs = _TrialMeasurement([], Result.of(example, statistic.id).nbytes), None
    else:
        dependencies, result_bytes = plan.on_example(boxes, plan.try_box)
        trial = _TrialMeasurement(list(dependencies), result_bytes)
        inputs = dict.fromkeys(plan.bound.parts, fetched_inputs(dependencies))
    sample, fetch = [boxes[index] for index in even_sample(len(boxes))], FetchPlan()
    if boxes.source:
        fetch = plan_fetches(plan.call, boxes, range(len(boxes)), inputs, must_succeed=True)
    cost_of = partial(_box_cost, plan.call, trial, fetch.inputs, boxes[0])
    costs = np.array(map_in_batches(cost_of, sample, "estimate", _BOXES_PER_TASK))
    cached, read, written = (round(total) for total in costs[:, :3].mean(axis=0) * len(boxes))
    memory, cost = int(costs[:, 3].max()), fetch.cost
    return Estimate(
        statistic.id, len(boxes), cached, read, written, memory, cost.bytes, cost.requests
    )


def _box_cost(
    call: StatisticCall, trial: _TrialMeasurement, inputs: Inputs, example: Box, box: Box
) -> tuple[int, int, int, int]:
    """Return one box's (cached, bytes to read, bytes to write, bytes of memory on a CPU).

    A box whose whole result is stored gives (1, 0, 0, 0). Any other has `cached` 0, and the costs
    of the parts that remain to be computed. If it would first have to fetch some of its `inputs`,
    those are the costs of the box `example`.
    """
    if not (parts := parts_to_compute(call, box)):
        return 1, 0, 0, 0
    bound = call.bound.with_parts(parts)

    def measure(measured: Box) -> tuple[int, int, int, int]:
        """Return the costs of a box whose inputs can be opened."""
        measured = with_empty_trace(measured)
        supply_inputs(measured, fetched)
        step_bytes = bound.open_inputs(measured)
        read = stored_bytes(measured, [*trial.inputs, *dependencies_of(measured)])
        written = step_bytes if call.cache.stores_steps else 0
        if call.is_cached:
            written += round(trial.result_bytes * len(parts) / len(call.keys))
        on_cpu = bound.with_options({"device": "cpu"} if bound.statistic.on_gpu else {})
        return 0, read, written, on_cpu.memory(measured)

    fetched = frozenset().union(*(inputs.get(part, ()) for part in parts))
    return on_preview(example if lacks_inputs(with_empty_trace(box), fetched) else box, measure)
