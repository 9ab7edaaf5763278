"""Eager work with `run_each`, on threads and on a user's own client."""

import os
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

from camels_lake.execution.tasks import prepare_process
from camels_lake.runtime import memory, threads
from tests.helpers.dask_clients import local_client, run_items


def test_one_failure_leaves_the_other_items_alone():
    outcomes = dict(run_items(lambda n: 6 // n, range(4)))
    assert isinstance(outcomes.pop(0), ZeroDivisionError)
    assert outcomes == {1: 6, 2: 3, 3: 2}
    assert list(run_items(abs, [])) == []


def test_items_come_back_as_they_finish(monkeypatch):
    monkeypatch.setattr("camels_lake.execution.tasks.cores", lambda: 2)
    events = [threading.Event(), threading.Event()]
    events[1].set()
    outcomes = run_items(lambda n: events[n].wait(5), range(2))
    assert next(outcomes) == (1, True)
    events[0].set()
    assert list(outcomes) == [(0, True)]


def test_work_may_fan_out_on_the_shared_pool():
    def work(_):
        helpers = set(threads.thread_map(lambda _: threading.get_ident(), range(4)))
        return helpers, threading.get_ident()

    assert all(own not in helpers for _, (helpers, own) in run_items(work, range(8)))


def test_a_returned_exception_does_not_keep_buffers_alive():
    buffers = []

    def work(_):
        buffer = np.ones(10)
        buffers.append(weakref.ref(buffer))
        raise ValueError

    [(_, error)] = run_items(work, [0])
    assert isinstance(error, ValueError)
    assert buffers[0]() is None


@pytest.mark.parametrize("sent_to", ["the process", "another thread"])
def test_ctrl_c_stops_promptly(sent_to):
    """A signal sent to another thread mimics one that comes just as the main thread waits."""
    script = f"""
import os, signal, threading, time
from camels_lake.execution.tasks import run_each
from camels_lake.runtime.threads import thread_map
signal.signal(signal.SIGINT, signal.default_int_handler)  # a runner may ignore it
both = threading.Barrier(2)
def work(item):
    os.write(1, b"started\\n")
    if both.wait() == 0:
        time.sleep(0.2)
        if {sent_to == "the process"}:
            os.kill(os.getpid(), signal.SIGINT)
        else:
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
    list(thread_map(time.sleep, [0.02] * 10_000))
list(run_each(work, range(100), name="sleep", label="Sleeping"))
"""
    environment = os.environ | {"CAMELS_LAKE_THREADS": "2"}
    command = [sys.executable, "-c", script]
    ended = subprocess.run(command, capture_output=True, env=environment, timeout=60)
    assert ended.stdout == b"started\n" * 2
    assert b"KeyboardInterrupt" in ended.stderr


def limit_in_task():
    """Return the memory limit that a task on this worker sees."""
    prepare_process()
    return memory.memory.limit


@pytest.mark.server
@pytest.mark.parametrize(("limit", "expected"), [("5GB", 5 * 10**9), (0, None)])
def test_a_worker_in_this_process_sets_the_memory_limit_until_it_closes(limit, expected):
    with local_client(memory_limit=limit) as client:
        assert client.submit(limit_in_task).result() == expected
    assert memory.memory.limit is None
