"""The folders of a site, as docs/deploy.md lays them out."""

import shutil
from pathlib import Path

import pytest
from hosts import give, need
from isolated import SITE, USERS

from camels_lake import jit


@pytest.fixture(scope="session")
def release(demo_folder):
    need()
    shutil.copytree(demo_folder / "archive", SITE / "release")
    (SITE / "logs").mkdir()
    give(SITE / "logs", "camels")
    # Compiling the kernels once more for each user would take minutes.
    kernels = Path(jit._cache_lock().lock_file).parent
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
    results = shutil.ignore_patterns("results")
    shutil.copytree(demo_folder / "lake", empty_lake, ignore=results, dirs_exist_ok=True)
    give(empty_lake, "camels")
    return empty_lake
