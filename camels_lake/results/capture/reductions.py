"""How objects other than functions, classes and modules are taken apart, as `pickle` would."""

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

_PROTOCOL = 4  # the last in which arrays reduce to plain values
_CACHED_FUNCTION = type(functools.cache(len))


def reduction(value: Any) -> str | tuple[Any, ...]:
    """Return what `__reduce__` would, with the corrections of `corrected_reduction`."""
    if corrected := corrected_reduction(value):
        return corrected
    reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
    return reduce(value) if reduce else value.__reduce_ex__(_PROTOCOL)


def corrected_reduction(value: Any) -> tuple[Any, ...] | None:
    """Take apart an object that `pickle` would refuse, merely name, or strip of its attributes."""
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
        return kind, (value.ctor, value.states)  # of a ufunc, which Numba would pickle by itself
    if kind is np.random.RandomState and value is _global_random_state():  # as SciPy's `norm` has
        return _global_random_state, ()
    if kind is typing.TypeVar:
        return typing.TypeVar, (value.__name__,)
    if kind is typing.NewType:
        return typing.NewType, (value.__name__, value.__supertype__)
    if value is dataclasses.MISSING:
        return getattr, (dataclasses, "MISSING")
    return None


def numba_arguments(value: Any) -> tuple[FunctionType, list[Any], dict[str, Any]] | None:
    """Return the function, signatures and options of `numba.jit`, if that made the value."""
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
    return np.random.normal.__self__  # type: ignore[attr-defined]


def _cached_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _cached_property(function: Callable[..., Any], name: str) -> Any:
    made = functools.cached_property(function)
    made.__set_name__(object, name)
    return made


def _array_with(values: np.ndarray, kind: type[np.ndarray], attributes: dict[str, Any]) -> Any:
    array = values.view(kind)
    vars(array).update(attributes)
    return array
