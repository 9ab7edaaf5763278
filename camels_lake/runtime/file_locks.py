"""Locks on files, for work that must also go on where the file system has none.

Lustre without its `flock` option, NFS without its lock daemon and some FUSE mounts refuse every
lock, each with another error number. The package `filelock` mistakes some of those errors for a
busy lock, and waits for ever. Its fallback, a marker file, is left behind by a job that is killed.
"""

import errno
import fcntl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal

LockState = Literal["acquired", "busy", "unsupported"]


@contextmanager
def try_lock(path: Path) -> Iterator[LockState]:
    """Lock the file `path` for the block if that is possible at once, and yield whether it was.

    The state is "busy" if another process or thread has the lock, and "unsupported" if the file
    system has no locks. The file is created if need be, which may raise `OSError`, and is left.
    """
    with path.open("ab") as file:
        state = _lock(file)
        try:
            yield state
        finally:
            if state == "acquired":  # closing is not enough if a forked process shares the file
                fcntl.flock(file, fcntl.LOCK_UN)


def supports_locks(folder: Path) -> bool:
    """Return whether files in a writable folder can be locked."""
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".") as file:
        return _lock(file) == "acquired"


def _lock(file: IO[bytes]) -> LockState:
    """Try to lock an open file without waiting, and return the outcome."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return "busy" if error.errno in (errno.EWOULDBLOCK, errno.EACCES) else "unsupported"
    return "acquired"
