"""The marker file `lake.json`, which makes a folder a lake and states its format version."""

import secrets
from contextlib import suppress

import msgspec

from camels_lake.errors import DamagedLakeError, StorageError, UsageError
from camels_lake.store.records import create_record, decode_record, encode_record
from camels_lake.store.storage import Storage

FORMAT = 2
MARKER = "lake.json"


class LakeMarker(msgspec.Struct, frozen=True):
    """The contents of `lake.json`. Format 1 has only `format` and `id`, and gets the defaults."""

    format: int
    id: str
    first_format: int = 1  # the lake was made in this format, and may still have results in it
    migrated: bool = False  # whether the commit log names all results of dropped data

    @classmethod
    def new(cls, lake_id: str) -> "LakeMarker":
        """Return the marker of a new lake in the current format."""
        return cls(FORMAT, lake_id, FORMAT, migrated=True)


class _MarkerOfAnyFormat(msgspec.Struct):
    """Only the format number of a marker, read without relying on its other keys or checksum."""

    format: float = 0
    record: "_MarkerOfAnyFormat | None" = None


def read_marker(storage: Storage) -> LakeMarker | None:
    """Read a lake's marker, or return None if there is no lake.

    Raises `UsageError` if its format is too new, and `DamagedLakeError` if it is damaged.
    """
    if (data := storage.read(MARKER)) is None:
        return None
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        outline = msgspec.json.decode(data, type=_MarkerOfAnyFormat, strict=False)
        version = (outline.record or outline).format
        if version > FORMAT:
            raise UsageError(
                f"The lake at {storage.location} has format {version:g}, and this version of "
                f"camels_lake reads format {FORMAT}. Upgrade camels_lake."
            )
    try:
        return decode_record(storage, MARKER, data, LakeMarker)
    except DamagedLakeError as error:
        raise DamagedLakeError(
            f"{error} If a newer camels_lake wrote it, upgrade; if not, restore it from a backup."
        ) from None


def create_marker(storage: Storage) -> None:
    """Create the marker of a new lake with a random ID, unless another writer has created one."""
    create_record(storage, MARKER, LakeMarker.new(secrets.token_hex(8)))


def upgrade_marker(storage: Storage, marker: LakeMarker, *, migrated: bool = False) -> LakeMarker:
    """Rewrite a lake's marker in the current format, and return the new marker.

    This is one atomic step, after which earlier versions of the package refuse the lake.
    `migrated=True` also sets that flag, which is never cleared. Nothing is written if nothing
    changes.
    """
    upgraded = LakeMarker(FORMAT, marker.id, marker.first_format, marker.migrated or migrated)
    if upgraded != marker:
        storage.replace(MARKER, encode_record(MARKER, upgraded), durable=True)
    return upgraded


def check_conditional_writes(storage: Storage) -> None:
    """Raise `StorageError` if a remote storage lets `create` overwrite an existing file.

    Some S3 servers ignore If-None-Match. Creating the marker over itself shows this harmlessly.
    """
    if not storage.is_remote:
        return
    data = storage.read(MARKER)
    if data and storage.create(MARKER, data):
        raise StorageError(
            f"The server of {storage.location} ignores conditional writes (If-None-Match), so "
            "writers would lose one another's commits. Upgrade the server, or keep the lake in a "
            "folder and copy that to the bucket."
        )
