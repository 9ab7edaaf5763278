"""Cached results are served when they are current, and never otherwise."""

import shutil
import threading
import time
import types
from unittest import mock

import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from camels_lake.box.tracing import dependencies_of, with_empty_trace
from camels_lake.results.caching.cache import Cache
from camels_lake.results.caching.eviction import CacheLocation
from camels_lake.results.caching.layout import large_folders
from camels_lake.results.entries import ResultKey
from camels_lake.results.result import Result, StoredArray
from camels_lake.store.log import CommitLog
from camels_lake.store.storage import Folder
from tests.helpers.call_log import CallLog
from tests.helpers.handmade_snapshots import (
    A,
    random_particles,
    run_folder,
    write_parameter_table,
    write_snapshot,
)
from tests.helpers.small_lakes import particle_reads

CALLS = CallLog()
SETTINGS = types.SimpleNamespace(factor=1)
NOISE = np.random.default_rng(0).integers(0, 2**63, (250, 200))  # 400 kB, compressed or not


class SourceAndLake:
    """A source folder with one box, and the lake that it is ingested into."""

    def __init__(self, root):
        self.source, self.lake, self.home = root / "source", root / "lake", root / "home"
        self.data = random_particles(gas=10, dm=40)
        self.write()
        self.ingest(fields="mass")

    def write(self, suite="IllustrisTNG", **header):
        write_snapshot(run_folder(self.source, suite=suite), self.data, header=header)

    def ingest(self, **options):
        cl.ingest(self.source, self.lake, progress=False, **options)

    def open(self, **options):
        return cl.open_lake(self.lake, **options).sel(run="CV_0", snapshot=61)

    def value(self, function, version=1, *, cache=True, **options):
        """Reopen the lake, and return the computed value of a function for its box."""
        return self.open(cache=cache).apply(function, version=version, **options).values


@pytest.fixture
def site(tmp_path, monkeypatch):
    made = SourceAndLake(tmp_path)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: made.home)
    CALLS.take()
    return made


def gas_mass(box, times=1):
    CALLS.append(box.run)
    return times * float(box.particles("gas", "Masses", units="code").Masses.sum())


def image(box, shift=0):
    """Return an array that is large enough to be cached as Zarr."""
    CALLS.append(box.run)
    return NOISE - shift


def cached_records(folder):
    return list(folder.glob("cache/*/*.msgpack"))


def test_a_result_is_computed_once_for_each_version_and_options(site):
    first = site.value(gas_mass)
    assert (site.value(gas_mass), site.value(gas_mass, times=1), len(CALLS.all())) == (
        first,
        first,
        1,
    )
    assert (site.value(gas_mass, times=2), len(CALLS.all())) == (2 * first, 2)
    assert (site.value(gas_mass, version=2), len(CALLS.all())) == (first, 3)


def test_a_function_without_a_version_is_never_cached(site):
    assert site.value(gas_mass, None) == site.value(gas_mass, None)
    assert (len(CALLS.all()), cached_records(site.lake)) == (2, [])


def test_a_hit_is_identical_to_the_miss(site):
    def rich(box):
        CALLS.append(box.run)
        variables = {"n": ("bin", np.array([1, 2], "u2"), {"units": "1"}), "ok": True, "tag": "é"}
        return xr.Dataset(variables, {"bin": ["low", "high"]}, {"note": "kept"})

    miss, hit = (site.open().apply(rich, version=1).compute() for _ in range(2))
    xr.testing.assert_identical(hit, miss)
    assert (hit.dtypes, len(CALLS.all())) == (miss.dtypes, 1)


def test_functions_that_share_a_name_and_version_are_kept_apart(site):
    def scaled(factor):
        return lambda box: factor * box.a

    functions = [lambda box: 1.0, lambda box: 2.0, scaled(6), scaled(8)]
    assert [site.value(function) for function in functions] == [1, 2, 3, 4]


def test_a_setting_changed_before_a_lazy_result_runs_does_not_poison_the_cache(site, monkeypatch):
    def scaled(box):
        return SETTINGS.factor * box.a

    lazy = site.open().apply(scaled, 0.0, version=1)
    with monkeypatch.context() as patch:
        patch.setattr(SETTINGS, "factor", 10)
        assert lazy.compute() == A
        assert site.value(scaled) == 10 * A
    assert site.value(scaled) == A


def test_an_option_that_cannot_be_copied_is_named_and_nothing_is_cached(site):
    def locked(box, lock):
        return float(lock.locked())

    with (lock := threading.Lock()), pytest.warns(RuntimeWarning, match="the option lock cannot"):
        assert site.value(locked, lock=lock) == 1
    assert not cached_records(site.lake)


def test_a_corrected_column_is_never_served_stale(site):
    before = site.value(gas_mass)
    site.data["PartType0"]["Masses"] *= 2
    site.write()
    site.ingest()
    assert site.value(gas_mass) == 2 * before


