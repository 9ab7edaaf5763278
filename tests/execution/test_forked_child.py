"""A process that is forked after the package was used computes as its parent does."""

import multiprocessing

import numpy as np
import pytest

import camels_lake as cl
from camels_lake.runtime.threads import thread_map
from camels_lake.sources.products.rockstar_text import read_rockstar_text
from tests.helpers.source_and_lake import SourceAndLake


def ingest_and_sweep(root):
    """Use every kind of thread pool in a new lake below `root`, and return its spectra."""
    site = SourceAndLake(root)
    site.write("CV_0"), site.write("CV_1")
    site.ingest(fields="mass")
    (root / "list").write_text("#ID Mvir\n7 1.5e12\n")
    assert read_rockstar_text(root / "list")[1]["Mvir"].tolist() == [1.5e12]
    assert list(thread_map(abs, [-1, -2, -3])) == [1, 2, 3]
    return cl.open_lake(site.lake, cache=False).power_spectrum(mesh=8).values


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_ingests_and_sweeps(tmp_path):
    expected = ingest_and_sweep(tmp_path / "parent")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        actual = pool.apply_async(ingest_and_sweep, [tmp_path / "child"]).get(timeout=120)
    np.testing.assert_array_equal(actual, expected)
