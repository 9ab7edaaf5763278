"""What deploy/slurm/ingest.sbatch makes of each way to ask Slurm for memory."""

import subprocess

import pytest

from tests.deploy.hosts import DEPLOY


@pytest.mark.parametrize(
    ("granted", "limit"),
    [("PER_NODE=16384", "16384MiB"), ("PER_CPU=2000", "8000MiB"), ("PER_NODE=0", "")],
)
def test_the_memory_limit(granted, limit):
    setup = (DEPLOY / "slurm/ingest.sbatch").read_text().partition("\nexec ")[0]
    command = ["env", "-i", "SLURM_CPUS_PER_TASK=4", f"SLURM_MEM_{granted}", "/bin/bash", "-c"]
    said = subprocess.check_output([*command, f"{setup}\necho $CAMELS_LAKE_MEMORY"], text=True)
    assert said.strip() == limit
