"""The target and the small halos of a zoom, whose particles crowd into a few cells of the index."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import camels_lake as cl
from benchmarks.arena import Arena
from benchmarks.report import Row, agreed, alike
from tests.helpers.handmade_zooms import MIDDLE, Zoom

_RADIUS = "Group_R_Crit200"
_FIELDS = ["Coordinates", "Masses", "Density", "InternalEnergy"]
_MASK, _TREE = "h5py and a mask", "h5py, cKDTree"
_PIXELS = 256


def _write(arena: Arena) -> tuple[Path, Path]:
    """The source and its lake. At full size the target has 2 million cells, as GZ28_0's has 1.5."""
    root, particles = arena.work / f"zoom-{arena.particles}", int(0.6 * arena.particles**3)
    if not (root / "ready").exists():
        zoom = Zoom(particles, halos=max(12, particles // 5000), center=MIDDLE)
        zoom.write(root / "source", pieces=16, storage=_compressed)
        cl.ingest(root / "source", root / "lake", progress=False)
        (root / "ready").touch()
    return root / "source" / "Sims", root / "lake"


def _compressed(rows: np.ndarray) -> dict:
    chunks = min(len(rows), 1 << 14), *rows.shape[1:]
    return {"chunks": chunks, "compression": "gzip", "shuffle": True}


def target_and_small_halos(arena: Arena) -> Iterator[Row]:
    source, lake = _write(arena)
    box = cl.open_lake(lake).box()
    label = f"zoom, {box.count('gas') / 1e6:.2g} M cells"
    ours, peer = partial(arena.run, "ours", lake=lake), partial(arena.run, source=source)

    def spheres(where: str) -> dict[str, list]:
        halos = box.catalog("halos", ["GroupPos", _RADIUS], where, units="code")
        return {"centers": halos.GroupPos.values.tolist(), "radii": halos[_RADIUS].values.tolist()}

    [center], [radius] = spheres("is_target").values()
    sphere = {"center": center, "radius": radius}
    own = ours("cutout", fields=_FIELDS, halo="target", radius=_RADIUS)
    other = peer("cutout_h5py", "sphere", catalog="", fields=_FIELDS, **sphere)
    yield Row("The target's gas, 4 fields", own, _MASK, other, alike(own, other), label)

    own = ours("applied", statistic="compton_y", where="is_target")
    other = peer("zoom_h5py", "compton_y", **sphere)
    yield Row("Y of the target", own, _MASK, other, alike(own, other, 1e-4), label)

    stamp = {"fields": "Mtot", "pixels": _PIXELS, "kernel": "cic", "width": f"20 * {_RADIUS}"}
    own = ours("applied", statistic="stamps", where="is_target", **stamp)
    other = peer("zoom_h5py", "stamp", center=center, width=20 * radius, pixels=_PIXELS)
    error = abs(own.answer["Mtot"] - other.answer["Mtot"]).sum() / other.answer["Mtot"].sum()
    agreement = agreed(error, 1e-5, "mass misplaced")
    yield Row("A stamp of all matter around the target", own, _MASK, other, agreement, label)

    clean = spheres(where := "contamination < 0.05")
    for feature, statistic in (("Y", "compton_y"), ("Six profiles", "profiles")):
        own = ours("applied", statistic=statistic, where=where)
        other = peer("profiles_h5py", statistic, repeats=1, **clean)
        feature = f"{feature} of {len(clean['radii']):,} halos"
        yield Row(feature, own, _TREE, other, alike(own, other, 1e-4), label)
