"""Locks exclude each other where the file system has them, and nothing fails where it has none."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr

from camels_lake.export.files import save_xarray
from camels_lake.runtime.file_locks import supports_locks, try_lock
from camels_lake.sources.web.downloads import download_folder


def test_a_lock_is_busy_until_its_block_ends(tmp_path):
    with try_lock(tmp_path / "lock") as first, try_lock(tmp_path / "lock") as second:
        assert (first, second) == ("acquired", "busy")
    with pytest.raises(KeyError), try_lock(tmp_path / "lock"):
        raise KeyError
    with try_lock(tmp_path / "lock") as state:
        assert state == "acquired"
    assert supports_locks(tmp_path)


def test_a_lack_of_locks_is_not_taken_for_another_process(tmp_path, without_flock):
    with try_lock(tmp_path / "lock") as state:
        assert state == "unsupported"
    assert not supports_locks(tmp_path)


def test_a_download_in_progress_is_not_cleared(tmp_path):
    with download_folder(tmp_path, tmp_path, 1) as first, download_folder(tmp_path, tmp_path, 1):
        assert first.is_dir()
    assert not list(tmp_path.iterdir())


def test_a_lazy_result_is_saved_as_netcdf_without_locks(tmp_path, without_flock):
    result = xr.Dataset({"mass": ("row", np.arange(7.0), {"units": "Msun/h"})}).chunk(row=2)
    save_xarray(result, tmp_path / "result.nc", overwrite=False)
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "result.nc"), result)
    assert [path.name for path in tmp_path.iterdir()] == ["result.nc"]


@pytest.mark.slow
@pytest.mark.server
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
def test_a_whole_analysis_runs_quietly_where_every_library_is_refused_its_locks(tmp_path):
    """HDF5 calls `flock` from C, so the C library's function is replaced in a new process."""
    source = "#include <errno.h>\nint flock(int file, int how) { errno = ENOLCK; return -1; }"
    library, script = tmp_path / "no_flock.so", tmp_path / "script.py"
    compile_library = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(compile_library, input=source, text=True, check=True)
    script.write_text(
        "import pathlib, camels_lake as cl\n"
        "from camels_lake.export.files import save_xarray\n"
        "products = ['snapshot', 'subfind', 'sublink']\n"
        "cl.synthetic.write_archive('source', runs='CV_0', particles=12, products=products)\n"
        "cl.ingest('source', 'lake', progress=False)\n"
        "with cl.cluster(workers=1):\n"
        "    halos = cl.open_lake('lake').catalog('halos', 'GroupMass')\n"
        "    save_xarray(halos, pathlib.Path('halos.nc'), False)\n"
    )
    environment = os.environ | {"LD_PRELOAD": str(library)}
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert (xr.load_dataset(tmp_path / "halos.nc").GroupMass > 0).any()
