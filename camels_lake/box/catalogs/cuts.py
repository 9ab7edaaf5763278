"""Choose the rows of a catalog that meet a condition, or that are among the largest."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from camels_lake import limits
from camels_lake.box.catalogs.catalog import ALL, Catalog
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import MissingDataError, UsageError
from camels_lake.runtime.memory import retain_freed_blocks
from camels_lake.store.tables.row_layout import ChunkRows, RowSelection
from camels_lake.where import Expression, Lookup
from camels_lake.where import parse as parse  # which `cl.box` exports from here

# A pass over many boxes has about this many rows in memory at a time, or one box's if that has
# more. Where reads are slow, it takes more boxes at once, so that their waiting overlaps.
_BLOCK_ROWS = 1 << 19
_SLOW_BLOCK_ROWS = 1 << 22


class PassingRows(NamedTuple):
    """The rows that pass a cut, box by box, and their values in columns that had to be read."""

    rows: np.ndarray
    columns: dict[str, np.ndarray]

    @classmethod
    def joined(cls, parts: Sequence["PassingRows"]) -> "PassingRows":
        """Return the rows and values of some consecutive blocks, end to end."""
        columns = {
            name: np.concatenate([part.columns[name] for part in parts])
            for name in parts[0].columns
        }
        return cls(np.concatenate([part.rows for part in parts]), columns)


class CatalogBlock(NamedTuple):
    """Some consecutive boxes of a catalog, and those of their stored chunks that are read.

    `cl.box.values_in_range` yields these.

    Attributes
    ----------
    boxes : slice
        Which of the catalog's boxes the block covers.
    rows : object
        The rows of the chunks, in a form that `cl.box.Catalog.read` takes.
    starts : numpy.ndarray
        The index among those rows at which each box starts, followed by their number.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> halos = box.catalog_columns("halos")
    >>> x, low, high = cl.box.parse("GroupMass"), np.zeros(1), np.full(1, np.inf)
    >>> [block.boxes for block, _ in cl.box.values_in_range(halos, x, low, high, None)]
    [slice(0, 1, None)]
    """

    boxes: slice
    rows: ChunkRows
    starts: np.ndarray


@dataclass(frozen=True)
class Cut:
    """A choice of a catalog's rows: those that meet a condition, and the largest among them.

    `cl.box.Cut.from_options` makes one.

    Attributes
    ----------
    where : Expression or None
        The condition that rows must meet.
    top : int or None
        The number of rows to keep in each box.
    by : Expression or None
        The quantity by which the rows are ranked.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> halos = box.catalog_columns("halos")
    >>> len(cl.box.Cut.from_options("GroupMass > 1e12", 2, "GroupMass").rows(halos))
    2
    """

    where: Expression | None = None
    top: int | None = None
    by: Expression | None = None

    @classmethod
    @fill_docstring
    def from_options(
        cls, where: str | None, top: int | None = None, by: str | None = None
    ) -> "Cut":
        """Check and parse the options `where`, `top` and `by` of `Box.catalog`.

        Reads no data.

        Parameters
        ----------
        {halo_catalogs.CUT}

        Returns
        -------
        cl.box.Cut
            The cut, which can be applied to any catalog.

        Examples
        --------
        >>> cl.box.Cut.from_options("GroupMass > 1e12").where.names
        ('GroupMass',)
        """
        if (top is None) != (by is None):
            raise UsageError("top= and by= go together, as in top=10, by='Group_M_Crit200'.")
        if top is not None:
            limits.TOP.check("top", top)
        return cls(None if where is None else parse(where), top, None if by is None else parse(by))

    @property
    def keeps_all(self) -> bool:
        """Whether the cut has no condition and no ranking, so that every row passes.

        :meta private:
        """
        return self.where is None and self.by is None

    def rows(self, catalog: Catalog) -> slice | np.ndarray:
        """Return the rows of a catalog that pass the cut.

        Reads the columns that `where` and `by` name.

        Parameters
        ----------
        catalog
            The catalog, whose unit system is that of the numbers in `where`.

        Returns
        -------
        numpy.ndarray or slice
            The row numbers, box by box: in the catalog's order or, with `top`, largest first. A cut
            that keeps everything returns a slice.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> halos = box.catalog_columns("halos")
        >>> cl.box.Cut.from_options("id < 3").rows(halos)
        array([0, 1, 2])
        """
        return ALL if self.keeps_all else self.choose(catalog).rows

    def choose(self, catalog: Catalog, keep_columns: Collection[str] = ()) -> PassingRows:
        """Return the rows that pass, with the values of any `keep_columns` that `where` read.

        Rows come box by box: in the catalog's order or, with `top`, largest first.

        :meta private:
        """
        blocks = self.blocks(catalog)
        return PassingRows.joined([self.choose_in_block(catalog, b, keep_columns) for b in blocks])

    def blocks(self, catalog: Catalog) -> list[CatalogBlock]:
        """Divide the chunks in which rows may pass into blocks, without reading any rows.

        :meta private:
        """
        may_pass, _ = _classify_chunks(catalog, self.where)
        return list(_split_into_blocks(catalog, may_pass))

    def choose_in_block(
        self, catalog: Catalog, block: CatalogBlock, keep_columns: Collection[str]
    ) -> PassingRows:
        """Return the rows of one block that pass, and any `keep_columns` that `where` read.

        With `top`, only that many rows of each box are kept, largest `by` first.

        :meta private:
        """
        rows: RowSelection = block.rows
        columns: dict[str, np.ndarray] = {}
        if self.where:
            lookup = _read_lookup(catalog, self.where, rows)
            passing = np.broadcast_to(self.where.test(lookup), block.rows.edges[-1]).nonzero()[0]
            rows = catalog.layout.row_numbers(rows, passing)
            for name in self.where.names:
                if name in keep_columns and catalog.box_constants(name) is None:
                    columns[name] = lookup(name)[passing]
        numbers = catalog.row_numbers(rows)
        if self.by and self.top:
            sizes = np.broadcast_to(evaluate_expression(catalog, self.by, rows), numbers.shape)
            edges = [0, *catalog.layout.rows_per_table(rows)[block.boxes].cumsum().tolist()]
            largest = np.concatenate(
                [
                    start + _largest_indices(sizes[start:stop], self.top)
                    for start, stop in itertools.pairwise(edges)
                ]
            )
            return PassingRows(
                numbers[largest], {name: values[largest] for name, values in columns.items()}
            )
        return PassingRows(numbers, columns)


def _largest_indices(sizes: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` largest sizes, largest first, leaving out NaN."""
    # Integers are inverted, not converted, since a float cannot represent every ID.
    falling = np.negative if sizes.dtype.kind == "f" else np.invert
    ranked = np.flatnonzero(~np.isnan(sizes))
    if count < len(ranked):
        ranked = ranked[sizes[ranked] >= np.partition(sizes[ranked], -count)[-count]]
    return ranked[np.argsort(falling(sizes[ranked]), kind="stable")[:count]]


