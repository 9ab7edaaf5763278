"""TODO."""

from collections.abc import Iterable

import msgspec
import numpy as np

from camels_lake.store.arrays.shards import Shard
from camels_lake.store.storage import Storage
from camels_lake.store.tables.packed_tables import (
    DtypeGroup,
    PackedTable,
    array_fingerprint,
)


class PackedTableReader:
    """Reads only the chunks that hold the rows asked for. Threads may share one."""

    def __init__(self, storage: Storage, sheet: PackedTable) -> None:
        self.storage, self.table = storage, sheet

    def read(
        self, name: str, rows: slice | np.ndarray = slice(None), component: int | None = None
    ) -> np.ndarray:
        """A field, or one component of it, at a range of rows or at row numbers in any order."""
        from camels_lake.store.tables.table_stack import TableStack  # which builds on this module

        return TableStack([self]).field(name, component).read(rows)

    def with_fields(self, names: Iterable[str]) -> "PackedTableReader":
        """A reader of some fields that is small enough to keep for each of many boxes."""
        sheet = self.table
        fields = {n: msgspec.structs.replace(sheet.fields[n], bounds=b"") for n in names}
        packs = {field.dtype: sheet.packs[field.dtype] for field in fields.values()}
        return PackedTableReader(
            self.storage, PackedTable.from_fields(sheet.rows, sheet.chunk_rows, packs, fields)
        )

    def check(self) -> None:
        """Read every byte. Raises DamagedLakeError."""
        for pack in self.table.packs.values():
            for number in range(len(pack.shard_sizes)):
                self.shard(pack, number).read_index()
        for name, field in self.table.fields.items():
            if array_fingerprint(self.read(name)) != field.fingerprint:
                pack = self.table.packs[field.dtype]
                shard = self.shard(pack, field.first_column // pack.columns_per_shard)
                raise shard.damage_error(f"holds other values of {name} than were written")

    def shard(self, pack: DtypeGroup, number: int) -> Shard:
        slots = pack.columns_per_shard * self.table.chunks
        return Shard(self.storage, pack.shard_key(number), pack.shard_sizes[number], slots)
