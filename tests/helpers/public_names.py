"""Finds every public function, class and method of the package."""

import functools
import inspect
import runpy
import typing
from contextlib import nullcontext
from importlib.util import find_spec

from sphinx.ext.autodoc import mock

import camels_lake as cl
from tests.helpers.paths import ROOT

HAS_TORCH = find_spec("torch") is not None
# Only `apply` looks into one; a reader calls it like the function that it wraps.
OPAQUE = {"Statistic"}


def hidden(name, member):
    return name.startswith("_") or ":meta private:" in (inspect.getdoc(member) or "")


def members(kind):
    """The methods and properties that we wrote."""
    return {
        name: getattr(member, "fget", None) or getattr(member, "func", None) or getattr(kind, name)
        for name, member in vars(kind).items()
        if (inspect.isroutine(member) or isinstance(member, property)) and not hidden(name, member)
    }


def returned_classes(annotation):
    for part in typing.get_args(annotation):
        yield from returned_classes(part)
    ours = inspect.isclass(annotation) and annotation.__module__.startswith("camels_lake")
    if ours and annotation.__name__ not in OPAQUE:
        yield annotation


def _find_public_names():
    """By dotted name: all that is exported, the classes that it returns, and their members."""
    found, waiting = {}, [("camels_lake", cl)]
    while waiting:
        name, thing = waiting.pop(0)
        if inspect.isclass(thing) and thing in found.values():
            continue
        found[name] = thing
        if inspect.ismodule(thing):
            exported = [(f"{name}.{each}", getattr(thing, each)) for each in thing.__all__]
            waiting[:0] = [(n, v) for n, v in exported if callable(v) or inspect.ismodule(v)]
        elif inspect.isclass(thing):
            waiting += [(f"{name}.{each}", member) for each, member in members(thing).items()]
        else:
            kinds = returned_classes(inspect.signature(thing).return_annotation)
            waiting += [(f"{kind.__module__}.{kind.__name__}", kind) for kind in kinds]
    return {name: thing for name, thing in found.items() if not inspect.ismodule(thing)}


@functools.cache
def public_names():
    """Return the public objects by dotted name. Without PyTorch, its libraries are mocked."""
    settings = runpy.run_path(str(ROOT / "docs" / "conf.py"))
    with nullcontext() if HAS_TORCH else mock(settings["autodoc_mock_imports"]):
        return _find_public_names()
