"""Images around halos."""

import itertools

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

import camels_lake as cl
from camels_lake.errors import UsageError
from camels_lake.kernels.spatial.reach import TargetRegions
from tests.helpers import halo_gas, reference_statistics
from tests.helpers.halo_gas import (
    CENTER,
    EDGE,
    GAS_MASS,
    MEGAPARSECS,
    isothermal_gas,
    planted_y,
    write_galaxy_cluster,
)
from tests.helpers.handmade_snapshots import BOX, random_particles
from tests.helpers.small_lakes import (
    dark_matter,
    in_source_order,
    ingest_and_open,
    particle_reads,
    single_box_lake,
)

arepo, files = halo_gas.arepo, halo_gas.files

FIRST = {"top": 1, "by": "Group_M_Crit200"}
SEVERAL = {"top": 3, "by": "Group_M_Crit200"}


@pytest.fixture
def box(arepo):
    return arepo.sel(snapshot=8).box()


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    """A lake of two runs, each with random particles and a catalog of two halos."""
    root = tmp_path_factory.mktemp("runs")
    for seed in (0, 1):
        write_galaxy_cluster(
            root, random_particles(gas=3000, dm=3000, stars=500, seed=seed), f"CV_{seed}"
        )
    return ingest_and_open(root, cache=None)


def assert_same_image(actual, expected, tolerance=1e-5):
    """Assert that an image is not blank, and that another matches it."""
    expected = np.asarray(expected)
    assert np.nanmax(expected) > 0
    assert_allclose(actual, expected, tolerance, tolerance * 1e-2 * np.nanmax(expected))


@pytest.mark.parametrize(
    ("kernel", "axis", "width", "depth"),
    [
        ("sphere", "x", 1.5, 4),
        ("sphere", "y", 10, 10),
        ("tracers", "y", 3, 1),
        ("cic", "z", 9.9, 2),
    ],
)
def test_a_stamp_is_the_same_region_of_a_map(box, kernel, axis, width, depth):
    fields, options = ["Mtot", "Mstar", "y"], {"width": width, "depth": depth, "kernel": kernel}
    stamps = cl.stats.stamps(box, fields, pixels=12, rotation=axis, **options, **SEVERAL)
    for row, center in enumerate(stamps.center.values):
        maps = cl.stats.maps(box, fields, 12, 1, axis=axis, center=center, **options)
        for name in fields:
            assert_same_image(stamps[name][row], maps[name][0, 0])
            assert stamps[name].units == maps[name].units


def plain_stamp(files, positions, values, center, rotation, width, depth, pixels):
    """Return a stamp by quadrature over all periodic images of all spheres. Lengths are kpc/h."""
    radii, pixel = reference_statistics.radii(positions, files.size), width / pixels
    image = np.zeros((pixels, pixels))
    for turns in itertools.product((-1, 0, 1), repeat=3):
        seen = (files.offsets(center, positions) + files.size * np.array(turns)) @ rotation.T
        near = (abs(seen[:, 2]) < depth / 2) & (abs(seen[:, :2]).max(axis=1) < width / 2 + radii)
        for position, radius, value in zip(seen[near, :2], radii[near], values[near], strict=True):
            (u, v), shares = reference_statistics.sphere_shares(
                (position + width / 2) / pixel, radius / pixel
            )
            of_u, of_v = (u >= 0) & (u < pixels), (v >= 0) & (v < pixels)
            image[np.ix_(u[of_u], v[of_v])] += value * shares[np.ix_(of_u, of_v)]
    return image


def test_random_rotations_equal_a_plain_projection(arepo, files):
    options = {"pixels": 4, "rotation": "random", "where": "id == 5 or id == 20"}
    table = arepo.apply(cl.stats.stamps, fields=["Mgas", "T"], **options).compute()
    for _, stamp in table.groupby("id"):
        stamp, number = stamp.squeeze("row"), stamp.id.item()
        width = 4 * files["Group/Group_R_Crit200"][number]
        view = files["Group/GroupPos"][number], stamp.rotation.values, width, width, 4
        mass, heat = (
            plain_stamp(files, files["Coordinates"], files["Masses"] * factor, *view)
            for factor in (1, files.kelvin)
        )
        assert_same_image(stamp.Mgas, 1e16 * mass / (width / 4) ** 2, 3e-3)
        assert_same_image(stamp["T"], heat / mass, 3e-3)
    assert table.sizes["row"] == 2


