"""Reducing groups of a table's rows, a block of whole groups at a time."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
import xarray as xr

from camels_lake.schema.products import ROW
from camels_lake.stats.arrays import nan_percentiles

# A reducer takes rows and the first row of each group among them, and returns a row for each group.
Reducer = Callable[[np.ndarray, np.ndarray], np.ndarray]

_BLOCK_VALUES = 1 << 20  # about this many values of a column are reduced at once
_BLOCKS_AT_ONCE = 4  # that are read together for a user's function


def _count(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the number of values in each group that are not NaN."""
    return np.add.reduceat(values == values, starts, dtype=np.int64)


def _sum(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the sum of each group in 64 bits, skipping NaN."""
    if values.dtype.kind != "f":
        return np.add.reduceat(values, starts, dtype=np.int64)
    return np.add.reduceat(np.where(np.isnan(values), 0, values), starts, dtype=np.float64)


def _mean(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the mean of each group, skipping NaN."""
    return _sum(values.astype(np.float64, copy=False), starts) / _count(values, starts)


def _std(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the standard deviation of each group about its own mean, skipping NaN."""
    means = _mean(values, starts)
    squares = (values - means.repeat(np.diff(starts, append=len(values)), axis=0)) ** 2
    return np.where(np.isfinite(means), np.sqrt(_mean(squares, starts)), np.nan)


def _median(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the median of each group, skipping NaN."""
    groups = np.split(np.moveaxis(values, 0, -1), starts[1:], axis=-1)
    return np.stack([nan_percentiles(group, [50])[..., 0] for group in groups])


REDUCERS: dict[str, Reducer] = {
    "count": _count,
    "sum": _sum,
    "mean": _mean,
    "median": _median,
    "min": np.fmin.reduceat,
    "max": np.fmax.reduceat,
    "std": _std,
}


class Stretches(NamedTuple):
    """Stretches of consecutive rows that have the same labels."""

    lengths: np.ndarray
    labels: list[np.ndarray]  # for each column of labels, its value in each stretch

    @classmethod
    def of(cls, columns: Sequence[xr.Variable]) -> "Stretches":
        """Find the stretches of some columns, among which scalars label every row.

        Lazy columns are computed now, block by block.
        """
        found = cls._of_arrays([column.data for column in columns if column.ndim])
        count, varying = len(found.lengths), iter(found.labels)
        labels = [next(varying) if c.ndim else np.repeat(c.values, count) for c in columns]
        return cls(found.lengths, labels)

    @classmethod
    def _of_arrays(cls, arrays: list[Any]) -> "Stretches":
        """Return the stretches of NumPy or Dask arrays."""
        lazy = [array for array in arrays if isinstance(array, da.Array)]
        if not lazy:
            return cls._of_block(*map(np.asarray, arrays))
        blocks = [
            da.asarray(array, chunks=lazy[0].chunks, name=False)
            .rechunk(lazy[0].chunks)
            .to_delayed()
            for array in arrays
        ]
        found = dask.compute(*map(dask.delayed(cls._of_block), *blocks))
        labels = zip(*(block.labels for block in found), strict=True)
        lengths = np.concatenate([block.lengths for block in found])
        return cls(lengths, list(map(np.concatenate, labels)))

    @classmethod
    def _of_block(cls, *columns: np.ndarray) -> "Stretches":
        """Return the stretches of columns that are in memory."""
        # Comparing neighbours is much quicker than sorting or hashing text.
        is_first = np.arange(len(columns[0])) == 0
        for column in columns:
            is_first[1:] |= column[1:] != column[:-1]
        firsts = np.flatnonzero(is_first)
        return cls(np.diff(firsts, append=len(is_first)), [column[firsts] for column in columns])


class RowGroups:
    """The rows of a table that belong to each cell of a result.

    `cells` gives the flat index of the cell of each stretch of rows, and `lengths` its rows.
    """

    def __init__(self, cells: np.ndarray, lengths: np.ndarray) -> None:
        """Find each group's rows, and the order that brings them together if they are apart."""
        self._order = None
        firsts = np.flatnonzero(np.diff(cells, prepend=-1))
        if len(np.unique(cells)) < len(firsts):  # as after sorting the table by a column
            self._order = cells.repeat(lengths).argsort(kind="stable")
            by_cell = cells.argsort(kind="stable")
            cells, lengths = cells[by_cell], lengths[by_cell]
            firsts = np.flatnonzero(np.diff(cells, prepend=-1))
        self.cells = cells[firsts]  # of each group, in the order of the rows
        self._bounds = np.append(0, lengths.cumsum())[np.append(firsts, len(cells))]

    def reduce(self, values: Any, reducer: Reducer, empty: np.ndarray) -> Any:
        """Return `reducer` of the rows of each cell, over (cell, ...), lazily if `values` are lazy.

        `empty` has the value of each cell if it gets no rows: 0 or NaN.
        """
        dtype = _apply(reducer, np.ones(1, values.dtype), np.zeros(1, int)).dtype
        if np.isnan(np.delete(empty, self.cells)).any() and dtype.kind != "f":
            dtype = np.dtype(np.float64)
        place = partial(_place_in_cells, self.cells, empty, dtype)
        if not len(self.cells):
            return place(np.empty((0, *values.shape[1:]), dtype))
        if self._order is not None:
            values = values[self._order]
        blocks = self._blocks(values[:1].size)
        if not isinstance(values, da.Array):
            parts = [_apply(reducer, values[b[0] : b[-1]], b[:-1] - b[0]) for b in blocks]
            return place(np.concatenate(parts))
        rows = tuple(int(bounds[-1] - bounds[0]) for bounds in blocks)
        whole_groups = values.rechunk((rows, *values.chunks[1:]), method="tasks")
        starts = da.from_array(
            np.concatenate([bounds[:-1] - bounds[0] for bounds in blocks]),
            (tuple(len(bounds) - 1 for bounds in blocks),),
        )
        axes, meta = tuple(range(values.ndim)), np.empty((0,) * values.ndim, dtype)
        reduced = da.blockwise(
            *(partial(_apply, reducer), axes, whole_groups, axes, starts, (0,)),
            adjust_chunks={0: starts.chunks[0]},
            align_arrays=False,
            meta=meta,
            token="reduce-rows",
        )
        chunks = ((len(empty),), *values.chunks[1:])
        return reduced.rechunk({0: -1}, method="tasks").map_blocks(place, chunks=chunks, meta=meta)

    def tables(self, table: Any) -> Iterator[Any]:
        """Yield each group's rows of an xarray table, in memory, in the order of `cells`."""
        if self._order is not None:
            table = table.isel({ROW: self._order})
        row_size = table.isel({ROW: slice(1)}).nbytes // 8
        for bounds in self._blocks(row_size // _BLOCKS_AT_ONCE):
            block = table.isel({ROW: slice(bounds[0], bounds[-1])}).compute()
            for start, stop in itertools.pairwise((bounds - bounds[0]).tolist()):
                yield block.isel({ROW: slice(start, stop)})

    def _blocks(self, row_size: int) -> list[np.ndarray]:
        """Divide the groups into blocks, and return the bounds of the groups in each block."""
        numbers = self._bounds[:-1] * max(row_size, 1) // _BLOCK_VALUES
        firsts = [*np.flatnonzero(np.diff(numbers, prepend=-1)).tolist(), len(numbers)]
        return [self._bounds[first : last + 1] for first, last in itertools.pairwise(firsts)]


def _apply(reducer: Reducer, values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return what `reducer` gives, without warnings of groups that are all NaN or infinite."""
    with np.errstate(invalid="ignore"):
        return reducer(values, starts)


def _place_in_cells(
    cells: np.ndarray, empty: np.ndarray, dtype: np.dtype, reduced: np.ndarray
) -> np.ndarray:
    """Return an array with the rows of `reduced` at `cells`, and those of `empty` elsewhere."""
    result = np.zeros((len(empty), *reduced.shape[1:]), dtype)
    if dtype.kind == "f":
        result[np.isnan(empty)] = np.nan
    result[cells] = reduced
    return result
