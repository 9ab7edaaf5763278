"""The private interfaces of CuPy that the simulated GPU needs. The package itself uses none.

CuPy has no public way to get a kernel's CUDA source without a GPU. A test in test_simulated_gpu.py
fails if one of these interfaces changes.
"""

from pathlib import Path

import cupy
from cupyx.jit import _compile, _cuda_typerules, _cuda_types
from cupyx.jit._interface import _JitRawKernel

RawKernel = _JitRawKernel  # what `cupyx.jit.rawkernel` returns; calling it launches the kernel
ArrayType = _cuda_types.CArray

# The folders and the headers with which CuPy compiles a kernel.
INCLUDE_FOLDERS = [
    str(Path(cupy.__file__).parent / "_core" / "include" / name)
    for name in ("", "cupy/_cccl/libcudacxx", "cupy/_cccl/thrust", "cupy/_cccl/cub")
]
PRELUDE = "".join(f"#include <{name}>\n" for name in cupy._core.core._cupy_header_list)


def python_function(kernel):
    """Return the Python function that a `RawKernel` was made from."""
    return kernel._func


def array_type(array):
    """Return the CUDA type of a contiguous array with 32-bit indices."""
    return ArrayType(array.dtype, array.ndim, True, True)


def scalar_type(value):
    """Return the CUDA type that a scalar argument has under NumPy's rules."""
    return _cuda_typerules.get_ctype_from_scalar("numpy", value)


def translate(kernel, argument_types):
    """Translate a `RawKernel` to CUDA. The result has the source in `code`, and a `func_name`."""
    attributes = ['extern "C"', "__global__"]
    return _compile.transpile(
        kernel._func, attributes, kernel._mode, argument_types, _cuda_types.void
    )
