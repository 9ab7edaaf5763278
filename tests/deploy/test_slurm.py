"""deploy/slurm as it is, on a real Slurm with one node."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import xarray as xr

import camels_lake as cl
from tests.deploy.hosts import DEPLOY, PATIENCE, as_user, wait_for
from tests.deploy.isolated import SITE, USERS


def statistics(lake):
    sb = cl.open_lake(lake, cache=False).sel(set="SB35", z=0)
    return xr.merge([sb.power_spectrum(), sb.maps("Mgas", pixels=16)], compat="no_conflicts")


def run_job(*options):
    """The highest exit status of its tasks."""
    submit = ["sbatch", "--wait", *options]
    return subprocess.run(submit, timeout=PATIENCE, **as_user("camels")).returncode


@pytest.mark.usefixtures("slurm", "job_file")
def test_a_job_array_ingests(release, empty_lake, tmp_path):
    status = run_job("--array=0-2", DEPLOY / "slurm/ingest.sbatch")  # sixteen would take long
    logs = [path.read_text() for path in SITE.glob("logs/ingest-*")]
    assert (status, len(logs)) == (0, 3), logs
    assert all(" ingested" in log for log in logs), logs

    cl.ingest(release, tmp_path)
    index, expected = (cl.open_lake(at).index for at in (empty_lake, tmp_path))
    xr.testing.assert_equal(index.drop_vars("bytes"), expected.drop_vars("bytes"))
    assert cl.verify(empty_lake, release).done
    modes = {(path.stat().st_uid, path.stat().st_mode & 0o077) for path in empty_lake.rglob("*")}
    assert modes == {(USERS["camels"], 0o044), (USERS["camels"], 0o055)}


@pytest.mark.usefixtures("slurm", "job_file", "lake")
def test_the_entries_of_the_scrontab_run_as_jobs():
    """Debian's Slurm has no `scrontab`, so `sbatch` gets each entry's options and command."""
    entries = re.findall(
        r"((?:^#SCRON .*\n)+)(?:[\d*]+ ){5}(.*)", (DEPLOY / "slurm/scrontab").read_text(), re.M
    )
    assert len(entries) == 2
    for options, command in entries:
        options = options.replace("#SCRON", "").split()
        log = Path(next(o for o in options if o.startswith("--output=")).partition("=")[2])
        assert run_job(*options, "--wrap", command) == 0, log.read_text()
        assert log.read_text()


@pytest.fixture
def clusters(tmp_path, monkeypatch):
    pytest.importorskip("dask_jobqueue")
    monkeypatch.chdir(tmp_path)  # for the jobs' logs
    monkeypatch.setenv("HOME", str(tmp_path))  # for their certificates
    return runpy.run_path(DEPLOY / "slurm/clusters.py")


@pytest.mark.usefixtures("slurm")
def test_workers_in_jobs_sweep_like_a_local_run(lake, clusters):
    def surroundings(dask_worker):
        names = ["SLURM_JOB_NAME", "CAMELS_LAKE_THREADS", "MALLOC_TRIM_THRESHOLD_"]
        return *map(os.environ.get, names), dask_worker.address[:4], list(dask_worker.services)

    expected = statistics(lake).compute()
    with (
        clusters["cpu_cluster"](threads=2, interface="lo") as cluster,
        cluster.get_client() as client,
    ):
        cluster.scale(2)
        client.wait_for_workers(2, timeout=PATIENCE)
        swept = statistics(lake).compute()
        assert (
            list(client.run(surroundings).values()) == [("dask-worker", "2", None, "tls:", [])] * 2
        )
        tasks = cluster.scheduler.plugins["camels-lake-activity"].tasks
        wait_for(lambda: tasks.get("power-spectrum"), "the workers to report spectra")
        assert re.fullmatch(r"http://127.0.0.1:\d+/\w{32}/status", cl.dashboard_link(client))
    xr.testing.assert_allclose(swept, expected, rtol=1e-6)


@pytest.mark.usefixtures("slurm")
def test_dask_cuda_accepts_the_command_of_a_gpu_job(clusters):
    from dask_cuda.cli import worker

    with clusters["gpu_cluster"](interface="lo") as cluster:
        script = cluster.job_script()
        words = shlex.split(script.splitlines()[-1])
        assert words[:3] == [sys.executable, "-m", "dask_cuda.cli"]
        options = worker.make_context("worker", [*map(os.path.expanduser, words[3:])]).params
    assert "#SBATCH --gres=gpu:1" in script
    assert (options["nthreads"], options["preload"]) == (1, ("camels_lake.dashboard",))
    assert options["tls_key"]
