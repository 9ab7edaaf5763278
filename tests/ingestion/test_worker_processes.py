"""Many catalogs are converted in worker processes, with the same results as on threads."""

import os
import signal
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import psutil
import pytest

import camels_lake as cl
from camels_lake.errors import ResourceError
from camels_lake.execution import worker_processes
from camels_lake.execution.worker_processes import run_in_worker_process
from camels_lake.ingestion.conversion import dispatch
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog


def worker_id():
    """Return the process ID of the worker that takes the next piece of work."""
    return run_in_worker_process(eval, "__import__('os').getpid()")


def wait_for_end(process_id):
    """Wait until a process has ended, and fail the test if that takes more than 30 s."""
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        try:
            if psutil.Process(process_id).status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.02)
    pytest.fail(f"Worker {process_id} is still running.")


def test_catalogs_arrive_whole_and_a_bad_one_fails_alone(release_root, lake_root, monkeypatch):
    monkeypatch.setattr(dispatch, "START_SECONDS", 0)
    monkeypatch.setattr(dispatch, "worker_count", lambda: 2)
    monkeypatch.setattr(
        "camels_lake.ingestion.conversion.packed_tables.write_packed_table", None
    )  # only workers can write
    sizes = {"CV_0": 10, "CV_1": 30, "CV_2": 17, "CV_3": 20}
    for run, rows in sizes.items():
        folder = product_folder(release_root, "FOF_Subfind", run)
        paths = write_catalog(folder, random_halos(rows), pieces=3)
    with h5py.File(paths[-1], "a") as file:
        file["Group/GroupLen"][-1] = 0
    with pytest.raises(cl.IngestError, match=r"CV_3.*unfinished download") as caught:
        cl.ingest(release_root, lake_root, progress=False)
    assert (len(caught.value.report.done), len(caught.value.report.failed)) == (3, 1)
    stored = cl.open_lake(lake_root).catalog("halos", "GroupPos", units="code").GroupPos.values
    expected = [random_halos(rows)["Group"]["GroupPos"] for rows in list(sizes.values())[:3]]
    np.testing.assert_array_equal(stored, np.concatenate(expected))
    assert len(list(lake_root.glob("data/**/Group/float32"))) == 3


def test_a_worker_is_reused_until_it_ends_or_the_environment_changes(monkeypatch):
    first = worker_id()
    assert worker_id() == first != os.getpid()
    os.kill(first, signal.SIGKILL)
    wait_for_end(first)
    second = worker_id()
    assert second not in (first, os.getpid())
    monkeypatch.setenv("SOME_KEY", "new")
    assert run_in_worker_process(os.getenv, "SOME_KEY") == "new"
    wait_for_end(second)


def test_a_worker_that_has_ended_leaves_no_socket_open(monkeypatch):
    monkeypatch.setattr(worker_processes, "_idle", [])
    process_id = worker_id()
    connection = weakref.ref(worker_processes._idle[0].connection)
    os.kill(process_id, signal.SIGKILL)
    deadline = time.monotonic() + 30
    while connection() is not None:
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_an_error_brings_its_traceback_and_a_death_is_not_retried():
    with pytest.raises(ValueError, match=r"(?s)invalid literal.*In a worker process"):
        run_in_worker_process(int, "one")
    with pytest.raises(ResourceError, match="died"):
        run_in_worker_process(os._exit, 1)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run_in_worker_process, [abs] * 6, range(-6, 0))) == [6, 5, 4, 3, 2, 1]


@pytest.mark.parametrize("program", ["/absent/python", "false"])
def test_the_calling_process_does_the_work_if_no_worker_starts(monkeypatch, program):
    monkeypatch.setattr(worker_processes, "_idle", [])
    monkeypatch.setattr(sys, "executable", program)
    assert worker_id() == os.getpid()


def test_a_script_without_a_guard_runs_once_and_leaves_no_worker_when_killed(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import os\n"
        "from camels_lake.execution.worker_processes import run_in_worker_process as in_worker\n"
        "print(in_worker(eval, '__import__(\"os\").getpid()'), flush=True)\n"
        "os.kill(os.getpid(), 9)\n"
    )
    # The output ends only once the worker has closed it too.
    limit = worker_processes.IDLE_SECONDS * 6
    done = subprocess.run([sys.executable, script], capture_output=True, timeout=limit, check=False)
    [line] = done.stdout.splitlines()
    assert (done.returncode, done.stderr) == (-signal.SIGKILL, b"")
    wait_for_end(int(line))
