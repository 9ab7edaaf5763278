"""Which runs of a source the user means, and what they are called."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from camels_lake.errors import SourceError, UsageError, listing
from camels_lake.schema.choices import Choice, Names, names_in
from camels_lake.schema.suites import (
    fiducial_names,
    hydro_name,
    is_nbody,
    natural_key,
    twin_names,
)
from camels_lake.sources.discovery import (
    LOOKED_FOR,
    RunFolder,
    find_runs,
    find_snapshots,
)
from camels_lake.sources.snapshot import read_snapshot

_NAME = re.compile(r"\w[\w.+-]{0,99}")


@dataclass(frozen=True)
class Request:
    source: Path
    suite: Names = None
    volume: Names = None
    set: Names = None
    run: Names = None
    snapshot: Choice = None
    z: Choice = None
    fields: frozenset[str] | None = None
    tables: tuple[Path, ...] = ()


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


def requested_runs(request: Request) -> tuple[list[SourceRun], list[SourceError], list[str]]:
    """The runs to ingest, the folders that could not be searched, and notes on what was left."""
    everything = list(find_runs(request.source))
    errors = [found for found in everything if isinstance(found, SourceError)]
    folders = [found for found in everything if isinstance(found, RunFolder)]
    if not folders:
        problem = f" {errors[0]}" if errors else ""
        raise SourceError(f"No snapshots under {request.source}. Looked for {LOOKED_FOR}.{problem}")
    placed = [folder for folder in folders if folder.suite]
    notes = [
        f"{folder.path} is outside the release's layout and was left out."
        for folder in folders
        if placed and not folder.suite
    ]
    placed = placed or _named_by_user(folders, request)
    grouped = defaultdict(list)
    for folder in _chosen(placed, request):
        grouped[str(folder.suite), str(folder.volume), str(folder.name), str(folder.set)].append(
            folder.path
        )
    runs = [SourceRun(*identity, tuple(paths)) for identity, paths in grouped.items()]
    for name in {name for run in runs for name in (*run.key, run.set)}:
        if not _NAME.fullmatch(name):
            raise UsageError(
                f"{name!r} cannot name a run, set, volume or suite: use A-Z, 0-9 and _."
            )
    return sorted(runs, key=lambda run: natural_key(" ".join(run.key))), errors, notes


def _named_by_user(folders: list[RunFolder], request: Request) -> list[RunFolder]:
    """Outside the release's layout, the words that would select instead name."""
    alone = len(folders) == 1
    if not alone and not all(folder.name for folder in folders):
        raise UsageError(
            f"These folders hold snapshots, but not in the layout {LOOKED_FOR}: "
            f"{listing((folder.path for folder in folders), most=4)}. Ingest them one at a time."
        )

    def word(given: Names, found: str | None) -> str | None:
        return given if isinstance(given, str) and (alone or not found) else found

    named = []
    for folder in folders:
        suite, volume = word(request.suite, None), word(request.volume, folder.volume)
        set_name, name = word(request.set, folder.set), word(request.run, folder.name)
        words = {"suite": suite, "set": set_name, "run": name}
        if missing := [f"--{option}" for option, value in words.items() if not value]:
            raise UsageError(
                f"{folder.path} holds snapshots, but is not in the layout {LOOKED_FOR}. Name them "
                f"with {listing(missing)} (in Python, the keywords of the same names)."
            )
        volume = volume or _volume_label(folder.path, request.source)
        named.append(replace(folder, suite=suite, volume=volume, set=set_name, name=name))
    return named


def _volume_label(folder: Path, source: Path) -> str:
    """A name such as L50n512, from the first header that can be read."""
    error = SourceError(f"No snapshots in {folder}. Looked for {LOOKED_FOR}.")
    for files in find_snapshots(folder, source):
        try:
            header = read_snapshot(files, (), sample=True).header
        except SourceError as failure:
            error = failure
        else:
            return f"L{header.size:g}n{round((header.rows[1] or max(header.rows)) ** (1 / 3))}"
    raise error


def _chosen(folders: list[RunFolder], request: Request) -> list[RunFolder]:
    """A suite brings its N-body twins, and a run the twin that it shares with others."""

    def narrow(word: str, wanted: Iterable[str], names: list[set[str | None]]) -> list[RunFolder]:
        held = {str(name) for group in names for name in group}
        if absent := [name for name in wanted if name not in held]:
            raise SourceError(
                f"No {word} {listing(absent)} under {request.source}. "
                f"Found: {listing(sorted(held, key=natural_key))}."
            )
        return [f for f, group in zip(folders, names, strict=True) if not group.isdisjoint(wanted)]

    if (suites := names_in("suite", request.suite)) is not None:
        folders = narrow("suite", suites, [{f.suite, hydro_name(str(f.suite))} for f in folders])
    if (volumes := names_in("volume", request.volume)) is not None:
        folders = narrow("volume", volumes, [{folder.volume} for folder in folders])
    if (sets := names_in("set", request.set)) is not None:
        folders = narrow("set", sets, [{folder.set} for folder in folders])
    if (runs := names_in("run", request.run, {str(f.name) for f in folders})) is not None:
        named = narrow("run", runs, [{folder.name} for folder in folders])
        nbody = [folder for folder in folders if is_nbody(str(folder.suite))]
        held = {str(folder.name) for folder in nbody}
        fiducials = fiducial_names(held)
        twins = {
            next(
                (name for name in twin_names(str(f.name), str(f.set), fiducials) if name in held),
                "",
            )
            for f in named
        }
        folders = named + [f for f in nbody if f.name in twins and f not in named]
    return folders
