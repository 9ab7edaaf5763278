"""A simulation of the CuPy module and its arrays, made of NumPy, for the real host code to use.

Its arrays mix with host arrays no more than CuPy's do, and offer nothing that CuPy's lack.
"""

import importlib
import inspect
import pkgutil
import types
from contextlib import nullcontext, suppress
from functools import partial

import cupy
import numpy as np

from camels_lake.kernels import gpu
from tests.gpu.simulated_streams import PinnedMemory, Stream


class SimulatedArray(np.lib.mixins.NDArrayOperatorsMixin):
    """A stand-in for `cupy.ndarray`, which records each use with the simulated GPU."""

    def __init__(self, state, values):
        self._state, self._values = state, values
        state.buffer_of(values)

    def __array__(self, *_, **__):
        raise TypeError("an array on the GPU was taken for one on the host")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        assert hasattr(cupy, ufunc.__name__), f"CuPy has no {ufunc.__name__}"
        assert method in ("__call__", "at"), f"CuPy supports {method} for few ufuncs"
        written = inputs[:1] if method == "at" else ()
        return _call(self._state, getattr(ufunc, method), inputs, options, written)

    def __array_function__(self, function, _, arguments, options):
        if function is np.asarray:  # only through like=, which copies to the GPU
            return _asarray(self._state, *arguments, **options)
        return _function(self._state, np, cupy, function.__name__)(*arguments, **options)

    def __getattr__(self, name):
        if name.startswith("_") or name == "base" or not hasattr(cupy.ndarray, name):
            raise AttributeError(name)
        value = getattr(self._values, name)
        if not callable(value):
            return SimulatedArray(self._state, value) if isinstance(value, np.ndarray) else value
        method, written = getattr(np.ndarray, name), [self] if name in ("fill", "sort") else []
        return lambda *arguments, **options: _call(
            self._state, method, (self, *arguments), options, written
        )

    def __getitem__(self, key):
        return _call(self._state, np.ndarray.__getitem__, (self, key), {})

    def __setitem__(self, key, value):
        _call(self._state, np.ndarray.__setitem__, (self, key, value), {}, [self])

    def __len__(self):
        return len(self._values)

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def get(self, stream=None):
        """Return a copy on the host, after waiting for the stream."""
        self._state.use([self._values], stream=stream)
        (stream or self._state.stream).synchronize()
        return self._values.copy()

    def set(self, array, stream=None):
        """Copy a host array into this one, under the conditions that CuPy imposes."""
        assert type(array) is np.ndarray
        assert (array.shape, array.dtype) == (self.shape, self.dtype)
        assert self.flags.c_contiguous
        assert array.flags.c_contiguous or not stream, "CuPy would copy it out of pinned memory"
        self._state.upload(self._values, array, stream or self._state.stream)
        self._values[...] = array


def _unwrapped(value, arrays):
    """Return `value` with NumPy arrays in place of simulated ones, appending each to `arrays`."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_unwrapped(v, arrays) for v in value)
    if isinstance(value, np.ndarray) and value.ndim:
        raise TypeError("a host array met an array on the GPU")
    if isinstance(value, SimulatedArray):
        arrays.append(value._values)
        return value._values
    return value


def _call(state, function, arguments, options, written=()):
    """Run a NumPy function as one step of the current stream. Taking a view is not a step."""
    read, changed = [], []
    _unwrapped([written, options.get("out")], changed)
    options = {name: _unwrapped(value, read) for name, value in options.items()}
    result = function(*_unwrapped(arguments, read), **options)
    several = isinstance(result, tuple | list)
    parts = [
        SimulatedArray(state, np.asarray(part))
        if isinstance(part, np.ndarray | np.generic)
        else part
        for part in (result if several else [result])
    ]
    known = [state.buffer_of(array) for array in read]
    results = [part._values for part in parts if isinstance(part, SimulatedArray)]
    changed += [array for array in results if state.buffer_of(array) not in known]
    if changed:
        state.use(read, changed)
    return tuple(parts) if several else parts[0]


def _function(state, numpy_module, cupy_module, name):
    """Return the NumPy function `name` for simulated arrays, limited to CuPy's arguments."""
    real, function = getattr(cupy_module, name), getattr(numpy_module, name)
    if isinstance(function, np.ufunc | type) or not callable(function):
        return function

    def call(*arguments, **options):
        with suppress(ValueError):  # compiled functions need not have a signature
            inspect.signature(real).bind(*arguments, **options)
        return _call(state, function, arguments, options)

    return call


