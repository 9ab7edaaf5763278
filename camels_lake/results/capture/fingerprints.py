"""Fingerprints of any value, which are the same in every process and wherever its file lies.

Kept results are found by them, so those of plain values, functions and classes must never change.
"""

import dataclasses
import functools
import inspect
import pickle
from collections.abc import Iterator
from pathlib import Path, PurePath
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from camels_lake.errors import byte_size
from camels_lake.results.capture.contents import (
    UncapturableError,
    built_ins_used,
    class_contents,
    enum_members,
    function_contents,
    installed_module_of,
    module_contents,
)
from camels_lake.results.capture.ownership import import_path, is_copied_module, user_extension_file
from camels_lake.results.capture.reductions import numba_arguments, reduction
from camels_lake.results.capture.source_code import code_fingerprint
from camels_lake.runtime.memory import memory
from camels_lake.store.records import digest, fingerprint

_PLAIN = {type(None), bool, int, float, complex, str, range, type(...)}
_HEAP_TYPE = 1 << 9  # the flag of a class that Python code can have made
_LARGEST_SHARE = 0.25  # of the memory budget, for an array that is held three times once copied
_NO_BEHAVIOUR = {"__module__", "__doc__", "__orig_bases__", "__parameters__", "__type_params__"}
# A copied quantity of Pint joins another registry, and Numba cannot make a jitclass again.
_UNFAITHFUL = "pint.", "numba.experimental.jitclass"
_METHOD_GENERATORS = "dataclasses", "collections", "enum"


def is_copied_class(value: object) -> bool:
    """Return whether a value is a class that no worker can import as it is now."""
    return isinstance(value, type) and bool(value.__flags__ & _HEAP_TYPE) and not import_path(value)


class Fingerprinter:
    """Fingerprints values, and notes the variables among them that cannot be copied."""

    def __init__(self) -> None:
        self.uncapturable: dict[int, tuple[Any, str]] = {}  # by id: the value, and why
        self._finished: dict[int, tuple[Any, str]] = {}  # by id, which the value keeps in use
        self._under_way: dict[int, int | None] = {}  # by id: its number, if it contains itself
        self._cycles = 0

    def of_variables(self, variables: dict[str, Any]) -> dict[str, str]:
        """Return the fingerprint of each value. That of one which is `uncapturable` is empty."""
        found = dict.fromkeys(variables, "")
        for name, value in variables.items():
            try:
                found[name] = self.of(value)
            except Exception as error:  # any library's `__reduce__` may raise anything
                why = f"{name} cannot be copied: {str(error) or type(error).__name__}"
                self.uncapturable.setdefault(id(value), (value, why.rstrip(".")))
        return found

    def of(self, value: Any) -> str:
        """Return the fingerprint of one value."""
        if type(value) in _PLAIN:
            return fingerprint(ascii(value))
        key = id(value)
        if key in self._finished:
            return self._finished[key][1]
        if key in self._under_way:
            if self._under_way[key] is None:
                self._under_way[key] = self._cycles = self._cycles + 1
            return f"cycle {self._under_way[key]}"
        self._under_way[key] = None
        try:
            description = self._describe(value)
        finally:
            cycle = self._under_way.pop(key)
        self._finished[key] = value, fingerprint([description, cycle])
        return self._finished[key][1]

    def _describe_items(self, values: Any) -> object:
        values = list(values)
        return ascii(values) if set(map(type, values)) <= _PLAIN else list(map(self.of, values))

    def _describe(self, value: Any) -> object:
        kind = type(value)
        if kind in (bytes, bytearray):
            return [kind.__name__, digest(value)]
        if kind in (list, tuple):
            return [kind.__name__, self._describe_items(value)]
        if kind is dict:
            return ["dict", self._describe_items(value), self._describe_items(value.values())]
        if kind in (set, frozenset):
            return [kind.__name__, sorted(map(self.of, value))]
        if f"{kind.__module__}.".startswith(_UNFAITHFUL) and not import_path(value):
            raise UncapturableError(f"a copy of a {kind.__name__} would not behave as it does")
        if kind is np.ndarray or issubclass(kind, np.generic):
            return [kind.__name__, self._describe_array(np.asarray(value))]
        if issubclass(kind, PurePath):
            return ["path", ascii(str(value))]
        if issubclass(kind, ModuleType):
            is_own = is_copied_module(value.__name__)
            return (
                self.of_variables(module_contents(value))
                if is_own
                else _describe_by_name(value.__name__)
            )
        if kind.__module__.startswith("camels_lake.") and hasattr(kind, "cache_identity"):
            return ["camels_lake", self.of(value.cache_identity())]
        if path := import_path(value):
            return _describe_by_name(*path)
        if kind is FunctionType:
            return self._describe_function(value)
        if issubclass(kind, type):
            return self._describe_class(value) if is_copied_class(value) else repr(value)
        if arguments := numba_arguments(value):
            return ["numba", self._describe_items(arguments)]
        if kind.__module__.startswith(("numba.core.types", "numba.core.typing")):
            return str(value)  # its state numbers it in the order of this process's use
        return self._describe_object(value)

    def _describe_array(self, array: np.ndarray) -> object:
        if array.nbytes > _LARGEST_SHARE * memory.budget:
            raise UncapturableError(f"its {byte_size(array.nbytes)} would fill the memory")
        if array.dtype.hasobject:
            return [array.shape, self._describe_items(array.ravel().tolist())]
        return [
            array.shape,
            array.dtype.descr,
            digest(np.ascontiguousarray(array).ravel().view("u1")),
        ]

    def _describe_function(self, function: FunctionType) -> object:
        contents = function_contents(function)
        imports = {f"the module {name[0]} {name[1:]}": m for name, m in contents.imports.items()}
        defaults = enumerate(contents.defaults or ())
        variables = (
            contents.globals,
            contents.closure,
            imports,
            {f"default {n + 1} of {function.__name__}": value for n, value in defaults},
            contents.keyword_defaults or {},
            contents.attributes,
        )
        code = code_fingerprint(function.__code__), self._describe_items(built_ins_used(function))
        # A fault inside a library's wrapper is that of the user's variable which holds the wrapper.
        describe = self.of if installed_module_of(function) else self.of_variables
        return ["function", function.__name__, code, list(map(describe, variables))]

    def _describe_class(self, cls: type) -> object:
        members = {
            name: member
            for name, member in class_contents(cls).items()
            if name not in _NO_BEHAVIOUR and not _is_generated(member)
        }
        if settings := members.pop("__dataclass_params__", None):
            members["__dataclass_fields__"] = list(_field_settings(cls, settings))
        heritage = self._describe_items([type(cls), *cls.__bases__])
        return [
            "class",
            cls.__name__,
            heritage,
            self.of_variables(members),
            self.of(enum_members(cls)),
        ]

    def _describe_object(self, value: Any) -> object:
        parts = _scipy_state(value) or reduction(value)
        if isinstance(parts, str):
            module = pickle.whichmodule(value, parts)  # type: ignore[attr-defined]
            if is_copied_module(module):
                raise UncapturableError("it is pickled only by its name")
            return _describe_by_name(module, parts)
        return self._describe_items(
            list(part) if isinstance(part, Iterator) else part for part in parts
        )


