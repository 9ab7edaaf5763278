"""Converting any product other than a snapshot, whose tables are stored as packed tables."""

from contextlib import suppress

import msgspec

from camels_lake.errors import DamagedLakeError, SourceError, listing
from camels_lake.ingestion.planning.plan import Conversion, ConversionResult
from camels_lake.ingestion.planning.run_parameters import cosmology_conflict_notes
from camels_lake.runtime.memory import memory
from camels_lake.schema.fields import PARTICLE_TYPES
from camels_lake.schema.products import STORED_PRODUCTS
from camels_lake.sources.reader_output import TableSet
from camels_lake.sources.readers import READERS
from camels_lake.store.arrays.zarr_groups import ZarrNode, group_metadata, write_zarr_metadata
from camels_lake.store.manifest import (
    SourceFile,
    TableManifest,
    read_table_manifest,
    write_manifest,
)
from camels_lake.store.storage import Storage
from camels_lake.store.stored_products import NO_TABLE, StoredProduct
from camels_lake.store.tables.table_writer import write_packed_table
from camels_lake.upkeep.report import Action, Traffic, drop_command

_MEMORY_PER_SOURCE_BYTE = 2


def table_memory_needed(conversion: Conversion) -> int:
    """Return the bytes of memory to reserve for reading a conversion's source tables."""
    return min(_MEMORY_PER_SOURCE_BYTE * conversion.files.unpacked_size(), memory.budget)


def convert_packed_tables(
    conversion: Conversion, storage: Storage, folder_id: str
) -> ConversionResult:
    """Read a product's source files, write its tables and manifest, and return what to commit.

    The action is "ingested", "replaced", or "unchanged" if the new data equals what was stored.
    Raises `SourceError` if a stored table would be lost, or the files change while they are read.
    """
    product, files = conversion.product, conversion.files
    prefix = conversion.data_folder(folder_id)
    with memory.reserve(table_memory_needed(conversion), f"Ingesting {conversion.label}"):
        source = READERS[product].read(files)
        _check_no_table_lost(conversion, source)
        outputs = conversion.timeline.number_scale_factors(source.scale_factors, product, files)
        statuses = zip(files.paths, files.statuses(), strict=True)
        source_files = [SourceFile(path.name, status.size) for path, status in statuses]
        manifest = write_packed_tables(storage, prefix, source, source_files, outputs)
    conversion.check_unchanged()
    stored = summarise_tables(
        manifest, product, conversion.snapshot, folder_id, conversion.signature
    )
    action: Action = "ingested"
    if conversion.previous:
        action = "replaced"
        with suppress(DamagedLakeError):
            previous = read_table_manifest(
                storage, conversion.data_folder(conversion.previous.folder_id)
            )
            if _contents(previous) == _contents(manifest):
                action = "unchanged"
    conflicts = cosmology_conflict_notes(conversion.run, files.paths[0], source.header.cosmology)
    traffic = Traffic(len(source_files), files.size(), count_files(manifest), stored.bytes)
    return ConversionResult(stored, action, traffic, source.notes + conflicts)


def count_files(manifest: TableManifest) -> int:
    """Return the number of files in a data folder of packed tables, the manifest included."""
    return 1 + len(manifest.zarr_metadata) + len(manifest.shard_sizes)


def _check_no_table_lost(conversion: Conversion, source: TableSet) -> None:
    """Raise `SourceError` if the source lacks a table that the stored product would then lose.

    A stored product is replaced as a whole, but Rockstar's tables come in separate files, and a
    user may have deleted some of them.
    """
    stored = conversion.previous
    if stored is None or stored.dropped:
        return
    row_counts = zip(STORED_PRODUCTS[conversion.product].tables, stored.rows, strict=False)
    lost = [table for table, rows in row_counts if rows != NO_TABLE and table not in source.tables]
    if lost:
        command = drop_command(conversion.run, conversion.snapshot, conversion.product)
        raise SourceError(
            f"The lake keeps its {conversion.label}: {conversion.files.paths[0].name} would "
            f"replace it without the tables {listing(lost)}. Put their files back, or move the "
            f"rest away too. To give those tables up, run {command} and ingest again."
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
    groups = {}
    for name, table in tables.items():
        if table.rows:
            nodes |= table.zarr_nodes(f"{prefix}/{name}")
            groups[name] = nodes[f"{prefix}/{name}"]
    attrs = {
        name: {key: item.json for key, item in attributes.items()}
        for name, attributes in source.attributes.items()
    }
    nodes[prefix] = group_metadata(groups, attrs)
    packed_attributes = msgspec.msgpack.encode(source.attributes)
    digests = write_zarr_metadata(storage, nodes)
    manifest = TableManifest(source.header, outputs, tables, packed_attributes, files, digests)
    write_manifest(storage, prefix, manifest)
    return manifest


def summarise_tables(
    manifest: TableManifest, product: str, snapshot: int, folder_id: str, signature: str
) -> StoredProduct:
    """Return the commit log's record of a product that is stored as packed tables."""
    tables, header = manifest.tables, manifest.header
    rows = [
        tables[name].rows if name in tables else NO_TABLE
        for name in STORED_PRODUCTS[product].tables
    ]
    rows += [0] * (len(PARTICLE_TYPES) - len(rows))  # every record in the log has as many counts
    return StoredProduct(
        snapshot=snapshot,
        folder_id=folder_id,
        signature=signature,
        complete=True,
        a=header.a,
        box_size=header.size,
        bytes=sum(manifest.shard_sizes.values()),
        wind=0,
        rows=tuple(rows),
    )


def _contents(manifest: TableManifest) -> object:
    """Return a value that is equal for manifests of the same data, however it was compressed."""
    tables = {
        table_name: {name: field.fingerprint for name, field in table.fields.items()}
        for table_name, table in manifest.tables.items()
    }
    return manifest.header, manifest.attributes, tables
