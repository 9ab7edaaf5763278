"""Zarr v3 shards: files of Blosc-compressed chunks, each with a checksum, followed by an index."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from camels_lake.errors import DamagedLakeError
from camels_lake.store.storage import Bytes, Storage

_ABSENT = np.iinfo(np.uint64).max  # Zarr's mark for a chunk that a shard does not contain

_BLOSC_SHUFFLES = {"shuffle": 1, "bitshuffle": 2}


class EncodedChunks(NamedTuple):
    """Consecutive chunks as they are stored, each with its checksum."""

    data: np.ndarray  # the bytes of all the chunks, end to end
    sizes: np.ndarray  # the bytes in each chunk


class Compressor(msgspec.Struct, frozen=True):
    """The settings of Zarr's `blosc` codec."""

    cname: str
    clevel: int
    shuffle: str
    typesize: int
    blocksize: int

    def encode(self, chunks: np.ndarray, least_saving: float = 0) -> EncodedChunks:
        """Compress and checksum each `chunks[i]`, in one call that releases the GIL.

        A chunk that shrinks by less than the fraction `least_saving` is left uncompressed.
        """
        # Imported late, so that reading only manifests does not load Numba.
        from camels_lake.kernels.io.chunks import encode_chunks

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
    """Return the contents of a sharded array's `zarr.json`.

    `shapes` are the shapes of the whole array, of a shard and of a chunk.
    """
    array_shape, shard_shape, chunk_shape = map(list, shapes)
    little_endian = {"name": "bytes", "configuration": {"endian": "little"}}
    blosc = {"name": "blosc", "configuration": msgspec.structs.asdict(compressor)}
    checksum = {"name": "crc32c"}
    sharding = {
        "chunk_shape": chunk_shape,
        "codecs": [little_endian, blosc, checksum],
        "index_codecs": [little_endian, checksum],
        "index_location": "end",
    }
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": array_shape,
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": [0.0, 0.0] if np.dtype(dtype).kind == "c" else np.zeros((), dtype).item(),
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        "dimension_names": dimensions,
        "attributes": attributes,
    }


def _checksum(data: Bytes) -> bytes:
    """Return the four bytes of the CRC32C checksum of `data`."""
    from camels_lake.kernels.io.chunks import checksum

    return checksum(data)


def write_shards(
    storage: Storage,
    key: Callable[[int], str],
    batches: Iterable[EncodedChunks],
    count: int,
    per_shard: int,
) -> list[int]:
    """Write `count` encoded chunks, `per_shard` to a file, and return each file's size in bytes.

    The chunks come in batches of any length. `key` gives the file for a shard's number.
    """
    shard_sizes: list[int] = []
    pieces = _split_between_shards(batches, per_shard)

    def shard_parts(chunk_count: int) -> Iterator[Bytes]:
        """Yield the bytes of the next `chunk_count` chunks, then those of their index.

        Also appends the size of the shard to `shard_sizes`.
        """
        index = np.full((per_shard, 2), _ABSENT, "<u8")
        offsets, sizes = index[:chunk_count].T
        filled = 0
        while filled < chunk_count:
            piece = next(pieces)
            sizes[filled : filled + len(piece.sizes)] = piece.sizes
            filled += len(piece.sizes)
            yield piece.data.data
        offsets[:] = sizes.cumsum() - sizes
        shard_sizes.append(int(sizes.sum()) + index.nbytes + 4)
        yield index.tobytes() + _checksum(index.tobytes())

    for number, first in enumerate(range(0, count, per_shard)):
        storage.write(key(number), shard_parts(min(per_shard, count - first)))
    return shard_sizes


def _split_between_shards(
    batches: Iterable[EncodedChunks], per_shard: int
) -> Iterator[EncodedChunks]:
    """Yield the same chunks, in batches that each lie within one shard."""
    free_slots = per_shard
    for data, sizes in batches:
        while len(sizes) > free_slots:
            end = sizes[:free_slots].sum()
            yield EncodedChunks(data[:end], sizes[:free_slots])
            data, sizes, free_slots = data[end:], sizes[free_slots:], per_shard
        if len(sizes):
            yield EncodedChunks(data, sizes)
            free_slots -= len(sizes)
            if free_slots == 0:
                free_slots = per_shard


class Shard:
    """One shard file of `size` bytes, with `slots` entries in its index.

    This class reads the index and raw bytes, and `ChunkReader` decodes the chunks.
    """

    def __init__(self, storage: Storage, key: str, size: int, slots: int) -> None:
        """Work out the byte offset at which the index starts, without reading the file."""
        self.storage, self.key, self.size = storage, key, size
        self.index_start = size - 16 * slots - 4

    @property
    def path(self) -> str:
        """The file's path, or an empty string if it can only be read through its storage."""
        folder = self.storage.readable_folder
        return f"{folder}/{self.key}" if folder else ""

    def read_index(self) -> np.ndarray:
        """Read and verify the index: each chunk's byte offset and size, with shape (slots, 2)."""
        [stored] = self.read([(self.index_start, self.size)])
        return np.frombuffer(self.verify_checksum(stored, "its index"), "<u8").reshape(-1, 2)

    def read_index_range(self, first: int, stop: int) -> np.ndarray:
        """Read the offsets and sizes of chunks `first` to `stop`, without verifying the index.

        That is safe because a wrong offset leads to bytes that fail their own checksum.
        """
        [stored] = self.read([(self.index_start + 16 * first, self.index_start + 16 * stop)])
        return np.frombuffer(stored, "<u8").reshape(-1, 2)

    def read(self, spans: list[tuple[int, int]]) -> list[memoryview]:
        """Return the bytes of each (start, stop) span, still compressed.

        Raises `DamagedLakeError` if the file is missing or too short.
        """
        parts = self.storage.read_spans(self.key, spans)
        if parts is None:
            raise self.damage_error("is missing")
        if sum(map(len, parts)) != sum(stop - start for start, stop in spans):
            raise self.damage_error(f"is shorter than its {self.size} bytes")
        return [memoryview(part) for part in parts]

    def verify_checksum(self, stored: memoryview, what: str) -> memoryview:
        """Verify the four-byte checksum that ends `stored`, and return the bytes before it.

        Raises `DamagedLakeError` if it does not match. `what` names those bytes in the error.
        """
        if _checksum(stored[:-4]) != stored[-4:]:
            raise self.damage_error(f"fails the checksum of {what}")
        return stored[:-4]

    def damage_error(self, cause: str) -> DamagedLakeError:
        """Return the error that names this shard, gives `cause` and says how to repair the lake."""
        return DamagedLakeError(
            f"Shard {self.storage.location}/{self.key} {cause}. "
            "`camels-lake verify LAKE --source SOURCE --repair` converts it again."
        )
