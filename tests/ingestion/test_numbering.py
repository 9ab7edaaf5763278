"""Whose outputs get the release's numbers, and the outputs and parameters of CAMELS-SAM."""

import shutil

import numpy as np
import pytest

import camels_lake as cl
from camels_lake.ingestion import source_runs
from camels_lake.ingestion.planning.timeline import Timeline
from camels_lake.schema.outputs import listed_outputs
from camels_lake.sources.files import FileSet
from tests.helpers.handmade_snapshots import random_particles, run_folder, write_snapshot
from tests.helpers.handmade_trees import Node, write_consistent_trees
from tests.helpers.web_server import serve_folder


def write(root, run, number, a, suite="Mine"):
    """Write one small snapshot of a run in a volume called L25n256."""
    write_snapshot(run_folder(root, run, suite=suite), random_particles(dm=8), number=number, a=a)


def redshifts(lake):
    """Return the redshift of each snapshot number of a lake's first run."""
    index = lake.index.isel(run=0)
    return dict(zip(index.snapshot.values.tolist(), index.redshift.values.round(2), strict=True))


def test_the_users_own_suite_keeps_its_numbers_in_a_volume_of_the_release(release_root, lake_root):
    write(release_root, "LH_0", 90, 1.0)  # By chance, this one has the release's number.
    cl.ingest(release_root, lake_root)
    for number, a in {0: 0.02, 7: 0.5, 8: 0.502}.items():
        write(release_root, "LH_0", number, a)
    cl.ingest(release_root, lake_root)
    lake = cl.open_lake(lake_root)
    assert redshifts(lake) == {0: 49, 7: 1, 8: 0.99, 90: 0}
    assert lake.sel(z=[49, 1]).index.snapshot.values.tolist() == [0, 7]
    with pytest.raises(cl.UsageError, match="both give snapshot 7"):
        lake.sel(z=[1, 1.02])


def test_runs_that_format_1_renumbered_keep_those_numbers(release_root, lake_root, monkeypatch):
    def as_in_format_1(runs, lake):
        """Number the runs by their times, and leave that out of the lake's record of them."""
        return [Renumbered(**vars(run) | {"renumbered": None}) for run in runs]

    class Renumbered(source_runs.SourceRun):
        outputs = common_outputs = listed_outputs("Mine", "L25n256", [])

    write(release_root, "LH_0", 3, 0.5)
    with monkeypatch.context() as patch:
        patch.setattr(source_runs, "_with_numbering", as_in_format_1)
        cl.ingest(release_root, lake_root)
    for suite in ("Mine", "Mine_DM"):
        write(release_root, "LH_0", 3, 0.5, suite)
        write(release_root, "LH_0", 4, 1.0, suite)
    write(release_root, "LH_1", 3, 0.5)
    for _ in range(2):
        cl.ingest(release_root, lake_root)
    lake = cl.open_lake(lake_root)
    assert redshifts(lake) == {61: 1, 90: 0}
    assert lake.sel(z=1).index.present.all()
    assert lake.sel(run="LH_0").index.nbody_present.all()
    assert not cl.verify(lake_root, release_root).failed


@pytest.mark.parametrize("way", ["disk", pytest.param("http", marks=pytest.mark.server)])
def test_camels_sam_has_its_own_outputs_and_parameters(release_root, lake_root, tmp_path, way):
    run = release_root / "Rockstar/CAMELS-SAM/LH_3"
    (run / "Rockstar").mkdir(parents=True)
    # Output 88 is listed at z = 0.14, and this one is nearer to the z = 0.15 of output 87.
    for number, z in {0: 20.05, 50: 0.997, 88: 0.146, 99: 0}.items():
        (run / f"Rockstar/out_{number}.list").write_text(
            f"#ID DescID Mvir\n#a = {1 / (1 + z):f}\n#Om = 0.25; Ol = 0.75; h = 0.6711\n"
            f"#Box size: 100.000000 Mpc/h\n0 -1 {number + 1}e12\n"
        )
    table = release_root / "SCSAM/LH/LH_3/CosmoAstro_params.txt"
    table.parent.mkdir(parents=True)
    table.write_text("0.25000 0.90000 3.40000 1.50000 0.00100 0.50000")
    with serve_folder(release_root) as server:
        cl.ingest(server.url if way == "http" else release_root, lake_root)
    lake = cl.open_lake(lake_root)
    assert redshifts(lake) == {0: 20.05, 50: 1, 88: 0.15, 99: 0}
    assert lake.sel(z=1).catalog("rockstar", "Mvir").Mvir.values == pytest.approx([51e12])
    assert lake.sel(z=2).index.snapshot == 33
    expected = {
        "Omega0": 0.25,
        "sigma8": 0.9,
        "A_SN1": 2,
        "A_SN2": -1.5,
        "A_AGN": 0.5,
        "n_s": 0.9624,
    }
    assert {name: lake.index[name].item() for name in expected} == expected


def test_the_trees_of_camels_sam_alone_end_at_its_last_output(release_root, lake_root, tmp_path):
    nodes = [Node(90, 1, -1, 9.0), Node(89, 2, 0, 5.0)]  # at z = 0 and 0.024
    trees = release_root / "Rockstar/CAMELS-SAM/CV_0/ConsistentTrees"
    shutil.move(write_consistent_trees(tmp_path, nodes), trees)
    cl.ingest(release_root, lake_root)
    branch = cl.open_lake(lake_root).sel(z=0).trees("consistent_trees").main_branch(1)
    assert sorted(branch.snapshot.values.tolist()) == [97, 99]


def test_outputs_that_rounding_confuses_are_numbered_in_order(tmp_path):
    timeline = Timeline(listed_outputs("CAMELS-SAM", "L100n640", ["LH"]))
    times = 1 / (1 + np.array([0.024, 0.016, 0]))  # The first two are nearest to z = 0.02.
    numbers = timeline.number_scale_factors(times, "consistent_trees", FileSet((tmp_path,)))
    assert numbers == dict(zip([97, 98, 99], times, strict=True))
