"""The command that measures a real GPU works from end to end, at a tiny size."""

import re
import sys

import dask.array  # noqa: F401 (it looks for CuPy, so must come before the simulated one)
import pytest
from click.testing import CliRunner
from distributed import Client

import camels_lake as cl
from benchmarks import gpu as report
from benchmarks import gpu_probes
from camels_lake.execution.cluster_process import GPU_WORKER_TASKS
from camels_lake.kernels.gpu import scheduling


def in_this_process(**_):
    """Return a client with a worker like Dask-CUDA's in this process, on the simulated GPU."""
    private = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    return Client(processes=False, n_workers=1, threads_per_worker=GPU_WORKER_TASKS, **private)


@pytest.mark.server
@pytest.mark.slow
def test_every_row_is_measured_and_the_answers_agree(simulated_gpu, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "cupy", scheduling.cupy)
    monkeypatch.setattr(cl, "cluster", in_this_process)
    monkeypatch.setattr(gpu_probes, "gpu_load_meter", lambda: lambda: 0.5)
    arguments = ["--particles", "16", "--boxes", "4", "--work", str(tmp_path)]
    outcome = CliRunner().invoke(report.main, arguments, catch_exceptions=False)
    assert outcome.exit_code == 0, outcome.output
    lines = (line.split("|")[1:-1] for line in outcome.stdout.splitlines() if line[:1] == "|")
    rows = {job.strip(): "|".join(cells) for job, *cells in lines}
    both = r" [\d.]+ s \| 50% \| [\d.]+ \| [\d.]+ s \| [\d.]+ \| (worst|equal)"
    assert re.match(both, rows["**P(k)**, 32³ mesh, a box in a sweep of 4"])
    assert re.match(both, next(rows[job] for job in rows if "`Mtot` maps" in job))
    assert rows["Radii of the dark matter, to the host"].endswith("equal ")
    for stage in ("kernel `deposit`", "FFT along x", "waiting for particles to be read"):
        assert f"P(k), stage by stage: {stage}" in rows
    assert "Maps, stage by stage: kernel `search`" in rows
    assert re.match(both.replace("50%", ".+"), rows["`spline` maps along z, radii cached"])
    assert "worst bin" in rows["P(k) in plain CuPy"]
    (lake,) = tmp_path.glob("sweep-*-16")
    box = cl.open_lake(lake).sel(run="CV_0", z=0).box()
    assert box.particles("dm", "Coordinates").Coordinates.dtype == "float32"
