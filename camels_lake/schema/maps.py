"""The named maps, such as "Mgas", and how particles are smoothed, from `catalogs/maps.toml`."""

import msgspec

from camels_lake.schema import load_toml


class MapField(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The definition of a named map, such as "Mgas" or "T".

    A pixel holds the total of `sum` in it, divided by the total of `per` or else by the pixel's
    area, and multiplied by `factor` and by powers of a and h.

    Attributes
    ----------
    species
        The particles that contribute, such as "gas".
    sum
        The product of particle fields, in comoving units, that is deposited on the pixels.
    units
        The unit of a map, and then the unit of a three-dimensional grid.
    description
        What the map shows, in a few words.
    per
        The weight by which a mean is normalised. If it is None, the sum is divided by the pixel's
        area, or by the cell's volume in a grid, in comoving Mpc/h.
    factor
        A constant that multiplies the result.
    a, h
        The powers of the scale factor and of h that multiply the result.

    Examples
    --------
    >>> field = cl.open_lake("demo/lake").sel(run="SB35_0", z=0).box().map_field("T")
    >>> field.species, field.per
    ('gas', 'Masses')
    """

    species: str
    sum: str
    units: tuple[str, ...]
    description: str
    per: str | None = None
    factor: float = 1.0
    a: float = 0.0
    h: float = 0.0


class _Smoothing(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Which particle types are smoothed, over how many neighbours, and CMD's slab thickness."""

    types: list[str]
    neighbours: int
    slab_thickness: float


class _MapsFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The contents of `catalogs/maps.toml`."""

    maps: dict[str, MapField]
    smoothing: _Smoothing


_FILE = load_toml("maps", _MapsFile)

MAP_FIELDS = _FILE.maps
SMOOTHING = _FILE.smoothing

# The columns of CMD's label files for the sets that vary six parameters.
SIX_PARAMETER_LABELS = ["Omega0", "sigma8", "A_SN1", "A_AGN1", "A_SN2", "A_AGN2"]
SIX_PARAMETER_SETS = "LH", "CV", "EX"
