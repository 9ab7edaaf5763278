"""What a lake holds at each (run, snapshot) of a selection."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from camels_lake.schema.products import PER_OUTPUT_PRODUCTS, STORED_PRODUCTS, WHOLE_RUN
from camels_lake.store.log import CommitLog
from camels_lake.store.stored_products import PRODUCT_ROW, Run

NO_RUN = -1


class BoxGrid:
    """`owners` gives each box's run as an index into `runs`: by default, a row for each run.

    A box is `present` if it has all the products that it `needs`; without needs, if it has any.
    """

    def __init__(
        self,
        log: CommitLog,
        runs: Sequence[Run],
        snapshots: Sequence[int],
        needs: tuple[str, ...],
        owners: np.ndarray | None = None,
    ) -> None:
        self.log, self.runs, self.needs = log, runs, needs
        self.snapshots = np.array(snapshots, int)
        each = np.arange(len(runs))[:, None].repeat(len(snapshots), axis=1)
        self.run_indices = each if owners is None else owners
        self._found: dict[str, tuple[list[np.ndarray], np.ndarray]] = {}

    def _lookup(self, product: str) -> tuple[list[np.ndarray], np.ndarray]:
        """The runs' units, and each box's place among all of them; in a gap, one past the end."""
        if product not in self._found:
            held, none = self.log.product_rows.get(product, {}), np.empty(0, PRODUCT_ROW)
            rows = [held.get(run.key, none) for run in self.runs] if held else []
            numbers = np.concatenate([part["snapshot"] for part in [none, *rows]])
            wanted = (
                self.snapshots
                if not STORED_PRODUCTS[product].whole_run
                else np.full_like(self.snapshots, WHOLE_RUN)
            )
            distinct, columns = np.unique(wanted, return_inverse=True)
            kept = np.flatnonzero(np.isin(numbers, distinct))
            runs = np.arange(len(rows)).repeat([len(part) for part in rows])[kept]
            # The last row is that of NOBODY.
            table = np.full((len(self.runs) + 1, len(distinct)), len(numbers))
            table[runs, distinct.searchsorted(numbers[kept])] = kept
            self._found[product] = rows, table[self.run_indices, columns]
        return self._found[product]

    def has(self, product: str) -> np.ndarray:
        rows, places = self._lookup(product)
        return places < sum(map(len, rows))

    def values(self, product: str, name: str, cells: np.ndarray | None = None) -> np.ndarray:
        """Return one field of the product's units, with zeros in the gaps.

        It lies over (run, snapshot), or over the given `cells` of that grid.
        """
        rows, places = self._lookup(product)
        column = np.concatenate([part[name] for part in [*rows, np.zeros(1, PRODUCT_ROW)]])
        return column.take(places if cells is None else places.ravel()[cells], axis=0)

    @cached_property
    def occupied(self) -> np.ndarray:
        whole = (self.snapshots == WHOLE_RUN).any()
        return self.a > 0 if not whole else self.run_indices != NO_RUN

    @cached_property
    def present(self) -> np.ndarray:
        return (
            np.all([self.has(need) for need in self.needs], axis=0) if self.needs else self.occupied
        )

    def first_known(self, name: str) -> np.ndarray:
        """A number from the first product that gives it, else NaN."""
        values = np.full(self.run_indices.shape, np.nan)
        for product in filter(self.log.product_rows.__contains__, PER_OUTPUT_PRODUCTS):
            if (lacking := np.isnan(values)).any():
                given = self.values(product, name)
                np.copyto(values, given, where=lacking & (given > 0))
        return values

    @cached_property
    def a(self) -> np.ndarray:
        return self.first_known("a")
