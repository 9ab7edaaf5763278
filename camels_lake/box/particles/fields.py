"""Particle fields as a small graph: stored columns at the leaves, array code above them."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from camels_lake.runtime.memory import memory
from camels_lake.runtime.threads import thread_map
from camels_lake.store.arrays.columns import CHUNK_ROWS
from camels_lake.store.manifest import BLOCK_ROWS

_CHUNKS_AT_ONCE = 16


@dataclass(frozen=True, eq=False)
class ParticleField:
    """One field of one species, over stored rows: winds and stars alike.

    Without `inputs`, `make` takes a range of rows and an allocator. With them, their values.
    """

    make: Callable[..., Any]
    dtype: np.dtype
    row_shape: tuple[int, ...]
    attrs: dict[str, Any] = field(default_factory=dict)
    inputs: tuple["ParticleField", ...] = ()

    @classmethod
    def generated(
        cls,
        values: Callable[[int, int], Any],
        dtype: np.dtype,
        row_shape: tuple[int, ...],
        attrs: dict[str, Any],
    ) -> "ParticleField":
        """A leaf that is not stored. `values` gives what to fill a range of rows with."""

        def make(start: int, stop: int, empty: Callable[..., np.ndarray]) -> np.ndarray:
            rows = empty((stop - start, *row_shape), dtype)
            rows[...] = values(start, stop)
            return rows

        return cls(make, dtype, row_shape, attrs)

    @classmethod
    def computed(
        cls, make: Callable[..., Any], inputs: Sequence["ParticleField"], attrs: dict[str, Any]
    ) -> "ParticleField":
        """A function of other fields. Trying it on no rows tells its type and shape."""
        example = make(*(np.empty((0, *item.row_shape), item.dtype) for item in inputs))
        return cls(make, example.dtype, example.shape[1:], attrs, tuple(inputs))

    @property
    def row_bytes(self) -> int:
        """The size of one particle's value."""
        return self.dtype.itemsize * math.prod(self.row_shape)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Read a range of stored rows."""
        return read_fields([self], start, stop)[0]


def leaf_fields(fields: Sequence[ParticleField]) -> list[ParticleField]:
    """The stored columns that these fields rest on, each once."""
    found = (leaf_fields(item.inputs) if item.inputs else [item] for item in fields)
    return list(dict.fromkeys(leaf for leaves in found for leaf in leaves))


def evaluate_fields(fields: Sequence[ParticleField], known: dict[ParticleField, Any]) -> list[Any]:
    """The fields, from the values of their leaves on either device. Each is derived once."""
    for item in fields:
        if item not in known:
            known[item] = item.make(*evaluate_fields(item.inputs, known))
    return [known[item] for item in fields]


def check_read_fits(fields: Iterable[ParticleField], rows: int, purpose: str) -> None:
    """Refuse a read whose columns and derived fields exceed the memory budget together."""
    held, pending = set(), list(fields)
    while pending:
        held.add(item := pending.pop())
        pending += set(item.inputs) - held
    advice = "Read it in blocks, or ask for fewer fields."
    memory.check(rows * sum(item.row_bytes for item in held), purpose, advice)


def read_fields(fields: Sequence[ParticleField], start: int, stop: int) -> list[np.ndarray]:
    """Read a range of stored rows of several fields. A column that they share is read once."""
    if stop - start > BLOCK_ROWS:
        check_read_fits(fields, stop - start, f"Reading {stop - start:,} particles")
    return evaluate_fields(
        fields, {leaf: leaf.make(start, stop, np.empty) for leaf in leaf_fields(fields)}
    )


def read_rows(fields: Sequence[ParticleField], rows: np.ndarray) -> list[np.ndarray]:
    """The fields at ascending rows. Only the chunks that hold those are decoded."""
    leaves = {
        leaf: np.empty((len(rows), *leaf.row_shape), leaf.dtype) for leaf in leaf_fields(fields)
    }

    def fill(part: slice) -> None:
        start, stop = int(rows[part.start]), int(rows[part.stop - 1]) + 1
        picks = rows[part].astype(np.int64, copy=False) - start
        for leaf, values in leaves.items():
            leaf.make(start, stop, np.empty).take(picks, 0, values[part], "clip")

    for _ in thread_map(fill, _stretches(rows) if len(rows) and leaves else []):
        pass
    return evaluate_fields(fields, leaves)


def _stretches(rows: np.ndarray) -> list[slice]:
    """Parts of ascending rows that each lie in a few adjacent chunks."""
    chunks = np.arange(int(rows[0]) // CHUNK_ROWS, int(rows[-1]) // CHUNK_ROWS + 1)
    starts = rows.searchsorted((chunks * CHUNK_ROWS).astype(rows.dtype))
    used = np.diff(starts, append=len(rows)) > 0
    opens = used & ~(np.append(False, used[:-1]) & (chunks % _CHUNKS_AT_ONCE > 0))
    return [slice(*ends) for ends in itertools.pairwise([*starts[opens].tolist(), len(rows)])]
