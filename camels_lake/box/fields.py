"""Particle fields as a small graph: stored columns at the leaves, array code above them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Field:
    """One field of one species, over stored rows: winds and stars alike.

    Without `inputs`, `make` takes a range of rows. With them, it takes their values.
    """

    make: Callable[..., Any]
    dtype: np.dtype
    row_shape: tuple[int, ...]
    attrs: dict[str, Any] = field(default_factory=dict)
    inputs: tuple["Field", ...] = ()

    @classmethod
    def computed(
        cls, make: Callable[..., Any], inputs: Sequence["Field"], attrs: dict[str, Any]
    ) -> "Field":
        """A function of other fields. Trying it on no rows tells its type and shape."""
        example = make(*(np.empty((0, *item.row_shape), item.dtype) for item in inputs))
        return cls(make, example.dtype, example.shape[1:], attrs, tuple(inputs))

    def read(self, start: int, stop: int) -> np.ndarray:
        return read_together([self], start, stop)[0]


def read_together(
    fields: Sequence[Field], start: int, stop: int, place: Callable[[np.ndarray], Any] = np.asarray
) -> list[Any]:
    """Read several fields, decoding and deriving each input once. `place` is given each leaf."""
    known: dict[Field, Any] = {}
    return [_values(item, start, stop, place, known) for item in fields]


def _values(
    item: Field, start: int, stop: int, place: Callable[[np.ndarray], Any], known: dict[Field, Any]
) -> Any:
    if item not in known:
        inputs = [_values(part, start, stop, place, known) for part in item.inputs]
        known[item] = item.make(*inputs) if inputs else place(item.make(start, stop))
    return known[item]
