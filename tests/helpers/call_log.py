"""A log of calls that a statistic can write to, although it runs as a copy or on a worker."""

import json
import os
import tempfile
from pathlib import Path


class CallLog:
    """A list of JSON values that is kept in a file, so that appending changes no cache key."""

    def __init__(self):
        handle, self.path = tempfile.mkstemp(dir=os.environ["XDG_CACHE_HOME"])
        os.close(handle)

    def append(self, value=None):
        """Record one call."""
        with Path(self.path).open("a") as file:
            file.write(json.dumps(value) + "\n")

    def all(self):
        """Return the values of all the calls so far."""
        with Path(self.path).open() as file:
            return [json.loads(line) for line in file]

    def take(self):
        """Return the values of all the calls so far, and clear the log."""
        calls = self.all()
        os.truncate(self.path, 0)
        return calls
