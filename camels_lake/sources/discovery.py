"""Finding runs and their snapshot files, in any of the release's layouts."""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import xxhash

from camels_lake.errors import SourceError
from camels_lake.schema.suites import RELEASE, RUN_NAME, natural_key, suite_of_folder

LOOKED_FOR = (
    "Sims/{suite}/[{volume}/][{set}/]{run}/ holding snapshot_NNN.hdf5 or "
    "snapdir_NNN/snapshot_NNN.K.hdf5 (or snap_ for snapshot_)"
)

_FILE = re.compile(r"(?P<stem>(?P<prefix>snap|snapshot)_(?P<number>\d+))(\.(?P<piece>\d+))?\.hdf5")
_PIECES_FOLDER = re.compile(r"snapdir_(?P<number>\d+)")
_VOLUME = re.compile(r"L\d+(\.\d+)?n\d+")
_SETS = {name for s in RELEASE.suites.values() for sets in s.volumes.values() for name in sets}
_NO_SNAPSHOTS = re.compile(r"\..*|ICs|extra_files|groups_\d+|snapshot_\d+-[0-9a-f]+")
_DEPTH = 6  # from a folder that holds the release down to a run


@dataclass(frozen=True)
class RunFolder:
    """A folder of snapshots, with as much of its identity as its path gives."""

    path: Path
    suite: str | None = None
    volume: str | None = None
    set: str | None = None
    name: str | None = None


@dataclass(frozen=True)
class SnapshotFiles:
    """The files that share one name, such as `snapshot_090`."""

    number: int  # as the name has it, which may be in the old numbering
    stem: str
    pieces: tuple[int, ...]
    paths: tuple[Path, ...]

    @property
    def has_released_name(self) -> bool:
        return self.stem.startswith("snapshot")

    def piece_name(self, piece: int) -> str:
        return f"{self.stem}.{piece}.hdf5"

    def status(self) -> list[os.stat_result]:
        try:
            return [path.stat() for path in self.paths]
        except OSError as error:
            raise SourceError(f"Cannot read {error.filename}: {error.strerror}.") from error

    def signature(self) -> str:
        """Changes when a file's name, size or time does."""
        stats = zip(self.paths, self.status(), strict=True)
        listed = "\n".join(f"{path.name} {s.st_size} {s.st_mtime_ns}" for path, s in stats)
        return xxhash.xxh3_64_hexdigest(listed.encode())


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: natural_key(entry.name))
    except OSError as error:
        raise SourceError(f"Cannot list {folder}: {error.strerror}.") from error


def find_runs(source: Path) -> Iterator[RunFolder | SourceError]:
    """Every folder of snapshots at or below `source`, or the reason one could not be searched."""
    try:
        is_folder = stat.S_ISDIR(source.stat().st_mode)
    except OSError as error:
        raise SourceError(f"Cannot read the source {source}: {error.strerror}.") from error
    if _holds_snapshot(source.name):
        folder = source.parent
        yield _identify(folder.parent if _PIECES_FOLDER.fullmatch(folder.name) else folder)
    elif is_folder:
        yield from _walk(source, ())


def _holds_snapshot(name: str) -> bool:
    return bool(_FILE.fullmatch(name) or _PIECES_FOLDER.fullmatch(name))


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[RunFolder | SourceError]:
    try:
        entries = _entries(folder)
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
    if any(_holds_snapshot(entry.name) for entry in entries):
        yield _identify(folder)
    if len(above) == _DEPTH:
        return
    # Beside Sims lie the other products, in trees just as large.
    for entry in [e for e in entries if e.name == "Sims"] or entries:
        skipped = _NO_SNAPSHOTS.fullmatch(entry.name) or _holds_snapshot(entry.name)
        # Unlike Path.is_file, this never raises. A broken link goes on, to be reported.
        if not skipped and not os.path.isfile(entry):  # noqa: PTH113
            yield from _walk(Path(entry), (*above, target))


def _is_layout_level(name: str) -> bool:
    return bool(name in ("Sims", *_SETS) or suite_of_folder(name) or _VOLUME.fullmatch(name))


def _identify(folder: Path) -> RunFolder:
    """Read `{suite}/[{volume}/][{set}/]{run}` from the end of the path, or of where it leads."""
    as_named, as_linked = (_parse(folder, path.parts) for path in (folder, folder.resolve()))
    return as_linked if as_linked.suite and not as_named.suite else as_named


def _parse(folder: Path, path_parts: tuple[str, ...]) -> RunFolder:
    parts = ["", "", "", "", *path_parts]
    name = parts.pop()
    run = RUN_NAME.fullmatch(name)
    if run is None or not (run["set"] in _SETS or run["set"] == parts[-1]):
        return RunFolder(folder)
    if parts[-1] == run["set"]:
        parts.pop()
    volume = parts.pop() if _VOLUME.fullmatch(parts[-1]) else None
    suite = suite_of_folder(parts[-1]) or (parts[-1] if parts[-2] == "Sims" else None)
    return RunFolder(folder, suite, volume or (suite and RELEASE.default_volume), run["set"], name)


def find_snapshots(folder: Path, source: Path) -> list[SnapshotFiles]:
    """The snapshots of a run. If `source` is one of its files or `snapdir`s, only that one."""
    paths: list[Path] = []
    for entry in _entries(folder):
        paths += _pieces_in(Path(entry)) if _PIECES_FOLDER.fullmatch(entry.name) else [Path(entry)]
    groups: dict[tuple[Path, str, int, bool], dict[int, Path]] = defaultdict(dict)
    for path in paths:
        if match := _FILE.fullmatch(path.name):
            key = path.parent, match["stem"], int(match["number"]), match["piece"] is None
            groups[key][int(match["piece"] or 0)] = path
    found = [
        SnapshotFiles(number, stem, tuple(pieces), tuple(pieces.values()))
        for (_, stem, number, _), pieces in groups.items()
    ]
    if folder not in source.parents:
        return found
    return [files for files in found if source in (*files.paths, files.paths[0].parent)]


def _pieces_in(folder: Path) -> list[Path]:
    try:
        return [Path(entry) for entry in _entries(folder)]
    except SourceError:
        # Opening this fails for the same reason, and fails that snapshot alone.
        return [folder / f"{folder.name.replace('snapdir', 'snapshot')}.0.hdf5"]
