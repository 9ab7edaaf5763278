"""The halo catalogs of all the boxes of a selection, as one lazy table."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import xarray as xr
from dask.task_spec import Task

from camels_lake.box.box import Box
from camels_lake.box.catalogs.catalog import Catalog
from camels_lake.box.catalogs.columns import ID, CatalogColumn, ScaledColumnReader, column_labels
from camels_lake.box.catalogs.cuts import Cut
from camels_lake.box.field_names import Fields, field_list
from camels_lake.box.reader import BoxReader
from camels_lake.errors import MissingDataError, NotIngestedError, UsageError, check_choice, listing
from camels_lake.execution.batches import run_calls
from camels_lake.execution.tasks import prepare_process
from camels_lake.query.chunks import row_slices
from camels_lake.query.coordinates import label_variable, row_labels, suite_coordinates
from camels_lake.query.fetching.eager import fetch_together
from camels_lake.query.gaps import apply_missing_to_list, check_runs
from camels_lake.query.joining.tables import join_tables
from camels_lake.query.library_internals import repeat_along_rows
from camels_lake.query.provenance.recording import query_provenance, with_unread_parts
from camels_lake.query.selections.selection import Selection, provenance
from camels_lake.query.selections.selection_list import SelectionList
from camels_lake.query.sweeps.result_schema import cast_safely
from camels_lake.query.sweeps.tokens import selection_token
from camels_lake.query.table_boxes import TableBoxes, with_boxes
from camels_lake.results.provenance_attributes import with_provenance
from camels_lake.runtime.text_encoding import TEXT
from camels_lake.schema.choices import Missing
from camels_lake.schema.fields import Units
from camels_lake.schema.halos import CATALOG_KINDS
from camels_lake.schema.photometry import with_photometry
from camels_lake.schema.products import PRODUCTS, ROW
from camels_lake.schema.suites import with_amplitudes
from camels_lake.store.manifest import BLOCK_ROWS
from camels_lake.store.product_files import DroppedError
from camels_lake.store.records import fingerprint
from camels_lake.store.stored_products import NO_TABLE
from camels_lake.store.tables.row_layout import count_rows_per_table
from camels_lake.store.tables.table_stack import map_over_like_boxes

_BOXES_PER_TASK = 128
_MOST_ROWS_IN_MEMORY = 1 << 22  # the coordinates of a longer table are lazy too
NO_SUCH_COLUMN = UsageError, MissingDataError

# A range of rows, or an array of row numbers that is grouped by box.
RowSelection = slice | np.ndarray


class _TablePart(NamedTuple):
    """The rows that some consecutive boxes contribute to the table."""

    rows: RowSelection  # counted from the start of the first of those boxes
    boxes: slice
    # A reader of each column that is already open, or its values at `rows` if already read.
    columns: dict[str, ScaledColumnReader | np.ndarray]


class UnitsAndLabel(NamedTuple):
    """The units of a column of the table, and the name of its component if it is one."""

    units: str
    component: str

    @classmethod
    def of(cls, column: CatalogColumn) -> "UnitsAndLabel":
        """Return the units and the component's name of a column."""
        return cls(column.units, column.component)


def check_units_and_label(catalog: Catalog, name: str, expected: UnitsAndLabel) -> None:
    """Raise `UsageError` unless a catalog's column has the whole table's units and component."""
    label, (units, component) = catalog._reader.label, UnitsAndLabel.of(catalog.column(name))
    if units != expected.units:
        raise UsageError(
            f"{label} stores {name} in {units}, and other boxes in {expected.units}. "
            "Choose other units or fewer boxes."
        )
    if component and expected.component and component != expected.component:
        raise UsageError(
            f"{name} is {component} in {label}, and {expected.component} in other boxes. "
            "Give the component's name instead of its number."
        )


