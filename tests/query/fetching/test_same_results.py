"""A lake that fills itself gives what a lake that was ingested beforehand gives."""

import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from tests.helpers.built_in_statistics import AT_LAST_SNAPSHOT, BUILT_IN, OPTIONS
from tests.helpers.results import bare


def assert_same(found, expected):
    """Compare values, labels and attributes, allowing only for the order of threads' sums."""
    found, expected = found.compute(), expected.compute()
    xr.testing.assert_allclose(found, expected, rtol=1e-6)
    assert bare(found).attrs == bare(expected).attrs


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.slow
def test_every_statistic(name, source, whole, lake_root):
    def ask(lake):
        boxes = lake.sel(run=["SB35_0", "SB35_1"], snapshot=90 if name in AT_LAST_SNAPSHOT else 61)
        result = boxes.apply(getattr(cl.stats, name), **OPTIONS.get(name, {}))
        # Published spectra have their files' round redshifts, unless the particles are there too.
        return result.drop_vars(["shot_noise", "redshift"] if name == "published_spectrum" else [])

    expected = ask(whole)
    assert_same(ask(cl.open_lake(lake_root, source=source, volume="L50n512", max_size=0)), expected)
    lake = cl.open_lake(lake_root, source=source, volume="L50n512", max_size=0)
    commits = lake._selection.log.entries
    assert_same(ask(lake), expected)
    assert lake._selection.log.entries == commits


QUERIES = {
    "spectra": lambda lake: lake.sel(z=[1, 0]).power_spectrum(["matter", "stars"], mesh=8),
    "suppression": lambda lake: (
        lake.sel(z=1).power_spectrum(mesh=8) / lake.sel(z=1).nbody.power_spectrum(mesh=8)
    ),
    "catalog": lambda lake: lake.sel(z=[1, 0]).catalog(
        "subhalos", ["SubhaloMassType[stars]", "GroupPos", "Omega0"], "is_central", units="physical"
    ),
    "whole catalog": lambda lake: lake.sel(z=0).nbody.catalog("halos", top=2, by="GroupMass"),
    "rockstar": lambda lake: lake.sel(z=0).catalog("rockstar", "Mvir"),
    "trees": lambda lake: lake.trees("sublink").main_branch(
        lake.sel(z=0).catalog("halos", [], top=1, by="GroupMass"), ["Mass", "SubhaloPos"]
    ),
    "cutout": lambda lake: lake.sel(run="SB35_1", z=1).particles(
        "gas", ["Temperature", "GroupID"], halo=0
    ),
    "all fields": lambda lake: lake.sel(run="SB35_1", z=1).particles("stars"),
    "tracers": lambda lake: lake.sel(run="SB35_1", z=1).particles("tracers", "TracerID", halo=0),
    "function": lambda lake: lake.sel(z=1).apply(of_everything),
    "table": lambda lake: lake.sel(z=[1, 0]).apply(lambda box: box.catalog("halos", "GroupMass")),
}


def of_everything(box):
    """Return numbers from the header, the catalog, the twin and derived fields of a box."""
    numbers = [box.a, box.h, box.size, box.has("subfind"), box.has("photometry"), box.count("wind")]
    numbers.append(box.catalog("halos", "GroupMass").GroupMass.sum())
    numbers.append(box.nbody.particles("dm", "Velocities").Velocities.std())
    return np.array([*numbers, box.particles("gas", "Temperature").Temperature.mean()], float)


@pytest.mark.parametrize("over_http", [False, True])
@pytest.mark.parametrize("query", QUERIES.values(), ids=QUERIES)
@pytest.mark.slow
def test_queries(query, over_http, source, server, whole, lake_root):
    lake = cl.open_lake(
        lake_root, source=server.url if over_http else source, volume="L50n512", max_size="100kB"
    )
    assert_same(query(lake), query(whole))


def test_server_without_ranges_sends_each_file_once(server, whole, lake_root):
    server.ranges = False
    one = cl.open_lake(lake_root, source=server.url).sel(run="SB35_0", z=1)
    assert_same(one.maps("T", pixels=4), whole.sel(run="SB35_0", z=1).maps("T", pixels=4))
    server.seen.clear()
    assert_same(one.power_spectrum(mesh=8), whole.sel(run="SB35_0", z=1).power_spectrum(mesh=8))
    assert not server.seen


TRAINING_SETS = {
    "spectra": lambda lake: cl.learn.spectra_set(lake, mesh=8),
    "maps": lambda lake: cl.learn.maps_set(lake, "Mgas", pixels=8),
    "published maps": lambda lake: cl.learn.maps_set(lake, "Mtot", published=True),
    "graphs": lambda lake: cl.learn.graphs_set(lake, where="SubhaloMass > 0"),
}


@pytest.mark.parametrize("make", TRAINING_SETS.values(), ids=TRAINING_SETS)
def test_training_sets(make, source, whole, lake_root, tmp_path):
    cached = cl.open_lake(whole._selection.log.storage.location, cache=tmp_path / "cache")
    expected = make(cached.sel(z=0))
    found = make(cl.open_lake(lake_root, source=source, volume="L50n512", max_size=0).sel(z=0))
    assert found.columns.keys() == expected.columns.keys()
    for name, column in expected.columns.items():
        np.testing.assert_array_equal(found.columns[name], column)


@pytest.mark.slow
def test_cluster(server, whole, lake_root):
    with cl.cluster(workers=2):
        lake = cl.open_lake(lake_root, source=server.url, max_size="100kB")
        for name in ("suppression", "catalog", "function", "trees"):
            assert_same(QUERIES[name](lake), QUERIES[name](whole))


def test_star_formation_history_of_a_volume_outside_the_release(release_root, lake_root, tmp_path):
    box = {"particles": 8, "box_size": 10, "volume": "L10n8", "twins": False}
    cl.synthetic.write_archive(release_root, runs="CV_0", products=["subfind", "sfr"], **box)
    cl.ingest(release_root, tmp_path / "whole", progress=False)
    lakes = cl.open_lake(lake_root, source=release_root), cl.open_lake(tmp_path / "whole")
    assert_same(*(lake.apply(cl.stats.star_formation_rate_density) for lake in lakes))
