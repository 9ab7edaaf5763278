"""Progress bars: where they are drawn, and what they count on threads and on clusters."""

import os
import pty
import re
import subprocess
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr
from dask.callbacks import Callback
from dask.task_spec import Task
from dask.utils import key_split

import camels_lake as cl
from camels_lake.execution import cluster_progress, progress, progress_bar
from camels_lake.execution.active import active_client
from camels_lake.execution.batches import map_in_batches
from camels_lake.execution.eager_progress import fetch_progress
from camels_lake.execution.progress_plugin import progress_plugin
from camels_lake.execution.task_descriptions import WorkKind
from camels_lake.execution.tasks import run_each
from camels_lake.execution.tracked_tasks import TrackedCall
from camels_lake.ingestion.conversion import dispatch
from camels_lake.runtime import transfers
from camels_lake.runtime.threads import io_map, thread_map
from tests.helpers.dask_clients import local_client, wait_until
from tests.helpers.handmade_snapshots import run_folder, write_snapshot
from tests.helpers.paths import ROOT
from tests.helpers.web_server import serve_folder

SLOW_JOB = """
import sys, time
from camels_lake.execution import progress_bar as bar
from camels_lake.execution.tasks import run_each
bar.QUIET_SECONDS = 0.2 if {seconds} else 60  # even a loaded machine does nothing in less
for _ in run_each(time.sleep, [{seconds} / 4] * 4, name="sleep", label="Sleeping [z=0]"):
    print("line")
assert "distributed" not in sys.modules
"""


def run_job(seconds, stderr, **env):
    """Run four items, `seconds` long in all, in a new process, and return the finished process."""
    return subprocess.run(
        [sys.executable, "-c", SLOW_JOB.format(seconds=seconds)],
        stdout=subprocess.PIPE,
        stderr=stderr,
        env={"TERM": "xterm", "CAMELS_LAKE_THREADS": "1", **env},
        check=True,
    )


def on_terminal(seconds, **env):
    """Return all that a job of `seconds` draws on a terminal."""
    screen, terminal = pty.openpty()
    assert run_job(seconds, terminal, **env).stdout == b"line\n" * 4
    return read_screen(screen, terminal)


def read_screen(screen, terminal):
    """Close both ends of a pseudo-terminal, and return all that was drawn on it."""
    os.close(terminal)
    drawn = b""
    with os.fdopen(screen, "rb", buffering=0) as file, suppress(OSError):
        while piece := file.read(4096):
            drawn += piece
    return drawn.decode()


def test_bar_is_drawn_on_a_terminal():
    drawn = on_terminal(1.4)
    assert re.search(r"Sleeping \[z=0\].*[123]/4", drawn)
    assert drawn.rfind("\x1b[?25h") > drawn.rfind("\x1b[?25l")  # the cursor is back


def test_bar_stays_away_when_quick_piped_or_switched_off():
    with ThreadPoolExecutor() as pool:
        quick = pool.submit(on_terminal, 0)
        off = pool.submit(on_terminal, 0.9, CAMELS_LAKE_PROGRESS="0")
        piped = pool.submit(run_job, 0.9, subprocess.PIPE)
    assert (quick.result(), off.result(), piped.result().stderr) == ("", "", b"")


INTERRUPTED_ON_A_CLIENT = """
import os, signal, threading, time
from camels_lake.execution import progress_bar
from tests.execution.test_progress import local_client, sweep
signal.signal(signal.SIGINT, signal.default_int_handler)  # a runner may ignore it
def interrupt_once_drawn():
    while progress_bar._terminal_display is None:
        time.sleep(0.01)
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGINT)
threading.Thread(target=interrupt_once_drawn, daemon=True).start()
with local_client(threads_per_worker=1):
    try:
        sweep(box=lambda number: time.sleep(3)).compute()
    except KeyboardInterrupt:
        print("interrupted")
"""


@pytest.mark.server
@pytest.mark.slow
def test_ctrl_c_on_a_client_gives_the_terminal_its_cursor_back():
    screen, terminal = pty.openpty()
    command = [sys.executable, "-c", INTERRUPTED_ON_A_CLIENT]
    ended = subprocess.run(
        command,
        stdout=subprocess.PIPE,
        stderr=terminal,
        env={"TERM": "xterm"},
        cwd=ROOT,
        timeout=120,
    )
    drawn = read_screen(screen, terminal)
    assert ended.stdout == b"interrupted\n", drawn
    assert "Spectra" in drawn
    assert "camels_lake/execution" not in drawn  # no traceback is ours, though Dask prints one
    assert drawn.rfind("\x1b[?25h") > drawn.rfind("\x1b[?25l")


