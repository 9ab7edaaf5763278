"""Servers and users on the pretend host of isolated.py."""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest

from tests.deploy.isolated import MARK, ROOT, USERS

DEPLOY = ROOT / "deploy"
PATIENCE = 240  # seconds; a loaded machine is slow, and nothing waits this long unless it fails


def need(*programs, host=True):
    if host and MARK not in os.environ:
        pytest.skip("servers need `make test-deploy`, run as root where Linux has namespaces")
    if absent := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"{', '.join(absent)} is not installed")


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Still waiting for {what}."
        time.sleep(0.2)
    return found


def as_user(name):
    """The keywords of `subprocess` for a user's login."""
    home = f"/srv/home/{name}"
    kept = {key: os.environ[key] for key in ("PATH", "SLURM_CONF") if key in os.environ}
    account = {"user": USERS[name], "group": USERS[name], "extra_groups": []}
    return account | {"cwd": home, "env": kept | {"HOME": home}}


def give(path, name):
    for each in (path, *path.rglob("*")):
        os.chown(each, USERS[name], USERS[name])


@contextmanager
def daemon(*command, **options):
    """Its log goes to pytest, which shows it beside a failure."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()
