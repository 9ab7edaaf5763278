"""Download a product's files from a web server, and keep them only while they are converted."""

import os
import secrets
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from filelock import FileLock

from camels_lake.errors import ResourceError, SourceError, StorageError, byte_size
from camels_lake.sources.files import FileSet
from camels_lake.sources.web.server import FileVersion, RemoteSource


@dataclass(frozen=True)
class RemoteFileSet(FileSet):
    """A `FileSet` whose files are on the web server `remote`."""

    remote: RemoteSource = field(kw_only=True, compare=False)

    @property
    def max_concurrent(self) -> int:
        """How many file sets may be converted at once: one for each connection to the server."""
        return self.remote.connections

    @cached_property
    def versions(self) -> list[FileVersion]:
        """The size, date and ETag of each file, as the server first reported them."""
        return [self.remote.file_version(path) for path in self.paths]

    def stat_results(self) -> list[Any]:
        """Return imitations of `os.stat` results, with the server's sizes and dates.

        They match those of a copy made with `wget -N`, so an ingestion that began from the server
        can continue from such a copy, and the other way round.
        """
        return [
            SimpleNamespace(
                st_size=version.size,
                st_mtime=version.timestamp,
                st_ctime=version.timestamp,
                st_mtime_ns=version.timestamp * 10**9,
                st_dev=None,
                st_ino=str(path),
            )
            for path, version in zip(self.paths, self.versions, strict=True)
        ]

    def with_local_paths(self, paths: list[Path]) -> FileSet:
        """Return a plain `FileSet` with the same labels, for local copies at `paths`."""
        return FileSet(tuple(paths), self.number, self.stem, self.pieces, self.run_share)

    @contextmanager
    def on_disk(self, scratch: Path) -> Iterator[FileSet]:
        """Download the files into `scratch`, yield the local copies, and then delete them.

        Raises `ResourceError` if `scratch` has too little free space.
        """
        with _locked_download_folder(scratch) as folder, report_remote_paths(self.paths[0], folder):
            size, free = self.size(), shutil.disk_usage(folder).free
            if size > free:
                raise ResourceError(
                    f"Downloading the product of {self.paths[0]} takes {byte_size(size)}, but "
                    f"{scratch} has {byte_size(free)} free. Name another --scratch."
                )
            copies = [local_copy_path(path, folder) for path in self.paths]
            for path, version, copy in zip(self.paths, self.versions, copies, strict=True):
                with _report_scratch_errors(scratch):
                    self._download(path, version, copy)
                os.utime(copy, (version.timestamp, version.timestamp))
            yield self.with_local_paths(copies)

    def _download(self, path: Path, version: FileVersion, copy: Path) -> None:
        """Download one whole remote file to the local path `copy`."""
        with copy.open("wb") as file:
            self.remote.download_range(path, version, 0, version.size, file)


def local_copy_path(path: Path, folder: Path) -> Path:
    """Return where a remote file's copy goes under `folder`, and create its parent folders.

    The copy keeps the whole path that the file has on the server, since readers use those names.
    """
    local = folder.joinpath(*path.parts[2:])
    with _report_scratch_errors(folder):
        local.parent.mkdir(parents=True, exist_ok=True)
    return local


@contextmanager
def report_remote_paths(path: Path, folder: Path) -> Iterator[None]:
    """Make a `SourceError` from the block name remote files, not their copies under `folder`.

    `path` is any path on the same server.
    """
    try:
        yield
    except SourceError as error:
        server = path.parents[len(path.parts) - 3]  # The first two parts are the scheme and host.
        error.args = (str(error).replace(str(folder), str(server)),)
        raise


@contextmanager
def _report_scratch_errors(scratch: Path) -> Iterator[None]:
    """Turn an `OSError` from the block into a `StorageError` that names the scratch folder."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot use scratch space in {scratch}: {error.strerror}.") from error


@contextmanager
def _locked_download_folder(scratch: Path) -> Iterator[Path]:
    """Yield a new private folder in `scratch`, and delete it afterwards.

    It is locked while in use. Unlocked ones were left by killed processes, and are deleted first.
    """
    # On some file systems, a lock is seen by only one machine.
    stem = f"download-{socket.gethostname()}"
    folder = scratch / f"{stem}-{secrets.token_hex(6)}"
    lock = FileLock(f"{folder}.lock")
    with _report_scratch_errors(scratch):
        scratch.mkdir(parents=True, exist_ok=True)
        for other in scratch.glob(f"{stem}-{'[0-9a-f]' * 12}"):
            with suppress(OSError), FileLock(f"{other}.lock", blocking=False):
                _remove_download_folder(other)
        lock.acquire()
    try:
        with _report_scratch_errors(scratch):
            folder.mkdir(mode=0o700)  # The source may be behind a password.
        yield folder
    finally:
        _remove_download_folder(folder)
        lock.release()


def _remove_download_folder(folder: Path) -> None:
    """Delete a download folder and its lock file."""
    shutil.rmtree(folder, ignore_errors=True)
    Path(f"{folder}.lock").unlink(missing_ok=True)
