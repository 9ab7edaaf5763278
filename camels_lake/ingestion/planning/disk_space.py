"""Whether an ingestion fits on the disk, with its scratch space."""

import heapq
from pathlib import Path

from camels_lake.errors import byte_size
from camels_lake.execution.tasks import items_at_once
from camels_lake.ingestion.planning.plan import RunPlan
from camels_lake.store.storage import Folder, Storage, nearest_existing


def peak_scratch_bytes(plans: list[RunPlan]) -> int:
    """At worst, the largest units are in progress together."""
    sizes = [size for plan in plans for size in plan.scratch_sizes]
    limit = next((job.files.max_concurrent for plan in plans for job, _ in plan.conversions), None)
    return sum(heapq.nlargest(items_at_once(limit), sizes))


def describe_shortage(storage: Storage, written: int, scratch: Path, held: int) -> str:
    """Why `written` bytes in the lake and `held` in scratch do not fit, or nothing if they do."""
    shared = isinstance(storage, Folder) and _disk_id(storage.root) == _disk_id(scratch)
    if written + shared * held > (free := storage.free_bytes()):
        beside = f" and use {byte_size(held)} of scratch space" * bool(shared and held)
        return (
            f"The job would write about {byte_size(written)}{beside}, but {storage.location} has "
            f"{byte_size(free)} free. Choose fewer runs, snapshots, products or fields (--fields "
            "mass). `camels-lake gc LAKE --grace 0` frees what killed jobs left behind."
        )
    if not shared and held and held > (free := Folder(scratch).free_bytes()):
        return (
            f"The job would use {byte_size(held)} of scratch space, but {scratch} has "
            f"{byte_size(free)} free. Name another --scratch."
        )
    return ""


def _disk_id(path: Path) -> int:
    return nearest_existing(path).stat().st_dev
