"""A training set as a folder: one JSON file and one of plain arrays."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from camels_lake.errors import SourceError, UsageError, check_flags
from camels_lake.export.files import report_write_errors, staging_folder
from camels_lake.learn.sets.base import TrainingSet
from camels_lake.learn.sets.graphs import GraphsSet
from camels_lake.learn.sets.labels import Labels
from camels_lake.learn.sets.maps import MapsSet
from camels_lake.learn.sets.profiles import ProfilesSet
from camels_lake.learn.sets.spectra import SpectraSet
from camels_lake.learn.sets.split import Split, check_apart

_KINDS = {kind.kind: kind for kind in (SpectraSet, MapsSet, GraphsSet, ProfilesSet)}
_ABOUT, _ARRAYS = "set.json", "arrays.npz"
_GROUPS = "columns", "shared", "normalisation"
_FORMAT = 1


class _About(msgspec.Struct):
    format: int
    kind: str
    labels: Labels
    split: Split
    recipe: dict[str, Any]
    source: dict[str, Any]


def save_set(data: TrainingSet, folder: str | os.PathLike[str], overwrite: bool) -> None:
    check_flags({"overwrite": overwrite}, "overwrite")
    path = Path(folder).resolve()
    about = _About(_FORMAT, data.kind, data.labels, data.split, data.recipe, data.source)
    arrays = {f"{g}.{name}": array for g in _GROUPS for name, array in getattr(data, g).items()}
    with staging_folder(path.parent) as drafts, report_write_errors(path):
        (draft := drafts / "new").mkdir()
        (draft / _ABOUT).write_text(json.dumps(msgspec.to_builtins(about), indent=1) + "\n")
        np.savez(draft / _ARRAYS, allow_pickle=False, **arrays)
        held = {file.name for file in path.iterdir()} if path.exists() else set()
        if held - {_ABOUT, _ARRAYS}:
            raise UsageError(f"{path} holds other files than a training set's. Choose another.")
        if held and not overwrite:
            raise UsageError(f"{path} holds a training set. Pass overwrite=True to replace it.")
        if held:
            path.rename(drafts / "old")
        draft.replace(path)


def open_set(folder: str | os.PathLike[str]) -> Any:
    """A set as it was saved, with its split, normalisation and recipe. Nothing is unpickled.

    A set of maps opens its lake when it first reads; `MapsSet.reading_from` names another place.
    """
    path = Path(folder)
    try:
        about = msgspec.json.decode((path / _ABOUT).read_bytes(), type=_About)
        if about.format != _FORMAT:
            raise ValueError(f"its format is {about.format}, and this version reads {_FORMAT}")
        groups: dict[str, Any] = {group: {} for group in _GROUPS}
        with (path / _ARRAYS).open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            for key in arrays:
                group, _, name = key.partition(".")
                groups[group][name] = arrays[key]
        check_apart(groups["columns"])
        return _KINDS[about.kind](about.labels, about.split, about.recipe, about.source, **groups)
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile, msgspec.MsgspecError) as e:
        raise SourceError(f"{path} is not a whole training set ({e}). Save it again.") from e
