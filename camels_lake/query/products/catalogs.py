"""The halo catalogs of a selection, as one lazy table."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import xarray as xr
from dask.task_spec import Task

from camels_lake.box.catalogs.catalog import Catalog
from camels_lake.box.catalogs.columns import ID, ScaledColumnReader, column_label
from camels_lake.box.catalogs.cuts import Cut
from camels_lake.box.field_names import Fields
from camels_lake.box.reader import BoxReader
from camels_lake.errors import MissingDataError, UsageError, check_choice, listing
from camels_lake.execution.batches import run_calls
from camels_lake.execution.tasks import prepare_process
from camels_lake.query.chunks import row_slices
from camels_lake.query.coordinates import label_variable, repeat_along_rows, row_labels
from camels_lake.query.selections.selection import Selection, provenance
from camels_lake.query.sweeps.planning import apply_missing
from camels_lake.query.sweeps.result_schema import cast_safely
from camels_lake.query.sweeps.tokens import selection_token
from camels_lake.schema.choices import Missing
from camels_lake.schema.fields import Units
from camels_lake.schema.halos import CATALOG_KINDS
from camels_lake.schema.products import PRODUCTS, ROW
from camels_lake.store.manifest import BLOCK_ROWS
from camels_lake.store.records import fingerprint
from camels_lake.store.stored_products import NO_TABLE
from camels_lake.store.tables.row_layout import count_rows_per_table
from camels_lake.store.tables.table_stack import map_over_like_boxes

_BOXES_PER_TASK = 128
_MOST_ROWS_IN_MEMORY = 1 << 22  # the coordinates of a longer table are lazy too
# Marked so, a column of Python strings saves as text even if it is lazy or empty.
_TEXT = np.dtype(object, metadata={"element_type": str})

# A range of rows, or row numbers that come box by box.
RowSelection = slice | np.ndarray


class _TablePart(NamedTuple):
    """The rows that some consecutive boxes give to the table."""

    rows: RowSelection  # counted from the start of the first of those boxes
    boxes: slice
    columns: dict[str, ScaledColumnReader | np.ndarray]  # a reader, or the values at `rows`


def _check_units(catalog: Catalog, name: str, expected: str) -> None:
    """Refuse boxes whose code units are not those with which the table labels a column."""
    if (found := catalog.column(name).units) != expected:
        raise UsageError(
            f"{catalog._reader.label} stores {name} in {found}, and other boxes in {expected}. "
            "Choose other units or fewer boxes."
        )


@dataclass(frozen=True)
class _DeferredColumnReader:
    """Reads a column from boxes whose catalogs must be opened first."""

    kind: str
    units: Units
    name: str
    column_units: str
    boxes: list[BoxReader]
    starts: np.ndarray  # the first row of each box, and then the row after the last

    def __call__(self, rows: RowSelection) -> list[np.ndarray]:
        boxes = [box.without_recording() for box in self.boxes]

        def read(group: slice) -> list[np.ndarray]:
            own = _rows_within(rows, self.starts[group.start], self.starts[group.stop])
            if not _row_count(own):
                return []
            catalog = Catalog(boxes[group], self.kind, self.units)
            _check_units(catalog, self.name, self.column_units)
            return [catalog.read(self.name, own)]

        return [
            values for found in map_over_like_boxes(read, slice(0, len(boxes))) for values in found
        ]


@dataclass(frozen=True)
class _CutEvaluator:
    """What a task needs to apply a cut to a batch of boxes."""

    kind: str
    units: Units
    cut: Cut
    column_units: dict[str, str]  # of each column of the table

    def parts(self, boxes: list[BoxReader], first: int) -> list[_TablePart]:
        """Return the rows that pass in `boxes`, which are those of the table from `first` on."""
        prepare_process()
        boxes = [box.without_recording() for box in boxes]

        def choose(group: slice) -> _TablePart:
            catalog = Catalog(boxes[group], self.kind, self.units)
            rows, tested = self.cut.choose(catalog, self.column_units)
            names = list(self.column_units) if len(rows) else []
            for name in names:
                _check_units(catalog, name, self.column_units[name])
            unread = [name for name in names if name not in tested]
            in_table = slice(first + group.start, first + group.stop)
            return _TablePart(rows, in_table, {**catalog.detached_readers(unread), **tested})

        return map_over_like_boxes(choose, slice(0, len(boxes)))


def _read_block(name: str, like: np.ndarray, reads: list[Callable[[], Any]]) -> np.ndarray:
    """Read one block of a column from its pieces, each of which gives one or more arrays."""
    prepare_process()
    parts = [like]
    for read in reads:
        found = read()
        for values in found if isinstance(found, list) else [found]:
            if values.shape[1:] != like.shape[1:]:
                raise UsageError(f"The boxes differ in the width of {name}. Choose fewer of them.")
            try:
                parts.append(cast_safely(values, like.dtype, name))
            except UsageError:
                raise UsageError(
                    f"Some boxes store {name} as {values.dtype}, and others as {like.dtype}, which "
                    "cannot hold their values. Choose other units or fewer boxes."
                ) from None
    return np.concatenate(parts)


def lazy_catalog(
    selection: Selection, kind: str, fields: Fields, cut: Cut, units: Units, missing: Missing
) -> xr.Dataset:
    check_choice("kind of catalog", kind, CATALOG_KINDS)
    whole, selection = (
        selection,
        apply_missing(selection.requiring((CATALOG_KINDS[kind].product,)), missing),
    )
    present, lengths = _catalog_lengths(selection, kind, missing)
    boxes, starts = _box_readers(selection, present), np.append(0, lengths.cumsum())
    example = Catalog(boxes[lengths.argmax()].without_recording(), kind, units)
    columns = {name: example.column(name) for name in [*example.field_names(fields), ID]}
    used = {*columns, *(name for part in (cut.where, cut.by) if part for name in part.names)}
    if selection.of_twins and any(used & run.table_row.keys() for run in selection.runs):
        runs = (selection.runs[row] for row in present.nonzero()[0])
        boxes = [
            BoxReader(box.storage, box.run_contents.with_parameters_of(run), box.snapshot, {})
            for box, run in zip(boxes, runs, strict=True)
        ]
    batches = row_slices(len(boxes), _BOXES_PER_TASK)
    if cut.keeps_all:
        parts = [_TablePart(slice(0, int(lengths[batch].sum())), batch, {}) for batch in batches]
    else:
        choosing = _CutEvaluator(
            kind, units, cut, {name: own.units for name, own in columns.items()}
        )
        calls = [partial(choosing.parts, boxes[batch], batch.start) for batch in batches]
        parts = run_calls(calls, "cut-catalog")

    def starts_of(part: _TablePart) -> np.ndarray:
        return starts[part.boxes.start : part.boxes.stop + 1] - starts[part.boxes.start]

    counts = np.concatenate([count_rows_per_table(part.rows, starts_of(part)) for part in parts])
    blocks = _equal_blocks(parts, len(batches))
    query = selection_token(selection), kind, units, _cut_attrs(cut)

    def reading(name: str, part: _TablePart, piece: slice) -> Callable[[], Any]:
        """Return a function that reads one piece of a part's rows, and holds only what it needs."""
        column, rows = part.columns.get(name), _slice_rows(part.rows, piece)
        if isinstance(column, np.ndarray):
            return partial(np.asarray, column[piece])
        if column:
            return partial(column, rows)
        own = starts_of(part)
        first, last = np.flatnonzero(count_rows_per_table(rows, own))[[0, -1]]
        touched = boxes[part.boxes][first : last + 1]
        edges = own[first : last + 2] - own[first]
        unopened = _DeferredColumnReader(kind, units, name, columns[name].units, touched, edges)
        return partial(unopened, _rows_within(rows, own[first], own[last + 1]))

    def repeating(values: np.ndarray, part: _TablePart, piece: slice) -> Callable[[], np.ndarray]:
        repeats = count_rows_per_table(_slice_rows(part.rows, piece), starts_of(part))
        return partial(np.repeat, values[part.boxes], repeats)

    def lazy(name: str, like: np.ndarray, read: Callable[[_TablePart, slice], Any]) -> da.Array:
        layer = f"read-catalog-{fingerprint([query, name])}"
        tasks = {}
        for number, block in enumerate(blocks):
            key = layer, number, *[0] * (like.ndim - 1)
            tasks[key] = Task(
                key, partial(_read_block, name, like, [read(*piece) for piece in block])
            )
        heights = tuple(sum(_row_count(piece) for _, piece in block) for block in blocks)
        return da.Array(tasks, layer, (heights, *((n,) for n in like.shape[1:])), meta=like)

    def field(name: str) -> da.Array:
        return lazy(name, columns[name].read(slice(0, 0)), partial(reading, name))

    variables, coords = {}, dict[str, Any]()
    for name in list(columns)[:-1]:
        dims, attrs, components = column_label(columns[name])
        variables[name] = xr.Variable(dims, field(name), attrs)
        coords |= {dim: label_variable(dim, names) for dim, names in components.items()}
    in_memory = counts.sum() <= _MOST_ROWS_IN_MEMORY
    for name, values in row_labels(selection, present).items():
        values = values.astype(_TEXT) if values.dtype.kind == "O" else values
        repeat = partial(repeating, values)
        coords[name] = (
            repeat_along_rows(values, counts.tolist())
            if in_memory
            else (ROW, lazy(f"{name}/", values[:0], repeat))
        )
    ids: Any
    if in_memory and example.product == "subfind":
        rows = [np.arange(p.rows.stop) if isinstance(p.rows, slice) else p.rows for p in parts]
        firsts = np.concatenate([starts_of(part)[:-1] for part in parts])
        ids = np.concatenate(rows) - firsts.repeat(counts)
    else:
        ids = field(ID).compute() if in_memory else field(ID)
    coords[ID] = ROW, ids, {"long_name": columns[ID].long_name}
    attrs = (
        provenance(selection, whole)
        | {"kind": kind}
        | _cut_attrs(cut)
        | _cosmology_conflict_attrs(boxes)
    )
    return xr.Dataset(variables, {k: v for k, v in coords.items() if k not in variables}, attrs)


