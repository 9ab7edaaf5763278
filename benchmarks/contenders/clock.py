"""Times the job that the command line names. Runs in every contender's environment."""

import gc
import json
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
CORES = len(os.sched_getaffinity(0))


def compete(jobs: dict[str, Callable]) -> None:
    """A job returns its answer, or a function that gives it once the clock has stopped.

    Taking the best try leaves out imports, compilation and a cold page cache.
    """
    tries = []
    for _ in range(REQUEST["repeats"]):
        shutil.rmtree(OUTPUT, ignore_errors=True)
        gc.collect()
        os.sync()
        start = time.perf_counter()
        answer = jobs[REQUEST["job"]](**REQUEST["options"])
        tries.append(time.perf_counter() - start)
    status = Path("/proc/self/status").read_text()
    own = int(status.partition("VmHWM:")[2].split()[0])
    memory = 1024 * max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    answer = answer() if callable(answer) else answer
    np.savez(REQUEST["answer"], seconds=min(tries), memory=memory, **answer)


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
