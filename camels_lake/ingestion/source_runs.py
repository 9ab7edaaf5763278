"""Finding the runs of a source that a request selects, and naming those outside the layout."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from camels_lake.errors import LakeError, SourceError, UsageError, listing, outlook_of
from camels_lake.ingestion.readers import READERS
from camels_lake.ingestion.request import IngestRequest, SourceRun
from camels_lake.runtime.http import WebPath
from camels_lake.schema.choices import NameChoice
from camels_lake.schema.header import particles_per_side
from camels_lake.schema.products import SNAPSHOT
from camels_lake.schema.selector import Selector, no_match_in
from camels_lake.schema.suites import natural_key
from camels_lake.sources.discovery import (
    LAYOUT_PATTERN,
    RunFolder,
    describe_expected_files,
    find_remote_runs,
    find_runs,
)
from camels_lake.sources.products.cmd import MapSetError
from camels_lake.sources.products.snapshot import find_snapshots, read_snapshot
from camels_lake.store.log import RunKey

FOLDER_LABEL = "A folder"  # what a report calls a folder that could not be searched

_VALID_NAME = re.compile(r"\w[\w.+-]{0,99}")


def requested_runs(request: IngestRequest) -> tuple[list[SourceRun], list[SourceError], list[str]]:
    """Search the source, and return three lists: the selected runs with their twins, errors, notes.

    The runs are in natural order. The errors are of folders that could not be searched, and the
    notes are on folders that were left out. Raises `SourceError` if a selected run is absent.
    """
    folders, errors = _find_run_folders(request)
    in_layout = [folder for folder in folders if folder.suite]
    notes = [
        f"{folder.path} is outside the release's layout and was left out."
        for folder in folders
        if in_layout and not folder.suite
    ]
    paths_by_run = defaultdict(list)
    for folder in in_layout or _label_folders(folders, request.selector):
        names = str(folder.suite), str(folder.volume), str(folder.name), str(folder.set)
        paths_by_run[names].append(folder.path)
    runs = [SourceRun(*names, tuple(paths)) for names, paths in paths_by_run.items()]
    no_match = no_match_in(f"under {request.source}", SourceError)
    try:
        runs = request.selector.match_runs_with_twins(runs, no_match)
    except SourceError as absent:
        causes = [error for error in errors if isinstance(error, MapSetError) or request.remote]
        raise SourceError(" ".join(map(str, [absent, *causes]))) from next(iter(causes), None)
    for name in {name for run in runs for name in (*run.key, run.set)}:
        if not _VALID_NAME.fullmatch(name):
            raise UsageError(
                f"{name!r} cannot name a run, set, volume or suite: use A-Z, 0-9 and _."
            )
    return sorted(runs, key=lambda run: natural_key(run.label())), errors, notes


def nothing_found_error(request: IngestRequest, cause: str | Exception = "") -> SourceError:
    """Return the error for a source that has nothing to ingest.

    It gives the `cause` if one is known, and otherwise lists the files that were looked for.
    """
    outputs = {"snapshot": request.selector.snapshot, "z": request.selector.z}
    asked = "".join(f" with {name}={value}" for name, value in outputs.items() if value is not None)
    outlook = outlook_of(cause) if isinstance(cause, Exception) else "final"
    cause = cause or f"Looked in {describe_expected_files(request.products)}."
    return SourceError(f"Nothing to ingest{asked} under {request.source}. {cause}", outlook=outlook)


def _find_run_folders(request: IngestRequest) -> tuple[list[RunFolder], list[SourceError]]:
    """Return the source's run folders, and the search's errors that may concern the selection.

    The search skips what cannot be selected. Raises `SourceError` if it finds no folder at all.
    """
    selector = request.selector
    volume = selector.volume if isinstance(selector.volume, str) else None
    skipped: list[str] = []

    def should_enter(option: str, name: str) -> bool:
        """Return whether to list a remote suite, volume or set. If not, add it to `skipped`."""
        if selector.may_match(option, name):
            return True
        skipped.append(f"{option} {name}")
        return False

    if request.remote:
        results = list(find_remote_runs(request.remote, request.products, volume, should_enter))
    else:
        results = list(
            find_runs(request.source, request.products, volume, _folder_filter(selector))
        )
    folders = [item for item in results if isinstance(item, RunFolder)]
    errors = [item for item in results if isinstance(item, SourceError)]
    errors = [error for error in errors if _concerns_selection(error, selector)]
    if folders:
        return folders, errors
    if errors:
        raise nothing_found_error(request, errors[0])
    cause = f"Found, but not chosen: {listing(dict.fromkeys(skipped))}." if skipped else ""
    raise nothing_found_error(request, cause)


def _folder_filter(selector: Selector) -> Callable[[RunFolder], bool]:
    """Return a test that is False for a run that is surely neither selected nor a needed twin."""
    may_match, may_be_needed = functools.cache(selector.may_match), selector.run_name_filter()

    def should_search(folder: RunFolder) -> bool:
        """Return whether a run's names leave it possible that the run is needed."""
        return may_be_needed(str(folder.name)) and all(
            may_match(option, getattr(folder, option)) for option in ("suite", "volume", "set")
        )

    return should_search


