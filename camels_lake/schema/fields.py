"""Species, particle fields and the three unit systems."""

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
    """What turns a snapshot's stored numbers into quantities."""

    a: float
    h: float
    # The file's length, mass and velocity units, over those of the catalog.
    unit_ratios: tuple[float, float, float] = (1.0, 1.0, 1.0)


class Quantity(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    units: tuple[str, ...]
    factor: float = 1.0
    a: float = 0.0
    h: float = 0.0
    peculiar: bool = False
    dimensions: tuple[float, float, float] = (0.0, 0.0, 0.0)

    def scale(self, system: Units, frame: Frame) -> float:
        """The number that takes stored values into `system`."""
        if system == "code":
            return 1.0
        scale = self.factor * self._ratio(frame)
        if system == "physical":
            return scale * frame.a**self.a * frame.h**self.h
        return scale * frame.a**self.a if self.peculiar else scale

    def label(self, system: Units, frame: Frame) -> str:
        label = self.units[UNIT_SYSTEMS.index(system) if len(self.units) > 1 else 0]
        ratio = self._ratio(frame)
        return f"{ratio:g} x {label}" if system == "code" and ratio != 1 else label

    def _ratio(self, frame: Frame) -> float:
        return math.prod(r**d for r, d in zip(frame.unit_ratios, self.dimensions, strict=True))


class FieldSpec(msgspec.Struct, frozen=True, array_like=True):
    quantity: str
    description: str
    # For a species without particles, which has no dataset to tell them.
    width: int = 1
    dtype: str = "float32"


class FieldSpelling(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    field: str
    column: int | None = None
    floor: float = 0.0


class _FieldsFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    wind_marker: str
    common_fields: list[str]
    code_units: dict[str, float]
    species: dict[str, str]
    presets: dict[str, list[str]]
    spellings: dict[str, list[FieldSpelling]]
    quantities: dict[str, Quantity]
    fields: dict[str, FieldSpec]


_CATALOG = load_toml("fields", _FieldsFile)

PARTICLE_TYPES = tuple(f"PartType{number}" for number in range(6))
WIND_MARKER = _CATALOG.wind_marker
COMMON_FIELDS = _CATALOG.common_fields
CODE_UNITS = _CATALOG.code_units
SPECIES = _CATALOG.species  # name -> particle type
FIELD_PRESETS = _CATALOG.presets
SPELLINGS = _CATALOG.spellings
QUANTITIES = _CATALOG.quantities
FIELDS = _CATALOG.fields
UNKNOWN_QUANTITY = Quantity(units=("unknown",))


def apply_scale(values: Any, scale: float) -> Any:
    """Stored values times a `scale`, in single precision if they are and that is safe."""
    if scale == 1:
        return values
    single = values.dtype == np.float32 and scale <= _LARGEST_FLOAT32_SCALE
    return np.multiply(values, scale, dtype=np.float32 if single else np.float64)


def quantity_of(field: str) -> Quantity:
    """How a field scales. One that the catalog lacks is served as stored."""
    return QUANTITIES[FIELDS[field].quantity] if field in FIELDS else UNKNOWN_QUANTITY


def description_of(field: str) -> str:
    return FIELDS[field].description if field in FIELDS else field


def dimensions_of(field: str, shape: tuple[int, ...]) -> list[str]:
    """The dimension names of a particle field whose rows have this shape."""
    if shape == (3,):
        return ["particle", "xyz"]
    return ["particle", *(f"{field}_component{axis or ''}" for axis in range(len(shape)))]


def unit_conflict(field: str, attributes: Mapping[str, Any]) -> str | None:
    """Says how a dataset's own powers of a and h differ from the catalog's, which are used."""
    quantity = quantity_of(field)
    differences = [
        f"{name} is {attributes[name].json} in the file, but {power:g} is used"
        for name, power in (("a_scaling", quantity.a), ("h_scaling", quantity.h))
        if field in FIELDS and name in attributes and attributes[name].json not in (power, [power])
    ]
    return "; ".join(differences) or None
