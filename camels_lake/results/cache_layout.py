"""The names of a cache's files."""

import re
import secrets
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from camels_lake.store.storage import Storage

FOLDER = "cache"
LARGE = f"{FOLDER}/large"

ENTRY_FILE = re.compile(rf"{FOLDER}/(?P<box>[0-9a-f]{{20}})/(?P<digest>[0-9a-f]{{32}})\.msgpack")
_LARGE_FOLDER = re.compile(
    r"(interim|final)-(\d{1,20})-(\d{1,20})-([0-9a-f]{20})-([0-9a-f]{32})-([0-9a-f]{8})"
)
LARGE_FILE = re.compile(
    rf"{LARGE}/(?P<folder>{_LARGE_FOLDER.pattern})/((\d+/)?zarr\.json|\d+/c(\.\d+)+)"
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

    @classmethod
    def named(cls, name: str) -> "LargeFolder | None":
        """Return None for a folder that is not the cache's own."""
        if match := _LARGE_FOLDER.fullmatch(name):
            kind, written, size, box, digest, token = match.groups()
            return cls(kind == "final", int(written), int(size), box, digest, token)
        return None

    @property
    def path(self) -> str:
        """The folder's path from the root of the storage."""
        kind = "final" if self.final else "interim"
        return f"{LARGE}/{kind}-{self.written}-{self.size}-{self.box}-{self.digest}-{self.token}"


def entry_path(box: str, digest: str) -> str:
    """Return the path of a result's record."""
    return f"{FOLDER}/{box}/{digest}.msgpack"


def entry_files(storage: Storage, boxes: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield the box and the digest of each record of these boxes."""
    for files in storage.each(lambda box: sorted(storage.entries(f"{FOLDER}/{box}")), boxes):
        matches = (ENTRY_FILE.fullmatch(file.key) for file in files)
        yield from ((match["box"], match["digest"]) for match in matches if match)


def large_folders(storage: Storage) -> list[LargeFolder]:
    """Return the folders of large arrays that a cache holds."""
    return list(filter(None, map(LargeFolder.named, storage.folders(LARGE))))
