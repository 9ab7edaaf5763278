"""Writes a table as a sheet, in the layout that `sheets.py` describes and reads."""

import math
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from camels_lake.resources import cores, in_order, retain_freed_blocks
from camels_lake.store import sheets
from camels_lake.store.shards import EncodedChunks, write_shards
from camels_lake.store.sheets import PLACE, Pack, Sheet, SheetField, compressor_for, fingerprint_of
from camels_lake.store.storage import Storage

_CHUNKS_PER_SHARD = 1 << 13  # of the usual height, or those of one column, if that has more
_MOST_BOUNDED_CHUNKS = 256  # the bounds of a longer sheet would slow the opening of its manifest
_LEAST_TASK_BYTES = 256 << 10  # a smaller field is encoded sooner than it is handed to a thread
_BYTES_AT_ONCE = 64 << 20  # of the fields that are being encoded
_STRETCH_BYTES = 2 << 20
_TILE_BYTES = 256 << 10


class _EncodedField(NamedTuple):
    batches: list[EncodedChunks]  # of its chunks, column by column
    fingerprint: str
    bounds: bytes


def write_sheet(
    storage: Storage, path: str, fields: Mapping[str, Any], height: int | None = None
) -> Sheet:
    """Store arrays of equal length, in chunks of `height` rows.

    Each is turned into a NumPy array only when it is written, so it may load its values then.
    """
    [rows] = {values.shape[0] for values in fields.values()} or {0}
    height = height or sheets.CHUNK_ROWS
    chunk_rows, most = min(height, max(1, rows)), _CHUNKS_PER_SHARD * sheets.CHUNK_ROWS // height
    chunks = -(-rows // chunk_rows)
    written: dict[str, SheetField] = {}

    def batches(alike: dict[str, Any], dtype: str, per_shard: int) -> Generator[EncodedChunks]:
        first_column, offset = 0, 0
        encoded = _encode_fields(list(alike.values()), chunk_rows)
        for (name, values), field in zip(alike.items(), encoded, strict=True):
            places = b""
            if field.bounds:
                places, offset = _places(field.batches, first_column * chunks, per_shard, offset)
            written[name] = SheetField(
                dtype, first_column, values.shape[1:], field.fingerprint, field.bounds, places
            )
            first_column += written[name].width
            yield from field.batches

    by_dtype: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, values in fields.items():
        by_dtype[values.dtype.name][name] = values
    retain_freed_blocks()
    packs = {}
    for dtype, alike in sorted(by_dtype.items()):
        columns = sum(math.prod(values.shape[1:]) for values in alike.values())
        pack = Pack(f"{path}/{dtype}", min(columns, max(1, most // max(1, chunks))), [])
        per_shard = pack.columns_per_shard * chunks
        with closing(batches(alike, dtype, per_shard)) as stream:
            if rows:
                sizes = write_shards(storage, pack.shard_key, stream, columns * chunks, per_shard)
                packs[dtype] = msgspec.structs.replace(pack, shard_sizes=sizes)
            next(stream, None)  # fields without rows yield nothing, but must still be described
    return Sheet.of(rows, chunk_rows, packs, {name: written[name] for name in fields})


def _places(
    batches: list[EncodedChunks], first_slot: int, per_shard: int, offset: int
) -> tuple[bytes, int]:
    """Return a field's part of the shards' indexes, and the offset at which the next field starts.

    `first_slot` counts the chunks before the field, and `offset` is where they end in their shard.
    """
    sizes = np.concatenate([batch.sizes for batch in batches])
    ends = offset + sizes.cumsum()
    for first_of_shard in range(-first_slot % per_shard, len(sizes), per_shard):
        ends[first_of_shard:] -= ends[first_of_shard] - sizes[first_of_shard]
    fits = ends.max() <= np.iinfo(PLACE).max
    places = np.column_stack([ends - sizes, sizes]).astype(PLACE).tobytes() if fits else b""
    return places, int(ends[-1])


def _encode_fields(fields: list[Any], chunk_rows: int) -> Iterator[_EncodedField]:
    """Encode fields on all cores: several at once, or a large one a stretch of chunks at a time."""
    encode = partial(_encode_field, chunk_rows=chunk_rows)
    largest = max(math.prod(field.shape) * field.dtype.itemsize for field in fields)
    if cores() == 1 or not _LEAST_TASK_BYTES <= largest <= _BYTES_AT_ONCE // 4:
        return map(encode, fields)
    return in_order(encode, fields, ahead=min(2 * cores(), _BYTES_AT_ONCE // largest))


def _encode_field(field: Any, chunk_rows: int) -> _EncodedField:
    dtype = field.dtype.name
    values = np.ascontiguousarray(np.asarray(field), dtype)
    rows, width = len(values), math.prod(values.shape[1:])
    starts = np.arange(0, rows, chunk_rows)
    columns = np.empty((width, len(starts) * chunk_rows), dtype)
    _transpose(values.reshape(rows, width), columns[:, :rows])
    columns[:, rows:] = 0
    bounds = b""
    if 0 < len(starts) <= _MOST_BOUNDED_CHUNKS:
        ends = [end.reduceat(columns[:, :rows], starts, axis=1) for end in (np.fmin, np.fmax)]
        bounds = np.stack(ends, axis=1).tobytes()
    chunks, encode = columns.reshape(-1, chunk_rows), compressor_for(dtype, chunk_rows).encode
    step = max(1, _STRETCH_BYTES // (chunk_rows * columns.itemsize))
    stretches = [chunks[first : first + step] for first in range(0, len(chunks), step)]
    each = in_order if cores() > 1 else map
    return _EncodedField(list(each(encode, stretches)), fingerprint_of(values), bounds)


def _transpose(values: np.ndarray, out: np.ndarray) -> None:
    """Copy a tile at a time, since NumPy passes over its source once for each column."""
    rows, width = values.shape
    step = max(1, _TILE_BYTES // (width * values.itemsize) if width > 1 else rows)
    for start in range(0, rows, step):
        out[:, start : start + step] = values[start : start + step].T
