"""The package as its users get it: built, then installed where nothing else is."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.helpers.paths import ROOT


def succeed(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@dataclass(frozen=True)
class User:
    """An environment, an empty home and a folder to work in, far from the checkout."""

    home: Path

    def run(self, *command):
        """What the command prints. It must succeed, and say nothing on stderr."""
        bare = {"HOME": str(self.home), "PATH": f"{self.home}/venv/bin:{os.defpath}"}
        done = succeed(*command, cwd=self.home, env=bare | {"LANG": "C.UTF-8"})
        assert done.stderr == ""
        return done.stdout


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    """A folder with the sdist, and the wheel that was built from it."""
    folder = tmp_path_factory.mktemp("dist")
    succeed("uv", "build", "--python", sys.executable, "--out-dir", folder, ROOT)
    return folder


@pytest.fixture(
    scope="session",
    params=[
        pytest.param(way, marks=pytest.mark.xdist_group(way))
        for way in ("git", "wheel", "lowest-versions")
    ],
)
def user(request, dist, tmp_path_factory):
    """Someone who has just installed the package, in one of three ways."""
    home = tmp_path_factory.mktemp(request.param)
    python, [wheel] = home / "venv/bin/python", dist.glob("*.whl")
    uv = "uv", "pip", "install", "--python", python, "--compile-bytecode"
    install = {
        "git": [python, "-m", "pip", "install", f"git+{ROOT.as_uri()}"],
        "wheel": [*uv, wheel],
        # Only a requirements file makes the dependencies direct ones.
        "lowest-versions": [
            *uv,
            wheel,
            "--resolution=lowest-direct",
            "-r",
            ROOT / "pyproject.toml",
        ],
    }
    succeed(sys.executable, "-m", "venv", home / "venv")
    succeed(*install[request.param], cwd=home)
    # On a slow machine, Matplotlib announces its first search for fonts.
    succeed(python, "-c", "import matplotlib.font_manager", env={"HOME": str(home)})
    return User(home)
