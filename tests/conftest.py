"""What every test shares."""

import errno
import os
import sys
import tempfile
from pathlib import Path

import platformdirs
import pytest

from camels_lake.cli import main


def pytest_configure(config):
    """Keep results and scratch files out of the user's cache, but reuse its compiled kernels."""
    kernels = platformdirs.user_cache_path("camels_lake") / "kernels"
    home, environment = tempfile.TemporaryDirectory(), pytest.MonkeyPatch()
    config.add_cleanup(home.cleanup)
    config.add_cleanup(environment.undo)
    environment.setenv("XDG_CACHE_HOME", home.name)
    link = Path(home.name, "camels_lake", "kernels")
    link.parent.mkdir()
    try:
        kernels.mkdir(parents=True, exist_ok=True)
    except OSError:
        return
    link.symlink_to(kernels)


@pytest.fixture(autouse=True)
def own_derived_fields(monkeypatch):
    """A field that one test registers is gone in the next."""
    monkeypatch.setattr("camels_lake.box.derived_fields._registered", {})


@pytest.fixture(autouse=True)
def own_figures():
    """A figure that one test leaves open is gone in the next."""
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture(scope="session")
def shared_data():
    """Real files, which are kept beside the repository and not in it."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is absent")
    return folder


@pytest.fixture(params=["ENOSYS", "ENOLCK", "EOPNOTSUPP"])
def without_flock(request, monkeypatch):
    """Make every lock fail, in each of the ways in which file systems without locks do."""
    code = getattr(errno, request.param)

    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", refuse)


@pytest.fixture
def release_root(tmp_path):
    """Where a test writes its source."""
    return tmp_path / "release"


@pytest.fixture
def lake_root(tmp_path):
    """Where a test's lake goes."""
    return tmp_path / "lake"


@pytest.fixture(scope="session")
def demo_folder(tmp_path_factory):
    """What `camels-lake demo` leaves, with tiny boxes."""
    folder = tmp_path_factory.mktemp("demo")
    main(["demo", str(folder), "--particles", "12"], standalone_mode=False)
    return folder


@pytest.fixture(scope="session")
def two_suites_path(tmp_path_factory):
    """The path of the lake that `tests.helpers.two_suites` describes."""
    from tests.helpers.two_suites import write_lake

    return write_lake(tmp_path_factory.mktemp("two-suites"))
