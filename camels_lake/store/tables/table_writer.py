"""Writes a table as a sheet, in the layout that `sheets.py` describes and reads."""

import math
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from camels_lake.runtime.memory import retain_freed_blocks
from camels_lake.runtime.threads import cores, thread_map
from camels_lake.store.arrays.shards import EncodedChunks, write_shards
from camels_lake.store.storage import Storage
from camels_lake.store.tables import packed_tables
from camels_lake.store.tables.packed_tables import (
    LOCATION_DTYPE,
    DtypeGroup,
    PackedField,
    PackedTable,
    array_fingerprint,
    compressor_for,
)

_CHUNKS_PER_SHARD = 1 << 13  # of the usual height, or those of one column, if that has more
_MOST_BOUNDED_CHUNKS = 256  # the bounds of a longer sheet would slow the opening of its manifest
_LEAST_TASK_BYTES = 256 << 10  # a smaller field is encoded sooner than it is handed to a thread
# Positions and velocities shrink by under a tenth, and then take five times as long to decode. So a
# catalog's chunk is compressed only if that saves this much. Maps are large, and always are.
_LEAST_SAVING = 1 / 8
_BYTES_AT_ONCE = 64 << 20  # of the fields that are being encoded
_STRETCH_BYTES = 2 << 20
_TILE_BYTES = 256 << 10


class _EncodedField(NamedTuple):
    batches: list[EncodedChunks]  # of its chunks, column by column
    fingerprint: str
    bounds: bytes


def write_packed_table(
    storage: Storage, path: str, fields: Mapping[str, Any], height: int | None = None
) -> PackedTable:
    """Store arrays of equal length, in chunks of `height` rows.

    Each is turned into a NumPy array only when it is written, so it may load its values then.
    """
    [rows] = {values.shape[0] for values in fields.values()} or {0}
    height = height or packed_tables.CHUNK_ROWS
    chunk_rows, most = (
        min(height, max(1, rows)),
        _CHUNKS_PER_SHARD * packed_tables.CHUNK_ROWS // height,
    )
    chunks = -(-rows // chunk_rows)
    by_dtype: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, values in fields.items():
        by_dtype[values.dtype.name][name] = values
    retain_freed_blocks()
    packs: dict[str, DtypeGroup] = {}
    written: dict[str, PackedField] = {}
    for dtype, alike in sorted(by_dtype.items()):
        columns = sum(math.prod(values.shape[1:]) for values in alike.values())
        pack = DtypeGroup(f"{path}/{dtype}", min(columns, max(1, most // max(1, chunks))), [])
        pack, described = _write_pack(storage, pack, alike, dtype, chunk_rows, chunks)
        written |= described
        if rows:
            packs[dtype] = pack
    return PackedTable.from_fields(
        rows, chunk_rows, packs, {name: written[name] for name in fields}
    )


def _write_pack(
    storage: Storage,
    pack: DtypeGroup,
    fields: dict[str, Any],
    dtype: str,
    chunk_rows: int,
    chunks: int,
) -> tuple[DtypeGroup, dict[str, PackedField]]:
    """Write the fields of one type, which have `chunks` in each column, and describe them."""
    widths = [math.prod(values.shape[1:]) for values in fields.values()]
    per_shard = pack.columns_per_shard * chunks
    summaries: list[tuple[str, bytes]] = []
    sizes: list[np.ndarray] = []

    def batches() -> Generator[EncodedChunks]:
        for field in _encode_fields(list(fields.values()), dtype, chunk_rows):
            summaries.append((field.fingerprint, field.bounds))
            sizes.extend(batch.sizes for batch in field.batches)
            yield from field.batches

    with closing(batches()) as stream:
        if chunks:
            stored = write_shards(storage, pack.shard_key, stream, sum(widths) * chunks, per_shard)
            pack = msgspec.structs.replace(pack, shard_sizes=stored)
        next(stream, None)  # fields without rows yield nothing, but must still be described
    is_short = 0 < chunks <= _MOST_BOUNDED_CHUNKS
    places = (
        _places(np.concatenate(sizes), per_shard) if is_short else np.empty((0, 2), LOCATION_DTYPE)
    )
    described, first = {}, 0
    for (name, values), width, summary in zip(fields.items(), widths, summaries, strict=True):
        own_places = places[first * chunks : (first + width) * chunks].tobytes()
        described[name] = PackedField(dtype, first, values.shape[1:], *summary, own_places)
        first += width
    return pack, described


def _places(sizes: np.ndarray, per_shard: int) -> np.ndarray:
    """Return each chunk's offset in its shard and its size, or nothing if `LOCATION_DTYPE` is too small."""
    offsets = sizes.cumsum() - sizes
    offsets -= offsets[::per_shard].repeat(per_shard)[: len(sizes)]
    if (offsets + sizes).max() > np.iinfo(LOCATION_DTYPE).max:
        return np.empty((0, 2), LOCATION_DTYPE)
    return np.column_stack([offsets, sizes]).astype(LOCATION_DTYPE)


def _encode_fields(fields: list[Any], dtype: str, chunk_rows: int) -> Iterator[_EncodedField]:
    """Encode fields on all cores: several at once, or a large one a stretch of chunks at a time."""
    encode = partial(_encode_field, dtype=dtype, chunk_rows=chunk_rows)
    largest = max(math.prod(field.shape) * field.dtype.itemsize for field in fields)
    if cores() == 1 or not _LEAST_TASK_BYTES <= largest <= _BYTES_AT_ONCE // 4:
        return map(encode, fields)
    return thread_map(encode, fields, ahead=min(2 * cores(), _BYTES_AT_ONCE // largest))


def _encode_field(field: Any, dtype: str, chunk_rows: int) -> _EncodedField:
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
    least_saving = _LEAST_SAVING if chunk_rows <= packed_tables.CHUNK_ROWS else 0
    encode = partial(compressor_for(dtype, chunk_rows).encode, least_saving=least_saving)
    chunks = columns.reshape(-1, chunk_rows)
    step = max(1, _STRETCH_BYTES // (chunk_rows * columns.itemsize))
    stretches = [chunks[first : first + step] for first in range(0, len(chunks), step)]
    each = thread_map if cores() > 1 else map
    return _EncodedField(list(each(encode, stretches)), array_fingerprint(values), bounds)


def _transpose(values: np.ndarray, out: np.ndarray) -> None:
    """Copy a tile at a time, since NumPy passes over its source once for each column."""
    rows, width = values.shape
    step = max(1, _TILE_BYTES // (width * values.itemsize) if width > 1 else rows)
    for start in range(0, rows, step):
        out[:, start : start + step] = values[start : start + step].T
