"""Converting one product into a new data folder, and the steps particular to snapshots."""

import secrets
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from camels_lake.box.particles.cell_grid import grid_shape, new_grid_shape
from camels_lake.errors import DamagedLakeError, StorageError, listing
from camels_lake.ingestion.conversion.content_ids import with_content_id
from camels_lake.ingestion.conversion.packed_tables import convert_packed_tables
from camels_lake.ingestion.conversion.particle_tables import (
    array_nodes,
    map_blocks,
    write_particle_table,
)
from camels_lake.ingestion.conversion.transient_columns import adopt_columns, marked_as_transient
from camels_lake.ingestion.conversion.whole_box_checks import (
    check_particles_fill_box,
    check_total_mass,
)
from camels_lake.ingestion.planning.plan import Conversion, ConversionResult
from camels_lake.ingestion.planning.run_parameters import check_same_cosmology
from camels_lake.runtime.memory import memory
from camels_lake.runtime.threads import may_block_pool
from camels_lake.runtime.transfers import counting_disk_reads, disk_reads
from camels_lake.schema.column_choice import ColumnChoice, column_names
from camels_lake.schema.fields import PARTICLE_TYPES, QUANTITIES, SPECIES, unit_conflict
from camels_lake.schema.products import SNAPSHOT
from camels_lake.schema.zooms import COARSE, FINE, ZOOM_VOLUME
from camels_lake.sources.files import FileSet
from camels_lake.sources.partial_downloads import flag_if_still_arriving
from camels_lake.sources.products.snapshot import SourceSnapshot, read_snapshot
from camels_lake.sources.readers import fetch_files
from camels_lake.sources.reorder import columns_at_once, reorder_memory_needed
from camels_lake.sources.web.datasets import bytes_fetched
from camels_lake.store.arrays.zarr_groups import group_metadata, write_zarr_metadata
from camels_lake.store.freed_columns import remembering, with_columns_freed, without_freed_columns
from camels_lake.store.manifest import (
    ParticleTable,
    SnapshotManifest,
    SourceFile,
    write_manifest,
)
from camels_lake.store.storage import Storage
from camels_lake.store.stored_products import UNCOUNTED, StoredProduct
from camels_lake.upkeep.compare import snapshot_differences
from camels_lake.upkeep.report import NO_TRAFFIC, Action, Traffic


def convert(conversion: Conversion, storage: Storage, scratch: Path) -> ConversionResult:
    """Write one product of one run into a new data folder, and return what there is to commit.

    Remote files are first downloaded into `scratch`. Of the `PRODUCTS_BY_COLUMN`, only the chosen
    fields that the lake lacks are read. Nothing is committed here, and a failure deletes the folder
    again.
    """
    folder_id = secrets.token_hex(6)
    prefix = conversion.data_folder(folder_id)
    try:
        if adopted := _adopt_snapshot(conversion, storage, folder_id):
            return adopted
        with (
            may_block_pool(),  # on another thread's turn to download
            flag_if_still_arriving(conversion.files),
            _fetch_source(conversion, storage, scratch) as files,
            storage.durable() as writer,
            counting_disk_reads(not conversion.files.filesystem.is_remote),
        ):
            local = replace(conversion, files=files)
            if conversion.product == SNAPSHOT:
                result = _convert_snapshot(local, writer, folder_id, scratch)
            else:
                result = convert_packed_tables(local, writer, folder_id)
                disk_reads().count(result.traffic.bytes_read)
        if conversion.files.is_downloaded:
            traffic = result.traffic._replace(bytes_read=bytes_fetched(conversion.files, files))
            result = replace(result, traffic=traffic)
        # Notes must name the source's files, and not the copies that were downloaded.
        local_folder = str(files.paths[0].parent)
        source_folder = str(conversion.files.paths[0].parent)
        notes = [note.replace(local_folder, source_folder) for note in result.notes]
        return replace(result, notes=notes)
    except BaseException:
        with suppress(StorageError):
            storage.delete(prefix)
        raise


