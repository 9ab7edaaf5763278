"""Export to the files of the CAMELS Multifield Dataset."""

import itertools
import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import camels_lake as cl
from camels_lake.cli import main
from camels_lake.query import chunks
from camels_lake.results.statistics.statistic import BoundStatistic
from tests.helpers.handmade_snapshots import random_particles, run_folder, write_snapshot

SMALL = {"pixels": 4, "slabs": 2, "kernel": "cic"}
LABELS = {
    "LH_0": [0.3, 0.7, 1.5, 0.5, 2.0, 0.75],
    "LH_2": [0.3, 0.8, 2.5, 1.25, 1.0, 1.5],
    "LH_10": [0.3, 0.9, 0.25, 3.0, 0.5, 1.125],
    "CV_0": [0.3, 0.8, 1.0, 1.0, 1.0, 1.0],
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Return the path of a lake with all runs at z = 1, and all but LH_2 at z = 0.

    EX_0 has no labels.
    """
    root = tmp_path_factory.mktemp("export")
    for seed, run in enumerate([*LABELS, "EX_0"]):
        write_snapshot(run_folder(root, run), random_particles(gas=40, dm=64, seed=seed))
        if run != "LH_2":
            later = random_particles(gas=40, dm=64, seed=seed + 10)
            write_snapshot(run_folder(root, run), later, number=90, a=1.0)
    write_snapshot(run_folder(root, suite="IllustrisTNG_DM"), random_particles(dm=64))
    write_snapshot(run_folder(root), random_particles(gas=40, dm=64), number=89, a=0.97659)
    rows = (f"{run} {' '.join(map(str, values))} 1\n" for run, values in LABELS.items())
    table = root / "table.txt"
    table.write_text("#Name Omega_m sigma_8 A_SN1 A_AGN1 A_SN2 A_AGN2 seed\n" + "".join(rows))
    cl.ingest(root, root / "lake", set=["LH", "CV"], parameters=table, progress=False)
    cl.ingest(root, root / "lake", set="EX", progress=False)
    return root / "lake"


@pytest.fixture
def lake(path):
    return cl.open_lake(path, cache=False)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "cmd"


def file_contents(folder):
    """Return the bytes of each file in a folder, by name."""
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def labels_by_run(folder, name="LH_IllustrisTNG"):
    """Return the rows of an exported label file, by the runs that its sidecar names."""
    runs = json.loads((folder / f"params_{name}.json").read_text())["runs"]
    return dict(zip(runs, np.loadtxt(folder / f"params_{name}.txt", ndmin=2).tolist(), strict=True))


@pytest.mark.parametrize("chunk_bytes", [1, 1 << 20])
def test_maps_and_labels_are_in_cmd_s_order(lake, out, monkeypatch, chunk_bytes):
    monkeypatch.setattr(chunks, "_CHUNK_BYTES", chunk_bytes)
    cl.export_cmd(lake.sel(run=["LH_10", "LH_0", "LH_2"], snapshot=61), out, "T", **SMALL)
    saved = np.load(out / "Maps_T_IllustrisTNG_LH_z=1.00.npy")
    assert (saved.shape, saved.dtype) == ((18, 4, 4), np.float32)
    assert list(labels_by_run(out).items()) == list(LABELS.items())[:3]
    for sim, run in enumerate(labels_by_run(out)):
        maps = cl.stats.maps(lake.sel(run=run, snapshot=61).box(), "T", **SMALL)["T"]
        for axis, slab in itertools.product(range(3), range(2)):
            expected = maps.sel(axis="xyz"[axis], slab=slab)
            np.testing.assert_array_equal(saved[sim * 6 + axis * 2 + slab], expected)


def test_sets_redshifts_and_fields_come_from_one_read_of_each_box(lake, out, monkeypatch):
    read, compute = [], BoundStatistic.compute

    def recording_compute(bound, box):
        read.append(box)
        return compute(bound, box)

    monkeypatch.setattr(BoundStatistic, "compute", recording_compute)
    paths = cl.export_cmd(
        lake.sel(run=["LH_0", "CV_0"], snapshot=[90, 61]), out, ["Mgas", "T"], **SMALL
    )
    assert len(read) == 4
    assert sorted(paths) == sorted(out.iterdir())
    assert {path.name for path in out.glob("*.npy")} == {
        f"Maps_{field}_IllustrisTNG_{name}_z={z}.npy"
        for field, name, z in itertools.product(["Mgas", "T"], ["LH", "CV"], ["0.00", "1.00"])
    }
    expected = lake.sel(run="LH_0", snapshot=61).maps("Mgas", **SMALL).Mgas.values.reshape(6, 4, 4)
    np.testing.assert_array_equal(np.load(out / "Maps_Mgas_IllustrisTNG_LH_z=1.00.npy"), expected)


def test_grids_and_twins_have_cmd_s_names(lake, out, monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK_BYTES", 3 * 4 * 4 * 4)
    one = lake.sel(set="CV")
    cl.export_cmd(one.sel(snapshot=61).nbody, out, **SMALL)
    cl.export_cmd(one, out, "Mtot", grids=True, pixels=4, kernel="cic")
    assert sorted(path.name for path in out.iterdir() if path.suffix != ".json") == [
        *(f"Grids_Mtot_IllustrisTNG_CV_4_z={z}.npy" for z in ("0.0", "0.02", "1.0")),
        "Maps_Mtot_Nbody_IllustrisTNG_CV_z=1.00.npy",
        "params_CV_IllustrisTNG.txt",
        "params_CV_Nbody_IllustrisTNG.txt",
    ]
    expected = one.sel(snapshot=61).grids("Mtot", 4, "cic").Mtot
    np.testing.assert_array_equal(np.load(out / "Grids_Mtot_IllustrisTNG_CV_4_z=1.0.npy"), expected)


def test_a_sobol_set_has_all_its_parameters_in_the_release_s_order(demo_folder, out):
    cl.export_cmd(cl.open_lake(demo_folder / "lake").sel(set="SB35"), out, "Mgas", **SMALL)
    (table,) = demo_folder.glob("archive/Sims/*/*/SB35/*.txt")
    heading, *rows = (line.split() for line in table.read_text().splitlines())
    assert labels_by_run(out, "SB35_IllustrisTNG") == {
        r[0]: list(map(float, r[1:-1])) for r in rows
    }
    sidecar = json.loads((out / "params_SB35_IllustrisTNG.json").read_text())
    assert sidecar["columns"] == heading[1:-1]


def test_a_gap_filled_with_nan_keeps_its_row(lake, out):
    cl.export_cmd(lake.sel(set="LH"), out, "Mgas", missing="nan", **SMALL)
    saved = np.load(out / "Maps_Mgas_IllustrisTNG_LH_z=0.00.npy")
    assert np.isnan(saved).all(axis=(1, 2)).tolist() == [False] * 6 + [True] * 6 + [False] * 6
    assert (saved.dtype, list(labels_by_run(out))) == (np.float32, ["LH_0", "LH_2", "LH_10"])


def test_a_dropped_run_is_left_out_of_every_file(lake, out):
    cl.export_cmd(lake.sel(set="LH"), out, "Mgas", missing="drop", **SMALL)
    assert [len(np.load(path)) for path in out.glob("*.npy")] == [12, 12]
    assert labels_by_run(out) == {run: LABELS[run] for run in ("LH_0", "LH_10")}


def test_files_are_added_freely_and_replaced_only_when_asked(lake, out):
    early = lake.sel(set="LH", snapshot=61)
    cl.export_cmd(early, out, "Mgas", **SMALL)
    cl.export_cmd(early, out, "T", **SMALL)
    before = file_contents(out)
    with pytest.raises(cl.UsageError, match="overwrite"):
        cl.export_cmd(early, out, ["Mcdm", "T"], **SMALL)
    assert file_contents(out) == before
    cl.export_cmd(early.sel(run="LH_2"), out, ["Mgas", "T"], overwrite=True, **SMALL)
    assert list(labels_by_run(out)) == ["LH_2"]


def test_new_labels_never_mislabel_the_arrays_that_stay(lake, out):
    cl.export_cmd(lake.sel(set="LH", snapshot=61), out, "Mgas", **SMALL)
    before = file_contents(out)
    with pytest.raises(cl.UsageError, match=r"mislabel Maps_Mgas_IllustrisTNG_LH_z=1\.00"):
        cl.export_cmd(lake.sel(set="LH", z=0), out, "T", missing="drop", overwrite=True, **SMALL)
    assert file_contents(out) == before


def test_a_damaged_box_leaves_nothing(path, tmp_path, out):
    shutil.copytree(path, tmp_path / "lake")
    shards = [p for p in tmp_path.glob("lake/**/Coordinates/c*") if "LH_10" in p.parts]
    assert shards
    for shard in shards:
        shard.unlink()
    with pytest.raises(cl.DamagedLakeError):
        cl.export_cmd(
            cl.open_lake(tmp_path / "lake").sel(set="LH", snapshot=61), out, "Mgas", **SMALL
        )
    assert not out.exists()


def test_an_export_too_large_for_the_disk_is_refused(lake, out, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(cl.ResourceError, match="384 B"):
        cl.export_cmd(lake.sel(run="CV_0", snapshot=61), out, "Mgas", **SMALL)


def test_an_export_of_fewer_axes_is_refused(lake, out):
    with pytest.raises(cl.UsageError, match="three axes"):
        cl.export_cmd(lake, out, "Mgas", axis="z")


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("--set LH --snapshot 61 --fields Mgas", 0, "The rows are LH_0, LH_2, LH_10"),
        ("--set CV --snapshot 61 --nbody --grids", 0, "Saved 3 files"),
        ("--set LH --fields Mgas", 1, "LH_2 snapshot 90"),
        ("--set EX --fields Mgas", 1, "labels of EX_0"),
        ("--set CV", 1, "HI needs"),
        ("--set CV --fields Mgas --grids --slabs 2", 1, "slabs"),
    ],
)
def test_the_command_saves_or_gives_one_message(path, out, arguments, code, message):
    arguments = ["export", str(path), str(out), "--kernel", "cic", "--no-cache", *arguments.split()]
    done = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert (done.exit_code, out.exists()) == (code, not code)
    assert message in done.output
