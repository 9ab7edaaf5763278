"""Records: the lake's small JSON and MessagePack files.

Each is wrapped with a checksum, so that a damaged file is never read as data.
"""

import time
from types import ModuleType
from typing import Any, TypeVar

import msgspec
import xxhash

from camels_lake.errors import DamagedLakeError, StorageError
from camels_lake.store.storage import Bytes, Storage

T = TypeVar("T")

# In seconds. Their sum is longer than the time for which NFS caches a file's absence.
_RETRY_PAUSES = [0.01 * 2**n for n in range(14)]


class _JsonEnvelope(msgspec.Struct):
    """A JSON record's file: the undecoded record and its checksum."""

    xxh3: str
    record: msgspec.Raw


class _MsgpackEnvelope(msgspec.Struct):
    """A MessagePack record's file. The record is one byte string, so finding its end is free."""

    xxh3: str
    record: memoryview


def digest(data: Any) -> str:
    """Return the 128-bit XXH3 hash of a buffer, in hexadecimal."""
    return xxhash.xxh3_128_hexdigest(data)


def fingerprint(value: object) -> str:
    """Return a hash of plain values and structs that ignores the order of dictionary keys."""
    return digest(msgspec.msgpack.encode(value, enc_hook=_plain_text, order="deterministic"))


def _plain_text(value: object) -> str:
    """Return a subclass of `str`, such as NumPy's, as a plain string, which msgspec can encode."""
    if not isinstance(value, str):
        raise TypeError(f"Encoding objects of type {type(value).__name__} is unsupported")
    return str(value)


def _codec(key: str) -> ModuleType:
    """Return msgspec's JSON or MessagePack module, according to the ending of the file's name."""
    return msgspec.json if key.endswith(".json") else msgspec.msgpack


def encode_record(key: str, record: object) -> bytes:
    """Return the bytes of the file `key`: the record and its checksum, as JSON or MessagePack."""
    body = _codec(key).encode(record)
    record = msgspec.Raw(body) if _codec(key) is msgspec.json else body
    return _codec(key).encode({"xxh3": digest(body), "record": record})


def create_record(storage: Storage, key: str, record: object) -> bool:
    """Create a record's file unless another writer has, and return whether the file is this one's.

    The record must contain something unique to this writer, such as a random token, since the
    file's contents are what tells who created it. Raises `StorageError` if, after some minutes of
    retries, it can be neither created nor read.
    """
    data = encode_record(key, record)
    # A retried request, or NFS, can report our own file as somebody else's or as a failure.
    try:
        for pause in _RETRY_PAUSES:
            if storage.create(key, data):
                return True
            if (existing := storage.read(key)) is not None:
                return existing == data
            time.sleep(pause)  # S3 also refuses while a request, perhaps ours, is under way
    except StorageError:
        if storage.read(key) != data:
            raise
        return True
    raise StorageError(f"{storage.location}/{key} can be neither created nor read.")


def read_record(storage: Storage, key: str, record_type: type[T]) -> T | None:
    """Read the record in the file `key`, or return None if there is no such file.

    Raises `DamagedLakeError` if it fails its checksum or cannot be decoded.
    """
    data = storage.read(key)
    return None if data is None else decode_record(storage, key, data, record_type)


def decode_record(storage: Storage, key: str, data: Bytes, record_type: type[T]) -> T:
    """Return the record in `data`, the bytes of the file `key`, after verifying its checksum.

    Raises `DamagedLakeError` if the bytes are damaged. `storage` is used only in that message.
    """
    try:
        codec = _codec(key)
        envelope = codec.decode(
            data, type=_JsonEnvelope if codec is msgspec.json else _MsgpackEnvelope
        )
        if digest(envelope.record) == envelope.xxh3:
            return codec.decode(envelope.record, type=record_type)
        cause = "its checksum does not match"
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cause = str(error)
    raise DamagedLakeError(f"{storage.location}/{key} is damaged: {cause}.")