def _asarray(state, array, dtype=None):
    """Simulate `cupy.asarray`, which copies a host array to the GPU."""
    if isinstance(array, SimulatedArray):
        return array.astype(dtype or array.dtype, copy=False)
    source = np.array(array, dtype, order="C")
    target = SimulatedArray(state, np.empty_like(source))
    target.set(source)
    return target


def _empty(state, shape, dtype=float):
    """Simulate `cupy.empty`, with contents that spoil any result that depends on them."""
    values = np.empty(shape, dtype)
    values.reshape(-1).view(np.uint8)[:] = 0x7F  # a huge number of any type
    return SimulatedArray(state, values)


def _argsort(state, keys):
    """Simulate `cupy.argsort`, including its temporary memory."""
    state.claim(2 * (keys.nbytes + 8 * len(keys)))  # Thrust sorts a copy, with buffers as large
    return _call(state, partial(np.argsort, kind="stable"), [keys], {})


class SimulatedFftPlan:
    """A stand-in for the plan that `get_fft_plan` returns."""

    def __init__(self, state, array, axes, value_type):
        assert array.flags.c_contiguous
        self._state, self.purpose = state, (array.shape, array.dtype, axes, value_type)
        state.plans_made += 1

    def __enter__(self):
        self._state.local.plan = self

    def __exit__(self, *_):
        self._state.local.plan = None


def _transform(state, name, kind, array, **options):
    """Simulate the FFT function `name`, checking that the current plan, if any, fits the call."""
    if plan := getattr(state.local, "plan", None):
        axes = options.get("axes") or (options["axis"],)
        assert plan.purpose == (array.shape, array.dtype, axes, kind), "the plan does not fit"
    return _function(state, np.fft, cupy.fft, name)(array, **options)


class _Module(types.SimpleNamespace):
    """A namespace that falls back to NumPy's functions for the names that it lacks."""

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _function(self._state, np, cupy, name)


def gpu_modules():
    """Import and return all modules of `camels_lake.kernels.gpu`."""
    modules = pkgutil.iter_modules(gpu.__path__)
    return [importlib.import_module(f"{gpu.__name__}.{module.name}") for module in modules]


def simulated_cupy(state):
    """Return a stand-in for the module `cupy`, on the simulated GPU `state`."""
    namespace = types.SimpleNamespace

    def release():
        state.pool_releases += 1

    kinds = {"fft": "C2C", "rfft2": "R2C", "rfftn": "R2C"}
    pool = namespace(free_bytes=int, total_bytes=lambda: state.used, free_all_blocks=release)
    return _Module(
        _state=state,
        __version__=cupy.__version__,
        ndarray=SimulatedArray,
        empty=partial(_empty, state),
        asarray=partial(_asarray, state),
        asnumpy=SimulatedArray.get,
        argsort=partial(_argsort, state),
        get_default_memory_pool=lambda: pool,
        fft=namespace(
            **{name: partial(_transform, state, name, kind) for name, kind in kinds.items()}
        ),
        cuda=namespace(
            Stream=partial(Stream, state),
            get_current_stream=lambda: state.stream,
            Device=lambda: namespace(synchronize=state.synchronize),
            using_allocator=nullcontext,
            PinnedMemory=partial(PinnedMemory, state),
            PinnedMemoryPointer=cupy.cuda.PinnedMemoryPointer,
            memory=namespace(OutOfMemoryError=cupy.cuda.memory.OutOfMemoryError),
            runtime=namespace(
                memGetInfo=lambda: (state.capacity - state.used, state.capacity),
                getDeviceProperties=lambda _: {"name": b"A stand-in"},
                CUDARuntimeError=cupy.cuda.runtime.CUDARuntimeError,
                hostAllocPortable=cupy.cuda.runtime.hostAllocPortable,
            ),
        ),
    )
