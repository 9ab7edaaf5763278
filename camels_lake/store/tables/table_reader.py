"""The reader of a single packed table."""

from collections.abc import Iterable

import msgspec
import numpy as np

from camels_lake.store.tables.packed_tables import (
    PackedTable,
    TableFiles,
    array_fingerprint,
)
from camels_lake.store.tables.table_stack import TableStack


class PackedTableReader(TableFiles):
    """A reader of a packed table that decodes only the chunks needed. Threads may share one."""

    def read(
        self, name: str, rows: slice | np.ndarray = slice(None), component: int | None = None
    ) -> np.ndarray:
        """Return a field, or one component of it, at a range of rows or at rows in any order."""

        return TableStack([self]).field(name, component).read(rows)

    def with_fields(self, names: Iterable[str]) -> "PackedTableReader":
        """Return a reader of only some fields, which is small enough to keep for many boxes.

        The copy leaves out the minimum and maximum of each chunk.
        """
        table = self.table
        fields = {n: msgspec.structs.replace(table.fields[n], bounds=b"") for n in names}
        groups = {field.group: table.dtype_groups[field.group] for field in fields.values()}
        return PackedTableReader(
            self.storage, PackedTable.from_fields(table.rows, table.chunk_rows, groups, fields)
        )

    def check(self) -> None:
        """Read the whole table, and raise `DamagedLakeError` unless it matches its fingerprints."""
        for group in self.table.dtype_groups.values():
            for number in range(len(group.shard_sizes)):
                self.shard(group, number).read_index()
        for name, field in self.table.fields.items():
            if array_fingerprint(self.read(name)) != field.fingerprint:
                group = self.table.dtype_groups[field.group]
                shard = self.shard(group, field.first_column // group.columns_per_shard)
                raise shard.damage_error(f"has other values of {name} than were written")
