"""Which failed HTTP requests are retried, how often, and after what pauses."""

import pytest

import camels_lake as cl
from camels_lake.runtime.http import WebTree
from tests.helpers.web_server import serve_folder, use_fake_clock

pytestmark = pytest.mark.server


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Return the list of pauses, which take no real time."""
    return use_fake_clock(monkeypatch)


@pytest.fixture
def server(tmp_path):
    """Yield a server that has one file, named `file`."""
    (tmp_path / "file").write_bytes(b"0123456789")
    with serve_folder(tmp_path) as server:
        yield server


def download(url, per_second=1000):
    """Return the contents of `file` below `url`."""
    tree = WebTree.from_url(url, cl.SourceError, per_second)

    def attempt():
        with tree.request(tree.root / "file") as response:
            return response.content

    return tree.with_retries(tree.root / "file", attempt)


def drop_connection(handler, root):
    handler.close_connection = True


FAULTS = {
    "status 503": lambda handler, root: handler.answer(503),
    "bad Retry-After": lambda handler, root: handler.answer(429, headers={"Retry-After": "soon"}),
    "no answer": drop_connection,
    "broken body": lambda handler, root: handler.send_file(root / "file", cut=4),
}


def fail_first(server, count, fault):
    """Make the server answer its first `count` requests with the fault of this name."""

    def meddle(handler, seen):
        if len(server.seen) > count:
            return False
        FAULTS[fault](handler, server.root)
        return True

    server.meddle = meddle


@pytest.mark.parametrize("fault", FAULTS)
def test_four_failures_are_survived_with_growing_pauses(server, clock, fault):
    fail_first(server, 4, fault)
    assert download(server.url) == b"0123456789"
    assert [pause for pause in clock if pause > 0.01] == [1, 2, 4]


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fifth_failure_is_reported_as_temporary(server, fault):
    fail_first(server, 100, fault)
    with pytest.raises(cl.SourceError, match=r"Cannot read .*/file") as caught:
        download(server.url)
    assert (len(server.seen), caught.value.outlook) == (5, "passing")


def test_a_missing_file_is_not_asked_for_again(server):
    with pytest.raises(cl.SourceError, match="answers 404"):
        download(server.url + "absent/")
    assert len(server.seen) == 1


def test_a_failed_tls_handshake_is_not_retried(server, clock):
    with pytest.raises(cl.SourceError, match="no secure connection"):
        download(server.url.replace("http:", "https:"))
    assert sum(clock) == 0


def test_retries_keep_to_the_rate_limit(server, clock):
    fail_first(server, 4, "status 503")
    download(server.url, per_second=0.1)
    assert sum(clock) == pytest.approx(40)


def test_a_very_long_retry_after_stops_every_request_to_the_host(server):
    server.meddle = lambda handler, seen: not handler.answer(429, headers={"Retry-After": "3600"})
    for _ in range(2):
        with pytest.raises(cl.SourceError, match="no more requests for 3,600 s"):
            download(server.url)
    assert len(server.seen) == 1
