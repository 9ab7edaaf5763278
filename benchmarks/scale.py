"""A lake the size of the release, of tiny synthetic boxes: `python -m benchmarks.scale`."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import click
import numpy as np
import psutil
import xarray as xr
from distributed import Client
from msgspec.structs import replace

import camels_lake as cl
from camels_lake.errors import byte_size
from camels_lake.schema.outputs import SCALE_FACTORS
from camels_lake.schema.suites import is_nbody
from camels_lake.schema.twins import twin_candidates
from camels_lake.store.arrays.chunk_reader import ChunkReader
from camels_lake.store.log import CommitLog
from camels_lake.store.storage import Folder
from camels_lake.store.stored_products import PRODUCT_ROW

_STEPS = {15: "1 2 3 4", 29: "n1 1 2 3", 30: "n4 n3 n2 n1", 32: "n4 n3 n2 n1"}
RUNS = [
    *(f"SB35_{number}" for number in range(1024)),
    *(f"CV_{number}" for number in range(27)),
    "1P_p1_0",
    *(f"1P_p{p}_{s}" for p in range(1, 36) for s in _STEPS.get(p, "n2 n1 1 2").split()),
]
_TINY: dict[str, Any] = {"particles": 8, "pieces": 1, "fields": "Masses", "tracers": False}


def _best(work: Callable[[], object], repeats: int = 5) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(once() for _ in range(repeats))


def _requests(work: Callable[[], object]) -> str:
    counts: Counter[str] = Counter()

    def count(key: str) -> None:
        counts["of particles" if "/PartType" in key and "SB35_1024" not in key else "others"] += 1

    def counting_spans(storage: Folder, key: str, spans: Any) -> Any:
        count(key)
        return read_spans(storage, key, spans)

    def counting_chunks(reader: ChunkReader, *arguments: Any) -> Any:
        for shard in reader.shards:
            count(shard.path)
        return read_chunks(reader, *arguments)

    read_spans, read_chunks = Folder.read_spans, ChunkReader.read
    with (
        mock.patch.object(Folder, "read_spans", counting_spans),
        mock.patch.object(ChunkReader, "read", counting_chunks),
    ):
        work()
    return (
        f"reads of the lake: {counts.total():,}, of its earlier particles: {counts['of particles']}"
    )


def _with_every_output(lake: Path, copy: Path, products: list[str]) -> None:
    """The same lake, with an index that lists 91 outputs of each product for all of `RUNS`.

    Only the units that the lake really has can be read.
    """
    shutil.rmtree(copy, ignore_errors=True)
    copy.mkdir()
    for name in ("lake.json", "checkpoint.msgpack"):
        shutil.copy(lake / name, copy)
    (copy / "data").symlink_to(lake / "data")
    log, rng = CommitLog.open(Folder(copy)), np.random.default_rng(0)
    for example in {run.suite: run for run in log.runs.values()}.values():
        for name in RUNS:
            row = {parameter: rng.random() for parameter in example.table_row}
            run = replace(example, name=name, set=name.partition("_")[0], table_row=row)
            if not is_nbody(run.suite) or twin_candidates(name, run.set, ["1P_p1_0"])[0] == name:
                log.runs.setdefault(run.key, run)
    for product in products:
        real = log.product_rows.get(product, {})
        rows = _invented_units(rng, len(log.runs), of_particles=product == "snapshot")
        log.product_rows[product] = dict(zip(log.runs, rows, strict=True))
        for key, units in real.items():
            log.product_rows[product][key][units["snapshot"]] = units
    log.entries += 1
    log.checkpoint()


def _invented_units(rng: np.random.Generator, runs: int, *, of_particles: bool) -> np.ndarray:
    """Rows of the index over (run, output), as hard to compress as real ones."""
    rows = np.zeros((runs, len(SCALE_FACTORS)), PRODUCT_ROW)
    rows["snapshot"], rows["a"] = range(len(SCALE_FACTORS)), SCALE_FACTORS
    rows["complete"], rows["box_size"] = True, 50
    for name in ("folder_id", "signature"):
        digits = rng.bytes(rows[name].nbytes // 2).hex().encode()
        rows[name] = np.frombuffer(digits, rows[name].dtype).reshape(rows.shape)
    for name in ("bytes", "rows"):
        rows[name] = rng.integers(2**27, size=rows[name].shape)
    for name in ("mass", "squared_mass") if of_particles else ():
        rows[name] = rng.random(rows[name].shape)
    return rows


def _scale_factor(box: cl.Box) -> float:
    return box.a


_QUERIES: dict[str, Callable[[cl.Lake], Any]] = {
    "spectra": lambda lake: lake.power_spectrum(),
    "maps": lambda lake: lake.maps(["Mtot", "Mcdm"]),
    "mass functions": lambda lake: lake.apply(cl.stats.halo_mass_function),
    "your own function": lambda lake: lake.apply(_scale_factor, 0.0),
}


def _resident(figure: str) -> int:
    """The bytes of this process's VmRSS (now) or VmHWM (at the peak)."""
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{figure}:")[2].split()[0])


