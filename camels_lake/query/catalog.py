"""The halo catalogs of a selection, as one lazy table."""

import math
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.task_spec import Task

from camels_lake.box.catalog import ID, Catalog, Rows, StoredColumn, label_of
from camels_lake.box.cuts import Cut, Tested
from camels_lake.box.particles import Fields
from camels_lake.box.snapshot import Snapshot
from camels_lake.errors import MissingDataError, UsageError, check_choice, listing
from camels_lake.execution.batches import in_batches, map_reads
from camels_lake.query.boxes import boxes_of
from camels_lake.query.form import cast
from camels_lake.query.index import label, repeated, row_labels
from camels_lake.query.planning import settle_gaps
from camels_lake.query.selection import Selection, provenance
from camels_lake.schema.choices import Missing
from camels_lake.schema.fields import Units
from camels_lake.schema.halos import KINDS
from camels_lake.schema.products import PRODUCTS
from camels_lake.store.cache import Cache
from camels_lake.store.manifest import BLOCK_ROWS
from camels_lake.store.results import ROW
from camels_lake.store.units import NO_TABLE

_BOXES_PER_TASK = 128
_MOST_ROWS_IN_MEMORY = 1 << 22  # the coordinates of a longer table are lazy too
# Marked so, a column of Python strings saves as text even if it is lazy or empty.
_TEXT = np.dtype(object, metadata={"element_type": str})

Opened = StoredColumn | Tested
Detached = dict[str, Opened]
Piece = tuple[int, Rows]  # a box of the table, and some of its rows


@dataclass(frozen=True)
class _Reading:
    kind: str
    units: Units
    remote: bool

    def open(self, stored: Snapshot) -> Catalog:
        return Catalog(stored.unrecorded(), self.kind, self.units)

    def choose(self, cut: Cut, names: list[str], stored: Snapshot) -> tuple[Rows, Detached]:
        catalog = self.open(stored)
        tested: dict[str, Tested] = {}
        if not _count(rows := cut.rows(catalog, tested)):
            return rows, {}
        unread = catalog.detached(name for name in names if name not in tested)
        return rows, {**unread, **{name: tested[name] for name in tested if name in names}}

    def read(
        self, name: str, like: np.ndarray, pieces: list[tuple[Snapshot | Opened, Rows]]
    ) -> np.ndarray:
        def part(piece: tuple[Snapshot | Opened, Rows]) -> np.ndarray:
            source, rows = piece
            values = source(rows) if callable(source) else self.open(source).read(name, rows)
            if values.shape[1:] != like.shape[1:]:
                raise UsageError(f"The boxes differ in the width of {name}. Choose fewer of them.")
            try:
                return cast(values, like.dtype, name)
            except UsageError:
                raise UsageError(
                    f"Some boxes store {name} as {values.dtype}, and others as {like.dtype}, which "
                    "cannot hold their values. Choose other units or fewer boxes."
                ) from None

        return np.concatenate([like, *map_reads(part, pieces, remote=self.remote)])


