"""Opening HDF5 files from elsewhere: what they hold, and whether all of it is there."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from io import SEEK_END, RawIOBase
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from camels_lake.errors import SourceError, UnfinishedError
from camels_lake.schema.header import Attribute, Attributes


@contextmanager
def open_hdf5(path: Path, remote: RawIOBase | None = None) -> Iterator["HDF5File"]:
    """Open a file read-only, and blame any failure of the HDF5 library on it."""
    try:
        with _opened(remote or path) as file:
            yield file
    except (OSError, RuntimeError, KeyError, ValueError, TypeError) as error:
        cause = str(error)
        # The library has no class or code for these.
        if "truncated file" in cause:
            size = remote.seek(0, SEEK_END) if remote else path.stat().st_size
            cause = f"it is truncated at {size:,} bytes; copy it again"
        elif "signature not found" in cause:
            cause = "it is not an HDF5 file, or its download never started"
        elif "already open for write" in cause:
            cause = "it is being written, or its writer died (`h5clear -s` then frees it)"
        else:
            raise SourceError(f"Cannot read {path}: {cause}.") from error
        raise UnfinishedError(f"Cannot read {path}: {cause}.") from error


class HDF5File(h5py.File):
    """An HDF5 file that remembers what is slow to ask it for each dataset."""

    @cached_property
    def has_user_block(self) -> bool:
        return self.userblock_size > 0


def _opened(source: Path | RawIOBase) -> HDF5File:
    """Without locking, which read-only and network file systems often refuse."""
    try:
        return HDF5File(source, "r", locking=False)
    except OSError as error:
        if "locking" not in str(error):
            raise
    return HDF5File(source, "r")  # the user has it open too, and HDF5 wants one setting for both


def object_names(path: Path, file: h5py.File) -> list[str]:
    """The name of every group and dataset. Refuses links that leave the file."""
    links: dict[bytes, int] = {}
    file.id.links.visit(lambda name, info: links.__setitem__(name, info.type), info=True)
    for name, kind in links.items():
        if kind not in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT):
            raise _leads_out(path, name.decode(), "an external link")
    return [name.decode() for name in links]


def is_group(file: h5py.File, name: str) -> bool:
    return h5py.h5g.get_objinfo(file.id, name.encode()).type == h5py.h5g.GROUP


def list_objects(path: Path, file: h5py.File) -> dict[str, bool]:
    """Every object's name and whether it is a group. Refuses links that leave the file."""
    return {name: is_group(file, name) for name in object_names(path, file)}


class HDF5Dataset:
    """An open dataset, described through h5py's low-level interface.

    A catalog has a thousand small datasets, which take less time to read than `h5py.Dataset`
    takes to describe them.
    """

    def __init__(self, file: HDF5File, name: str) -> None:
        self.file, self.name = file, name
        self.id = h5py.h5d.open(file.id, name.encode())
        self.shape: tuple[int, ...] = self.id.shape
        self.dtype, self.is_native, self.stored_item_size = _numpy_type(self.id.get_type().encode())
        # Where its values start, if they are NumPy's bytes in one run. HDF5 gives a wrong offset
        # in a file with a user block.
        is_plain = self.is_native and not file.has_user_block
        self.offset: int | None = self.id.get_offset() if is_plain else None
        self.is_virtual = self.is_external = False
        self.chunks: tuple[int, ...] | None = None
        self.filters: tuple[int, ...] = ()
        if self.offset is None:
            self._read_settings()

    def _read_settings(self) -> None:
        settings = self.id.get_create_plist()
        layout = settings.get_layout()
        self.is_virtual = layout == h5py.h5d.VIRTUAL
        self.is_external = settings.get_external_count() > 0
        if layout == h5py.h5d.CHUNKED:
            self.chunks = settings.get_chunk()
            self.filters = tuple(settings.get_filter(n)[0] for n in range(settings.get_nfilters()))

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def high_level(self) -> h5py.Dataset:
        """The same dataset with h5py's usual interface."""
        # HDF5 would read an external file even if the dataset also has an offset in this one.
        if self.id.get_create_plist().get_external_count():
            raise _leads_out(Path(self.file.filename), self.name, "stored in an external file")
        return h5py.Dataset(self.id, readonly=True)


class _NumpyType(NamedTuple):
    dtype: np.dtype
    is_native: bool  # whether the stored bytes are those of `dtype` on this machine
    stored_size: int


@lru_cache(maxsize=256)
def _numpy_type(encoded: bytes) -> _NumpyType:
    """Translate an HDF5 type, which is given in its serial form so that it can be a cache key."""
    stored = h5py.h5t.decode(encoded)
    dtype = stored.dtype
    is_native = (
        _is_number(dtype) and dtype.isnative and stored == h5py.h5t.py_create(dtype, logical=True)
    )
    return _NumpyType(dtype, is_native, stored.get_size())


def open_dataset(path: Path, file: HDF5File, name: str, *, records: bool = False) -> HDF5Dataset:
    """A dataset of plain numbers, or of `records` of them, stored in this very file."""
    dataset = HDF5Dataset(file, name)
    if dataset.is_virtual:
        raise _leads_out(path, name, "a virtual dataset")
    if dataset.is_external:
        raise _leads_out(path, name, "stored in an external file")
    dtype = dataset.dtype
    if records and dtype.names:
        numbers = all(_is_number(dtype[member]) for member in dtype.names)
    else:
        numbers = _is_number(dtype)
    if not numbers or not dataset.shape or 0 in dataset.shape[1:]:
        raise SourceError(
            f"{path}: {name} is not an array of numbers (shape {dataset.shape}, type "
            f"{dataset.dtype}). Leave it out by naming the fields to ingest."
        )
    return dataset


def _is_number(dtype: np.dtype) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def _leads_out(path: Path, name: str, how: str) -> SourceError:
    return SourceError(
        f"{path}: {name} is {how}, a link out of the file, which is never followed. "
        "Copy the data into the file, for example with `h5repack --merge`."
    )


def read_attributes(node: h5py.HLObject | HDF5Dataset) -> Attributes:
    """Every attribute of a group or a dataset, exactly as it is stored."""
    if not h5py.h5a.get_num_attrs(node.id):
        return {}
    node = node.high_level if isinstance(node, HDF5Dataset) else node
    values = ((name, read_attribute(node, name)) for name in node.attrs)
    return {
        name: Attribute.from_value(np.empty(0) if isinstance(value, h5py.Empty) else value)
        for name, value in values
    }


def read_attribute(node: h5py.HLObject, name: str | bytes) -> Any:
    """Return `node.attrs[name]`, in half the time if it is made of plain numbers."""
    stored = h5py.h5a.open(node.id, name.encode() if isinstance(name, str) else name)
    shape, stored_type = stored.shape, stored.get_type()
    dtype, is_native, _ = _numpy_type(stored_type.encode())
    if not is_native or shape is None:
        return node.attrs[name]
    values = np.empty(shape, dtype)
    stored.read(values, stored_type)
    return values[()]
