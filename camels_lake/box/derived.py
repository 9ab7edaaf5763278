"""Fields that are computed from others: the built-in ones, and those that users register."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from camels_lake.box import physics
from camels_lake.box.functions import as_bound_now
from camels_lake.errors import UsageError, check_choice
from camels_lake.schema.fields import FIELDS, SPELLINGS, UNIT_SYSTEMS, Units
from camels_lake.schema.maps import MAP_FIELDS
from camels_lake.schema.parameters import PARAMETERS

F = TypeVar("F", bound=Callable[..., Any])

# Arguments with these names are given the box's numbers; all others are fields.
CONSTANTS = ("a", "h", *PARAMETERS)


@dataclass(frozen=True)
class Derived:
    function: Callable[..., Any]
    system: Units = "comoving"  # of its inputs
    units: str | None = None  # a user's label; the catalog says how a built-in field scales

    @property
    def arguments(self) -> list[str]:
        parameters = inspect.signature(self.function).parameters.values()
        return [p.name for p in parameters if p.default is inspect.Parameter.empty]

    @property
    def inputs(self) -> list[str]:
        return [name for name in self.arguments if name not in CONSTANTS]


BUILT_IN = {name: Derived(function) for name, function in physics.FORMULAS.items()}

_registered: dict[str, Derived] = {}


def registered() -> dict[str, Derived]:
    """The user's fields as they are now. They travel to workers with each box."""
    return _registered


def derived_field(*, units: str, system: Units = "comoving") -> Callable[[F], F]:
    """Register a function as a particle field of the same name, usable wherever a stored one is.

    Its arguments name its inputs: stored or derived fields, as arrays in `system`, and the numbers
    `a`, `h` or any parameter. It returns one row for each particle, in `units`, and is served
    unchanged in every unit system. Use only array operations, since it sees one block at a time.
    """
    check_choice("system", system, UNIT_SYSTEMS)

    def register(function: F) -> F:
        global _registered
        name, derived = function.__name__, Derived(as_bound_now(function), system, str(units))
        if not name.isidentifier() or name in (*FIELDS, *MAP_FIELDS, *CONSTANTS, "source_row"):
            raise UsageError(f"A derived field needs a name of its own, and {name!r} is not one.")
        if not derived.inputs:
            raise UsageError(f"The arguments of {name} must name at least one particle field.")
        # A new dict, so that lazy results made earlier keep the definitions they were made with.
        _registered = _registered | {name: derived}
        return function

    return register


def stored_inputs(names: Iterable[str]) -> set[str]:
    """The source fields that these fields or maps may be made from, in any suite."""
    found: set[str] = set()
    seen, pending = set(), list(names)
    while pending:
        name = pending.pop()
        if name in seen:
            continue
        seen.add(name)
        if name in MAP_FIELDS:
            pending += f"{MAP_FIELDS[name].sum}*{MAP_FIELDS[name].per or 'Masses'}".split("*")
        elif derived := (BUILT_IN | _registered).get(name):
            pending += derived.inputs
        elif name in SPELLINGS:
            pending += [spelling.field for spelling in SPELLINGS[name]]
        else:
            found.add(name)
    return found
