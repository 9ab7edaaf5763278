"""kNN-CDFs, the void probability and counts in spheres, against cKDTree and Poisson's law."""

import importlib
from unittest import mock

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.spatial import cKDTree

import camels_lake as cl
from camels_lake.kernels.spatial.spheres import count_filled_spheres
from camels_lake.kernels.spatial.tree import build_tree
from tests.helpers import two_suites
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.handmade_snapshots import A
from tests.helpers.small_lakes import VOLUME, ingest_and_open, thread_limit

SIZE = 25.0
RADII = np.geomspace(0.05, SIZE / 2, 23)
CATALOGS = {
    "CV_0": random_halos(600, 0),
    "CV_1": random_halos(12_000, 1),
    "CV_2": random_halos(3, 2),
    "CV_3": random_halos(0),
}
knn = cl.stats.nearest_neighbours


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    root = tmp_path_factory.mktemp("neighbours")
    for run, catalog in CATALOGS.items():
        write_catalog(product_folder(root / "release", "FOF_Subfind", run, volume=VOLUME), catalog)
    return ingest_and_open(root)


def query_points(count, seed=0):
    return np.random.default_rng(seed).random((count, 3))


def spheres_with_at_least(positions, centres, radii, most):
    """Return cKDTree's counts over (k - 1, radius), for centres in fractions of the box."""
    tree = cKDTree(positions % SIZE, boxsize=SIZE)
    distances = tree.query(centres * SIZE, list(range(1, most + 1)))[0]
    return np.array([np.sort(column).searchsorted(radii, "right") for column in distances.T])


def tree_of(positions, size):
    return build_tree(lambda start, stop: positions[start:stop], [(0, len(positions))], size)


def layout(name, count):
    """Return points in Mpc/h that are hard for a tree in some way."""
    random = np.random.default_rng(count)
    points = random.uniform(0, SIZE, (count, 3))
    if name == "cluster across a corner":
        points[::2] = random.normal(size=points[::2].shape) * random.random((len(points[::2]), 1))
    elif name == "coincident":
        points = points[np.arange(count) % 7]
    elif name == "sheet":
        points[:, 1] = 0
    return points


@pytest.mark.parametrize(
    ("name", "count", "queries", "most"),
    [
        ("uniform", 1, 1, 1),
        ("uniform", 5, 999, 9),
        ("uniform", 16, 16, 16),
        ("uniform", 17, 2500, 3),
        ("uniform", 30_000, 50, 2),
        ("cluster across a corner", 5000, 6001, 8),
        ("cluster across a corner", 1500, 100, 1000),
        ("coincident", 400, 700, 70),
        ("sheet", 300, 3000, 5),
    ],
)
def test_the_counts_of_spheres_equal_those_of_ckdtree(name, count, queries, most):
    points, centres = layout(name, count), query_points(queries)
    for radii in (RADII, RADII[:12], RADII[-1:]):
        found = count_filled_spheres(tree_of(points, SIZE), tree_of(centres, 1.0), radii, most)
        assert_array_equal(found, spheres_with_at_least(points, centres, radii, most))


def test_a_sphere_includes_its_surface_across_the_edge_of_the_box():
    tree, centre = tree_of(np.array([[30.0, 8, 8], [4, 8, 8]]), 32.0), np.array([[0, 0.25, 0.25]])
    found = count_filled_spheres(tree, tree_of(centre, 1.0), np.array([1.999, 2, 3.999, 4]), 3)
    assert found.tolist() == [[0, 1, 1, 1], [0, 0, 0, 1], [0, 0, 0, 0]]


@pytest.mark.parametrize("redshift_space", [False, True])
@pytest.mark.parametrize("kind", ["subhalos", "halos"])
def test_a_cut_gives_the_cdfs_of_ckdtree(lake, kind, redshift_space):
    name = {"subhalos": "Subhalo", "halos": "Group"}[kind]
    table = CATALOGS["CV_0"][name]
    masses, positions = table[f"{name}Mass"], table[f"{name}Pos"].astype(float) / 1000
    if redshift_space:  # Subfind stores a group's velocity times a
        speeds = table[f"{name}Vel"][:, 2] / (A if kind == "halos" else 1)
        positions[:, 2] += speeds / (A * 100 * np.sqrt(0.3 / A**3 + 0.7))
    passing = np.flatnonzero(masses < 500)
    chosen = positions[passing[np.argsort(-masses[passing])[:300]]]
    cut = {"where": f"{name}Mass < 5e12", "top": 300, "by": f"{name}Mass"}
    options = {"k": [1, 3, 6], "radii": RADII, "queries": 3000, "seed": 5}
    found = knn(lake.sel(run="CV_0").box(), kind, redshift_space=redshift_space, **cut, **options)
    expected = spheres_with_at_least(chosen, query_points(3000, 5), RADII, 6) / 3000
    assert_array_equal(found.cdf, expected[[0, 2, 5]])
    assert found.objects == 300

    tree = cKDTree(chosen % SIZE, boxsize=SIZE)
    inside = tree.query_ball_point(query_points(3000, 5) * SIZE, RADII[16], return_length=True)
    assert_array_equal(found.counts_in_spheres[:, 16], np.bincount(inside)[:6] / 3000)
    assert found.void_probability[16] == np.mean(inside == 0)


