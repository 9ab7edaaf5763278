"""The folders of a site, as docs/deploy.md lays them out."""

import os
import shutil
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from camels_lake.runtime import compiling
from tests.deploy.hosts import daemon, give, need, wait_for
from tests.deploy.isolated import SITE, USERS

# The node claims more than it has, so that the jobs of deploy/ fit as they are.
SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MessageTimeout=60
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=16 RealMemory=128000 State=UNKNOWN
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture(scope="session")
def release(demo_folder):
    need()
    shutil.copytree(demo_folder / "archive", SITE / "release")
    (SITE / "logs").mkdir()
    give(SITE / "logs", "camels")
    # Compiling the kernels once more for each user would take minutes.
    kernels = compiling.kernel_cache_folder()
    for name in USERS:
        home = Path("/srv/home", name)
        shutil.copytree(kernels, home / ".cache/camels_lake/kernels" / kernels.name)
        give(home, name)
    return SITE / "release"


@pytest.fixture
def empty_lake(release):
    (lake := SITE / "lake").mkdir()
    give(lake, "camels")
    yield lake
    shutil.rmtree(lake)


@pytest.fixture
def lake(empty_lake, demo_folder):
    """The demo's, with no result in it."""
    results = shutil.ignore_patterns("cache")
    shutil.copytree(demo_folder / "lake", empty_lake, ignore=results, dirs_exist_ok=True)
    give(empty_lake, "camels")
    return empty_lake


@pytest.fixture
def job_file(release, empty_lake):
    (SITE / "job.toml").write_text(f'source = "{release}"\nlake = "{empty_lake}"\n')


@pytest.fixture(scope="session")
def slurm(release):
    need("munged", "slurmctld", "slurmd", "sbatch")
    folder = Path("/srv/slurm")
    for name in ("state", "spool"):
        (folder / name).mkdir(parents=True)
    (key := folder / "munge.key").touch(mode=0o600)
    key.write_bytes(os.urandom(128))
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(SLURM_CONF.format(host=host, folder=folder))
    files = {
        "key-file": "munge.key",
        "socket": "munge.sock",
        "pid-file": "pid",
        "seed-file": "seed",
    }

    def idle():
        return subprocess.run(["sinfo", "-ho", "%t"], capture_output=True).stdout == b"idle\n"

    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        options = (f"--{option}={folder / name}" for option, name in files.items())
        stack.enter_context(daemon("munged", "-F", *options))
        wait_for((folder / "munge.sock").exists, "munge")
        stack.enter_context(daemon("slurmctld", "-D"))
        stack.enter_context(daemon("slurmd", "-D"))
        wait_for(idle, "the node")
        yield
