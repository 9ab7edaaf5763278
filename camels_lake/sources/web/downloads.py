"""The scratch folder that holds a product's downloaded files while they are converted."""

import secrets
import shutil
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from camels_lake.errors import ResourceError, SourceError, StorageError, byte_size
from camels_lake.runtime.file_locks import try_lock


@contextmanager
def download_folder(scratch: Path, path: Path, size: int) -> Iterator[Path]:
    """Yield a new folder in `scratch` for `size` bytes of downloads, and delete it afterwards.

    `path` is one of the remote files. A `SourceError` from the block is made to name those, and not
    their copies. Raises `ResourceError` if `scratch` has too little free space.
    """
    with _locked_download_folder(scratch) as folder:
        check_free_space(scratch, path, size)
        try:
            yield folder
        except SourceError as error:
            server = path.parents[len(path.parts) - 3]  # the first two parts: scheme and host
            error.args = (str(error).replace(str(folder), str(server)),)
            raise


def check_free_space(scratch: Path, path: Path, size: int) -> None:
    """Raise `ResourceError` unless `scratch` has room for `size` bytes of the product of `path`."""
    if size > (free := shutil.disk_usage(scratch).free):
        raise ResourceError(
            f"Downloading the product of {path} takes {byte_size(size)}, but {scratch} has "
            f"{byte_size(free)} free. Name another --scratch."
        )


def local_copy_path(path: Path, folder: Path) -> Path:
    """Return where a remote file's copy goes under `folder`, and create its parent folders.

    The copy keeps the whole path that the file has on the server, since readers use those names.
    """
    local = folder.joinpath(*path.parts[2:])
    local.parent.mkdir(parents=True, exist_ok=True)
    return local


@contextmanager
def report_scratch_errors(scratch: Path) -> Iterator[None]:
    """Turn an `OSError` from the block into a `StorageError` that names the scratch folder."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot use scratch space in {scratch}: {error.strerror}.") from error


@contextmanager
def _locked_download_folder(scratch: Path) -> Iterator[Path]:
    """Yield a new private folder in `scratch`, and delete it afterwards.

    It is locked while in use. Unlocked ones were left by killed processes, and are deleted first.
    On a file system without locks nothing tells them from those in use, so they are left.
    """
    # On some file systems, a lock is seen by only one machine.
    stem = f"download-{socket.gethostname()}"
    folder = scratch / f"{stem}-{secrets.token_hex(6)}"
    with ExitStack() as cleanup:
        with report_scratch_errors(scratch):
            scratch.mkdir(parents=True, exist_ok=True)
            for other in scratch.glob(f"{stem}-{'[0-9a-f]' * 12}"):
                with suppress(OSError), try_lock(_lock_file(other)) as state:
                    if state == "acquired":
                        _remove_download_folder(other)
            cleanup.enter_context(try_lock(_lock_file(folder)))
            cleanup.callback(_remove_download_folder, folder)
            folder.mkdir(mode=0o700)  # The source may be behind a password.
        yield folder


def _lock_file(folder: Path) -> Path:
    """Return the path of the file whose lock shows that a download folder is in use."""
    return Path(f"{folder}.lock")


def _remove_download_folder(folder: Path) -> None:
    """Delete a download folder and its lock file."""
    shutil.rmtree(folder, ignore_errors=True)
    _lock_file(folder).unlink(missing_ok=True)
