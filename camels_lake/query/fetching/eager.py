"""Fetching the same columns of all of a selection's boxes at once, for a query that is not lazy."""

from collections.abc import Callable, Iterable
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
from camels_lake.query.fetching.plan import cost_of_boxes, lacks_inputs
from camels_lake.query.selections.boxes import boxes_of
from camels_lake.query.selections.selection import Selection
from camels_lake.results.caching.cache import Cache
from camels_lake.runtime.threads import io_map

_BOXES_PER_TASK = 4
_MOST_EXAMPLES = 8


def fetch_all(
    selection: Selection, purpose: str, open_inputs: Callable[[Box], object] | None = None
) -> Selection:
    """Fetch the products that a selection needs, and return it as the lake then is.

    Only their headers are fetched, and the columns that `open_inputs` opens in one of the boxes. A
    box that proves absent becomes a gap. `purpose` names the query in the `ResourceError` that is
    raised if it would fetch too much. A selection without a source is returned as it is.
    """
    source = selection.source
    if source is None:
        return selection
    selection = selection.confirmed()
    boxes = list(boxes_of(selection, Cache(selection.log.lake_id), twins=False).distinct)
    names = frozenset(f"{HAS}/{product}" for product in selection.needs)
    if open_inputs:
        names |= _inputs_of_example(boxes, open_inputs)
    is_lacking = io_map(
        lambda box: lacks_inputs(with_empty_trace(box), names),
        boxes,
        remote=source.offer.storage.is_remote,
    )
    lacking = [box for box, lacks in zip(boxes, is_lacking, strict=True) if lacks]
    cost = cost_of_boxes(source, [(box, names) for box in lacking])
    source.check_cost(cost, f"{purpose} of {len(lacking):,} boxes")
    fetch = partial(_fetch_box, names, selection.needs)
    absent = map_in_batches(fetch, lacking, "fetch", _BOXES_PER_TASK, remote=True, label="Fetching")
    # A worker may have been the one to find that.
    for box, products in zip(lacking, absent, strict=True):
        for product in products:
            source.offer.note_absent(reader_of(box).run.key, product, box.snapshot)
    return selection.up_to_date().requiring(selection.needs)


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
