"""`BoxGrid`: what a lake stores at each (run, snapshot) of a selection, as NumPy arrays."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from camels_lake.schema.products import (
    MEMBERS,
    PER_OUTPUT_PRODUCTS,
    SNAPSHOT,
    WHOLE_RUN,
    WHOLE_RUN_PRODUCTS,
)
from camels_lake.store.log import CommitLog
from camels_lake.store.stored_products import PRODUCT_ROW, Run

if TYPE_CHECKING:
    from camels_lake.ingestion.on_demand.offer import Offer

NO_RUN = -1


class BoxGrid:
    """A table of boxes over (run, snapshot), which tells from the commit log what each stores.

    `run_indices` gives the run that supplies each box, as an index into `runs`, or `NO_RUN`. By
    default each run has its own row; in a grid of twins, several rows can share one run. `needs`
    are the products that a box must have in order to be `present`. The boxes in `gaps`, given by
    run name and snapshot, are not present even if they have those. With an `offer`, a product that
    can be fetched counts towards `present` like one that is stored.
    """

    def __init__(
        self,
        log: CommitLog,
        runs: Sequence[Run],
        snapshots: Sequence[int],
        needs: tuple[str, ...],
        run_indices: np.ndarray | None = None,
        gaps: Iterable[tuple[str, int]] = (),
        offer: "Offer | None" = None,
    ) -> None:
        """Store the arguments, without looking anything up in the log yet.

        `run_indices` is an integer array over (run, snapshot). If it is None, one is built in which
        row `i` is `runs[i]` at every snapshot.
        """
        self.log, self.runs, self.needs, self._gaps = log, runs, needs, frozenset(gaps)
        self.snapshots, self._offer = np.array(snapshots, int), offer
        self._offered: dict[str, np.ndarray] = {}
        own_rows = np.arange(len(runs))[:, None].repeat(len(snapshots), axis=1)
        self.run_indices = own_rows if run_indices is None else run_indices
        self._lookups: dict[str, tuple[list[np.ndarray], np.ndarray]] = {}

    def _lookup(self, product: str) -> tuple[list[np.ndarray], np.ndarray]:
        """Return each run's log rows for a product, and each box's index into their concatenation.

        The indices lie over (run, snapshot). That of a box without the product is one past the end.
        """
        if product not in self._lookups:
            rows_by_run, no_rows = self.log.product_rows.get(product, {}), np.empty(0, PRODUCT_ROW)
            rows = [rows_by_run.get(run.key, no_rows) for run in self.runs] if rows_by_run else []
            numbers = np.concatenate([part["snapshot"] for part in [no_rows, *rows]])
            snapshots = self.snapshots
            if product in WHOLE_RUN_PRODUCTS:
                snapshots = np.full_like(snapshots, WHOLE_RUN)
            distinct, columns = np.unique(snapshots, return_inverse=True)
            selected = np.flatnonzero(np.isin(numbers, distinct))
            runs = np.arange(len(rows)).repeat([len(part) for part in rows])[selected]
            # The extra last row is the one that NO_RUN, which is -1, indexes.
            table = np.full((len(self.runs) + 1, len(distinct)), len(numbers))
            table[runs, distinct.searchsorted(numbers[selected])] = selected
            self._lookups[product] = rows, table[self.run_indices, columns]
        return self._lookups[product]

    def has(self, product: str) -> np.ndarray:
        """Return whether each box has the product, as a boolean array over (run, snapshot)."""
        rows, indices = self._lookup(product)
        return indices < sum(map(len, rows))

    def offered(self, product: str) -> np.ndarray:
        """Return whether the source has each box's product, or is presumed to."""
        if self._offer is None:
            return np.zeros(self.run_indices.shape, bool)
        if product == MEMBERS:
            return self.available(SNAPSHOT) & self.available("subfind")
        if product not in self._offered:
            is_whole_run = product in WHOLE_RUN_PRODUCTS
            numbers = np.full_like(self.snapshots, WHOLE_RUN) if is_whole_run else self.snapshots
            outputs = self._offer.outputs([run.key for run in self.runs], product)
            # The runs of a set share their presumed outputs.
            distinct = {id(each): each for each in outputs}
            rows = {key: [n in each for n in numbers.tolist()] for key, each in distinct.items()}
            # The extra last row is the one that NO_RUN, which is -1, indexes.
            table = np.array([*(rows[id(each)] for each in outputs), [False] * len(numbers)], bool)
            self._offered[product] = table[self.run_indices, np.arange(len(numbers))]
        return self._offered[product]

    def available(self, product: str) -> np.ndarray:
        """Return whether each box has the product in the lake, or else in the source."""
        stored = self.has(product)
        return stored if self._offer is None or stored.all() else stored | self.offered(product)

    def values(self, product: str, name: str, cells: np.ndarray | None = None) -> np.ndarray:
        """Return one field of the log's record of a product, such as "bytes", for each box.

        The array lies over (run, snapshot), or over `cells`, which are flat indices into that grid.
        It is zero where a box lacks the product.
        """
        rows, indices = self._lookup(product)
        column = np.concatenate([part[name] for part in [*rows, np.zeros(1, PRODUCT_ROW)]])
        return column.take(indices if cells is None else indices.ravel()[cells], axis=0)

    @cached_property
    def occupied(self) -> np.ndarray:
        """Whether each box has any product of a single output, as booleans over (run, snapshot).

        The test is that its scale factor is known or can be fetched, so `needs` and products of
        whole runs, such as trees, do not count. But if the grid's snapshot is `WHOLE_RUN`, it is
        true wherever a run supplies the box (`run_indices` is not `NO_RUN`), whatever it stores.
        """
        if (self.snapshots == WHOLE_RUN).any():
            return self.run_indices != NO_RUN
        products = self._offer.main_products if self._offer else ()
        return np.any([self.a > 0, *map(self.offered, products)], axis=0)

    @cached_property
    def present(self) -> np.ndarray:
        """Whether each box has all the products in `needs`, as booleans over (run, snapshot).

        Without `needs`, this is `occupied`.
        """
        if not self.needs:
            return self.occupied
        present = np.all([self.available(product) for product in self.needs], axis=0)
        for row, column in np.argwhere(present) if self._gaps else ():
            box = self.runs[self.run_indices[row, column]].name, self.snapshots.item(column)
            present[row, column] = box not in self._gaps
        return present

    def first_known(self, name: str) -> np.ndarray:
        """Return each box's first positive value of a field of the log, such as "a" or "box_size".

        The products of single outputs are tried in the order of `PER_OUTPUT_PRODUCTS`, for each box
        separately; zero or less counts as unknown. The result is a float array over (run,
        snapshot), with NaN where no product gives a value.
        """
        values = np.full(self.run_indices.shape, np.nan)
        for product in filter(self.log.product_rows.__contains__, PER_OUTPUT_PRODUCTS):
            if (unknown := np.isnan(values)).any():
                stated = self.values(product, name)
                np.copyto(values, stated, where=unknown & (stated > 0))
        return values

    @cached_property
    def a(self) -> np.ndarray:
        """The scale factor of each box, over (run, snapshot). It is NaN where nothing is stored."""
        return self.first_known("a")
