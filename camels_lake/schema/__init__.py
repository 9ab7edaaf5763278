"""What the package knows about CAMELS: the TOML files of `catalogs/`, as typed objects.

The rules that build on those files are here too: how runs are named, which N-body twin each has,
and which runs and outputs a selection means. Nothing in this package reads a source or a lake.
"""

from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the folder inside the package; a checkout keeps it alongside.
_CATALOGS = (_PACKAGE if (_PACKAGE / "catalogs").is_dir() else _PACKAGE.parent) / "catalogs"


def load_toml(name: str, schema: type[T]) -> T:
    """Read `catalogs/<name>.toml`, and return its contents validated as an instance of `schema`."""
    return msgspec.toml.decode((_CATALOGS / f"{name}.toml").read_bytes(), type=schema)
