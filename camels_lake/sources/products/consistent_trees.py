"""The trees of Consistent-Trees: `tree_I_J_K.dat` for each sub-volume, and `locations.dat`."""

import itertools
import re
import threading
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from camels_lake.errors import SourceError, UnfinishedError, listing
from camels_lake.runtime.memory import memory
from camels_lake.schema.halos import rockstar_name
from camels_lake.schema.header import TableHeader
from camels_lake.schema.trees import NO_NODE
from camels_lake.sources.files import FileSet, list_folder
from camels_lake.sources.formats.small_text import read_lines
from camels_lake.sources.products.rockstar_text import (
    WHOLE_NUMBER,
    probe_rockstar_text,
    read_column_types,
    read_rockstar_text,
)
from camels_lake.sources.reader_output import (
    LazyField,
    SourceForest,
    TableFields,
    concatenate_lazily,
    links_to_rows,
)

_NAME = re.compile(r"(?P<plain>tree_(\d+)_(\d+)_(\d+)\.dat)(\.gz)?")
_LOCATIONS = "locations.dat"
_LINKS = "scale", "id", "desc_id", "num_prog", "mmp?", "phantom"
# Memory, in columns: what putting the nodes in order takes, and the least for reading the others.
_WORKING_COLUMNS, _FEWEST = 24, 8


def find_trees(folder: Path, run: object) -> list[FileSet]:
    paths = [Path(entry) for entry in list_folder(folder)]
    if folder / "trees" in paths:
        try:
            paths = [Path(entry) for entry in list_folder(folder / "trees")]
        except SourceError:
            return [FileSet((folder / "trees" / "tree_0_0_0.dat",))]  # probing this fails it alone
    volumes: dict[str, Path] = {}
    for path in paths:
        if match := _NAME.fullmatch(path.name):
            volumes.setdefault(match["plain"], path)  # rather than its gzipped copy
    listed = [path for path in paths if path.name == _LOCATIONS]
    return [FileSet((*volumes.values(), *listed))] if volumes else []


def probe_trees(files: FileSet) -> TableHeader:
    header = probe_rockstar_text(files.paths[0])
    return TableHeader(0.0, header.size, header.cosmology)


