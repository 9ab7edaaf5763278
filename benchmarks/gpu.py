"""The GPU path on a Dask-CUDA worker, beside the same machine's CPU path: `make gpu-report`.

Rows are printed as they are measured, the most important first, and one that fails does not stop
the others.
"""

import os
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
from distributed import Client

import camels_lake as cl
from benchmarks import gpu_probes, plain_cupy
from benchmarks.arena import Arena
from benchmarks.gpu_probes import Timing, timed
from benchmarks.report import DISAGREEMENTS, agreed, exit_if_answers_differed
from benchmarks.shapes import Shape, store_float32_coordinates
from camels_lake.errors import byte_size
from camels_lake.runtime import devices
from camels_lake.runtime.threads import cores

HEADING = "Job", "GPU", "GPU busy", "Cores busy", "CPU path", "Its cores busy", "Agreement"
RELEASE_BOXES, DEADLINE = 1192, 20 * 60
_FEW_BOXES = 3  # in a sweep of maps, and in the CPU's sweep of spectra

Row = tuple[str, ...]


def make_lake(work: Path, particles: int, boxes: int) -> Path:
    """Make runs that link to one box, which is stored once. A sweep computes each of them."""
    name = f"float32-masses-{particles}"
    shape = Shape(name, "", particles, fields=["Masses"], then=store_float32_coordinates)
    source, lake = Arena(work, shape).source, work / f"sweep-{name}"
    first = next(source.rglob("CV_0"))
    for number in range(1, boxes):
        if not (link := first.with_name(f"CV_{number}")).exists():
            link.symlink_to(first)
    cl.ingest(source, lake, progress=False)
    return lake


