"""Converting any product but a snapshot: its tables become sheets."""

from collections.abc import Iterator
from contextlib import suppress

import msgspec
import numpy as np

from camels_lake.errors import DamagedLakeError, SourceError, listing
from camels_lake.ingestion.labels import cosmology_conflict
from camels_lake.ingestion.plan import Job
from camels_lake.ingestion.readers import READERS
from camels_lake.ingestion.report import Action, Converted, drop_command
from camels_lake.resources import memory
from camels_lake.schema.fields import PARTICLE_TYPES
from camels_lake.schema.products import STORED
from camels_lake.sources.tabular import Tabular
from camels_lake.store.groups import Node, group, write_nodes
from camels_lake.store.manifest import (
    SheetManifest,
    SourceFile,
    read_sheet_manifest,
    write_manifest,
)
from camels_lake.store.sheet_writer import write_sheet
from camels_lake.store.sheets import fingerprint_of
from camels_lake.store.storage import Storage
from camels_lake.store.units import NO_TABLE, Unit, unit_prefix

_MEMORY_PER_SOURCE_BYTE = 2


def memory_for(job: Job) -> int:
    return min(_MEMORY_PER_SOURCE_BYTE * job.files.unpacked_size(), memory.budget)


def convert_sheets(job: Job, storage: Storage, attempt: str) -> Converted:
    prefix = unit_prefix(job.run, job.snapshot, attempt, job.product)
    with memory.reserve(memory_for(job), f"Ingesting {job.label}"):
        source = READERS[job.product].read(job.files)
        _check_nothing_lost(job, source)
        outputs = job.timeline.place(source.scales, job.product, job.files)
        sizes = zip(job.files.paths, job.files.status(), strict=True)
        files = [SourceFile(path.name, status.st_size) for path, status in sizes]
        manifest = write_sheets(storage, prefix, source, files, outputs)
    job.check_unchanged()
    unit = unit_of(manifest, job.product, job.snapshot, attempt, job.signature)
    action: Action = "replaced" if job.previous else "ingested"
    if job.previous:
        earlier = unit_prefix(job.run, job.snapshot, job.previous.attempt, job.product)
        with suppress(DamagedLakeError):
            same = _contents(read_sheet_manifest(storage, earlier)) == _contents(manifest)
            action = "unchanged" if same else action
    written = 1 + len(manifest.zarr_metadata) + len(manifest.shard_sizes)
    conflict = cosmology_conflict(job.run, job.files.paths[0], source.header.cosmology)
    traffic = len(files), job.files.size(), written, unit.bytes
    return Converted(unit, action, traffic, source.notes + conflict)


def _check_nothing_lost(job: Job, source: Tabular) -> None:
    """A unit is replaced whole, but Rockstar's tables come in files that can be deleted singly."""
    if job.previous is None or job.previous.dropped:
        return
    held = zip(STORED[job.product].tables, job.previous.rows, strict=False)
    if lost := [table for table, rows in held if rows != NO_TABLE and table not in source.tables]:
        raise SourceError(
            f"The lake keeps its {job.label}: {job.files.paths[0].name} would replace it without "
            f"the tables {listing(lost)}. Put their files back, or move the rest away too. "
            f"To give those tables up, run {drop_command(job.run, job.snapshot, job.product)} "
            "and ingest again."
        )


def write_sheets(
    storage: Storage,
    prefix: str,
    source: Tabular,
    files: list[SourceFile],
    outputs: dict[int, float],
) -> SheetManifest:
    sheets = {
        name: write_sheet(storage, f"{prefix}/{name}", fields, source.chunk_rows.get(name))
        for name, fields in source.tables.items()
    }
    nodes: dict[str, Node] = {}
    for name, sheet in sheets.items():
        nodes |= sheet.zarr_nodes(f"{prefix}/{name}") if sheet.rows else {}
    attrs = {
        name: {key: item.json for key, item in attributes.items()}
        for name, attributes in source.attributes.items()
    }
    nodes[prefix] = group({n: nodes[f"{prefix}/{n}"] for n, s in sheets.items() if s.rows}, attrs)
    packed = msgspec.msgpack.encode(source.attributes)
    digests = write_nodes(storage, nodes)
    manifest = SheetManifest(source.header, outputs, sheets, packed, files, digests)
    write_manifest(storage, prefix, manifest)
    return manifest


def unit_of(
    manifest: SheetManifest, product: str, snapshot: int, attempt: str, signature: str
) -> Unit:
    sheets, header = manifest.sheets, manifest.header
    rows = [sheets[name].rows if name in sheets else NO_TABLE for name in STORED[product].tables]
    rows += [0] * (len(PARTICLE_TYPES) - len(rows))
    size = sum(manifest.shard_sizes.values())
    return Unit(snapshot, attempt, signature, True, header.a, header.size, size, 0, tuple(rows))


def _contents(manifest: SheetManifest) -> object:
    """Return what a unit holds, whatever the compression with which it was written."""
    tables = {
        table: {name: field.fingerprint for name, field in sheet.fields.items()}
        for table, sheet in manifest.sheets.items()
    }
    return manifest.header, manifest.attributes, tables


def sheet_differences(manifest: SheetManifest, source: Tabular) -> Iterator[str]:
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
                fingerprint_of(np.asarray(values))
                != manifest.sheets[table].fields[name].fingerprint
            ):
                yield f"{table}/{name} differs from the lake's"
