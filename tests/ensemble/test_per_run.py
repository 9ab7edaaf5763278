"""From rows back to runs: `per_run`, and the parameters that a table can carry."""

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from camels_lake.ensemble import per_run, row_groups
from camels_lake.query.products import catalogs
from tests.helpers.two_suites import OUTPUTS, RUNS, SIMBA, SUITES, TNG, masses_of, row_of

REFERENCES = {
    "count": len,
    "sum": np.sum,
    "mean": np.mean,
    "median": np.median,
    "min": np.min,
    "max": np.max,
    "std": np.std,
}


def expected(how, suite, run, snapshot, least=0):
    """Return the reduction of one box's masses above `least`, from the arrays that were written."""
    if run not in RUNS[suite]:
        return np.nan
    masses = masses_of(suite, run, snapshot)
    masses = masses[masses > least]
    return REFERENCES[how](masses) if masses.size or how in ("count", "sum") else np.nan


def of_tng(how, least=0, runs=RUNS[TNG]):
    return [expected(how, TNG, run, 60, least) for run in runs]


@pytest.fixture(scope="module")
def both(two_suites_path):
    return cl.open_lake(two_suites_path, suite=SUITES, cache=False)


@pytest.fixture(scope="module")
def tng(two_suites_path):
    return cl.open_lake(two_suites_path, suite=TNG, cache=False).sel(snapshot=60)


@pytest.fixture(scope="module")
def table(tng):
    return tng.catalog("halos", ["GroupMass", "GroupPos"]).compute()


@pytest.mark.parametrize("is_long", [False, True])
def test_each_box_of_each_suite_is_reduced_by_itself(both, monkeypatch, is_long):
    if is_long:  # The labels are lazy, and boxes straddle chunks and blocks.
        monkeypatch.setattr(catalogs, "_MOST_ROWS_IN_MEMORY", 0)
        monkeypatch.setattr(catalogs, "BLOCK_ROWS", 37)
        monkeypatch.setattr(row_groups, "_BLOCK_VALUES", 50)
    masses, index = both.catalog("halos", "GroupMass", missing="nan").GroupMass, both.index
    for how in REFERENCES:
        result = per_run(masses, how)
        assert dask.is_dask_collection(result)
        assert result.dims == ("suite", "run", "snapshot")
        runs = index.run.values.tolist()
        values = [[[expected(how, s, r, n) for n in OUTPUTS] for r in runs] for s in SUITES]
        assert_allclose(result, values, 1e-6)
    xr.testing.assert_equal(result.coords.to_dataset(), index.coords.to_dataset())


def test_order_parameters_and_units_are_the_selection_s(tng):
    runs = ["LH_10", "LH_2", "CV_1", "LH_1"]
    table = tng.sel(run=runs).catalog("halos", ["GroupMass", "GroupPos", "Omega0"])
    counts, sums = per_run(table), per_run(table, "sum")
    assert counts.run.values.tolist() == runs
    assert counts.GroupMass.values.tolist() == of_tng("count", runs=runs)
    assert counts.GroupMass.dtype == np.int64
    assert_allclose(sums.Omega0, [row_of(TNG, run)["Omega0"] for run in runs])
    assert (counts.GroupMass.units, sums.GroupMass.units) == ("1", "Msun/h")
    assert sums.GroupPos.dims == ("run", "xyz")
    assert per_run(tng.sel(run="LH_2").catalog("halos", "GroupMass").GroupMass).item() == 0


def test_the_result_can_be_summarised_and_drawn(both):
    counts = per_run(both.sel(set="CV").catalog("halos", "GroupMass", missing="nan").GroupMass)
    summary = cl.ensemble.bands(counts)
    assert summary.sel(set="CV", band="median", snapshot=60).values.tolist() == [9, 9.5]
    ax = cl.plot.bands(summary, ax=cl.plot.new_figure().axes[0])
    assert ax.get_ylabel().startswith("number of") and "combined" not in ax.get_ylabel()


@pytest.mark.parametrize("how", REFERENCES)
def test_rows_may_be_filtered_masked_or_sorted(table, how):
    masses, is_heavy = table.GroupMass, table.GroupMass > 2e13
    by_mass = masses.sortby(masses)
    for chosen in (
        masses[is_heavy],
        masses.where(is_heavy),
        table.where(is_heavy, drop=True).GroupMass,
        by_mass[by_mass > 2e13].chunk(row=4),
    ):
        assert_allclose(per_run(chosen, how), of_tng(how, 2e13), 1e-6)
    assert_array_equal(per_run(masses[:0], how), of_tng(how, np.inf))


def test_a_table_remembers_its_selection_in_files(table, tmp_path):
    table.to_netcdf(tmp_path / "t.nc")
    table.to_zarr(tmp_path / "t.zarr", consolidated=False)
    cl.to_parquet(table, tmp_path / "t.parquet")
    for loaded in (
        xr.load_dataset(tmp_path / "t.nc"),
        xr.open_zarr(tmp_path / "t.zarr", consolidated=False),
        pd.read_parquet(tmp_path / "t.parquet").query("GroupMass > 0"),
    ):
        result = per_run(loaded, "mean").GroupMass
        assert_allclose(result, of_tng("mean"), 1e-6)
        assert (result.units, result.seed.values[-1]) == ("Msun/h", row_of(TNG, "LH_10")["seed"])


def test_a_function_gets_each_box_s_rows(table, both):
    assert_allclose(per_run(table.GroupMass.chunk(row=7), np.median), of_tng("median"), 1e-6)
    first = per_run(table, lambda halos: halos.GroupPos.isel(row=0))
    assert first.dims == ("run", "xyz") and "id" not in first.coords
    assert_array_equal(first.sel(run="CV_0"), table.GroupPos[0])
    assert first.sel(run="LH_2").isnull().all()
    assert per_run(table.isel(row=[]), len).isnull().all()
    masses = both.catalog("halos", "GroupMass", missing="nan").GroupMass
    assert_allclose(per_run(masses, np.max), per_run(masses, "max"))


