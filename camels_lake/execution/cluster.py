"""Starts a private Dask cluster on this machine, sized for full boxes."""

import html
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import dask.config
from dask.utils import parse_bytes
from distributed import Client

from camels_lake import limits
from camels_lake.errors import LakeError, ResourceError, UsageError, byte_size
from camels_lake.execution.dashboard_auth import dashboard_link
from camels_lake.execution.tls import ClusterSecurity
from camels_lake.runtime.devices import Device, gpu_count, resolve_device
from camels_lake.runtime.memory import machine_memory
from camels_lake.runtime.threads import cores

# The share of this that tasks may use holds the spectrum of a full-size box.
WORKER_MEMORY = 10 * 10**9
LEAST_WORKER_MEMORY = 250 * 10**6
STOP_SECONDS = 15


def cluster(
    *,
    workers: int | None = None,
    threads: int | None = None,
    memory: int | str | None = None,
    device: Device = "auto",
) -> Client:
    """Start worker processes on this machine, and return their client, now the active one.

    The cluster listens on loopback and admits only this client. Its dashboard answers only at the
    client's `dashboard_link`. It ends when the client is closed or this process dies. Scripts
    need no `__main__` guard.

    Parameters
    ----------
    workers
        Processes, each running one task at a time; one with a GPU also reads for the next. By
        default one for each GPU, or without any, as many as can have 10 GB and a core each.
    threads
        Threads that a worker's task computes with. By default the workers share the cores.
    memory
        Each worker's limit, in bytes or as text such as `"16GB"`. By default the workers share
        the machine's memory.
    device
        With "auto" or "gpu", each GPU gets a Dask-CUDA worker, and any further workers use the
        processor. With "cpu", no worker sees a GPU.
    """
    gpus = gpu_count() if resolve_device(device) == "gpu" else 0
    shares, limit = _plan(gpus if gpus and workers is None else workers, threads, memory)
    helper = _ClusterProcess(shares, limit, min(gpus, len(shares)))
    try:
        return ClusterClient(helper)
    except BaseException:
        helper.stop()
        raise


def _plan(
    workers: int | None, threads: int | None, memory: int | str | None
) -> tuple[list[int], int]:
    """The threads of each worker, and the memory limit of every one."""
    for name, count in (("workers", workers), ("threads", threads)):
        if count is not None:
            limits.THREADS.check(name, count)
    limit = None if memory is None else _parse_memory(memory)
    if workers is None:
        workers = max(
            1, min(machine_memory() // (limit or WORKER_MEMORY), cores() // (threads or 1))
        )
    limit = limit or max(machine_memory() // workers, LEAST_WORKER_MEMORY)
    if workers * limit > machine_memory():
        raise ResourceError(
            f"{workers} x {byte_size(limit)} of workers do not fit in the "
            f"{byte_size(machine_memory())} of memory here. Ask for fewer or smaller ones."
        )
    share, spare = divmod(cores(), workers)
    return [int(threads or max(1, share + (i < spare))) for i in range(workers)], int(limit)


def _parse_memory(memory: int | str) -> int:
    with suppress(ValueError, TypeError, AttributeError, OverflowError):
        if (limit := parse_bytes(memory)) >= LEAST_WORKER_MEMORY:
            return limit
    raise UsageError(
        f"memory must be a size of at least {byte_size(LEAST_WORKER_MEMORY)}, in bytes or as "
        f"text such as '16GB', not {memory!r}."
    )


class _ClusterProcess:
    """The process that owns the cluster. It leaves when its input ends, however this one dies."""

    def __init__(self, threads: list[int], memory: int, gpus: int) -> None:
        try:
            self._scratch = tempfile.mkdtemp(
                prefix="camels-lake-", dir=dask.config.get("temporary-directory", None)
            )
        except OSError as error:
            raise LakeError(f"The cluster has no place for its scratch folder: {error}") from error
        reader, writer = os.pipe()
        self._replies = os.fdopen(reader)
        workers = {"threads": threads, "memory": memory, "gpus": gpus}
        order = workers | {"scratch": self._scratch, "reply": writer}
        try:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "camels_lake.execution.cluster_process",
                    json.dumps(order),
                ],
                stdin=subprocess.PIPE,
                bufsize=0,
                pass_fds=[writer],
                env=os.environ | {"PYTHONPATH": _search_path()},
                start_new_session=True,  # Ctrl-C is meant for a computation, not for the cluster
            )
        finally:
            os.close(writer)

    def connection(self) -> tuple[str, ClusterSecurity]:
        """Wait for the cluster. The key comes down a pipe, where no other user can read it."""
        with self._replies:
            line = self._replies.readline()
        if not line:
            status = self._process.wait()
            raise LakeError(f"The cluster did not start: its process ended with status {status}.")
        reply = json.loads(line)
        if "error" in reply:
            raise LakeError(f"The cluster did not start: {reply['error']}")
        return reply["address"], ClusterSecurity(
            require_encryption=True,
            tls_ca_file=reply["certificate"],
            tls_client_cert=reply["certificate"],
            tls_client_key=reply["key"],
        )

    def stop(self) -> None:
        """End every process of the cluster and remove its scratch folder."""
        lifeline = self._process.stdin
        if lifeline is None or lifeline.closed:
            return
        # Closing alone would go unnoticed while a forked child holds a copy of the pipe.
        with lifeline, suppress(BrokenPipeError):
            lifeline.write(b"\n")
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)


def _search_path() -> str:
    """This process's import path, so that workers find the same package and the user's modules."""
    folders = [str(Path(entry).absolute()) for entry in sys.path]
    home = str(Path(__file__).parents[2])
    return os.pathsep.join(folders if home in folders else [home, *folders])


class ClusterClient(Client):
    """A Dask client whose cluster ends when it closes."""

    def __init__(self, helper: _ClusterProcess) -> None:
        self._helper = helper
        self.status = "newly-created"  # read by close(), which also runs if connecting fails
        address, security = helper.connection()
        super().__init__(address, security=security)

    @property
    def dashboard_link(self) -> str:
        """The link to the dashboard. Whoever has it can read the cluster's pages and logs."""
        return dashboard_link(self)

    def _repr_html_(self) -> str:
        """Dask's own has links that lack the secret."""
        text = html.escape(repr(self))
        if self.status != "running":
            return text
        link = html.escape(self.dashboard_link)
        return f'{text}<br>Dashboard: <a href="{link}" target="_blank">{link}</a>'

    def close(self, *args: Any, **kwargs: Any) -> None:
        """Close the client and end the cluster."""
        try:
            super().close(*args, **kwargs)
        finally:
            self._helper.stop()

    def shutdown(self) -> None:
        """The same as `close`."""
        self.close()
