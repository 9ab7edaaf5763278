"""What stands for the values of a box that failed."""

from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


class Failure(NDArrayOperatorsMixin):
    """A block that raises its box's error once its values are wanted.

    Dask abandons a computation at the first task that raises. This passes through slicing and
    arithmetic instead, so the other boxes finish, and reach the cache, before the error does.
    """

    def __init__(self, error: Exception, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.error, self.shape, self.dtype, self.ndim = error, shape, dtype, len(shape)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self.error

    def __getattr__(self, name: str) -> NoReturn:
        # Dask looks for `flags` after slicing, and does without.
        if name.startswith("_") or name == "flags" or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        raise self.error

    def __getitem__(self, index: Any) -> "Failure":
        return Failure(self.error, np.broadcast_to(0, self.shape)[index].shape, self.dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method != "__call__" or ufunc.nout != 1 or ufunc.signature or "out" in kwargs:
            raise self.error
        shape = np.broadcast_shapes(*(getattr(item, "shape", ()) for item in inputs))
        return Failure(self.error, shape, self.dtype)
