"""Sums over all particles of a species, a block of rows at a time and on all cores."""

import math
from collections.abc import Callable, Sequence
from queue import SimpleQueue

import numpy as np

from camels_lake.box.particles.species import Particles
from camels_lake.kernels.blocks import ROWS_PER_BLOCK, ReusedBuffers
from camels_lake.runtime.memory import memory, retain_freed_blocks
from camels_lake.runtime.threads import cores, thread_map
from camels_lake.schema.fields import Units
from camels_lake.store.manifest import BLOCK_ROWS
from camels_lake.where import parse

_ROW_BYTES = 128  # a few stored fields, and the steps from them to derived ones
_FEWEST_BLOCKS = 8


def _block_rows(rows: int) -> int:
    """Long blocks spend less time under the GIL, but a small box must still be shared out."""
    return min(BLOCK_ROWS, max(ROWS_PER_BLOCK["cpu"], 1 << (rows // _FEWEST_BLOCKS).bit_length()))


def _blocks_in_flight(rows: int, numbers: int) -> tuple[int, int]:
    """How many blocks are read and summed at once, and the bytes that each takes."""
    each = min(rows, _block_rows(rows)) * _ROW_BYTES + 8 * numbers
    blocks = -(-rows // _block_rows(rows))
    return max(1, min(cores() + 1, blocks, memory.budget // 2 // max(1, each))), each


def stream_bytes(row_counts: Sequence[int], numbers: int) -> int:
    """Return the memory that adding up so many numbers takes, for any table of these lengths."""
    needs = (math.prod(_blocks_in_flight(rows, numbers)) for rows in row_counts)
    return max(needs) + 3 * 8 * numbers


def gpu_staging_bytes(rows: int, row_bytes: int) -> int:
    """Return the host memory of the blocks on their way to a GPU, where sizes may double."""
    return 2 * row_bytes * min(rows, (cores() + 4) * ROWS_PER_BLOCK["gpu"])


class FieldStream:
    """Some fields of a species, ready to be summed. `Box.stream` makes one, and reads nothing.

    `fields` are the opened fields, whose `attrs` give their units.
    """

    def __init__(
        self,
        particles: Particles,
        names: Sequence[str],
        vectors: Sequence[str],
        where: str | None,
        units: Units,
    ) -> None:
        self._particles = particles
        self.fields = [particles.field_product(name, units=units) for name in names]
        self.fields += [particles.field(name, units) for name in vectors]
        self._condition = None if where is None else parse(where)
        tested = self._condition.names if self._condition else ()
        self._tested = {name: particles.field_product(name, units=units) for name in tested}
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
        """Return the sum over all blocks, as float64. No digit depends on the number of threads.

        `add(sums, *values)` adds one block's plain arrays into zeros of this `shape`. It runs on
        all cores, and must not keep the arrays, whose memory the next block reuses.
        """
        block = self._particles.block_reader(self._opened, self._chosen)
        retain_freed_blocks()
        spare: SimpleQueue[ReusedBuffers] = SimpleQueue()

        def part(span: tuple[int, int]) -> np.ndarray:
            sums, buffers = np.zeros(shape), spare.get()
            try:
                add(sums, *block(*span).read_on_host(buffers))
            finally:
                spare.put(buffers)
            return sums

        rows, total = self._particles.stored_rows, np.zeros(shape)
        step, (at_once, _) = _block_rows(rows), _blocks_in_flight(rows, total.size)
        for _ in range(min(at_once, cores())):
            spare.put(ReusedBuffers())
        spans = [
            (first, min(first + step, stop))
            for start, stop, count in self._particles.block_ranges()
            if count
            for first in range(start, stop, step)
        ]
        for sums in thread_map(part, spans, ahead=at_once):
            total += sums
        return total
