"""The paths of a cache's files, in the current format and in format 1."""

import functools
import re
import secrets
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from camels_lake.store.log import CommitLog
from camels_lake.store.storage import Storage

FOLDER = "cache"
LARGE = f"{FOLDER}/large"

_BOX, _DIGEST = "(?P<box>[0-9a-f]{20})", "(?P<digest>[0-9a-f]{32})"
_LARGE_FOLDER = re.compile(
    rf"(interim|final)-(\d{{1,20}})-(\d{{1,20}})-{_BOX}-{_DIGEST}-([0-9a-f]{{8}})"
)
_IN_GROUP = r"((\d+/)?zarr\.json|\d+/c(\.\d+)+)"


class CacheLayout(NamedTuple):
    """The paths at which one format stores the records of results and their large arrays."""

    folder: str
    entry_name: str  # a record's file name, as a template with {box} and {digest}
    entry_file: re.Pattern[str]  # matches the path of a record
    large_file: re.Pattern[str]  # matches the path of any file of the large arrays

    def entry_path(self, box: str, digest: str) -> str:
        """Return the path of the record for this box name and key digest."""
        return f"{self.folder}/{box}/{self.entry_name.format(box=box, digest=digest)}"

    def list_entries(self, storage: Storage, boxes: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Yield the box name and key digest of each stored record of these boxes."""
        for files in storage.map_requests(
            lambda box: sorted(storage.entries(f"{self.folder}/{box}")), boxes
        ):
            matches = (self.entry_file.fullmatch(file.key) for file in files)
            yield from ((match["box"], match["digest"]) for match in matches if match)


CACHE = CacheLayout(
    FOLDER,
    "{digest}.msgpack",
    re.compile(rf"{FOLDER}/{_BOX}/{_DIGEST}\.msgpack"),
    re.compile(rf"(?P<folder>{LARGE}/{_LARGE_FOLDER.pattern})/{_IN_GROUP}"),
)
# Format 1 stored cached and kept results together. This layout is read, but never written.
FORMAT_1 = CacheLayout(
    "results",
    "{box}-{digest}.msgpack",
    re.compile(rf"results/{_BOX}/(?P=box)-{_DIGEST}\.msgpack"),
    re.compile(
        rf"(?P<folder>results/large/(interim|final)/{_BOX}-{_DIGEST}-[0-9a-f]{{8}})/{_IN_GROUP}"
    ),
)


def layouts_of(log: CommitLog) -> list[CacheLayout]:
    """Return the layouts in which a lake may have results: also format 1's, if it began as that."""
    return [CACHE, FORMAT_1] if log.marker.first_format == 1 else [CACHE]


# A stored array also has metadata, indexes and checksums, which count if it does not compress.
_OVERHEAD_BYTES, _OVERHEAD_SHARE = 8192, 1 / 256


class LargeFolder(NamedTuple):
    """The name of the Zarr group that stores one result's large arrays.

    The name contains all that eviction needs, so one listing of folders shows what a cache
    contains. The fields are in the order of eviction: steps first, then the oldest.
    """

    final: bool  # False for a step
    written: int  # microseconds since 1970
    size: int  # bytes, before compression
    box: str
    digest: str
    token: str  # random, so that two writers never share a folder

    @classmethod
    def new(
        cls, box: str, digest: str, arrays: Iterable[np.ndarray], *, interim: bool
    ) -> "LargeFolder":
        """Return a unique folder name for these arrays. `interim` says that they are a step."""
        size = sum(round(a.nbytes * (1 + _OVERHEAD_SHARE)) + _OVERHEAD_BYTES for a in arrays)
        return cls(not interim, time.time_ns() // 1000, size, box, digest, secrets.token_hex(4))

    @staticmethod
    @functools.lru_cache(1 << 16)  # a full cache is listed again and again
    def parse(name: str) -> "LargeFolder | None":
        """Return the fields of a folder's name, or None if the cache did not create that folder."""
        if match := _LARGE_FOLDER.fullmatch(name):
            kind, written, size, box, digest, token = match.groups()
            return LargeFolder(kind == "final", int(written), int(size), box, digest, token)
        return None

    @property
    def path(self) -> str:
        """The folder's path from the root of the storage."""
        kind = "final" if self.final else "interim"
        return f"{LARGE}/{kind}-{self.written}-{self.size}-{self.box}-{self.digest}-{self.token}"


def large_folders(storage: Storage) -> list[LargeFolder]:
    """Return the folders of large arrays that are in a cache."""
    return list(filter(None, map(LargeFolder.parse, storage.folders(LARGE))))