def read_trees(files: FileSet) -> SourceForest:
    names = {path: match for path in files.paths if (match := _NAME.fullmatch(path.name))}
    roots = _listed_roots(files.paths[-1]) if files.paths[-1].name == _LOCATIONS else None
    _check_volumes(files.paths[0].parent, list(names.values()), roots)
    dtypes = _common_columns(list(names))
    # Under another mass definition than the virial one, the mass has that definition's name.
    mass = next((name[4:] for name in dtypes if name.lower().startswith("sam_")), "Mvir")
    needed = *_LINKS, rockstar_name(mass)
    if absent := [name for name in needed if name not in dtypes]:
        raise SourceError(f"{files.paths[0]} is not a tree file: it has no {listing(absent)}.")
    column_bytes = max(1, files.unpacked_size() // len(dtypes))  # a number is as long in text
    room = memory.budget // column_bytes - _WORKING_COLUMNS
    pieces: dict[str, list[np.ndarray | LazyField]] = defaultdict(list)
    attributes = {}
    with memory.reserve((_WORKING_COLUMNS + _FEWEST) * column_bytes, f"Reading {files.paths[0]}"):
        keep = None if room >= len(dtypes) - len(needed) else needed
        for path, name in names.items():
            _, columns, attributes[name["plain"]] = read_rockstar_text(path, keep)
            if roots is not None:
                _check_roots(path, columns, roots.get(name["plain"], []))
            for column, values in columns.items():
                pieces[column].append(values)
    held: TableFields = {name: concatenate_lazily(parts) for name, parts in pieces.items()}
    scales, ids, links, counts, is_main, phantoms, masses = (np.asarray(held[n]) for n in needed)
    [descendant] = links_to_rows(files.paths[0], "id", ids, links)
    _check_links(files.paths[0].parent, ids, links, descendant, counts)
    progenitor = _main_progenitors(descendant, is_main != 0, masses)
    later = _Passes(list(names), {n: t for n, t in dtypes.items() if n not in held}, room // 2)
    fields: TableFields = {
        name: held.get(name, LazyField(ids.shape, np.dtype(dtype), partial(later.take, name)))
        for name, dtype in dtypes.items()
    }
    about = files.paths[0], probe_trees(files), attributes
    return SourceForest(*about, fields, scales, ids, descendant, progenitor, phantoms=phantoms != 0)


class _Passes:
    """Serves the columns of trees that do not fit in memory, parsing the text again for a few."""

    def __init__(self, paths: list[Path], dtypes: dict[str, str], at_once: int) -> None:
        self._paths, self._dtypes, self._at_once = paths, dtypes, at_once
        self._unread, self._lock = list(dtypes), threading.Lock()
        self._ready: dict[str, list[np.ndarray | LazyField]] = {}

    def take(self, name: str) -> np.ndarray:
        with self._lock:
            if name not in self._ready:
                # A sheet is written type by type.
                alike = (n for n in self._unread if self._dtypes[n] == self._dtypes[name])
                batch = list(dict.fromkeys([name, *alike]))[: self._at_once]
                self._unread = [other for other in self._unread if other not in batch]
                parts = [read_rockstar_text(path, batch)[1] for path in self._paths]
                self._ready |= {other: [part[other] for part in parts] for other in batch}
            return np.asarray(concatenate_lazily(self._ready.pop(name)))


def _common_columns(paths: list[Path]) -> dict[str, str]:
    first, *others = (
        (probe_rockstar_text(path), list(read_column_types(path).items())) for path in paths
    )
    for path, other in zip(paths[1:], others, strict=True):
        if other != first:
            raise SourceError(
                f"{path} differs from {paths[0].name} in its columns, box or cosmology. "
                "Replace the one that is of another run."
            )
    return dict(first[1])


def _listed_roots(path: Path) -> dict[str, list[int]]:
    """The IDs of the trees in each file."""
    roots: dict[str, list[int]] = {}
    for number, words in enumerate(map(str.split, read_lines(path)), 1):
        if not words or words[0].startswith("#"):
            continue
        if len(words) < 4 or not WHOLE_NUMBER.fullmatch(words[0]) or not words[3].endswith(".dat"):
            raise SourceError(
                f"{path}, line {number}, is not `TreeRootID FileID Offset Filename`. Copy it again."
            )
        roots.setdefault(Path(words[3]).name, []).append(int(words[0]))
    return roots


def _check_volumes(
    folder: Path, names: list[re.Match[str]], roots: dict[str, list[int]] | None
) -> None:
    held = {name["plain"] for name in names}
    if roots is None:  # then the sub-volumes must fill a cube
        side = 1 + max(int(index) for name in names for index in name.group(2, 3, 4))
        cube = itertools.product(range(min(side, len(held) + 1)), repeat=3)
        absent = (name for at in cube if (name := "tree_{}_{}_{}.dat".format(*at)) not in held)
    else:
        absent = (name for name in roots if name not in held)
    if lacking := next(absent, None):
        raise UnfinishedError(
            f"{folder} is incomplete: the sub-volume {lacking} is missing. "
            "Restore it and run again."
        )


def _check_roots(path: Path, columns: TableFields, listed: list[int]) -> None:
    roots = np.asarray(columns["id"])[np.asarray(columns["desc_id"]) == NO_NODE]
    if sorted(roots.tolist()) != sorted(listed):
        raise SourceError(
            f"{path} holds {len(roots):,} trees, which are not the {len(listed):,} that "
            f"{_LOCATIONS} lists for it. Copy both again."
        )


def _check_links(
    folder: Path, ids: np.ndarray, links: np.ndarray, descendant: np.ndarray, counts: np.ndarray
) -> None:
    """A file that is cut at the end of a line in its last tree has the right number of trees."""
    found = np.bincount(descendant[descendant != NO_NODE], minlength=len(ids))
    gaps = {
        "descendant": (links != NO_NODE) & (descendant == NO_NODE),
        "progenitors": found < counts,
    }
    for relatives, rows in gaps.items():
        if rows.any():
            raise UnfinishedError(
                f"{folder} is incomplete: it lacks the {relatives} of halo {ids[rows][0]}. "
                "Copy the trees again."
            )


def _main_progenitors(
    descendant: np.ndarray, is_main: np.ndarray, masses: np.ndarray
) -> np.ndarray:
    """The one that is flagged `mmp?`; among several or none, the most massive."""
    linked = np.flatnonzero(descendant != NO_NODE)
    progenitor = np.full(len(descendant), NO_NODE)
    progenitor[descendant[linked]] = linked
    rivals = linked[np.bincount(descendant[linked])[descendant[linked]] > 1]
    rivals = rivals[np.lexsort((-masses[rivals], ~is_main[rivals]))]
    contested, best = np.unique(descendant[rivals], return_index=True)
    progenitor[contested] = rivals[best]
    return progenitor
