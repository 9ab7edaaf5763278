"""Find the folders of runs, on disk or on a web server, in any of the release's layouts.

A "product folder" is one of the release's top-level folders, such as `Sims` or `FOF_Subfind`.
"""

import functools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from camels_lake.errors import SourceError
from camels_lake.schema.outputs import is_renumbered
from camels_lake.schema.products import CMD_PRODUCTS, PRODUCTS, SNAPSHOT
from camels_lake.schema.selector import Selector
from camels_lake.schema.suites import (
    RELEASE,
    RELEASE_SETS,
    RUN_NAME,
    VOLUME_NAME,
    default_volume,
    suite_of_folder,
)
from camels_lake.sources.files import SourceFolder
from camels_lake.sources.filesystem import FileSystem
from camels_lake.sources.layout import RUN_TREES, tree_name
from camels_lake.sources.partial_downloads import intended_name
from camels_lake.sources.readers import READERS

LAYOUT_PATTERN = "Sims/{suite}/[{volume}/][{set}/]{run}/"

_PRODUCT_FILE = re.compile("|".join(f"(?:{product.marks})" for product in PRODUCTS.values()))
# The files that lie in a folder of a whole set, and not in one run's.
_SET_FILE = re.compile("|".join(f"(?:{p.marks})" for p in PRODUCTS.values() if p.per_set))
_PRODUCT_FOLDERS = {name for product in PRODUCTS.values() for name in product.folder.split("/")}
_SUBFOLDERS = {name for product in PRODUCTS.values() for name in product.subfolders}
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


def has_product_name(name: str) -> bool:
    """Return whether a name is one that the release gives to a product's file or subfolder."""
    return _PRODUCT_FILE.fullmatch(name) is not None


def is_file_of_set(name: str) -> bool:
    """Return whether a name is that of a file which lies in a whole set's folder."""
    return _SET_FILE.fullmatch(name) is not None


