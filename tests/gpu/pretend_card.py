"""A GPU made of NumPy and g++, under the package's real host-side code.

Kernels are translated by CuPy as for a real card, and that CUDA source is what runs. Arrays on the
card are a type of their own, which mixes with host arrays no more than CuPy's does.
"""

import ctypes
import subprocess
import types
import weakref
from contextlib import nullcontext
from pathlib import Path

import cupy
import numpy as np
from cupyx.jit import _compile, _cuda_typerules, _cuda_types


class OnCard(np.ndarray):
    def __array_ufunc__(self, ufunc, method, *inputs, out=(), **options):
        assert hasattr(cupy, ufunc.__name__), f"CuPy has no {ufunc.__name__}"
        outputs = {"out": _unwrapped(out)} if out else {}
        return _wrapped(getattr(ufunc, method)(*_unwrapped(inputs), **outputs, **options))

    def __array_function__(self, function, _, arguments, options):
        assert hasattr(cupy, function.__name__), f"CuPy has no {function.__name__}"
        if function is np.asarray:  # only through like=, which copies to the card
            return _wrapped(np.array(arguments[0]))
        return _wrapped(function(*_unwrapped(arguments), **options))

    def __getitem__(self, key):
        return _wrapped(self.view(np.ndarray)[_unwrapped(key)])

    def __setitem__(self, key, value):
        self.view(np.ndarray)[_unwrapped(key)] = _unwrapped(value)

    def get(self):
        return self.view(np.ndarray).copy()

    def set(self, array, stream=None):
        if stream is None:
            self.view(np.ndarray)[...] = array
            return
        assert isinstance(array, Pinned), "only a copy from pinned memory overlaps with kernels"
        assert (array.shape, array.dtype) == (self.shape, self.dtype)
        stream.copies.append((self, array))


class Pinned(np.ndarray):
    pass


def _unwrapped(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrapped, value))
    if isinstance(value, np.ndarray) and not isinstance(value, OnCard) and value.ndim:
        raise TypeError("a host array met an array on the card")
    return value.view(np.ndarray) if isinstance(value, OnCard) else value


def _wrapped(value):
    if not isinstance(value, np.ndarray | np.generic):
        return value
    owner = np.asarray(value)
    if owner.base is None:
        Usage.add(owner)
    return owner.view(OnCard)


class Usage:
    """The bytes on the card now, and the most there have been."""

    now = peak = 0

    @classmethod
    def add(cls, array):
        cls.now += array.nbytes
        cls.peak = max(cls.peak, cls.now)
        weakref.finalize(array, cls._release, array.nbytes)

    @classmethod
    def _release(cls, size):
        cls.now -= size


class Stream(nullcontext):
    """A copy happens only once something waits for it, so a missing wait gives wrong numbers."""

    def __init__(self, non_blocking=False):
        super().__init__()
        self.copies = []

    def record(self):
        event = Stream()
        event.copies, self.copies = self.copies, []
        return event

    def wait_event(self, event):
        event.synchronize()

    def synchronize(self):
        while self.copies:
            target, source = self.copies.pop()
            target.view(np.ndarray)[...] = source


def _on_card(function):
    return lambda *arguments, **options: _wrapped(function(*_unwrapped(arguments), **options))


def _uninitialised(shape, dtype):
    return _wrapped(np.full(shape, 77, dtype))


def pretend_cupy(state):
    """Stands in for the module. `state` has the card's `free` bytes, and counts `cleanups`."""
    space = types.SimpleNamespace

    def clean(what):
        return lambda: state.cleanups.append(what)

    return space(
        zeros=_on_card(np.zeros),
        empty=_uninitialised,
        **{name: getattr(np, name) for name in ("floor", "add")},
        ascontiguousarray=_on_card(np.ascontiguousarray),
        asarray=lambda array: _wrapped(np.array(array, order="C")),
        asnumpy=lambda array: _unwrapped(array).copy(),
        get_default_memory_pool=lambda: space(free_bytes=int, free_all_blocks=clean("pool")),
        fft=space(
            fft=_on_card(np.fft.fft),
            rfftn=_on_card(np.fft.rfftn),
            rfft2=_on_card(np.fft.rfft2),
            config=space(get_plan_cache=lambda: space(clear=clean("plans"))),
        ),
        cuda=space(
            Stream=Stream,
            get_current_stream=Stream,
            Device=Stream,
            memory=space(OutOfMemoryError=cupy.cuda.memory.OutOfMemoryError),
            runtime=space(memGetInfo=lambda: (state.free, state.free)),
        ),
    )


pretend_cupyx = types.SimpleNamespace(
    empty_pinned=lambda shape, dtype: np.empty(shape, dtype).view(Pinned)
)


class Launcher:
    """Takes the place of a CuPy kernel's call. Keeps the CUDA source of each that was run."""

    def __init__(self, folder):
        self.folder = folder
        self.translations = {}
        self._libraries = {}

    def launch(self, kernel, grid, block, arguments):
        kinds = tuple(map(_cuda_type, arguments))
        key = kernel._func, kinds
        if key not in self._libraries:
            attributes = ['extern "C"', "__global__"]
            result = _compile.transpile(key[0], attributes, kernel._mode, kinds, _cuda_types.void)
            self.translations[key] = result
            self._libraries[key] = self._build(result, kinds)
        held = []
        for argument, kind in zip(arguments, kinds, strict=True):
            plain = _unwrapped(argument) if isinstance(argument, OnCard) else argument
            held += [np.asarray(plain, kind.dtype), np.array(np.shape(plain), np.int64)]
        pointers = (ctypes.c_void_p * len(held))(*(array.ctypes.data for array in held))
        failed = self._libraries[key].run(*grid, *block, pointers)
        assert not failed, f"{kernel._func.__name__} reached outside an array"

    def _build(self, result, kinds):
        passed = ", ".join(
            f"{kind}{{({kind.child_type}*)p[{2 * n}], (long long*)p[{2 * n + 1}]}}"
            if isinstance(kind, _cuda_types.CArray)
            else f"*({kind}*)p[{2 * n}]"
            for n, kind in enumerate(kinds)
        )
        code = "\n".join(line for line in result.code.splitlines() if "#include" not in line)
        threads = "1" if "__syncthreads" in code else "threads"
        source = self.folder / f"kernel{len(self._libraries)}.cpp"
        source.write_text(f"""#include "{Path(__file__).with_name("cuda_on_cpu.h")}"
            {code}
            extern "C" int run(unsigned blocks, unsigned threads, void** p) try {{
              blockDim.x = {threads};
              for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
                for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++)
                  {result.func_name}({passed});
              return 0;
            }} catch (std::exception&) {{ return 1; }}""")
        library = source.with_suffix(".so")
        command = ["g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-w", source, "-o", library]
        subprocess.run(command, check=True)
        return ctypes.CDLL(library)


def _cuda_type(argument):
    if isinstance(argument, OnCard):
        assert argument.flags.c_contiguous
        return _cuda_types.CArray(argument.dtype, argument.ndim, True, True)
    assert np.isscalar(argument), f"{type(argument)} cannot be passed to a kernel"
    return _cuda_typerules.get_ctype_from_scalar("numpy", argument)
