"""Pickling the user's own functions, classes and modules by value.

cloudpickle alone is not enough. It pickles the contents of an importable module only by name. And
when a class is unpickled in the process that it came from, cloudpickle returns the original class,
with its methods replaced.
"""

import builtins
import copy
import functools
import importlib
import io
import marshal
import pickle
import types
import typing
from collections.abc import Sequence
from types import CellType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from camels_lake.results.capture.contents import (
    FunctionContents,
    ImportStatement,
    class_contents,
    enum_members,
    function_contents,
    installed_module_of,
    module_contents,
    submodules_used,
)
from camels_lake.results.capture.fingerprints import Fingerprinter, is_copied_class
from camels_lake.results.capture.ownership import import_path, is_copied_module
from camels_lake.results.capture.reductions import corrected_reduction, numba_arguments

_NEEDED_TO_CREATE = "__module__", "__slots__", "__orig_bases__"


def dump(value: object, shared: Sequence[object]) -> bytes:
    """Return the pickle of a value, leaving out the `shared` objects, which `load` puts back."""
    file = io.BytesIO()
    (_SharingPickler(file, shared) if shared else _ByValuePickler(file)).dump(value)
    return file.getvalue()


def load(data: bytes, shared: Sequence[object]) -> Any:
    """Return a new copy of the value that `dump` pickled, with the same `shared` objects."""

    class Unpickler(pickle.Unpickler):
        """An unpickler that puts the shared objects back by their numbers."""

        def persistent_load(self, number: int) -> object:
            """Return the shared object for which the pickle has this number."""
            return shared[number]

    return Unpickler(io.BytesIO(data)).load() if shared else pickle.loads(data)


