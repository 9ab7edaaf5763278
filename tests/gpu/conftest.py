"""Fixtures that run the GPU code on a simulated GPU, and on a real one where there is one."""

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
    """The stand-in for CuPy's kernel launches, which keeps its compiled kernels for the session."""
    from tests.gpu.simulated_kernels import Launcher

    if not shutil.which("g++"):
        pytest.skip("g++ is needed to run CUDA source on the CPU")
    return Launcher(tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def simulated_gpu(monkeypatch, launcher):
    """Replace CuPy by a simulated GPU, and yield its state. Any race fails the test."""
    from cupy.cuda import PinnedMemoryPool

    from camels_lake.kernels.gpu import fft, pinned, scheduling, self_check
    from tests.gpu.cupy_internals import RawKernel
    from tests.gpu.simulated_cupy import SimulatedFftPlan, gpu_modules, simulated_cupy
    from tests.gpu.simulated_streams import SimulatedGpu

    def clear_cached_streams_and_plans():
        scheduling._copy_stream.cache_clear()
        fft.forget_plans()

    state = SimulatedGpu()
    for module in gpu_modules():
        if hasattr(module, "cupy") and not module.__name__.endswith("translation"):
            monkeypatch.setattr(module, "cupy", simulated_cupy(state))
    monkeypatch.setattr(self_check, "_failures", [])
    monkeypatch.setattr(pinned, "_pool", PinnedMemoryPool(pinned._allocate))
    monkeypatch.setattr(pinned, "_sizes", {})
    monkeypatch.setattr(fft, "get_fft_plan", partial(SimulatedFftPlan, state))
    monkeypatch.setattr(devices, "why_no_gpu", lambda: None)
    monkeypatch.setattr(RawKernel, "__call__", lambda *call: launcher.launch(state, *call))
    clear_cached_streams_and_plans()
    yield state
    clear_cached_streams_and_plans()
    assert not state.faults, state.faults[0]


@pytest.fixture
def real_gpu(monkeypatch):
    """Skip the test without a real GPU, and otherwise have the self-checks run again."""
    if cause := devices.why_no_gpu():
        pytest.skip(cause)
    monkeypatch.setattr("camels_lake.kernels.gpu.self_check._passed", set())


@pytest.fixture(params=["simulated_gpu", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def any_gpu(request):
    """Run the test twice: on the simulated GPU and on a real one."""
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
    """The synthetic box, without a cache of results."""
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
