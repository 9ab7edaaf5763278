"""Particle fields as a small graph, whose leaves are stored columns and other nodes formulas."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from camels_lake.box.reader import BoxReader
from camels_lake.runtime.memory import memory
from camels_lake.runtime.threads import thread_map
from camels_lake.schema.fields import Units
from camels_lake.schema.header import Header
from camels_lake.store.arrays.columns import CHUNK_ROWS
from camels_lake.store.manifest import BLOCK_ROWS, ParticleTable

_CHUNKS_AT_ONCE = 16


@dataclass(frozen=True, eq=False)
class ParticleField:
    """One field of one particle type, ready to be read: a stored column, or a formula of others.

    `cl.box.Particles.field` makes one. Its rows are those of the stored table, which for stars
    includes the winds.

    Attributes
    ----------
    make : callable
        For a field without `inputs`, `make(start, stop, empty)` reads a range of rows into an
        array from the allocator `empty`. Otherwise `make(*values)` computes it from their values.
    dtype : numpy.dtype
        The type of the values.
    row_shape : tuple of int
        The shape of one particle's value: () for a number, and (3,) for a vector.
    attrs : dict
        The `units` of the values, and their `long_name` if they have one.
    inputs : tuple of ParticleField
        The fields from which this one is computed.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> gas = box.species("gas")
    >>> velocities = gas.field("Velocities", "comoving")
    >>> velocities.row_shape, velocities.attrs["units"]
    ((3,), 'km/s')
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
        """Return a field without inputs, whose rows are filled with `values(start, stop)`.

        :meta private:
        """

        def make(start: int, stop: int, empty: Callable[..., np.ndarray]) -> np.ndarray:
            """Return an array from the allocator `empty`, filled with `values(start, stop)`."""
            rows = empty((stop - start, *row_shape), dtype)
            rows[...] = values(start, stop)
            return rows

        return cls(make, dtype, row_shape, attrs)

    @classmethod
    def computed(
        cls, make: Callable[..., Any], inputs: Sequence["ParticleField"], attrs: dict[str, Any]
    ) -> "ParticleField":
        """Return a field that is computed from other fields.

        Reads nothing. The function is called once with no rows, to learn its dtype and shape.

        Parameters
        ----------
        make
            The function, which takes an array for each input and returns one row for each particle.
        inputs
            The fields that it takes, which must be of the same particle type.
        attrs
            The attributes of the new field, such as its `units`.

        Returns
        -------
        cl.box.ParticleField
            The new field.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> gas = box.species("gas")
        >>> kelvin = gas.field("Temperature", "comoving")
        >>> cl.box.ParticleField.computed(lambda values: values > 1e6, [kelvin], {}).dtype
        dtype('bool')
        """
        example = make(*(np.empty((0, *item.row_shape), item.dtype) for item in inputs))
        return cls(make, example.dtype, example.shape[1:], attrs, tuple(inputs))

    @property
    def row_bytes(self) -> int:
        """The size in bytes of one particle's value."""
        return self.dtype.itemsize * math.prod(self.row_shape)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Read the field for a range of stored rows.

        Parameters
        ----------
        start, stop
            The first row, and the row after the last.

        Returns
        -------
        numpy.ndarray
            The values over (particle, ...), in the unit that `attrs` gives.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> gas = box.species("gas")
        >>> gas.field("Velocities", "comoving").read(0, 100).shape
        (100, 3)
        """
        return read_fields([self], start, stop)[0]


class FieldSource(Protocol):
    """The part of `Particles` that derived fields and the join of tracers are built on.

    `Particles` imports those modules, so they use this protocol instead of importing it in turn.
    """

    _reader: BoxReader
    particle_type: str
    stored_rows: int
    header: Header

    @property
    def table(self) -> ParticleTable | None:
        """The description of the stored table, or None without particles."""

    def field(self, name: str, units: Units, needed_for: tuple[str, ...] = ()) -> ParticleField:
        """Open a stored or derived field, or one component of it."""

    def block_ranges(self) -> list[tuple[int, int, int]]:
        """Return each block's first row, the row after its last, and its count of the species."""


