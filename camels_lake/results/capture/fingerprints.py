"""Fingerprints of arbitrary values, which do not depend on the process or on the paths of files.

Kept results are found by these fingerprints, so those of plain values, functions and classes must
never change.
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
from camels_lake.results.provenance.record import (
    Provenance,
    is_marker,
    record_in,
    without_provenance,
)
from camels_lake.runtime.memory import memory
from camels_lake.store.records import digest, fingerprint

_PLAIN = {type(None), bool, int, float, complex, str, range, type(...)}
_HEAP_TYPE = 1 << 9  # the type flag of a class that Python code could have created
# The largest array that is copied, as a share of the memory budget: a copy is held three times.
_LARGEST_SHARE = 0.25
_NO_BEHAVIOUR = {"__module__", "__doc__", "__orig_bases__", "__parameters__", "__type_params__"}
# Copies of these would behave differently: a Pint quantity would join another registry, and Numba
# cannot recreate a jitclass.
_UNFAITHFUL = "pint.", "numba.experimental.jitclass"
_METHOD_GENERATORS = "dataclasses", "collections", "enum"
_MOST_ATTRIBUTES = 200  # a longer dictionary is not searched for provenance
_READERS_OF_LAKES = "Lake", "BoxReader"


def is_copied_class(value: object) -> bool:
    """Return whether a value is a class that must be copied, because no worker could import it."""
    return isinstance(value, type) and bool(value.__flags__ & _HEAP_TYPE) and not import_path(value)


class Fingerprinter:
    """Computes fingerprints of values, and collects the variables that cannot be copied."""

    def __init__(self) -> None:
        self.uncapturable: dict[int, tuple[Any, str]] = {}  # by id: the value, and why
        # The provenance of each result among the values. None stands for other data of a lake.
        self.results: list[Provenance | None] = []
        # By id: the value, which is kept so that its id is not reused, and its fingerprint.
        self._finished: dict[int, tuple[Any, str]] = {}
        # By id: the number of the cycle, if the value turns out to contain itself.
        self._in_progress: dict[int, int | None] = {}
        self._cycles = 0

    def of_variables(self, variables: dict[str, Any]) -> dict[str, str]:
        """Return the fingerprint of each named value.

        A value that cannot be copied gets an empty fingerprint, and is added to `uncapturable`.
        """
        fingerprints = dict.fromkeys(variables, "")
        for name, value in variables.items():
            try:
                fingerprints[name] = self.of(value)
            except Exception as error:  # any library's `__reduce__` may raise anything
                reason = f"{name} cannot be copied: {str(error) or type(error).__name__}"
                self.uncapturable.setdefault(id(value), (value, reason.rstrip(".")))
        return fingerprints

    def of(self, value: Any) -> str:
        """Return the fingerprint of one value, including everything that it refers to.

        Raises, usually `UncapturableError`, if the value cannot be copied. A value that is met
        again inside itself gives a numbered marker of the cycle instead.
        """
        if type(value) in _PLAIN:
            return fingerprint(ascii(value))
        key = id(value)
        if key in self._finished:
            return self._finished[key][1]
        if key in self._in_progress:
            if self._in_progress[key] is None:
                self._cycles += 1
                self._in_progress[key] = self._cycles
            return f"cycle {self._in_progress[key]}"
        self._in_progress[key] = None
        try:
            description = self._describe(value)
        finally:
            cycle = self._in_progress.pop(key)
        self._finished[key] = value, fingerprint([description, cycle])
        return self._finished[key][1]

    def _describe_items(self, values: Any) -> object:
        """Return a sequence as text if all its items are plain, else as their fingerprints."""
        values = list(values)
        return ascii(values) if set(map(type, values)) <= _PLAIN else list(map(self.of, values))

    def _describe(self, value: Any) -> object:
        """Return the plain data that identifies a value, and from which its fingerprint is made.

        Raises `UncapturableError` for a value that cannot be copied faithfully.
        """
        kind = type(value)
        if kind in (bytes, bytearray):
            return [kind.__name__, digest(value)]
        if kind in (list, tuple):
            return [kind.__name__, self._describe_items(value)]
        if kind is dict:
            if len(value) <= _MOST_ATTRIBUTES and any(map(is_marker, value)):
                # A result's values identify it. Its provenance changes with every commit.
                self._note_result(record_in(value))
                value = without_provenance(value)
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
            is_copied = is_copied_module(value.__name__)
            return (
                self.of_variables(module_contents(value))
                if is_copied
                else _describe_by_name(value.__name__)
            )
        if kind.__module__.startswith("camels_lake.") and hasattr(kind, "cache_identity"):
            if kind.__name__ in _READERS_OF_LAKES:
                self._note_result(None)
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
            # Its pickled state has a serial number, which depends on what this process has done.
            return str(value)
        return self._describe_object(value)

    def _note_result(self, record: Provenance | None) -> None:
        """Add a record to `results`, unless it is there."""
        if record not in self.results:
            self.results.append(record)

    def _describe_array(self, array: np.ndarray) -> object:
        """Return an array's shape, type and digest. Raises if it is too large to be copied.

        An array of Python objects gives its shape and a description of its items instead.
        """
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
        """Return a function's name, and the fingerprints of its code and of all that it uses."""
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
        # If part of a library's wrapper cannot be copied, blame the user's variable that holds it.
        describe = self.of if installed_module_of(function) else self.of_variables
        return ["function", function.__name__, code, list(map(describe, variables))]

    def _describe_class(self, cls: type) -> object:
        """Return a class's name, and the fingerprints of its bases and of its own members."""
        members = {
            name: member
            for name, member in class_contents(cls).items()
            if name not in _NO_BEHAVIOUR and not _is_generated(member)
        }
        if settings := members.pop("__dataclass_params__", None):
            members["__dataclass_fields__"] = list(_field_settings(cls, settings))
        ancestry = self._describe_items([type(cls), *cls.__bases__])
        return [
            "class",
            cls.__name__,
            ancestry,
            self.of_variables(members),
            self.of(enum_members(cls)),
        ]

    def _describe_object(self, value: Any) -> object:
        """Return a description of any other object, from the parts that `pickle` would store."""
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
    """Return the values that define a SciPy spline or k-d tree, or None for any other object.

    Their pickles cannot be fingerprinted, because they include uninitialised memory.
    """
    kind = type(value)
    if kind.__module__.startswith("scipy.") and kind.__name__.endswith("UnivariateSpline"):
        return kind, value.get_knots(), value.get_coeffs(), value.get_residual(), value.ext
    if kind.__module__.startswith("scipy.") and kind.__name__.endswith("KDTree"):
        return kind, value.data, value.indices, value.leafsize, value.boxsize
    return None