def _box_readers(selection: Selection, present: np.ndarray) -> list[BoxReader]:
    """Return the box of each (run, snapshot) that is `present`."""
    log, grid = selection.log, selection.grid
    owners = grid.run_indices[present].tolist()
    held = {owner: log.run_contents(grid.runs[owner].key) for owner in set(owners)}
    numbers = np.broadcast_to(grid.snapshots, present.shape)[present].tolist()
    return [
        BoxReader(log.storage, held[owner], number, {})
        for owner, number in zip(owners, numbers, strict=True)
    ]


def _row_count(rows: RowSelection) -> int:
    return rows.stop - rows.start if isinstance(rows, slice) else len(rows)


def _slice_rows(rows: RowSelection, piece: slice) -> RowSelection:
    """Return some consecutive ones of a part's rows, which start at zero if they are a range."""
    return piece if isinstance(rows, slice) else rows[piece]


def _rows_within(rows: RowSelection, start: int, stop: int) -> RowSelection:
    """Return the rows of the boxes from row `start` to row `stop`, counted from `start`."""
    if isinstance(rows, slice):
        return slice(*(np.clip([rows.start, rows.stop], start, stop) - start).tolist())
    return rows[slice(*rows.searchsorted([start, stop]))] - start


def _catalog_lengths(
    selection: Selection, kind: str, missing: Missing
) -> tuple[np.ndarray, np.ndarray]:
    """Which (run, snapshot) have this kind of catalog, and the rows of each, as the log knows."""
    (product, tables, *_), grid = CATALOG_KINDS[kind], selection.grid
    by_table = grid.values(product, "rows")[grid.present]
    by_table = by_table[:, [PRODUCTS[product].tables.index(table) for table in tables]]
    served = (by_table != NO_TABLE).argmax(axis=1)
    lengths = by_table[np.arange(len(served)), served]
    if len(mixed := [tables[index] for index in np.unique(served[lengths > 0])]) > 1:
        raise UsageError(
            f"These boxes have different lists from Rockstar ({listing(mixed)}), which differ in "
            f"IDs and columns. Choose one of the kinds {listing(f'rockstar_{t}' for t in mixed)}."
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


def _equal_blocks(parts: list[_TablePart], fewest: int) -> list[list[tuple[_TablePart, slice]]]:
    """Divide the table into blocks of equal length, as Zarr wants. Each lists pieces of parts."""
    counts = [_row_count(part.rows) for part in parts]
    height = max(1, min(BLOCK_ROWS, math.ceil(sum(counts) / fewest)))
    blocks: list[list[tuple[_TablePart, slice]]] = [[]]
    room = height
    for part, count in zip(parts, counts, strict=True):
        done = 0
        while done < count:
            if not room:
                blocks.append([])
                room = height
            piece = slice(done, min(count, done + room))
            blocks[-1].append((part, piece))
            done, room = piece.stop, room - _row_count(piece)
    return blocks


def _cut_attrs(cut: Cut) -> dict[str, Any]:
    top = cut.top and int(cut.top)
    words = {"where": cut.where and cut.where.text, "top": top, "by": cut.by and cut.by.text}
    return {word: value for word, value in words.items() if value is not None}


def _cosmology_conflict_attrs(boxes: list[BoxReader]) -> dict[str, str]:
    runs = {box.run.name: box.run for box in boxes}.values()
    names = [run.name for run in runs if run.conflicting_parameter(run.catalog_cosmology)]
    note = f"The catalog headers of {listing(names)} give another cosmology; the runs' is used."
    return {"cosmology_conflict": note} if names else {}
