"""What a process remembers of a web server, within limits on memory and age."""

import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

from camels_lake.sources.web.file_parts import FileParts
from camels_lake.sources.web.ranges import FileVersion

T = TypeVar("T")

FRESH_SECONDS = 120  # After this long, a listing or a file's version is asked for again.
_CACHED_BYTES = 64 << 20
_BYTES_PER_FILE = 4 << 10  # allowed for the objects that describe a file's parts


class RecentAnswers:
    """A server's latest `count` answers, each of which is trusted for `FRESH_SECONDS`."""

    def __init__(self, count: int) -> None:
        self._count, self._lock = count, threading.Lock()
        self._answers: OrderedDict[Hashable, tuple[float, Any]] = OrderedDict()

    def get(self, key: Hashable, ask: Callable[[], T]) -> T:
        """Return the fresh answer for a key, or else call `ask` and remember its result."""
        with self._lock:
            if (known := self._answers.get(key)) and time.monotonic() < known[0] + FRESH_SECONDS:
                self._answers.move_to_end(key)
                return known[1]
        answer = ask()
        with self._lock:
            self._answers[key] = time.monotonic(), answer
            while len(self._answers) > self._count:
                self._answers.popitem(last=False)
        return answer

    def clear(self) -> None:
        """Forget all answers."""
        with self._lock:
            self._answers.clear()


class KeptDownloads:
    """The last two products that a server without ranges has sent, each for `FRESH_SECONDS`.

    A query asks for a header, and then for one column after another. Such a server would have to
    send the whole files each time.
    """

    def __init__(self) -> None:
        self._kept: dict[Hashable, dict[Path, FileParts]] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> dict[Path, FileParts] | None:
        """Return the files that are kept under a key, if any."""
        return self._kept.get(key)

    def keep(self, key: Hashable, files: dict[Path, FileParts]) -> None:
        """Keep some files for a while. Their scratch space is freed once nobody uses them."""
        with self._lock:
            self._kept = dict([*self._kept.items()][-1:]) | {key: files}
        timer = threading.Timer(FRESH_SECONDS, _forget, [weakref.ref(self), key])
        timer.daemon = True
        timer.start()

    def forget(self, key: Hashable) -> None:
        """Stop keeping the files of a key."""
        with self._lock:
            self._kept.pop(key, None)


def _forget(downloads: "weakref.ref[KeptDownloads]", key: Hashable) -> None:
    """Make `downloads` forget a key, unless they are gone already."""
    if kept := downloads():
        kept.forget(key)


class PartsCache:
    """The small parts of the files that were used last. Another version of a file has its own."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[FileParts, int]] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def get(self, path: Path, version: FileVersion) -> FileParts:
        """Return what is cached of a file, which may be nothing. Call `keep` after adding to it."""
        with self._lock:
            entry = self._entries.get((path, version))
        return entry[0] if entry else FileParts(path, version)

    def keep(self, parts: FileParts) -> None:
        """Cache a file's parts as the latest, and drop the oldest that no longer fit."""
        key, size = (parts.path, parts.version), parts.fetched_bytes + _BYTES_PER_FILE
        with self._lock:
            self._bytes += size - self._entries.pop(key, (parts, 0))[1]
            self._entries[key] = parts, size
            while self._bytes > _CACHED_BYTES:
                self._bytes -= self._entries.popitem(last=False)[1][1]
