"""Species, particle fields and the three unit systems, from `catalogs/fields.toml`."""

import math
from collections.abc import Mapping
from typing import Any, Literal, get_args

import msgspec
import numpy as np

from camels_lake.schema import load_toml

Units = Literal["code", "comoving", "physical"]
UNIT_SYSTEMS: tuple[Units, ...] = get_args(Units)

# Past this factor, squaring a float32 value overflows.
_LARGEST_FLOAT32_SCALE = 1e12


class Frame(msgspec.Struct, frozen=True):
    """The numbers that convert a snapshot's stored values into comoving or physical units.

    Attributes
    ----------
    a
        The scale factor of the output.
    h
        The Hubble constant, in units of 100 km/s/Mpc.
    unit_ratios
        The file's code units of length, mass and velocity, divided by the usual ones: kpc,
        1e10 Msun and km/s.

    Examples
    --------
    >>> frame = cl.open_lake("demo/lake").sel(run="SB35_0", z=0).box().header.frame
    >>> round(frame.a, 6), frame.unit_ratios
    (1.0, (1.0, 1.0, 1.0))
    """

    a: float
    h: float
    unit_ratios: tuple[float, float, float] = (1.0, 1.0, 1.0)


class Quantity(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A kind of physical quantity, such as length, with the rule that converts its stored values.

    The physical value is `stored * factor * a**self.a * h**self.h`. The comoving value is
    `stored * factor`, and also has the power of the scale factor if the quantity is `peculiar`.
    `dimensions` are the powers of the code units of length, mass and velocity. `units` are the
    labels in the code, comoving and physical systems, or one label for all three.
    """

    units: tuple[str, ...]
    factor: float = 1.0
    a: float = 0.0
    h: float = 0.0
    peculiar: bool = False
    dimensions: tuple[float, float, float] = (0.0, 0.0, 0.0)

    def scale(self, system: Units, frame: Frame) -> float:
        """Return the factor that converts stored values into the given unit system."""
        if system == "code":
            return 1.0
        scale = self.factor * self._ratio(frame)
        if system == "physical":
            return scale * frame.a**self.a * frame.h**self.h
        return scale * frame.a**self.a if self.peculiar else scale

    def label(self, system: Units, frame: Frame) -> str:
        """Return the name of the quantity's unit in the given unit system, such as "cMpc/h"."""
        label = self.units[UNIT_SYSTEMS.index(system) if len(self.units) > 1 else 0]
        ratio = self._ratio(frame)
        return f"{ratio:g} x {label}" if system == "code" and ratio != 1 else label

    def stored_as(self, stored: "Quantity", frame: Frame) -> "Quantity":
        """Return this quantity for one snapshot whose stored values follow another rule.

        The two must have the same physical unit. The result has the code unit of `stored`.
        """
        factor = stored.scale("physical", frame) / (frame.a**self.a * frame.h**self.h)
        labels = stored.label("code", frame), *(self.label(s, frame) for s in UNIT_SYSTEMS[1:])
        return Quantity(labels, factor, self.a, self.h, self.peculiar)

    def _ratio(self, frame: Frame) -> float:
        """Return the file's code unit of this quantity, divided by the usual code unit."""
        return math.prod(r**d for r, d in zip(frame.unit_ratios, self.dimensions, strict=True))


class FieldSpec(msgspec.Struct, frozen=True, array_like=True):
    """The definition of one field in `catalogs/`: the name of its `Quantity`, and a description."""

    quantity: str
    description: str
    # The number of components and the dtype, for an empty table that has no dataset to give them.
    width: int = 1
    dtype: str = "float32"


class FieldSpelling(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Where one simulation code stores a quantity: a field, or its column of one `element`.

    `floor` is added to the values of such a column.
    """

    field: str
    element: str | None = None
    floor: float = 0.0


class _FieldsFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The contents of `catalogs/fields.toml`."""

    wind_marker: str
    common_fields: list[str]
    id_columns: list[str]
    never_negative: list[str]
    code_units: dict[str, float]
    species: dict[str, str]
    presets: dict[str, list[str]]
    spellings: dict[str, list[FieldSpelling]]
    quantities: dict[str, Quantity]
    fields: dict[str, FieldSpec]


_FILE = load_toml("fields", _FieldsFile)

PARTICLE_TYPES = tuple(f"PartType{number}" for number in range(6))
WIND_MARKER = _FILE.wind_marker
COMMON_FIELDS = _FILE.common_fields
ID_COLUMNS = _FILE.id_columns
NEVER_NEGATIVE = _FILE.never_negative
CODE_UNITS = _FILE.code_units
# What a user may state for a header without a unit of length, in multiples of the usual unit.
LENGTH_UNITS = {"kpc/h": 1.0, "Mpc/h": 1e3}
SPECIES = _FILE.species  # name -> particle type
FIELD_PRESETS = _FILE.presets
SPELLINGS = _FILE.spellings
QUANTITIES = _FILE.quantities
FIELDS = _FILE.fields
UNKNOWN_QUANTITY = Quantity(units=("unknown",))


def apply_scale(values: Any, scale: float) -> Any:
    """Return `values * scale`, in float32 if the values are and the result is safe to square.

    Otherwise the result is float64. A scale of 1 returns the values themselves.
    """
    if scale == 1:
        return values
    keep_float32 = values.dtype == np.float32 and scale <= _LARGEST_FLOAT32_SCALE
    return np.multiply(values, scale, dtype=np.float32 if keep_float32 else np.float64)


def quantity_of(field: str) -> Quantity:
    """Return the `Quantity` of a particle field; an unknown field's values are not scaled."""
    return QUANTITIES[FIELDS[field].quantity] if field in FIELDS else UNKNOWN_QUANTITY


def quantity_with_powers(dimensions: tuple[float, float, float], a: float) -> Quantity:
    """Return the quantity with these powers of length, mass and velocity, and this power of a.

    It is the first such quantity of `fields.toml`, or else a new one whose labels spell them out.
    """
    length, mass, _ = dimensions
    for quantity in QUANTITIES.values():
        if (quantity.dimensions, quantity.a, quantity.h) == (dimensions, a, -length - mass):
            return quantity

    def label(power_of_a: float, *units: str) -> str:
        """Return the product of a, and of the units of length, mass and velocity, in powers."""
        factors = zip(("a", *units, "(km/s)"), (power_of_a, *dimensions), strict=True)
        return " ".join(unit if n == 1 else f"{unit}^{n:g}" for unit, n in factors if n) or "1"

    labels = (
        label(a, "(kpc/h)", "(1e10 Msun/h)"),
        label(a, "(Mpc/h)", "(Msun/h)"),
        label(0, "Mpc", "Msun"),
    )
    return Quantity(labels, 1e-3**length * 1e10**mass, a, -length - mass, dimensions=dimensions)


def description_of(field: str) -> str:
    """Return a particle field's description, or its name if the field is unknown."""
    return FIELDS[field].description if field in FIELDS else field


def dimensions_of(field: str, shape: tuple[int, ...]) -> list[str]:
    """Return the xarray dimension names of a particle field whose rows have the given shape."""
    if shape == (3,):
        return ["particle", "xyz"]
    return ["particle", *(f"{field}_component{axis or ''}" for axis in range(len(shape)))]


def unit_conflict(field: str, attributes: Mapping[str, Any]) -> str | None:
    """Describe how a dataset's `a_scaling` and `h_scaling` attributes contradict `fields.toml`.

    Returns None if they agree, or if the field is unknown. Conversions always follow `fields.toml`.
    """
    quantity = quantity_of(field)
    differences = [
        f"{name} is {attributes[name].json} in the file, but {power:g} is used"
        for name, power in (("a_scaling", quantity.a), ("h_scaling", quantity.h))
        if field in FIELDS and name in attributes and attributes[name].json not in (power, [power])
    ]
    return "; ".join(differences) or None
