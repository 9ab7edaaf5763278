"""The spline kernel against quadrature, and the coarse levels that take large particles."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from camels_lake.kernels.backends.cpu import BLOCK_BYTES
from camels_lake.kernels.imaging.footprints import PixelWindow
from camels_lake.kernels.imaging.levels import plan_levels
from camels_lake.runtime.memory import memory
from tests.helpers import reference_statistics as plain
from tests.helpers.halo_gas import CENTER, write_galaxy_cluster
from tests.helpers.handmade_snapshots import BOX, DM_MASS, A
from tests.helpers.small_lakes import dark_matter, ingest_and_open, single_box_lake, thread_limit

POSITIONS = plain.clustered_positions(np.random.default_rng(0), 7**3)
RADII = plain.radii(POSITIONS)
MASSES = np.full((len(POSITIONS), 1), 1e10 * DM_MASS)
VELOCITIES = np.random.default_rng(1).normal(0, 100, POSITIONS.shape).astype("f4")
SPEEDS = plain.speed({"Velocities": VELOCITIES})[:, None]


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return single_box_lake(
        tmp_path_factory.mktemp("spline"), dark_matter(POSITIONS, Velocities=VELOCITIES)
    )


def lone_particle(root, centre, radius):
    """Return a lake with one particle of unit mass, whose massless neighbour is at `radius`."""
    positions = np.array([centre, np.add(centre, [0, 0, radius])], float)
    return single_box_lake(root, dark_matter(positions, Masses=np.array([1e-10, 0])))


def relative_norm(actual, expected):
    """Return the norm of the difference of two arrays, relative to that of the expected one."""
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


# Up to a radius of 5 pixels, a spline is integrated over each. Just above, its level is coarsest.
@pytest.mark.parametrize(
    ("radius", "error"), [(0.3, 1e-4), (1.7, 1e-4), (4.9, 2e-4), (5.1, 2.5e-2), (26, 2.5e-2)]
)
@pytest.mark.parametrize("centre", [(30.9, 33.15), (0.1, 60.7)])
def test_one_spline_keeps_its_mass_centre_and_width(tmp_path, radius, error, centre):
    pixels = 61
    pixel = BOX / pixels
    lake = lone_particle(tmp_path, np.array([*centre, 1]) * pixel, radius * pixel)
    image = lake.maps("Mcdm", pixels, 1, "spline", axis="z").Mcdm.values[0, 0] * (pixel / 1000) ** 2
    position, one = np.array([centre]) * pixel, np.ones((1, 1))
    expected = plain.deposit_spheres(position, [radius * pixel], one, pixels, plain.spline_shares)[
        ..., 0
    ]
    assert relative_norm(image, expected) < error
    assert image.sum(dtype=float) == pytest.approx(1, rel=1e-6)
    apart = (np.indices(image.shape) + 0.5 - np.reshape(centre, (2, 1, 1)) + 30.5) % 61 - 30.5
    assert_allclose((apart * (image - expected)).sum(axis=(1, 2)), 0, atol=2e-4 * radius)
    assert_allclose(*((apart**2 * shares).sum(axis=(1, 2)) for shares in (image, expected)), 0.05)
    reach = radius if radius <= 5 else 1.7 * radius
    assert image.min() >= 0 and not image[np.hypot(*apart) > reach + 0.8].any()


@pytest.mark.parametrize(("pixels", "error"), [(7, 1e-4), (47, 2e-2)])
def test_maps_and_means_match_quadrature(lake, pixels, error):
    values = np.hstack([MASSES, MASSES * SPEEDS])
    sums = plain.project(POSITIONS, RADII, values, pixels, 2, [1], plain.spline_shares)
    maps = lake.maps(["Mcdm", "Vcdm"], pixels, 2, "spline", axis="y").compute()
    assert maps.attrs["kernel"] == "spline"
    assert plain.relative_rms(maps.Mcdm, sums[..., 0] * (pixels / plain.SIZE) ** 2) < error
    assert plain.relative_rms(maps.Vcdm, sums[..., 1] / sums[..., 0]) < error


@pytest.mark.parametrize(("pixels", "error"), [(5, 1e-3), (23, 2e-2)])
def test_grids_match_quadrature(tmp_path, pixels, error):
    positions = np.array([[0.01, 0.97, 0.3], [0.2, 0.1, 0.45], [0.9, 0.1, 0.2]]) * BOX
    lake = single_box_lake(tmp_path, dark_matter(positions))
    masses = MASSES[:3] * (pixels / plain.SIZE) ** 3
    reach = plain.radii(positions)
    expected = plain.deposit_spheres(positions, reach, masses, pixels, plain.spline_shares)
    assert relative_norm(lake.grids("Mcdm", pixels, "spline").Mcdm.values, expected[..., 0]) < error


@pytest.mark.parametrize("pixels", [1, 2, 17, 64, 211, 600])
def test_maps_conserve_each_slabs_mass_with_any_number_of_pixels(lake, pixels):
    image = lake.maps("Mcdm", pixels, 3, "spline").Mcdm.values
    counts = [np.bincount((POSITIONS[:, axis] * 3 // BOX).astype(int)) for axis in range(3)]
    totals = image.mean(axis=(2, 3), dtype=float) * plain.SIZE**2
    assert_allclose(totals, np.array(counts) * MASSES[0], rtol=1e-6)
    assert image.min() >= 0


def test_a_grid_conserves_mass_whatever_its_bands(lake):
    grids = []
    for count in (1, 7):
        with thread_limit(count):
            grids.append(lake.grids("Mcdm", 37, "spline").Mcdm.values)
    assert_array_equal(*grids)
    assert_allclose(grids[0].mean(dtype=float) * plain.SIZE**3, MASSES.sum(), rtol=1e-6)
    image = lake.maps("Mcdm", 37, 1, "spline", axis="z").Mcdm[0, 0]
    assert plain.relative_rms(grids[0].mean(axis=2) * plain.SIZE, image) < 1e-3


@pytest.mark.parametrize(("width", "corner"), [(1, (7, 3, 40)), (19, (-6, 41, 2)), (49, (3, 4, 5))])
def test_a_region_is_a_cut_from_the_whole_box(lake, width, corner):
    view = {"center": (np.array(corner) + width / 2) / 2, "width": width / 2}
    cut = np.ix_(*((low + np.arange(width)) % 50 for low in corner))
    whole_box = lake.maps("Mcdm", 50, 1, "spline", axis="z").Mcdm.values[0, 0]
    image = lake.maps("Mcdm", width, 1, "spline", axis="z", depth=25, **view).Mcdm.values[0, 0]
    assert plain.relative_rms(image, whole_box[cut[:2]][..., 0]) < 1.5e-2


def test_a_grids_region_sums_to_its_map(tmp_path):
    lake = lone_particle(tmp_path, [100, 24_900, 300], 1500)
    view = {"kernel": "spline", "center": (0.5, 0, 0.2), "width": 5}
    grid = lake.grids("Mcdm", 31, **view).Mcdm.values
    image = lake.maps("Mcdm", 31, 1, axis="z", **view).Mcdm.values[0, 0]
    assert_allclose(grid.mean(dtype=float) * 5**3, 1, rtol=1e-6)
    assert relative_norm(grid.mean(axis=2) * 5, image) < 1e-3


@pytest.mark.parametrize(("kernel", "column"), [("spline", 6 / np.pi), ("sphere", 1.5 / np.pi)])
def test_a_deep_zoom_sees_a_particles_central_column(tmp_path, kernel, column):
    lake = lone_particle(tmp_path, [9000, 9000, 9000], 5000)
    image = lake.maps("Mcdm", 9, 1, kernel, center=[9, 9, 9], width=0.01, axis="z").Mcdm
    assert_allclose(image, column / 5**2, rtol=1e-2)


def test_a_mean_is_nan_exactly_where_there_is_no_mass(tmp_path):
    positions = np.random.default_rng(0).normal(0, 900, (200, 3))
    velocities = np.tile(np.array([0, 30, 40], "f4"), (200, 1))
    lake = single_box_lake(tmp_path, dark_matter(positions, Velocities=velocities))
    maps, grids = lake.maps, lake.grids
    for result in (maps(["Vcdm", "Mcdm"], 301, 2, "spline"), grids(["Vcdm", "Mcdm"], 71, "spline")):
        result = result.compute()
        assert 0.5 < (result.Mcdm == 0).mean() < 1
        assert_allclose(result.Vcdm, np.where(result.Mcdm > 0, 50 * A**0.5, np.nan), rtol=1e-6)


def test_a_stamp_is_the_same_region_of_a_map(tmp_path):
    write_galaxy_cluster(tmp_path, plain.sample_box(gas=500, dm=512, stars=50, bh=5))
    box, view = ingest_and_open(tmp_path).box(), {"width": 9, "pixels": 45, "kernel": "spline"}
    stamp = cl.stats.stamps(box, ["Mtot", "T"], where="id == 0", **view)
    maps = cl.stats.maps(box, ["Mtot", "T"], slabs=1, axis="z", center=CENTER / 1000, **view)
    for name in maps:
        assert plain.relative_rms(stamp[name][0], maps[name][0, 0]) < 1e-3


@pytest.mark.parametrize("pixels", [8, 509, 1024, 16_384])
def test_no_level_holds_a_spline_of_more_than_five_cells(pixels):
    levels = plan_levels(PixelWindow(1.0, (0.0, 0.0, 0.0), 1.0, pixels), "spline", 1.0)
    largest = [min(level.up_to, pixels) * level.cells_per_pixel for level in levels]
    assert max(largest) == pytest.approx(5)
    assert sum(level.cells**2 for level in levels) < 2.1 * (pixels + 10) ** 2


@pytest.mark.parametrize("radius", [31, 120, 260])
def test_a_sphere_of_very_many_pixels_keeps_its_rim(tmp_path, radius):
    pixels, centre = 541, np.array([[10.3, 270.8, 1]])
    pixel = BOX / pixels
    lake = lone_particle(tmp_path, centre[0] * pixel, radius * pixel)
    image = lake.maps("Mcdm", pixels, 1, axis="z").Mcdm.values[0, 0] * (pixel / 1000) ** 2
    expected = plain.deposit_spheres(
        centre[:, :2] * pixel, [radius * pixel], np.ones((1, 1)), pixels
    )
    assert relative_norm(image, expected[..., 0]) < 1e-3
    assert image.sum(dtype=float) == pytest.approx(1, rel=1e-6)
    apart = (np.indices(image.shape) + 0.5 - centre[0, :2, None, None] + 270.5) % 541 - 270.5
    assert not image[np.hypot(*np.maximum(abs(apart) - 0.5, 0)) > radius + 1e-3].any()


def test_a_heavy_sphere_leaves_the_mean_beyond_its_rim_alone(tmp_path):
    # Each particle reaches the other, so both radii are 3 Mpc/h, or 960 pixels.
    positions = np.array([[9000.0, 9000, 9000], [12_000, 9000, 9000]])
    velocities = np.array([[0, 0, 1000], [0, 0, 10]], "f4")
    data = dark_matter(positions, Masses=np.array([1e3, 1.0]), Velocities=velocities)
    view = {"center": (12, 9, 9), "width": 0.1, "axis": "z"}
    speeds = single_box_lake(tmp_path, data).maps("Vcdm", 32, 1, **view).Vcdm.values[0, 0] / A**0.5
    assert (speeds[:15] > 900).all()
    assert_allclose(speeds[16:], 10, rtol=1e-4)


@pytest.mark.parametrize("kernel", ["sphere", "spline"])
def test_the_declared_memory_of_fine_maps_is_close_to_the_real(lake, kernel):
    box, options = lake.box(), {"fields": "Mcdm", "pixels": 400, "slabs": 10, "kernel": kernel}
    cl.stats.maps(box, **options | {"slabs": 1})  # compiles
    with thread_limit(1), mock.patch.object(memory, "reserve", wraps=memory.reserve) as reserve:
        tracemalloc.start()
        cl.stats.maps(box, **options)
        real = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    declared = max(call.args[0] for call in reserve.call_args_list)
    assert real < declared < 1.3 * real + BLOCK_BYTES


def test_fine_sphere_maps_match_quadrature(lake):
    expected = plain.project(POSITIONS, RADII, MASSES * (100 / plain.SIZE) ** 2, 100, 1, [2])
    assert plain.relative_rms(lake.maps("Mcdm", 100, 1, axis="z").Mcdm, expected[..., 0]) < 2e-4
