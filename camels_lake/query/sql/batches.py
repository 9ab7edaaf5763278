"""Reading the catalogs of many boxes as Arrow batches, a few of which are in memory at a time."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa

from camels_lake.box.catalogs.catalog import Catalog
from camels_lake.box.catalogs.cuts import Cut, PassingRows
from camels_lake.errors import UsageError
from camels_lake.execution.tasks import prepare_process
from camels_lake.query.chunks import row_slices
from camels_lake.query.products.catalogs import UnitsAndLabel, check_units_and_label
from camels_lake.query.sql.columns import Column, lacks_element
from camels_lake.query.sql.runs import arrow_values
from camels_lake.query.sql.suite_catalog import BoxValues, ChosenBoxes
from camels_lake.runtime.memory import retain_freed_blocks
from camels_lake.runtime.threads import cores, thread_map
from camels_lake.schema.fields import Units
from camels_lake.store.tables.table_stack import map_over_like_boxes
from camels_lake.where import parse

# Text is the same for all the rows of a box, so a row has only the number of its text.
TEXT = pa.dictionary(pa.int16(), pa.string())

_BOXES_AT_ONCE = 128  # whose manifests are in memory together
_BATCH_VALUES = 1 << 21
_FEWEST_ROWS, _MOST_ROWS = 1 << 15, 1 << 19  # of a full batch


def arrow_type(dtype: np.dtype) -> pa.DataType:
    """Return the Arrow type of a column whose values are of this NumPy type."""
    return TEXT if dtype.kind in "OUT" else pa.from_numpy_dtype(dtype)


def read_batches(
    fields: Sequence[str],
    schema: pa.Schema,
    conditions: Sequence[str],
    boxes: ChosenBoxes,
    kind: str,
    units: Units,
    columns: dict[str, Column],
) -> Iterator[pa.RecordBatch]:
    """Yield some `fields` of boxes, as the columns of `schema`, where the `conditions` hold.

    `columns` describes those of the fields, and of the names in the conditions, that the boxes'
    catalogs have. Any other field is among the boxes' own values, or else is NULL.
    """
    prepare_process()
    retain_freed_blocks()

    def open_batch(batch: slice) -> list[_LikeBoxes]:
        """Open some of the boxes, as one catalog for each range that is stored alike."""
        readers = [reader.without_recording() for reader in boxes.readers[batch]]
        values = {field: boxes.values[field][batch] for field in fields if field in boxes.values}

        def open_group(group: slice) -> _LikeBoxes:
            """Open a range of those boxes. Raises `BoxesDifferError` unless they are alike."""
            own_values = {field: column[group] for field, column in values.items()}
            return _LikeBoxes(Catalog(readers[group], kind, units), own_values, columns, conditions)

        return map_over_like_boxes(open_group, slice(0, len(readers)))

    batches = row_slices(len(boxes.readers), _BOXES_AT_ONCE) if boxes.readers else []
    # The next boxes are opened meanwhile, or the query's threads would all wait for that.
    for groups in thread_map(open_batch, batches, ahead=2):
        for group in groups:
            yield from group.batches(fields, schema)


class _LikeBoxes:
    """The open catalog of some consecutive boxes that store the wanted columns alike."""

    def __init__(
        self,
        catalog: Catalog,
        box_values: BoxValues,
        columns: dict[str, Column],
        conditions: Sequence[str],
    ) -> None:
        """Open the columns, and find the chunks in which rows may meet the conditions.

        Raises `UsageError` if a column has other units here than in the rest of the table, and
        `BoxesDifferError` unless the boxes are alike.
        """
        self._catalog = catalog
        self._columns = {n: catalog.column(n) for n in columns if not lacks_element(catalog, n)}
        for name, column in self._columns.items():
            column.read(slice(0, 0))  # which opens the fields that it is linked by
            _, units, component = columns[name]
            check_units_and_label(catalog, name, UnitsAndLabel(units, component))
        self._box_values = {f: values for f, values in box_values.items() if f not in columns}
        self._texts = {
            field: arrow_values(values).dictionary_encode()
            for field, values in self._box_values.items()
            if arrow_type(values.dtype) == TEXT
        }
        where: list[str] = []
        self._cut = Cut()
        for condition in conditions:
            [name] = parse(condition).names
            # A cut refuses a constant that is unknown, which here is NULL.
            if name in self._columns and catalog.box_constants(name) is None:
                with suppress(UsageError):  # too long, so left to the query's own filter
                    self._cut = Cut(parse(" and ".join([*where, f"({condition})"])))
                    where.append(f"({condition})")
        self._blocks = self._cut.blocks(catalog) if where else []

    def batches(self, fields: Sequence[str], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        """Yield some fields at the rows that pass, which are read on all cores."""
        length = min(max(_BATCH_VALUES // max(1, len(fields)), _FEWEST_ROWS), _MOST_ROWS)
        read = partial(self._read, fields, schema)
        if self._cut.keeps_all:
            pieces = row_slices(self._catalog.rows, length)
            yield from thread_map(partial(read, None, {}), pieces, ahead=cores() + 1)
            return
        # Few rows may pass, so the other columns are read once there are enough for a batch.
        choose = partial(self._cut.choose_in_block, self._catalog, keep_columns=fields)
        parts, count = [], 0
        for number, part in enumerate(thread_map(choose, self._blocks, ahead=cores() + 1), 1):
            parts.append(part)
            count += len(part.rows)
            if count >= _FEWEST_ROWS or (count and number == len(self._blocks)):
                rows, tested = PassingRows.joined(parts)
                pieces = row_slices(count, length)
                yield from thread_map(partial(read, rows, tested), pieces, ahead=cores() + 1)
                parts, count = [], 0

    def _read(
        self,
        fields: Sequence[str],
        schema: pa.Schema,
        passing: np.ndarray | None,
        tested: dict[str, np.ndarray],
        piece: slice,
    ) -> pa.RecordBatch:
        """Read one batch: a `piece` of the `passing` rows or, if that is None, of all the rows.

        `tested` has the values at the passing rows of the fields that the cut has read already.
        """
        rows = piece if passing is None else passing[piece]
        repeats = self._catalog.layout.rows_per_table(rows)
        arrays = []
        for field, kind in zip(fields, schema.types, strict=True):
            if field in self._columns:
                values = (
                    tested[field][piece] if field in tested else self._columns[field].read(rows)
                )
                arrays.append(self._converted(field, values, kind))
            elif field in self._texts:
                texts = self._texts[field]
                numbers = texts.indices.to_numpy().astype(np.int16).repeat(repeats)
                arrays.append(pa.DictionaryArray.from_arrays(numbers, texts.dictionary, safe=False))
            elif field in self._box_values:
                arrays.append(self._converted(field, self._box_values[field].repeat(repeats), kind))
            else:
                arrays.append(pa.nulls(repeats.sum(), kind))
        return pa.RecordBatch.from_arrays(arrays, schema=schema)

    def _converted(self, field: str, values: np.ndarray, kind: pa.DataType) -> pa.Array:
        """Return values in their column's type. Raise `UsageError` if that would change any."""
        try:
            return arrow_values(values).cast(kind)
        except pa.ArrowInvalid:
            raise UsageError(
                f"Some boxes store {field} as {values.dtype}, and others as {kind}, which cannot "
                "hold their values. Choose other units or fewer boxes."
            ) from None
