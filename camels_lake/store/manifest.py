"""The manifest of one unit: what it holds, where, and where it came from."""

from typing import TypeVar

import msgspec

from camels_lake.errors import DamagedLakeError
from camels_lake.schema.header import Attributes, Header, TableHeader
from camels_lake.schema.products import SNAPSHOT
from camels_lake.store.columns import Column
from camels_lake.store.records import read_record, seal
from camels_lake.store.sheets import Sheet
from camels_lake.store.storage import Storage

SOURCE_ROW = "source_row"
CELL_OFFSETS = "cell_offsets"

# Lazy arrays and `Box.blocks` hand out this many stored rows at a time.
BLOCK_ROWS = 1 << 20


class Cells(msgspec.Struct, frozen=True):
    """The spatial order of a table: cells with x slowest, and the row at which each starts."""

    shape: tuple[int, int, int]
    offsets: Column
    slab_offsets: list[int]  # of the first cell of each x slab, then the number of rows


class Table(msgspec.Struct, frozen=True):
    """One particle type."""

    rows: int
    source_fields: list[str]  # ingested or not
    columns: dict[str, Column]
    attributes: dict[str, Attributes]  # of the source's datasets
    cells: Cells | None  # None for particles without positions, which keep the source's order
    wind_rows: list[int]  # in each block of BLOCK_ROWS; empty for a type without winds

    @property
    def fields(self) -> list[str]:
        return [name for name in self.columns if name != SOURCE_ROW]

    @property
    def arrays(self) -> dict[str, Column]:
        return self.columns | ({CELL_OFFSETS: self.cells.offsets} if self.cells else {})


class SourceFile(msgspec.Struct, frozen=True):
    name: str
    size: int
    rows: list[int] = []  # of each particle type


class Manifest(msgspec.Struct, frozen=True):
    """Of a snapshot."""

    header: Header
    attributes: dict[str, Attributes]  # of the source's groups: Header, Parameters, Config...
    tables: dict[str, Table]  # only the particle types that have rows
    sources: list[SourceFile]
    zarr_metadata: dict[str, str]  # path of each zarr.json -> its digest

    @property
    def fields(self) -> set[str]:
        return {name for table in self.tables.values() for name in table.fields}

    @property
    def arrays(self) -> list[Column]:
        return [column for table in self.tables.values() for column in table.arrays.values()]

    @property
    def shard_sizes(self) -> dict[str, int]:
        return {c.shard_key(n): size for c in self.arrays for n, size in enumerate(c.shard_sizes)}


class SheetContents(msgspec.Struct, frozen=True):
    """The part of a `SheetManifest` that a query needs.

    A cut opens one for each of many boxes, so what is seldom used stays packed.
    """

    header: TableHeader
    outputs: dict[int, float]  # the number of each scale factor that a tree has rows at
    sheets: dict[str, Sheet]
    packed_attributes: bytes

    @property
    def attributes(self) -> dict[str, Attributes]:
        return msgspec.msgpack.decode(self.packed_attributes, type=dict[str, Attributes])


class SheetManifest(SheetContents, frozen=True):
    """The manifest of any product but a snapshot."""

    sources: list[SourceFile]
    zarr_metadata: dict[str, str]

    @property
    def shard_sizes(self) -> dict[str, int]:
        packs = (pack for sheet in self.sheets.values() for pack in sheet.packs.values())
        return {
            pack.shard_key(n): size for pack in packs for n, size in enumerate(pack.shard_sizes)
        }


M = TypeVar("M", Manifest, SheetManifest, SheetContents)


def manifest_key(prefix: str, product: str) -> str:
    return f"{prefix}/manifest.json" if product == SNAPSHOT else f"{prefix}/manifest.msgpack"


def write_manifest(storage: Storage, prefix: str, manifest: Manifest | SheetManifest) -> None:
    key = manifest_key(prefix, SNAPSHOT if isinstance(manifest, Manifest) else "")
    storage.write(key, [seal(key, manifest)])


def read_manifest(storage: Storage, prefix: str) -> Manifest:
    return _required(storage, manifest_key(prefix, SNAPSHOT), Manifest)


def read_sheet_manifest(storage: Storage, prefix: str) -> SheetManifest:
    return _required(storage, manifest_key(prefix, ""), SheetManifest)


def read_sheet_contents(storage: Storage, prefix: str) -> SheetContents:
    return _required(storage, manifest_key(prefix, ""), SheetContents)


def read_any_manifest(storage: Storage, prefix: str, product: str) -> Manifest | SheetManifest:
    return (read_manifest if product == SNAPSHOT else read_sheet_manifest)(storage, prefix)


def _required(storage: Storage, key: str, kind: type[M]) -> M:
    manifest = read_record(storage, key, kind)
    if manifest is None:
        raise DamagedLakeError(f"{storage.location}/{key} is missing.")
    return manifest
