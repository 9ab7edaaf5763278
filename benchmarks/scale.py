"""A lake the size of the release, of tiny synthetic boxes: `python -m benchmarks.scale`."""

import os
import secrets
import shutil
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import click
import numpy as np
import psutil
import xarray as xr
from distributed import Client

import camels_lake as cl
from camels_lake.errors import byte_size
from camels_lake.schema.outputs import SCALE_FACTORS
from camels_lake.store.log import Log
from camels_lake.store.storage import Folder
from camels_lake.store.units import Unit, to_rows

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

    def counting(storage: Folder, key: str, spans: Any) -> Any:
        counts["of particles" if "/PartType" in key and "SB35_1024" not in key else "others"] += 1
        return read(storage, key, spans)

    read = Folder.read_spans
    with mock.patch.object(Folder, "read_spans", counting):
        work()
    return (
        f"reads of the lake: {counts.total():,}, of its earlier particles: {counts['of particles']}"
    )


def _with_every_output(lake: Path, copy: Path, products: list[str]) -> None:
    """The same lake, with an index that lists 91 outputs of each product for every run."""
    shutil.rmtree(copy, ignore_errors=True)
    copy.mkdir()
    for name in ("lake.json", "checkpoint.msgpack"):
        shutil.copy(lake / name, copy)
    (copy / "data").symlink_to(lake / "data")
    log, rng = Log.open(Folder(copy)), np.random.default_rng(0)
    real = dict(log.unit_rows["snapshot"])
    for product in products:
        log.unit_rows[product] = {}
        for key in log.runs:
            units = []
            for number, a in enumerate(SCALE_FACTORS):
                rows = tuple(rng.integers(2**27, size=6).tolist())
                sums = [tuple(rng.random(6)) if product == "snapshot" else (0,) * 6] * 2
                names = secrets.token_hex(6), secrets.token_hex(8)
                units.append(Unit(number, *names, True, a, 50, rows[0], 0, rows, *sums))
            log.unit_rows[product][key] = to_rows(units)
            if product == "snapshot":
                log.unit_rows[product][key][-1] = real[key][0]
    log.entries += 1
    log.checkpoint()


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


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(["index", "cluster"]))
@click.option("--work", type=click.Path(path_type=Path), default=Path(__file__).parent / ".work")
def main(parts: tuple[str, ...], work: Path) -> None:
    source = work.absolute() / "source-release"
    if not (source / "ready").exists():
        cl.synthetic.write_archive(source, runs=RUNS, products="snapshot", **_TINY)
        (source / "ready").touch()
    cl.ingest(source, work / "lake-serial", progress=False)
    measurements = {
        "index": lambda: _index(work.absolute()),
        "cluster": lambda: _cluster(work, _sweep(work / "lake-serial")),
    }
    click.echo("| At the release's scale | Measured |\n|---|---|")
    for part in parts or measurements:
        for what, figure in measurements[part]():
            click.echo(f"| {what} | {figure} |")


if __name__ == "__main__":
    main()