@pytest.fixture
def notebook(monkeypatch):
    """Pretend to be in a notebook, and return a list that gets each bar's frames as text."""
    bars = []

    def display(bundle, raw, display_id):
        frames = []
        bars.append(frames)
        return types.SimpleNamespace(
            update=lambda mime_bundle, raw: frames.append(mime_bundle["text/plain"])
        )

    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=display))
    monkeypatch.delenv("CAMELS_LAKE_PROGRESS", raising=False)
    monkeypatch.setattr(progress_bar, "QUIET_SECONDS", 0.02)
    monkeypatch.setattr(progress_bar, "REDRAW_SECONDS", 0.01)
    return bars


def one_box(number):
    """Return one box's row of a sweep, after a short delay."""
    time.sleep(0.06)
    return np.full((1, 3), 1.0 + number)


def sweep(label="Spectra", box=one_box, tracked=True):
    """Return a lazy result of 20 boxes, whose tasks have a bar with `label` if it is `tracked`."""
    name = f"power-spectrum-{os.urandom(16).hex()}"
    progress.show_bars()
    kind = WorkKind("power-spectrum", label)
    graph = {
        (name, i, 0): Task((name, i, 0), TrackedCall(box, kind) if tracked else box, i)
        for i in range(20)
    }
    array = da.Array(graph, name, ((1,) * 20, (3,)), meta=np.empty((0, 0)))
    return xr.DataArray(array, dims=("run", "k"), name="power")


def only_bar(notebook):
    """Return the label and total of the only bar shown, which must have advanced, then gone."""
    [(*frames, last)] = notebook
    notebook.clear()
    assert last == ""
    parsed = [re.match(r"(.*) (\d+)/(\d+) in ", frame).groups() for frame in frames]
    [(label, total)] = {(label, int(total)) for label, _, total in parsed}
    counts = [int(count) for _, count, _ in parsed]
    assert counts == sorted(counts)
    assert any(0 < count < total for count in counts)
    return label, total


@pytest.fixture(params=["threads", pytest.param("client", marks=pytest.mark.server)])
def scheduler(request):
    """Compute on one local thread, or on a user's own client with one thread."""
    if request.param == "threads":
        with dask.config.set(num_workers=1):
            yield
    else:
        with local_client(threads_per_worker=1):
            yield


def test_lazy_results_show_the_tasks_that_run(notebook, scheduler, tmp_path):
    assert sweep()[:5].values.sum() == 45
    assert only_bar(notebook) == ("Spectra", 5)

    np.log(sweep()[:6] * 2).sum("k").compute()  # fused, and so renamed
    assert only_bar(notebook) == ("Spectra", 6)

    (sweep() / sweep("Twins"))[:4].compute()
    assert only_bar(notebook) == ("Spectra, Twins", 8)

    sweep()[:5].to_netcdf(tmp_path / "power.nc", engine="h5netcdf")
    assert only_bar(notebook) == ("Spectra", 5)

    sweep(tracked=False)[:3].compute()
    assert notebook == []


def test_failure_clears_the_bar(notebook, scheduler):
    def box(number):
        time.sleep(0.3)
        raise KeyError(number)

    with pytest.raises(KeyError):
        sweep(box=box)[:1].compute()
    assert [frames[-1] for frames in notebook] == [""]
    assert not progress._local_bars._open


def test_bars_of_overlapping_computations(notebook):
    first, second, later = sweep("First"), sweep("Second"), sweep("Later")
    with ThreadPoolExecutor() as pool, dask.config.set(num_workers=1):
        pool.submit(first[:4].compute)
        wait_until(lambda: notebook)
        pool.submit(second[:6].compute)
    later[:3].compute(num_workers=1)
    assert [frames[0].split()[0] for frames in notebook] == ["First", "Second", "Later"]


def test_users_callbacks_still_run(notebook):
    seen = []
    with Callback(posttask=lambda key, *_: seen.append(key)):
        sweep()[:4].compute(num_workers=1)
    assert len(seen) >= 4
    assert only_bar(notebook) == ("Spectra", 4)


def download(_):
    """Pretend to download 4 MB, on other threads than the task's own."""

    def piece(_):
        with transfers.transfer(2_000_000) as count:
            for _ in range(4):
                time.sleep(0.04)
                count(500_000)

    list(io_map(piece, range(2)))
    return np.ones((1, 3))


def frames_of(notebook):
    """Return the frames of the only bar shown, joined into lines."""
    [frames] = notebook
    notebook.clear()
    return "\n".join(frames)


def test_bars_show_bytes_rate_and_time_left(notebook, scheduler):
    figures = r"[123]/4 in [\d:]+, [\d.]+ MB{}, [\d.]+ MB/s, [\d:]+ left"
    sweep(box=download)[:4].compute()
    assert re.search(figures.format(""), frames_of(notebook))

    sized = {"name": "get", "label": "Getting", "size": lambda _: 4_000_000, "at_once": 1}
    list(run_each(download, range(4), **sized))
    assert re.search(figures.format(" of 16.0 MB"), frames_of(notebook))

    assert len(map_in_batches(download, range(4), "get", 1, label="Fetching")) == 4
    assert re.search("Fetching " + figures.format(""), frames_of(notebook))

    map_in_batches(download, range(1), "get", 1)
    assert notebook == []


