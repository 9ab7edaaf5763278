"""How fast the map loader feeds 256^2 maps from a set larger than its memory cap. Needs torch.

python -m benchmarks.loader [--maps 5400] [--memory "256 MB"] [--work FOLDER]
"""

import argparse
import json
import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import camels_lake as cl
from camels_lake.errors import byte_size

SIDE, BATCH, EPOCHS = 256, 64, 3
HEADING = "Source", "Maps", "Size", "Maps/s", "CPU ms a map", "Added memory", "Runs in a batch"


def published(folder: Path, maps: int, volume: str, set_name: str, scale: int) -> cl.Lake:
    """Synthetic CMD arrays of log-normal noise, which hardly compresses."""
    each, side, random = 15 * scale, SIDE * scale, np.random.default_rng(0)
    runs = [f"{set_name}_{n}" for n in range(max(4, maps // (each * scale**2)))]
    (source := folder / "2D_maps/data/IllustrisTNG").mkdir(parents=True)
    labels = source / f"params_{set_name}_IllustrisTNG.txt"
    np.savetxt(labels, random.uniform((0.1, 0.6), (0.5, 1), (len(runs), 2)))
    sidecar = {"volume": volume, "columns": ["Omega0", "sigma8"], "runs": runs}
    labels.with_suffix(".json").write_text(json.dumps(sidecar))
    path = source / f"Maps_Mtot_IllustrisTNG_{set_name}_z=0.00.npy"
    stack = np.lib.format.open_memmap(path, "w+", np.float32, (len(runs) * each, side, side))
    for image in stack:
        image[:] = np.exp(25 + random.standard_normal(image.shape, np.float32))
    del stack, image
    cl.ingest(folder, folder / "lake", products="cmd", progress=False)
    shutil.rmtree(source)
    return cl.open_lake(folder / "lake")


def computed(folder: Path, maps: int) -> cl.Lake:
    """Small synthetic boxes of dark matter, of which a run has 30 maps."""
    runs = [f"SB35_{n}" for n in range(max(4, maps // 30))]
    only = {"products": "snapshot", "fields": ["Masses"], "twins": False, "tracers": False}
    cl.synthetic.write_archive(folder / "archive", runs=runs, particles=8, pieces=1, **only)
    cl.ingest(folder / "archive", folder / "lake", progress=False)
    return cl.open_lake(folder / "lake")


def _memory(word: str) -> int:
    """Linux's own count. The peak that `getrusage` gives is inherited from the parent."""
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{word}:")[2].split()[0])


def measure(folder: Path, memory: str) -> list[str]:
    """In a fresh process, whose peak memory is the loader's."""
    data = cl.learn.open_set(folder)["train"]
    batches = cl.learn.loader(data, BATCH, memory=memory)
    before, walls, cpus, distinct = _memory("VmRSS"), [], [], []
    for _ in range(EPOCHS):
        start, cpu = time.perf_counter(), time.process_time()
        order = [batch.rows.numpy() for batch in batches]
        walls.append(time.perf_counter() - start)
        cpus.append(time.process_time() - cpu)
        assert np.array_equal(np.sort(np.concatenate(order)), np.arange(len(data)))
        distinct += [len(set(data.run[rows])) for rows in order[:-1]]
    peak = _memory("VmHWM")
    assert data.shape == (1, SIDE, SIDE)
    random = np.random.default_rng(0)
    ideal = np.mean([len(set(random.choice(data.run, BATCH, replace=False))) for _ in range(500)])
    return [
        f"{len(data):,}",
        byte_size(len(data) * 4 * SIDE**2),
        f"{len(data) / np.median(walls):,.0f}",
        f"{1e3 * np.median(cpus) / len(data):.2f}",
        byte_size(peak - before),
        f"{np.mean(distinct):.1f} (a full shuffle: {ideal:.1f})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--maps", type=int, default=5400, help="samples in each set")
    parser.add_argument("--memory", default="256 MB", help="the loader's cap")
    parser.add_argument("--work", type=Path, help="where the lakes go, one at a time")
    given = parser.parse_args()
    if given.work:
        given.work.mkdir(parents=True, exist_ok=True)
    cases = {
        "published 256²": (published, ("L25n256", "SB28", 1), {"published": True}),
        "published 512², in quadrants": (
            published,
            ("L50n512", "SB35", 2),
            {"published": True, "quadrants": True},
        ),
        "computed 256², from the cache": (computed, (), {"fields": "Mcdm", "pixels": SIDE}),
    }
    print(f"Batches of {BATCH}, shuffled and turned, within {given.memory}; median of {EPOCHS}.\n")
    print(f"| {' | '.join(HEADING)} |\n{'|---' * len(HEADING)}|")
    for name, (make, arguments, options) in cases.items():
        with (
            tempfile.TemporaryDirectory(dir=given.work) as work,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh,
        ):
            lake = make(Path(work), given.maps, *arguments)
            everything = cl.learn.Split(fractions=(1, 0, 0))
            cl.learn.maps_set(lake, split=everything, **options).save(Path(work, "set"))
            cells = fresh.submit(measure, Path(work, "set"), given.memory).result()
        print(f"| {' | '.join([name, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
