"""Check and split the field names that users give, for particles, catalogs and trees alike."""

from collections.abc import Iterable
from typing import Any

from camels_lake import limits
from camels_lake.errors import UsageError

# The attributes of a Dataset of particles or halos that are true only of its own box.
BOX_ATTRS = ("run", "snapshot", "a", "h", "box_size_Mpc_h")

# For each kind of catalog, the particle field that gives the ID of the particle's object in it.
ID_FIELDS = {"halos": "GroupID", "subhalos": "SubhaloID"}

Fields = str | Iterable[str] | None


def field_list(fields: str | Iterable[str]) -> list[str]:
    """Return one name or several as a list without repeats. Raise a UsageError for other values."""
    is_collection = isinstance(fields, Iterable) and not isinstance(fields, str)
    names: list[Any] = limits.LIST.listed("fields", fields) if is_collection else [fields]
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"fields is a name or a list of names, not {fields!r:.200}.")
    return [str(name) for name in dict.fromkeys(names)]


def split_product(expression: str) -> list[str]:
    """Split a product of fields into its factors.

    Reads no data, and does not check that the fields exist.

    Parameters
    ----------
    expression
        One name, or several joined by `*`.

    Returns
    -------
    list of str
        The factors in order, without surrounding spaces.

    Examples
    --------
    >>> cl.box.split_product("Masses * Temperature")
    ['Masses', 'Temperature']
    """
    limits.EXPRESSION.check_length("A product of fields", expression)
    return [name.strip() for name in expression.split("*")]
