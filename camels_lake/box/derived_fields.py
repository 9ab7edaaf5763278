"""Fields that are computed from others: the built-in ones, and those that users register."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from camels_lake.box import physics
from camels_lake.errors import UsageError, check_choice
from camels_lake.schema.fields import FIELDS, SPELLINGS, UNIT_SYSTEMS, Units
from camels_lake.schema.maps import MAP_FIELDS
from camels_lake.schema.parameters import PARAMETERS

F = TypeVar("F", bound=Callable[..., Any])

# Arguments with these names are given the box's numbers; all others are fields.
CONSTANTS = ("a", "h", *PARAMETERS)


def _required_by(function: Callable[..., Any]) -> list[inspect.Parameter]:
    return [p for p in inspect.signature(function).parameters.values() if p.default is p.empty]


# Every box asks for these, and inspecting a function is slow.
_REQUIRED_BY_BUILT_IN = {
    id(formula): _required_by(formula) for formula in physics.FORMULAS.values()
}


@dataclass(frozen=True)
class DerivedField:
    function: Callable[..., Any]
    system: Units = "comoving"  # of its inputs
    units: str | None = None  # a user's label; the catalog says how a built-in field scales
    version: int | str | None = None

    @property
    def _required(self) -> list[inspect.Parameter]:
        return _REQUIRED_BY_BUILT_IN.get(id(self.function)) or _required_by(self.function)

    @property
    def takes_names(self) -> bool:
        return all(p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in self._required)

    @property
    def arguments(self) -> list[str]:
        return [p.name for p in self._required]

    @property
    def inputs(self) -> list[str]:
        return [name for name in self.arguments if name not in CONSTANTS]


BUILT_IN_FIELDS = {name: DerivedField(function) for name, function in physics.FORMULAS.items()}


class UserField(Protocol):
    """A user's derived field, as it was when a query was made."""

    @property
    def value(self) -> DerivedField: ...

    @property
    def fingerprint(self) -> str: ...


UserFields = Mapping[str, UserField]

_registered: dict[str, DerivedField] = {}


def registered_fields() -> dict[str, DerivedField]:
    """Return the fields that the user has defined."""
    return _registered


def derived_field(
    *, units: str, system: Units = "comoving", version: int | str | None = None
) -> Callable[[F], F]:
    """Register a function as a particle field of the same name, usable wherever a stored one is.

    Its arguments name its inputs: stored or derived fields, as arrays in `system`, and the numbers
    `a`, `h` or any parameter. It returns one row for each particle, in `units`, and is served
    unchanged in every unit system. Use only array operations, since it sees one block at a time.
    Where a snapshot stores a field of the same name, that one is served instead.
    Each query takes a copy of it, with your own code and variables that it uses, and cached results
    follow those. Raise `version` if a file that it reads changes.
    """
    check_choice("system", system, UNIT_SYSTEMS)

    def register(function: F) -> F:
        name = getattr(function, "__name__", repr(function))
        if not name.isidentifier() or name in (*FIELDS, *MAP_FIELDS, *CONSTANTS, "source_row"):
            raise UsageError(f"A derived field needs a name of its own, and {name!r} is not one.")
        derived = DerivedField(function, system, str(units), version)
        if not derived.inputs or not derived.takes_names:
            raise UsageError(
                f"The arguments of {name} must name at least one particle field, "
                "and none can be starred or positional-only."
            )
        _registered[name] = derived
        return function

    return register


def source_fields_for(names: Iterable[str]) -> set[str]:
    """The source fields that these fields or maps may be made from, in any suite.

    Built-in fields are among them, since a snapshot may store what is usually derived.
    """
    found: set[str] = set()
    seen, pending = set(), list(names)
    while pending:
        name = pending.pop()
        if name in seen:
            continue
        seen.add(name)
        if name in MAP_FIELDS:
            pending += f"{MAP_FIELDS[name].sum}*{MAP_FIELDS[name].per or 'Masses'}".split("*")
        elif derived := (BUILT_IN_FIELDS | _registered).get(name):
            pending += derived.inputs
        elif name in SPELLINGS:
            pending += [spelling.field for spelling in SPELLINGS[name]]
        else:
            found.add(name)
    return found | (seen & BUILT_IN_FIELDS.keys())
