"""The distribution of pixel values."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from camels_lake.kernels import mesh_batches
from camels_lake.stats.by_name import built_in_statistic
from tests.helpers.handmade_meshes import gaussian, lognormal

MAPS = lognormal(16, count=6)
EDGES = np.geomspace(2e10, 3e11, 12)


def densities(meshes, edges):
    """Return NumPy's counts of each mesh, over its size and the bins' widths."""
    return [np.histogram(m.astype(float), edges)[0] / m.size / np.diff(edges) for m in meshes]


@pytest.mark.parametrize("pixels", [40, 600, 1 << 19])
@pytest.mark.parametrize("meshes", [MAPS, MAPS[:, 3:].astype(">f8"), lognormal(6, 3)])
def test_numpys_histogram_in_any_batches(monkeypatch, meshes, pixels):
    monkeypatch.setattr(mesh_batches, "_PIXELS_PER_BATCH", pixels)
    for field in (meshes, da.from_array(meshes, 4)):
        pdf = cl.stats.mesh_pdf(field, bins=EDGES, ndim=meshes.ndim - 1)
        assert pdf.dims == ("sample", "value") and bool(pdf.chunks) == (field is not meshes)
        assert_allclose(pdf, densities(meshes, EDGES), rtol=1e-14)
    assert_array_equal([pdf.value_low, pdf.value_high], [EDGES[:-1], EDGES[1:]])


def test_edges_nan_and_infinity():
    meshes = np.array([[[0, 1, 1], [3, np.inf, np.nan]], np.full((2, 3), np.nan)], np.float16)
    pdf = cl.stats.mesh_pdf(meshes, bins=[0, 1, 3], ndim=2)
    assert_allclose(pdf, [[1 / 5, 3 / 5 / 2], [np.nan] * 2])
    assert cl.stats.mesh_pdf(meshes, bins=3, ndim=2).value_high.values.tolist() == [1, 2, 3]
    assert cl.stats.mesh_pdf(meshes[:0], bins=3, ndim=2).shape == (0, 3)


@pytest.mark.parametrize(
    ("meshes", "scale"),
    [(MAPS, "log"), (np.log10(MAPS), "linear"), (gaussian(16), "linear"), (MAPS * 0, "linear")],
)
def test_a_number_of_bins_spans_the_values(meshes, scale):
    pdf = cl.stats.mesh_pdf(meshes, bins=9)
    assert pdf.value.scale == scale
    assert_allclose((pdf * (pdf.value_high - pdf.value_low)).sum("value"), 1)


def test_a_job_or_command_that_names_it_is_told_what_to_do():
    with pytest.raises(cl.UsageError, match="takes maps or grids"):
        built_in_statistic("mesh_pdf")


def test_limits_and_density_per_dex():
    pdf = cl.stats.mesh_pdf(MAPS, bins=6, limits=(1e10, 1e13), per_dex=True)
    assert_allclose(pdf, densities(np.log10(MAPS, dtype=float), np.linspace(10, 13, 7)))
    assert pdf.units == "dex^-1"


@pytest.mark.parametrize(
    ("field", "options", "message"),
    [
        (da.from_array(MAPS), {"bins": 5}, "limits="),
        (MAPS, {"bins": [3, 2]}, "rising"),
        (MAPS, {"bins": 10**9}, "1 to 1,000"),
        (MAPS, {"bins": EDGES, "log": True}, "no effect"),
        (MAPS, {"bins": 3, "limits": (0, 1), "log": True}, "cannot start"),
        (MAPS, {"bins": [0, 1], "per_dex": True}, "above 0"),
    ],
)
def test_bad_bins_are_refused(field, options, message):
    with pytest.raises(cl.UsageError, match=message):
        cl.stats.mesh_pdf(field, **options)
