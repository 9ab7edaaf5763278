"""`FailedBlock`, which puts off a box's error until the other boxes of its sweep have finished."""

from typing import Any, NoReturn

import numpy as np
from dask.callbacks import Callback
from numpy.lib.mixins import NDArrayOperatorsMixin


class FailedBlock(NDArrayOperatorsMixin):
    """A stand-in for the array of a box that failed, which raises the error when it is used.

    Dask abandons a computation at the first task that raises. This object passes through slicing
    and arithmetic instead, so the other boxes finish, and are cached, before the error is raised.
    """

    def __init__(self, error: Exception, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.error, self.shape, self.dtype, self.ndim = error, shape, dtype, len(shape)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise the box's error, since there are no values to convert."""
        raise self.error

    def __getattr__(self, name: str) -> NoReturn:
        """Raise the box's error for a public attribute of arrays, else `AttributeError`."""
        # Dask looks for `flags` after slicing, but copes if there is no such attribute.
        if name.startswith("_") or name == "flags" or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        raise self.error

    def __getitem__(self, index: Any) -> "FailedBlock":
        """Return a `FailedBlock` with the same error, and the shape that this index would give."""
        return FailedBlock(self.error, np.broadcast_to(0, self.shape)[index].shape, self.dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        """Return a `FailedBlock` of the broadcast shape for a plain elementwise operation.

        Any other use of a ufunc, such as a reduction or one with `out`, raises the box's error.
        """
        if method != "__call__" or ufunc.nout != 1 or ufunc.signature or "out" in kwargs:
            raise self.error
        shape = np.broadcast_shapes(*(getattr(item, "shape", ()) for item in inputs))
        return FailedBlock(self.error, shape, self.dtype)


class _FailureCheck(Callback):
    """The Dask callback that raises a `FailedBlock`'s error if a local computation ends with one.

    Otherwise `persist` would keep such a block, and seem to have succeeded.
    """

    def _start(self, graph: Any) -> None:
        """Register this callback again, because Dask removes global ones while it computes."""
        self.register()

    def _posttask(self, key: Any, result: Any, graph: Any, state: dict[str, Any], _: Any) -> None:
        """Look through the results, once the last task has finished."""
        if not (state["waiting"] or state["ready"] or state["running"]):
            for block in state["cache"].values():
                if isinstance(block, FailedBlock):
                    raise block.error


failure_check = _FailureCheck()