def test_poisson_points_give_their_known_distributions(lake):
    count = len(CATALOGS["CV_1"]["Subhalo"]["SubhaloPos"])
    found = knn(lake.sel(run="CV_1").box(), radii=np.linspace(0, 1.6, 17), queries=100_000)
    mean = count * 4 / 3 * np.pi * found.r.values**3 / SIZE**3
    limit = 1.5 / np.sqrt(count)  # the scatter of one realisation is below a third of this
    assert_allclose(found.cdf, stats.poisson.sf(found.k.values[:, None] - 1, mean), atol=limit)
    assert_allclose(found.void_probability, np.exp(-mean), atol=limit)
    expected = stats.poisson.pmf(found.n.values[:, None], mean)
    assert_allclose(found.counts_in_spheres, expected, atol=limit)


def test_a_subsample_is_seeded_and_as_sparse_as_asked(lake):
    box, options = lake.sel(run="CV_1").box(), {"subsample": 3000, "queries": 20_000}
    found = knn(box, **options)
    mean = 3000 * 4 / 3 * np.pi * found.r.values**3 / SIZE**3
    assert_allclose(found.void_probability, np.exp(-mean), atol=0.02)
    assert found.objects == 3000
    assert found.identical(knn(box, k=found.k, radii=found.r, **options))
    assert not found.cdf.equals(knn(box, seed=1, **options).cdf)


def test_the_result_depends_on_neither_threads_nor_batches(lake):
    box, module = lake.sel(run="CV_0").box(), importlib.import_module(knn.__module__)
    expected = knn(box, queries=9000)
    with thread_limit(5), mock.patch.object(module, "_BATCH_QUERIES", 5000):
        assert knn(box, queries=9000).identical(expected)


def test_no_sphere_has_more_objects_than_the_box(lake):
    found = lake.apply(knn, kind="halos", radii=RADII, queries=500).compute()
    assert found.objects.values.tolist() == [600, 12_000, 3, 0]
    few, none = found.sel(run="CV_2"), found.sel(run="CV_3")
    assert few.cdf.sel(k=2).any()
    assert not few.cdf.sel(k=[4, 8]).any()
    assert_allclose(few.counts_in_spheres.sum("n"), 1)
    assert not none.cdf.any()
    assert (none.void_probability == 1).all()


@pytest.mark.parametrize(
    ("fixed", "objects"),
    [
        ({"top": 600, "by": "GroupMass"}, [600, 600, 3, 0]),
        ({"subsample": 600}, [600, 600, 3, 0]),
        ({"top": 600, "by": "GroupMass", "subsample": 2}, [2, 2, 3, 0]),
    ],
)
def test_a_box_with_too_few_objects_for_a_fixed_number_is_nan(lake, fixed, objects):
    found = lake.apply(knn, kind="halos", queries=100, **fixed).compute()
    assert found.objects.values.tolist() == objects
    for shares in found.drop_vars("objects").values():
        assert shares[:2].notnull().all()
        assert shares[2:].isnull().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"radii": [1, 12.6]}, "overlaps itself.* up to 12.5"),
        ({"radii": [-1, 0, 1]}, "not logarithms"),
        ({"radii": [2, 1]}, "rising order"),
        ({"radii": "1"}, "rising order"),
        ({"radii": xr.DataArray([1.0], attrs={"units": "kpc"})}, "is in kpc"),
        ({"k": 0}, "from 1 to 1,000"),
        ({"k": [1, 2.5]}, "whole number"),
        ({"k": [1, 1001]}, "from 1 to 1,000"),
        ({"k": []}, "rising order"),
        ({"k": range(10**30)}, "too long"),
        ({"queries": 1e5}, "whole number"),
        ({"seed": -1}, "whole number"),
        ({"kind": "gas"}, "Unknown catalog"),
        ({"top": 5}, "go together"),
        ({"top": 5, "by": "SubhaloMass", "subsample": 5}, "must be smaller"),
        ({"where": "SubhaloMas > 0"}, "SubhaloMass"),
        ({"redshift_space": "no"}, "True or False"),
    ],
)
def test_bad_options_are_refused_at_the_call(lake, options, message):
    with pytest.raises(cl.LakeError, match=message):
        lake.apply(knn, **options)


@pytest.mark.slow
def test_a_sweep_of_two_suites_is_summarised_drawn_and_saved(tmp_path):
    lake = cl.open_lake(two_suites.write_lake(tmp_path), suite=two_suites.SUITES).sel(snapshot=60)
    found = lake.apply(knn, k=[1, 2], queries=400, missing="nan")
    assert found.cdf.dims == ("suite", "run", "k", "r")
    alone = knn(lake.sel(suite="SIMBA", run="LH_10").box(), k=[1, 2], queries=400)
    assert_array_equal(found.cdf.sel(suite="SIMBA", run="LH_10"), alone.cdf)
    axes = cl.plot.bands(cl.ensemble.bands(found.cdf.sel(k=2)))
    assert axes.get_xlabel().startswith("radius")
    found.to_netcdf(tmp_path / "knn.nc")
    assert_array_equal(xr.load_dataset(tmp_path / "knn.nc").cdf, found.cdf)
