"""Cached results: served when they are right, and never otherwise."""

import functools
import math
import os
import shutil
import threading
import types

import numpy as np
import pytest
import xarray as xr
from handmade import A, particles, run_folder, write_snapshot, write_table

import camels_lake as cl
from camels_lake.box.recipes import recipe_of
from camels_lake.results.cache import Cache
from camels_lake.results.result import Result, StoredArray
from camels_lake.store.storage import Folder

CALLS = []
SETTINGS = types.SimpleNamespace(factor=1)
NOISE = np.random.default_rng(0).integers(0, 2**63, (250, 200))  # 400 kB, compressed or not


class Site:
    """A source of one box, and its lake."""

    def __init__(self, root):
        self.source, self.lake, self.home = root / "source", root / "lake", root / "home"
        self.data = particles(gas=10, dm=8)
        self.write()
        self.ingest(fields="mass")

    def write(self, suite="IllustrisTNG", **header):
        write_snapshot(run_folder(self.source, suite=suite), self.data, header=header)

    def ingest(self, **options):
        cl.ingest(self.source, self.lake, progress=False, **options)

    def open(self, **options):
        return cl.open_lake(self.lake, **options).sel(run="CV_0", z=1)

    def value(self, function, version=1, *, cache=True, **options):
        return self.open(cache=cache).apply(function, version=version, **options).values


@pytest.fixture
def site(tmp_path, monkeypatch):
    made = Site(tmp_path)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: made.home)
    CALLS.clear()
    return made


def gas_mass(box, times=1):
    CALLS.append(box.run)
    return times * float(box.particles("gas", "Masses", units="code").Masses.sum())


def image(box, shift=0):
    CALLS.append(box.run)
    return NOISE - shift


def entries(folder):
    return list(folder.glob("cache/*/*.msgpack"))


def test_a_result_is_computed_once_for_each_version_and_options(site):
    first = site.value(gas_mass)
    assert (site.value(gas_mass), site.value(gas_mass, times=1), len(CALLS)) == (first, first, 1)
    assert (site.value(gas_mass, times=2), len(CALLS)) == (2 * first, 2)
    assert (site.value(gas_mass, version=2), len(CALLS)) == (first, 3)


def test_a_function_without_a_version_is_never_cached(site):
    assert site.value(gas_mass, None) == site.value(gas_mass, None)
    assert (len(CALLS), entries(site.lake)) == (2, [])


def test_a_hit_is_identical_to_the_miss(site):
    def rich(box):
        CALLS.append(box.run)
        variables = {"n": ("bin", np.array([1, 2], "u2"), {"units": "1"}), "ok": True, "tag": "é"}
        return xr.Dataset(variables, {"bin": ["low", "high"]}, {"note": "kept"})

    miss, hit = (site.open().apply(rich, version=1).compute() for _ in range(2))
    xr.testing.assert_identical(hit, miss)
    assert (hit.dtypes, len(CALLS)) == (miss.dtypes, 1)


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
        assert lazy.compute() == 10 * A
    assert site.value(scaled) == A


def reading_and_logging(log):
    return lambda: log.append(0) or log[0]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (1, 1.0),
        (np.zeros(2000), np.eye(1, 2000, 1000)[0]),
        (np.ma.array([1, 2], mask=[0, 1]), np.array([1, 999_999])),
        (np.sin, math.sin),
        (functools.partial(gas_mass, times=1), functools.partial(gas_mass, times=2)),
        (functools.cache(lambda: 1), functools.cache(lambda: 2)),
        (cl.statistic(version=1)(gas_mass), cl.statistic(version=2)(gas_mass)),
        (reading_and_logging([1]), reading_and_logging([2])),
    ],
)
def test_different_options_have_different_recipes(one, other):
    assert recipe_of(one) == recipe_of(one) != recipe_of(other)


def test_an_option_that_cannot_be_fingerprinted_is_refused_at_once(site):
    with pytest.raises(cl.UsageError, match="Leave out `version`"):
        site.open().apply(lambda box, lock: 0, 0, version=1, lock=threading.Lock())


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
        write_table(site.source, {"CV_0": {"Omega0": 0.3, "sigma8": sigma8, "seed": 1}})
        site.ingest()
        assert site.value(lambda box: box.parameters["sigma8"]) == sigma8
        assert site.open().apply(gas_mass, version=1).sigma8 == sigma8
    assert len(CALLS) == 1


