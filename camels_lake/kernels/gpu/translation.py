"""Turning Python into CUDA, so that both devices run one source for every rule.

Kernels here, and the `inline` helpers that they call, keep to what `cupyx.jit` can translate:
scalars, one type for each variable, no chained comparisons, and the NumPy names below.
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
    """CuPy warns that its translator is experimental, and of any decorator that is not its own."""
    with _translating, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "cupyx.jit.rawkernel is experimental")
        warnings.filterwarnings("ignore", "Decorator .* may not supported in JIT")
        yield


@cache
def _translate(function: Any, device: bool) -> Any:
    """The function, with its NumPy and its Numba helpers swapped for their CUDA twins."""
    names = function.__globals__ | {"np": _NUMPY, "abs": cupy.absolute}
    for name in function.__code__.co_names:
        if helper := getattr(names.get(name), "py_func", None):
            names[name] = _translate(helper, True)
    twin = types.FunctionType(function.__code__, names, function.__name__)
    # NumPy's rules keep literals in float64, as they are on the processor.
    return jit.rawkernel(mode="numpy", device=device)(twin)


class GpuKernel:
    """A function that each GPU thread runs. It is compiled at its first launch."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function

    def launch(self, blocks: int, threads: int, *arguments: Any) -> None:
        if blocks:
            with _without_jit_warnings():
                _translate(self.function, False)((blocks,), (threads,), arguments)

    def launch_per_item(self, count: int, *arguments: Any, threads: int = 256) -> None:
        """Launch at least `count` threads. The kernel gets `count` first, and ignores the rest."""
        self.launch(-(-count // threads), threads, count, *arguments)
