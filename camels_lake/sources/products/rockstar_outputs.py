"""Group and read Rockstar's halo catalogs by output: an hlist, an out list and binary chunks."""

import math
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from camels_lake.errors import SourceError
from camels_lake.schema.header import Attributes, TableHeader
from camels_lake.schema.outputs import matching_output
from camels_lake.schema.products import PRODUCTS
from camels_lake.sources.files import FileSet, SourceFolder, pieces_of_named_file
from camels_lake.sources.filesystem import FileSystem
from camels_lake.sources.products.rockstar_binary import (
    is_rockstar_binary,
    probe_binary,
    read_binary,
)
from camels_lake.sources.products.rockstar_text import (
    kind_of_text,
    probe_rockstar_text,
    read_rockstar_text,
)
from camels_lake.sources.reader_output import TableFields, TableSet

_HLIST_NAME = re.compile(r"hlist_(\d+\.\d+)\.list(\.gz)?")
_OUT_NAME = re.compile(r"out_(\d+)\.list(\.gz)?")
_BINARY_NAME = re.compile(r"halos_(\d+)\.\d+\.bin")
_TOLERANCE = PRODUCTS["rockstar"].tolerance


def find_outputs(folder: SourceFolder, run: object) -> list[FileSet]:
    """Return the files of each Rockstar output in a run's folder and its product subfolders.

    Out lists and binary chunks are grouped by their number. An hlist has no number, so it joins
    the group that has its scale factor, or else stands alone.
    """
    paths, unreadable = folder.paths, []
    for name in filter(folder.entries.get, PRODUCTS["rockstar"].subfolders):
        if subfolder := folder.subfolder(name):
            paths = [*subfolder.paths, *paths]
        else:  # Probing the folder will raise an error later, which the other outputs survive.
            unreadable.append(folder.file_set([folder.path / name]))
    # A plain list sorts before its gzipped copy, and only the first of the two is read.
    hlists: dict[float, Path] = {}
    numbered: dict[int, list[Path]] = defaultdict(list)
    for path in paths:
        if match := _HLIST_NAME.fullmatch(path.name):
            hlists.setdefault(float(match[1]), path)
        elif match := _OUT_NAME.fullmatch(path.name) or _BINARY_NAME.fullmatch(path.name):
            group = numbered[int(match[1])]
            if path.with_suffix("") not in group:
                group.append(path)
    scale_factors: dict[int, float] = {}
    if hlists:
        for number, group in numbered.items():
            with suppress(SourceError):  # It is probed again later, and then fails by itself.
                scale_factors[number] = _probe_file(
                    group[-1], _table_name(group[-1]), folder.filesystem
                ).a
    lone_hlists = []
    for a, path in hlists.items():
        matching = matching_output(a, scale_factors, _TOLERANCE) if a else None
        if matching is None:
            lone_hlists.append(folder.file_set([path], named_a=a))
        else:
            numbered[matching].insert(0, path)
            del scale_factors[matching]
    groups = [folder.file_set(group, number=number) for number, group in numbered.items()]
    return [*groups, *lone_hlists, *unreadable]


def recognise_output(folder: SourceFolder, name: str) -> FileSet | None:
    """Return the files of a halo list or binary output of any name, or None if it is neither.

    The set's `stem` is the table that the files become.
    """
    path, files = folder.path / name, pieces_of_named_file(folder, name, is_rockstar_binary)
    if is_rockstar_binary(path, folder.filesystem):
        # A header does not count the chunks, but those of one output have the same time.
        a = probe_binary(path, folder.filesystem).a
        chunks = tuple(p for p in files.paths if probe_binary(p, folder.filesystem).a == a)
        return replace(files, paths=chunks, stem="binary", pieces=())
    kind = kind_of_text(path, folder.filesystem)
    if kind not in ("out", "hlist"):
        return None
    return folder.file_set([path], number=files.number, stem=kind)


def _table_name(path: Path) -> str:
    """Return the table that a file becomes, by its name: "hlist", "out" or "binary"."""
    return "binary" if _BINARY_NAME.fullmatch(path.name) else path.name.partition("_")[0]


def _probe_file(path: Path, table: str, filesystem: FileSystem) -> TableHeader:
    """Return one file's header, which must give a scale factor that agrees with the file's name.

    Otherwise `SourceError` is raised.
    """
    probe = probe_binary if table == "binary" else probe_rockstar_text
    header = probe(path, filesystem)
    if not header.a:
        raise SourceError(
            f"{path} does not give its scale factor, in a line `#a = ...` or a first column "
            "`scale`. Use the file as Rockstar wrote it."
        )
    if (match := _HLIST_NAME.fullmatch(path.name)) and not _is_close(float(match[1]), header.a):
        raise SourceError(f"{path} has rows at a = {header.a:.5f}, not at that of its name.")
    return header


def _is_close(one: float, other: float) -> bool:
    """Return whether two header values are equal, allowing for Rockstar's rounding."""
    return math.isclose(one, other, rel_tol=_TOLERANCE)


def probe_output(files: FileSet) -> TableHeader:
    """Return the merged header of an output's files, or raise `SourceError` if they disagree.

    An hlist has the most rounded scale factor, so it is used only if no other file gives one. Of
    the binary chunks, only the first is read.
    """
    stated: dict[str, tuple[float, Path]] = {}
    for table, (path, *_) in reversed(_group_by_table(files).items()):
        header = _probe_file(path, table, files.filesystem)
        for name, value in ({"a": header.a, "box size": header.size} | header.cosmology).items():
            if not value:
                continue
            first, origin = stated.setdefault(name, (value, path))
            if not _is_close(first, value):
                raise SourceError(
                    f"{path} has {name} = {value:g}, but {origin.name} has {first:g}, so they are "
                    "not of the same output. Replace the one that is wrong."
                )
    values = {name: value for name, (value, _) in stated.items()}
    return TableHeader(values.pop("a"), values.pop("box size", 0.0), values)


def _group_by_table(files: FileSet) -> dict[str, list[Path]]:
    """Group an output's files by the name of the table that they become."""
    tables = defaultdict(list)
    for path in files.paths:
        tables[files.stem or _table_name(path)].append(path)
    return tables


def read_output(files: FileSet) -> TableSet:
    """Read one output's files, and return their merged header, tables and attributes.

    The tables are those of `hlist`, `out`, `binary` and `particles` for which the output has files.
    """
    header = probe_output(files)
    tables: dict[str, TableFields] = {}
    attributes: dict[str, Attributes] = {}
    for table, paths in _group_by_table(files).items():
        if table == "binary":
            binary_tables, attributes[table] = read_binary(paths)
            tables |= binary_tables
        else:
            _, tables[table], attributes[table] = read_rockstar_text(paths[0])
    return TableSet(header, tables, attributes)
