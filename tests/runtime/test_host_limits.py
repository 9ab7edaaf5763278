"""The limits on requests to a host hold for all threads, and for a whole cluster."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest
from distributed import Client

from camels_lake.execution.cluster_queues import shared_queues
from camels_lake.runtime import host_queues
from camels_lake.runtime.host_queues import HostLimits
from camels_lake.sources.web import server as web
from tests.helpers.dask_clients import wait_until
from tests.helpers.web_server import serve_folder, use_fake_clock

pytestmark = pytest.mark.server


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Yield a server of the files 0 to 11 that takes 30 ms, and records `times` and `at_once`."""
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("CAMELS_LAKE_REQUESTS_PER_SECOND", "1000")
    (root := tmp_path / "files").mkdir()
    for name in range(12):
        (root / str(name)).write_bytes(bytes(1000))
    active = []

    def slowly(handler, seen):
        server.times.append(time.monotonic())
        active.append(None)
        server.at_once.append(len(active))
        time.sleep(0.03)
        active.pop()

    with serve_folder(root) as server:
        server.meddle, server.times, server.at_once = slowly, [], []
        yield server


def read(source, name):
    return source.read_small_file(source.root / str(name), 1000)


def test_threads_share_the_connections(server):
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(lambda name: read(web.WebServer(server.url), name), range(12)))
    assert max(server.at_once) == 2


def test_a_retry_after_holds_up_a_request_that_is_already_waiting(monkeypatch):
    clock, limits = use_fake_clock(monkeypatch), HostLimits("host", 10)
    limits.wait_to_send()

    def sleep(seconds):
        if not clock:
            limits.postpone(30)
        clock.append(seconds)

    clock.sleep = sleep
    limits.wait_to_send()
    assert clock.monotonic() == pytest.approx(30)


def test_large_downloads_take_turns_in_order_and_let_small_ones_pass(server, tmp_path, monkeypatch):
    monkeypatch.setattr(web, "LARGE_DOWNLOAD", 2000)
    source, scratch = web.WebServer(server.url), tmp_path / "scratch"
    queues, converting = host_queues.process_queues(), threading.Barrier(3, timeout=60)

    def waiting():
        ahead = queues.position(queue := f"downloads from {server.host}", "probe")
        queues.leave(queue, "probe")
        return ahead

    def download(first):
        paths = [source.root / str(name) for name in range(first, first + 3)]
        with source.local_copies(paths, list(map(source.status, paths)), scratch):
            converting.wait()  # All three get here, so a turn ends with its last byte.

    with ThreadPoolExecutor(3) as pool:
        with source.download_turn(10**9):
            running = []
            for first in (0, 3, 6):
                running.append(pool.submit(download, first))
                wait_until(lambda: waiting() == 1 + len(running))
            assert read(source, 11) and not scratch.exists()
            server.seen.clear()
            server.at_once.clear()
        [future.result() for future in running]
    assert [int(seen.path) // 3 for seen in server.seen] == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert max(server.at_once) == 2


def die_with_all_connections(source):
    """Take the turn to download and both connections, and kill this worker."""
    limits = source.site.limits
    with ExitStack() as stack:
        for context in (limits.download_turn, limits.connection, limits.connection):
            stack.enter_context(context())
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_a_cluster_shares_the_limits_and_survives_a_death(server, monkeypatch):
    source = web.WebServer(server.url, shared_queues)
    monkeypatch.setenv("CAMELS_LAKE_REQUESTS_PER_SECOND", "10")
    slow_source, slowly = web.WebServer(server.url, shared_queues), server.meddle
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=2, threads_per_worker=4, silence_logs=50, **loopback) as client:
        client.gather(client.map(partial(read, source), range(12)))
        assert max(server.at_once) <= 2

        server.times.clear()
        client.gather(client.map(partial(read, slow_source), range(6)))
        assert server.times[-1] - server.times[0] > 0.35  # 0.5 s, or 0.2 s if each had a limit

        def refuse_once(handler, seen):
            server.meddle = slowly
            server.times[:] = [time.monotonic()]
            return not handler.answer(429, headers={"Retry-After": "1"})

        server.meddle = refuse_once
        refused = client.submit(read, slow_source, 6)
        wait_until(lambda: shared_queues().claim_request(server.host, 0) > 0.2 or refused.done())
        read(slow_source, 7)  # The client is a process of its own too.
        assert refused.result() and server.times[1] - server.times[0] >= 1

        victim, survivor = client.nthreads()
        doomed = client.submit(die_with_all_connections, source, workers=[victim])
        wait_until(lambda: victim not in client.nthreads())
        doomed.cancel()
        with source.download_turn(10**9):
            assert client.submit(read, source, 8, workers=[survivor], pure=False).result(60)
            assert read(source, 9)
