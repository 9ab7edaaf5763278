"""Stacks of tables over the runs of a set."""

import pickle

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import camels_lake as cl
from camels_lake.errors import UsageError
from tests.helpers.moving_gas import plain_stack
from tests.helpers.small_lakes import particle_reads

EDGES = [1e9, 1e17, 1e18]
TOP = {"top": 3, "by": "GroupMass"}


@pytest.fixture(scope="module")
def lake(demo_folder):
    return cl.open_lake(demo_folder / "lake", cache=False).sel(set=["CV", "SB35"], z=0)


@pytest.fixture(scope="module")
def table(lake):
    return lake.apply(cl.stats.aperture_photometry, radii=[2, 5], observed_z=0.5, **TOP).compute()


def test_each_set_is_pooled_lazily(table):
    lazy = cl.ensemble.stack(table.chunk(row=4), bins=EDGES, v_rms=250)
    assert lazy.kSZ.chunks
    stacks = pickle.loads(pickle.dumps(lazy)).compute()
    for name in ("CV", "SB35"):
        rows = table.isel(row=table["set"] == name)
        assert stacks.counts.sel(set=name).values.tolist() == [rows.sizes["row"], 0]
        for field, values in plain_stack(rows, rows.velocity.values, 250).items():
            assert_allclose(stacks[field].sel(set=name)[0], values, 1e-9)


def test_a_halo_without_values_is_left_out(table):
    rows = table.isel(row=table["set"] == "CV")
    blanked = cl.ensemble.stack(rows.where(xr.DataArray(np.arange(9) > 0, dims="row")), bins=EDGES)
    for name, values in cl.ensemble.stack(rows.isel(row=slice(1, None)), bins=EDGES).items():
        assert_allclose(blanked[name], values, 1e-12)


def test_stamps_are_stacked_by_the_columns_of_their_catalog(lake):
    halos = lake.sel(set="CV").catalog("halos", ["GroupMass", "GroupVel"], **TOP)
    view = {"catalog": halos, "width": 8, "pixels": 2, "kernel": "cic", "rotation": "random"}
    stamps = lake.sel(set="CV").apply(cl.stats.stamps, fields=["kSZ", "y"], **view)
    with particle_reads() as reads:
        stacks = cl.ensemble.stack(stamps, halos.GroupMass, bins=EDGES, velocity=halos.GroupVel)
    assert not reads
    stacks, stamps = stacks.compute(), stamps.compute()
    assert stacks.kSZ.dims == ("set", "mass", "u", "v")
    speeds = (stamps.rotation.values[:, 2] * halos.GroupVel.values).sum(axis=1)
    for field, values in plain_stack(stamps, speeds).items():
        assert_allclose(stacks[field][0, 0], values, 1e-6)
    with pytest.raises(UsageError, match=r"pass velocity=halos\.GroupVel"):
        cl.ensemble.stack(stamps, bins=EDGES)
    with pytest.raises(UsageError, match="in the same order"):
        cl.ensemble.stack(stamps.y, halos.GroupMass[::-1], bins=EDGES)


def test_suites_are_stacked_apart_and_snapshots_are_not_mixed(table):
    rows = table.isel(row=table["set"] == "CV")
    suites = np.repeat(["IllustrisTNG", "SIMBA"], [3, 6])
    stacks = cl.ensemble.stack(rows.assign_coords(suite=("row", suites)), bins=EDGES)
    assert_allclose(stacks.y.sel(suite="SIMBA", set="CV")[0], rows.y[3:].mean("row"))
    with pytest.raises(UsageError, match="several snapshots"):
        cl.ensemble.stack(rows.assign_coords(snapshot=("row", np.arange(9))), bins=EDGES)


@pytest.mark.parametrize("label", ["set", "volume"])
def test_sets_and_volumes_may_number_their_outputs_differently(table, label):
    is_cv = table["set"].values == "CV"
    labels = {"snapshot": np.where(is_cv, 60, 61), "redshift": np.where(is_cv, 1.05, 0.95)}
    if label == "volume":
        labels["volume"] = np.where(is_cv, "L25n256", "L50n512")
    rows = table.assign_coords({name: ("row", values) for name, values in labels.items()})
    stacks = cl.ensemble.stack(rows, bins=EDGES)
    for first in (0, -1):
        one = stacks.sel({name: rows[name].values[first] for name in {"set", label}})
        assert one.redshift == labels["redshift"][first]
        assert_allclose(one.y[0], table.y[is_cv == is_cv[first]].mean("row"))


def test_a_halo_that_lacks_one_field_counts_in_the_others(table):
    rows = table.isel(row=table["set"] == "CV")
    is_kept = xr.DataArray(np.arange(9) > 0, dims="row")
    without_first = cl.ensemble.stack(rows[["kSZ"]].isel(row=slice(1, None)), bins=EDGES)
    for lacking in (
        rows.assign(kSZ=rows.kSZ.where(is_kept)),
        rows.assign_coords(velocity=rows.velocity.where(is_kept)),
    ):
        stacks = cl.ensemble.stack(lacking, bins=EDGES, v_rms=without_first.v_rms[0, 0].item())
        assert stacks.counts[0, 0] == 9
        assert_allclose(stacks.y[0, 0], rows.y.mean("row"))
        for name in ("kSZ", "kSZ_error"):
            assert_allclose(stacks[name], without_first[name], 1e-12)


def test_the_measured_velocity_is_of_the_halos_that_are_stacked(table):
    rows = table.isel(row=table["set"] == "CV")
    lacking = rows.assign(kSZ=rows.kSZ.where(xr.DataArray(np.arange(9) > 0, dims="row")))
    expected = plain_stack(rows.isel(row=slice(1, None)), rows.velocity.values[1:])
    stacks = cl.ensemble.stack(lacking, bins=EDGES)
    for name in ("kSZ", "v_rms"):
        assert_allclose(stacks[name][0, 0], expected[name], 1e-9)


def test_renamed_ksz_is_not_averaged_without_its_velocities(table):
    with pytest.raises(UsageError, match="only under that name"):
        cl.ensemble.stack(table.rename(kSZ="T"), bins=EDGES)
    squares = (table.kSZ**2).drop_attrs().rename("square")
    means = cl.ensemble.stack(squares, bins=EDGES).square.sel(set="CV")[0]
    assert_allclose(means, squares[table["set"] == "CV"].mean("row"))


def test_progenitors_are_stacked_at_one_snapshot(lake):
    today = lake.sel(set="CV")
    halos = today.catalog("halos", **TOP)
    followed = today.trees("sublink").follow(
        halos, cl.stats.aperture_photometry, radii=2, snapshot=[44, 61]
    )
    with pytest.raises(UsageError, match=r"table\.sel\(snapshot=61\)"):
        cl.ensemble.stack(followed, bins=EDGES)
    then = followed.sel(snapshot=[61]).compute()
    stacks, rows = cl.ensemble.stack(then, bins=EDGES), then.squeeze("snapshot")
    assert stacks.redshift == np.median(rows.redshift) > 0.9
    for field, values in plain_stack(rows, rows.velocity.values).items():
        assert_allclose(stacks[field][0, 0], values, 1e-9)
