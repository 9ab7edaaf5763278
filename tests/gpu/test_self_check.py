"""A process compares its GPU with the CPU before each kind of job, and refuses a wrong one."""

import numpy as np
import pytest

import camels_lake as cl
from camels_lake.kernels.gpu import self_check, tree
from camels_lake.kernels.gpu.translation import GpuKernel
from camels_lake.kernels.imaging.project import MAP_KERNELS as MAP_KERNELS
from camels_lake.kernels.imaging.voxels import GRID_KERNELS as GRID_KERNELS
from camels_lake.store.arrays.columns import ColumnReader

JOBS = {
    "spectra": lambda lake, **options: lake.power_spectrum(**options).compute(),
    "radii": lambda lake, **options: lake.box().radii("dm", **options),
    "maps": lambda lake, **options: lake.maps("Mcdm", **options).compute(),
    "grids": lambda lake, **options: lake.grids("Mcdm", **options).compute(),
}


@pytest.fixture
def launches(simulated_gpu, monkeypatch):
    """The kernels that have been launched in a process that has not checked its GPU yet."""
    launched, launch = [], GpuKernel.launch

    def recording(kernel, *arguments):
        launched.append(kernel)
        launch(kernel, *arguments)

    monkeypatch.setattr(GpuKernel, "launch", recording)
    monkeypatch.setattr(self_check, "_passed", set())
    return launched


def lose_a_particle(kernel):
    """Return a `launch` that breaks a kernel subtly, by telling it of one item too few."""
    return lambda blocks, threads, count, *rest: GpuKernel.launch(
        kernel, blocks, threads, max(count - 1, 1), *rest
    )


@pytest.mark.parametrize(
    ("job", "options"),
    [
        ("spectra", {}),
        ("radii", {}),
        *(("maps", {"kernel": kernel}) for kernel in MAP_KERNELS),
        *(("grids", {"kernel": kernel}) for kernel in GRID_KERNELS),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_each_broken_kernel_is_refused_before_a_particle_is_read(
    lake, launches, monkeypatch, job, options
):
    JOBS["radii"](lake, device="gpu")
    of_radii = set(launches)
    JOBS[job](lake, **options)
    kernels = of_radii if job == "radii" else set(launches) - of_radii
    assert kernels
    monkeypatch.setattr(ColumnReader, "read", None)
    for kernel in kernels - {tree._curve_keys}:  # any order gives the same radii
        self_check._passed.clear()
        self_check._failures.clear()
        with monkeypatch.context() as patch:
            patch.setitem(vars(kernel), "launch", lose_a_particle(kernel))
            with pytest.raises(cl.ResourceError, match=f"self-check.*its {job} differ"):
                JOBS[job](lake, **options)


def test_after_one_failure_only_the_cpu_computes(lake, launches, monkeypatch):
    JOBS["radii"](lake)
    with monkeypatch.context() as patch:
        patch.setattr(self_check.spectrum, "measure_power", lambda *_: np.nan)
        with pytest.raises(cl.ResourceError, match="self-check"):
            JOBS["spectra"](lake, errors="nan")
    for job in JOBS.values():
        with pytest.raises(cl.ResourceError, match="its spectra differ"):
            job(lake)
    assert np.isfinite(JOBS["spectra"](lake, device="cpu")).all()


def test_a_check_that_has_passed_is_not_repeated(lake, launches):
    counts = []
    for mesh in (8, 8, 8):
        JOBS["spectra"](lake, mesh=mesh)
        counts.append(len(launches))
        launches.clear()
    assert counts[0] > counts[1] == counts[2] > 0
