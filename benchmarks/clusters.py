"""Tables, profiles and stamps of halos, from files to numbers."""

import shutil
from collections.abc import Iterator
from functools import partial

import numpy as np

import camels_lake as cl
from benchmarks.arena import Arena
from benchmarks.report import Row, agreed, alike

_MASS, _RADIUS = "Group_M_Crit200", "Group_R_Crit200"
_STAMPS, _PIXELS = 500, 64  # in a full-size box; a smaller one has as many for its volume
_STACKED = 100  # likewise, for its area
_TREE = "h5py, cKDTree"


def _massive(arena: Arena) -> tuple[str, dict[str, list]]:
    """A condition, and the spheres of the halos that meet it."""
    box = cl.open_lake(arena.lake_with_halos).box()
    least = 1e13 if box.catalog("halos", _MASS)[_MASS].max() > 1e13 else 1e12  # in a small box
    ids = box.catalog("halos", [], where := f"{_MASS} > {least}").id.values
    halos = box.catalog("halos", ["GroupPos", _RADIUS], units="code").isel(row=ids)
    centers, radii = halos.GroupPos.values.tolist(), halos[_RADIUS].values.tolist()
    return where, {"centers": centers, "radii": radii}


def profiles(arena: Arena) -> Iterator[Row]:
    where, spheres = _massive(arena)
    options = {"statistic": "profiles", "where": where, "memory": "4GB"}
    ours = arena.run("ours", "applied", lake=arena.lake, **options)
    peer = arena.run("profiles_h5py", "profiles", source=arena.source, repeats=1, **spheres)
    feature = f"Six profiles of {len(spheres['radii'])} clusters"
    yield Row(feature, ours, _TREE, peer, alike(ours, peer, 1e-4))


def projections(arena: Arena) -> Iterator[Row]:
    where, spheres = _massive(arena)
    ours = partial(arena.run, "ours", "applied", lake=arena.lake, where=where, memory="4GB")
    peer = partial(arena.run, "profiles_h5py", source=arena.source, repeats=1, **spheres)
    clusters = f"{len(spheres['radii'])} clusters"
    own, other = ours(statistic="profiles", projected=True), peer("profiles", projected=True)
    yield Row(f"Six projected profiles of {clusters}", own, _TREE, other, alike(own, other, 1e-4))
    own, other = ours(statistic="closure_radius"), peer("closure_radii")
    yield Row(f"Closure radii of {clusters}", own, _TREE, other, alike(own, other, 1e-4))


def tables(arena: Arena) -> Iterator[Row]:
    where, spheres = _massive(arena)
    ours = partial(arena.run, "ours", "applied", lake=arena.lake)
    peer = partial(arena.run, "halos_h5py", catalog=arena.catalog)
    own = ours(statistic="compton_y", where=where)
    other = arena.run("profiles_h5py", "compton_y", source=arena.source, repeats=1, **spheres)
    yield Row(f"Y of {len(spheres['radii'])} clusters", own, _TREE, other, alike(own, other, 1e-4))
    own = ours(statistic="subhalo_temperatures")
    other = peer("subhalo_temperatures", source=arena.source, repeats=1)
    yield Row("Subhalo temperatures", own, "h5py, NumPy", other, alike(own, other, 1e-4))
    own, other = ours(statistic="galaxy_overdensity"), peer("galaxy_overdensity")
    yield Row("Galaxy overdensity", own, _TREE, other, alike(own, other, 1e-4))


def sz_stacks(arena: Arena) -> Iterator[Row]:
    chosen = {"top": max(2, round(_STACKED * (arena.particles / 512) ** 2)), "by": _MASS}
    box = cl.open_lake(arena.lake_with_halos).box()
    centers = box.catalog("halos", "GroupPos", units="code", **chosen).GroupPos.values.tolist()
    speeds = box.catalog("halos", "GroupVel", **chosen).GroupVel.values[:, 2].tolist()
    words = {"statistic": "sz_stack", "fields": ["kSZ", "y"], "bins": [1e9, 1e17]} | chosen
    ours = arena.run("ours", "applied", lake=arena.lake, observed_z=0.5, memory="4GB", **words)
    halos = {"centers": centers, "speeds": speeds, "observed_z": 0.5}
    peer = arena.run("sz_h5py", "stacks", source=arena.source, repeats=1, **halos)
    feature = f"kSZ and tSZ stacks of {len(speeds)} halos"
    yield Row(feature, ours, _TREE, peer, alike(ours, peer, 1e-4))


def matching(arena: Arena) -> Iterator[Row]:
    ours = arena.run("ours", "applied", lake=arena.lake_with_halos, statistic="match_halos")
    peer = arena.run("halos_h5py", "match_halos", source=arena.source, catalog=arena.catalog)
    yield Row("Matching halos with the twin's", ours, "h5py, NumPy", peer, alike(ours, peer))


def stamps(arena: Arena) -> Iterator[Row]:
    chosen = {"top": max(2, round(_STAMPS * (arena.particles / 512) ** 3)), "by": _MASS}
    box = cl.open_lake(arena.lake_with_halos).box()
    halos = box.catalog("halos", ["GroupPos", _RADIUS], **chosen)
    shutil.rmtree(cache := arena.work / "stamp-radii", ignore_errors=True)
    cache.mkdir()
    words = {"statistic": "stamps", "fields": "Mgas", "pixels": _PIXELS} | chosen
    ours = partial(arena.run, "ours", "applied", lake=arena.lake, **words)
    places = {
        "centers": halos.GroupPos.values.tolist(),
        "widths": (4 * halos[_RADIUS]).values.tolist(),
        "pixels": _PIXELS,
        "radii_in": cache / "peer.npy",
    }
    for stored, state in ((False, "included"), (True, "cached")):
        own = ours(radii_in=cache / "ours", repeats=2) if stored else ours(repeats=1)
        peer = arena.run(
            "pylians", "stamps", source=arena.source, repeats=1, stored=stored, **places
        )
        found, expected = own.answer["Mgas"], peer.answer["Mgas"]
        # The peer's 1,000 points are that far from a sphere that covers hundreds of pixels.
        error = np.max(abs(found - expected).sum(axis=(1, 2)) / expected.sum(axis=(1, 2)))
        agreement = agreed(error, 3e-2, "mass misplaced in the worst")
        yield Row(f"{len(found)} stamps, radii {state}", own, "cKDTree, Pylians", peer, agreement)
    shutil.rmtree(cache)
