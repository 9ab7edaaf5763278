"""`statistic`: what a function of one box declares, so that it can be lifted over many."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, SupportsIndex, overload

import numpy as np
import xarray as xr

from camels_lake.box.box import Box
from camels_lake.errors import UsageError, check_unitless
from camels_lake.results.result import Result
from camels_lake.results.statistics.statistic import BoundStatistic, SelectionContext, checked_needs

Definition = Callable[..., Any]  # a function of a box and options, or a dataclass of options
Version = int | str

# NumPy's scalars that Python's own hold exactly. Loops over arrays yield them by accident.
_EXACT_SCALARS = np.integer, np.float64, np.bool_, np.str_


def checked_version(version: Version | None) -> Version | None:
    version = _as_python_scalar(version)
    if isinstance(version, bool) or not isinstance(version, int | float | str | None):
        raise UsageError(f"version is a number or text, not {version!r}.")
    return version


def _as_python_scalar(value: Any) -> Any:
    return value.item() if isinstance(value, _EXACT_SCALARS) else value


@dataclasses.dataclass(eq=False, repr=False)
class Statistic:
    """A declared statistic. Calling it on a box computes at once, as soon as its memory is free."""

    definition: Definition
    id: str
    version: Version | None = None
    needs: tuple[str, ...] = ()
    separable: str | None = None
    brief: bool = False
    on_gpu: bool = False
    added_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    hooks: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.__name__ = self.__qualname__ = self.id
        self.__module__ = getattr(self.definition, "__module__", None) or "__main__"
        self.__doc__ = self.definition.__doc__

    def __repr__(self) -> str:
        return f"<statistic {self.id}{self.__signature__}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if self.is_built_in and getattr(sys.modules[self.__module__], self.id, None) is self:
            return self.id
        return super().__reduce_ex__(protocol)

    def __call__(self, box: Box, /, *arguments: Any, **options: Any) -> Any:
        return self.bind(
            self.complete_options(*arguments, **options), SelectionContext(box.has)
        ).compute_labelled(box)

    @property
    def __signature__(self) -> inspect.Signature:
        return (_signature_of_built_in if self.is_built_in else _signature_of)(self.definition)

    @property
    def is_built_in(self) -> bool:
        """Whether its version alone stands for its code."""
        is_class = isinstance(self.definition, type)
        return is_class and self.definition.__module__.startswith("camels_lake.stats.")

    def cache_identity(self) -> object:
        """Return what counts of it in the fingerprint of a user's function that calls it."""
        code = () if self.is_built_in else (self.definition, dict(self.hooks))
        return self.id, self.version, *code

    def with_version(self, version: Version) -> "Statistic":
        """Return it under a version that a query gave, on top of its own."""
        given = checked_version(version)
        return dataclasses.replace(
            self, version=given if self.version is None else f"{self.version}/{given}"
        )

    def complete_options(self, /, *arguments: Any, **options: Any) -> dict[str, Any]:
        """Return all its options by name, defaults included."""
        signature = self.__signature__
        try:
            bound = signature.bind(None, *arguments, **options)
        except TypeError as error:
            plain = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
            raise UsageError(f"{self.id}{inspect.Signature(plain)}: {error}.") from error
        bound.apply_defaults()
        named: dict[str, Any] = {}
        for name, value in list(bound.arguments.items())[1:]:
            kind = signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                named |= dict(sorted(value.items()))
            elif kind is not inspect.Parameter.VAR_POSITIONAL:
                named[name] = value
        for name, value in named.items() if self.is_built_in else ():
            check_unitless(name, value)
        return named

    def bind(self, options: dict[str, Any], scope: SelectionContext) -> BoundStatistic:
        """Give it complete options, and settle those that depend on the boxes at hand."""
        plain = {name: _as_python_scalar(value) for name, value in options.items()}
        bound = BoundStatistic(self, plain).settled(scope)
        bound.numpy_options = {k: v for k, v in options.items() if v is not plain[k]}
        return bound


def _signature_of(definition: Definition) -> inspect.Signature:
    """Return how a statistic is called: with a box, and then its options."""
    try:
        signature = inspect.signature(definition)
    except ValueError:  # compiled code need not have one
        return inspect.signature(lambda box, /, **options: None)
    returned = signature.return_annotation
    if isinstance(definition, type):
        box = inspect.Parameter("box", inspect.Parameter.POSITIONAL_ONLY, annotation=Box)
        signature = signature.replace(parameters=[box, *signature.parameters.values()])
        method = "template" if callable(getattr(definition, "template", None)) else "compute"
        returned = inspect.signature(getattr(definition, method)).return_annotation
    return signature.replace(return_annotation=xr.DataArray if returned is Result else returned)


