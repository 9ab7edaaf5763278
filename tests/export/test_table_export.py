"""Tables go to pandas, Parquet, CSV, netCDF, Zarr and the shell without losing a digit."""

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
from camels_lake.export.tables import to_csv
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog

RUNS = ["CV_0", "CV_1", "EX_0"]
FIELDS = ["SubhaloPos", "SubhaloMassType", "SubhaloIDMostbound", "is_central"]
NO_ROWS = "SubhaloMass < 0"


@pytest.fixture(scope="module")
def lake_path(tmp_path_factory):
    root = tmp_path_factory.mktemp("tables")
    for seed, run in enumerate(RUNS):
        write_catalog(product_folder(root / "release", "FOF_Subfind", run), random_halos(seed=seed))
    cl.ingest(root / "release", root / "lake", progress=False)
    return root / "lake"


@pytest.fixture
def lake(lake_path):
    return cl.open_lake(lake_path)


def source_column(name):
    """Return one subhalo field of all runs, as it was written to the source files."""
    return np.concatenate([random_halos(seed=seed)["Subhalo"][name] for seed in range(len(RUNS))])


def test_pandas_gets_a_column_for_each_component(lake):
    frame = cl.to_pandas(lake.catalog("subhalos", FIELDS, units="code"))
    assert frame["SubhaloIDMostbound"].tolist() == source_column("SubhaloIDMostbound").tolist()
    np.testing.assert_array_equal(frame["SubhaloPos[y]"], source_column("SubhaloPos")[:, 1])
    np.testing.assert_array_equal(
        frame["SubhaloMassType[stars]"], source_column("SubhaloMassType")[:, 4]
    )
    assert frame.attrs["units"]["SubhaloPos[z]"] == "ckpc/h"
    assert frame["run"].unique().tolist() == RUNS


@pytest.mark.parametrize("where", [None, NO_ROWS])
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


@pytest.mark.slow
def test_without_pyarrow_only_parquet_is_refused_and_before_any_work(tmp_path):
    code = """if True:
        import sys
        sys.modules["pyarrow"] = None
        import dask.array as da, numpy as np, xarray as xr
        import camels_lake as cl
        from camels_lake.export.tables import to_csv

        table = xr.Dataset({"n": ("row", [1, 2])}, {"run": ("row", ["CV_0", "CV_1"])})
        assert cl.to_pandas(table)["run"].tolist() == ["CV_0", "CV_1"]
        to_csv(table, "n.csv")
        failing = da.zeros(3).map_blocks(lambda block: block[7], meta=np.empty(0))
        try:
            cl.to_parquet(xr.Dataset({"n": ("row", failing)}), "new/n.parquet")
        except cl.LakeError as error:
            print(error)
    """
    message = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert 'pip install ".[parquet]"' in message
    assert [path.name for path in tmp_path.iterdir()] == ["n.csv"]
    assert (tmp_path / "n.csv").read_text() == '"run","n"\n"CV_0",1\n"CV_1",2\n'


@pytest.mark.parametrize("count", [0, 3000])
def test_csv_keeps_every_digit_and_character(tmp_path, monkeypatch, count):
    monkeypatch.setattr("camels_lake.export.tables._CSV_CELLS_AT_ONCE", 5000)
    bits = np.random.default_rng(0).integers(0, 2**64, count, np.uint64)
    doubles, singles = bits.view("f8").copy(), bits.view("f4")[::2].copy()
    for values in (doubles, singles):
        values[np.isnan(values)] = np.nan  # signalling NaNs would warn
        values[:4] = [np.nan, np.inf, -np.inf, 1][:count]
    columns = {
        "double": doubles,
        "single": singles,
        "id": bits,
        "flag": bits % 2 == 0,
        'odd, "name"': np.resize(['a,"b"', "line\nbreak", "\N{GREEK SMALL LETTER PI}"], count),
    }
    table = xr.Dataset({name: ("row", values) for name, values in columns.items()})
    to_csv(table, path := tmp_path / "table.csv")
    types = {"double": "f8", "single": "f4", "id": "u8"}
    back = pd.read_csv(path, dtype=types, float_precision="round_trip")
    assert list(back) == list(columns)
    for name, values in columns.items():
        np.testing.assert_array_equal(back[name].to_numpy(values.dtype), values)


def test_a_result_without_rows_is_refused(lake):
    with pytest.raises(cl.UsageError, match="over `row`"):
        cl.to_pandas(lake.index)


@pytest.mark.parametrize("where", [None, NO_ROWS])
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
        np.testing.assert_array_equal(dots.get_offsets()[:, 1], source_column("SubhaloMass"))


def run_catalog(*arguments):
    """Run `camels-lake catalog` with these arguments, and return its result."""
    return CliRunner().invoke(main, ["catalog", *map(str, arguments)])


def test_the_shell_prints_a_short_table(lake_path):
    arguments = "--run CV_1 --fields GroupMass,GroupPos[x] --top 2 --by GroupMass --units code"
    heading, units, first, _, summary = run_catalog(
        lake_path, *arguments.split()
    ).output.splitlines()
    assert heading.split()[-2:] == ["GroupMass", "GroupPos[x]"] and "ckpc/h" in units
    assert first.split()[-2] == f"{random_halos(seed=1)['Group']['GroupMass'][0]:.6g}"
    assert summary.startswith("2 rows of halos")
    assert (
        "90 rows" in (everything := run_catalog(lake_path).output) and everything.count("\n") == 23
    )
    assert "0 rows" in run_catalog(lake_path, "subhalos", "--where", NO_ROWS).output


@pytest.mark.parametrize(
    ("suffix", "read"),
    [
        ("csv", pd.read_csv),
        ("parquet", pd.read_parquet),
        ("nc", xr.load_dataset),
        ("zarr", lambda path: xr.open_zarr(path, consolidated=False)),
    ],
)
def test_the_shell_saves_exact_ids(lake_path, tmp_path, suffix, read):
    arguments = (
        lake_path,
        "subhalos",
        "--where",
        "SubhaloMass > 1e11",
        "-o",
        tmp_path / f"t.{suffix}",
    )
    assert run_catalog(*arguments).exit_code == 0
    expected = source_column("SubhaloIDMostbound")[source_column("SubhaloMass") > 10]
    assert read(arguments[-1])["SubhaloIDMostbound"].values.tolist() == expected.tolist()
    assert "exists" in run_catalog(*arguments).output
    assert run_catalog(*arguments, "--overwrite").exit_code == 0


def test_commas_inside_a_field_s_name_do_not_split_it():
    text = "a, `b,c`,A[x](500c),d[1,2],"
    assert split_fields(text) == ["a", "b,c", "A[x](500c)", "d[1,2]"]


def test_help_imports_nothing_heavy():
    code = "import sys; from camels_lake.cli import main; "
    code += "main(['catalog', '-h'], standalone_mode=False); "
    code += "assert not {'numpy', 'pyarrow'} & sys.modules.keys()"
    assert b"--where" in subprocess.check_output([sys.executable, "-c", code])
