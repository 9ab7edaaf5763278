"""Planning a sweep: resolving its statistic's options, and choosing the boxes that it covers."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar, get_args

import numpy as np

from camels_lake.box.box import Box
from camels_lake.box.reader import Dependencies
from camels_lake.box.tracing import fetched_inputs, products_found
from camels_lake.errors import MissingDataError, check_choice
from camels_lake.query.fetching.eager import fetch_all
from camels_lake.query.fetching.plan import Inputs
from camels_lake.query.selections.boxes import GAP, boxes_of
from camels_lake.query.selections.photometry_gaps import with_photometry_gaps
from camels_lake.query.selections.selection import Selection
from camels_lake.query.sweeps.arguments import SweepSettings
from camels_lake.query.sweeps.examples import example_indices, first_success
from camels_lake.query.sweeps.tracking import trial_task
from camels_lake.query.sweeps.worker import run_trial
from camels_lake.results.caching.cache import Cache
from camels_lake.results.statistics.call import StatisticCall
from camels_lake.results.statistics.statistic import BoundStatistic, SelectionContext, Statistic
from camels_lake.runtime.devices import DEVICES
from camels_lake.schema.choices import Missing
from camels_lake.schema.photometry import PHOTOMETRY
from camels_lake.schema.products import PRODUCTS, STORED_PRODUCTS

T = TypeVar("T")
R = TypeVar("R")


class SweepPlan:
    """A statistic with its resolved options, and the boxes that a sweep of it covers.

    If nothing says which products a box needs, making the plan may compute one box to find out.

    Attributes
    ----------
    requested
        The selection as the user gave it, with a copy of their derived fields.
    selection
        The boxes to sweep over, after `missing` has been applied.
    bound
        The statistic with all its options.
    inputs
        What the statistic was seen to read, if a box has been tried.
    """

    def __init__(
        self,
        selection: Selection,
        cache: Cache,
        statistic: Statistic,
        options: dict[str, Any],
        settings: SweepSettings,
    ) -> None:
        """Resolve the options, find the products that a box needs, and apply `missing`.

        The products come from `settings`, or else from the statistic, or else, without a template
        in `settings`, possibly from computing one box now. Gaps may raise `MissingDataError`.
        """
        self._cache, self._may_fail = cache, settings.errors == "nan"
        self.inputs: Inputs | None = None
        self.requested = selection.with_user_fields()
        self.bound = bind_to_selection(
            self.requested, cache, statistic, options, settings.missing, settings.needs
        )
        needs = settings.needs or self.bound.needs
        if not needs and settings.template is None:
            needs = self._find_needs_by_trial()
        self.selection = apply_missing(self.requested.requiring(needs), settings.missing)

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

    def _find_needs_by_trial(self) -> tuple[str, ...]:
        """Return the products that the statistic reads, by running it on the box with the most.

        Returns an empty tuple, without a trial, if all boxes have equally many and no source. The
        tuple is also empty if it reads only products of whole runs, since it may still depend on
        the box's output.
        """
        selection = self.requested.confirmed()
        grid, offered = selection.grid, selection.offer.main_products if selection.offer else []
        stored = [] if offered else [p for p in PRODUCTS if p in selection.log.product_rows]
        product_counts = (
            np.sum([grid.available(p) for p in offered or stored], axis=0) * grid.present
        )
        if len(np.unique(product_counts[grid.present])) < (1 if offered else 2):
            return ()

        def try_cell(cell: np.ndarray) -> tuple[Dependencies, int]:
            """Evaluate the box in one (row, column) of the grid."""
            run, snapshot = selection.runs[cell[0]], selection.snapshots[cell[1]]
            one_box = replace(selection, runs=(run,), chosen_snapshots=(snapshot,))
            return self.try_box(boxes_of(one_box, self._cache).distinct[0])

        cells = list(np.argwhere(product_counts == product_counts.max()))
        dependencies, _ = self.on_example(cells, try_cell)
        self.inputs = dict.fromkeys(self.bound.parts, fetched_inputs(dependencies))
        products_read = products_found(dependencies.items())
        needs = tuple(product for product in STORED_PRODUCTS if product in products_read)
        return () if all(STORED_PRODUCTS[product].whole_run for product in needs) else needs


def bind_to_selection(
    selection: Selection,
    cache: Cache,
    statistic: Statistic,
    options: dict[str, Any],
    missing: Missing = "raise",
    needs: tuple[str, ...] = (),
) -> BoundStatistic:
    """Return a statistic with all its options, resolving those that depend on the selection.

    Raises `UsageError` if the options do not fit its signature, or `device` is unknown.
    """

    def boxes_with(products: tuple[str, ...]) -> dict[tuple[str, int], Box]:
        """Return the selected boxes that have these products, by run name and snapshot.

        The sweep's `needs`, if any, take the place of `products`. Gaps are treated as `missing`
        says, so they may raise. The boxes have no `nbody`.
        """
        usable = apply_missing(selection.requiring(needs or products), missing)
        distinct, indices = boxes_of(usable, cache, twins=False)
        return {
            (usable.runs[row].name, usable.snapshots[column]): distinct[indices[row, column]]
            for row, column in np.argwhere(indices != GAP)
        }

    context = SelectionContext(selection.has_any, boxes_with)
    bound = statistic.bind(statistic.complete_options(**options), context)
    if statistic.on_gpu:
        # Only the name is checked here, since only a worker knows whether it has a GPU.
        check_choice("device", bound.options["device"], DEVICES)
    return bound


def apply_missing(selection: Selection, missing: Missing) -> Selection:
    """Return the selection to sweep over, with its gaps treated as the option `missing` says.

    "nan" leaves the gaps in, "drop" removes them, and "raise" raises `MissingDataError`. So does a
    selection that has only gaps.
    """
    check_choice("missing", missing, get_args(Missing))
    selection = selection.confirmed(wholly=missing == "drop")
    if missing != "raise":  # Otherwise reading such a box raises, and nothing need be read now.
        if PHOTOMETRY in selection.needs:
            selection = fetch_all(selection, "Finding the gaps in the photometry")
        selection = with_photometry_gaps(selection)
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