def _scipy_state(value: Any) -> tuple[object, ...] | None:
    """Return what defines a spline or k-d tree, whose pickles also hold uninitialised memory."""
    kind = type(value)
    if kind.__module__.startswith("scipy.") and kind.__name__.endswith("UnivariateSpline"):
        return kind, value.get_knots(), value.get_coeffs(), value.get_residual(), value.ext
    if kind.__module__.startswith("scipy.") and kind.__name__.endswith("KDTree"):
        return kind, value.data, value.indices, value.leafsize, value.boxsize
    return None


def _describe_by_name(module: str, name: str = "") -> object:
    """Describe installed code by its name, and the user's compiled code by its file too."""
    if extension := user_extension_file(module):
        return [name, _file_digest(extension)]
    return [
        module.partition(".")[0] if module.startswith("camels_lake.") and name else module,
        name,
    ]


@functools.cache
def _file_digest(path: Path) -> str:
    """Python never reloads a compiled module, so the first reading stands for the process."""
    return digest(path.read_bytes())


def _is_generated(member: Any) -> bool:
    """Return whether the standard library wrote a method, as each Python does in its own way."""
    function = (
        getattr(member, "__func__", member)
        if isinstance(member, classmethod | staticmethod)
        else member
    )
    if not isinstance(function, FunctionType):
        return type(member).__name__ == "_tuplegetter"
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):
        return False
    home = str(function.__globals__.get("__name__"))
    is_standard = home in _METHOD_GENERATORS or home.startswith("namedtuple_")
    return is_standard or function.__code__.co_qualname.startswith("__create_fn__")


def _field_settings(cls: Any, settings: Any) -> Iterator[object]:
    """Yield all that the generated methods of a dataclass depend on."""
    yield settings.init, settings.repr, settings.eq, settings.order, settings.frozen
    for field in cls.__dataclass_fields__.values():
        defaults = [
            v for v in (field.default, field.default_factory) if v is not dataclasses.MISSING
        ]
        yield (
            field.name,
            defaults,
            field.init,
            field.compare,
            field.repr,
            field.kw_only is True,
            dict(field.metadata),
        )
