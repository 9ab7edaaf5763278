"""Manifests, which say what one stored product contains, where, and which files it came from."""

from typing import TypeVar

import msgspec
import numpy as np

from camels_lake.errors import DamagedLakeError
from camels_lake.schema.codes import Code, recognise_code
from camels_lake.schema.column_choice import ColumnChoice, column_names
from camels_lake.schema.fields import WIND_MARKER
from camels_lake.schema.header import Attributes, Header, TableHeader, curved_cosmology
from camels_lake.schema.products import SNAPSHOT
from camels_lake.store.arrays.columns import ShardedColumn
from camels_lake.store.records import encode_record, read_record
from camels_lake.store.storage import Storage
from camels_lake.store.tables.packed_tables import PackedTable

SOURCE_ROW = "source_row"  # the column of each particle's row number in the source's files
CELL_OFFSETS = "cell_offsets"  # the array of each cell's first row

# Lazy arrays and `Box.blocks` hand out this many stored rows at a time.
BLOCK_ROWS = 1 << 20


class CellIndex(msgspec.Struct, frozen=True):
    """The spatial index of a particle table: the row at which each cell of a 3D grid starts.

    Rows are sorted by cell, with x varying slowest. A slab is all the cells with one x index.
    """

    shape: tuple[int, int, int]
    offsets: ShardedColumn
    slab_offsets: list[int]  # the first row of each slab, then the number of rows


class ParticleTable(msgspec.Struct, frozen=True, omit_defaults=True):
    """The columns of one particle type in a snapshot.

    A freed column keeps its description, so that the results computed from it stay valid.
    """

    rows: int
    source_fields: list[str]  # all fields of the source, whether or not they were ingested
    columns: dict[str, ShardedColumn]
    attributes: dict[str, Attributes]  # of the source's datasets
    cells: CellIndex | None  # None until positions are stored; without any, rows keep their order
    wind_rows: list[int]  # winds in each block of BLOCK_ROWS; empty until their marker is stored
    transient: list[str] = []  # the arrays that were fetched on demand, which a size limit may free
    freed: list[str] = []  # the arrays whose files are gone

    @property
    def has_positions(self) -> bool:
        """Whether the source has positions for these particles, which tracers lack."""
        return "Coordinates" in self.source_fields

    @property
    def has_uncounted_winds(self) -> bool:
        """Whether some of these stars may be winds, but the field that tells was not ingested."""
        return WIND_MARKER in self.source_fields and not self.wind_rows

    @property
    def fields(self) -> list[str]:
        """The names of the particle fields, stored or freed, without the source's row numbers."""
        return [name for name in self.columns if name != SOURCE_ROW]

    @property
    def arrays(self) -> dict[str, ShardedColumn]:
        """Every Zarr array of the table by name: its columns and its cell offsets."""
        return self.columns | ({CELL_OFFSETS: self.cells.offsets} if self.cells else {})

    @property
    def stored_arrays(self) -> dict[str, ShardedColumn]:
        """The Zarr arrays that have not been freed, by name."""
        return {name: array for name, array in self.arrays.items() if name not in self.freed}


class SourceFile(msgspec.Struct, frozen=True):
    """One file of the release that a stored product was converted from."""

    name: str
    size: int
    rows: list[int] = []  # of each particle type


class SnapshotManifest(msgspec.Struct, frozen=True):
    """The manifest of a snapshot: its header, and a table for each particle type."""

    header: Header
    attributes: dict[str, Attributes]  # of the source's groups: Header, Parameters, Config...
    tables: dict[str, ParticleTable]  # only the particle types that have rows
    sources: list[SourceFile]
    zarr_metadata: dict[str, str]  # path of each zarr.json -> its digest

    def __post_init__(self) -> None:
        """Add a curved universe's `OmegaLambda`, which format 1 kept only among the attributes."""
        code_group, _, code_name = self.code.header.get("OmegaLambda", "").partition("/")
        places = (code_group, code_name), ("Header", "OmegaLambda"), ("Parameters", "OmegaLambda")
        stated = (self.attributes.get(group, {}).get(name) for group, name in places)
        values = np.ravel(next((attribute.value for attribute in stated if attribute), []))
        if values.size and values.dtype.kind in "iuf":
            cosmology = self.header.cosmology
            cosmology |= curved_cosmology(cosmology["Omega0"], float(values[0]))

    @property
    def code(self) -> Code:
        """The simulation code that wrote the source, as its attributes and fields show."""
        return recognise_code(
            lambda group, name: name in self.attributes.get(group, ()),
            (name for table in self.tables.values() for name in table.source_fields),
        )

    @property
    def fields(self) -> set[str]:
        """The names of the fields that are stored for at least one particle type."""
        return {name for table in self.tables.values() for name in table.fields}

    @property
    def columns(self) -> frozenset[str]:
        """The names of the stored fields of each type, such as "PartType0/Masses"."""
        return self.known_columns - column_names({n: t.freed for n, t in self.tables.items()})

    @property
    def known_columns(self) -> frozenset[str]:
        """The names of the `columns`, and of those that were freed."""
        return column_names({name: table.fields for name, table in self.tables.items()})

    @property
    def ingested_columns(self) -> frozenset[str]:
        """The names of those `known_columns` that were not fetched on demand."""
        return self.known_columns - column_names({n: t.transient for n, t in self.tables.items()})

    @property
    def arrays(self) -> list[ShardedColumn]:
        """Every Zarr array of every particle table, apart from those that were freed."""
        return [array for table in self.tables.values() for array in table.stored_arrays.values()]

    @property
    def transient_arrays(self) -> dict[str, ShardedColumn]:
        """Those of `arrays` that were fetched on demand, by names such as "PartType0/Masses"."""
        return {
            f"{particle_type}/{name}": array
            for particle_type, table in self.tables.items()
            for name, array in table.stored_arrays.items()
            if name in table.transient
        }

    @property
    def shard_sizes(self) -> dict[str, int]:
        """The size in bytes of each shard file, by its key."""
        return {c.shard_key(n): size for c in self.arrays for n, size in enumerate(c.shard_sizes)}

    def chosen_columns(self, choice: ColumnChoice) -> frozenset[str]:
        """Return the names of the source's columns that a choice reads."""
        code = self.code
        return column_names(
            {
                name: choice.particle_fields_to_read(name, table.source_fields, code)
                for name, table in self.tables.items()
            }
        )


