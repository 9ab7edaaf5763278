"""A record of calls that a statistic can write to, though it runs as a copy or in a worker."""

import json
import os
import tempfile
from pathlib import Path


class CallLog:
    """Like a list of JSON values, but in a file. Appending changes no cache key."""

    def __init__(self):
        handle, self.path = tempfile.mkstemp(dir=os.environ["XDG_CACHE_HOME"])
        os.close(handle)

    def append(self, value=None):
        with Path(self.path).open("a") as file:
            file.write(json.dumps(value) + "\n")

    def all(self):
        with Path(self.path).open() as file:
            return [json.loads(line) for line in file]

    def take(self):
        """Return the calls so far, and forget them."""
        calls = self.all()
        os.truncate(self.path, 0)
        return calls
