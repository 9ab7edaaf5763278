"""Zarr v3 shards: chunks under Blosc, each with a checksum, then an index of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from camels_lake.errors import DamagedLakeError
from camels_lake.store.storage import Bytes, Storage

_ABSENT = np.iinfo(np.uint64).max  # Zarr's mark for a chunk that a shard does not hold

_BLOSC_SHUFFLES = {"shuffle": 1, "bitshuffle": 2}


class EncodedChunks(NamedTuple):
    """Consecutive chunks as they are stored, each with its checksum."""

    data: np.ndarray  # the bytes of all, end to end
    sizes: np.ndarray  # of each


class Compressor(msgspec.Struct, frozen=True):
    """The settings of Zarr's `blosc` codec."""

    cname: str
    clevel: int
    shuffle: str
    typesize: int
    blocksize: int

    def encode(self, chunks: np.ndarray, least_saving: float = 0) -> EncodedChunks:
        """Encode each `chunks[i]`, in one call that does not hold the GIL.

        A chunk that shrinks by less than the fraction `least_saving` is left uncompressed.
        """
        from camels_lake.kernels.io.chunks import (
            encode_chunks,  # Numba, which reading a manifest is spared
        )

        shuffle = _BLOSC_SHUFFLES[self.shuffle]
        settings = self.cname, self.clevel, shuffle, self.typesize, self.blocksize
        return EncodedChunks(*encode_chunks(chunks, *settings, least_saving))


def array_metadata(
    shapes: Sequence[Sequence[int]],
    dtype: str,
    compressor: Compressor,
    dimensions: list[str],
    attributes: dict[str, Any],
) -> dict[str, Any]:
    """The `zarr.json` of an array. `shapes` are those of the whole, of a shard and of a chunk."""
    whole, shard, chunk = map(list, shapes)
    plain = {"name": "bytes", "configuration": {"endian": "little"}}
    packing = {"name": "blosc", "configuration": msgspec.structs.asdict(compressor)}
    checksum = {"name": "crc32c"}
    sharding = {
        "chunk_shape": chunk,
        "codecs": [plain, packing, checksum],
        "index_codecs": [plain, checksum],
        "index_location": "end",
    }
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": whole,
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": [0.0, 0.0] if np.dtype(dtype).kind == "c" else np.zeros((), dtype).item(),
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        "dimension_names": dimensions,
        "attributes": attributes,
    }


def _checksum(data: Bytes) -> bytes:
    from camels_lake.kernels.io.chunks import checksum

    return checksum(data)


def write_shards(
    storage: Storage,
    key: Callable[[int], str],
    batches: Iterable[EncodedChunks],
    count: int,
    per_shard: int,
) -> list[int]:
    """Store `count` chunks, which come in batches of any length. Returns the size of each shard."""
    shard_sizes: list[int] = []
    pieces = _split_between_shards(batches, per_shard)

    def shard(chunks: int) -> Iterator[Bytes]:
        index = np.full((per_shard, 2), _ABSENT, "<u8")
        offsets, sizes = index[:chunks].T
        filled = 0
        while filled < chunks:
            piece = next(pieces)
            sizes[filled : filled + len(piece.sizes)] = piece.sizes
            filled += len(piece.sizes)
            yield piece.data.data
        offsets[:] = sizes.cumsum() - sizes
        shard_sizes.append(int(sizes.sum()) + index.nbytes + 4)
        yield index.tobytes() + _checksum(index.tobytes())

    for number, first in enumerate(range(0, count, per_shard)):
        storage.write(key(number), shard(min(per_shard, count - first)))
    return shard_sizes


def _split_between_shards(
    batches: Iterable[EncodedChunks], per_shard: int
) -> Iterator[EncodedChunks]:
    """The same chunks, in batches that each lie in one shard."""
    room = per_shard
    for data, sizes in batches:
        while len(sizes) > room:
            end = sizes[:room].sum()
            yield EncodedChunks(data[:end], sizes[:room])
            data, sizes, room = data[end:], sizes[room:], per_shard
        if len(sizes):
            yield EncodedChunks(data, sizes)
            room = room - len(sizes) or per_shard


class Shard:
    """One shard's file and index. `ChunkReader` decodes its chunks."""

    def __init__(self, storage: Storage, key: str, size: int, slots: int) -> None:
        self.storage, self.key, self.size = storage, key, size
        self.index_start = size - 16 * slots - 4

    @property
    def path(self) -> str:
        """The file's path, or an empty string if it can only be read through its storage."""
        folder = self.storage.readable_folder
        return f"{folder}/{self.key}" if folder else ""

    def read_index(self) -> np.ndarray:
        """The offset and size of every chunk."""
        [stored] = self.read([(self.index_start, self.size)])
        return np.frombuffer(self.verify_checksum(stored, "its index"), "<u8").reshape(-1, 2)

    def read_index_range(self, first: int, stop: int) -> np.ndarray:
        """The same for some, unchecked: a wrong place leads to bytes that fail their own check."""
        [stored] = self.read([(self.index_start + 16 * first, self.index_start + 16 * stop)])
        return np.frombuffer(stored, "<u8").reshape(-1, 2)

    def read(self, spans: list[tuple[int, int]]) -> list[memoryview]:
        """The bytes from the start to the stop of each span."""
        parts = self.storage.read_spans(self.key, spans)
        if parts is None:
            raise self.damage_error("is missing")
        if sum(map(len, parts)) != sum(stop - start for start, stop in spans):
            raise self.damage_error(f"is shorter than its {self.size} bytes")
        return [memoryview(part) for part in parts]

    def verify_checksum(self, stored: memoryview, what: str) -> memoryview:
        """The bytes before the checksum that ends `stored`. An error calls them `what`."""
        if _checksum(stored[:-4]) != stored[-4:]:
            raise self.damage_error(f"fails the checksum of {what}")
        return stored[:-4]

    def damage_error(self, cause: str) -> DamagedLakeError:
        return DamagedLakeError(
            f"Shard {self.storage.location}/{self.key} {cause}. "
            "`camels-lake verify LAKE --source SOURCE --repair` converts it again."
        )
