"""The simulated GPU offers nothing that CuPy lacks, and notices what would fail on a real one."""

import inspect
import types
from pathlib import Path

import cupy
import numpy as np
import pytest
from cupyx import jit

import camels_lake as cl
from camels_lake.kernels import blocks
from camels_lake.kernels.gpu import scheduling
from camels_lake.kernels.gpu.translation import GpuKernel
from tests.gpu import cupy_internals
from tests.gpu.simulated_cupy import SimulatedArray, simulated_cupy
from tests.gpu.simulated_streams import Event, SimulatedGpu, Stream


@pytest.mark.filterwarnings("ignore:cupyx.jit.rawkernel is experimental")
def test_cupys_private_interfaces_still_translate_a_kernel():
    def fill(out, value):
        out[0] = value

    kernel = jit.rawkernel(mode="numpy")(fill)
    assert isinstance(kernel, cupy_internals.RawKernel)
    assert cupy_internals.python_function(kernel) is fill
    argument_types = cupy_internals.array_type(np.zeros(1)), cupy_internals.scalar_type(1.0)
    result = cupy_internals.translate(kernel, argument_types)
    assert f"{result.func_name}(CArray<double, 1, true, true> out, double value)" in result.code
    assert all(Path(folder).is_dir() for folder in cupy_internals.INCLUDE_FOLDERS)


def names_in(simulated, real):
    """Yield each name in a simulated namespace, recursively, with whether the real one has it."""
    for name, value in vars(simulated).items():
        yield name, name.startswith("_") or hasattr(real, name)
        if isinstance(value, types.SimpleNamespace):
            yield from names_in(value, getattr(real, name))


def test_every_name_that_the_host_code_can_use_is_cupys():
    simulated = simulated_cupy(SimulatedGpu())
    names = list(names_in(simulated, cupy))
    names += names_in(simulated.get_default_memory_pool(), cupy.cuda.MemoryPool)
    for ours, real in (
        (Stream, cupy.cuda.Stream),
        (Event, cupy.cuda.Event),
        (SimulatedArray, cupy.ndarray),
    ):
        methods = (name for name, _ in inspect.getmembers(ours, inspect.isfunction))
        names += [(name, hasattr(real, name)) for name in methods if name[0] != "_"]
    assert len(names) > 20
    assert [name for name, exists in names if not exists] == []


@pytest.mark.parametrize("mistake", [np.asarray, lambda array: array + np.ones(3)])
def test_arrays_of_the_gpu_and_of_the_host_do_not_mix(simulated_gpu, mistake):
    with pytest.raises(TypeError):
        mistake(scheduling.cupy.zeros(3))


@pytest.mark.parametrize(
    ("owner", "wait", "faults"),
    [
        (Stream, "wait_event", ["without a wait"]),
        (Event, "synchronize", ["pinned memory went back", "freed while another stream"]),
    ],
)
def test_a_missing_wait_is_noticed(lake, simulated_gpu, monkeypatch, owner, wait, faults):
    monkeypatch.setitem(blocks.ROWS_PER_BLOCK, "gpu", 1000)
    lake.power_spectrum("dm", device="gpu").compute()
    assert not simulated_gpu.faults
    monkeypatch.setattr(owner, wait, lambda *_: None)
    cl.stats.power_spectrum(lake.box(), "dm", device="gpu")
    for fault in faults:
        assert any(fault in found for found in simulated_gpu.faults)
    simulated_gpu.faults.clear()


@GpuKernel
def _pass_on(count, waits, out):
    """Have each thread write the number of the thread before it, read through shared memory."""
    shared = jit.shared_memory(np.int64, 64)
    thread = int(jit.threadIdx.x)
    shared[thread] = waits + thread
    if waits:
        jit.syncthreads()
    out[thread] = shared[max(thread - 1, 0)] - waits


@pytest.mark.parametrize("waits", [1, 0])
def test_a_missing_barrier_gives_wrong_numbers(simulated_gpu, waits):
    out = scheduling.cupy.zeros(64, int)
    _pass_on.launch_per_item(64, waits, out, threads=64)
    assert (out.tolist() == [0, *range(63)]) == bool(waits)
