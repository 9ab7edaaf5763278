"""The stand-in GPU offers nothing that CuPy lacks, and notices what would fail on a real one."""

import inspect
import types

import cupy
import numpy as np
import pytest
from cupyx import jit

import camels_lake as cl
from camels_lake.kernels import blocks
from camels_lake.kernels.gpu import scheduling
from camels_lake.kernels.gpu.translation import GpuKernel
from tests.gpu.simulated_cupy import OnCard, pretend_cupy
from tests.gpu.simulated_streams import Event, State, Stream


def names_in(pretend, real):
    for name, value in vars(pretend).items():
        yield name, name.startswith("_") or hasattr(real, name)
        if isinstance(value, types.SimpleNamespace):
            yield from names_in(value, getattr(real, name))


def test_every_name_that_the_host_code_can_use_is_cupys():
    pretend = pretend_cupy(State())
    found = list(names_in(pretend, cupy))
    found += names_in(pretend.get_default_memory_pool(), cupy.cuda.MemoryPool)
    for ours, real in (
        (Stream, cupy.cuda.Stream),
        (Event, cupy.cuda.Event),
        (OnCard, cupy.ndarray),
    ):
        methods = (name for name, _ in inspect.getmembers(ours, inspect.isfunction))
        found += [(name, hasattr(real, name)) for name in methods if name[0] != "_"]
    assert len(found) > 20
    assert [name for name, exists in found if not exists] == []


@pytest.mark.parametrize("mistake", [np.asarray, lambda array: array + np.ones(3)])
def test_arrays_of_the_gpu_and_of_the_host_do_not_mix(pretend_card, mistake):
    with pytest.raises(TypeError):
        mistake(scheduling.cupy.zeros(3))


@pytest.mark.parametrize(
    ("owner", "wait", "faults"),
    [
        (Stream, "wait_event", ["without a wait"]),
        (Event, "synchronize", ["pinned memory went back", "freed while another stream"]),
    ],
)
def test_a_missing_wait_is_noticed(lake, pretend_card, monkeypatch, owner, wait, faults):
    monkeypatch.setitem(blocks.ROWS_PER_BLOCK, "gpu", 1000)
    lake.power_spectrum("dm", device="gpu").compute()
    assert not pretend_card.faults
    monkeypatch.setattr(owner, wait, lambda *_: None)
    cl.stats.power_spectrum(lake.box(), "dm", device="gpu")
    for fault in faults:
        assert any(fault in found for found in pretend_card.faults)
    pretend_card.faults.clear()


@GpuKernel
def _pass_on(count, waits, out):
    """Each thread takes the number of the one before it."""
    shared = jit.shared_memory(np.int64, 64)
    thread = int(jit.threadIdx.x)
    shared[thread] = waits + thread
    if waits:
        jit.syncthreads()
    out[thread] = shared[max(thread - 1, 0)] - waits


@pytest.mark.parametrize("waits", [1, 0])
def test_a_missing_barrier_gives_wrong_numbers(pretend_card, waits):
    out = scheduling.cupy.zeros(64, int)
    _pass_on.launch_per_item(64, waits, out, threads=64)
    assert (out.tolist() == [0, *range(63)]) == bool(waits)
