"""`cl.cluster()`: its size, what other users can reach of it, and how it ends."""

import http.client
import os
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
from distributed import Client, Security

import camels_lake as cl
from camels_lake.execution import cluster as clusters
from camels_lake.execution import tasks
from camels_lake.runtime import memory
from camels_lake.runtime.threads import cores as core_count
from tests.helpers.dask_clients import run_items, wait_until

pytestmark = pytest.mark.server

MB, GB = 10**6, 10**9


def is_alive(process):
    """Return whether a process is running and is not a zombie."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def process_tree(pid):
    """Return a process and all its descendants."""
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def listening_addresses(processes):
    """Return the addresses on which these processes listen."""
    connections = [connection for process in processes for connection in process.net_connections()]
    return [
        connection.laddr for connection in connections if connection.status == psutil.CONN_LISTEN
    ]


@pytest.mark.parametrize(
    ("cores", "machine", "options", "threads", "limit"),
    [
        (8, 8, {}, [8], 8),
        (8, 16, {}, [8], 16),
        (8, 33, {}, [3, 3, 2], 11),
        (2, 100, {}, [1, 1], 50),
        (8, 100, {"threads": 4}, [4, 4], 50),
        (8, 16, {"memory": "4GB"}, [2, 2, 2, 2], 4),
        (2, 12, {"workers": 3}, [1, 1, 1], 4),
    ],
)
def test_workers_are_sized_for_full_boxes(monkeypatch, cores, machine, options, threads, limit):
    monkeypatch.setattr(clusters, "cores", lambda: cores)
    monkeypatch.setattr(clusters, "machine_memory", lambda: machine * GB)
    arguments = dict.fromkeys(["workers", "threads", "memory"]) | options
    assert clusters._size_workers(**arguments) == (threads, limit * GB)


@pytest.mark.parametrize(
    "options",
    [{"workers": 0}, {"workers": 1.5}, {"threads": "2"}, {"memory": "lots"}, {"memory": 16}],
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(cl.UsageError, match=next(iter(options))):
        cl.cluster(**options)


def test_more_memory_than_the_machine_has_is_refused():
    with pytest.raises(cl.ResourceError, match="do not fit"):
        cl.cluster(memory="1PB")


def test_failed_start_says_why(monkeypatch, tmp_path):
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__PRELOAD", '["no_such_module"]')
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(cl.LakeError, match=r"did not start.*no_such_module"):
        cl.cluster(workers=1)
    assert not list(tmp_path.iterdir())


SCRIPT = """
import sys, time
import camels_lake as cl
import neighbour
print("ran", flush=True)
with cl.cluster(workers=1) as client:
    assert client.submit(neighbour.package).result() == cl.__file__
    unfinished = client.submit(time.sleep, 60)
    print("ready", flush=True)
    sys.stdin.readline()
print("closed", flush=True)
sys.stdin.readline()
"""


@pytest.fixture
def script(tmp_path):
    """Start a script that has a cluster. Yield its process, the cluster's, and its temp folder."""
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").write_text(
        "import camels_lake\ndef package(): return camels_lake.__file__"
    )
    (scratch := tmp_path / "scratch").mkdir()
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | {"TMPDIR": str(scratch)},
        text=True,
    ) as process:
        try:
            assert [process.stdout.readline() for _ in range(2)] == ["ran\n", "ready\n"]
            yield process, process_tree(process.pid)[1:], scratch
        finally:
            process.kill()


@pytest.mark.slow
def test_script_without_a_guard_runs_once_and_quietly(script):
    process, cluster_processes, scratch = script
    print(file=process.stdin, flush=True)
    assert process.stdout.readline() == "closed\n"
    wait_until(lambda: not any(map(is_alive, cluster_processes)))
    assert process.communicate("\n", timeout=10) == ("", None)
    assert process.returncode == 0
    assert not list(scratch.iterdir())


def test_kill_9_leaves_nothing(script):
    process, cluster_processes, scratch = script
    addresses = listening_addresses(cluster_processes)
    process.kill()
    wait_until(lambda: not any(map(is_alive, cluster_processes)))
    assert addresses
    assert not set(addresses) & {
        connection.laddr for connection in psutil.net_connections() if not connection.raddr
    }
    assert not list(scratch.iterdir())


@pytest.fixture(scope="module")
def client():
    """Yield the client of a private cluster with one small worker."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES", "0")  # deaths are slow
        with cl.cluster(workers=1, threads=3, memory="700MB") as client:
            yield client


@pytest.fixture
def cluster_processes(client):
    """Return every process of the cluster."""
    return process_tree(client._cluster_process._process.pid)


def test_only_loopback_is_open(cluster_processes):
    # The scheduler, its dashboard, the nanny and the worker.
    assert [address.ip for address in listening_addresses(cluster_processes)] == ["127.0.0.1"] * 4


def dask_ports(client, cluster_processes):
    """Return the addresses on which the cluster listens, other than the dashboard's."""
    dashboard = urlsplit(client.dashboard_link).port
    return [
        address for address in listening_addresses(cluster_processes) if address.port != dashboard
    ]


