"""Running kernels without a GPU: CuPy translates them as usual, and g++ compiles that source."""

import ctypes
import platform
import subprocess
from pathlib import Path

import numpy as np

from tests.gpu import cupy_internals
from tests.gpu.simulated_cupy import SimulatedArray

# NVRTC fuses products with sums, which changes their rounding, so g++ has to as well.
_FUSING = ["-ffp-contract=fast"]
if platform.machine() == "x86_64":
    _FUSING.append("-march=native")


class Launcher:
    """A stand-in for calling a CuPy kernel. `translations` keeps each kernel's CUDA source."""

    def __init__(self, folder):
        self.folder = folder
        self.translations = {}
        self._libraries = {}

    def launch(self, state, kernel, grid, block, arguments):
        """Run a kernel on the CPU, compiling it if necessary, and record the arrays it used."""
        assert 0 < grid[0] < 2**31
        assert 0 < block[0] <= 1024
        kinds = tuple(map(_cuda_type, arguments))
        function = cupy_internals.python_function(kernel)
        key = function, kinds
        if key not in self._libraries:
            result = cupy_internals.translate(kernel, kinds)
            self.translations[key] = result
            self._libraries[key] = self._build(result, kinds)
        buffers = []
        for argument, kind in zip(arguments, kinds, strict=True):
            plain = argument._values if isinstance(argument, SimulatedArray) else argument
            buffers += [np.asarray(plain, kind.dtype), np.array(np.shape(plain), np.int64)]
        arrays = [
            argument._values for argument in arguments if isinstance(argument, SimulatedArray)
        ]
        before = [array.tobytes() for array in arrays]
        pointers = (ctypes.c_void_p * len(buffers))(*(array.ctypes.data for array in buffers))
        failed = self._libraries[key].run(*grid, *block, pointers)
        assert not failed, f"{function.__name__} reached outside an array"
        written = [new for new, old in zip(arrays, before, strict=True) if new.tobytes() != old]
        state.use(arrays, written)

    def _build(self, result, kinds):
        """Compile a kernel's CUDA source with g++, and load it as a library with `run`."""
        passed = ", ".join(
            f"{kind}{{({kind.child_type}*)p[{2 * n}], (long long*)p[{2 * n + 1}]}}"
            if isinstance(kind, cupy_internals.ArrayType)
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
    """Return the CUDA type of a kernel's argument, which must be a contiguous array or a scalar."""
    if isinstance(argument, SimulatedArray):
        assert argument.flags.c_contiguous
        return cupy_internals.array_type(argument)
    assert np.isscalar(argument), f"{type(argument)} cannot be passed to a kernel"
    return cupy_internals.scalar_type(argument)