def evaluate_expression(catalog: Catalog, expression: Expression, rows: RowSelection) -> Any:
    """Read the columns that an expression names, and return its value at some rows.

    Parameters
    ----------
    catalog
        The catalog, in whose unit system the columns are read.
    expression
        The expression, from `cl.box.parse`.
    rows
        A slice of the rows, or an array of row numbers in any order.

    Returns
    -------
    numpy.ndarray or float
        The value at each row, or one number if the expression names only constants.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> halos = box.catalog_columns("halos")
    >>> ratio = cl.box.parse("Group_M_Crit200 / GroupMass")
    >>> cl.box.evaluate_expression(halos, ratio, slice(0, 3)).shape
    (3,)
    """
    return expression.evaluate(_read_lookup(catalog, expression, rows))


def _read_lookup(catalog: Catalog, expression: Expression, rows: RowSelection) -> Lookup:
    """Read every name in an expression at some rows, and return a function from name to values."""
    return {name: _read_name(catalog, rows, name) for name in expression.names}.__getitem__


def _read_name(catalog: Catalog, rows: RowSelection, name: str) -> Any:
    """Read a column that has one number for each row, or return the value of a constant.

    A constant that differs between boxes is repeated for each row. Raises a UsageError for a column
    with several components.
    """
    if catalog.box_constants(name) is not None:
        return _constant_value(
            catalog, name, lambda numbers: catalog.layout.expand_to_rows(numbers, rows)
        )
    column = catalog.column(name)
    if column.row_shape:
        raise UsageError(f"{name} has several components. Choose one, as in {name}[0].")
    return column.read(rows)


def _constant_value(catalog: Catalog, name: str, repeat: Callable[[np.ndarray], np.ndarray]) -> Any:
    """Return a parameter's value if all boxes share it, and otherwise `repeat(box_values)`.

    Raises a MissingDataError if a box has no value.
    """
    box_values = catalog.box_constants(name)
    assert box_values is not None
    if (is_unknown := np.isnan(box_values)).any():
        raise MissingDataError(
            f"No parameter table gave {catalog._readers[is_unknown.argmax()].run.name} a value of "
            f"{name}. Ingest again with --parameters, or leave the run out."
        )
    return float(box_values[0]) if (box_values == box_values[0]).all() else repeat(box_values)


