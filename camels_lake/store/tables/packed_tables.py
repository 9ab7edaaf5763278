"""The format of packed tables, which store wide tables, such as catalogs and trees, in few files.

An array for each field would take 225 inodes a catalog. So the fields of one dtype share a Zarr
array over (column, row), in which each component of a field is a column that can be read alone.
Fields that are added to a table later have arrays of their own, in the later data folder.
"""

import math
from collections.abc import Collection, Iterator, Mapping

import msgspec
import numpy as np
import xxhash

from camels_lake.store.arrays.shards import Compressor, Shard, array_metadata
from camels_lake.store.arrays.zarr_groups import ZarrNode, group_metadata
from camels_lake.store.storage import Storage

CHUNK_ROWS = 1 << 12
LOCATION_DTYPE = np.dtype("<u4")  # of the offsets and sizes in `PackedField.chunk_locations`


class DtypeGroup(msgspec.Struct, frozen=True):
    """The Zarr array that contains a packed table's columns of one dtype."""

    path: str
    columns_per_shard: int
    shard_sizes: list[int]

    def shard_key(self, shard: int) -> str:
        """Return the key of the file of the shard with this number."""
        return f"{self.path}/c.{shard}.0"


class PackedField(msgspec.Struct, frozen=True, array_like=True, gc=False, omit_defaults=True):
    """The description of one field of a packed table: its columns in the group of its dtype."""

    dtype: str
    first_column: int
    row_shape: tuple[int, ...]
    fingerprint: str
    # The last two are empty for a table with many chunks.
    bounds: bytes  # the minimum and maximum, ignoring NaN, over (component, 2, chunk)
    # A copy of the field's part of the shard indexes, which saves a reader half of its requests.
    chunk_locations: bytes = b""
    later_group: str = ""  # the key of its group, if it was added to a table that had other fields

    @property
    def group(self) -> str:
        """The key of the field's group in `PackedTable.dtype_groups`."""
        return self.later_group or self.dtype

    @property
    def width(self) -> int:
        """The number of components in each row, and so of columns."""
        return math.prod(self.row_shape)


_decode_names = msgspec.msgpack.Decoder(dict[str, msgspec.Raw]).decode
_decode_field = msgspec.msgpack.Decoder(PackedField).decode


class _LazyFields(Mapping[str, PackedField]):
    """A mapping from field names to descriptions that decodes each description on first use.

    A catalog has up to a hundred fields, and a query over many boxes reads a few of each.
    """

    __slots__ = "_decoded", "_packed"

    def __init__(self, packed: msgspec.Raw) -> None:
        """Decode only the field names from MessagePack, leaving their descriptions encoded."""
        self._packed = _decode_names(packed)
        self._decoded: dict[str, PackedField] = {}

    def __getitem__(self, name: str) -> PackedField:
        """Return a field's description, which is decoded on first use and then kept."""
        field = self._decoded.get(name)
        if field is None:
            field = self._decoded[name] = _decode_field(self._packed[name])
        return field

    def __contains__(self, name: object) -> bool:
        return name in self._packed

    def __iter__(self) -> Iterator[str]:
        return iter(self._packed)

    def __len__(self) -> int:
        return len(self._packed)


