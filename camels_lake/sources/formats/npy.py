"""Read parts of a NumPy `.npy` file, on any file system."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from camels_lake.errors import UnfinishedError
from camels_lake.sources.filesystem import FileSystem

_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}
_FORTRAN_BLOCK_BYTES = 64 << 20


@dataclass(frozen=True)
class NpyFile:
    """A `.npy` file and what its header says. `offset` is the byte at which its values begin."""

    path: Path
    filesystem: FileSystem
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    offset: int

    @classmethod
    def open(cls, path: Path, filesystem: FileSystem) -> "NpyFile":
        """Read a file's header. Raise `UnfinishedError` if it has none, or the wrong length."""
        with filesystem.open(path) as file:
            try:
                header = _HEADER_READERS[np.lib.format.read_magic(file)](file)
            except (ValueError, KeyError) as error:
                raise UnfinishedError(f"{path} is not a NumPy array. Download it again.") from error
            array = cls(path, filesystem, *header, file.tell())
        size = filesystem.status(path).size
        expected_size = array.offset + math.prod(array.shape) * array.dtype.itemsize
        if size != expected_size and not array.dtype.hasobject:
            raise UnfinishedError(
                f"{path} has {size:,} bytes, but its header calls for {expected_size:,}. "
                "Download it again."
            )
        return array

    @property
    def native_dtype(self) -> np.dtype:
        """The dtype of the values that are returned, which has this machine's byte order."""
        return self.dtype.newbyteorder("=")

    def last_values(self, count: int) -> np.ndarray:
        """Read the last `count` values in the file, as a flat array."""
        return self._read_values(math.prod(self.shape) - count, count)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Read `array[start:stop]`, in C order."""
        length, *row_shape = self.shape
        row_size = math.prod(row_shape)
        if not self.fortran_order:
            values = self._read_values(start * row_size, (stop - start) * row_size)
            return values.reshape(-1, *row_shape)
        # In Fortran order, each row is scattered over the whole file.
        step = max(1, _FORTRAN_BLOCK_BYTES // (length * self.dtype.itemsize))
        transposed = np.empty((row_size, stop - start), self.native_dtype)
        for first in range(0, row_size, step):
            block = self._read_values(first * length, min(step, row_size - first) * length)
            transposed[first : first + step] = block.reshape(-1, length)[:, start:stop]
        return np.ascontiguousarray(transposed.reshape(*row_shape[::-1], -1).T)

    def _read_values(self, first: int, count: int) -> np.ndarray:
        """Read `count` consecutive values of the file, from the one with index `first`."""
        values = np.empty(count, self.dtype)
        file: Any
        with self.filesystem.open(self.path) as file:
            file.seek(self.offset + first * self.dtype.itemsize)
            if file.readinto(values.view(np.uint8).data) != values.nbytes:
                raise UnfinishedError(f"{self.path} ends early. Download it again.")
        return values.astype(self.native_dtype, copy=False)
