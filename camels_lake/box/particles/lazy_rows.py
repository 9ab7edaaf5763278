"""Wrap rows of a stored column so that xarray decodes them only if they are used.

This is the one module that uses `xarray.core.indexing`, which is not a public interface. xarray
has no public way to wrap an array lazily, other than to open a whole Dataset through a backend or
to use Dask. A test of `Box.blocks` fails if the wrappers change.
"""

from typing import Any

import numpy as np
from xarray.backends import BackendArray
from xarray.core import indexing

from camels_lake.store.arrays.columns import ColumnReader


class _StoredRows(BackendArray):
    """A range of rows of a one-dimensional column, which is decoded whenever it is indexed."""

    def __init__(self, reader: ColumnReader, start: int, stop: int) -> None:
        """Keep the range of rows and set `shape` and `dtype`, without reading."""
        self._reader, self._rows = reader, range(start, stop)
        self.shape, self.dtype = (stop - start,), np.dtype(reader.column.dtype)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        """Read one row for an integer index. For any other, read the whole range and index it."""
        [index] = key.tuple
        if isinstance(index, int):  # a loop over particles must not decode all rows for each
            row = self._rows[index]
            return self._reader.read(row, row + 1).reshape(())
        return self._reader.read(self._rows.start, self._rows.stop)[index]


class _PickledByValue(indexing.CopyOnWriteArray):
    """A lazy array that pickles its values, not their path in the lake, which may be dropped."""

    def __reduce__(self) -> tuple[object, ...]:
        """Read all the values, and pickle them as an array in memory."""
        return indexing.CopyOnWriteArray, (np.asarray(self),)


def lazy_rows(reader: ColumnReader, start: int, stop: int) -> indexing.MemoryCachedArray:
    """Return rows of a one-dimensional column as a lazy array, as `xarray.open_dataset` does."""
    stored: Any = indexing.LazilyIndexedArray(_StoredRows(reader, start, stop))
    return indexing.MemoryCachedArray(_PickledByValue(stored))
