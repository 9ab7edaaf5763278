"""TODO."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from camels_lake import limits
from camels_lake.errors import UsageError

if TYPE_CHECKING:
    pass

# The attributes of a Dataset of particles that hold for its box alone.
BOX_ATTRS = ("run", "snapshot", "a", "h", "box_size_Mpc_h")

# The particle fields that give the row in each kind of catalog.
ID_FIELDS = {"halos": "GroupID", "subhalos": "SubhaloID"}
Fields = str | Iterable[str] | None


def field_list(fields: str | Iterable[str]) -> list[str]:
    several = isinstance(fields, Iterable) and not isinstance(fields, str)
    names: list[Any] = limits.LIST.listed("fields", fields) if several else [fields]
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"fields is a name or a list of names, not {fields!r:.200}.")
    return [str(name) for name in dict.fromkeys(names)]


def split_product(expression: str) -> list[str]:
    """Return the names in a product of fields, such as `Masses*Temperature`."""
    limits.EXPRESSION.check_length("A product of fields", expression)
    return [name.strip() for name in expression.split("*")]
