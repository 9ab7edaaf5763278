"""Loaders that hand a training set to PyTorch in batches. They use threads, and never fork."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from dask.utils import parse_bytes

from camels_lake import limits
from camels_lake.errors import (
    MissingDataError,
    UsageError,
    check_count,
    check_flags,
    refusing_unknown_options,
)
from camels_lake.learn.map_stream import MapStream
from camels_lake.learn.sets.base import TrainingSet
from camels_lake.learn.sets.graphs import GraphsSet
from camels_lake.learn.sets.maps import MapsSet
from camels_lake.learn.sets.profiles import ProfilesSet
from camels_lake.learn.sets.spectra import SpectraSet
from camels_lake.runtime.threads import cores, thread_map


class Batch(NamedTuple):
    """A batch of spectra, of maps, or of profiles with their halos' masses."""

    x: torch.Tensor  # (sample, feature), or (sample, field, u, v) for maps
    y: torch.Tensor  # (sample, label), as fractions of the prior ranges
    rows: torch.Tensor  # the samples' indices in the loader's set


class GraphBatch(NamedTuple):
    """A batch of graphs joined into one, as PyTorch Geometric's layers take them.

    A graph in it may have no nodes.
    """

    x: torch.Tensor  # (node, feature)
    edge_index: torch.Tensor  # (2, edge)
    edge_attr: torch.Tensor  # (edge, 3)
    u: torch.Tensor  # (graph, 1)
    batch: torch.Tensor  # the index of each node's graph
    y: torch.Tensor  # (graph, label)
    rows: torch.Tensor  # the graphs' indices in the loader's set


Batches = Generator[Any, None, None]


