"""Tables go to pandas, Parquet, netCDF, Zarr and the shell without losing a digit or a unit."""

import subprocess
import sys

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import xarray as xr
from click.testing import CliRunner
from matplotlib.figure import Figure

import camels_lake as cl
from camels_lake.cli import main
from camels_lake.cli.catalog import split_fields
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog

RUNS = ["CV_0", "CV_1", "EX_0"]
FIELDS = ["SubhaloPos", "SubhaloMassType", "SubhaloIDMostbound", "is_central"]
NONE = "SubhaloMass < 0"


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    root = tmp_path_factory.mktemp("tables")
    for seed, run in enumerate(RUNS):
        write_catalog(product_folder(root / "release", "FOF_Subfind", run), random_halos(seed=seed))
    cl.ingest(root / "release", root / "lake", progress=False)
    return root / "lake"


@pytest.fixture
def lake(place):
    return cl.open_lake(place)


def stored(name):
    return np.concatenate([random_halos(seed=seed)["Subhalo"][name] for seed in range(len(RUNS))])


def test_pandas_gets_a_column_for_each_component(lake):
    frame = cl.to_pandas(lake.catalog("subhalos", FIELDS, units="code"))
    assert frame["SubhaloIDMostbound"].tolist() == stored("SubhaloIDMostbound").tolist()
    np.testing.assert_array_equal(frame["SubhaloPos[y]"], stored("SubhaloPos")[:, 1])
    np.testing.assert_array_equal(frame["SubhaloMassType[stars]"], stored("SubhaloMassType")[:, 4])
    assert frame.attrs["units"]["SubhaloPos[z]"] == "ckpc/h"
    assert frame["run"].unique().tolist() == RUNS


@pytest.mark.parametrize("where", [None, NONE])
def test_parquet_reads_back_as_pandas_has_it(lake, tmp_path, where):
    table = lake.catalog("subhalos", FIELDS, where)
    cl.to_parquet(table, path := tmp_path / "new" / "table.parquet")
    back, frame = pd.read_parquet(path), cl.to_pandas(table)
    pd.testing.assert_frame_equal(back, frame, check_dtype=where is None)
    assert back.attrs == frame.attrs
    assert pq.read_schema(path).field("SubhaloPos[x]").metadata[b"units"] == b"cMpc/h"


def test_parquet_computes_each_chunk_once_and_alone(tmp_path):
    seen = []

    def watch(block):
        seen.append(int(block[0]))
        return block

    values = da.arange(200_000, chunks=70_000).map_blocks(watch, meta=np.empty(0, int))
    cl.to_parquet(xr.Dataset({"n": ("row", values)}), path := tmp_path / "n.parquet")
    assert (seen, pq.read_metadata(path).num_row_groups) == ([0, 70_000, 140_000], 3)
    np.testing.assert_array_equal(pd.read_parquet(path)["n"], np.arange(200_000))


def test_parquet_never_loses_an_earlier_file(tmp_path):
    (path := tmp_path / "n.parquet").write_text("mine")
    failing = da.zeros(3).map_blocks(lambda block: block[7], meta=np.empty(0))
    table = xr.Dataset({"n": ("row", failing)})
    with pytest.raises(cl.UsageError, match="exists"):
        cl.to_parquet(table, path)
    with pytest.raises(IndexError):
        cl.to_parquet(table, path, overwrite=True)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "mine")


def test_what_is_no_table_is_refused(lake):
    with pytest.raises(cl.UsageError, match="over `row`"):
        cl.to_pandas(lake.index)


@pytest.mark.parametrize("where", [None, NONE])
@pytest.mark.parametrize("most_in_memory", [0, 1000])
def test_xarray_saves_a_catalog(lake, tmp_path, monkeypatch, where, most_in_memory):
    monkeypatch.setattr("camels_lake.query.products.catalogs._MOST_ROWS_IN_MEMORY", most_in_memory)
    table = lake.catalog("subhalos", [*FIELDS, "SubhaloVel[x]"], where)
    table.to_netcdf(tmp_path / "t.nc")
    table.to_zarr(tmp_path / "t.zarr", consolidated=False)
    from_zarr = xr.open_zarr(tmp_path / "t.zarr", consolidated=False)
    for back in (xr.load_dataset(tmp_path / "t.nc"), from_zarr):
        xr.testing.assert_equal(back, table)
        assert back.run.dtype.kind in "OUT"


def test_xarray_groups_and_plots_a_catalog(lake):
    table = lake.catalog("subhalos", ["SubhaloMass", "GroupMass"], units="code")
    largest = random_halos(seed=2)["Subhalo"]["SubhaloMass"].max()
    assert table.groupby("set").max().SubhaloMass.sel(set="EX") == largest
    for hue in ("run", "redshift"):
        dots = table.plot.scatter(x="GroupMass", y="SubhaloMass", hue=hue, ax=Figure().subplots())
        np.testing.assert_array_equal(dots.get_offsets()[:, 1], stored("SubhaloMass"))


def shell(*words):
    return CliRunner().invoke(main, ["catalog", *map(str, words)])


def test_the_shell_prints_a_short_table(place):
    words = "--run CV_1 --fields GroupMass,GroupPos[x] --top 2 --by GroupMass --units code"
    heading, units, first, _, summary = shell(place, *words.split()).output.splitlines()
    assert heading.split()[-2:] == ["GroupMass", "GroupPos[x]"] and "ckpc/h" in units
    assert first.split()[-2] == f"{random_halos(seed=1)['Group']['GroupMass'][0]:.6g}"
    assert summary.startswith("2 rows of halos")
    assert "90 rows" in (everything := shell(place).output) and everything.count("\n") == 23
    assert "0 rows" in shell(place, "subhalos", "--where", NONE).output


@pytest.mark.parametrize(
    ("suffix", "read"),
    [
        ("csv", pd.read_csv),
        ("parquet", pd.read_parquet),
        ("nc", xr.load_dataset),
        ("zarr", lambda path: xr.open_zarr(path, consolidated=False)),
    ],
)
def test_the_shell_saves_exact_ids(place, tmp_path, suffix, read):
    words = place, "subhalos", "--where", "SubhaloMass > 1e11", "-o", tmp_path / f"t.{suffix}"
    assert shell(*words).exit_code == 0
    expected = stored("SubhaloIDMostbound")[stored("SubhaloMass") > 10]
    assert read(words[-1])["SubhaloIDMostbound"].values.tolist() == expected.tolist()
    assert "exists" in shell(*words).output
    assert shell(*words, "--overwrite").exit_code == 0


def test_commas_inside_a_name_survive():
    text = "a, `b,c`,A[x](500c),d[1,2],"
    assert split_fields(text) == ["a", "b,c", "A[x](500c)", "d[1,2]"]


def test_help_imports_nothing_heavy():
    code = "import sys; from camels_lake.cli import main; "
    code += "main(['catalog', '-h'], standalone_mode=False); "
    code += "assert not {'numpy', 'pyarrow'} & sys.modules.keys()"
    assert b"--where" in subprocess.check_output([sys.executable, "-c", code])
