"""Keeping BLAS to one thread while our own threads multiply matrices side by side."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy  # noqa: F401 (loads BLAS, which can be limited only once it is loaded)
from threadpoolctl import ThreadpoolController

# NumPy's OpenBLAS has buffers for only so many threads that call it at once.
MOST_CALLERS = 64


class _Users:
    """The threads that are within `one_blas_thread`, and the limit that the first of them set."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.threads: set[int] = set()
        self.limit: Any = None


_users = _Users()
os.register_at_fork(after_in_child=_users.__init__)  # type: ignore[misc]


@cache
def _libraries() -> ThreadpoolController:
    """Return the controller of the BLAS libraries that this process has loaded."""
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Have BLAS compute in the calling thread alone. Every thread that uses it must enter this.

    Some builds of BLAS have a limit for each thread. Others have one for the whole process, which
    is restored when the last thread leaves.
    """
    thread = threading.get_ident()
    if thread in _users.threads:
        yield
        return
    with _users.lock:
        if not _users.threads:
            _users.limit = _in_new_thread(lambda: _libraries().limit(limits=1))
        _users.threads.add(thread)
    try:
        with _libraries().limit(limits=1):
            yield
    finally:
        with _users.lock:
            _users.threads.discard(thread)
            if not _users.threads:
                _in_new_thread(_users.limit.restore_original_limits)


def _in_new_thread(function: Callable[[], Any]) -> Any:
    """Call a function in a thread that ends with it, and return its result.

    While a thread that has set a process's limit lives, threadpoolctl lets no other change it.
    """
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()
