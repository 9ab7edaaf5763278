"""`pair_copies` finds the pairing that trying every one finds."""

import itertools

import numpy as np

from camels_lake.kernels.halos import duplicate_ids
from camels_lake.kernels.halos.duplicate_ids import pair_copies, squared_distances


def test_the_pairs_have_the_least_total_cost(monkeypatch):
    monkeypatch.setattr(duplicate_ids, "_COSTS_AT_ONCE", 5)
    rng = np.random.default_rng(0)
    ids, others = (rng.permutation(np.arange(99).repeat(rng.integers(0, 4, 99))) for _ in "ab")
    costs, expected = rng.random((len(ids), len(others))), set()
    for key in range(99):
        own, other = np.flatnonzero(ids == key), np.flatnonzero(others == key)
        count = min(len(own), len(other))
        pairings = (
            list(zip(rows, columns, strict=True))
            for rows in itertools.combinations(own, count)
            for columns in itertools.permutations(other, count)
        )
        expected |= set(min(pairings, key=lambda pairs: sum(costs[pair] for pair in pairs)))
    found = pair_copies(ids, others, lambda rows, columns: costs[rows, columns])
    assert sorted(zip(*found, strict=True)) == sorted(expected)


def test_distances_are_periodic():
    squared = squared_distances(np.array([0.95, 0.5, 0.0]), np.array([0.05, 0.3, 1.0]))
    np.testing.assert_allclose(squared, 0.1**2 + 0.2**2)
