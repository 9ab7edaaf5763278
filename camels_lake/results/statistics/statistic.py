"""A declared statistic (`Statistic`), and one with all its options set (`BoundStatistic`)."""

import dataclasses
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
import xarray as xr

from camels_lake.box.box import Box, BoxList
from camels_lake.box.tracing import reader_of
from camels_lake.errors import UsageError, check_choice, check_option, check_units
from camels_lake.kernels.backends import backend_of
from camels_lake.results.provenance.options import HIDDEN, is_secret, public_text
from camels_lake.results.result import Result
from camels_lake.runtime.devices import Device, resolve_device
from camels_lake.runtime.memory import memory
from camels_lake.runtime.threads import cores
from camels_lake.schema.photometry import with_photometry
from camels_lake.schema.products import SNAPSHOT, STORED_PRODUCTS
from camels_lake.store.tables.table_stack import map_over_like_boxes

Definition = Callable[..., Any]  # a function of a box and options, or a dataclass of options
Version = int | str

# The options that are lengths in every built-in that has them. The statistics themselves check the
# unit of others, such as `bins` and `radii`.
_LENGTH_OPTIONS = "center", "positions", "radius", "max_radius", "width", "depth", "scale"
_SWEEP_OPTIONS = "template", "version", "missing", "needs", "errors"  # which a typo may stand for
# The NumPy scalars that convert to Python's without loss. Looping over an array yields them.
_EXACT_SCALARS = np.integer, np.float64, np.bool_, np.str_

# The name of a variable that is cached separately, or None for a result that is cached whole.
ResultPart = str | None

# The memory assumed for a statistic that declares none: enough for positions and a field or two.
_BYTES_PER_PARTICLE = 32
_BYTES_PER_BATCH = 512 << 20  # the most that several boxes of one `compute_many` may declare


class SelectionContext(NamedTuple):
    """What a statistic may ask about the selected boxes, in order to resolve its options."""

    has: Callable[[str], bool]  # returns whether any of the boxes has a product
    # Returns the boxes that have some products, by run name and snapshot. None outside a sweep.
    boxes: Callable[[tuple[str, ...]], dict[tuple[str, int], Box]] | None = None
    # The suite and volume of the boxes, and of all those of the query, which may have several.
    source: tuple[str, str] | None = None
    sources: tuple[tuple[str, str], ...] = ()


class Term(NamedTuple):
    """One of the statistics whose results another statistic combines, with its options."""

    statistic: "Statistic"
    options: dict[str, Any]
    of_twin: bool  # whether it is computed for the box's N-body twin


def check_has_twin(statistic: str, name: str, is_nbody: bool) -> None:
    """Raise `UsageError` if a comparison with N-body twins is asked of runs that are N-body."""
    if is_nbody:
        raise UsageError(
            f"{statistic} compares hydrodynamic runs with their N-body twins, but {name} is itself "
            "N-body. Select the hydrodynamic runs."
        )


def checked_needs(needs: str | Iterable[str]) -> tuple[str, ...]:
    """Return one or more product names as a tuple, raising `UsageError` for an unknown one."""
    names = (needs,) if isinstance(needs, str) else tuple(needs)
    for name in names:
        check_choice("product", name, STORED_PRODUCTS)
    return names


def check_definition(definition: object) -> None:
    """Raise `UsageError` unless this is a function, or a class with a method `compute`."""
    is_class = isinstance(definition, type)
    if not callable(definition) or (is_class and not hasattr(definition, "compute")):
        raise UsageError(
            "A statistic is a function of one Box, or a dataclass with a method "
            f"compute(box), not {definition!r}."
        )


def checked_version(version: Version | None) -> Version | None:
    """Return a version as a Python number, text or None, or raise `UsageError`."""
    version = _as_python_scalar(version)
    if isinstance(version, bool) or not isinstance(version, int | float | str | None):
        raise UsageError(f"version is a number or text, not {version!r}.")
    return version


def _as_python_scalar(value: Any) -> Any:
    """Return a NumPy scalar as the Python value that equals it exactly; other values unchanged."""
    return value.item() if isinstance(value, _EXACT_SCALARS) else value


