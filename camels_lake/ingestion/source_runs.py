"""Finding the runs of a source that a request selects, and naming those outside the layout."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from camels_lake.errors import LakeError, SourceError, UsageError, listing, outlook_of
from camels_lake.ingestion.request import IngestRequest, SourceRun
from camels_lake.schema.choices import NameChoice
from camels_lake.schema.header import particles_per_side
from camels_lake.schema.outputs import is_renumbered, was_renumbered
from camels_lake.schema.products import PRODUCTS, SNAPSHOT
from camels_lake.schema.selector import Selector, no_match_in, sets_by_volume
from camels_lake.schema.suites import describe_suite, hydro_name, natural_key
from camels_lake.schema.zooms import ZOOM_VOLUME
from camels_lake.sources.discovery import (
    LAYOUT_PATTERN,
    RunFolder,
    RunSearch,
    describe_expected_files,
    has_product_name,
    is_file_of_set,
)
from camels_lake.sources.files import FileSet, SourceFolder
from camels_lake.sources.products.cmd import MapSetError
from camels_lake.sources.products.snapshot import is_zoom_snapshot
from camels_lake.sources.readers import READERS, recognise_file
from camels_lake.store.log import CommitLog, RunKey
from camels_lake.store.storage import Storage
from camels_lake.upkeep.report import Outcome

FOLDER_LABEL = "A folder"  # what a report calls a folder that could not be searched

_VALID_NAME = re.compile(r"\w[\w.+-]{0,99}")


class NothingFoundError(SourceError):
    """A source was searched without a fault, and has none of the selected runs."""


def requested_runs(
    request: IngestRequest, lake: Storage
) -> tuple[list[SourceRun], list[SourceError], list[str]]:
    """Search the source, and return three lists: the selected runs with their twins, errors, notes.

    The runs are in natural order. The errors are of folders that could not be searched, and the
    notes are on folders that were left out. Raises `SourceError` if a selected run is absent.
    The `lake` is read only if it may decide the name of a run's volume, or its outputs' numbers.
    """
    search = _search_source(request)
    folders, errors, named_file = search.folders, search.errors, _recognise_named_file(request)

    def volume_of(folder: Path, run: RunKey) -> str:
        """Return the volume of a run that neither its path nor the user gives one."""
        try:
            return _stored_volume(lake, run, *_volume_from_header(request, folder, run, named_file))
        except UsageError:  # No header gives the box's size, but the lake may have the run.
            log = CommitLog.find(lake)
            keys = log.runs if log else ()
            volumes = [volume for suite, volume, name in keys if (suite, name) == (run[0], run[2])]
            if len(volumes) != 1:
                raise
            return volumes[0]

    in_layout = [folder for folder in folders if folder.suite]
    notes = [
        f"{folder.path} is outside the release's layout and was left out."
        for folder in folders
        if in_layout and not folder.suite
    ]
    if search.unread and request.products == tuple(PRODUCTS):
        unread = ", ".join(dict.fromkeys(search.unread))
        notes.append(f"These folders of the release are not read: {unread}.")
    paths_by_run = defaultdict(list)
    for folder in in_layout or _label_folders(folders, request.selector, volume_of):
        names = str(folder.suite), str(folder.volume), str(folder.name), str(folder.set)
        paths_by_run[names].append(folder.path)
    file_of_set = request.source.name if is_file_of_set(request.source.name) else None
    runs = [
        SourceRun(*names, tuple(dict.fromkeys(paths)), named_file, file_of_set=file_of_set)
        for names, paths in paths_by_run.items()
    ]
    no_match = no_match_in(f"under {request.source}", SourceError)
    try:
        runs = request.selector.match_runs_with_twins(runs, no_match)
    except SourceError as absent:
        is_remote = request.filesystem.is_remote
        causes = [error for error in errors if isinstance(error, MapSetError) or is_remote]
        error_type = SourceError if causes else NothingFoundError
        raise error_type(" ".join(map(str, [absent, *causes]))) from next(iter(causes), None)
    for name in {name for run in runs for name in (*run.key, run.set)}:
        if not _VALID_NAME.fullmatch(name):
            raise UsageError(
                f"{name!r} cannot name a run, set, volume or suite: use A-Z, 0-9 and _."
            )
    runs = _with_numbering(runs, lake)
    return sorted(runs, key=lambda run: natural_key(run.label())), errors, notes


def search_failures(errors: list[SourceError]) -> list[Outcome]:
    """Return a failed outcome for each error of `requested_runs`, under its product if known."""
    return [
        Outcome.failure(FOLDER_LABEL, e, e.product if isinstance(e, MapSetError) else SNAPSHOT)
        for e in errors
    ]


def _with_numbering(runs: list[SourceRun], lake: Storage) -> list[SourceRun]:
    """Return copies of the selected runs that know the selected sets, and how to number outputs.

    The runs of a suite and volume, with their twins, must be numbered alike. So if the lake has
    some, which a release of format 1 may have numbered by another rule, the new ones follow them.
    """
    sets = sets_by_volume(runs)
    renumbered = {group: is_renumbered(*group) for group in sets}
    rule_changed = any(renumbered[group] != was_renumbered(group[1]) for group in sets)
    if rule_changed and (log := CommitLog.find(lake)):
        for stored in log.runs.values():
            renumbered[hydro_name(stored.suite), stored.volume] = stored.has_release_numbers
    groups = [(hydro_name(run.suite), run.volume) for run in runs]
    return [
        replace(run, renumbered=renumbered[group], selected_sets=sets[group])
        for run, group in zip(runs, groups, strict=True)
    ]


def nothing_found_error(request: IngestRequest, cause: str | Exception = "") -> SourceError:
    """Return the error for a source that has nothing to ingest.

    It gives the `cause` if one is known, and otherwise lists the files that were looked for.
    """
    outputs = {"snapshot": request.selector.snapshot, "z": request.selector.z}
    asked = "".join(f" with {name}={value}" for name, value in outputs.items() if value is not None)
    outlook = outlook_of(cause) if isinstance(cause, Exception) else "final"
    error_type = SourceError if isinstance(cause, Exception) else NothingFoundError
    cause = cause or f"Looked in {describe_expected_files(request.products)}."
    return error_type(f"Nothing to ingest{asked} under {request.source}. {cause}", outlook=outlook)


def _search_source(request: IngestRequest) -> RunSearch:
    """Search the source, and keep only those of the errors that may concern the selection.

    Raises `SourceError` if no run's folder is found at all.
    """
    search = RunSearch(request.filesystem, request.products, request.selector)
    search.run(request.source)
    search.errors = [e for e in search.errors if _concerns_selection(e, request.selector)]
    if search.folders:
        return search
    if search.errors:
        raise nothing_found_error(request, search.errors[0])
    skipped = listing(dict.fromkeys(search.not_chosen))
    raise nothing_found_error(
        request, f"Found, but not chosen: {skipped}." if search.not_chosen else ""
    )


def _recognise_named_file(request: IngestRequest) -> tuple[str, FileSet] | None:
    """Return the product and files of a source that is one file with a name of the user's own.

    Returns None for any other source. Raises `SourceError` if the file is of no known product.
    """
    source, filesystem = request.source, request.filesystem
    if has_product_name(source.name) or filesystem.is_folder(source):
        return None
    folder = SourceFolder.listed(filesystem, source.parent)
    try:
        return recognise_file(folder, source.name, request.products)
    except SourceError as error:
        raise nothing_found_error(request, error) from error


def _concerns_selection(error: SourceError, selector: Selector) -> bool:
    """Return False for an error about the CMD maps of a suite or set that was not selected."""
    if not isinstance(error, MapSetError):
        return True
    return selector.may_match("set", error.set) and selector.may_match("suite", error.suite)


def _label_folders(
    folders: list[RunFolder], selector: Selector, volume_of: Callable[[Path, RunKey], str]
) -> list[RunFolder]:
    """Return copies of folders outside the release's layout, labelled with the selector's names.

    Where there are several folders, the options `suite` to `run` fill in only the names that their
    paths lack. A missing volume is taken from `volume_of`. Raises `UsageError` if a name is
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
        volume = volume or volume_of(folder.path, (str(suite), "", str(name)))
        labelled.append(replace(folder, suite=suite, volume=volume, set=set_name, name=name))
    return labelled