def test_a_corrected_header_is_never_served_stale(site):
    def dm_mass(box):
        return float(box.particles("dm", "Masses", units="code").Masses[0])

    assert site.value(dm_mass) != 0.5
    site.write(MassTable=np.array([0, 0.5, 0, 0, 0, 0]))
    site.ingest()
    assert site.value(dm_mass) == 0.5


def test_a_corrected_table_recomputes_only_what_read_the_parameters(site):
    for sigma8 in (0.8, 0.9):
        write_parameter_table(site.source, {"CV_0": {"Omega0": 0.3, "sigma8": sigma8, "seed": 1}})
        site.ingest()
        assert site.value(lambda box: box.parameters["sigma8"]) == sigma8
        assert site.open().apply(gas_mass, version=1).sigma8 == sigma8
    assert len(CALLS.all()) == 1


def test_adding_fields_or_correcting_unread_ones_invalidates_nothing(site):
    before = site.value(gas_mass)
    site.ingest()
    assert site.value(gas_mass) == before
    site.data["PartType0"]["Density"] *= 2
    site.write()
    site.ingest()
    assert (site.value(gas_mass), len(CALLS.all())) == (before, 1)


def test_a_result_that_read_all_fields_or_missed_one_sees_them_arrive(site):
    def has_density(box):
        try:
            return "Density" in box.particles("gas", "Density")
        except cl.MissingDataError:
            return False

    functions = [has_density, lambda box: "Density" in box.particles("gas")]
    assert [site.value(function) for function in functions] == [False, False]
    site.ingest()
    assert [site.value(function) for function in functions] == [True, True]


def test_a_result_follows_the_twin_that_it_read_or_missed(site):
    def twin_position(box):
        try:
            return float(box.nbody.particles("dm", "Coordinates").Coordinates.max())
        except cl.MissingDataError:
            return -1.0

    assert site.value(twin_position) == -1
    site.value(gas_mass)
    for position in (1000, 2000):
        site.data = {"PartType1": {"Coordinates": np.full((40, 3), float(position))}}
        site.write("IllustrisTNG_DM")
        site.ingest()
        assert site.value(twin_position) == position / 1000
    site.value(gas_mass)
    assert len(CALLS.all()) == 1


def test_a_result_inherits_the_inputs_of_a_cached_step(site):
    def radius(box, tag):
        return float(box.radii("dm").sum())

    def expected():
        return radius(site.open(cache=False).box(), "")

    before = site.value(radius, tag="makes the step")
    with particle_reads() as reads:
        assert site.value(radius, tag="finds it") == before
    assert not reads
    site.data["PartType1"]["Coordinates"] /= 2
    site.write()
    site.ingest()
    assert site.value(radius, tag="finds it") == expected() != before


def test_a_cached_result_is_served_without_reading_particles(site):
    before = site.value(gas_mass)
    for shard in list(site.lake.glob("data/**/c.0*")):
        shard.unlink()
    assert site.value(gas_mass) == before
    with pytest.raises(cl.DamagedLakeError):
        site.value(gas_mass, version=2)


@pytest.mark.parametrize("function", [gas_mass, image])
def test_a_read_only_lake_falls_back_to_the_home_cache(site, function):
    (site.lake / "cache").touch()  # refuses writes even from root, unlike a file mode
    np.testing.assert_array_equal(site.value(function), site.value(function))
    assert (len(CALLS.all()), len(cached_records(site.home))) == (1, 1)


def test_a_named_cache_takes_new_results_and_those_in_the_lake_are_still_read(site, tmp_path):
    site.value(gas_mass)
    for times in (1, 2, 2):
        site.value(gas_mass, cache=tmp_path / "mine", times=times)
    assert (
        len(CALLS.all()),
        len(cached_records(site.lake)),
        len(cached_records(tmp_path / "mine")),
    ) == (2, 1, 1)


def test_no_cache_reads_and_writes_nothing(site):
    site.value(gas_mass)
    before = {path: path.stat().st_mtime_ns for path in site.lake.parent.rglob("*")}
    site.value(gas_mass, cache=False)
    site.value(image, cache=False)
    assert len(CALLS.all()) == 3
    assert {path: path.stat().st_mtime_ns for path in site.lake.parent.rglob("*")} == before


@pytest.mark.parametrize("pattern", ["cache/*/*.msgpack", "cache/large/**/c.0.0"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:50], lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:]]
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(site, pattern, damage):
    site.value(image)
    [path] = site.lake.glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    for _ in range(2):
        np.testing.assert_array_equal(site.value(image), NOISE)
    assert len(CALLS.all()) == 2


def test_damage_is_a_miss_for_a_result_with_large_labels_too(site):
    def spectrum(box):
        return xr.DataArray(NOISE.ravel(), {"k": np.arange(NOISE.size)})

    site.value(spectrum)
    for path in site.lake.glob("cache/large/**/c.0"):
        path.write_bytes(b"")
    np.testing.assert_array_equal(site.value(spectrum), NOISE.ravel())