def _building(small: Path, whole: Path, name: str) -> str:
    """For a new process, in which the same query of a small lake first imports what is needed."""
    _QUERIES[name](cl.open_lake(small, cache=False).sel(snapshot=90))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = _resident("VmRSS"), time.perf_counter()
    _QUERIES[name](cl.open_lake(whole, cache=False))
    seconds, added = time.perf_counter() - start, _resident("VmHWM") - before
    return f"{seconds:.2f} s; {byte_size(added)} on top of the imports' {byte_size(before)}"


def _computing_a_few(whole: Path) -> str:
    """The time for a few ratios out of a sweep of everything, and out of a sweep of those alone."""
    lake, few = cl.open_lake(whole, cache=False), {"run": slice("CV_0", "CV_2"), "snapshot": 90}
    of_all, alone = (b.power_spectrum() / b.nbody.power_spectrum() for b in (lake, lake.sel(**few)))
    xr.testing.assert_equal(of_all.sel(few).compute(), alone.compute())
    seconds = _best(lambda: of_all.sel(few).compute()), _best(alone.compute)
    return "{:.0f} ms; {:.0f} ms if only they are selected".format(*np.multiply(seconds, 1000))


def _lazy_sweeps(work: Path) -> Iterator[tuple[str, str]]:
    source, small, whole = (work / name for name in ("source-few", "lake-few", "lake-lazy"))
    products = ["snapshot", "subfind"]
    if not (source / "ready").exists():
        # A template is made from the first box of all, so that one must be real too.
        runs = ["1P_p1_n2", "CV_0", "CV_1", "CV_2"]
        cl.synthetic.write_archive(source, runs=runs, snapshots=[0, 90], products=products, **_TINY)
        (source / "ready").touch()
    cl.ingest(source, small, progress=False)
    _with_every_output(small, whole, products)
    for name in _QUERIES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            figures = pool.submit(_building, small, whole, name).result()
        yield f"Open it and build a lazy sweep of 1,192 runs x 91 outputs: {name}", figures
    yield "Compute 3 boxes of its hydro / N-body spectra", _computing_a_few(whole)
    with cl.cluster(workers=2, device="cpu"):
        yield "The same on a cluster", _computing_a_few(whole)


def _index(work: Path) -> Iterator[tuple[str, str]]:
    whole, extra = work / "lake-whole", work / "source-extra"
    for products in (["snapshot", "subfind", "rockstar", "pk", "members"], ["snapshot"]):
        _with_every_output(work / "lake-serial", whole, products)
        opening = lambda: cl.open_lake(whole, cache=False).index  # noqa: E731
        what = f"1,192 runs x 91 outputs with twins, {len(products)} products an output"
        yield f"Open the index of {what}", f"{_best(opening):.2f} s; {_requests(opening)}"
        building = _best(lambda: cl.open_lake(whole).sel(z=0).power_spectrum())
        yield "Open it and build a lazy sweep of 1,192 boxes", f"{building:.2f} s"
    (whole / "data").unlink()
    cl.synthetic.write_archive(extra, runs="SB35_1024", products="snapshot", **_TINY)
    start = time.perf_counter()
    requests = _requests(lambda: cl.ingest(extra, whole, progress=False))
    yield "Add one run and its twin", f"{time.perf_counter() - start:.2f} s; {requests}"
    again = lambda: cl.ingest(work / "source-release", work / "lake-serial", progress=False)  # noqa: E731
    yield "Find nothing new in 2,264 snapshots", f"{_best(again, 2):.2f} s; {_requests(again)}"


