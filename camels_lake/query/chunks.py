"""Dividing lazy arrays into chunks along their first axis."""

import math
from typing import Any

import dask.array as da
import xarray as xr

from camels_lake.results.result import ResultVariable

_CHUNK_BYTES = 128 << 20


def rows_per_chunk(variable: ResultVariable) -> int:
    """Return how many rows of a variable fit in a Dask chunk of 128 MiB, but at least one."""
    row_bytes = math.prod(variable.data.shape[1:]) * variable.data.dtype.itemsize
    return max(1, _CHUNK_BYTES // max(1, row_bytes))


def row_slices(length: int, step: int) -> list[slice]:
    """Return consecutive slices of `step` rows that cover `length`; one empty slice for 0 rows."""
    return [slice(start, min(start + step, length)) for start in range(0, max(1, length), step)]


def evenly_chunked(array: da.Array, rows: int) -> da.Array:
    """Return an array rechunked to `rows` rows a chunk, since Zarr can store only equal chunks."""
    return array.rechunk({0: rows}, method="tasks") if len(array) else array[:0]


def with_appendable_chunks(result: Any) -> Any:
    """Ask Zarr to store each run of a lazy result in its own chunks, in place, and return it.

    A brief statistic computes several runs in a chunk. If the store had those chunks, xarray would
    refuse to append other runs, whose chunks would overlap them.
    """
    variables = result.variables if isinstance(result, xr.Dataset) else result.coords.variables
    for variable in [*variables.values(), *([] if isinstance(result, xr.Dataset) else [result])]:
        if variable.chunks and "run" in variable.dims:
            sizes = dict(zip(variable.dims, map(max, variable.chunks), strict=True))
            if sizes["run"] > 1 and all(sizes.values()):
                variable.encoding["chunks"] = tuple((sizes | {"run": 1}).values())
    return result
