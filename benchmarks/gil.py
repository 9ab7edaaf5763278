"""The share of CPU time under the GIL, which limits how many cores a job can keep busy."""

import ctypes
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

import camels_lake as cl
from benchmarks.arena import Arena
from benchmarks.environments import python_for
from benchmarks.meshes import lognormal_file
from benchmarks.pairs import GALAXIES, RUNS, galaxy_catalogs
from benchmarks.report import Row, Run

_SAMPLES_PER_SECOND = 200
_LEAST_SECONDS = 10  # a short job is repeated for this long
_PR_SET_PTRACER = 0x59616D61


def _profile(job: Callable[[], object], py_spy: Path, stacks: Path) -> tuple[Run, float]:
    """Run `job` under `py-spy record --gil`. Returns its best time and the share."""
    job()  # imports and compiles
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, os.getpid())  # lets a child watch this process
    options = f"--gil --nonblocking --format raw --rate {_SAMPLES_PER_SECOND} --pid {os.getpid()}"
    command = [py_spy, "record", *options.split(), "--output", stacks]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as profiler:
        profiler.stdout.readline()  # it has begun to sample
        tries, cpu_start = [], time.process_time()
        try:
            while sum(tries) < _LEAST_SECONDS:
                start = time.perf_counter()
                job()
                tries.append(time.perf_counter() - start)
            cpu_seconds = time.process_time() - cpu_start
        finally:
            profiler.send_signal(signal.SIGINT)
            profiler.communicate()
    samples = sum(int(line.rpartition(" ")[2]) for line in stacks.read_text().splitlines())
    run = Run(min(tries), psutil.Process().memory_info().rss, {})
    return run, samples / _SAMPLES_PER_SECOND / cpu_seconds


def jobs_of(arena: Arena) -> dict[str, Callable[[], object]]:
    """The jobs to profile, each from files to numbers."""
    lake, output = arena.lake, arena.work / "output"

    def opened() -> cl.Lake:
        return cl.open_lake(lake, cache=False)

    def read_lazily() -> object:
        return opened().particles("gas", "Coordinates").Coordinates.values

    galaxies = galaxy_catalogs(arena, RUNS, 16_000, 4000, 25)[1]

    def correlate() -> object:
        runs = cl.open_lake(galaxies, cache=False)
        return runs.apply(cl.stats.correlation_function, where=GALAXIES).compute()

    def find_neighbours() -> object:
        runs = cl.open_lake(galaxies, cache=False).thin(runs=32)
        return runs.apply(cl.stats.nearest_neighbours, where=GALAXIES).compute()

    def stacking() -> Callable[[], object]:
        runs, halos = (
            cl.open_lake(arena.lake_with_halos, cache=False),
            {"top": 25, "by": "GroupMass"},
        )
        return lambda: runs.apply(cl.stats.sz_stack, observed_z=0.5, **halos).compute()

    ids = opened().box().particles("dm", "ParticleIDs").ParticleIDs.values[::167]

    def ingest() -> None:
        cl.ingest(arena.source, output, progress=False)
        shutil.rmtree(output)

    maps = lognormal_file(arena, 2000, 256, seed=1)
    return {
        "Reading positions of a `Box`": lambda: opened().box().particles("gas", "Coordinates"),
        "Reading positions, through Dask": read_lazily,
        "P(k)": lambda: opened().power_spectrum().compute(),
        "All triangles, 256³": lambda: opened().apply(cl.stats.bispectrum, mesh=256).compute(),
        "`Mtot` maps, radii included": lambda: opened().maps("Mtot").compute(),
        "P(k) of maps, from `.npy`": lambda: cl.stats.mesh_spectrum(maps, size=25),
        "Phase diagram": lambda: opened().apply(cl.stats.phase_diagram).compute(),
        "Flux power spectrum": lambda: opened().apply(cl.stats.flux_power_spectrum).compute(),
        "10,000 DM rays": lambda: opened().apply(cl.stats.sightlines, count=10_000).compute(),
        "ξ(r) of 1,024 runs": correlate,
        "kNN-CDFs of 32 runs": find_neighbours,
        "SZ stacks": stacking(),
        "Particles by ID": lambda: opened().box().particles("dm", "Coordinates", ids=ids),
        "Ingesting snapshots": ingest,
    }


def shares(arena: Arena) -> Iterator[Row]:
    """The stacks that held the GIL are left in the work folder, to show what to tune."""
    py_spy = python_for("py-spy", arena.work).with_name("py-spy")
    for number, (feature, job) in enumerate(jobs_of(arena).items()):
        run, share = _profile(job, py_spy, arena.work / f"gil-{number}.txt")
        yield Row(feature, run, agreement=f"{share:.1%} of CPU time under the GIL")
