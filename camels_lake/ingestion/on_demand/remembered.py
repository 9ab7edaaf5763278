"""`Remembered`: the files in which a lake keeps what it has learnt about a source.

They save requests, and let a lake be opened offline. Losing one loses no data.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from camels_lake.errors import DamagedLakeError, SourceError, StorageError
from camels_lake.execution.tasks import warn_user
from camels_lake.store.records import encode_record, read_record
from camels_lake.store.storage import Storage

T = TypeVar("T")

FOLDER = "source"


class Dated(msgspec.Struct, Generic[T], frozen=True):
    """Something that was read from a source, with the Unix time at which that listing began."""

    time: float
    value: T


@dataclass(frozen=True)
class Remembered:
    """The records about one source. Those from before the Unix time `since` are out of date."""

    storage: Storage
    name: str
    since: float

    def _key(self, record: str) -> str:
        """Return the path of a record in the lake."""
        return f"{FOLDER}/{self.name}/{record}.msgpack"

    def read(self, record: str, kind: type[T]) -> T | None:
        """Return a record, or None if it is absent or damaged."""
        with suppress(DamagedLakeError):
            return read_record(self.storage, self._key(record), kind)
        return None

    def write(self, record: str, value: object) -> None:
        """Replace a record, unless the lake cannot be written."""
        with suppress(StorageError):
            self.storage.replace(self._key(record), encode_record(self._key(record), value))

    def date_of(self, record: str) -> float | None:
        """Return the time of a record that `get` wrote, or None if there is none."""
        known = self.read(record, Dated[msgspec.Raw])
        return known.time if known else None

    def get(self, record: str, kind: type[T], ask_source: Callable[[], T]) -> T:
        """Return a record if it is up to date, or else what `ask_source` gives, and remember that.

        If the source cannot be reached, a record that is out of date is returned after all.
        """
        known = self.read(record, Dated[kind])  # type: ignore[valid-type]
        if known and known.time >= self.since:
            return known.value
        try:
            value = ask_source()
        except SourceError as error:
            if known is None:
                raise
            warn_user(f"The lake goes by what it remembers of its source. {error}")
            return known.value
        self.write(record, Dated(self.since, value))
        return value
