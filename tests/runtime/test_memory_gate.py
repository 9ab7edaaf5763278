"""The memory gate, which makes tasks wait until the memory that they need is free."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from camels_lake.errors import ResourceError
from camels_lake.runtime.memory import MemoryGate
from tests.helpers.dask_clients import wait_until

MB = 10**6


@pytest.fixture
def gate():
    """Return a memory gate for a process whose limit is 700 MB."""
    gate = MemoryGate()
    gate.limit = 700 * MB
    return gate


def test_gate_admits_large_tasks_one_at_a_time(gate):
    def task(_):
        with gate.reserve(300 * MB, "A task"):
            start = time.monotonic()
            time.sleep(0.03)
            return start, time.monotonic()

    with ThreadPoolExecutor(4) as pool:
        times = np.ravel(sorted(pool.map(task, range(4))))
    assert (np.diff(times) >= 0).all()


def test_gate_lets_small_tasks_share(gate):
    together = threading.Barrier(4, timeout=5)

    def task(_):
        with gate.reserve(100 * MB, "A task"):
            together.wait()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(task, range(4)))


def test_small_task_does_not_overtake_a_large_one(gate):
    order = []

    def task(size):
        with gate.reserve(size * MB, "A task"):
            order.append(size)

    with ThreadPoolExecutor(2) as pool, gate.reserve(300 * MB, "The first"):
        pool.submit(task, 400)
        wait_until(lambda: len(gate._queue) == 1)
        pool.submit(task, 50)
        wait_until(lambda: len(gate._queue) == 2)
    assert order == [400, 50]


def test_two_tasks_that_grow_do_not_deadlock(gate):
    together = threading.Barrier(2, timeout=5)

    def task(_):
        with gate.reserve(200 * MB, "Outer"):
            together.wait()
            with gate.reserve(400 * MB, "Inner"), gate.reserve(1, "Innermost"):
                pass

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(task, range(2), timeout=5))
    assert gate._used == 0


def test_gate_refuses_what_can_never_fit(gate):
    with pytest.raises(ResourceError, match=r"A mesh needs 500\.0 MB.*420\.0 MB"):
        gate.reserve(500 * MB, "A mesh").__enter__()


def test_failed_task_gives_its_share_back(gate):
    with pytest.raises(KeyError), gate.reserve(400 * MB, "A task"):
        raise KeyError
    assert gate._used == 0