@dataclass(frozen=True)
class _DeferredColumnReader:
    """Reads rows of one column from several boxes, opening their catalogs only when called."""

    kind: str
    units: Units
    name: str
    meaning: UnitsAndLabel
    boxes: list[BoxReader]
    starts: np.ndarray  # the first row of each box, and then the row after the last

    def __call__(self, rows: RowSelection) -> list[np.ndarray]:
        """Return the values at `rows`, as one array for each group of similar boxes.

        Groups without any of the rows are skipped. Raises `UsageError` if a group stores the column
        with another `meaning`.
        """
        boxes = [box.without_recording() for box in self.boxes]

        def read(group: slice) -> list[np.ndarray]:
            """Return a list of one array, the group's values at `rows`; empty if it has none."""
            group_rows = _rows_within(rows, self.starts[group.start], self.starts[group.stop])
            if not _row_count(group_rows):
                return []
            catalog = Catalog(boxes[group], self.kind, self.units)
            check_units_and_label(catalog, self.name, self.meaning)
            return [catalog.read(self.name, group_rows)]

        groups = map_over_like_boxes(read, slice(0, len(boxes)))
        return [values for arrays in groups for values in arrays]


@dataclass(frozen=True)
class _CutEvaluator:
    """Applies a cut (`where`, `top` and `by`) to a batch of boxes, in a Dask task."""

    kind: str
    units: Units
    cut: Cut
    meanings: dict[str, UnitsAndLabel]  # of each column of the table

    def passing_rows(self, boxes: list[BoxReader], first: int) -> list[_TablePart]:
        """Return the rows of `boxes` that pass the cut, as a part for each group of like boxes.

        `first` is the index of `boxes[0]` among all the table's boxes. Raises `UsageError` if a
        column has other units, or is another component, than `meanings` gives.
        """
        prepare_process()
        boxes = [box.without_recording() for box in boxes]

        def choose(group: slice) -> _TablePart:
            """Return the part for one group of boxes: the rows that pass, and their columns.

            Columns that the cut has read are given as values, and the others as open readers.
            """
            catalog = Catalog(boxes[group], self.kind, self.units)
            rows, tested = self.cut.choose(catalog, self.meanings)
            names = list(self.meanings) if len(rows) else []
            for name in names:
                check_units_and_label(catalog, name, self.meanings[name])
            unread = [name for name in names if name not in tested]
            in_table = slice(first + group.start, first + group.stop)
            return _TablePart(rows, in_table, {**catalog.detached_readers(unread), **tested})

        return map_over_like_boxes(choose, slice(0, len(boxes)))


def _read_block(name: str, like: np.ndarray, reads: list[Callable[[], Any]]) -> np.ndarray:
    """Read one chunk of the column `name`, by calling each of `reads` and joining the arrays.

    Each call returns an array or a list of arrays. `like` is an empty array of the column's type.
    Raises `UsageError` if an array differs from it in width, or cannot be cast to its type safely.
    """
    prepare_process()
    arrays = [like]
    for read in reads:
        returned = read()
        for values in returned if isinstance(returned, list) else [returned]:
            if values.shape[1:] != like.shape[1:]:
                raise UsageError(
                    f"The boxes differ in the width of {name}. Ask for its components by name, as "
                    "in GroupMassType[dm] or GroupGasMetalFractions[Fe], or choose fewer boxes."
                )
            try:
                arrays.append(cast_safely(values, like.dtype, name))
            except UsageError:
                raise UsageError(
                    f"Some boxes store {name} as {values.dtype}, and others as {like.dtype}, which "
                    "cannot hold their values. Choose other units or fewer boxes."
                ) from None
    return np.concatenate(arrays)


