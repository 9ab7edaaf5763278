"""Translating Python functions to CUDA, so that the CPU and the GPU share their `inline` helpers.

GPU kernels, and the helpers that they call, keep to what `cupyx.jit` can translate: scalars, one
type for each variable, no chained comparisons, and the NumPy names below. Their variables keep
their names in the CUDA source, so none may be named like a C++ keyword.
"""

import threading
import types
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import cupy
import numpy as np
from cupyx import jit

_NUMPY = types.SimpleNamespace(
    floor=cupy.floor,
    rint=cupy.rint,
    sqrt=cupy.sqrt,
    inf=np.inf,
    **{name: getattr(np, name) for name in ("float32", "float64", "int32", "int64", "uint64")},
)
_translating = threading.RLock()


@contextmanager
def _without_jit_warnings() -> Iterator[None]:
    """Hide CuPy's warnings that its translator is experimental and that decorators are foreign."""
    with _translating, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "cupyx.jit.rawkernel is experimental")
        warnings.filterwarnings("ignore", "Decorator .* may not supported in JIT")
        yield


@cache
def _translate(function: Any, device: bool) -> Any:
    """Return a function as a CuPy kernel, or as a device function if `device` is true.

    It is a copy in which NumPy and the Numba helpers are replaced by their CUDA equivalents.
    """
    names = function.__globals__ | {"np": _NUMPY, "abs": cupy.absolute}
    for name in function.__code__.co_names:
        if helper := getattr(names.get(name), "py_func", None):
            names[name] = _translate(helper, True)
    copy = types.FunctionType(function.__code__, names, function.__name__)
    # NumPy's rules keep literals in float64, as they are on the CPU.
    return jit.rawkernel(mode="numpy", device=device)(copy)


class GpuKernel:
    """A decorator for a function that each GPU thread runs. It is compiled at its first launch.

    The result is not callable: run it with `launch` or `launch_per_item`.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function

    def launch(self, blocks: int, threads: int, *arguments: Any) -> None:
        """Launch the kernel on `blocks` blocks of `threads` threads, unless `blocks` is zero."""
        if blocks:
            with _without_jit_warnings():
                _translate(self.function, False)((blocks,), (threads,), arguments)

    def launch_per_item(self, count: int, *arguments: Any, threads: int = 256) -> None:
        """Launch a thread for each of `count` items, with `count` as the kernel's first argument.

        Threads come in whole blocks, so the kernel must ignore the threads beyond `count`.
        """
        self.launch(-(-count // threads), threads, count, *arguments)
