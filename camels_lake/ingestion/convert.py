"""Converting one unit into a new attempt, which only a commit makes visible."""

import secrets
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from camels_lake.errors import DamagedLakeError, StorageError, listing
from camels_lake.ingestion.compare import differences
from camels_lake.ingestion.labels import check_same_run
from camels_lake.ingestion.plan import Job
from camels_lake.ingestion.reorder import columns_at_once, memory_needed
from camels_lake.ingestion.report import Action, Converted
from camels_lake.ingestion.sheets import convert_sheets
from camels_lake.ingestion.tables import array_nodes, map_blocks, write_table
from camels_lake.kernels.cells import cell_shape
from camels_lake.resources import memory
from camels_lake.schema.fields import PARTICLE_TYPES, QUANTITIES, unit_conflict
from camels_lake.schema.products import SNAPSHOT
from camels_lake.sources.arrival import noting_arrival
from camels_lake.sources.snapshot import SourceSnapshot, read_snapshot
from camels_lake.store.groups import group, write_nodes
from camels_lake.store.manifest import (
    Manifest,
    SourceFile,
    Table,
    read_manifest,
    write_manifest,
)
from camels_lake.store.storage import Storage
from camels_lake.store.units import Unit, unit_prefix


def convert(job: Job, storage: Storage, scratch: Path) -> Converted:
    """Write whatever the lake lacks of the job's unit. A failure leaves nothing behind."""
    attempt = secrets.token_hex(6)
    prefix = unit_prefix(job.run, job.snapshot, attempt, job.product)
    try:
        with (
            noting_arrival(job.files),
            job.files.on_disk(scratch) as files,
            storage.durable() as writer,
        ):
            if job.product != SNAPSHOT:
                done = convert_sheets(replace(job, files=files), writer, attempt)
            else:
                done = _convert(replace(job, files=files), writer, attempt, prefix, scratch)
        here, there = (str(each.paths[0].parent) for each in (files, job.files))
        return replace(done, notes=[note.replace(here, there) for note in done.notes])
    except BaseException:
        with suppress(StorageError):
            storage.delete(prefix)
        raise


def _convert(job: Job, storage: Storage, attempt: str, prefix: str, scratch: Path) -> Converted:
    previous, fields = _previous(job, storage)
    source = read_snapshot(job.files, fields)
    check_same_run(job.run, job.files.paths[0], source.header.cosmology)
    needed = max(memory_needed(table) * columns_at_once(table) for table in source.tables.values())
    with memory.reserve(needed, f"Ingesting {job.label}"):
        if job.previous is None:
            action: Action = "ingested"
        elif previous and (
            job.previous.signature == job.signature or _same(storage, previous, source, scratch)
        ):
            action = "extended"
        else:
            action, previous = "replaced", None
        tables = _write_tables(storage, prefix, source, previous, scratch)
    job.check_unchanged()
    sizes = (status.st_size for status in job.files.status())
    files = zip(job.files.paths, sizes, source.piece_rows, strict=True)
    manifest = Manifest(
        source.header,
        source.attributes,
        tables,
        [SourceFile(path.name, size, list(rows)) for path, size, rows in files],
        (previous.zarr_metadata if previous else {})
        | _write_groups(storage, prefix, source, tables),
    )
    write_manifest(storage, prefix, manifest)
    shards = [size for c in manifest.arrays if c.path.startswith(prefix) for size in c.shard_sizes]
    read = sum(
        column.stored_bytes
        for kind, table in source.tables.items()
        for name, column in table.columns.items()
        if tables[kind].columns[name].path.startswith(prefix)
    )
    metadata = 1 + sum(path.startswith(prefix) for path in manifest.zarr_metadata)
    traffic = len(job.files.paths), read, len(shards) + metadata, sum(shards)
    unit = _summary(job, attempt, storage, manifest)
    return Converted(
        unit, "unchanged" if previous and not shards else action, traffic, _notes(source)
    )


