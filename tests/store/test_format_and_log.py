"""The lake's format, its log, and what both cost as the lake grows."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
import tensorstore
import xarray as xr
import zarr

import camels_lake as cl
from camels_lake.store.arrays import columns
from camels_lake.store.arrays.zarr_groups import write_zarr_metadata
from camels_lake.store.log import CommitLog
from camels_lake.store.records import encode_record, read_record
from camels_lake.store.storage import Folder, open_storage
from camels_lake.store.stored_products import Run, StoredProduct, products_to_rows
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.handmade_snapshots import random_particles, run_folder, write_snapshot
from tests.helpers.paths import ROOT
from tests.helpers.plain_readers import only_data_folder

COUNTS = (0, 64, 0, 0, 0, 0)


def run_named(name):
    """Return a run of the set SB35 with this name."""
    return Run("IllustrisTNG", "L50n512", name, "SB35", {"Omega0": 0.3})


def product_at(snapshot, folder_id="first"):
    """Return the log's record of a small snapshot at this output."""
    return StoredProduct(
        snapshot, folder_id, "signature", True, 0.5, 50.0, 100, 0, COUNTS, COUNTS, COUNTS
    )


@pytest.mark.filterwarnings("error")
def test_plain_xarray_and_tensorstore_read_every_group(release_root, lake_root):
    data = random_particles(gas=50, dm=20_000, tracers=7, stars=5, bh=1)
    write_snapshot(run_folder(release_root), data)
    cl.ingest(release_root, lake_root)
    folder = only_data_folder(lake_root)
    assert xr.open_zarr(folder).attrs["Header"]["Redshift"] == 1
    for kind, fields in data.items():
        opened = xr.open_zarr(folder / kind).load()
        assert opened.identical(xr.open_zarr(folder, group=kind))
        for name, values in fields.items():
            expected = values[opened.source_row]
            np.testing.assert_array_equal(opened[name].values, expected, strict=True)
            assert opened[name].dims[0] == "particle" and opened[name].attrs["units"]
            spec = {"driver": "zarr3", "kvstore": f"file://{folder}/{kind}/{name}/"}
            array = tensorstore.open(spec | {"fill_missing_data_reads": False}).result()
            np.testing.assert_array_equal(array.read().result(), expected, strict=True)


@pytest.fixture
def write_column(tmp_path, monkeypatch):
    """Return a function that writes a column in small chunks and shards, and returns its reader."""
    monkeypatch.setattr(columns, "_CHUNKS_PER_SHARD", 16)

    def write_column(name, values):
        storage, blocks = Folder(tmp_path), np.split(values, range(104, len(values), 104))
        column = columns.write_column(storage, name, len(values), blocks, chunk_rows=104)
        write_zarr_metadata(storage, {name: column.zarr_metadata(["row"], {})})
        return columns.ColumnReader(storage, column)

    return write_column


def test_threads_that_write_blocks_smaller_than_a_shard_lose_nothing(write_column, tmp_path):
    values = np.arange(1, 4001)
    with ThreadPoolExecutor(4) as pool:
        readers = list(pool.map(write_column, "abcd", [values] * 4))
    for reader in readers:
        assert len(reader.column.shard_sizes) == 3
        np.testing.assert_array_equal(zarr.open_array(tmp_path / reader.column.path)[:], values)
    for start, stop in np.sort(np.random.default_rng(0).integers(0, 4001, (30, 2))).tolist():
        np.testing.assert_array_equal(reader.read(start, stop), values[start:stop])


def test_a_lost_shard_is_told_from_a_shard_of_zeros(write_column, tmp_path):
    reader = write_column("zeros", np.zeros(4000, "f4"))
    (tmp_path / "zeros/c.1").unlink()
    np.testing.assert_array_equal(reader.read(0, 1000), np.zeros(1000))
    with pytest.raises(cl.DamagedLakeError, match=r"zeros/c\.1 is missing"):
        reader.read()


@pytest.mark.parametrize("key", ["record.json", "record.msgpack"])
def test_no_flipped_bit_in_a_record_goes_unnoticed(tmp_path, key):
    encoded, storage = encode_record(key, {"a": [1, 2.5]}), Folder(tmp_path)
    for bit in range(8 * len(encoded)):
        damaged = int.from_bytes(encoded) ^ (1 << bit)
        (tmp_path / key).write_bytes(damaged.to_bytes(len(encoded)))
        with pytest.raises(cl.DamagedLakeError, match=key):
            read_record(storage, key, dict)


