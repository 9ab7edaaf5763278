"""Writes a table as a sheet, in the layout that `sheets.py` describes and reads."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from camels_lake.resources import in_order
from camels_lake.store import sheets
from camels_lake.store.shards import EncodedChunks, write_shards
from camels_lake.store.sheets import PLACE, Pack, Sheet, SheetField, compressor_for, fingerprint_of
from camels_lake.store.storage import Storage

_CHUNKS_PER_SHARD = 1 << 13  # of the usual height, or those of one column, if that has more
_CHUNKS_PER_TASK = 64
_MOST_BOUNDED_CHUNKS = 256  # the bounds of a longer sheet would slow the opening of its manifest


def write_sheet(
    storage: Storage, path: str, fields: Mapping[str, Any], height: int | None = None
) -> Sheet:
    """Store arrays of equal length. Each is turned into a NumPy array only when it is written."""
    [rows] = {values.shape[0] for values in fields.values()} or {0}
    height = height or sheets.CHUNK_ROWS
    chunk_rows, most = min(height, max(1, rows)), _CHUNKS_PER_SHARD * sheets.CHUNK_ROWS // height
    chunks = -(-rows // chunk_rows)
    written: dict[str, SheetField] = {}

    def encoded(names: list[str], dtype: str, per_shard: int) -> Iterator[EncodedChunks]:
        first, offset = 0, 0
        # Few large chunks go to the threads a field at a time, and many a stretch at a time.
        each = (
            in_order if chunk_rows > sheets.CHUNK_ROWS and chunks <= _MOST_BOUNDED_CHUNKS else map
        )
        outcomes = each(lambda name: _encode(fields[name], dtype, chunk_rows), names)
        for name, (parts, fingerprint, bounds) in zip(names, outcomes, strict=True):
            places = []
            sizes = (size for part in parts for size in part.sizes.tolist())
            for slot, size in enumerate(sizes if bounds else (), first * chunks):
                offset = offset if slot % per_shard else 0
                places.append((offset, size))
                offset += size
            index = np.array(places, PLACE).tobytes() if offset < 1 << 32 else b""
            written[name] = SheetField(
                dtype, first, fields[name].shape[1:], fingerprint, bounds, index
            )
            first += written[name].width
            yield from parts

    packs = {}
    for dtype in sorted({values.dtype.name for values in fields.values()}):
        names = [name for name, values in fields.items() if values.dtype.name == dtype]
        columns = sum(math.prod(fields[name].shape[1:]) for name in names)
        pack = Pack(f"{path}/{dtype}", min(columns, max(1, most // max(1, chunks))), [])
        per_shard = pack.columns_per_shard * chunks
        stream = encoded(names, dtype, per_shard)
        if rows:
            sizes = write_shards(storage, pack.shard_key, stream, columns * chunks, per_shard)
            packs[dtype] = msgspec.structs.replace(pack, shard_sizes=sizes)
        next(stream, None)
    return Sheet(rows, chunk_rows, packs, {name: written[name] for name in fields})


def _encode(field: Any, dtype: str, chunk_rows: int) -> tuple[list[EncodedChunks], str, bytes]:
    """A field's chunks, column by column, then its fingerprint and its bounds."""
    values = np.ascontiguousarray(np.asarray(field), dtype)
    rows, width = len(values), math.prod(values.shape[1:])
    starts = np.arange(0, rows, chunk_rows)
    columns = np.empty((width, len(starts) * chunk_rows), dtype)
    columns[:, :rows], columns[:, rows:] = values.reshape(rows, width).T, 0
    bounds = b""
    if 0 < len(starts) <= _MOST_BOUNDED_CHUNKS:
        ends = [end.reduceat(columns[:, :rows], starts, axis=1) for end in (np.fmin, np.fmax)]
        bounds = np.stack(ends, axis=1).tobytes()
    chunks, encode = columns.reshape(-1, chunk_rows), compressor_for(dtype, chunk_rows).encode
    stretches = [
        chunks[at : at + _CHUNKS_PER_TASK] for at in range(0, len(chunks), _CHUNKS_PER_TASK)
    ]
    return list(in_order(encode, stretches)), fingerprint_of(values), bounds
