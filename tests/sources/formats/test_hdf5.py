"""Every kind of HDF5 storage is decoded to the values that h5py reads."""

import ctypes
import shutil

import h5py
import numpy as np
import pytest

from camels_lake.errors import SourceError, UnfinishedError
from camels_lake.schema.header import Attribute
from camels_lake.sources.formats.hdf5 import open_dataset, open_hdf5, read_attributes
from camels_lake.sources.formats.hdf5_segments import split_into_segments

VALUES = (np.arange(203 * 3).reshape(-1, 3) % 101 - 50).astype("f4")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.hdf5"


def read_by_segments(path):
    """Return the dataset `d` of a file, as this package decodes it."""
    with open_hdf5(path) as file:
        segments = split_into_segments(path, open_dataset(path, file, "d"))
    return np.concatenate(
        [rows for segment in segments for _, rows in segment.read_parts(path.parent)]
    )


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("maxshape", [None, (None, 3), (203, None), (None, None), (400, 7)])
def test_every_kind_of_chunk_index_reads_back(path, libver, maxshape):
    filters = [{}, {"compression": "gzip", "shuffle": True}, {"fletcher32": True}]
    for chunks, options in zip([(50, 2), (32, 1), (50, 3)], filters, strict=True):
        with h5py.File(path, "w", libver=libver) as file:
            file.create_dataset("d", data=VALUES, chunks=chunks, maxshape=maxshape, **options)
        np.testing.assert_array_equal(read_by_segments(path), VALUES)


def twelve_bits():
    """Return an HDF5 integer type that uses only 12 of its 32 bits."""
    stored_type = h5py.h5t.STD_I32LE.copy()
    stored_type.set_precision(12)
    stored_type.set_offset(4)
    return stored_type


def bfloat16():
    """Return an HDF5 float type that NumPy does not have."""
    stored_type = h5py.h5t.IEEE_F32LE.copy()
    stored_type.set_fields(15, 7, 8, 0, 7)
    stored_type.set_size(2)
    return stored_type


def deflated(settings):
    """Set a dataset's creation settings to shuffled gzip chunks."""
    settings.set_chunk((50, 3))
    settings.set_shuffle()
    settings.set_deflate(1)


def raw_edges(settings):
    """Set shuffled gzip chunks, but leave those at the dataset's edge unfiltered."""
    deflated(settings)
    library = ctypes.CDLL(h5py.h5p.__file__)  # h5py does not wrap this function.
    assert library.H5Pset_chunk_opts(ctypes.c_int64(settings.id), 2) == 0


LAYOUTS = {
    "contiguous": lambda settings: None,
    "compact": lambda settings: settings.set_layout(h5py.h5d.COMPACT),
    "deflated": deflated,
    "raw edges": raw_edges,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("userblock", [0, 512])
def test_every_layout_and_number_type_reads_back(path, layout, userblock):
    for stored_type in h5py.h5t.IEEE_F32LE, h5py.h5t.IEEE_F64BE, twelve_bits(), bfloat16():
        LAYOUTS[layout](settings := h5py.h5p.create(h5py.h5p.DATASET_CREATE))
        with h5py.File(path, "w", libver="latest", userblock_size=userblock) as file:
            space = h5py.h5s.create_simple(VALUES.shape)
            h5py.Dataset(h5py.h5d.create(file.id, b"d", stored_type, space, settings))[...] = VALUES
        np.testing.assert_array_equal(read_by_segments(path), VALUES)


def test_a_file_that_the_user_has_open_is_read(path):
    with h5py.File(path, "w") as file:
        file["d"] = VALUES
    with h5py.File(path):
        np.testing.assert_array_equal(read_by_segments(path), VALUES)


def test_a_file_that_its_writer_has_not_closed_is_unfinished(path, tmp_path):
    with h5py.File(tmp_path / "open.hdf5", "w", libver="latest") as file:
        file["d"] = VALUES
        file.flush()
        shutil.copy(file.filename, path)
    with pytest.raises(UnfinishedError, match="being written"):
        read_by_segments(path)


@pytest.mark.parametrize("userblock", [0, 512])
def test_values_in_another_file_are_refused(path, userblock):
    with h5py.File(path, "w", userblock_size=userblock) as file:
        file.create_dataset("d", data=VALUES, external=[(f"{path}.raw", 0, VALUES.nbytes)])
    with pytest.raises(SourceError, match="stored in an external file"):
        read_by_segments(path)


@pytest.mark.parametrize("track_order", [False, True])
def test_attributes_are_those_that_h5py_reads(path, track_order):
    values = {
        "z": 1.5,
        "table": np.arange(6, dtype="u4").reshape(2, 3),
        "big-endian": np.array([1, 2], ">f4"),
        "flag": True,
        "none": np.empty(0, "i2"),
        "text": "Arepo",
        "bytes": np.bytes_("TNG"),
        "å": np.float16(2),
    }
    with h5py.File(path, "w") as file:
        file.create_dataset("d", data=VALUES, track_order=track_order).attrs.update(values)
    with open_hdf5(path) as file:
        expected = [(name, Attribute.from_value(value)) for name, value in file["d"].attrs.items()]
        assert list(read_attributes(open_dataset(path, file, "d")).items()) == expected


FILTER_ORDERS = [
    "fletcher32",
    "shuffle deflate fletcher32",
    "fletcher32 shuffle deflate",
    "fletcher32 deflate",
]


def write_filtered(path, order, values):
    """Write the dataset `d` in chunks of 50 rows, with the named filters in this order."""
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_chunk((50, 3))
    for name in order.split():
        getattr(settings, f"set_{name}")()
    with h5py.File(path, "w") as file:
        file.create_dataset("d", data=values, dcpl=settings)


@pytest.mark.parametrize("order", FILTER_ORDERS)
@pytest.mark.parametrize("dtype", ["i1", "i2", "f4", "f8"])
def test_chunks_with_a_checksum_are_decoded_without_h5py(path, monkeypatch, order, dtype):
    write_filtered(path, order, VALUES.astype(dtype))
    monkeypatch.delattr("camels_lake.sources.formats.hdf5_segments.read_rows")
    np.testing.assert_array_equal(read_by_segments(path), VALUES.astype(dtype), strict=True)


@pytest.mark.parametrize("order", FILTER_ORDERS)
def test_a_flipped_bit_in_a_chunk_with_a_checksum_is_refused(path, order):
    write_filtered(path, order, VALUES)
    with h5py.File(path) as file:
        chunk = file["d"].id.get_chunk_info(1)
    damaged = bytearray(path.read_bytes())
    damaged[chunk.byte_offset + chunk.size // 2] ^= 4
    path.write_bytes(damaged)
    with pytest.raises(SourceError, match="Cannot decode rows"):
        read_by_segments(path)
