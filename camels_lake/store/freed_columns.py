"""Snapshots of which some columns were freed, while their manifest still describes them.

Stored results are checked against those descriptions, so they stay valid when a box is fetched
again with other columns.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from camels_lake.schema.column_choice import ColumnChoice
from camels_lake.schema.fields import WIND_MARKER
from camels_lake.store.manifest import CELL_OFFSETS, SOURCE_ROW, ParticleTable, SnapshotManifest
from camels_lake.store.stored_products import StoredProduct, data_folder_of


def unreadable_columns(
    stored: StoredProduct, manifest: SnapshotManifest, wanted: Iterable[str]
) -> frozenset[str]:
    """Return the source's columns that must be fetched before the `wanted` ones can be read.

    Names are like "PartType0/Masses", and "PartType0/" wants a whole table. Those that the source
    lacks are ignored. The result includes the columns that come with any other of their type.
    """
    names = set(wanted)
    for particle_type, table in manifest.tables.items():
        if names & {f"{particle_type}/{SOURCE_ROW}", f"{particle_type}/{CELL_OFFSETS}"}:
            any_field = ["Coordinates"] if table.has_positions else table.fields
            names.update(f"{particle_type}/{n}" for n in (any_field or table.source_fields)[:1])
    choice = ColumnChoice(frozenset(names)).skipping(() if stored.dropped else manifest.columns)
    return manifest.chosen_columns(choice)


def with_columns_freed(manifest: SnapshotManifest, *, only_transient: bool) -> SnapshotManifest:
    """Return a manifest in which all arrays are freed, or only those fetched on demand."""
    tables = {
        name: replace(t, freed=sorted({*t.freed, *(t.transient if only_transient else t.arrays)}))
        for name, t in manifest.tables.items()
    }
    used = {data_folder_of(a.path) for t in tables.values() for a in t.stored_arrays.values()}
    metadata = {k: v for k, v in manifest.zarr_metadata.items() if data_folder_of(k) in used}
    return replace(manifest, tables=tables, zarr_metadata=metadata)


def without_freed_columns(manifest: SnapshotManifest) -> SnapshotManifest:
    """Return a manifest as it would be if the freed columns had never been ingested."""

    def stored_part(table: ParticleTable) -> ParticleTable:
        """Return one table without its freed arrays, and without what was derived from them."""
        freed = set(table.freed)
        return replace(
            table,
            columns={name: item for name, item in table.columns.items() if name not in freed},
            attributes={name: item for name, item in table.attributes.items() if name not in freed},
            cells=None if CELL_OFFSETS in freed else table.cells,
            wind_rows=[] if WIND_MARKER in freed else table.wind_rows,
            transient=[name for name in table.transient if name not in freed],
            freed=[],
        )

    return replace(manifest, tables={name: stored_part(t) for name, t in manifest.tables.items()})


def remembering(new: SnapshotManifest, old: SnapshotManifest) -> SnapshotManifest:
    """Return `new` with the columns that only `old` has, as freed. Both are of the same files.

    If anything that both describe differs, as after a change in how files are read, `new` is
    returned unchanged.
    """
    if (new.header, new.attributes, [*new.tables]) != (old.header, old.attributes, [*old.tables]):
        return new
    tables = {}
    for particle_type, table in new.tables.items():
        earlier = old.tables[particle_type]
        before, arrays = earlier.arrays, table.arrays
        if any(before[n].fingerprint != arrays[n].fingerprint for n in before.keys() & arrays):
            return new
        freed = sorted(before.keys() - arrays)
        columns = earlier.columns | table.columns  # whose order is part of a fingerprint
        if len(columns) > len(earlier.columns):
            columns = {name: columns[name] for name in sorted(columns, key=column_order)}
        tables[particle_type] = replace(
            table,
            columns=columns,
            attributes=earlier.attributes | table.attributes,
            cells=table.cells or earlier.cells,
            wind_rows=table.wind_rows or earlier.wind_rows,
            transient=sorted({*table.transient, *set(earlier.transient).intersection(freed)}),
            freed=freed,
        )
    return replace(new, tables=tables)


def column_order(name: str) -> tuple[bool, bool, str]:
    """Return a sort key that lists columns alike, in whichever order they were ingested."""
    return name != "Coordinates", name == SOURCE_ROW, name
