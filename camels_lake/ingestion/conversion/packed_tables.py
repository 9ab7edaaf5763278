"""Converting any product other than a snapshot, whose tables are stored as packed tables."""

from collections.abc import Iterator
from contextlib import suppress

import msgspec
import numpy as np

from camels_lake.errors import DamagedLakeError, SourceError, listing
from camels_lake.ingestion.planning.plan import Conversion
from camels_lake.ingestion.planning.run_parameters import cosmology_conflict_notes
from camels_lake.ingestion.readers import READERS
from camels_lake.runtime.memory import memory
from camels_lake.schema.fields import PARTICLE_TYPES
from camels_lake.schema.products import STORED_PRODUCTS
from camels_lake.sources.reader_output import TableSet
from camels_lake.store.arrays.zarr_groups import ZarrNode, group_metadata, write_zarr_metadata
from camels_lake.store.manifest import (
    SourceFile,
    TableManifest,
    read_table_manifest,
    write_manifest,
)
from camels_lake.store.storage import Storage
from camels_lake.store.stored_products import NO_TABLE, StoredProduct, data_folder_path
from camels_lake.store.tables.packed_tables import array_fingerprint
from camels_lake.store.tables.table_writer import write_packed_table
from camels_lake.upkeep.report import Action, ConversionResult, drop_command

_MEMORY_PER_SOURCE_BYTE = 2


def table_memory_needed(conversion: Conversion) -> int:
    return min(_MEMORY_PER_SOURCE_BYTE * conversion.files.unpacked_size(), memory.budget)


def convert_packed_tables(
    conversion: Conversion, storage: Storage, folder_id: str
) -> ConversionResult:
    """Read a product's source files, write its tables and manifest, and return what to commit."""
    prefix = data_folder_path(conversion.run, conversion.snapshot, folder_id, conversion.product)
    with memory.reserve(table_memory_needed(conversion), f"Ingesting {conversion.label}"):
        source = READERS[conversion.product].read(conversion.files)
        _check_no_table_lost(conversion, source)
        outputs = conversion.timeline.number_scale_factors(
            source.scale_factors, conversion.product, conversion.files
        )
        sizes = zip(conversion.files.paths, conversion.files.stat_results(), strict=True)
        files = [SourceFile(path.name, status.st_size) for path, status in sizes]
        manifest = write_packed_tables(storage, prefix, source, files, outputs)
    conversion.check_unchanged()
    unit = summarise_tables(
        manifest, conversion.product, conversion.snapshot, folder_id, conversion.signature
    )
    action: Action = "replaced" if conversion.previous else "ingested"
    if conversion.previous:
        previous_prefix = data_folder_path(
            conversion.run, conversion.snapshot, conversion.previous.attempt, conversion.product
        )
        with suppress(DamagedLakeError):
            is_same = _contents(read_table_manifest(storage, previous_prefix)) == _contents(
                manifest
            )
            action = "unchanged" if is_same else action
    files_written = 1 + len(manifest.zarr_metadata) + len(manifest.shard_sizes)
    conflict = cosmology_conflict_notes(
        conversion.run, conversion.files.paths[0], source.header.cosmology
    )
    traffic = len(files), conversion.files.size(), files_written, unit.bytes
    return ConversionResult(unit, action, traffic, source.notes + conflict)


def _check_no_table_lost(conversion: Conversion, source: TableSet) -> None:
    """Raise `SourceError` if the source lacks a table that the stored product would then lose.

    A stored product is replaced as a whole, but Rockstar's tables come in separate files, and a
    user may have deleted some of them.
    """
    if conversion.previous is None or conversion.previous.dropped:
        return
    stored_rows = zip(
        STORED_PRODUCTS[conversion.product].tables, conversion.previous.rows, strict=False
    )
    if lost := [
        table for table, rows in stored_rows if rows != NO_TABLE and table not in source.tables
    ]:
        raise SourceError(
            f"The lake keeps its {conversion.label}: {conversion.files.paths[0].name} would replace it without "
            f"the tables {listing(lost)}. Put their files back, or move the rest away too. "
            f"To give those tables up, run {drop_command(conversion.run, conversion.snapshot, conversion.product)} "
            "and ingest again."
        )


def write_packed_tables(
    storage: Storage,
    prefix: str,
    source: TableSet,
    files: list[SourceFile],
    outputs: dict[int, float],
) -> TableManifest:
    """Write a product's tables, Zarr metadata and manifest under `prefix`, and return the manifest.

    `outputs` gives the scale factor of each output that a whole-run product covers.
    """
    tables = {
        name: write_packed_table(storage, f"{prefix}/{name}", fields, source.chunk_rows.get(name))
        for name, fields in source.tables.items()
    }
    nodes: dict[str, ZarrNode] = {}
    for name, table in tables.items():
        nodes |= table.zarr_nodes(f"{prefix}/{name}") if table.rows else {}
    attrs = {
        name: {key: item.json for key, item in attributes.items()}
        for name, attributes in source.attributes.items()
    }
    nodes[prefix] = group_metadata(
        {n: nodes[f"{prefix}/{n}"] for n, s in tables.items() if s.rows}, attrs
    )
    packed_attributes = msgspec.msgpack.encode(source.attributes)
    digests = write_zarr_metadata(storage, nodes)
    manifest = TableManifest(source.header, outputs, tables, packed_attributes, files, digests)
    write_manifest(storage, prefix, manifest)
    return manifest


def summarise_tables(
    manifest: TableManifest, product: str, snapshot: int, folder_id: str, signature: str
) -> StoredProduct:
    """Return the commit log's record of a product that is stored as packed tables."""
    tables, header = manifest.sheets, manifest.header
    rows = [
        tables[name].rows if name in tables else NO_TABLE
        for name in STORED_PRODUCTS[product].tables
    ]
    rows += [0] * (len(PARTICLE_TYPES) - len(rows))
    size = sum(manifest.shard_sizes.values())
    return StoredProduct(
        snapshot, folder_id, signature, True, header.a, header.size, size, 0, tuple(rows)
    )


def _contents(manifest: TableManifest) -> object:
    """Return a value that is equal for manifests of the same data, however it was compressed."""
    tables = {
        table_name: {name: field.fingerprint for name, field in table.fields.items()}
        for table_name, table in manifest.sheets.items()
    }
    return manifest.header, manifest.attributes, tables


def table_differences(manifest: TableManifest, source: TableSet) -> Iterator[str]:
    """Each way in which the sheets are not the source's tables, bit for bit."""
    if (source.header, source.attributes) != (manifest.header, manifest.attributes):
        yield "its header differs from the lake's"
    stored = {name: set(sheet.fields) for name, sheet in manifest.sheets.items()}
    if stored != {name: set(fields) for name, fields in source.tables.items()}:
        yield "its fields differ from those that the lake lists"
        return
    for table, fields in source.tables.items():
        for name, values in fields.items():
            if (
                array_fingerprint(np.asarray(values))
                != manifest.sheets[table].fields[name].fingerprint
            ):
                yield f"{table}/{name} differs from the lake's"
