"""Memory management inside a Dask worker: its limit, and returning freed memory to the system."""

import ctypes
import gc

from distributed import Status, Worker, WorkerPlugin
from tornado.ioloop import PeriodicCallback

from camels_lake.execution.active import active_worker
from camels_lake.execution.dask_internals import add_worker_plugin, worker_memory_limit
from camels_lake.runtime.memory import memory


def prepare_worker() -> None:
    """Adopt the memory limit of the worker that runs this thread, and give it a `MemoryKeeper`."""
    if (worker := active_worker()) is None:
        return
    memory.limit = worker_memory_limit(worker)
    add_worker_plugin(worker, MemoryKeeper(), MemoryKeeper.name)


class MemoryKeeper(WorkerPlugin):
    """A worker plugin that returns freed memory to the system, so that a paused worker resumes."""

    name = "camels-lake-memory"
    idempotent = True

    def setup(self, worker: Worker) -> None:
        """Start a timer that releases freed memory every second while the worker is paused."""

        def release_if_paused() -> None:
            """Return freed memory to the operating system, if the worker is paused."""
            if worker.status == Status.paused:
                _release_freed_memory()

        self._timer = PeriodicCallback(release_if_paused, 1000)
        self._timer.start()

    def teardown(self, worker: Worker) -> None:
        """Stop the timer, and remove the worker's limit from this process's memory budget."""
        self._timer.stop()
        memory.limit = None  # a worker inside the client's process must not leave its limit behind


def _release_freed_memory() -> None:
    """Collect garbage, and make glibc return free memory to the operating system."""
    gc.collect()
    # glibc keeps freed blocks that lie between live ones, and Dask counts them as in use.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
