"""`python -m benchmarks.per_run`: reducing a lazy catalog to its runs, beside xarray's groupby."""

import os
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import h5py
import numpy as np
import xarray as xr

import camels_lake as cl

_HEADER = {"Time": 1.0, "Redshift": 0.0, "BoxSize": 5e4, "Omega0": 0.3, "HubbleParam": 0.6711}
_DISTINCT = 8  # catalogs, to which the others are hard links


def noise_lake(folder: Path, runs: int, rows: int) -> cl.Lake:
    """Return a lake of catalogs with random masses, which is written only once."""
    if not (folder / "ready").exists():
        with tempfile.TemporaryDirectory() as source:
            top = Path(source, "FOF_Subfind/IllustrisTNG/L50n512/SB35")
            paths = [top / f"SB35_{run}/groups_090.hdf5" for run in range(runs)]
            for run, path in enumerate(paths):
                path.parent.mkdir(parents=True)
                if run >= _DISTINCT:
                    os.link(paths[run % _DISTINCT], path)
                    continue
                with h5py.File(path, "w") as file:
                    counts = {"Ngroups": rows, "Nsubgroups": 0}
                    header = {
                        f"{n}_{end}": counts[n] for n in counts for end in ("ThisFile", "Total")
                    }
                    file.create_group("Header").attrs.update(_HEADER | header | {"NumFiles": 1})
                    file["Group/GroupMass"] = np.random.default_rng(run).random(rows, "f4")
                    file["Group/GroupLen"] = np.full(rows, 32, "i4")
            cl.ingest(source, folder / "lake", progress=False)
        (folder / "ready").touch()
    return cl.open_lake(folder / "lake").sel(z=0)


def with_per_run(masses: xr.DataArray, how: str) -> xr.DataArray:
    return cl.ensemble.per_run(masses, how).compute()  # type: ignore[arg-type]


def with_groupby(masses: xr.DataArray, how: str) -> xr.DataArray:
    loaded = masses.drop_vars(set(masses.coords) - {"run"}).compute()  # It needs labels in memory.
    return getattr(loaded.groupby("run"), how)()


def measured(work: Callable[[], Any], clock: Callable[[], float]) -> tuple[float, int, Any]:
    """Return the seconds that some work takes, its peak of bytes when repeated, and its result."""
    start = clock()
    result = work()
    seconds = clock() - start
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak, result


@click.command(help=__doc__)
@click.option("--runs", default=1024, show_default=True)
@click.option("--rows", default=5000, show_default=True, help="Halos in each run.")
@click.option("--cpu-time", is_flag=True, help="Count CPU time, as on a busy machine.")
@click.option("--work", type=click.Path(path_type=Path), default=Path(__file__).parent / ".work")
def main(runs: int, rows: int, cpu_time: bool, work: Path) -> None:
    clock = time.process_time if cpu_time else time.perf_counter
    masses = noise_lake(work / f"per-run-{runs}-{rows}", runs, rows).catalog("halos").GroupMass
    with_per_run(masses, "count")  # which loads the kernels
    click.echo("| Reduction | per_run | groupby | Peak of per_run | Peak of groupby |")
    click.echo("|---" * 5 + "|")
    for how in ("mean", "median"):
        seconds, peak, ours = measured(partial(with_per_run, masses, how), clock)
        their_seconds, their_peak, theirs = measured(partial(with_groupby, masses, how), clock)
        np.testing.assert_allclose(ours, theirs.sel(run=ours.run.values), 1e-5)
        click.echo(
            f"| {how} | {seconds:.2f} s | {their_seconds:.2f} s | {peak / 1e6:.0f} MB | "
            f"{their_peak / 1e6:.0f} MB |"
        )


if __name__ == "__main__":
    main()
