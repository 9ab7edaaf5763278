"""The command `camels-lake learn`, run as a user would."""

import shutil
import subprocess
import sys

import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner

import camels_lake as cl
from camels_lake.cli import main
from tests.helpers.handmade_sets import random_maps, write_cmd


@pytest.fixture
def learn(tmp_path, monkeypatch):
    """Return a function that runs `camels-lake learn` in a scratch folder."""
    monkeypatch.chdir(tmp_path)

    def run(kind, lake, options="", *more):
        arguments = ["learn", kind, str(lake), *options.split(), *more]
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    return run


def test_the_command_trains_reports_and_tests_on_another_volume(
    learn, large_boxes, small_boxes, tmp_path
):
    options = "--set SB35 --z 0 --bins-of 75 --model mlp -s epochs=20 --labels Omega_m,S8"
    first = learn("spectra", large_boxes, options)
    assert first.exit_code == 0
    assert "trained on synthetic IllustrisTNG L50n512" in first.stdout
    assert "epoch 20: validation loss" in first.stderr
    scores = pd.read_csv("spectra-model/scores.csv", index_col="parameter")
    pd.testing.assert_frame_equal(scores, cl.learn.open_model("spectra-model").test().scores)
    assert f"{scores.rmse.S8:.3g}" in first.stdout
    assert (tmp_path / "spectra-model/predictions.png").read_bytes().startswith(b"\x89PNG")
    again = learn("spectra", large_boxes, options)
    assert (again.stdout, again.stderr) == (first.stdout, "")

    other = learn("spectra", small_boxes, "--trained spectra-model")
    assert "Tested on synthetic IllustrisTNG L25n256" in other.stdout
    predictions = xr.load_dataset("spectra-test/predictions.nc")
    omega = cl.open_lake(small_boxes).index.Omega0.sel(run=predictions.run.values)
    assert predictions.truth.sel(parameter="Omega0").values == pytest.approx(omega.values)
    assert "--overwrite" in learn("spectra", small_boxes, "--trained spectra-model").stderr
    wrong = learn("maps", small_boxes, "--trained spectra-model")
    assert "takes spectra, not maps" in wrong.stderr


def test_published_spectra_train_a_model_that_is_tested_on_another_suite(learn, tmp_path):
    runs, archive = [f"SB35_{number}" for number in range(24)], tmp_path / "archive"
    cl.synthetic.write_archive(archive, runs=runs, particles=6, products="pk", twins=False)
    for file in list(archive.glob("*/IllustrisTNG/**/*.txt")):
        copy = archive / str(file.relative_to(archive)).replace("IllustrisTNG", "SIMBA")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    cl.ingest(archive, "lake", progress=False)
    options = "--suite IllustrisTNG --z 0 --published --model forest --search 2 -q -o pk"
    assert learn("spectra", "lake", options).exit_code == 0
    other = learn("spectra", "lake", "--suite SIMBA --z 0 --trained pk -o simba")
    assert "Tested on SIMBA L50n512 SB35" in other.stdout
    # The other suite is a copy, with the same phases, so the same runs are held out.
    xr.testing.assert_allclose(*(xr.load_dataset(f"{o}/predictions.nc") for o in ("pk", "simba")))
    computed = learn("spectra", "lake", "--suite SIMBA --z 0 --trained pk --no-published")
    assert "snapshot" in computed.stderr


def test_published_maps_of_another_suite_need_seeds_or_a_split_by_name(learn, tmp_path):
    write_cmd(tmp_path / "release", {"Mtot": random_maps(24)})
    theta = write_cmd(tmp_path / "release", {"Mtot": random_maps(20, seed=1)}, suite="SIMBA")
    cl.ingest("release", "lake", progress=False)
    options = "--suite IllustrisTNG --published -q -s epochs=1 -s width=1"
    assert learn("maps", "lake", f"{options} -o seeded").exit_code == 0
    assert "--split-by name" in learn("maps", "lake", "--suite SIMBA --trained seeded").stderr
    assert learn("maps", "lake", f"{options} --split-by name -o named").exit_code == 0
    assert "Tested on SIMBA" in learn("maps", "lake", "--suite SIMBA --trained named").stdout
    predictions, own = (
        xr.load_dataset("maps-test/predictions.nc"),
        cl.learn.open_model("named").data,
    )
    assert set(predictions.run.values) <= set(own["test"].run)
    assert predictions.truth.values == pytest.approx(
        theta[[int(run[3:]) for run in predictions.run.values]]
    )


@pytest.mark.parametrize(
    ("kind", "options", "recipe"),
    [
        (
            "maps",
            "--fields Mcdm --pixels 16 --slabs 2 --keep-slabs 1 --quadrants --no-monopole",
            {"fields": ["Mcdm"], "monopole": False, "quadrants": [0, 1, 2, 3]},
        ),
        (
            "graphs",
            "--where SubhaloMass>1e14 --fields none --linking-length 9 --search 1 -s width=4",
            {"features": [], "linking_length": 9},
        ),
        (
            "profiles",
            "--fields density --bins 0.1,0.5,1,2 --part outer --min-mass 1e14 --shuffle-labels "
            "-s emulator_epochs=1 -s draws=100 -s inducing=4 --labels Omega0",
            {"quantities": ["density"], "part": "outer"},
        ),
    ],
)
def test_options_reach_the_set(learn, small_boxes, kind, options, recipe):
    result = learn(kind, small_boxes, f"{options} -q -s epochs=1 -o out")
    assert (result.exit_code, result.stderr) == (0, "")
    model = cl.learn.open_model("out")
    assert recipe.items() <= model.data.recipe.items()
    assert ("shuffled labels" in result.stdout) == ("--shuffle-labels" in options)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("spectra", "--pixels 8", "takes no --pixels"),
        ("spectra", "-s epochs=many", "at `epochs`"),
        ("spectra", "-s folder=x", "Unknown setting"),
        ("spectra", "-s epochs", "NAME=VALUE"),
        ("spectra", "--trained . --search 3", "takes no --search"),
        ("spectra", "--trained .", "not a model's folder"),
        ("spectra", "--run SB35_0:SB35_2", "Select more runs"),
        ("maps", "--fields Mcdm --pixels 12 --slabs 1", "these have 12"),
        ("maps", "--fields Mcdm --pixels 128 --cache-size 1e6", "--cache-size"),
        ("profiles", "--fields Y --labels S8", "S8 cannot be among them"),
    ],
)
def test_mistakes_get_one_message_and_leave_nothing(
    learn, small_boxes, tmp_path, kind, options, message
):
    result = learn(kind, small_boxes, options)
    assert result.exit_code
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


def test_without_the_extra_the_command_says_what_to_install():
    code = "import sys; sys.modules['zuko'] = None; from camels_lake.cli import main; main()"
    command = [sys.executable, "-c", code, "learn", "spectra", "lake"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: Training or using a baseline needs zuko,")
    assert 'pip install ".[learn]"' in result.stderr
