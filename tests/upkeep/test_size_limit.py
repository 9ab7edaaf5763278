"""The limit on particles that were fetched on demand."""

import itertools
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import dask
import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from camels_lake.results.caching.cache import Cache
from camels_lake.runtime.memory import memory
from camels_lake.store.claims import list_claims
from camels_lake.store.leases import Lease
from camels_lake.store.storage import Folder
from tests.helpers.fetched_boxes import FetchedBoxes
from tests.helpers.paths import ROOT
from tests.helpers.source_and_lake import NOISE, gas_mass, image

TWIN = "IllustrisTNG_DM"


def write_runs(site, numbers):
    """Write some runs into the source, and return their gas masses by name."""
    return {f"CV_{n}": pytest.approx(site.write(f"CV_{n}", seed=n)) for n in numbers}


@pytest.fixture
def site(tmp_path):
    """Return a lake that has fetched CV_0, and whose source has three more runs."""
    site = FetchedBoxes(tmp_path)
    site.masses = write_runs(site, range(4))
    site.fetch()
    site.size = site.log.freeable[site.key(), 61]
    return site


def test_the_least_recently_used_box_is_freed_and_its_results_stay(site):
    limit, images = pickle.loads(pickle.dumps(site.limit(2.5 * site.size))), {}
    for run in ("CV_0", "CV_1", "CV_0", "CV_2", "CV_3"):
        with site.task(limit, run, site.size):
            images[run] = site.open(run).apply(image, version=1).values
        if run == "CV_2":
            assert site.stored_runs() == {"CV_0", "CV_2"}
    assert site.stored_runs() == {"CV_2", "CV_3"}
    for run, expected in images.items():
        np.testing.assert_array_equal(site.open(run).apply(image, version=1).values, expected)
    assert len(list(cl.kept_results(site.lake, run="CV_1"))) == 1
    assert len(site.files("leases/**/*")) == 2
    assert not site.verify().failed
    assert cl.gc(site.lake, grace=0).files == 0


def test_ingested_and_leased_boxes_are_never_freed(site):
    site.ingest(run="CV_1")
    site.fetch("CV_2")
    with Lease(site.storage, site.key(), 61, task=False):
        assert len(site.limit(0).enforce(site.log).units) == 1
        assert site.stored_runs() == {"CV_0", "CV_1"}
        with site.task(site.limit(0), "CV_3", site.size):  # which must not wait for that lease
            assert site.mass("CV_3") == site.masses["CV_3"]
    site.limit(0).enforce(site.log)
    assert site.stored_runs() == {"CV_1"}


@pytest.mark.parametrize(("boxes", "most"), [(0, 2), (3.5, 3)])
def test_many_threads_sweep_through_a_small_limit(site, boxes, most):
    masses = site.masses | write_runs(site, range(4, 8))
    limit, on_disk = site.limit(boxes * site.size), []

    def task(run):
        with site.task(limit, run, site.size):
            on_disk.append(len(site.log.freeable))
            return gas_mass(site.open(run).box())

    with ThreadPoolExecutor(len(masses)) as pool:
        assert list(pool.map(task, masses, timeout=120)) == list(masses.values())
    assert max(on_disk) <= most
    assert len(site.stored_runs()) <= boxes
    assert not list_claims(site.storage)


def test_one_box_downloads_while_another_computes_however_small_the_limit(site):
    limit, both = site.limit(0), threading.Barrier(2, timeout=60)

    def task(run):
        with site.task(limit, run, site.size):
            both.wait()
            return site.mass(run)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(task, ["CV_1", "CV_2"])) == [site.masses[f"CV_{n}"] for n in (1, 2)]


def test_tasks_that_fill_the_limit_can_all_fetch_a_shared_twin(site):
    site.write(suite=TWIN)
    limit, full = site.limit(4.2 * site.size), threading.Barrier(4, timeout=60)

    def task(run):
        with site.task(limit, run, site.size):
            full.wait()
            with site.task(limit, "CV_0", site.size, suite=TWIN):
                return site.mass(run)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(task, site.masses, timeout=120)) == list(site.masses.values())


def test_a_thread_that_has_reserved_memory_does_not_wait(site):
    limit, key = site.limit(0), site.key("CV_1")
    other = limit.room_for(site.log, site.key("CV_2"), 61, site.size, wait=False)
    with other, memory.reserve(1, "A test"), limit.room_for(site.log, key, 61, 1, wait=True):
        assert len(list_claims(site.storage, "fetching")) == 2
    assert not site.stored_runs()


def test_radii_count_and_are_freed_in_a_cache_outside_the_lake(site, tmp_path):
    elsewhere = tmp_path / "elsewhere"
    site.ingest(run="CV_1")
    for run in ("CV_0", "CV_1"):
        Cache.of(site.log, elsewhere, None).store_step(site.open(run).box(), "0" * 32, NOISE, {})
    assert not site.limit(site.size + 1.1 * NOISE.nbytes, elsewhere).enforce(site.log).units
    assert site.limit(site.size, tmp_path / "another").enforce(site.log).units == []
    assert site.limit(site.size, elsewhere).enforce(site.log).units
    assert len(list(elsewhere.glob("cache/large/*"))) == 1  # those of the box that was ingested


