"""`camels-lake compute`, which runs a statistic by name."""

import inspect

import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner

import camels_lake as cl
from camels_lake.cli import main
from camels_lake.stats.by_name import built_in_statistics

BOXES = "--suite IllustrisTNG --set CV --snapshot 60 --no-cache"


@pytest.fixture
def compute(two_suites_path, tmp_path, monkeypatch):
    """Runs the command in an empty folder. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)
    return lambda name, words="", *more: CliRunner().invoke(
        main,
        ["compute", name, str(two_suites_path), *f"{BOXES} {words}".split(), *more],
        catch_exceptions=False,
    )


@pytest.fixture
def lake(two_suites_path):
    return cl.open_lake(two_suites_path, suite="IllustrisTNG").sel(set="CV", snapshot=60)


def test_it_saves_what_python_gives(compute, lake):
    where = "GroupMass > 1e11 and GroupPos[x] > 2"
    done = compute("mass-function", "--bins 1e10,1e13,1e16 --no-per-dex", "--where", where)
    assert done.exit_code == 0 and "mass_function.nc" in done.output
    options = {"bins": [1e10, 1e13, 1e16], "per_dex": False, "where": where}
    expected = lake.apply(cl.stats.mass_function, **options)
    [saved] = xr.load_dataset("mass_function.nc").values()
    assert saved.any() and cl.is_current(saved, lake)
    xr.testing.assert_allclose(saved.reset_coords(drop=True), expected.reset_coords(drop=True))
    assert "exists" in compute("mass_function").output


def test_a_table_is_saved_as_one(compute, lake):
    options = {"field": "Masses", "species": "dm", "radius": 8, "top": 2, "by": "GroupMass"}
    typed = " ".join(f"--{name} {value}" for name, value in options.items())
    assert compute("aperture_sum", f"{typed} -o sums.csv").exit_code == 0
    expected = cl.to_pandas(lake.apply(cl.stats.aperture_sum, **options))
    assert expected.iloc[:, -1].any()
    assert pd.read_csv("sums.csv").iloc[:, -1].tolist() == pytest.approx(expected.iloc[:, -1])


@pytest.mark.parametrize(
    ("name", "typed", "options"),
    [
        ("power_spectrum", "", {}),
        ("power_spectrum", "--species gas --no-wind", {"species": "gas", "wind": False}),
        ("power_spectrum", "--species gas, --mesh 8", {"species": ["gas"], "mesh": 8}),
        ("power_spectrum", "--species gas --species dm", {"species": ["gas", "dm"]}),
        ("black_hole_mass", "--where None --bins 5", {"where": None, "bins": 5}),
        ("black_hole_mass", "--summary 16,84", {"summary": [16, 84]}),
        ("black_hole_mass", "--summary mean", {"summary": "mean"}),
        ("compton_y", "--radius 0.5 --by 7", {"radius": 0.5, "by": "7"}),
        ("compton_y", "--radius 2*Group_R_Crit200", {"radius": "2*Group_R_Crit200"}),
        ("mass_growth", "--stat-z 1", {"z": [1]}),
        ("star_formation_rate_density", "--stat-source gas", {"source": "gas"}),
        ("sightlines", "--positions -1,2.5", {"positions": [-1, 2.5]}),
    ],
)
def test_options_arrive_with_their_types(compute, monkeypatch, name, typed, options):
    monkeypatch.setattr(cl.Lake, "estimate", lambda _, f, **given: repr(sorted(given.items())))
    expected = sorted((options | {"missing": "raise"}).items())
    assert compute(name, f"{typed} --estimate").output.strip() == repr(expected)


@pytest.mark.parametrize(
    ("name", "typed", "message"),
    [
        ("supression", "", "Did you mean 'suppression'"),
        ("mesh_spectrum", "", "statistic 'mesh_spectrum'"),
        ("power_spectrum", "--mash 8", "--mesh"),
        ("power_spectrum", "--mesh big", "'big' is not NUMBER"),
        ("power_spectrum", "--mesh 8.5", "mesh"),
        ("power_spectrum", "--mesh 8 --mesh 16", "only once"),
        ("power_spectrum", "-o power.txt", "saved as .nc"),
        ("power_spectrum", "-o power.csv", "does not give a table"),
        ("mass_function", "--bins 1e12,,1e13", "is not NUMBER or A,B"),
        ("maps", "", "--fields"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_saved(compute, tmp_path, name, typed, message):
    done = compute(name, typed)
    assert done.exit_code and message in done.output and not list(tmp_path.iterdir())


def test_every_option_of_every_statistic_has_help():
    listed = CliRunner().invoke(main, ["compute", "--list"]).output.splitlines()
    for name, statistic in built_in_statistics().items():
        assert any(line.startswith(f"{name} ") for line in listed)
        command = main.commands["compute"].get_command(None, name)
        helps = {p.name.removeprefix("stat_"): p.help for p in reversed(command.params[1:])}
        for option in list(inspect.signature(statistic).parameters)[1:]:
            assert option == "catalog" or len(helps[option].partition("Default:")[0]) > 10, option
