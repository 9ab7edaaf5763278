"""A unit's files on a web server, which are on disk only while they are being converted."""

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
    remote: RemoteSource = field(kw_only=True, compare=False)

    @property
    def max_concurrent(self) -> int:
        return self.remote.connections

    @cached_property
    def versions(self) -> list[FileVersion]:
        return [self.remote.file_version(path) for path in self.paths]

    def stat_results(self) -> list[Any]:
        """As a copy made with `wget -N` has it, so that either source continues the other."""
        return [
            SimpleNamespace(
                st_size=stamp.size,
                st_mtime=stamp.timestamp,
                st_ctime=stamp.timestamp,
                st_mtime_ns=stamp.timestamp * 10**9,
                st_dev=None,
                st_ino=str(path),
            )
            for path, stamp in zip(self.paths, self.versions, strict=True)
        ]

    def with_local_paths(self, paths: list[Path]) -> FileSet:
        return FileSet(tuple(paths), self.number, self.stem, self.pieces, self.run_share)

    @contextmanager
    def on_disk(self, scratch: Path) -> Iterator[FileSet]:
        with _own_folder(scratch) as folder, report_remote_paths(self.paths[0], folder):
            if (size := self.size()) > (free := shutil.disk_usage(folder).free):
                raise ResourceError(
                    f"{self.paths[0]} and its fellows take {byte_size(size)}, but {scratch} has "
                    f"{byte_size(free)} free. Name another --scratch."
                )
            copies = [local_copy_path(path, folder) for path in self.paths]
            for path, stamp, copy in zip(self.paths, self.versions, copies, strict=True):
                with _using(scratch):
                    self._download(path, stamp, copy)
                os.utime(copy, (stamp.timestamp, stamp.timestamp))
            yield self.with_local_paths(copies)

    def _download(self, path: Path, stamp: FileVersion, copy: Path) -> None:
        with copy.open("wb") as file:
            self.remote.download_range(path, stamp, 0, stamp.size, file)


def local_copy_path(path: Path, folder: Path) -> Path:
    """The place of a remote file under a local folder, with all the names that it has there."""
    local = folder.joinpath(*path.parts[2:])
    with _using(folder):
        local.parent.mkdir(parents=True, exist_ok=True)
    return local


@contextmanager
def report_remote_paths(path: Path, folder: Path) -> Iterator[None]:
    """Errors about stand-ins under `folder` name the originals, which are on the host of `path`."""
    try:
        yield
    except SourceError as error:
        error.args = (str(error).replace(str(folder), str(path.parents[len(path.parts) - 3])),)
        raise


@contextmanager
def _using(scratch: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot use scratch space in {scratch}: {error.strerror}.") from error


@contextmanager
def _own_folder(scratch: Path) -> Iterator[Path]:
    """Locked while in use, so that the next download here can clear what a killed one left."""
    stem = f"download-{socket.gethostname()}"  # some file systems lock for one machine only
    folder = scratch / f"{stem}-{secrets.token_hex(6)}"
    lock = FileLock(f"{folder}.lock")
    with _using(scratch):
        scratch.mkdir(parents=True, exist_ok=True)
        for other in scratch.glob(f"{stem}-{'[0-9a-f]' * 12}"):
            with suppress(OSError), FileLock(f"{other}.lock", blocking=False):
                _remove(other)
        lock.acquire()
    try:
        with _using(scratch):
            folder.mkdir(mode=0o700)  # the source may be behind a password
        yield folder
    finally:
        _remove(folder)
        lock.release()


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    Path(f"{folder}.lock").unlink(missing_ok=True)
