"""In a sweep, one box is read while another computes, and little is set up twice."""

import importlib
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import camels_lake as cl
from camels_lake.kernels import blocks
from camels_lake.kernels.gpu import fft, imaging, pinned, scheduling
from camels_lake.results.caching.cache import Cache
from camels_lake.runtime.threads import cores
from tests.helpers.dask_clients import wait_until

ROWS = 20**3
QUERIES = {
    "spectrum": lambda box: cl.stats.power_spectrum(box, "dm", device="gpu"),
    "maps": lambda box: cl.stats.maps(box, "Mcdm", device="gpu").Mcdm,
    "maps without radii": lambda box: cl.stats.maps(box, "Mcdm", kernel="cic", device="gpu").Mcdm,
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setitem(blocks.ROWS_PER_BLOCK, "gpu", 160)


@pytest.mark.parametrize("query", QUERIES)
def test_a_box_is_read_while_another_task_has_the_gpu(lake, any_gpu, positions_read, query):
    expected = QUERIES[query](lake.box())
    positions_read.clear()
    with ThreadPoolExecutor(1) as thread:
        with scheduling.task():
            scheduling.take_turn()
            waiting = thread.submit(QUERIES[query], lake.box())
            wait_until(lambda: sum(positions_read) == ROWS)
            assert not waiting.done()
        np.testing.assert_allclose(waiting.result(), expected, rtol=1e-5)
    assert sum(positions_read) == ROWS


def test_only_the_next_box_is_read_ahead_and_only_so_far(
    lake, any_gpu, positions_read, monkeypatch
):
    expected = QUERIES["maps"](lake.box())
    positions_read.clear()
    monkeypatch.setattr(scheduling, "_MAX_READ_AHEAD", 1)
    with ThreadPoolExecutor(3) as threads:
        with scheduling.task():
            scheduling.take_turn()
            waiting = [threads.submit(QUERIES["maps"], lake.box()) for _ in range(3)]
            wait_until(lambda: len(scheduling._tasks) == 4 and positions_read)
            time.sleep(0.3)
            assert len(positions_read) <= cores()
        for future in waiting:
            np.testing.assert_allclose(future.result(), expected, rtol=1e-5)


def test_an_error_while_reading_ahead_leaves_the_gpu_usable(lake, any_gpu, monkeypatch):
    expected = QUERIES["spectrum"](lake.box())
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as thread, scheduling.task():
        patch.setattr(pinned, "empty", lambda *_: 1 / 0)
        scheduling.take_turn()
        with pytest.raises(ZeroDivisionError):
            thread.submit(QUERIES["spectrum"], lake.box()).result()
    np.testing.assert_allclose(QUERIES["spectrum"](lake.box()), expected, rtol=1e-5)


def test_plans_and_pinned_buffers_serve_later_boxes_on_other_threads(lake, simulated_gpu):
    def on_a_new_thread():
        with ThreadPoolExecutor(1) as thread:
            thread.submit(QUERIES["spectrum"], lake.box()).result()
        return simulated_gpu.plans_made, pinned.total_bytes()

    plans, first_bytes = on_a_new_thread()
    buffers = set(simulated_gpu.pinned)
    later = [on_a_new_thread() for _ in range(5)]
    assert [made for made, _ in later] == [plans] * 5
    assert buffers and buffers <= set(simulated_gpu.pinned)
    assert later[-1][1] < 3 * first_bytes


def test_what_is_kept_between_boxes_is_bounded(lake, simulated_gpu, monkeypatch):
    for mesh in (33, 40, 70):
        lake.power_spectrum("dm", mesh, device="gpu").compute()
        assert {key[-1] for key in fft._plans} == {mesh}
    assert pinned.total_bytes() > 0
    monkeypatch.setattr(scheduling, "_PINNED_SHARE", 0)
    lake.power_spectrum("dm", device="gpu").compute()
    assert pinned.total_bytes() == 0


def test_the_memory_pool_is_released_after_the_last_task_only(lake, simulated_gpu):
    with scheduling.task(), ThreadPoolExecutor(1) as thread:
        thread.submit(QUERIES["maps"], lake.box()).result()
        assert (simulated_gpu.pool_releases, simulated_gpu.used) == (0, 0)
    assert simulated_gpu.pool_releases == 1


def test_writing_radii_holds_up_neither_the_maps_nor_the_next_box(
    lake_path, lake, any_gpu, tmp_path, monkeypatch
):
    box = cl.open_lake(lake_path, cache=tmp_path).sel(run="SB35_3", snapshot=61).box()
    QUERIES["maps"](lake.box())
    projected, may_write, project = threading.Event(), threading.Event(), imaging.project

    def blocked_write(*_, **__):
        may_write.wait(60)
        raise InterruptedError

    def project_and_signal(*arguments):
        sums = project(*arguments)
        projected.set()
        return sums

    monkeypatch.setattr(Cache, "store_step", blocked_write)
    monkeypatch.setattr(imaging, "project", project_and_signal)
    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(QUERIES["maps"], box)
        assert projected.wait(60)
        QUERIES["spectrum"](lake.box())
        assert not writing.done()
        may_write.set()
        with pytest.raises(InterruptedError):
            writing.result()


def test_no_write_to_the_cache_outlasts_a_job_that_fails(lake_path, any_gpu, tmp_path, monkeypatch):
    box = cl.open_lake(lake_path, cache=tmp_path).sel(run="SB35_3", snapshot=61).box()
    QUERIES["maps"](cl.open_lake(lake_path, cache=False).sel(run="SB35_3", snapshot=61).box())
    written = []
    monkeypatch.setattr(Cache, "store_step", lambda *_, **__: written.append(time.sleep(0.3)))
    monkeypatch.setattr(imaging, "project", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        QUERIES["maps"](box)
    assert written


def test_a_user_s_copy_of_a_built_in_runs_on_the_gpu(lake_path, any_gpu, tmp_path, monkeypatch):
    source = Path(sys.modules[cl.stats.power_spectrum.__module__].__file__).read_text()
    (tmp_path / "copied.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    copied = importlib.import_module("copied").power_spectrum
    del sys.modules["copied"]
    lake = cl.open_lake(lake_path, cache=False).sel(run="SB35_3", snapshot=61)
    actual = lake.apply(copied, mesh=8, device="gpu", record_device=True).compute()
    assert actual.coords["device"] == "gpu"
    np.testing.assert_allclose(actual, lake.power_spectrum(mesh=8, device="cpu"), rtol=1e-4)
