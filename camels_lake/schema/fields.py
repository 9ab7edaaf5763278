"""Species, particle fields and the three unit systems."""

import math
from typing import Literal, get_args

import msgspec

from camels_lake.schema import load

Units = Literal["code", "comoving", "physical"]
UNIT_SYSTEMS: tuple[Units, ...] = get_args(Units)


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


class _Catalog(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    wind_marker: str
    code_units: dict[str, float]
    species: dict[str, str]
    presets: dict[str, list[str]]
    quantities: dict[str, Quantity]
    fields: dict[str, tuple[str, str]]


_CATALOG = load("fields", _Catalog)

WIND_MARKER = _CATALOG.wind_marker
CODE_UNITS = _CATALOG.code_units
SPECIES = _CATALOG.species  # name -> particle type
PRESETS = _CATALOG.presets
QUANTITIES = _CATALOG.quantities
FIELDS = tuple(_CATALOG.fields)
UNKNOWN = Quantity(units=("unknown",))


def quantity_of(field: str) -> Quantity:
    """How a field scales. One that the catalog lacks is served as stored."""
    return QUANTITIES[_CATALOG.fields[field][0]] if field in _CATALOG.fields else UNKNOWN


def description_of(field: str) -> str:
    return _CATALOG.fields[field][1] if field in _CATALOG.fields else field
