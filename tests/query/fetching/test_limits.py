"""Estimates, the limits on what is fetched and kept, and sweeps that are disturbed."""

import shutil
import subprocess
import sys
import time
from collections import Counter

import dask
import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from camels_lake.ingestion.on_demand import supplier
from camels_lake.runtime.memory import memory
from tests.helpers.results import assert_identical
from tests.helpers.web_server import serve_folder, use_fake_clock
from tests.query.fetching.test_offers import SIMS, open_filling


def particle_bytes(lake_root):
    """Return the size of the particles' files in a lake."""
    return sum(path.stat().st_size for path in lake_root.glob("data/*/*/*/snapshot_*/*/*/c.*"))


@pytest.fixture
def fetches(monkeypatch):
    """A list of the conversions that have been made on demand."""
    made, convert = [], supplier.convert_here

    def record(conversion, *arguments):
        convert(conversion, *arguments)
        made.append(conversion)

    monkeypatch.setattr(supplier, "convert_here", record)
    return made


def test_estimate_is_near_what_is_fetched(tmp_path, lake_root, monkeypatch):
    use_fake_clock(monkeypatch)
    boxes = {"runs": ["SB35_0", "SB35_1"], "snapshots": [90], "products": ["snapshot"]}
    cl.synthetic.write_archive(tmp_path / "s", particles=32, volume="L50n512", pieces=2, **boxes)
    with serve_folder(tmp_path / "s") as server:
        lake = open_filling(lake_root, server.url).sel(z=0)
        estimate = lake.estimate(cl.stats.power_spectrum, mesh=8)
        assert not (lake_root / "data").exists()
        server.seen.clear(), server.sent.clear()
        fresh = open_filling(lake_root, server.url).sel(z=0)
        fresh.power_spectrum(mesh=8).compute()
    sent = sum(size for path, size in server.sent if path.endswith(".hdf5"))
    assert estimate.bytes_to_fetch == pytest.approx(sent, rel=0.3)
    assert estimate.requests == pytest.approx(len(server.seen), rel=0.4)
    assert fresh.estimate(cl.stats.power_spectrum, mesh=16).bytes_to_fetch == 0


LARGE_QUERIES = {
    "built-in": lambda lake: lake.power_spectrum(mesh=8).compute(),
    "function": lambda lake: lake.apply(lambda box: box.particles("dm").Masses.sum()).compute(),
    "catalog": lambda lake: lake.catalog("subhalos"),
    "mass function": lambda lake: lake.apply(cl.stats.halo_mass_function).compute(),
    "table": lambda lake: lake.apply(lambda box: box.catalog("halos")),
    "trees": lambda lake: lake.trees("sublink").main_branch(STARTS),
}
STARTS = xr.Dataset(
    coords={"run": ("row", ["SB35_0", "SB35_1", "SB35_2"]), "snapshot": 90, "id": ("row", [0] * 3)},
    attrs={"kind": "subhalos", "suite": "IllustrisTNG", "volume": "L50n512"},
)


@pytest.mark.parametrize("query", LARGE_QUERIES.values(), ids=LARGE_QUERIES)
@pytest.mark.slow
def test_max_fetch_stops_a_query_first(query, source, lake_root, tmp_path, monkeypatch):
    costs, fetch = [], supplier.BoxSupplier._fetch

    def measured_fetch(self, *arguments):
        before = self.fetched.bytes
        fetch(self, *arguments)
        costs.append(self.fetched.bytes - before)

    monkeypatch.setattr(supplier.BoxSupplier, "_fetch", measured_fetch)
    query(open_filling(tmp_path / "unlimited", source))
    with pytest.raises(cl.ResourceError, match=r'max_fetch="(.*)"\) or --max-fetch \1'):
        query(open_filling(lake_root, source, max_fetch=0.5 * sum(costs)))
    assert len(list(lake_root.glob("data/*/*/*"))) <= 1


def test_max_fetch_counts_only_what_is_computed_and_not_cached(source, lake_root):
    one_box = open_filling(lake_root, source).estimate(cl.stats.power_spectrum).bytes_to_fetch / 6
    power = open_filling(lake_root, source, max_fetch=2.9 * one_box).power_spectrum()
    with pytest.raises(cl.ResourceError, match="6 boxes"):
        power.compute()
    for run in range(2):
        power.isel(run=run).compute()
    assert np.isfinite(power).all()