def _fetch_source(
    conversion: Conversion, storage: Storage, scratch: Path
) -> AbstractContextManager[FileSet]:
    """Return a context that yields the source's files, with the columns to read fetched."""
    if not conversion.files.is_downloaded:
        choice = conversion.choice
    elif conversion.product == SNAPSHOT:
        _, choice = _known_and_choice(conversion, storage)
    else:
        choice = conversion.columns_to_read(conversion.previous_manifest(storage))
    return fetch_files(conversion.product, conversion.files, choice, scratch)


def _adopt_snapshot(
    conversion: Conversion, storage: Storage, folder_id: str
) -> ConversionResult | None:
    """Make particles that were fetched on demand permanent, without opening their source.

    Returns None if the conversion has more to do than that.
    """
    if not conversion.adopts(conversion.previous):
        return None
    prefix, (known, choice) = (
        conversion.data_folder(folder_id),
        _known_and_choice(conversion, storage),
    )
    if not (known and conversion.only_adopts(known)):
        return None
    with storage.durable() as writer:
        manifest = _write_zarr_groups(writer, prefix, adopt_columns(writer, prefix, known, choice))
        stored = _summarise_snapshot(conversion, folder_id, writer, manifest)
        stored = with_content_id(stored, conversion, known, manifest)
        write_manifest(writer, prefix, manifest)
    return ConversionResult(stored, "unchanged", NO_TRAFFIC, [])


def _convert_snapshot(
    conversion: Conversion, storage: Storage, folder_id: str, scratch: Path
) -> ConversionResult:
    """Write a snapshot's particles and manifest into a data folder, and return what to commit.

    If the lake stores the same snapshot with fewer fields, the new manifest reuses those columns.
    The action is then "extended", or "unchanged" if there was nothing to add. A stored snapshot
    that differs from the source is "replaced". Raises `SourceError` if the cosmology is not the
    run's, the particles are impossible, or the files change while they are read.
    """
    prefix = conversion.data_folder(folder_id)
    known, choice = _known_and_choice(conversion, storage)
    if known and not (conversion.is_on_demand or _stays_transient(conversion)):
        known = adopt_columns(storage, prefix, known, choice)
    is_reusable = conversion.previous and not (conversion.previous.dropped or conversion.redo)
    previous = without_freed_columns(known) if known and is_reusable else None
    source = read_snapshot(conversion.files, choice)
    if evidence := _unread_zoom_evidence(conversion, source, choice):
        source = read_snapshot(conversion.files, choice.adding(evidence))
    check_same_cosmology(conversion.run, conversion.files.paths[0], source.header.cosmology)
    to_write = (table for table in source.tables.values() if table.columns)
    memory_needed = (reorder_memory_needed(table) * columns_at_once(table) for table in to_write)
    with memory.reserve_extra(max(memory_needed, default=0), f"Ingesting {conversion.label}"):
        if conversion.previous is None:
            action: Action = "ingested"
        elif previous and (
            conversion.previous.signature == conversion.signature
            or _matches_source(storage, previous, source, scratch)
        ):
            action = "extended"
        else:
            action, previous = "replaced", None
        tables = _write_tables(storage, prefix, source, previous, scratch)
    # If a snapshot that somebody ingested is written anew, its data folder must never be freed.
    if conversion.is_on_demand and (previous or _stays_transient(conversion)):
        tables = {name: marked_as_transient(table, prefix) for name, table in tables.items()}
    conversion.check_unchanged()
    pieces = zip(
        conversion.files.paths, conversion.files.statuses(), source.piece_rows, strict=True
    )
    files = [SourceFile(path.name, status.size, list(rows)) for path, status, rows in pieces]
    zarr_metadata = previous.zarr_metadata if previous else {}
    manifest = SnapshotManifest(source.header, source.attributes, tables, files, zarr_metadata)
    manifest = _write_zarr_groups(storage, prefix, manifest)
    check_particles_fill_box(conversion.files.paths[0], storage, manifest)
    if known and conversion.previous and conversion.previous.signature == conversion.signature:
        manifest = remembering(manifest, known)
    stored = _summarise_snapshot(conversion, folder_id, storage, manifest)
    stored = with_content_id(stored, conversion, known, manifest)
    check_total_mass(conversion.files.paths[0], source.header, sum(stored.mass))
    write_manifest(storage, prefix, manifest)
    traffic = _snapshot_traffic(source, manifest, prefix, files_read=len(files))
    if previous and not traffic.bytes_written:
        action = "unchanged"
    return ConversionResult(stored, action, traffic, _source_notes(source))


