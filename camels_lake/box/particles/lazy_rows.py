"""Rows of a stored column that xarray decodes only if they are used."""

from typing import Any

import numpy as np
from xarray.backends import BackendArray
from xarray.core import indexing

from camels_lake.store.arrays.columns import ColumnReader


class _StoredRows(BackendArray):
    def __init__(self, reader: ColumnReader, start: int, stop: int) -> None:
        self._reader, self._rows = reader, range(start, stop)
        self.shape, self.dtype = (stop - start,), np.dtype(reader.column.dtype)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        [index] = key.tuple
        if isinstance(index, int):  # a loop over particles must not decode all rows for each
            row = self._rows[index]
            return self._reader.read(row, row + 1).reshape(())
        return self._reader.read(self._rows.start, self._rows.stop)[index]


class _PickledByValue(indexing.CopyOnWriteArray):
    """Pickles its values rather than their place in the lake, which may later be dropped."""

    def __reduce__(self) -> tuple[object, ...]:
        return indexing.CopyOnWriteArray, (np.asarray(self),)


def lazy_rows(reader: ColumnReader, start: int, stop: int) -> indexing.MemoryCachedArray:
    """Rows of a one-dimensional column, wrapped like the arrays of `xarray.open_dataset`."""
    stored: Any = indexing.LazilyIndexedArray(_StoredRows(reader, start, stop))
    return indexing.MemoryCachedArray(_PickledByValue(stored))
