"""Kept results, which cannot be computed again, are checked, never evicted and always readable."""

import errno
import os
import shutil
from unittest import mock

import numpy as np
import pytest
import tensorstore
import xarray as xr

import camels_lake as cl
from camels_lake.runtime.environment import cache_folder
from camels_lake.store.log import CommitLog
from camels_lake.store.storage import Folder
from camels_lake.upkeep import drop
from tests.helpers.results import bare
from tests.helpers.source_and_lake import SourceAndLake, gas_mass, image, once_before
from tests.helpers.web_server import serve_folder


def ingested_site(root):
    site = SourceAndLake(root)
    site.write()
    site.ingest(fields="mass")
    return site


@pytest.fixture
def site(tmp_path):
    return ingested_site(tmp_path)


def cached_values(lake, function=image, **options):
    """Return the values of a function with a version, which caches them or finds them stored."""
    return lake.apply(function, version=1, **options).values


FILES = {"list": "manifest.msgpack", "record": "0.msgpack", "shard": "c.0.0"}


@pytest.mark.parametrize("harm", ["changed", "deleted"])
@pytest.mark.parametrize("file", FILES)
def test_verify_and_queries_find_damage_and_gc_leaves_the_rest(site, file, harm):
    cached_values(site.open())
    cl.drop_particles(site.lake)
    assert site.verify().notes == ["1 kept results are whole."]
    [path] = site.files(f"results/**/{FILES[file]}")
    if harm == "deleted":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(cl.IngestError, match=f"CV_0 results 61: .*{path.name}.* from a backup"):
        site.verify()
    for read in (lambda: cached_values(site.open()), lambda: list(cl.kept_results(site.lake))):
        with pytest.raises(cl.DamagedLakeError, match=path.name):
            read()
    site.age(days=30)
    assert cl.gc(site.lake, grace=0).files == 0


@pytest.mark.parametrize("file", FILES)
def test_a_lost_result_is_replaced_by_ingesting_computing_and_dropping_again(site, file):
    expected = cached_values(site.open())
    cl.drop_particles(site.lake)
    next(iter(site.files(f"results/**/{FILES[file]}"))).unlink()
    site.ingest()
    np.testing.assert_array_equal(cached_values(site.open()), expected)
    if file == "list":
        with pytest.raises(cl.DamagedLakeError, match="--products results --force"):
            cl.drop_particles(site.lake)
        cl.drop_particles(site.lake, products="results", force=True)
    cl.drop_particles(site.lake)
    assert site.verify().notes == ["1 kept results are whole."]
    np.testing.assert_array_equal(cached_values(site.open()), expected)


def test_a_record_that_is_swapped_for_another_whole_one_is_noticed(site):
    cached_values(site.open(), gas_mass), cached_values(site.open(), lambda box: 2 * gas_mass(box))
    cl.drop_particles(site.lake)
    first, second = site.files("results/**/[01].msgpack")
    second.write_bytes(first.read_bytes())
    with pytest.raises(cl.IngestError, match="is not the file that was kept"):
        site.verify()


def test_what_was_evicted_before_the_drop_is_no_damage(site):
    cached_values(site.open()), cached_values(site.open(), gas_mass)
    shutil.rmtree(site.lake / "cache/large")
    assert "1 results had been evicted" in cl.drop_particles(site.lake, dry_run=True).notes[0]
    assert "1 results had been evicted" in cl.drop_particles(site.lake).notes[0]
    assert len(site.verify().done) == 1


def test_the_cache_can_be_deleted_and_no_earlier_reader_can_overwrite_a_kept_result(site):
    outdated = site.open()
    site.write(seed=1)
    site.ingest(fields="mass")
    expected = cached_values(site.open(), gas_mass)
    late = outdated.apply(gas_mass, 0.0, version=1).compute  # of the replaced particles
    with once_before(drop, "_commit_drop", late):
        cl.drop_particles(site.lake)
    assert cached_values(site.open(), gas_mass) == expected
    shutil.rmtree(site.lake / "cache")
    assert cached_values(site.open(), gas_mass) == expected
    with pytest.raises(cl.OutdatedError):
        late()


def test_a_lazy_result_from_before_the_drop_finds_its_kept_arrays(site):
    lazy, expected = site.open().apply(image, version=1), image(site.open().box())
    cl.drop_particles(site.lake)
    np.testing.assert_array_equal(lazy, expected)


def test_a_sweep_over_dropped_boxes_opens_the_log_once(tmp_path):
    box = {"particles": 4, "products": "snapshot", "twins": False}
    cl.synthetic.write_archive(tmp_path / "source", runs=["CV_0", "CV_1", "CV_2"], **box)
    cl.ingest(tmp_path / "source", tmp_path / "lake", progress=False)
    cl.drop_particles(tmp_path / "lake", force=True)
    power = cl.open_lake(tmp_path / "lake").power_spectrum(mesh=4, errors="nan")
    with (
        mock.patch.object(CommitLog, "open", wraps=CommitLog.open) as open_log,
        pytest.warns(RuntimeWarning, match="CV_[012] snapshot 90 failed"),
    ):
        assert power.compute(scheduler="sync").isnull().all()
    assert open_log.call_count == 1


