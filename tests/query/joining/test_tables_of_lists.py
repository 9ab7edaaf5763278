"""Catalogs of a list of suites or volumes, and the trees and cutouts that start from them."""

import pickle

import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from camels_lake.query.products import catalogs
from tests.query.joining.conftest import ASTRID, LARGE, SIMBA, SMALL, TNG

LARGEST = {"top": 2, "by": "GroupMass"}


def assert_rows_equal(table, alone):
    """Assert that the rows of one suite and volume in a table are those of its own table."""
    is_own = (table.suite == alone.suite.item()) & (table.volume == alone.volume.item())
    rows = table.isel(row=is_own.values)
    rows = rows.sel({dim: alone[dim].values for dim in alone.dims if dim != "row"})
    assert rows.sizes["row"]
    for name in set(alone.variables) - {"suite", "volume"}:
        np.testing.assert_array_equal(rows[name], alone[name], name)


@pytest.mark.parametrize("cut", [{}, LARGEST])
@pytest.mark.parametrize("rows_in_memory", [0, 10**6])
def test_a_catalog_is_the_separate_ones_in_turn(opened, cut, rows_in_memory, monkeypatch, tmp_path):
    monkeypatch.setattr(catalogs, "_MOST_ROWS_IN_MEMORY", rows_in_memory)
    lake, fields = opened([SIMBA, TNG], [SMALL, LARGE]), ["GroupMass", "GroupPos", "Omega0"]
    table = lake.catalog("halos", fields, missing="nan", **cut)
    separate = [part.catalog("halos", fields, **cut) for part in lake.split()]
    assert table.sizes["row"] == sum(alone.sizes["row"] for alone in separate)
    assert len(table.GroupMass.data.dask) <= sum(len(x.GroupMass.data.dask) for x in separate)
    pickle.loads(pickle.dumps(table)).to_zarr(tmp_path / "t.zarr", consolidated=False)
    saved = xr.open_zarr(tmp_path / "t.zarr", consolidated=False).compute()
    assert saved.suite.values[[0, -1]].tolist() == [SIMBA, TNG]
    for alone in separate:
        assert_rows_equal(saved, alone.compute())


def test_fields_and_components_that_a_suite_lacks_are_nan(opened):
    lake = opened([TNG, SIMBA]).sel(z=0)
    table = lake.catalog("subhalos").compute()
    for part in lake.split():
        assert_rows_equal(table, part.catalog("subhalos").compute())
    wind = lake.catalog("halos", "WindEnergyIn1e51erg").WindEnergyIn1e51erg
    np.testing.assert_array_equal(wind.notnull(), wind.suite == TNG)
    with pytest.raises(cl.UsageError, match="GroupMas"):
        lake.catalog("halos", "GroupMas")
    with pytest.raises(cl.MissingDataError, match=f"In {SIMBA} .*WindEnergyIn1e51erg"):
        lake.catalog("halos", "GroupMass", where="WindEnergyIn1e51erg > 0")


def test_gaps_and_empty_cuts(opened):
    lake = opened([TNG, ASTRID]).sel(z=0)
    with pytest.raises(cl.MissingDataError, match=f"{ASTRID} {SMALL} lacks"):
        lake.catalog("halos")
    table = lake.catalog("halos", "GroupMass", missing="drop", **LARGEST)
    assert table.run.values.tolist() == ["LH_2"] * 4
    empty = lake.catalog("halos", "GroupMass", where="GroupMass < 0", missing="nan")
    assert empty.compute().sizes["row"] == 0


@pytest.mark.parametrize("twins", [False, True])
def test_trees_start_from_the_rows_of_each_suite(opened, twins):
    lake = opened([TNG, SIMBA]).sel(z=0)
    lake, other = (lake.nbody, lake) if twins else (lake, lake.nbody)
    halos, trees = lake.catalog("halos", **LARGEST), lake.trees("sublink")
    branches, nodes = trees.main_branch(halos), trees.subtree(halos)
    for part in lake.split():
        own, own_trees = part.catalog("halos", **LARGEST), part.trees("sublink")
        assert_rows_equal(branches, own_trees.main_branch(own).drop_vars("start"))
        assert_rows_equal(nodes, own_trees.subtree(own).drop_vars("start"))
        assert_rows_equal(trees.main_branch(own), own_trees.main_branch(own))
    with pytest.raises(cl.UsageError, match="Twins have their own"):
        other.trees("sublink").main_branch(halos)
    with pytest.raises(cl.UsageError, match=f"a catalog of {SIMBA}"):
        lake.sel(suite=TNG).trees("sublink").main_branch(halos)


def test_a_suite_without_trees_is_a_gap(opened):
    lake = opened([ASTRID, TNG]).sel(run="LH_2", z=0)
    halos, trees = lake.catalog("halos", **LARGEST), lake.trees("sublink")
    with pytest.raises(cl.MissingDataError, match=f"{ASTRID} {SMALL} LH_2"):
        trees.main_branch(halos)
    found = trees.main_branch(halos, missing="nan").Mass.notnull().any("snapshot")
    assert found.values.tolist() == [False, False, True, True]


@pytest.mark.parametrize("twins", [False, True])
def test_statistics_and_cutouts_take_the_rows_of_their_own_suite(opened, twins):
    lake = opened([TNG, SIMBA]).sel(run="LH_2", z=0)
    lake = lake.nbody if twins else lake
    halos = lake.catalog("halos", **LARGEST).isel(row=[0, 1, 3])
    options = {"field": "Masses", "species": "dm"}
    sums = lake.apply(cl.stats.aperture_sum, catalog=halos, **options).compute()
    np.testing.assert_array_equal(sums.id, halos.id)
    for part in lake.split():
        own = halos.isel(row=halos.suite.values == part.index.suite.item())
        assert_rows_equal(sums, part.apply(cl.stats.aperture_sum, catalog=own, **options))
        direct = cl.stats.aperture_sum(part.box(), catalog=halos, **options)
        np.testing.assert_array_equal(direct.id, own.id)
        members = part.particles("dm", "Masses", halo=own.isel(row=0), radius=1.0)
        assert members.equals(part.particles("dm", "Masses", halo=int(own.id[0]), radius=1.0))
    with pytest.raises(cl.UsageError, match="takes a catalog of suite"):
        lake.sel(suite=SIMBA).particles("dm", "Masses", halo=halos.isel(row=0), radius=1.0)
    for wrong, rows in ((lake, [2, 0]), (lake.sel(suite=TNG), [0, 2])):
        with pytest.raises(cl.UsageError, match="would not line up"):
            wrong.apply(cl.stats.aperture_sum, catalog=halos.isel(row=rows), **options)
