"""The named maps, and how particles are smoothed for them."""

import msgspec

from camels_lake.schema import load


class MapField(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    species: str
    sum: str
    units: tuple[str, ...]
    description: str
    per: str | None = None
    factor: float = 1.0
    a: float = 0.0
    h: float = 0.0


class _Smoothing(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    types: list[str]
    neighbours: int
    slab_thickness: float


class _Catalog(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    maps: dict[str, MapField]
    smoothing: _Smoothing


_CATALOG = load("maps", _Catalog)

MAP_FIELDS = _CATALOG.maps
SMOOTHING = _CATALOG.smoothing
