"""Choosing a device on a machine without a GPU."""

import sys
import types

import pytest

import camels_lake as cl
from camels_lake.runtime import devices
from tests.helpers import handmade_snapshots


@pytest.fixture
def lake(release_root, lake_root):
    handmade_snapshots.write_snapshot(handmade_snapshots.run_folder(release_root))
    cl.ingest(release_root, lake_root)
    return cl.open_lake(lake_root, cache=False)


def without_a_driver():
    """Return a stand-in for CuPy on a machine that has no CUDA driver."""

    def count():
        raise RuntimeError("cudaErrorInsufficientDriver")

    runtime = types.SimpleNamespace(getDeviceCount=count)
    return types.SimpleNamespace(cuda=types.SimpleNamespace(runtime=runtime))


@pytest.mark.parametrize(
    ("cupy", "advice"),
    [(None, r"pip install '\.\[gpu\]'"), (without_a_driver(), "InsufficientDriver.*NVIDIA GPU")],
)
def test_a_missing_gpu_is_explained_and_auto_falls_back_to_the_cpu(lake, monkeypatch, cupy, advice):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(devices, "why_no_gpu", devices.why_no_gpu.__wrapped__)
    lazy = lake.power_spectrum(device="gpu")  # the client needs none
    with pytest.raises(cl.ResourceError, match=advice):
        lazy.compute()
    with pytest.raises(cl.ResourceError, match=advice):
        cl.cluster(device="gpu")
    assert lake.power_spectrum(record_device=True).compute()["device"].item() == "cpu"
    assert cl.stats.power_spectrum(lake.box())["device"].item() == "cpu"


def test_an_unknown_device_is_refused_at_once(lake):
    with pytest.raises(cl.UsageError, match="Unknown device 'cuda'"):
        lake.maps("Mtot", device="cuda")
