"""Particles by ID, face-on stamps and following main branches, from files to numbers."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import camels_lake as cl
from benchmarks.arena import Arena
from benchmarks.report import Row, agreed, alike

_HALOS, _PIXELS, _IDS = 100, 64, 100_000
_FOLLOWED = list(range(10, 20))  # the halos whose particles are followed
_TREE = "h5py, cKDTree"


def one_galaxy(arena: Arena) -> Iterator[Row]:
    trees = arena.synthetic("trees", "sublink")
    cl.ingest(trees, lake := arena.lake_with_halos, progress=False)
    first, *_, last = arena.shape.snapshots
    box = cl.open_lake(lake).sel(snapshot=last).box()
    ours = partial(arena.run, "ours", lake=lake)
    peer = partial(arena.run, "branches_h5py", source=arena.source)

    every_id = box.particles("dm", "ParticleIDs").ParticleIDs.values
    choices = {
        "a halo's": box.particles("dm", "ParticleIDs", halo=_FOLLOWED[0]).ParticleIDs.values,
        "random": np.random.default_rng(0).choice(every_id, min(_IDS, len(every_id)), False),
    }
    for which, ids in choices.items():
        np.save(path := arena.work / "ids.npy", ids)
        options = {"snapshot": first, "ids": path, "fields": ["Coordinates", "Velocities"]}
        own, other = ours("by_id", **options), peer("by_id", **options)
        feature = f"{len(ids):,} particles by ID in one output, {which}"
        yield Row(feature, own, "h5py, NumPy", other, alike(own, other))

    view = {"snapshot": last, "top": _HALOS, "pixels": _PIXELS}
    own = ours(
        "face_on",
        fields="Mgas",
        kernel="cic",
        by="Group_M_Crit200",
        width="2 * Group_R_Crit200",
        rotation="face-on",
        spin_species="gas",
        spin_radius="Group_R_Crit200",
        **view,
    )
    other = peer("face_on", catalog=arena.catalog, **view)
    found, expected = own.answer["Mgas"], other.answer["Mgas"]
    error = np.max(abs(found - expected).sum(axis=(1, 2)) / expected.sum(axis=(1, 2)))
    agreement = agreed(error, 1e-3, "mass misplaced in the worst")
    yield Row(f"{len(found)} face-on stamps in one output", own, _TREE, other, agreement)

    options = {"snapshot": last, "halos": _HALOS}
    own = ours("followed_sums", **options)
    other = peer("followed_sums", catalog=arena.catalog, trees=trees, **options)
    yield Row(f"Gas in R200c along {_HALOS} branches", own, _TREE, other, alike(own, other, 1e-5))

    options = {"snapshot": last, "halos": _FOLLOWED}
    own = ours("followed_particles", **options)
    other = peer("followed_particles", catalog=arena.catalog, **options)
    feature = f"The dark matter of {len(_FOLLOWED)} halos at every output"
    yield Row(feature, own, "h5py, NumPy", other, alike(own, other))
