"""Choosing rows of a catalog: by a condition, and by being among the largest."""

import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from camels_lake import limits
from camels_lake.box.catalogs.catalog import ALL, Catalog
from camels_lake.errors import MissingDataError, UsageError
from camels_lake.runtime.memory import retain_freed_blocks
from camels_lake.store.tables.row_layout import ChunkRows, RowSelection
from camels_lake.where import Expression, Lookup, parse

# A pass over many boxes holds about so many rows at a time, or one box's if that has more. Where
# reads are slow, it takes more boxes, so that their waiting overlaps.
_BLOCK_ROWS = 1 << 19
_SLOW_BLOCK_ROWS = 1 << 22


class PassingRows(NamedTuple):
    """The rows that pass a cut, box by box, and the columns that were read on the way."""

    rows: np.ndarray
    columns: dict[str, np.ndarray]


class CatalogBlock(NamedTuple):
    """Some consecutive boxes of a catalog, and those of their chunks that are to be read."""

    boxes: slice
    rows: ChunkRows
    starts: np.ndarray  # where each box's rows start among them, and then their number


@dataclass(frozen=True)
class Cut:
    """A choice of a catalog's rows."""

    where: Expression | None = None
    top: int | None = None
    by: Expression | None = None

    @classmethod
    def from_options(
        cls, where: str | None, top: int | None = None, by: str | None = None
    ) -> "Cut":
        """Make one from the options of `Lake.catalog`."""
        if (top is None) != (by is None):
            raise UsageError("top= and by= go together, as in top=10, by='Group_M_Crit200'.")
        if top is not None:
            limits.TOP.check("top", top)
        return cls(None if where is None else parse(where), top, None if by is None else parse(by))

    @property
    def keeps_all(self) -> bool:
        """:meta private:"""
        return self.where is None and self.by is None

    def rows(self, catalog: Catalog) -> slice | np.ndarray:
        """Return the rows that pass, in the catalog's order or, with `top`, largest first."""
        return ALL if self.keeps_all else self.choose(catalog).rows

    def choose(self, catalog: Catalog, wanted: Collection[str] = ()) -> PassingRows:
        """Find the rows that pass, and keep those of the `wanted` columns that had to be read.

        :meta private:
        """
        possible, _ = _verdicts(catalog, self.where)
        parts = [self._choose_in(catalog, block, wanted) for block in _blocks(catalog, possible)]
        columns = {
            name: np.concatenate([part.columns[name] for part in parts])
            for name in parts[0].columns
        }
        return PassingRows(np.concatenate([part.rows for part in parts]), columns)

    def _choose_in(
        self, catalog: Catalog, block: CatalogBlock, wanted: Collection[str]
    ) -> PassingRows:
        rows: RowSelection = block.rows
        columns: dict[str, np.ndarray] = {}
        if self.where:
            lookup = _values(catalog, self.where, rows)
            passing = np.broadcast_to(self.where.test(lookup), block.rows.edges[-1]).nonzero()[0]
            rows = catalog.layout.row_numbers(rows, passing)
            for name in self.where.names:
                if name in wanted and catalog.box_constants(name) is None:
                    columns[name] = lookup(name)[passing]
        numbers = catalog.row_numbers(rows)
        if self.by and self.top:
            sizes = np.broadcast_to(evaluate_expression(catalog, self.by, rows), numbers.shape)
            edges = [0, *catalog.layout.rows_per_table(rows)[block.boxes].cumsum().tolist()]
            largest = np.concatenate(
                [
                    start + _largest(sizes[start:stop], self.top)
                    for start, stop in itertools.pairwise(edges)
                ]
            )
            return PassingRows(
                numbers[largest], {name: own[largest] for name, own in columns.items()}
            )
        return PassingRows(numbers, columns)


def _largest(sizes: np.ndarray, count: int) -> np.ndarray:
    """Return the positions of the largest sizes, in falling order. NaN is never among them."""
    falling = np.negative if sizes.dtype.kind == "f" else np.invert  # no float holds an ID
    ranked = np.flatnonzero(~np.isnan(sizes))
    if count < len(ranked):
        ranked = ranked[sizes[ranked] >= np.partition(sizes[ranked], -count)[-count]]
    return ranked[np.argsort(falling(sizes[ranked]), kind="stable")[:count]]


def evaluate_expression(catalog: Catalog, expression: Expression, rows: RowSelection) -> Any:
    """Return an expression's value at each row, or one number if it is the same for all."""
    return expression.evaluate(_values(catalog, expression, rows))


def _values(catalog: Catalog, expression: Expression, rows: RowSelection) -> Lookup:
    return {name: _value(catalog, rows, name) for name in expression.names}.__getitem__