class _DeferredCall:
    """An object that unpickles as `function(*arguments)`, called once however often it occurs."""

    def __init__(self, function: Any, *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        """Return the function and the arguments with which unpickling calls it."""
        return self._reduced


class _ByValuePickler(cloudpickle.Pickler):
    """A pickler that copies the user's functions, classes and modules, and names installed ones.

    Each copy is created empty and filled afterwards, since they may refer to each other in cycles.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        # By `id`: each namespace or closure cell, and the call that creates its copy.
        self._stand_ins: dict[int, tuple[object, _DeferredCall]] = {}

    def reducer_override(self, value: Any) -> Any:
        """Return how to rebuild a value, or NotImplemented to pickle it in the usual way."""
        kind = type(value)
        if issubclass(kind, ModuleType) and is_copied_module(value.__name__):
            return _two_step_reduction(
                _identity, [self._namespace(vars(value))], _fill_module, module_contents(value)
            )
        if path := import_path(value):
            is_usual = kind in (FunctionType, types.BuiltinFunctionType) or issubclass(kind, type)
            return NotImplemented if is_usual else (_import_object, path)
        if kind is FunctionType:
            return self._reduce_function(value)
        # An exception must stay of the user's own class, or they could not catch it.
        if is_copied_class(value) and not issubclass(value, BaseException):
            return _reduce_class(value)
        if arguments := numba_arguments(value):
            return _jit_copy, (Fingerprinter().of(value), *arguments)
        return corrected_reduction(value) or super().reducer_override(value)

    def _stand_in(self, original: object, call: _DeferredCall) -> _DeferredCall:
        """Return the first `call` given for `original`, so that all its users share one copy."""
        return self._stand_ins.setdefault(id(original), (original, call))[1]

    def _namespace(self, variables: dict[str, Any]) -> _DeferredCall:
        """Return the call that creates the empty module for a copy of these global variables."""
        metadata = {
            k: variables[k] for k in ("__name__", "__package__", "__file__") if k in variables
        }
        return self._stand_in(variables, _DeferredCall(_empty_module, metadata))

    def _reduce_function(self, function: FunctionType) -> tuple[Any, ...]:
        """Return how to rebuild a function from its bytecode and the contents that it refers to."""
        contents = function_contents(function)
        globals_module = installed_module_of(function) or self._namespace(function.__globals__)
        cells = [
            self._stand_in(cell, _DeferredCall(_empty_cell)) for cell in function.__closure__ or ()
        ]
        metadata = {
            name: getattr(function, name)
            for name in ("__name__", "__qualname__", "__module__", "__doc__")
        }
        arguments = marshal.dumps(function.__code__), globals_module, cells, metadata
        state = tuple(contents), submodules_used(function, contents)
        return _two_step_reduction(_empty_function, arguments, _fill_function, state)


class _SharingPickler(_ByValuePickler):
    """A `_ByValuePickler` that writes only a number for each of some `shared` objects."""

    def __init__(self, file: io.BytesIO, shared: Sequence[object]) -> None:
        """Number the `shared` objects by position, to be recognised by their identity."""
        super().__init__(file)
        self._numbers = {id(value): number for number, value in enumerate(shared)}

    def persistent_id(self, value: object) -> int | None:
        """Return the number of a shared object, or None for an object that is to be pickled."""
        return self._numbers.get(id(value))


def _reduce_class(cls: type) -> tuple[Any, ...]:
    """Return how to rebuild a user's class from its bases and members.

    A `TypedDict` is rebuilt as plain `dict`.
    """
    if typing.is_typeddict(cls):  # its instances are plain dicts
        return _identity, (dict,)
    members, enumerated = class_contents(cls), enum_members(cls)
    body = {name: members.pop(name) for name in _NEEDED_TO_CREATE if name in members}
    body |= {"__qualname__": cls.__qualname__} | {k: v for k, (v, _) in enumerated.items()}
    if fields := members.get("__dataclass_fields__"):
        members["__dataclass_fields__"] = {
            name: _without_annotation(field) for name, field in fields.items()
        }
    arguments = cls.__name__, cls.__bases__, type(cls), body
    return _two_step_reduction(_empty_class, arguments, _fill_class, (members, enumerated))


def _without_annotation(field: Any) -> Any:
    """Return a copy of a dataclass field without its type, which may name anything at all.

    An annotation cannot change a result, so it need not be copied.
    """
    field = copy.copy(field)
    field.type = None
    return field


def _two_step_reduction(
    create: Any, arguments: Sequence[object], fill: Any, state: object
) -> tuple[Any, ...]:
    """Return a reduction that calls `create(*arguments)`, and then `fill(created, state)`."""
    return create, tuple(arguments), state, None, None, fill


# Everything below runs in the process that unpickles a copy.


class _CopyImporter:
    """The `__import__` of copied functions, which returns the copies of the user's modules."""

    def __init__(self) -> None:
        self.modules: dict[ImportStatement, ModuleType] = {}

    def __call__(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        """Return the copied module for this import statement, or else import it as usual."""
        copied = self.modules.get((name, tuple(fromlist) if fromlist else None, level))
        return copied or builtins.__import__(name, globals, locals, fromlist, level)


def _identity(value: object) -> object:
    """Return the value unchanged, for a reduction that needs a function to call."""
    return value


def _import_object(module: str, name: str) -> object:
    """Import a module, and return its object with this qualified name."""
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def _empty_module(metadata: dict[str, Any]) -> ModuleType:
    """Return a new module with this name, package and file, and a `_CopyImporter` of its own."""
    module = ModuleType("")
    vars(module).update(metadata, __builtins__=vars(builtins) | {"__import__": _CopyImporter()})
    return module


def _fill_module(module: ModuleType, variables: dict[str, Any]) -> None:
    """Set the variables of a module that `_empty_module` created."""
    vars(module).update(variables)


def _empty_cell() -> CellType:
    """Return a new closure cell without a value."""
    return CellType()


def _empty_function(
    code: bytes, globals_module: ModuleType, cells: list[CellType], metadata: dict[str, Any]
) -> FunctionType:
    """Return a function made from marshalled bytecode, without its variables and defaults yet."""
    function = FunctionType(marshal.loads(code), vars(globals_module), closure=tuple(cells))
    for name, value in metadata.items():
        setattr(function, name, value)
    return function


def _fill_function(function: Any, state: tuple[Any, ...]) -> None:
    """Set the globals, closure, imports, defaults and attributes of a copied function."""
    contents = FunctionContents(*state[0])
    function.__globals__.update(contents.globals)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name in contents.closure:
            cell.cell_contents = contents.closure[name]
    if contents.imports:
        function.__builtins__["__import__"].modules.update(contents.imports)
    function.__defaults__, function.__kwdefaults__ = contents.defaults, contents.keyword_defaults
    vars(function).update(contents.attributes)


def _empty_class(name: str, bases: tuple[type, ...], metaclass: type, body: dict[str, Any]) -> type:
    """Return a new class with only the members in `body`, which it needs in order to be created."""

    def run_body(namespace: Any) -> None:
        """Put the members of `body` in the namespace of the class that is being created."""
        for key, value in body.items():  # one by one, since an Enum watches each assignment
            namespace[key] = value

    return types.new_class(name, bases, {"metaclass": metaclass}, run_body)


def _fill_class(cls: Any, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    """Set the remaining members of a copied class, and the attributes of its Enum members."""
    members, enumerated = state
    for name, member in members.items():
        setattr(cls, name, member)
    for name, (_, attributes) in enumerated.items():
        vars(cls[name]).update(attributes)


@functools.lru_cache(64)
def _jit_slot(fingerprint: str) -> list[Any]:
    """Return the list in which this process keeps the jitted function with this fingerprint.

    It is empty at first. Keeping the function saves each query from compiling it again.
    """
    return []


def _jit_copy(
    fingerprint: str, function: FunctionType, signatures: list[Any], options: dict[str, Any]
) -> Any:
    """Return `numba.jit` of a copied function, reusing an earlier one with the same fingerprint."""
    import numba

    if not (slot := _jit_slot(fingerprint)):
        slot.append(numba.jit(signatures or None, **options)(function))
    return slot[0]
