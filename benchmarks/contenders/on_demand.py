"""A lake that fills itself from a web server, and a plain download of the same files."""

import http.client
import os
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from clock import OUTPUT, REQUEST, compete

import camels_lake as cl

_PLAIN_CONNECTIONS = 4  # which keep the link full while each waits for its next answer


def _query(lake: cl.Lake, statistic: str) -> np.ndarray:
    lake = lake.sel(z=0)
    if statistic == "spectrum":
        return lake.power_spectrum().values
    if statistic == "small_spectrum":
        return lake.power_spectrum(mesh=32).values
    return lake.apply(cl.stats.halo_mass_function).values


def _open(url: str, lake: str | Path = OUTPUT, **options: object) -> cl.Lake:
    return cl.open_lake(lake, source=url, suite="IllustrisTNG", volume="L50n512", **options)


def opening(url: str, lake: str) -> dict:
    return {"runs": _open(url, lake).sel(z=0).power_spectrum().sizes["run"]}


def query(url: str, statistic: str) -> dict:
    return {"value": _query(_open(url), statistic)}


def ingested(archive: str, statistic: str, fields: str | list[str] | None = None) -> dict:
    cl.ingest(archive, OUTPUT, fields=fields, progress=False)
    boxes = [sum(map(_size, run.rglob("c.*"))) for run in OUTPUT.glob("data/*/*/*")]
    return {"value": _query(cl.open_lake(OUTPUT), statistic), "box_bytes": max(boxes)}


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size if path.is_file() else 0
    return 0


def _bytes_on_disk() -> int:
    """Of particles and scratch files, including those that are open but have no name."""
    paths = (Path(top, name) for top, _, names in os.walk(OUTPUT / "data") for name in names)
    size = sum(_size(path) for path in paths if path.name.startswith("c."))
    size += sum(_size(Path(top, n)) for top, _, names in os.walk(OUTPUT / "scratch") for n in names)
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if descriptor.readlink().parent == OUTPUT / "scratch":
                size += _size(descriptor)
    return size


def limited_sweep(url: str, statistic: str, max_size: int) -> dict:
    sizes, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            sizes.append(_bytes_on_disk())

    threading.Thread(target=watch, daemon=True).start()
    value = _query(_open(url, max_size=max_size), statistic)
    done.set()
    others = sum(map(_size, OUTPUT.glob("data/**/*"))) - _bytes_on_disk()
    return {"value": value, "peak": max(sizes), "metadata": others}


def download(url: str, paths: str) -> dict:
    """It is told the files' names, has no limit on requests, and throws the bytes away."""
    names = Path(paths).read_text().split()

    def fetch(share: list[str]) -> int:
        connection, size = http.client.HTTPConnection(urlsplit(url).netloc), 0
        for name in share:
            connection.request("GET", f"/{name}")
            response = connection.getresponse()
            while block := response.read(1 << 20):
                size += len(block)
        return size

    shares = [names[first::_PLAIN_CONNECTIONS] for first in range(_PLAIN_CONNECTIONS)]
    with ThreadPoolExecutor(_PLAIN_CONNECTIONS) as pool:
        return {"bytes": sum(pool.map(fetch, shares))}


def _warm_up(source: str) -> None:
    """Import the modules and load the kernels, with a tiny archive on disk."""
    for product, statistic in (("snapshot", "small_spectrum"), ("subfind", "mass_function")):
        with tempfile.TemporaryDirectory() as lake:
            cl.ingest(source, lake, products=product, progress=False)
            _query(cl.open_lake(lake), statistic)


if tiny := REQUEST["options"].pop("warm_up", None):
    _warm_up(tiny)
compete({job.__name__: job for job in (opening, query, ingested, limited_sweep, download)})
