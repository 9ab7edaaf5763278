"""Read the merger trees of Consistent-Trees.

A run has one text file `tree_I_J_K.dat` for each sub-volume, and their index `locations.dat`.
"""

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
from camels_lake.schema.products import PRODUCTS
from camels_lake.schema.trees import NO_NODE
from camels_lake.sources.files import FileSet, SourceFolder
from camels_lake.sources.formats.small_text import read_lines
from camels_lake.sources.products.rockstar_text import (
    WHOLE_NUMBER,
    kind_of_text,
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

_FILE_NAME = re.compile(r"(?P<plain>tree_(\d+)_(\d+)_(\d+)\.dat)(\.gz)?")
_LOCATIONS_FILE = "locations.dat"
_REQUIRED_COLUMNS = "scale", "id", "desc_id", "num_prog", "mmp?", "phantom"
# Memory needs, counted in columns: for sorting the nodes, and at least for reading other columns.
_WORKING_COLUMNS, _MIN_READ_COLUMNS = 24, 8


def find_trees(folder: SourceFolder, run: object) -> list[FileSet]:
    """Return a list of one file set with all of a run's tree files, or [] if it has none.

    They are taken from a subfolder such as `trees` if there is one, and otherwise from `folder`. A
    plain file is preferred to its gzipped copy, and `locations.dat` comes last. `run` is unused.
    """
    paths = folder.paths
    if name := next(filter(folder.entries.get, PRODUCTS["consistent_trees"].subfolders), None):
        if not (subfolder := folder.subfolder(name)):
            # Probing this file will raise the error later, which then fails only this product.
            return [folder.file_set([folder.path / name / "tree_0_0_0.dat"])]
        paths = subfolder.paths
    subvolumes: dict[str, Path] = {}
    for path in paths:
        if match := _FILE_NAME.fullmatch(path.name):
            # A plain file sorts before its gzipped copy, and so is preferred.
            subvolumes.setdefault(match["plain"], path)
    locations = [path for path in paths if path.name == _LOCATIONS_FILE]
    return [folder.file_set([*subvolumes.values(), *locations])] if subvolumes else []


def recognise_trees(folder: SourceFolder, name: str) -> FileSet | None:
    """Return the file set of a file of any name if it holds Consistent-Trees' trees, or None."""
    path = folder.path / name
    return folder.file_set([path]) if kind_of_text(path, folder.filesystem) == "tree" else None


def probe_trees(files: FileSet) -> TableHeader:
    """Return the box size and cosmology from the comments at the top of the first tree file."""
    header = probe_rockstar_text(files.paths[0], files.filesystem)
    return TableHeader(0.0, header.size, header.cosmology)


def read_trees(files: FileSet) -> SourceForest:
    """Parse and check a run's tree files, and return their nodes with links as row numbers.

    If not all columns fit in memory, only those that link the nodes are kept. The others are lazy,
    and parse the text again when they are loaded.
    """
    first_path = files.paths[0]
    paths = [path for path in files.paths if path.name != _LOCATIONS_FILE]
    roots = _read_locations(files.paths[-1]) if len(paths) < len(files.paths) else None
    if matches := [match for path in paths if (match := _FILE_NAME.fullmatch(path.name))]:
        _check_all_subvolumes_present(first_path.parent, matches, roots)
    dtypes = _common_column_types(paths)
    # Under another mass definition than the virial one, the mass has that definition's name.
    mass_name = next((name[4:] for name in dtypes if name.lower().startswith("sam_")), "Mvir")
    required = *_REQUIRED_COLUMNS, rockstar_name(mass_name)
    if absent := [name for name in required if name not in dtypes]:
        raise SourceError(f"{first_path} is not a tree file: it has no {listing(absent)}.")

    # A number takes about as many bytes in text as in memory.
    column_bytes = max(1, files.unpacked_size() // len(dtypes))
    spare_columns = memory.budget // column_bytes - _WORKING_COLUMNS
    keep = None if spare_columns >= len(dtypes) - len(required) else required
    pieces: dict[str, list[np.ndarray | LazyField]] = defaultdict(list)
    attributes = {}
    min_bytes = (_WORKING_COLUMNS + _MIN_READ_COLUMNS) * column_bytes
    with memory.reserve(min_bytes, f"Reading {first_path}"):
        for path in paths:
            plain_name = path.name.removesuffix(".gz")
            _, columns, attributes[plain_name] = read_rockstar_text(path, keep)
            if roots is not None:
                _check_roots(path, columns, roots.get(plain_name, []))
            for name, values in columns.items():
                pieces[name].append(values)
    parsed: TableFields = {name: concatenate_lazily(parts) for name, parts in pieces.items()}

    scale_factors, ids, descendant_ids, progenitor_counts, is_main, phantoms, masses = (
        np.asarray(parsed[name]) for name in required
    )
    [descendant] = links_to_rows(first_path, "id", ids, descendant_ids)
    _check_links_complete(first_path.parent, ids, descendant_ids, descendant, progenitor_counts)
    progenitor = _main_progenitors(descendant, is_main != 0, masses)

    unparsed = {name: dtype for name, dtype in dtypes.items() if name not in parsed}
    reader = _MultiPassReader(paths, unparsed, spare_columns // 2)
    fields: TableFields = {
        name: parsed.get(
            name, LazyField(ids.shape, np.dtype(dtype), partial(reader.load_column, name))
        )
        for name, dtype in dtypes.items()
    }
    return SourceForest(
        first_path,
        probe_trees(files),
        attributes,
        fields,
        scale_factors,
        ids,
        descendant,
        progenitor,
        phantoms=phantoms != 0,
    )


class _MultiPassReader:
    """Loads the columns of trees that do not fit in memory, a few for each pass over the text."""

    def __init__(self, paths: list[Path], dtypes: dict[str, str], columns_per_pass: int) -> None:
        self._paths, self._dtypes, self._columns_per_pass = paths, dtypes, columns_per_pass
        self._unread, self._lock = list(dtypes), threading.Lock()
        self._ready: dict[str, list[np.ndarray | LazyField]] = {}

    def load_column(self, name: str) -> np.ndarray:
        """Return one column, parsing all the files again unless an earlier pass has read it.

        A pass also reads some unread columns of the same dtype, and keeps each until it is
        requested.
        """
        with self._lock:
            if name not in self._ready:
                # A packed table is written one dtype after another.
                same_dtype = (
                    other for other in self._unread if self._dtypes[other] == self._dtypes[name]
                )
                batch = list(dict.fromkeys([name, *same_dtype]))[: self._columns_per_pass]
                self._unread = [other for other in self._unread if other not in batch]
                parts = [read_rockstar_text(path, batch)[1] for path in self._paths]
                self._ready |= {other: [part[other] for part in parts] for other in batch}
            return np.asarray(concatenate_lazily(self._ready.pop(name)))


def _common_column_types(paths: list[Path]) -> dict[str, str]:
    """Return each column's dtype. Raise `SourceError` if the files' columns or headers differ."""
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


def _read_locations(path: Path) -> dict[str, list[int]]:
    """Read `locations.dat`, and return the root IDs of the trees in each file, by file name."""
    roots: dict[str, list[int]] = {}
    for number, tokens in enumerate(map(str.split, read_lines(path)), 1):
        if not tokens or tokens[0].startswith("#"):
            continue
        if (
            len(tokens) < 4
            or not WHOLE_NUMBER.fullmatch(tokens[0])
            or not tokens[3].endswith(".dat")
        ):
            raise SourceError(
                f"{path}, line {number}, is not `TreeRootID FileID Offset Filename`. Copy it again."
            )
        roots.setdefault(Path(tokens[3]).name, []).append(int(tokens[0]))
    return roots


def _check_all_subvolumes_present(
    folder: Path, matches: list[re.Match[str]], roots: dict[str, list[int]] | None
) -> None:
    """Raise `UnfinishedError` if the tree file of a sub-volume is missing.

    `roots` names the expected files. Without it, the files' indices must fill a cube.
    """
    present = {match["plain"] for match in matches}
    if roots is None:
        side = 1 + max(int(index) for match in matches for index in match.group(2, 3, 4))
        cube = itertools.product(range(min(side, len(present) + 1)), repeat=3)
        expected = (f"tree_{i}_{j}_{k}.dat" for i, j, k in cube)
    else:
        expected = (name for name in roots)
    for name in expected:
        if name not in present:
            raise UnfinishedError(
                f"{folder} is incomplete: the sub-volume {name} is missing. "
                "Restore it and run again."
            )


def _check_roots(path: Path, columns: TableFields, listed_roots: list[int]) -> None:
    """Raise `SourceError` unless a file's roots are those that `locations.dat` lists for it."""
    roots = np.asarray(columns["id"])[np.asarray(columns["desc_id"]) == NO_NODE]
    if sorted(roots.tolist()) != sorted(listed_roots):
        raise SourceError(
            f"{path} holds {len(roots):,} trees, which are not the {len(listed_roots):,} that "
            f"{_LOCATIONS_FILE} lists for it. Copy both again."
        )


def _check_links_complete(
    folder: Path,
    ids: np.ndarray,
    descendant_ids: np.ndarray,
    descendant: np.ndarray,
    progenitor_counts: np.ndarray,
) -> None:
    """Raise `UnfinishedError` if a node's descendant, or any of its progenitors, is missing.

    This catches a file that is cut at a line end within its last tree, and so has all its roots.
    """
    actual_counts = np.bincount(descendant[descendant != NO_NODE], minlength=len(ids))
    is_missing = {
        "descendant": (descendant_ids != NO_NODE) & (descendant == NO_NODE),
        "progenitors": actual_counts < progenitor_counts,
    }
    for relatives, rows in is_missing.items():
        if rows.any():
            raise UnfinishedError(
                f"{folder} is incomplete: it lacks the {relatives} of halo {ids[rows][0]}. "
                "Copy the trees again."
            )


def _main_progenitors(
    descendant: np.ndarray, is_main: np.ndarray, masses: np.ndarray
) -> np.ndarray:
    """Return the row of each node's main progenitor, or `NO_NODE`.

    It is the progenitor flagged `mmp?`. If several or none are flagged, the most massive one wins.
    """
    linked = np.flatnonzero(descendant != NO_NODE)
    progenitor = np.full(len(descendant), NO_NODE)
    progenitor[descendant[linked]] = linked
    rivals = linked[np.bincount(descendant[linked])[descendant[linked]] > 1]
    rivals = rivals[np.lexsort((-masses[rivals], ~is_main[rivals]))]
    contested, best = np.unique(descendant[rivals], return_index=True)
    progenitor[contested] = rivals[best]
    return progenitor