def test_the_twin_is_seen_at_the_same_position(box, files):
    options = {"pixels": 4, "rotation": "random", "width": 1, "where": "id == 7"}
    own, twin = (cl.stats.stamps(box, "Mtot", twin=twin, **options) for twin in (False, True))
    positions = files.twin["PartType1/Coordinates"].astype(float)
    view = files["Group/GroupPos"][7], own.rotation.values[0], 1000, 1000, 4
    mass = plain_stamp(files, positions, np.full(len(positions), files.twin_mass), *view)
    assert_same_image(twin.Mtot[0], 1e16 * mass / 250**2, 3e-3)


def test_a_slanted_stamp_that_leaves_the_box_includes_periodic_images(box, files):
    rotation = Rotation.from_rotvec([0.4, 0.9, 0.2]).as_matrix()
    options = {"width": 10, "pixels": 5, "rotation": rotation}
    stamp = cl.stats.stamps(box, "Mstar", **options, **FIRST)
    offsets = files.offsets(stamp.center.values[0] * 1000, files["PartType4/Coordinates"])
    turns = np.array(list(itertools.product((-1, 0, 1), repeat=3)))
    seen = (offsets + files.size * turns[:, None]).reshape(-1, 3) @ rotation.T
    masses = np.tile(files["PartType4/Masses"], len(turns))
    expected, _ = np.histogramdd(seen, (5, 5, 1), [(-5000, 5000)] * 3, weights=masses)
    assert_same_image(stamp.Mstar[0], 1e10 * expected[..., 0] / 2**2)


def test_quarter_turns_transpose_a_stamp(box):
    def stamp(rotation):
        return cl.stats.stamps(box, "Mgas", pixels=9, rotation=rotation, **FIRST).Mgas.values[0]

    assert_same_image(stamp([[0, 1, 0], [-1, 0, 0], [0, 0, 1]]), stamp("z").T[:, ::-1])
    assert_same_image(stamp([[0, 1, 0], [1, 0, 0], [0, 0, -1]]), stamp("z").T)


def test_a_planted_sphere_across_the_boxs_edge(tmp_path):
    write_galaxy_cluster(tmp_path, isothermal_gas(20_000))
    options = {"width": "8 * Group_R_Crit200", "pixels": 64, "rotation": "random"}
    table = (
        ingest_and_open(tmp_path).apply(cl.stats.stamps, fields=["Mgas", "y"], **options).compute()
    )
    assert table.isel(row=1).to_dataarray().isnull().all()
    stamp = table.isel(row=0)
    assert_allclose(stamp.center, CENTER / 1000)
    assert_allclose(stamp.Mgas.sum() * 0.1**2, 1e10 * GAS_MASS, 1e-5)
    assert_allclose(stamp.y.sum() * (100 * MEGAPARSECS) ** 2, planted_y(), 1e-5)
    x = (np.hypot(stamp.u, stamp.v) * stamp.width * 1000 / EDGE).values
    ring = (x > 0.3) & (x < 0.6)
    expected = planted_y() * np.arccos(x[ring]) / (2 * np.pi * x[ring] * (EDGE * MEGAPARSECS) ** 2)
    assert_allclose(stamp.y.values[ring].mean(), expected.mean(), 0.02)


def test_a_halos_rotation_depends_on_the_seed_and_not_on_the_others(box):
    def rotations(**options):
        return cl.stats.stamps(box, "Mstar", pixels=1, rotation="random", **options).rotation.values

    every = rotations()
    assert_array_equal(rotations(where="id == 4")[0], every[4])
    assert not np.allclose(rotations(seed=1), every)
    assert_allclose(np.linalg.det(every), 1)
    assert abs(every.mean(axis=0)).max() < 0.35 and len(np.unique(every[:, 0, 0])) == len(every)


