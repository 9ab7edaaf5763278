"""`lake.json`, which makes a folder a lake and names its format."""

import secrets
from contextlib import suppress

import msgspec

from camels_lake.errors import DamagedLakeError, StorageError, UsageError
from camels_lake.store.records import create_record, decode_record, encode_record
from camels_lake.store.storage import Storage

FORMAT = 2
MARKER = "lake.json"


class LakeMarker(msgspec.Struct, frozen=True):
    """The defaults are those of format 1, which has only the first two."""

    format: int
    id: str
    first_format: int = 1  # in which the lake was made, and in which it may still hold results
    migrated: bool = False  # whether the log names all results of dropped data

    @classmethod
    def new(cls, lake_id: str) -> "LakeMarker":
        return cls(FORMAT, lake_id, FORMAT, migrated=True)


class _AnyFormat(msgspec.Struct):
    """All that is asked of a later format's marker, whatever else it holds and however sealed."""

    format: float = 0
    record: "_AnyFormat | None" = None


def read_marker(storage: Storage) -> LakeMarker | None:
    """None if there is no lake. Refuses one of a newer format."""
    if (data := storage.read(MARKER)) is None:
        return None
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        stated = msgspec.json.decode(data, type=_AnyFormat, strict=False)
        if (found := (stated.record or stated).format) > FORMAT:
            raise UsageError(
                f"The lake at {storage.location} has format {found:g}, and this version of "
                f"camels_lake reads format {FORMAT}. Upgrade camels_lake."
            )
    try:
        return decode_record(storage, MARKER, data, LakeMarker)
    except DamagedLakeError as error:
        raise DamagedLakeError(
            f"{error} If a newer camels_lake wrote it, upgrade; if not, restore it from a backup."
        ) from None


def create_marker(storage: Storage) -> None:
    """Unless another writer has."""
    create_record(storage, MARKER, LakeMarker.new(secrets.token_hex(8)))


def upgrade_marker(storage: Storage, marker: LakeMarker, *, migrated: bool = False) -> LakeMarker:
    """Raise a lake to the current format, in one step that earlier releases then refuse."""
    upgraded = LakeMarker(FORMAT, marker.id, marker.first_format, marker.migrated or migrated)
    if upgraded != marker:
        storage.replace(MARKER, encode_record(MARKER, upgraded), durable=True)
    return upgraded


def check_conditional_writes(storage: Storage) -> None:
    """Some S3 servers ignore If-None-Match. Writing the marker over itself tells, harmlessly."""
    if storage.is_remote and (data := storage.read(MARKER)) and storage.create(MARKER, data):
        raise StorageError(
            f"The server of {storage.location} ignores conditional writes (If-None-Match), so "
            "writers would lose one another's commits. Upgrade the server, or keep the lake in a "
            "folder and copy that to the bucket."
        )
