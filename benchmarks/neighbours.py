"""kNN-CDFs of galaxies, from files to numbers."""

from collections.abc import Iterator

import numpy as np

from benchmarks.arena import Arena
from benchmarks.pairs import GALAXIES, galaxy_catalogs
from benchmarks.report import Row, alike

_RADII = np.geomspace(0.1, 10, 41).tolist()
_USUAL_RANKS = [1, 2, 4, 8]


def _row(arena: Arena, catalogs: tuple, data: str, queries: int, k: list[int]) -> Row:
    paths, lake = catalogs
    options = {"queries": queries, "k": k, "radii": _RADII}
    ours = arena.run(
        "ours", "applied", lake=lake, statistic="nearest_neighbours", where=GALAXIES, **options
    )
    files = {"source_folder": paths[0].parents[1], "runs": len(paths)}
    peer = arena.run("ckdtree", "cdfs", repeats=min(arena.repeats, 2), **files, **options)
    feature = f"kNN-CDFs to k = {k[-1]}, {queries:,} queries"
    return Row(feature, ours, "h5py, cKDTree", peer, alike(ours, peer), data)


def cdfs(arena: Arena) -> Iterator[Row]:
    """Small and large catalogs, with many query points and with few."""
    runs, count = (128, 300_000) if arena.particles >= 256 else (8, 30_000)
    many, data = galaxy_catalogs(arena, runs, 16_000, 4000, 25), f"{runs} runs of 4,000 galaxies"
    yield _row(arena, many, data, 100_000, _USUAL_RANKS)
    yield _row(arena, many, data, 20_000, _USUAL_RANKS)
    one = galaxy_catalogs(arena, 1, 16_000, 4000, 25)
    yield _row(arena, one, "4,000 galaxies", 1_000_000, _USUAL_RANKS)
    large, data = galaxy_catalogs(arena, 1, count, count, 50), f"{count:,} clustered galaxies"
    yield _row(arena, large, data, 10 * count, _USUAL_RANKS)
    yield _row(arena, large, data, count, [1])
    yield _row(arena, large, data, count, [1, 4, 16, 64])