def test_max_fetch_stops_a_function_that_reads_more_than_in_its_first_box(
    source, lake_root, tmp_path
):
    def gas_mass(box):
        return 0.0 if box.run == "SB35_0" else float(box.particles("gas").Masses.sum())

    open_filling(tmp_path / "unlimited", source).apply(gas_mass).compute()
    limit = 0.7 * particle_bytes(tmp_path / "unlimited")
    with pytest.raises(cl.ResourceError, match=r"reads more of .* than of the box that was tried"):
        open_filling(lake_root, source, max_fetch=limit).apply(gas_mass).compute()
    assert 0 < particle_bytes(lake_root) <= limit


def test_a_sweep_that_would_fill_the_disk_is_stopped(source, lake_root, monkeypatch):
    monkeypatch.setattr("camels_lake.store.storage.Folder.free_bytes", lambda self: 60_000)
    with pytest.raises(cl.ResourceError, match="smaller max_size"):
        open_filling(lake_root, source).power_spectrum(mesh=8).compute()
    assert open_filling(lake_root, source, max_size=0).power_spectrum(mesh=8).notnull().all()


def test_max_size_frees_particles_and_keeps_results(source, whole, lake_root, fetches):
    cl.ingest(source, lake_root, run="SB35_0", z=0, products="snapshot", progress=False)
    on_purpose, limit = particle_bytes(lake_root), 30_000
    lake = open_filling(lake_root, source, max_size=limit)
    queries = (lambda each: each.power_spectrum(mesh=8), lambda each: each.maps("T", pixels=4))
    for query in queries:
        xr.testing.assert_allclose(query(lake).compute(), query(whole))
        assert particle_bytes(lake_root) <= on_purpose + limit
    assert lake.index.dropped.sum() >= 3
    assert lake.sel(run="SB35_0", z=0).index.all_fields
    assert not lake.sel(run="SB35_0", z=0).index.dropped
    assert max(Counter(conversion.label for conversion in fetches).values()) == 2

    fetches.clear()
    for query in queries:
        xr.testing.assert_allclose(query(lake), query(whole))
    assert not fetches
    assert not cl.verify(lake_root, source, volume="L50n512", progress=False).failed


def test_results_of_halo_members_outlive_a_fetch_of_other_columns(
    source, whole, lake_root, fetches
):
    @cl.statistic(version=1)
    def halo_mass(box):
        return float(box.particles("dm", "Masses", halo=0).Masses.sum())

    box = open_filling(lake_root, source, max_size=0).sel(run="SB35_0", z=0)
    expected = whole.sel(run="SB35_0", z=0).apply(halo_mass).compute().item()
    assert box.apply(halo_mass).compute().item() == expected
    density = box.particles("gas", "Density")
    fetches.clear()
    assert box.apply(halo_mass).compute().item() == expected
    assert density.sizes["particle"] and not fetches


def test_a_box_that_a_user_holds_is_not_freed(source, whole, lake_root):
    lake = open_filling(lake_root, source, max_size=0)
    lazy = lake.sel(run="SB35_0", z=0).particles("gas", "Density")
    lake.power_spectrum(mesh=8).compute()
    assert not lake.sel(run="SB35_0", z=0).index.dropped
    assert_identical(lazy, whole.sel(run="SB35_0", z=0).particles("gas", "Density"))


def test_the_next_box_is_fetched_while_this_one_computes(source, lake_root):
    def open_masses(box):
        box.species("gas").field("Masses", "code")

    def commits():
        return len(list(lake_root.glob("log/*/[0-9]*.json")))

    def count_fetches(box):
        deadline = time.monotonic() + 10
        while commits() < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        return commits()

    one_at_a_time = {"memory": lambda box: int(0.6 * memory.budget), "template": lambda box: 0}
    statistic = cl.statistic(count_fetches, needs=["snapshot"], inputs=open_masses, **one_at_a_time)
    lake = open_filling(lake_root, source, max_size=0, cache=False)
    with dask.config.set(num_workers=2):
        assert lake.sel(z=0).apply(statistic).values.min() >= 2


