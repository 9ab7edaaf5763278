"""A statistic together with all its options: what it needs, what it returns, and computing it."""

import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xarray as xr

from camels_lake.box.box import Box, BoxList
from camels_lake.box.tracing import reader_of
from camels_lake.errors import check_choice
from camels_lake.results.result import Result
from camels_lake.runtime.devices import Device, resolve_device
from camels_lake.runtime.memory import memory
from camels_lake.schema.products import SNAPSHOT, STORED_PRODUCTS
from camels_lake.store.tables.table_stack import map_over_like_boxes

if TYPE_CHECKING:
    from camels_lake.results.statistics.decorator import Statistic

ResultPart = str | None  # a variable that is stored by itself, or None for a whole result

# What a statistic that declares nothing is assumed to hold: positions and a field or two.
_BYTES_PER_PARTICLE = 32


class SelectionContext(NamedTuple):
    """What a statistic is about to be computed for."""

    has: Callable[[str], bool]  # whether any of its boxes has a product
    # Of a selection, the boxes that have some products, under the run and snapshot that label them.
    boxes: Callable[[tuple[str, ...]], dict[tuple[str, int], Box]] | None = None


def checked_needs(needs: str | Iterable[str]) -> tuple[str, ...]:
    names = (needs,) if isinstance(needs, str) else tuple(needs)
    for name in names:
        check_choice("product", name, STORED_PRODUCTS)
    return names


class BoundStatistic:
    """The same methods serve a statistic that is a function and one that is a dataclass."""

    def __init__(self, statistic: "Statistic", options: dict[str, Any]) -> None:
        self.statistic, self.options = statistic, options
        self.numpy_options: dict[str, Any] = {}  # as they were given, which format 1 keyed on
        definition = statistic.definition
        self._instance = definition(**options) if isinstance(definition, type) else None

    def _hook(self, name: str) -> Callable[..., Any] | None:
        """Return a declaration, such as `template`, with the options filled in."""
        if function := self.statistic.hooks.get(name):
            return functools.partial(function, **self.options)
        is_method = inspect.isfunction(getattr(type(self._instance), name, None))
        return getattr(self._instance, name) if is_method else None

    def with_options(self, changes: dict[str, Any]) -> "BoundStatistic":
        return BoundStatistic(self.statistic, self.options | changes) if changes else self

    def settled(self, scope: SelectionContext) -> "BoundStatistic":
        settle = self._hook("settle")
        return self.with_options(settle(scope)) if settle else self

    def with_parts(self, parts: list[ResultPart]) -> "BoundStatistic":
        """Return the statistic that computes only these `parts`."""
        option = self.statistic.separable
        return self.with_options({option: parts} if option else {})

    @property
    def parts(self) -> list[ResultPart]:
        """The variables of the result that are stored one by one, or else just None."""
        names = self.options[self.statistic.separable] if self.statistic.separable else []
        return [names] if isinstance(names, str) else [*names] or [None]

    @property
    def needs(self) -> tuple[str, ...]:
        needs = self._hook("needs")
        return checked_needs(needs()) if needs else self.statistic.needs

    @property
    def declares_inputs(self) -> bool:
        return self._hook("inputs") is not None

    @property
    def can_compute_many(self) -> bool:
        return self.statistic.brief and self._hook("compute_many") is not None

    def template(self, box: Box) -> Any:
        """Return an example of the result, or None if none is declared."""
        template = self._hook("template")
        return template(box) if template else None

    def open_inputs(self, box: Box) -> int:
        """Open the fields that will be read, and return the bytes that are cached on the way."""
        inputs = self._hook("inputs")
        return inputs(box) if inputs else 0

    def labels(self, boxes: BoxList) -> dict[str, xr.DataArray]:
        """Return coordinates that differ between boxes, yet are known before any is computed."""
        labels = self._hook("labels")
        return labels(boxes) if labels else {}

    def memory(self, box: Box) -> int:
        if declared := self._hook("memory"):
            return declared(box)
        unit = SNAPSHOT in (self.needs or [SNAPSHOT]) and reader_of(box).peek_product(SNAPSHOT)
        return min(_BYTES_PER_PARTICLE * sum(unit.rows if unit else ()), memory.budget)

    def compute(self, box: Box) -> Any:
        """Return what the definition returns for one box."""
        if not self.statistic.on_gpu:
            return self._compute_on("cpu", box)
        device = resolve_device(self.options["device"])
        result = self.with_options({"device": device})._compute_on(device, box)
        return result.assign_coords(device=device)

    def _compute_on(self, device: Device, box: Box) -> Any:
        purpose = f"{self.statistic.id} of {box.label}"
        with memory.reserve(self.memory(box), purpose), _device_task(device):
            if self._instance is None:
                return self.statistic.definition(box, **self.options)
            return self._instance.compute(box)

    def compute_many(self, boxes: list[Box]) -> list[Any]:
        """Return what `compute` would for each box, if the statistic `takes_many`."""
        many = self._hook("compute_many")
        assert many is not None
        groups = map_over_like_boxes(lambda group: many(boxes[group]), slice(0, len(boxes)))
        return [result for group in groups for result in group]

    def compute_labelled(self, box: Box) -> Any:
        """Compute one box for a direct call, and give bare arrays the labels of the template."""
        if self.statistic.separable:
            self.template(box)  # checks the request as a whole, as a sweep does
        result = self.compute(box)
        if isinstance(result, Result):
            return result.as_xarray()
        parts = result.values() if isinstance(result, dict) else [result]
        if all(isinstance(part, np.ndarray) for part in parts):
            example = self.template(box)
            if isinstance(example, xr.Dataset if isinstance(result, dict) else xr.DataArray):
                return example.copy(data=result)
        return result

    @property
    def attrs(self) -> dict[str, Any]:
        """How a result was made, as attributes that netCDF and Zarr can hold."""
        statistic = self.statistic
        options = ", ".join(f"{name}={value!r:.200}" for name, value in self.options.items())
        version = {} if statistic.version is None else {"version": statistic.version}
        device = {"device": self.options["device"]} if statistic.on_gpu else {}
        return (
            device | {"long_name": statistic.id, "recipe": f"{statistic.id}({options})"} | version
        )

    @property
    def description(self) -> str:
        """The call in words, for whoever finds its result without the query."""
        return f"{self.attrs['recipe']}, version {self.statistic.version}"


def _device_task(device: Device) -> AbstractContextManager[None]:
    if device == "cpu":
        return nullcontext()
    from camels_lake.kernels.gpu import scheduling

    return scheduling.task()
