"""The attributes of a joined result or variable, which must be true of all its parts."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from camels_lake.query.selections.selection_list import LIST_DIMS

# These are drawn on figures, where a list of several would be of no use.
_LABELS = frozenset(["symbol", "long_name"])


def joined_attrs(
    parts: Sequence[tuple[str, Mapping[Hashable, Any]]], dims: Sequence[str]
) -> dict[Hashable, Any]:
    """Return the attributes of some parts as one dictionary. Each comes after its part's name.

    What all parts agree on stays. Other text is given part by part, as in "SIMBA: ...; Astrid:
    ...", and any other value is left out. So are `suite` and `volume`, if they are among `dims`.
    """
    joined = {}
    for key in dict.fromkeys(key for _, attrs in parts for key in attrs):
        if key in LIST_DIMS and key in dims:
            continue
        stated = {name: attrs[key] for name, attrs in parts if key in attrs}
        first, *others = stated.values()
        is_text = all(isinstance(value, str) for value in stated.values())
        is_shared = all(first == v if is_text else np.array_equal(first, v) for v in others)
        if is_shared and (len(stated) == len(parts) or key == "units"):
            joined[key] = first
        elif is_text and key not in _LABELS:
            joined[key] = "; ".join(f"{name}: {value}" for name, value in stated.items())
    return joined
