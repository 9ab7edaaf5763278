"""Sets of maps, checked against the arrays that they were ingested from."""

import shutil

import numpy as np
import pytest

import camels_lake as cl
from tests.helpers.handmade_sets import cmd_lake, random_maps, source_pixels, write_cmd

ALL_TRAIN = cl.learn.Split(fractions=(1, 0, 0))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Return a lake of published maps with some empty pixels, its labels, and the maps by field."""
    fields = {name: random_maps(12, seed=n) for n, name in enumerate(["Mtot", "Mstar", "T"])}
    fields["Mstar"][fields["Mstar"] < 1e11] = 0
    fields["T"][..., 2, 3], fields["T"][::2, :, :, 5, 5], fields["T"][1, 0, 1] = np.nan, 0, np.nan
    return *cmd_lake(tmp_path_factory.mktemp("maps"), fields), fields


@pytest.mark.parametrize("monopole", [True, False])
@pytest.mark.parametrize("quadrants", [False, True, [2]])
def test_samples_are_standardised_logarithms(published, monopole, quadrants):
    lake, theta, fields = published
    options = {"monopole": monopole, "quadrants": quadrants, "keep_slabs": [3, 1]}
    data = cl.learn.maps_set(lake, list(fields), published=True, axis=["z", "x"], **options)
    assert len(data) == 12 * 2 * 2 * (4 if quadrants is True else 1)
    assert data.periodic == (not quadrants)
    np.testing.assert_allclose(data.theta, theta[[int(run[3:]) for run in data.run]])
    samples, train = data.read(), data.side == "train"
    assert 0 < train.mean() < 1
    for channel, (name, maps) in enumerate(fields.items()):
        values = source_pixels(data, maps) + (name == "Mstar")
        logs = np.log10(np.where(values > 0, values, values[train][values[train] > 0].min()))
        logs -= 0 if monopole else logs.mean(axis=(1, 2), keepdims=True)
        expected = (logs - logs[train].mean()) / logs[train].std()
        np.testing.assert_allclose(samples[:, channel], expected, atol=2e-5)
    np.testing.assert_array_equal(data.read([7, 0, 7]), samples[[7, 0, 7]])


def test_computed_maps_stream_from_the_cache_and_outlive_it(tmp_path):
    runs = ["SB35_0", "SB35_1"]
    cl.synthetic.write_archive(tmp_path / "a", runs=runs, particles=6, products="snapshot")
    cl.ingest(tmp_path / "a", tmp_path / "lake", progress=False)
    twins = cl.open_lake(tmp_path / "lake", cache=tmp_path / "cache").nbody
    options = {"pixels": 128, "slabs": 2}
    data = cl.learn.maps_set(twins, quadrants=True, keep_slabs=[1], split=ALL_TRAIN, **options)
    logs = np.log10(source_pixels(data, twins.sel(z=0).maps("Mtot", **options).Mtot.values))
    data.save(tmp_path / "set")
    samples = [cl.learn.open_set(tmp_path / "set").read()[:, 0]]
    shutil.rmtree(tmp_path / "cache/cache/large")
    with pytest.warns(RuntimeWarning, match="left the cache"):
        samples.append(cl.learn.open_set(tmp_path / "set").read()[:, 0])
    np.testing.assert_allclose(samples, 2 * [(logs - logs.mean()) / logs.std()], atol=1e-4)
    assert not (tmp_path / "lake" / "cache").exists()
    with pytest.raises(cl.UsageError, match="cache=False"):
        cl.learn.maps_set(cl.open_lake(tmp_path / "lake", cache=False))


def test_maps_that_would_not_fit_in_the_cache_are_refused_before_any_is_computed(
    tmp_path, monkeypatch
):
    runs = ["SB35_0", "SB35_1"]
    cl.synthetic.write_archive(tmp_path / "a", runs=runs, particles=6, products="snapshot")
    cl.ingest(tmp_path / "a", lake := tmp_path / "lake", progress=False)
    options = {"pixels": 128, "slabs": 2, "kernel": "cic", "split": ALL_TRAIN}
    size = 2 * 3 * 2 * 128**2 * 4
    with pytest.raises(cl.ResourceError, match=f"2 boxes take .* but {lake} has room"):
        cl.learn.maps_set(cl.open_lake(lake, cache_size=size - 1), **options)
    assert not list(lake.glob("cache/*"))
    # A lake that cannot be written leaves the user's own, smaller cache.
    monkeypatch.setattr("camels_lake.results.caching.cache.HOME_CAP", size - 1)
    (lake / "cache").rmdir()
    (lake / "cache").touch()
    with pytest.raises(cl.ResourceError, match="camels_lake has room"):
        cl.learn.maps_set(cl.open_lake(lake), **options)
    roomy = cl.open_lake(lake, cache=tmp_path / "cache", cache_size=1.1 * size)
    assert len(cl.learn.maps_set(roomy, **options).read()) == 12  # and without a warning


def test_a_saved_set_follows_a_moved_lake_but_not_other_maps(tmp_path):
    maps = random_maps(3)
    lake, _ = cmd_lake(tmp_path, {"Mtot": maps})
    data = cl.learn.maps_set(lake, published=True, split=ALL_TRAIN)
    data.save(tmp_path / "set")
    moved = cl.open_lake(shutil.copytree(tmp_path / "lake", tmp_path / "moved"))
    write_cmd(tmp_path / "release", {"Mtot": maps[::-1]})
    cl.ingest(tmp_path / "release", tmp_path / "lake", progress=False)
    back = cl.learn.open_set(tmp_path / "set")
    with pytest.raises(cl.OutdatedError, match="maps of LH_0 are not those"):
        back.read(0)
    np.testing.assert_array_equal(back.reading_from(moved).read(), data.read())
    with pytest.raises(cl.MissingDataError, match="LH_0 snapshot 90"):
        back.reading_from(moved.sel(run="LH_1")).read(0)


def test_quadrants_of_a_larger_volume_take_the_normalisation_of_whole_maps(published, tmp_path):
    lake, _, fields = published
    maps = random_maps(2, slabs=10, side=16, seed=9)
    large, _ = cmd_lake(tmp_path, {"Mtot": maps}, set_name="SB35", volume="L50n512")
    trained = cl.learn.maps_set(lake, published=True)
    tested = trained.for_lake(large, quadrants=True)
    logs = np.log10(source_pixels(trained["train"], fields["Mtot"]))
    expected = (np.log10(source_pixels(tested, maps)) - logs.mean()) / logs.std()
    np.testing.assert_allclose(tested.read()[:, 0], expected, atol=2e-5)
    with pytest.raises(cl.UsageError, match="16 pixels across 50 Mpc/h"):
        trained.for_lake(large)
    with pytest.raises(cl.UsageError, match="monopole=True"):
        trained.for_lake(large, quadrants=True, monopole=False)


def test_unknown_seeds_negative_pixels_and_absent_slabs_are_refused(tmp_path):
    maps = random_maps(4)
    maps[2, 1, 4, 0, 0] = -0.5
    lake, _ = cmd_lake(tmp_path, {"Mtot": maps}, suite="SIMBA")
    options = {"published": True, "split": cl.learn.Split(by="name")}
    with pytest.raises(cl.MissingDataError, match="seeds of LH_0, LH_1"):
        cl.learn.maps_set(lake, published=True)
    with pytest.raises(cl.UsageError, match="negative or infinite in maps of LH_2,"):
        cl.learn.maps_set(lake, **options)
    with pytest.raises(cl.UsageError, match="from 0 to 4"):
        cl.learn.maps_set(lake, keep_slabs=[5], **options)
    assert len(cl.learn.maps_set(lake, keep_slabs=range(4), **options)) == 48
