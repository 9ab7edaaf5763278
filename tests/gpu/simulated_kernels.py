"""Running kernels without a GPU: CuPy translates them as usual, and g++ compiles that source."""

import ctypes
import platform
import subprocess
from pathlib import Path

import numpy as np
from cupyx.jit import _compile, _cuda_typerules, _cuda_types

from tests.gpu.simulated_cupy import OnCard

# NVRTC fuses products with sums, which changes their rounding, so g++ has to as well.
_FUSING = ["-ffp-contract=fast", *(["-march=native"] if platform.machine() == "x86_64" else [])]


class Launcher:
    """Takes the place of a CuPy kernel's call. Keeps the CUDA source of each that was run."""

    def __init__(self, folder):
        self.folder = folder
        self.translations = {}
        self._libraries = {}

    def launch(self, state, kernel, grid, block, arguments):
        assert 0 < grid[0] < 2**31
        assert 0 < block[0] <= 1024
        kinds = tuple(map(_cuda_type, arguments))
        key = kernel._func, kinds
        if key not in self._libraries:
            attributes = ['extern "C"', "__global__"]
            result = _compile.transpile(key[0], attributes, kernel._mode, kinds, _cuda_types.void)
            self.translations[key] = result
            self._libraries[key] = self._build(result, kinds)
        held = []
        for argument, kind in zip(arguments, kinds, strict=True):
            plain = argument._values if isinstance(argument, OnCard) else argument
            held += [np.asarray(plain, kind.dtype), np.array(np.shape(plain), np.int64)]
        arrays = [argument._values for argument in arguments if isinstance(argument, OnCard)]
        before = [array.tobytes() for array in arrays]
        pointers = (ctypes.c_void_p * len(held))(*(array.ctypes.data for array in held))
        failed = self._libraries[key].run(*grid, *block, pointers)
        assert not failed, f"{kernel._func.__name__} reached outside an array"
        written = [new for new, old in zip(arrays, before, strict=True) if new.tobytes() != old]
        state.use(arrays, written)

    def _build(self, result, kinds):
        passed = ", ".join(
            f"{kind}{{({kind.child_type}*)p[{2 * n}], (long long*)p[{2 * n + 1}]}}"
            if isinstance(kind, _cuda_types.CArray)
            else f"*({kind}*)p[{2 * n}]"
            for n, kind in enumerate(kinds)
        )
        code = "\n".join(line for line in result.code.splitlines() if "#include" not in line)
        source = self.folder / f"kernel{len(self._libraries)}.cpp"
        source.write_text(f"""#include "{Path(__file__).with_name("cuda_on_cpu.h")}"
            {code}
            static void** p;
            extern "C" int run(unsigned blocks, unsigned threads, void** arguments) {{
              p = arguments;
              auto thread = [] {{ {result.func_name}({passed}); }};
              return launch(blocks, threads, {int("__shared__" in code)}, thread);
            }}""")
        library = source.with_suffix(".so")
        command = ["g++", "-std=c++17", "-O2", *_FUSING, "-shared", "-fPIC", "-w"]
        subprocess.run([*command, source, "-o", library], check=True)
        return ctypes.CDLL(library)


def _cuda_type(argument):
    if isinstance(argument, OnCard):
        assert argument.flags.c_contiguous
        return _cuda_types.CArray(argument.dtype, argument.ndim, True, True)
    assert np.isscalar(argument), f"{type(argument)} cannot be passed to a kernel"
    return _cuda_typerules.get_ctype_from_scalar("numpy", argument)
