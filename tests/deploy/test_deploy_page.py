"""The examples that need a site's Slurm and folders run as printed."""

import shutil

import pytest
from distributed import LocalCluster

import camels_lake as cl
from tests.deploy.hosts import DEPLOY
from tests.deploy.isolated import SITE
from tests.helpers.manual_examples import follow, pages_that_need, runnable


@pytest.mark.parametrize("page", pages_that_need("site"))
@pytest.mark.usefixtures("slurm", "job_file")
def test_the_examples_run(page, empty_lake, tmp_path):
    (tmp_path / "deploy").symlink_to(DEPLOY)
    shutil.copy(DEPLOY / "slurm/clusters.py", tmp_path)
    shutil.copy(SITE / "job.toml", tmp_path / "my-job.toml")
    site = {
        "HOME": str(tmp_path),
        "SBATCH_WAIT": "1",
        "SBATCH_ARRAY_INX": "0-1",  # sixteen tasks would take long
        "DASK_JOBQUEUE__SLURM__INTERFACE": "lo",
    }
    chosen = runnable(page, "site")
    shell = [block for block in chosen if block.language == "sh"]
    try:
        follow(shell, tmp_path, environment=site)
    finally:
        for log in SITE.glob("logs/ingest-*"):
            log.unlink()
    assert cl.open_lake(empty_lake).index.sizes["run"] == 16
    del site["SBATCH_WAIT"], site["SBATCH_ARRAY_INX"]
    with LocalCluster(1, host="127.0.0.1", dashboard_address=None) as operators:
        instead = {"tcp://camels-scheduler:8786": operators.scheduler_address}
        python = [block for block in chosen if block not in shell]
        printed = follow(python, tmp_path, instead=instead, environment=site)
    assert "/status" in printed
    assert list(empty_lake.glob("cache/*/*"))