def _volume_from_header(
    request: IngestRequest, path: Path, run: RunKey, named_file: tuple[str, FileSet] | None
) -> tuple[str, bool]:
    """Return a volume's name from a run's first readable header, and whether it is a zoom's.

    A snapshot gives a name such as "L50n512", and any other product one such as "L50". Raises
    `UsageError` if no header gives the box's size. If a header could not be read, its error is
    raised instead.
    """
    error: LakeError = UsageError(f"No file in {path} gives the box's size. Name the --volume.")
    for product, files in [named_file] if named_file else _all_files(request, path, run):
        try:
            files_in_unit = replace(files, length_unit=request.length_unit)
            header = READERS[product].probe(files_in_unit)
        except SourceError as failure:
            error = failure
            continue
        if product == SNAPSHOT:
            name = f"L{header.size:g}n{particles_per_side(header.totals)}"
            return name, is_zoom_snapshot(files_in_unit)
        if header.size:
            return f"L{header.size:g}", False
    raise error


def _all_files(request: IngestRequest, path: Path, run: RunKey) -> Iterator[tuple[str, FileSet]]:
    """Yield each product and set of files in a run's folder, snapshots first."""
    folder = SourceFolder.listed(request.filesystem, path)
    for product, reader in READERS.items():
        for files in reader.find(folder, run):
            yield product, files


def _stored_volume(lake: Storage, run: RunKey, from_header: str, is_zoom: bool) -> str:
    """Return the lake's volume that a name made from a header stands for, or else that name.

    A snapshot gives "L25n256" where a halo list of the same run gives only "L25", and the two must
    join. The run's own volume in the lake is preferred, and then its suite's only one that fits.
    Zooms differ in their particle counts, so a new one goes in a volume such as "L200", or in the
    volume "zoom" if it has the name of a released run.
    """
    (suite, _, name), log = run, CommitLog.find(lake)
    if log and (suite, ZOOM_VOLUME, name) in log.runs:
        return ZOOM_VOLUME
    size = from_header.partition("n")[0]

    def fits(volume: str) -> bool:
        """Return whether two names have the same size, and no other number of particles."""
        same_size = volume.partition("n")[0] == size
        return same_size and (volume in (size, from_header) or from_header == size)

    keys = [key for key in (log.runs if log else ()) if key[0] == suite and fits(key[1])]
    if not any(key[2] == name for key in keys):
        if name.partition("_")[0] in describe_suite(suite).volumes.get(ZOOM_VOLUME, ()):
            return ZOOM_VOLUME
        if is_zoom:
            return size
    for volumes in ({key[1] for key in keys if key[2] == name}, {key[1] for key in keys}):
        if len(volumes) == 1:
            return volumes.pop()
    return from_header