def test_a_box_with_damaged_results_does_not_stop_the_others_being_freed(site):
    site.open().apply(gas_mass, version=1).compute()
    site.limit(0).enforce(site.log)
    site.fetch(), site.fetch("CV_1")
    min(site.files("results/**/manifest.msgpack")).write_bytes(b"")
    (note,) = site.limit(0).enforce(site.log).notes
    assert "CV_0 snapshot 61 was not freed" in note and site.stored_runs() == {"CV_0"}


class Killed(BaseException):
    pass


def kill_at(monkeypatch, step):
    """Let so many changes to a lake's files succeed, and make all later ones raise `Killed`."""
    changes = itertools.count()

    def killable(method):
        def call(*arguments, **options):
            if next(changes) >= step:
                raise Killed
            return method(*arguments, **options)

        return call

    for name in ("write", "create", "replace", "remove", "delete"):
        monkeypatch.setattr(Folder, name, killable(getattr(Folder, name)))


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("ingested", [False, True])
def test_a_kill_at_any_step_loses_nothing_and_leaves_nothing(
    tmp_path, monkeypatch, ingested, stride
):
    site = FetchedBoxes(tmp_path)
    site.write()
    if ingested:
        site.ingest(fields="Coordinates")
    own_shards, clean = site.shards(), shutil.copytree(site.lake, tmp_path / "clean")
    monkeypatch.setattr("camels_lake.store.claims._has_ended", lambda process: True)

    def images():
        return site.open().apply(image, version=1).values

    for step in itertools.count(0, stride):
        shutil.rmtree(site.lake)
        shutil.copytree(clean, site.lake)
        limit, key, computed = site.limit(0), site.key(), None
        with monkeypatch.context() as patch, suppress(Killed):
            kill_at(patch, step)
            with Lease(site.storage, key, 61, task=True):
                with limit.room_for(site.log, key, 61, 1, wait=True):
                    site.fetch(columns=["PartType0/Masses"])
                computed = images()
            limit.enforce(site.log)
            break
        assert not limit.enforce(site.log).notes
        assert site.shards() == own_shards and not list_claims(site.storage)
        if computed is not None:
            np.testing.assert_array_equal(images(), computed)
            assert len(site.files("results/**/c.*")) == 1
    assert step > 20 and site.shards() == own_shards


SWEEP = """
import sys
from pathlib import Path
from tests.helpers.fetched_boxes import FetchedBoxes
from tests.helpers.source_and_lake import gas_mass

site, size = FetchedBoxes(Path(sys.argv[1])), int(sys.argv[2])
for run in sys.argv[3:]:
    with site.task(site.limit(1.5 * size), run, size):
        print(float(site.open(run).apply(gas_mass, version=1)), flush=True)
"""


@pytest.mark.slow
def test_processes_share_a_lake_although_one_is_killed(site, tmp_path):
    runs = list(site.masses) * 4
    command = [sys.executable, "-c", SWEEP, tmp_path, str(site.size)]
    options = {"stdout": subprocess.PIPE, "cwd": ROOT}
    with (
        subprocess.Popen(command + runs, **options) as first,
        subprocess.Popen(command + runs[::-1], **options) as second,
        subprocess.Popen(command + runs, **options) as killed,
    ):
        for _ in range(3):
            killed.stdout.readline()
        killed.kill()
        for process, order in ((first, runs), (second, runs[::-1])):
            assert list(map(float, process.stdout)) == [site.masses[run] for run in order]
    site.limit(0).enforce(site.log)
    assert not site.shards() and not list_claims(site.storage)
    for run, mass in site.masses.items():
        assert float(site.open(run).apply(gas_mass, version=1)) == mass


@pytest.mark.slow
def test_sweeps_through_a_limit_equal_those_of_an_ingested_lake(tmp_path):
    source, runs = tmp_path / "source", ["CV_0", "CV_1", "CV_2", "1P_p3_1", "1P_p4_1"]
    cl.synthetic.write_archive(source, runs=runs, particles=8, products=["snapshot", "subfind"])
    cl.ingest(source, tmp_path / "whole", z=0, progress=False)
    limited = tmp_path / "limited"

    def results(lake, **options):
        today = cl.open_lake(lake, **options).sel(run=runs, z=0)
        sweeps = (
            lambda: today.power_spectrum(mesh=8),
            lambda: today.apply(cl.stats.match_halos),
            lambda: today.apply(image, version=1),
        )
        with dask.config.set(num_workers=8):
            return [sweep().compute() for sweep in sweeps]

    expected = results(tmp_path / "whole")
    for options in ({"source": source, "max_size": 1}, {}):
        for actual, wanted in zip(results(limited, **options), expected, strict=True):
            xr.testing.assert_equal(actual.reset_coords(drop=True), wanted.reset_coords(drop=True))
        folders = {path.parts[-4].partition("_")[0] for path in limited.glob("data/**/c.*")}
        assert folders == {"subfind"}
