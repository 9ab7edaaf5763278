"""However the planes of a mesh are shared out and batched, the spectrum is the same."""

import pytest
from numpy.testing import assert_allclose, assert_array_equal

from camels_lake.kernels.spectra import paint, spectrum
from tests.helpers import reference_statistics as plain
from tests.helpers.small_lakes import single_box_lake, thread_limit

DATA = plain.sample_box()


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return single_box_lake(tmp_path_factory.mktemp("meshes"), DATA, pieces=2)


@pytest.mark.parametrize("mesh", [96, 97])
def test_meshes_around_the_small_mesh_limit_match_a_plain_fft(lake, mesh):
    expected = plain.spectrum(*plain.positions_and_masses(DATA, "matter"), mesh)
    assert_allclose(lake.power_spectrum(mesh=mesh), expected, rtol=2e-5)


@pytest.mark.parametrize("mesh", [5, 24])
@pytest.mark.parametrize("window", ["ngp", "pcs"])
def test_plane_by_plane_agrees_on_any_number_of_threads(lake, monkeypatch, mesh, window):
    options = {"window": window, "interlaced": True, "multipoles": True, "cross": "dm"}
    batched = lake.power_spectrum("gas", mesh, **options).values
    monkeypatch.setattr(spectrum, "_SMALL_MESH", 0)
    monkeypatch.setattr(paint, "_NODES_PER_CALL", 1)
    results = []
    for count in (1, 3):
        with thread_limit(count):
            results.append(lake.power_spectrum("gas", mesh, **options).values)
    assert_array_equal(*results)
    assert_allclose(results[0], batched, atol=1e-5 * abs(batched).max())
