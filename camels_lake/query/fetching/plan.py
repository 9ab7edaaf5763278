"""Finding out what a sweep has to fetch, before it starts, and stopping it if that is too much."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from camels_lake.box.box import Box
from camels_lake.box.supply import AbsentError
from camels_lake.box.tracing import (
    columns_of_inputs,
    dependencies_of,
    fetched_inputs,
    in_use,
    reader_of,
    trace,
    with_empty_trace,
    with_supplier,
)
from camels_lake.errors import ResourceError, UsageError, outlook_of
from camels_lake.execution.task_reports import TaskReporter, report_planned_bytes
from camels_lake.execution.tasks import prepare_process, warn_user
from camels_lake.ingestion.on_demand.costs import Allowance, FetchCost
from camels_lake.query.selections.boxes import SelectedBoxes
from camels_lake.results.evaluate import evaluate, parts_to_compute
from camels_lake.results.statistics.call import StatisticCall
from camels_lake.results.statistics.statistic import BoundStatistic, ResultPart
from camels_lake.runtime.threads import io_map
from camels_lake.store.product_files import DroppedError

if TYPE_CHECKING:  # Ingestion is slow to import, and a lake without a source does not need it.
    from camels_lake.ingestion.on_demand.supplier import LakeSource

T = TypeVar("T")
Inputs = dict[ResultPart, frozenset[str]]  # the names of the inputs that each part reads

_MOST_BOXES = 4096  # a larger sweep is judged by an even sample of this many
_MOST_EXAMPLES = 8  # the boxes that are tried in order to learn a statistic's inputs
_MEASURED = 3  # the boxes whose files are looked at, from the earliest output to the latest


def even_sample(count: int) -> np.ndarray:
    """Return the indices of all of `count` boxes, or of 4,096 that are spread evenly among them."""
    return np.linspace(0, count - 1, min(count, _MOST_BOXES)).round().astype(int)


def preview_of(box: Box) -> Box:
    """Return a box whose particle fields can be opened, but not read, without fetching them."""
    supplier = reader_of(box).supplier
    return with_supplier(with_empty_trace(box), supplier.previewing()) if supplier else box


def on_preview(box: Box, look: Callable[[Box], T]) -> T:
    """Return `look(box)`, having fetched particles only if it proves to read them."""
    preview = preview_of(box)
    try:
        return look(preview)
    except DroppedError:
        if preview is box:
            raise
    with in_use(with_empty_trace(box)) as used:
        return look(used)


def declared_inputs(bound: BoundStatistic, box: Box) -> Inputs:
    """Return the inputs that a statistic's `template` and `inputs` open in a box."""

    def open_all(part: ResultPart, opened: Box) -> frozenset[str]:
        """Return the inputs that one part of the result opens."""
        bound.with_parts([part]).template(opened)
        bound.with_parts([part]).open_inputs(opened)
        return fetched_inputs(dependencies_of(opened))

    return {part: on_preview(box, partial(open_all, part)) for part in bound.parts}


def lacks_inputs(box: Box, names: Iterable[str]) -> bool:
    """Return whether reading some inputs of a box, or of its twin, would fetch anything."""
    supplier = reader_of(box).supplier
    return supplier is not None and any(starmap(supplier.lacks, columns_of_inputs(box, names)))


def cost_of_boxes(source: "LakeSource", wanted: Sequence[tuple[Box, Iterable[str]]]) -> FetchCost:
    """Return the cost of fetching the named inputs of each box, scaled up from a few of them."""
    in_order = sorted(wanted, key=lambda pair: pair[0].snapshot)
    outputs = len({box.snapshot for box, _ in wanted})
    positions = np.linspace(len(wanted) - 1, 0, min(outputs, _MEASURED)).round().astype(int)
    costs = [
        sum((source.cost(*item) for item in columns_of_inputs(*in_order[n])), FetchCost())
        for n in positions
    ]
    return sum(costs, FetchCost()).times(len(wanted) / max(1, len(costs)))


@dataclass
class FetchPlan:
    """What a sweep has to fetch: the inputs of each box that lacks them, and the cost of all.

    Attributes
    ----------
    inputs
        What the statistic reads. This is empty if all its results are stored.
    boxes
        The number of boxes that lack some of them.
    is_known
        False if every box that was tried failed, so that `inputs` and `cost` say nothing.
    """

    inputs: Inputs = field(default_factory=dict)
    boxes: int = 0
    cost: FetchCost = field(default_factory=FetchCost)
    is_known: bool = True

    def check(self, source: "LakeSource", statistic: str) -> None:
        """Raise `ResourceError` if the plan costs more than the source's limits allow."""
        source.check_cost(self.cost, f"{statistic} of {self.boxes:,} boxes")


