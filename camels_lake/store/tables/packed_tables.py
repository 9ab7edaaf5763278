"""Sheets: wide tables, such as catalogs and trees, in few files.

An array for each field would take 225 inodes a catalog. So the fields of one type share a Zarr
array over (column, row), where each component of a field is a column that reads by itself.
"""

import math
from collections.abc import Iterator, Mapping

import msgspec
import numpy as np
import xxhash

from camels_lake.store.arrays.shards import Compressor, array_metadata
from camels_lake.store.arrays.zarr_groups import ZarrNode, group_metadata

CHUNK_ROWS = 1 << 12
LOCATION_DTYPE = np.dtype("<u4")


class DtypeGroup(msgspec.Struct, frozen=True):
    """The array that holds the columns of one type."""

    path: str
    columns_per_shard: int
    shard_sizes: list[int]

    def shard_key(self, shard: int) -> str:
        return f"{self.path}/c.{shard}.0"


class PackedField(msgspec.Struct, frozen=True, array_like=True, gc=False):
    dtype: str
    first_column: int
    row_shape: tuple[int, ...]
    fingerprint: str
    # These two are kept for a short sheet only.
    bounds: bytes  # least and greatest value, NaN aside, over (component, 2, chunk)
    places: bytes = b""  # its part of the shards' indexes, which spares a reader half its requests

    @property
    def width(self) -> int:
        return math.prod(self.row_shape)


_decode_names = msgspec.msgpack.Decoder(dict[str, msgspec.Raw]).decode
_decode_field = msgspec.msgpack.Decoder(PackedField).decode


class _LazyFields(Mapping[str, PackedField]):
    """Decodes each field's description when it is first asked for.

    A catalog has up to a hundred fields, and a cut over many boxes reads a few of each.
    """

    __slots__ = "_decoded", "_packed"

    def __init__(self, packed: msgspec.Raw) -> None:
        self._packed = _decode_names(packed)
        self._decoded: dict[str, PackedField] = {}

    def __getitem__(self, name: str) -> PackedField:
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


class PackedTable(msgspec.Struct, frozen=True, dict=True):
    rows: int
    chunk_rows: int
    packs: dict[str, DtypeGroup]  # by type; none without rows
    packed_fields: msgspec.Raw = msgspec.field(name="fields")

    @classmethod
    def from_fields(
        cls,
        rows: int,
        chunk_rows: int,
        packs: dict[str, DtypeGroup],
        fields: dict[str, PackedField],
    ) -> "PackedTable":
        return cls(rows, chunk_rows, packs, msgspec.Raw(msgspec.msgpack.encode(fields)))

    @property
    def fields(self) -> Mapping[str, PackedField]:
        # Before Python 3.12, cached_property would make all threads share one lock.
        cached = self.__dict__
        if "fields" not in cached:
            cached["fields"] = _LazyFields(self.packed_fields)
        return cached["fields"]

    @property
    def chunks(self) -> int:
        """In each column."""
        return -(-self.rows // self.chunk_rows)

    def zarr_nodes(self, path: str) -> dict[str, ZarrNode]:
        """The metadata of the sheet's group, at `path`, and of its arrays."""
        arrays = {}
        for dtype, pack in self.packs.items():
            names = [
                name + "".join(f"[{index}]" for index in component)
                for name, field in self.fields.items()
                if field.dtype == dtype
                for component in np.ndindex(field.row_shape)
            ]
            shard = pack.columns_per_shard, self.chunks * self.chunk_rows
            shapes = (len(names), self.rows), shard, (1, self.chunk_rows)
            dimensions = [f"{dtype}_column", "row"]
            compressor = compressor_for(dtype, self.chunk_rows)
            arrays[dtype] = array_metadata(
                shapes, dtype, compressor, dimensions, {"columns": names}
            )
        return {path: group_metadata(arrays, {})} | {
            f"{path}/{name}": n for name, n in arrays.items()
        }


def compressor_for(dtype: str, chunk_rows: int) -> Compressor:
    size = np.dtype(dtype).itemsize
    return Compressor("lz4", 5, "shuffle", size, size * chunk_rows)


def array_fingerprint(values: np.ndarray) -> str:
    content = xxhash.xxh3_128(f"{values.dtype.name} {values.shape}".encode())
    content.update(np.ascontiguousarray(values, values.dtype.name).reshape(-1).view(np.uint8).data)
    return content.hexdigest()
