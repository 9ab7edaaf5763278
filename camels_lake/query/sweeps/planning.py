"""Planning a sweep: resolving its statistic's options, and choosing the boxes that it covers."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from camels_lake.box.box import Box
from camels_lake.box.reader import Dependencies
from camels_lake.box.tracing import fetched_inputs, products_found
from camels_lake.errors import check_choice
from camels_lake.query.fetching.plan import Inputs
from camels_lake.query.gaps import apply_missing, apply_missing_to_list, check_runs
from camels_lake.query.selections.boxes import GAP, boxes_of
from camels_lake.query.selections.selection import Selection
from camels_lake.query.selections.selection_list import SelectionList
from camels_lake.query.sweeps.arguments import SweepSettings
from camels_lake.query.sweeps.examples import example_indices, first_success
from camels_lake.query.sweeps.tracking import trial_task
from camels_lake.query.sweeps.worker import run_trial
from camels_lake.results.caching.cache import Cache
from camels_lake.results.statistics.call import StatisticCall
from camels_lake.results.statistics.statistic import BoundStatistic, SelectionContext, Statistic
from camels_lake.runtime.devices import DEVICES
from camels_lake.schema.choices import Missing
from camels_lake.schema.products import PRODUCTS, STORED_PRODUCTS

T = TypeVar("T")
R = TypeVar("R")


class SweepPlan:
    """A statistic with its resolved options, and the boxes of one suite and volume to sweep over.

    Attributes
    ----------
    requested
        The selection as the user gave it, with a copy of their derived fields.
    selection
        The boxes to sweep over, once `plan_sweeps` has applied `missing`.
    bound
        The statistic with all its options.
    inputs
        What the statistic was seen to read, if a box has been tried.
    """

    def __init__(
        self, requested: Selection, cache: Cache, bound: BoundStatistic, settings: SweepSettings
    ) -> None:
        """Start with all the requested boxes, and try none."""
        self._cache, self._may_fail = cache, settings.errors == "nan"
        self.requested, self.selection, self.bound = requested, requested, bound
        self.inputs: Inputs | None = None

    @cached_property
    def call(self) -> StatisticCall:
        """The copy of the statistic and its options, made once for any trial and for the sweep."""
        return StatisticCall.of(self.bound, self._cache)

    def on_example(self, boxes: Sequence[T], look: Callable[[T], R]) -> R:
        """Return `look` of the first box or, if failures are gaps, of any for which it works."""
        indices = example_indices(len(boxes), may_fail=self._may_fail)
        return first_success(lambda index: look(boxes[index]), indices)

    def try_box(self, box: Box) -> tuple[Dependencies, int]:
        """Evaluate one box now, and return its result's inputs and its size in bytes."""
        # Inside a partial, the options are hidden from Dask's search for lazy collections.
        return trial_task(
            partial(run_trial, self.call, box), self.call, box, uuid.uuid4().hex
        ).compute()

    def needs_by_trial(self, selection: Selection, cells: np.ndarray) -> tuple[str, ...]:
        """Return the products that the statistic reads, by running it on one of a grid's `cells`.

        The tuple is empty if it reads only products of whole runs, since it may still depend on the
        box's output.
        """

        def try_cell(cell: np.ndarray) -> tuple[Dependencies, int]:
            """Evaluate the box in one (row, column) of the grid."""
            run, snapshot = selection.runs[cell[0]], selection.snapshots[cell[1]]
            one_box = replace(selection, runs=(run,), chosen_snapshots=(snapshot,))
            return self.try_box(boxes_of(one_box, self._cache).distinct[0])

        dependencies, _ = self.on_example(list(np.argwhere(cells)), try_cell)
        self.inputs = dict.fromkeys(self.bound.parts, fetched_inputs(dependencies))
        products_read = products_found(dependencies.items())
        needs = tuple(product for product in STORED_PRODUCTS if product in products_read)
        return () if all(STORED_PRODUCTS[product].whole_run for product in needs) else needs


