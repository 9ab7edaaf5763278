"""Marking a snapshot's columns as fetched on demand, and making such columns permanent.

A data folder is deleted whole, so it never holds both kinds of column that are in use.
"""

from msgspec.structs import replace

from camels_lake.schema.column_choice import ColumnChoice
from camels_lake.store.arrays.columns import copy_column
from camels_lake.store.manifest import CELL_OFFSETS, SOURCE_ROW, ParticleTable, SnapshotManifest
from camels_lake.store.storage import Storage
from camels_lake.store.stored_products import data_folder_of


def marked_as_transient(table: ParticleTable, prefix: str) -> ParticleTable:
    """Return a table in which the arrays in the data folder `prefix` are fetched on demand."""
    new = (name for name, array in table.arrays.items() if data_folder_of(array.path) == prefix)
    return replace(table, transient=sorted({*table.transient, *new}))


def adopt_columns(
    storage: Storage, prefix: str, manifest: SnapshotManifest, choice: ColumnChoice
) -> SnapshotManifest:
    """Return a manifest in which the chosen columns are permanent, as are all that were already.

    Those that share a data folder with columns that stay transient are copied to `prefix`.
    """
    chosen = manifest.chosen_columns(choice.skipping(()).adding(manifest.ingested_columns))
    tables = {}
    for particle_type, table in manifest.tables.items():
        adopted = {name for name in table.source_fields if f"{particle_type}/{name}" in chosen}
        if adopted:
            adopted |= {SOURCE_ROW, CELL_OFFSETS}
        tables[particle_type] = replace(table, transient=sorted(set(table.transient) - adopted))
    transient = replace(manifest, tables=tables).transient_arrays.values()
    folders = {data_folder_of(array.path) for array in transient}
    for particle_type, table in tables.items():
        copies = {
            name: copy_column(storage, array, storage, f"{prefix}/{particle_type}/{name}")
            for name, array in table.stored_arrays.items()
            if name not in table.transient and data_folder_of(array.path) in folders
        }
        if table.cells and CELL_OFFSETS in copies:
            table = replace(table, cells=replace(table.cells, offsets=copies.pop(CELL_OFFSETS)))
        tables[particle_type] = replace(table, columns=table.columns | copies)
    return replace(manifest, tables=tables)
