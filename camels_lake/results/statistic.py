"""What a function of one box declares, so that it can be lifted over many."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
import xarray as xr

from camels_lake.box.box import Box
from camels_lake.box.box_list import BoxList
from camels_lake.devices import Device, resolve
from camels_lake.errors import UsageError, check_choice
from camels_lake.resources import memory as gate
from camels_lake.results.result import Result
from camels_lake.schema.products import SNAPSHOT, STORED

# What a function that declares nothing is assumed to hold: positions and a field or two.
_BYTES_PER_PARTICLE = 32

OfBox = Callable[..., Any]
Labels = Callable[..., dict[str, xr.DataArray]]


class Scope(NamedTuple):
    """What a statistic is about to be computed for."""

    has: Callable[[str], bool]  # whether any of its boxes has a product
    # Of a selection, the boxes that have some products, under the run and snapshot that label them.
    boxes: Callable[[tuple[str, ...]], dict[tuple[str, int], Box]] | None = None


def _checked(version: int | str | None) -> int | str | None:
    if isinstance(version, bool) or not isinstance(version, int | float | str | None):
        raise UsageError(f"version is a number or text, not {version!r}.")
    return version


def checked_needs(needs: str | Iterable[str]) -> tuple[str, ...]:
    names = (needs,) if isinstance(needs, str) else tuple(needs)
    for name in names:
        check_choice("product", name, STORED)
    return names


def _task_on(device: Device) -> AbstractContextManager[None]:
    if device == "cpu":
        return nullcontext()
    from camels_lake.kernels.gpu import card

    return card.task()


class Statistic:
    """A function of one box. Calling it computes at once, as soon as its memory is free."""

    def __init__(
        self,
        function: OfBox,
        *,
        version: int | str | None = None,
        needs: str | Iterable[str] | Callable[..., Iterable[str]] = (),
        settle: Callable[..., dict[str, Any]] | None = None,
        template: OfBox | None = None,
        memory: OfBox | None = None,
        labels: Labels | None = None,
        inputs: OfBox | None = None,
        separable: str | None = None,
        brief: bool = False,
        many: Callable[..., list[Any]] | None = None,
        on_gpu: bool = False,
    ) -> None:
        if not callable(function):
            raise UsageError(f"A statistic is a function of one Box, not {function!r}.")
        functools.update_wrapper(self, function, updated=())
        named = function.func if isinstance(function, functools.partial) else function
        self.name: str = getattr(named, "__name__", type(named).__name__).strip("<>")
        self.function = function
        if getattr(function, "__annotations__", {}).get("return") is Result:
            # A caller gets it as a DataArray, so that is what `help` and the reference should say.
            self.__signature__ = inspect.signature(function).replace(return_annotation=xr.DataArray)
        self.version = _checked(version)
        self._needs = needs if callable(needs) else checked_needs(needs)
        self.settle = settle
        self.template = template
        self.memory = memory
        self.labels = labels
        self.inputs = inputs
        self.separable = separable
        self.brief = brief
        # For a built-in that is brief and not separable: its function of a list of boxes at once.
        self._many = many
        self.on_gpu = on_gpu

    def __repr__(self) -> str:
        return f"<statistic {self.name}{self._signature}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        # By name where workers are sure to have it: its function has lost that name to it.
        built_in = str(self.__module__).startswith("camels_lake.")
        if built_in and getattr(sys.modules[self.__module__], self.name, None) is self:
            return self.name
        return super().__reduce_ex__(protocol)

    @property
    def id(self) -> str:
        """:meta private:"""
        return self.name

    @property
    def is_built_in(self) -> bool:
        """:meta private:"""
        return str(self.__module__).startswith("camels_lake.")

    def key_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return the options that decide the result.

        :meta private:
        """
        return {k: v for k, v in sorted(options.items()) if not (self.on_gpu and k == "device")}

    @property
    def _signature(self) -> inspect.Signature:
        try:
            return vars(self).get("__signature__") or inspect.signature(self.function)
        except ValueError:  # compiled code need not have one
            return inspect.signature(lambda box, /, **options: None)

    def __call__(self, box: Box, /, *arguments: Any, **options: Any) -> Any:
        options = self.options(*arguments, **options)
        options = self.settled(options, Scope(lambda product: box.stored.has(product)))
        if self.separable and self.template:
            self.template(box, **options)  # checks the request as a whole, as a sweep does
        result = self.compute(box, options)
        if isinstance(result, Result):
            return result.as_xarray()
        parts = result.values() if isinstance(result, dict) else [result]
        if self.template and all(isinstance(part, np.ndarray) for part in parts):  # no labels yet
            example = self.template(box, **options)
            if isinstance(example, xr.Dataset if isinstance(result, dict) else xr.DataArray):
                return example.copy(data=result)
        return result

    def compute(self, box: Box, options: dict[str, Any]) -> Any:
        """For options that are complete and checked.

        :meta private:
        """
        if self.on_gpu:
            options = options | {"device": resolve(options["device"])}
        with gate.reserve(self.memory_for(box, options), f"{self.name} of {box.stored.label}"):
            if not self.on_gpu:
                return self.function(box, **options)
            with _task_on(options["device"]):
                return self.function(box, **options).assign_coords(device=options["device"])

    def compute_together(self, boxes: list[Box], options: dict[str, Any]) -> list[Any]:
        """Return what `compute` would for each box, if the statistic `takes_many`.

        :meta private:
        """
        assert self._many is not None
        return self._many(boxes, **options)

    @property
    def takes_many(self) -> bool:
        """:meta private:"""
        return self._many is not None

    def memory_for(self, box: Box, options: dict[str, Any]) -> int:
        """:meta private:"""
        if self.memory:
            return self.memory(box, **options)
        unit = SNAPSHOT in (self.needs(options) or [SNAPSHOT]) and box.stored.peek(SNAPSHOT)
        return min(_BYTES_PER_PARTICLE * sum(unit.rows if unit else ()), gate.budget)

    def options(self, /, *arguments: Any, **options: Any) -> dict[str, Any]:
        """All the function's options by name, defaults included.

        :meta private:
        """
        signature = self._signature
        try:
            bound = signature.bind(None, *arguments, **options)
        except TypeError as error:
            raise UsageError(f"{self.name}{signature}: {error}.") from error
        bound.apply_defaults()
        named: dict[str, Any] = {}
        for name, value in list(bound.arguments.items())[1:]:
            kind = signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                named |= dict(sorted(value.items()))
            elif kind is not inspect.Parameter.VAR_POSITIONAL:
                named[name] = value
        return named

    def settled(self, options: dict[str, Any], scope: Scope) -> dict[str, Any]:
        """Complete options, with those decided that depend on the boxes at hand.

        :meta private:
        """
        return options | self.settle(scope, **options) if self.settle else options

    def with_version(self, version: int | str) -> "Statistic":
        """:meta private:"""
        changed = Statistic.__new__(Statistic)
        vars(changed).update(vars(self))
        changed.version = _checked(version)
        if self.version is not None:
            changed.version = f"{self.version}/{version}"
        return changed

    def needs(self, options: dict[str, Any]) -> tuple[str, ...]:
        """:meta private:"""
        return checked_needs(self._needs(**options)) if callable(self._needs) else self._needs

    def parts(self, options: dict[str, Any]) -> list[str]:
        """The variables of the result that are cached one by one, if any.

        :meta private:
        """
        names = options[self.separable] if self.separable else []
        return [names] if isinstance(names, str) else list(names)

    def known(self, boxes: BoxList, options: dict[str, Any]) -> dict[str, xr.DataArray]:
        """Coordinates that differ between boxes, yet are known before any is computed.

        :meta private:
        """
        return self.labels(boxes, **options) if self.labels else {}

    def recipe(self, options: dict[str, Any]) -> dict[str, Any]:
        """How a result was made, as attributes that netCDF and Zarr can hold.

        :meta private:
        """
        words = ", ".join(f"{name}={value!r:.200}" for name, value in options.items())
        version = {} if self.version is None else {"version": self.version}
        device = {"device": options["device"]} if self.on_gpu else {}
        return device | {"long_name": self.name, "recipe": f"{self.name}({words})"} | version