class _LazyTable:
    """The rows that pass a cut in some boxes' catalogs, from which lazy columns are made.

    Making the table applies the cut, which reads the columns that it uses. `lengths` has the
    number of rows in each box's catalog, and `token` identifies the query in Dask's task names.
    """

    def __init__(
        self,
        boxes: list[BoxReader],
        lengths: np.ndarray,
        kind: str,
        units: Units,
        cut: Cut,
        columns: dict[str, CatalogColumn],
        token: object,
    ) -> None:
        """Apply the cut now, and count each box's `rows_per_box`.

        A cut that keeps all the rows reads nothing. Any other runs through Dask.
        """
        self._boxes, self._kind, self._units = boxes, kind, units
        self._columns, self._token = columns, token
        self._starts = np.append(0, lengths.cumsum())
        batches = row_slices(len(boxes), _BOXES_PER_TASK)
        if cut.keeps_all:
            parts = [
                _TablePart(slice(0, int(lengths[batch].sum())), batch, {}) for batch in batches
            ]
        else:
            meanings = {name: UnitsAndLabel.of(column) for name, column in columns.items()}
            evaluator = _CutEvaluator(kind, units, cut, meanings)
            calls = [
                partial(evaluator.passing_rows, boxes[batch], batch.start) for batch in batches
            ]
            parts = run_calls(calls, "cut-catalog")
        self._parts, self.batches = parts, len(batches)
        self.rows_per_box = np.concatenate(
            [count_rows_per_table(part.rows, self._box_starts(part)) for part in parts]
        )

    def divide(self, block_rows: int, rows_before: int) -> None:
        """Divide the rows into chunks, which is necessary before any lazy array is made.

        Chunks end at the multiples of `block_rows` in a table that has `rows_before` these.
        """
        self._blocks = _equal_blocks(self._parts, block_rows, rows_before % block_rows)
        self._token = self._token, block_rows, rows_before % block_rows

    def column(self, name: str) -> da.Array:
        """Return one column of the table as a Dask array."""
        empty = self._columns[name].read(slice(0, 0))
        return self._lazy_array(name, empty, partial(self._column_reader, name))

    def repeated_label(self, name: str, values: np.ndarray) -> da.Array:
        """Return a Dask array in which each box's value is repeated for all of its rows."""
        # The slash keeps the tasks' names apart from those of a column of the same name.
        return self._lazy_array(f"{name}/", values[:0], partial(self._label_repeater, values))

    def source_rows(self) -> np.ndarray:
        """Return, for each row of the table, its row number in its own box's catalog."""
        rows = [
            np.arange(part.rows.stop) if isinstance(part.rows, slice) else part.rows
            for part in self._parts
        ]
        first_rows = np.concatenate([self._box_starts(part)[:-1] for part in self._parts])
        return np.concatenate(rows) - first_rows.repeat(self.rows_per_box)

    def _box_starts(self, part: _TablePart) -> np.ndarray:
        """Return the first row of each of a part's boxes, and then the row after the last.

        These are rows of the whole catalogs, before the cut, counted from the part's first box.
        """
        starts = self._starts[part.boxes.start : part.boxes.stop + 1]
        return starts - starts[0]

    def _column_reader(self, name: str, part: _TablePart, piece: slice) -> Callable[[], Any]:
        """Return a function that reads the slice `piece` of a part's rows from one column.

        The function goes to a worker, so it refers only to the values or boxes that it needs.
        """
        column, rows = part.columns.get(name), _slice_rows(part.rows, piece)
        if isinstance(column, np.ndarray):
            return partial(np.asarray, column[piece])
        if column:
            return partial(column, rows)
        starts = self._box_starts(part)
        first, last = np.flatnonzero(count_rows_per_table(rows, starts))[[0, -1]]
        reader = _DeferredColumnReader(
            self._kind,
            self._units,
            name,
            UnitsAndLabel.of(self._columns[name]),
            self._boxes[part.boxes][first : last + 1],
            starts[first : last + 2] - starts[first],
        )
        return partial(reader, _rows_within(rows, starts[first], starts[last + 1]))

    def _label_repeater(
        self, values: np.ndarray, part: _TablePart, piece: slice
    ) -> Callable[[], np.ndarray]:
        """Return a function that repeats each box's value over the slice `piece` of a part."""
        repeats = count_rows_per_table(_slice_rows(part.rows, piece), self._box_starts(part))
        return partial(np.repeat, values[part.boxes], repeats)

    def _lazy_array(
        self, name: str, like: np.ndarray, make_reader: Callable[[_TablePart, slice], Any]
    ) -> da.Array:
        """Return a Dask array over the table's rows, with the dtype and row shape of `like`.

        `make_reader(part, piece)` must return a function without arguments that reads the slice
        `piece` of a part's rows. Each chunk calls those of its pieces, and joins the results.
        """
        layer = f"read-catalog-{fingerprint([self._token, name])}"
        tasks = {}
        for number, block in enumerate(self._blocks):
            key = layer, number, *[0] * (like.ndim - 1)
            reads = [make_reader(part, piece) for part, piece in block]
            tasks[key] = Task(key, partial(_read_block, name, like, reads))
        lengths = tuple(sum(_row_count(piece) for _, piece in block) for block in self._blocks)
        return da.Array(tasks, layer, (lengths, *((n,) for n in like.shape[1:])), meta=like)


class _CatalogPart(NamedTuple):
    """The catalogs of one suite and volume, opened but not yet cut."""

    selection: Selection
    present: np.ndarray  # which (run, snapshot) have a catalog
    lengths: np.ndarray  # the rows in each of those
    boxes: list[BoxReader]
    example: Catalog


