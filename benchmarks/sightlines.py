"""Dispersion measures along rays through Voronoi cells, from files to numbers."""

from collections.abc import Iterator

from benchmarks.arena import Arena
from benchmarks.report import Row, alike

RAYS = 10_000


def against_vortrace(arena: Arena) -> Iterator[Row]:
    """The peer's time includes its tree. It is slow, and so is timed once."""
    for axis in "zx":
        options = {"count": RAYS, "axis": axis}
        ours = arena.run("ours", "applied", lake=arena.lake, statistic="sightlines", **options)
        peer = arena.run(
            "voronoi_rays", "dispersion_measures", source=arena.source, repeats=1, **options
        )
        feature = f"DM of {RAYS:,} rays along {axis}"
        yield Row(feature, ours, "h5py, vortrace", peer, alike(ours, peer, 1e-4))


def within_4_gb(arena: Arena) -> Iterator[Row]:
    options = {"statistic": "sightlines", "count": RAYS, "memory": "4GB"}
    yield Row(
        f"DM of {RAYS:,} rays, within 4 GB",
        arena.run("ours", "applied", lake=arena.lake, **options),
    )
