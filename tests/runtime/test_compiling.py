"""Compiled kernels are cached safely, and run even where their cache cannot be used.

These tests also fail if Numba changes a private interface that `runtime.compiling` uses.
"""

import errno
import os
import shutil
import subprocess
import sys
from unittest import mock

import filelock
import numba
import numpy as np
import pytest
from numba.core.caching import IndexDataCacheFile

from camels_lake.runtime import compiling


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty folder that takes the place of the kernel cache."""
    monkeypatch.setattr(compiling, "kernel_cache_folder", lambda: tmp_path)
    return tmp_path


def double(number):
    return 2 * number


@pytest.mark.parametrize(
    ("call", "code"),
    [("numba.core.caching.IndexDataCacheFile.save", errno.EDQUOT), ("fcntl.flock", errno.ENOLCK)],
)
def test_a_full_quota_or_a_lack_of_locks_only_costs_the_cache(cache_folder, call, code):
    with mock.patch(call, side_effect=OSError(code, os.strerror(code))):
        compiled = compiling.kernel(double)
        assert (compiled(2), compiled(1.5)) == (4, 3)
    assert cache_folder in compiling._unusable_folders


def test_a_kernel_runs_where_no_cache_folder_can_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(compiling, "cache_folder", lambda: tmp_path / "file")
    monkeypatch.setattr(compiling, "kernel_cache_folder", compiling.kernel_cache_folder.__wrapped__)
    assert compiling.kernel_cache_folder() is None
    assert compiling.kernel(double)(2) == 4


@pytest.mark.parametrize("locators", ["", "UserProvidedCacheLocator"])
def test_a_kernel_is_cached_in_its_own_folder_whatever_the_users_settings(
    cache_folder, tmp_path_factory, monkeypatch, locators
):
    users_folder = tmp_path_factory.mktemp("numba")
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(users_folder))
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", locators)
    first, second = compiling.kernel(double), compiling.kernel(double)
    assert first(2) == second(2) == 4
    assert (first.stats.cache_hits.total(), second.stats.cache_hits.total()) == (0, 1)
    assert list(cache_folder.rglob("*.nbi")) and not list(users_folder.rglob("*.nbi"))
    assert numba.njit(cache=True)(double).stats.cache_path.startswith(str(users_folder))


def test_the_cache_is_read_and_written_only_under_the_lock(cache_folder, monkeypatch):
    locked_during = []

    def record_lock(name):
        def access(*_):
            with pytest.raises(filelock.Timeout):
                filelock.FileLock(cache_folder / "lock").acquire(blocking=False)
            locked_during.append(name)

        monkeypatch.setattr(IndexDataCacheFile, name, access)

    record_lock("load")
    record_lock("save")
    assert compiling.kernel(double)(2) == 4
    assert locked_during == ["load", "save"]


def test_processes_that_compile_at_once_all_leave_their_signature_in_the_cache(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, numpy as np\n"
        "from camels_lake.runtime.compiling import kernel\n"
        "@kernel\n"
        "def double(numbers): return 2 * numbers[0]\n"
        "for name in sys.argv[1:]: assert double(np.full(1, 3, name)) == 6\n"
        "print(double.stats.cache_hits.total())\n"
    )
    command, dtypes = [sys.executable, script], ["i4", "i8", "f4", "f8"]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path)}
    processes = [subprocess.Popen([*command, dtype], env=environment) for dtype in dtypes]
    assert [process.wait() for process in processes] == [0] * 4
    hits = subprocess.check_output([*command, *dtypes], env=environment)
    assert int(hits) == 4


def test_a_change_in_a_subfolder_of_the_kernels_starts_a_new_cache(tmp_path, monkeypatch):
    sources = shutil.copytree(compiling._KERNEL_SOURCES, tmp_path / "sources")
    monkeypatch.setattr(compiling, "_KERNEL_SOURCES", sources)
    monkeypatch.setattr(compiling, "cache_folder", lambda: tmp_path)
    find_folder = compiling.kernel_cache_folder.__wrapped__
    before = find_folder()
    assert before.name == compiling.kernel_cache_folder().name
    with (sources / "spatial/cells.py").open("a") as file:
        file.write("# changed\n")
    assert find_folder() != before


def test_inline_helpers_are_compiled_without_reference_counting():
    @compiling.inline
    def allocate():
        return np.zeros(3)[0]

    with pytest.raises((numba.NumbaError, RuntimeError), match="NRT"):
        numba.njit(lambda: allocate())()
