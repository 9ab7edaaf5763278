"""The reader of chunks from any number of shards, through which every stored array is decoded."""

import itertools
import os
import threading
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from camels_lake.kernels.io.chunks import (
    CHECKSUM_BYTES,
    DECODED_SIZE,
    FILE,
    OFFSET,
    SIZE,
    TARGET,
    decode_bytes,
    decode_files,
)
from camels_lake.kernels.io.files import pack_paths
from camels_lake.runtime.threads import cores, on_pool_thread, thread_map
from camels_lake.store.arrays.shards import Shard

_LEAST_TASK_BYTES = 1 << 20  # decoded; a smaller read finishes before another thread could wake
_TASKS_PER_CORE = 2
_REQUEST_BYTES = 4 << 20  # decoded; a longer read from a server is split into concurrent requests

_reading_threads: set[int] = set()  # IDs of the threads outside the pool that are in a large read
os.register_at_fork(after_in_child=_reading_threads.clear)


class ChunkReader:
    """A reader that verifies and decodes a list of chunks without the GIL. Threads may share one.

    Parameters
    ----------
    shards
        The shards that contain the chunks. They may belong to different arrays and boxes.
    shard_indices
        For each chunk, the index of its shard in `shards`; or one index for all.
    locations
        The byte offset and size of each chunk in its shard, with shape (chunks, 2). Chunks that
        follow one another both here and in a shard are read together.
    decoded_sizes
        The number of bytes that each chunk decodes to; or one number for all.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        shard_indices: ArrayLike,
        locations: np.ndarray,
        decoded_sizes: ArrayLike,
    ) -> None:
        """Build the table of chunks, without reading. Raise `IndexError` for an unknown shard."""
        self.shards = shards
        self.chunks = chunks = np.empty((len(locations), 5), np.int64)
        chunks[:, FILE], chunks[:, OFFSET : SIZE + 1] = shard_indices, locations
        chunks[:, DECODED_SIZE] = decoded_sizes
        chunks[:, TARGET] = chunks[:, DECODED_SIZE].cumsum() - chunks[:, DECODED_SIZE]
        if len(chunks) and chunks[:, FILE].view(np.uint64).max() >= len(shards):
            raise IndexError(f"A chunk's shard index is not among the {len(shards)} shards.")
        self._is_remote = len(shards) > 0 and shards[0].storage.is_remote
        self.paths = pack_paths(shard.path for shard in shards)

    def offset(self, chunk: int) -> int:
        """Return the byte offset of a chunk in its shard."""
        return int(self.chunks[chunk, OFFSET])

    def read(self, out: np.ndarray, first: int = 0, stop: int | None = None) -> None:
        """Fill the contiguous array `out` with chunks `first` to `stop`, end to end.

        A large read uses all cores, unless it is already part of a task on the thread pool. Raises
        `DamagedLakeError` if a chunk is missing or damaged.
        """
        chunks = self.chunks[first:stop]
        if not len(chunks):
            return
        out = out.reshape(-1, copy=False).view(np.uint8)
        if self._is_remote:
            requests = self._split_by_size(chunks, out, _REQUEST_BYTES, by_shard=True)
            storage = self.shards[0].storage
            list(storage.map_requests(lambda part: self._read_through_storage(*part), requests))
        elif len(out) < 2 * _LEAST_TASK_BYTES or on_pool_thread():
            self._read_local(chunks, out)
        else:
            self._read_on_free_cores(chunks, out)

    def _read_on_free_cores(self, chunks: np.ndarray, out: np.ndarray) -> None:
        """Decode local chunks into `out`, in parallel if other readers leave enough cores free.

        If Dask already has a reader on every core, handing parts to the pool would only add cost.
        """
        _reading_threads.add(threading.get_ident())
        try:
            share = cores() // len(_reading_threads)
            if share < 2:
                self._read_local(chunks, out)
                return
            task_bytes = max(_LEAST_TASK_BYTES, len(out) // (_TASKS_PER_CORE * share))
            tasks = self._split_by_size(chunks, out, task_bytes, by_shard=False)
            list(thread_map(lambda part: self._read_local(*part), tasks))
        finally:
            _reading_threads.remove(threading.get_ident())

    def _split_by_size(
        self, chunks: np.ndarray, out: np.ndarray, size: int, *, by_shard: bool
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Split chunks into parts of about `size` decoded bytes.

        Each part comes as (its chunks, `out` from where their decoded bytes start). With
        `by_shard`, no part spans two shards.
        """
        starts_part = np.diff((chunks[:, TARGET] - chunks[0, TARGET]) // size) != 0
        if by_shard:
            starts_part |= np.diff(chunks[:, FILE]) != 0
        return _split_at(chunks, out, starts_part)

    def _read_local(self, chunks: np.ndarray, out: np.ndarray) -> None:
        """Read and decode chunks from local files into `out`, in compiled code on this thread.

        If that fails on a chunk, the rest go through `_read_through_storage`, which either reads
        them or raises.
        """
        decoded_count = decode_files(*self.paths, chunks, out)
        if decoded_count < len(chunks):
            # Compiled code failed on a chunk. The storage either reads it, or says what is wrong.
            rest = out[chunks[decoded_count, TARGET] - chunks[0, TARGET] :]
            unread = chunks[decoded_count:]
            for part in self._split_by_size(unread, rest, _REQUEST_BYTES, by_shard=True):
                self._read_through_storage(*part)

    def _read_through_storage(self, chunks: np.ndarray, out: np.ndarray) -> None:
        """Read chunks of one shard through its storage and decode them into `out`.

        Raises `DamagedLakeError`, naming the chunk, if one is damaged.
        """
        shard, offsets, sizes = self.shards[chunks[0, FILE]], chunks[:, OFFSET], chunks[:, SIZE]
        is_inside = (offsets >= 0) & (offsets <= shard.index_start - sizes)
        if not (is_inside & (sizes > CHECKSUM_BYTES)).all():
            raise shard.damage_error("has a wrong index")
        ends = offsets + sizes
        groups = list(_split_at(chunks, out, offsets[1:] != ends[:-1]))
        spans = [(int(g[0, OFFSET]), int(g[-1, OFFSET] + g[-1, SIZE])) for g, _ in groups]
        for (group, target), stored in zip(groups, shard.read(spans), strict=True):
            decoded_count = decode_bytes(stored, group, target)
            if decoded_count < len(group):
                offset, size = group[decoded_count, OFFSET : SIZE + 1].tolist()
                what = f"the chunk at byte {offset}"
                shard.verify_checksum(stored[offset - group[0, OFFSET] :][:size], what)
                raise shard.damage_error(f"does not decode to the right size in {what}")


def _split_at(
    chunks: np.ndarray, out: np.ndarray, starts_part: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield parts of `chunks`, each with `out` from where its decoded bytes start.

    A new part starts at chunk `i + 1` wherever `starts_part[i]` is true.
    """
    edges = [0, *(np.flatnonzero(starts_part) + 1).tolist(), len(chunks)]
    for first, stop in itertools.pairwise(edges):
        yield chunks[first:stop], out[chunks[first, TARGET] - chunks[0, TARGET] :]
