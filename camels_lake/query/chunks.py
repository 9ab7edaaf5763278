"""How lazy arrays are cut along their first axis."""

import math

import dask.array as da

from camels_lake.results.result import ResultVariable

_CHUNK_BYTES = 128 << 20


def rows_per_chunk(variable: ResultVariable) -> int:
    row_bytes = math.prod(variable.data.shape[1:]) * variable.data.dtype.itemsize
    return max(1, _CHUNK_BYTES // max(1, row_bytes))


def row_slices(length: int, step: int) -> list[slice]:
    """Consecutive slices that cover `length` rows; one empty slice if there are none."""
    return [slice(start, min(start + step, length)) for start in range(0, max(1, length), step)]


def evenly_chunked(array: da.Array, rows: int) -> da.Array:
    """Zarr stores only equal chunks, which the pieces of ragged data are not."""
    return array.rechunk({0: rows}, method="tasks") if len(array) else array[:0]