def test_a_result_that_caught_the_error_for_dropped_data_is_never_served(site):
    def lenient(box):
        try:
            return gas_mass(box)
        except cl.LakeError:
            return -1.0

    mass, outdated = site.mass(), site.open()
    cl.drop_particles(site.lake, force=True)
    assert cached_values(outdated, lenient) == -1
    site.ingest()
    assert cached_values(site.open(), lenient) == mass


def test_later_drops_add_to_the_results_of_a_box_and_change_no_file(site):
    first = cached_values(site.open())
    cl.drop_particles(site.lake)
    before = {path: path.read_bytes() for path in site.files("results/**/*")}
    site.ingest()
    second = cached_values(site.open(), shift=1)
    assert [len(results) for results in cl.drop_particles(site.lake).kept.values()] == [2]
    site.age(days=30)
    cl.gc(site.lake, grace=0)
    assert {path: path.read_bytes() for path in before} == before
    np.testing.assert_array_equal(
        [cached_values(site.open(), shift=n) for n in (0, 1)], [first, second]
    )


def test_results_are_given_up_only_by_force(site):
    cached_values(site.open())
    cl.drop_particles(site.lake)
    with pytest.raises(cl.UsageError, match="only copies"):
        cl.drop_particles(site.lake, products="results")
    assert cl.drop_particles(site.lake, products="results", force=True).bytes > 400_000
    assert not site.files("results/**/*") and not list(cl.kept_results(site.lake))
    assert len(site.verify().done) == 1


def test_giving_up_the_results_of_a_box_spares_those_of_its_twin_and_whole_run(tmp_path):
    cl.synthetic.write_archive(tmp_path / "source", particles=4, products=["snapshot", "sfr"])
    cl.ingest(tmp_path / "source", lake := tmp_path / "lake", progress=False)
    opened = cl.open_lake(lake)
    opened.power_spectrum().compute(), opened.nbody.power_spectrum().compute()
    opened.apply(cl.stats.star_formation_rate_density).compute()
    cl.drop_particles(lake, products=iter(["snapshot", "sfr"]))
    assert len(cl.drop_particles(lake, z=0, products=["results"], force=True).units) == 1
    left = {(result.suite, result.snapshot) for result in cl.kept_results(lake)}
    assert left == {("IllustrisTNG", -1), ("IllustrisTNG_DM", 90)}


def test_numpy_numbers_find_results_stored_with_python_numbers(site):
    expected = site.open().power_spectrum(mesh=8).values, cached_values(site.open(), shift=2)
    maps = site.open().maps("Mgas", 4, center=(1, 2, 3), width=5).Mgas.values
    cl.drop_particles(site.lake)
    np.testing.assert_array_equal(site.open().power_spectrum(mesh=np.int64(8)), expected[0])
    np.testing.assert_array_equal(cached_values(site.open(), shift=np.int16(2)), expected[1])
    same = site.open().maps(["Mgas"], np.uint8(4), center=np.array([1.0, 2, 3]), width=5.0)
    np.testing.assert_array_equal(same.Mgas, maps)


def test_a_result_of_other_code_is_not_served_and_the_error_says_where_it_is(site):
    def scaled(factor):
        return lambda box: factor * gas_mass(box)

    expected = cached_values(site.open(), scaled(2))
    cl.drop_particles(site.lake)
    assert cached_values(site.open(), scaled(2)) == expected
    with pytest.raises(cl.MissingDataError, match=r"cannot be shown to be the same.*kept_results"):
        cached_values(site.open(), scaled(3))


def test_gc_spares_results_whose_arrays_were_moved_behind_a_link(site, tmp_path):
    cached_values(site.open())
    (site.lake / "cache/large").rename(tmp_path / "other disk")
    (site.lake / "cache/large").symlink_to(tmp_path / "other disk")
    site.age(days=30)
    assert cl.gc(site.lake).files == 0


def test_results_are_read_without_their_query(site):
    expected = {
        "image": cached_values(site.open(), shift=3),
        "gas_mass": cached_values(site.open(), gas_mass),
    }
    cl.drop_particles(site.lake)
    found = {next(iter(each)): each for each in cl.kept_results(site.lake, run="CV_0", snapshot=61)}
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name][name], values)
    labels = {"suite": "IllustrisTNG", "volume": "L25n256", "run": "CV_0", "snapshot": 61}
    recipe = "image(shift=3), version 1"
    assert bare(found["image"]).attrs == labels | {"recipe": recipe, "outdated": 0}
    site.write(seed=1)
    site.ingest(fields="mass")
    assert [each.outdated for each in cl.kept_results(site.lake)] == [1, 1]


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", ">i4", "f2", "f4", "u8"])
def test_other_libraries_read_a_large_result(site, dtype):
    values = (np.arange(3 * 301 * 307).reshape(3, 301, 307) % 97).astype(dtype)
    cached_values(site.open(), lambda box: values)
    [folder] = site.lake.glob("cache/large/*")
    np.testing.assert_array_equal(xr.open_zarr(folder)["0"], values)
    spec = {"driver": "zarr3", "kvstore": f"file://{folder}/0", "fill_missing_data_reads": False}
    np.testing.assert_array_equal(tensorstore.open(spec).result().read().result(), values)


