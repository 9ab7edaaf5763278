"""Locks exclude each other where the file system has them, and nothing fails where it has none."""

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
