"""Statistics and pictures of maps and grids that lie in a GPU's memory."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from camels_lake.kernels import mesh_batches
from camels_lake.kernels.gpu import scheduling
from tests.helpers.handmade_meshes import SIZE, lognormal, spectra


@pytest.mark.parametrize(("side", "ndim"), [(32, 2), (8, 3)])
def test_cupy_arrays(any_gpu, monkeypatch, side, ndim):
    monkeypatch.setattr(mesh_batches, "_PIXELS_PER_BATCH", 300)
    meshes, options = lognormal(side, ndim), {"size": SIZE, "ndim": ndim}
    on_gpu = scheduling.cupy.asarray(meshes * 0.5) * 2
    assert_allclose(cl.stats.mesh_spectrum(on_gpu, **options), spectra(meshes), rtol=1e-5)
    result = cl.stats.compare_meshes(on_gpu, meshes, **options)
    assert isinstance(result.transfer.data, np.ndarray)
    assert_allclose([result.transfer, result.correlation], 1)
    assert_array_equal(result.model_pdf, result.truth_pdf)
    ax = cl.plot.image(on_gpu[(0,) * (ndim - 1)], ax=cl.plot.new_figure().axes[0])
    assert_array_equal(ax.images[0].get_array().T, meshes[(0,) * (ndim - 1)])
