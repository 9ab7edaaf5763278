"""Sheets: wide tables, such as catalogs and trees, in few files.

An array for each field would take 225 inodes a catalog. So the fields of one type share a Zarr
array over (column, row), where each component of a field is a column that reads by itself.
"""

import itertools
import math
from collections.abc import Iterable

import msgspec
import numpy as np
import xxhash

from camels_lake.store.groups import Node, group
from camels_lake.store.shards import Compressor, Shard, array_metadata
from camels_lake.store.storage import Storage

CHUNK_ROWS = 1 << 12
PLACE = np.dtype("<u4")


class Pack(msgspec.Struct, frozen=True):
    """The array that holds the columns of one type."""

    path: str
    columns_per_shard: int
    shard_sizes: list[int]

    def shard_key(self, shard: int) -> str:
        return f"{self.path}/c.{shard}.0"


class SheetField(msgspec.Struct, frozen=True, array_like=True, gc=False):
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


class Sheet(msgspec.Struct, frozen=True):
    rows: int
    chunk_rows: int
    packs: dict[str, Pack]  # by type; none without rows
    fields: dict[str, SheetField]

    @property
    def chunks(self) -> int:
        """In each column."""
        return -(-self.rows // self.chunk_rows)

    def zarr_nodes(self, path: str) -> dict[str, Node]:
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
        return {path: group(arrays, {})} | {f"{path}/{name}": n for name, n in arrays.items()}


def compressor_for(dtype: str, chunk_rows: int) -> Compressor:
    size = np.dtype(dtype).itemsize
    return Compressor("lz4", 5, "shuffle", size, size * chunk_rows)


def fingerprint_of(values: np.ndarray) -> str:
    content = xxhash.xxh3_128(f"{values.dtype.name} {values.shape}".encode())
    content.update(np.ascontiguousarray(values, values.dtype.name).reshape(-1).view(np.uint8).data)
    return content.hexdigest()


class SheetReader:
    """Reads only the chunks that hold the rows asked for. Threads may share one."""

    def __init__(self, storage: Storage, sheet: Sheet) -> None:
        self.storage, self.sheet = storage, sheet

    def read(
        self, name: str, rows: slice | np.ndarray = slice(None), component: int | None = None
    ) -> np.ndarray:
        """A field, or one component of it, at a range of rows or at row numbers in any order."""
        field, height = self.sheet.fields[name], self.sheet.chunk_rows
        columns = range(field.width) if component is None else [component]
        picks: slice | np.ndarray
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(self.sheet.rows)
            count, picks = (
                max(0, stop - start),
                slice(start % height, stop - start // height * height),
            )
            chunks = list(range(start // height, -(-stop // height)))
        else:
            count, (chunks, picks) = len(rows), self._chunks_holding(rows)
        shape = (count, *field.row_shape) if component is None else (count,)
        if not count:
            return np.empty(shape, field.dtype)
        decoded = self._decode(field, [field.first_column + c for c in columns], chunks)
        if len(columns) == 1:
            return decoded.reshape(-1)[picks].reshape(shape)
        return np.ascontiguousarray(decoded.reshape(len(columns), -1)[:, picks].T).reshape(shape)

    def only(self, names: Iterable[str]) -> "SheetReader":
        """A reader of some fields that is small enough to keep for each of many boxes."""
        sheet = self.sheet
        fields = {n: msgspec.structs.replace(sheet.fields[n], bounds=b"") for n in names}
        packs = {field.dtype: sheet.packs[field.dtype] for field in fields.values()}
        return SheetReader(self.storage, Sheet(sheet.rows, sheet.chunk_rows, packs, fields))

    def bounds(self, name: str, component: int = 0) -> np.ndarray | None:
        """The least and the greatest value in each chunk of a column, where they were kept."""
        field = self.sheet.fields[name]
        if not field.bounds:
            return None
        return np.frombuffer(field.bounds, field.dtype).reshape(field.width, 2, -1)[component]

    def check(self) -> None:
        """Read every byte. Raises DamagedLakeError."""
        for pack in self.sheet.packs.values():
            for number in range(len(pack.shard_sizes)):
                self._shard(pack, number).index()
        for name, field in self.sheet.fields.items():
            if fingerprint_of(self.read(name)) != field.fingerprint:
                pack = self.sheet.packs[field.dtype]
                shard = self._shard(pack, field.first_column // pack.columns_per_shard)
                raise shard.damaged(f"holds other values of {name} than were written")

    def _chunks_holding(self, rows: np.ndarray) -> tuple[list[int], np.ndarray]:
        """Those chunks, and where each row lies once they are put end to end."""
        rows = rows.astype(np.int64, copy=False)
        # Unsigned, so that one pass also finds a negative row.
        height, last = self.sheet.chunk_rows, int(np.maximum.reduce(rows.view("u8"), initial=0))
        if len(rows) and last >= self.sheet.rows:
            raise IndexError(f"A row is outside the {self.sheet.rows} of this sheet.")
        if last < height:
            return [0], rows
        owners, within = np.divmod(rows, height)
        used = np.zeros(last // height + 1, bool)
        used[owners] = True
        return np.flatnonzero(used).tolist(), (np.cumsum(used) - 1)[owners] * height + within

    def _shard(self, pack: Pack, number: int) -> Shard:
        slots = pack.columns_per_shard * self.sheet.chunks
        return Shard(self.storage, pack.shard_key(number), pack.shard_sizes[number], slots)

    def _decode(self, field: SheetField, columns: list[int], chunks: list[int]) -> np.ndarray:
        from camels_lake.store.chunks import ChunkReader  # Numba, which a manifest is spared

        pack, length = self.sheet.packs[field.dtype], self.sheet.chunks
        decoded = np.empty((len(columns) * len(chunks), self.sheet.chunk_rows), field.dtype)
        shards: list[Shard] = []
        owners, places = [], []
        for number, held in itertools.groupby(columns, lambda c: c // pack.columns_per_shard):
            slots = [column * length + chunk for column in held for chunk in chunks]
            shard = self._shard(pack, number)
            if field.places:
                first, index = field.first_column * length, np.frombuffer(field.places, PLACE)
            else:
                first, before = slots[0], number * pack.columns_per_shard * length
                index = shard.part_of_index(first - before, slots[-1] + 1 - before)
            places.append(index.reshape(-1, 2).take([slot - first for slot in slots], axis=0))
            owners += [len(shards)] * len(slots)
            shards.append(shard)
        ChunkReader(shards, owners, np.concatenate(places), decoded[0].nbytes).read(decoded)
        return decoded
