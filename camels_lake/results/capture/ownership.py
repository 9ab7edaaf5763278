"""Telling the user's own code, which is copied, from installed code, which is imported by name."""

import functools
import importlib.machinery
import importlib.util
import re
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

_SCRIPTS = "__main__", "__mp_main__"
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


def is_user_module(module_name: object) -> bool:
    """Return whether an imported module is a script, a notebook or any file not installed."""
    name = str(module_name)
    top = name.partition(".")[0]
    if top in _SCRIPTS:
        return True
    if top == "camels_lake" or top in sys.builtin_module_names:
        return False
    # A namespace package has no file, and its parts may be in different folders.
    for candidate in (top, name):
        if path := getattr(sys.modules.get(candidate), "__file__", None):
            return not _is_installed(path, candidate)
    folders = getattr(sys.modules.get(top), "__path__", ())
    return not any(_is_installed(folder, top) for folder in folders)


def would_be_user_module(module_name: str) -> bool:
    """Return whether a module would be the user's own if it were imported, without importing it.

    A module that cannot be found counts as the user's, since their function may extend `sys.path`.
    """
    top = module_name.partition(".")[0]
    if top in sys.modules:
        return is_user_module(module_name)
    if (spec := importlib.util.find_spec(top)) is None:
        return True
    paths = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return any(not _is_installed(path, top) for path in paths)


@functools.cache
def _is_installed(file: str, module_name: str) -> bool:
    """Return whether a module's file belongs to the standard library or to an installed package."""
    path = Path(file)
    if _PACKAGE_FOLDERS & set(path.parts) or path.is_relative_to(sysconfig.get_path("stdlib")):
        return True
    depth = module_name.count(".") + (path.stem == "__init__")
    # `pip install --target` leaves a record of each package beside it.
    top = module_name.partition(".")[0]
    listed = re.compile(rf"^{re.escape(top)}[./]", re.MULTILINE)
    records = (
        r for root in path.parents[depth : depth + 1] for r in root.glob("*.dist-info/RECORD")
    )
    return any(listed.search(record.read_text(errors="replace")) for record in records)


def user_extension_file(module_name: object) -> Path | None:
    """Return the file of a compiled module that is the user's own, or None for any other module.

    Such a module cannot be copied, so its file is fingerprinted instead.
    """
    path = getattr(sys.modules.get(str(module_name)), "__file__", None) or ""
    is_compiled = path.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))
    return Path(path) if is_compiled and is_user_module(module_name) else None


def is_copied_module(module_name: object) -> bool:
    """Return whether a module's contents are copied: whether it is the user's, and not compiled."""
    return is_user_module(module_name) and not user_extension_file(module_name)


def import_path(value: object) -> tuple[str, str] | None:
    """Return the module and name by which a worker can import this very function or class.

    Returns None for any other value, including the user's own code.
    """
    if isinstance(value, ModuleType) or not callable(value):
        return None
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (isinstance(module, str) and isinstance(name, str)) or is_copied_module(module):
        return None
    imported: object = sys.modules.get(module)
    for part in name.split("."):
        imported = getattr(imported, part, None)
    return (module, name) if imported is value else None