@dataclasses.dataclass(eq=False, repr=False)
class Statistic:
    """A function of one box, with what `cl.statistic` declared about it.

    Calling it on a box computes the result directly, as soon as enough memory is free. The fields
    are the parameters of `cl.statistic`, except that `hooks` has those that are functions.
    """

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
        """Take `id` as the name, and the definition's module and docstring, as a function has."""
        self.__name__ = self.__qualname__ = self.id
        self.__module__ = getattr(self.definition, "__module__", None) or "__main__"
        self.__doc__ = self.definition.__doc__

    def __repr__(self) -> str:
        return f"<statistic {self.id}{self.__signature__}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Pickle a built-in by its name, and any other statistic by value."""
        if self.is_built_in and getattr(sys.modules[self.__module__], self.id, None) is self:
            return self.id
        return super().__reduce_ex__(protocol)

    def __call__(self, box: Box, /, *arguments: Any, **options: Any) -> Any:
        """Compute and return the result for one box, without using the cache."""
        if not isinstance(box, Box):
            raise UsageError(
                f"{self.id} takes one Box, not a {type(box).__name__}. For the boxes of a "
                f"selection, use lake.apply({'cl.stats.' * self.is_built_in}{self.id}, ...)."
            )
        options = self.complete_options(*arguments, **options)
        context = SelectionContext(box.has, source=reader_of(box).run.key[:2])
        return self.bind(options, context).compute_labelled(box)

    @property
    def __signature__(self) -> inspect.Signature:
        """The signature that `help` and `inspect` show: a box, and then the options."""
        if self.is_built_in:
            return _signature_of_built_in(self.definition)
        return _signature_of(self.definition)

    @property
    def is_built_in(self) -> bool:
        """Whether this is one of `cl.stats`, whose cache key has its version but not its code."""
        is_class = isinstance(self.definition, type)
        return is_class and self.definition.__module__.startswith("camels_lake.stats.")

    @property
    def has_terms(self) -> bool:
        """Whether this is a built-in that only combines the results of other statistics.

        Its dataclass has the methods `terms` and `combine`. Sweeps and jobs compute and cache the
        terms in its place, so they share them with any other query.
        """
        return self.is_built_in and hasattr(self.definition, "terms")

    def terms(self, options: dict[str, Any], *, allow_absent: bool = False) -> list[Term]:
        """Return the statistics that this one combines, with any version that a query gave it.

        With `allow_absent`, a term that reads a published file gives NaN if that is missing.
        """
        terms = self.definition(**self.complete_options(**options)).terms(allow_absent)
        if self.version is None:
            return list(terms)
        return [t._replace(statistic=t.statistic.with_version(self.version)) for t in terms]

    def cache_identity(self) -> object:
        """Return what identifies this statistic in the cache key of a function that calls it."""
        if not self.is_built_in:
            return self.id, self.version, self.definition, dict(self.hooks)
        revision = getattr(self.definition, "REVISION", None)
        return (self.id, self.version, revision) if revision else (self.id, self.version)

    def with_version(self, version: Version) -> "Statistic":
        """Return a copy with the version that a query gave, appended to its own if it has one."""
        checked = checked_version(version)
        return dataclasses.replace(
            self, version=checked if self.version is None else f"{self.version}/{checked}"
        )

    def complete_options(self, /, *arguments: Any, **options: Any) -> dict[str, Any]:
        """Return all the options of a call by name, with defaults filled in, and without the box.

        Raises `UsageError` if they do not fit the signature, or if a built-in is given a quantity
        with units.
        """
        signature = self.__signature__
        try:
            bound = signature.bind(None, *arguments, **options)
        except TypeError as error:
            known = list(signature.parameters)[1:]
            if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
                for name in options:
                    check_option(self.id, name, [*known, *_SWEEP_OPTIONS])
            untyped = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
            raise UsageError(f"{self.id}{inspect.Signature(untyped)}: {error}.") from error
        bound.apply_defaults()
        completed: dict[str, Any] = {}
        for name, value in list(bound.arguments.items())[1:]:
            kind = signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                completed |= dict(sorted(value.items()))
            elif kind is not inspect.Parameter.VAR_POSITIONAL:
                completed[name] = value
        if self.is_built_in:
            length_unit = "Mpc" if completed.get("units") == "physical" else "cMpc/h"
            for name, value in completed.items():
                check_units(name, value, length_unit if name in _LENGTH_OPTIONS else None)
        return completed

    def bind(self, options: dict[str, Any], context: SelectionContext) -> "BoundStatistic":
        """Return the statistic with these complete options, resolved for the boxes of `context`.

        NumPy scalars become Python's where that is exact. The statistic's `settle`, if it has one,
        may then change options or raise.
        """
        plain = {name: _as_python_scalar(value) for name, value in options.items()}
        converted = {name: value for name, value in options.items() if value is not plain[name]}
        return BoundStatistic(self, plain, converted).with_resolved_options(context)


def _signature_of(definition: Definition) -> inspect.Signature:
    """Return the signature with which a definition is called: a box, and then its options."""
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


