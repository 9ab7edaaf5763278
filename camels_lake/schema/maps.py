"""The named maps, and how particles are smoothed for them."""

import msgspec

from camels_lake.schema import load_toml


class MapField(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A named map: the `sum` of a product of fields over a `species`, `per` a weight or area."""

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


class _MapsFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    maps: dict[str, MapField]
    smoothing: _Smoothing


_CATALOG = load_toml("maps", _MapsFile)

MAP_FIELDS = _CATALOG.maps
SMOOTHING = _CATALOG.smoothing

# The columns of CMD's label files for the sets that vary six parameters.
SIX_PARAMETER_LABELS = ["Omega0", "sigma8", "A_SN1", "A_AGN1", "A_SN2", "A_AGN2"]
SIX_PARAMETER_SETS = "LH", "CV", "EX"