def test_racing_writers_lose_no_commit_and_agree_on_one_winner(lake_root):
    def write(writer):
        log = CommitLog.create(Folder(lake_root))
        won = log.commit(run_named("SB35_9"), product_at(0, str(writer)))
        assert all(log.commit(run_named(f"SB35_{writer}"), product_at(n)) for n in range(9, -1, -1))
        return won, log.lake_id

    with ThreadPoolExecutor(4) as pool:
        won, ids = zip(*pool.map(write, range(4)), strict=True)
    log = CommitLog.open(Folder(lake_root))
    assert (sum(won), set(ids), log.entries) == (1, {log.lake_id}, 41)
    assert log.stored_products(run_named("SB35_9").key)[0].folder_id == str(won.index(True))
    for writer in range(4):
        products = log.stored_products(run_named(f"SB35_{writer}").key)
        assert list(products.values()) == [product_at(n) for n in range(10)]


def test_a_commit_whose_reply_was_lost_counts_once(lake_root, monkeypatch):
    log, create = CommitLog.create(Folder(lake_root)), Folder.create
    monkeypatch.setattr(Folder, "create", lambda *arguments: create(*arguments) and False)
    assert log.commit(run_named("SB35_0"), product_at(0))
    assert CommitLog.open(Folder(lake_root)).entries == 1


def test_a_stale_checkpoint_hides_nothing(lake_root):
    log, run = CommitLog.create(Folder(lake_root)), run_named("SB35_0")
    log.commit(run, product_at(0))
    log.checkpoint()
    assert log.commit(run, product_at(0, "second"), replaces="first")
    assert CommitLog.open(Folder(lake_root)).stored_products(run.key) == {
        0: product_at(0, "second")
    }


def test_a_newer_format_is_refused(lake_root):
    Folder(lake_root).create("lake.json", encode_record("lake.json", {"format": 30, "id": "x"}))
    with pytest.raises(cl.UsageError, match=r"has format 30.*Upgrade"):
        cl.open_lake(lake_root)


def test_a_url_with_a_secret_is_refused_without_repeating_it(lake_root):
    with pytest.raises(cl.UsageError) as raised:
        open_storage("s3://me:hush@bucket/lake")
    assert "hush" not in str(raised.value)
    assert open_storage((lake_root / "a b").as_uri()).root == lake_root / "a b"


@pytest.fixture
def requests(lake_root, monkeypatch):
    """Create a lake with the whole release's index, and count its reads and listings."""
    log = CommitLog.create(Folder(lake_root))
    rows = products_to_rows(
        msgspec.structs.replace(product_at(n), a=(n + 1) / 91) for n in range(91)
    )
    for run in (run_named(f"SB35_{number}") for number in range(1192)):
        log.runs[run.key] = run
    log.product_rows["snapshot"] = dict.fromkeys(log.runs, rows)
    log.entries = 1192 * 91
    log.checkpoint()
    counts = Counter()

    def counting(method):
        return lambda *arguments: counts.update([method.__name__]) or method(*arguments)

    for method in (Folder.read, Folder.entries):
        monkeypatch.setattr(Folder, method.__name__, counting(method))
    return counts


def test_the_whole_release_opens_in_a_few_reads(requests, lake_root):
    lake = cl.open_lake(lake_root, cache=False)
    assert lake.index.present.sum() == 1192 * 91
    lazy = lake.sel(run=slice("SB35_0", "SB35_9"), z=0).power_spectrum(mesh=8)
    assert lazy.sizes["run"] == 10 and len(lazy.data.dask) <= 50
    assert requests == {"read": 5}


def test_adding_a_run_looks_at_no_other(requests, release_root, lake_root):
    write_snapshot(run_folder(release_root, volume="L50n512"), random_particles(dm=8))
    cl.ingest(release_root, lake_root)
    assert requests.keys() == {"read"} and requests["read"] < 10
    assert cl.open_lake(lake_root).index.present.sum() == 1192 * 91 + 1


def test_the_manual_s_example_opens_a_snapshot_whose_fields_came_later(release_root, monkeypatch):
    data = random_particles(dm=30)
    write_snapshot(run_folder(release_root), data, number=90, a=1.0)
    monkeypatch.chdir(release_root.parent)
    for fields in ("mass", None):
        cl.ingest(release_root, "lake", fields=fields)
    write_catalog(product_folder("catalogs", "FOF_Subfind"), number=90, a=1.0)
    cl.ingest("catalogs", "lake", products="subfind")
    page = (ROOT / "docs/format.md").read_text()
    names = {}
    for example in page.split("```python")[1:]:
        exec(example.partition("```")[0], names)
    np.testing.assert_array_equal(names["x"], random_halos()["Group"]["GroupPos"][:, 0])
    for name, values in data["PartType1"].items():
        np.testing.assert_array_equal(names["dm"][name], values[names["dm"].source_row])
