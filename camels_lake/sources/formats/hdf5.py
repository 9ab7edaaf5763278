"""Open HDF5 files that others wrote, and list and describe their contents safely.

Links and datasets that refer to other files are refused, and HDF5's errors become `SourceError`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import h5py
import numpy as np

from camels_lake.errors import SourceError, UnfinishedError
from camels_lake.schema.header import Attribute, Attributes
from camels_lake.sources.filesystem import DISK, FileSystem
from camels_lake.sources.formats.hdf5_retries import fetching_between_attempts, remote_stream

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
HDF5_ERRORS = OSError, RuntimeError, KeyError, ValueError, TypeError


class DatasetChoice(NamedTuple):
    """Which datasets a reader will use in each of a product's files, so that they can be fetched.

    Attributes
    ----------
    count_rows
        Takes a file's path and the open file. Returns the rows that its header gives for each group
        of datasets, in this file and in all pieces.
    choose
        Takes the same, and the names of the file's datasets. Returns those that the reader opens,
        each with whether its values are read.
    """

    count_rows: Callable[[Path, "HDF5File"], dict[str, tuple[int, int]]]
    choose: Callable[[Path, "HDF5File", list[str]], dict[str, bool]]


@contextmanager
def open_hdf5(path: Path, filesystem: FileSystem = DISK) -> Iterator["HDF5File"]:
    """Open a file read-only, and turn HDF5's errors in the block into a `SourceError` naming it.

    A caller whose file may be remote must be decorated with `fetching_between_attempts`.
    """
    # HDF5 reads a file on disk much faster by itself than through a Python stream.
    source = remote_stream(path, filesystem) if filesystem.is_remote else nullcontext(path)
    try:
        with source as stream, open_without_locking(stream) as file:
            file.path, file.filesystem = path, filesystem
            yield file
    except HDF5_ERRORS as error:
        cause = str(error)
        # HDF5 has no exception class or error code for these cases, only a message.
        if "truncated file" in cause:
            size = filesystem.status(path).size
            cause = f"it is truncated at {size:,} bytes; copy it again"
        elif "signature not found" in cause:
            cause = "it is not an HDF5 file, or its download never started"
        elif "already open for write" in cause:
            cause = "it is being written, or its writer died (`h5clear -s` then frees it)"
        else:
            raise SourceError(f"Cannot read {path}: {cause}.") from error
        raise UnfinishedError(f"Cannot read {path}: {cause}.") from error


class HDF5File(h5py.File):
    """An `h5py.File` that knows where it lies, and caches a property which is slow to query."""

    path = Path()
    filesystem: FileSystem = DISK

    @cached_property
    def has_user_block(self) -> bool:
        """Whether other bytes precede the HDF5 data, which makes HDF5's byte offsets unreliable."""
        return self.userblock_size > 0


def open_without_locking(source: Path | BinaryIO) -> HDF5File:
    """Open a file for reading without a lock, which read-only and network disks often refuse.

    If this process already has the file open with locking, it is opened with locking too.
    """
    try:
        return HDF5File(source, "r", locking=False)
    except OSError as error:
        if "locking" not in str(error):
            raise
    # The user has the file open too, and HDF5 requires the same locking setting for both.
    return HDF5File(source, "r")


@fetching_between_attempts
def has_hdf5_object(path: Path, filesystem: FileSystem, *names: str) -> bool:
    """Return whether a file is an HDF5 file that has any of these groups or datasets at its top."""
    with filesystem.open(path) as stream:
        if stream.read(len(_SIGNATURE)) != _SIGNATURE:
            return False
    with open_hdf5(path, filesystem) as file:
        return any(file.id.links.exists(name.encode()) for name in names)


def top_group(path: Path, file: h5py.File, name: str) -> h5py.Group | None:
    """Return a group at the top of a file, or None. Raise `SourceError` if it is a link."""
    link = file.get(name, getlink=True)
    if not isinstance(link, h5py.HardLink | None):
        raise _external_data_error(path, name, "an external link")
    return None if link is None else file[name]


def object_names(path: Path, file: h5py.File) -> list[str]:
    """Return the name of every group and dataset. Raise `SourceError` for an external link."""
    link_types: dict[bytes, int] = {}

    def record_link(name: bytes, info: h5py.h5l.LinkInfo) -> None:
        """Store the type of one link (hard, soft or external) in `link_types`, under its name."""
        link_types[name] = info.type

    file.id.links.visit(record_link, info=True)
    for name, link_type in link_types.items():
        if link_type not in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT):
            raise _external_data_error(path, name.decode(), "an external link")
    return [name.decode() for name in link_types]


def is_group(file: h5py.File, name: str) -> bool:
    """Return whether the object `name` is a group."""
    return h5py.h5g.get_objinfo(file.id, name.encode()).type == h5py.h5g.GROUP


