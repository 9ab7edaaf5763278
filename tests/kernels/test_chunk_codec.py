"""Encoding and decoding many chunks in one call, against numcodecs and a bit-by-bit checksum."""

import os
import subprocess
import sys

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numcodecs import blosc

from camels_lake.errors import DamagedLakeError, StorageError
from camels_lake.kernels.io.chunks import checksum
from camels_lake.store.arrays.chunk_reader import ChunkReader
from camels_lake.store.arrays.shards import Compressor, EncodedChunks, Shard, write_shards
from camels_lake.store.backends.remote import RemoteStorage
from camels_lake.store.storage import Folder

PLAIN = Compressor("lz4", 5, "shuffle", 4, 0)


class Remote(RemoteStorage):
    """A storage that counts as remote, but reads a local folder."""

    def __init__(self, root):
        self.folder, self.location = Folder(root), str(root)

    def _read_span(self, key, start, stop):
        parts = self.folder.read_spans(key, [(start, stop)])
        return parts[0] if parts else parts


@pytest.fixture(params=[Folder, Remote])
def storage(request, tmp_path):
    return request.param(tmp_path)


def crc32c(data):
    """Return the stored form of a CRC-32C, computed bit by bit."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return (crc ^ 0xFFFFFFFF).to_bytes(4, "little")


def stored(frames):
    """Return Blosc frames as encoded chunks, each with its checksum."""
    chunks = [frame + checksum(frame) for frame in frames]
    return EncodedChunks(np.frombuffer(b"".join(chunks), "u1"), np.array(list(map(len, chunks))))


def shard_of(storage, key, encoded):
    """Write encoded chunks as one shard, and return that shard."""
    count = len(encoded.sizes)
    [size] = write_shards(Folder(storage_root(storage)), lambda _: key, [encoded], count, count)
    return Shard(storage, key, size, count)


def storage_root(storage):
    """Return the local folder behind either kind of storage."""
    return getattr(storage, "folder", storage).root


def read_all(shard, like):
    """Decode all chunks of a shard into an array with the shape and type of `like`."""
    out = np.empty_like(like)
    ChunkReader([shard], 0, shard.read_index(), like[0].nbytes).read(out)
    return out


@pytest.mark.parametrize("length", [0, 1, 9, 63, 64, 65, 257, 5000])
def test_the_checksum_is_crc32c(length):
    data = np.random.default_rng(length).bytes(length)
    assert checksum(data) == crc32c(data)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    dtype=st.sampled_from(["u1", "i2", "f4", "f8", "c16"]),
    rows=st.integers(1, 3000),
    width=st.sampled_from([1, 3, 10]),
    codec=st.sampled_from(["lz4", "zstd"]),
    shuffle=st.sampled_from(["shuffle", "bitshuffle"]),
    block=st.sampled_from([0, 1000, 4096, 1 << 20]),
    spread=st.sampled_from([1, 4, 256]),
)
def test_chunks_are_those_of_numcodecs(
    tmp_path_factory, dtype, rows, width, codec, shuffle, block, spread
):
    item = np.dtype(dtype).itemsize * width
    chunks = np.random.default_rng(rows).integers(0, spread, (3, rows * item), "u1")
    encoded = Compressor(codec, 5, shuffle, item, block).encode(chunks)
    frames = np.split(encoded.data, encoded.sizes.cumsum()[:-1])
    assert [blosc.decompress(frame[:-4]) for frame in frames] == list(map(bytes, chunks))
    assert all(bytes(frame[-4:]) == checksum(frame[:-4].data) for frame in frames)

    mode = blosc.SHUFFLE if shuffle == "shuffle" else blosc.BITSHUFFLE
    theirs = stored(blosc.compress(c, codec.encode(), 5, mode, block, item) for c in chunks)
    shard = shard_of(Folder(tmp_path_factory.getbasetemp()), "numcodecs", theirs)
    np.testing.assert_array_equal(read_all(shard, chunks), chunks)


def test_chunks_of_many_shards_and_sizes_come_in_the_order_asked(storage):
    random = np.random.default_rng(0)
    # The longest is more than a thread's buffer holds, and together they are worth many threads.
    arrays = [random.random((6, rows), "f4") for rows in (1, 700, 30_000, 300_000)]
    shards = [shard_of(storage, f"é{n}", PLAIN.encode(a)) for n, a in enumerate(arrays)]
    requested = [*np.ndindex(4, 6), *random.integers(0, (4, 6), (40, 2)).tolist()]
    locations = np.array([shards[owner].read_index()[chunk] for owner, chunk in requested])
    expected = [arrays[owner][chunk] for owner, chunk in requested]
    reader = ChunkReader(shards, np.array(requested)[:, 0], locations, [e.nbytes for e in expected])
    open_files = psutil.Process().num_fds()
    for first, stop in (0, None), (3, 15), (20, 21):
        joined = np.concatenate(expected[first:stop])
        out = np.empty_like(joined)
        reader.read(out, first, stop)
        np.testing.assert_array_equal(out, joined)
    assert psutil.Process().num_fds() <= open_files


@pytest.mark.parametrize("batch", [1, 3, 4, 11])
def test_batches_of_any_length_are_divided_between_shards(tmp_path, batch):
    chunks, storage = np.arange(110, dtype="f4").reshape(11, 10), Folder(tmp_path)
    batches = (PLAIN.encode(chunks[at : at + batch]) for at in range(0, 11, batch))
    sizes = write_shards(storage, str, batches, 11, 4)
    assert sizes == [(tmp_path / name).stat().st_size for name in "012"]
    shards = [Shard(storage, str(number), size, 4) for number, size in enumerate(sizes)]
    locations = np.concatenate([shard.read_index() for shard in shards])[:11]
    out = np.empty_like(chunks)
    ChunkReader(shards, np.arange(11) // 4, locations, 40).read(out)
    np.testing.assert_array_equal(out, chunks)


def test_no_changed_byte_goes_unnoticed(storage, tmp_path):
    chunks = np.arange(60, dtype="f4").reshape(3, 20)
    shard = shard_of(storage, "shard", PLAIN.encode(chunks))
    intact = (tmp_path / "shard").read_bytes()
    for at in range(len(intact)):
        (tmp_path / "shard").write_bytes(intact[:at] + bytes([intact[at] ^ 4]) + intact[at + 1 :])
        with pytest.raises(DamagedLakeError, match="shard fails the checksum of"):
            read_all(shard, chunks)


def test_each_kind_of_damage_is_named(storage, tmp_path):
    chunks = np.arange(60, dtype="f4").reshape(3, 20)
    shard = shard_of(storage, "shard", PLAIN.encode(chunks))
    index, out = shard.read_index(), np.empty((3, 21), "f4")

    def read(locations=index, size=80):
        ChunkReader([shard], 0, np.array(locations, "u8"), size).read(out)

    for locations in [(0, 0)], [(0, 1 << 40)], [(1 << 62, 50)], [(2**64 - 1, 2**64 - 1)]:
        with pytest.raises(DamagedLakeError, match="has a wrong index"):
            read(locations)
    for size in 76, 84:
        with pytest.raises(DamagedLakeError, match="does not decode to the right size"):
            read(size=size)
    os.truncate(tmp_path / "shard", index[2, 0] + 5)
    with pytest.raises(DamagedLakeError, match="is shorter than"):
        read()
    (tmp_path / "shard").unlink()
    with pytest.raises(DamagedLakeError, match="is missing"):
        read()
    (tmp_path / "shard").mkdir()
    with pytest.raises(StorageError, match="Is a directory"):
        read()


def test_a_frame_that_zarr_could_not_read_is_refused(storage):
    import blosc2

    chunks = np.arange(20, dtype="f4")[None]
    shard = shard_of(storage, "shard", stored([blosc2.compress2(chunks)]))
    with pytest.raises(DamagedLakeError, match="does not decode"):
        read_all(shard, chunks)


def test_the_libraries_are_linked_without_being_imported():
    script = "import sys, camels_lake.store.arrays.chunk_reader; sys.exit('blosc2' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