def forget_pages(lake: Path) -> None:
    os.sync()  # pages that are still to be written would stay
    for path in filter(Path.is_file, lake.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _agreement(found: Any, expected: Any, limit: float, what: str) -> str:
    found, expected = np.asarray(found), np.asarray(expected)
    scale = np.abs(expected) + 1e-9 * np.abs(expected).max()  # a pixel may be empty
    return agreed(float(np.max(np.abs(found - expected) / scale)), limit, what)


def _gpu_cells(timing: Timing, boxes: int = 1) -> Row:
    busy = "not known" if timing.busy_gpu is None else f"{timing.busy_gpu:.0%}"
    return f"{timing.seconds / boxes:.2f} s", busy, f"{timing.busy_cores:.1f}"


def _cpu_cells(timing: Timing, boxes: int = 1) -> Row:
    return f"{timing.seconds / boxes:.2f} s", f"{timing.busy_cores:.1f}"


def _maps_along_z(box: cl.Box, kernel: str, device: str) -> np.ndarray:
    return cl.stats.maps(box, "Mtot", kernel=kernel, axis="z", device=device).Mtot.values


def _radii(box: cl.Box) -> tuple[Timing, Timing, int]:
    gpu, cpu = (timed(partial(box.radii, "dm", device=name)) for name in ("gpu", "cpu"))
    differing = int((gpu.answer != cpu.answer).sum())
    gpu.answer = cpu.answer = None  # they are large
    return gpu, cpu, differing


@dataclass
class Report:
    client: Client
    path: Path
    tiny_path: Path  # a small lake, on which the CPU path compiles before it is timed
    cache: Path  # an empty folder
    gpu_load: Callable[[], float] | None

    def __post_init__(self) -> None:
        self.sweep = cl.open_lake(self.path, cache=False).sel(z=0)
        self.boxes = self.sweep.index.sizes["run"]
        self.runs = [f"CV_{number}" for number in range(min(self.boxes, _FEW_BOXES))]
        self.few, self.one = self.sweep.sel(run=self.runs), self.sweep.sel(run="CV_0")
        self.tiny = cl.open_lake(self.tiny_path, cache=False).sel(run="CV_0", z=0)
        self.caching = cl.open_lake(self.path, cache=self.cache).sel(z=0)

    def rows(self) -> Iterator[Row]:
        for section in (
            self.spectra,
            self.maps,
            self.stages,
            self.radii,
            self.kernels,
            self.others,
        ):
            try:
                yield from section()
            except Exception as error:
                traceback.print_exc()
                DISAGREEMENTS.append(section.__name__)
                yield section.__name__, f"FAILED: {error!r:.200}"

    def _timed(self, work: Callable[[], Any]) -> Timing:
        return timed(work, self.gpu_load)

    def _on_worker(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.client.submit(partial(function, *arguments), pure=False).result()

    def spectra(self) -> Iterator[Row]:
        first = self._timed(self.one.power_spectrum(device="gpu").compute)
        yield "P(k): a worker's first box, with compiling and the self-check", *_gpu_cells(first)
        self.few.power_spectrum(device="gpu").compute()  # pins the memory for reading ahead
        gpu = self._timed(self.sweep.power_spectrum(device="gpu").compute)
        self.tiny.power_spectrum(mesh=128, device="cpu").compute()
        cpu = timed(self.few.power_spectrum(device="cpu").compute)
        yield (
            f"**P(k)**, {first.answer.attrs['mesh']}³ mesh, a box in a sweep of {self.boxes}",
            *_gpu_cells(gpu, self.boxes),
            *_cpu_cells(cpu, len(self.runs)),
            _agreement(gpu.answer, cpu.answer[:1], 1e-4, "worst bin"),
        )

    def maps(self) -> Iterator[Row]:
        first = self._timed(self.one.maps("Mtot", device="gpu").compute)
        yield "Maps: a worker's first box, with compiling and the self-check", *_gpu_cells(first)
        count, pixels = 3 * first.answer.sizes["slab"], first.answer.sizes["u"]
        boxes = len(self.runs)
        gpu = self._timed(self.few.maps("Mtot", device="gpu").compute)
        self.tiny.maps("Mtot", device="cpu").compute()
        cpu = timed(self.one.maps("Mtot", device="cpu").compute)
        yield (
            f"**{count} `Mtot` maps** of {pixels}² with radii, a box in a sweep of {boxes}",
            *_gpu_cells(gpu, boxes),
            *_cpu_cells(cpu),
            _agreement(gpu.answer.Mtot, cpu.answer.Mtot, 1e-4, "worst pixel"),
        )
        gpu = self._timed(self.caching.sel(run=self.runs).maps("Mtot", device="gpu").compute)
        yield "The same, writing radii and maps to the cache", *_gpu_cells(gpu, boxes)

    def stages(self) -> Iterator[Row]:
        box = self.one.box()
        size, reading, copying = self._on_worker(gpu_probes.transfers, box)
        yield f"P(k): reading its {byte_size(size)} alone", "", "", "", *_cpu_cells(reading)
        yield "P(k): copying them alone", f"{copying:.3f} s"
        for name, job in (
            ("P(k)", [cl.stats.power_spectrum, box]),
            ("Maps", [cl.stats.maps, box, "Mtot"]),
        ):
            for stage, seconds in self._on_worker(gpu_probes.stages, *job).items():
                yield f"{name}, stage by stage: {stage}", f"{seconds:.3f} s"

    def radii(self) -> Iterator[Row]:
        gpu, cpu, differing = self._on_worker(_radii, self.one.box())
        same = agreed(differing, 0, "differing")
        yield "Radii of the dark matter, to the host", *_gpu_cells(gpu), *_cpu_cells(cpu), same

    def kernels(self) -> Iterator[Row]:
        for kernel in ("sphere", "spline"):
            maps = partial(
                self._on_worker, _maps_along_z, self.caching.sel(run="CV_0").box(), kernel
            )
            maps("gpu")  # compiles
            self._on_worker(_maps_along_z, self.tiny.box(), kernel, "cpu")
            gpu, cpu = self._timed(partial(maps, "gpu")), timed(partial(maps, "cpu"))
            same = _agreement(gpu.answer, cpu.answer, 1e-4, "worst pixel")
            yield f"`{kernel}` maps along z, radii cached", *_gpu_cells(gpu), *_cpu_cells(cpu), same

    def others(self) -> Iterator[Row]:
        cold = {}
        for device in ("gpu", "cpu"):
            forget_pages(self.path)
            cold[device] = self._timed(self.one.power_spectrum(device=device).compute)
        yield "P(k) of one box from a cold disk", *_gpu_cells(cold["gpu"]), *_cpu_cells(cold["cpu"])
        plain = partial(self._on_worker, plain_cupy.spectrum, self.one.box())
        plain()  # compiles
        gpu = self._timed(plain)
        same = _agreement(gpu.answer, cold["gpu"].answer, 1e-3, "worst bin")
        yield "P(k) in plain CuPy", *_gpu_cells(gpu), "", "", same
        rate = byte_size(self.one.index.bytes.item() * RELEASE_BOXES / DEADLINE)
        yield (f"{RELEASE_BOXES:,} boxes in 20 minutes would need storage of {rate}/s",)


def _print(cells: Row) -> None:
    click.echo(f"| {' | '.join([*cells, *[''] * (len(HEADING) - len(cells))])} |")


@click.command()
@click.option("--particles", default=512, help="Per side.")
@click.option("--boxes", default=12, help="In the sweep.")
@click.option(
    "--work", type=click.Path(path_type=Path), default=Path(__file__).parent / ".work" / "gpu"
)
def main(particles: int, boxes: int, work: Path) -> None:
    if cause := devices.why_no_gpu():
        raise click.ClickException(cause)
    import cupy

    start = time.perf_counter()
    lakes = make_lake(work.absolute(), particles, boxes), make_lake(work.absolute(), 12, 1)
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    click.echo(
        f"{name}, {cores()} cores, CuPy {cupy.__version__}. A synthetic box of 2 x {particles}³ "
        f"with float32 coordinates, made in {time.perf_counter() - start:.0f} s.\n"
        "The aims for an H100 and 2 x 512³: P(k) in 0.6 s, or in 1.5 s on 16 cores; maps in 4 s.\n"
    )
    _print(HEADING)
    _print(("---",) * len(HEADING))
    with (
        cl.cluster(workers=1, device="gpu") as client,
        tempfile.TemporaryDirectory(dir=work) as cache,
    ):
        for row in Report(client, *lakes, Path(cache), gpu_probes.gpu_load_meter()).rows():
            _print(row)
    click.echo(f"\nAll this took {time.perf_counter() - start:.0f} s.")
    exit_if_answers_differed()


if __name__ == "__main__":
    main()
