"""The kinds of halo catalog and their fields, from `catalogs/subfind.toml` and `rockstar.toml`."""

import re
from functools import cache
from typing import NamedTuple

import msgspec

from camels_lake.schema import load_toml
from camels_lake.schema.fields import QUANTITIES, UNKNOWN_QUANTITY, FieldSpec, Quantity
from camels_lake.schema.saved_names import saved_name


class Components(NamedTuple):
    """The second axis of a field with several components: its dimension name and its labels."""

    dimension: str
    names: list[str]


class ComponentNames(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What the components of one kind of field are called, for each width that codes give it."""

    dimension: str
    names: list[list[str]]
    any_width: bool = False  # a field may have only the first components, and the rest are zero


class _SubfindFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The contents of `catalogs/subfind.toml`."""

    components: dict[str, ComponentNames]
    Group: dict[str, FieldSpec]
    Subhalo: dict[str, FieldSpec]


class _RockstarFile(msgspec.Struct, frozen=True):
    """The contents of `catalogs/rockstar.toml`."""

    vectors: dict[str, list[str]]
    synonyms: dict[str, str]
    fields: dict[str, FieldSpec]
    particles: dict[str, FieldSpec]


class CatalogKind(NamedTuple):
    """A kind of catalog that users ask for, such as "subhalos", and where its rows are stored."""

    product: str
    tables: tuple[str, ...]  # a box uses the first of these that it has
    fields: dict[str, FieldSpec]
    # The names of the position and velocity fields. Empty if the rows are not halos.
    motion_fields: tuple[str, ...] = "Position", "Velocity"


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
MOST_BOUND_ID = "SubhaloIDMostbound"
SUBHALO_COUNT = "GroupNsubs"  # only a catalog on which Subfind was run has it
ROCKSTAR_VECTORS = _ROCKSTAR.vectors
ROCKSTAR_FIELDS = _ROCKSTAR.fields
_SPELLINGS = {
    saved_name(spelling).lower(): name
    for spelling, name in ({name: name for name in ROCKSTAR_FIELDS} | _ROCKSTAR.synonyms).items()
}


def rockstar_name(column: str) -> str:
    """Return a Rockstar column's name as hlists spell it. An unknown name is returned unchanged."""
    return _SPELLINGS.get(saved_name(column).lower(), column)


def halo_quantity(field: str) -> Quantity:
    """Return the `Quantity` of a catalog field; an unknown field's values are not scaled."""
    return QUANTITIES[HALO_FIELDS[field].quantity] if field in HALO_FIELDS else UNKNOWN_QUANTITY


@cache
def component_names(field: str) -> ComponentNames:
    """Return the names that a catalog field's components can have, which may be none."""
    for ending, known in _SUBFIND.components.items():
        if re.search(f"({ending})$", field):
            return known
    return ComponentNames(f"{field}_component", [])


@cache
def components_of(field: str, width: int) -> Components:
    """Return the dimension name and labels for a catalog field that has `width` components."""
    known = component_names(field)
    for names in known.names:
        if known.any_width or len(names) == width:
            further = (f"{known.dimension}{index}" for index in range(len(names), width))
            return Components(known.dimension, [*names[:width], *further])
    return Components(f"{field}_component", [str(index) for index in range(width)])
