"""Converting one unit into a new attempt, which only a commit makes visible."""

import secrets
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from camels_lake.errors import DamagedLakeError, StorageError, listing
from camels_lake.ingestion.conversion.packed_tables import convert_packed_tables
from camels_lake.ingestion.conversion.particle_tables import (
    array_nodes,
    map_blocks,
    write_particle_table,
)
from camels_lake.ingestion.planning.plan import Conversion
from camels_lake.ingestion.planning.run_parameters import check_same_cosmology
from camels_lake.ingestion.reorder import columns_at_once, reorder_memory_needed
from camels_lake.kernels.spatial.cells import cell_grid_shape
from camels_lake.runtime.memory import memory
from camels_lake.schema.fields import PARTICLE_TYPES, QUANTITIES, unit_conflict
from camels_lake.schema.products import SNAPSHOT
from camels_lake.sources.partial_downloads import flag_if_still_arriving
from camels_lake.sources.products.snapshot import SourceSnapshot, read_snapshot
from camels_lake.store.arrays.zarr_groups import group_metadata, write_zarr_metadata
from camels_lake.store.manifest import (
    ParticleTable,
    SnapshotManifest,
    SourceFile,
    read_snapshot_manifest,
    write_manifest,
)
from camels_lake.store.storage import Storage
from camels_lake.store.stored_products import StoredProduct, data_folder_path
from camels_lake.upkeep.compare import snapshot_differences
from camels_lake.upkeep.report import Action, ConversionResult


def convert(job: Conversion, storage: Storage, scratch: Path) -> ConversionResult:
    """Write whatever the lake lacks of the job's unit. A failure leaves nothing behind."""
    attempt = secrets.token_hex(6)
    prefix = data_folder_path(job.run, job.snapshot, attempt, job.product)
    try:
        with (
            flag_if_still_arriving(job.files),
            job.files.on_disk(scratch) as files,
            storage.durable() as writer,
        ):
            if job.product != SNAPSHOT:
                done = convert_packed_tables(replace(job, files=files), writer, attempt)
            else:
                done = _convert_snapshot(
                    replace(job, files=files), writer, attempt, prefix, scratch
                )
        here, there = (str(each.paths[0].parent) for each in (files, job.files))
        return replace(done, notes=[note.replace(here, there) for note in done.notes])
    except BaseException:
        with suppress(StorageError):
            storage.delete(prefix)
        raise


def _convert_snapshot(
    job: Conversion, storage: Storage, attempt: str, prefix: str, scratch: Path
) -> ConversionResult:
    previous, fields = _previous_manifest_and_fields(job, storage)
    source = read_snapshot(job.files, fields)
    check_same_cosmology(job.run, job.files.paths[0], source.header.cosmology)
    needed = max(
        reorder_memory_needed(table) * columns_at_once(table) for table in source.tables.values()
    )
    with memory.reserve(needed, f"Ingesting {job.label}"):
        if job.previous is None:
            action: Action = "ingested"
        elif previous and (
            job.previous.signature == job.signature
            or _matches_source(storage, previous, source, scratch)
        ):
            action = "extended"
        else:
            action, previous = "replaced", None
        tables = _write_tables(storage, prefix, source, previous, scratch)
    job.check_unchanged()
    sizes = (status.st_size for status in job.files.stat_results())
    files = zip(job.files.paths, sizes, source.piece_rows, strict=True)
    manifest = SnapshotManifest(
        source.header,
        source.attributes,
        tables,
        [SourceFile(path.name, size, list(rows)) for path, size, rows in files],
        (previous.zarr_metadata if previous else {})
        | _write_zarr_groups(storage, prefix, source, tables),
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
    unit = _summarise_snapshot(job, attempt, storage, manifest)
    return ConversionResult(
        unit, "unchanged" if previous and not shards else action, traffic, _source_notes(source)
    )


def _previous_manifest_and_fields(
    job: Conversion, storage: Storage
) -> tuple[SnapshotManifest | None, set[str] | None]:
    """The manifest to build on, and the fields to have: what was ingested stays ingested."""
    fields = None if job.fields is None else set(job.fields)
    if job.previous is None:
        return None, fields
    try:
        manifest = read_snapshot_manifest(
            storage, data_folder_path(job.run, job.snapshot, job.previous.attempt)
        )
    except DamagedLakeError:
        return None, None
    kept = None if fields is None or job.previous.complete else fields | manifest.fields
    return None if job.redo or job.previous.dropped else manifest, kept


def _matches_source(
    storage: Storage, previous: SnapshotManifest, source: SourceSnapshot, scratch: Path
) -> bool:
    """Whether files with new times still hold the stored values, as after a copy."""
    try:
        return not any(snapshot_differences(storage, previous, source, scratch))
    except DamagedLakeError:
        return False


def _write_tables(
    storage: Storage,
    prefix: str,
    source: SourceSnapshot,
    previous: SnapshotManifest | None,
    scratch: Path,
) -> dict[str, ParticleTable]:
    # One grid for all types, so that a slab of any of them covers the same x.
    placed = (table.rows for table in source.tables.values() if "Coordinates" in table.fields)
    shape = cell_grid_shape(max(placed, default=1))
    return {
        kind: write_particle_table(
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


def _write_zarr_groups(
    storage: Storage, prefix: str, source: SourceSnapshot, tables: dict[str, ParticleTable]
) -> dict[str, str]:
    attrs = {
        name: {key: item.json for key, item in attributes.items()}
        for name, attributes in source.attributes.items()
    }
    nodes, groups = {}, {}
    for kind, table in tables.items():
        if arrays := array_nodes(table, source.header, f"{prefix}/{kind}"):
            groups[kind] = nodes[f"{prefix}/{kind}"] = group_metadata(arrays, attrs.get(kind, {}))
            nodes |= {f"{prefix}/{kind}/{name}": node for name, node in arrays.items()}
    if groups:
        nodes[prefix] = group_metadata(
            groups, {name: found for name, found in attrs.items() if found}
        )
    return write_zarr_metadata(storage, nodes)


def _moments(values: np.ndarray) -> tuple[float, float]:
    """The sum of the values, and that of their squares."""
    values = values.astype(np.float64).ravel()
    return values.sum(), np.square(values, out=values).sum()


def _summarise_snapshot(
    job: Conversion, attempt: str, storage: Storage, manifest: SnapshotManifest
) -> StoredProduct:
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
    return StoredProduct(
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


def _source_notes(source: SourceSnapshot) -> list[str]:
    notes = [
        f"{column.name}: {conflict}."
        for table in source.tables.values()
        for name, column in table.columns.items()
        if (conflict := unit_conflict(name, column.attributes))
    ]
    if others := sorted(source.other_datasets):
        notes.append(f"Datasets that belong to no particle type were left out: {listing(others)}.")
    return notes
