"""The names of a cache's files."""

import functools
import re
import secrets
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from camels_lake.store.storage import Storage

FOLDER = "cache"
LARGE = f"{FOLDER}/large"

_BOX, _DIGEST = "(?P<box>[0-9a-f]{20})", "(?P<digest>[0-9a-f]{32})"
_LARGE_FOLDER = re.compile(
    rf"(interim|final)-(\d{{1,20}})-(\d{{1,20}})-{_BOX}-{_DIGEST}-([0-9a-f]{{8}})"
)
_IN_GROUP = r"((\d+/)?zarr\.json|\d+/c(\.\d+)+)"


class CacheLayout(NamedTuple):
    """Where the records of results lie, and the files of their large arrays."""

    folder: str
    entry_name: str  # with {box} and {digest}
    entry_file: re.Pattern[str]
    large_file: re.Pattern[str]

    def entry_path(self, box: str, digest: str) -> str:
        return f"{self.folder}/{box}/{self.entry_name.format(box=box, digest=digest)}"

    def list_entries(self, storage: Storage, boxes: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Yield the box and the digest of each record of these boxes."""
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
# A lake of format 1 has its cached and its kept results together. They are read, and never written.
FORMAT_1 = CacheLayout(
    "results",
    "{box}-{digest}.msgpack",
    re.compile(rf"results/{_BOX}/(?P=box)-{_DIGEST}\.msgpack"),
    re.compile(
        rf"(?P<folder>results/large/(interim|final)/{_BOX}-{_DIGEST}-[0-9a-f]{{8}})/{_IN_GROUP}"
    ),
)

# An array takes more than its values if they do not compress: metadata, indexes and checksums.
_OVERHEAD_BYTES, _OVERHEAD_SHARE = 8192, 1 / 256


class LargeFolder(NamedTuple):
    """The Zarr group of one result's large arrays.

    Its name says all that eviction needs, so one listing of names tells what a cache holds.
    The fields are in the order of eviction: steps first, then the oldest.
    """

    final: bool
    written: int  # microseconds since 1970
    size: int  # bytes, before compression
    box: str
    digest: str
    token: str

    @classmethod
    def new(
        cls, box: str, digest: str, arrays: Iterable[np.ndarray], *, interim: bool
    ) -> "LargeFolder":
        """Return a name that no other writer uses."""
        size = sum(round(a.nbytes * (1 + _OVERHEAD_SHARE)) + _OVERHEAD_BYTES for a in arrays)
        return cls(not interim, time.time_ns() // 1000, size, box, digest, secrets.token_hex(4))

    @staticmethod
    @functools.lru_cache(1 << 16)  # a full cache is listed again and again
    def parse(name: str) -> "LargeFolder | None":
        """Return None for a folder that is not the cache's own."""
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
    """Return the folders of large arrays that a cache holds."""
    return list(filter(None, map(LargeFolder.parse, storage.folders(LARGE))))