def _value(catalog: Catalog, rows: RowSelection, name: str) -> Any:
    if catalog.box_constants(name) is not None:
        return _number(catalog, name, lambda numbers: catalog.layout.expand_to_rows(numbers, rows))
    column = catalog.column(name)
    if column.row_shape:
        raise UsageError(f"{name} has several components. Choose one, as in {name}[0].")
    return column.read(rows)


def _number(catalog: Catalog, name: str, spread: Callable[[np.ndarray], np.ndarray]) -> Any:
    """Return the value of a parameter, or `spread` the boxes' values if they differ."""
    numbers = catalog.box_constants(name)
    assert numbers is not None
    if (unknown := np.isnan(numbers)).any():
        raise MissingDataError(
            f"No parameter table gave {catalog._readers[unknown.argmax()].run.name} a value of "
            f"{name}. Ingest again with --parameters, or leave the run out."
        )
    return float(numbers[0]) if (numbers == numbers[0]).all() else spread(numbers)


def values_in_range(
    catalog: Catalog, x: Expression, low: np.ndarray, high: np.ndarray, where: Expression | None
) -> Iterator[tuple[CatalogBlock, np.ndarray]]:
    """Yield blocks with floats that include all values of `x` from each box's `low` to its `high`.

    Rows that fail `where` are NaN. Unlike a `Cut`, this makes no row numbers, and tests no chunk
    whose bounds show that all of it passes.
    """
    layout = catalog.layout
    possible, doubtful = _verdicts(catalog, where)
    if x.is_name and (bounds := catalog.column(x.names[0]).bounds()) is not None:
        least, greatest = bounds.astype(np.float64)
        possible &= greatest >= layout.expand_to_chunks(low)
        possible &= least <= layout.expand_to_chunks(high)
    for block in _blocks(catalog, possible):
        rows = block.rows
        values = (
            _value(catalog, rows, x.names[0])
            if x.is_name
            else evaluate_expression(catalog, x, rows)
        )
        if np.ndim(values) == 0 or values.dtype not in (np.float32, np.float64):
            values = np.full(rows.edges[-1], values, np.float64)
        if where:
            _blank_failures(catalog, where, rows, doubtful[rows.numbers], values)
        yield block, values


def _blank_failures(
    catalog: Catalog, where: Expression, rows: ChunkRows, doubtful: np.ndarray, values: np.ndarray
) -> None:
    """Set `values` to NaN where the rows of the `doubtful` chunks fail a condition."""
    tested = catalog.layout.rows_of_chunks(rows.numbers[doubtful])
    fails = np.broadcast_to(~where.test(_values(catalog, where, tested)), tested.edges[-1])
    stretches = rows.edges[np.flatnonzero(np.diff(doubtful, prepend=False, append=False))]
    for start, stop in stretches.reshape(-1, 2).tolist():
        np.copyto(values[start:stop], np.nan, where=fails[: stop - start])
        fails = fails[stop - start :]


def _verdicts(catalog: Catalog, where: Expression | None) -> tuple[np.ndarray, np.ndarray]:
    """Return which chunks could have a row that passes, and one that fails, by their bounds."""
    possible, doubtful = np.ones((2, catalog.layout.first_chunks[-1]), bool)

    def number(name: str) -> Any:
        return _number(catalog, name, catalog.layout.expand_to_chunks)

    for limit in where.column_bounds if where else ():
        has_fixed_bound = all(catalog.box_constants(name) is not None for name in limit.bound_names)
        if catalog.box_constants(limit.name) is None and has_fixed_bound:
            bounds = catalog.column(limit.name).bounds()
            if bounds is not None:
                possible &= limit.admits(bounds[0], bounds[1], number)
                if where and where.is_comparison and bounds.dtype.kind in "iu":  # which hide no NaN
                    doubtful = ~limit.admits(bounds[1], bounds[0], number)
    return possible, doubtful


def _blocks(catalog: Catalog, possible: np.ndarray) -> Iterator[CatalogBlock]:
    """Divide the boxes into blocks. Even without rows there is one, so that names are checked."""
    retain_freed_blocks()
    layout = catalog.layout
    numbers, edges = layout.rows_of_chunks(np.flatnonzero(possible))
    firsts = numbers.searchsorted(layout.first_chunks)
    most = _SLOW_BLOCK_ROWS if catalog.is_slow else _BLOCK_ROWS
    breaks = np.flatnonzero(np.diff(edges[firsts[:-1]] // most)) + 1
    for start, stop in itertools.pairwise([0, *breaks.tolist(), len(catalog._readers)]):
        first, end = firsts[start], firsts[stop]
        rows = ChunkRows(numbers[first:end], edges[first : end + 1] - edges[first])
        yield CatalogBlock(slice(start, stop), rows, edges[firsts[start : stop + 1]] - edges[first])