def lazy_catalog(
    listed: SelectionList,
    kind: str,
    fields: Fields,
    cut: Cut,
    units: Units,
    missing: Missing,
    *,
    parameters: bool = False,
) -> xr.Dataset:
    """Return the catalogs of the selected boxes as one lazy Dataset, for `Lake.catalog`.

    The cut is applied now, which reads the columns that it uses. The coordinates that identify each
    row are in memory, unless the table has more than about four million rows.
    """
    check_choice("kind of catalog", kind, CATALOG_KINDS)
    fields = None if fields is None else field_list(fields)
    in_cut = [name for term in (cut.where, cut.by) if term for name in term.names]
    parts = _open_parts(listed, kind, fields, in_cut, units, missing)
    columns = open_columns([part.example for part in parts], fields)
    tables = []
    for part, own in zip(parts, columns, strict=True):
        selection, boxes, used = part.selection, part.boxes, {*own, *in_cut}
        if units == "code":  # One number in a cut would otherwise stand for different values.
            _check_code_units(boxes, parts[0].example, in_cut)
        if selection.of_twins and any(
            used & with_amplitudes(run.suite, run.table_row).keys() for run in selection.runs
        ):
            boxes = _with_hydro_parameters(boxes, selection, part.present)
        token = selection_token(selection), kind, units, _cut_attrs(cut)
        with listed.naming(selection):
            tables.append(_LazyTable(boxes, part.lengths, kind, units, cut, own, token))
    *starts, rows = np.cumsum([0, *(table.rows_per_box.sum() for table in tables)]).tolist()
    block_rows = max(1, min(BLOCK_ROWS, math.ceil(rows / sum(table.batches for table in tables))))
    requested, datasets = {(part.suite, part.volume): part for part in listed.parts}, []
    for part, table, own, start in zip(parts, tables, columns, starts, strict=True):
        table.divide(block_rows, start)
        selection = part.selection
        attrs = provenance(selection, requested[selection.suite, selection.volume])
        attrs |= {"kind": kind} | _cut_attrs(cut) | _cosmology_conflict_attrs(part.boxes)
        in_memory = rows <= _MOST_ROWS_IN_MEMORY
        datasets.append(_as_dataset(part, table, own, attrs, in_memory=in_memory))
    joined = join_tables(datasets, listed.dims, block_rows)
    boxes_of_parts = [
        TableBoxes(part.selection, part.present, table.rows_per_box)
        for part, table in zip(parts, tables, strict=True)
    ]
    joined = with_boxes(joined, boxes_of_parts, datasets, listed.dims, parameters=parameters)
    options = {"kind": kind, "fields": fields, "units": units, "missing": missing} | _cut_attrs(cut)
    selections = with_unread_parts(listed, [part.selection for part in parts])
    record = query_provenance(selections, "catalog", options, parts[0].selection.needs)
    return with_provenance(joined, record)


def _open_parts(
    listed: SelectionList,
    kind: str,
    fields: Fields,
    in_cut: list[str],
    units: Units,
    missing: Missing,
) -> list[_CatalogPart]:
    """Return the catalogs of each suite and volume that has any, having fetched what they lack."""
    needs = with_photometry((CATALOG_KINDS[kind].product,), [*(fields or ()), *in_cut])
    check_runs(listed, missing)

    def open_inputs(box: Box) -> None:
        """Open every column that the table needs in one box, with those that it is linked by."""
        catalog = box.catalog_columns(kind, units=units)
        names = [*catalog.field_names(fields), *in_cut]
        catalog.supply(name.partition("[")[0] for name in names)
        for name in names:
            with suppress(*(NO_SUCH_COLUMN if listed.dims else ())):
                catalog.read(name, slice(0, 0))

    required = [selection.requiring(needs) for selection in listed.parts]
    fetched = fetch_together(required, f"The catalog of {kind}", open_inputs)
    parts, errors = [], []
    for selection in apply_missing_to_list(listed.with_parts(fetched), missing).parts:
        if not selection.grid.present.any():
            continue
        try:
            with listed.naming(selection):
                present, lengths = catalog_lengths(selection, kind, missing)
        except MissingDataError as error:
            errors.append(error)
            continue
        boxes = box_readers(selection, present)
        example = Catalog(boxes[lengths.argmax()].without_recording(), kind, units)
        parts.append(_CatalogPart(selection, present, lengths, boxes, example))
    if errors and (missing == "raise" or not parts):
        raise errors[0]
    return parts


