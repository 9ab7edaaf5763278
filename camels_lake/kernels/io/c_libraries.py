"""The C functions that kernels call: Blosc, CRC-32C and the system calls that read files.

Their Python wrappers take the GIL for each small chunk, so the kernels link directly to the
libraries inside those packages. No other module knows where a package keeps its library, and
tests/kernels/test_chunk_codec.py fails if one moves. Pointers are passed as integers.
"""

import ctypes
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np
from llvmlite import binding
from numba import types

from camels_lake.runtime.compiling import inline

POINTER = SIZE = types.intp


@inline
def address(array: np.ndarray, offset: int) -> np.intp:
    """Return a pointer to the byte that lies `offset` bytes into a contiguous array."""
    return np.intp(array.ctypes.data) + offset


def _load_library(package: str, *patterns: str) -> ctypes.CDLL:
    """Load the first shared library in a package that matches a pattern, without importing it."""
    spec = importlib.util.find_spec(package)
    folders = [Path(spec.origin).parent] if spec and spec.origin else []
    paths = [path for folder in folders for name in patterns for path in sorted(folder.glob(name))]
    if not paths:
        raise ImportError(f"The package {package} is missing, or lacks its compiled library.")
    return ctypes.CDLL(str(paths[0]))


def _link_function(library: ctypes.CDLL, name: str, signature: Any) -> Callable[..., int]:
    """Return a C function in a form that kernels can call.

    It is linked by name and not by address, so that Numba can cache the kernels that call it.
    """
    symbol = f"camels_lake_{name}"
    binding.add_symbol(symbol, ctypes.cast(library[name], ctypes.c_void_p).value)
    return cast(Callable[..., int], types.ExternalFunction(symbol, signature))


_system = ctypes.CDLL(None)
open_file = _link_function(_system, "open", types.intc(POINTER, types.intc))
close_file = _link_function(_system, "close", types.intc(types.intc))
pread = _link_function(_system, "pread", SIZE(types.intc, POINTER, SIZE, types.int64))
clock_gettime = _link_function(_system, "clock_gettime", types.intc(types.intc, POINTER))

# iSCSI's checksum is CRC-32C.
crc32_iscsi = _link_function(
    _load_library("isal", "isal_zlib.*.so"),
    "crc32_iscsi",
    types.uint32(POINTER, types.intc, types.uint32),
)

# Zarr's codec uses the format of Blosc 1. Blosc 2 cannot write it, but reads it twice as fast.
blosc_compress = _link_function(
    _load_library("numcodecs", "blosc.*.so"),
    "blosc_compress_ctx",
    types.intc(
        types.intc, types.intc, SIZE, SIZE, POINTER, POINTER, SIZE, POINTER, SIZE, types.intc
    ),
)
# Wheels include libblosc2 itself. Conda's extension module links to the environment's copy.
_blosc2 = _load_library("blosc2", "lib/libblosc2.so", "lib/libblosc2*.dylib", "blosc2_ext.*.so")
blosc_decompress = _link_function(
    _blosc2, "blosc2_decompress_ctx", types.intc(POINTER, POINTER, types.intc, POINTER, types.intc)
)


class _DecompressionSettings(ctypes.Structure):
    """Blosc's `blosc2_dparams`. Every field after the first is optional, and is left at zero."""

    _fields_ = (("threads", ctypes.c_int16), ("others", ctypes.c_void_p * 15))


_blosc2.blosc2_init()
_blosc2.blosc2_create_dctx.argtypes = [_DecompressionSettings]
_blosc2.blosc2_create_dctx.restype = ctypes.c_void_p
_blosc2.blosc2_free_ctx.argtypes = [ctypes.c_void_p]


class BloscContext:
    """Blosc's working memory for decompression. Only one thread may use it at a time."""

    def __init__(self) -> None:
        """Allocate a context that decompresses on the calling thread only."""
        self.pointer: int = _blosc2.blosc2_create_dctx(_DecompressionSettings(threads=1))
        if not self.pointer:
            raise MemoryError("Blosc could not allocate its working memory.")
        self._free = _blosc2.blosc2_free_ctx

    def __del__(self) -> None:
        """Free the context's memory, if it was allocated."""
        if self.pointer:
            self._free(self.pointer)