def test_a_fetch_shows_a_bar_unless_something_else_does(notebook):
    def fetch(_):
        with fetch_progress("Fetching CV_0"):
            return download(0)

    fetch(0)
    shown = r"Fetching CV_0 [\d:]+, [\d.]+ MB of 4.0 MB, [\d.]+ MB/s, [\d:]+ left"
    assert re.search(shown, frames_of(notebook))

    with fetch_progress("Outer"):
        fetch(0)
    assert frames_of(notebook).startswith("Outer")
    sweep(box=fetch)[:1].compute(scheduler="synchronous")
    assert frames_of(notebook).startswith("Spectra")

    list(thread_map(fetch, range(2)))
    with fetch_progress("Nothing to fetch"):
        time.sleep(0.1)
    assert notebook == []


def test_a_conversion_counts_its_source_once(release_root, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    [path] = write_snapshot(run_folder(release_root), pieces=1)
    counts = {}

    def counted_convert(*args, convert=dispatch.convert, **options):
        events = []
        with transfers.listening(lambda *event: events.append(event)):
            result = convert(*args, **options)
        counts.update(zip(("received", "pending"), np.sum(events, axis=0), strict=True))
        counts["announced"] = max(np.cumsum([pending for _, pending in events]))
        return result

    monkeypatch.setattr(dispatch, "convert", counted_convert)
    cl.ingest(release_root, tmp_path / "from-disk")
    with h5py.File(path) as file:
        groups = (group for name, group in file.items() if name.startswith("PartType"))
        size = sum(column.id.get_storage_size() for group in groups for column in group.values())
    assert counts == {"received": size, "pending": 0, "announced": size}

    with serve_folder(release_root) as server:
        cl.ingest(server.url, tmp_path / "from-web")
    assert counts["received"] <= path.stat().st_size


def slow_scale_factor(box):
    """Return a box's scale factor, after a short delay."""
    time.sleep(0.2)
    return box.a


def test_the_first_box_has_a_bar_and_the_sweeps_name(notebook, scheduler, release_root, lake_root):
    write_snapshot(run_folder(release_root))
    cl.ingest(release_root, lake_root, progress=False)
    keys = []
    with Callback(posttask=lambda key, *_: keys.append(key)):
        lazy = cl.open_lake(lake_root, cache=False).apply(slow_scale_factor)
    if client := active_client():
        keys = list(client.cluster.scheduler.task_prefixes)
    assert frames_of(notebook).startswith("Slow scale factor (first box) 0/1")
    names = {key_split(key) for key in keys} - {"plan-run", "ingest-snapshot"}
    assert names == {f"slow-scale-factor-{step}" for step in ("trial", "result", "schema")}
    assert lazy.values.item() == 0.5


@pytest.mark.server
def test_a_client_that_is_created_after_the_result_shows_its_bar(notebook, caplog):
    lazy = sweep()[:5]
    with local_client(threads_per_worker=1):
        lazy.compute()
        assert only_bar(notebook) == ("Spectra", 5)
    assert "cluster_progress" not in caplog.text  # Dask's notices about the preload are hidden


@pytest.mark.server
def test_a_client_that_is_not_the_default_shows_bars(notebook):
    with local_client(threads_per_worker=1, set_as_default=False) as client:
        sweep()[:5].compute(scheduler=client)
        assert only_bar(notebook) == ("Spectra", 5)


@pytest.mark.server
@pytest.mark.slow
def test_a_private_cluster_shows_bars(notebook):
    def box(number):
        time.sleep(0.2)
        return np.ones((1, 3))

    with cl.cluster(workers=1, device="cpu"):
        sweep(box=box)[:5].compute()
        assert only_bar(notebook) == ("Spectra", 5)


@pytest.mark.server
def test_a_call_that_returns_at_once_shows_no_bar(notebook):
    with local_client(threads_per_worker=1) as client:
        client.compute(sweep()[:5].data).result()
    assert (notebook, cluster_progress._open_bars) == ([], {})


@pytest.mark.server
def test_the_scheduler_forgets_finished_failed_and_cancelled_computations(notebook):
    with local_client(threads_per_worker=1) as client:
        sweep()[:2].compute()
        with pytest.raises(ZeroDivisionError):
            sweep(box=lambda number: 1 / 0)[:3].compute()
        plugin = progress_plugin(client.cluster.scheduler)
        future = client.compute(sweep().data)
        wait_until(lambda: plugin.running)
        future.cancel()
        wait_until(lambda: not (plugin.running or plugin.calls or plugin._by_task))
        assert not plugin._by_output
        assert [work.state for work in plugin.ended] == ["stopped", "failed", "finished"]
