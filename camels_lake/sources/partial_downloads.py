"""Telling files that are still arriving from files that are broken."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

from camels_lake.errors import SourceError, UnfinishedError
from camels_lake.schema.products import PRODUCTS
from camels_lake.sources.files import FileSet

# A transfer that has not touched a unit for this many seconds has stopped.
_STALLED_SECONDS = 24 * 3600


def check_not_recently_modified(files: FileSet, seconds: float) -> None:
    """Text that stops at the end of a line looks whole, so only its age can tell."""
    now = time.time()
    if any(abs(now - status.st_mtime) < seconds for status in files.stat_results()):
        message = f"{files.paths[0]} changed in the last {seconds:g} s."
        raise SourceError(message, outlook="arriving")


@contextmanager
def flag_if_still_arriving(files: FileSet) -> Iterator[None]:
    """If the block finds these files unfinished, and one came lately, they are arriving."""
    try:
        yield
    except UnfinishedError as error:
        with suppress(SourceError):
            # Copying tools give a file its old mtime, so it is ctime that says when it came.
            if (
                time.time() - max(status.st_ctime for status in files.stat_results())
                < _STALLED_SECONDS
            ):
                error.outlook = "arriving"
        raise


_UNFINISHED = r"\.(part|crdownload|download|filepart|tmp|aria2|(\w{8}\.)?partial)"
_AGAIN = r"\.\d+"  # wget's; a browser puts ` (1)` before the extension
_PACKED = r"\.(gz|bz2|xz|zst|zip)"
_STRAY = re.compile(
    r"(?P<stem>.+?)(?P<browser> ?\(\d+\))?(?P<extension>\.(hdf5|list|dat|bin|txt|npy)(\.gz)??)"
    rf"((?P<unfinished>{_UNFINISHED})|(?P<again>{_AGAIN})|(?P<packed>{_PACKED}))?",
    re.IGNORECASE,
)
_END_BYTES = 1 << 20


def intended_name(name: str) -> str:
    """The name that a file would have, had its download gone plainly."""
    match = _STRAY.fullmatch(unquote(name))
    return match["stem"] + match["extension"].lower() if match else name


class DownloadLeftovers:
    """Lists each folder once, and no sooner than it must."""

    def __init__(self) -> None:
        self._names: dict[Path, dict[str, list[str]]] = {}

    def _in(self, folder: Path) -> dict[str, list[str]]:
        """A folder's names, by the name that each was meant to have."""
        if folder not in self._names:
            self._names[folder] = defaultdict(list)
            with suppress(OSError):  # the product's reader reports it
                for name in sorted(os.listdir(folder)):  # noqa: PTH208
                    self._names[folder][intended_name(name)].append(name)
        return self._names[folder]

    def check_complete(self, paths: Iterable[Path]) -> None:
        """Refuse a file that is still being written, or that a second download contradicts."""
        for path in paths:
            for name in (n for n in self._in(path.parent).get(path.name, ()) if n != path.name):
                if name.endswith(".aria2"):  # which fills a file of full length in any order
                    raise UnfinishedError(
                        f"{path} is not whole while {name} lies beside it. Finish the download."
                    )
                if _kind(name) == "again" and _differs(path.with_name(name), path):
                    raise SourceError(
                        f"{path} differs from {name}, which looks like a second download of it. "
                        f"Keep the right one alone, as {path.name}."
                    )

    def describe_skipped(
        self, folders: Iterable[Path], product: str, found: Iterable[FileSet]
    ) -> Iterator[str]:
        """On the product's files that are there only under a name that is not read."""
        marks = re.compile(PRODUCTS[product].marks)
        # Where some pieces of an output are found, its header tells of the others.
        counted = {files.paths[0].parent for files in found if files.pieces}
        for folder in folders:
            inner = {folder / n for n in self._in(folder) if "." not in n and marks.fullmatch(n)}
            for place in (folder, *sorted(inner - counted)):
                for meant, names in self._in(place).items():
                    if marks.fullmatch(meant) and not any(map(marks.fullmatch, names)):
                        yield f"{place / names[0]} was left out: {_advice(names[0], meant)}."


def _kind(name: str) -> str:
    match = _STRAY.fullmatch(unquote(name))
    assert match is not None
    return next((kind for kind in ("unfinished", "packed") if match[kind]), "again")


def _advice(name: str, meant: str) -> str:
    return {
        "unfinished": "its download is not finished",
        "packed": "it has to be unpacked",
        "again": f"if it is whole, rename it to {meant}",
    }[_kind(name)]


def _differs(copy: Path, path: Path) -> bool:
    """False also for a copy that stopped early. Their ends tell, so that a rerun stays quick."""
    try:
        with copy.open("rb") as one, path.open("rb") as other:
            size = one.seek(0, os.SEEK_END)
            for start in (0, max(0, size - _END_BYTES)):
                one.seek(start)
                other.seek(start)
                if (part := one.read(_END_BYTES)) != other.read(len(part)):
                    return True
    except OSError as error:
        raise SourceError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return False
