"""The kinds of halo catalog, and what their fields mean."""

import re
from functools import cache
from typing import NamedTuple

import msgspec

from camels_lake.schema import load_toml
from camels_lake.schema.fields import QUANTITIES, UNKNOWN_QUANTITY, FieldSpec, Quantity


class Components(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    dimension: str
    names: list[str]


class _SubfindFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    components: dict[str, Components]
    Group: dict[str, FieldSpec]
    Subhalo: dict[str, FieldSpec]


class _RockstarFile(msgspec.Struct, frozen=True):
    vectors: dict[str, list[str]]
    synonyms: dict[str, str]
    fields: dict[str, FieldSpec]
    particles: dict[str, FieldSpec]


class CatalogKind(NamedTuple):
    product: str
    tables: tuple[str, ...]  # a box serves the first of them that it has
    fields: dict[str, FieldSpec]
    motion_fields: tuple[str, ...] = "Position", "Velocity"  # none where the rows are not halos


_SUBFIND, _ROCKSTAR = load_toml("subfind", _SubfindFile), load_toml("rockstar", _RockstarFile)

CATALOG_KINDS = {
    "halos": CatalogKind("subfind", ("Group",), _SUBFIND.Group, ("GroupPos", "GroupVel")),
    "subhalos": CatalogKind(
        "subfind", ("Subhalo",), _SUBFIND.Subhalo, ("SubhaloPos", "SubhaloVel")
    ),
    "rockstar": CatalogKind("rockstar", ("hlist", "out", "binary"), _ROCKSTAR.fields),
    "rockstar_hlist": CatalogKind("rockstar", ("hlist",), _ROCKSTAR.fields),
    "rockstar_out": CatalogKind("rockstar", ("out",), _ROCKSTAR.fields),
    "rockstar_binary": CatalogKind("rockstar", ("binary",), _ROCKSTAR.fields),
    "rockstar_particles": CatalogKind("rockstar", ("particles",), _ROCKSTAR.particles, ()),
}
HALO_KINDS = {name: kind for name, kind in CATALOG_KINDS.items() if kind.motion_fields}
HALO_FIELDS = _SUBFIND.Group | _SUBFIND.Subhalo | _ROCKSTAR.fields | _ROCKSTAR.particles
ROCKSTAR_VECTORS = _ROCKSTAR.vectors
ROCKSTAR_FIELDS = _ROCKSTAR.fields
_SPELLINGS = {
    word.lower(): name
    for word, name in ({name: name for name in ROCKSTAR_FIELDS} | _ROCKSTAR.synonyms).items()
}


def rockstar_name(column: str) -> str:
    """A column's name as hlists spell it. One that is not known keeps its own."""
    return _SPELLINGS.get(column.lower(), column)


def halo_quantity(field: str) -> Quantity:
    """How a field scales. One that the catalogs do not list is served as stored."""
    return QUANTITIES[HALO_FIELDS[field].quantity] if field in HALO_FIELDS else UNKNOWN_QUANTITY


@cache
def components_of(field: str, width: int) -> Components:
    for ending, components in _SUBFIND.components.items():
        if len(components.names) == width and re.search(f"({ending})$", field):
            return components
    return Components(f"{field}_component", [str(index) for index in range(width)])
