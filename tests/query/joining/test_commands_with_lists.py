"""The commands, given a list in `--suite` or `--volume`."""

import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner

import camels_lake as cl
from camels_lake.cli import main
from tests.query.joining.conftest import ASTRID, LARGE, SIMBA, SMALL, TNG

pytestmark = pytest.mark.slow

BOTH = f"--suite {TNG},{SIMBA} --volume {SMALL} --z 0"


@pytest.fixture
def run(site, tmp_path, monkeypatch):
    """A function that runs a command on the lake in an empty folder, and returns its output."""
    monkeypatch.chdir(tmp_path)

    def invoke(command, options, exit_code=0):
        result = CliRunner().invoke(main, [command, str(site / "lake"), *options.split()])
        assert result.exit_code == exit_code, result.output
        return result.output

    return invoke


def test_spectra_and_maps_are_saved_over_the_suites(run, opened):
    today = opened([TNG, SIMBA]).sel(z=0)
    run("spectra", f"{BOTH} --mesh 8 --no-cache -o pk.nc")
    xr.testing.assert_equal(xr.load_dataarray("pk.nc"), today.power_spectrum(mesh=8).compute())
    assert "of 6 boxes" in run("spectra", f"{BOTH} --mesh 8 --no-cache --estimate")
    run("maps", f"{BOTH} --pixels 4 --slabs 1 --kernel cic --no-cache -o maps.nc")
    assert xr.load_dataset("maps.nc").suite.values.tolist() == [TNG, SIMBA]
    assert "one --suite" in run("maps", f"{BOTH} --run LH_1 -o maps.png", 1)
    volumes = f"--suite {TNG} --volume {SMALL},{LARGE} --z 0 --missing nan --no-cache"
    assert "rebin" in run("spectra", volumes, 1)


def test_a_catalog_has_a_column_for_the_suite_and_the_volume(run):
    run("catalog", f"{BOTH} --fields GroupMass --top 1 --by GroupMass -o halos.csv")
    table = pd.read_csv("halos.csv")
    assert table.suite.tolist() == [TNG] * 3 + [SIMBA] * 3 and set(table.volume) == {SMALL}
    assert SIMBA in run("catalog", f"{BOTH} --fields GroupMass --top 1 --by GroupMass")
    assert "suite" not in run("catalog", f"--suite {SIMBA} --z 0 --fields GroupMass")


def test_status_shows_the_named_suites(run):
    titles = [
        line for line in run("status", f"--suite {SIMBA},{TNG}").splitlines() if "at " in line
    ]
    assert [title.split()[1:3] for title in titles] == [[TNG, SMALL], [TNG, LARGE], [SIMBA, SMALL]]
    assert "suite='Simba'" in run("status", f"--suite {TNG},Simba", 1)


def test_ingest_takes_a_list(site, lake_root):
    options = ["--suite", f"{ASTRID},{SIMBA}", "--run", "LH_2", "--z", "0", "--products", "subfind"]
    result = CliRunner().invoke(main, ["ingest", str(site / "source"), str(lake_root), *options])
    assert result.exit_code == 0, result.output
    assert cl.open_lake(lake_root, suite=slice(None)).index.suite.values.tolist() == [ASTRID, SIMBA]
