"""Particle fields that are computed from other fields: built in, or registered by the user."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from camels_lake.box import physics
from camels_lake.errors import UsageError, check_choice, refusing_unknown_options
from camels_lake.schema.codes import CODES
from camels_lake.schema.fields import FIELDS, SPELLINGS, UNIT_SYSTEMS, Units
from camels_lake.schema.maps import MAP_FIELDS
from camels_lake.schema.parameters import KNOWN_NAMES

F = TypeVar("F", bound=Callable[..., Any])

# An argument with one of these names receives a number of the box. Any other receives a field.
CONSTANTS = ("a", "h", "OmegaLambda", *sorted(KNOWN_NAMES))


def _required_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return the parameters of a function that have no default."""
    return [p for p in inspect.signature(function).parameters.values() if p.default is p.empty]


# Every box asks for these, and inspecting a function is slow.
_BUILT_IN_PARAMETERS = {
    id(formula): _required_parameters(formula) for formula in physics.FORMULAS.values()
}


@dataclass(frozen=True)
class DerivedField:
    """The formula of a derived field: a function whose arguments are named after its inputs."""

    function: Callable[..., Any]
    system: Units = "comoving"  # the unit system of the function's inputs
    # The unit of a user's field. None for a built-in one, whose unit is in `catalogs/fields.toml`.
    units: str | None = None
    version: int | str | None = None

    @property
    def _parameters(self) -> list[inspect.Parameter]:
        """The function's parameters that have no default."""
        return _BUILT_IN_PARAMETERS.get(id(self.function)) or _required_parameters(self.function)

    @property
    def takes_names(self) -> bool:
        """Whether every required argument of the function can be passed by keyword."""
        return all(p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in self._parameters)

    @property
    def arguments(self) -> list[str]:
        """The names of the function's required arguments: fields, `a`, `h` and run parameters."""
        return [p.name for p in self._parameters]

    @property
    def inputs(self) -> list[str]:
        """The names of the particle fields that the function needs."""
        return [name for name in self.arguments if name not in CONSTANTS]


BUILT_IN_FIELDS = {name: DerivedField(function) for name, function in physics.FORMULAS.items()}
# The formulas that only some simulation codes need, by the name of their function.
CODE_FORMULAS = {
    formula.function: DerivedField(getattr(physics, formula.function))
    for code in CODES.values()
    for formula in code.formulas.values()
}


class UserField(Protocol):
    """A copy of a user's derived field, taken when a query was made."""

    @property
    def value(self) -> DerivedField:
        """The copied formula."""
        ...

    @property
    def fingerprint(self) -> str:
        """A hash of the formula's code and data, which changes whenever they do."""
        ...


UserFields = Mapping[str, UserField]

_registered: dict[str, DerivedField] = {}


def registered_fields() -> dict[str, DerivedField]:
    """Return the derived fields that the user has registered in this process, by name.

    The result is the registry itself, not a copy.
    """
    return _registered


@refusing_unknown_options
def derived_field(
    *, units: str, system: Units = "comoving", version: int | str | None = None
) -> Callable[[F], F]:
    """Return a decorator that registers a function as a particle field of the same name.

    The field can then be used wherever a stored one can. Nothing is read until it is.

    The function's arguments name its inputs: stored or derived fields, which arrive as arrays, and
    the numbers `a`, `h` or any parameter of the run. It returns an array with one row for each
    particle. Use only array operations on each particle, since it sees one block at a time.

    Each query takes a copy of the function, with your own code and the variables that it uses, and
    cached results follow changes to those. If a snapshot stores a field of the same name, the
    stored field is served instead.

    Parameters
    ----------
    units
        The unit of the function's result, as a label. The result is served unchanged, whichever
        unit system a query asks for.
    system
        The unit system of the inputs: "comoving" (comoving Mpc/h, Msun/h, peculiar km/s),
        "physical" (Mpc, Msun, peculiar km/s) or "code" (the stored values).
    version
        Any number or text. Change it when a file that the function reads changes, so that cached
        results are computed again.

    Returns
    -------
    callable
        The decorator, which returns the function unchanged.

    Raises
    ------
    UsageError
        If the function has the name of a known field, map or parameter, or takes no field.

    Examples
    --------
    >>> @cl.derived_field(units="Msun/h")
    ... def HotGasMass(Masses, Temperature):
    ...     return Masses * (Temperature > 1e6)
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> box.particles("gas", "HotGasMass").HotGasMass.units
    'Msun/h'
    """
    check_choice("system", system, UNIT_SYSTEMS)

    def register(function: F) -> F:
        """Register the function under its name, replacing any earlier one, and return it.

        Raises a UsageError if the name is reserved, or unless the function takes at least one field
        and all its required arguments can be passed by keyword.
        """
        name = getattr(function, "__name__", repr(function))
        if not name.isidentifier() or name in (*FIELDS, *MAP_FIELDS, *CONSTANTS, "source_row"):
            raise UsageError(
                f"A derived field cannot be called {name!r}. Define a function whose name is not "
                "that of a known field, map or parameter."
            )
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
    """Return the source fields from which the named fields or maps may be made, in any suite.

    Built-in derived fields are among them, since a snapshot may store what is usually derived.
    `Code.fields_serving` turns these common names into those of one snapshot.
    """
    source_fields: set[str] = set()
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
            source_fields.add(name)
    return source_fields | (seen & BUILT_IN_FIELDS.keys())