def open_columns(examples: list[Catalog], fields: Fields) -> list[dict[str, CatalogColumn]]:
    """Return the columns that each suite and volume has of some fields, and last its IDs.

    A field that none of them has raises the first one's error.
    """
    columns: list[dict[str, CatalogColumn]] = [{} for _ in examples]
    errors: dict[str, Exception] = {}
    for own, example in zip(columns, examples, strict=True):
        for name in [*example.field_names(fields), ID]:
            try:
                own[name] = example.column(name)
            except NO_SUCH_COLUMN as error:
                if isinstance(error, NotIngestedError | DroppedError):  # The simulation has it.
                    raise
                errors.setdefault(name, error)
    for name, first in errors.items():
        if not any(name in own for own in columns):
            raise first
    return columns


def _as_dataset(
    part: _CatalogPart,
    table: _LazyTable,
    columns: dict[str, CatalogColumn],
    attrs: dict[str, Any],
    *,
    in_memory: bool,
) -> xr.Dataset:
    """Return the table of one suite and volume, with its rows' labels lazy or `in_memory`."""
    variables = {}
    coords: dict[str, Any] = suite_coordinates(part.selection)
    labels = column_labels(columns)
    for name in list(columns)[:-1]:  # the last is the ID, which becomes a coordinate
        dims, column_attrs, components = labels[name]
        variables[name] = xr.Variable(dims, table.column(name), column_attrs)
        coords |= {dim: label_variable(dim, names) for dim, names in components.items()}
    for name, values in row_labels(part.selection, part.present).items():
        values = values.astype(TEXT) if values.dtype.kind == "O" else values
        if in_memory:
            coords[name] = repeat_along_rows(values, table.rows_per_box.tolist())
        else:
            coords[name] = ROW, table.repeated_label(name, values)
    ids: Any
    if not in_memory:
        ids = table.column(ID)
    elif part.example.product == "subfind":  # whose IDs are row numbers, so nothing need be read
        ids = table.source_rows()
    else:
        ids = table.column(ID).compute()
    coords[ID] = ROW, ids, {"long_name": columns[ID].long_name}
    coords = {name: coord for name, coord in coords.items() if name not in variables}
    return xr.Dataset(variables, coords, attrs)


def _check_code_units(boxes: list[BoxReader], example: Catalog, names: list[str]) -> None:
    """Raise `UsageError` if a named column has other code units in some box than in `example`."""
    columns = [name for name in names if example.box_constants(name) is None]

    def check(group: slice) -> None:
        """Check a group of boxes whose catalogs are alike."""
        catalog = Catalog([box.without_recording() for box in boxes[group]], example.kind, "code")
        for name in columns:
            check_units_and_label(catalog, name, UnitsAndLabel.of(example.column(name)))

    if columns:
        map_over_like_boxes(check, slice(0, len(boxes)))


def _with_hydro_parameters(
    twins: list[BoxReader], selection: Selection, present: np.ndarray
) -> list[BoxReader]:
    """Return readers of the twins that give the parameters of the hydro runs that they serve."""
    runs = (selection.runs[row] for row in present.nonzero()[0])
    return [twin.labelled_as(run) for twin, run in zip(twins, runs, strict=True)]


def box_readers(selection: Selection, present: np.ndarray) -> list[BoxReader]:
    """Return a reader for each (run, snapshot) that the mask `present` marks, run by run."""
    log, grid = selection.log, selection.grid
    run_indices = grid.run_indices[present].tolist()
    contents = {index: log.run_contents(grid.runs[index].key) for index in set(run_indices)}
    numbers = np.broadcast_to(grid.snapshots, present.shape)[present].tolist()
    supplier = selection.source.supplier() if selection.source else None
    return [
        BoxReader(log.storage, contents[index], number, {}, supplier=supplier)
        for index, number in zip(run_indices, numbers, strict=True)
    ]


def _row_count(rows: RowSelection) -> int:
    """Return the number of rows in a range or in an array of row numbers."""
    return rows.stop - rows.start if isinstance(rows, slice) else len(rows)


