"""Memory admission, eager jobs and progress bars, on threads and on a user's own client."""

import os
import pty
import re
import subprocess
import sys
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from dask.callbacks import Callback
from dask.task_spec import Task
from distributed import Client

from camels_lake.errors import ResourceError
from camels_lake.execution import progress, progress_bar
from camels_lake.execution.tasks import prepare_process, run_each
from camels_lake.runtime import memory, threads
from camels_lake.runtime.memory import MemoryGate

MB = 10**6


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def each(work, items):
    return run_each(work, items, name="try-item", label="Trying")


@pytest.fixture
def gate():
    gate = MemoryGate()
    gate.limit = 700 * MB
    return gate


def test_gate_admits_large_tasks_one_at_a_time(gate):
    def task(_):
        with gate.reserve(300 * MB, "A task"):
            start = time.monotonic()
            time.sleep(0.03)
            return start, time.monotonic()

    with ThreadPoolExecutor(4) as pool:
        times = np.ravel(sorted(pool.map(task, range(4))))
    assert (np.diff(times) >= 0).all()


def test_gate_lets_small_tasks_share(gate):
    together = threading.Barrier(4, timeout=5)

    def task(_):
        with gate.reserve(100 * MB, "A task"):
            together.wait()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(task, range(4)))


def test_small_task_does_not_overtake_a_large_one(gate):
    order = []

    def task(size):
        with gate.reserve(size * MB, "A task"):
            order.append(size)

    with ThreadPoolExecutor(2) as pool, gate.reserve(300 * MB, "The first"):
        pool.submit(task, 400)
        wait_until(lambda: len(gate._queue) == 1)
        pool.submit(task, 50)
        wait_until(lambda: len(gate._queue) == 2)
    assert order == [400, 50]


def test_two_tasks_that_grow_do_not_deadlock(gate):
    together = threading.Barrier(2, timeout=5)

    def task(_):
        with gate.reserve(200 * MB, "Outer"):
            together.wait()
            with gate.reserve(400 * MB, "Inner"), gate.reserve(1, "Innermost"):
                pass

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(task, range(2), timeout=5))
    assert gate._used == 0


def test_gate_refuses_what_can_never_fit(gate):
    with pytest.raises(ResourceError, match=r"A mesh needs 500\.0 MB.*420\.0 MB"):
        gate.reserve(500 * MB, "A mesh").__enter__()


def test_failed_task_gives_its_share_back(gate):
    with pytest.raises(KeyError), gate.reserve(400 * MB, "A task"):
        raise KeyError
    assert gate._used == 0