def plan_fetches(
    call: StatisticCall,
    boxes: SelectedBoxes,
    indices: Sequence[int],
    inputs: Inputs | None,
    *,
    must_succeed: bool = False,
) -> FetchPlan:
    """Return what computing the boxes at `indices` would fetch.

    Unless the statistic's `inputs` are known or declared, one box is computed to learn them. That
    is refused with `ResourceError` if the inputs of its template alone cost too much. A box that
    fails is passed over, unless the plan `must_succeed`.
    """
    source = boxes.source
    assert source is not None
    sample = [boxes[int(indices[n])] for n in even_sample(len(indices))]
    map_boxes = partial(io_map, remote=source.offer.storage.is_remote)
    all_parts = map_boxes(lambda box: parts_to_compute(call, with_empty_trace(box)), sample)
    to_compute = [(box, parts) for box, parts in zip(sample, all_parts, strict=True) if parts]
    scale = len(indices) / max(1, len(sample))

    def plan_for(inputs: Inputs) -> FetchPlan:
        """Return the plan for a statistic that reads these inputs."""
        wanted = [
            (with_empty_trace(box), frozenset().union(*(inputs.get(part, ()) for part in parts)))
            for box, parts in to_compute
        ]
        lacks = list(map_boxes(lambda pair: lacks_inputs(*pair), wanted))
        lacking = [pair for pair, is_lacking in zip(wanted, lacks, strict=True) if is_lacking]
        cost = cost_of_boxes(source, lacking).times(scale)
        return FetchPlan(inputs, round(len(lacking) * scale), cost)

    def plan_from(example: Box) -> FetchPlan:
        """Return the plan, having learnt the statistic's inputs from one box."""
        plan = plan_for(inputs or declared_inputs(call.bound, example))
        if inputs or call.bound.declares_inputs:
            return plan
        plan.check(source, call.name)
        expecting = with_supplier(example, source.supplier(plan.inputs))
        lake = source.offer.storage.location
        with TaskReporter(call.name).reading(example.label, lake, gaps=(AbsentError,)):
            _, read = trace(expecting, lambda traced: evaluate(call, traced, warn_user))
        return plan_for(dict.fromkeys(call.bound.parts, fetched_inputs(read)))

    if not to_compute:
        return FetchPlan()
    # The latest output has the most species and fields.
    for box, _ in sorted(to_compute, key=lambda pair: -pair[0].snapshot)[:_MOST_EXAMPLES]:
        try:
            return plan_from(box)
        except (UsageError, ResourceError):
            raise
        except Exception as error:  # The box's own task will fail again, and report it.
            if must_succeed:
                raise
            if outlook_of(error) == "passing":
                break
    return FetchPlan(boxes=round(len(to_compute) * scale), is_known=False)


def checked_boxes(
    sweeps: Sequence[tuple[tuple[StatisticCall, Inputs | None], SelectedBoxes, Sequence[int]]],
) -> list[SelectedBoxes]:
    """Return a query's boxes, told what to fetch. This is a task that all the others wait for.

    Each suite and volume has an item in `sweeps`: its call with any known inputs, its boxes, and
    the indices of those that are being computed. Raises `ResourceError` if together they would
    fetch more than is allowed, or more than fits on the disk.
    """
    prepare_process()
    plans = [plan_fetches(call, boxes, which, inputs) for (call, inputs), boxes, which in sweeps]
    total = FetchPlan({}, sum(p.boxes for p in plans), sum((p.cost for p in plans), FetchCost()))
    (call, _), first_boxes, _ = sweeps[0]
    assert first_boxes.source is not None
    report_planned_bytes(total.cost.bytes)
    total.check(first_boxes.source, call.name)
    allowance = Allowance(total.boxes)
    if all(plan.is_known for plan in plans):
        allowance = Allowance(sum(len(which) for _, _, which in sweeps), total.cost.bytes)
    pairs = zip(plans, sweeps, strict=True)
    return [boxes.expecting(plan.inputs, allowance) for plan, (_, boxes, _) in pairs]
