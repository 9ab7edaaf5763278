"""Which runs of a source the user means, and what they are called."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from camels_lake import limits
from camels_lake.box.derived_fields import source_fields_for
from camels_lake.errors import LakeError, SourceError, UsageError, check_choice, listing, outlook_of
from camels_lake.runtime.http import WebPath, is_web_url
from camels_lake.schema.choices import NameChoice, NumberChoice, as_list, select_names
from camels_lake.schema.fields import FIELD_PRESETS
from camels_lake.schema.header import particles_per_side
from camels_lake.schema.products import PRODUCTS, SNAPSHOT
from camels_lake.schema.suites import (
    RELEASE,
    fiducial_names,
    hydro_name,
    is_fiducial,
    natural_key,
    nbody_name,
)
from camels_lake.schema.twins import twin_candidates
from camels_lake.sources.discovery import (
    LAYOUT_PATTERN,
    RunFolder,
    describe_expected_files,
    find_remote_runs,
    find_runs,
)
from camels_lake.sources.products.cmd import MapSetError
from camels_lake.sources.web.server import RemoteSource
from camels_lake.store.storage import Location, local_path
from camels_lake.store.stored_products import Run, product_label

_NAME = re.compile(r"\w[\w.+-]{0,99}")


@dataclass(frozen=True)
class IngestRequest:
    source: Path
    suite: NameChoice = None
    volume: NameChoice = None
    set: NameChoice = None
    run: NameChoice = None
    snapshot: NumberChoice = None
    z: NumberChoice = None
    products: tuple[str, ...] = tuple(PRODUCTS)
    fields: frozenset[str] | None = None
    parameter_tables: tuple[Path, ...] = ()
    restore: bool = True  # or else a dropped unit whose source is unchanged counts as done
    transient: bool = False  # the snapshots that this brings are to be dropped again
    remote: RemoteSource | None = None  # of a source on a web server
    trust_file_names: bool = False  # fetch no header from it where a name gives the output
    min_file_age: float = 0.0  # files written to within this many seconds are left for later

    @property
    def max_connections(self) -> int | None:
        return self.remote.connections if self.remote else None


@dataclass(frozen=True)
class SourceRun:
    suite: str
    volume: str
    name: str
    set: str
    folders: tuple[Path, ...]

    @property
    def key(self) -> tuple[str, str, str]:
        return self.suite, self.volume, self.name

    def label(self, snapshot: int | None = None, product: str | None = None) -> str:
        return product_label(self.key, snapshot, product) if product else " ".join(self.key)


Named = TypeVar("Named", SourceRun, Run)


def _source_path(location: Location) -> Path:
    if not isinstance(location, str | os.PathLike) or "://" in os.fspath(location):
        raise UsageError(
            "A source is a path, or a URL with http:// or https://; a table is a path."
        )
    # Links are kept, since the names along the path say which run this is. But ".." after a link
    # leaves its target.
    path = Path()
    for part in local_path(location).parts:
        path = (
            path / part if part != ".." else (path.resolve() if path.is_symlink() else path).parent
        )
    return path


def products_in(choice: str | Iterable[str] | None) -> tuple[str, ...]:
    names = list(PRODUCTS) if choice is None else as_list("products", choice, str, "a name")
    for name in names:
        check_choice("product", name, PRODUCTS)
    return tuple(name for name in PRODUCTS if name in names)


def make_request(
    source: Location,
    *words: Any,
    products: str | Iterable[str] | None,
    fields: str | Iterable[str] | None = None,
    parameters: Location | Iterable[Location] = (),
) -> IngestRequest:
    """From the arguments of `ingest`. `words` are those from `suite` to `z`."""
    tables = [parameters] if isinstance(parameters, str | os.PathLike) else parameters
    # Each is gone through more than once.
    words = tuple(
        limits.LIST.listed("A choice", w) if isinstance(w, Iterator) else w for w in words
    )
    remote = RemoteSource(str(source)) if is_web_url(source) else None
    return replace(
        IngestRequest(remote.root if remote else _source_path(source), *words),
        remote=remote,
        products=products_in(products),
        fields=_resolve_fields(fields),
        parameter_tables=tuple(map(_source_path, tables)),
    )


def _resolve_fields(fields: str | Iterable[str] | None) -> frozenset[str] | None:
    if fields is None:
        return None
    names = as_list("fields", fields, str, "a name")
    names = [field for name in names for field in FIELD_PRESETS.get(name, [name])]
    return frozenset(source_fields_for(names))


def nothing_found_error(request: IngestRequest, cause: object = "") -> SourceError:
    asked = {"snapshot": request.snapshot, "z": request.z}
    words = "".join(f" with {word}={value}" for word, value in asked.items() if value is not None)
    outlook = outlook_of(cause) if isinstance(cause, Exception) else "final"
    cause = cause or f"Looked in {describe_expected_files(request.products)}."
    return SourceError(f"Nothing to ingest{words} under {request.source}. {cause}", outlook=outlook)


def requested_runs(request: IngestRequest) -> tuple[list[SourceRun], list[SourceError], list[str]]:
    """The runs to ingest, the folders that could not be searched, and notes on what was left."""
    volume = request.volume if isinstance(request.volume, str) else None
    passed: list[str] = []
    if request.remote:
        wants = partial(_wants, request, passed)
        everything = list(find_remote_runs(request.remote, request.products, volume, wants))
    else:
        everything = list(find_runs(request.source, request.products, volume, _may_choose(request)))
    errors = [f for f in everything if isinstance(f, SourceError) and _may_matter(f, request)]
    folders = [found for found in everything if isinstance(found, RunFolder)]
    if not folders:
        others = passed and f"Found, but not chosen: {listing(dict.fromkeys(passed))}."
        raise nothing_found_error(request, errors[0] if errors else others)
    placed = [folder for folder in folders if folder.suite]
    notes = [
        f"{folder.path} is outside the release's layout and was left out."
        for folder in folders
        if placed and not folder.suite
    ]
    grouped = defaultdict(list)
    for f in placed or _label_folders(folders, request):
        grouped[str(f.suite), str(f.volume), str(f.name), str(f.set)].append(f.path)
    runs = [SourceRun(*identity, tuple(paths)) for identity, paths in grouped.items()]
    try:
        runs = chosen_runs(runs, request, f"under {request.source}", SourceError)
    except SourceError as absent:
        causes = [error for error in errors if isinstance(error, MapSetError) or request.remote]
        raise SourceError(" ".join(map(str, [absent, *causes]))) from next(iter(causes), None)
    for name in {name for run in runs for name in (*run.key, run.set)}:
        if not _NAME.fullmatch(name):
            raise UsageError(
                f"{name!r} cannot name a run, set, volume or suite: use A-Z, 0-9 and _."
            )
    return sorted(runs, key=lambda run: natural_key(" ".join(run.key))), errors, notes


def _wants(request: IngestRequest, passed: list[str], word: str, name: str) -> bool:
    """Whether a suite, volume or set can hold what was chosen. If not, it is added to `passed`."""
    names = {name, hydro_name(name)}
    choices = [select_names(word, getattr(request, word), names)]
    if word == "set" and not isinstance(request.run, slice | None):
        choices.append([run.partition("_")[0] for run in select_names("run", request.run) or ()])
    if wanted := all(choice is None or names.intersection(choice) for choice in choices):
        return wanted
    passed.append(f"{word} {name}")
    return False


def _may_choose(request: IngestRequest) -> Callable[[RunFolder], bool]:
    """A test of a run that is false only if it can be neither chosen nor a chosen one's twin."""
    wants = cache(partial(_wants, request, []))
    listed = None if isinstance(request.run, slice) else select_names("run", request.run)
    names = {*(listed or ()), *RELEASE.shared_twins.values()}

    def may_choose(run: RunFolder) -> bool:
        name = str(run.name)
        named = name in names or is_fiducial(name) or (not listed and wants("run", name))
        return named and all(wants(word, getattr(run, word)) for word in ("suite", "volume", "set"))

    return may_choose