def values_in_range(
    catalog: Catalog, x: Expression, low: np.ndarray, high: np.ndarray, where: Expression | None
) -> Iterator[tuple[CatalogBlock, np.ndarray]]:
    """Read a quantity block by block, skipping stored chunks that lie outside a range.

    This suits histograms over many boxes. Unlike a `cl.box.Cut`, it makes no row numbers, and does
    not test the rows of a chunk whose least and greatest values show that they all pass.

    Parameters
    ----------
    catalog
        The catalog, in whose unit system the columns are read.
    x
        The quantity, from `cl.box.parse`.
    low, high
        The ends of the range of `x` that is needed, for each box. Other values may come too.
    where
        A condition from `cl.box.parse`, or None for all rows.

    Yields
    ------
    block : cl.box.CatalogBlock
        The boxes and rows that were read.
    values : numpy.ndarray
        The value of `x` at each of those rows, as floats. It is NaN where a row fails `where`.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> halos = box.catalog_columns("halos")
    >>> x, low, high = cl.box.parse("GroupMass"), np.zeros(1), np.full(1, np.inf)
    >>> [(block, masses)] = cl.box.values_in_range(halos, x, low, high, None)
    >>> len(masses) == halos.rows
    True
    """
    layout = catalog.layout
    may_pass, may_fail = _classify_chunks(catalog, where)
    if x.is_name and (bounds := catalog.column(x.names[0]).bounds()) is not None:
        least, greatest = bounds.astype(np.float64)
        may_pass &= greatest >= layout.expand_to_chunks(low)
        may_pass &= least <= layout.expand_to_chunks(high)
    for block in _split_into_blocks(catalog, may_pass):
        rows = block.rows
        values = (
            _read_name(catalog, rows, x.names[0])
            if x.is_name
            else evaluate_expression(catalog, x, rows)
        )
        if np.ndim(values) == 0 or values.dtype not in (np.float32, np.float64):
            values = np.full(rows.edges[-1], values, np.float64)
        if where:
            _set_failures_to_nan(catalog, where, rows, may_fail[rows.numbers], values)
        yield block, values


def _set_failures_to_nan(
    catalog: Catalog, where: Expression, rows: ChunkRows, may_fail: np.ndarray, values: np.ndarray
) -> None:
    """Overwrite `values` with NaN at the rows that fail a condition.

    Only the chunks of `rows` for which `may_fail` is true are read and tested.
    """
    tested = catalog.layout.rows_of_chunks(rows.numbers[may_fail])
    fails = np.broadcast_to(~where.test(_read_lookup(catalog, where, tested)), tested.edges[-1])
    stretches = rows.edges[np.flatnonzero(np.diff(may_fail, prepend=False, append=False))]
    for start, stop in stretches.reshape(-1, 2).tolist():
        np.copyto(values[start:stop], np.nan, where=fails[: stop - start])
        fails = fails[stop - start :]


def _classify_chunks(catalog: Catalog, where: Expression | None) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks over chunks: whether a row may pass a condition, and whether one may fail.

    Only each chunk's least and greatest values are used, so no rows are read.
    """
    may_pass, may_fail = np.ones((2, catalog.layout.first_chunks[-1]), bool)

    def constant(name: str) -> Any:
        """Return a parameter's value: one number, or one for each chunk if the boxes differ."""
        return _constant_value(catalog, name, catalog.layout.expand_to_chunks)

    if where is None:
        return may_pass, may_fail
    for bound in where.column_bounds:
        is_fixed = all(catalog.box_constants(name) is not None for name in bound.bound_names)
        if catalog.box_constants(bound.name) is not None or not is_fixed:
            continue
        extremes = catalog.column(bound.name).bounds()
        if extremes is None:
            continue
        least, greatest = extremes
        may_pass &= bound.admits(least, greatest, constant)
        # All rows pass if the chunk's worse end does. A chunk of floats could hide a NaN.
        if where.is_comparison and extremes.dtype.kind in "iu":
            may_fail = ~bound.admits(greatest, least, constant)
    return may_pass, may_fail


def _split_into_blocks(catalog: Catalog, may_pass: np.ndarray) -> Iterator[CatalogBlock]:
    """Yield blocks of consecutive boxes, each with its chunks for which `may_pass` is true.

    There is one block even if there are no rows, so that an expression's names are checked.
    """
    retain_freed_blocks()
    layout = catalog.layout
    numbers, edges = layout.rows_of_chunks(np.flatnonzero(may_pass))
    firsts = numbers.searchsorted(layout.first_chunks)
    max_rows = _SLOW_BLOCK_ROWS if catalog.is_slow else _BLOCK_ROWS
    breaks = np.flatnonzero(np.diff(edges[firsts[:-1]] // max_rows)) + 1
    for start, stop in itertools.pairwise([0, *breaks.tolist(), len(catalog._readers)]):
        first, end = firsts[start], firsts[stop]
        rows = ChunkRows(numbers[first:end], edges[first : end + 1] - edges[first])
        yield CatalogBlock(slice(start, stop), rows, edges[firsts[start : stop + 1]] - edges[first])
