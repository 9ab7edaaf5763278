"""The TOML files of `catalogs/`, as typed objects."""

from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the folder inside the package; a checkout keeps it alongside.
_CATALOGS = (_PACKAGE if (_PACKAGE / "catalogs").is_dir() else _PACKAGE.parent) / "catalogs"


def load_toml(name: str, kind: type[T]) -> T:
    """Read and validate `catalogs/<name>.toml`."""
    return msgspec.toml.decode((_CATALOGS / f"{name}.toml").read_bytes(), type=kind)
