"""The command `sql`."""

import polars as pl
import pytest
from click.testing import CliRunner

import camels_lake as cl
from camels_lake.cli import main
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog

QUERY = "select run, id, GroupPos_x, SubhaloIDMostbound from subhalos"


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    root = tmp_path_factory.mktemp("sql")
    for seed, run in enumerate(["CV_0", "CV_1"]):
        write_catalog(product_folder(root, "FOF_Subfind", run), random_halos(50, seed))
    cl.ingest(root, root / "lake", progress=False)
    return root / "lake"


def run(*arguments):
    return CliRunner().invoke(main, ["sql", *map(str, arguments)], catch_exceptions=False)


def test_a_result_is_printed(lake):
    lines = run(lake, "select run, count(*) n from halos group by run", "--run", "CV_1").output
    assert lines.splitlines() == [" run   n", "CV_1  50", "1 row."]
    assert "first 40 rows; -o saves them all" in run(lake, QUERY).output


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_result_is_saved(lake, tmp_path, suffix):
    path = tmp_path / "it's" / f"galaxies.{suffix}"
    fields = ["GroupPos[x]", "SubhaloIDMostbound"]
    expected = cl.to_pandas(cl.open_lake(lake).catalog("subhalos", fields, units="physical"))
    assert (
        f"Saved {len(expected)} rows" in run(lake, QUERY, "--units", "physical", "-o", path).output
    )
    saved = pl.read_csv(path) if suffix == "csv" else pl.read_parquet(path)
    for name, field in zip(saved.columns, ["run", "id", *fields], strict=True):
        assert saved[name].to_list() == expected[field].tolist()
    assert "exists" in run(lake, QUERY, "-o", path).output
    assert run(lake, "select 1", "-o", path, "--overwrite").exit_code == 0


def test_a_failure_is_one_message_and_leaves_no_file(lake, tmp_path):
    assert "saved as .parquet or .csv" in run(lake, QUERY, "-o", tmp_path / "a.nc").output
    assert "Could not convert" in run(lake, "select run::int from halos").output
    cl.ingest(lake.parent, tmp_path / "lake", fields="GroupMass", progress=False)
    result = run(tmp_path / "lake", "select GroupLen from halos", "-o", tmp_path / "a.csv")
    [line] = result.output.splitlines()
    assert line.startswith("Error: IllustrisTNG") and "GroupLen of its subfind was not" in line
    assert [path.name for path in tmp_path.iterdir()] == ["lake"]