_signature_of_built_in = functools.cache(_signature_of)  # a user's definition may be changed


@overload
def statistic(definition: Definition, /, **declarations: Any) -> Statistic: ...


@overload
def statistic(**declarations: Any) -> Callable[[Definition], Statistic]: ...


def statistic(  # type: ignore[misc]
    definition: Definition | None = None,
    /,
    *,
    id: str | None = None,
    version: Version | None = None,
    needs: str | Iterable[str] | Callable[..., Iterable[str]] = (),
    separable: str | None = None,
    brief: bool = False,
    on_gpu: bool = False,
    added_options: Mapping[str, Any] | None = None,
    template: Callable[..., Any] | None = None,
    memory: Callable[..., int] | None = None,
    inputs: Callable[..., int] | None = None,
    settle: Callable[..., dict[str, Any]] | None = None,
    labels: Callable[..., dict[str, xr.DataArray]] | None = None,
) -> Any:
    """Declare a statistic, so that `Lake.apply` need guess nothing about it. Reads no data.

    The definition is a function `f(box, **options)`, or a dataclass whose fields are the options
    and whose method `compute(box)` gives the result. `needs` and the last five parameters are
    functions that also take the options, as keywords. A dataclass has them as methods instead.

    Parameters
    ----------
    definition
        Leave it out to use `statistic` as a decorator.
    id
        The name under which results are stored and labelled. By default, the definition's.
    version
        With one, results are cached. What they depend on is recorded as it is read.
    needs
        The products without which a box is a gap, or a function that gives them. If all are of a
        whole run, such as trees, the statistic is computed once for each run.
    separable
        The option that lists the result's variables, which are then cached one by one.
    brief
        Whether a box takes about a millisecond, so that one task should compute many. Such a
        statistic is quickest if it returns bare NumPy arrays, or a dict of them, for its template
        to label, and if its dataclass has `compute_many(boxes)`, which returns a list.
    on_gpu
        Whether it has the option `device`, which reaches it as "cpu" or "gpu". It must return an
        xarray object, which gains a coordinate `device`. Both devices share its stored results.
    added_options
        Options that it gained after results were stored, each with the value that gives the
        earlier behaviour. At that value an option is left out of the key.
    template
        Takes a box, and gives an example of the result without reading particles. A coordinate
        that is NaN or empty there may differ between boxes.
    memory
        Takes a box, and gives the most bytes that the statistic holds.
    inputs
        Takes a box, opens the fields that will be read, and gives the bytes that are cached on
        the way. With a template, this spares `Lake.estimate` a trial.
    settle
        Takes a `SelectionContext`, and gives the options that depend on the selection. It raises if they do
        not fit that.
    labels
        Takes the sequence of boxes, and gives coordinates over `box` that are known beforehand.

    Returns
    -------
    Statistic
        Call it as `f(box, **options)`, or give it to `Lake.apply`.

    Examples
    --------
    >>> @cl.statistic(version=1, needs="snapshot", template=lambda box, species: 0)
    ... def particle_count(box: cl.Box, species: str = "gas") -> int:
    ...     return box.count(species)
    """
    given = {"template": template, "memory": memory, "inputs": inputs, "settle": settle}
    given |= {"labels": labels, "needs": needs if callable(needs) else None}
    functions = {name: function for name, function in given.items() if function is not None}
    products = () if callable(needs) else checked_needs(needs)
    if not (id is None or (isinstance(id, str) and id)):
        raise UsageError(f"id is the name of a statistic, not {id!r}.")

    def declare(definition: Definition) -> Statistic:
        is_class = isinstance(definition, type)
        if not callable(definition) or (is_class and not hasattr(definition, "compute")):
            raise UsageError(
                "A statistic is a function of one Box, or a dataclass with a method "
                f"compute(box), not {definition!r}."
            )
        named = definition.func if isinstance(definition, functools.partial) else definition
        name = id or getattr(named, "__name__", type(named).__name__).strip("<>")
        flags = separable, brief, on_gpu, added_options or {}
        return Statistic(definition, name, checked_version(version), products, *flags, functions)

    return declare if definition is None else declare(definition)
