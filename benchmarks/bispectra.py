"""Bispectra, from files to numbers."""

from collections.abc import Iterator

import numpy as np

import camels_lake as cl
from benchmarks.arena import Arena
from benchmarks.report import Row, Run, agreed

_MU = [tenths / 10 for tenths in range(-9, 10, 2)]


def _worst(ours: Run, peer: Run) -> float:
    """A bispectrum passes through zero, so small values are judged against the median one."""
    answer, errors = ours.answer | {"sums": ours.answer["B"] * ours.answer["triangles"]}, []
    for name, expected in peer.answer.items():
        scale = np.maximum(abs(expected), np.median(abs(expected)) / 10)
        errors.append(np.max(abs(answer[name] - expected) / scale))
    return np.max(errors)


def _against(arena: Arena, ours: Run, job: str, **options: object) -> tuple[Run, str]:
    """Where the peer's float32 mesh is not enough, it paints again in parts, off the clock."""
    options |= {"source": arena.source, "repeats": 1}
    peer = arena.run("pylians", job, **options)
    if (error := _worst(ours, peer)) <= 1e-4:
        return peer, agreed(error, 1e-4, "worst triangle")
    again = arena.run("pylians", job, in_parts=True, **options)
    verdict = agreed(_worst(ours, again), 1e-4, "worst triangle")
    return peer, f"{verdict} with the peer's mesh summed in float64; {error:.0e} in float32"


def _fundamental(arena: Arena) -> float:
    return 2 * np.pi / cl.open_lake(arena.lake).box().size


def camels_form(arena: Arena) -> Iterator[Row]:
    """Up to 5 h/Mpc in a box of 25 Mpc/h. No pair of k is another's reverse."""
    k1 = (np.arange(2, 21, 2) - 0.11) * _fundamental(arena)
    options = {"mesh": 128, "k1": k1.tolist(), "k2": (k1 * 0.963).tolist(), "mu": _MU}
    ours = arena.run("ours", "bispectrum", lake=arena.lake, **options)
    peer, verdict = _against(arena, ours, "bispectrum", **options)
    yield Row("B(k1, k2, mu), 128³, 100 pairs of k", ours, "Pylians", peer, verdict)


def all_triangles(arena: Arena) -> Iterator[Row]:
    """Neither side counts triangles on the clock, since all runs share the counts."""
    edges = list(range(1, 82, 4))  # in fundamental frequencies, up to about a third of the mesh
    bins = (np.array(edges) * _fundamental(arena)).tolist()
    ours = arena.run("ours", "bispectrum", lake=arena.lake, mesh=256, bins=bins)
    sides = np.transpose([np.searchsorted(bins, ours.answer[k]) - 1 for k in ("k1", "k2", "k3")])
    feature = f"Bispectrum, 256³, 20 shells, {len(sides):,} triangles"
    options = {"mesh": 256, "edges": edges, "sides": sides.tolist()}
    for name, reuse in ("full FFTs and NumPy", False), ("the same, reusing pairs of shells", True):
        peer, verdict = _against(arena, ours, "all_triangles", reuse_pairs=reuse, **options)
        yield Row(feature, ours, name, peer, verdict)
