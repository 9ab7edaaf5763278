"""Smoothing radii and projected maps, from files to numbers."""

import shutil
from collections.abc import Iterator

import numpy as np

from benchmarks.arena import Arena, Run, agreed, row

CMD = ["Mgas", "Mcdm", "Mstar", "Mtot", "HI", "ne", "Vgas", "Vcdm", "T", "P", "Z", "B", "MgFe"]


def radii(arena: Arena) -> Iterator[str]:
    ours = arena.run("ours", "radii", lake=arena.lake)
    peer = arena.run("pylians", "radii", source=arena.source, repeats=1)
    error = np.abs(ours.answer["radii"] / peer.answer["radii"] - 1).max()
    yield row("dark matter", "camels_lake", ours)
    yield row("dark matter", "cKDTree", peer, ours, agreed(error, 2e-7, "worst radius"))


def _rms(ours: Run, peer: Run) -> float:
    return float(np.sqrt(np.mean((ours.answer["Mtot"] / peer.answer["Mtot"] - 1) ** 2)))


def projections(arena: Arena) -> Iterator[str]:
    shape = {"pixels": arena.particles, "slabs": max(1, round(5 * arena.particles / 256))}
    cache = arena.work / "radii"
    shutil.rmtree(cache, ignore_errors=True)
    peer = arena.run("pylians", "mass_maps", source=arena.source, repeats=1, **shape)
    yield row("Mtot", "cKDTree and Pylians", peer)

    def ours(fields: list[str], **options: object) -> Run:
        return arena.run("ours", "maps", lake=arena.lake, fields=fields, **shape, **options)

    first = ours(["Mtot"])
    stored = ours(["Mtot"], radii_in=cache, repeats=arena.repeats + 1)
    tracers = ours(["Mtot"], radii_in=cache, kernel="tracers", repeats=1)
    for task, run, limit in (
        ("Mtot, first time", first, 1e-2),  # the peer's 1,000 points are that far from a sphere
        ("Mtot, radii stored", stored, 1e-2),
        ("Mtot with `tracers`, radii stored", tracers, 1e-3),
    ):
        ratio = f"{peer.seconds / run.seconds:.0f}x faster"
        yield row(task, "camels_lake", run, ratio, agreed(_rms(run, peer), limit, "rms"))
    every = ours(CMD, radii_in=cache)
    ratio = f"{every.seconds / stored.seconds:.1f}x Mtot's time"
    yield row("all 13 fields, radii stored", "camels_lake", every, ratio)
