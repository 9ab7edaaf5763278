"""A listed folder of a source, and the set of files that makes up one product of one run."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from camels_lake import limits
from camels_lake.errors import SourceError, UnfinishedError, listing, outlook_of
from camels_lake.sources.filesystem import DISK, FileStatus, FileSystem

_GZIP_RATIO = 4  # An upper bound for Rockstar's text, which usually shrinks 3 times.


@dataclass(frozen=True)
class FileSet:
    """The source files of one product of one run, at one output if the product has outputs.

    Attributes
    ----------
    paths
        The files, with pieces in numerical order.
    number
        The output number in the files' names, which may be in the release's old numbering.
    stem
        The name that the pieces share, such as `snapshot_090`.
    pieces
        The piece number of each file, for products that come in numbered pieces.
    run_share
        This run's index and the number of runs, where several runs share the files (CMD maps).
    alternatives
        Less complete forms of the same data, which are read only if the user names them.
    named_a
        The scale factor that the files' names give, as those of spectra, maps and hlists do.
    length_unit
        The unit of length that the user has stated for a header that lacks one, such as "Mpc/h".
    filesystem
        Where the files lie.
    is_read_in_part
        Whether only some datasets are wanted, so that a server will be asked for ranges.
    """

    paths: tuple[Path, ...]
    number: int | None = None
    stem: str = ""
    pieces: tuple[int, ...] = ()
    run_share: tuple[int, int] = (0, 1)
    alternatives: tuple["FileSet", ...] = ()
    named_a: float = 0.0
    length_unit: str | None = None
    filesystem: FileSystem = field(default=DISK, compare=False)
    is_read_in_part: bool = field(default=False, compare=False)

    @property
    def has_release_name(self) -> bool:
        """Whether the files are named as in the release (`snapshot_*`, `groups_*`)."""
        return self.stem.startswith(("snapshot", "groups"))

    @property
    def is_downloaded(self) -> bool:
        """Whether reading the files takes a local copy of them.

        Files that several runs share are not copied, since each run reads only a part of them.
        """
        _, run_count = self.run_share
        return self.filesystem.is_remote and run_count == 1

    @contextmanager
    def on_disk(self, scratch: Path) -> Iterator["FileSet"]:
        """Yield the file set for a reader: this one or, if `is_downloaded`, a copy in `scratch`."""
        if not self.is_downloaded:
            yield self
            return
        with self.filesystem.local_copies(self.paths, self.statuses(), scratch) as copies:
            yield replace(self, paths=tuple(copies), alternatives=(), filesystem=DISK)

    def statuses(self) -> list[FileStatus]:
        """Return each file's size and times: the present ones, or those a server first reported."""
        if self.filesystem.is_remote:
            return self._first_statuses
        return [self.filesystem.status(path) for path in self.paths]

    @cached_property
    def _first_statuses(self) -> list[FileStatus]:
        """The files' statuses when they were first needed, which are pickled with this set."""
        status = self.filesystem.status
        return [status(path, with_start=self.is_read_in_part) for path in self.paths]

    def size(self) -> int:
        """Return the total size in bytes, divided by the number of runs that share the files."""
        _, run_count = self.run_share
        return sum(status.size for status in self.statuses()) // run_count

    def unpacked_size(self) -> int:
        """Return `size()`, with gzipped text counted at its estimated uncompressed size."""
        statuses = zip(self.paths, self.statuses(), strict=True)
        gzipped_bytes = sum(status.size for path, status in statuses if path.suffix == ".gz")
        return self.size() + (_GZIP_RATIO - 1) * gzipped_bytes

    def signature(self) -> str:
        """Return a hash of the files' names, sizes and times, `run_share` and `length_unit`."""
        statuses = zip(self.paths, self.statuses(), strict=True)
        description = "\n".join(
            f"{path.name} {status.size} {status.modified_ns}" for path, status in statuses
        )
        unit = self.length_unit or ""
        return xxhash.xxh3_64_hexdigest(f"{description} {self.run_share}{unit}".encode())

    def each_piece(self) -> list["FileSet"]:
        """Return a file set for each numbered piece, which is probed without needing the others."""
        if not self.pieces:
            return []
        return [replace(self, paths=(path,), pieces=()) for path in self.paths]

    def check_pieces(self, piece_count: int) -> None:
        """Raise `SourceError` unless the files are pieces 0 to `piece_count - 1`, each once.

        Files without piece numbers are not checked.
        """
        if not self.pieces:
            return
        folder = self.paths[0].parent
        if piece_count > limits.PIECES.most:
            raise SourceError(
                f"{folder}: the header lists {piece_count:,} pieces, but the limit is "
                f"{limits.PIECES.most:,}."
            )
        if missing := sorted(set(range(piece_count)) - set(self.pieces)):
            names = listing(f"{self.stem}.{number}.hdf5" for number in missing)
            raise UnfinishedError(
                f"{folder} is incomplete: the header lists {piece_count} pieces, but these are "
                f"missing: {names}. Restore them and run again."
            )
        if len(self.paths) != piece_count:
            raise SourceError(
                f"{folder}: the header lists {piece_count} pieces, but there are "
                f"{len(self.paths)}, up to {self.paths[-1].name}."
            )


