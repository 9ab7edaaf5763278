"""Catalogs of many boxes, read together, give what each box gives alone."""

import gc
import re
import time
import weakref
from unittest import mock

import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from camels_lake.box.catalogs import cuts
from camels_lake.box.catalogs.catalog import Catalog
from camels_lake.kernels.io import files
from camels_lake.query.products import catalogs as lazy
from camels_lake.query.sweeps import graph
from camels_lake.runtime.compiling import kernel
from camels_lake.store.tables import packed_tables, table_stack, table_writer
from camels_lake.store.tables.table_stack import FieldReader
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.handmade_snapshots import BOX

# Shorter than a chunk, whole chunks, empty, and too long for the manifest to hold its bounds.
SIZES = [21, 5, 32, 0, 0, 27, 13, 90, 40, 17]
RUNS = [f"CV_{number}" for number in range(len(SIZES))]
DATA = {
    run: random_halos(size, seed=seed)
    for seed, (run, size) in enumerate(zip(RUNS, SIZES, strict=True))
}
DATA["CV_9"]["Group"]["GroupMass"] = DATA["CV_9"]["Group"]["GroupMass"].astype("f8")
H = {run: 0.5 + 0.04 * number for number, run in enumerate(RUNS)}
TIMES = {61: 0.5, 90: 1.0}


def ingest(root, data=DATA, times=TIMES):
    """Write and ingest catalogs, each run with its own h and Omega0, and return the lake's path."""
    for number, (run, tables) in enumerate(data.items()):
        header = {"HubbleParam": H[run], "Omega0": 0.2 + 0.02 * number}
        for snapshot, a in times.items():
            folder = product_folder(root / "release", "FOF_Subfind", run)
            write_catalog(folder, tables, number=snapshot, a=a, header=header)
    with (
        mock.patch.object(packed_tables, "CHUNK_ROWS", 8),
        mock.patch.object(table_writer, "_MOST_BOUNDED_CHUNKS", 11),
        mock.patch.object(table_writer, "_CHUNKS_PER_SHARD", 12),
    ):
        cl.ingest(root / "release", root / "lake", progress=False)
    return root / "lake"


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return cl.open_lake(ingest(tmp_path_factory.mktemp("many")), cache=False)


@pytest.fixture(params=["one batch", "small blocks", "slow disk"])
def batching(request, monkeypatch):
    """Run a test with the boxes in one batch, in small blocks, and as if on a slow disk."""
    monkeypatch.setattr(graph, "_FEWEST_TASKS", 1)
    if request.param == "small blocks":
        monkeypatch.setattr(lazy, "_BOXES_PER_TASK", 7)
        monkeypatch.setattr(lazy, "BLOCK_ROWS", 50)
        monkeypatch.setattr(cuts, "_BLOCK_ROWS", 45)
        monkeypatch.setattr(table_stack, "_BLOCK_BYTES", 100)
        monkeypatch.setattr(table_stack, "_TASK_BYTES", 300)
    elif request.param == "slow disk":
        monkeypatch.setattr(files, "read_files_until_slow", lambda paths: [])


def each_box(lake):
    """Return every box of the lake, in the order of a table's rows."""
    return [lake.sel(run=run, snapshot=number).box() for run in RUNS for number in TIMES]


def test_a_cut_in_physical_units_uses_the_a_and_h_of_each_box(lake, batching):
    where = "Group_R_Crit200 > 0.8 * a * h"
    table = lake.catalog("halos", "GroupPos", where, units="physical").compute()
    for run, data in DATA.items():
        for snapshot, a in TIMES.items():
            own = table.isel(row=(table.run == run) & (table.snapshot == snapshot))
            scale = 1e-3 * a / H[run]
            rows = np.flatnonzero(data["Group"]["Group_R_Crit200"] * scale > 0.8 * a * H[run])
            np.testing.assert_array_equal(own.id, rows)
            np.testing.assert_allclose(own.GroupPos, data["Group"]["GroupPos"][rows] * scale, 1e-6)


@pytest.mark.parametrize(
    ("kind", "fields", "cut"),
    [
        ("halos", ["GroupVel", "GroupPos[y]", "SubhaloMass", "Omega0"], {}),
        ("halos", ["Group_M_Crit200", "SubhaloPos"], {"where": "Group_M_Crit200 > 1e12"}),
        ("halos", ["GroupLen"], {"where": "GroupMass > 1e11", "top": 3, "by": "GroupPos[x] * h"}),
        ("halos", ["GroupLen"], {"top": 9, "by": "SubhaloMass"}),
        ("halos", ["GroupPos"], {"where": "id > 3 and Omega0 > 0.25 and redshift > 0.6"}),
        ("subhalos", ["is_central", "GroupPos", "SubhaloMassType"], {"where": "GroupLen > 900"}),
        ("subhalos", ["SubhaloIDMostbound"], {"where": "SubhaloMass > 1e30"}),
    ],
)
def test_a_table_is_the_tables_of_its_boxes(lake, batching, kind, fields, cut):
    table = lake.catalog(kind, fields, units="physical", **cut).compute()
    boxes = each_box(lake)
    alone = [box.catalog(kind, fields, units="physical", **cut) for box in boxes]
    for name in [*fields, "id"]:
        np.testing.assert_array_equal(table[name], np.concatenate([own[name] for own in alone]))
    runs = np.repeat([box.run for box in boxes], [own.sizes["row"] for own in alone])
    np.testing.assert_array_equal(table.run, runs)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("halo_mass_function", {"where": "GroupLen > 200", "units": "physical", "per_dex": True}),
        ("mass_function", {"x": "Group_M_Crit200 * h", "where": "GroupPos[x] < 50 * Omega0"}),
        ("stellar_to_halo_ratio", {"bins": 4, "summary": [16, 84], "reduced": True}),
        ("relation", {"kind": "halos", "x": "GroupMass", "y": "a * GroupLen", "summary": "mean"}),
    ],
)
def test_a_statistic_of_a_batch_equals_the_results_of_single_boxes(lake, batching, name, options):
    statistic, options = getattr(cl.stats, name), options | {"limits": (1e10, 1e14)}
    alone = [statistic(box, **options) for box in each_box(lake)]
    # A batch that fails is computed box by box, which must not hide a fault here.
    with mock.patch("camels_lake.query.sweeps.worker.compute_box", side_effect=AssertionError):
        together = lake.apply(statistic, **options).compute()
    for own, (run, snapshot) in zip(alone, np.ndindex(len(RUNS), len(TIMES)), strict=True):
        found = together.isel(run=run, snapshot=snapshot)
        xr.testing.assert_equal(found.reset_coords(drop=True), own.reset_coords(drop=True))


