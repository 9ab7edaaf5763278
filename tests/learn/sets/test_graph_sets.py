"""Sets of galaxy graphs, checked against a search through all pairs and periodic images."""

import itertools

import numpy as np
import pytest

import camels_lake as cl
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.handmade_snapshots import BOX, COSMOLOGY, write_parameter_table

ROTATIONS = [
    matrix
    for order in itertools.permutations(np.eye(3))
    for signs in itertools.product((1, -1), repeat=3)
    if np.linalg.det(matrix := np.array(order) * signs) > 0
]
SIZE = BOX / 1000
ALL_TRAIN = cl.learn.Split(fractions=(1, 0, 0))


def lake_of_catalogs(root, catalogs):
    """Return a lake with an LH run for each of the Subfind `catalogs`."""
    runs = [f"LH_{n}" for n in range(len(catalogs))]
    row = {"Omega0": COSMOLOGY["Omega0"], "sigma8": 0.8}
    write_parameter_table(root / "release", {run: row | {"seed": n} for n, run in enumerate(runs)})
    for run, data in zip(runs, catalogs, strict=True):
        write_catalog(product_folder(root / "release", "FOF_Subfind", run), data)
    cl.ingest(root / "release", root / "lake", progress=False)
    return cl.open_lake(root / "lake")


def features_by_pair(graph):
    """Return the features of a graph's edges by their nodes (i, j), which must not repeat."""
    pairs = list(map(tuple, graph.edge_index.T.tolist()))
    assert len(set(pairs)) == len(pairs)
    return dict(zip(pairs, graph.edge_attr.tolist(), strict=True))


def assert_same_edges(actual, expected):
    """Assert that two results of `features_by_pair` have the same edges and features."""
    assert actual.keys() == expected.keys()
    np.testing.assert_allclose([actual[pair] for pair in expected], [*expected.values()], atol=2e-5)


def brute_force_edges(positions, length):
    """Return what `features_by_pair` should give, by trying every pair and periodic image."""
    shifts = SIZE * np.array(list(itertools.product((-1, 0, 1), repeat=3)))

    def nearest(offset):
        return (offset + shifts)[np.linalg.norm(offset + shifts, axis=1).argmin()]

    def cosine(a, b):
        return a @ b / (np.linalg.norm(a) * np.linalg.norm(b) or 1)

    s = [nearest(x - positions.mean(axis=0)) for x in positions]
    edges = {(i, i): (0, 1, 0) for i in range(len(s))}
    for i, j in itertools.permutations(range(len(s)), 2):
        if (distance := np.linalg.norm(d := nearest(positions[i] - positions[j]))) <= length:
            edges[i, j] = distance / length, cosine(s[i], s[j]), cosine(s[i], d)
    return edges


def test_edges_equal_a_brute_force_periodic_search(tmp_path):
    catalogs = [random_halos(50, seed) for seed in range(4)]
    odd = catalogs[0]["Subhalo"]
    # Across a corner, on a face, and twice in one place.
    odd["SubhaloPos"][:5] = [[99] * 3, [BOX - 99] * 3, [BOX, 0, 9], [70, 80, 90], [70, 80, 90]]
    odd["SubhaloLenType"][:7, 4] = [20] * 6 + [19]
    catalogs[2]["Subhalo"]["SubhaloLenType"][:, 4] = 0
    data = cl.learn.graphs_set(lake_of_catalogs(tmp_path, catalogs), split=ALL_TRAIN)
    tables = [catalog["Subhalo"] for catalog in catalogs]
    kept = [table["SubhaloLenType"][:, 4] >= 20 for table in tables]
    speeds = [t["SubhaloVel"][rows, 2] for t, rows in zip(tables, kept, strict=True)]
    mean, std = np.concatenate(speeds).mean(), np.concatenate(speeds).std()
    logs = np.log10([max(1, rows.sum()) for rows in kept])
    for number, length in [(0, 1.25), (0, 0.49 * SIZE), (1, 0.2 * SIZE), (3, 0.3 * SIZE)]:
        graph = data.with_linking_length(length).graph(number)
        positions = tables[number]["SubhaloPos"][kept[number]].astype(float) / 1000 % SIZE
        assert_same_edges(features_by_pair(graph), brute_force_edges(positions, length))
        np.testing.assert_allclose(graph.x[:, 0], (speeds[number] - mean) / std, atol=1e-5)
        np.testing.assert_allclose(graph.u, (logs[number] - logs.mean()) / logs.std(), 1e-5)
    assert (0, 1) in features_by_pair(data.graph(0))
    assert [part.shape for part in data.graph(2)] == [(0, 1), (2, 0), (0, 3), (1,), (0, 3)]


def test_edge_features_are_unchanged_by_the_rotations_of_the_box(tmp_path):
    catalogs = [random_halos(60) for _ in ROTATIONS]
    for catalog, matrix in zip(catalogs, ROTATIONS, strict=True):
        positions = catalog["Subhalo"]["SubhaloPos"]
        positions[:] = (positions.round() - BOX / 2) @ matrix.T + BOX / 2
    data = cl.learn.graphs_set(lake_of_catalogs(tmp_path, catalogs), 0.25 * SIZE, features=[])
    first, *others = map(data.graph, range(24))
    assert first.edge_index.shape[1] > 200
    assert (first.edge_index[0] != first.edge_index[1]).all()
    for graph in others:
        assert not np.allclose(graph.pos, first.pos)
        assert_same_edges(features_by_pair(graph), features_by_pair(first))


def test_a_length_in_kpc_and_a_label_as_a_feature_are_refused(tmp_path):
    lake = lake_of_catalogs(tmp_path, [random_halos()])
    with pytest.raises(cl.UsageError, match="below half the box"):
        cl.learn.graphs_set(lake, 1250, split=ALL_TRAIN)
    for name in ("Omega0", "SubhaloVel"):
        with pytest.raises(cl.UsageError, match=f"not {name}"):
            cl.learn.graphs_set(lake, features=name, split=ALL_TRAIN)
