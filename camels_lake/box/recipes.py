"""Fingerprints of functions and their options, stable from one process to the next."""

import dis
import functools
import itertools
import pickle
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import xarray as xr

from camels_lake.errors import UsageError
from camels_lake.store.records import digest, fingerprint

_PLAIN = (type(None), bool, int, float, complex, str, bytes, slice, range, np.generic)
_CONTAINERS = (list, tuple, dict, set, frozenset, np.ndarray, xr.DataArray, xr.Dataset)


def recipe_of(*values: object) -> str:
    """Equal for equal values, and for functions with the same code and the same constants."""
    return fingerprint(_describe(values, frozenset()))


def _describe(value: Any, inside: frozenset[int]) -> object:
    if isinstance(value, _PLAIN):
        return repr(value)
    if id(value) in inside:
        return "itself"
    describe = functools.partial(_describe, inside=inside | {id(value)})
    match value:
        case np.ndarray() if value.dtype.kind not in "OT":
            return [value.dtype.str, value.shape, digest(value.tobytes())]
        case np.ndarray():
            return describe(value.tolist())
        case list() | tuple():
            return [describe(item) for item in value]
        case set() | frozenset():
            return sorted(fingerprint(describe(item)) for item in value)
        case dict():
            return {"dict": [[describe(key), describe(item)] for key, item in value.items()]}
        case xr.DataArray() | xr.Dataset():
            return describe(value.to_dict(data="array"))
        case functools.partial():
            return describe([value.func, value.args, value.keywords])
        case types.MethodType():
            return describe([value.__func__, value.__self__])
        case types.CodeType():
            return describe([value.co_code, value.co_names, value.co_consts])
        case types.ModuleType():
            return value.__name__
        case types.FunctionType() | type():
            return _describe_callable(value, describe)
    try:
        return describe(value.__reduce_ex__(pickle.DEFAULT_PROTOCOL))
    except (TypeError, pickle.PicklingError) as error:
        raise UsageError(
            f"A result that depends on {value!r} cannot be cached ({error}). Leave out `version`."
        ) from error


def _describe_callable(function: Any, describe: Callable[[object], object]) -> object:
    name = f"{function.__module__}.{function.__qualname__}"
    if isinstance(function, type) or name.startswith(("camels_lake.", "copyreg.")):
        return name
    # The name alone would confuse two lambdas, or two closures from one factory.
    code = function.__code__
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    captured = dict(zip(code.co_freevars, cells, strict=True))
    for word in (word for part in _code_within(code) for word in part.co_names):
        found = function.__globals__.get(word)
        nearby = isinstance(found, types.FunctionType) and found.__module__ == function.__module__
        if nearby or (found is not None and isinstance(found, _PLAIN + _CONTAINERS)):
            captured.setdefault(word, found)
    for word in _appended_to(code):
        captured.pop(word, None)
    return [name, describe([code, function.__defaults__, function.__kwdefaults__, captured])]


def _code_within(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_within(constant)


def _appended_to(code: types.CodeType) -> Iterator[str]:
    """Outside lists that the function logs to. They change with each call, and are no input."""
    for load, use in itertools.pairwise(dis.get_instructions(code)):
        if load.opname in ("LOAD_DEREF", "LOAD_GLOBAL") and use.argval == "append":
            yield load.argval
