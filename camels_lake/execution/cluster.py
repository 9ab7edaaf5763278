"""`cl.cluster`, which starts a private Dask cluster on this machine, sized for full boxes."""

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
from camels_lake.errors import (
    LakeError,
    ResourceError,
    UsageError,
    byte_size,
    refusing_unknown_options,
)
from camels_lake.execution.dashboard_auth import dashboard_link
from camels_lake.execution.tls import ClusterSecurity
from camels_lake.runtime.devices import Device, gpu_count, resolve_device
from camels_lake.runtime.memory import machine_memory
from camels_lake.runtime.threads import cores

# Bytes. Tasks may use a share of this, which is enough for the spectrum of a full-size box.
WORKER_MEMORY = 10 * 10**9
LEAST_WORKER_MEMORY = 250 * 10**6
STOP_SECONDS = 15


@refusing_unknown_options
def cluster(
    *,
    workers: int | None = None,
    threads: int | None = None,
    memory: int | str | None = None,
    device: Device = "auto",
) -> Client:
    """Start a private Dask cluster on this machine, and return its client.

    The client becomes the active one, so ingestion and lazy results then run on the cluster's
    worker processes. The call waits until the workers have started, and reads no data.

    The cluster listens only on loopback and admits only this client. Its dashboard answers only at
    the client's ``dashboard_link``. It ends when the client is closed or this process dies.
    Scripts need no ``__main__`` guard.

    Parameters
    ----------
    workers
        The number of worker processes. Each runs one task at a time; one with a GPU also reads for
        the next. By default there is one for each GPU or, without a GPU, as many as can each have
        10 GB of memory and a core.
    threads
        The number of threads that each worker's task computes with. By default the machine's cores
        are divided among the workers.
    memory
        Each worker's memory limit, in bytes or as text such as ``"16GB"``; at least 250 MB. By
        default the machine's memory is divided among the workers.
    device
        With ``"auto"`` or ``"gpu"``, each GPU gets a Dask-CUDA worker, and any further workers use
        the CPU; ``"gpu"`` requires a GPU. With ``"cpu"``, no worker sees a GPU.

    Returns
    -------
    distributed.Client
        The cluster's client. Close it, or use it in a ``with`` block, to end the cluster.

    Raises
    ------
    UsageError
        If an option's value is not valid.
    ResourceError
        If the workers' memory limits add up to more than the machine has.
    LakeError
        If the cluster fails to start.

    See Also
    --------
    dashboard_link : Get the private link to a cluster's dashboard.

    Examples
    --------
    >>> with cl.cluster(workers=1, device="cpu") as client:
    ...     len(client.nthreads())
    1
    """
    gpus = gpu_count() if resolve_device(device) == "gpu" else 0
    if gpus and workers is None:
        workers = gpus
    thread_counts, limit = _size_workers(workers, threads, memory)
    process = _ClusterProcess(thread_counts, limit, min(gpus, len(thread_counts)))
    try:
        return ClusterClient(process, *process.wait_until_ready())
    except BaseException:
        process.stop()
        raise