class Loader:
    """An iterable of batches of PyTorch tensors, which `cl.learn.loader` returns.

    Each pass over it is one epoch, and `len` gives the number of batches in an epoch.

    Attributes
    ----------
    data
        The side of a training set that the batches come from.
    batch_size
        The number of samples in a batch.
    shuffle
        Whether each epoch has a new random order.
    seed
        The seed that, with `epoch`, fixes the order and the augmentation.
    workers
        The number of reads or graph batches that are under way at once.
    epoch
        The number of the next epoch. Each pass adds 1; set it to resume or repeat an epoch.

    Examples
    --------
    >>> data = cl.learn.spectra_set(cl.open_lake("demo/lake").sel(set="SB35", z=0))
    >>> batches = cl.learn.loader(data["train"], 2)
    >>> [len(batch.rows) for batch in batches], batches.epoch
    ([2, 1], 1)
    """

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
        """Prepare to load `data`, or raise a MissingDataError if an epoch would have no batch.

        `drop_last` leaves out a last batch that is not full. The rest become the attributes.
        """
        self.data, self.batch_size, self.shuffle = data, batch_size, shuffle
        self.seed, self.workers, self.epoch = seed, workers, 0
        self._samples_per_epoch = len(data)
        if drop_last:
            self._samples_per_epoch -= len(data) % batch_size
        if not self._samples_per_epoch:
            raise MissingDataError(
                f"{len(data)} samples are too few for a batch of {batch_size}: {data!r}."
            )
        self._y = data.y

    def __len__(self) -> int:
        """Return the number of batches in an epoch, including a short last one."""
        return -(-self._samples_per_epoch // self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        """Start the next epoch, and return an iterator over its batches."""
        rng = np.random.default_rng([self.seed, self.epoch])
        self.epoch += 1
        return self._batches(rng)

    def _batches(self, rng: np.random.Generator) -> Batches:
        """Yield the batches of one epoch, taking all randomness from `rng`."""
        raise NotImplementedError

    def _rows_of_batches(self, rng: np.random.Generator) -> list[np.ndarray]:
        """Return the indices of the samples in each batch of one epoch."""
        rows = rng.permutation(len(self.data)) if self.shuffle else np.arange(len(self.data))
        count = self._samples_per_epoch
        return np.split(rows[:count], range(self.batch_size, count, self.batch_size))

    def _tensors(self, rows: np.ndarray, *inputs: np.ndarray) -> Iterator[torch.Tensor]:
        """Return a batch's fields as tensors: the `inputs`, the labels of `rows`, and `rows`."""
        return map(torch.from_numpy, (*inputs, self._y[rows], rows))


class _VectorLoader(Loader):
    """The loader of spectra and profiles, whose inputs are all in memory."""

    data: SpectraSet | ProfilesSet

    def _batches(self, rng: np.random.Generator) -> Batches:
        """Yield one epoch's batches. Profiles have the halo's mass as their last column."""
        x = self.data.x_with_mass if isinstance(self.data, ProfilesSet) else self.data.x
        for rows in self._rows_of_batches(rng):
            yield Batch(*self._tensors(rows, x[rows]))


class _GraphLoader(Loader):
    """The loader of graphs, which finds the edges of several batches at once on threads."""

    data: GraphsSet

    def _batches(self, rng: np.random.Generator) -> Batches:
        """Yield one epoch's batches, building up to `workers` of them ahead."""
        return thread_map(self._join_graphs, self._rows_of_batches(rng), ahead=self.workers)

    def _join_graphs(self, rows: np.ndarray) -> GraphBatch:
        """Build the graphs of the samples `rows`, and join them into one batch."""
        x, edges, edge_features, u, _ = zip(*map(self.data.graph, rows), strict=True)
        node_counts = np.array(list(map(len, x)))
        first_nodes = np.cumsum(node_counts) - node_counts
        all_edges = np.hstack([own + first for own, first in zip(edges, first_nodes, strict=True)])
        graph_of_node = np.arange(len(rows)).repeat(node_counts)
        inputs = np.vstack(x), all_edges, np.vstack(edge_features), np.stack(u), graph_of_node
        return GraphBatch(*self._tensors(rows, *inputs))


class _MapLoader(Loader):
    """The loader of maps, which streams them from the lake or its cache within a cap on memory."""

    data: MapsSet

    def __init__(
        self, data: MapsSet, batch_size: int, augment: bool, memory: int, **options: Any
    ) -> None:
        """Prepare to stream maps within `memory` bytes. `options` are the keywords of `Loader`.

        With `augment`, each map is rotated and flipped at random.
        """
        super().__init__(data, batch_size, **options)
        self.augment, self._stream = augment, MapStream(data, batch_size, memory, self.workers)

    def _batches(self, rng: np.random.Generator) -> Batches:
        """Yield one epoch's batches. A thread fills the next while the model works on this one."""
        with closing(self._fill_batches(rng)) as batches, ThreadPoolExecutor(1) as filler:
            upcoming = filler.submit(next, batches, None)
            while (batch := upcoming.result()) is not None:
                upcoming = filler.submit(next, batches, None)
                yield batch

    def _fill_batches(self, rng: np.random.Generator) -> Batches:
        """Yield one epoch's batches, each a new array that is filled from the map stream."""
        count = self._samples_per_epoch
        with closing(self._stream.samples(rng, self.shuffle, self.augment)) as samples:
            for start in range(0, count, self.batch_size):
                rows = np.empty(min(self.batch_size, count - start), np.int64)
                x = self._stream.allocate(len(rows))
                for index in range(len(rows)):
                    rows[index], x[index] = next(samples)
                yield Batch(*self._tensors(rows, x))


@refusing_unknown_options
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
    """Return an iterable of PyTorch batches over one side of a training set.

    Use it in place of a `DataLoader`, not inside one: its workers are threads, since a lake does
    not survive a fork. Maps are read as the batches are used. This needs PyTorch.

    Parameters
    ----------
    data
        One side of a set, such as `data["train"]`.
    batch_size
        The number of samples in a batch.
    shuffle
        Whether each epoch has a new random order. By default only the training side is shuffled.
    augment
        Whether to rotate and flip each map at random. By default only the training side is
        augmented. Other kinds of set ignore this.
    drop_last
        Whether to leave out a last batch that is not full.
    seed
        The seed that, with the epoch, `batch_size` and `memory`, fixes every batch.
    workers
        The number of reads or graph batches under way at once, which does not change the batches.
        By default there are two for each CPU core.
    memory
        The most memory that maps take in batches, reads and the shuffle buffer together: bytes, or
        text such as "2 GB". More memory mixes more runs.

    Returns
    -------
    Loader
        An iterable of named tuples of CPU tensors. Each is `(x, y, rows)`: the inputs, the scaled
        labels over (sample, label), and the samples' indices in `data`. Profiles have their
        standardised log mass as the last column of `x`. Graphs come as
        `(x, edge_index, edge_attr, u, batch, y, rows)`, where `batch` gives each node's graph.

    Examples
    --------
    >>> one_run = cl.open_lake("demo/lake").sel(run="SB35_0", z=0)
    >>> data = cl.learn.maps_set(one_run, "Mgas", pixels=16, slabs=2, kernel="cic")
    >>> for x, y, rows in cl.learn.loader(data["train"], 4):
    ...     print(tuple(x.shape), tuple(y.shape))
    (4, 1, 16, 16) (4, 2)
    (2, 1, 16, 16) (2, 2)
    """
    if not isinstance(data, TrainingSet):
        raise UsageError(f"A loader takes a side of a training set, not a {type(data).__name__}.")
    sides = set(data.side.tolist())
    if len(sides) > 1:
        raise UsageError('A loader takes one side of a set, such as data["train"], not several.')
    is_training = sides == {"train"}
    shuffle = is_training if shuffle is None else shuffle
    augment = is_training if augment is None else augment
    workers = min(2 * cores(), limits.THREADS.most) if workers is None else workers
    flags = {"shuffle": shuffle, "augment": augment, "drop_last": drop_last}
    check_flags(flags, "shuffle augment drop_last")
    check_count("batch_size", batch_size, 1)
    limits.SEED.check("seed", seed)
    limits.THREADS.check("workers", workers)
    options: Any = {"shuffle": shuffle, "drop_last": drop_last, "seed": seed, "workers": workers}
    if isinstance(data, MapsSet):
        return _MapLoader(data, batch_size, augment, _parse_memory(memory), **options)
    if isinstance(data, GraphsSet):
        return _GraphLoader(data, batch_size, **options)
    return _VectorLoader(data, batch_size, **options)


def _parse_memory(memory: int | str) -> int:
    """Return the number of bytes that the option `memory`, such as "2 GB", stands for."""
    try:
        return parse_bytes(memory)
    except (ValueError, AttributeError, OverflowError, IndexError):
        raise UsageError(f'memory is a number of bytes, or like "2 GB", not {memory!r}.') from None
