"""Bispectra, from files to numbers."""

from collections.abc import Iterator

import numpy as np

import camels_lake as cl
from benchmarks.arena import Arena
from benchmarks.report import Row, Run, agreed

_MU = [tenths / 10 for tenths in range(-9, 10, 2)]


def _agreement(ours: Run, peer: Run, names: str) -> str:
    """A bispectrum passes through zero, so small values are judged against the median one."""
    errors = []
    for name in names.split():
        found, expected = ours.answer[name], peer.answer[name]
        scale = np.maximum(abs(expected), np.median(abs(expected)) / 10)
        errors.append(np.max(abs(found - expected) / scale))
    return agreed(np.max(errors), 1e-4, "worst triangle")


def _fundamental(arena: Arena) -> float:
    return 2 * np.pi / cl.open_lake(arena.lake).box().size


def camels_form(arena: Arena) -> Iterator[Row]:
    """Up to 5 h/Mpc in a box of 25 Mpc/h. No pair of k is another's reverse."""
    mesh, count = (128, 10) if arena.particles >= 128 else (64, 4)
    k1 = (2 * np.arange(1, count + 1) - 0.11) * _fundamental(arena)
    options = {"mesh": mesh, "k1": k1.tolist(), "k2": (k1 * 0.963).tolist(), "mu": _MU}
    ours = arena.run("ours", "bispectrum", lake=arena.lake, **options)
    peer = arena.run("pylians", "bispectrum", source=arena.source, repeats=1, **options)
    feature = f"B(k1, k2, mu), {mesh}³, {count**2} pairs of k"
    yield Row(feature, ours, "Pylians", peer, _agreement(ours, peer, "B Q"))


def all_triangles(arena: Arena) -> Iterator[Row]:
    """Neither side counts triangles on the clock, since all runs share the counts."""
    mesh, width = (256, 4) if arena.particles >= 128 else (64, 1)
    edges = list(range(1, 20 * width + 2, width))
    bins = (np.array(edges) * _fundamental(arena)).tolist()
    ours = arena.run("ours", "bispectrum", lake=arena.lake, mesh=mesh, bins=bins)
    sides = np.transpose([np.searchsorted(bins, ours.answer[k]) - 1 for k in ("k1", "k2", "k3")])
    options = {"mesh": mesh, "edges": edges, "sides": sides.tolist(), "repeats": 1}
    peer = arena.run("pylians", "all_triangles", source=arena.source, **options)
    peer.answer["B"] = peer.answer["sums"] / ours.answer["triangles"]
    feature = f"Bispectrum, {mesh}³, 20 shells, {len(sides):,} triangles"
    yield Row(feature, ours, "full FFTs and NumPy", peer, _agreement(ours, peer, "B"))
