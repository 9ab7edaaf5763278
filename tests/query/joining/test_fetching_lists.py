"""A list of suites in a lake that fills itself from a source."""

import shutil

import pytest
import xarray as xr

import camels_lake as cl
from tests.helpers.dask_clients import local_client
from tests.helpers.web_server import serve_folder, use_fake_clock
from tests.query.joining.conftest import ASTRID, SIMBA, SMALL, TNG
from tests.query.joining.test_sweeps_of_lists import SWEEPS, few_rows

QUERIES = {
    "spectrum": lambda lake: lake.power_spectrum("dm", mesh=8),
    "maps": SWEEPS["maps"],
    "catalog": lambda lake: lake.catalog("halos", "GroupMass"),
}


@pytest.mark.slow
@pytest.mark.parametrize("query", QUERIES.values(), ids=QUERIES)
def test_max_fetch_counts_the_whole_query(site, opened, query, lake_root, monkeypatch):
    def today(**options):
        names = {"suite": [TNG, SIMBA], "volume": SMALL, "cache": False}
        return cl.open_lake(lake_root, source=site / "source", **names, **options).sel(z=0)

    with pytest.raises(cl.ResourceError, match="would fetch"):
        query(today(max_fetch=1)).compute()
    checked, source_type = [], type(today()._selections[0].source)
    check = source_type.check_cost

    def record(source, cost, subject):
        checked.append((cost.bytes, subject))
        check(source, cost, subject)

    monkeypatch.setattr(source_type, "check_cost", record)
    result = query(today()).compute()
    expected = query(opened([TNG, SIMBA]).sel(z=0)).compute()
    labels = [name for name in result.coords if name not in (*result.dims, "suite", "redshift")]
    xr.testing.assert_equal(result.drop_vars(labels), expected.drop_vars(labels))
    total, subject = max(checked)
    assert subject.endswith(("of 6 boxes", "of 5 boxes"))  # One box may have been an example.
    shutil.rmtree(lake_root)
    with pytest.raises(cl.ResourceError, match=subject):
        query(today(max_fetch=0.9 * total)).compute()


@pytest.mark.slow
@pytest.mark.server
def test_a_server_may_have_a_product_for_only_some_suites(site, opened, lake_root, monkeypatch):
    use_fake_clock(monkeypatch)
    with serve_folder(site / "source") as server:
        lake = cl.open_lake(lake_root, source=server.url, suite=[ASTRID, TNG], volume=SMALL)
        results = []
        for each in (lake, opened([ASTRID, TNG])):
            today = each.sel(run="LH_2", z=0)
            halos = today.catalog("halos", "GroupMass", top=1, by="GroupMass")
            results.append(today.trees("sublink").main_branch(halos, missing="nan").Mass)
    assert results[0].variable.equals(results[1].variable) and results[0].notnull().any()


@pytest.mark.slow
@pytest.mark.server
def test_a_cluster_fetches_for_suites_that_differ(site, opened, lake_root):
    lake = cl.open_lake(lake_root, source=site / "source", suite=[ASTRID, TNG], volume=SMALL)
    stored = opened([ASTRID, TNG])
    queries = [
        lambda lake: lake.apply(few_rows, missing="nan").mass,
        lambda lake: lake.apply(cl.stats.halo_mass_function, missing="nan"),
        lambda lake: lake.power_spectrum("dm", mesh=8, missing="nan"),
        lambda lake: lake.nbody.power_spectrum("dm", mesh=8, missing="nan"),  # Astrid has no twins.
    ]
    with local_client():
        for query in queries:
            result, expected = (query(each.sel(z=[0, 1])).compute() for each in (lake, stored))
            assert result.variable.equals(expected.variable) and result.notnull().any()
