"""What Rockstar and Consistent-Trees left of one output: an hlist, an out list, binary chunks."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from camels_lake.errors import SourceError
from camels_lake.schema.header import Attributes, TableHeader
from camels_lake.schema.outputs import matching_output
from camels_lake.schema.products import PRODUCTS
from camels_lake.sources.files import FileSet, list_folder
from camels_lake.sources.products.rockstar_binary import probe_binary, read_binary
from camels_lake.sources.products.rockstar_text import probe_rockstar_text, read_rockstar_text
from camels_lake.sources.reader_output import TableFields, TableSet

_HLIST = re.compile(r"hlist_(\d+\.\d+)\.list(\.gz)?")
_OUT = re.compile(r"out_(\d+)\.list(\.gz)?")
_BINARY = re.compile(r"halos_(\d+)\.\d+\.bin")
_TOLERANCE = PRODUCTS["rockstar"].tolerance


def find_outputs(folder: Path, run: object) -> list[FileSet]:
    """Out lists and chunks go together by number, and an hlist joins them by scale factor."""
    paths, unlisted = [Path(entry) for entry in list_folder(folder)], []
    if folder / "hlists" in paths:
        try:
            paths = [*map(Path, list_folder(folder / "hlists")), *paths]
        except SourceError:
            unlisted = [FileSet((folder / "hlists",))]  # probing this fails it alone
    # Of a list and its gzipped copy, the first is read.
    hlists: dict[float, Path] = {}
    numbered: dict[int, list[Path]] = defaultdict(list)
    for path in paths:
        if match := _HLIST.fullmatch(path.name):
            hlists.setdefault(float(match[1]), path)
        elif match := _OUT.fullmatch(path.name) or _BINARY.fullmatch(path.name):
            group = numbered[int(match[1])]
            group += [] if path.with_suffix("") in group else [path]
    times: dict[int, float] = {}
    for number, group in numbered.items() if hlists else ():
        with suppress(SourceError):  # it is probed again, and then fails alone
            times[number] = _probe(group[-1]).a
    alone = []
    for a, path in hlists.items():
        if a and (joined := matching_output(a, times, _TOLERANCE)) is not None:
            numbered[joined].insert(0, path)
            del times[joined]
        else:
            alone.append(FileSet((path,)))
    return [*(FileSet(tuple(group), n) for n, group in numbered.items()), *alone, *unlisted]


def _table(path: Path) -> str:
    return "binary" if _BINARY.fullmatch(path.name) else path.name.partition("_")[0]


def _probe(path: Path) -> TableHeader:
    header = probe_binary(path) if _table(path) == "binary" else probe_rockstar_text(path)
    if not header.a:
        raise SourceError(
            f"{path} does not give its scale factor, in a line `#a = ...` or a first column "
            "`scale`. Use the file as Rockstar wrote it."
        )
    if (named := _HLIST.fullmatch(path.name)) and not _agree(float(named[1]), header.a):
        raise SourceError(f"{path} has rows at a = {header.a:.5f}, not at that of its name.")
    return header


def _agree(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_TOLERANCE)


def probe_output(files: FileSet) -> TableHeader:
    """What the files say together. An hlist's time, the most rounded, serves if it is alone."""
    stated: dict[str, tuple[float, Path]] = {}
    for path, *_ in reversed(_by_table(files.paths).values()):
        header = _probe(path)
        for name, value in ({"a": header.a, "box size": header.size} | header.cosmology).items():
            first, origin = stated.setdefault(name, (value, path)) if value else (value, path)
            if not _agree(first, value):
                raise SourceError(
                    f"{path} has {name} = {value:g}, but {origin.name} has {first:g}, so they are "
                    "not of the same output. Replace the one that is wrong."
                )
    values = {name: value for name, (value, _) in stated.items()}
    return TableHeader(values.pop("a"), values.pop("box size", 0.0), values)


def _by_table(paths: Sequence[Path]) -> dict[str, list[Path]]:
    tables = defaultdict(list)
    for path in paths:
        tables[_table(path)].append(path)
    return tables


def read_output(files: FileSet) -> TableSet:
    header = probe_output(files)
    tables: dict[str, TableFields] = {}
    attributes: dict[str, Attributes] = {}
    for table, paths in _by_table(files.paths).items():
        if table == "binary":
            halos, attributes[table] = read_binary(paths)
            tables |= halos
        else:
            _, tables[table], attributes[table] = read_rockstar_text(paths[0])
    return TableSet(header, tables, attributes)
