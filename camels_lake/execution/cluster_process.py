"""The process that owns a cluster's scheduler and nannies, from start until its input ends."""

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
from camels_lake.execution.dashboard_auth import LOOPBACK, PRELOAD, close_pages, guard
from camels_lake.execution.tls import ClusterSecurity

START_SECONDS = 300  # imports are slow on a cold shared file system
GPU_WORKER_TASKS = 2  # one computes on the GPU while the other reads its box

# Workers import this module too. This logger's one warning is that closing cut a task short.
logging.getLogger("distributed.worker.state_machine").setLevel(logging.ERROR)


class _Worker(Worker):
    """Dask cannot be told to start no HTTP server, and one without routes still has a site map."""

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        super().start_http_server([], f"{LOOPBACK}:0")
        close_pages(self)


def _scheduler(**private: Any) -> Scheduler:
    preload = [PRELOAD, *dask.config.get("distributed.scheduler.preload")]
    scheduler = Scheduler(port=0, dashboard_address=f"{LOOPBACK}:0", preload=preload, **private)
    guard(scheduler)  # before it can answer, which is sooner than a preload runs
    return scheduler


def _nannies(address: str, threads: list[int], gpus: int, **options: Any) -> list[Nanny]:
    """One for each worker. The first `gpus` are Dask-CUDA's, each with a card of its own."""
    options |= {
        "worker_class": _Worker,
        "nthreads": 1,
        "silence_logs": logging.WARNING,
        "death_timeout": START_SECONDS,
    }
    nannies = _cuda_nannies(address, gpus, options) if gpus else []
    for number in range(gpus, len(threads)):
        nannies.append(Nanny(address, name=number, env={"CUDA_VISIBLE_DEVICES": ""}, **options))
    for nanny, share in zip(nannies, threads, strict=True):
        nanny.env["CAMELS_LAKE_THREADS"] = str(share)
    return nannies


def _cuda_nannies(address: str, gpus: int, options: dict[str, Any]) -> list[Nanny]:
    try:
        from dask_cuda import CUDAWorker
    except ImportError:
        raise LakeError("GPU workers need Dask-CUDA: run `pip install '.[gpu]'`.") from None
    # It starts a worker for each visible card.
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(cards[:gpus])
    # Results are on the host by the time Dask sees them, so it has nothing to spill from a card.
    options = options | {"device_memory_limit": None, "nthreads": GPU_WORKER_TASKS}
    return CUDAWorker(address, name="gpu", dashboard=False, **options).nannies


async def _serve(threads: list[int], memory: int, gpus: int, replies: TextIO) -> None:
    security = ClusterSecurity.temporary()
    private: dict[str, Any] = {"host": LOOPBACK, "protocol": "tls", "security": security}
    async with AsyncExitStack() as stack:
        scheduler = await stack.enter_async_context(_scheduler(**private))
        nannies = _nannies(scheduler.address, threads, gpus, memory_limit=memory, **private)
        stack.push_async_callback(_close, nannies)
        await asyncio.gather(*nannies)
        _reply(
            replies,
            address=scheduler.address,
            certificate=security.tls_client_cert,
            key=security.tls_client_key,
        )
        await _until_dismissed()


async def _until_dismissed() -> None:
    """Return once stdin has a line or has ended."""
    dismissed = asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_reader(sys.stdin, dismissed.set)
    await dismissed.wait()
    loop.remove_reader(sys.stdin)


async def _close(nannies: list[Nanny]) -> None:
    logging.disable()  # tasks that are cut short are no news to the user who closed the cluster
    await asyncio.gather(*(nanny.close(timeout=2) for nanny in nannies), return_exceptions=True)


def _reply(replies: TextIO, **message: str) -> None:
    with suppress(BrokenPipeError), replies:
        print(json.dumps(message), file=replies)


def worker_settings() -> dict[str, Any]:
    """Dask's configuration for workers that allocate large arrays."""
    environ = dict(dask.config.get("distributed.nanny.pre-spawn-environ"))
    # With this set, every temporary array is paged in afresh. We trim when a worker pauses.
    environ.pop("MALLOC_TRIM_THRESHOLD_", None)
    return {"distributed.nanny.pre-spawn-environ": environ}


def _configure(scratch: str) -> None:
    logging.getLogger("distributed").setLevel(logging.WARNING)
    logging.getLogger("tornado.access").setLevel(logging.ERROR)  # others' requests are no news
    # The proxy leads to workers' own pages, and ours have none.
    routes = "distributed.scheduler.http.routes"
    pages = [name for name in dask.config.get(routes) if name != "distributed.http.proxy"]
    dask.config.set(worker_settings() | {"temporary-directory": scratch, routes: pages})


def main(threads: list[int], memory: int, gpus: int, scratch: str, reply: int) -> None:
    """Run a cluster, and write its address and key, or why it failed, to descriptor `reply`."""
    replies = os.fdopen(reply, "w")
    try:
        _configure(scratch)
        asyncio.run(_serve(threads, memory, gpus, replies))
    except Exception as error:
        if replies.closed:
            raise
        cause: BaseException = error
        while cause.__cause__:  # Dask's own message is only "failed to start"
            cause = cause.__cause__
        _reply(replies, error=f"{type(cause).__name__}: {cause}")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