def _slice_rows(rows: RowSelection, piece: slice) -> RowSelection:
    """Return the slice `piece` of a part's rows. If those are a range, it must start at zero."""
    return piece if isinstance(rows, slice) else rows[piece]


def _rows_within(rows: RowSelection, start: int, stop: int) -> RowSelection:
    """Return those of `rows` that lie between `start` and `stop`, renumbered from `start`."""
    if isinstance(rows, slice):
        return slice(*(np.clip([rows.start, rows.stop], start, stop) - start).tolist())
    return rows[slice(*rows.searchsorted([start, stop]))] - start


def catalog_lengths(
    selection: Selection, kind: str, missing: Missing
) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the (run, snapshot) that have this kind of catalog, and their row counts.

    The counts are a flat array, with an item for each true element of the mask. Only the commit log
    is consulted. Raises `UsageError` if the boxes have different Rockstar lists, and
    `MissingDataError` if all lack the catalog, or if some do and `missing` is "raise".
    """
    (product, tables, *_), grid = CATALOG_KINDS[kind], selection.grid
    rows_by_table = grid.values(product, "rows")[grid.present]
    rows_by_table = rows_by_table[:, [PRODUCTS[product].tables.index(table) for table in tables]]
    # Each box gives the first of the kind's tables that it has.
    chosen_table = (rows_by_table != NO_TABLE).argmax(axis=1)
    lengths = rows_by_table[np.arange(len(chosen_table)), chosen_table]
    tables_in_use = [tables[index] for index in np.unique(chosen_table[lengths > 0])]
    if len(tables_in_use) > 1:
        kinds = (f"rockstar_{table}" for table in tables_in_use)
        raise UsageError(
            f"These boxes have different lists from Rockstar ({listing(tables_in_use)}), which "
            f"differ in IDs and columns. Choose one of the kinds {listing(kinds)}."
        )
    present = grid.present.copy()
    present[grid.present] = lengths != NO_TABLE
    # As with products, an output that no run has is a gap only if it was named.
    expected = grid.present & (present.any(axis=0) | selection.named_snapshots | ~present.any())
    if (expected & ~present).any() and (missing == "raise" or not present.any()):
        gaps = zip(*(expected & ~present).nonzero(), strict=True)
        boxes = (f"{selection.runs[r].name} snapshot {selection.snapshots[c]}" for r, c in gaps)
        advice = ' Pass missing="drop" to go on without them.' if present.any() else ""
        raise MissingDataError(f"These boxes have no {kind}: {listing(boxes)}.{advice}")
    return present, lengths[lengths != NO_TABLE]


def _equal_blocks(
    parts: list[_TablePart], block_rows: int, shortfall: int
) -> list[list[tuple[_TablePart, slice]]]:
    """Divide the table into chunks of `block_rows` rows, since Zarr requires equal ones.

    Each chunk is returned as a list of (part, slice of that part's rows). The first chunk has
    `shortfall` rows fewer, and the last may be shorter too.
    """
    counts = [_row_count(part.rows) for part in parts]
    blocks: list[list[tuple[_TablePart, slice]]] = [[]]
    rows_left = block_rows - shortfall
    for part, count in zip(parts, counts, strict=True):
        rows_done = 0
        while rows_done < count:
            if not rows_left:
                blocks.append([])
                rows_left = block_rows
            piece = slice(rows_done, min(count, rows_done + rows_left))
            blocks[-1].append((part, piece))
            rows_done, rows_left = piece.stop, rows_left - _row_count(piece)
    return blocks


def _cut_attrs(cut: Cut) -> dict[str, Any]:
    """Return those of a cut's options `where`, `top` and `by` that were given, as attributes."""
    attrs: dict[str, Any] = {}
    if cut.where is not None:
        attrs["where"] = cut.where.text
    if cut.top is not None:
        attrs["top"] = int(cut.top)
    if cut.by is not None:
        attrs["by"] = cut.by.text
    return attrs


def _cosmology_conflict_attrs(boxes: list[BoxReader]) -> dict[str, str]:
    """Return an attribute naming the runs whose catalog headers state another cosmology, if any."""
    runs = {box.run.name: box.run for box in boxes}.values()
    names = [run.name for run in runs if run.conflicting_parameter(run.catalog_cosmology)]
    message = f"The catalog headers of {listing(names)} give another cosmology; the runs' is used."
    return {"cosmology_conflict": message} if names else {}
