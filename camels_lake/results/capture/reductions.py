"""Taking apart objects other than functions, classes and modules, as `pickle` does.

A reduction is what `__reduce__` returns: a function that rebuilds an object, and its arguments. The
names of the rebuilding functions here are part of users' fingerprints, so they must not change.

This is the only module of `results` that relies on Numba's private interfaces, which have no public
counterpart. `test_capture.py` fails if they change.
"""

import dataclasses
import functools
import sys
import typing
from collections.abc import Callable
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np

from camels_lake.results.capture.contents import UncapturableError, function_contents
from camels_lake.results.capture.ownership import is_copied_module

_PROTOCOL = 4  # the last pickle protocol in which arrays reduce to plain values
_CACHED_FUNCTION = type(functools.cache(len))


def reduction(value: Any) -> str | tuple[Any, ...]:
    """Return an object's reduction: the corrected one if there is one, else cloudpickle's."""
    if corrected := corrected_reduction(value):
        return corrected
    reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
    return reduce(value) if reduce else value.__reduce_ex__(_PROTOCOL)


def corrected_reduction(value: Any) -> tuple[Any, ...] | None:
    """Return a reduction for an object that `pickle` handles badly, or None for any other.

    `pickle` would refuse these objects, store only their names, or lose their attributes.
    """
    kind = type(value)
    if kind is _CACHED_FUNCTION:
        return _cached_function, (value.__wrapped__, value.cache_parameters())
    if kind is functools.cached_property:
        return _cached_property, (value.func, value.attrname)
    if kind is np.memmap:
        return np.asarray, (np.asarray(value),)
    if issubclass(kind, np.ndarray) and kind.__reduce__ is np.ndarray.__reduce__:
        attributes = getattr(value, "__dict__", None)
        return (_array_with, (np.asarray(value), kind, attributes)) if attributes else None
    if kind.__module__ == "numba.core.serialize" and hasattr(value, "states"):
        # This is the state of a Numba ufunc, which Numba would otherwise pickle in its own way.
        return kind, (value.ctor, value.states)
    # SciPy's distributions, such as `norm`, refer to NumPy's global random state.
    if kind is np.random.RandomState and value is _global_random_state():
        return _global_random_state, ()
    if kind is typing.TypeVar:
        return typing.TypeVar, (value.__name__,)
    if kind is typing.NewType:
        return typing.NewType, (value.__name__, value.__supertype__)
    if value is dataclasses.MISSING:
        return getattr, (dataclasses, "MISSING")
    return None


def numba_arguments(value: Any) -> tuple[FunctionType, list[Any], dict[str, Any]] | None:
    """Return the function, signatures and options given to `numba.jit`, or None if not jitted.

    The signatures are empty if it compiles on demand. Raises `UncapturableError` if it refers to a
    global function of the user's that is not jitted.
    """
    registry = sys.modules.get("numba.core.registry")
    if registry is None or type(value) is not registry.CPUDispatcher:
        return None
    for name, used in function_contents(value.py_func).globals.items():
        if isinstance(used, FunctionType) and is_copied_module(used.__module__):
            raise UncapturableError(f"Numba would not know a copy of {name}, which is not jitted")
    is_lazy = value._can_compile  # Numba has no public name for it
    signatures = [] if is_lazy else value.nopython_signatures
    return value.py_func, signatures, value.targetoptions | {"locals": value.locals}


def _global_random_state() -> Any:
    """Return the `RandomState` that the functions of `np.random` share."""
    return np.random.normal.__self__  # type: ignore[attr-defined]


def _cached_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    """Rebuild a function that `functools.lru_cache` wrapped, with an empty cache."""
    return functools.lru_cache(**parameters)(function)


def _cached_property(function: Callable[..., Any], name: str) -> Any:
    """Rebuild a `functools.cached_property` that stores its value under `name`."""
    descriptor = functools.cached_property(function)
    descriptor.__set_name__(object, name)
    return descriptor


def _array_with(values: np.ndarray, kind: type[np.ndarray], attributes: dict[str, Any]) -> Any:
    """Rebuild an instance of the ndarray subclass `kind`, with its attributes."""
    array = values.view(kind)
    vars(array).update(attributes)
    return array