def test_faults_of_the_server_lose_nothing(server, whole, lake_root):
    def meddle(handler, seen):
        turn = len(server.seen) % 7
        if turn in (1, 3):
            handler.answer(429 if turn == 1 else 503, headers={"Retry-After": "1"})
        elif turn == 5 and seen.path.endswith(".hdf5"):
            handler.send_file(server.root / seen.path, cut=1000)
        else:
            return False
        return True

    server.meddle = meddle
    lake = open_filling(lake_root, server.url, max_size=0).sel(z=[1, 0])
    with dask.config.set(scheduler="sync"):
        xr.testing.assert_allclose(lake.power_spectrum(mesh=8), whole.power_spectrum(mesh=8))


def test_the_others_finish_while_the_server_refuses_one_box(server, lake_root):
    def meddle(handler, seen):
        return "SB35_1/snapdir" in seen.path and (handler.answer(503) or True)

    server.meddle = meddle
    lake = open_filling(lake_root, server.url).sel(z=0)
    with pytest.raises(cl.SourceError, match="503"), pytest.warns(match="redshift of .* SB35_1"):
        lake.power_spectrum(mesh=8).compute()
    assert lake.index.present.values.tolist() == [True, False, True]


def test_a_damaged_box_fails_alone_and_only_it_is_fetched_again(
    source, whole, lake_root, tmp_path, fetches
):
    root = shutil.copytree(source, tmp_path / "copy")
    piece = next((root / SIMS / "SB35_1/snapdir_090").glob("*.1.hdf5"))
    sound = piece.read_bytes()
    piece.write_bytes(sound[:5000])
    with pytest.raises(cl.IngestError, match=r"Cannot fetch .* SB35_1 snapshot 90.*truncated"):
        open_filling(lake_root, root, max_size=0).power_spectrum(mesh=8).compute()
    piece.write_bytes(sound)
    fetches.clear()
    found = open_filling(lake_root, root, max_size=0).power_spectrum(mesh=8).compute()
    xr.testing.assert_allclose(found, whole.power_spectrum(mesh=8))
    assert [conversion.label for conversion in fetches] == [
        "IllustrisTNG L50n512 SB35_1 snapshot 90"
    ]


SWEEP = """
import os, sys, dask, camels_lake as cl
from camels_lake.store.log import CommitLog
lake, source, last = sys.argv[1], sys.argv[2], int(sys.argv[3])
append = CommitLog._append
def append_or_die(log, make_commit):
    commit = append(log, make_commit)
    if log.entries == last:
        os.kill(os.getpid(), 9)
    return commit
CommitLog._append = append_or_die
cl.open_lake(lake, source=source, volume="L50n512", max_size=0).power_spectrum(mesh=8).compute()
"""


def start_sweep(lake_root, source, last=-1):
    """Start a sweep in another process, which dies when the log has `last` entries."""
    return subprocess.Popen([sys.executable, "-c", SWEEP, lake_root, source, str(last)])


@pytest.mark.slow
def test_killed_sweeps_repeat_no_finished_box(source, whole, lake_root, fetches):
    for last in (1, 4, 7, 10):
        assert start_sweep(lake_root, source, last).wait() == -9
    finished = {(result.run, result.snapshot) for result in cl.kept_results(lake_root)}
    found = open_filling(lake_root, source, max_size=0).power_spectrum(mesh=8).compute()
    xr.testing.assert_allclose(found, whole.power_spectrum(mesh=8))
    assert finished
    assert finished.isdisjoint((each.run.name, each.snapshot) for each in fetches)
    assert particle_bytes(lake_root) == 0
    assert not cl.verify(lake_root, progress=False).failed


@pytest.mark.slow
def test_two_users_share_a_new_lake(source, whole, lake_root):
    users = [start_sweep(lake_root, source) for _ in range(2)]
    assert [user.wait() for user in users] == [0, 0]
    found = cl.open_lake(lake_root).power_spectrum(mesh=8)
    xr.testing.assert_allclose(found, whole.power_spectrum(mesh=8))
    assert not cl.verify(lake_root, progress=False).failed
