"""The process that runs a private cluster's scheduler and nannies until its input closes.

`cl.cluster` starts it with `python -m`. A nanny is Dask's supervisor of one worker process.
"""

import asyncio
import json
import logging
import os
import shutil
import sys
from contextlib import AsyncExitStack, suppress
from typing import Any, TextIO

import dask.config
from distributed import Nanny, Scheduler, Worker

from camels_lake.errors import LakeError
from camels_lake.execution.dashboard_auth import LOOPBACK, PRELOAD, require_secret
from camels_lake.execution.dask_internals import set_worker_variable, stop_worker_http_server
from camels_lake.execution.tls import ClusterSecurity

START_SECONDS = 300  # imports are slow on a cold shared file system
GPU_WORKER_TASKS = 2  # one computes on the GPU while the other reads its box

# Workers import this module too. This logger's one warning is that closing cut a task short.
logging.getLogger("distributed.worker.state_machine").setLevel(logging.ERROR)


class _WorkerWithoutPages(Worker):
    """A Dask worker that serves no web pages. The scheduler's dashboard shows its logs."""

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        """Start the HTTP server that Dask requires, on loopback with no routes, and stop it."""
        super().start_http_server([], f"{LOOPBACK}:0")
        stop_worker_http_server(self)


def _create_scheduler(**network_options: Any) -> Scheduler:
    """Return a scheduler, not yet started, whose dashboard is private and has the Lake tab."""
    preload = [PRELOAD, *dask.config.get("distributed.scheduler.preload")]
    scheduler = Scheduler(
        port=0, dashboard_address=f"{LOOPBACK}:0", preload=preload, **network_options
    )
    require_secret(scheduler)  # now, since the dashboard answers requests before a preload runs
    return scheduler


def _create_nannies(address: str, threads: list[int], gpus: int, **options: Any) -> list[Nanny]:
    """Return a nanny, not yet started, for each entry of `threads`, which is its worker's threads.

    The first `gpus` nannies are Dask-CUDA's, each with a GPU of its own. The others see no GPU.
    """
    options |= {
        "worker_class": _WorkerWithoutPages,
        "nthreads": 1,
        "silence_logs": logging.WARNING,
        "death_timeout": START_SECONDS,
    }
    nannies = _create_cuda_nannies(address, gpus, options) if gpus else []
    for number in range(gpus, len(threads)):
        nannies.append(Nanny(address, name=number, env={"CUDA_VISIBLE_DEVICES": ""}, **options))
    for nanny, thread_count in zip(nannies, threads, strict=True):
        set_worker_variable(nanny, "CAMELS_LAKE_THREADS", str(thread_count))
    return nannies


def _create_cuda_nannies(address: str, gpus: int, options: dict[str, Any]) -> list[Nanny]:
    """Return a Dask-CUDA nanny for each of the first `gpus` visible GPUs, and hide the others.

    They are hidden by changing this process's CUDA_VISIBLE_DEVICES. Raises `LakeError` if Dask-CUDA
    is not installed.
    """
    try:
        from dask_cuda import CUDAWorker
    except ImportError:
        raise LakeError("GPU workers need Dask-CUDA: run `pip install '.[gpu]'`.") from None
    # Dask-CUDA starts a worker for each visible GPU.
    gpu_ids = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu_ids[:gpus])
    # Results are in host memory by the time Dask sees them, so it has nothing to spill from a GPU.
    options = options | {"device_memory_limit": None, "nthreads": GPU_WORKER_TASKS}
    return CUDAWorker(address, name="gpu", dashboard=False, **options).nannies


async def _run_cluster(threads: list[int], memory: int, gpus: int, replies: TextIO) -> None:
    """Start the cluster, write its address and TLS keys to `replies`, and run until stopped."""
    security = ClusterSecurity.temporary()
    network_options: dict[str, Any] = {"host": LOOPBACK, "protocol": "tls", "security": security}
    async with AsyncExitStack() as stack:
        scheduler = await stack.enter_async_context(_create_scheduler(**network_options))
        nannies = _create_nannies(
            scheduler.address, threads, gpus, memory_limit=memory, **network_options
        )
        stack.push_async_callback(_close_nannies, nannies)
        await asyncio.gather(*nannies)
        _send_reply(
            replies,
            address=scheduler.address,
            certificate=security.tls_client_cert,
            key=security.tls_client_key,
        )
        await _wait_for_stop()


async def _wait_for_stop() -> None:
    """Wait until standard input has a line or is closed, which is the signal to stop."""
    stopped = asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_reader(sys.stdin, stopped.set)
    await stopped.wait()
    loop.remove_reader(sys.stdin)


async def _close_nannies(nannies: list[Nanny]) -> None:
    """Switch off all logging in this process, and close the nannies and their workers.

    Errors in closing are ignored.
    """
    logging.disable()  # the user who closed the cluster expects tasks to be cut short
    await asyncio.gather(*(nanny.close(timeout=2) for nanny in nannies), return_exceptions=True)


def _send_reply(replies: TextIO, **message: str) -> None:
    """Send the parent process its one reply, as a line of JSON, and close the pipe."""
    with suppress(BrokenPipeError), replies:
        print(json.dumps(message), file=replies)


def worker_settings() -> dict[str, Any]:
    """Return the Dask settings that suit workers that allocate large arrays.

    They are the nannies' present environment without MALLOC_TRIM_THRESHOLD_, and are not applied
    here.
    """
    environ = dict(dask.config.get("distributed.nanny.pre-spawn-environ"))
    # With this set, every temporary array is paged in anew. `MemoryKeeper` trims when needed.
    environ.pop("MALLOC_TRIM_THRESHOLD_", None)
    return {"distributed.nanny.pre-spawn-environ": environ}


def _configure_dask(scratch: str) -> None:
    """Set Dask's logging and settings for this cluster, with `scratch` as its temporary folder."""
    logging.getLogger("distributed").setLevel(logging.WARNING)
    logging.getLogger("tornado.access").setLevel(logging.ERROR)  # it would warn of each 403
    # Dask's proxy leads to workers' own pages, and our workers have none.
    routes = "distributed.scheduler.http.routes"
    route_modules = [name for name in dask.config.get(routes) if name != "distributed.http.proxy"]
    dask.config.set(worker_settings() | {"temporary-directory": scratch, routes: route_modules})
    # No other cluster shares this folder, and Dask logs tracebacks where it cannot lock files.
    dask.config.set({"distributed.worker.use-file-locking": False})


def main(threads: list[int], memory: int, gpus: int, scratch: str, reply: int) -> None:
    """Run a cluster, and write its address and key, or why it failed, to descriptor `reply`.

    This blocks until standard input has a line or closes, and then deletes the folder `scratch`.
    `threads` has each worker's number of threads, and `memory` is each worker's limit in bytes.
    """
    replies = os.fdopen(reply, "w")
    try:
        _configure_dask(scratch)
        asyncio.run(_run_cluster(threads, memory, gpus, replies))
    except Exception as error:
        if replies.closed:
            raise
        cause: BaseException = error
        while cause.__cause__:  # Dask's own message is only "failed to start"
            cause = cause.__cause__
        _send_reply(replies, error=f"{type(cause).__name__}: {cause}")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