def statistic(**declarations: Any) -> Callable[[OfBox], Statistic]:
    """Declare what `Lake.apply` would otherwise have to guess about a function of one box.

    What it is:

    - `version`: results are cached. What they depend on is recorded as it is read.
    - `needs`: the products without which a box is a gap, or a function from the options to them.
      If all are of a whole run, such as trees, the function is called once for each run.
    - `separable`: the option that lists the result's variables, which are then cached one by one.
    - `brief`: it takes about a millisecond, so one task computes it for many boxes. Such a function
      is quickest if it returns bare NumPy arrays, or a dict of them, for its template to label.
    - `on_gpu`: it takes `device`, which reaches it as "cpu" or "gpu", and gives an xarray object.
      That gains a coordinate `device`, and both devices share its cache entry.

    Functions of one box and the options, which read no particles:

    - `template` gives an example of the result. A coordinate that is NaN or empty there may differ
      between boxes.
    - `memory` gives the most bytes that the function holds.
    - `inputs` opens the fields that the function reads, and gives the bytes that it caches on the
      way. With a template, this spares `estimate` a trial.

    Functions of the whole selection and the options:

    - `settle` takes a `Scope`, and gives the options that it decides from that before any other
      declaration sees them. It raises if they do not fit the selection.
    - `labels` takes the sequence of boxes, and gives coordinates that are known beforehand.
    """
    return functools.partial(Statistic, **declarations)
