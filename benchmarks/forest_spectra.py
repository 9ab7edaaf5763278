"""Lyman-alpha spectra, from files to numbers."""

from collections.abc import Iterator

import numpy as np

import camels_lake as cl
from benchmarks.arena import Arena
from benchmarks.report import Row, agreed

SPECTRA, PIXELS = 5000, 2500
_COMPARED = 16  # The peer's Voronoi mode is too slow for more.
# It drops one of eight steps through a cell, and its atoms weigh 1.00794 protons.
_PEER_SHORTFALL = 7 / 8 / 1.00794


def optical_depths(arena: Arena) -> Iterator[Row]:
    """The peer is timed once, with its default kernel, and compared in its Voronoi mode."""
    box = cl.open_lake(arena.lake).box()
    path = arena.work / "sightlines.npy"
    np.save(path, box.size * np.random.default_rng(0).random((SPECTRA, 2)))
    rays = {"positions_in": path, "pixels": PIXELS}
    ours = arena.run("ours", "forest", lake=arena.lake, **rays)
    rays |= {"folder": arena.snapshots[0], "repeats": 1}
    peer = arena.run("fakespectra", "spectra", count=SPECTRA, **rays)
    cells = arena.run("fakespectra", "spectra", count=_COMPARED, kernel="voronoi", **rays)
    ratio = cells.answer["value"] / _PEER_SHORTFALL / ours.answer["value"][:_COMPARED]
    verdict = agreed(float(np.median(abs(ratio - 1))), 2e-2, "median depth, after its 7/8,")
    yield Row(f"{SPECTRA:,} Lyman-α spectra", ours, "fake_spectra", peer, verdict)