def test_adding_fields_or_correcting_unread_ones_invalidates_nothing(site):
    before = site.value(gas_mass)
    site.ingest()
    assert site.value(gas_mass) == before
    site.data["PartType0"]["Density"] *= 2
    site.write()
    site.ingest()
    assert (site.value(gas_mass), len(CALLS)) == (before, 1)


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
        site.data = {"PartType1": {"Coordinates": np.full((8, 3), float(position))}}
        site.write("IllustrisTNG_DM")
        site.ingest()
        assert site.value(twin_position) == position / 1000
    site.value(gas_mass)
    assert len(CALLS) == 1


def test_a_result_inherits_the_inputs_of_a_cached_step(site):
    def doubled(box, tag):
        step = box.recall("step") or box.keep(
            "step", *box.trace(lambda b: Result.of(gas_mass(b), "m"))
        )
        return 2 * step.variables["m"].values

    before = site.value(doubled, tag="makes the step")
    assert (site.value(doubled, tag="recalls it"), len(CALLS)) == (before, 1)
    site.data["PartType0"]["Masses"] *= 2
    site.write()
    site.ingest()
    assert site.value(doubled, tag="recalls it") == 2 * before


def test_results_outlive_the_particles(site):
    before = site.value(gas_mass)
    for shard in list(site.lake.glob("data/**/c.0*")):
        shard.unlink()
    assert site.value(gas_mass) == before
    with pytest.raises(cl.DamagedLakeError):
        site.value(gas_mass, version=2)


@pytest.mark.parametrize("function", [gas_mass, image])
def test_a_lake_that_cannot_be_written_falls_back_to_the_user_s_folder(site, function):
    (site.lake / "cache").touch()  # refuses writes even from root, unlike a file mode
    np.testing.assert_array_equal(site.value(function), site.value(function))
    assert (len(CALLS), len(entries(site.home))) == (1, 1)


def test_a_named_cache_takes_new_results_and_the_lake_s_own_are_still_read(site, tmp_path):
    site.value(gas_mass)
    for times in (1, 2, 2):
        site.value(gas_mass, cache=tmp_path / "mine", times=times)
    assert (len(CALLS), len(entries(site.lake)), len(entries(tmp_path / "mine"))) == (2, 1, 1)


def test_no_cache_reads_and_writes_nothing(site):
    site.value(gas_mass)
    before = {path: path.stat().st_mtime_ns for path in site.lake.parent.rglob("*")}
    site.value(gas_mass, cache=False)
    site.value(image, cache=False)
    assert len(CALLS) == 3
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
    assert len(CALLS) == 2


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


def test_a_live_result_survives_eviction(site):
    lake = site.open(cache_size=500_000)
    live = lake.apply(image, version=1)
    lake.apply(image, version=1, shift=1).compute()
    assert len(list(site.lake.glob("cache/large/*"))) == 1
    np.testing.assert_array_equal(live, NOISE)
    shutil.rmtree(site.lake / "cache")
    np.testing.assert_array_equal(live, NOISE)


def test_a_result_larger_than_the_cap_is_returned_but_not_kept(site):
    np.testing.assert_array_equal(site.open(cache_size=1000).apply(image, version=1), NOISE)
    assert not (site.lake / "cache").exists()


def test_a_huge_array_that_zarr_would_not_hold_cannot_slip_past_the_cap(site):
    assert site.value(lambda box: np.full(1_100_000, 1j)).sum() == 1_100_000j
    assert not (site.lake / "cache").exists()


def test_eviction_takes_interim_results_then_the_least_recently_used(tmp_path):
    cache = Cache.of(Folder(tmp_path), "id", tmp_path, 1_300_000)

    def named(word):
        return f"{word.encode().hex():0>20}-{0:032}"

    def keep(key, **options):
        for path in tmp_path.rglob("*"):  # time passes
            os.utime(path, (0, path.stat().st_mtime - 100))
        return (
            cache.keep(named(key), Result.of(NOISE, "noise"), {}, **options).variables["noise"].data
        )

    def held():
        boxes = (path.name.partition("-")[0] for path in tmp_path.glob("cache/large/*"))
        return sorted(bytes.fromhex(box).decode().lstrip("\0") for box in boxes)

    keep("old")
    keep("unused")
    assert isinstance(keep("radii", interim=True), StoredArray)
    keep("new")
    assert held() == ["new", "old", "unused"]
    assert cache.find(named("old"), lambda reads: True)
    keep("newer")
    assert isinstance(keep("radii", interim=True), np.ndarray)
    assert held() == ["new", "newer", "old"]
    assert cache.find(named("unused"), lambda reads: True) is None


@pytest.mark.parametrize("options", [{"cache_size": "big"}, {"cache_size": -1}, {"cache": 3}])
def test_bad_cache_options_are_refused(site, options):
    with pytest.raises(cl.UsageError, match=r"bytes|path"):
        site.open(**options)