class TableContents(msgspec.Struct, frozen=True):
    """The part of a `TableManifest` that a query needs.

    A catalog query opens one for each of many boxes, so the seldom-used attributes stay encoded.
    """

    header: TableHeader
    outputs: dict[int, float]  # for a tree, the scale factor of each output at which it has rows
    tables: dict[str, PackedTable] = msgspec.field(name="sheets")  # the packed tables, by name
    packed_attributes: bytes

    @property
    def attributes(self) -> dict[str, Attributes]:
        """The source's attributes, which are decoded on each use."""
        return msgspec.msgpack.decode(self.packed_attributes, type=dict[str, Attributes])

    @property
    def source_fields(self) -> dict[str, list[str]]:
        """The names of all the source's fields by table, whether or not they were ingested."""
        return {name: list(table.source_fields) for name, table in self.tables.items()}

    @property
    def columns(self) -> frozenset[str]:
        """The names of the stored columns, such as "Group/GroupPos"."""
        return column_names({name: table.fields for name, table in self.tables.items()})

    @property
    def is_complete(self) -> bool:
        """Whether every field of the source is stored."""
        return not any(table.listed_fields for table in self.tables.values())


class TableManifest(TableContents, frozen=True):
    """The manifest of a product that is stored as packed tables: any product but a snapshot."""

    sources: list[SourceFile]
    zarr_metadata: dict[str, str]

    @property
    def shard_sizes(self) -> dict[str, int]:
        """The size in bytes of each shard file, by its key."""
        groups = (group for table in self.tables.values() for group in table.dtype_groups.values())
        return {
            group.shard_key(n): size for group in groups for n, size in enumerate(group.shard_sizes)
        }


M = TypeVar("M", SnapshotManifest, TableManifest, TableContents)


def manifest_key(prefix: str, product: str) -> str:
    """Return the key of the manifest in the data folder `prefix`: JSON only for a snapshot."""
    return f"{prefix}/manifest.json" if product == SNAPSHOT else f"{prefix}/manifest.msgpack"


def write_manifest(
    storage: Storage, prefix: str, manifest: SnapshotManifest | TableManifest
) -> None:
    """Write a manifest into the data folder `prefix`."""
    key = manifest_key(prefix, SNAPSHOT if isinstance(manifest, SnapshotManifest) else "")
    storage.write(key, [encode_record(key, manifest)])


def read_snapshot_manifest(storage: Storage, prefix: str) -> SnapshotManifest:
    """Read the manifest of the snapshot in the data folder `prefix`."""
    return _read_required(storage, manifest_key(prefix, SNAPSHOT), SnapshotManifest)


def read_table_manifest(storage: Storage, prefix: str) -> TableManifest:
    """Read the whole manifest of the packed tables in the data folder `prefix`."""
    return _read_required(storage, manifest_key(prefix, ""), TableManifest)


def read_table_contents(storage: Storage, prefix: str) -> TableContents:
    """Read only what a query needs of the manifest of the packed tables in the folder `prefix`."""
    return _read_required(storage, manifest_key(prefix, ""), TableContents)


def read_any_manifest(
    storage: Storage, prefix: str, product: str
) -> SnapshotManifest | TableManifest:
    """Read the manifest in the data folder `prefix`, as the type that `product` has."""
    return (read_snapshot_manifest if product == SNAPSHOT else read_table_manifest)(storage, prefix)


def _read_required(storage: Storage, key: str, manifest_type: type[M]) -> M:
    """Read the manifest in the file `key`, and raise `DamagedLakeError` if it is missing."""
    manifest = read_record(storage, key, manifest_type)
    if manifest is None:
        raise DamagedLakeError(f"{storage.location}/{key} is missing.")
    return manifest
