"""Streaming the samples of a set of maps in shuffled order, within a cap on memory."""

import math
import mmap
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress

import numpy as np

from camels_lake.errors import ResourceError, byte_size
from camels_lake.learn.sets.maps import MapsSet
from camels_lake.runtime.threads import thread_map

IndexedSample = tuple[int, np.ndarray]  # a sample's index in its set, and its pixels

_TASK_BYTES = 4 << 20  # small reads are given to a worker together, up to this size
_BATCHES_IN_MEMORY = 3  # one in use, one waiting and one being filled
_READING_SHARE = 0.2  # of the memory that the batches leave
_SLACK = 0.15  # of all memory, for what the threads' heaps keep and for rounding to huge pages


class MapStream:
    """A source of a set's maps that reads them in groups, and mixes them in a shuffle buffer.

    A group is the samples that one read serves. The order of the samples depends on the cap on
    memory, but not on the number of workers or their timing.
    """

    def __init__(self, data: MapsSet, batch_size: int, memory: int, workers: int) -> None:
        """Divide `memory`, in bytes, among the batches, the reads under way and the buffer.

        `workers` is the most read tasks under way at once. A ResourceError is raised if `memory`
        is too small for batches of `batch_size`, or if the cache is too small for the maps.
        """
        data.check_cache_space()
        self.data, self.groups = data, data.groups(np.arange(len(data)))
        sample_bytes = 4 * math.prod(data.shape)
        batch_bytes = _BATCHES_IN_MEMORY * min(batch_size, len(data)) * sample_bytes
        self.groups_per_task = max(1, min(_TASK_BYTES, memory // 64) // data.bytes_per_read)
        # A task holds its samples, and the group and temporary arrays that it is working on.
        task_bytes = (self.groups_per_task + 1) * data.bytes_per_read + 3 * sample_bytes
        reading_bytes = max(2 * task_bytes, int(_READING_SHARE * (memory - batch_bytes)))
        buffer_bytes = int(memory * (1 - _SLACK)) - batch_bytes - reading_bytes
        self.buffer_slots = buffer_bytes // sample_bytes
        if self.buffer_slots < 1:
            needed = (batch_bytes + reading_bytes + sample_bytes) / (1 - _SLACK)
            raise ResourceError(
                f"Batches of {batch_size} of these maps need more than "
                f"{byte_size(needed)}, but memory is {byte_size(memory)}. "
                "Raise it, or lower batch_size."
            )
        self.tasks_ahead = min(workers, reading_bytes // task_bytes - 1)

    def allocate(self, count: int) -> np.ndarray:
        """Return float32 zeros over (sample, field, u, v), whose memory goes back when freed.

        There are `count` samples. The pages are mapped straight from the system, since malloc
        would keep them.
        """
        pages = mmap.mmap(-1, 4 * count * math.prod(self.data.shape), mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # only Linux has huge pages, which save faults
            pages.madvise(mmap.MADV_HUGEPAGE)
        return np.ndarray((count, *self.data.shape), np.float32, pages)

    def samples(
        self, rng: np.random.Generator, shuffle: bool, augment: bool
    ) -> Generator[IndexedSample, None, None]:
        """Yield the index and pixels of every sample once, in the set's order unless `shuffle`.

        With `augment`, each is rotated and flipped at random. The pixels are valid only until the
        next sample is asked for.
        """
        # Drawn in any case, so that the order of the samples does not depend on `augment`.
        symmetries = rng.integers(8, size=len(self.data))
        if not augment:
            symmetries[:] = 0

        def read_task(task: list[np.ndarray]) -> list[IndexedSample]:
            """Read the samples of a few groups."""
            return [
                sample
                for rows in task
                for sample in zip(rows, self.data.read_group(rows, symmetries[rows]), strict=True)
            ]

        if shuffle:
            groups = [self.groups[n] for n in rng.permutation(len(self.groups))]
        else:
            # A group whose samples lie apart in the set is read once for each stretch of them.
            group_of_row = np.empty(len(self.data), int)
            for number, rows in enumerate(self.groups):
                group_of_row[rows] = number
            groups = np.split(np.arange(len(self.data)), np.flatnonzero(np.diff(group_of_row)) + 1)
        step = self.groups_per_task
        tasks = [groups[start : start + step] for start in range(0, len(groups), step)]
        with closing(thread_map(read_task, tasks, ahead=self.tasks_ahead)) as results:
            samples: Iterator[IndexedSample] = (sample for result in results for sample in result)
            if shuffle and len(groups) < len(self.data):
                # The buffer is one array, since samples freed at random would fragment the heap.
                buffer = self.allocate(min(self.buffer_slots, len(self.data)))
                samples = _shuffle_through(buffer, samples, rng)
            yield from samples


def _shuffle_through(
    buffer: np.ndarray, samples: Iterable[IndexedSample], rng: np.random.Generator
) -> Iterator[IndexedSample]:
    """Yield `samples` in a mixed order: once `buffer` is full, each new one evicts a random one.

    `buffer` is overwritten, and the yielded pixels are views of it that a later sample replaces.
    """
    rows: list[int] = []
    for row, sample in samples:
        slot = len(rows)
        if slot < len(buffer):
            rows.append(row)
        else:
            slot = int(rng.integers(len(buffer)))
            yield rows[slot], buffer[slot]
        rows[slot], buffer[slot] = row, sample
    for slot in rng.permutation(len(rows)):
        yield rows[slot], buffer[slot]