class PackedTable(msgspec.Struct, frozen=True, dict=True, omit_defaults=True):
    """The description of one packed table, as its manifest stores it."""

    rows: int
    chunk_rows: int
    # By `PackedField.group`. A table without rows has none.
    dtype_groups: dict[str, DtypeGroup] = msgspec.field(name="packs")
    packed_fields: msgspec.Raw = msgspec.field(name="fields")
    # The names of all the source's fields, or nothing if they are all stored.
    listed_fields: tuple[str, ...] = msgspec.field(name="source_fields", default=())

    @classmethod
    def from_fields(
        cls,
        rows: int,
        chunk_rows: int,
        groups: dict[str, DtypeGroup],
        fields: dict[str, PackedField],
    ) -> "PackedTable":
        """Return the description of a table, with the descriptions of its fields encoded."""
        return cls(rows, chunk_rows, groups, msgspec.Raw(msgspec.msgpack.encode(fields)))

    @property
    def fields(self) -> Mapping[str, PackedField]:
        """The description of each field, by name."""
        # Before Python 3.12, cached_property would make all threads share one lock.
        cached = self.__dict__
        if "fields" not in cached:
            cached["fields"] = _LazyFields(self.packed_fields)
        return cached["fields"]

    @property
    def source_fields(self) -> Collection[str]:
        """The names of all fields of the source, in its order, whether or not they are stored."""
        return self.listed_fields or self.fields

    def is_left_out(self, field: str) -> bool:
        """Return whether the source has a field that was not ingested."""
        return field in self.listed_fields and field not in self.fields

    def as_part_of(self, rows: int, source_fields: Collection[str]) -> "PackedTable":
        """Return this table as the stored part of a source's table with these rows and fields."""
        if len(source_fields) == len(self.fields):
            return self
        return msgspec.structs.replace(self, rows=rows, listed_fields=tuple(source_fields))

    def extended_by(self, added: "PackedTable") -> "PackedTable":
        """Return this table with the fields of another part of the same source's table too."""
        if not added.fields or not self.listed_fields:
            return self
        suffix = f"-{len(self.dtype_groups)}"
        groups = self.dtype_groups | {key + suffix: g for key, g in added.dtype_groups.items()}
        fields = dict(self.fields) | {
            name: msgspec.structs.replace(field, later_group=field.dtype + suffix)
            for name, field in added.fields.items()
        }
        in_order = {name: fields[name] for name in self.listed_fields if name in fields}
        table = self.from_fields(self.rows, added.chunk_rows, groups, in_order)
        return table.as_part_of(self.rows, self.listed_fields)

    @property
    def chunks(self) -> int:
        """The number of chunks in each column."""
        return -(-self.rows // self.chunk_rows)

    def zarr_nodes(self, path: str) -> dict[str, ZarrNode]:
        """Return the Zarr metadata of the table's group at `path` and of its arrays, by folder."""
        arrays = {}
        for dtype, group in self.dtype_groups.items():
            names = [
                name + "".join(f"[{index}]" for index in component)
                for name, field in self.fields.items()
                if field.dtype == dtype
                for component in np.ndindex(field.row_shape)
            ]
            shard = group.columns_per_shard, self.chunks * self.chunk_rows
            shapes = (len(names), self.rows), shard, (1, self.chunk_rows)
            dimensions = [f"{dtype}_column", "row"]
            compressor = compressor_for(dtype, self.chunk_rows)
            arrays[dtype] = array_metadata(
                shapes, dtype, compressor, dimensions, {"columns": names}
            )
        array_nodes = {f"{path}/{name}": node for name, node in arrays.items()}
        return {path: group_metadata(arrays, {})} | array_nodes


class TableFiles:
    """A packed table's description together with the storage that contains its shards."""

    def __init__(self, storage: Storage, table: PackedTable) -> None:
        self.storage, self.table = storage, table

    def shard(self, group: DtypeGroup, number: int) -> Shard:
        """Return the shard with this number in one of the table's dtype groups."""
        slots = group.columns_per_shard * self.table.chunks
        return Shard(self.storage, group.shard_key(number), group.shard_sizes[number], slots)


def compressor_for(dtype: str, chunk_rows: int) -> Compressor:
    """Return the Blosc settings of a packed table's chunks of this dtype and length."""
    size = np.dtype(dtype).itemsize
    return Compressor("lz4", 5, "shuffle", size, size * chunk_rows)


def array_fingerprint(values: np.ndarray) -> str:
    """Return a hash of an array's dtype, shape and values."""
    hasher = xxhash.xxh3_128(f"{values.dtype.name} {values.shape}".encode())
    hasher.update(np.ascontiguousarray(values, values.dtype.name).reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()
