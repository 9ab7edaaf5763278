"""Finding the folders of runs, in any of the release's layouts."""

import os
import re
import stat
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from camels_lake.errors import SourceError
from camels_lake.schema.products import PRODUCTS, SNAPSHOT
from camels_lake.schema.suites import (
    RELEASE,
    RELEASE_SETS,
    RUN_NAME,
    VOLUME_NAME,
    is_release_volume,
    suite_of_folder,
)
from camels_lake.sources.files import list_folder
from camels_lake.sources.partial_downloads import intended_name
from camels_lake.sources.products.cmd import find_mapped_runs
from camels_lake.sources.web.server import RemoteSource

LAYOUT_PATTERN = "Sims/{suite}/[{volume}/][{set}/]{run}/"

_MARKS = re.compile("|".join(f"(?:{product.marks})" for product in PRODUCTS.values()))
_MAP_ARRAY = re.compile(PRODUCTS["cmd"].marks)  # which holds many runs
_TREES = {product.folder for product in PRODUCTS.values()}
_NO_RUNS = re.compile(rf"\..*|__MACOSX|@eaDir|ICs|({'|'.join(PRODUCTS)}|members)(_\d+)?-[0-9a-f]+")
_DEPTH = 6  # of the search, below which only the levels of the layout are entered


def describe_expected_files(products: Collection[str]) -> str:
    places = (f"{PRODUCTS[name].example} in {PRODUCTS[name].folder}/" for name in products)
    return f"{LAYOUT_PATTERN} and the trees beside it: {'; '.join(dict.fromkeys(places))}"


@dataclass(frozen=True)
class RunFolder:
    """A folder of a run's files, with as much of its identity as its path gives."""

    path: Path
    suite: str | None = None
    volume: str | None = None
    set: str | None = None
    name: str | None = None


def find_runs(
    source: Path, products: Collection[str], volume: str | None, wants: Callable[[RunFolder], bool]
) -> Iterator[RunFolder | SourceError]:
    """Every folder of a run at or below `source`, or the reason one could not be searched.

    Of the release's trees, only those that can hold `products` are searched. `volume` is that of
    any arrays of maps that do not tell their own. A run that `wants` refuses is named by its path,
    and not looked into.
    """
    try:
        is_folder = stat.S_ISDIR(source.stat().st_mode)
    except OSError as error:
        raise SourceError(f"Cannot read the source {source}: {error.strerror}.") from error

    def mapped(folder: Path) -> Iterator[RunFolder | SourceError]:
        return _mapped(folder, find_mapped_runs(folder, volume) if "cmd" in products else ())

    if _MAP_ARRAY.fullmatch(source.name):
        yield from mapped(source.parent)
    elif _MARKS.fullmatch(source.name):
        folder = source.parent
        yield _identify(folder.parent if _MARKS.fullmatch(folder.name) else folder)
    elif is_folder:
        # Sims is a second home of the catalogs, and both give other products their numbers.
        numbering = {"subfind"} if {"rockstar", "pk"} & set(products) else set()
        trees = {"Sims", *(PRODUCTS[name].folder for name in {*products, *numbering})}
        yield from _walk(source, (), trees, mapped, wants)


def _mapped(
    folder: Path, runs: Iterable[tuple[str, str, str, str] | SourceError]
) -> Iterator[RunFolder | SourceError]:
    return (run if isinstance(run, SourceError) else RunFolder(folder, *run) for run in runs)


def _walk(
    folder: Path,
    above: tuple[Path, ...],
    trees: set[str],
    mapped: Callable[[Path], Iterator[RunFolder | SourceError]],
    wants: Callable[[RunFolder], bool],
) -> Iterator[RunFolder | SourceError]:
    try:
        entries = list_folder(folder)
    except SourceError as error:
        if (run := _parse(folder, folder.parts)).suite:
            yield run  # which fails if it is chosen
        elif not above or _is_layout_level(folder.name):
            yield error
        return
    # Links are followed, since runs are often links; only one that leads back up is cut.
    target = folder.resolve()
    if any(passed.is_relative_to(target) for passed in above):
        return
    marks = [entry.name for entry in entries if _MARKS.fullmatch(entry.name)]
    if not all(map(_MAP_ARRAY.fullmatch, marks)):
        yield _identify(folder)
    elif not marks and _has_strays(entries):
        # A run with nothing to ingest, which the report will explain.
        yield from (run for run in [_identify(folder)] if run.suite)
    if any(map(_MAP_ARRAY.fullmatch, marks)):
        yield from mapped(folder)
    if len(above) >= _DEPTH and not _is_layout_level(folder.name):
        return
    if any(entry.name in _TREES for entry in entries):  # beside them lie others, just as large
        entries = [entry for entry in entries if entry.name in trees]
    for entry in entries:
        skipped = _NO_RUNS.fullmatch(entry.name) or _MARKS.fullmatch(entry.name)
        # Unlike Path.is_file, this never raises. A broken link goes on, to be reported.
        if skipped or os.path.isfile(entry):  # noqa: PTH113
            continue
        inner = folder / entry.name
        if (run := _parse(inner, inner.parts)).suite and not wants(run):
            yield run
        else:
            yield from _walk(inner, (*above, target), trees, mapped, wants)