@dataclass(frozen=True)
class SourceFolder:
    """A folder of a source, with its names in natural order and whether each is a folder."""

    filesystem: FileSystem
    path: Path
    entries: dict[str, bool]

    @classmethod
    def listed(cls, filesystem: FileSystem, path: Path) -> "SourceFolder":
        """List the folder at `path`, or raise `SourceError` if that fails."""
        return cls(filesystem, path, filesystem.list_folder(path))

    @property
    def paths(self) -> list[Path]:
        """The path of each entry."""
        return [self.path / name for name in self.entries]

    def subfolder(self, name: str) -> "SourceFolder | None":
        """List a subfolder, or return None if it is unreadable. A temporary fault is raised."""
        try:
            return self.listed(self.filesystem, self.path / name)
        except SourceError as error:
            if outlook_of(error) == "passing":
                raise
            return None

    def only(self, keep: Callable[[str], bool]) -> "SourceFolder":
        """Return this folder with only the entries whose names pass a test."""
        entries = {name: is_folder for name, is_folder in self.entries.items() if keep(name)}
        return replace(self, entries=entries)

    def file_set(self, paths: Iterable[Path], **labels: Any) -> FileSet:
        """Return a `FileSet` of files on this folder's file system, with further attributes."""
        return FileSet(tuple(paths), filesystem=self.filesystem, **labels)


def find_numbered_hdf5(
    folder: SourceFolder, prefixes: tuple[str, ...], subfolder_prefix: str
) -> list[FileSet]:
    """Return a file set for each output that has files named `PREFIX_NNN[.K].hdf5`.

    NNN is the output and K the piece. The search covers a run's `folder` and its subfolders named
    `{subfolder_prefix}_NNN`. An output that is stored twice, under two prefixes or both whole and
    in pieces, gets a file set for each copy.
    """
    pattern = re.compile(
        rf"(?P<stem>({'|'.join(prefixes)})_(?P<number>\d+))(\.(?P<piece>\d+))?\.hdf5"
    )
    candidates: list[tuple[str, str]] = []  # the subfolder, if any, and the file's name
    for name in folder.entries:
        if not (match := re.fullmatch(rf"{subfolder_prefix}_(\d+)", name)):
            candidates.append(("", name))
        elif subfolder := folder.subfolder(name):
            candidates += [(name, inner) for inner in subfolder.entries]
        else:  # Opening this file will raise the error later, which then fails only this output.
            candidates.append((name, f"{prefixes[0]}_{match[1]}.0.hdf5"))
    groups: dict[tuple[str, str, int, bool], dict[int, Path]] = defaultdict(dict)
    for parent, name in candidates:
        if match := pattern.fullmatch(name):
            key = parent, match["stem"], int(match["number"]), match["piece"] is None
            groups[key][int(match["piece"] or 0)] = folder.path / parent / name
    return [
        folder.file_set(pieces.values(), number=number, stem=stem, pieces=tuple(pieces))
        for (_, stem, number, _), pieces in groups.items()
    ]


def pieces_of_named_file(
    folder: SourceFolder, name: str, is_piece: Callable[[Path, FileSystem], bool]
) -> FileSet:
    """Return the file set of a file of any name, with its siblings if it is `STEM.K.SUFFIX`.

    The digits may be those of a name such as `box_z1.5.hdf5`, so siblings are joined only if
    `is_piece` says that the named file's header is that of one piece among several.
    The output's number is the one that ends the stem, as in `snap_m25n256_151.hdf5`, if any.
    """
    stem, pieces = Path(name).stem, {0: folder.path / name}
    if piece := re.fullmatch(r"(.+)\.\d+", stem):
        sibling = re.compile(rf"{re.escape(piece[1])}\.(\d+){re.escape(Path(name).suffix)}")
        matches = filter(None, map(sibling.fullmatch, folder.entries))
        siblings = {int(match[1]): folder.path / match[0] for match in matches}
        if 0 in siblings and (len(siblings) == 1 or is_piece(pieces[0], folder.filesystem)):
            stem, pieces = piece[1], siblings
    ending = re.search(r"[_-](\d{1,4})$", stem)
    number = int(ending[1]) if ending else None
    return folder.file_set(pieces.values(), number=number, stem=stem, pieces=tuple(pieces))
