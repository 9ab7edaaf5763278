"""The folder in which a training set is saved: a JSON header and a file of plain arrays."""

import json
import os
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from camels_lake.errors import UsageError
from camels_lake.export.files import report_write_errors, staging_folder
from camels_lake.learn.sets.labels import Labels
from camels_lake.learn.sets.split import Split

FORMAT = 1
ARRAY_GROUPS = "columns", "shared", "normalisation"  # the attributes of a set that hold arrays
_HEADER_FILE, _ARRAYS_FILE = "set.json", "arrays.npz"

ArrayGroups = dict[str, dict[str, np.ndarray]]


class SetHeader(msgspec.Struct):
    """The contents of `set.json`: everything about a training set except its arrays."""

    format: int
    kind: str
    labels: Labels
    split: Split
    recipe: dict[str, Any]
    source: dict[str, Any]


def write_set(
    folder: str | os.PathLike[str], header: SetHeader, groups: ArrayGroups, overwrite: bool
) -> None:
    """Write a set's header and arrays as `folder`, which appears whole or not at all.

    A UsageError is raised if the folder has other files, or has a set and `overwrite` is False.
    """
    path = Path(folder).resolve()
    arrays = {
        f"{group}.{name}": array for group in ARRAY_GROUPS for name, array in groups[group].items()
    }
    with staging_folder(path.parent) as staging, report_write_errors(path):
        draft = staging / "new"
        draft.mkdir()
        (draft / _HEADER_FILE).write_text(json.dumps(msgspec.to_builtins(header), indent=1) + "\n")
        np.savez(draft / _ARRAYS_FILE, allow_pickle=False, **arrays)
        existing = {file.name for file in path.iterdir()} if path.exists() else set()
        if existing - {_HEADER_FILE, _ARRAYS_FILE}:
            raise UsageError(
                f"{path} contains other files than those of a training set. Choose another folder."
            )
        if existing and not overwrite:
            raise UsageError(f"{path} contains a training set. Pass overwrite=True to replace it.")
        if existing:
            path.rename(staging / "old")
        draft.replace(path)


def read_set(folder: Path) -> tuple[SetHeader, ArrayGroups]:
    """Return the header of a saved set, and its arrays by group and name. Nothing is unpickled."""
    header = msgspec.json.decode((folder / _HEADER_FILE).read_bytes(), type=SetHeader)
    if header.format != FORMAT:
        raise ValueError(f"its format is {header.format}, and this version reads {FORMAT}")
    groups: ArrayGroups = {group: {} for group in ARRAY_GROUPS}
    with (folder / _ARRAYS_FILE).open("rb") as file, np.load(file, allow_pickle=False) as arrays:
        for key in arrays:
            group, _, name = key.partition(".")
            groups[group][name] = arrays[key]
    return header, groups
