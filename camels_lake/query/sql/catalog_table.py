"""One kind of catalog, in all the selected boxes, as a table that is read in Arrow batches."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa

from camels_lake.box.box import Box
from camels_lake.errors import MissingDataError
from camels_lake.query.fetching.eager import fetch_together
from camels_lake.query.gaps import apply_missing_to_list
from camels_lake.query.products.catalogs import NO_SUCH_COLUMN
from camels_lake.query.selections.selection_list import SelectionList
from camels_lake.query.sql.batches import TEXT, arrow_type, read_batches
from camels_lake.query.sql.columns import Column, extra_columns, own_columns
from camels_lake.query.sql.names import column_names
from camels_lake.query.sql.pushdown import Pushdown
from camels_lake.query.sql.runs import arrow_values, run_parameters
from camels_lake.query.sql.suite_catalog import BoxValues, SuiteCatalog
from camels_lake.schema.choices import Missing
from camels_lake.schema.fields import Units
from camels_lake.schema.halos import CATALOG_KINDS
from camels_lake.schema.photometry import with_photometry
from camels_lake.store.log import RunKey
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
    products
        The products of the lake that the columns come from.
    """

    def __init__(
        self,
        listed: SelectionList,
        kind: str,
        units: Units,
        missing: Missing,
        extra_fields: Sequence[str] = (),
    ) -> None:
        """Check for gaps, and learn the columns from one manifest of each suite and volume.

        `extra_fields` are any names that `catalog` takes besides the catalog's own fields.
        """
        self._kind, self._units = kind, units
        known = {name for part in listed.parts if extra_fields for name in run_parameters(part)}
        parameters = [name for name in extra_fields if name in known]
        row_fields = [name for name in extra_fields if name not in known]
        self.products = with_photometry((CATALOG_KINDS[kind].product,), row_fields)
        listed = listed.with_parts(part.requiring(self.products) for part in listed.parts)
        self._parts = _open_parts(apply_missing_to_list(listed, missing), kind, missing, parameters)
        examples = [part.example(units) for part in self._parts]
        extras = extra_columns(examples, row_fields)
        self._own_columns = [own_columns(e) | x for e, x in zip(examples, extras, strict=True)]
        self._columns: dict[str, Column] = {}
        for field, column in chain(*(columns.items() for columns in self._own_columns)):
            self._columns[field] = self._columns.get(field, column).widened_for(column)
        box_fields = {
            field: dtype
            for part in self._parts
            for field, dtype in part.box_fields().items()
            if field not in self._columns  # as in `catalog`, a field hides a label of its name
        }
        dtypes = box_fields | {field: column.dtype for field, column in self._columns.items()}
        names = column_names(dtypes)
        self._fields = {name: field for field, name in names.items()}
        self.schema = pa.schema({names[field]: arrow_type(dtypes[field]) for field in dtypes})
        self.box_columns = frozenset(names[field] for field in box_fields)

    def run_keys(self) -> set[RunKey]:
        """Return the runs whose rows the table has, which are not those that are only gaps."""
        return {key for part in self._parts for key in part.run_keys()}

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
        wanted = {f: self._columns[f] for f in [*fields, *tested] if f in self._columns}
        choose = partial(self._may_pass, pushdown)
        selections = {n: s for n, part in enumerate(self._parts) if (s := part.to_fetch(choose))}
        if not selections:
            return iter(())
        purpose, open_inputs = f"The catalog of {self._kind}", partial(self._open_inputs, wanted)
        fetched = fetch_together(list(selections.values()), purpose, open_inputs)
        read, readers = partial(read_batches, fields, self.subschema(names), conditions), []
        for number, selection in zip(selections, fetched, strict=True):
            boxes = self._parts[number].chosen_boxes(selection, choose)
            columns = {f: column for f, column in wanted.items() if f in self._own_columns[number]}
            readers.append(read(boxes, self._kind, self._units, columns))
        return chain.from_iterable(readers)

    def _open_inputs(self, fields: Collection[str], box: Box) -> None:
        """Open those of some fields that a box has, with the fields that they are linked by."""
        catalog = box.catalog_columns(self._kind, units=self._units)
        catalog.supply(field.partition("[")[0] for field in fields)
        for field in fields:
            with suppress(*NO_SUCH_COLUMN):
                catalog.read(field, slice(0, 0))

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


def _open_parts(
    listed: SelectionList, kind: str, missing: Missing, parameters: Sequence[str]
) -> list[SuiteCatalog]:
    """Return the catalog of each suite and volume that has one."""
    parts, errors = [], []
    for selection in (part for part in listed.parts if part.grid.present.any()):
        try:
            parts.append(SuiteCatalog(selection, kind, missing, parameters))
        except MissingDataError as error:
            errors.append(error)
    if errors and (missing == "raise" or not parts):
        raise errors[0]
    return parts
