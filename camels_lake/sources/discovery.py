"""Find the folders of runs, on disk or on a web server, in any of the release's layouts.

A "product folder" is one of the release's top-level folders, such as `Sims` or `FOF_Subfind`.
"""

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

_PRODUCT_FILE = re.compile("|".join(f"(?:{product.marks})" for product in PRODUCTS.values()))
_MAP_ARRAY = re.compile(PRODUCTS["cmd"].marks)  # One array contains many runs.
_PRODUCT_FOLDERS = {product.folder for product in PRODUCTS.values()}
# Hidden and system folders, initial conditions, and the data folders of a lake.
_IGNORED_FOLDER = re.compile(
    rf"\..*|__MACOSX|@eaDir|ICs|({'|'.join(PRODUCTS)}|members)(_\d+)?-[0-9a-f]+"
)
_MAX_DEPTH = 6  # Below this depth, the search continues only from folders that the layout names.


def describe_expected_files(products: Collection[str]) -> str:
    """Return a phrase for error messages that says where the files of `products` belong."""
    examples = (f"{PRODUCTS[name].example} in {PRODUCTS[name].folder}/" for name in products)
    return f"{LAYOUT_PATTERN} and the folders beside Sims: {'; '.join(dict.fromkeys(examples))}"


@dataclass(frozen=True)
class RunFolder:
    """A folder of a run's files, with the labels that its path gives. The others are None."""

    path: Path
    suite: str | None = None
    volume: str | None = None
    set: str | None = None
    name: str | None = None


def find_runs(
    source: Path,
    products: Collection[str],
    volume: str | None,
    is_selected: Callable[[RunFolder], bool],
) -> Iterator[RunFolder | SourceError]:
    """Yield each run folder at or below `source`, or the error that kept one from being searched.

    Only the product folders that can contain `products` are searched. `volume` is assumed for CMD
    map arrays whose volume cannot be worked out. A run that `is_selected` rejects is still yielded,
    with the labels from its path, but its folder is not listed. Raises `SourceError` if `source`
    itself cannot be read.
    """
    try:
        is_folder = stat.S_ISDIR(source.stat().st_mode)
    except OSError as error:
        raise SourceError(f"Cannot read the source {source}: {error.strerror}.") from error

    def map_run_folders(folder: Path) -> Iterator[RunFolder | SourceError]:
        """Yield the runs in the CMD map arrays of a folder, if maps were requested."""
        if "cmd" in products:
            yield from _as_run_folders(folder, find_mapped_runs(folder, volume))

    if _MAP_ARRAY.fullmatch(source.name):
        yield from map_run_folders(source.parent)
    elif _PRODUCT_FILE.fullmatch(source.name):
        folder = source.parent
        yield _identify_run(folder.parent if _PRODUCT_FILE.fullmatch(folder.name) else folder)
    elif is_folder:
        # Sims may contain Subfind catalogs too. Snapshots and those catalogs are also what gives
        # Rockstar's lists and the spectra their snapshot numbers.
        numbering_products = {"subfind"} if {"rockstar", "pk"} & set(products) else set()
        product_folders = {
            "Sims",
            *(PRODUCTS[name].folder for name in {*products, *numbering_products}),
        }
        yield from _search_folder(source, (), product_folders, map_run_folders, is_selected)


def _as_run_folders(
    folder: Path, runs: Iterable[tuple[str, str, str, str] | SourceError]
) -> Iterator[RunFolder | SourceError]:
    """Turn each (suite, volume, set, name) into a `RunFolder` at `folder`. Errors pass through."""
    return (run if isinstance(run, SourceError) else RunFolder(folder, *run) for run in runs)


def _search_folder(
    folder: Path,
    ancestors: tuple[Path, ...],
    product_folders: set[str],
    map_run_folders: Callable[[Path], Iterator[RunFolder | SourceError]],
    is_selected: Callable[[RunFolder], bool],
) -> Iterator[RunFolder | SourceError]:
    """Yield the run folders at or below a local folder, recursively, as `find_runs` does.

    `ancestors` are the resolved folders that the search has passed through on its way here.
    """
    try:
        entries = list_folder(folder)
    except SourceError as error:
        if (run := _parse_run_path(folder, folder.parts)).suite:
            yield run  # The error is raised again if this run is selected.
        elif not ancestors or _is_layout_level(folder.name):
            yield error
        return
    # Runs are often symbolic links, so links are followed unless they lead back up.
    target = folder.resolve()
    if any(ancestor.is_relative_to(target) for ancestor in ancestors):
        return
    product_files = [entry.name for entry in entries if _PRODUCT_FILE.fullmatch(entry.name)]
    if not all(map(_MAP_ARRAY.fullmatch, product_files)):
        yield _identify_run(folder)
    elif not product_files and _has_download_leftovers(entries):
        # This run has nothing to ingest. Yield it so that the report can explain why.
        run = _identify_run(folder)
        if run.suite:
            yield run
    if any(map(_MAP_ARRAY.fullmatch, product_files)):
        yield from map_run_folders(folder)
    if len(ancestors) >= _MAX_DEPTH and not _is_layout_level(folder.name):
        return
    # At the release's top level, skip the other folders, which are just as large.
    if any(entry.name in _PRODUCT_FOLDERS for entry in entries):
        entries = [entry for entry in entries if entry.name in product_folders]
    for entry in entries:
        is_ignored = _IGNORED_FOLDER.fullmatch(entry.name) or _PRODUCT_FILE.fullmatch(entry.name)
        # Unlike Path.is_file, this never raises. A broken link is searched, and so gets reported.
        if is_ignored or os.path.isfile(entry):  # noqa: PTH113
            continue
        subfolder = folder / entry.name
        if (run := _parse_run_path(subfolder, subfolder.parts)).suite and not is_selected(run):
            yield run
        else:
            yield from _search_folder(
                subfolder, (*ancestors, target), product_folders, map_run_folders, is_selected
            )