def _concerns_selection(error: SourceError, selector: Selector) -> bool:
    """Return False for an error about the CMD maps of a suite or set that was not selected."""
    if not isinstance(error, MapSetError):
        return True
    return selector.may_match("set", error.set) and selector.may_match("suite", error.suite)


def _label_folders(folders: list[RunFolder], selector: Selector) -> list[RunFolder]:
    """Return copies of folders outside the release's layout, labelled with the selector's names.

    Where there are several folders, the options `suite` to `run` fill in only the names that their
    paths lack. A missing volume is taken from a file's header. Raises `UsageError` if a name is
    still missing.
    """
    is_single = len(folders) == 1
    if not is_single and not all(folder.name for folder in folders):
        raise UsageError(
            f"These folders hold files of runs, but not in the layout {LAYOUT_PATTERN}: "
            f"{listing((folder.path for folder in folders), limit=4)}. Ingest them one at a time."
        )

    def pick_name(choice: NameChoice, from_path: str | None) -> str | None:
        """Return the option's value or the name from the path, whichever is to label a folder.

        The option wins if it is a single name, and there is only one folder or the path gives no
        name.
        """
        return choice if isinstance(choice, str) and (is_single or not from_path) else from_path

    labelled = []
    for folder in folders:
        suite, volume = pick_name(selector.suite, None), pick_name(selector.volume, folder.volume)
        set_name, name = pick_name(selector.set, folder.set), pick_name(selector.run, folder.name)
        required = {"suite": suite, "set": set_name, "run": name}
        if missing := [f"--{option}" for option, value in required.items() if not value]:
            raise UsageError(
                f"{folder.path} holds files of a run, but not in the layout {LAYOUT_PATTERN}. "
                f"Name it with {listing(missing)} (in Python, the keywords of the same names)."
            )
        volume = volume or _volume_from_header(folder.path, (str(suite), "", str(name)))
        labelled.append(replace(folder, suite=suite, volume=volume, set=set_name, name=name))
    return labelled


def _volume_from_header(folder: Path, run: RunKey) -> str:
    """Return a volume's name from the first readable header in a run's folder.

    A snapshot gives a name such as "L50n512", and any other product one such as "L50". Raises
    `UsageError` for a remote folder, or if no header gives the box's size. If a header could not be
    read, its error is raised instead.
    """
    if isinstance(folder, WebPath):
        raise UsageError(f"The path of {folder} does not give the volume. Name the --volume.")
    candidates = [(SNAPSHOT, files) for files in find_snapshots(folder)]
    if not candidates:
        for product, reader in READERS.items():
            candidates += [(product, files) for files in reader.find(folder, run)]
    error: LakeError = UsageError(f"No file in {folder} gives the box's size. Name the --volume.")
    for product, files in candidates:
        try:
            if product == SNAPSHOT:
                header = read_snapshot(files, (), sample=True).header
                return f"L{header.size:g}n{particles_per_side(header.rows)}"
            if size := READERS[product].probe(files).size:
                return f"L{size:g}"
        except SourceError as failure:
            error = failure
    raise error
