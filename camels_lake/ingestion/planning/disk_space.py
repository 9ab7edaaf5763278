"""Checking that an ingestion and its scratch files fit on their disks."""

import heapq
from pathlib import Path

from camels_lake.errors import byte_size
from camels_lake.execution.tasks import items_at_once
from camels_lake.ingestion.planning.plan import RunPlan
from camels_lake.store.storage import Folder, Storage, nearest_existing


def peak_scratch_bytes(plans: list[RunPlan]) -> int:
    """Return the scratch bytes that the plans need if their largest conversions run together."""
    sizes = [size for plan in plans for size in plan.scratch_sizes]
    limit = next(
        (
            conversion.files.filesystem.connections
            for plan in plans
            for conversion, _ in plan.conversions
        ),
        None,
    )
    return sum(heapq.nlargest(items_at_once(limit), sizes))


def describe_shortage(storage: Storage, written: int, scratch: Path, scratch_bytes: int) -> str:
    """Return a message if the lake's new bytes or the scratch bytes do not fit, or else ""."""
    same_disk = isinstance(storage, Folder) and _disk_id(storage.root) == _disk_id(scratch)
    beside_lake = scratch_bytes if same_disk else 0
    if written + beside_lake > (free := storage.free_bytes()):
        beside = f" and use {byte_size(beside_lake)} of scratch space" if beside_lake else ""
        return (
            f"The job would write about {byte_size(written)}{beside}, but {storage.location} has "
            f"{byte_size(free)} free. Choose fewer runs, snapshots, products or fields (--fields "
            "mass). `camels-lake gc LAKE --grace 0` frees what killed jobs left behind."
        )
    if not same_disk and scratch_bytes and scratch_bytes > (free := Folder(scratch).free_bytes()):
        return (
            f"The job would use {byte_size(scratch_bytes)} of scratch space, but {scratch} has "
            f"{byte_size(free)} free. Name another --scratch."
        )
    return ""


def _disk_id(path: Path) -> int:
    """Return the ID of the file system on which a path lies, or would lie once it is made."""
    return nearest_existing(path).stat().st_dev
