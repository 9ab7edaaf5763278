"""Reading kept results: those whose data was dropped, which are data themselves.

The log names each box's list of them with its checksum, and the list names each result with its
own. None of these files is ever changed.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING

import msgspec

from camels_lake.box.reader import Dependencies
from camels_lake.box.tracing import add_dependencies, inputs_are_current
from camels_lake.errors import DamagedLakeError
from camels_lake.results.entries import ResultEntry, ResultKey
from camels_lake.results.result import Result
from camels_lake.schema.products import KEPT_RESULTS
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
    """What a box's list says of one result."""

    digest: str
    key: ResultKey | None  # None for a result that format 1 stored
    recipe: str
    reads: Dependencies
    path: str  # of its record
    checksum: str

    def entry(self, storage: Storage) -> ResultEntry:
        return _read_checked(storage, self.path, self.checksum, ResultEntry)

    def check(self, storage: Storage) -> None:
        """Read every byte. Raises `DamagedLakeError`."""
        self.entry(storage).check_arrays(storage)


class KeptList(msgspec.Struct):
    results: list[KeptResult]


def checksum_of(data: Bytes) -> str:
    """Return as many digits of a file's digest as a unit's `signature` holds."""
    return digest(data)[:16]


def result_identity(digest: str, dependencies: Dependencies) -> str:
    """Return what is equal for the same result of the same data."""
    return fingerprint([digest, dependencies])


def read_kept_list(storage: Storage, held: RunContents, snapshot: int) -> list[KeptResult]:
    """Return the results that a box keeps, current or not. Raises `DamagedLakeError`."""
    if (unit := held.stored_product(KEPT_RESULTS, snapshot)) is None or unit.dropped:
        return []
    key = manifest_key(
        data_folder_path(held.run, snapshot, unit.attempt, KEPT_RESULTS), KEPT_RESULTS
    )
    return _read_checked(storage, key, unit.signature, KeptList).results


def find_kept(
    storage: Storage, kept: list[KeptResult], box: "Box", digests: Collection[str]
) -> Result | None:
    """Return a result with one of these digests if its inputs are unchanged, and record those."""
    for result in kept:
        if result.digest in digests and inputs_are_current(box, result.reads):
            found = result.entry(storage).result(storage)
            add_dependencies(box, result.reads)
            return found
    return None


def _read_checked(storage: Storage, key: str, checksum: str, kind: type[T]) -> T:
    data = storage.read(key)
    if data is None or checksum_of(data) != checksum:
        fault = "is missing" if data is None else "is not the file that was kept"
        raise DamagedLakeError(f"{storage.location}/{key} {fault}.")
    return decode_record(storage, key, data, kind)