def test_a_shared_cache_evicts_neither_another_lakes_last_copy_nor_a_users_files(site, tmp_path):
    other, cache = (
        ingested_site(tmp_path / "other"),
        {"cache": tmp_path / "work", "cache_size": 5e5},
    )
    (thesis := tmp_path / "work/cache/large/thesis.tex").parent.mkdir(parents=True)
    thesis.write_bytes(bytes(10**6))
    only = cached_values(site.open(**cache))
    cl.drop_particles(site.lake, force=True)  # by a host who knows nothing of this cache
    for shift in range(3):
        cached_values(other.open(**cache), shift=shift)
    np.testing.assert_array_equal(cached_values(site.open(**cache)), only)
    assert (thesis.exists(), len(list(thesis.parent.iterdir()))) == (True, 3)


def test_nothing_is_dropped_if_the_results_cannot_be_listed(site, tmp_path):
    cached_values(site.open(cache=tmp_path / "cache"))
    scandir = os.scandir

    def failing(path):
        if "/cache/" in str(path):
            raise OSError(errno.EIO, os.strerror(errno.EIO), path)
        return scandir(path)

    with mock.patch("os.scandir", failing), pytest.raises(cl.StorageError, match="Cannot list"):
        cl.drop_particles(site.lake, cache=tmp_path / "cache")
    assert site.shards()


@pytest.mark.parametrize("cap", [True, pytest.param(10**400, id="huge"), -1, float("nan"), "1GB"])
def test_a_cache_size_that_is_not_a_size_is_refused(site, cap):
    with pytest.raises(cl.UsageError, match="cache_size is a number of bytes"):
        site.open(cache_size=cap)


def test_the_cache_folder_is_private(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "new" / name)
    assert cache_folder().stat().st_mode & 0o777 == 0o700


def test_a_read_that_the_system_cuts_short_goes_on(tmp_path):
    (tmp_path / "file").write_bytes(b"0123456789")
    pread = os.pread
    with mock.patch("os.pread", lambda file, size, at: pread(file, min(size, 3), at)):
        assert Folder(tmp_path).read_spans("file", [(1, 8), (6, 20)]) == [b"1234567", b"6789"]


def test_a_file_system_without_hard_links_is_named(tmp_path):
    refusal = OSError(errno.EPERM, os.strerror(errno.EPERM))
    with mock.patch("os.link", side_effect=refusal), pytest.raises(cl.StorageError, match="links"):
        ingested_site(tmp_path)


def test_trees_are_not_dropped_for_an_output_that_the_run_lacks(tmp_path):
    only = {"products": ["subfind", "sublink"], "twins": False, "volume": "L10n8"}
    cl.synthetic.write_archive(tmp_path / "source", particles=8, snapshots=[80, 90], **only)
    cl.ingest(tmp_path / "source", tmp_path / "lake", progress=False)
    with pytest.raises(cl.MissingDataError):
        cl.drop_particles(tmp_path / "lake", z=7.3, products=["subfind", "sublink"])
    assert len(cl.drop_particles(tmp_path / "lake", z=0, products="sublink", force=True).units) == 1


def test_nothing_is_evicted_from_a_lake_whose_log_cannot_be_read(site, tmp_path):
    with once_before(
        drop, "_commit_drop", lambda: cached_values(site.open())
    ):  # too late to be kept
        cl.drop_particles(site.lake, force=True)
    [only_copy] = site.files("cache/large/**/c.*")
    (site.lake / "checkpoint.msgpack").unlink()
    (site.lake / "log/000000/000000000.json").write_bytes(b"x")
    other = ingested_site(tmp_path / "other").open(cache=site.lake, cache_size=500_000)
    with pytest.warns(RuntimeWarning, match="Nothing is evicted"):
        other.apply(image, version=1).compute()
    assert site.files("cache/large/**/c.*") == {only_copy}


@pytest.mark.server
def test_a_web_server_gives_the_kept_results(site):
    expected = cached_values(site.open())
    cl.drop_particles(site.lake)
    with serve_folder(site.lake) as server:
        [result] = cl.kept_results(server.url)
        served = cached_values(cl.open_lake(server.url).sel(run="CV_0", snapshot=61))
        assert cl.verify(server.url, progress=False).notes == ["1 kept results are whole."]
    np.testing.assert_array_equal([result.image, served], [expected] * 2)
