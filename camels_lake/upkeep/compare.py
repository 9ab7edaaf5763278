"""Comparing stored products with their source files, bit for bit."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from camels_lake.kernels.spatial.cells import scatter_rows
from camels_lake.sources.products.snapshot import SourceSnapshot
from camels_lake.sources.reader_output import TableSet
from camels_lake.sources.reorder import Reorderer, stream_column
from camels_lake.store.arrays.columns import ColumnReader
from camels_lake.store.manifest import (
    BLOCK_ROWS,
    SOURCE_ROW,
    ParticleTable,
    SnapshotManifest,
    TableManifest,
)
from camels_lake.store.storage import Storage
from camels_lake.store.tables.packed_tables import array_fingerprint


def stored_row_indices(storage: Storage, table: ParticleTable) -> np.ndarray:
    """Return the stored row of each source row of a particle table, by inverting `SOURCE_ROW`."""
    reader = ColumnReader(storage, table.columns[SOURCE_ROW])
    stored_rows = np.empty(table.rows, np.uint32)
    for start in range(0, table.rows, BLOCK_ROWS):
        stop = min(start + BLOCK_ROWS, table.rows)
        scatter_rows(np.arange(start, stop, dtype=np.uint32), reader.read(start, stop), stored_rows)
    return stored_rows


def snapshot_differences(
    storage: Storage, manifest: SnapshotManifest, source: SourceSnapshot, scratch: Path
) -> Iterator[str]:
    """Yield a phrase for each way in which a stored snapshot differs from its source.

    Every stored field is read and compared, bit for bit. `scratch` is a folder for reordering
    columns that do not fit in memory.
    """
    if (source.header, source.attributes) != (manifest.header, manifest.attributes):
        yield "its header differs from the lake's"
        return
    for particle_type, table in manifest.tables.items():
        if set(table.source_fields) != set(source.tables[particle_type].fields):
            yield f"the fields of {particle_type} differ from those that the lake lists"
            continue
        if not table.fields:
            continue
        reorder = Reorderer(stored_row_indices(storage, table), scratch)
        for name in table.fields:
            column, stored = source.tables[particle_type].columns[name], table.columns[name]
            stored_layout = stored.dtype, stored.shape[1:], table.attributes[name]
            source_layout = column.dtype, column.row_shape, column.attributes
            if source_layout != stored_layout or not _is_bitwise_equal(
                ColumnReader(storage, stored), reorder(stream_column(column, scratch))
            ):
                yield f"{particle_type}/{name} differs from the lake's"


def table_differences(manifest: TableManifest, source: TableSet) -> Iterator[str]:
    """Yield a phrase for each way in which a product's packed tables differ from their source.

    The source's values are compared with the fingerprints in the manifest, so no table is read.
    `source` must have the fields that are stored, and no others.
    """
    # Format 1 kept OmegaLambda only among the attributes.
    curvature = {name: v for name, v in source.header.cosmology.items() if name == "OmegaLambda"}
    header = replace(manifest.header, cosmology=curvature | manifest.header.cosmology)
    if (source.header, source.attributes) != (header, manifest.attributes):
        yield "its header differs from the lake's"
    stored_names = {name: set(fields) for name, fields in manifest.source_fields.items()}
    if stored_names != {name: set(fields) for name, fields in source.source_fields.items()}:
        yield "its fields differ from those that the lake lists"
        return
    for table_name, fields in source.tables.items():
        stored_fields = manifest.tables[table_name].fields
        for name, values in fields.items():
            if array_fingerprint(np.asarray(values)) != stored_fields[name].fingerprint:
                yield f"{table_name}/{name} differs from the lake's"


def _is_bitwise_equal(reader: ColumnReader, blocks: Iterator[np.ndarray]) -> bool:
    """Return whether a stored column equals some consecutive blocks of rows, bit for bit."""
    start = 0
    for block in blocks:
        for offset in range(0, len(block), BLOCK_ROWS):
            expected = block[offset : offset + BLOCK_ROWS]
            stored = reader.read(start, start + len(expected))
            bits = f"u{expected.itemsize}"
            if not np.array_equal(stored.view(bits), expected.view(bits)):
                return False
            start += len(expected)
    return True
