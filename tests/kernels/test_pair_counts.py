"""The kernels that count and sum pairs, against brute force on awkward sets of points."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import cKDTree

from camels_lake.kernels.spatial.leaf_pairs import PairSearch
from camels_lake.kernels.spatial.pair_counts import count_pairs
from camels_lake.kernels.spatial.pair_sums import LeafWeights, sum_pairs
from camels_lake.kernels.spatial.tree import build_tree
from tests.helpers.clustered_galaxies import all_pairs
from tests.helpers.small_lakes import thread_limit

SIZE = 8.0
RNG = np.random.default_rng(19)
EDGES = np.array([0, 0.01, 0.3, 1, 2, 3, SIZE / 2])


def near_edges():
    """Return points at distances from a first one that float32 cannot tell from an edge."""
    directions = RNG.normal(size=(200, 3))
    radii = RNG.choice(EDGES[1:], 200) * (1 + RNG.choice([-1e-10, 1e-10], 200))
    return np.r_[[[0, 0, 0]], directions * (radii / np.linalg.norm(directions, axis=1))[:, None]]


POINTS = {
    "one": np.ones((1, 3)),
    "a leaf and one more": RNG.uniform(0, SIZE, (17, 3)),
    "outside the box": RNG.uniform(-SIZE, 2 * SIZE, (300, 3)),
    "on the edges of bins": np.indices((8, 8, 8)).reshape(3, -1).T * 1.0,
    "next to the edges of bins": near_edges(),
    "coincident": RNG.uniform(0, SIZE, (5, 3)).repeat(70, axis=0),
    "in two tight clumps": RNG.normal(0, 1e-3, (600, 3)) + np.repeat([[1.0], [2.5]], 300, axis=0),
}


def tree_of(points, size=SIZE):
    return build_tree(lambda start, stop: points[start:stop], [(0, len(points))], size)


@pytest.mark.parametrize("name", POINTS)
@pytest.mark.parametrize(
    ("is_auto", "edges", "pi_max"),
    [(True, EDGES, None), (False, EDGES, 1.0), (True, EDGES[2:], 4.0), (False, EDGES[1:4], None)],
)
def test_counts_and_sums_are_those_of_brute_force(name, is_auto, edges, pi_max):
    points = POINTS[name]
    rows = np.arange(len(points))
    first, second = (rows, rows) if is_auto else (rows[::2], rows[len(rows) // 3 :])
    trees = tree_of(points[first]), tree_of(points[second])
    search = PairSearch(*trees, is_auto, edges**2, pi_max or np.inf)
    distinct = first[:, None] != second

    def expected(products, ell=0):
        return all_pairs(points[first], points[second], products, edges, SIZE, pi_max, ell)

    assert_array_equal(count_pairs(search, (~distinct).sum()), expected(distinct))
    # So wide a range would be lost in a difference of running totals.
    weights = 10 ** np.random.default_rng(0).uniform(-30, 30, len(points))
    products = np.outer(weights[first], weights[second]) * distinct
    carried = [LeafWeights.of(t, weights[at], at) for t, at in zip(trees, (first, second))]  # noqa: B905
    monopole = expected(products)
    assert_allclose(sum_pairs(search, *carried, False)[0], monopole, rtol=1e-12)
    if pi_max is None:
        errors = sum_pairs(search, *carried, True) - [expected(products, n) for n in (0, 2, 4)]
        assert (abs(errors) <= 1e-10 * monopole).all()


def test_a_deep_tree_gives_the_counts_of_scipy_on_any_number_of_threads():
    rng = np.random.default_rng(1)
    spread = 10 ** rng.uniform(-3, 0, (6000, 1))
    points = (rng.normal(size=(6000, 3)) * spread + rng.integers(0, 2, (6000, 3)) * 2.2) % SIZE
    reference = cKDTree(points, boxsize=SIZE)
    expected = np.diff(reference.count_neighbors(reference, EDGES[1:]))
    tree = tree_of(points)
    search = PairSearch(tree, tree, True, EDGES[1:] ** 2, np.inf)
    tenths = LeafWeights.of(tree, np.full(6000, 0.1), np.arange(6000))
    sums = []
    for threads in (1, 3):
        with thread_limit(threads):
            assert_array_equal(count_pairs(search, 6000), expected)
            sums.append(sum_pairs(search, tenths, tenths, False)[0])
    assert_array_equal(*sums)
    assert_allclose(sums[0], expected / 100, rtol=1e-12)
