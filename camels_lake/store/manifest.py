"""The manifest of one ingested snapshot: what it holds, where, and where it came from."""

import msgspec

from camels_lake.errors import DamagedLakeError
from camels_lake.schema.header import Attributes, Header
from camels_lake.store.columns import Column
from camels_lake.store.records import read_record, seal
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
    rows: list[int]  # of each particle type


class Manifest(msgspec.Struct, frozen=True):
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


def write_manifest(storage: Storage, prefix: str, manifest: Manifest) -> None:
    key = f"{prefix}/manifest.json"
    storage.write(key, [seal(key, manifest)])


def read_manifest(storage: Storage, prefix: str) -> Manifest:
    key = f"{prefix}/manifest.json"
    manifest = read_record(storage, key, Manifest)
    if manifest is None:
        raise DamagedLakeError(f"{storage.location}/{key} is missing.")
    return manifest
