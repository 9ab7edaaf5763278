"""docs/tasks.md runs as written, on a fresh installation."""

import ast
import shlex
import tomllib
from pathlib import Path

import pytest

from tests.helpers.paths import ROOT
from tests.release.conftest import succeed
from tests.release.run_task import CHECKS, blocks

DEMO, HOST = blocks("sh")
OPENING, *TASKS = blocks("python")
NUMBERS = range(1, len(CHECKS) + 1)


@pytest.fixture(scope="session")
def beside_the_demo(user):
    user.run(*shlex.split(DEMO))
    return user


def test_there_are_ten_tasks_after_a_short_opening():
    assert len(TASKS) == len(CHECKS) == 10
    assert len(ast.parse(OPENING).body) <= 3


@pytest.mark.parametrize("number", NUMBERS)
def test_a_task_takes_at_most_five_plain_lines(number):
    lines = TASKS[number - 1].splitlines()
    assert len(ast.parse(TASKS[number - 1]).body) <= len(lines) <= 5
    assert max(map(len, lines)) <= 100


def test_the_demo_draws_its_figures(beside_the_demo):
    figures = sorted((beside_the_demo.home / "demo").glob("*.png"))
    assert [figure.name for figure in figures] == ["maps.png", "spectra.png"]


@pytest.mark.parametrize("number", NUMBERS)
def test_a_task_gives_the_right_values(beside_the_demo, number):
    beside_the_demo.run("python", Path(__file__).with_name("run_task.py"), str(number))


def test_the_host_s_commands(beside_the_demo):
    first, *others = map(shlex.split, HOST.splitlines())
    assert "Snapshots: 8 planned" in beside_the_demo.run(*first)
    assert not (beside_the_demo.home / "hosted").exists()
    ingested, status, verified = (beside_the_demo.run(*command) for command in others)
    assert "Snapshots: 8 ingested" in ingested
    assert "4 of 4" in status
    assert "Snapshots: 8 verified" in verified


def test_results_can_be_saved_and_read_back(beside_the_demo):
    code = """
import xarray as xr
pk = sb.power_spectrum().compute()
pk.to_netcdf("pk.nc")
assert xr.load_dataarray("pk.nc").equals(pk)
"""
    beside_the_demo.run("python", "-c", OPENING + code)
    beside_the_demo.run(*shlex.split("camels-lake spectra demo/lake --set SB35 --z 0 -o pk.zarr"))


USES_OF_EXTRAS = {
    "parquet": """
import pandas as pd
halos = sb.catalog("halos", ["GroupMass"])
cl.to_parquet(halos, "halos.parquet")
assert (pd.read_parquet("halos.parquet").GroupMass == halos.GroupMass.values).all()
""",
    "sql": """
masses = sb.catalog("halos", "GroupMass", "GroupMass > 1e13").GroupMass.values.tolist()
assert masses == sb.sql("from halos where GroupMass > 1e13").df().GroupMass.tolist() != []
import polars as pl
massive = sb.scan("halos").filter(pl.col("GroupMass") > 1e13).collect()
assert masses == massive["GroupMass"].to_list()
""",
}


@pytest.mark.parametrize("extra", USES_OF_EXTRAS)
def test_a_feature_works_once_its_extra_is_installed(beside_the_demo, tmp_path, extra):
    code = USES_OF_EXTRAS[extra]
    with pytest.raises(AssertionError, match=f"from the extra `{extra}`"):
        beside_the_demo.run("python", "-c", OPENING + code)
    # The extra goes in a folder of its own, so that the other tests still run without it.
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    install = "uv", "pip", "install", "--python", beside_the_demo.home / "venv/bin/python"
    succeed(*install, "--target", tmp_path, *project["optional-dependencies"][extra])
    with_extra = f"import sys; sys.path.append({str(tmp_path)!r})\n"
    beside_the_demo.run("python", "-c", with_extra + OPENING + code)


def test_every_module_imports_without_the_extras(user):
    code = """
import importlib, pathlib, sys, camels_lake
package = pathlib.Path(camels_lake.__file__).parent
assert package.is_relative_to(sys.prefix)
for path in package.rglob("*.py"):
    parts = path.relative_to(package.parent).with_suffix("").parts
    needs_extra = {"gpu", "baselines", "loaders", "sql", "sql_results"} & set(parts)
    if not needs_extra and parts[-1] not in ("__main__", "__init__"):
        importlib.import_module(".".join(parts))
"""
    user.run("python", "-c", code)
