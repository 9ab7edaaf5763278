"""The files of one unit of a source, and finding those that are named by number and piece."""

import os
import re
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import xxhash

from camels_lake import limits
from camels_lake.errors import SourceError, UnfinishedError, listing
from camels_lake.schema.suites import natural_key

_GZIP_SHRINKAGE = 4  # of Rockstar's text, at most; it is usually 3


@dataclass(frozen=True)
class FileSet:
    paths: tuple[Path, ...]
    number: int | None = None  # as the name has it, which may be in the old numbering
    stem: str = ""  # such as `snapshot_090`
    pieces: tuple[int, ...] = ()
    run_share: tuple[int, int] = (0, 1)  # which of how many runs, where several share the files
    alternatives: tuple[
        "FileSet", ...
    ] = ()  # lesser forms of the same, which are read only if named

    @property
    def has_release_name(self) -> bool:
        return self.stem.startswith(("snapshot", "groups"))

    @property
    def max_concurrent(self) -> int | None:
        """The most units of their source that may be worked on together."""
        return None

    def on_disk(self, scratch: Path) -> AbstractContextManager["FileSet"]:
        """The files where a reader can open them."""
        return nullcontext(self)

    def stat_results(self) -> list[os.stat_result]:
        try:
            return [path.stat() for path in self.paths]
        except OSError as error:
            raise SourceError(f"Cannot read {error.filename}: {error.strerror}.") from error

    def size(self) -> int:
        """The bytes that are this run's."""
        return sum(status.st_size for status in self.stat_results()) // self.run_share[1]

    def unpacked_size(self) -> int:
        """The same, with an estimate for gzipped text."""
        sizes = zip(self.paths, self.stat_results(), strict=True)
        gzipped = sum(status.st_size for path, status in sizes if path.suffix == ".gz")
        return self.size() + (_GZIP_SHRINKAGE - 1) * gzipped

    def signature(self) -> str:
        """Changes when a file's name, size or time does."""
        stats = zip(self.paths, self.stat_results(), strict=True)
        listed = "\n".join(f"{path.name} {s.st_size} {s.st_mtime_ns}" for path, s in stats)
        return xxhash.xxh3_64_hexdigest(f"{listed} {self.run_share}".encode())

    def check_pieces(self, listed: int) -> None:
        """Refuse a set of HDF5 files that is not the `listed` pieces of its header."""
        folder = self.paths[0].parent
        if listed > limits.PIECES.most:
            raise SourceError(
                f"{folder}: the header lists {listed:,} pieces, but the limit is "
                f"{limits.PIECES.most:,}."
            )
        if missing := sorted(set(range(listed)) - set(self.pieces)):
            names = listing(f"{self.stem}.{number}.hdf5" for number in missing)
            raise UnfinishedError(
                f"{folder} is incomplete: the header lists {listed} pieces, but these are "
                f"missing: {names}. Restore them and run again."
            )
        if len(self.paths) != listed:
            raise SourceError(
                f"{folder}: the header lists {listed} pieces, but there are "
                f"{len(self.paths)}, up to {self.paths[-1].name}."
            )


def list_folder(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: natural_key(entry.name))
    except OSError as error:
        raise SourceError(f"Cannot list {folder}: {error.strerror}.") from error


def find_numbered_hdf5(
    folder: Path, prefixes: tuple[str, ...], pieces_folder: str
) -> list[FileSet]:
    """Each `PREFIX_NNN[.K].hdf5` in a run's folder or in its `{pieces_folder}_NNN` folders."""
    name = re.compile(rf"(?P<stem>({'|'.join(prefixes)})_(?P<number>\d+))(\.(?P<piece>\d+))?\.hdf5")
    paths: list[tuple[str, str]] = []
    for entry in list_folder(folder):
        if match := re.fullmatch(rf"{pieces_folder}_(\d+)", entry.name):
            paths += [(entry.path, n) for n in _names_in(Path(entry), f"{prefixes[0]}_{match[1]}")]
        else:
            paths.append((str(folder), entry.name))
    groups: dict[tuple[str, str, int, bool], dict[int, Path]] = defaultdict(dict)
    for parent, file in paths:
        if match := name.fullmatch(file):
            key = parent, match["stem"], int(match["number"]), match["piece"] is None
            groups[key][int(match["piece"] or 0)] = Path(parent, file)
    return [
        FileSet(tuple(pieces.values()), number, stem, tuple(pieces))
        for (_, stem, number, _), pieces in groups.items()
    ]


def _names_in(folder: Path, stem: str) -> list[str]:
    try:
        return [entry.name for entry in list_folder(folder)]
    except SourceError:
        return [f"{stem}.0.hdf5"]  # opening this fails for the same reason, and fails it alone
