"""One kind of catalog, in all the selected boxes, as a table that is read in Arrow batches."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import get_args

import numpy as np
import pyarrow as pa

from camels_lake.errors import check_choice
from camels_lake.query.selections.selection import Selection
from camels_lake.query.sql.batches import TEXT, arrow_type, read_batches
from camels_lake.query.sql.columns import Column
from camels_lake.query.sql.names import column_names
from camels_lake.query.sql.pushdown import Pushdown
from camels_lake.query.sql.runs import arrow_values
from camels_lake.query.sql.suite_catalog import BoxValues, SuiteCatalog
from camels_lake.schema.choices import Missing
from camels_lake.schema.fields import Units
from camels_lake.where import parse

_QUOTED = re.compile("`([^`]+)`")


class CatalogTable:
    """The rows of a catalog in the boxes of several selections. It can be read many times.

    A column that only some of the suites have is NULL in the others.

    Attributes
    ----------
    schema
        The columns, under names that need no quoting.
    box_columns
        The names of those that are the same for all the rows of a box.
    """

    def __init__(
        self,
        selections: Sequence[Selection],
        kind: str,
        units: Units,
        missing: Missing,
        extra_fields: Sequence[str] = (),
    ) -> None:
        """Check for gaps, and learn the columns from one manifest of each selection."""
        check_choice("missing", missing, get_args(Missing))
        self._parts = [SuiteCatalog(s, kind, units, missing, extra_fields) for s in selections]
        self._columns: dict[str, Column] = {}
        for part in self._parts:
            for field, column in part.columns.items():
                self._columns[field] = self._columns.get(field, column).widened_for(column)
        box_fields = {
            field: dtype
            for part in self._parts
            for field, dtype in part.box_fields.items()
            if field not in self._columns
        }
        dtypes = box_fields | {field: column.dtype for field, column in self._columns.items()}
        names = column_names(dtypes)
        self._fields = {name: field for field, name in names.items()}
        self.schema = pa.schema({names[field]: arrow_type(dtypes[field]) for field in dtypes})
        self.box_columns = frozenset(names[field] for field in box_fields)

    def subschema(self, names: Sequence[str]) -> pa.Schema:
        """Return the schema of some of the columns, in the given order."""
        return pa.schema(map(self.schema.field, names))

    def batches(self, names: Sequence[str], pushdown: Pushdown) -> Iterator[pa.RecordBatch]:
        """Return an iterator of some columns, at least at the rows that `pushdown` admits.

        This call chooses the boxes, and fetches what they lack. The iterator reads them, in the
        order of `catalog`.
        """
        on_rows = [text for text in pushdown.conditions if self._is_on_rows(text)]
        conditions = [_QUOTED.sub(self._quoted_field, text) for text in on_rows]
        fields = [self._fields[name] for name in names]
        tested = [field for text in conditions for field in parse(text).names]
        read = partial(read_batches, fields, self.subschema(names), conditions)
        readers = []
        for part in self._parts:
            columns = {f: self._columns[f] for f in [*fields, *tested] if f in part.columns}
            boxes = part.choose_boxes(columns, partial(self._may_pass, pushdown))
            readers.append(read(boxes, part.kind, part.units, columns))
        return chain.from_iterable(readers)

    def _is_on_rows(self, condition: str) -> bool:
        """Return whether a condition can be tested on the rows of a catalog as they are read."""
        names = parse(condition).names
        return not any(name in self.box_columns or "`" in self._fields[name] for name in names)

    def _quoted_field(self, match: re.Match[str]) -> str:
        """Return the name in `catalog` of the column whose name was matched, in backticks."""
        return f"`{self._fields[match[1]]}`"

    def _may_pass(self, pushdown: Pushdown, values: BoxValues, is_unsure: bool) -> np.ndarray:
        """Return whether each box may have rows that `pushdown` admits.

        With `is_unsure`, a box is kept by any test of a number that it has as NaN.
        """
        may_pass = np.ones(len(values["suite"]), bool)

        def lookup(name: str) -> np.ndarray:
            """Return each box's value in a column, which is NaN if its suite lacks that."""
            return values.get(self._fields[name], np.full(len(may_pass), np.nan))

        def as_arrow(name: str) -> pa.Array:
            """Return each box's value in a column, with text as plain strings."""
            kind = self.schema.field(name).type
            return arrow_values(lookup(name)).cast(pa.string() if kind == TEXT else kind)

        def unsure(names: Sequence[str]) -> np.ndarray | bool:
            """Return whether each box's value in any of some columns is still to be found."""
            columns = map(lookup, names if is_unsure else ())
            return np.any([np.isnan(c) for c in columns if c.dtype.kind == "f"], axis=0)

        for condition in map(parse, pushdown.conditions):
            if self.box_columns.issuperset(condition.names):
                may_pass &= condition.test(lookup) | unsure(condition.names)
        for names, test in pushdown.box_tests:
            may_pass &= test(pa.table({name: as_arrow(name) for name in names})) | unsure(names)
        return may_pass
