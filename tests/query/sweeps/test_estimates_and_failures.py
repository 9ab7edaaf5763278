"""Estimating a sweep's cost, boxes that fail, and batching many boxes in one task."""

from unittest import mock

import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner
from distributed import Client

import camels_lake as cl
from camels_lake.cli import main
from camels_lake.results.statistics.call import StatisticCall
from tests.helpers.handmade_snapshots import random_particles
from tests.helpers.small_lakes import ingest_and_open, particle_reads, write_run

RUNS = [f"CV_{number}" for number in range(20)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweeps")
    for number, run in enumerate(RUNS):
        write_run(root, random_particles(gas=40, dm=64, bh=number, seed=number), run)
    write_run(root, random_particles(gas=40, dm=64), "CV_1", number=90, a=1.0)
    ingest_and_open(root)
    return root


@pytest.fixture
def lake(root, tmp_path):
    return cl.open_lake(root / "lake", cache=tmp_path).sel(snapshot=61)


def shard_bytes(root, *columns):
    """Return the stored size of these particle columns, summed over the boxes of snapshot 61."""
    paths = (root.glob(f"lake/data/*/*/*/snapshot_061-*/{column}/c.*") for column in columns)
    return sum(path.stat().st_size for found in paths for path in found)


def test_an_estimate_reads_no_particles_and_knows_what_is_cached(lake, root):
    with particle_reads() as reads:
        before = lake.estimate(cl.stats.power_spectrum, species="gas", mesh=8)
    assert not reads and (before.boxes, before.cached) == (20, 0)
    assert before.bytes_to_read == shard_bytes(root, "PartType0/Coordinates", "PartType0/Masses")
    power = lake.sel(run=RUNS[:5]).power_spectrum("gas", 8).compute()
    after = lake.estimate(cl.stats.power_spectrum, species="gas", mesh=8)
    assert after.cached == 5 and after.bytes_to_write == before.bytes_to_write * 15 // 20
    assert after.bytes_to_write >= 15 * power[0].nbytes
    finer = lake.estimate(cl.stats.power_spectrum, species="gas", mesh=256)
    assert finer.cached == 0 and finer.memory_per_task > 4 * 256**3 + after.memory_per_task
    assert "20 boxes, 5 of them cached" in repr(after)


def test_an_estimate_of_maps_counts_only_the_fields_that_are_not_cached(lake, root):
    options = {"pixels": 16, "slabs": 2, "kernel": "cic"}
    both = lake.estimate(cl.stats.maps, fields=["Mgas", "Mcdm"], **options)
    lake.maps("Mgas", **options).compute()
    rest = lake.estimate(cl.stats.maps, fields=["Mgas", "Mcdm"], **options)
    assert rest.cached == 0 and rest.bytes_to_read == shard_bytes(root, "PartType1/Coordinates")
    assert both.bytes_to_write == 2 * rest.bytes_to_write >= 2 * 20 * 3 * 2 * 16**2 * 4


def test_an_estimate_tries_a_users_function_on_one_box(lake, root):
    def fastest(box):
        return float(abs(box.particles("dm", "Velocities").Velocities).max())

    with particle_reads() as reads:
        cost = lake.estimate(fastest, version=1)
    assert reads.count("PartType1/Velocities") == 1 and cost.cached == 1
    whole = shard_bytes(root, "PartType1/Velocities", "PartType1/source_row")
    assert cost.bytes_to_read == pytest.approx(whole * 19 / 20, rel=0.01)


@pytest.mark.parametrize("command", ["spectra", "maps"])
def test_the_command_line_estimates_without_computing(root, tmp_path, command):
    arguments = [
        command,
        str(root / "lake"),
        "--snapshot",
        "61",
        "--estimate",
        "-o",
        str(tmp_path / "out.nc"),
    ]
    assert "of 20 boxes, 0 of them cached" in CliRunner().invoke(main, arguments).output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("method", ["apply", "estimate"])
def test_a_function_is_copied_once_even_if_a_trial_finds_what_it_needs(tmp_path, method):
    for run, products in {"CV_0": ["snapshot", "subfind"], "CV_1": ["snapshot"]}.items():
        box = {"particles": 4, "box_size": 25, "volume": "L25n256", "twins": False}
        cl.synthetic.write_archive(tmp_path / "release", runs=run, products=products, **box)
    cl.ingest(tmp_path / "release", tmp_path / "lake", progress=False)
    query = getattr(cl.open_lake(tmp_path / "lake"), method)
    with (
        mock.patch.object(StatisticCall, "of", wraps=StatisticCall.of) as copy,
        pytest.raises(cl.MissingDataError, match="lack subfind"),
    ):
        query(lambda box: box.catalog("halos").sizes["row"])
    assert copy.call_count == 1
    with mock.patch.object(StatisticCall, "of", wraps=StatisticCall.of) as copy:
        query(lambda box: box.count("dm"))
    assert copy.call_count == 1


def count_holes_or_fail(box, broken):
    """Return a box's number of black holes, or raise OSError if its run is among `broken`."""
    if box.run in broken:
        raise OSError(f"{box.run} is unreadable")
    return np.array([box.count("bh")])


def hole_masses_or_fail(box, broken):
    """Return a table of black-hole masses, or raise OSError if the box's run is among `broken`."""
    count_holes_or_fail(box, broken)
    return box.particles("bh", "Masses").rename(particle="row")


@pytest.mark.parametrize("brief", [False, True])
def test_the_other_boxes_are_finished_and_cached_before_a_failure_is_raised(lake, brief):
    statistic = cl.statistic(version=1, brief=brief)(count_holes_or_fail)
    counts = lake.apply(statistic, broken=["CV_9"])
    with pytest.raises(OSError, match="CV_9 is unreadable"):
        (counts / 2 + counts).compute(scheduler="sync")
    assert lake.estimate(statistic, broken=["CV_9"]).cached == 19
    assert counts.sel(run="CV_19").values.tolist() == [19]
    for use in (counts.mean().compute, counts.sel(run="CV_9").compute, counts.astype("f4").load):
        with pytest.raises(OSError, match="CV_9 is unreadable"):
            use()


def test_a_table_raises_once_the_other_boxes_are_cached(lake):
    with pytest.raises(OSError, match="CV_9 is unreadable"):
        lake.apply(hole_masses_or_fail, version=1, broken=["CV_9"])
    assert lake.estimate(hole_masses_or_fail, version=1, broken=["CV_9"]).cached == 19


@pytest.mark.parametrize("brief", [False, True])
def test_a_failed_box_can_be_a_gap(lake, brief):
    broken = ["CV_0", "CV_9"]
    statistic = cl.statistic(brief=brief)(count_holes_or_fail)
    with pytest.warns(RuntimeWarning, match="CV_[09] snapshot 61 failed"):
        counts = lake.apply(statistic, errors="nan", broken=broken).compute()
        table = lake.apply(hole_masses_or_fail, errors="nan", broken=broken)
    expected = [np.nan if run in broken else number for number, run in enumerate(RUNS)]
    np.testing.assert_array_equal(counts.squeeze(), expected)
    assert len(table.Masses.values) == np.nansum(expected)


@pytest.mark.server
def test_a_cluster_fetches_cached_results_many_to_a_task(lake):
    expected = lake.sel(run=RUNS[1:]).power_spectrum(mesh=8).compute()
    loopback = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=1, **loopback):
        assert lake.power_spectrum(mesh=8).data.npartitions == 20  # one is still to be computed
        again = lake.sel(run=RUNS[1:]).power_spectrum(mesh=8)
        assert again.data.npartitions == 7
        xr.testing.assert_identical(again.compute(), expected)


def test_a_brief_statistic_gives_the_same_in_fewer_tasks(root):
    def both(box):
        return {"holes": np.array(box.count("bh")), "time": np.array([box.a, box.redshift])}

    lake = cl.open_lake(root / "lake", cache=False)
    single = lake.apply(both, missing="nan")
    batched = lake.apply(cl.statistic(brief=True)(both), missing="nan")
    assert batched.holes.data.npartitions == 14 < single.holes.data.npartitions
    xr.testing.assert_identical(batched.compute(), single.compute())
    assert batched.time.sel(run="CV_1").values.tolist() == [[0.5, 1], [1, 0]]
