"""Finding runs and their snapshot files, in any of the release's layouts."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from camels_lake.errors import SourceError
from camels_lake.schema.suites import RELEASE, natural_key, suite_of_folder

LOOKED_FOR = (
    "Sims/{suite}/[{volume}/][{set}/]{run}/ holding snapshot_NNN.hdf5 or "
    "snapdir_NNN/snapshot_NNN.K.hdf5 (or snap_ for snapshot_)"
)

_FILE = re.compile(r"(?P<stem>(?P<prefix>snap|snapshot)_(?P<number>\d+))(\.(?P<piece>\d+))?\.hdf5")
_PIECES_FOLDER = re.compile(r"snapdir_(?P<number>\d+)")
_VOLUME = re.compile(r"L\d+(\.\d+)?n\d+")
_RUN = re.compile(r"(?P<set>[A-Za-z0-9]+)_[\w.+-]+")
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


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: natural_key(entry.name))
    except OSError as error:
        raise SourceError(f"Cannot list {folder}: {error.strerror}.") from error


def find_runs(source: Path) -> Iterator[RunFolder | SourceError]:
    """Every folder of snapshots at or below `source`, or the reason one could not be searched."""
    if not source.exists():
        raise SourceError(f"The source {source} does not exist.")
    if source.is_file() or _PIECES_FOLDER.fullmatch(source.name):
        folder = source.parent
        yield _identify(folder.parent if _PIECES_FOLDER.fullmatch(folder.name) else folder)
    else:
        yield from _walk(source, ())


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[RunFolder | SourceError]:
    # Links are followed, since runs are often links; only a loop is cut.
    if len(above) > _DEPTH or (target := folder.resolve()) in above:
        return
    try:
        entries = _entries(folder)
    except SourceError as error:
        if not above or _identify(folder).name or suite_of_folder(folder.name):
            yield error
        return
    if any(_FILE.fullmatch(e.name) or _PIECES_FOLDER.fullmatch(e.name) for e in entries):
        yield _identify(folder)
    # Beside Sims lie the other products, in trees just as large.
    for entry in [e for e in entries if e.name == "Sims"] or entries:
        skipped = _NO_SNAPSHOTS.fullmatch(entry.name) or _PIECES_FOLDER.fullmatch(entry.name)
        if not skipped and os.path.isdir(entry):  # noqa: PTH112  (False on a looping link)
            yield from _walk(Path(entry), (*above, target))


def _identify(folder: Path) -> RunFolder:
    """Read `{suite}/[{volume}/][{set}/]{run}` from the end of the path, or of where it leads."""
    for path in (folder, folder.resolve()):
        found = _parse(folder, list(path.parts))
        if found.suite:
            return found
    return _parse(folder, list(folder.parts))


def _parse(folder: Path, parts: list[str]) -> RunFolder:
    parts = ["", "", "", "", *parts]
    name = parts.pop()
    run = _RUN.fullmatch(name)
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
        if _PIECES_FOLDER.fullmatch(entry.name):
            paths += map(Path, _entries(Path(entry)))
        else:
            paths.append(Path(entry))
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