def _describe_by_name(module: str, name: str = "") -> object:
    """Return a description of installed code by its name, or of a user's extension by its file.

    An object of camels_lake is described without its module, so that moving it changes no key.
    """
    if extension := user_extension_file(module):
        return [name, _file_digest(extension)]
    if name and module.startswith("camels_lake."):
        return ["camels_lake", name]
    return [module, name]


@functools.cache
def _file_digest(path: Path) -> str:
    """Return the digest of a compiled module's file, read once as Python never reloads it."""
    return digest(path.read_bytes())


def _is_generated(member: Any) -> bool:
    """Return whether the standard library generated a class member, such as a dataclass's method.

    Such members are left out of fingerprints, because they differ between versions of Python.
    """
    function = member.__func__ if isinstance(member, classmethod | staticmethod) else member
    if not isinstance(function, FunctionType):
        return type(member).__name__ == "_tuplegetter"
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):
        return False
    module_name = str(function.__globals__.get("__name__"))
    is_standard = module_name in _METHOD_GENERATORS or module_name.startswith("namedtuple_")
    return is_standard or function.__code__.co_qualname.startswith("__create_fn__")


def _field_settings(cls: Any, settings: Any) -> Iterator[object]:
    """Yield the settings of a dataclass and its fields, which decide its generated methods."""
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