def _may_matter(error: SourceError, request: IngestRequest) -> bool:
    """False if it is about the maps of a suite or set that was not asked for."""
    if not isinstance(error, MapSetError):
        return True

    def allows(word: str, choice: NameChoice, *names: str) -> bool:
        if choice is None or isinstance(choice, slice):
            return True
        given = as_list(word, choice, str, "a name")
        return any((item.partition("_")[0] if word == "run" else item) in names for item in given)

    of_set = allows("set", request.set, error.set) and allows("run", request.run, error.set)
    return of_set and allows("suite", request.suite, error.suite, hydro_name(error.suite))


def _label_folders(folders: list[RunFolder], request: IngestRequest) -> list[RunFolder]:
    """Outside the release's layout, the words that would select instead name."""
    alone = len(folders) == 1
    if not alone and not all(folder.name for folder in folders):
        raise UsageError(
            f"These folders hold files of runs, but not in the layout {LAYOUT_PATTERN}: "
            f"{listing((folder.path for folder in folders), limit=4)}. Ingest them one at a time."
        )

    def word(given: NameChoice, found: str | None) -> str | None:
        return given if isinstance(given, str) and (alone or not found) else found

    named = []
    for folder in folders:
        suite, volume = word(request.suite, None), word(request.volume, folder.volume)
        set_name, name = word(request.set, folder.set), word(request.run, folder.name)
        words = {"suite": suite, "set": set_name, "run": name}
        if missing := [f"--{option}" for option, value in words.items() if not value]:
            raise UsageError(
                f"{folder.path} holds files of a run, but not in the layout {LAYOUT_PATTERN}. Name it "
                f"with {listing(missing)} (in Python, the keywords of the same names)."
            )
        volume = volume or _volume_from_header(folder.path, (str(suite), "", str(name)))
        named.append(replace(folder, suite=suite, volume=volume, set=set_name, name=name))
    return named


