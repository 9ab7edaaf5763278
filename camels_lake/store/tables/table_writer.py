"""The writer of packed tables, whose format `packed_tables.py` describes."""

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

_CHUNKS_PER_SHARD = 1 << 13  # at the default chunk length; a shard has at least one whole column
_MOST_BOUNDED_CHUNKS = 256  # the bounds of a longer table would slow the opening of its manifest
_LEAST_TASK_BYTES = 256 << 10  # a smaller field is encoded sooner than it is handed to a thread
# Positions and velocities shrink by under a tenth, and then take five times as long to decode. So a
# catalog's chunk is compressed only if that saves this share. Maps are large, and are always
# compressed.
_LEAST_SAVING = 1 / 8
_BYTES_AT_ONCE = 64 << 20  # of the fields that are being encoded
_BATCH_BYTES = 2 << 20
_TILE_BYTES = 256 << 10


class _EncodedField(NamedTuple):
    """One field's compressed chunks, with its fingerprint and the bounds of each chunk."""

    batches: list[EncodedChunks]  # of its chunks, column by column
    fingerprint: str
    bounds: bytes


def write_packed_table(
    storage: Storage, path: str, fields: Mapping[str, Any], height: int | None = None
) -> PackedTable:
    """Write arrays of equal length as a packed table at `path`, and return its description.

    `height` is the number of rows in a chunk. Each field is converted to a NumPy array only when it
    is written, so a lazy array may load its values then. Only the shards are written, not
    `zarr.json` or a manifest.
    """
    [rows] = {values.shape[0] for values in fields.values()} or {0}
    height = height or packed_tables.CHUNK_ROWS
    chunk_rows = min(height, max(1, rows))
    chunks_per_shard = _CHUNKS_PER_SHARD * packed_tables.CHUNK_ROWS // height
    chunks = -(-rows // chunk_rows)
    by_dtype: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, values in fields.items():
        by_dtype[values.dtype.name][name] = values
    retain_freed_blocks()
    groups: dict[str, DtypeGroup] = {}
    written: dict[str, PackedField] = {}
    for dtype, group_fields in sorted(by_dtype.items()):
        columns = sum(math.prod(values.shape[1:]) for values in group_fields.values())
        columns_per_shard = min(columns, max(1, chunks_per_shard // max(1, chunks)))
        group = DtypeGroup(f"{path}/{dtype}", columns_per_shard, shard_sizes=[])
        group, descriptions = _write_dtype_group(
            storage, group, group_fields, dtype, chunk_rows, chunks
        )
        written |= descriptions
        if rows:
            groups[dtype] = group
    return PackedTable.from_fields(
        rows, chunk_rows, groups, {name: written[name] for name in fields}
    )


def _write_dtype_group(
    storage: Storage,
    group: DtypeGroup,
    fields: dict[str, Any],
    dtype: str,
    chunk_rows: int,
    chunks: int,
) -> tuple[DtypeGroup, dict[str, PackedField]]:
    """Write the fields of one dtype, whose columns have `chunks` chunks each.

    Returns `group` with its shard sizes filled in, and the description of each field.
    """
    widths = [math.prod(values.shape[1:]) for values in fields.values()]
    per_shard = group.columns_per_shard * chunks
    summaries: list[tuple[str, bytes]] = []
    sizes: list[np.ndarray] = []

    def batches() -> Generator[EncodedChunks]:
        """Yield the fields' encoded chunks, in order.

        Appends each field's (fingerprint, bounds) to `summaries`, and its chunks' sizes to `sizes`.
        """
        for field in _encode_fields(list(fields.values()), dtype, chunk_rows):
            summaries.append((field.fingerprint, field.bounds))
            sizes.extend(batch.sizes for batch in field.batches)
            yield from field.batches

    with closing(batches()) as stream:
        if chunks:
            shard_sizes = write_shards(
                storage, group.shard_key, stream, sum(widths) * chunks, per_shard
            )
            group = msgspec.structs.replace(group, shard_sizes=shard_sizes)
        next(stream, None)  # fields without rows yield nothing, but must still be described
    if 0 < chunks <= _MOST_BOUNDED_CHUNKS:
        locations = _chunk_locations(np.concatenate(sizes), per_shard)
    else:
        locations = np.empty((0, 2), LOCATION_DTYPE)
    descriptions, first = {}, 0
    for (name, values), width, summary in zip(fields.items(), widths, summaries, strict=True):
        field_locations = locations[first * chunks : (first + width) * chunks].tobytes()
        descriptions[name] = PackedField(dtype, first, values.shape[1:], *summary, field_locations)
        first += width
    return group, descriptions


def _chunk_locations(sizes: np.ndarray, per_shard: int) -> np.ndarray:
    """Return each chunk's offset in its shard and its size, with shape (chunks, 2).

    The result is empty if an offset does not fit in `LOCATION_DTYPE`.
    """
    offsets = sizes.cumsum() - sizes
    offsets -= offsets[::per_shard].repeat(per_shard)[: len(sizes)]
    if (offsets + sizes).max() > np.iinfo(LOCATION_DTYPE).max:
        return np.empty((0, 2), LOCATION_DTYPE)
    return np.column_stack([offsets, sizes]).astype(LOCATION_DTYPE)


def _encode_fields(fields: list[Any], dtype: str, chunk_rows: int) -> Iterator[_EncodedField]:
    """Yield the fields encoded, in order: several at once if their size makes that worthwhile."""
    encode = partial(_encode_field, dtype=dtype, chunk_rows=chunk_rows)
    largest = max(math.prod(field.shape) * field.dtype.itemsize for field in fields)
    if cores() == 1 or not _LEAST_TASK_BYTES <= largest <= _BYTES_AT_ONCE // 4:
        return map(encode, fields)
    return thread_map(encode, fields, ahead=min(2 * cores(), _BYTES_AT_ONCE // largest))


def _encode_field(field: Any, dtype: str, chunk_rows: int) -> _EncodedField:
    """Split a field into columns and chunks, and compress those on all cores.

    The result also has the field's fingerprint and, unless there are very many chunks, the minimum
    and maximum of each.
    """
    values = np.ascontiguousarray(np.asarray(field), dtype)
    rows, width = len(values), math.prod(values.shape[1:])
    starts = np.arange(0, rows, chunk_rows)
    columns = np.empty((width, len(starts) * chunk_rows), dtype)
    _transpose(values.reshape(rows, width), columns[:, :rows])
    columns[:, rows:] = 0
    bounds = b""
    if 0 < len(starts) <= _MOST_BOUNDED_CHUNKS:
        extremes = [
            extreme.reduceat(columns[:, :rows], starts, axis=1) for extreme in (np.fmin, np.fmax)
        ]
        bounds = np.stack(extremes, axis=1).tobytes()
    least_saving = _LEAST_SAVING if chunk_rows <= packed_tables.CHUNK_ROWS else 0
    encode = partial(compressor_for(dtype, chunk_rows).encode, least_saving=least_saving)
    chunks = columns.reshape(-1, chunk_rows)
    step = max(1, _BATCH_BYTES // (chunk_rows * columns.itemsize))
    chunk_batches = [chunks[first : first + step] for first in range(0, len(chunks), step)]
    map_batches = thread_map if cores() > 1 else map
    encoded = list(map_batches(encode, chunk_batches))
    return _EncodedField(encoded, array_fingerprint(values), bounds)


def _transpose(values: np.ndarray, out: np.ndarray) -> None:
    """Write the transpose of `values` (rows, width) into `out` (width, rows).

    It is copied a tile at a time, since NumPy would pass over the whole source for each column.
    """
    rows, width = values.shape
    step = max(1, _TILE_BYTES // (width * values.itemsize) if width > 1 else rows)
    for start in range(0, rows, step):
        out[:, start : start + step] = values[start : start + step].T
