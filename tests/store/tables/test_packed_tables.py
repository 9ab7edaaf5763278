"""Packed tables: what is written reads back, here and in other Zarr libraries."""

import numpy as np
import pytest
import tensorstore
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import camels_lake as cl
from camels_lake.store.arrays.zarr_groups import write_zarr_metadata
from camels_lake.store.storage import Folder
from camels_lake.store.tables import packed_tables, table_writer
from camels_lake.store.tables.table_reader import PackedTableReader
from camels_lake.store.tables.table_writer import write_packed_table


def random_fields(rows):
    """Return random fields of several dtypes and shapes, each with so many rows."""
    rng = np.random.default_rng(rows)
    return {
        "mass": rng.random(rows, "f4"),
        "id": rng.integers(0, 2**64, rows, "u8"),
        "position": rng.random((rows, 3), "f4"),
        "flag": rng.random(rows) > 0.5,
        "tensor": rng.random((rows, 2, 2)),
    }


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 60), st.integers(1, 9), st.integers(1, 30), st.data())
def test_any_rows_read_back_under_any_chunking(tmp_path_factory, rows, height, per_shard, data):
    storage, fields = Folder(tmp_path_factory.mktemp("table")), random_fields(rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            table_writer, "_MOST_BOUNDED_CHUNKS", 8
        )  # some sheets are short and some long
        patch.setattr(packed_tables, "CHUNK_ROWS", height)
        patch.setattr(table_writer, "_CHUNKS_PER_SHARD", per_shard)
        reader = PackedTableReader(storage, write_packed_table(storage, "table", fields))
    span = slice(data.draw(st.integers(0, rows)), data.draw(st.integers(0, rows)))
    picked = np.array(data.draw(st.lists(st.integers(0, rows - 1))) if rows else [], int)
    for name, values in fields.items():
        for selection in (slice(None), span, picked):
            np.testing.assert_array_equal(
                reader.read(name, selection), values[selection], strict=True
            )
    np.testing.assert_array_equal(reader.read("position", picked, 2), fields["position"][picked, 2])
    reader.check()


def test_fields_that_threads_encode_are_stored_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(table_writer, "cores", lambda: 4)
    monkeypatch.setattr(table_writer, "_CHUNKS_PER_SHARD", 50)
    fields = random_fields(100_000) | {f"x{n}": np.full(100_000, n, "f4") for n in range(20)}
    storage = Folder(tmp_path)
    reader = PackedTableReader(storage, write_packed_table(storage, "table", fields))
    for name, values in fields.items():
        np.testing.assert_array_equal(reader.read(name), values, strict=True)


def test_other_zarr_libraries_read_a_packed_table(tmp_path, monkeypatch):
    monkeypatch.setattr(
        table_writer, "_CHUNKS_PER_SHARD", 9
    )  # so that the last shard is part empty
    storage, fields = Folder(tmp_path), random_fields(10_000)
    write_zarr_metadata(storage, write_packed_table(storage, "table", fields).zarr_nodes("table"))
    groups = xr.open_zarr(tmp_path / "table").values()
    columns = {n: column.values for p in groups for n, column in zip(p.columns, p, strict=True)}
    np.testing.assert_array_equal(columns["id"], fields["id"], strict=True)
    np.testing.assert_array_equal(columns["position[2]"], fields["position"][:, 2], strict=True)
    np.testing.assert_array_equal(columns["tensor[1][0]"], fields["tensor"][:, 1, 0])
    spec = {"driver": "zarr3", "kvstore": f"file://{tmp_path}/table/float32"}
    floats = tensorstore.open(spec).result().read().result()
    np.testing.assert_array_equal(floats, np.vstack([fields["mass"], fields["position"].T]))


@pytest.mark.parametrize("short", [False, True])
def test_no_flipped_bit_of_a_shard_reads_as_data(tmp_path, monkeypatch, short):
    monkeypatch.setattr(table_writer, "_MOST_BOUNDED_CHUNKS", 3 if short else 2)
    monkeypatch.setattr(packed_tables, "CHUNK_ROWS", 4)
    storage, values = Folder(tmp_path), np.arange(12, dtype="f4")
    reader = PackedTableReader(storage, write_packed_table(storage, "table", {"x": values}))
    path = tmp_path / "table/float32/c.0.0"
    clean = path.read_bytes()
    for bit in range(8 * len(clean)):
        damaged = bytearray(clean)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        with pytest.raises(cl.DamagedLakeError):
            reader.read("x") if bit < 8 * (len(clean) - 4 - short * 3 * 16) else reader.check()


def test_a_chunk_is_compressed_only_if_that_saves_an_eighth(tmp_path):
    positions = np.random.default_rng(0).uniform(0, 25_000, 4096).astype("f4")
    values = np.concatenate([positions, positions.round()])
    packed_table = write_packed_table(Folder(tmp_path), "table", {"x": values})
    noisy, rounded = np.frombuffer(
        packed_table.fields["x"].chunk_locations, packed_tables.LOCATION_DTYPE
    )[1::2]
    assert rounded < positions.nbytes * 7 / 8 and noisy > positions.nbytes
    np.testing.assert_array_equal(
        PackedTableReader(Folder(tmp_path), packed_table).read("x"), values
    )
