"""Converting any product other than a snapshot, whose tables are stored as packed tables."""

import math
from dataclasses import replace

import msgspec

from camels_lake.errors import DamagedLakeError, SourceError, listing
from camels_lake.ingestion.conversion.content_ids import with_content_id
from camels_lake.ingestion.conversion.stored_parts import (
    PRODUCTS_IN_PARTS,
    headers_agree,
    missing_parts,
    stored_field,
    with_missing_parts,
)
from camels_lake.ingestion.planning.plan import Conversion, ConversionResult
from camels_lake.ingestion.planning.run_parameters import cosmology_conflict_notes
from camels_lake.runtime.memory import memory
from camels_lake.schema.column_choice import ALL_COLUMNS, ColumnChoice, column_names
from camels_lake.schema.fields import PARTICLE_TYPES
from camels_lake.schema.products import CMD_PRODUCTS, PRODUCTS_BY_COLUMN, STORED_PRODUCTS
from camels_lake.sources.reader_output import TableSet
from camels_lake.sources.readers import read_tables
from camels_lake.store.arrays.zarr_groups import ZarrNode, group_metadata, write_zarr_metadata
from camels_lake.store.manifest import (
    SnapshotManifest,
    SourceFile,
    TableManifest,
    write_manifest,
)
from camels_lake.store.storage import Storage
from camels_lake.store.stored_products import NO_TABLE, StoredProduct, data_folder_of
from camels_lake.store.tables.packed_tables import PackedTable
from camels_lake.store.tables.table_writer import write_packed_table
from camels_lake.upkeep.report import Action, Traffic, drop_command

_MEMORY_PER_SOURCE_BYTE = 2


def table_memory_needed(conversion: Conversion, choice: ColumnChoice = ALL_COLUMNS) -> int:
    """Return the bytes of memory to reserve for reading some columns of a conversion's tables."""
    is_cmd = conversion.product in CMD_PRODUCTS
    size = conversion.source_bytes(choice) if is_cmd else conversion.files.unpacked_size()
    if conversion.previous and conversion.product in PRODUCTS_IN_PARTS:
        size = max(size, conversion.previous.bytes)  # Stored parts may have to be copied.
    return min(_MEMORY_PER_SOURCE_BYTE * size, memory.budget)


def convert_packed_tables(
    conversion: Conversion, storage: Storage, folder_id: str
) -> ConversionResult:
    """Read a product's source files, write its tables and manifest, and return what to commit.

    If the lake has some fields of the same files, only the others are read. Stored parts whose
    files the source lacks are copied into the new data folder. Raises `SourceError` if a stored
    table would be lost, or the files change while they are read.
    """
    product, files = conversion.product, conversion.files
    prefix = conversion.data_folder(folder_id)
    previous = conversion.previous_manifest(storage)
    assert not isinstance(previous, SnapshotManifest)
    choice = conversion.columns_to_read(previous)
    statuses = zip(files.paths, files.statuses(), strict=True)
    source_files = [SourceFile(path.name, status.size) for path, status in statuses]
    memory_needed = table_memory_needed(conversion, choice)
    with memory.reserve_extra(memory_needed, f"Ingesting {conversion.label}"):
        source, kept = read_tables(product, files, choice), list[str]()
        if previous and conversion.can_extend and product in PRODUCTS_BY_COLUMN:
            manifest = _extend_tables(storage, prefix, source, previous)
        else:
            whole, kept = _keep_stored_parts(conversion, previous, source, storage)
            outputs = conversion.timeline.number_scale_factors(whole.scale_factors, product, files)
            try:
                manifest = write_packed_tables(storage, prefix, whole, source_files, outputs)
            except DamagedLakeError as error:  # Only the kept parts are read from the lake.
                raise _loss_error(conversion, kept, "whose stored copy is damaged") from error
    conversion.check_unchanged()
    stored = summarise_tables(
        manifest, product, conversion.snapshot, folder_id, conversion.signature
    )
    stored = with_content_id(stored, conversion, previous, manifest)
    action = _describe_change(product, previous, manifest) if conversion.previous else "ingested"
    conflicts = cosmology_conflict_notes(conversion.run, files.paths[0], source.header.cosmology)
    if kept and action == "replaced":
        source.notes.append(
            f"{conversion.label} keeps its {listing(kept)}, which the source lacks."
        )
    written = [size for key, size in manifest.shard_sizes.items() if key.startswith(prefix)]
    files_written = 1 + len(written) + sum(key.startswith(prefix) for key in manifest.zarr_metadata)
    bytes_read = _bytes_read(conversion, source)
    traffic = Traffic(len(source_files), bytes_read, files_written, sum(written))
    return ConversionResult(stored, action, traffic, source.notes + conflicts)


def _bytes_read(conversion: Conversion, source: TableSet) -> int:
    """Return the size of the source's files or, if only some fields were read, of those."""
    size = conversion.files.size()
    if column_names(source.tables) == column_names(source.source_fields):
        return size
    fields = (field for table in source.tables.values() for field in table.values())
    return min(size, sum(math.prod(field.shape) * field.dtype.itemsize for field in fields))


