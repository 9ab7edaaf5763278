"""Lyman-alpha spectra, from files to numbers."""

from collections.abc import Iterator

import numpy as np

import camels_lake as cl
from benchmarks.arena import Arena
from benchmarks.report import Row, agreed

SPECTRA, PIXELS = 5000, 2500


def optical_depths(arena: Arena) -> Iterator[Row]:
    """The peer is timed once. Its depths are compared with ours when we integrate as it does."""
    box = cl.open_lake(arena.lake).box()
    path = arena.work / "sightlines.npy"
    np.save(path, box.size * np.random.default_rng(0).random((SPECTRA, 2)))
    rays = {"positions_in": path, "pixels": PIXELS}
    ours = arena.run("ours", "forest", lake=arena.lake, **rays)
    spheres = arena.run("ours", "forest", lake=arena.lake, like_fake_spectra=True, **rays)
    peer = arena.run("fakespectra", "spectra", folder=arena.snapshots[0], repeats=1, **rays)
    ratio = peer.answer["value"] / spheres.answer["value"]
    verdict = agreed(float(np.median(abs(ratio - 1))), 2e-3, "median depth")
    feature = f"{SPECTRA:,} Lyman-alpha spectra"
    yield Row(feature, ours, "fake_spectra", peer, "as in the next row")
    yield Row(f"{feature}, `like_fake_spectra`", spheres, "fake_spectra", peer, verdict)
