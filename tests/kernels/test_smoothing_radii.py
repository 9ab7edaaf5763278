"""Smoothing radii, against SciPy's periodic k-d tree."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import KDTree

import camels_lake as cl
from camels_lake.kernels.spatial.hilbert import CurveCube, sort_along_curve
from camels_lake.kernels.spatial.neighbours import fill_kth_distances
from camels_lake.kernels.spatial.tree import build_tree
from tests.helpers import reference_statistics as plain
from tests.helpers.handmade_snapshots import BOX, A, H
from tests.helpers.small_lakes import (
    dark_matter,
    in_source_order,
    ingest_and_open,
    particle_reads,
    single_box_lake,
    thread_limit,
)


def lattice(side):
    """Return the positions of a cubic lattice with `side` points along each axis of the box."""
    return np.indices((side,) * 3).reshape(3, -1).T * BOX / side


def voids(rng):
    """Return three tight clumps, and stragglers whose neighbours lie beyond the first margin."""
    clumps = rng.uniform(0, BOX, (3, 1, 3)) + rng.normal(0, 30, (3, 4000, 3))
    return np.concatenate([*clumps, rng.uniform(0, BOX, (45, 3))]) % BOX


def faces(rng):
    """Return positions of which many lie on, just inside or outside the faces of the box."""
    edges = [0, BOX, np.nextafter(BOX, 0), -1e-30, -1e-9, -70, BOX + 70]
    return np.where(
        rng.random((3000, 3)) < 0.3, rng.choice(edges, (3000, 3)), BOX * rng.random((3000, 3))
    )


SAMPLES = {
    "clustered": lambda rng: plain.clustered_positions(rng, 20_000),
    "voids": voids,
    "lattice": lambda rng: lattice(20),
    "shaken lattice": lambda rng: lattice(16) + rng.normal(0, 1e-4, (4096, 3)),
    "sheet": lambda rng: rng.uniform(0, BOX, (3000, 3)) * [0, 1, 1],
    "line": lambda rng: rng.uniform(0, BOX, (3000, 3)) * [1, 0, 0],
    "coincident": lambda rng: rng.uniform(0, BOX, (60, 3)).repeat(np.arange(1, 61), axis=0),
    "all in one place": lambda rng: np.full((4000, 3), 7.0),
    "nested scales": lambda rng: (
        99 + rng.normal(size=(4000, 3)) * 10 ** rng.uniform(-9, 3, (4000, 1))
    ),
    "faces": faces,
    "float32": lambda rng: plain.clustered_positions(rng, 5000).astype("f4"),
    "float32 faces": lambda rng: faces(rng).astype("f4"),
    **{
        f"{n} in all": lambda rng, n=n: rng.uniform(0, BOX, (n, 3)) for n in (1, 2, 31, 32, 33, 200)
    },
}


def radii_of(lake, species="dm", units="code"):
    """Return the radii of a species, in the order of the source file."""
    return in_source_order(lake, species, lake.box().radii(species, units=units))


@pytest.mark.parametrize("name", SAMPLES)
def test_radii_are_those_of_a_periodic_tree(tmp_path, name):
    positions = SAMPLES[name](np.random.default_rng(0))
    radii = radii_of(single_box_lake(tmp_path, dark_matter(positions)))
    assert_allclose(radii, plain.radii(positions), rtol=1e-7, atol=1e-11)


@pytest.mark.parametrize(
    "name", ["clustered", "voids", "line", "faces", "coincident", "200 in all"]
)
def test_a_species_too_large_for_one_tree_has_the_same_radii(tmp_path, name):
    positions = SAMPLES[name](np.random.default_rng(0))
    lake = single_box_lake(tmp_path, dark_matter(positions))
    with mock.patch("camels_lake.kernels.spatial.radii._MAX_TREE_ROWS", 100):
        in_layers = radii_of(lake)
    assert_array_equal(in_layers, radii_of(lake))


def test_radii_do_not_depend_on_threads_or_on_layers_across_a_void(tmp_path):
    rng = np.random.default_rng(0)
    positions = plain.clustered_positions(rng, 190_000)
    positions = positions[(abs(positions[:, 0] / BOX - 0.5) > 0.2) | (rng.random(190_000) < 1e-3)]
    lake, expected = single_box_lake(tmp_path, dark_matter(positions)), plain.radii(positions)
    for count, rows in [(1, 10**6), (5, 10**6), (5, 50_000)]:
        with (
            thread_limit(count),
            mock.patch("camels_lake.kernels.spatial.radii._MAX_TREE_ROWS", rows),
        ):
            assert_allclose(radii_of(lake), expected, rtol=1e-7)


def kth_of_tree(positions, k):
    """Return each position's distance to its k-th nearest, by the kernels' own tree."""
    tree = build_tree(lambda start, stop: positions[start:stop], [(0, len(positions))], BOX)
    distances = np.full(len(positions), np.nan)
    fill_kth_distances(tree, k, distances)
    return distances


@pytest.mark.parametrize("k", [1, 2, 11, 16, 17, 100, 1001])
def test_any_neighbour_is_found_to_double_precision(k):
    positions = plain.clustered_positions(np.random.default_rng(k), 2500) % BOX
    expected = KDTree(positions, boxsize=BOX).query(positions, [k])[0][:, 0]
    assert_allclose(kth_of_tree(positions, k), expected, rtol=1e-14, atol=1e-11)


def test_a_clump_of_most_particles_is_right_and_so_are_the_lone_ones_around_it():
    rng = np.random.default_rng(0)
    lone, clump = rng.uniform(0, BOX, (500, 3)), rng.normal(1000, 0.01, (280_000, 3))
    positions = np.concatenate([lone, rng.normal(1000, 1, (100, 3)), clump])
    tree = KDTree(positions, boxsize=BOX, balanced_tree=False)
    expected = tree.query(positions[:3000], [32])[0][:, 0]
    assert_allclose(kth_of_tree(positions, 32)[:3000], expected, rtol=1e-13)


@pytest.mark.parametrize("side", [8, 64])
def test_the_curve_steps_from_each_cell_to_one_beside_it(side):
    cells = np.indices((side,) * 3).reshape(3, -1).T.copy() + 0.5
    tags = np.arange(len(cells), dtype=np.uint32)
    points, order = np.empty_like(cells), np.empty_like(tags)
    sort_along_curve(cells.copy(), tags, CurveCube(0.0, 0.0, 0.0, float(side)), points, order)
    assert_array_equal(points, cells[order])
    assert len(set(order.tolist())) == len(cells)
    assert (abs(np.diff(points, axis=0)).sum(axis=1) == 1).all()


def test_radii_come_in_each_unit_system_and_share_stars_with_winds(tmp_path):
    data = plain.sample_box()
    lake, stars = single_box_lake(tmp_path, data), data["PartType4"]
    expected, real = plain.radii(stars["Coordinates"]), stars["GFM_StellarFormationTime"] > 0
    assert_allclose(radii_of(lake, "wind"), expected[~real], rtol=1e-7)
    for units, scale, label in [("comoving", 1e-3, "cMpc/h"), ("physical", 1e-3 * A / H, "Mpc")]:
        assert_allclose(radii_of(lake, "stars", units), scale * expected[real], rtol=3e-7)
        assert lake.box().radii("stars", units=units).attrs["units"] == label


def test_a_species_without_particles_has_no_radii(tmp_path):
    box = single_box_lake(tmp_path, dark_matter(lattice(2)), cache=True).box()
    assert box.radii("bh").shape == box.radii("bh").shape == box.radii("wind").shape == (0,)


def test_bad_arguments_are_refused(tmp_path):
    box = single_box_lake(tmp_path, None).box()
    for species, units in [("matter", "code"), ("tracers", "code"), ("dm", "kpc")]:
        with pytest.raises(cl.LakeError):
            box.radii(species, units=units)


def is_cached(compute):
    """Call `compute`, and return whether it read no particles."""
    with particle_reads() as reads:
        compute()
    return not reads


def test_radii_are_cached_until_the_positions_change(tmp_path):
    rng = np.random.default_rng(0)
    lake = single_box_lake(tmp_path, dark_matter(plain.clustered_positions(rng, 500)), cache=True)
    first = lake.box().radii("dm")
    assert is_cached(lambda: assert_array_equal(lake.box().radii("dm"), first))
    moved = plain.clustered_positions(rng, 500)
    corrected = single_box_lake(tmp_path, dark_matter(moved), cache=True)
    assert_allclose(radii_of(corrected), plain.radii(moved), rtol=1e-7)


def test_radii_are_evicted_before_older_results(tmp_path):
    single_box_lake(
        tmp_path, dark_matter(plain.clustered_positions(np.random.default_rng(0), 72_000))
    )
    # Room for two of these three results, of nearly 300 kB each.
    lake = ingest_and_open(tmp_path, cache=True, cache_size=700e3).sel(run="CV_0")

    def noise(box, seed):
        return np.random.default_rng(seed).random(box.particles("dm").sizes["particle"] // 2)

    def result(seed):
        return lake.apply(noise, version=1, seed=seed).compute()

    result(0)
    lake.box().radii("dm")
    assert is_cached(lambda: lake.box().radii("dm"))
    result(1)
    assert is_cached(lambda: result(0)) and is_cached(lambda: result(1))
    assert not is_cached(lambda: lake.box().radii("dm"))
