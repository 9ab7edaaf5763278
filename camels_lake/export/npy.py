"""Lazy arrays into `.npy` files, each block written by the worker that made it."""

from dataclasses import dataclass
from pathlib import Path

import dask.array as da
import numpy as np


@dataclass(frozen=True)
class _Target:
    """Plain writes, since a memory map would crash on a full disk where these raise."""

    path: Path
    header_bytes: int
    shape: tuple[int, ...]

    def __setitem__(self, place: tuple[slice, ...], block: np.ndarray) -> None:
        first = np.ravel_multi_index([span.start for span in place], self.shape)
        last = np.ravel_multi_index([span.stop - 1 for span in place], self.shape)
        assert last - first + 1 == block.size, "a block must be one stretch of the file"
        with self.path.open("r+b") as file:
            file.seek(self.header_bytes + int(first) * block.itemsize)
            file.write(np.ascontiguousarray(block).data)


def write_stacks(arrays: dict[Path, da.Array], item_dims: int) -> None:
    """Save each as a stack of items, merging its leading axes. Shared work is done once."""
    targets = []
    for path, array in arrays.items():
        shape = int(np.prod(array.shape[:-item_dims])), *array.shape[-item_dims:]
        header = {"descr": array.dtype.str, "fortran_order": False, "shape": shape}
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            targets.append(_Target(path, file.tell(), array.shape))
    da.store(list(arrays.values()), targets, lock=False)  # type: ignore[arg-type]
