"""Opening and selecting lists of suites and volumes, and their index."""

import pickle

import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from tests.helpers.index_only_lakes import write_index
from tests.query.joining.conftest import ASTRID, LARGE, SIMBA, SMALL, TNG, assert_part_equals


def test_the_index_has_the_union_of_runs_and_each_suites_own_parameters(opened):
    index = opened([SIMBA, TNG, ASTRID]).index
    assert index.present.dims == ("suite", "run", "snapshot")
    assert index.suite.values.tolist() == [SIMBA, TNG, ASTRID]
    assert index.run.values.tolist() == ["LH_1", "LH_2", "LH_3", "LH_10"]
    assert (index.set.dims, index.seed.dims) == (("run",), ("suite", "run"))
    assert (index.volume.ndim, index.volume.item()) == (0, SMALL)
    for suite in (SIMBA, TNG, ASTRID):
        assert_part_equals(index, opened(suite).index)
    absent = index.sel(suite=ASTRID, run="LH_1")
    assert absent.present.dtype == bool and not absent.present.any()
    assert not absent.n_dm.any() and np.isnan(absent.Omega0)
    assert index.WindEnergyIn1e51erg.notnull().any("run").values.tolist() == [False, True, False]


def test_attributes_are_true_of_every_suite(opened):
    index = opened([TNG, ASTRID]).nbody.index
    assert "suite" not in index.attrs and "suite" not in index.Omega0.attrs
    assert (index.attrs["suites"], index.attrs["volume"]) == (f"{TNG}_DM, {ASTRID}_DM", SMALL)
    assert index.attrs["runs"] == f"{TNG}: LH: 3 of 1,000; {ASTRID}: LH: 2 of 1,000"
    meanings = {suite: opened(suite).index.A_AGN2.description for suite in (TNG, ASTRID)}
    assert index.A_AGN2.description == "; ".join(map(": ".join, meanings.items()))


def test_scalars_drop_dimensions_and_lists_keep_them(opened):
    lake = opened([TNG, SIMBA], [SMALL, LARGE])
    assert lake.index.Omega0.dims == ("suite", "volume", "run")
    assert lake.sel(volume=SMALL, run="LH_2", z=0).index.Omega0.dims == ("suite",)
    assert lake.sel(suite=[SIMBA], volume=SMALL).index.sizes["suite"] == 1
    one = lake.sel(suite=SIMBA, volume=SMALL).index
    xr.testing.assert_identical(one, opened(SIMBA).index)
    assert (one.suite.item(), one.attrs["suite"]) == (SIMBA, SIMBA)
    assert opened(slice(None)).index.suite.values.tolist() == [ASTRID, TNG, SIMBA]
    assert [len(part.runs) for part in lake.split()] == [3, 1, 3]
    assert f"{SIMBA} {LARGE} has none of these boxes" in repr(lake)
    assert repr(lake).count("Lake ") == lake._repr_html_().count("<table>") == 3


def test_runs_keep_the_order_of_a_list_whichever_suite_has_them(opened):
    lake = opened([TNG, ASTRID]).sel(run=["LH_3", "LH_10", "LH_2", "LH_3"])
    assert lake.index.run.values.tolist() == ["LH_3", "LH_10", "LH_2", "LH_3"]
    assert lake.index.Omega0.notnull().values.tolist() == [[0, 1, 1, 0], [1, 0, 1, 1]]
    assert opened([TNG, ASTRID]).sel(run=slice("LH_2", None)).runs == ["LH_2", "LH_3", "LH_10"]
    assert opened([TNG, ASTRID]).thin(runs=2).runs == ["LH_1", "LH_2"]
    copy = pickle.loads(pickle.dumps(lake))
    xr.testing.assert_identical(copy.index, lake.index)
    assert copy.cache_identity() == lake.cache_identity() != lake.sel(suite=TNG).cache_identity()


def test_each_volume_picks_its_own_output_for_a_redshift(opened):
    lake = opened(TNG, [SMALL, LARGE])
    assert lake.sel(z=0).index.snapshot.item() == 90
    index = lake.sel(z=1).index
    assert (index.snapshot.dims, index.snapshot.values.tolist()) == (("volume",), [60, 61])
    np.testing.assert_allclose(index.redshift.max("run"), [1.05, 1.0], atol=0.01)
    assert lake.sel(z=[0, 1]).index.snapshot.values.tolist() == [90, 60, 61]


def test_having_keeps_what_any_suite_has(opened):
    lake = opened([TNG, ASTRID])
    assert lake.has("sublink") and not lake.sel(suite=ASTRID).has("sublink")
    index = lake.having("sublink").index
    assert index.run.values.tolist() == ["LH_1", "LH_2", "LH_10"]
    assert index.has_sublink.sel(run="LH_2").values.tolist() == [True, False]
    assert lake.thin(snapshots=1).index.snapshot.values.tolist() == [90]


def test_vary_puts_the_runs_of_all_suites_in_order(tmp_path):
    for suite, runs in {TNG: ["1P_p1_0", "1P_p2_2"], SIMBA: ["1P_p1_0", "1P_p2_n2"]}.items():
        options = {"particles": 4, "products": ["subfind"], "twins": False, "volume": SMALL}
        cl.synthetic.write_archive(tmp_path / "s", suite=suite, runs=[*runs, "1P_p1_2"], **options)
    cl.ingest(tmp_path / "s", tmp_path / "lake", progress=False)
    varied = cl.open_lake(tmp_path / "lake", suite=[TNG, SIMBA]).vary("sigma8").index
    assert varied.run.values.tolist() == ["1P_p2_n2", "1P_p1_0", "1P_p2_2"]
    np.testing.assert_allclose(varied.sigma8, [[np.nan, 0.8, 1.0], [0.6, 0.8, np.nan]])


@pytest.mark.parametrize(
    ("suite", "volume", "message"),
    [
        ([TNG, "Simba"], SMALL, "no such suite and volume for suite='Simba'"),
        ([TNG, SIMBA], LARGE, "no such suite and volume for suite='SIMBA'"),
        ([TNG, SIMBA], None, "several suites or volumes"),
        ([TNG, TNG], SMALL, "twice"),
        ([], SMALL, "takes a name, a list or a slice"),
    ],
)
def test_names_that_cannot_be_opened_are_refused(opened, suite, volume, message):
    with pytest.raises(cl.UsageError, match=message):
        opened(suite, volume)


def test_choices_that_a_list_cannot_honour_are_refused(opened):
    lake = opened([TNG, SIMBA], [SMALL, LARGE])
    with pytest.raises(cl.MissingDataError, match="Suite Astrid"):
        lake.sel(suite=ASTRID)
    with pytest.raises(cl.MissingDataError, match=f"no runs of {SIMBA} in {LARGE}"):
        lake.sel(suite=SIMBA, volume=LARGE)
    with pytest.raises(cl.MissingDataError, match="LH_3"):
        lake.sel(run=["LH_1", "LH_3"])
    with pytest.raises(cl.UsageError, match=f"In {SIMBA} {SMALL}: "):
        lake.sel(WindEnergyIn1e51erg=slice(0, 100))
    with pytest.raises(cl.UsageError, match=r"sel\(suite=\.\.\., volume=\.\.\.\)"):
        lake.sel(run="LH_1", z=0).box()


def test_the_xarray_backend_takes_a_list(tmp_path):
    write_index(tmp_path, TNG, SMALL, {"CV_0": {90: {}}})
    index = xr.open_dataset(tmp_path, engine="camels_lake", suite=[TNG])
    assert dict(index.sizes) == {"suite": 1, "run": 1, "snapshot": 1}
