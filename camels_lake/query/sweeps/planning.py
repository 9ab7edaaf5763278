"""Before anything is computed: a statistic's settled options, and the boxes that it is for."""

from dataclasses import replace
from functools import partial
from typing import Any, get_args

import dask
import numpy as np

from camels_lake.box.box import Box
from camels_lake.box.tracing import products_found
from camels_lake.errors import MissingDataError, check_choice
from camels_lake.query.selections.boxes import GAP, boxes_of
from camels_lake.query.selections.selection import Selection
from camels_lake.query.sweeps.worker import run_trial
from camels_lake.results.caching.cache import Cache
from camels_lake.results.statistics.call import StatisticCall
from camels_lake.results.statistics.decorator import Statistic
from camels_lake.results.statistics.statistic import BoundStatistic, SelectionContext
from camels_lake.runtime.devices import DEVICES
from camels_lake.schema.choices import Missing
from camels_lake.schema.products import PRODUCTS, STORED_PRODUCTS


def plan_sweep(
    selection: Selection,
    cache: Cache,
    statistic: Statistic,
    options: dict[str, Any],
    missing: Missing,
    needs: tuple[str, ...],
    *,
    may_try: bool = True,
) -> tuple[BoundStatistic, Selection]:
    """Return the statistic with its options, and its boxes.

    If nothing says what they need, it `may_try` one to see.
    """
    bound = bind_to_selection(selection, cache, statistic, options, missing, needs)
    needs = needs or bound.needs
    if not needs and may_try:
        needs = _products_read(bound, selection, cache)
    return bound, apply_missing(selection.requiring(needs), missing)


def bind_to_selection(
    selection: Selection,
    cache: Cache,
    statistic: Statistic,
    options: dict[str, Any],
    missing: Missing = "raise",
    needs: tuple[str, ...] = (),
) -> BoundStatistic:
    """Complete a statistic's options for a selection."""

    def labelled(products: tuple[str, ...]) -> dict[tuple[str, int], Box]:
        kept = apply_missing(selection.requiring(needs or products), missing)
        distinct, places = boxes_of(kept, cache, twins=False)
        return {
            (kept.runs[row].name, kept.snapshots[column]): distinct[places[row, column]]
            for row, column in np.argwhere(places != GAP)
        }

    bound = statistic.bind(
        statistic.complete_options(**options), SelectionContext(selection.has_any, labelled)
    )
    if statistic.on_gpu:
        check_choice(
            "device", bound.options["device"], DEVICES
        )  # only a worker knows if it has one
    return bound


def _products_read(bound: BoundStatistic, selection: Selection, cache: Cache) -> tuple[str, ...]:
    """Where boxes differ in their products, a try on the best stocked shows which count."""
    grid = selection.grid
    held = [product for product in PRODUCTS if product in selection.log.product_rows]
    stock = np.sum([grid.has(product) for product in held], axis=0) * grid.present
    if len(np.unique(stock[grid.present])) < 2:
        return ()
    row, column = np.unravel_index(stock.argmax(), stock.shape)
    one = replace(
        selection, runs=(selection.runs[row],), chosen_snapshots=(selection.snapshots[column],)
    )
    # Inside a partial, the options are safe from Dask's search for collections.
    call = StatisticCall.of(bound, cache)
    trial = dask.delayed(partial(run_trial, call, boxes_of(one, cache).distinct[0]))()
    read = products_found(trial.compute()[0].items())
    needs = tuple(product for product in STORED_PRODUCTS if product in read)
    return () if all(STORED_PRODUCTS[product].whole_run for product in needs) else needs


def apply_missing(selection: Selection, missing: Missing) -> Selection:
    check_choice("missing", missing, get_args(Missing))
    present = selection.grid.present
    if not present.any():
        raise MissingDataError(selection.describe_gaps())
    if present.all() or missing == "nan":
        return selection
    if missing == "drop":
        return selection.without_gaps()
    raise MissingDataError(
        f'{selection.describe_gaps()} Pass missing="nan" or missing="drop" to go on without them.'
    )
