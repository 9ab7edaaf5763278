"""Converting any product other than a snapshot, whose tables are stored as packed tables."""

import msgspec

from camels_lake.errors import DamagedLakeError, SourceError, listing
from camels_lake.ingestion.conversion.stored_parts import (
    PRODUCTS_IN_PARTS,
    headers_agree,
    missing_parts,
    with_missing_parts,
)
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
    size = conversion.files.unpacked_size()
    if conversion.previous and conversion.product in PRODUCTS_IN_PARTS:
        size = max(size, conversion.previous.bytes)  # Stored parts may have to be copied.
    return min(_MEMORY_PER_SOURCE_BYTE * size, memory.budget)


def convert_packed_tables(
    conversion: Conversion, storage: Storage, folder_id: str
) -> ConversionResult:
    """Read a product's source files, write its tables and manifest, and return what to commit.

    Stored parts whose files the source lacks are copied into the new data folder. Raises
    `SourceError` if a stored table would be lost, or the files change while they are read.
    """
    product, files = conversion.product, conversion.files
    prefix = conversion.data_folder(folder_id)
    with memory.reserve(table_memory_needed(conversion), f"Ingesting {conversion.label}"):
        source = READERS[product].read(files)
        previous = _previous_manifest(conversion, storage)
        source, kept = _keep_stored_parts(conversion, previous, source, storage)
        outputs = conversion.timeline.number_scale_factors(source.scale_factors, product, files)
        statuses = zip(files.paths, files.statuses(), strict=True)
        source_files = [SourceFile(path.name, status.size) for path, status in statuses]
        try:
            manifest = write_packed_tables(storage, prefix, source, source_files, outputs)
        except DamagedLakeError as error:  # Only the kept parts are read from the lake.
            raise _loss_error(conversion, kept, "whose stored copy is damaged") from error
    conversion.check_unchanged()
    stored = summarise_tables(
        manifest, product, conversion.snapshot, folder_id, conversion.signature
    )
    action = _describe_change(product, previous, manifest) if conversion.previous else "ingested"
    conflicts = cosmology_conflict_notes(conversion.run, files.paths[0], source.header.cosmology)
    if kept and action == "replaced":
        source.notes.append(
            f"{conversion.label} keeps its {listing(kept)}, which the source lacks."
        )
    traffic = Traffic(len(source_files), files.size(), count_files(manifest), stored.bytes)
    return ConversionResult(stored, action, traffic, source.notes + conflicts)


def count_files(manifest: TableManifest) -> int:
    """Return the number of files in a data folder of packed tables, the manifest included."""
    return 1 + len(manifest.zarr_metadata) + len(manifest.shard_sizes)


def _previous_manifest(conversion: Conversion, storage: Storage) -> TableManifest | None:
    """Return the manifest of the stored product, or None if there is none or it is damaged."""
    if conversion.previous is None:
        return None
    try:
        return read_table_manifest(storage, conversion.data_folder(conversion.previous.folder_id))
    except DamagedLakeError:
        return None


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


def _describe_change(product: str, old: TableManifest | None, new: TableManifest) -> Action:
    """Return whether a stored product was left "unchanged", "extended" by parts, or "replaced"."""
    if old is None:
        return "replaced"
    before, after = _fingerprints(old), _fingerprints(new)
    if (old.header, old.attributes, before) == (new.header, new.attributes, after):
        return "unchanged"
    has_more = product in PRODUCTS_IN_PARTS and before < after
    return "extended" if has_more and headers_agree(product, old.header, new.header) else "replaced"


def _fingerprints(manifest: TableManifest) -> set[tuple[str, str, str]]:
    """Return the table, name and fingerprint of each field, which compression does not affect."""
    return {
        (table_name, name, field.fingerprint)
        for table_name, table in manifest.tables.items()
        for name, field in table.fields.items()
    }
