"""The conventions of each simulation code, from `catalogs/codes.toml`."""

from collections.abc import Callable, Collection, Iterable

import msgspec
import numpy as np

from camels_lake.schema import load_toml
from camels_lake.schema.fields import (
    FIELDS,
    ID_COLUMNS,
    QUANTITIES,
    Frame,
    Quantity,
    Units,
    quantity_of,
    quantity_with_powers,
)
from camels_lake.schema.header import Attributes

_MORE_COLUMNS = "..."  # ends a layout of elements that may go on


class CodeField(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How a code's stored field differs from Gadget's: in its name, its unit or its sign."""

    common: str | None = None  # the name under which every code's field is served
    quantity: str | None = None  # of the stored values, if it is not that of the common name
    negative_is_zero: bool = False  # whether the code uses negative values for something else


class CodeFormula(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A field that a function of `box/physics.py` computes for one code only.

    With `corrects_stored`, the formula is preferred to a stored field of the same name.
    """

    function: str
    inputs: tuple[str, ...]
    corrects_stored: bool = False


class UnitAttributes(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The names of the attributes in which a code's datasets reliably state their own units.

    All but `is_physical` hold a power. That flag says that the power of a is applied already.
    """

    a: str
    length: str
    mass: str
    time: str
    temperature: str
    current: str
    is_physical: str

    def power_of_a(self, attributes: Attributes) -> float | None:
        """Return the power of a that makes a dataset physical, or None if it does not say."""
        return 0.0 if _number(attributes, self.is_physical) else _number(attributes, self.a)

    def quantity(self, attributes: Attributes) -> Quantity | None:
        """Return the quantity that a dataset states, or None if that is missing or unusual."""
        names = self.length, self.mass, self.time, self.temperature, self.current
        length, mass, time, temperature, current = (_number(attributes, name) for name in names)
        a = self.power_of_a(attributes)
        if length is None or mass is None or time is None or a is None or current:
            return None
        if temperature:
            is_kelvin = (temperature, length, mass, time, a) == (1, 0, 0, 0, 0)
            return QUANTITIES["temperature"] if is_kelvin else None
        # The unit of time is that of length over that of velocity.
        return quantity_with_powers((length + time, mass, -time), a)


def _number(attributes: Attributes, name: str) -> float | None:
    """Return an attribute that is one finite number, to six decimals, or else None."""
    values = np.ravel(attributes[name].value if name in attributes else [])
    is_number = values.size == 1 and values.dtype.kind in "biuf" and np.isfinite(values[0])
    return round(float(values[0]), 6) if is_number else None


class Code(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One simulation code's departures from Gadget's conventions. `codes.toml` explains the keys.

    In the methods, `source_fields` are the names of all datasets of one particle type.
    """

    name: str = ""
    marker_attributes: tuple[str, ...] = ()
    marker_fields: frozenset[str] = frozenset()
    header: dict[str, str] = {}
    units: dict[str, str] = {}
    unit_attributes: UnitAttributes | None = None
    fields: dict[str, CodeField] = {}
    formulas: dict[str, CodeFormula] = {}
    zero_inputs: tuple[str, ...] = ()
    has_tracers: bool = False
    unread_groups: tuple[str, ...] = ()

    def common_name(self, stored: str) -> str:
        """Return the name that serves every code for a stored field, or else its own."""
        return self.fields.get(stored, _AS_IN_GADGET).common or stored

    def stored_name(self, name: str, source_fields: Collection[str]) -> str:
        """Return the source's field that a common name stands for, or else the name itself."""
        if name in source_fields:
            return name
        spellings = (stored for stored, field in self.fields.items() if field.common == name)
        return next((stored for stored in spellings if stored in source_fields), name)

    def provides(self, name: str, source_fields: Collection[str]) -> bool:
        """Return whether the source has a field, under this name or the code's own."""
        return self.stored_name(name, source_fields) in source_fields

    def formula(self, name: str, source_fields: Collection[str]) -> CodeFormula | None:
        """Return the code's own formula of a field, or None if it has none for this source."""
        formula = self.formulas.get(name)
        if formula is None or (self.provides(name, source_fields) and not formula.corrects_stored):
            return None
        has_inputs = all(self.provides(field, source_fields) for field in formula.inputs)
        return formula if has_inputs else None

    def input_units(self, name: str, units: Units) -> Units:
        """Return the unit system in which to open a field that a sum or a formula wants in `units`.

        An abundance has no unit, but in code units it would be left uncorrected.
        """
        return "comoving" if name in self.formulas else units

    def served_names(self, source_fields: Collection[str]) -> set[str]:
        """Return the source's fields, their common names, and what the code's formulas give."""
        computed = (name for name in self.formulas if self.formula(name, source_fields))
        return {*source_fields, *map(self.common_name, source_fields), *computed}

    def fields_serving(self, names: Iterable[str], source_fields: Collection[str]) -> set[str]:
        """Return those of the source's fields that must be ingested to serve these names."""
        needed = set(names)
        for name in needed & self.formulas.keys():
            if formula := self.formula(name, source_fields):
                needed.update(formula.inputs)
        return {self.stored_name(name, source_fields) for name in needed} & set(source_fields)

    def quantity(self, name: str, attributes: Attributes, frame: Frame) -> Quantity:
        """Return the rule that converts a stored field, given its dataset's attributes.

        Comoving and physical values have the same units whichever code stored them.
        """
        common, field = quantity_of(self.common_name(name)), self.fields.get(name)
        if field is None:
            if name in FIELDS or self.unit_attributes is None:
                return common
            return self.unit_attributes.quantity(attributes) or common
        stored = QUANTITIES[field.quantity] if field.quantity else common
        stated = self.unit_attributes.power_of_a(attributes) if self.unit_attributes else None
        if stated is not None and stated != stored.a:
            label = f"a^{stated - stored.a:g} x {stored.units[0]}"
            stored = msgspec.structs.replace(stored, a=stated, units=(label,))
        return common if stored == common else common.stored_as(stored, frame)


class _CodesFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The contents of `catalogs/codes.toml`."""

    codes: dict[str, Code]
    elements: dict[str, list[list[str]]]


_FILE = load_toml("codes", _CodesFile)
_AS_IN_GADGET = CodeField()

CODES = {name: msgspec.structs.replace(code, name=name) for name, code in _FILE.codes.items()}
DEFAULT_CODE = [*CODES.values()][-1]
ELEMENTS = _FILE.elements
# The common name of each field that some code stores under a name of its own.
COMMON_NAMES = {name: code.common_name(name) for code in CODES.values() for name in code.fields}


def recognise_code(has_attribute: Callable[[str, str], bool], fields: Iterable[str] = ()) -> Code:
    """Return the code that wrote a file, given the names of its particle fields.

    `has_attribute(group, name)` says whether a group at the top of the file has an attribute.
    """
    names = set(fields)
    for code in CODES.values():
        markers = (marker.split("/", 1) for marker in code.marker_attributes)
        if names & code.marker_fields or any(has_attribute(*marker) for marker in markers):
            return code
    return DEFAULT_CODE


def element_columns(field: str, width: int | None = None) -> list[str]:
    """Return the elements in the first columns of a field of metals that has `width` columns.

    `field` is a common name. The list is empty for an unknown width. None gives the usual layout.
    """
    for layout in ELEMENTS[field]:
        elements = [element for element in layout if element != _MORE_COLUMNS]
        if width in (None, len(elements)) or (_MORE_COLUMNS in layout and width > len(elements)):
            return elements
    return []


def is_signed_32_bit_id(field: str, dtype: str | np.dtype) -> bool:
    """Return whether a column has IDs in int32, where those above 2^31 look negative."""
    return field in ID_COLUMNS and np.dtype(dtype) == np.int32