def _extend_tables(
    storage: Storage, prefix: str, source: TableSet, previous: TableManifest
) -> TableManifest:
    """Add a source's new fields to stored tables, and write and return the manifest of both.

    The stored fields stay in their data folders, unless the tables are now complete. They are then
    copied, so that `gc` need not read the manifests of the many complete products.
    """
    new_fields = {
        name: {
            f: values for f, values in source.tables.get(name, {}).items() if table.is_left_out(f)
        }
        for name, table in previous.tables.items()
    }
    attributes = previous.attributes | source.attributes
    source = replace(source, header=previous.header, tables=new_fields, attributes=attributes)
    if previous.columns | column_names(new_fields) == column_names(previous.source_fields):
        whole = _with_stored_fields(storage, source, previous)
        return write_packed_tables(storage, prefix, whole, previous.sources, previous.outputs)
    added, digests = _write_arrays(storage, prefix, source)
    tables = {name: table.extended_by(added[name]) for name, table in previous.tables.items()}
    in_use = set(map(data_folder_of, previous.shard_sizes))
    digests |= {k: v for k, v in previous.zarr_metadata.items() if data_folder_of(k) in in_use}
    manifest = msgspec.structs.replace(
        previous,
        tables=tables,
        packed_attributes=msgspec.msgpack.encode(attributes),
        zarr_metadata=digests,
    )
    write_manifest(storage, prefix, manifest)
    return manifest


def _with_stored_fields(storage: Storage, source: TableSet, previous: TableManifest) -> TableSet:
    """Return all the fields of some tables: those of `source`, and the rest from the lake."""
    tables = {
        name: {
            field: stored_field(storage, table, field)
            if field in table.fields
            else source.tables[name][field]
            for field in table.source_fields
        }
        for name, table in previous.tables.items()
    }
    heights = {name: table.chunk_rows for name, table in previous.tables.items() if table.fields}
    return replace(source, tables=tables, chunk_rows=heights | source.chunk_rows, outlines={})


def count_files(manifest: TableManifest) -> int:
    """Return the number of files in a data folder of packed tables, the manifest included."""
    return 1 + len(manifest.zarr_metadata) + len(manifest.shard_sizes)


def _keep_stored_parts(
    conversion: Conversion, previous: TableManifest | None, source: TableSet, storage: Storage
) -> tuple[TableSet, list[str]]:
    """Return the source's tables with the stored parts whose files it lacks, and those parts.

    Raises `SourceError` if something stored would be lost: the parts have another time, cosmology
    or resolution than the source, or plain trees would replace extended ones.
    """
    stored, product = conversion.previous, conversion.product
    if stored is None or stored.dropped:
        return source, []
    if previous and product in PRODUCTS_IN_PARTS:
        lost = sorted(missing_parts(product, previous, source))
        if lost and headers_agree(product, previous.header, source.header):
            return with_missing_parts(product, previous, source, storage), lost
    else:
        row_counts = zip(STORED_PRODUCTS[product].tables, stored.rows, strict=False)
        lost = [name for name, rows in row_counts if rows != NO_TABLE and name not in source.tables]
    if lost:
        raise _loss_error(conversion, lost, "which cannot be joined with it")
    return source, []


def _loss_error(conversion: Conversion, lost: list[str], reason: str) -> SourceError:
    """Return the error for stored tables or fields that a conversion cannot keep, for a reason."""
    command = drop_command(conversion.run, conversion.snapshot, conversion.product)
    return SourceError(
        f"The lake keeps its {conversion.label}: {conversion.files.paths[0].name} would replace it "
        f"without {listing(lost)}, {reason}. Put the files of those back, or move the rest away "
        f"too. To give them up, run {command} and ingest again."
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
    tables, digests = _write_arrays(storage, prefix, source)
    tables |= {name: tables[name].as_part_of(*outline) for name, outline in source.outlines.items()}
    packed_attributes = msgspec.msgpack.encode(source.attributes)
    manifest = TableManifest(source.header, outputs, tables, packed_attributes, files, digests)
    write_manifest(storage, prefix, manifest)
    return manifest


def _write_arrays(
    storage: Storage, prefix: str, source: TableSet
) -> tuple[dict[str, PackedTable], dict[str, str]]:
    """Write a source's fields as a Zarr group. Return its tables, and its metadata's checksums."""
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
    return tables, write_zarr_metadata(storage, nodes)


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
        complete=manifest.is_complete,
        a=header.a,
        box_size=header.size,
        bytes=sum(manifest.shard_sizes.values()),
        wind=0,
        rows=tuple(rows),
    )


def _describe_change(product: str, old: TableManifest | None, new: TableManifest) -> Action:
    """Return whether a stored product was left "unchanged", "extended", or "replaced"."""
    if old is None:
        return "replaced"
    before, after = _fingerprints(old), _fingerprints(new)
    if (old.header, old.attributes, before) == (new.header, new.attributes, after):
        return "unchanged"
    can_grow = product in PRODUCTS_IN_PARTS or not old.is_complete
    has_more = can_grow and before < after
    return "extended" if has_more and headers_agree(product, old.header, new.header) else "replaced"


def _fingerprints(manifest: TableManifest) -> set[tuple[str, str, str]]:
    """Return the table, name and fingerprint of each field, which compression does not affect."""
    return {
        (table_name, name, field.fingerprint)
        for table_name, table in manifest.tables.items()
        for name, field in table.fields.items()
    }
