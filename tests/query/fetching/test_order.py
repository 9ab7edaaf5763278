"""A result does not depend on what its lake had fetched or ingested before."""

import shutil

import h5py
import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from tests.helpers.web_server import serve_folder, use_fake_clock
from tests.query.fetching.test_offers import go_offline, open_filling


@pytest.fixture
def early_twins(source, tmp_path, monkeypatch):
    """A web server of a copy of the source, whose twins wrote output 61 a time step earlier."""
    use_fake_clock(monkeypatch)
    root = shutil.copytree(source, tmp_path / "copy")
    for path in root.glob("*/*_DM/**/*_061*.hdf5"):
        with h5py.File(path, "r+") as file:
            header = file["Header"].attrs
            header["Time"] *= 0.998
            header["Redshift"] = 1 / header["Time"] - 1
    with serve_folder(root) as running:
        yield running


def test_a_run_does_not_get_the_redshift_of_its_twin(early_twins, whole, lake_root):
    def redshifts(*, of_twins):
        lake = open_filling(lake_root, early_twins.url).sel(z=1)
        return (lake.nbody if of_twins else lake).power_spectrum(mesh=8).compute().redshift

    expected = whole.sel(z=1).index.redshift
    np.testing.assert_array_equal(redshifts(of_twins=True), expected)
    assert open_filling(lake_root, early_twins.url).sel(z=1).index.redshift.isnull().all()
    early_twins.seen.clear()
    np.testing.assert_array_equal(redshifts(of_twins=True), expected)
    assert not early_twins.seen
    np.testing.assert_array_equal(redshifts(of_twins=False), expected)


def test_twins_have_their_own_redshifts_offline(early_twins, lake_root):
    twins = open_filling(lake_root, early_twins.url).sel(z=1).nbody
    table = twins.catalog("halos", "GroupMass").compute()
    go_offline(early_twins)
    counts = twins.apply(lambda box: box.catalog("halos", []).sizes["row"], needs="subfind")
    np.testing.assert_array_equal(np.repeat(counts.redshift.values, counts.values), table.redshift)


def test_published_spectra_do_not_round_later_redshifts(source, whole, lake_root):
    lake = open_filling(lake_root, source).sel(z=1)
    lake.apply(cl.stats.published_spectrum).compute()
    found, expected = (each.power_spectrum(mesh=8).compute() for each in (lake, whole.sel(z=1)))
    xr.testing.assert_equal(found.redshift, expected.redshift)


def test_a_function_does_not_keep_a_rounded_time(source, whole, lake_root):
    def physical_density(box):
        return box.a**-3 * float(box.particles("gas", "Density").Density.mean())

    lake = open_filling(lake_root, source).sel(z=1)
    lake.apply(cl.stats.published_spectrum).compute()
    found, expected = (each.apply(physical_density, version=1) for each in (lake, whole.sel(z=1)))
    np.testing.assert_allclose(found, expected, rtol=1e-12)


def test_trees_that_made_do_without_catalogs_are_read_again(source, whole, lake_root):
    def growth(lake):
        boxes = lake.sel(run="SB35_0", z=0)
        return boxes.apply(cl.stats.mass_growth, limits=(1e10, 1e17)).compute()

    cl.ingest(source, lake_root, run="SB35_0", products="sublink", progress=False)
    cl.ingest(source, lake_root, run="SB35_0", products="subfind", z=0, progress=False)
    expected = growth(whole)
    assert not growth(cl.open_lake(lake_root)).equals(expected)
    filling = open_filling(lake_root, source)
    xr.testing.assert_equal(growth(filling), expected)
    today = filling.sel(run="SB35_0", z=0)
    assert today.estimate(cl.stats.mass_growth, limits=(1e10, 1e17)).cached == 1