def _has_download_leftovers(entries: list[os.DirEntry[str]]) -> bool:
    """Return whether an entry is named as a product's file, apart from a suffix such as `.part`."""
    return any(_PRODUCT_FILE.fullmatch(intended_name(entry.name)) for entry in entries)


def find_remote_runs(
    remote: RemoteSource,
    products: Collection[str],
    volume: str | None,
    is_selected: Callable[[str, str], bool],
) -> Iterator[RunFolder | SourceError]:
    """Yield each run folder on a web server, or the error that kept one from being listed.

    Only the index pages above the runs are requested. `is_selected` takes "suite", "volume" or
    "set" and a name, and says whether to enter that folder. `volume` is as in `find_runs`.
    """
    searched = set(products)
    if "subfind" in products:
        searched.add(SNAPSHOT)  # Catalogs may lie beside the snapshots.
    product_folders = {PRODUCTS[name].folder for name in searched}
    # Outside the release's volumes, other products get their snapshot numbers from the snapshots
    # and catalogs, so their folders are searched as well.
    needs_numbers = searched - {SNAPSHOT, "subfind", "sfr", "cmd"}
    numbering_folders = {"Sims", "FOF_Subfind"} - product_folders if needs_numbers else set()

    def is_volume_needed(parent: Path, volume: str) -> bool:
        """Return whether a volume is selected, and needed in the product folder of `parent`.

        A release volume is not needed in a folder that is searched only to number other products'
        outputs.
        """
        only_for_numbers = not numbering_folders.isdisjoint(parent.parts)
        if only_for_numbers and is_release_volume(volume):
            return False
        return is_selected("volume", volume)

    def should_enter(parent: Path, name: str) -> bool:
        """Return whether the subfolder `name` of `parent` can lead to selected runs."""
        if name in _PRODUCT_FOLDERS:
            return name in product_folders | numbering_folders
        if "cmd" in products and PRODUCTS["cmd"].folder in parent.parts:
            return not VOLUME_NAME.fullmatch(name) or is_selected("volume", name)
        if VOLUME_NAME.fullmatch(name):
            return is_volume_needed(parent, name)
        if suite_of_folder(name) or parent.name in _PRODUCT_FOLDERS:
            return is_selected("suite", suite_of_folder(name) or name)
        if name in RELEASE_SETS and suite_of_folder(parent.name):
            return is_volume_needed(parent, RELEASE.default_volume) and is_selected("set", name)
        is_set = bool(name in RELEASE_SETS or VOLUME_NAME.fullmatch(parent.name))
        return is_set and is_selected("set", name)

    def search(folder: Path, depth: int) -> Iterator[RunFolder | SourceError]:
        """Yield the run folders at or below a remote folder, recursively."""
        try:
            names = remote.list_folder(folder)
        except SourceError as error:
            yield error
            return
        if any(_PRODUCT_FILE.fullmatch(name) and not _MAP_ARRAY.fullmatch(name) for name in names):
            yield _parse_run_path(folder, folder.parts)
        if "cmd" in products:
            runs = find_mapped_runs(folder, volume, remote, is_selected)
            yield from _as_run_folders(folder, runs)
        for subfolder in (folder / name for name, is_folder in names.items() if is_folder):
            if (run := _parse_run_path(subfolder, subfolder.parts)).name:
                yield run
            elif depth < _MAX_DEPTH and should_enter(folder, subfolder.name):
                yield from search(subfolder, depth + 1)

    start: Path = remote.root
    while _PRODUCT_FILE.fullmatch(start.name):
        start = start.parent
    yield from search(start, 0)


def _is_layout_level(name: str) -> bool:
    """Return whether a name is that of a product folder, a suite, a volume or a set."""
    return bool(
        name in (*_PRODUCT_FOLDERS, *RELEASE_SETS)
        or suite_of_folder(name)
        or VOLUME_NAME.fullmatch(name)
    )


def _identify_run(folder: Path) -> RunFolder:
    """Label a run folder from its path or, if that names no suite, from its resolved path."""
    as_named, as_linked = (
        _parse_run_path(folder, path.parts) for path in (folder, folder.resolve())
    )
    return as_linked if as_linked.suite and not as_named.suite else as_named


def _parse_run_path(folder: Path, path_parts: tuple[str, ...]) -> RunFolder:
    """Return a `RunFolder` for `folder`, with the labels that the end of `path_parts` gives.

    The pattern is `{suite}/[{volume}/][{set}/]{run}`. A suite without a volume gets the release's
    default volume. All labels are None if the last part is not the name of a run.
    """
    parts = ["", "", "", "", *path_parts]  # The padding lets a short path be indexed too.
    name = parts.pop()
    run = RUN_NAME.fullmatch(name)
    if run is None or not (run["set"] in RELEASE_SETS or run["set"] == parts[-1]):
        return RunFolder(folder)
    if parts[-1] == run["set"]:
        parts.pop()
    volume = parts.pop() if VOLUME_NAME.fullmatch(parts[-1]) else None
    suite = suite_of_folder(parts[-1]) or (parts[-1] if parts[-2] in _PRODUCT_FOLDERS else None)
    if suite and not volume:
        volume = RELEASE.default_volume
    return RunFolder(folder, suite, volume, run["set"], name)
