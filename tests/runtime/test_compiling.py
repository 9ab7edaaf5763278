"""Kernels run even where their cache cannot be used."""

import errno
import os
from unittest import mock

import pytest

from camels_lake.runtime import compiling


@pytest.mark.parametrize(
    ("call", "code"),
    [("numba.core.caching.IndexDataCacheFile.save", errno.EDQUOT), ("fcntl.flock", errno.ENOLCK)],
)
def test_a_full_quota_or_a_lack_of_locks_only_costs_the_cache(tmp_path, call, code):
    with (
        mock.patch.object(compiling, "kernel_cache_folder", lambda: tmp_path),
        mock.patch(call, side_effect=OSError(code, os.strerror(code))),
    ):
        double = compiling.kernel(lambda number: 2 * number)
        assert (double(2), double(1.5)) == (4, 3)
    assert tmp_path in compiling._unusable
