"""Times the job that the command line names. Runs in every contender's environment."""

import contextlib
import functools
import gc
import importlib
import json
import multiprocessing
import os
import resource
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

REQUEST = json.loads(sys.argv[1])
OUTPUT = Path(REQUEST["output"])
ALL_CORES = len(os.sched_getaffinity(0))
# A job that is given `each` of many snapshots has one core, as the others take the rest.
CORES = 1 if len(REQUEST["options"].get("each", ())) > 1 else ALL_CORES


@functools.cache
def pool() -> "multiprocessing.pool.Pool":
    """It stays warm between tries."""
    return multiprocessing.get_context("fork").Pool(ALL_CORES)


def _answer_of(job: Callable, each: list[str] | None = None, **options: object) -> dict | Callable:
    if each is None or len(each) == 1:
        return job(*each or (), **options)
    answers = pool().map(functools.partial(job, **options), each, 1)
    return {name: np.array([answer[name] for answer in answers]) for name in answers[0]}


def _forget_pages() -> None:
    """Drop the inputs from the page cache."""
    words = "lake", "source", "catalog", "catalogs"
    roots = [*REQUEST["options"].get("each", ()), *map(REQUEST["options"].get, words)]
    for root in filter(None, roots):
        for path in filter(Path.is_file, Path(root).rglob("*")):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _peak(process: int | str) -> int:
    """In kB, of the largest among a process and those that live below it."""
    folder = Path("/proc", str(process))
    own = (folder / "status").read_text().partition("VmHWM:")[2].split()[:1]
    below = (child for path in folder.glob("task/*/children") for child in path.read_text().split())
    return max([0, *map(int, own), *map(_peak, below)])


def _import_listed(path: str | None) -> None:
    """Import the modules that an earlier process had at the end of the same job."""
    for name in Path(path).read_text().split() if path else ():
        # Some entries of sys.modules are aliases. One that fails here is imported on the clock.
        with contextlib.suppress(ImportError):
            importlib.import_module(name)


def compete(jobs: dict[str, Callable]) -> None:
    """A job returns its answer, or a function that gives it once the clock has stopped.

    Taking the best try leaves out imports, compilation and a cold page cache. A command has only
    one try, so its imports are left out by making them beforehand.
    """
    _import_listed(REQUEST["options"].pop("imports", None))
    tries, tidying = [], 0.0
    for _ in range(REQUEST["repeats"]):
        before = time.perf_counter()
        shutil.rmtree(OUTPUT, ignore_errors=True)
        gc.collect()
        os.sync()
        if REQUEST["way"] == "cold":
            _forget_pages()
        start = time.perf_counter()
        tidying += start - before
        answer = _answer_of(jobs[REQUEST["job"]], **REQUEST["options"])
        tries.append(time.perf_counter() - start)
    ended, modules = time.time() - tidying, list(sys.modules)
    memory = 1024 * max(_peak(os.getpid()), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    answer = answer() if callable(answer) else answer
    measured = {"seconds": min(tries), "ended": ended, "memory": memory, "modules": modules}
    np.savez(REQUEST["answer"], **measured, **answer)


def in_order_of_runs(table: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A query's columns, with each `run` as its number, sorted by that and by any `id`."""
    runs = np.array([int(str(run).rpartition("_")[2]) for run in table["run"]])
    order = np.lexsort([table.get("id", runs), runs])
    return {name: np.asarray(values)[order] for name, values in (table | {"run": runs}).items()}


def store_summary(root: Path, leave_out: tuple[str, ...] = ()) -> dict[str, int]:
    """The size of a Zarr store, and a sum of its values' bits that ignores their order."""
    import zarr

    checksum = 0
    for path in root.rglob("PartType?/*/zarr.json"):
        if path.parent.name not in leave_out:
            array = zarr.open_array(path.parent, mode="r")
            for start in range(0, array.shape[0], 1 << 24):
                values = array[start : start + (1 << 24)]
                checksum += int(values.view(f"u{values.itemsize}").sum(dtype=np.uint64))
    size = sum(path.stat().st_size for path in root.rglob("*") if path.is_file())
    return {"bytes": size, "checksum": checksum % 2**63}