def _snapshot_traffic(
    source: SourceSnapshot, manifest: SnapshotManifest, prefix: str, files_read: int
) -> Traffic:
    """Return what was read and written for the columns of a snapshot that lie under `prefix`."""
    bytes_read = sum(
        column.stored_bytes
        for particle_type, table in source.tables.items()
        for name, column in table.columns.items()
        if manifest.tables[particle_type].columns[name].path.startswith(prefix)
    )
    new_arrays = [array for array in manifest.arrays if array.path.startswith(prefix)]
    shard_sizes = [size for array in new_arrays for size in array.shard_sizes]
    metadata_files = 1 + sum(path.startswith(prefix) for path in manifest.zarr_metadata)
    return Traffic(files_read, bytes_read, len(shard_sizes) + metadata_files, sum(shard_sizes))


def _stays_transient(conversion: Conversion) -> bool:
    """Return whether a size limit may drop the whole snapshot that a conversion leaves."""
    stored = conversion.previous
    if stored and conversion.redo:
        return stored.transient
    return conversion.transient and not (stored and stored.is_kept)


def _known_and_choice(
    conversion: Conversion, storage: Storage
) -> tuple[SnapshotManifest | None, ColumnChoice]:
    """Return the stored manifest, unless there is none or it is damaged, and the columns to read.

    If the snapshot was dropped or is to be redone, all the manifest's columns count as freed.
    """
    stored, manifest = conversion.previous, conversion.previous_manifest(storage)
    choice = conversion.columns_to_read(manifest)
    if not (stored and isinstance(manifest, SnapshotManifest)):
        return None, choice
    if conversion.columns is None:  # A changed source may have gained a type, such as stars.
        new_types = set(PARTICLE_TYPES) - manifest.tables.keys()
        choice = choice.adding(column_names(dict.fromkeys(new_types, manifest.fields)))
    if conversion.redo or stored.dropped:
        manifest = with_columns_freed(manifest, only_transient=False)
    return manifest, choice


def _unread_zoom_evidence(
    conversion: Conversion, source: SourceSnapshot, choice: ColumnChoice
) -> set[str]:
    """Return the columns of masses that a choice by column lacks to tell whether this is a zoom.

    Type 2 is a zoom's coarse matter unless it is lighter than type 1, as neutrinos are.
    """
    types = [PARTICLE_TYPES[FINE], PARTICLE_TYPES[COARSE]]
    is_in_doubt = conversion.run.volume != ZOOM_VOLUME and set(types) <= source.tables.keys()
    if conversion.columns is None or not is_in_doubt:
        return set()
    return {
        f"{name}/{masses}"
        for name in types
        for masses in source.code.fields_serving(["Masses"], source.tables[name].fields)
        if masses not in source.tables[name].columns
    } - choice.stored


def _matches_source(
    storage: Storage, previous: SnapshotManifest, source: SourceSnapshot, scratch: Path
) -> bool:
    """Return whether a stored snapshot equals its source, as when files were merely copied anew."""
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
    """Write the table of each particle type, and return the tables' descriptions by type.

    If a `previous` manifest is given, its columns are reused, and only the missing ones are
    written.
    """
    disk_reads().expect(
        sum(
            column.stored_bytes
            for particle_type, table in source.tables.items()
            for name, column in table.columns.items()
            if not (previous and name in previous.tables[particle_type].columns)
        )
    )
    with_positions = [name for name, t in source.tables.items() if "Coordinates" in t.fields]
    shape = grid_shape(previous) if previous else None
    shape = shape or new_grid_shape(source.header, with_positions)
    return {
        particle_type: write_particle_table(
            storage,
            f"{prefix}/{particle_type}",
            source.tables[particle_type],
            previous.tables[particle_type] if previous else None,
            source.header,
            shape,
            scratch,
        )
        for particle_type in sorted(source.tables)
    }


