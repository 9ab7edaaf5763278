"""The folder of a model or a search, which belongs to one training set and one set of settings."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from camels_lake.errors import SourceError, UsageError, listing
from camels_lake.export.files import atomic_output, report_write_errors
from camels_lake.learn.sets.base import TrainingSet
from camels_lake.runtime.file_locks import try_lock

PLAN_FILE, SET_FOLDER, WEIGHTS_FILE = "model.json", "set", "weights.safetensors"
SEARCH_PLAN_FILE, TRIAL_PREFIX = "search.json", "trial-"


class TrainingPlan(msgspec.Struct):
    """The record of what a folder is for: the model's name, its settings and its training set."""

    model: str
    settings: dict[str, Any]
    set: str  # the set's fingerprint


def set_fingerprint(data: TrainingSet) -> str:
    """Return a hash of all that training sees of a set, which leaves out where its lake is."""
    description = msgspec.to_builtins([data.kind, data.labels, data.split, data.recipe])
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for group in (data.columns, data.shared, data.normalisation):
        for name in sorted(group):
            digest.update(name.encode() + np.ascontiguousarray(group[name]).tobytes())
    return digest.hexdigest()


def read_plan(plan_path: Path) -> TrainingPlan:
    """Return the plan in the file `plan_path`, or raise a SourceError if there is no valid one."""
    try:
        return msgspec.json.decode(plan_path.read_bytes(), type=TrainingPlan)
    except (OSError, msgspec.MsgspecError) as error:
        raise SourceError(f"{plan_path.parent} is not a model's folder: {error}") from error


@contextmanager
def claim_folder(plan_path: Path, plan: TrainingPlan) -> Iterator[None]:
    """Lock the folder of `plan_path` for the block, and record `plan` in that file if it is new.

    A folder that is locked already, has another plan, or has files but no plan is refused. On a
    file system without locks, the block runs without one.
    """
    folder = plan_path.parent
    with ExitStack() as lock:
        with report_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            visible_files = (file for file in folder.iterdir() if not file.name.startswith("."))
            if not plan_path.exists() and any(visible_files):
                raise UsageError(f"{folder} contains other files. Choose another output.")
            if lock.enter_context(try_lock(folder / ".lock")) == "busy":
                raise UsageError(f"Something else is training in {folder} right now.")
        if plan_path.exists():
            _check_same_plan(read_plan(plan_path), plan, folder)
        else:
            with atomic_output(plan_path, overwrite=False) as draft:
                draft.write_bytes(msgspec.json.format(msgspec.json.encode(plan)) + b"\n")
        yield


def _check_same_plan(earlier: TrainingPlan, plan: TrainingPlan, folder: Path) -> None:
    """Raise a UsageError that names the difference, unless `plan` equals the `earlier` one."""
    if earlier == plan:
        return
    if earlier.set != plan.set:
        reason = "another training set"
    elif earlier.model != plan.model:
        reason = f"the model {earlier.model}"
    else:
        names = earlier.settings | plan.settings
        changed = (name for name in names if earlier.settings.get(name) != plan.settings.get(name))
        reason = listing(f"{name}={earlier.settings.get(name)}" for name in changed)
    raise UsageError(
        f"{folder} was begun with {reason}, so it cannot be resumed like this. "
        "Choose another output, or delete that folder."
    )
