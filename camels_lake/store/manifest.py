"""The manifest of one unit: what it holds, where, and where it came from."""

from typing import TypeVar

import msgspec

from camels_lake.errors import DamagedLakeError
from camels_lake.schema.header import Attributes, Header, TableHeader
from camels_lake.schema.products import SNAPSHOT
from camels_lake.store.arrays.columns import ShardedColumn
from camels_lake.store.records import encode_record, read_record
from camels_lake.store.storage import Storage
from camels_lake.store.tables.packed_tables import PackedTable

SOURCE_ROW = "source_row"
CELL_OFFSETS = "cell_offsets"

# Lazy arrays and `Box.blocks` hand out this many stored rows at a time.
BLOCK_ROWS = 1 << 20


class CellIndex(msgspec.Struct, frozen=True):
    """The spatial order of a table: cells with x slowest, and the row at which each starts."""

    shape: tuple[int, int, int]
    offsets: ShardedColumn
    slab_offsets: list[int]  # of the first cell of each x slab, then the number of rows


class ParticleTable(msgspec.Struct, frozen=True):
    """One particle type."""

    rows: int
    source_fields: list[str]  # ingested or not
    columns: dict[str, ShardedColumn]
    attributes: dict[str, Attributes]  # of the source's datasets
    cells: CellIndex | None  # None for particles without positions, which keep the source's order
    wind_rows: list[int]  # in each block of BLOCK_ROWS; empty for a type without winds

    @property
    def fields(self) -> list[str]:
        return [name for name in self.columns if name != SOURCE_ROW]

    @property
    def arrays(self) -> dict[str, ShardedColumn]:
        return self.columns | ({CELL_OFFSETS: self.cells.offsets} if self.cells else {})


class SourceFile(msgspec.Struct, frozen=True):
    name: str
    size: int
    rows: list[int] = []  # of each particle type


class SnapshotManifest(msgspec.Struct, frozen=True):
    """Of a snapshot."""

    header: Header
    attributes: dict[str, Attributes]  # of the source's groups: Header, Parameters, Config...
    tables: dict[str, ParticleTable]  # only the particle types that have rows
    sources: list[SourceFile]
    zarr_metadata: dict[str, str]  # path of each zarr.json -> its digest

    @property
    def fields(self) -> set[str]:
        return {name for table in self.tables.values() for name in table.fields}

    @property
    def arrays(self) -> list[ShardedColumn]:
        return [column for table in self.tables.values() for column in table.arrays.values()]

    @property
    def shard_sizes(self) -> dict[str, int]:
        return {c.shard_key(n): size for c in self.arrays for n, size in enumerate(c.shard_sizes)}


class TableContents(msgspec.Struct, frozen=True):
    """The part of a `TableManifest` that a query needs.

    A cut opens one for each of many boxes, so what is seldom used stays packed.
    """

    header: TableHeader
    outputs: dict[int, float]  # the number of each scale factor that a tree has rows at
    sheets: dict[str, PackedTable]
    packed_attributes: bytes

    @property
    def attributes(self) -> dict[str, Attributes]:
        return msgspec.msgpack.decode(self.packed_attributes, type=dict[str, Attributes])


class TableManifest(TableContents, frozen=True):
    """The manifest of any product but a snapshot."""

    sources: list[SourceFile]
    zarr_metadata: dict[str, str]

    @property
    def shard_sizes(self) -> dict[str, int]:
        packs = (pack for sheet in self.sheets.values() for pack in sheet.packs.values())
        return {
            pack.shard_key(n): size for pack in packs for n, size in enumerate(pack.shard_sizes)
        }


M = TypeVar("M", SnapshotManifest, TableManifest, TableContents)


def manifest_key(prefix: str, product: str) -> str:
    return f"{prefix}/manifest.json" if product == SNAPSHOT else f"{prefix}/manifest.msgpack"


def write_manifest(
    storage: Storage, prefix: str, manifest: SnapshotManifest | TableManifest
) -> None:
    key = manifest_key(prefix, SNAPSHOT if isinstance(manifest, SnapshotManifest) else "")
    storage.write(key, [encode_record(key, manifest)])


def read_snapshot_manifest(storage: Storage, prefix: str) -> SnapshotManifest:
    return _required(storage, manifest_key(prefix, SNAPSHOT), SnapshotManifest)


def read_table_manifest(storage: Storage, prefix: str) -> TableManifest:
    return _required(storage, manifest_key(prefix, ""), TableManifest)


def read_table_contents(storage: Storage, prefix: str) -> TableContents:
    return _required(storage, manifest_key(prefix, ""), TableContents)


def read_any_manifest(
    storage: Storage, prefix: str, product: str
) -> SnapshotManifest | TableManifest:
    return (read_snapshot_manifest if product == SNAPSHOT else read_table_manifest)(storage, prefix)


def _required(storage: Storage, key: str, kind: type[M]) -> M:
    manifest = read_record(storage, key, kind)
    if manifest is None:
        raise DamagedLakeError(f"{storage.location}/{key} is missing.")
    return manifest
