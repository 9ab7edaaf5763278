"""Small files of the lake. Each is wrapped with a checksum, so that damage never reads as data."""

import time
from types import ModuleType
from typing import Any, TypeVar

import msgspec
import xxhash

from camels_lake.errors import DamagedLakeError, StorageError
from camels_lake.store.storage import Bytes, Storage

T = TypeVar("T")

_PAUSES = [0.01 * 2**n for n in range(14)]  # longer in all than NFS remembers a file's absence


class _Sealed(msgspec.Struct):
    xxh3: str
    record: msgspec.Raw


class _SealedBytes(msgspec.Struct):
    """In MessagePack the record is one value, so that finding its end costs nothing."""

    xxh3: str
    record: memoryview


def digest(data: Any) -> str:
    """A 128-bit fingerprint of a buffer."""
    return xxhash.xxh3_128_hexdigest(data)


def fingerprint(value: object) -> str:
    """A fingerprint of plain values and structs, whatever the order of their keys."""
    return digest(msgspec.msgpack.encode(value, order="deterministic"))


def _codec(key: str) -> ModuleType:
    return msgspec.json if key.endswith(".json") else msgspec.msgpack


def encode_record(key: str, record: object) -> bytes:
    """The contents of the file `key`: JSON or MessagePack, by its ending."""
    body = _codec(key).encode(record)
    record = msgspec.Raw(body) if _codec(key) is msgspec.json else body
    return _codec(key).encode({"xxh3": digest(body), "record": record})


def create_record(storage: Storage, key: str, record: object) -> bool:
    """Make a file, unless another writer has. The record must hold something of ours alone."""
    data = encode_record(key, record)
    # A retried request, or NFS, can report our own file as somebody else's or as a failure.
    try:
        for pause in _PAUSES:
            if storage.create(key, data):
                return True
            if (found := storage.read(key)) is not None:
                return found == data
            time.sleep(pause)  # S3 also refuses while a request, perhaps ours, is under way
    except StorageError:
        if storage.read(key) != data:
            raise
        return True
    raise StorageError(f"{storage.location}/{key} can be neither created nor read.")


def read_record(storage: Storage, key: str, kind: type[T]) -> T | None:
    """The record in a file, or None if there is no such file."""
    data = storage.read(key)
    return None if data is None else decode_record(storage, key, data, kind)


def decode_record(storage: Storage, key: str, data: Bytes, kind: type[T]) -> T:
    try:
        codec = _codec(key)
        sealed = codec.decode(data, type=_Sealed if codec is msgspec.json else _SealedBytes)
        if digest(sealed.record) == sealed.xxh3:
            return codec.decode(sealed.record, type=kind)
        cause = "its checksum does not match"
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cause = str(error)
    raise DamagedLakeError(f"{storage.location}/{key} is damaged: {cause}.")
