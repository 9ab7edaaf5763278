"""The plot of a bispectrum over the shapes of its triangles."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from tests.helpers.reference_statistics import sample_box
from tests.helpers.small_lakes import single_box_lake


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    lake = single_box_lake(tmp_path_factory.mktemp("shapes"), sample_box(50, 64, 0, 0))
    return lake.apply(cl.stats.bispectrum, mesh=12, bins=[0.2, 0.5, 0.9, 1.4])


@pytest.mark.parametrize(("k1", "low"), [(None, 0.9), (0.5, 0.5)])
def test_each_triangle_of_one_longest_side_is_a_cell_between_its_edges(result, k1, low):
    ax = cl.plot.triangles(result.Q, k1=k1, ax=cl.plot.new_figure().axes[0])
    chosen, [cells] = result.Q.sel(triangle=np.isclose(result.k1_low, low)), ax.collections
    assert_array_equal(cells.get_array(), chosen)
    found = [path.get_extents().extents for path in cells.get_paths()]
    edges = [chosen[name] / chosen.k1 for name in ("k3_low", "k2_low", "k3_high", "k2_high")]
    assert_allclose(found, np.transpose(edges))
    assert cells.colorbar.ax.get_ylabel() == "reduced bispectrum"


def test_other_arrays_and_absent_shells_are_refused(result):
    for values in (result, result.B.expand_dims(other=2), result.B.drop_vars("k2_low")):
        with pytest.raises(cl.UsageError, match="over `triangle` alone"):
            cl.plot.triangles(values)
    for k1 in (1.5, "1", [0.3, 0.6], np.nan):
        with pytest.raises(cl.UsageError, match=r"run from 0\.2 to 1\.4"):
            cl.plot.triangles(result.B, k1=k1)