def plan_sweeps(
    listed: SelectionList,
    cache: Cache,
    statistic: Statistic,
    options: dict[str, Any],
    settings: SweepSettings,
) -> tuple[SelectionList, list[SweepPlan]]:
    """Return the boxes to sweep over, and a plan for each suite and volume that has any.

    The products that a box needs come from `settings`, or else from the statistic, or else, without
    a template in `settings`, possibly from computing one box now. Gaps may raise
    `MissingDataError`.
    """
    check_runs(listed, settings.missing)
    listed = listed.with_user_fields()

    def plan(requested: Selection, part: Selection, whole: SelectionList) -> SweepPlan:
        """Return the plan for one part of a list, with the options resolved for that part."""
        missing = "nan" if listed.dims else settings.missing  # A list's gaps are dealt with below.
        bound = bind_to_selection(part, cache, statistic, options, missing, settings.needs, whole)
        return SweepPlan(requested, cache, bound, settings)

    plans = [plan(part, part, listed) for part in listed.parts]
    needs = [settings.needs or each.bound.needs for each in plans]
    if not any(needs) and settings.template is None:
        needs = [_find_needs_by_trial(plans)] * len(plans)
    required = listed.with_parts(map(Selection.requiring, listed.parts, needs))
    usable = apply_missing_to_list(required, settings.missing)
    by_names, chosen = {(each.requested.suite, each.requested.volume): each for each in plans}, []
    is_narrowed = listed.dims and settings.missing == "drop" and plans[0].bound.settles
    for part in (part for part in usable.parts if part.grid.present.any()):
        own = by_names[part.suite, part.volume]
        own = plan(own.requested, part, usable) if is_narrowed else own
        own.selection = part
        chosen.append(own)
    return usable, chosen


def _find_needs_by_trial(plans: list[SweepPlan]) -> tuple[str, ...]:
    """Return the products that a statistic reads, by running it on the box that has the most.

    Returns an empty tuple, without a trial, if all boxes have equally many and no source.
    """
    selections = [plan.requested.confirmed() for plan in plans]
    offer, log = selections[0].offer, selections[0].log
    offered = offer.main_products if offer else []
    products = offered or [product for product in PRODUCTS if product in log.product_rows]
    grids = [selection.grid for selection in selections]
    counts = [np.sum([g.available(p) for p in products], axis=0) * g.present for g in grids]
    distinct = np.unique(np.concatenate([c[g.present] for c, g in zip(counts, grids, strict=True)]))
    if len(distinct) < (1 if offered else 2):
        return ()
    best = int(np.argmax([count.max(initial=0) for count in counts]))
    return plans[best].needs_by_trial(selections[best], counts[best] == distinct[-1])


def bind_to_selection(
    selection: Selection,
    cache: Cache,
    statistic: Statistic,
    options: dict[str, Any],
    missing: Missing = "raise",
    needs: tuple[str, ...] = (),
    whole: SelectionList | None = None,
) -> BoundStatistic:
    """Return a statistic with all its options, resolving those that depend on the selection.

    `whole` is the list that the selection is a part of. Raises `UsageError` if the options do not
    fit the statistic's signature, or `device` is unknown.
    """
    listed = whole or SelectionList.of(selection)

    def boxes_with(products: tuple[str, ...]) -> dict[tuple[str, int], Box]:
        """Return the selected boxes that have these products, by run name and snapshot.

        The sweep's `needs`, if any, take the place of `products`. Gaps are treated as `missing`
        says, so they may raise. The boxes have no `nbody`.
        """
        required = selection.requiring(needs or products)
        if listed.dims and not required.confirmed().grid.present.any():
            return {}
        usable = apply_missing(required, missing)
        distinct, indices = boxes_of(usable, cache, twins=False)
        return {
            (usable.runs[row].name, usable.snapshots[column]): distinct[indices[row, column]]
            for row, column in np.argwhere(indices != GAP)
        }

    sources = tuple(part.stored_names for part in listed.parts)
    context = SelectionContext(listed.has_any, boxes_with, selection.stored_names, sources)
    bound = statistic.bind(statistic.complete_options(**options), context)
    if statistic.on_gpu:
        # Only the name is checked here, since only a worker knows whether it has a GPU.
        check_choice("device", bound.options["device"], DEVICES)
    return bound
