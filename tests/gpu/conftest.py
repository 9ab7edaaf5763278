"""Comparisons with the processor run on a pretend card, and on a real one where there is one."""

import importlib.util
import shutil
from functools import partial

import pytest

import camels_lake as cl
from camels_lake.runtime import devices
from camels_lake.store.arrays.columns import ColumnReader

collect_ignore_glob = [] if importlib.util.find_spec("cupy") else ["test_*.py"]


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    from tests.gpu.simulated_kernels import Launcher

    if not shutil.which("g++"):
        pytest.skip("g++ is needed to run CUDA source on the processor")
    return Launcher(tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def pretend_card(monkeypatch, launcher):
    """The state of a stand-in GPU. A race between its streams fails the test."""
    from cupy.cuda import PinnedMemoryPool
    from cupyx.jit._interface import _JitRawKernel

    from camels_lake.kernels.gpu import fft, pinned, scheduling, self_check
    from tests.gpu.simulated_cupy import Plan, gpu_modules, pretend_cupy
    from tests.gpu.simulated_streams import State

    def forget():
        scheduling._copy_stream.cache_clear()
        fft.forget_plans()

    state = State()
    for module in gpu_modules():
        if hasattr(module, "cupy") and not module.__name__.endswith("translation"):
            monkeypatch.setattr(module, "cupy", pretend_cupy(state))
    monkeypatch.setattr(self_check, "_failures", [])
    monkeypatch.setattr(pinned, "_pool", PinnedMemoryPool(pinned._allocate))
    monkeypatch.setattr(pinned, "_sizes", {})
    monkeypatch.setattr(fft, "get_fft_plan", partial(Plan, state))
    monkeypatch.setattr(devices, "why_no_gpu", lambda: None)
    monkeypatch.setattr(_JitRawKernel, "__call__", lambda *call: launcher.launch(state, *call))
    forget()
    yield state
    forget()
    assert not state.faults, state.faults[0]


@pytest.fixture
def real_card(monkeypatch):
    if cause := devices.why_no_gpu():
        pytest.skip(cause)
    monkeypatch.setattr("camels_lake.kernels.gpu.self_check._passed", set())


@pytest.fixture(params=["pretend_card", pytest.param("real_card", marks=pytest.mark.gpu)])
def card(request):
    request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def lake_path(tmp_path_factory):
    """A clustered synthetic box at z = 1 with h != 1, with its float32 twin."""
    folder = tmp_path_factory.mktemp("gpu")
    cl.synthetic.write_archive(
        folder / "source",
        runs=["SB35_3"],
        snapshots=[61],
        particles=20,
        box_size=5,
        tracers=False,
        products=["snapshot", "subfind"],
    )
    cl.ingest(folder / "source", folder / "lake")
    return folder / "lake"


@pytest.fixture
def lake(lake_path):
    return cl.open_lake(lake_path, cache=False).sel(run="SB35_3", snapshot=61)


@pytest.fixture
def positions_read(monkeypatch):
    """The number of rows in each read of positions from a lake."""
    rows, read = [], ColumnReader.read

    def counting(reader, *arguments):
        values = read(reader, *arguments)
        if reader.column.path.endswith("Coordinates"):
            rows.append(len(values))
        return values

    monkeypatch.setattr(ColumnReader, "read", counting)
    return rows