def _commands(work: Path) -> Iterator[tuple[str, str]]:
    def command(*words: str | Path) -> None:
        program = Path(sys.executable).with_name("camels-lake")
        subprocess.run([program, *words], check=True, stdout=subprocess.DEVNULL)

    if not (work / "demo" / "maps.png").exists():
        command("demo", work / "demo")
    for name, *words in (["--help"], ["status", work / "demo" / "lake"]):
        seconds = _best(partial(command, name, *words))
        yield f"`camels-lake {name}`" + (" on the demo" if words else ""), f"{seconds:.2f} s"


def _sweep(lake: Path) -> xr.Dataset:
    boxes = cl.open_lake(lake).sel(z=0)
    results = {"hydro": boxes.power_spectrum(), "nbody": boxes.nbody.power_spectrum()}
    results |= {"hydro_map": boxes.maps("Mtot").Mtot, "nbody_map": boxes.nbody.maps("Mtot").Mtot}
    return xr.Dataset({k: v.reset_coords(drop=True) for k, v in results.items()}).compute()


def _killing_a_worker(client: Client, work: Callable[[], Any]) -> tuple[Any, float]:
    """The result of `work` and its seconds, with SIGKILL sent to a worker five seconds in."""
    before = set(client.run(os.getpid).values())
    killer = threading.Timer(5, os.kill, [min(before), signal.SIGKILL])
    start = time.perf_counter()
    killer.start()
    result = work()
    if killer.is_alive():
        killer.cancel()
        raise SystemExit("The work ended before a worker could be killed.")
    return result, time.perf_counter() - start


def _cluster(work: Path, serial: xr.Dataset) -> Iterator[tuple[str, str]]:
    lake = work / "lake-cluster"
    shutil.rmtree(lake, ignore_errors=True)
    with cl.cluster(workers=2, device="cpu") as client:
        watched = psutil.Process(), psutil.Process(client.run_on_scheduler(os.getpid))

        def memory() -> str:
            return ", ".join(byte_size(process.memory_info().rss) for process in watched)

        yield "Client and scheduler memory at the start", memory()
        ingest = lambda: cl.ingest(work / "source-release", lake, progress=False)  # noqa: E731
        _, seconds = _killing_a_worker(client, ingest)
        yield "Ingest 2,264 boxes on two workers, one killed", f"{seconds:.0f} s; {memory()}"
        swept, seconds = _killing_a_worker(client, lambda: _sweep(lake))
        xr.testing.assert_equal(swept, serial)
        yield "Their spectra and maps, one killed", f"{seconds:.0f} s; {memory()}; equal to serial"
        boxes = cl.open_lake(lake).sel(z=0)
        idle = _best(lambda: boxes.apply(lambda box: box.a, 0.0).compute(), 3)
        yield "Overhead: a statistic that does nothing", f"{1000 * idle / len(RUNS):.1f} ms a box"
        for name, query in (
            ("spectra", boxes.power_spectrum),
            ("maps", lambda: boxes.maps("Mtot")),
        ):
            again = _best(lambda query=query: query().compute(), 3)
            yield f"1,192 {name} again, from the cache", f"{again:.2f} s; {memory()}"
    again = _best(lambda: cl.open_lake(lake).sel(z=0).power_spectrum().compute(), 3)
    yield "1,192 spectra again, without a cluster", f"{again:.2f} s"


def _release(work: Path) -> Path:
    """Write one output of every run into `work`, and ingest it on threads."""
    source = work / "source-release"
    if not (source / "ready").exists():
        cl.synthetic.write_archive(source, runs=RUNS, products="snapshot", **_TINY)
        (source / "ready").touch()
    cl.ingest(source, work / "lake-serial", progress=False)
    return work


_PARTS: dict[str, Callable[[Path], Iterator[tuple[str, str]]]] = {
    "lazy": _lazy_sweeps,
    "commands": _commands,
    "index": lambda work: _index(_release(work)),
    "cluster": lambda work: _cluster(work, _sweep(_release(work) / "lake-serial")),
}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(_PARTS)))
@click.option("--work", type=click.Path(path_type=Path), default=Path(__file__).parent / ".work")
def main(parts: tuple[str, ...], work: Path) -> None:
    """The parts `lazy` and `commands` are quick. The others write 2,264 snapshots first."""
    click.echo("| At the release's scale | Measured |\n|---|---|")
    for part in parts or _PARTS:
        for what, figure in _PARTS[part](work.absolute()):
            click.echo(f"| {what} | {figure} |")


if __name__ == "__main__":
    main()
