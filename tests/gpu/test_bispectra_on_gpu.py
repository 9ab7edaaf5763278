"""Bispectra on the GPU agree with the CPU's, are checked first, and stay within their memory."""

import numpy as np
import pytest

import camels_lake as cl
from camels_lake.kernels.gpu import bispectrum, scheduling, self_check, spectrum
from camels_lake.store.arrays.columns import ColumnReader

BY_ANGLE = {"k1": [2.0, 5.0], "k2": [3.0, 5.0]}


@pytest.mark.usefixtures("any_gpu")
@pytest.mark.parametrize(
    "options",
    [
        {"mesh": 24},
        {"mesh": 21, "bins": 9, "interlaced": True, "remove_shot_noise": True},
        {"mesh": 24, "species": "dm", "remove_shot_noise": True, **BY_ANGLE},
        {"mesh": 40, "species": ["gas", "subhalos"], "redshift_space": True, **BY_ANGLE},
    ],
    ids=str,
)
def test_both_devices_agree(lake, options, monkeypatch):
    monkeypatch.setattr(bispectrum, "_BLOCK_NODES", 2000)
    gpu, cpu = (
        lake.apply(cl.stats.bispectrum, device=name, **options).compute() for name in ("gpu", "cpu")
    )
    for name in ("B", "Q"):
        assert np.isfinite(cpu[name]).all()
        floor = 1e-5 * float(abs(cpu[name]).median())
        np.testing.assert_allclose(gpu[name], cpu[name], rtol=5e-5, atol=floor)


def test_a_gpu_that_multiplies_wrongly_is_refused_unread(lake, simulated_gpu, monkeypatch):
    right = bispectrum._product_sums
    monkeypatch.setattr(bispectrum, "_product_sums", lambda factors: right(factors[::-1]))
    monkeypatch.setattr(self_check, "_passed", set())
    monkeypatch.setattr(ColumnReader, "read", None)
    with pytest.raises(cl.ResourceError, match="its bispectra differ"):
        lake.apply(cl.stats.bispectrum, mesh=24, device="gpu").compute()


@pytest.mark.parametrize("options", [{}, {"k1": 25.0, "k2": 30.0}], ids=str)
def test_it_stays_within_its_budget_and_leaves_nothing(lake, simulated_gpu, monkeypatch, options):
    asked = []
    monkeypatch.setattr(spectrum, "_BLOCK_BYTES", 0)
    monkeypatch.setattr(
        scheduling, "require_memory", lambda need, size, _: asked.append(need(size))
    )
    lake.apply(
        cl.stats.bispectrum, mesh=96, remove_shot_noise=True, device="gpu", **options
    ).compute()
    assert 4 * 96**3 < simulated_gpu.peak < asked[0]
    assert simulated_gpu.used == 0


def test_a_mesh_too_large_for_the_gpu_is_refused_unread(lake, simulated_gpu, monkeypatch):
    simulated_gpu.capacity = 1_900_000_000
    monkeypatch.setattr(ColumnReader, "read", None)
    with pytest.raises(cl.ResourceError, match=r"mesh=4000 needs .* on the GPU"):
        lake.apply(cl.stats.bispectrum, mesh=4000, device="gpu", **BY_ANGLE).compute()
