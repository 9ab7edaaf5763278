"""Which output `z=` means, in queries, ingestion, jobs, upkeep and the command line."""

import itertools
import os

import pytest
from click.testing import CliRunner

import camels_lake as cl
from camels_lake.cli import main
from camels_lake.schema.outputs import SCALE_FACTORS
from tests.helpers.handmade_snapshots import random_particles, run_folder, write_snapshot
from tests.helpers.web_server import serve_folder

OUTPUTS = {"LH_0": [60, 62, 90], "SB28_0": [60, 61, 62, 90], "SB28_1": [60, 62]}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Return a folder with a `source` of runs with 34 and with 91 outputs, and its `lake`."""
    root = tmp_path_factory.mktemp("redshifts")
    for run, numbers in OUTPUTS.items():
        for number in numbers:
            folder, a = run_folder(root / "source", run), SCALE_FACTORS[number]
            (path,) = write_snapshot(folder, random_particles(dm=8), number=number, a=a)
            os.utime(path, (1e9, 1e9))
    cl.ingest(root / "source", root / "lake", progress=False)
    return root


@pytest.fixture
def lake(root):
    return cl.open_lake(root / "lake", cache=False)


def numbers(lake):
    """Return the snapshot number, or the list of them, that a selection stands for."""
    return lake.index.snapshot.values.tolist()


def boxes(report):
    """Return the run and snapshot of each of a report's outcomes, such as "LH_0 60"."""
    words = (outcome.unit.split() for outcome in report.outcomes)
    return {f"{each[2]} {each[4]}" for each in words}


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([{"z": 1}], 60),
        ([{"z": 1}, {"set": "LH"}], 60),
        ([{"z": 1}, {"set": "SB28"}], 61),
        ([{"z": 1}, {"run": "SB28_1"}], 61),  # although it was not ingested
        ([{"z": [0.5, 0]}, {"set": "LH"}], [74, 90]),
        ([{"z": [1.05, 1]}, {"set": "SB28"}], [60, 61]),
        ([{"z": 1}, {"set": ["LH", "SB28"]}, {"Omega0": 0.3}], 60),
        ([{"z": [1, 1]}, {"set": "LH"}], [60, 60]),
        ([{"snapshot": [61]}, {"z": [1]}, {"set": "SB28"}], [61]),
        ([{"z": 10}, {"set": "LH"}], 5),  # a gap, and not the first output, at z = 6
    ],
)
def test_the_order_of_selections_does_not_matter(lake, steps, expected):
    for order in itertools.permutations(steps):
        selection = lake
        for step in order:
            selection = selection.sel(**step)
        assert numbers(selection) == expected, order


def test_a_narrower_choice_of_redshifts_follows_the_sets_too(lake):
    redshifts = [0, 1]
    both = lake.sel(z=redshifts)
    redshifts.clear()
    assert numbers(both.sel(z=1).sel(set="SB28")) == 61
    assert numbers(both.thin(runs=1).sel(set="SB28")) == [90, 61]
    assert numbers(both.having("snapshot").sel(set="SB28")) == [90, 60]


def test_two_redshifts_of_one_output_are_refused(lake, root, tmp_path):
    refused = pytest.raises(cl.UsageError, match=r"z = 1 and z = 1\.05 both give snapshot 60")
    with refused:
        lake.sel(set="LH", z=[1, 1.05])
    undecided = lake.sel(z=[1, 1.05])
    for use in (undecided.power_spectrum, lambda: undecided.index, lambda: undecided.sel(set="LH")):
        with refused:
            use()
    with refused:
        cl.ingest(root / "source", tmp_path / "new", z=[1, 1.05])
    with refused:
        cl.drop_particles(root / "lake", z=[1, 1.05], dry_run=True)


def test_an_output_that_was_not_ingested_names_the_nearest_that_was(lake):
    with pytest.raises(cl.MissingDataError, match=r"74 is at z = 0\.47.*snapshot=62, at z = 0\.95"):
        lake.sel(set="LH", z=0.5).power_spectrum()


@pytest.mark.parametrize("way", ["disk", pytest.param("http", marks=pytest.mark.server)])
def test_ingestion_and_verification_pick_what_a_query_does(root, tmp_path, way):
    together = {"LH_0 60", "SB28_0 60", "SB28_1 60"}
    with serve_folder(root / "source") as server:
        source = server.url if way == "http" else root / "source"
        assert boxes(cl.ingest(source, tmp_path / "a", z=1, dry_run=True)) == together
        assert boxes(cl.ingest(source, tmp_path / "b", z=1, set="SB28")) == {"SB28_0 61"}
        verified = cl.verify(tmp_path / "b", source, z=1)
    assert (boxes(verified), verified.notes) == ({"SB28_0 61"}, [])
    assert boxes(cl.verify(root / "lake", z=1)) == together


def test_every_part_of_a_job_picks_the_output_of_the_whole_job(root, tmp_path):
    (job := tmp_path / "job.toml").write_text(
        f'source = "{root}/source"\nlake = "lake"\nz = 1\nkeep_particles = false\n'
        'runs_at_once = 1\n[[statistics]]\nname = "power_spectrum"\nmesh = 4\n'
    )
    reports = [cl.run_job(job, part=f"{part}/3") for part in range(3)]
    assert sum(outcome.action == "computed" for each in reports for outcome in each.outcomes) == 3
    assert numbers(cl.open_lake(tmp_path / "lake")) == [60]


@pytest.mark.parametrize(("sets", "expected"), [("LH,SB28", " 60 1.05 "), ("SB28", " 61 1.00 ")])
def test_the_command_line_picks_the_same(root, sets, expected):
    done = CliRunner().invoke(main, ["status", str(root / "lake"), "--z", "1", "--set", sets])
    assert expected in " ".join(done.output.split())
