"""The trees of Consistent-Trees: `tree_I_J_K.dat` for each sub-volume, and `locations.dat`."""

import itertools
import re
from pathlib import Path

import numpy as np

from camels_lake.errors import SourceError, UnfinishedError, listing
from camels_lake.schema.header import TableHeader
from camels_lake.schema.trees import NONE
from camels_lake.sources.files import Files, entries_of
from camels_lake.sources.forest import SourceForest, follow
from camels_lake.sources.rockstar import probe_list, read_list
from camels_lake.sources.tabular import Fields, end_to_end

_NAME = re.compile(r"(?P<plain>tree_(\d+)_(\d+)_(\d+)\.dat)(\.gz)?")
_LOCATIONS = "locations.dat"
_LINKS = "scale", "id", "desc_id", "num_prog", "mmp?", "Mvir"


def find_trees(folder: Path, run: object) -> list[Files]:
    paths = [Path(entry) for entry in entries_of(folder)]
    if folder / "trees" in paths:
        try:
            paths = [Path(entry) for entry in entries_of(folder / "trees")]
        except SourceError:
            return [Files((folder / "trees" / "tree_0_0_0.dat",))]  # probing this fails it alone
    volumes: dict[str, Path] = {}
    for path in paths:
        if match := _NAME.fullmatch(path.name):
            volumes.setdefault(match["plain"], path)  # rather than its gzipped copy
    listed = [path for path in paths if path.name == _LOCATIONS]
    return [Files((*volumes.values(), *listed))] if volumes else []


def probe_trees(files: Files) -> TableHeader:
    header = probe_list(files.paths[0])
    return TableHeader(0.0, header.size, header.cosmology)


def read_trees(files: Files) -> SourceForest:
    names = {path: match for path in files.paths if (match := _NAME.fullmatch(path.name))}
    roots = _listed_roots(files.paths[-1]) if files.paths[-1].name == _LOCATIONS else None
    _check_volumes(files.paths[0].parent, list(names.values()), roots)
    pieces: dict[str, list[np.ndarray]] = {}
    attributes, first = {}, None
    for path, name in names.items():
        header, columns, attributes[name["plain"]] = read_list(path)
        if absent := [link for link in (*_LINKS, "phantom") if link not in columns]:
            raise SourceError(f"{path} is not a tree file: it has no {listing(absent)}.")
        if (first := first or (header, list(columns))) != (header, list(columns)):
            raise SourceError(
                f"{path} differs from {files.paths[0].name} in its columns, box or cosmology. "
                "Replace the one that is of another run."
            )
        if roots is not None:
            _check_roots(path, columns, roots.get(name["plain"], []))
        for column, values in columns.items():
            pieces.setdefault(column, []).append(values)
    fields: Fields = {name: end_to_end(parts) for name, parts in pieces.items()}
    scales, ids, links, counts, is_main, masses = (np.asarray(fields[name]) for name in _LINKS)
    [descendant] = follow(files.paths[0], "id", ids, links)
    _check_links(files.paths[0].parent, ids, links, descendant, counts)
    progenitor = _main_progenitors(descendant, is_main != 0, masses)
    about, phantoms = (
        (files.paths[0], probe_trees(files), attributes),
        np.asarray(fields["phantom"]),
    )
    return SourceForest(*about, fields, scales, ids, descendant, progenitor, phantoms=phantoms != 0)


def _listed_roots(path: Path) -> dict[str, list[int]]:
    """The IDs of the trees in each file."""
    roots: dict[str, list[int]] = {}
    try:
        lines = path.read_text("utf-8-sig", "replace").splitlines()
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from error
    for number, words in enumerate(map(str.split, lines), 1):
        if not words or words[0].startswith("#"):
            continue
        if len(words) < 4 or not words[0].isdecimal() or not words[3].endswith(".dat"):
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


def _check_roots(path: Path, columns: dict[str, np.ndarray], listed: list[int]) -> None:
    roots = columns["id"][columns["desc_id"] == NONE]
    if sorted(roots.tolist()) != sorted(listed):
        raise SourceError(
            f"{path} holds {len(roots):,} trees, which are not the {len(listed):,} that "
            f"{_LOCATIONS} lists for it. Copy both again."
        )


def _check_links(
    folder: Path, ids: np.ndarray, links: np.ndarray, descendant: np.ndarray, counts: np.ndarray
) -> None:
    """A file that is cut at the end of a line in its last tree has the right number of trees."""
    found = np.bincount(descendant[descendant != NONE], minlength=len(ids))
    gaps = {"descendant": (links != NONE) & (descendant == NONE), "progenitors": found < counts}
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
    linked = np.flatnonzero(descendant != NONE)
    progenitor = np.full(len(descendant), NONE)
    progenitor[descendant[linked]] = linked
    rivals = linked[np.bincount(descendant[linked])[descendant[linked]] > 1]
    rivals = rivals[np.lexsort((-masses[rivals], ~is_main[rivals]))]
    contested, best = np.unique(descendant[rivals], return_index=True)
    progenitor[contested] = rivals[best]
    return progenitor
