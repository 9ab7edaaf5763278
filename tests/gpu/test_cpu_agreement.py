"""Spectra, radii, maps and grids on the GPU agree with those on the CPU."""

import numpy as np
import pytest

import camels_lake as cl
from camels_lake.kernels import blocks
from camels_lake.schema.maps import MAP_FIELDS

pytestmark = pytest.mark.usefixtures("any_gpu")


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setitem(blocks.ROWS_PER_BLOCK, "gpu", 3000)


def on_both(query, *arguments, **options):
    """Return the results of a query on the GPU and on the CPU, in that order."""
    return (query(*arguments, device=name, **options).compute() for name in ("gpu", "cpu"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mesh": 2},
        {"mesh": 15, "window": "ngp"},
        {"mesh": 160},
        {"mesh": 21, "window": "tsc", "interlaced": True},
        {"window": "pcs", "interlaced": True, "remove_shot_noise": True},
        {"redshift_space": True, "multipoles": True},
        {"species": ["gas", "dm", "bh"], "cross": "gas", "cross_weight": "ElectronPressure*Volume"},
        {"species": "gas", "weight": "HIMass"},
        {"species": "stars", "wind": False},
        {"species": "subhalos", "mesh": 24},
        {"species": "halos", "mesh": 33, "cross": "dm"},
    ],
    ids=str,
)
def test_spectra(lake, options):
    gpu, cpu = on_both(lake.power_spectrum, **options)
    scale = abs(cpu.sel(ell=0) if "ell" in cpu.dims else cpu) + abs(cpu.shot_noise)
    scale = scale.max("k") / 10 if "cross" in options else scale  # which passes through zero
    assert np.isfinite(cpu).all()
    assert (abs(gpu - cpu) < 2e-5 * scale).all()
    assert np.array_equal(gpu.modes, cpu.modes)


def test_the_spectrum_of_float32_positions(lake):
    np.testing.assert_allclose(*on_both(lake.nbody.power_spectrum), rtol=2e-5)


@pytest.mark.parametrize("species", ["gas", "dm", "bh"])
def test_radii_are_exact(lake, species):
    assert np.array_equal(*on_both(lake.box().radii, species))


def assert_same_pictures(gpu, cpu):
    """Assert that two datasets of maps or grids are not empty, and agree to rounding."""
    for name in cpu:
        assert np.nanmax(abs(cpu[name])) > 0
        # Flows in opposite directions cancel in some pixels, and their rounding errors do not.
        floor = (1e-7 if name == "kSZ" else 1e-9) * np.nanmax(abs(cpu[name]))
        np.testing.assert_allclose(gpu[name], cpu[name], rtol=2e-5, atol=floor, err_msg=name)


@pytest.mark.parametrize(
    "options",
    [
        {"fields": list(MAP_FIELDS), "slabs": 3},
        {"fields": "Mtot", "pixels": 1},
        {"fields": "kSZ", "axis": ["z", "x"], "kernel": "cic"},
        {"fields": "Mtot", "pixels": 70, "axis": "y"},
        {"fields": ["Mstar", "Mgas"], "kernel": "cic", "wind": False},
        {"fields": "Mtot", "kernel": "tracers", "slabs": 2},
        {"fields": "Mtot", "center": (4.8, 0.1, 2), "width": 4.6, "depth": 2},
        {"fields": "Mgas", "kernel": "tracers", "center": (4.8, 0.1, 2), "width": 1.3, "pixels": 9},
        {"fields": "StellarAge", "species": "stars", "weight": "Masses"},
    ],
    ids=lambda options: str(list(options.values())[1:]),
)
def test_maps(lake, options):
    assert_same_pictures(*on_both(lake.maps, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"fields": ["Mtot", "T"], "pixels": 12},
        {"fields": "Mtot", "kernel": "cic"},
        {"fields": "Mgas", "center": (0, 4.9, 1), "width": 2},
    ],
    ids=str,
)
def test_grids(lake, options):
    assert_same_pictures(*on_both(lake.grids, **options))


def test_a_field_of_the_users_runs_on_the_gpu(lake):
    @cl.derived_field(units="keV cm^2", system="physical")
    def EntropyOnGpu(Temperature, ElectronDensity):
        return np.where(ElectronDensity > 0, Temperature / (ElectronDensity + 1e-9) ** (2 / 3), 0)

    assert_same_pictures(*on_both(lake.maps, "EntropyOnGpu", weight="Masses"))


def test_a_field_that_cupy_cannot_run_is_computed_on_the_host(lake):
    @cl.derived_field(units="1")
    def Tabulated(Temperature):
        return np.interp(Temperature, np.array([1e3, 1e5, 1e8]), np.array([1.0, 5.0, 2.0]))

    assert_same_pictures(*on_both(lake.maps, "Tabulated", weight="Masses"))


def test_both_devices_share_the_cache_and_a_result_says_which_made_it(lake_path, tmp_path):
    lake = cl.open_lake(lake_path, cache=tmp_path)
    first = lake.power_spectrum(device="auto", record_device=True).compute()
    again = lake.power_spectrum(device="cpu", record_device=True).compute()
    assert first["device"].item() == again["device"].item() == "gpu"
    assert np.array_equal(first, again)
    other = lake.power_spectrum(mesh=8, device="cpu", record_device=True).compute()
    assert other["device"].item() == "cpu"