def _previous(job: Job, storage: Storage) -> tuple[Manifest | None, set[str] | None]:
    """The manifest to build on, and the fields to have: what was ingested stays ingested."""
    fields = None if job.fields is None else set(job.fields)
    if job.previous is None:
        return None, fields
    try:
        manifest = read_manifest(storage, unit_prefix(job.run, job.snapshot, job.previous.attempt))
    except DamagedLakeError:
        return None, None
    kept = None if fields is None or job.previous.complete else fields | manifest.fields
    return None if job.redo or job.previous.dropped else manifest, kept


def _same(storage: Storage, previous: Manifest, source: SourceSnapshot, scratch: Path) -> bool:
    """Whether files with new times still hold the stored values, as after a copy."""
    try:
        return not any(differences(storage, previous, source, scratch))
    except DamagedLakeError:
        return False


def _write_tables(
    storage: Storage, prefix: str, source: SourceSnapshot, previous: Manifest | None, scratch: Path
) -> dict[str, Table]:
    # One grid for all types, so that a slab of any of them covers the same x.
    placed = (table.rows for table in source.tables.values() if "Coordinates" in table.fields)
    shape = cell_shape(max(placed, default=1))
    return {
        kind: write_table(
            storage,
            f"{prefix}/{kind}",
            source.tables[kind],
            previous.tables[kind] if previous else None,
            source.header,
            shape,
            scratch,
        )
        for kind in sorted(source.tables)
    }


def _write_groups(
    storage: Storage, prefix: str, source: SourceSnapshot, tables: dict[str, Table]
) -> dict[str, str]:
    attrs = {
        name: {key: item.json for key, item in attributes.items()}
        for name, attributes in source.attributes.items()
    }
    nodes, groups = {}, {}
    for kind, table in tables.items():
        if arrays := array_nodes(table, source.header, f"{prefix}/{kind}"):
            groups[kind] = nodes[f"{prefix}/{kind}"] = group(arrays, attrs.get(kind, {}))
            nodes |= {f"{prefix}/{kind}/{name}": node for name, node in arrays.items()}
    if groups:
        nodes[prefix] = group(groups, {name: found for name, found in attrs.items() if found})
    return write_nodes(storage, nodes)


def _moments(values: np.ndarray) -> tuple[float, float]:
    """The sum of the values, and that of their squares."""
    values = values.astype(np.float64).ravel()
    return values.sum(), np.square(values, out=values).sum()


def _summary(job: Job, attempt: str, storage: Storage, manifest: Manifest) -> Unit:
    header, tables = manifest.header, manifest.tables
    moments = np.zeros((2, len(PARTICLE_TYPES)))
    for kind, table in tables.items():
        index = PARTICLE_TYPES.index(kind)
        if table.cells is None:
            continue  # tracers may be given a mass, but are not matter
        if "Masses" in table.columns:
            for sums in map_blocks(_moments, storage, table.columns["Masses"]):
                moments[:, index] += sums
        elif "Masses" not in table.source_fields:
            moments[:, index] = table.rows * header.mass_table[index] ** np.array([1, 2])
    scale = QUANTITIES["mass"].scale("comoving", header.frame)
    mass, squared_mass = np.nan_to_num(moments * [[scale], [scale**2]], posinf=0, neginf=0).tolist()
    return Unit(
        snapshot=job.snapshot,
        attempt=attempt,
        signature=job.signature,
        complete=all(set(table.fields) == set(table.source_fields) for table in tables.values()),
        a=header.frame.a,
        box_size=header.size,
        bytes=sum(sum(column.shard_sizes) for column in manifest.arrays),
        wind=sum(sum(table.wind_rows) for table in tables.values()),
        rows=header.rows,
        mass=tuple(mass),
        squared_mass=tuple(squared_mass),
        transient=job.transient and not (job.previous and job.previous.is_kept),
    )


def _notes(source: SourceSnapshot) -> list[str]:
    notes = [
        f"{column.name}: {conflict}."
        for table in source.tables.values()
        for name, column in table.columns.items()
        if (conflict := unit_conflict(name, column.attributes))
    ]
    if others := sorted(source.other_datasets):
        notes.append(f"Datasets that belong to no particle type were left out: {listing(others)}.")
    return notes
