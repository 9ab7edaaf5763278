"""A catalog as a Polars LazyFrame, through Polars' interface for IO plugins."""

import math
import operator
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa
from polars.io.plugins import register_io_source

from camels_lake.errors import UsageError, check_choice
from camels_lake.query.selections.selection_list import SelectionList
from camels_lake.query.sql.batches import TEXT
from camels_lake.query.sql.catalog_table import CatalogTable
from camels_lake.query.sql.pushdown import BoxTest, Pushdown
from camels_lake.query.sql.runs import RUNS, runs_table
from camels_lake.schema.choices import Missing
from camels_lake.schema.fields import UNIT_SYSTEMS, Units
from camels_lake.schema.halos import CATALOG_KINDS

_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    ">=": operator.ge,
    ">": operator.gt,
}


def lazy_frame(
    listed: SelectionList,
    kind: str,
    extra_fields: Sequence[str],
    units: Units,
    missing: Missing,
) -> pl.LazyFrame:
    """Return the LazyFrame of a catalog or of the runs, for `Lake.scan`."""
    check_choice("kind of catalog", kind, [*CATALOG_KINDS, RUNS])
    check_choice("units", units, UNIT_SYSTEMS)
    if kind == RUNS:
        if extra_fields:
            raise UsageError("extra_fields= has no effect on the runs. Leave it out.")
        return pl.DataFrame(runs_table(listed.parts)).lazy()
    table = CatalogTable(listed, kind, units, missing, extra_fields)
    schema = _frame(pa.RecordBatch.from_pylist([], table.schema)).schema
    return register_io_source(partial(_read, table, schema), schema=schema, is_pure=True)


def _frame(batch: pa.RecordBatch) -> pl.DataFrame:
    """Return a batch as a DataFrame, with text as plain strings. Numbers are not copied."""
    return pl.DataFrame(
        pl.Series(name, array.dictionary).gather(pl.Series(array.indices))
        if array.type == TEXT
        else pl.Series(name, array)
        for name, array in zip(batch.schema.names, batch.columns, strict=True)
    )


def _read(
    table: CatalogTable,
    schema: pl.Schema,
    with_columns: list[str] | None,
    predicate: pl.Expr | None,
    n_rows: int | None,
    batch_size: int | None,
) -> Iterator[pl.DataFrame]:
    """Yield the columns and rows that Polars asks for. `n_rows` counts rows before the filter."""
    names = schema.names() if with_columns is None else with_columns
    tested, pushdown = [], Pushdown()
    if predicate is not None:
        tested = predicate.meta.root_names()
        for term in _terms(predicate) if n_rows is None else ():
            pushdown &= _pushdown_of(term, table, schema)
    # A frame without columns would have no rows.
    to_read = list(dict.fromkeys([*names, *tested])) or schema.names()[:1]
    rows_left = math.inf if n_rows is None else n_rows
    for batch in table.batches(to_read, pushdown) if rows_left else ():
        frame = _frame(batch.slice(0, min(rows_left, batch.num_rows)))
        rows_left -= frame.height
        yield (frame if predicate is None else frame.filter(predicate)).select(names or to_read)
        if not rows_left:
            return


def _terms(predicate: pl.Expr) -> Iterator[pl.Expr]:
    """Yield the parts of a filter that are joined by `&`, with `is_between` as two comparisons.

    Polars gives an expression's operands but not its operator, so that is found by rebuilding it.
    """
    operands = predicate.meta.pop()[::-1]
    if len(operands) == 2 and predicate.meta.eq(operands[0] & operands[1]):
        for operand in operands:
            yield from _terms(operand)
        return
    yield predicate
    if len(operands) == 3:
        column, low, high = operands
        for closed in ("both", "left", "right", "none"):
            if predicate.meta.eq(column.is_between(low, high, closed)):
                yield from (column >= low, column <= high)


def _pushdown_of(term: pl.Expr, table: CatalogTable, schema: pl.Schema) -> Pushdown:
    """Return what one part of a filter says about boxes or chunks, which may be nothing."""
    names = tuple(dict.fromkeys(term.meta.root_names()))
    if names and table.box_columns.issuperset(names):
        return Pushdown(box_tests=(BoxTest(names, partial(_test_boxes, term)),))
    operands = term.meta.pop()[::-1]
    if len(names) != 1 or len(operands) != 2:
        return Pushdown()
    sides = [_side(operand, schema[names[0]]) for operand in operands]
    for symbol, compare in _COMPARISONS.items():
        if all(sides) and term.meta.eq(compare(*operands)):
            return Pushdown((f"{sides[0]} {symbol} {sides[1]}",))
    return Pushdown()


def _side(operand: pl.Expr, dtype: pl.DataType) -> str | None:
    """Return one side of a comparison as text, if it is a column or a number of its `dtype`."""
    if operand.meta.is_column():
        return f"`{operand.meta.output_name()}`"
    if not operand.meta.is_literal():
        return None
    values = pl.select(operand).to_series().to_list()
    is_like = len(values) == 1 and type(values[0]) is (float if dtype.is_float() else int)
    return repr(values[0]) if is_like and dtype.is_numeric() and math.isfinite(values[0]) else None


def _test_boxes(term: pl.Expr, boxes: pa.Table) -> np.ndarray:
    """Return whether each box passes a filter on the columns that are the same for all its rows."""
    try:
        return pl.DataFrame(boxes).select(term.fill_null(False)).to_series().to_numpy()
    except pl.exceptions.PolarsError:  # on a box whose rows the rest of the filter may remove
        return np.ones(len(boxes), bool)