def lazy_catalog(
    selection: Selection,
    cache: Cache,
    kind: str,
    fields: Fields,
    cut: Cut,
    units: Units,
    missing: Missing,
) -> xr.Dataset:
    check_choice("kind of catalog", kind, KINDS)
    whole, selection = selection, settle_gaps(selection.needing((KINDS[kind].product,)), missing)
    distinct, places = boxes_of(selection, cache, twins=False)
    present, lengths = _lengths(selection, kind, missing)
    reading = _Reading(kind, units, selection.log.storage.is_remote)
    boxes = [distinct[number].stored for number in places[present].tolist()]
    example = reading.open(boxes[int(np.argmax(lengths))])
    columns = {name: example.column(name) for name in [*example.field_names(fields), ID]}
    used = {*columns, *(name for part in (cut.where, cut.by) if part for name in part.names)}
    if selection.of_twins and any(used & run.table_row.keys() for run in selection.runs):
        runs = (selection.runs[row] for row in present.nonzero()[0])
        boxes = [
            Snapshot(box.storage, box.held.serving(run), box.number, {})
            for box, run in zip(boxes, runs, strict=True)
        ]
    chosen: list[Rows] = [slice(0, length) for length in lengths]
    opened: list[Detached] = [{}] * len(boxes)
    if not cut.keeps_all:
        work = partial(reading.choose, cut, list(columns))
        once = list(dict.fromkeys(boxes))
        cuts = in_batches(work, once, "cut-catalog", _BOXES_PER_TASK, remote=reading.remote)
        found = dict(zip(once, cuts, strict=True))
        chosen, opened = map(list, zip(*map(found.__getitem__, boxes), strict=True))
    counts = list(map(_count, chosen))
    blocks, token = _blocks(chosen, counts), uuid.uuid4().hex

    def lazy(name: str, like: np.ndarray, read: Callable[[list[Piece]], Callable[[], Any]]) -> Any:
        layer = f"read-catalog-{uuid.uuid5(uuid.UUID(token), name).hex}"
        keys = [(layer, number, *[0] * (like.ndim - 1)) for number in range(len(blocks))]
        tasks = {key: Task(key, read(block)) for key, block in zip(keys, blocks, strict=True)}
        heights = tuple(sum(_count(rows) for _, rows in block) for block in blocks)
        return da.Array(tasks, layer, (heights, *((n,) for n in like.shape[1:])), meta=like)

    def field(name: str) -> da.Array:
        like = columns[name].read(slice(0, 0))
        return lazy(
            name,
            like,
            lambda block: partial(
                reading.read, name, like, [(opened[b].get(name, boxes[b]), r) for b, r in block]
            ),
        )

    variables, coords = {}, dict[str, Any]()
    for name in list(columns)[:-1]:
        dims, attrs, components = label_of(columns[name])
        variables[name] = xr.Variable(dims, field(name), attrs)
        coords |= {dim: label(dim, names) for dim, names in components.items()}
    in_memory = sum(counts) <= _MOST_ROWS_IN_MEMORY
    for name, values in row_labels(selection, present).items():
        values = values.astype(_TEXT) if values.dtype.kind == "O" else values
        repeat = partial(_repeater, values)
        coords[name] = (
            repeated(values, counts) if in_memory else (ROW, lazy(f"{name}/", values[:0], repeat))
        )
    ids: Any
    if in_memory and example.product == "subfind":
        ids = np.concatenate([np.arange(r.stop) if isinstance(r, slice) else r for r in chosen])
    else:
        ids = field(ID).compute() if in_memory else field(ID)
    coords[ID] = ROW, ids, {"long_name": columns[ID].long_name}
    attrs = provenance(selection, whole) | {"kind": kind} | _recipe(cut) | _conflicts(boxes)
    return xr.Dataset(variables, {k: v for k, v in coords.items() if k not in variables}, attrs)


def _count(rows: Rows) -> int:
    return rows.stop - rows.start if isinstance(rows, slice) else len(rows)


def _repeater(values: np.ndarray, block: list[Piece]) -> Callable[[], np.ndarray]:
    return partial(np.repeat, values[[box for box, _ in block]], [_count(r) for _, r in block])


def _lengths(selection: Selection, kind: str, missing: Missing) -> tuple[np.ndarray, list[int]]:
    """Which (run, snapshot) have this kind of catalog, and the rows of each, as the log knows."""
    (product, tables, *_), grid = KINDS[kind], selection.grid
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
    return present, lengths[lengths != NO_TABLE].tolist()


def _blocks(chosen: Sequence[Rows], counts: list[int]) -> list[list[Piece]]:
    """Cut the table into blocks of equal length, as Zarr wants, and of not too many boxes."""
    tasks = math.ceil(len(chosen) / _BOXES_PER_TASK)
    height = max(1, min(BLOCK_ROWS, math.ceil(sum(counts) / tasks)))
    blocks: list[list[Piece]] = [[]]
    room = height
    for box, (rows, count) in enumerate(zip(chosen, counts, strict=True)):
        done = 0
        while done < count:
            if not room:
                blocks.append([])
                room = height
            part = slice(done, min(count, done + room))
            blocks[-1].append((box, part if isinstance(rows, slice) else rows[part]))
            done, room = part.stop, room - _count(part)
    return blocks


def _recipe(cut: Cut) -> dict[str, Any]:
    words = {"where": cut.where and cut.where.text, "top": cut.top, "by": cut.by and cut.by.text}
    return {word: value for word, value in words.items() if value is not None}


def _conflicts(boxes: list[Snapshot]) -> dict[str, str]:
    runs = {box.run.name: box.run for box in boxes}.values()
    names = [run.name for run in runs if run.conflict(run.catalog_cosmology)]
    note = f"The catalog headers of {listing(names)} give another cosmology; the runs' is used."
    return {"cosmology_conflict": note} if names else {}
