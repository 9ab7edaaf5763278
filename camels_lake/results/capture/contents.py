"""What a function, class or module consists of. The copy and the fingerprint both use this.

A copy holds nothing else, so whatever is missed here raises NameError, and is never stale.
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

ImportStatement = tuple[
    str, tuple[str, ...] | None, int
]  # the module, the names after `import`, the dots

_LOOKUPS_BY_NAME = {"globals", "eval", "exec", "__import__"}
_MODULE_HOOKS = {"__all__", "__getattr__", "__version__"}
_CLASS_BOOKKEEPING = {
    *("__dict__", "__weakref__", "__slotnames__", "_abc_impl"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__classdictcell__"),
    *("__firstlineno__", "__static_attributes__"),
}


class UncapturableError(Exception):
    """Says why a value cannot be copied or fingerprinted."""


class FunctionContents(NamedTuple):
    """All that a function uses, apart from its code."""

    globals: dict[str, Any]
    closure: dict[str, Any]
    imports: dict[ImportStatement, ModuleType]  # the user's modules that it imports when it runs
    defaults: tuple[Any, ...] | None
    keyword_defaults: dict[str, Any] | None
    attributes: dict[str, Any]


class _CodeNames(NamedTuple):
    globals: list[str]
    attributes: set[str]
    imports: list[ImportStatement]
    texts: list[str]


def installed_module_of(function: FunctionType) -> ModuleType | None:
    """Return the installed module whose globals a function has, as a decorator's wrapper does."""
    name = function.__globals__.get("__name__")
    module = sys.modules.get(str(name))
    is_home = module is not None and vars(module) is function.__globals__
    return module if is_home and not is_copied_module(name) else None


def function_contents(function: FunctionType) -> FunctionContents:
    """Return what a function uses as it is now. Raises `UncapturableError`."""
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            closure[name] = cell.cell_contents
    rest = function.__defaults__, function.__kwdefaults__, dict(sorted(vars(function).items()))
    if installed_module_of(function):
        return FunctionContents({}, closure, {}, *rest)
    names, namespace = _names_in(function.__code__), function.__globals__
    lookups = _LOOKUPS_BY_NAME.intersection(names.globals).difference(namespace)
    lookups |= {"import_module", "__subclasses__"} & names.attributes
    if {"sys", "modules"} <= names.attributes:
        lookups.add("sys.modules")
    if lookups:
        raise UncapturableError(f"{function.__name__} finds names at run time, with {min(lookups)}")
    used = {name: namespace[name] for name in names.globals if name in namespace}
    texts = [*names.texts, *used.values(), *closure.values(), *(function.__defaults__ or ())]
    used |= {
        name: namespace[name] for name in _names_in_expressions(texts, names) if name in namespace
    }
    return FunctionContents(used, closure, dict(_user_imports(function, names.imports)), *rest)


def submodules_used(function: FunctionType, contents: FunctionContents) -> list[ModuleType]:
    """Return those such as `scipy.stats`, which a worker must import for `scipy` to have them."""
    attributes = _names_in(function.__code__).attributes
    values = [*contents.globals.values(), *contents.closure.values()]
    modules = [v for v in values if isinstance(v, ModuleType) and not is_copied_module(v.__name__)]
    for module in modules:  # which grow
        names = (f"{module.__name__}.{attribute}" for attribute in attributes)
        modules += {sys.modules[name] for name in names if sys.modules.get(name)} - set(modules)
    return modules


def built_ins_used(function: FunctionType) -> list[Any]:
    """Return the statistics that a function may call as `cl.stats.NAME`, whose versions count."""
    attributes = _names_in(function.__code__).attributes
    if not {"stats", "camels_lake.stats"} & attributes:
        return []
    stats = sys.modules["camels_lake"].stats  # which builds on this package
    return [getattr(stats, name) for name in sorted(attributes.intersection(stats.__all__))]


def module_contents(module: ModuleType) -> dict[str, Any]:
    """Return all the variables of a module, since `getattr` can reach any of them."""
    variables = sorted(vars(module).items())
    return {k: v for k, v in variables if not k.startswith("__") or k in _MODULE_HOOKS}


def class_contents(cls: type) -> dict[str, Any]:
    """Return the members of a class, without those that creating it makes again."""
    remade = set(_CLASS_BOOKKEEPING)
    if issubclass(cls, enum.Enum):
        internal = {name for name in vars(cls) if re.fullmatch("_[^_].*_", name)} - {"_missing_"}
        remade |= {*cls.__members__, *internal, "__new__", "__new_member__"}
    return {
        name: member
        for name, member in sorted(vars(cls).items())
        if name not in remade and not isinstance(member, MemberDescriptorType)
    }


def enum_members(cls: type) -> dict[str, tuple[Any, dict[str, Any]]]:
    """Return the value and the attributes of each member, if the class is an enumeration."""
    members = cls.__members__ if issubclass(cls, enum.Enum) else {}
    return {
        name: (member.value, {k: v for k, v in vars(member).items() if not k.endswith("_")})
        for name, member in members.items()
    }


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> _CodeNames:
    names, attributes, imports = set(), set(code.co_names), []
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        # The body of any class loads `__name__`, which changes with the name of the file.
        if step.opname == "LOAD_GLOBAL" or (
            step.opname == "LOAD_NAME" and step.argval != "__name__"
        ):
            names.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            imports.append((step.argval, steps[at - 1].argval, steps[at - 2].argval))
    texts = [constant for constant in code.co_consts if isinstance(constant, str)]
    for inner in (_names_in(c) for c in code.co_consts if isinstance(c, CodeType)):
        names.update(inner.globals)
        attributes |= inner.attributes
        imports += inner.imports
        texts += inner.texts
    return _CodeNames(sorted(names), attributes, imports, texts)


def _names_in_expressions(values: list[Any], names: _CodeNames) -> list[str]:
    """Return the variables that pandas or numexpr may look up for an expression in text."""
    if not {"query", "eval", "evaluate"} & names.attributes:
        return []
    pattern = r"\w+" if {"eval", "evaluate"} & names.attributes else r"@(\w+)"
    return sorted(re.findall(pattern, " ".join(v for v in values if isinstance(v, str))))


def _user_imports(
    function: Any, imports: list[ImportStatement]
) -> Iterator[tuple[ImportStatement, ModuleType]]:
    namespace = function.__globals__
    for name, wanted, dots in imports:
        try:
            full_name = importlib.util.resolve_name("." * dots + name, namespace.get("__package__"))
            if would_be_user_module(full_name):
                module = function.__builtins__["__import__"](name, namespace, None, wanted, dots)
                yield (name, wanted, dots), module
        except ImportError as error:  # yet it may be found when the function runs
            raise UncapturableError(
                f"{function.__name__} imports {name}, which fails here"
            ) from error