def list_objects(path: Path, file: h5py.File) -> dict[str, bool]:
    """Return whether each object is a group, by name. Raise `SourceError` for an external link."""
    return {name: is_group(file, name) for name in object_names(path, file)}


class HDF5Dataset:
    """An open dataset, described through h5py's low-level interface.

    A catalog has a thousand small datasets, which take less time to read than `h5py.Dataset` takes
    to describe them.

    Attributes
    ----------
    is_native
        Whether the stored bytes are exactly those of `dtype` on this machine.
    offset
        The position of the values in the file if they are native and contiguous, or else None.
    chunks, filters
        The chunk shape (None if not chunked), and the HDF5 filter IDs in the order of writing.
    """

    def __init__(self, file: HDF5File, name: str) -> None:
        """Open the dataset `name`, and read its shape, type and storage layout but no values."""
        self.file, self.name = file, name
        self.id = h5py.h5d.open(file.id, name.encode())
        self.shape: tuple[int, ...] = self.id.shape
        self.dtype, self.is_native, self.stored_item_size = _numpy_type(self.id.get_type().encode())
        # HDF5 reports a wrong offset in a file with a user block.
        is_plain = self.is_native and not file.has_user_block
        self.offset: int | None = self.id.get_offset() if is_plain else None
        self.is_virtual = self.is_external = False
        self.chunks: tuple[int, ...] | None = None
        self.filters: tuple[int, ...] = ()
        if self.offset is None:
            self._read_storage_settings()

    def _read_storage_settings(self) -> None:
        """Set the attributes that describe virtual, external or chunked storage."""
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
        """This dataset as an `h5py.Dataset`. Raises `SourceError` if it is stored externally."""
        # HDF5 would read an external file even if the dataset also has an offset in this one.
        if self.id.get_create_plist().get_external_count():
            raise _external_data_error(self.file.path, self.name, "stored in an external file")
        return h5py.Dataset(self.id, readonly=True)


class _NumpyType(NamedTuple):
    """The NumPy equivalent of an HDF5 type, and the size in bytes of one stored value."""

    dtype: np.dtype
    is_native: bool  # True if the stored bytes are those of `dtype` on this machine.
    stored_size: int


@lru_cache(maxsize=256)
def _numpy_type(encoded: bytes) -> _NumpyType:
    """Return the NumPy equivalent of an HDF5 type, given serialised so that it is a cache key."""
    stored = h5py.h5t.decode(encoded)
    dtype = stored.dtype
    is_native = (
        _is_numeric(dtype) and dtype.isnative and stored == h5py.h5t.py_create(dtype, logical=True)
    )
    return _NumpyType(dtype, is_native, stored.get_size())


def open_dataset(path: Path, file: HDF5File, name: str, *, records: bool = False) -> HDF5Dataset:
    """Open a dataset, or raise `SourceError` unless it is a numeric array stored in this file.

    With `records`, a compound type whose members are all numeric is accepted too.
    """
    dataset = HDF5Dataset(file, name)
    if dataset.is_virtual:
        raise _external_data_error(path, name, "a virtual dataset")
    if dataset.is_external:
        raise _external_data_error(path, name, "stored in an external file")
    dtype = dataset.dtype
    if records and dtype.names:
        is_numeric = all(_is_numeric(dtype[member]) for member in dtype.names)
    else:
        is_numeric = _is_numeric(dtype)
    if not is_numeric or not dataset.shape or 0 in dataset.shape[1:]:
        raise SourceError(
            f"{path}: {name} is not an array of numbers (shape {dataset.shape}, type "
            f"{dataset.dtype}). Leave it out by naming the fields to ingest."
        )
    return dataset


def _is_numeric(dtype: np.dtype) -> bool:
    """Return whether a dtype is a boolean, an integer or a float of at most 64 bits."""
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def _external_data_error(path: Path, name: str, description: str) -> SourceError:
    """Return the error for an object whose data is in another file."""
    return SourceError(
        f"{path}: {name} is {description}, a link out of the file, which is never followed. "
        "Copy the data into the file, for example with `h5repack --merge`."
    )


def read_attributes(node: h5py.HLObject | HDF5Dataset) -> Attributes:
    """Return every attribute of a group or a dataset, exactly as it is stored."""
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


@fetching_between_attempts
def is_one_of_several_files(path: Path, filesystem: FileSystem) -> bool:
    """Return whether the header of a snapshot or a catalog says that it comes in several files."""
    with open_hdf5(path, filesystem) as file:
        header = file["Header"].attrs if "Header" in file else {}
        counts = (np.ravel(header.get(name, 1)) for name in ("NumFilesPerSnapshot", "NumFiles"))
        return any(count.dtype.kind in "iuf" and (count > 1).any() for count in counts)
