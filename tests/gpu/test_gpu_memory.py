"""The GPU memory that a job needs is counted beforehand, and given back afterwards."""

import re

import cupy
import numpy as np
import pytest

import camels_lake as cl
from camels_lake.kernels.gpu import fft, scheduling, spectrum
from camels_lake.kernels.spectra.spectrum import SpectrumEstimator
from camels_lake.store.arrays.columns import ColumnReader


@pytest.mark.parametrize(("query", "option"), [("power_spectrum", "mesh"), ("maps", "pixels")])
def test_a_job_too_large_for_the_gpu_is_refused_unread(
    lake, simulated_gpu, monkeypatch, query, option
):
    def run(size):
        arguments = (
            {"species": "gas", "weight": "HIMass"} if option == "mesh" else {"fields": "Mtot"}
        )
        return getattr(lake, query)(device="gpu", **arguments, **{option: size}).compute()

    def read(*_):
        raise InterruptedError

    simulated_gpu.capacity = 1_900_000_000
    monkeypatch.setattr(ColumnReader, "read", read)
    with pytest.raises(cl.ResourceError, match=rf"{option}=4000 needs .* on the GPU") as refusal:
        run(4000)
    fits = int(re.search(rf"Up to {option}=(\d+) would fit", str(refusal.value))[1])
    with pytest.raises(cl.ResourceError):
        run(fits + 1)
    with pytest.raises(InterruptedError):
        run(fits)


@pytest.mark.parametrize("interlaced", [False, True])
def test_a_spectrum_stays_within_its_budget_and_leaves_nothing(lake, simulated_gpu, interlaced):
    lake.power_spectrum(mesh=192, interlaced=interlaced, device="gpu").compute()
    blocks = scheduling.IN_FLIGHT * spectrum._BLOCK_BYTES
    budget = spectrum.bytes_needed(SpectrumEstimator(192, interlaced=interlaced), 1, 128) - blocks
    assert 4 * 192**3 < simulated_gpu.peak < budget
    assert simulated_gpu.used == 0
    assert simulated_gpu.pool_releases == 1


@pytest.mark.parametrize("allocator", ["the pool", "CUDA"])
def test_running_out_of_memory_is_a_clear_error_and_frees_the_gpu(
    lake, simulated_gpu, monkeypatch, allocator
):
    lake.power_spectrum(device="gpu").compute()

    def fail(*_):
        if allocator == "CUDA":
            raise cupy.cuda.runtime.CUDARuntimeError(2)
        raise cupy.cuda.memory.OutOfMemoryError(10**12, 0)

    monkeypatch.setattr(spectrum.cupy, "zeros", fail)
    with pytest.raises(cl.ResourceError, match="GPU ran out of memory"):
        lake.power_spectrum(device="gpu").compute()
    assert simulated_gpu.pool_releases == 2


def test_the_pool_makes_room_for_the_work_area_of_a_plan(lake, simulated_gpu, monkeypatch):
    expected = lake.power_spectrum(device="gpu").compute()
    fft.forget_plans()
    releases, plan = simulated_gpu.pool_releases, fft.get_fft_plan

    def on_a_gpu_filled_by_the_pool(*arguments, **options):
        if simulated_gpu.pool_releases == releases:
            raise cupy.cuda.runtime.CUDARuntimeError(2)
        return plan(*arguments, **options)

    monkeypatch.setattr(fft, "get_fft_plan", on_a_gpu_filled_by_the_pool)
    np.testing.assert_allclose(lake.power_spectrum(device="gpu"), expected, rtol=1e-5)


@pytest.mark.parametrize("error", [cl.DamagedLakeError, KeyboardInterrupt])
@pytest.mark.parametrize("query", ["power_spectrum", "maps", "grids"])
def test_a_kept_traceback_holds_nothing_on_the_gpu(lake, simulated_gpu, monkeypatch, query, error):
    read, used_at_failure = ColumnReader.read, []

    def fail_at_the_masses(reader, *arguments):
        if reader.column.path.endswith("Masses") and simulated_gpu.used:
            used_at_failure.append(simulated_gpu.used)
            raise error("stop")
        return read(reader, *arguments)

    monkeypatch.setattr(ColumnReader, "read", fail_at_the_masses)
    with pytest.raises(error) as kept:
        getattr(cl.stats, query)(lake.box(), "gas" if query == "power_spectrum" else "Mgas")
    assert kept.tb and used_at_failure
    assert simulated_gpu.used == 0


@pytest.mark.gpu
def test_memory_is_flat_over_fifty_boxes_of_mixed_sizes(lake, real_gpu):
    free = []
    for number in range(50):
        lake.power_spectrum(mesh=(256, 130, 384, 97, 512)[number % 5], device="gpu").compute()
        free.append(cupy.cuda.runtime.memGetInfo()[0])
    assert all(free[5 + number % 5] - free[number] < 32 << 20 for number in range(10, 50))
    assert cupy.get_default_memory_pool().total_bytes() == 0
