"""Worker processes on this machine, for jobs that hold the GIL and so gain nothing from threads.

They are started with `python -m`. Those of `multiprocessing` would run the user's script again if
it has no `__main__` guard, or be forked from a process that has threads. A worker ends when its
parent does, or when it has been idle for a while.
"""

import gc
import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from camels_lake.errors import LakeError, ResourceError
from camels_lake.runtime.memory import machine_memory
from camels_lake.runtime.threads import cores

T = TypeVar("T")
R = TypeVar("R")

IDLE_SECONDS = 10  # long enough for the next call in a loop to find the workers running
_WORKER_BYTES = 200 << 20  # of the interpreter and its libraries
_MEMORY_SHARE = 0.2  # of the machine, for all workers' _WORKER_BYTES; jobs reserve their own
_THREAD_VARIABLES = "CAMELS_LAKE_THREADS", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"


class _NotStartedError(Exception):
    """A worker did not take a job, which can therefore be given to another."""


class _WorkerProcess:
    """The parent's handle on one worker process, which is started with `environment`."""

    def __init__(self, environment: dict[str, str]) -> None:
        """Start the process, add it to `_workers`, and start a thread that waits for its exit.

        Raises `_NotStartedError` if the process cannot be started.
        """
        self.environment = environment
        try:
            self.connection, child_end = Pipe()
            with child_end:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(child_end.fileno())],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[child_end.fileno()],
                    env=environment,
                    start_new_session=True,  # Ctrl-C is for the parent to handle
                )
        except OSError as error:
            raise _NotStartedError from error
        _workers.add(self)
        threading.Thread(
            target=self._forget_on_exit, name="camels-lake-worker", daemon=True
        ).start()

    def _forget_on_exit(self) -> None:
        """Wait for the process to exit, then remove it from the lists of workers."""
        self._process.wait()
        _workers.discard(self)
        with suppress(ValueError):  # dropping the last reference closes its connection
            _idle.remove(self)

    def run(self, job: bytes) -> Any:
        """Send the worker a pickled job, and return its result or the exception that it raised.

        This waits for the job, and then lists the worker as idle. Raises `_NotStartedError` if the
        worker did not take the job, and `ResourceError` if it died while running it.
        """
        try:
            self.connection.send_bytes(job)
            self.connection.recv_bytes()  # says that the job has started
        except (EOFError, OSError) as error:
            raise _NotStartedError from error
        try:
            outcome = self.connection.recv()
        except (EOFError, OSError):
            raise ResourceError(
                "The worker process that ran this task died, most likely for lack of memory. "
                "Run again, with a lower CAMELS_LAKE_THREADS if it happens again."
            ) from None
        _idle.append(self)
        return outcome


_workers: set[_WorkerProcess] = set()
_idle: list[_WorkerProcess] = []


def worker_count() -> int:
    """Return how many workers to run: one for each core, if memory allows."""
    return min(cores(), int(_MEMORY_SHARE * machine_memory()) // _WORKER_BYTES)


def run_in_worker_process(work: Callable[[T], R], item: T) -> R:
    """Return `work(item)`, computed by an idle worker or a new one, while this thread waits.

    `work`, `item` and the result must be picklable. If no process can be started, as under a limit
    on their number, this thread does the work. An exception from `work` is raised here, and a
    worker's death raises `ResourceError`.
    """
    job = pickle.dumps((work, item))
    path = os.pathsep.join(map(str, sys.path))
    environment = {**os.environ, **dict.fromkeys(_THREAD_VARIABLES, "1"), "PYTHONPATH": path}
    while True:
        worker = _take_idle(environment)
        try:
            outcome = (worker or _WorkerProcess(environment)).run(job)
        except _NotStartedError:
            if worker:  # the idle worker had just timed out, so try another
                continue
            break
        if isinstance(outcome, Exception):
            raise outcome
        return outcome
    return work(item)


def _take_idle(environment: dict[str, str]) -> _WorkerProcess | None:
    """Take an idle worker that was started with `environment`, or return None if there is none.

    Idle workers met on the way that have another environment, such as other credentials, are ended.
    """
    with suppress(IndexError):
        while (worker := _idle.pop()).environment != environment:
            worker.connection.close()
        return worker
    return None


def _forget_workers() -> None:
    """Close a forked child's links to its parent's workers, which it must not use or keep alive."""
    for worker in _workers:
        worker.connection.close()
    _workers.clear()
    _idle.clear()


os.register_at_fork(after_in_child=_forget_workers)


def _serve(parent: Connection) -> None:
    """Run the jobs that the parent sends, and send back each outcome, until idle for too long."""
    is_first = True
    while parent.poll(IDLE_SECONDS):
        work, item = parent.recv()
        parent.send_bytes(b"started")
        try:
            outcome = work(item)
        except Exception as error:
            if not isinstance(error, LakeError):  # pickling drops the traceback
                error.add_note("In a worker process:\n" + traceback.format_exc())
            outcome = error
        parent.send(outcome)
        if is_first:  # later garbage collections can skip the libraries that the job imported
            gc.freeze()
            is_first = False


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):  # the parent has ended
        _serve(Connection(int(sys.argv[1])))