@dataclass
class RunSearch:
    """A search of a source for the folders of runs, and what it has found.

    On a disk, the search enters any folder, and skips only the runs that are not selected. On a web
    server, where each listing is a request, it enters only those folders of the release's layout
    that can lead to a selected run, and lists no run's own folder.

    Attributes
    ----------
    folders
        The folders of runs. Runs that are not selected may be among them.
    errors
        The errors that kept a folder from being searched.
    not_chosen
        The suites, volumes and sets that were not entered, such as "set LH".
    unread
        The release's top-level folders that were seen, but that no product is read from.
    """

    filesystem: FileSystem
    products: Collection[str]
    selector: Selector
    folders: list[RunFolder] = field(default_factory=list)
    errors: list[SourceError] = field(default_factory=list)
    not_chosen: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        """Work out which of the release's top-level folders have to be searched."""
        self._own_folders = {
            name
            for product in map(PRODUCTS.__getitem__, self.products)
            for name in (*product.folder.split("/"), *product.copies_in)
        }
        # Outside the release's volumes, snapshots and Subfind catalogs give the other products'
        # outputs their numbers. On a disk, Sims may also hold any product.
        self_numbered = {SNAPSHOT, "subfind", "sfr", "photometry", *CMD_PRODUCTS}
        needs_numbers = set(self.products) - self_numbered
        helpful = {"Sims", "FOF_Subfind"} if needs_numbers else set()
        if not self.filesystem.is_remote:
            helpful.add("Sims")
        self._numbering_folders = helpful - self._own_folders
        self._may_match = functools.cache(self.selector.may_match)
        self._may_be_needed = self.selector.run_name_filter()

    def run(self, source: Path) -> None:
        """Search the folder `source`, or the run of the file `source`.

        Raises `SourceError` if `source` does not exist.
        """
        is_folder = self.filesystem.is_folder(source)
        if is_file_of_set(source.name):
            parent = SourceFolder.listed(self.filesystem, source.parent)
            self._add_runs_of_set(parent.only(lambda name: name == source.name))
        elif is_folder and not self._is_part_of_run(source.parent, source.name):
            self._search(source, ())
        else:
            folder = source.parent
            is_subfolder = self._is_part_of_run(folder.parent, folder.name)
            self._add_run(folder.parent if is_subfolder else folder)

    @staticmethod
    def _is_part_of_run(folder: Path, name: str) -> bool:
        """Return whether an entry of a folder is a product's file or subfolder, by their names."""
        # CAMELS-SAM's runs have a subfolder `Rockstar`, which is also a top-level folder's name.
        if name in _SUBFOLDERS and _parse_run_path(folder).name:
            return True
        return has_product_name(name)

    def _search(
        self, path: Path, ancestors: tuple[Path, ...], parent: SourceFolder | None = None
    ) -> None:
        """Search a folder, recursively. `ancestors` are the real paths of those that led to it."""
        try:
            folder = SourceFolder.listed(self.filesystem, path)
        except SourceError as error:
            if (run := _parse_run_path(path)).suite and ancestors:
                self.folders.append(run)  # The error is raised again if this run is selected.
            elif not ancestors or _is_layout_level(path.name) or self.filesystem.is_remote:
                self.errors.append(error)
            return
        # Runs are often symbolic links, so links are followed unless they lead back up. A web
        # server hides links, but a volume with the same listing as its parent is one to it.
        real_path = self.filesystem.real_path(path)
        may_be_link = self.filesystem.is_remote and VOLUME_NAME.fullmatch(path.name)
        repeats_parent = may_be_link and parent and parent.entries == folder.entries
        if repeats_parent or any(above.is_relative_to(real_path) for above in ancestors):
            return
        self._add_runs_in(folder)
        if len(ancestors) >= _MAX_DEPTH and not _is_layout_level(path.name):
            return
        for subfolder in self._subfolders_to_search(folder):
            run = _parse_run_path(subfolder)
            is_settled = run.name if self.filesystem.is_remote else not self._is_wanted(run)
            if is_settled:
                self.folders.append(run)
            elif not self.filesystem.is_remote or self._leads_to_selection(subfolder):
                self._search(subfolder, (*ancestors, real_path), folder)

    def _add_runs_in(self, folder: SourceFolder) -> None:
        """Record the folder as a run's if it has a run's files, and add those of a set's files."""
        names = [name for name in folder.entries if not is_file_of_set(name)]
        if any(self._is_part_of_run(folder.path, name) for name in names):
            self._add_run(folder.path)
        elif any(has_product_name(intended_name(name)) for name in names):
            # Only a download's leftovers are here. Keep the run, so that the report can say so.
            self._add_run(folder.path, in_layout_only=True)
        if len(names) < len(folder.entries):
            self._add_runs_of_set(folder)

    def _add_run(self, path: Path, *, in_layout_only: bool = False) -> None:
        """Record a run's folder, labelled from its path or, failing that, from its real path."""
        run = _parse_run_path(path)
        if not run.suite and (linked := _parse_run_path(self.filesystem.real_path(path))).suite:
            run = replace(linked, path=path)
        if run.suite or not in_layout_only:
            self.folders.append(run)

    def _add_runs_of_set(self, folder: SourceFolder) -> None:
        """Record the runs that have requested files in a folder of a whole set, or the errors."""
        volume = self.selector.volume if isinstance(self.selector.volume, str) else None
        is_selected = self._is_chosen if self.filesystem.is_remote else lambda option, name: True
        for product in self.products:
            for found in READERS[product].find_runs(folder, volume, is_selected):
                if isinstance(found, SourceError):
                    self.errors.append(found)
                else:
                    self.folders.append(RunFolder(folder.path, *found))

    def _subfolders_to_search(self, folder: SourceFolder) -> Iterator[Path]:
        """Yield the subfolders in which there may be runs, and record the unread top-level ones."""
        names = [name for name, is_folder in folder.entries.items() if is_folder]
        # At the release's top level, skip the other folders, which are just as large.
        if not _PRODUCT_FOLDERS.isdisjoint(names):
            self.unread += [name for name in names if name in RELEASE.unread_folders]
            names = [name for name in names if name in self._own_folders | self._numbering_folders]
        in_volume = VOLUME_NAME.fullmatch(folder.path.name)
        for name in names:
            is_other_volume = in_volume and VOLUME_NAME.fullmatch(name)
            is_ignored = _IGNORED_FOLDER.fullmatch(name) or self._is_part_of_run(folder.path, name)
            if not (is_other_volume or is_ignored):
                yield folder.path / name

    def _is_wanted(self, run: RunFolder) -> bool:
        """Return False for a run of a known suite that is neither selected nor a needed twin."""
        if not run.suite:
            return True
        return self._may_be_needed(str(run.name)) and all(
            self._may_match(option, getattr(run, option)) for option in ("suite", "volume", "set")
        )

    def _is_chosen(self, option: str, name: str) -> bool:
        """Return whether a suite, volume or set may be selected. If not, add it to `not_chosen`."""
        if not (is_chosen := self._may_match(option, name)):
            self.not_chosen.append(f"{option} {name}")
        return is_chosen

    def _leads_to_selection(self, path: Path) -> bool:
        """Return whether a folder is one of the release's layout that can lead to selected runs."""
        name, parent = path.name, path.parent
        if name in _PRODUCT_FOLDERS:
            return True
        if tree_name(parent) in {PRODUCTS[product].tree for product in CMD_PRODUCTS}:
            return not VOLUME_NAME.fullmatch(name) or self._is_chosen("volume", name)
        if VOLUME_NAME.fullmatch(name):
            return self._is_volume_needed(parent, name)
        if suite_of_folder(name) or parent.name in _PRODUCT_FOLDERS:
            return self._is_chosen("suite", suite_of_folder(name) or name)
        if name in RELEASE_SETS and (suite := suite_of_folder(parent.name)):
            is_needed = self._is_volume_needed(parent, default_volume(suite))
            return is_needed and self._is_chosen("set", name)
        is_set = bool(name in RELEASE_SETS or VOLUME_NAME.fullmatch(parent.name))
        return is_set and self._is_chosen("set", name)

    def _is_volume_needed(self, parent: Path, volume: str) -> bool:
        """Return whether a volume is selected, and needed in the product folder of `parent`.

        A release volume is not needed in a folder that is searched only to number other products'
        outputs.
        """
        suite = suite_of_folder(parent.name) or parent.name
        if is_renumbered(suite, volume) and tree_name(parent) in self._numbering_folders:
            return False
        return self._is_chosen("volume", volume)