def test_by_adds_a_dimension(tng):
    subhalos = tng.catalog("subhalos", ["SubhaloMass", "is_central"])
    counts = per_run(subhalos, by="is_central").SubhaloMass
    assert counts.dims == ("run", "is_central")
    for run in RUNS[TNG]:
        flags = subhalos.is_central.values[subhalos.run.values == run]
        assert counts.sel(run=run).values.tolist() == [(~flags).sum(), flags.sum()]


def heavy_halos(box):
    if box.run == "CV_1":
        raise ValueError("a bad box")
    return pd.DataFrame({"mass": box.catalog("halos", "GroupMass").GroupMass.values})


def test_a_gap_or_a_failed_box_is_not_an_empty_one(tng):
    with pytest.warns(RuntimeWarning, match="CV_1"):
        table = tng.apply(heavy_halos, errors="nan", parameters=True)
    assert_array_equal(per_run(table.mass), [8, np.nan, 10, 11, 0, 13])
    assert_allclose(table.Omega0, [row_of(TNG, run)["Omega0"] for run in table.run.values])


def test_boxes_without_a_catalog_are_nan(demo_folder):
    lake = cl.open_lake(demo_folder / "lake").sel(run=["CV_0", "SB35_0"], z=[0, 1])
    counts = per_run(lake.catalog("halos", "GroupMass", missing="nan").GroupMass)
    assert_array_equal(counts, lake.index.n_halos.where(lake.index.has_subfind))


@pytest.mark.parametrize("is_long", [False, True])
def test_a_catalog_can_carry_all_parameters(both, monkeypatch, is_long):
    if is_long:
        monkeypatch.setattr(catalogs, "_MOST_ROWS_IN_MEMORY", 0)
    table = both.catalog("halos", "GroupMass", missing="nan", parameters=True).compute()
    assert set(both.index.coords) <= set(table.coords)
    rows = [row_of(*names) for names in zip(table.suite.values, table.run.values, strict=True)]
    for name in ("Omega0", "sigma8", "seed"):
        assert_allclose(table[name], [row[name] for row in rows])
    assert "Omega0" not in both.catalog("halos", "GroupMass", missing="nan").coords


def test_the_rows_of_trees_belong_to_the_box_of_their_start(demo_folder):
    lake = cl.open_lake(demo_folder / "lake").sel(run=["CV_2", "CV_1", "SB35_0", "CV_0"], z=0)
    halos = lake.catalog("halos", "GroupMass", top=2, by="GroupMass")
    halos, trees = halos.isel(row=halos.run != "CV_1"), lake.trees("sublink")
    history = trees.main_branch(halos, "SubhaloMass", missing="drop")
    greatest = per_run(history.SubhaloMass, "max")
    assert greatest.dims == ("run", "snapshot") and greatest.start_snapshot == 90
    assert_array_equal(greatest.sel(run="CV_0"), history.SubhaloMass[-2:].max("row"))
    assert_array_equal(greatest.redshift.sel(run="CV_0"), history.redshift[-1])
    nodes = trees.subtree(halos, "SubhaloMass", missing="nan")
    in_cv = [(nodes.run == run).sum() for run in ("CV_2", "CV_0")]
    assert_array_equal(per_run(nodes.SubhaloMass), [in_cv[0], 0, np.nan, in_cv[1]])
    at_outputs = per_run(nodes.SubhaloMass, by="snapshot").sel(run="CV_2")
    numbers, counts = np.unique(nodes.snapshot[nodes.run == "CV_2"], return_counts=True)
    assert_array_equal(at_outputs.sel(snapshot=numbers), counts)
    of_id = lake.sel(run="CV_0").trees("sublink").subtree(0, "SubhaloMass")
    assert per_run(of_id.SubhaloMass) == of_id.sizes["row"]


def test_a_table_without_its_selection_needs_the_lake(both, tng, table):
    frame = pd.DataFrame({"run": table.run.values, "mass": table.GroupMass.values})
    with pytest.raises(cl.UsageError, match="lake="):
        per_run(frame)
    assert per_run(frame, lake=tng).mass.values.tolist() == of_tng("count")
    with pytest.raises(cl.UsageError, match="Keep its suite"):
        per_run(frame, lake=both)
    today = both.sel(snapshot=60)
    tables = [part.catalog("halos", "GroupMass").GroupMass for part in today.split()]
    by_hand = xr.concat(tables, "row", coords="different", compat="equals")
    with pytest.raises(cl.UsageError, match=SIMBA):
        per_run(by_hand)
    assert_array_equal(per_run(by_hand, lake=today), today.index.n_halos.where(today.index.present))


def test_what_cannot_be_reduced_is_refused(tng, table):
    for arguments, options, message in [
        ((table, "avg"), {}, "reduction"),
        ((tng.index,), {}, "table over `row`"),
        ((table.drop_vars("run"),), {}, "no `run`"),
        ((table.run, "sum"), {}, "numbers are expected"),
        ((table,), {"by": "GroupMass"}, "whole numbers"),
        ((table, lambda rows: rows), {}, "must reduce"),
        ((table.GroupMass, lambda rows: rows.values), {}, "cannot be stacked"),
        ((tng.sel(run=["CV_0", "CV_0"]).catalog("halos", "GroupMass"),), {}, "each run once"),
    ]:
        with pytest.raises(cl.UsageError, match=message):
            per_run(*arguments, **options)
