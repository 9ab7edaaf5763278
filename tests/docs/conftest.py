"""What the reader of a page has at hand: a clone, the demo, and a copy of the release."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

import camels_lake as cl
from tests.helpers.manual_examples import ROOT


@pytest.fixture(scope="session")
def once(tmp_path_factory, worker_id):
    """Makes a folder once for all of pytest's processes."""
    base = tmp_path_factory.getbasetemp()
    base = base if worker_id == "master" else base.parent

    def made(name, make):
        with FileLock(base / f"{name}.lock"):
            if not (done := base / f"{name}.done").exists():
                make(base / name)
                done.touch()
        return base / name

    return made


@pytest.fixture(scope="session")
def demo(once):
    """At its real size, since smaller boxes leave some figures without a halo."""
    if existing := os.environ.get("CAMELS_LAKE_TEST_DEMO"):  # spares a minute at each try
        return Path(existing)
    command = [sys.executable, "-m", "camels_lake", "demo"]
    return once("demo", lambda folder: subprocess.run([*command, folder], check=True))


@pytest.fixture(scope="session")
def release(once):
    """A synthetic stand-in, with the sets and products that the pages name."""

    def write(folder):
        runs = ["CV_0", "CV_1", "SB35_0", "SB35_1"]
        products = ["snapshot", "subfind", "sublink", "sfr", "pk", "cmd", "cmd_grids", "photometry"]
        cl.synthetic.write_archive(
            folder, runs=runs, snapshots=[44, 61, 90], particles=12, products=products, pieces=2
        )
        for path in folder.rglob("*"):  # or a job would wait for them to settle
            os.utime(path, (1e9, 1e9))

    return once("release", write)


@pytest.fixture
def clone(tmp_path):
    for name in ("queries", "ingest"):
        shutil.copytree(ROOT / name, tmp_path / name)
    return tmp_path