def leaf_fields(fields: Sequence[ParticleField]) -> list[ParticleField]:
    """Return the fields without inputs from which these fields are computed, each once.

    A field that has no inputs stands for itself.
    """
    leaves_per_field = (leaf_fields(item.inputs) if item.inputs else [item] for item in fields)
    return list(dict.fromkeys(leaf for leaves in leaves_per_field for leaf in leaves))


def evaluate_fields(fields: Sequence[ParticleField], known: dict[ParticleField, Any]) -> list[Any]:
    """Return the values of fields, given those of their leaves in `known`, on the CPU or a GPU.

    Each computed field is added to `known`, so that it is computed only once.
    """
    for item in fields:
        if item not in known:
            known[item] = item.make(*evaluate_fields(item.inputs, known))
    return [known[item] for item in fields]


def check_read_fits(fields: Iterable[ParticleField], rows: int, purpose: str) -> None:
    """Raise a ResourceError if `rows` rows of the fields and all their inputs exceed the budget.

    `purpose` names the read in the message.
    """
    in_memory, pending = set(), list(fields)
    while pending:
        item = pending.pop()
        in_memory.add(item)
        pending += set(item.inputs) - in_memory
    advice = "Read it in blocks, or ask for fewer fields."
    memory.check(rows * sum(item.row_bytes for item in in_memory), purpose, advice)


def read_fields(fields: Sequence[ParticleField], start: int, stop: int) -> list[np.ndarray]:
    """Read several fields of one particle type for a range of stored rows.

    A stored column that several of them need is read once.

    Parameters
    ----------
    fields
        The fields, from `cl.box.Particles.field`.
    start, stop
        The first row, and the row after the last.

    Returns
    -------
    list of numpy.ndarray
        The values of each field over (particle, ...), in that field's unit.

    Raises
    ------
    ResourceError
        If the values would not fit in the memory budget.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> gas = box.species("gas")
    >>> fields = [gas.field(name, "comoving") for name in ("Coordinates", "Temperature")]
    >>> [values.shape for values in cl.box.read_fields(fields, 0, 100)]
    [(100, 3), (100,)]
    """
    if stop - start > BLOCK_ROWS:
        check_read_fits(fields, stop - start, f"Reading {stop - start:,} particles")
    return evaluate_fields(
        fields, {leaf: leaf.make(start, stop, np.empty) for leaf in leaf_fields(fields)}
    )


def read_rows(fields: Sequence[ParticleField], rows: np.ndarray) -> list[np.ndarray]:
    """Read fields at ascending row numbers, decoding only the chunks that contain those rows."""
    leaves = {
        leaf: np.empty((len(rows), *leaf.row_shape), leaf.dtype) for leaf in leaf_fields(fields)
    }

    def fill(part: slice) -> None:
        """Read every leaf at `rows[part]` into the same part of its output array."""
        start, stop = int(rows[part.start]), int(rows[part.stop - 1]) + 1
        indices = rows[part].astype(np.int64, copy=False) - start
        for leaf, values in leaves.items():
            leaf.make(start, stop, np.empty).take(indices, 0, values[part], "clip")

    if len(rows) and leaves:
        list(thread_map(fill, _split_by_chunks(rows)))
    return evaluate_fields(fields, leaves)


def _split_by_chunks(rows: np.ndarray) -> list[slice]:
    """Split ascending row numbers into slices, each of which lies in a few adjacent chunks."""
    chunks = np.arange(int(rows[0]) // CHUNK_ROWS, int(rows[-1]) // CHUNK_ROWS + 1)
    starts = rows.searchsorted((chunks * CHUNK_ROWS).astype(rows.dtype))
    is_used = np.diff(starts, append=len(rows)) > 0
    continues_slice = np.append(False, is_used[:-1]) & (chunks % _CHUNKS_AT_ONCE > 0)
    edges = [*starts[is_used & ~continues_slice].tolist(), len(rows)]
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]
