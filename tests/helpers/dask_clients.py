"""Helpers for tests of threads and Dask clusters."""

import time
from contextlib import contextmanager

from distributed import Client

from camels_lake.execution.tasks import run_each


def wait_until(condition):
    """Wait until `condition()` is true, and fail if that takes over a minute."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def local_client(**options):
    """Yield a plain Dask client, whose scheduler and one worker are in this process on loopback."""
    loopback = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=1, **loopback, **options) as client:
        yield client


def run_items(work, items):
    """Call `run_each` with a fixed task name and label, and return its iterator."""
    return run_each(work, items, name="try-item", label="Trying")
