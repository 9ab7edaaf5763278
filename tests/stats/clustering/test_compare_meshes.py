"""Generated meshes against true ones."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import camels_lake as cl
from tests.helpers.handmade_meshes import SIZE, contrast, gaussian, lognormal, spectra, spectrum

TRUTH = lognormal(32, count=4)


@pytest.mark.parametrize(("side", "ndim"), [(32, 2), (10, 3)])
def test_the_definitions(side, ndim):
    truth = lognormal(side, ndim)
    model = truth + 2 * lognormal(side, ndim, seed=1)
    result = cl.stats.compare_meshes(model, truth, size=SIZE, ndim=ndim)
    cross = [spectrum(contrast(a), contrast(b))[2] for a, b in zip(model, truth, strict=True)]
    of_model, of_truth = spectra(model), spectra(truth)
    assert_allclose([result.model_power, result.truth_power], [of_model, of_truth], rtol=1e-5)
    assert_allclose(result.transfer, np.sqrt(of_model / of_truth), rtol=1e-5)
    assert_allclose(result.correlation, cross / np.sqrt(of_model * of_truth), atol=1e-5)
    edges = np.geomspace(float(truth.min()), float(model.max()), 51)
    for pdfs, meshes in ((result.model_pdf, model), (result.truth_pdf, truth)):
        assert_allclose(pdfs[1], np.histogram(meshes[1], edges, density=True)[0])
    assert result.transfer.units == result.correlation.units == "1"


def test_a_planted_amplitude_and_noise_come_back():
    truth, noise = (gaussian(64, count=20, seed=seed, slope=0) for seed in (0, 1))
    model = 3 * (0.8 * truth + 0.6 * noise)
    result = cl.stats.compare_meshes(model, truth, size=SIZE, contrast=False).isel(k=slice(8, 31))
    assert_allclose(result.transfer.mean("sample"), 3, rtol=0.05)
    assert_allclose(result.correlation.mean("sample"), 0.8, rtol=0.05)


@pytest.mark.parametrize("wrap", [np.asarray, da.from_array])
def test_samples_that_are_not_pairs(wrap):
    model, truth = lognormal(32, count=3, seed=1), TRUTH.copy()
    truth[3] = np.nan
    with pytest.raises(cl.UsageError, match="paired=False"):
        cl.stats.compare_meshes(model, truth, size=SIZE)
    truth = wrap(truth.reshape(2, 2, 32, 32))
    result = cl.stats.compare_meshes(model, truth, size=SIZE, paired=False)
    assert_allclose(result.transfer**2, spectra(model) / spectra(TRUTH[:3]).mean(0), rtol=1e-5)
    assert "correlation" not in result and result.truth_pdf.dims == ("truth_sample", "value")


def test_several_models_of_each_truth_and_an_empty_one(tmp_path):
    models = np.array([TRUTH, TRUTH * 0 + 1])
    result = cl.stats.compare_meshes(da.from_array(models), TRUTH, size=SIZE, ndim=2)
    assert result.transfer.chunks and result.model_pdf.chunks
    result.to_netcdf(tmp_path / "result.nc")
    saved = xr.load_dataset(tmp_path / "result.nc")
    assert_allclose([saved.transfer[0], saved.correlation[0]], 1)
    assert (saved.transfer[1] == 0).all() and saved.correlation[1].isnull().all()
    assert_allclose((saved.truth_pdf * (saved.value_high - saved.value_low)).sum("value"), 1)
