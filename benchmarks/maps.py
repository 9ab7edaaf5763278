"""Smoothing radii, projected maps and grids, from files to numbers."""

import os
import shutil
from collections.abc import Iterator
from functools import partial

import numpy as np

import camels_lake as cl
from benchmarks.arena import Arena
from benchmarks.converged_maps import converged_map
from benchmarks.report import Row, Run, agreed, alike

CMD = ["Mgas", "Mcdm", "Mstar", "Mtot", "HI", "ne", "Vgas", "Vcdm", "T", "P", "Z", "B", "MgFe"]
_RECIPE = "cKDTree, Pylians"


def radii(arena: Arena) -> Iterator[Row]:
    ours = arena.run("ours", "radii", lake=arena.lake)
    peer = arena.run("pylians", "radii", source=arena.source, repeats=1)
    yield Row("Radii of the dark matter", ours, "cKDTree", peer, alike(ours, peer, 2e-7))


def _rms(ours: Run, peer: Run, limit: float) -> str:
    found, expected = ours.answer["Mtot"], peer.answer["Mtot"]
    error = np.sqrt(np.mean((found.reshape(expected.shape) / expected - 1) ** 2))
    return agreed(float(error), limit, "rms")


def _shape(arena: Arena) -> dict[str, int]:
    return {"pixels": arena.particles, "slabs": max(2, round(arena.shape.size / 5))}


def _ours(arena: Arena) -> partial[Run]:
    shutil.rmtree(arena.work / "radii", ignore_errors=True)
    return partial(arena.run, "ours", "maps", lake=arena.lake, fields=["Mtot"], **_shape(arena))


def _contenders(arena: Arena) -> tuple[partial[Run], Run]:
    peer = arena.run("pylians", "mass_maps", each=arena.snapshots, repeats=1, **_shape(arena))
    return _ours(arena), peer


def without_a_peer(arena: Arena) -> Iterator[Row]:
    """For comparing shapes, without the recipe's many minutes."""
    yield Row("`Mtot` maps, radii included", _ours(arena)(repeats=2))


def projections(arena: Arena) -> Iterator[Row]:
    ours, peer = _contenders(arena)
    first = ours(repeats=2)
    # The peer's 1,000 points are that far from a sphere.
    yield Row("`Mtot` maps, radii included", first, _RECIPE, peer, _rms(first, peer, 1e-2))
    if arena.shape.name == "256":
        stored = ours(radii_in=arena.work / "radii", repeats=arena.repeats + 1)
        # The peer's radii count as free, as if it had stored them.
        peer = peer._replace(seconds=peer.seconds - float(peer.answer["radii_seconds"]))
        yield Row("`Mtot` maps, radii cached", stored, "Pylians", peer, _rms(stored, peer, 1e-2))
        yield Row("All 13 maps, radii cached", ours(fields=CMD, radii_in=arena.work / "radii"))


def other_projections(arena: Arena) -> Iterator[Row]:
    ours, peer = _contenders(arena)
    run = ours(kernel="tracers", repeats=2)
    yield Row('`Mtot` maps, `kernel="tracers"`', run, _RECIPE, peer, _rms(run, peer, 1e-3))


def against_sphviewer(arena: Arena) -> Iterator[Row]:
    """Dark matter maps with given radii. The peer needs a power of two of pixels.

    Its kernel is not the cubic spline, so each error is from a converged map of the same kernel.
    """
    cache, slabs = arena.work / "radii", max(2, round(arena.shape.size / 5))
    box = cl.open_lake(arena.lake, cache=cache).box()
    dark = box.particles("dm", ["Coordinates", "Masses"]).compute()
    radii, positions = box.radii("dm").values, dark.Coordinates.values
    np.save(arena.work / "radii.npy", radii[np.argsort(dark.source_row.values)])
    shown = positions[:, 2] % box.size < box.size / slabs
    centres, radii, mass = positions[shown, :2], radii[shown], float(dark.Masses[0])
    del dark, positions

    def error(run: Run, kernel: str) -> float:
        """Return the relative rms error of the first map along z."""
        image = run.answer["Mcdm"][2, 0]
        scale = len(image) / box.size
        expected = converged_map(kernel, centres * scale, radii * scale, len(image))
        return float(np.sqrt(np.mean((image / (expected * mass * scale**2) - 1) ** 2)))

    ours = partial(arena.run, "ours", "maps", lake=arena.lake, fields=["Mcdm"], radii_in=cache)
    for per_spacing, case in ((1, "1 pixel a spacing"), (4, "4 pixels a spacing")):
        shape = {"pixels": per_spacing << (arena.particles - 1).bit_length(), "slabs": slabs}
        given = {"source": arena.source, "radii": arena.work / "radii.npy"}
        run, peer = ours(kernel="spline", **shape), arena.run("sphviewer", "maps", **given, **shape)
        its_error = error(peer, "epanechnikov")
        accuracy = agreed(error(run, "spline"), its_error, "rms") + f"; the peer's {its_error:.0e}"
        yield Row(f"`spline` maps, {case}", run, "py-sphviewer2", peer, accuracy)
        seconds = float(peer.answer["rendering_core_seconds"]) / len(os.sched_getaffinity(0))
        alone = peer._replace(seconds=seconds)
        yield Row(f"`spline` maps, {case}", run, "py-sphviewer2, rendering alone", alone, accuracy)
    run = ours(**shape)
    yield Row(f"`sphere` maps, {case}", run, agreement=agreed(error(run, "sphere"), 1e-3, "rms"))


def grids(arena: Arena) -> Iterator[Row]:
    ours = arena.run("ours", "grid", lake=arena.lake, pixels=arena.particles)
    peer = arena.run("pylians", "grid", source=arena.source, pixels=arena.particles)
    found, expected = ours.answer["Mtot"], peer.answer["Mtot"]
    error = abs(found - expected).sum(dtype=float) / expected.sum(dtype=float)
    yield Row("CIC grid", ours, "Pylians", peer, agreed(error, 1e-4, "mass in other voxels"))
