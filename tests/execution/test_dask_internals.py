"""The undocumented interfaces of Dask and Tornado that `dask_internals.py` relies on.

If a test here fails after an upgrade, the function of the same name needs to be adapted.
"""

import asyncio
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import dask
import dask.threaded
import pytest
from dask.task_spec import Task, TaskRef
from distributed import Client, Nanny, WorkerPlugin, get_worker
from tornado.web import Application

from camels_lake.execution import dask_internals
from tests.helpers.dask_clients import local_client, wait_until

pytestmark = pytest.mark.server


@pytest.fixture
def client():
    """Yield a client whose scheduler and worker are in this process."""
    with local_client(memory_limit="5GB", worker_dashboard_address="127.0.0.1:0") as client:
        yield client


def fetch(address, path):
    """Return the status and text of the answer to a GET request."""
    with closing(HTTPConnection(*address, timeout=60)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}])
def test_forget_thread_pools(options):
    def threads_of_a_computation():
        tasks = [dask.delayed(threading.current_thread)() for _ in range(20)]
        return set(dask.compute(*tasks, scheduler="threads", **options))

    threads_of_a_computation()
    earlier_threads = set(threading.enumerate())
    dask_internals.forget_thread_pools()
    assert not threads_of_a_computation() & earlier_threads


def test_task_functions():
    first = Task(("first", 0), abs, -1)
    second = Task(("second", 0), float, TaskRef(first.key))
    fused = Task.fuse(first, second, key=("fused", 0))
    assert list(dask_internals.task_functions(first)) == [abs]
    assert set(dask_internals.task_functions(fused)) == {abs, float}
    assert not list(dask_internals.task_functions(None))


def test_with_function():
    task = Task("rounded", round, TaskRef("value"), ndigits=1)
    doubled = dask_internals.with_function(task, lambda f: lambda *a, **k: 2 * f(*a, **k))
    assert (doubled.key, doubled({"value": 1.26})) == ("rounded", 2.6)


def add_echo(dask_scheduler):
    """Make a scheduler answer the request "echo"."""
    dask_internals.add_scheduler_request(dask_scheduler, "echo", lambda key: key)


def test_run_on_scheduler_of_and_ask_scheduler(client):
    def ask():
        dask_internals.run_on_scheduler_of(get_worker(), add_echo)
        return dask_internals.ask_scheduler(get_worker(), "echo", key=("a", 1))

    assert client.submit(ask).result() == ("a", 1)


def test_existing_clients(client):
    with Client(client.scheduler.address, set_as_default=False) as other:
        assert {client, other} <= set(dask_internals.existing_clients())


def test_is_waiting_for_a_client(client, tmp_path):
    def wait_for_file(path):
        wait_until(path.exists)

    blocked = dask.delayed(wait_for_file)(tmp_path / "go")
    future = client.compute(blocked)
    assert not dask_internals.is_waiting_for_a_client()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(blocked.compute)
        wait_until(dask_internals.is_waiting_for_a_client)
        (tmp_path / "go").touch()
    future.result()


def test_wrap_dashboard_and_dashboard_address(client):
    scheduler = client.cluster.scheduler
    address = dask_internals.dashboard_address(scheduler)
    paths = "/sitemap.json", "/health", "/status"
    assert address[0] == "127.0.0.1"
    assert 404 not in [fetch(address, path)[0] for path in paths]
    dask_internals.wrap_dashboard(scheduler, lambda _: Application([]))
    assert [fetch(address, path)[0] for path in paths] == [404, 404, 404]


def test_a_dashboard_that_cannot_be_wrapped_is_stopped(client):
    def wrap_twice(dask_scheduler):
        for _ in range(2):
            dask_internals.wrap_dashboard(dask_scheduler, lambda _: Application([]))

    address = dask_internals.dashboard_address(client.cluster.scheduler)
    with pytest.raises(RuntimeError, match="cannot make it private"):
        client.run_on_scheduler(wrap_twice)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)


def test_add_dashboard_tab(client):
    scheduler = client.cluster.scheduler
    assert dask_internals.add_dashboard_tab(scheduler, "extra")[:2] == ["status", "extra"]
    assert 'href="extra"' in fetch(dask_internals.dashboard_address(scheduler), "/status")[1]


def test_stop_worker_http_server(client):
    [worker] = client.cluster.workers.values()
    address = "127.0.0.1", worker.service_ports["dashboard"]
    socket.create_connection(address).close()
    client.run(lambda dask_worker: dask_internals.stop_worker_http_server(dask_worker))
    assert "dashboard" not in worker.service_ports
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)


def test_worker_memory_limit(client):
    [worker] = client.cluster.workers.values()
    assert dask_internals.worker_memory_limit(worker) == 5 * 10**9


def test_add_worker_plugin(client):
    is_set_up = threading.Event()

    class Plugin(WorkerPlugin):
        def setup(self, worker):
            is_set_up.set()

    [worker] = client.cluster.workers.values()
    dask_internals.add_worker_plugin(worker, Plugin(), "test-plugin")
    assert is_set_up.wait(15)


def test_set_worker_variable(client):
    async def variable_in_a_new_worker():
        nanny = Nanny(client.scheduler.address, host="127.0.0.1", dashboard_address="127.0.0.1:0")
        dask_internals.set_worker_variable(nanny, "CAMELS_LAKE_TEST", "7")
        async with nanny:
            workers = [nanny.worker_address]
            return await asyncio.to_thread(
                client.run, os.getenv, "CAMELS_LAKE_TEST", workers=workers
            )

    assert list(asyncio.run(variable_in_a_new_worker()).values()) == ["7"]


def test_a_scheduler_answers_its_own_handler_for_clients_and_workers(client):
    def add_handler(dask_scheduler):
        def is_member(name):
            return name in dask_scheduler.workers or name in dask_scheduler.clients

        dask_internals.add_scheduler_handler(dask_scheduler, "is_member", is_member)

    def ask_as_worker():
        worker = dask_internals.running_worker()
        return dask_internals.call_scheduler(worker, "is_member", name=worker.address)

    client.run_on_scheduler(add_handler)
    assert dask_internals.call_scheduler(client, "is_member", name=client.id)
    assert not dask_internals.call_scheduler(client, "is_member", name="nobody")
    assert client.submit(ask_as_worker).result()
