"""Compiled kernels are cached safely, and run even where their cache cannot be used.

These tests also fail if Numba changes a private interface that `runtime.compiling` uses.
"""

import errno
import os
import shutil
import subprocess
import sys
from unittest import mock

import numba
import numpy as np
import pytest

from camels_lake.runtime import compiling


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty folder that takes the place of the kernel cache."""
    monkeypatch.setattr(compiling, "kernel_cache_folder", lambda: tmp_path)
    return tmp_path


def double(number):
    return 2 * number


def cache_hits():
    """Call a new copy of a kernel with two signatures, and return how many the cache had."""
    compiled = compiling.kernel(double)
    assert (compiled(2), compiled(1.5)) == (4, 3)
    return compiled.stats.cache_hits.total()


def test_a_full_quota_only_costs_the_cache(cache_folder):
    with mock.patch("os.replace", side_effect=OSError(errno.EDQUOT, "Disk quota exceeded")):
        assert (cache_hits(), cache_hits()) == (0, 0)
    assert not [path for path in cache_folder.rglob("*") if path.is_file()]


def test_kernels_are_cached_without_locks(cache_folder, without_flock):
    assert (cache_hits(), cache_hits()) == (0, 2)


@pytest.mark.parametrize("size", [0, 100])
def test_a_file_that_a_crash_cut_short_is_replaced(cache_folder, size):
    cache_hits()
    os.truncate(next(cache_folder.rglob("*.nbc")), size)
    assert (cache_hits(), cache_hits()) == (1, 2)


def test_code_from_another_version_of_the_source_file_is_not_used(cache_folder, monkeypatch):
    cache_hits()
    monkeypatch.setattr(compiling._KernelLocator, "get_source_stamp", lambda self: "edited")
    assert (cache_hits(), cache_hits()) == (0, 2)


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
    assert list(cache_folder.rglob("*.nbc")) and not list(users_folder.rglob("*.nbc"))
    assert numba.njit(cache=True)(double).stats.cache_path.startswith(str(users_folder))


@pytest.mark.slow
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
