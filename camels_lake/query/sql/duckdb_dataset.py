"""A catalog as a PyArrow Dataset, the one kind of Python table that DuckDB scans in batches."""

import re
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.dataset import Dataset

from camels_lake.query.sql.catalog_table import CatalogTable
from camels_lake.query.sql.pushdown import BoxTest, Pushdown


class _Scanner:
    """One scan of a catalog. PyArrow's own Scanner would read ahead of DuckDB."""

    def __init__(self, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
        self.projected_schema, self._batches = schema, batches

    def to_reader(self) -> pa.RecordBatchReader:
        """Return the stream of the scan's batches."""
        return pa.RecordBatchReader.from_batches(self.projected_schema, self._batches)


class CatalogDataset(Dataset):
    """A catalog for one query, which needs only the rows that `pushdown` admits."""

    def __init__(self, table: CatalogTable, pushdown: Pushdown) -> None:
        self._table, self._pushdown = table, pushdown

    @property
    def schema(self) -> pa.Schema:
        """The names and types of the columns."""
        return self._table.schema

    def scanner(
        self, columns: Sequence[str] | None = None, filter: pc.Expression | None = None
    ) -> _Scanner:
        """Start a scan of some columns. DuckDB leaves it to the scan to apply the `filter`."""
        table = self._table
        names = list(self.schema.names if columns is None else columns)
        if filter is None:
            return _Scanner(table.subschema(names), table.batches(names, self._pushdown))
        # An expression does not list its columns, but its text has them all.
        words = set(re.findall(r"\w+", str(filter)))
        tested = table.subschema([name for name in self.schema.names if name in words])
        pushdown = self._pushdown & _box_test(filter, tested, table.box_columns)
        batches = table.batches(list(dict.fromkeys([*names, *tested.names])), pushdown)
        filtered = (pa.table(batch).filter(filter).select(names).to_batches() for batch in batches)
        return _Scanner(table.subschema(names), (batch for part in filtered for batch in part))


def _box_test(filter: pc.Expression, tested: pa.Schema, box_columns: frozenset[str]) -> Pushdown:
    """Return the test that skips the boxes for which a filter is false whatever their rows are.

    With NULL for every other column, the filter is false in just that case. That does not hold if
    a function such as `is_null` is called on one of those, and then no box is skipped.
    """
    of_boxes = tuple(name for name in tested.names if name in box_columns)
    of_rows = [field for field in tested if field.name not in box_columns]
    arguments = set(re.findall(r"(?<=\w\()\w+", str(filter)))
    if not of_boxes or any(field.name in arguments for field in of_rows):
        return Pushdown()
    return Pushdown(box_tests=(BoxTest(of_boxes, partial(_is_not_false, filter, of_rows)),))


def _is_not_false(filter: pc.Expression, unknown: list[pa.Field], boxes: pa.Table) -> np.ndarray:
    """Return whether a filter is true or NULL for each box, given NULL in the `unknown` columns."""
    numbers = np.arange(len(boxes))
    for field in unknown:
        boxes = boxes.append_column(field, pa.nulls(len(boxes), field.type))
    failing = boxes.append_column("#", pa.array(numbers)).filter(~filter)["#"]
    return ~np.isin(numbers, failing.to_numpy())
