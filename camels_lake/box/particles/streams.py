"""Sum over all particles of a species, a block of rows at a time and on all cores."""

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

_ROW_BYTES = 128  # for each particle: a few stored fields, and the temporaries of derived ones
_FEWEST_BLOCKS = 8


def _block_rows(rows: int) -> int:
    """Return the number of rows in each block, for a table with `rows` rows.

    Long blocks spend less time under the GIL, but a small box must still give every core a block.
    """
    return min(BLOCK_ROWS, max(ROWS_PER_BLOCK["cpu"], 1 << (rows // _FEWEST_BLOCKS).bit_length()))


def _blocks_in_flight(rows: int, sum_size: int) -> tuple[int, int]:
    """Return how many blocks are summed at once, and the bytes of memory that each one takes.

    `rows` is the length of the table, and `sum_size` the number of elements in the sum.
    """
    block_bytes = min(rows, _block_rows(rows)) * _ROW_BYTES + 8 * sum_size
    blocks = -(-rows // _block_rows(rows))
    affordable = memory.budget // 2 // max(1, block_bytes)
    return max(1, min(cores() + 1, blocks, affordable)), block_bytes


def stream_bytes(row_counts: Sequence[int], sum_size: int) -> int:
    """Return the memory that `cl.box.FieldStream.total` needs, for a statistic's `memory`.

    Reads no data.

    Parameters
    ----------
    row_counts
        The lengths of the particle tables that may be summed, as `Box.row_counts` gives them.
    sum_size
        The number of elements in the sum, such as the bins of a histogram.

    Returns
    -------
    int
        The bytes needed for the most demanding of those tables.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> cl.box.stream_bytes(box.row_counts(), 100) < 100e6
    True
    """
    table_bytes = (math.prod(_blocks_in_flight(rows, sum_size)) for rows in row_counts)
    return max(table_bytes) + 3 * 8 * sum_size


def gpu_staging_bytes(rows: int, row_bytes: int) -> int:
    """Return the host memory that blocks of particles take on their way to a GPU.

    Reads no data. The estimate allows for buffers of up to twice the size of their contents.

    Parameters
    ----------
    rows
        The number of particles that are sent in all.
    row_bytes
        The bytes that are sent for each particle.

    Returns
    -------
    int
        The bytes needed, for a statistic's `memory`.

    Examples
    --------
    >>> cl.box.gpu_staging_bytes(1000, 32)
    64000
    """
    return 2 * row_bytes * min(rows, (cores() + 4) * ROWS_PER_BLOCK["gpu"])


class FieldStream:
    """Some fields of a species, ready to be summed over all its particles.

    `Box.stream` makes one, and reads no particles.

    Attributes
    ----------
    fields : list of ParticleField
        The opened fields and then the vectors, whose `attrs` give their units.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> stream = box.stream("gas", ["Masses", "Temperature"], where="Temperature > 1e5")
    >>> [field.attrs["units"] for field in stream.fields]
    ['Msun/h', 'K']
    """

    def __init__(
        self,
        particles: Particles,
        names: Sequence[str],
        vectors: Sequence[str],
        where: str | None,
        units: Units,
    ) -> None:
        """Open the fields, the vectors and the fields that `where` tests. Reads no particles.

        The condition is tried on empty arrays, so that a faulty one raises at once.
        """
        self._particles = particles
        self.fields = [particles.field_product(name, units=units) for name in names]
        self.fields += [particles.field(name, units) for name in vectors]
        self._condition = None if where is None else parse(where)
        tested = self._condition.names if self._condition else ()
        self._tested = {name: particles.field_product(name, units=units) for name in tested}
        self._opened = [*self.fields, *self._tested.values()]
        # Testing no rows reveals a faulty condition now, before anything is read.
        self._filter_rows(*(np.empty((0, *field.row_shape), field.dtype) for field in self._opened))

    def _filter_rows(self, *arrays: np.ndarray) -> Sequence[np.ndarray]:
        """Return the values of `fields` for the particles of a block that meet the condition.

        `arrays` are the values of `fields`, followed by those that the condition tests.
        """
        if self._condition is None:
            return arrays
        summed, tested = arrays[: len(self.fields)], arrays[len(self.fields) :]
        passes = self._condition.test(dict(zip(self._tested, tested, strict=True)).__getitem__)
        rows = np.flatnonzero(np.broadcast_to(passes, len(arrays[0])))
        return [array.take(rows, axis=0) for array in summed]

    def total(self, add: Callable[..., None], shape: int | tuple[int, ...]) -> np.ndarray:
        """Read all particles, and return the sum that `add` accumulates over their blocks.

        No digit of the result depends on the number of threads.

        Parameters
        ----------
        add
            A function `add(sums, *values)` that adds one block's contribution into `sums`, which
            starts as zeros. It receives an array for each field. It runs on all cores, and must
            not keep the arrays, since the next block reuses their memory.
        shape
            The shape of `sums`: () for a single number.

        Returns
        -------
        numpy.ndarray
            The sum of all blocks' `sums`, as float64.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> def add(sums, masses, kelvin):
        ...     sums += np.histogram(kelvin, [0, 1e5, 1e7, np.inf], weights=masses)[0]
        >>> box.stream("gas", ["Masses", "Temperature"]).total(add, 3).shape
        (3,)
        """
        block_at = self._particles.block_reader(self._opened, self._filter_rows)
        retain_freed_blocks()
        idle_buffers: SimpleQueue[ReusedBuffers] = SimpleQueue()

        def sum_block(span: tuple[int, int]) -> np.ndarray:
            """Read a range of stored rows, and return their contribution to the sum."""
            sums, buffers = np.zeros(shape), idle_buffers.get()
            try:
                add(sums, *block_at(*span).read_on_host(buffers))
            finally:
                idle_buffers.put(buffers)
            return sums

        rows, total = self._particles.stored_rows, np.zeros(shape)
        step = _block_rows(rows)
        at_once, _ = _blocks_in_flight(rows, total.size)
        for _ in range(min(at_once, cores())):
            idle_buffers.put(ReusedBuffers())
        spans = [
            (first, min(first + step, stop))
            for start, stop, count in self._particles.block_ranges()
            if count
            for first in range(start, stop, step)
        ]
        for sums in thread_map(sum_block, spans, ahead=at_once):
            total += sums
        return total
