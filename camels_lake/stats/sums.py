"""Sums over all particles of a species, a block of rows at a time and on all cores."""

import math
from collections.abc import Callable, Sequence
from queue import SimpleQueue

import numpy as np

from camels_lake.box.box import Box
from camels_lake.box.particles import Particles
from camels_lake.kernels.blocks import ROWS, ReusedBuffers
from camels_lake.resources import cores, in_order, memory, retain_freed_blocks
from camels_lake.schema.fields import Units
from camels_lake.schema.products import SNAPSHOT
from camels_lake.stats.reading import block_maker
from camels_lake.store.manifest import BLOCK_ROWS
from camels_lake.where import parse

_ROW_BYTES = 128  # a few stored fields, and the steps from them to derived ones
_FEWEST_BLOCKS = 8


def _block_rows(rows: int) -> int:
    """Long blocks spend less time under the GIL, but a small box must still be shared out."""
    return min(BLOCK_ROWS, max(ROWS["cpu"], 1 << (rows // _FEWEST_BLOCKS).bit_length()))


def _blocks_in_flight(rows: int, numbers: int) -> tuple[int, int]:
    """How many blocks are read and summed at once, and the bytes that each takes."""
    each = min(rows, _block_rows(rows)) * _ROW_BYTES + 8 * numbers
    blocks = -(-rows // _block_rows(rows))
    return max(1, min(cores() + 1, blocks, memory.budget // 2 // max(1, each))), each


def summing_bytes(box: Box, numbers: int) -> int:
    """The memory that it takes to add up so many numbers over a species of the box."""
    unit = box.stored.peek(SNAPSHOT)
    needs = (math.prod(_blocks_in_flight(rows, numbers)) for rows in (unit.rows if unit else [0]))
    return max(needs) + 3 * 8 * numbers


class Stream:
    """Fields, or products of fields, of the particles that meet `where`. Opening reads none.

    `vectors` are fields with several components, which come after the others.
    """

    def __init__(
        self,
        box: Box,
        species: str,
        names: Sequence[str],
        *,
        vectors: Sequence[str] = (),
        where: str | None = None,
        units: Units = "comoving",
    ) -> None:
        particles = self._particles = Particles(box.stored, species)
        self.fields = [particles.product(name, units=units) for name in names]
        self.fields += [particles.field(name, units) for name in vectors]
        self._condition = None if where is None else parse(where)
        tested = self._condition.names if self._condition else ()
        self._tested = {name: particles.product(name, units=units) for name in tested}
        self._opened = [*self.fields, *self._tested.values()]
        self._chosen(*(np.empty((0, *f.row_shape), f.dtype) for f in self._opened))

    def _chosen(self, *arrays: np.ndarray) -> Sequence[np.ndarray]:
        if self._condition is None:
            return arrays
        wanted, tested = arrays[: len(self.fields)], arrays[len(self.fields) :]
        passes = self._condition.test(dict(zip(self._tested, tested, strict=True)).__getitem__)
        rows = np.flatnonzero(np.broadcast_to(passes, len(arrays[0])))
        return [array.take(rows, axis=0) for array in wanted]

    def total(self, add: Callable[..., None], shape: int | tuple[int, ...]) -> np.ndarray:
        """Call `add(sums, *values)` for each block. No digit depends on the number of threads."""
        block = block_maker(self._particles, self._opened, self._chosen)
        retain_freed_blocks()
        spare: SimpleQueue[ReusedBuffers] = SimpleQueue()

        def part(span: tuple[int, int]) -> np.ndarray:
            sums, buffers = np.zeros(shape), spare.get()
            try:
                add(sums, *block(*span).on_host(buffers))
            finally:
                spare.put(buffers)
            return sums

        rows, total = self._particles.stored_rows, np.zeros(shape)
        step, (at_once, _) = _block_rows(rows), _blocks_in_flight(rows, total.size)
        for _ in range(min(at_once, cores())):
            spare.put(ReusedBuffers())
        spans = [
            (first, min(first + step, stop))
            for start, stop, count in self._particles.blocks()
            if count
            for first in range(start, stop, step)
        ]
        for sums in in_order(part, spans, ahead=at_once):
            total += sums
        return total


def floats(values: np.ndarray) -> np.ndarray:
    """The values in one of the two forms for which kernels are compiled: float32 or float64."""
    return np.ascontiguousarray(values, np.float32 if values.dtype == np.float32 else np.float64)


def dot(first: np.ndarray, second: np.ndarray) -> float:
    """In double precision, and without the threads of a linear-algebra library."""
    return float(np.einsum("i,i", first, second, dtype=float, casting="unsafe"))


def opening(stream: Callable[..., object]) -> Callable[..., int]:
    """The `inputs` of a statistic that reads this stream, and caches nothing on the way."""

    def inputs(box: Box, **options: object) -> int:
        stream(box, **options)
        return 0

    return inputs