def test_like_boxes_are_read_in_one_call(lake):
    read = FieldReader.read
    with mock.patch.object(FieldReader, "read", autospec=True, side_effect=read) as counted:
        lake.sel(run=RUNS[:3]).catalog("halos", [], "Group_R_Crit200 > 0")
    assert counted.call_count == 1


def test_many_files_are_read_up_to_the_first_that_cannot_be(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_BUFFER_BYTES", 10)
    # Never three in one buffer, so that a busy machine cannot pass for a slow disk.
    contents = {"empty": b"", "a": b"123456", "b": b"abcdef", "c": b"ABCDEFGHI", "big": bytes(10)}
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    for last in ("big", "absent", "."):
        paths = [f"{tmp_path}/{name}" for name in ("empty", "a", "b", "c", last, "a")]
        assert files.read_files_until_slow(paths) == list(contents.values())[:4]


def test_waiting_for_the_disk_is_distinguished_from_working():
    @kernel
    def has_waited(watch):
        return files.has_waited(watch)

    watch = np.zeros(4, np.int64)
    has_waited(watch)
    time.sleep(0.02)
    assert has_waited(watch)
    assert not all(has_waited(watch) for _ in range(100))


def test_manifests_are_freed_without_the_garbage_collector(lake):
    catalog = Catalog([box._reader for box in each_box(lake)[:4]], "subhalos")
    gc.disable()
    try:
        cuts.Cut.from_options("is_central and GroupLen > id and SubhaloMass > h").choose(catalog)
        alive, catalog = weakref.ref(catalog), None
        assert alive() is None
    finally:
        gc.enable()


def test_a_link_never_reaches_into_the_next_box(tmp_path):
    data = {"CV_0": random_halos(4), "CV_1": random_halos(9)}
    data["CV_0"]["Subhalo"]["SubhaloGrNr"][-1] = 4
    lake = cl.open_lake(ingest(tmp_path, data, {61: 0.5}), cache=False)
    with pytest.raises(cl.SourceError, match=r"CV_0.*SubhaloGrNr.* 4 halos"):
        lake.catalog("subhalos", "GroupMass").compute()


def test_each_box_of_a_batch_is_cached_and_fails_by_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "_FEWEST_TASKS", 1)
    data = {run: random_halos(20, seed) for seed, run in enumerate(RUNS[:3])}
    root = ingest(tmp_path, data, {61: 0.5})

    def counts(**options):
        lake = cl.open_lake(root, cache=tmp_path / "cache")
        return lake.apply(cl.stats.mass_function, **options).compute()

    before = counts()
    data["CV_1"]["Group"]["Group_M_Crit200"] *= 3
    data["CV_2"]["Group"]["GroupPos"] /= 2  # which the mass function does not read
    ingest(tmp_path, data, {61: 0.5})
    for shard in root.glob("data/*/*/CV_2/*/Group/float32/c.*"):
        shard.write_bytes(bytes(shard.stat().st_size))
    after = counts()
    np.testing.assert_array_equal(after[::2], before[::2])
    np.testing.assert_array_equal(
        after[1, 0], cl.stats.mass_function(cl.open_lake(root).sel(run="CV_1").box())
    )
    assert (after[1] != before[1]).any()

    damaged = re.escape("CV_2") + ".* fails the checksum of the chunk at byte"
    with pytest.raises(cl.DamagedLakeError, match=damaged):
        cl.open_lake(root).catalog("halos", where="GroupMass > 0")
    with pytest.warns(match=damaged):
        lenient = counts(bins=7, errors="nan")
    assert lenient.isnull().any("mass").values.ravel().tolist() == [False, False, True]


@pytest.mark.parametrize("cut", [{}, {"where": "GroupLen > 0"}, {"where": "GroupMass > 0"}])
def test_boxes_with_other_code_units_share_no_label(tmp_path, cut):
    data = random_halos(5)
    in_mpc = {"UnitLength_in_cm": 3.085678e24, "BoxSize": BOX / 1000}
    for run, header in {"CV_0": {}, "CV_1": in_mpc}.items():
        write_catalog(product_folder(tmp_path / "release", "FOF_Subfind", run), data, header=header)
    cl.ingest(tmp_path / "release", tmp_path / "lake", progress=False)
    lake = cl.open_lake(tmp_path / "lake", cache=False)
    with pytest.raises(cl.UsageError, match=r"CV_1.* stores GroupPos\[x\] in 1000 x "):
        lake.catalog("halos", "GroupPos[x]", units="code", **cut).compute()
    masses = lake.catalog("halos", "GroupMass", units="code", **cut).GroupMass
    np.testing.assert_array_equal(masses, np.tile(data["Group"]["GroupMass"], 2))