def _has_strays(entries: list[os.DirEntry[str]]) -> bool:
    return any(_MARKS.fullmatch(intended_name(entry.name)) for entry in entries)


def find_remote_runs(
    remote: RemoteSource,
    products: Collection[str],
    volume: str | None,
    wants: Callable[[str, str], bool],
) -> Iterator[RunFolder | SourceError]:
    """The same on a web server, which is asked only for the levels of the layout above the runs.

    `wants` takes "suite", "volume" or "set" and a name, and says whether to go in.
    """
    homes = {*products, *[SNAPSHOT] * ("subfind" in products)}
    trees = {PRODUCTS[name].folder for name in homes}
    # Outside the release's volumes, these give the other products their numbers.
    numbered = homes - {SNAPSHOT, "subfind", "sfr", "cmd"}
    numbering = {"Sims", "FOF_Subfind"} - trees if numbered else set()

    def has_use(above: Path, volume: str) -> bool:
        needless = is_release_volume(volume) and not numbering.isdisjoint(above.parts)
        return not needless and wants("volume", volume)

    def leads_on(above: Path, name: str) -> bool:
        if name in _TREES:
            return name in trees | numbering
        if "cmd" in products and PRODUCTS["cmd"].folder in above.parts:
            return not VOLUME_NAME.fullmatch(name) or wants("volume", name)
        if VOLUME_NAME.fullmatch(name):
            return has_use(above, name)
        if suite_of_folder(name) or above.name in _TREES:
            return wants("suite", suite_of_folder(name) or name)
        if name in RELEASE_SETS and suite_of_folder(above.name):
            return has_use(above, RELEASE.default_volume) and wants("set", name)
        return bool(name in RELEASE_SETS or VOLUME_NAME.fullmatch(above.name)) and wants(
            "set", name
        )

    def walk(folder: Path, depth: int) -> Iterator[RunFolder | SourceError]:
        try:
            names = remote.list_folder(folder)
        except SourceError as error:
            yield error
            return
        if any(_MARKS.fullmatch(name) and not _MAP_ARRAY.fullmatch(name) for name in names):
            yield _parse(folder, folder.parts)
        if "cmd" in products:
            yield from _mapped(folder, find_mapped_runs(folder, volume, remote, wants))
        for inner in (folder / name for name, is_folder in names.items() if is_folder):
            if (run := _parse(inner, inner.parts)).name:
                yield run
            elif depth < _DEPTH and leads_on(folder, inner.name):
                yield from walk(inner, depth + 1)

    start: Path = remote.root
    while _MARKS.fullmatch(start.name):
        start = start.parent
    yield from walk(start, 0)


def _is_layout_level(name: str) -> bool:
    return bool(
        name in (*_TREES, *RELEASE_SETS) or suite_of_folder(name) or VOLUME_NAME.fullmatch(name)
    )


def _identify(folder: Path) -> RunFolder:
    """Read `{suite}/[{volume}/][{set}/]{run}` from the end of the path, or of where it leads."""
    as_named, as_linked = (_parse(folder, path.parts) for path in (folder, folder.resolve()))
    return as_linked if as_linked.suite and not as_named.suite else as_named


def _parse(folder: Path, path_parts: tuple[str, ...]) -> RunFolder:
    parts = ["", "", "", "", *path_parts]
    name = parts.pop()
    run = RUN_NAME.fullmatch(name)
    if run is None or not (run["set"] in RELEASE_SETS or run["set"] == parts[-1]):
        return RunFolder(folder)
    if parts[-1] == run["set"]:
        parts.pop()
    volume = parts.pop() if VOLUME_NAME.fullmatch(parts[-1]) else None
    suite = suite_of_folder(parts[-1]) or (parts[-1] if parts[-2] in _TREES else None)
    return RunFolder(folder, suite, volume or (suite and RELEASE.default_volume), run["set"], name)
