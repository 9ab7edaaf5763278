"""Reading kept results: results whose input data was dropped, so that they are data themselves.

The commit log has the checksum of each box's list of kept results, and the list has the checksum of
each result's record. None of these files is ever changed.
"""

import threading
from collections.abc import Collection
from typing import TYPE_CHECKING

import msgspec

from camels_lake.box.reader import Dependencies
from camels_lake.box.tracing import add_dependencies, inputs_are_current
from camels_lake.errors import DamagedLakeError
from camels_lake.results.entries import ResultEntry, ResultKey
from camels_lake.results.result import Result
from camels_lake.schema.products import KEPT_RESULTS
from camels_lake.store.log import CommitLog, RunKey
from camels_lake.store.manifest import manifest_key
from camels_lake.store.records import T, decode_record, digest, fingerprint
from camels_lake.store.storage import Bytes, Storage
from camels_lake.store.stored_products import RunContents, data_folder_path

if TYPE_CHECKING:
    from camels_lake.box.box import Box

REMEDY = (
    "Restore it from a backup. Without one, ingest the data again, repeat the query and drop again."
)


class KeptResult(msgspec.Struct, frozen=True):
    """One item in a box's list of kept results: the result's key, its inputs and its record's path.

    The names of the fields are part of the lake's format.
    """

    digest: str  # of its cache key
    key: ResultKey | None  # None for a result that format 1 stored
    recipe: str  # `Result.description`
    reads: Dependencies  # the name and fingerprint of each input
    path: str  # of its record
    checksum: str

    def entry(self, storage: Storage) -> ResultEntry:
        """Read the result's record. Raises `DamagedLakeError` if it is missing or altered."""
        return _read_checked(storage, self.path, self.checksum, ResultEntry)

    def check(self, storage: Storage) -> None:
        """Read every byte of the result, and raise `DamagedLakeError` if any part is damaged."""
        self.entry(storage).check_arrays(storage)


class KeptList(msgspec.Struct):
    """The stored list of all the results that one box keeps."""

    results: list[KeptResult]


def checksum_of(data: Bytes) -> str:
    """Return a file's checksum: 16 hexadecimal digits, which fit a stored product's `signature`."""
    return digest(data)[:16]


def result_identity(digest: str, dependencies: Dependencies) -> str:
    """Return a fingerprint that is equal for results with the same cache key and inputs."""
    return fingerprint([digest, dependencies])


def read_kept_list(storage: Storage, run_contents: RunContents, snapshot: int) -> list[KeptResult]:
    """Return the results that a box keeps, even if out of date. May raise `DamagedLakeError`."""
    if (stored := run_contents.stored_product(KEPT_RESULTS, snapshot)) is None or stored.dropped:
        return []
    key = manifest_key(
        data_folder_path(run_contents.run, snapshot, stored.folder_id, KEPT_RESULTS), KEPT_RESULTS
    )
    return _read_checked(storage, key, stored.signature, KeptList).results


class LatestLog:
    """A lake's commit log that is opened on first use, and then only brought up to date.

    Several threads may share it.
    """

    def __init__(self) -> None:
        self._logs: dict[str, CommitLog] = {}  # by the lake's location
        self._lock = threading.Lock()

    def kept_list(
        self, storage: Storage, run: RunKey, snapshot: int, *, catch_up: bool = True
    ) -> list[KeptResult]:
        """Return the results that a box keeps now or, without `catch_up`, when last looked for."""
        with self._lock:
            if (log := self._logs.get(storage.location)) is None:
                log = self._logs[storage.location] = CommitLog.open(storage)
            elif catch_up:
                log.catch_up()
            if run not in log.runs:
                return []
            run_contents = log.run_contents(run)
        return read_kept_list(storage, run_contents, snapshot)


def find_kept(
    storage: Storage, kept: list[KeptResult], box: "Box", digests: Collection[str]
) -> Result | None:
    """Return a kept result that has one of these key digests and unchanged inputs, or None.

    The inputs of a result that is found are recorded as dependencies of `box`.
    """
    for candidate in kept:
        if candidate.digest in digests and inputs_are_current(box, candidate.reads):
            result = candidate.entry(storage).result(storage)
            add_dependencies(box, candidate.reads)
            return result
    return None


def _read_checked(storage: Storage, key: str, checksum: str, kind: type[T]) -> T:
    """Read the file `key` as a record of type `kind`, after checking it against its checksum.

    Raises `DamagedLakeError` if the file is missing or does not match.
    """
    data = storage.read(key)
    if data is None or checksum_of(data) != checksum:
        fault = "is missing" if data is None else "is not the file that was kept"
        raise DamagedLakeError(f"{storage.location}/{key} {fault}.")
    return decode_record(storage, key, data, kind)
