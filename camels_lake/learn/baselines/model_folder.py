"""A model's folder, which belongs to one set and one choice of settings."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import msgspec
import numpy as np

from camels_lake.errors import SourceError, UsageError, listing
from camels_lake.export.files import atomic_output, report_write_errors
from camels_lake.learn.sets.base import TrainingSet

PLAN, SET, WEIGHTS = "model.json", "set", "weights.safetensors"
SEARCH, TRIAL = "search.json", "trial-"


class Plan(msgspec.Struct):
    model: str
    settings: dict[str, Any]
    set: str  # its fingerprint


def fingerprint(data: TrainingSet) -> str:
    """Of all that training sees, but not of where the lake is."""
    about = msgspec.to_builtins([data.kind, data.labels, data.split, data.recipe])
    digest = hashlib.sha256(json.dumps(about, sort_keys=True).encode())
    for group in (data.columns, data.shared, data.normalisation):
        for name in sorted(group):
            digest.update(name.encode() + np.ascontiguousarray(group[name]).tobytes())
    return digest.hexdigest()


def read_plan(path: Path) -> Plan:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Plan)
    except (OSError, msgspec.MsgspecError) as error:
        raise SourceError(f"{path.parent} is not a model's folder: {error}") from error


@contextmanager
def claimed(path: Path, plan: Plan) -> Iterator[None]:
    """Sole use of the folder of `path`, which is empty or has this very plan in that file."""
    folder = path.parent
    with report_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if not path.exists() and any(not file.name.startswith(".") for file in folder.iterdir()):
            raise UsageError(f"{folder} holds other files. Choose another output.")
        try:
            held = filelock.FileLock(folder / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UsageError(f"Something else is training in {folder} right now.") from None
    with held:
        if path.exists():
            _check_same(read_plan(path), plan, folder)
        else:
            with atomic_output(path, overwrite=False) as draft:
                draft.write_bytes(msgspec.json.format(msgspec.json.encode(plan)) + b"\n")
        yield


def _check_same(earlier: Plan, plan: Plan, folder: Path) -> None:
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
