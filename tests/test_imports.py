"""A command imports only what it needs."""

import subprocess
import sys

import pytest

from tests.helpers.handmade_snapshots import random_particles
from tests.helpers.small_lakes import ingest_and_open, write_run

LABELS = {"xarray", "pandas", "pyarrow"}
GRAPHS = {"dask.array", "distributed"}
COMPILERS = {"numba", "cupy"}
RARE = {"matplotlib", "bokeh", "botocore", "obstore", "requests", "zarr", "torch"}
RARE |= {"duckdb", "polars"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("imports")
    write_run(root, random_particles(gas=8, dm=8))
    ingest_and_open(root, cache=True).apply(lambda box: box.count("gas"), version=1).compute()
    return root


def imported_by(root, code):
    script = f"{code}\nimport sys; print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stderr.split())


def commands(*lines):
    calls = (f"main({line.split()}, standalone_mode=False)" for line in lines)
    return "\n".join(["from camels_lake.cli import main", *calls])


def test_commands_that_read_no_chunks_need_little_but_numpy(root):
    lines = "status lake --set CV --snapshot 61", "gc lake --grace 0", "drop lake --dry-run"
    modules = imported_by(root, commands(*lines))
    assert "numpy" in modules
    assert not modules & (LABELS | COMPILERS | RARE | {"dask", "h5py", "scipy"})


def test_ingesting_and_verifying_need_neither_xarray_nor_graphs(root):
    modules = imported_by(root, commands("ingest release again", "verify lake"))
    assert "h5py" in modules
    assert not modules & (LABELS | GRAPHS | RARE | {"cupy"})


@pytest.mark.slow
def test_a_command_on_threads_does_without_the_cluster_library(root):
    modules = imported_by(root, commands("spectra lake --mesh 4 --device cpu -o pk.txt"))
    assert "dask.array" in modules
    assert not modules & (RARE | {"distributed", "h5py"})


def test_looking_at_a_lake_needs_no_compiler(root):
    code = "import camels_lake as cl; a = cl.open_lake('lake').sel(snapshot=61); print(a, a.box())"
    modules = imported_by(root, code)
    assert "camels_lake.query.lake" in modules
    assert not modules & (COMPILERS | RARE | {"dask", "h5py"})
