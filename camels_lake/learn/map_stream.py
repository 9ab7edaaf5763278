"""Shuffled batches of maps, within a cap on memory."""

import math
import mmap
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress

import numpy as np

from camels_lake.errors import ResourceError, byte_size
from camels_lake.learn.sets.maps import MapsSet
from camels_lake.runtime.threads import thread_map

Pair = tuple[int, np.ndarray]  # a sample's number, and its pixels

_TASK_BYTES = 4 << 20  # small reads go to a worker together
_BATCHES_HELD = 3  # one in use, one waiting and one being filled
_READING_SHARE = 0.2
_SLACK = 0.15  # for what the threads' heaps keep, and rounding to huge pages


class MapStream:
    """Reads a set's pieces in random order, and mixes their samples in a buffer.

    The order depends on the memory, but not on the workers or their timing.
    """

    def __init__(self, data: MapsSet, batch_size: int, memory: int, workers: int) -> None:
        data.check_room()
        self.data, self.pieces = data, data.pieces(np.arange(len(data)))
        sample = 4 * math.prod(data.shape)
        batches = _BATCHES_HELD * min(batch_size, len(data)) * sample
        self.per_task = max(1, min(_TASK_BYTES, memory // 64) // data.piece_bytes)
        # A task's samples, and the piece and temporary arrays that it is working on.
        task = (self.per_task + 1) * data.piece_bytes + 3 * sample
        reading = max(2 * task, int(_READING_SHARE * (memory - batches)))
        self.slots = (int(memory * (1 - _SLACK)) - batches - reading) // sample
        if self.slots < 1:
            least = (batches + reading + sample) / (1 - _SLACK)
            raise ResourceError(
                f"Batches of {batch_size} of these maps need more than "
                f"{byte_size(least)}, but memory is {byte_size(memory)}. "
                "Raise it, or lower batch_size."
            )
        self.ahead = min(workers, reading // task - 1)

    def allocate(self, count: int) -> np.ndarray:
        """Room for samples, straight from the system: malloc would keep it once it is freed."""
        pages = mmap.mmap(-1, 4 * count * math.prod(self.data.shape), mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # only Linux has these, which spare page faults
            pages.madvise(mmap.MADV_HUGEPAGE)
        return np.ndarray((count, *self.data.shape), np.float32, pages)

    def samples(
        self, random: np.random.Generator, shuffle: bool, augment: bool
    ) -> Generator[Pair, None, None]:
        """Every sample once, valid until the next. Without `shuffle`, in the set's order."""
        turns = random.integers(8, size=len(self.data)) * augment

        def read(task: list[np.ndarray]) -> list[Pair]:
            return [
                pair
                for rows in task
                for pair in zip(rows, self.data.read_piece(rows, turns[rows]), strict=True)
            ]

        if shuffle:
            pieces = [self.pieces[n] for n in random.permutation(len(self.pieces))]
        else:
            # A piece whose samples lie apart is read once for each stretch of them.
            owners = np.empty(len(self.data), int)
            for number, rows in enumerate(self.pieces):
                owners[rows] = number
            pieces = np.split(np.arange(len(owners)), np.flatnonzero(np.diff(owners)) + 1)
        tasks = [pieces[at : at + self.per_task] for at in range(0, len(pieces), self.per_task)]
        with closing(thread_map(read, tasks, ahead=self.ahead)) as done:
            pairs: Iterator[Pair] = (pair for task in done for pair in task)
            if shuffle and len(pieces) < len(self.data):
                # One block, since samples that are freed at random would fragment the heap.
                held = self.allocate(min(self.slots, len(self.data)))
                pairs = _mixed(pairs, held, random)
            yield from pairs


def _mixed(pairs: Iterable[Pair], held: np.ndarray, random: np.random.Generator) -> Iterator[Pair]:
    """Once `held` is full, each newcomer takes the place of a random sample."""
    rows: list[int] = []
    for row, sample in pairs:
        if (slot := len(rows)) < len(held):
            rows.append(row)
        else:
            slot = int(random.integers(len(held)))
            yield rows[slot], held[slot]
        rows[slot], held[slot] = row, sample
    for slot in random.permutation(len(rows)):
        yield rows[slot], held[slot]