def _size_workers(
    workers: int | None, threads: int | None, memory: int | str | None
) -> tuple[list[int], int]:
    """Return each worker's number of threads, and the memory limit in bytes that all workers get.

    Options that are None get their defaults from this machine's cores and memory. Raises
    `UsageError` for an invalid option, and `ResourceError` if the workers' limits add up to more
    memory than the machine has.
    """
    for name, count in (("workers", workers), ("threads", threads)):
        if count is not None:
            limits.THREADS.check(name, count)
    limit = None if memory is None else _parse_memory(memory)
    if workers is None:
        most_by_memory = machine_memory() // (limit or WORKER_MEMORY)
        most_by_cores = cores() // (threads or 1)
        workers = max(1, min(most_by_memory, most_by_cores))
    limit = limit or max(machine_memory() // workers, LEAST_WORKER_MEMORY)
    if workers * limit > machine_memory():
        raise ResourceError(
            f"{workers} workers of {byte_size(limit)} each do not fit in the "
            f"{byte_size(machine_memory())} of memory here. Ask for fewer or smaller ones."
        )
    if threads:
        return [int(threads) for _ in range(workers)], int(limit)
    share, spare = divmod(cores(), int(workers))
    return [share + 1 if i < spare else max(1, share) for i in range(workers)], int(limit)


def _parse_memory(memory: int | str) -> int:
    """Return the option `memory` in bytes, or raise `UsageError` if it is invalid or too small."""
    with suppress(ValueError, TypeError, AttributeError, OverflowError):
        if (limit := parse_bytes(memory)) >= LEAST_WORKER_MEMORY:
            return limit
    raise UsageError(
        f"memory must be a size of at least {byte_size(LEAST_WORKER_MEMORY)}, in bytes or as "
        f"text such as '16GB', not {memory!r}."
    )


class _ClusterProcess:
    """A child process that runs `cluster_process.py`: the scheduler and the workers' nannies.

    It exits when its standard input closes, which happens however this process dies.
    """

    def __init__(self, threads: list[int], memory: int, gpus: int) -> None:
        """Create a scratch folder and start the child process, without waiting for its cluster.

        `threads` has each worker's number of threads, `memory` is each worker's limit in bytes, and
        the first `gpus` workers get a GPU. Raises `LakeError` if the folder cannot be created.
        """
        try:
            self._scratch = tempfile.mkdtemp(
                prefix="camels-lake-", dir=dask.config.get("temporary-directory", None)
            )
        except OSError as error:
            raise LakeError(f"Cannot create the cluster's scratch folder: {error}") from error
        reader, writer = os.pipe()
        self._replies = os.fdopen(reader)
        workers = {"threads": threads, "memory": memory, "gpus": gpus}
        arguments = workers | {"scratch": self._scratch, "reply": writer}
        module = "camels_lake.execution.cluster_process"
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, json.dumps(arguments)],
                stdin=subprocess.PIPE,
                bufsize=0,
                pass_fds=[writer],
                env=os.environ | {"PYTHONPATH": _python_path()},
                start_new_session=True,  # Ctrl-C is meant for a computation, not for the cluster
            )
        finally:
            os.close(writer)

    def wait_until_ready(self) -> tuple[str, ClusterSecurity]:
        """Wait for the cluster to start, and return the scheduler's address and the TLS keys.

        The private key arrives through a pipe, where no other user can read it. Raises `LakeError`
        if the cluster fails to start.
        """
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
        """End every process of the cluster and remove its scratch folder.

        Processes that are still running after `STOP_SECONDS` are killed. A second call does
        nothing.
        """
        stdin = self._process.stdin
        if stdin is None or stdin.closed:
            return
        # Closing alone would go unnoticed while a forked child holds a copy of the pipe.
        with stdin, suppress(BrokenPipeError):
            stdin.write(b"\n")
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)


def _python_path() -> str:
    """Return this process's `sys.path` as a PYTHONPATH, so that workers import the same modules.

    The entries are made absolute, and the folder that contains camels_lake is put first if absent.
    """
    folders = [str(Path(entry).absolute()) for entry in sys.path]
    package_parent = str(Path(__file__).parents[2])
    return os.pathsep.join(folders if package_parent in folders else [package_parent, *folders])


class ClusterClient(Client):
    """A Dask client whose cluster ends when it closes."""

    def __init__(self, process: _ClusterProcess, address: str, security: ClusterSecurity) -> None:
        """Connect to the scheduler at `address`, and keep `process` in order to stop it later."""
        self._cluster_process = process
        super().__init__(address, security=security)

    @property
    def dashboard_link(self) -> str:
        """The link to the dashboard. Whoever has it can read the cluster's pages and logs."""
        return dashboard_link(self)

    def _repr_html_(self) -> str:
        """Return the client as HTML for a notebook. Dask's version has links without the secret."""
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
            self._cluster_process.stop()

    def shutdown(self) -> None:
        """Close the client and end the cluster, as `close` does."""
        self.close()
