"""The kinds of halo catalog, and what their fields mean."""

import re
from functools import cache
from typing import NamedTuple

import msgspec

from camels_lake.schema import load
from camels_lake.schema.fields import QUANTITIES, UNKNOWN, Field, Quantity


class Components(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    dimension: str
    names: list[str]


class _Subfind(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    components: dict[str, Components]
    Group: dict[str, Field]
    Subhalo: dict[str, Field]


class _Rockstar(msgspec.Struct, frozen=True):
    vectors: dict[str, list[str]]
    synonyms: dict[str, str]
    fields: dict[str, Field]
    particles: dict[str, Field]


class Kind(NamedTuple):
    product: str
    tables: tuple[str, ...]  # a box serves the first of them that it has
    fields: dict[str, Field]
    motion: tuple[str, ...] = "Position", "Velocity"  # none where the rows are not halos


_SUBFIND, _ROCKSTAR = load("subfind", _Subfind), load("rockstar", _Rockstar)

KINDS = {
    "halos": Kind("subfind", ("Group",), _SUBFIND.Group, ("GroupPos", "GroupVel")),
    "subhalos": Kind("subfind", ("Subhalo",), _SUBFIND.Subhalo, ("SubhaloPos", "SubhaloVel")),
    "rockstar": Kind("rockstar", ("hlist", "out", "binary"), _ROCKSTAR.fields),
    "rockstar_hlist": Kind("rockstar", ("hlist",), _ROCKSTAR.fields),
    "rockstar_out": Kind("rockstar", ("out",), _ROCKSTAR.fields),
    "rockstar_binary": Kind("rockstar", ("binary",), _ROCKSTAR.fields),
    "rockstar_particles": Kind("rockstar", ("particles",), _ROCKSTAR.particles, ()),
}
HALO_KINDS = {name: kind for name, kind in KINDS.items() if kind.motion}
HALO_FIELDS = _SUBFIND.Group | _SUBFIND.Subhalo | _ROCKSTAR.fields | _ROCKSTAR.particles
VECTORS = _ROCKSTAR.vectors
ROCKSTAR_FIELDS = _ROCKSTAR.fields
_SPELLINGS = {
    word.lower(): name
    for word, name in ({name: name for name in ROCKSTAR_FIELDS} | _ROCKSTAR.synonyms).items()
}


def rockstar_name(word: str) -> str:
    """A column's name as hlists spell it. One that is not known keeps its own."""
    return _SPELLINGS.get(word.lower(), word)


def halo_quantity(field: str) -> Quantity:
    """How a field scales. One that the catalogs do not list is served as stored."""
    return QUANTITIES[HALO_FIELDS[field].quantity] if field in HALO_FIELDS else UNKNOWN


@cache
def components_of(field: str, width: int) -> Components:
    for ending, components in _SUBFIND.components.items():
        if len(components.names) == width and re.search(f"({ending})$", field):
            return components
    return Components(f"{field}_component", [str(index) for index in range(width)])
