"""`python -m benchmarks.full_cache`: what a write costs in an empty cache, and in a full one."""

import tempfile
import time
from pathlib import Path

import click
import numpy as np

import camels_lake as cl
from camels_lake.results.caching.layout import large_folders
from camels_lake.store.storage import Folder

_RUNS = 25
_SIZE = 270_000  # bytes: just enough for a result to count against the cap
_TIMED = 500  # writes, among which a full cache is listed several times


def noise(box: cl.Box, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, 256, _SIZE, dtype="u1")


def write(lake: Path, cache: Path, cap: int | None, first: int, count: int) -> float:
    """Return the milliseconds that a query takes for each result that it caches."""
    opened, start = cl.open_lake(lake, cache=cache, cache_size=cap).sel(z=0), time.perf_counter()
    for seed in range(first // _RUNS, (first + count) // _RUNS):
        opened.apply(noise, np.empty(_SIZE, "u1"), version=1, seed=seed).compute(scheduler="sync")
    return 1000 * (time.perf_counter() - start) / count


@click.command(help=__doc__)
@click.option("--entries", default=10_000, show_default=True)
@click.option("--repeats", default=3, help="The best of this many runs counts.")
def main(entries: int, repeats: int) -> None:
    with tempfile.TemporaryDirectory() as work:
        source, lake, full = (Path(work, name) for name in ("source", "lake", "full"))
        runs = [f"CV_{number}" for number in range(_RUNS)]
        cl.synthetic.write_archive(source, runs=runs, particles=4, products="snapshot", twins=False)
        cl.ingest(source, lake, fields="Masses", progress=False)
        write(lake, full, None, 0, entries)
        cap = sum(folder.size for folder in large_folders(Folder(full)))
        times = [
            (
                write(lake, Path(work, f"empty-{n}"), cap, 0, _TIMED),
                write(lake, full, cap, entries + n * _TIMED, _TIMED),
            )
            for n in range(repeats)
        ]
        (empty, at_cap), held = np.min(times, axis=0), len(large_folders(Folder(full)))
    click.echo(
        f"A write takes {empty:.2f} ms in an empty cache, and {at_cap:.2f} ms in a full one of "
        f"{held:,} results: {at_cap / empty:.2f} times as long."
    )


if __name__ == "__main__":
    main()