def test_only_the_dashboard_speaks_http(client, cluster_processes):
    for address in dask_ports(client, cluster_processes):
        connection = http.client.HTTPConnection(*address, timeout=5)
        with pytest.raises((ConnectionError, http.client.HTTPException)):
            connection.request("GET", "/sitemap.json")
            connection.getresponse()
        connection.close()


def test_no_port_answers_without_the_certificate(client, cluster_processes):
    context = ssl.create_default_context(cadata=client.security.tls_ca_file)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    for address in dask_ports(client, cluster_processes):
        with (
            pytest.raises((ssl.SSLError, ConnectionError)),
            socket.create_connection(address, timeout=5) as tcp_socket,
            context.wrap_socket(tcp_socket, server_hostname="dask-internal") as secure,
        ):
            if not secure.recv(1):
                raise ConnectionResetError


def test_client_with_another_certificate_is_refused(client):
    stranger = Security.temporary()
    stranger.tls_ca_file = client.security.tls_ca_file
    with pytest.raises(OSError):
        Client(client.scheduler.address, security=stranger, timeout=0.5, set_as_default=False)


def test_key_and_scratch_are_private(client, cluster_processes):
    secret = client.security.tls_client_key.splitlines()[1]
    for hidden in (secret, client.dashboard_link.split("/")[-2]):
        assert not any(hidden in " ".join(process.cmdline()) for process in cluster_processes)
    scratch = Path(client._cluster_process._scratch)
    assert scratch.stat().st_mode & 0o077 == 0
    [folder] = client.run(lambda dask_worker: dask_worker.local_directory).values()
    assert Path(folder).is_relative_to(scratch)
    assert not any(secret in file.read_text() for file in scratch.rglob("*") if file.is_file())


def test_a_worker_knows_its_threads_and_memory_limit(client):
    [(_, share)] = run_items(lambda _: (core_count(), memory.memory.limit), [0])
    assert share == (3, 700 * MB)
    assert list(client.nthreads().values()) == [1]


def test_large_tasks_take_turns_on_a_small_worker(client):
    def task(_):
        with memory.memory.reserve(300 * MB, "A task"):
            start = time.monotonic()
            np.ones(300 * MB, "u1")
            return start, time.monotonic()

    def four_at_once(_):
        with ThreadPoolExecutor(4) as pool:
            return sorted(pool.map(task, range(4)))

    [(_, times)] = run_items(four_at_once, [0])
    assert (np.diff(np.ravel(times)) >= 0).all()


@pytest.mark.skipif(sys.platform != "linux", reason="it is glibc that keeps freed memory")
def test_paused_worker_gets_its_freed_memory_back(client):
    def fragment(_):
        process, blocks = psutil.Process(), []
        while process.memory_info().rss < 600 * MB:
            blocks += [np.ones(50_000, "u1") for _ in range(100)]
        time.sleep(0.5)  # long enough to be paused
        sys.survivors = blocks[::100] + blocks[-1:]

    def resumed(dask_worker):
        return (
            dask_worker.status.name == "running" and psutil.Process().memory_info().rss < 400 * MB
        )

    assert list(run_items(fragment, [0])) == [(0, None)]
    wait_until(lambda: all(client.run(resumed).values()))


def test_items_run_in_bounded_batches(client):
    def work(number):
        from distributed import get_worker

        return 6 // number, get_worker().get_current_task()

    outcomes = {}
    for number, outcome in run_items(work, range(150)):
        assert len(client.futures) <= tasks.FEWEST_FUTURES + 8
        outcomes[number] = outcome
    error = outcomes.pop(0)
    assert isinstance(error, ZeroDivisionError)
    assert "in work" in error.__notes__[0]
    assert len(outcomes) == 149
    assert all(
        value == 6 // n and key.startswith("try-item-") for n, (value, key) in outcomes.items()
    )


def test_stopping_early_cancels_the_rest(client):
    outcomes = run_items(time.sleep, [0.05] * 1000)
    next(outcomes)
    outcomes.close()
    start = time.monotonic()
    wait_until(
        lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
    )
    assert time.monotonic() - start < 2


def test_dead_worker_fails_only_its_item(client):
    outcomes = dict(run_items(lambda n: os._exit(1) if n == 1 else n, range(5)))
    assert isinstance(outcomes.pop(1), cl.ResourceError)
    assert outcomes == {0: 0, 2: 2, 3: 3, 4: 4}

    def listed(dask_scheduler):
        # These items have no labels, so the success of a later one resolves the failure.
        failures = dask_scheduler.plugins["camels-lake-activity"].failures
        return [(f.activity, f.message) for f in (failures.current | failures.resolved).values()]

    failures = client.run_on_scheduler(listed)
    assert {activity for activity, why in failures if "died" in why} == {"worker", "try-item"}


@pytest.mark.slow
def test_a_restart_replaces_the_worker_and_keeps_the_dashboard(client):
    before = client.submit(os.getpid, pure=False).result()
    client.restart()
    assert client.submit(os.getpid, pure=False).result() != before
    assert f'href="{client.dashboard_link}"' in client._repr_html_()
