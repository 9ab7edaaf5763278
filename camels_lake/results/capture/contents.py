"""Finding what a user's function, class or module consists of and refers to.

The copy and the fingerprint are both made from these contents. A global variable that is missed
here is therefore also missing from the copy, which fails instead of giving a stale result. That
does not protect what a function reads from elsewhere, such as files, environment variables or the
state of an installed package.
"""

import dis
import enum
import functools
import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from camels_lake.results.capture.ownership import is_copied_module, would_be_user_module

# The module's name, the names after `import`, and the number of leading dots.
ImportStatement = tuple[str, tuple[str, ...] | None, int]

_LOOKUPS_BY_NAME = {"globals", "eval", "exec", "__import__"}
_MODULE_HOOKS = {"__all__", "__getattr__", "__version__"}
_CLASS_BOOKKEEPING = {
    *("__dict__", "__weakref__", "__slotnames__", "_abc_impl"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__classdictcell__"),
    *("__firstlineno__", "__static_attributes__"),
}


class UncapturableError(Exception):
    """A value cannot be copied or fingerprinted. The message gives the reason."""


class FunctionContents(NamedTuple):
    """Everything that a function refers to, apart from its own code."""

    globals: dict[str, Any]
    closure: dict[str, Any]
    imports: dict[ImportStatement, ModuleType]  # the user's modules that it imports when it runs
    defaults: tuple[Any, ...] | None
    keyword_defaults: dict[str, Any] | None
    attributes: dict[str, Any]


class _CodeNames(NamedTuple):
    """The names, imports and string constants in a code object, including its nested code."""

    globals: list[str]
    attributes: set[str]
    imports: list[ImportStatement]
    strings: list[str]


def installed_module_of(function: FunctionType) -> ModuleType | None:
    """Return the installed module whose globals a function uses, or None for the user's own code.

    A wrapper that a library's decorator made has that library's globals, whatever its name.
    """
    name = function.__globals__.get("__name__")
    module = sys.modules.get(str(name))
    owns_globals = module is not None and vars(module) is function.__globals__
    return module if owns_globals and not is_copied_module(name) else None


def function_contents(function: FunctionType) -> FunctionContents:
    """Return the variables, defaults and user's modules that a function refers to, as they are now.

    Raises `UncapturableError` if the function looks names up at run time, or an import in it fails.
    """
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has not been assigned yet
            closure[name] = cell.cell_contents
    defaults_and_attributes = (
        function.__defaults__,
        function.__kwdefaults__,
        dict(sorted(vars(function).items())),
    )
    if installed_module_of(function):
        return FunctionContents({}, closure, {}, *defaults_and_attributes)
    names, namespace = _names_in(function.__code__), function.__globals__
    lookups = _LOOKUPS_BY_NAME.intersection(names.globals).difference(namespace)
    lookups |= {"import_module", "__subclasses__"} & names.attributes
    if {"sys", "modules"} <= names.attributes:
        lookups.add("sys.modules")
    if lookups:
        raise UncapturableError(f"{function.__name__} finds names at run time, with {min(lookups)}")
    used = {name: namespace[name] for name in names.globals if name in namespace}
    values = [*names.strings, *used.values(), *closure.values(), *(function.__defaults__ or ())]
    for name in _names_in_expressions(values, names):
        if name in namespace:
            used[name] = namespace[name]
    imports = dict(_user_imports(function, names.imports))
    return FunctionContents(used, closure, imports, *defaults_and_attributes)


def submodules_used(function: FunctionType, contents: FunctionContents) -> list[ModuleType]:
    """Return the installed modules that a function uses, with submodules such as `scipy.stats`.

    A worker must import such a submodule itself, or it would not be an attribute of its package.
    """
    attributes = _names_in(function.__code__).attributes
    values = [*contents.globals.values(), *contents.closure.values()]
    modules = [v for v in values if isinstance(v, ModuleType) and not is_copied_module(v.__name__)]
    for module in modules:  # the list grows, so that submodules of submodules are found
        names = (f"{module.__name__}.{attribute}" for attribute in attributes)
        modules += {sys.modules[name] for name in names if sys.modules.get(name)} - set(modules)
    return modules


def built_ins_used(function: FunctionType) -> list[Any]:
    """Return the built-in statistics that a function may call as `cl.stats.NAME`.

    Their versions are part of the function's fingerprint.
    """
    attributes = _names_in(function.__code__).attributes
    if not {"stats", "camels_lake.stats"} & attributes:
        return []
    # It is looked up, not imported, because `stats` is a layer above this package.
    stats = sys.modules["camels_lake"].stats
    return [getattr(stats, name) for name in sorted(attributes.intersection(stats.__all__))]


def module_contents(module: ModuleType) -> dict[str, Any]:
    """Return a module's variables by sorted name, since `getattr` could reach any of them.

    Names that start with two underscores are left out, except for those in `_MODULE_HOOKS`.
    """
    variables = sorted(vars(module).items())
    return {k: v for k, v in variables if not k.startswith("__") or k in _MODULE_HOOKS}


def class_contents(cls: type) -> dict[str, Any]:
    """Return the members of a class, except those that Python adds whenever a class is created."""
    recreated = set(_CLASS_BOOKKEEPING)
    if issubclass(cls, enum.Enum):
        internal = {name for name in vars(cls) if re.fullmatch("_[^_].*_", name)} - {"_missing_"}
        recreated |= {*cls.__members__, *internal, "__new__", "__new_member__"}
    return {
        name: member
        for name, member in sorted(vars(cls).items())
        if name not in recreated and not isinstance(member, MemberDescriptorType)
    }


def enum_members(cls: type) -> dict[str, tuple[Any, dict[str, Any]]]:
    """Return the value and attributes of each member of an Enum; nothing for other classes."""
    members = cls.__members__ if issubclass(cls, enum.Enum) else {}
    return {
        name: (member.value, {k: v for k, v in vars(member).items() if not k.endswith("_")})
        for name, member in members.items()
    }


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> _CodeNames:
    """Return the global names, attribute names, imports and strings that some bytecode uses."""
    names, attributes, imports = set(), set(code.co_names), []
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        operation, name = instruction.opname, instruction.argval
        # The body of any class loads `__name__`, which changes with the name of the file.
        if operation == "LOAD_GLOBAL" or (operation == "LOAD_NAME" and name != "__name__"):
            names.add(name)
        elif operation == "IMPORT_NAME":
            # The two instructions before it load the number of dots and the names to import.
            dots, from_names = instructions[index - 2].argval, instructions[index - 1].argval
            imports.append((name, from_names, dots))
    strings = [constant for constant in code.co_consts if isinstance(constant, str)]
    for inner in (_names_in(c) for c in code.co_consts if isinstance(c, CodeType)):
        names.update(inner.globals)
        attributes |= inner.attributes
        imports += inner.imports
        strings += inner.strings
    return _CodeNames(sorted(names), attributes, imports, strings)


def _names_in_expressions(values: list[Any], names: _CodeNames) -> list[str]:
    """Return the variables that pandas or numexpr may look up for the strings among `values`."""
    if not {"query", "eval", "evaluate"} & names.attributes:
        return []
    pattern = r"\w+" if {"eval", "evaluate"} & names.attributes else r"@(\w+)"
    return sorted(re.findall(pattern, " ".join(v for v in values if isinstance(v, str))))


def _user_imports(
    function: Any, imports: list[ImportStatement]
) -> Iterator[tuple[ImportStatement, ModuleType]]:
    """Import the user's own modules among a function's `imports`, and yield (statement, module).

    Installed modules are skipped. Raises `UncapturableError` if an import fails.
    """
    namespace = function.__globals__
    for name, from_names, dots in imports:
        try:
            full_name = importlib.util.resolve_name("." * dots + name, namespace.get("__package__"))
            if would_be_user_module(full_name):
                module = function.__builtins__["__import__"](
                    name, namespace, None, from_names, dots
                )
                yield (name, from_names, dots), module
        except ImportError as error:  # it might still succeed when the function runs
            raise UncapturableError(
                f"{function.__name__} imports {name}, which fails here"
            ) from error
