"""Batches of a training set for PyTorch. Workers are threads, so nothing is ever forked."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from dask.utils import parse_bytes

from camels_lake import limits
from camels_lake.errors import MissingDataError, UsageError, check_count, check_flags
from camels_lake.learn.map_stream import MapStream
from camels_lake.learn.sets.base import TrainingSet
from camels_lake.learn.sets.graphs import GraphsSet
from camels_lake.learn.sets.maps import MapsSet
from camels_lake.learn.sets.profiles import ProfilesSet
from camels_lake.learn.sets.spectra import SpectraSet
from camels_lake.runtime.threads import cores, thread_map


class Batch(NamedTuple):
    """Spectra, maps, or profiles with their mass."""

    x: torch.Tensor
    y: torch.Tensor  # (sample, label), scaled by the prior
    rows: torch.Tensor  # the samples' numbers in the loader's set


class GraphBatch(NamedTuple):
    """Graphs side by side, as PyTorch Geometric's layers take them. A graph may have no nodes."""

    x: torch.Tensor  # (node, feature)
    edge_index: torch.Tensor  # (2, edge)
    edge_attr: torch.Tensor  # (edge, 3)
    u: torch.Tensor  # (graph, 1)
    batch: torch.Tensor  # the graph of each node
    y: torch.Tensor  # (graph, label)
    rows: torch.Tensor


Batches = Generator[Any, None, None]


class Loader:
    """Each pass is one epoch, and adds 1 to `epoch`. Set that to resume, or to repeat one."""

    def __init__(
        self,
        data: TrainingSet,
        batch_size: int,
        *,
        shuffle: bool,
        drop_last: bool,
        seed: int,
        workers: int,
    ) -> None:
        self.data, self.batch_size, self.shuffle = data, batch_size, shuffle
        self.seed, self.workers, self.epoch = seed, workers, 0
        self._count = len(data) - drop_last * (len(data) % batch_size)
        if not self._count:
            raise MissingDataError(f"{len(data)} samples make no batch of {batch_size}: {data!r}.")
        self._y = data.y

    def __len__(self) -> int:
        return -(-self._count // self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        random = np.random.default_rng([self.seed, self.epoch])
        self.epoch += 1
        return self._batches(random)

    def _batches(self, random: np.random.Generator) -> Batches:
        raise NotImplementedError

    def _groups(self, random: np.random.Generator) -> list[np.ndarray]:
        rows = random.permutation(len(self.data)) if self.shuffle else np.arange(len(self.data))
        return np.split(rows[: self._count], range(self.batch_size, self._count, self.batch_size))

    def _tensors(self, rows: np.ndarray, *arrays: np.ndarray) -> Iterator[torch.Tensor]:
        return map(torch.from_numpy, (*arrays, self._y[rows], rows))


class _Vectors(Loader):
    data: SpectraSet | ProfilesSet

    def _batches(self, random: np.random.Generator) -> Batches:
        x = self.data.x_with_mass if isinstance(self.data, ProfilesSet) else self.data.x
        for rows in self._groups(random):
            yield Batch(*self._tensors(rows, x[rows]))


class _Graphs(Loader):
    data: GraphsSet

    def _batches(self, random: np.random.Generator) -> Batches:
        return thread_map(self._batch, self._groups(random), ahead=self.workers)

    def _batch(self, rows: np.ndarray) -> GraphBatch:
        x, edges, attributes, u, _ = zip(*map(self.data.graph, rows), strict=True)
        counts = np.array(list(map(len, x)))
        firsts = np.cumsum(counts) - counts
        joined = np.hstack([own + first for own, first in zip(edges, firsts, strict=True)])
        owners = np.arange(len(rows)).repeat(counts)
        arrays = np.vstack(x), joined, np.vstack(attributes), np.stack(u), owners
        return GraphBatch(*self._tensors(rows, *arrays))


class _Maps(Loader):
    data: MapsSet

    def __init__(
        self, data: MapsSet, batch_size: int, augment: bool, memory: int, **options: Any
    ) -> None:
        super().__init__(data, batch_size, **options)
        self.augment, self._stream = augment, MapStream(data, batch_size, memory, self.workers)

    def _batches(self, random: np.random.Generator) -> Batches:
        # A thread of its own fills the next batch while the model works on this one.
        with closing(self._filled(random)) as batches, ThreadPoolExecutor(1) as filler:
            coming = filler.submit(next, batches, None)
            while (batch := coming.result()) is not None:
                coming = filler.submit(next, batches, None)
                yield batch

    def _filled(self, random: np.random.Generator) -> Batches:
        with closing(self._stream.samples(random, self.shuffle, self.augment)) as samples:
            for start in range(0, self._count, self.batch_size):
                rows = np.empty(min(self.batch_size, self._count - start), np.int64)
                x = self._stream.allocate(len(rows))
                for place in range(len(rows)):
                    rows[place], x[place] = next(samples)
                yield Batch(*self._tensors(rows, x))


def loader(
    data: TrainingSet,
    batch_size: int = 32,
    *,
    shuffle: bool | None = None,
    augment: bool | None = None,
    drop_last: bool = False,
    seed: int = 0,
    workers: int | None = None,
    memory: int | str = "2 GB",
) -> Loader:
    """An iterable over one side of a set, such as `data["train"]`, to use as a `DataLoader`.

    It gives a `Batch` (x, y, rows) or a `GraphBatch`, on the CPU.

    - `shuffle`, and `augment`, which turns and flips maps: by default on the training side only.
    - `seed`: with the epoch, `batch_size` and `memory`, it fixes every batch, whatever the workers.
    - `workers`: how many reads or graph batches are under way at once; by default two a core.
    - `memory`: the most that maps take, in batches, reads and the buffer that mixes them.
    """
    if not isinstance(data, TrainingSet):
        raise UsageError(f"A loader takes a side of a training set, not a {type(data).__name__}.")
    if len(sides := set(data.side.tolist())) > 1:
        raise UsageError('A loader takes one side of a set, such as data["train"], not several.')
    training = sides == {"train"}
    shuffle, augment = (training if flag is None else flag for flag in (shuffle, augment))
    workers = min(2 * cores(), limits.THREADS.most) if workers is None else workers
    check_flags(locals(), "shuffle augment drop_last")
    check_count("batch_size", batch_size, 1)
    limits.SEED.check("seed", seed)
    limits.THREADS.check("workers", workers)
    options: Any = {"shuffle": shuffle, "drop_last": drop_last, "seed": seed, "workers": workers}
    if isinstance(data, MapsSet):
        return _Maps(data, batch_size, augment, _bytes_in(memory), **options)
    return (_Graphs if isinstance(data, GraphsSet) else _Vectors)(data, batch_size, **options)


def _bytes_in(memory: int | str) -> int:
    try:
        return parse_bytes(memory)
    except (ValueError, AttributeError, OverflowError, IndexError):
        raise UsageError(f'memory is a number of bytes, or like "2 GB", not {memory!r}.') from None
