"""What the GPU report measures: the time of each stage, and how busy the GPU and the cores are."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil

import camels_lake as cl
from camels_lake.runtime.threads import cores, thread_map
from camels_lake.stats.clustering.weighted_particles import WeightedParticles, particle_stream

_SAMPLE_EVERY = 0.05  # seconds


@dataclass
class Timing:
    answer: Any
    seconds: float
    busy_cores: float
    busy_gpu: float | None  # the share of the time in which a kernel ran


def timed(work: Callable[[], Any], gpu_load: Callable[[], float] | None = None) -> Timing:
    """Time some work, which may run in this process or in its workers."""
    loads, done = [], threading.Event()

    def sample() -> None:
        while gpu_load and not done.wait(_SAMPLE_EVERY):
            loads.append(gpu_load())

    threading.Thread(target=sample, daemon=True).start()
    cpu_before, start = _cpu_seconds(), time.perf_counter()
    try:
        answer = work()
    finally:
        done.set()
    seconds = time.perf_counter() - start
    busy_cores = (_cpu_seconds() - cpu_before) / seconds
    return Timing(answer, seconds, busy_cores, float(np.mean(loads)) if loads else None)


def _cpu_seconds() -> float:
    total, this = 0.0, psutil.Process()
    for process in (this, *this.children(recursive=True)):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])  # with children that have ended
    return total


def gpu_load_meter() -> Callable[[], float] | None:
    """Return a function that gives the first GPU's load, if the driver tells it."""
    import cupy
    import pynvml

    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByPciBusId(cupy.cuda.Device(0).pci_bus_id)
        pynvml.nvmlDeviceGetUtilizationRates(handle)
    except pynvml.NVMLError:  # a partition of a GPU has no such figure
        return None
    return lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100


class _Stages:
    """Charges every moment of one thread to the innermost stage that it is in."""

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self.seconds: Counter[str] = Counter()
        self._synchronize = synchronize
        self._open, self._since = ["Python, and work on the host"], time.perf_counter()

    def charge(self, name: str | None = None) -> None:
        before, self._since = self._since, time.perf_counter()
        self.seconds[name or self._open[-1]] += self._since - before

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self.charge()
        self._synchronize()
        self.charge("copies and other array operations")
        self._open.append(name)
        try:
            yield
        finally:
            self._synchronize()
            self.charge()
            self._open.pop()


def stages(statistic: Callable[..., Any], box: cl.Box, *arguments: Any) -> dict[str, float]:
    """Return the seconds of each stage of one box, with a wait for the GPU after each."""
    from camels_lake.kernels.gpu import fft, scheduling, tree
    from camels_lake.kernels.gpu.translation import GpuKernel

    watch = _Stages(scheduling.cupy.cuda.Device().synchronize)

    def watched(function: Callable[..., Any], name: str | None) -> Callable[..., Any]:
        def call(*given: Any) -> Any:
            with watch.stage(name or f"kernel `{given[0].function.__name__.strip('_')}`"):
                return function(*given)

        return call

    def decoded(*given: Any, **options: Any) -> Iterator[Any]:
        with closing(thread_map(*given, **options)) as blocks:
            while True:
                with watch.stage("waiting for particles to be read"):
                    block = next(blocks, None)
                if block is None:
                    return
                yield block

    with ExitStack() as patches:
        patches.enter_context(patch.object(scheduling, "thread_map", decoded))
        for owner, attribute, name in [
            (GpuKernel, "launch", None),
            (fft, "transform_planes", "FFT of the planes"),
            (fft, "transform_along_x", "FFT along x"),
            (tree, "curve_order", "sorting along the curve"),
            (tree, "bounding_boxes", "bounding boxes"),
        ]:
            replacement = watched(getattr(owner, attribute), name)
            patches.enter_context(patch.object(owner, attribute, replacement))
        statistic(box, *arguments, device="gpu")
    watch.charge()
    return dict(watch.seconds.most_common())


def transfers(box: cl.Box) -> tuple[int, Timing, float]:
    """Return a spectrum's bytes, and the times to decode them and to copy them, each by itself."""
    from camels_lake.kernels.gpu import scheduling

    cloud = particle_stream(box, WeightedParticles("matter", "Masses", True), False, "gpu")
    blocks = list(cloud.read(0, cloud.slabs))

    def read() -> list[int]:
        decoded = thread_map(scheduling.decode_to_pinned, blocks, ahead=2 * cores())
        return [sum(column.nbytes for column in columns) for columns in decoded]

    with scheduling.task():
        scheduling.take_turn()
        reading = min((timed(read) for _ in range(2)), key=lambda timing: timing.seconds)
        source = scheduling.decode_to_pinned(blocks[int(np.argmax(reading.answer))])[0]
        target, repeats = scheduling.cupy.empty(source.shape, source.dtype), 50
        start = time.perf_counter()
        for _ in range(repeats):
            target.set(source)
        scheduling.cupy.cuda.Device().synchronize()
        seconds_per_byte = (time.perf_counter() - start) / repeats / source.nbytes
    return sum(reading.answer), reading, sum(reading.answer) * seconds_per_byte
