"""Fetching the same columns of all of a selection's boxes at once, for a query that is not lazy."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

from camels_lake.box.box import Box
from camels_lake.box.reader import HAS
from camels_lake.box.supply import AbsentError
from camels_lake.box.tracing import (
    dependencies_of,
    fetched_inputs,
    in_use,
    reader_of,
    supply_inputs,
    with_empty_trace,
)
from camels_lake.execution.batches import map_in_batches
from camels_lake.ingestion.on_demand.costs import FetchCost
from camels_lake.query.fetching.plan import cost_of_boxes, lacks_inputs
from camels_lake.query.selections.boxes import boxes_of
from camels_lake.query.selections.selection import Selection
from camels_lake.results.caching.cache import Cache
from camels_lake.runtime.threads import io_map

_BOXES_PER_TASK = 4
_MOST_EXAMPLES = 8


def fetch_together(
    selections: Sequence[Selection],
    purpose: str,
    open_inputs: Callable[[Box], object] | None = None,
) -> list[Selection]:
    """Fetch the products that some selections need, and return them as the lake then is.

    Only their headers are fetched, and the columns that `open_inputs` opens in one of each one's
    boxes. A box that proves absent becomes a gap. `purpose` names the query in the `ResourceError`
    that is raised if it would fetch too much. Selections without a source are returned as they are.
    """
    source = selections[0].source
    if source is None:
        return list(selections)
    selections = [selection.confirmed() for selection in selections]
    wanted, cost = [], FetchCost()
    for selection in selections:
        lacking, names = _lacking_boxes(selection, open_inputs)
        cost += cost_of_boxes(source, [(box, names) for box in lacking])
        wanted.append((lacking, partial(_fetch_box, names, selection.needs)))
    source.check_cost(cost, f"{purpose} of {sum(len(boxes) for boxes, _ in wanted):,} boxes")
    for lacking, fetch in wanted:
        absent = map_in_batches(
            fetch, lacking, "fetch", _BOXES_PER_TASK, remote=True, label="Fetching"
        )
        # A worker may have been the one to find that.
        for box, products in zip(lacking, absent, strict=True):
            for product in products:
                source.offer.note_absent(reader_of(box).run.key, product, box.snapshot)
    return [selection.up_to_date().requiring(selection.needs) for selection in selections]


def _lacking_boxes(
    selection: Selection, open_inputs: Callable[[Box], object] | None
) -> tuple[list[Box], frozenset[str]]:
    """Return the boxes of a selection that lack some of their inputs, and the inputs' names."""
    boxes = list(boxes_of(selection, Cache(selection.log.lake_id), twins=False).distinct)
    names = frozenset(f"{HAS}/{product}" for product in selection.needs)
    if open_inputs:
        names |= _inputs_of_example(boxes, open_inputs)
    is_lacking = io_map(
        lambda box: lacks_inputs(with_empty_trace(box), names),
        boxes,
        remote=selection.log.storage.is_remote,
    )
    return [box for box, lacks in zip(boxes, is_lacking, strict=True) if lacks], names


def _inputs_of_example(boxes: list[Box], open_inputs: Callable[[Box], object]) -> frozenset[str]:
    """Return the inputs that are opened in a box of the latest output, which has the most."""
    for box in sorted(boxes, key=lambda box: -box.snapshot)[:_MOST_EXAMPLES]:
        with suppress(AbsentError):
            open_inputs(example := with_empty_trace(box))
            return fetched_inputs(dependencies_of(example))
    return frozenset()


def _fetch_box(names: Iterable[str], needs: Iterable[str], box: Box) -> list[str]:
    """Fetch the named inputs of a box, and return those of the `needs` that proved absent."""
    with in_use(with_empty_trace(box)) as used:
        supply_inputs(used, names)
        return [product for product in needs if not reader_of(used).peek_product(product)]
