"""Telling files that are still arriving from files that are broken."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from camels_lake.errors import SourceError, UnfinishedError
from camels_lake.sources.files import Files

# A transfer that has not touched a unit for this many seconds has stopped.
_STALLED = 24 * 3600


def check_settled(files: Files, seconds: float) -> None:
    """Text that stops at the end of a line looks whole, so only its age can tell."""
    now = time.time()
    if any(abs(now - status.st_mtime) < seconds for status in files.status()):
        message = f"{files.paths[0]} changed in the last {seconds:g} s."
        raise SourceError(message, outlook="arriving")


@contextmanager
def noting_arrival(files: Files) -> Iterator[None]:
    """If the block finds these files unfinished, and one came lately, they are arriving."""
    try:
        yield
    except UnfinishedError as error:
        with suppress(SourceError):
            # Copying tools give a file its old mtime, so it is ctime that says when it came.
            if time.time() - max(status.st_ctime for status in files.status()) < _STALLED:
                error.outlook = "arriving"
        raise