_signature_of_built_in = functools.cache(_signature_of)  # not for a user's, which may change


def _batches(sizes: list[int], most: int) -> list[slice]:
    """Return consecutive slices of `sizes`, each with a sum of at most `most` or a single item."""
    batches, start, total = [], 0, 0
    for index, size in enumerate(sizes):
        if index > start and total + size > most:
            batches.append(slice(start, index))
            start, total = index, 0
        total += size
    return [*batches, slice(start, len(sizes))]


class BoundStatistic:
    """A statistic with all its options set, ready to compute any box.

    It gives the same interface to a statistic that is a function and to one that is a dataclass.
    `numpy_options` are those options that were given as NumPy scalars, before their conversion to
    Python's, because the cache keys of format 1 told the two apart.
    """

    def __init__(
        self,
        statistic: Statistic,
        options: dict[str, Any],
        numpy_options: dict[str, Any] | None = None,
    ) -> None:
        """Store the options and, if the definition is a dataclass, create it from them.

        Any checks that the dataclass makes of its options therefore run, and may raise, here.
        """
        self.statistic, self.options = statistic, options
        self.numpy_options = numpy_options or {}
        definition = statistic.definition
        self._instance = definition(**options) if isinstance(definition, type) else None

    def _hook(self, name: str) -> Callable[..., Any] | None:
        """Return a declared function, such as `template`, with the options filled in, or None.

        A function given to `cl.statistic` takes precedence over a dataclass's method of the same
        name.
        """
        if function := self.statistic.hooks.get(name):
            return functools.partial(function, **self.options)
        is_method = inspect.isfunction(getattr(type(self._instance), name, None))
        return getattr(self._instance, name) if is_method else None

    def with_options(self, changes: dict[str, Any]) -> "BoundStatistic":
        """Return the same statistic with these options changed."""
        if not changes:
            return self
        return BoundStatistic(self.statistic, self.options | changes, self.numpy_options)

    def with_resolved_options(self, context: SelectionContext) -> "BoundStatistic":
        """Return the statistic with the options that its `settle` chooses for the given boxes."""
        resolve_options = self._hook("settle")
        return self.with_options(resolve_options(context)) if resolve_options else self

    def with_parts(self, parts: list[ResultPart]) -> "BoundStatistic":
        """Return the statistic that computes only these `parts` of the result."""
        option = self.statistic.separable
        return self.with_options({option: parts} if option else {})

    @property
    def parts(self) -> list[ResultPart]:
        """The names of the variables that are cached separately, or [None] if there are none."""
        if not self.statistic.separable:
            return [None]
        names = self.options[self.statistic.separable]
        if isinstance(names, str):
            return [names]
        return list(names) or [None]

    @property
    def needs(self) -> tuple[str, ...]:
        """The products without which a box is a gap; empty if none were declared."""
        hook = self._hook("needs")
        needs = checked_needs(hook()) if hook else self.statistic.needs
        if not self.statistic.is_built_in:
            return needs
        texts = " ".join(value for value in self.options.values() if isinstance(value, str))
        return with_photometry(needs, re.findall(r"\w+", texts))

    @property
    def revision(self) -> int | None:
        """The `REVISION` of a built-in whose numbers have changed for these options, or None."""
        hook = self._hook("is_revised") if self.statistic.is_built_in else None
        return getattr(self.statistic.definition, "REVISION", None) if hook and hook() else None

    @property
    def optional_products(self) -> tuple[str, ...]:
        """The products that a built-in reads if a box has them, besides those that it needs."""
        hook = self._hook("optional_products")
        return hook() if hook else ()

    @property
    def may_read_twin(self) -> bool:
        """Whether the statistic may read `Box.nbody`: a user's may, and a built-in says so."""
        hook = self._hook("reads_twin")
        return not self.statistic.is_built_in or bool(hook and hook())

    @property
    def declares_inputs(self) -> bool:
        """Whether the statistic can list the fields that it reads without reading them."""
        return self._hook("inputs") is not None

    @property
    def settles(self) -> bool:
        """Whether the statistic's options may depend on which boxes are selected."""
        return self._hook("settle") is not None

    @property
    def has_labels(self) -> bool:
        """Whether the statistic gives coordinates that are known without computing any box."""
        return self._hook("labels") is not None

    @property
    def is_brief(self) -> bool:
        """Whether one task should compute many boxes. A method `is_brief` may rule that out."""
        hook = self._hook("is_brief")
        return self.statistic.brief and (hook is None or hook())

    @property
    def can_compute_many(self) -> bool:
        """Whether the statistic can compute many boxes in one call of `compute_many`."""
        return self.is_brief and self._hook("compute_many") is not None

    def template(self, box: Box) -> Any:
        """Return an example of a box's result, or None if no template was declared."""
        template = self._hook("template")
        return template(box) if template else None

    def open_inputs(self, box: Box) -> int:
        """Open the fields to be read, and return the bytes of intermediate arrays to be cached.

        Opening a field records it as a dependency of `box`. If the statistic declares no `inputs`,
        nothing is opened and the result is 0.
        """
        inputs = self._hook("inputs")
        return inputs(box) if inputs else 0

    def labels(self, boxes: BoxList) -> dict[str, xr.DataArray]:
        """Return the coordinates that differ between boxes but are known without computing any."""
        labels = self._hook("labels")
        return labels(boxes) if labels else {}

    def memory(self, box: Box) -> int:
        """Return the bytes to reserve for one box: as declared, or else by its particle count.

        The default is 32 bytes a particle, up to the memory budget, or 0 if the statistic declares
        `needs` that do not include the particles.
        """
        if declared := self._hook("memory"):
            return declared(box)
        needs = self.needs
        if needs and SNAPSHOT not in needs:
            return 0
        stored = reader_of(box).peek_product(SNAPSHOT)
        particles = sum(stored.rows) if stored else 0
        return min(_BYTES_PER_PARTICLE * particles, memory.budget)

    def compute(self, box: Box) -> Any:
        """Compute one box on the chosen device, and return whatever the definition returns.

        This waits until enough memory is free. If the statistic can run on a GPU, its result gains
        the coordinate `device`.
        """
        if not self.statistic.on_gpu:
            return self._compute_on("cpu", box)
        device = resolve_device(self.options["device"])
        result = self.with_options({"device": device})._compute_on(device, box)
        return result.assign_coords(device=device)

    def _compute_on(self, device: Device, box: Box) -> Any:
        """Wait until the box's memory and the device are free, and then run the definition."""
        purpose = f"{self.statistic.id} of {box.label}"
        with memory.reserve(self.memory(box), purpose), backend_of(device).task():
            if self._instance is None:
                return self.statistic.definition(box, **self.options)
            return self._instance.compute(box)

    def combine(self, results: list[Any]) -> Any:
        """Return the statistic's result, given those of its terms."""
        combine = self._hook("combine")
        assert combine is not None
        return combine(*results)

    def compute_many(self, boxes: list[Box]) -> list[Any]:
        """Return what `compute` would for each box, in one call for each group of similar boxes.

        The boxes of a call wait for the sum of their declared memory, which is kept moderate.
        """
        compute_group, declared = self._hook("compute_many"), self._hook("memory")
        assert compute_group is not None
        sizes = [declared(box) if declared else 0 for box in boxes]
        groups = []
        for batch in _batches(sizes, min(_BYTES_PER_BATCH, memory.budget // cores())):
            purpose = f"{self.statistic.id} of {boxes[batch.start].label}"
            with memory.reserve(sum(sizes[batch]), purpose):
                groups += map_over_like_boxes(lambda group: compute_group(boxes[group]), batch)
        return [result for group in groups for result in group]

    def compute_labelled(self, box: Box) -> Any:
        """Compute one box for a direct call, giving plain arrays the labels of the template."""
        if self.statistic.separable:
            self.template(box)  # checks the request as a whole, as a sweep does
        result = self.compute(box)
        if isinstance(result, Result):
            return result.as_xarray()
        values = result.values() if isinstance(result, dict) else [result]
        if all(isinstance(value, np.ndarray) for value in values):
            example = self.template(box)
            matching_type = xr.Dataset if isinstance(result, dict) else xr.DataArray
            if isinstance(example, matching_type):
                return example.copy(data=result)
        return result

    @property
    def attrs(self) -> dict[str, Any]:
        """Attributes that say how a result was made, of types that netCDF and Zarr can store."""
        statistic = self.statistic
        options = ", ".join(
            f"{name}={HIDDEN if is_secret(name) else public_text(f'{value!r:.2000}'):.200}"
            for name, value in self.options.items()
        )
        attrs = {"device": self.options["device"]} if statistic.on_gpu else {}
        attrs |= {"long_name": statistic.id, "recipe": f"{statistic.id}({options})"}
        if statistic.version is not None:
            attrs["version"] = statistic.version
        return attrs

    @property
    def description(self) -> str:
        """The call and its version as text, for a reader who finds a stored result of it."""
        return f"{self.attrs['recipe']}, version {self.statistic.version}"
