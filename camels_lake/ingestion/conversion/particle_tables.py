"""Writing the particles of one type into the lake, sorted by spatial cell."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

import numpy as np

from camels_lake.errors import SourceError
from camels_lake.runtime.threads import on_pool_thread, thread_map
from camels_lake.schema.codes import Code
from camels_lake.schema.fields import SPECIES, WIND_MARKER, dimensions_of
from camels_lake.schema.header import Header
from camels_lake.sources.products.snapshot import SourceTable
from camels_lake.sources.reorder import (
    Reorderer,
    RowStream,
    columns_at_once,
    row_numbers,
    spatial_order,
    stream_column,
)
from camels_lake.store.arrays.columns import ColumnReader, ShardedColumn, write_column
from camels_lake.store.arrays.zarr_groups import ZarrNode
from camels_lake.store.freed_columns import column_order
from camels_lake.store.manifest import (
    BLOCK_ROWS,
    CELL_OFFSETS,
    SOURCE_ROW,
    CellIndex,
    ParticleTable,
)
from camels_lake.store.storage import Storage
from camels_lake.upkeep.compare import stored_row_indices

R = TypeVar("R")

_FIELD_NAME = re.compile(rf"(?!({SOURCE_ROW}|{CELL_OFFSETS}|zarr\.json)$|__)\w[\w .+-]*")
# Under these names, xarray would mask or rescale the stored values.
_DECODED_BY_XARRAY = ("scale_factor", "add_offset", "_FillValue", "missing_value")


def write_particle_table(
    storage: Storage,
    folder: str,
    source: SourceTable,
    previous: ParticleTable | None,
    header: Header,
    shape: tuple[int, int, int],
    scratch: Path,
) -> ParticleTable:
    """Write the fields of one particle type under `folder`, and return the table's description.

    Particles with positions are sorted into a grid of cells of the given `shape`. The cells'
    offsets and each particle's row in the source are written too, and wind particles are counted.
    If a `previous` table is being extended, only the fields that it lacks are written, in its order
    of rows.
    """
    _check_field_names(source)
    columns = dict(previous.columns) if previous else {}
    cells = previous.cells if previous else None

    if not source.columns.keys() <= columns.keys():
        if previous and previous.columns:
            reorder = Reorderer(stored_row_indices(storage, previous), scratch)
        elif "Coordinates" in source.columns:
            positions = source.columns["Coordinates"]
            order, decoded = spatial_order(positions, header.box_size, shape, scratch)
            reorder, offsets = Reorderer(order.destinations, scratch), order.cell_offsets
            columns |= _write_columns(storage, folder, {"Coordinates": decoded}, reorder, 1)
            del decoded
            stored = write_column(storage, f"{folder}/{CELL_OFFSETS}", len(offsets), [offsets])
            cells = CellIndex(shape, stored, offsets[:: shape[1] * shape[2]].tolist())
        else:
            reorder = Reorderer(np.arange(source.rows, dtype=np.uint32), scratch)
        new_columns = {
            name: stream_column(source.columns[name], scratch)
            for name in sorted(source.columns.keys() - columns.keys())
        }
        if SOURCE_ROW not in columns:
            new_columns[SOURCE_ROW] = row_numbers(source.rows)
        columns |= _write_columns(storage, folder, new_columns, reorder, columns_at_once(source))
        columns = {name: columns[name] for name in sorted(columns, key=column_order)}
    attributes = dict(previous.attributes) if previous else {}
    attributes |= {name: column.attributes for name, column in source.columns.items()}
    wind_rows = previous.wind_rows if previous else []
    if not wind_rows and WIND_MARKER in columns and folder.endswith(SPECIES["wind"]):
        wind_rows = map_blocks(_count_winds, storage, columns[WIND_MARKER])
    marks = previous.transient if previous else []
    return ParticleTable(source.rows, source.fields, columns, attributes, cells, wind_rows, marks)


def _count_winds(formation_times: np.ndarray) -> int:
    """Return how many of some star particles are winds, whose formation time is not above 0."""
    return int((formation_times <= 0).sum())


def _write_columns(
    storage: Storage, folder: str, columns: dict[str, RowStream], reorder: Reorderer, at_once: int
) -> dict[str, ShardedColumn]:
    """Reorder and write columns, `at_once` at a time, and return their descriptions by name.

    These threads are not those of the shared pool, since each column itself uses that pool. A
    caller on the pool works alone: if all its threads waited for such others, none would be left.
    """
    at_once = 1 if on_pool_thread() else at_once
    idle: SimpleQueue[Reorderer] = SimpleQueue()
    for reorderer in (reorder, *(reorder.with_own_buffer() for _ in range(at_once - 1))):
        idle.put(reorderer)

    def write(name: str) -> ShardedColumn:
        """Write one column, borrowing an idle reorderer and its buffer."""
        reorderer, rows = idle.get(), columns[name]
        try:
            return write_column(storage, f"{folder}/{name}", rows.count, reorderer(rows))
        finally:
            idle.put(reorderer)

    if at_once == 1:
        return {name: write(name) for name in columns}
    with ThreadPoolExecutor(at_once, "camels-lake-column") as threads:
        return dict(zip(columns, threads.map(write, columns), strict=True))


def _check_field_names(source: SourceTable) -> None:
    """Raise `SourceError` if a field's name is reserved, or cannot be that of a Zarr array."""
    for name, column in source.columns.items():
        if not _FIELD_NAME.fullmatch(name):
            raise SourceError(
                f"{column.segments[0][1].path}: a lake cannot hold a field named {name!r}. "
                "Leave it out by naming the fields to ingest."
            )


def map_blocks(work: Callable[[np.ndarray], R], storage: Storage, column: ShardedColumn) -> list[R]:
    """Apply `work` to each block of a stored column in parallel, and list the results."""
    reader, rows = ColumnReader(storage, column), column.shape[0]
    starts = range(0, rows, BLOCK_ROWS)
    return list(
        thread_map(lambda start: work(reader.read(start, min(start + BLOCK_ROWS, rows))), starts)
    )


def array_nodes(
    table: ParticleTable, header: Header, code: Code, folder: str
) -> dict[str, ZarrNode]:
    """Return the Zarr metadata, by name, of those of a table's arrays that lie in `folder`.

    The source's attributes are kept, and a field without `units` gets its code units. An attribute
    that xarray would apply to the values, such as `scale_factor`, gets the prefix `source_`.
    """
    nodes = {}
    for name, column in table.arrays.items():
        if column.path != f"{folder}/{name}":
            continue
        if name == CELL_OFFSETS:
            assert table.cells is not None
            nodes[name] = column.zarr_metadata(["cell"], {"cells": table.cells.shape})
            continue
        attrs = {
            f"source_{key}" if key in _DECODED_BY_XARRAY else key: item.json
            for key, item in table.attributes.get(name, {}).items()
        }
        if name != SOURCE_ROW:
            quantity = code.quantity(name, table.attributes.get(name, {}), header.frame)
            attrs.setdefault("units", quantity.label("code", header.frame))
        nodes[name] = column.zarr_metadata(dimensions_of(name, column.shape[1:]), attrs)
    return nodes
