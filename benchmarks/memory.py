"""Large jobs in a process that is told it has little memory. Meant for `--particles 512`."""

from collections.abc import Iterator

import numpy as np

from benchmarks.arena import Arena, agreed, row
from benchmarks.maps import CMD


def under_limits(arena: Arena) -> Iterator[str]:
    run = arena.run("ours", "ingestion", source=arena.source, repeats=1, memory="4GB")
    yield row("ingestion, all fields, 4 GB", "camels_lake", run)
    run = arena.run("ours", "maps", lake=arena.lake, fields=CMD, repeats=1, memory="6GB")
    yield row("all 13 maps, radii included, 6 GB", "camels_lake", run)
    mesh = 2 * arena.particles
    whole = arena.run("ours", "spectrum", lake=arena.lake, mesh=mesh, repeats=1)
    run = arena.run("ours", "spectrum", lake=arena.lake, mesh=2 * mesh, repeats=1, memory="8GB")
    # Far below the coarser mesh's Nyquist frequency, the two measure the same thing.
    low = slice(mesh // 16)
    error = np.abs(run.answer["power"][low] / whole.answer["power"][low] - 1).max()
    yield row(
        f"P(k), {2 * mesh}^3, 8 GB", "camels_lake", run, None, agreed(error, 1e-3, "at low k")
    )
