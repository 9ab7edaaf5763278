"""`python -m benchmarks.suite_lists`: queries of a list of suites, beside one query for each."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import xarray as xr

import camels_lake as cl

SUITES = ["IllustrisTNG", "SIMBA", "Astrid", "Swift-EAGLE"]
_MOST_RATIO = 1.1

Query = Callable[[cl.Lake], Any]


def particle_count(box: cl.Box) -> float:
    return float(box.count("dm"))


def largest_halo(box: cl.Box) -> xr.Dataset:
    return box.catalog("halos", "GroupMass", top=1, by="GroupMass")


# Queries that take so little for each box that any cost of joining shows.
OF_TINY_BOXES: dict[str, Query] = {
    "stellar mass function": lambda lake: lake.apply(cl.stats.stellar_mass_function),
    "halo mass function": lambda lake: lake.apply(cl.stats.halo_mass_function),
    "a number from each header": lambda lake: lake.apply(particle_count),
    "a table from each box": lambda lake: lake.apply(largest_halo),
    "catalog": lambda lake: lake.catalog("halos", ["GroupMass", "GroupPos"]),
    "catalog with a cut": lambda lake: lake.catalog("halos", "GroupPos", "GroupMass > 1e13"),
    "power spectrum, 8^3": lambda lake: lake.power_spectrum("dm", mesh=8),
}
OF_LARGER_BOXES: dict[str, Query] = {
    "power spectrum": lambda lake: lake.power_spectrum(),
    "maps": lambda lake: lake.maps("Mcdm", kernel="cic"),
}


def synthetic_lake(folder: Path, runs: int, particles: int) -> Path:
    """Return a lake with so many synthetic LH runs of each suite, which is written only once."""
    if not (folder / "ready").exists():
        names = [f"LH_{number}" for number in range(runs)]
        options: dict[str, Any] = {"products": ["snapshot", "subfind"], "twins": False}
        with tempfile.TemporaryDirectory() as source:
            for suite in SUITES:
                cl.synthetic.write_archive(
                    source, suite=suite, runs=names, particles=particles, **options
                )
            cl.ingest(source, folder / "lake", fields="mass", progress=False)
        (folder / "ready").touch()
    return folder / "lake"


def timed(
    lake: Path, suites: list[Any], query: Query, clock: Callable[[], float]
) -> tuple[float, list[Any]]:
    """Return the seconds from selecting to having the values, and the result for each choice."""
    lakes = [cl.open_lake(lake, suite=suite, cache=False) for suite in suites]
    start = clock()
    results = [query(each.sel(z=0)).compute() for each in lakes]
    return clock() - start, results


def are_equal(joined: Any, separate: list[Any]) -> bool:
    """Return whether each suite's part of a result has exactly the values of its own result."""
    for suite, alone in zip(SUITES, separate, strict=True):
        (dim,) = joined.suite.dims
        part = joined.isel({dim: np.flatnonzero(joined.suite.values == suite)})
        pairs = [(part, alone)] if isinstance(alone, xr.DataArray) else []
        pairs += [(part[name], alone[name]) for name in getattr(alone, "data_vars", ())]
        if not all(np.array_equal(np.ravel(a), np.ravel(b), equal_nan=True) for a, b in pairs):
            return False
    return True


@click.command(help=__doc__)
@click.option("--runs", default=128, show_default=True, help="Tiny boxes in each suite.")
@click.option("--particles", default=64, show_default=True, help="Per side of the larger boxes.")
@click.option("--repeats", default=5, help="The best of this many runs counts.")
@click.option("--cpu-time", is_flag=True, help="Count CPU time, as on a busy machine.")
@click.option("--work", type=click.Path(path_type=Path), default=Path(__file__).parent / ".work")
def main(runs: int, particles: int, repeats: int, cpu_time: bool, work: Path) -> None:
    clock, faults = time.process_time if cpu_time else time.perf_counter, []
    click.echo("| Query | Boxes | List | Separately | Ratio | Values |\n" + "|---" * 6 + "|")
    for count, side, queries in ((runs, 8, OF_TINY_BOXES), (2, particles, OF_LARGER_BOXES)):
        lake = synthetic_lake(work / f"suites-{count}-{side}", count, side)
        for name, query in queries.items():
            # The two take turns, and the first turn, which loads kernels, does not count.
            turns = [
                [timed(lake, suites, query, clock) for suites in ([SUITES], SUITES)]
                for _ in range(1 + repeats)
            ]
            together, apart = np.min([[seconds for seconds, _ in turn] for turn in turns[1:]], 0)
            (_, (joined,)), (_, separate) = turns[-1]
            is_equal = are_equal(joined, separate)
            click.echo(
                f"| {name} | {len(SUITES)} x {count} of {side}³ | {1000 * together:.0f} ms | "
                f"{1000 * apart:.0f} ms | {together / apart:.2f} | "
                f"{'equal' if is_equal else 'DIFFERENT'} |"
            )
            if not is_equal or together > _MOST_RATIO * apart:
                faults.append(name)
    if faults:
        raise SystemExit(f"Different, or over {_MOST_RATIO} times as slow: {', '.join(faults)}.")


if __name__ == "__main__":
    main()
