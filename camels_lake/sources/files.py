"""The set of files that makes up one product of one run, and helpers that find such sets."""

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
        The name that the pieces share, such as `snapshot_090`. For spectra and maps, whose names
        give a redshift and no number, it is that redshift as text.
    pieces
        The piece number of each file, for products that come in numbered pieces.
    run_share
        This run's index and the number of runs, where several runs share the files (CMD maps).
    alternatives
        Less complete forms of the same data, which are read only if the user names them.
    """

    paths: tuple[Path, ...]
    number: int | None = None
    stem: str = ""
    pieces: tuple[int, ...] = ()
    run_share: tuple[int, int] = (0, 1)
    alternatives: tuple["FileSet", ...] = ()

    @property
    def has_release_name(self) -> bool:
        """Whether the files are named as in the release (`snapshot_*`, `groups_*`)."""
        return self.stem.startswith(("snapshot", "groups"))

    @property
    def max_concurrent(self) -> int | None:
        """How many file sets of this source may be converted at once, or None for no limit."""
        return None

    def on_disk(self, scratch: Path) -> AbstractContextManager["FileSet"]:
        """Return a context manager that yields this file set, since its files are already local.

        The subclass for remote files downloads them into `scratch` instead.
        """
        return nullcontext(self)

    def stat_results(self) -> list[os.stat_result]:
        """Return the `os.stat` result of each file, or raise `SourceError` if that fails."""
        try:
            return [path.stat() for path in self.paths]
        except OSError as error:
            raise SourceError(f"Cannot read {error.filename}: {error.strerror}.") from error

    def size(self) -> int:
        """Return the total size in bytes, divided by the number of runs that share the files."""
        _, run_count = self.run_share
        return sum(stat.st_size for stat in self.stat_results()) // run_count

    def unpacked_size(self) -> int:
        """Return `size()`, with gzipped text counted at its estimated uncompressed size."""
        stats = zip(self.paths, self.stat_results(), strict=True)
        gzipped_bytes = sum(stat.st_size for path, stat in stats if path.suffix == ".gz")
        return self.size() + (_GZIP_RATIO - 1) * gzipped_bytes

    def signature(self) -> str:
        """Return a hash of the files' names, sizes and modification times, and of `run_share`."""
        stats = zip(self.paths, self.stat_results(), strict=True)
        description = "\n".join(
            f"{path.name} {stat.st_size} {stat.st_mtime_ns}" for path, stat in stats
        )
        return xxhash.xxh3_64_hexdigest(f"{description} {self.run_share}".encode())

    def check_pieces(self, piece_count: int) -> None:
        """Raise `SourceError` unless the files are pieces 0 to `piece_count - 1`, each once."""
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


def list_folder(folder: Path) -> list[os.DirEntry[str]]:
    """Return a folder's entries in natural order (2 before 10), or raise `SourceError`."""
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: natural_key(entry.name))
    except OSError as error:
        raise SourceError(f"Cannot list {folder}: {error.strerror}.") from error


def find_numbered_hdf5(
    folder: Path, prefixes: tuple[str, ...], subfolder_prefix: str
) -> list[FileSet]:
    """Return a file set for each output that has files named `PREFIX_NNN[.K].hdf5`.

    NNN is the output and K the piece. The search covers a run's `folder` and its subfolders named
    `{subfolder_prefix}_NNN`. An output that is stored twice, under two prefixes or both whole and
    in pieces, gets a file set for each copy.
    """
    pattern = re.compile(
        rf"(?P<stem>({'|'.join(prefixes)})_(?P<number>\d+))(\.(?P<piece>\d+))?\.hdf5"
    )
    candidates: list[tuple[str, str]] = []
    for entry in list_folder(folder):
        if match := re.fullmatch(rf"{subfolder_prefix}_(\d+)", entry.name):
            names = _list_pieces_folder(Path(entry), f"{prefixes[0]}_{match[1]}")
            candidates += [(entry.path, name) for name in names]
        else:
            candidates.append((str(folder), entry.name))
    groups: dict[tuple[str, str, int, bool], dict[int, Path]] = defaultdict(dict)
    for parent, name in candidates:
        if match := pattern.fullmatch(name):
            key = parent, match["stem"], int(match["number"]), match["piece"] is None
            groups[key][int(match["piece"] or 0)] = Path(parent, name)
    return [
        FileSet(tuple(pieces.values()), number, stem, tuple(pieces))
        for (_, stem, number, _), pieces in groups.items()
    ]


def _list_pieces_folder(folder: Path, stem: str) -> list[str]:
    """Return the names in a folder of pieces, or the name of piece 0 if it cannot be listed."""
    try:
        return [entry.name for entry in list_folder(folder)]
    except SourceError:
        # Opening this file will raise the same error later, which then fails only this output.
        return [f"{stem}.0.hdf5"]
