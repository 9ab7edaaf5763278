"""Converting any product but a snapshot: its tables become sheets."""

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


def table_memory_needed(job: Conversion) -> int:
    return min(_MEMORY_PER_SOURCE_BYTE * job.files.unpacked_size(), memory.budget)


def convert_packed_tables(job: Conversion, storage: Storage, attempt: str) -> ConversionResult:
    prefix = data_folder_path(job.run, job.snapshot, attempt, job.product)
    with memory.reserve(table_memory_needed(job), f"Ingesting {job.label}"):
        source = READERS[job.product].read(job.files)
        _check_no_table_lost(job, source)
        outputs = job.timeline.number_scale_factors(source.scale_factors, job.product, job.files)
        sizes = zip(job.files.paths, job.files.stat_results(), strict=True)
        files = [SourceFile(path.name, status.st_size) for path, status in sizes]
        manifest = write_packed_tables(storage, prefix, source, files, outputs)
    job.check_unchanged()
    unit = summarise_tables(manifest, job.product, job.snapshot, attempt, job.signature)
    action: Action = "replaced" if job.previous else "ingested"
    if job.previous:
        earlier = data_folder_path(job.run, job.snapshot, job.previous.attempt, job.product)
        with suppress(DamagedLakeError):
            same = _contents(read_table_manifest(storage, earlier)) == _contents(manifest)
            action = "unchanged" if same else action
    written = 1 + len(manifest.zarr_metadata) + len(manifest.shard_sizes)
    conflict = cosmology_conflict_notes(job.run, job.files.paths[0], source.header.cosmology)
    traffic = len(files), job.files.size(), written, unit.bytes
    return ConversionResult(unit, action, traffic, source.notes + conflict)


def _check_no_table_lost(job: Conversion, source: TableSet) -> None:
    """A unit is replaced whole, but Rockstar's tables come in files that can be deleted singly."""
    if job.previous is None or job.previous.dropped:
        return
    held = zip(STORED_PRODUCTS[job.product].tables, job.previous.rows, strict=False)
    if lost := [table for table, rows in held if rows != NO_TABLE and table not in source.tables]:
        raise SourceError(
            f"The lake keeps its {job.label}: {job.files.paths[0].name} would replace it without "
            f"the tables {listing(lost)}. Put their files back, or move the rest away too. "
            f"To give those tables up, run {drop_command(job.run, job.snapshot, job.product)} "
            "and ingest again."
        )


def write_packed_tables(
    storage: Storage,
    prefix: str,
    source: TableSet,
    files: list[SourceFile],
    outputs: dict[int, float],
) -> TableManifest:
    sheets = {
        name: write_packed_table(storage, f"{prefix}/{name}", fields, source.chunk_rows.get(name))
        for name, fields in source.tables.items()
    }
    nodes: dict[str, ZarrNode] = {}
    for name, sheet in sheets.items():
        nodes |= sheet.zarr_nodes(f"{prefix}/{name}") if sheet.rows else {}
    attrs = {
        name: {key: item.json for key, item in attributes.items()}
        for name, attributes in source.attributes.items()
    }
    nodes[prefix] = group_metadata(
        {n: nodes[f"{prefix}/{n}"] for n, s in sheets.items() if s.rows}, attrs
    )
    packed = msgspec.msgpack.encode(source.attributes)
    digests = write_zarr_metadata(storage, nodes)
    manifest = TableManifest(source.header, outputs, sheets, packed, files, digests)
    write_manifest(storage, prefix, manifest)
    return manifest


def summarise_tables(
    manifest: TableManifest, product: str, snapshot: int, attempt: str, signature: str
) -> StoredProduct:
    sheets, header = manifest.sheets, manifest.header
    rows = [
        sheets[name].rows if name in sheets else NO_TABLE
        for name in STORED_PRODUCTS[product].tables
    ]
    rows += [0] * (len(PARTICLE_TYPES) - len(rows))
    size = sum(manifest.shard_sizes.values())
    return StoredProduct(
        snapshot, attempt, signature, True, header.a, header.size, size, 0, tuple(rows)
    )


def _contents(manifest: TableManifest) -> object:
    """Return what a unit holds, whatever the compression with which it was written."""
    tables = {
        table: {name: field.fingerprint for name, field in sheet.fields.items()}
        for table, sheet in manifest.sheets.items()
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