def _write_zarr_groups(
    storage: Storage, prefix: str, manifest: SnapshotManifest
) -> SnapshotManifest:
    """Write the `zarr.json` of each new array and group, and add their checksums to a manifest."""
    attrs = {
        name: {key: item.json for key, item in attributes.items()}
        for name, attributes in manifest.attributes.items()
    }
    nodes, groups = {}, {}
    for particle_type, table in manifest.tables.items():
        folder = f"{prefix}/{particle_type}"
        if arrays := array_nodes(table, manifest.header, manifest.code, folder):
            nodes[folder] = group_metadata(arrays, attrs.get(particle_type, {}))
            groups[particle_type] = nodes[folder]
            nodes |= {f"{folder}/{name}": node for name, node in arrays.items()}
    if groups:
        nodes[prefix] = group_metadata(
            groups, {name: values for name, values in attrs.items() if values}
        )
    checksums = manifest.zarr_metadata | write_zarr_metadata(storage, nodes)
    return msgspec.structs.replace(manifest, zarr_metadata=checksums)


def _moments(values: np.ndarray) -> tuple[float, float]:
    """Return the sum of the values and the sum of their squares, in double precision."""
    values = values.astype(np.float64).ravel()
    return values.sum(), np.square(values, out=values).sum()


def _summarise_snapshot(
    conversion: Conversion, folder_id: str, storage: Storage, manifest: SnapshotManifest
) -> StoredProduct:
    """Return the commit log's record of a converted snapshot, reading its masses to sum them.

    The record has each particle type's total mass and sum of squared masses, with masses in Msun/h.
    """
    header, tables = manifest.header, manifest.tables
    moments, freed_types = np.zeros((2, len(PARTICLE_TYPES))), []
    for particle_type, table in tables.items():
        index = PARTICLE_TYPES.index(particle_type)
        if not table.has_positions:
            continue  # tracers may be given a mass, but are not matter
        masses = manifest.code.stored_name("Masses", table.source_fields)
        if masses in table.freed:
            freed_types.append(index)
        elif masses in table.columns:
            for sums in map_blocks(_moments, storage, table.columns[masses]):
                moments[:, index] += sums
        elif masses not in table.source_fields:
            moments[:, index] = table.rows * header.mass_table[index] ** np.array([1, 2])
    scale = QUANTITIES["mass"].scale("comoving", header.frame)
    mass, squared_mass = np.nan_to_num(moments * [[scale], [scale**2]], posinf=0, neginf=0).tolist()
    for index in freed_types:
        assert conversion.previous is not None
        mass[index] = conversion.previous.mass[index]
        squared_mass[index] = conversion.previous.squared_mass[index]
    stars = tables.get(SPECIES["wind"])
    winds = sum(stars.wind_rows) if stars else 0
    transient = _stays_transient(conversion)
    added = () if transient else manifest.transient_arrays.values()
    return StoredProduct(
        snapshot=conversion.snapshot,
        folder_id=folder_id,
        signature=conversion.signature,
        complete=manifest.columns == column_names({n: t.source_fields for n, t in tables.items()}),
        a=header.frame.a,
        box_size=header.size,
        bytes=sum(sum(column.shard_sizes) for column in manifest.arrays),
        wind=UNCOUNTED if stars and stars.has_uncounted_winds else winds,
        rows=header.rows,
        mass=tuple(mass),
        squared_mass=tuple(squared_mass),
        transient=transient,
        added_bytes=sum(sum(column.shard_sizes) for column in added),
    )


def _source_notes(source: SourceSnapshot) -> list[str]:
    """Return notes on a snapshot's wrong unit attributes, and on what is absent or left out."""
    notes = [
        f"{column.name}: {conflict}."
        for table in source.tables.values()
        for name, column in table.columns.items()
        if (conflict := unit_conflict(name, column.attributes))
    ]
    if source.absent_tracers:
        notes.append("The header counts tracers that the files do not hold, so there are none.")
    if others := sorted(source.other_datasets):
        notes.append(f"Datasets that belong to no particle type were left out: {listing(others)}.")
    return notes
