"""Range requests, whatever a server makes of them, and the caches of what they bring."""

import os
import pickle

import numpy as np
import pytest

import camels_lake as cl
from camels_lake.runtime.transfers import transferred
from camels_lake.sources.web import caches, download_queue, ranges
from camels_lake.sources.web.file_parts import FileParts, PartsStream
from camels_lake.sources.web.ranges import FileVersion
from camels_lake.sources.web.server import WebServer
from camels_lake.sources.web.spans import merge, split, subtract

pytestmark = pytest.mark.server

DATA = np.random.default_rng(0).bytes(600_000)
SPANS = [(start, start + 700) for start in range(1000, 590_000, 1300)]  # 454, for three requests


@pytest.fixture
def source(server):
    """Return a `WebServer` for the server, which has `DATA` in a file named `file`."""
    (server.root / "file").write_bytes(DATA)
    return WebServer(server.url)


def fetch(source, spans):
    """Fetch some spans of `file`, and assert that each has the right bytes."""
    parts = source.cached_parts(source.root / "file")
    source.fetch_parts(parts, spans)
    for start, stop in spans:
        assert list(parts.blocks([(start, stop)])) == [(start, DATA[start:stop])]


def rewrite(path, data):
    """Give a file other contents, and a later time."""
    later = path.stat().st_mtime + 10
    path.write_bytes(data)
    os.utime(path, (later, later))


def test_spans_behave_as_sets_of_bytes():
    def as_set(spans):
        return {byte for span in spans for byte in range(*span)}

    rng = np.random.default_rng(0)
    for _ in range(200):
        one, other = (merge(map(tuple, rng.integers(0, 60, (5, 2)).tolist())) for _ in range(2))
        assert as_set(subtract(one, other)) == as_set(one) - as_set(other)
        assert as_set(merge(one + other)) == as_set(one) | as_set(other)
        first, rest = split(one, 7)
        assert (as_set(first), as_set(rest)) == tuple(map(set, np.split(sorted(as_set(one)), [7])))


def test_a_byte_that_was_not_fetched_is_asked_for_and_never_made_up():
    parts, asked = FileParts(None, FileVersion(10, "", "")), []
    parts.add(0, b"0123")
    parts.add(5, b"56789")

    def supply(span):
        asked.append(span)
        parts.add(3, b"345")

    assert not parts.read_into(memoryview(bytearray(4)), 2)
    assert (PartsStream(parts, supply).read(20), asked) == (b"0123456789", [(0, 10)])


@pytest.mark.parametrize("order", ["all", "reversed"])
def test_many_ranges_share_a_request_within_the_servers_limits(server, source, order):
    server.several_ranges, before = order, transferred()
    fetch(source, SPANS)
    asked = [seen.headers["Range"] for seen in server.seen]
    assert len(asked) == 4 and max(text.count("-") for text in asked) == 200
    assert ranges.MOST_RANGES * len(f"{10**12}-{10**12},") < 8000
    assert transferred() == (before.received + sum(n for _, n in server.sent), before.pending)


@pytest.mark.parametrize("answer", ["first", "whole", "refused"])
def test_a_server_of_single_ranges_is_asked_for_several_only_once(server, source, answer):
    server.several_ranges = answer
    fetch(source, SPANS[:100])
    fetch(source, SPANS[100:])
    assert ["," in seen.headers["Range"] for seen in server.seen] == [False, True, False, False]


@pytest.mark.parametrize("cut", [0, 20, 500, 5000])
def test_a_broken_answer_to_several_ranges_is_resumed(server, source, cut):
    def meddle(handler, seen):
        return len(server.seen) in (2, 3) and not handler.send_file(server.root / "file", cut)

    server.meddle = meddle
    fetch(source, SPANS[100:120])
    assert sum(n for _, n in server.sent[1:]) < 20 * 760 + 1200


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\r\n--01\r\n\r\nabc",
        b"\r\n--01\r\nContent-Range: bytes 5-7/600000\r\n\r\nabc\r\n--01--",
    ],
)
def test_an_answer_without_the_wanted_bytes_is_an_error(server, source, body):
    source.cached_parts(source.root / "file")
    version = source.status(source.root / "file").identity[1]
    headers = {"Content-Type": "multipart/byteranges; boundary=01"}
    headers["Last-Modified"] = version.modified
    server.meddle = lambda handler, seen: not handler.answer(206, body, headers)
    with pytest.raises(cl.SourceError, match=r"Cannot read .*/file: the server"):
        fetch(source, SPANS[100:103])


@pytest.mark.parametrize("spans", [SPANS[100:101], SPANS[100:103]], ids=["one", "several"])
@pytest.mark.parametrize("change", ["time", "size"])
def test_a_change_is_detected_and_the_new_version_is_then_read(server, source, spans, change):
    path, remote = server.root / "file", source.root / "file"
    assert source.open(remote).read(3) == DATA[:3]
    if change == "time":
        rewrite(path, b"new" + DATA[3:])
    else:
        status = path.stat()
        path.write_bytes(b"new" + DATA)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(cl.SourceError, match="changed while") as caught:
        fetch(source, spans)
    assert caught.value.outlook == "passing"
    assert source.open(remote).read(3) == b"new"


def test_cached_answers_expire(server, source, monkeypatch):
    assert source.open(source.root / "file").read(3) == DATA[:3]
    assert list(source.list_folder(source.root)) == ["file"]
    rewrite(server.root / "file", b"new")
    (server.root / "other.txt").touch()
    monkeypatch.setattr(caches, "FRESH_SECONDS", 0)
    assert source.open(source.root / "file").read(3) == b"new"
    assert list(source.list_folder(source.root)) == ["file", "other.txt"]
    assert source.open(source.root / "other.txt").read(3) == b""


def test_unpickled_copies_share_a_cache_of_limited_size(server, source, monkeypatch):
    monkeypatch.setattr(caches, "_CACHED_BYTES", 100_000)
    for name in "abc":
        (server.root / name).symlink_to("file")
    for name in "abbca":
        copy = pickle.loads(pickle.dumps(source))
        assert copy.open(source.root / name).read(3) == DATA[:3]
    assert [seen.path for seen in server.seen] == list("abca")


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_large_file_is_split_if_possible(server, source, monkeypatch, tmp_path, has_ranges):
    server.ranges = has_ranges
    monkeypatch.setattr(download_queue, "REQUEST_BYTES", 100_000)
    path = source.root / "file"
    with source.local_copies([path], [source.status(path)], tmp_path / "scratch") as [copy]:
        assert copy.read_bytes() == DATA
    assert (len(server.sent) > 1) == has_ranges and sum(n for _, n in server.sent) == len(DATA)
