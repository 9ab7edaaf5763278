"""What the sdist and the wheel hold, and what they declare."""

import ast
import email
import re
import subprocess
import sys
import tarfile
import zipfile

import pytest
import yaml
from packaging.requirements import Requirement

from camels_lake.store.marker import FORMAT
from tests.helpers.paths import ROOT

DISTRIBUTIONS = {"cupy": "cupy-cuda13x", "cupyx": "cupy-cuda13x", "sklearn": "scikit-learn"}
# Dask pins the first exactly. The second is imported only by a notebook that is already running.
UNDECLARED = {"distributed", "IPython"}
# Dask imports these for its dashboard and for TLS, and xarray to write netCDF and Zarr.
# Our kernels link to the C library inside blosc2.
UNIMPORTED = {"blosc2", "bokeh", "cryptography", "h5netcdf", "zarr"}

pytestmark = pytest.mark.xdist_group("git")


def files_under(*folders):
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *folders]
    names = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    return {name for name in names if (ROOT / name).exists()}


@pytest.fixture(scope="module")
def wheel(dist):
    [path] = dist.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture(scope="module")
def metadata(wheel):
    [name] = (name for name in wheel if name.endswith(".dist-info/METADATA"))
    return email.message_from_bytes(wheel[name])


def imported_by(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_the_wheel_has_the_package_and_its_catalogs_and_nothing_else(wheel):
    held = {name for name in wheel if ".dist-info/" not in name}
    catalogs = {f"camels_lake/{name}" for name in files_under("catalogs")}
    assert held == files_under("camels_lake") | catalogs
    assert {"camels_lake/py.typed", "camels_lake/catalogs/fields.toml"} <= held
    assert any(name.endswith("/licenses/LICENSE") for name in wheel)


def test_the_sdist_has_the_repository_and_nothing_else(dist):
    [path] = dist.glob("*.tar.gz")
    with tarfile.open(path) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    assert held == files_under() | {"PKG-INFO"}


def test_what_is_imported_is_declared_and_what_is_required_is_imported(wheel, metadata):
    modules = {m for name in wheel if name.endswith(".py") for m in imported_by(wheel[name])}
    foreign = modules - sys.stdlib_module_names - UNDECLARED - {"camels_lake"}
    imported = {DISTRIBUTIONS.get(module, module.replace("_", "-")) for module in foreign}
    declared = [Requirement(line) for line in metadata.get_all("Requires-Dist")]
    assert imported - {requirement.name for requirement in declared} == set()
    required = {requirement.name for requirement in declared if not requirement.marker}
    assert required - imported == UNIMPORTED


def test_the_command_the_citation_and_the_changelog_give_the_package_s_version(metadata):
    version = metadata["Version"]
    command = [sys.executable, "-m", "camels_lake", "--version"]
    assert subprocess.check_output(command, text=True).split()[-1] == version
    assert yaml.safe_load((ROOT / "CITATION.cff").read_bytes())["version"] == version
    changelog = (ROOT / "CHANGELOG.md").read_text()
    assert re.search(r"^## (\d\S*)", changelog, re.M)[1] == version
    assert re.search(r"lake format (\d+)", changelog)[1] == str(FORMAT)


def test_the_oldest_and_newest_python_claimed_are_those_that_are_tested(metadata):
    claimed = re.findall(r"Python :: (3\.\d+)", " ".join(metadata.get_all("Classifier")))
    tested = re.findall(r"^(?:oldest|newest)=(\S+)", (ROOT / ".ci/run").read_text(), re.M)
    assert tested == [claimed[0], claimed[-1]]
    assert metadata["Requires-Python"] == f">={claimed[0]}"
