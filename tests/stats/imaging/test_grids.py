"""Three-dimensional grids, and their power spectra."""

import dask
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from tests.helpers import reference_statistics as plain
from tests.helpers.handmade_snapshots import BOX, A, H
from tests.helpers.small_lakes import (
    dark_matter,
    ingest_and_open,
    memory_limit,
    particle_reads,
    single_box_lake,
    thread_limit,
    write_run,
)

DATA = plain.sample_box(gas=300, dm=343, stars=50, bh=5)
GAS = DATA["PartType0"]
KERNELS = ["sphere", "cic"]


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return single_box_lake(tmp_path_factory.mktemp("grids"), DATA)


def test_sphere_grids_match_quadrature(lake):
    sums = {}
    for kind, fields in DATA.items():
        positions, masses = fields["Coordinates"], 1e10 * plain.masses_of(fields)
        heat = masses * (plain.temperature(GAS) if fields is GAS else 0)
        reach = plain.radii(positions) * (kind in ("PartType0", "PartType1"))
        sums[kind] = plain.deposit_spheres(positions, reach, np.stack([masses, heat], axis=1), 6)
    grids = lake.grids(["Mtot", "T"], 6).compute()
    assert (grids.Mtot.dims, grids.Mtot.dtype) == (("x", "y", "z"), np.float32)
    assert (grids.Mtot.attrs["units"], grids["T"].attrs["units"]) == ("(Msun/h)/(cMpc/h)^3", "K")
    assert_allclose(grids.x, (np.arange(6) + 0.5) * 25 / 6)
    assert_allclose(grids.Mtot, sum(sums.values())[..., 0] / (25 / 6) ** 3, rtol=1e-3)
    assert_allclose(grids["T"], sums["PartType0"][..., 1] / sums["PartType0"][..., 0], rtol=1e-3)


@pytest.mark.parametrize("pixels", [1, 2, 9, 16])
def test_a_cic_grid_has_its_nodes_where_a_spectrum_has_them(lake, pixels):
    grid, voxel = lake.grids("Mtot", pixels, "cic").Mtot, plain.SIZE / pixels
    expected = plain.paint(*plain.positions_and_masses(DATA, "matter"), pixels) * 1e10 / voxel**3
    assert_allclose(grid, expected, rtol=1e-6)
    assert_allclose(grid.z, np.arange(pixels) * voxel, atol=1e-12)


@pytest.mark.parametrize("pixels", [1, 2, 7, 24])
def test_spheres_conserve_mass_and_are_never_negative(lake, pixels):
    grid = lake.grids("Mtot", pixels).Mtot.values
    total = 1e10 * plain.positions_and_masses(DATA, "matter")[1].sum()
    assert_allclose(grid.mean(dtype=float) * plain.SIZE**3, total, rtol=1e-6)
    assert grid.min() >= 0


def test_spheres_wider_than_the_box_overlap_their_own_images(tmp_path):
    positions, masses = np.array([[0.01, 0.99, 0.3], [0.5, 0.5, 0.8]]) * BOX, np.array([1.0, 3.0])
    grid = single_box_lake(tmp_path, dark_matter(positions, Masses=masses)).grids("Mcdm", 5).Mcdm
    expected = plain.deposit_spheres(positions, plain.radii(positions), masses[:, None], 5)
    assert_allclose(grid, expected[..., 0] * 1e10 / 5**3, rtol=2e-3)


def test_a_sphere_of_many_voxels_is_uniform_and_blurred_only_at_its_surface(tmp_path):
    centre, radius = np.array([20.3, 20.9, 21.2]), 16
    positions = np.array([centre, centre + np.array([0, 0, radius])]) * BOX / 50
    lake = single_box_lake(tmp_path, dark_matter(positions, Masses=np.array([1e-10, 0])))
    filled = lake.grids("Mcdm", 50).Mcdm.values * 4 / 3 * np.pi * (radius / 2) ** 3
    apart = np.linalg.norm(np.moveaxis(np.indices(filled.shape), 0, -1) + 0.5 - centre, axis=-1)
    assert_allclose(filled[apart < radius - 1.3], 1, rtol=1e-5)
    assert not filled[apart > radius + 1.3].any()


def test_a_grid_sums_to_its_map(lake):
    grid, image = lake.grids("tau", 10).tau.compute(), lake.maps("tau", 10, 1).tau.values[:, 0]
    assert grid.attrs["units"] == "1/(cMpc/h)"
    assert_allclose(2.5 * np.array([grid.sum("x"), grid.sum("y").T, grid.sum("z")]), image, 1e-3)
    area = (plain.SIZE * A / H * 1000 * plain.KILOPARSEC) ** 2
    assert_allclose(grid.mean() * 25, plain.THOMSON * plain.electrons(GAS).sum() / area, rtol=1e-5)


