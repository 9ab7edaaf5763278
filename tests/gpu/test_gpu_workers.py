"""A cluster starts one private worker for each GPU."""

import asyncio
import os

import numpy as np
import pytest
from distributed import Security

import camels_lake as cl
from camels_lake.execution import cluster_process


@pytest.mark.parametrize(("visible", "gpus"), [(None, ["0", "1"]), ("5,3,7", ["5", "3"])])
def test_each_gpu_gets_a_private_dask_cuda_worker(monkeypatch, tmp_path, visible, gpus):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    if visible:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
    monkeypatch.setattr("dask_cuda.worker_common.get_cpu_affinity", lambda _: [0])
    monkeypatch.setattr("dask_cuda.worker_common.has_device_memory_resource", lambda *_: True)
    private = {"host": "127.0.0.1", "protocol": "tls", "security": Security.temporary()}

    async def plan():
        options = private | {"memory_limit": 10**9, "local_directory": str(tmp_path)}
        nannies = cluster_process._create_nannies("tls://127.0.0.1:1", [3, 2, 1], 2, **options)
        await asyncio.gather(*(nanny.close() for nanny in nannies))
        return nannies

    nannies = asyncio.run(plan())
    assert [nanny.env["CUDA_VISIBLE_DEVICES"].split(",")[0] for nanny in nannies] == [*gpus, ""]
    assert [nanny.env["CAMELS_LAKE_THREADS"] for nanny in nannies] == ["3", "2", "1"]
    assert ["dask_cuda.initialize" in nanny.preload for nanny in nannies] == [True, True, False]
    assert [nanny.nthreads for nanny in nannies] == [2, 2, 1]
    for nanny in nannies:
        assert (nanny.security, nanny.Worker) == (
            private["security"],
            cluster_process._WorkerWithoutPages,
        )
        assert (nanny._start_host, nanny.memory_manager.memory_limit) == ("127.0.0.1", 10**9)


@pytest.mark.gpu
@pytest.mark.server
def test_our_cluster_computes_on_its_gpus(lake, real_gpu):
    expected = lake.power_spectrum(device="cpu").compute()
    with cl.cluster():
        power = lake.power_spectrum(record_device=True).compute()
    assert power["device"].item() == "gpu"
    np.testing.assert_allclose(power, expected, rtol=2e-5)
