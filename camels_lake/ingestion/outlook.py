"""Whether a failure is final, or files are still arriving, or the fault may pass."""

import errno
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from camels_lake.errors import MAY_PASS, SourceError
from camels_lake.sources.files import Files

Outlook = Literal["final", "arriving", "passing"]

_ARRIVING = "Its files may still be arriving."
_UNFINISHED = re.compile(
    r"is incomplete|truncated|cut short|unfinished download|never started|changed while"
)
# A transfer that has not touched a unit for this many seconds has stopped.
_STALLED = 24 * 3600
_PASSING_CAUSES = (
    MAY_PASS,
    *(
        os.strerror(getattr(errno, name))
        for name in "EIO ESTALE ETIMEDOUT EAGAIN ENOSPC EDQUOT EMFILE ENFILE ENOTCONN".split()  # noqa: SIM905
    ),
)


def outlook_of(message: str) -> Outlook:
    if _ARRIVING in message:
        return "arriving"
    return "passing" if any(cause in message for cause in _PASSING_CAUSES) else "final"


def check_settled(files: Files, seconds: float) -> None:
    """Text that stops at the end of a line looks whole, so only its age can tell."""
    now = time.time()
    if any(abs(now - status.st_mtime) < seconds for status in files.status()):
        raise SourceError(f"{files.paths[0]} changed in the last {seconds:g} s. {_ARRIVING}")


def with_outlook(error: SourceError, files: Files) -> str:
    message = str(error)
    if not _UNFINISHED.search(message):
        return message
    try:
        # Copying tools give a file its old mtime, so it is ctime that says when it came.
        touched = max(status.st_ctime for status in files.status())
    except SourceError:
        return message
    return f"{message} {_ARRIVING}" if time.time() - touched < _STALLED else message


@contextmanager
def noting_outlook(files: Files) -> Iterator[None]:
    try:
        yield
    except SourceError as error:
        error.args = (with_outlook(error, files),)
        raise
