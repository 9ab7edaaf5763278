"""Describing a query's options in a form that is short, repeatable and safe to publish."""

import math
import os
import re
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from camels_lake.runtime.http import without_secrets

HIDDEN = "<hidden>"

_MOST_ITEMS, _MOST_CHARACTERS, _DEEPEST = 32, 2000, 3
_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|token|credential|auth(?!or\b)|cookie|(api|access|private|aws).?key",
    re.IGNORECASE,
)
_HOME_FOLDERS = "home", "users"
# An absolute path of at least two names, unless it is part of a URL or a quotient such as "a/b/c".
_PATH_IN_TEXT = re.compile(r"(?<![\w./:)\]|`~])(?:file://)?(?:/[^/\s'\"(),;]+){2,}/?")


def is_secret(name: object) -> bool:
    """Return whether the name of an option suggests that its value is a credential."""
    return bool(_SECRET_NAME.search(str(name)))


def public_path(path: str) -> str:
    """Return the last name of a local path, or "~" if that is somebody's home folder."""
    pure = PurePath(os.path.normpath(path))
    is_home = pure.parent.name.lower() in _HOME_FOLDERS or str(pure) in _own_home()
    return "~" if is_home or (str(pure) == pure.name and pure.name.startswith("~")) else pure.name


def public_text(text: str) -> str:
    """Return text without credentials, and with each absolute path cut to ".../" and its end."""
    text = without_secrets(text).encode(errors="replace").decode()
    if re.match(r"(file://)?/|~\w*/", text):  # wholly a path, which may contain spaces
        return f".../{public_path(text.removeprefix('file://'))}"
    for home in _own_home():
        text = re.sub(rf"(?<![\w.]){re.escape(home)}(?![\w.-])", "/home/~", text)
    return _PATH_IN_TEXT.sub(lambda match: f".../{public_path(match[0])}", text)


def from_home(location: str) -> str:
    """Return a location that still opens, but has "~" in place of the user's home folder."""
    for home in sorted(_own_home()):
        if PurePath(location).is_relative_to(home):
            return str("~" / PurePath(location).relative_to(home))
    return location


def _own_home() -> set[str]:
    """Return the user's home folder, with and without its links resolved, unless it is the root."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 - Path.home raises if there is none
    return {str(home), str(home.resolve())} - {"/"} if home.is_absolute() else set()


def public_options(options: dict[Any, Any], depth: int = 0) -> dict[str, Any]:
    """Return options as plain values that JSON can hold, without credentials or folders.

    Long lists and other objects are given by their types alone, since `repr` could show anything.
    """
    return {
        str(_public_value(name, depth)): HIDDEN if is_secret(name) else _public_value(value, depth)
        for name, value in options.items()
    }


def _public_value(value: Any, depth: int) -> Any:
    """Return one option's value, which lies within `depth` lists, as `public_options` gives it."""
    is_numpy = isinstance(value, np.ndarray | np.generic) and not hasattr(value, "unit")
    if is_numpy and value.size <= _MOST_ITEMS and value.dtype.kind in "biufU":
        value = np.asarray(value).tolist()
    if isinstance(value, str | os.PathLike):
        return public_text(os.fsdecode(value))[:_MOST_CHARACTERS]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if value is None or type(value) in (bool, int):
        return value
    is_collection = isinstance(value, dict | list | tuple | range | set | frozenset)
    if is_collection and depth < _DEEPEST and len(value) <= _MOST_ITEMS:
        if isinstance(value, dict):
            return public_options(value, depth + 1)
        items = [_public_value(item, depth + 1) for item in value]
        return sorted(items, key=str) if isinstance(value, set | frozenset) else items
    return f"<{type(value).__name__}>"
