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
import numpy as np
import pytest
import xarray as xr
from dask.callbacks import Callback
from dask.task_spec import Task

import camels_lake as cl
from camels_lake.execution import cluster_progress, progress, progress_bar, progress_layers
from tests.helpers.dask_clients import local_client, wait_until
from tests.helpers.paths import ROOT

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
    """Return a lazy result of 20 boxes, whose layer has a bar with `label` if it is `tracked`."""
    name = f"power-spectrum-{os.urandom(16).hex()}"
    graph = {(name, i, 0): Task((name, i, 0), box, i) for i in range(20)}
    if tracked:
        progress.track_layer(name, label)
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


def test_tracking_is_bounded(notebook):
    for number in range(progress_layers.MOST_LAYERS + 10):
        progress.track_layer(f"layer-{number}", "Layers")
    assert len(progress_layers.layer_labels) == progress_layers.MOST_LAYERS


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
        plugin = client.cluster.scheduler.plugins[cluster_progress.ProgressPlugin.name]
        future = client.compute(sweep().data)
        wait_until(lambda: plugin._computations)
        future.cancel()
        wait_until(lambda: not (plugin._computations or plugin._ids_by_output))
