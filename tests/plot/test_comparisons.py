"""Pictures of plain arrays, and the comparison of generated with true meshes."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from camels_lake import plot
from tests.helpers.handmade_meshes import SIZE, lognormal, spectra

TRUTH = lognormal(16, count=5)
MODEL = TRUTH + lognormal(16, count=5, seed=1)


def drawn(*arguments, **options):
    from matplotlib.figure import Figure

    return plot.comparison(*arguments, **options, figure=Figure()).axes


@pytest.mark.parametrize("wrap", [np.asarray, da.from_array, xr.DataArray, lambda a: a[None, None]])
def test_an_image_of_an_array(wrap):
    pixels = np.arange(6).reshape(3, 2)
    ax = plot.image(wrap(pixels), size=12, ax=plot.new_figure().axes[0])
    assert_array_equal(ax.images[0].get_array(), pixels.T)
    assert list(ax.images[0].get_extent()) == [0, 12, 0, 8]
    assert "Mpc" in ax.get_xlabel()


def test_an_image_counts_pixels_and_shows_one_map():
    ax = plot.image(TRUTH[0], ax=plot.new_figure().axes[0])
    assert ax.get_xlim() == (0, 16) and "pixels" in ax.get_xlabel()
    with pytest.raises(cl.UsageError, match="one map"):
        plot.image(TRUTH)


def test_the_panels_of_a_comparison():
    result = cl.stats.compare_meshes(MODEL, TRUTH, size=SIZE)
    truth, model, pdfs, power, transfer, correlation = drawn(result, MODEL, TRUTH, example=3)
    assert_array_equal(truth.images[0].get_array().T, TRUTH[3])
    assert_array_equal(model.images[0].get_array().T, MODEL[3])
    assert model.images[0].norm is truth.images[0].norm
    assert truth.get_xlim() == pytest.approx((0, SIZE))
    for stairs, meshes in zip(pdfs.patches, (TRUTH, MODEL), strict=True):
        values, edges, _ = stairs.get_data()
        counts = np.histogram(meshes, edges)[0]
        assert_allclose(values, counts / meshes.size / np.diff(np.log10(edges)))
    assert_allclose(power.lines[1].get_ydata(), np.median(spectra(MODEL), 0)[:7], rtol=1e-5)
    assert_allclose(transfer.lines[0].get_ydata(), result.transfer.median("sample")[:7])
    assert_allclose(correlation.lines[0].get_ydata(), result.correlation.median("sample")[:7])
    assert len(drawn(result.isel(sample=0))) == 4
    for wrong in ({"model": MODEL}, {"model": MODEL, "truth": TRUTH, "example": 5}):
        with pytest.raises(cl.UsageError, match="example"):
            drawn(result, **wrong)


def test_lazy_grids_that_are_not_pairs():
    model, truth = lognormal(8, 3, count=2), da.from_array(lognormal(8, 3, seed=1))
    result = cl.stats.compare_meshes(model, truth, size=SIZE, ndim=3, paired=False)
    axes = drawn(result, model, truth, example=1)
    assert len(axes) == 5 and 1e8 < axes[2].get_xlim()[0] < axes[2].get_xlim()[1] < 1e14
    assert_array_equal(axes[1].images[0].get_array().T, model[1, 0])
