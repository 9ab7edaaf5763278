"""Names for columns that need no quoting in SQL, and that differ in more than letter case."""

import re
from collections.abc import Iterable
from functools import cache

from camels_lake.query.sql.databases import planner_connection

_WORDS = str.maketrans({"/": "_over_", "@": "_at_"})
_PLAIN = re.compile(r"[A-Za-z_]\w*", re.ASCII)


@cache
def _reserved_words() -> frozenset[str]:
    """Return the keywords that DuckDB does not accept as the name of a column."""
    query = (
        "SELECT keyword_name FROM duckdb_keywords() "
        "WHERE keyword_category IN ('reserved', 'type_function')"
    )
    with planner_connection() as planner:
        return frozenset(word for (word,) in planner.sql(query).fetchall())


def plain_name(field: str) -> str:
    """Return a field's name in letters, digits and underscores: `GroupPos[x]` gives `GroupPos_x`.

    A reserved word gets a final underscore, and a name that starts with a digit a leading one.
    """
    name = field
    if not _PLAIN.fullmatch(name):
        name = "_".join(re.findall(r"[A-Za-z0-9]+", field.translate(_WORDS)))
        name = name if _PLAIN.fullmatch(name) else f"_{name}"
    return f"{name}_" if name.lower() in _reserved_words() else name


def column_names(fields: Iterable[str]) -> dict[str, str]:
    """Return the name of each field's column, in the same order.

    SQL ignores letter case, so of two like names one gets the ending `_2`. That is the later one,
    unless only it needed no other change.
    """
    names = {field: plain_name(field) for field in fields}
    taken: set[str] = set()
    for field in sorted(names, key=lambda field: names[field] != field):
        stem, number = names[field], 1
        while names[field].lower() in taken:
            number += 1
            names[field] = f"{stem}_{number}"
        taken.add(names[field].lower())
    return names
