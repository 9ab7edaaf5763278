"""Profiles and stamps of the most massive halos, from files to numbers."""

import shutil
from collections.abc import Iterator

import numpy as np

import camels_lake as cl
from benchmarks.arena import Arena, Run, agreed, row

_MASS, _RADIUS = "Group_M_Crit200", "Group_R_Crit200"
_STAMPS, _PIXELS = 500, 64  # in a full-size box; a smaller one has as many for its volume


def _box(arena: Arena) -> cl.Box:
    cl.ingest(arena.synthetic("catalog", "subfind"), arena.lake, progress=False)
    return cl.open_lake(arena.lake).box()


def profiles(arena: Arena) -> Iterator[str]:
    box = _box(arena)
    least = 1e13 if box.catalog("halos", _MASS)[_MASS].max() > 1e13 else 1e12  # in a small box
    where = f"{_MASS} > {least}"
    ids = box.catalog("halos", [], where).id.values
    halos = box.catalog("halos", ["GroupPos", _RADIUS], units="code").isel(row=ids)
    spheres = {"centers": halos.GroupPos.values.tolist(), "radii": halos[_RADIUS].values.tolist()}
    options = {"statistic": "profiles", "where": where, "memory": "4GB"}
    ours = arena.run("ours", "of_halos", lake=arena.lake, **options)
    peer = arena.run("profiles_h5py", "profiles", source=arena.source, repeats=1, **spheres)
    errors = []
    for name, values in peer.answer.items():
        found, expected = (np.nan_to_num(v, nan=-1) for v in (ours.answer[name], values))
        errors.append(np.max(abs(found - expected) / (abs(expected) + 1e-12 * expected.max())))
    task = f"six profiles of {len(ids)} halos above {least:.0e}"
    yield row(task, "camels_lake, limited to 4 GB", ours)
    yield row(task, "h5py and cKDTree", peer, ours, agreed(max(errors), 1e-4, "worst bin"))


def stamps(arena: Arena) -> Iterator[str]:
    chosen = {"top": max(2, round(_STAMPS * (arena.particles / 512) ** 3)), "by": _MASS}
    halos = _box(arena).catalog("halos", ["GroupPos", _RADIUS], **chosen)
    cache = arena.work / "stamp-radii"
    shutil.rmtree(cache, ignore_errors=True)
    cache.mkdir()

    def ours(**options: object) -> Run:
        words = {"statistic": "stamps", "fields": "Mgas", "pixels": _PIXELS} | chosen
        return arena.run("ours", "of_halos", lake=arena.lake, **words, **options)

    places = {
        "centers": halos.GroupPos.values.tolist(),
        "widths": (4 * halos[_RADIUS]).values.tolist(),
        "pixels": _PIXELS,
        "radii_in": cache / "peer.npy",
    }
    for stored, state in ((False, "first time"), (True, "radii stored")):
        own = ours(radii_in=cache / "ours", repeats=arena.repeats + 1) if stored else ours()
        peer = arena.run(
            "pylians", "stamps", source=arena.source, repeats=1, stored=stored, **places
        )
        found, expected = own.answer["Mgas"], peer.answer["Mgas"]
        # The peer's 1,000 points are that far from a sphere that covers hundreds of pixels.
        error = np.max(abs(found - expected).sum(axis=(1, 2)) / expected.sum(axis=(1, 2)))
        task = f"{len(found)} gas stamps, 4 R200c and {_PIXELS} pixels wide, {state}"
        yield row(task, "camels_lake", own)
        agreement = agreed(error, 3e-2, "mass misplaced in the worst stamp")
        yield row(task, "h5py, cKDTree and Pylians", peer, own, agreement)
    shutil.rmtree(cache)