@pytest.mark.parametrize("kernel", KERNELS)
def test_an_empty_voxel_of_a_mean_is_nan(tmp_path, kernel):
    positions = np.random.default_rng(0).normal(0, 900, (200, 3))
    velocities = np.tile(np.array([0, 30, 40], "f4"), (200, 1))
    lake = single_box_lake(tmp_path, dark_matter(positions, Velocities=velocities))
    grids = lake.grids(["Vcdm", "Mcdm", "Mstar"], 20, kernel).compute()
    assert 0.5 < (grids.Mcdm == 0).mean() < 1 and not grids.Mstar.any()
    assert_allclose(grids.Vcdm, np.where(grids.Mcdm > 0, 50 * A**0.5, np.nan), rtol=1e-6)


@pytest.mark.parametrize("kernel", KERNELS)
def test_bands_and_threads_change_no_voxel(lake, kernel):
    grids = []
    for count in (1, 2, 7):  # bands of 6, 3 and 1 planes
        with thread_limit(count):
            grids.append(lake.grids("Mtot", 23, kernel).Mtot.values)
    assert_array_equal(grids[1:], [grids[0]] * 2)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("seed", range(3))
def test_a_region_is_a_cut_from_the_whole_periodic_grid(lake, kernel, seed):
    rng = np.random.default_rng(seed)
    corner, width = rng.integers(-10, 20, 3), int(rng.integers(1, 25))
    full_grid = lake.grids("Mtot", 25, kernel).Mtot.compute()
    grid = lake.grids("Mtot", width, kernel, center=corner + width / 2, width=width).Mtot
    rows = {axis: (low + np.arange(width)) % 25 for axis, low in zip("xyz", corner, strict=True)}
    cut = full_grid.isel(rows)
    assert_allclose(grid, cut, rtol=1e-5, atol=1e-7 * float(full_grid.max()))
    assert_allclose(grid.y % 25, cut.y, atol=1e-12)


def test_large_grids_are_lazy_chunked_and_computed_once(tmp_path):
    lake = single_box_lake(tmp_path, DATA, cache=True)
    with particle_reads() as reads:
        assert lake.grids("Mtot", 1024).Mtot.data.numblocks[0] > 8
        grid = lake.grids("Mtot", 48, "cic").Mtot
    assert not reads and dask.is_dask_collection(grid)
    first = grid.values
    with particle_reads() as reads:
        assert_array_equal(lake.grids("Mtot", 48, "cic").Mtot[40:43], first[40:43])
    assert not reads


def test_a_grid_that_cannot_fit_is_refused_before_reading(lake):
    refusal = pytest.raises(cl.ResourceError, match="memory")
    with memory_limit(1e9), particle_reads() as reads, refusal:
        lake.grids("Mtot", 1024).Mtot[0].compute()
    assert not reads


@pytest.mark.parametrize("mesh", [9, 16])
def test_the_spectrum_of_a_cic_grid_matches_that_of_the_particles(tmp_path, mesh):
    for seed in range(2):
        write_run(tmp_path, plain.sample_box(seed=seed), f"CV_{seed}")
    lake = ingest_and_open(tmp_path)
    with particle_reads() as reads:
        power = cl.stats.mesh_spectrum(lake.grids("Mtot", mesh, "cic").Mtot)
    direct = lake.power_spectrum(mesh=mesh)
    assert not reads and power.dims == ("run", "k") and power.attrs["window"] == "cic"
    assert_allclose(power, direct, rtol=1e-5)
    for name in ("k", "k_low", "k_high", "modes", "run"):
        assert_array_equal(power[name], direct[name])


def test_the_smoothing_of_a_sphere_grid_stays_in_its_spectrum(lake):
    grid = lake.grids("Mtot", 12).Mtot.compute()
    power, density = cl.stats.mesh_spectrum(grid), grid.values.astype(float)
    assert power.attrs["window"] == "none"
    assert_allclose(
        power, plain.binned_power(np.fft.fftn(density / density.mean() - 1))[2][0], 1e-5
    )


def test_a_spectrum_needs_one_whole_periodic_grid(lake):
    grids, region = lake.grids("Mtot", 8), lake.grids("Mtot", 8, center=[1, 2, 3], width=5)
    for wrong in (grids, grids.Mtot[:4], region.Mtot, np.ones((8, 8, 8))):
        with pytest.raises(cl.UsageError, match="mesh_spectrum"):
            cl.stats.mesh_spectrum(wrong)


def test_a_grid_that_is_already_a_contrast_is_refused(lake):
    grid = lake.grids("Mtot", 8, "cic").Mtot.compute()
    contrast = (grid / grid.mean() - 1).assign_attrs(grid.attrs)
    with pytest.raises(cl.UsageError, match="mean"):
        cl.stats.mesh_spectrum(contrast)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "tracers"}, "kernel"),
        ({"pixels": 5000}, "pixels"),
        ({"width": 3}, "center"),
        ({"slabs": 3}, "slabs"),
        ({"fields": "Density"}, "weighting"),
        ({"fields": "T", "weight": "Volume"}, "weight=.*particle field"),
    ],
)
def test_bad_options_are_refused_at_once(lake, options, message):
    with pytest.raises(cl.LakeError, match=message):
        lake.grids(**{"fields": "Mtot"} | options)