def test_one_failure_leaves_the_other_items_alone():
    outcomes = dict(each(lambda n: 6 // n, range(4)))
    assert isinstance(outcomes.pop(0), ZeroDivisionError)
    assert outcomes == {1: 6, 2: 3, 3: 2}
    assert list(each(abs, [])) == []


def test_items_come_back_as_they_finish(monkeypatch):
    monkeypatch.setattr("camels_lake.execution.tasks.cores", lambda: 2)
    events = [threading.Event(), threading.Event()]
    events[1].set()
    outcomes = each(lambda n: events[n].wait(5), range(2))
    assert next(outcomes) == (1, True)
    events[0].set()
    assert list(outcomes) == [(0, True)]


def test_work_may_fan_out_on_the_shared_pool():
    def work(_):
        helpers = set(threads.thread_map(lambda _: threading.get_ident(), range(4)))
        return helpers, threading.get_ident()

    assert all(own not in helpers for _, (helpers, own) in each(work, range(8)))


def test_kept_exception_does_not_keep_buffers():
    buffers = []

    def work(_):
        buffer = np.ones(10)
        buffers.append(weakref.ref(buffer))
        raise ValueError

    [(_, error)] = each(work, [0])
    assert isinstance(error, ValueError)
    assert buffers[0]() is None


@pytest.mark.parametrize("sent_to", ["the process", "another thread"])
def test_ctrl_c_stops_promptly(sent_to):
    """A signal that does not wake the main thread is what it sees if one comes as it dozes off."""
    script = f"""
import os, signal, threading, time
from camels_lake.execution.tasks import run_each
from camels_lake.runtime.threads import thread_map
signal.signal(signal.SIGINT, signal.default_int_handler)  # a runner may ignore it
both = threading.Barrier(2)
def work(item):
    os.write(1, b"started\\n")
    if both.wait() == 0:
        time.sleep(0.2)
        if {sent_to == "the process"}:
            os.kill(os.getpid(), signal.SIGINT)
        else:
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
    list(thread_map(time.sleep, [0.02] * 10_000))
list(run_each(work, range(100), name="sleep", label="Sleeping"))
"""
    environment = os.environ | {"CAMELS_LAKE_THREADS": "2"}
    command = [sys.executable, "-c", script]
    ended = subprocess.run(command, capture_output=True, env=environment, timeout=60)
    assert ended.stdout == b"started\n" * 2
    assert b"KeyboardInterrupt" in ended.stderr


@contextmanager
def own_client(**options):
    loopback = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=1, **loopback, **options) as client:
        yield client


def limit_in_task():
    prepare_process()
    return memory.memory.limit


@pytest.mark.parametrize(("limit", "expected"), [("5GB", 5 * 10**9), (0, None)])
def test_worker_in_this_process_lends_its_limit(limit, expected):
    with own_client(memory_limit=limit) as client:
        assert client.submit(limit_in_task).result() == expected
    assert memory.memory.limit is None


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
    return subprocess.run(
        [sys.executable, "-c", SLOW_JOB.format(seconds=seconds)],
        stdout=subprocess.PIPE,
        stderr=stderr,
        env={"TERM": "xterm", "CAMELS_LAKE_THREADS": "1", **env},
        check=True,
    )


def on_terminal(seconds, **env):
    screen, terminal = pty.openpty()
    assert run_job(seconds, terminal, **env).stdout == b"line\n" * 4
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


@pytest.fixture
def notebook(monkeypatch):
    """A stand-in for IPython. Holds, for each bar, the text of its frames."""
    bars = []

    def display(bundle, raw, display_id):
        frames = []
        bars.append(frames)
        return types.SimpleNamespace(update=lambda forms, raw: frames.append(forms["text/plain"]))

    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=display))
    monkeypatch.delenv("CAMELS_LAKE_PROGRESS", raising=False)
    monkeypatch.setattr(progress_bar, "QUIET_SECONDS", 0.02)
    monkeypatch.setattr(progress_bar, "REDRAW_SECONDS", 0.01)
    return bars


def one_box(number):
    time.sleep(0.06)
    return np.full((1, 3), 1.0 + number)


def sweep(describe="Spectra", box=one_box, tracked=True):
    name = f"power-spectrum-{os.urandom(16).hex()}"
    graph = {(name, i, 0): Task((name, i, 0), box, i) for i in range(20)}
    if tracked:
        progress.track_layer(name, describe)
    array = da.Array(graph, name, ((1,) * 20, (3,)), meta=np.empty((0, 0)))
    return xr.DataArray(array, dims=("run", "k"), name="power")


def the_bar(notebook):
    """The label and total of the one bar that was shown, and then cleared."""
    [(*frames, last)] = notebook
    notebook.clear()
    assert last == ""
    found = [re.match(r"(.*) (\d+)/(\d+) in ", frame).groups() for frame in frames]
    [(label, total)] = {(label, int(total)) for label, _, total in found}
    counts = [int(count) for _, count, _ in found]
    assert counts == sorted(counts)
    assert any(0 < count < total for count in counts)
    return label, total


@pytest.fixture(params=["threads", "client"])
def scheduler(request):
    if request.param == "threads":
        with dask.config.set(num_workers=1):
            yield
    else:
        with own_client(threads_per_worker=1):
            yield


def test_lazy_results_show_the_tasks_that_run(notebook, scheduler, tmp_path):
    assert sweep()[:5].values.sum() == 45
    assert the_bar(notebook) == ("Spectra", 5)

    np.log(sweep()[:6] * 2).sum("k").compute()  # fused, and so renamed
    assert the_bar(notebook) == ("Spectra", 6)

    (sweep() / sweep("Twins"))[:4].compute()
    assert the_bar(notebook) == ("Spectra, Twins", 8)

    sweep()[:5].to_netcdf(tmp_path / "power.nc", engine="h5netcdf")
    assert the_bar(notebook) == ("Spectra", 5)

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
    assert the_bar(notebook) == ("Spectra", 4)


def test_tracking_is_bounded(notebook):
    for number in range(progress.MOST_LAYERS + 10):
        progress.track_layer(f"layer-{number}", "Layers")
    assert len(progress._tracked) == progress.MOST_LAYERS
