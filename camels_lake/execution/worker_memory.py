"""Ties this process's memory budget to the Dask worker that runs in it."""

import ctypes
import gc

from distributed import Status, Worker, WorkerPlugin
from tornado.ioloop import PeriodicCallback

from camels_lake.execution.active import active_worker
from camels_lake.runtime.memory import memory


def prepare_worker() -> None:
    """Adopt the limit of the worker that runs this thread, if there is one."""
    if (worker := active_worker()) is None:
        return
    memory.limit = worker.memory_manager.memory_limit or None
    if MemoryKeeper.name not in worker.plugins:
        worker.loop.add_callback(worker.plugin_add, MemoryKeeper(), MemoryKeeper.name)


class MemoryKeeper(WorkerPlugin):
    """Hands freed memory back to the system while the worker is paused, so that it resumes."""

    name = "camels-lake-memory"
    idempotent = True

    def setup(self, worker: Worker) -> None:
        def relieve() -> None:
            if worker.status == Status.paused:
                _release_freed_memory()

        self._timer = PeriodicCallback(relieve, 1000)
        self._timer.start()

    def teardown(self, worker: Worker) -> None:
        self._timer.stop()
        memory.limit = None  # a worker inside the client's process must not leave its limit behind


def _release_freed_memory() -> None:
    gc.collect()
    # glibc keeps freed blocks that lie between live ones, and Dask counts them as in use.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