def _volume_from_header(folder: Path, run: tuple[str, str, str]) -> str:
    """A name such as L50n512, or L50 without a snapshot, from the first header that reads."""
    # The readers import Numba, which a request without a source, as for `drop`, does not need.
    from camels_lake.ingestion.readers import READERS
    from camels_lake.sources.products.snapshot import find_snapshots, read_snapshot

    error: LakeError = UsageError(f"No file in {folder} gives the box's size. Name the --volume.")
    if isinstance(folder, WebPath):
        raise UsageError(f"The path of {folder} does not give the volume. Name the --volume.")
    probes = [(SNAPSHOT, files) for files in find_snapshots(folder)] or [
        (product, files)
        for product, reader in READERS.items()
        for files in reader.find(folder, run)
    ]
    for product, files in probes:
        try:
            if product == SNAPSHOT:
                header = read_snapshot(files, (), sample=True).header
                return f"L{header.size:g}n{particles_per_side(header.rows)}"
            if size := READERS[product].probe(files).size:
                return f"L{size:g}"
        except SourceError as failure:
            error = failure
    raise error


def chosen_runs(
    runs: list[Named], request: IngestRequest, place: str, refusal: type[LakeError]
) -> list[Named]:
    """A suite brings its N-body twins, and a run the twin that it shares with others."""

    def narrow(word: str, choice: NameChoice, names: Callable[[Named], set[Any]]) -> list[Named]:
        held = {name for run in runs for name in names(run)}
        wanted = select_names(word, choice, held)
        if wanted is None:
            return runs
        if absent := [name for name in wanted if name not in held] if wanted else ["in that range"]:
            found = listing(sorted(held, key=natural_key))
            raise refusal(f"No {word} {listing(absent)} {place}. Found: {found}.")
        taken = set(wanted)
        return [run for run in runs if names(run) & taken]

    runs = narrow("suite", request.suite, lambda run: {run.suite, hydro_name(run.suite)})
    runs = narrow("volume", request.volume, lambda run: {run.volume})
    runs = narrow("set", request.set, lambda run: {run.set})
    named = narrow("run", request.run, lambda run: {run.name})
    keys = {run.key for run in named} | twin_keys(named, runs)
    return [run for run in runs if run.key in keys]


def twin_keys(named: list[Named], runs: list[Named]) -> set[tuple[str, str, str]]:
    held = {run.key for run in runs}
    fiducials = fiducial_names({run.name for run in runs})
    twins = set()
    for run in named:
        names = twin_candidates(run.name, run.set, fiducials)
        keys = [(nbody_name(run.suite), run.volume, name) for name in names]
        twins.update([key for key in keys if key in held][:1])
    return twins
