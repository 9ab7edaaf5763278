"""Comparing a stored snapshot with its source, value by value."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from camels_lake.ingestion.reorder import Reorderer, stream_column
from camels_lake.kernels.spatial.cells import scatter_rows
from camels_lake.sources.products.snapshot import SourceSnapshot
from camels_lake.store.arrays.columns import ColumnReader
from camels_lake.store.manifest import BLOCK_ROWS, SOURCE_ROW, ParticleTable, SnapshotManifest
from camels_lake.store.storage import Storage


def stored_row_indices(storage: Storage, table: ParticleTable) -> np.ndarray:
    """The stored row of each source row."""
    reader = ColumnReader(storage, table.columns[SOURCE_ROW])
    places = np.empty(table.rows, np.uint32)
    for start in range(0, table.rows, BLOCK_ROWS):
        stop = min(start + BLOCK_ROWS, table.rows)
        scatter_rows(np.arange(start, stop, dtype=np.uint32), reader.read(start, stop), places)
    return places


def snapshot_differences(
    storage: Storage, manifest: SnapshotManifest, source: SourceSnapshot, scratch: Path
) -> Iterator[str]:
    """Each way in which the stored fields are not the source's, bit for bit."""
    if (source.header, source.attributes) != (manifest.header, manifest.attributes):
        yield "its header differs from the lake's"
        return
    for kind, table in manifest.tables.items():
        if set(table.source_fields) != set(source.tables[kind].fields):
            yield f"the fields of {kind} differ from those that the lake lists"
            continue
        if not table.fields:
            continue
        reorder = Reorderer(stored_row_indices(storage, table), scratch)
        for name in table.fields:
            column, stored = source.tables[kind].columns[name], table.columns[name]
            form = stored.dtype, stored.shape[1:], table.attributes[name]
            if (column.dtype, column.row_shape, column.attributes) != form or not _is_bitwise_equal(
                ColumnReader(storage, stored), reorder(stream_column(column, scratch))
            ):
                yield f"{kind}/{name} differs from the lake's"


def _is_bitwise_equal(reader: ColumnReader, blocks: Iterator[np.ndarray]) -> bool:
    start = 0
    for block in blocks:
        for at in range(0, len(block), BLOCK_ROWS):
            expected = block[at : at + BLOCK_ROWS]
            stored = reader.read(start, start + len(expected))
            bits = f"u{expected.itemsize}"
            if not np.array_equal(stored.view(bits), expected.view(bits)):
                return False
            start += len(expected)
    return True
