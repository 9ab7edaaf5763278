"""A pass over a remote column fetches ahead, and reads the same values as from a disk."""

import threading

import numpy as np
import pytest

from camels_lake.errors import DamagedLakeError
from camels_lake.store.arrays import readahead
from camels_lake.store.arrays.columns import ColumnReader, write_column
from camels_lake.store.backends.remote import RemoteStorage
from camels_lake.store.storage import Folder

VALUES = np.random.default_rng(0).random((40_000, 3))
PAGE = 1 << 14


class RecordingRemote(RemoteStorage):
    """A folder that poses as remote storage, and records each request's size and thread."""

    def __init__(self, folder):
        self.folder, self.location, self.requests = folder, folder.location, []

    def _read_span(self, key, start, stop):
        self.requests.append((stop - start, threading.current_thread().name))
        parts = self.folder.read_spans(key, [(start, stop)])
        return parts and parts[0]

    def requested_bytes(self, thread=""):
        """Return the bytes requested so far by threads whose name contains `thread`."""
        return sum(size for size, name in self.requests if thread in name)


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """Return a reader of `VALUES` on remote storage, with small pages."""
    monkeypatch.setattr(readahead, "PAGE_BYTES", PAGE)
    column = write_column(Folder(tmp_path), "x", len(VALUES), [VALUES], chunk_rows=128)
    return ColumnReader(RecordingRemote(Folder(tmp_path)), column)


def read_in_steps(reader, step):
    """Read a whole column in consecutive ranges of `step` rows, and return it."""
    starts = range(0, len(VALUES), step)
    return np.concatenate([reader.read(start, min(start + step, len(VALUES))) for start in starts])


@pytest.mark.parametrize("step", [50, 1024, 1111])
def test_a_pass_is_fetched_ahead_and_about_once(reader, step):
    assert np.array_equal(read_in_steps(reader, step), VALUES)
    [size] = reader.column.shard_sizes
    assert reader.storage.requested_bytes("ahead") > 0.9 * size
    assert reader.storage.requested_bytes() < 1.1 * size


def test_scattered_reads_fetch_nothing_ahead(reader):
    for start in (30_000, 100, 9_000):
        assert np.array_equal(reader.read(start, start + 500), VALUES[start : start + 500])
    assert reader.storage.requested_bytes("ahead") == 0


@pytest.mark.parametrize("damage", ["flipped", "gone"])
def test_damage_ahead_is_noticed(reader, tmp_path, damage):
    reader.read(0, 1024)
    shard = tmp_path / reader.column.shard_key(0)
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data) if damage == "flipped" else shard.unlink()
    with pytest.raises(DamagedLakeError):
        read_in_steps(reader, 1024)