def test_a_large_result_is_plain_zarr(site):
    site.value(image)
    [folder] = site.lake.glob("cache/large/*")
    np.testing.assert_array_equal(xr.open_zarr(folder, consolidated=False)["0"], NOISE)


def test_a_lazy_result_is_recomputed_after_eviction(site):
    lake = site.open(cache_size=500_000)
    live = lake.apply(image, version=1)
    lake.apply(image, version=1, shift=1).compute()
    assert len(list(site.lake.glob("cache/large/*"))) == 1
    np.testing.assert_array_equal(live, NOISE)
    shutil.rmtree(site.lake / "cache")
    np.testing.assert_array_equal(live, NOISE)


def test_a_result_larger_than_the_cap_is_returned_with_a_warning(site):
    with pytest.warns(RuntimeWarning, match="image are not cached.* capped at 1.0 kB"):
        np.testing.assert_array_equal(site.open(cache_size=1000).apply(image, version=1), NOISE)
    assert not cached_records(site.lake)


def test_a_named_cache_that_cannot_be_written_is_named(site, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(RuntimeWarning, match="file/mine cannot be written: Not a directory"):
        assert site.value(gas_mass, cache=tmp_path / "file/mine") > 0


@pytest.mark.parametrize(
    "values",
    [np.arange(1_100_000) * 1j, np.arange(50_000).astype("c8"), np.arange(30_000).astype(str)],
    ids=lambda values: str(values.dtype),
)
def test_large_results_of_any_type_are_cached_and_count_against_the_cap(site, values):
    def large(box):
        CALLS.append()
        return values

    for _ in range(2):
        np.testing.assert_array_equal(site.value(large), values)
    [folder] = large_folders(Folder(site.lake))
    assert len(CALLS.all()) == 1 and folder.size > values.nbytes


def test_eviction_takes_steps_and_then_the_least_recently_used(site, tmp_path):
    storage, box = Folder(tmp_path / "small"), with_empty_trace(site.open().box())
    cache = Cache("id", (storage,), (CacheLocation(storage, 1_300_000),), stores_steps=True)
    keys = {
        name: ResultKey(name, "1", "", "") for name in ("old", "unused", "new", "newer", "step")
    }

    def store(name):
        time.sleep(0.02)  # longer than a tick of the clock that dates files
        if name == "step":
            return cache.store_step(box, keys[name].digest, NOISE, dependencies_of(box))
        return cache.store(box, keys[name], Result.of(NOISE, "noise"), dependencies_of(box))

    def cached_names():
        digests = {folder.digest for folder in large_folders(storage)}
        return [name for name, key in keys.items() if key.digest in digests]

    assert isinstance(store("old").variables["noise"].data, StoredArray)
    store("unused"), store("step")
    assert cached_names() == ["old", "unused", "step"]
    store("new")
    assert cached_names() == ["old", "unused", "new"]
    time.sleep(0.02)
    assert cache.find(box, keys["old"].digest)
    store("newer"), store("step")
    assert cached_names() == ["old", "new", "newer"]
    assert cache.find(box, keys["unused"].digest) is None


def test_a_full_cache_is_not_listed_for_every_result(site, tmp_path):
    storage, box = Folder(tmp_path / "full"), with_empty_trace(site.open().box())
    cache = Cache.of(CommitLog.open(Folder(site.lake)), storage.root, 300 * 280_000)
    result = Result.of(np.zeros(270_000, "u1"), "zeros")
    with mock.patch.object(Folder, "folders", autospec=True, side_effect=Folder.folders) as listing:
        for number in range(400):
            cache.store(box, ResultKey("zeros", str(number), "", ""), result, {})
    assert listing.call_count <= 400 / 3
    assert len(large_folders(storage)) == 300


def test_identical_lazy_queries_share_their_tasks_and_no_others_do(site):
    def keys(function=gas_mass, version=1, lake=None, **options):
        return (lake or site.open()).apply(function, 0.0, version, **options).data.name

    first = keys()
    assert keys() == keys(times=np.int64(1)) == first
    others = [keys(times=2), keys(version=2), keys(image), keys(lake=site.open(cache=False))]
    others += [keys(version=None), keys(version=None)]  # which may draw random numbers
    cl.derived_field(units="1")(gas_share)
    others.append(keys())
    site.ingest()
    assert len({first, *others, keys()}) == len(others) + 2
    lake = site.open(cache=False)
    assert (lake.apply(gas_mass, 0.0, 1) - lake.apply(gas_mass, 0.0, 1)).compute() == 0
    assert len(CALLS.all()) == 1


def gas_share(Masses):
    return Masses / 2


@pytest.mark.parametrize("options", [{"cache_size": "big"}, {"cache_size": -1}, {"cache": 3}])
def test_bad_cache_options_are_refused(site, options):
    with pytest.raises(cl.UsageError, match=r"bytes|path"):
        site.open(**options)
