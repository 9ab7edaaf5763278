"""Rows of a stored column that xarray decodes only if they are used."""

import numpy as np
from xarray.backends import BackendArray
from xarray.core import indexing

from camels_lake.store.columns import ColumnReader


class _StoredRows(BackendArray):
    def __init__(self, reader: ColumnReader, start: int, stop: int) -> None:
        self._reader, self._start, self._stop = reader, start, stop
        self.shape, self.dtype = (stop - start,), np.dtype(reader.column.dtype)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        def read(rows: tuple) -> np.ndarray:
            return self._reader.read(self._start, self._stop)[rows]

        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, read)


def lazy_rows(reader: ColumnReader, start: int, stop: int) -> indexing.MemoryCachedArray:
    """Rows of a one-dimensional column, wrapped like the arrays of `xarray.open_dataset`."""
    return indexing.MemoryCachedArray(indexing.LazilyIndexedArray(_StoredRows(reader, start, stop)))
