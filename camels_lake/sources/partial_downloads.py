"""Recognise downloads that are still running, and what earlier downloads have left behind.

A file that is still arriving is worth waiting for, whereas a broken one is not. Download tools
also leave files under other names: unfinished ones, second copies and compressed ones.
"""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

from camels_lake.errors import SourceError, UnfinishedError
from camels_lake.schema.products import PRODUCTS
from camels_lake.sources.files import FileSet, SourceFolder
from camels_lake.sources.filesystem import FileSystem

# A transfer that has not touched any of a product's files for this long has stopped.
_STALLED_SECONDS = 24 * 3600

_UNFINISHED_SUFFIX = r"\.(part|crdownload|download|filepart|tmp|aria2|(\w{8}\.)?partial)"
_DUPLICATE_SUFFIX = r"\.\d+"  # wget adds this, whereas a browser puts ` (1)` before the extension.
_COMPRESSED_SUFFIX = r"\.(gz|bz2|xz|zst|zip)"
_DOWNLOAD_NAME = re.compile(
    r"(?P<stem>.+?)(?P<browser> ?\(\d+\))?(?P<extension>\.(hdf5|list|dat|bin|txt|npy)(\.gz)??)"
    rf"((?P<unfinished>{_UNFINISHED_SUFFIX})|(?P<duplicate>{_DUPLICATE_SUFFIX})"
    rf"|(?P<compressed>{_COMPRESSED_SUFFIX}))?",
    re.IGNORECASE,
)
_COMPARED_BYTES = 1 << 20


def check_not_recently_modified(files: FileSet, seconds: float) -> None:
    """Raise a `SourceError` marked "arriving" if a file changed in the last `seconds`.

    A text file that stops at the end of a line looks complete, so only its age can tell.
    """
    now = time.time()
    if any(abs(now - status.modified_ns / 1e9) < seconds for status in files.statuses()):
        message = f"{files.paths[0]} changed in the last {seconds:g} s."
        raise SourceError(message, outlook="arriving")


@contextmanager
def flag_if_still_arriving(files: FileSet) -> Iterator[None]:
    """Re-raise an `UnfinishedError` from the block, marked "arriving" if the files are recent.

    They are recent if any of them was created or changed in the last 24 hours.
    """
    try:
        yield
    except UnfinishedError as error:
        with suppress(SourceError):
            if time.time() - max(status.arrived for status in files.statuses()) < _STALLED_SECONDS:
                error.outlook = "arriving"
        raise


def intended_name(name: str) -> str:
    """Return a file's name without a download's additions, such as `.part`, `.1` or ` (1)`."""
    match = _DOWNLOAD_NAME.fullmatch(unquote(name))
    return match["stem"] + match["extension"].lower() if match else name


class DownloadLeftovers:
    """Finds the files that downloads have left beside a source's files, or in place of them.

    Each folder is listed once, when it is first needed.
    """

    def __init__(self, filesystem: FileSystem) -> None:
        self._filesystem = filesystem
        self._names: dict[Path, dict[str, list[str]]] = {}

    def _names_by_intended_name(self, folder: Path) -> dict[str, list[str]]:
        """Return a folder's names, grouped by `intended_name` and cached. Empty if unreadable."""
        if folder not in self._names:
            self._names[folder] = defaultdict(list)
            with suppress(SourceError):  # The product's reader reports an unreadable folder.
                for name in sorted(self._filesystem.list_folder(folder)):
                    self._names[folder][intended_name(name)].append(name)
        return self._names[folder]

    def check_complete(self, paths: Iterable[Path]) -> None:
        """Raise `SourceError` if aria2 is still writing a file, or a second download differs."""
        for path in paths:
            for name in self._names_by_intended_name(path.parent).get(path.name, ()):
                if name == path.name:
                    continue
                if name.endswith(".aria2"):  # aria2 fills a file of full length in any order.
                    raise UnfinishedError(
                        f"{path} is not whole while {name} lies beside it. Finish the download."
                    )
                is_duplicate = _leftover_kind(name) == "duplicate"
                if is_duplicate and _contents_differ(self._filesystem, path.with_name(name), path):
                    raise SourceError(
                        f"{path} differs from {name}, which looks like a second download of it. "
                        f"Keep only the right one, and name it {path.name}."
                    )

    def describe_skipped(
        self, folders: Iterable[SourceFolder], product: str, file_sets: Iterable[FileSet]
    ) -> Iterator[str]:
        """Yield a note for each file of a product that exists only under a leftover's name.

        `file_sets` are the product's files that were found under their proper names.
        """
        pattern, is_subfolder = re.compile(PRODUCTS[product].marks), PRODUCTS[product].is_subfolder
        # If some pieces of an output were found, the check of its header reports the missing ones.
        with_pieces = {files.paths[0].parent for files in file_sets if files.pieces}
        for folder in folders:
            subfolders = set(folder.only(is_subfolder).paths)
            for parent in (folder.path, *sorted(subfolders - with_pieces)):
                for intended, names in self._names_by_intended_name(parent).items():
                    if pattern.fullmatch(intended) and not any(map(pattern.fullmatch, names)):
                        advice = _advice_for(names[0], intended)
                        yield f"{parent / names[0]} was left out: {advice}."


def _leftover_kind(name: str) -> str:
    """Return "unfinished", "compressed" or "duplicate", judging by a leftover file's name."""
    match = _DOWNLOAD_NAME.fullmatch(unquote(name))
    assert match is not None
    return next((kind for kind in ("unfinished", "compressed") if match[kind]), "duplicate")


def _advice_for(name: str, intended: str) -> str:
    """Return the phrase that tells the user why a leftover file is skipped, or what to do."""
    return {
        "unfinished": "its download is not finished",
        "compressed": "it has to be unpacked",
        "duplicate": f"if it is complete, rename it to {intended}",
    }[_leftover_kind(name)]


def _contents_differ(filesystem: FileSystem, copy: Path, path: Path) -> bool:
    """Return whether `copy`, a second download, has other bytes than the file at `path`.

    Only the first and last MiB of `copy` are compared, so that a rerun stays quick. A copy that
    merely stopped early does not count as different. An unreadable file raises `SourceError`.
    """
    size = filesystem.status(copy).size
    with filesystem.open(copy) as copy_file, filesystem.open(path) as original_file:
        for start in (0, max(0, size - _COMPARED_BYTES)):
            copy_file.seek(start)
            original_file.seek(start)
            if (sample := copy_file.read(_COMPARED_BYTES)) != original_file.read(len(sample)):
                return True
    return False