def _is_layout_level(name: str) -> bool:
    """Return whether a name is that of a product folder, a suite, a volume or a set."""
    return bool(
        name in (*_PRODUCT_FOLDERS, *RELEASE_SETS)
        or suite_of_folder(name)
        or VOLUME_NAME.fullmatch(name)
    )


def _parse_run_path(folder: Path) -> RunFolder:
    """Return a `RunFolder` for `folder`, with the labels that the end of its path gives.

    The pattern is `{suite}/[{volume}/][{set}/]{run}`. A suite without a volume gets its
    default volume. All labels are None if the last part is not the name of a run.
    """
    parts = ["", "", "", "", *folder.parts]  # The padding lets a short path be indexed too.
    name = parts.pop()
    run = RUN_NAME.fullmatch(name)
    if run is None or not (run["set"] in RELEASE_SETS or run["set"] == parts[-1]):
        return RunFolder(folder)
    if parts[-1] == run["set"]:
        parts.pop()
    volume = parts.pop() if VOLUME_NAME.fullmatch(parts[-1]) else None
    while volume and VOLUME_NAME.fullmatch(parts[-1]):  # a volume's folder that links to its parent
        parts.pop()
    suite = suite_of_folder(parts[-1]) or (parts[-1] if parts[-2] in RUN_TREES else None)
    if suite and not volume:
        volume = default_volume(suite)
    return RunFolder(folder, suite, volume, run["set"], name)