@pytest.mark.parametrize("rows", [20, 40, 30_000])
def test_radii_near_some_boxes_are_exact_wherever_they_reach_one(tmp_path, rows):
    rng = np.random.default_rng(rows)
    positions = reference_statistics.clustered_positions(rng, rows)
    lake = single_box_lake(tmp_path, dark_matter(positions))
    centers, halves = np.vstack([positions[:2], [10, 24_990, 0]]), rng.uniform(100, 900, (3, 3))
    near = TargetRegions(BOX, centers.astype(float), halves)
    actual = in_source_order(lake, "dm", lake.box().stored_radii("PartType1", "cpu", near))
    expected, apart = reference_statistics.radii(positions), abs(positions[:, None] - centers) % BOX
    gaps = np.linalg.norm((np.minimum(apart, BOX - apart) - halves).clip(0), axis=2).min(axis=1)
    kept = (gaps <= expected) | (actual > 0)
    assert_allclose(actual[kept], expected[kept], 1e-6)
    assert rows < 100 or (actual == 0).mean() > 0.2


def test_radii_cached_for_one_view_are_not_used_for_another(tmp_path):
    write_galaxy_cluster(tmp_path, random_particles(gas=20_000))
    box = ingest_and_open(tmp_path, cache=None).box()

    def images():
        views = ({"where": f"id == {n}", "width": width} for n, width in [(0, 2), (1, 2), (0, 6)])
        return [cl.stats.stamps(box, "Mgas", pixels=8, **view).Mgas for view in views]

    with_own = images()
    assert box.radii("gas").all()
    assert_allclose(with_own, images(), 1e-6)


def test_a_catalog_of_many_runs_gives_its_rows(two_runs, tmp_path):
    catalog = two_runs.catalog("halos", ["Group_M_Crit200"]).isel(row=[1, 0, 2])
    options = {"fields": ["Mtot", "Vgas"], "width": 6, "pixels": 8}
    table = two_runs.apply(cl.stats.stamps, catalog=catalog, **options)
    every = two_runs.apply(cl.stats.stamps, **options).isel(row=[1, 0, 2])
    xr.testing.assert_equal(table, every)
    assert table.run.values.tolist() == ["CV_0", "CV_0", "CV_1"]
    assert_array_equal(table.id, catalog.id)
    with particle_reads() as reads:
        again = two_runs.apply(cl.stats.stamps, catalog=catalog, **options | {"fields": "Vgas"})
        assert_array_equal(again.Vgas, table.Vgas)
    assert not reads
    table.to_netcdf(tmp_path / "stamps.nc")
    ax = cl.plot.panel(table.isel(row=0), figure=Figure()).axes[0]
    assert_allclose(ax.images[0].get_extent(), [-3, 3, -3, 3])


def test_a_catalog_that_would_not_line_up_is_refused(two_runs, arepo):
    catalog = two_runs.catalog("halos", [])
    for lake, options, message in [
        (two_runs, {"catalog": catalog.isel(row=[2, 0])}, "Sort the result"),
        (two_runs.sel(run="CV_0"), {"catalog": catalog}, "CV_1 snapshot 61"),
        (two_runs, {"catalog": catalog, "where": "id == 0"}, "not by both"),
        (two_runs, {"catalog": [0, 1]}, "a result of `catalog`"),
        (arepo.nbody, {"catalog": arepo.catalog("halos", [])}, "twin=True"),
    ]:
        with pytest.raises(UsageError, match=message):
            lake.apply(cl.stats.stamps, fields="Mtot", **options)


def test_no_halos_give_no_rows_and_read_nothing(arepo):
    with particle_reads() as reads:
        table = arepo.apply(cl.stats.stamps, fields="Mtot", where="Group_M_Crit200 > 1e16")
        assert table.Mtot.values.shape == (0, 64, 64)
    assert not reads


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 2000}, "from 0 to 25 cMpc/h"),
        ({"depth": "100 * Group_R_Crit200"}, "from 0 to 25 cMpc/h"),
        ({"rotation": 2 * np.eye(3)}, "unit vectors"),
        ({"rotation": "w"}, "x, y, z"),
        ({"pixels": 0}, "whole number"),
        ({"twin": "no"}, "True or False"),
        ({"weight": "Masses"}, "own species and weighting"),
    ],
)
def test_bad_options_are_refused(two_runs, options, message):
    with pytest.raises(UsageError, match=message):
        two_runs.apply(cl.stats.stamps, fields="Mtot", **options)
