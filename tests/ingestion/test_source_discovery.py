"""Finding, naming and numbering the snapshots of a source."""

import os
from pathlib import Path

import numpy as np
import pytest

import camels_lake as cl
from tests.helpers.handmade_snapshots import (
    SNAPSHOT,
    H,
    random_particles,
    run_folder,
    write_snapshot,
)
from tests.helpers.plain_readers import assert_same_bits, data_folders, read_stored_snapshot

DM = random_particles(dm=27)
TNG = "IllustrisTNG L25n256"


@pytest.fixture
def planned(lake_root):
    """Return a function that lists the names of what a dry run would ingest from a source."""

    def planned(source, **options):
        return [o.unit for o in cl.ingest(source, lake_root, dry_run=True, **options).planned]

    return planned


def report_of_failed(source, lake, **options):
    """Return the report of a dry run that must fail."""
    with pytest.raises(cl.IngestError) as raised:
        cl.ingest(source, lake, dry_run=True, **options)
    return raised.value.report


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("Sims/IllustrisTNG/L50n512/SB35/SB35_17", "IllustrisTNG L50n512 SB35_17"),
        ("Sims/IllustrisTNG_DM/L50n512/1P/1P_p3_n1", "IllustrisTNG_DM L50n512 1P_p3_n1"),
        ("Sims/IllustrisTNG_extras/L50n512/SB35/SB35_1", "IllustrisTNG L50n512 SB35_1"),
        ("Sims/SIMBA/LH/LH_4", "SIMBA L25n256 LH_4"),
        ("Sims/Astrid/1P_1_n5", "Astrid L25n256 1P_1_n5"),
        ("IllustrisTNG/L25n256/CV/CV_0", f"{TNG} CV_0"),
        ("CAMELS/Sims/Mine/L10n24/Test/Test_a", "Mine L10n24 Test_a"),
    ],
)
@pytest.mark.parametrize("prefix", ["snap", "snapshot"])
@pytest.mark.parametrize("pieces", [1, 2])
def test_every_form_of_snapshot_file_name_is_found(
    release_root, planned, folder, name, prefix, pieces
):
    write_snapshot(release_root / folder, DM, prefix=prefix, pieces=pieces)
    assert planned(release_root) == [f"{name} snapshot {SNAPSHOT}"]


def test_the_source_may_be_any_folder_or_file(release_root, planned, monkeypatch):
    folder = run_folder(release_root)
    piece = write_snapshot(folder, DM, pieces=2)[1]
    (single,) = write_snapshot(folder, DM, number=90, a=1.0)
    both = [f"{TNG} CV_0 snapshot {number}" for number in (SNAPSHOT, 90)]
    for source in (folder, *folder.parents[:5], f"{folder}/"):
        assert planned(source) == both
    assert planned(piece) == planned(piece.parent) == both[:1]
    assert planned(single) == both[1:]
    monkeypatch.chdir(folder)
    assert planned(".") == planned("..") == both


def test_the_headers_time_gives_the_snapshot_number_whatever_the_file_name(release_root, planned):
    folder = run_folder(release_root)
    write_snapshot(folder, DM, prefix="snap", number=33, a=0.9999999999999999)
    write_snapshot(folder, DM, prefix="snap", number=0, a=1 / 7)
    write_snapshot(folder, DM, number=33, a=1 / 3.9)
    assert planned(folder) == [f"{TNG} CV_0 snapshot {number}" for number in (14, 33, 90)]
    assert planned(folder, z=0) == planned(folder, snapshot=90) == [f"{TNG} CV_0 snapshot 90"]
    assert planned(folder, z=slice(2, 4)) == [f"{TNG} CV_0 snapshot 33"]


def test_other_volumes_keep_their_files_numbers(release_root, planned):
    write_snapshot(run_folder(release_root, volume="L10n24"), DM, number=3)
    assert planned(release_root, z=1) == ["IllustrisTNG L10n24 CV_0 snapshot 3"]
    with pytest.raises(cl.SourceError, match="within 5% in a of z = 0"):
        planned(release_root, z=0)


def test_a_time_that_the_release_lacks_is_refused(release_root, lake_root):
    write_snapshot(run_folder(release_root), DM, a=0.01)
    assert "z = 99.00, none of the 91" in repr(report_of_failed(release_root, lake_root))


def test_of_two_names_for_one_output_the_released_one_is_taken(release_root, lake_root):
    (old,) = write_snapshot(
        run_folder(release_root), random_particles(dm=27, seed=1), prefix="snap"
    )
    write_snapshot(run_folder(release_root), DM)
    assert f"{old} was left out" in repr(cl.ingest(release_root, lake_root))
    assert_same_bits(read_stored_snapshot(*data_folders(lake_root).values()), DM)


def test_two_different_files_for_one_output_are_refused(release_root, lake_root, planned):
    folder = run_folder(release_root)
    paths = write_snapshot(folder, random_particles(dm=9), prefix="snap") + write_snapshot(
        folder, DM
    )
    write_snapshot(folder, DM, number=90, a=1.0)
    report = report_of_failed(release_root, lake_root)
    assert [o.unit for o in report.planned] == planned(folder, snapshot=slice(80, 90))
    assert f"{paths[1]} and {paths[0]} are both snapshot {SNAPSHOT}" in report.failed[0].message


@pytest.mark.parametrize("choice", [{"z": 0}, {"snapshot": slice(80, 90)}, {"z": slice(0, 0.5)}])
def test_a_broken_snapshot_that_was_not_chosen_is_no_failure(release_root, planned, choice):
    write_snapshot(run_folder(release_root), DM, pieces=2)[0].unlink()
    write_snapshot(run_folder(release_root), DM, number=90, a=1.0)
    assert planned(release_root, **choice) == [f"{TNG} CV_0 snapshot 90"]


def test_an_unreadable_file_may_be_the_chosen_one(release_root, lake_root):
    (path,) = write_snapshot(run_folder(release_root), DM, prefix="snap", number=33, a=1.0)
    path.write_bytes(b"")
    assert str(path) in repr(report_of_failed(release_root, lake_root, z=0))


def test_a_chosen_snapshot_that_a_run_lacks_is_noted(release_root, lake_root):
    write_snapshot(run_folder(release_root), DM)
    report = cl.ingest(release_root, lake_root, snapshot=[SNAPSHOT, 90], dry_run=True)
    assert f"{TNG} CV_0 has no snapshot 90." in report.notes


def test_choosing_runs_brings_the_twins_of_their_own_volume(release_root, planned):
    runs = [
        "IllustrisTNG L25n256 1P_p3_1",
        "IllustrisTNG L50n512 1P_p3_1",
        "IllustrisTNG_DM L25n256 1P_p2_0",
        "IllustrisTNG_DM L50n512 1P_p1_0",
        "IllustrisTNG_DM L50n512 1P_p1_1",
        "SIMBA L25n256 CV_2",
        "SIMBA L25n256 CV_10",
        "SIMBA_DM L25n256 1P_p1_0",
    ]
    for suite, volume, run in map(str.split, runs):
        write_snapshot(run_folder(release_root, run, suite=suite, volume=volume), DM)
    labels = [f"{run} snapshot {SNAPSHOT}" for run in runs]
    assert planned(release_root, run="1P_p3_1") == labels[:4]
    assert planned(release_root, suite="SIMBA") == labels[5:]
    assert planned(release_root, run=slice("CV_1", "CV_9")) == labels[5:6]
    assert planned(release_root, set=slice("CV", "LH")) == labels[5:7]
    with pytest.raises(cl.SourceError, match=r"No set LH under .* Found: 1P, CV"):
        planned(release_root, set="LH")


def test_runs_that_are_not_chosen_are_not_looked_into(release_root, planned, monkeypatch):
    for run in ("CV_0", "CV_1", "CV_2", "LH_0"):
        write_snapshot(run_folder(release_root, run), DM)
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(Path(path).name) or scandir(path))
    for choice in ("CV_1", iter(["CV_1"]), slice("CV_1", "CV_1")):
        assert planned(release_root, run=choice) == [f"{TNG} CV_1 snapshot {SNAPSHOT}"]
    assert {name for name in listed if "_" in name} == {"CV_1"}


def test_linked_runs_share_their_columns_even_when_fields_are_added(release_root, lake_root):
    fiducial = run_folder(release_root, "1P_p1_0")
    write_snapshot(fiducial, DM)
    fiducial.with_name("1P_p2_0").symlink_to(fiducial.name)
    for fields in ("mass", None):
        assert len(cl.ingest(release_root, lake_root, fields=fields).done) == 2
    assert (
        len(list(lake_root.rglob("Coordinates"))) == len(list(lake_root.rglob("Velocities"))) == 1
    )
    for folder in data_folders(lake_root).values():
        assert_same_bits(read_stored_snapshot(folder), DM)


def test_links_that_form_a_loop_are_not_followed(release_root, planned):
    folder = run_folder(release_root)
    write_snapshot(folder, DM)
    write_snapshot(run_folder(release_root, "LH_0"), DM)
    for name, target in {"here": ".", "up": "..", "root": release_root, "knot": "knot"}.items():
        (folder / name).symlink_to(target)
    assert planned(folder.parent) == [f"{TNG} CV_0 snapshot {SNAPSHOT}"]


def test_a_link_from_outside_is_named_by_where_it_leads(release_root, tmp_path, planned):
    write_snapshot(run_folder(release_root), DM)
    (tmp_path / "shortcut").symlink_to(run_folder(release_root))
    assert planned(tmp_path / "shortcut") == [f"{TNG} CV_0 snapshot {SNAPSHOT}"]


@pytest.mark.parametrize("name", ["CV_1", "CV_0/snapdir_090", "CV_0/snapshot_090.hdf5", "../LH"])
@pytest.mark.parametrize("loops", [False, True])
def test_a_broken_link_fails_alone(release_root, lake_root, name, loops):
    write_snapshot(run_folder(release_root), DM)
    link = Path(os.path.normpath(run_folder(release_root).parent / name))
    link.symlink_to(link.name if loops else "nowhere")
    report = report_of_failed(release_root, lake_root)
    assert (len(report.planned), len(report.failed)) == (1, 1)
    assert str(link) in report.failed[0].message


def test_a_broken_run_that_was_not_chosen_is_no_failure(release_root, planned):
    write_snapshot(run_folder(release_root), DM)
    run_folder(release_root, "CV_1").symlink_to("nowhere")
    assert planned(release_root, run="CV_0") == [f"{TNG} CV_0 snapshot {SNAPSHOT}"]


def test_a_folder_outside_the_layout_needs_its_names(tmp_path, planned):
    folder = tmp_path / "output"
    write_snapshot(folder, DM, number=2)
    with pytest.raises(cl.UsageError, match="Name it with --set, --run"):
        planned(folder, suite="Mine")
    names = {"suite": "Mine", "set": "Test", "run": "first"}
    assert planned(folder, **names) == ["Mine L25n3 first snapshot 2"]
    assert planned(folder, **names, volume="small") == ["Mine small first snapshot 2"]
    with pytest.raises(cl.UsageError, match="cannot name"):
        planned(folder, **names | {"run": "../first"})
    write_snapshot(tmp_path / "another", DM)
    with pytest.raises(cl.UsageError, match="one at a time"):
        planned(tmp_path, **names)


def test_downloaded_runs_need_only_their_suite(tmp_path, planned):
    for run in ("CV_0", "LH_3"):
        write_snapshot(tmp_path / run, DM)
    labels = planned(tmp_path, suite="SIMBA", volume="L25n256")
    assert labels == [f"SIMBA L25n256 {run} snapshot {SNAPSHOT}" for run in ("CV_0", "LH_3")]


def test_a_stray_folder_beside_the_release_is_noted(release_root, lake_root):
    write_snapshot(run_folder(release_root), DM)
    write_snapshot(release_root / "Sims" / "tmp", DM)
    report = cl.ingest(release_root, lake_root, dry_run=True)
    assert len(report.planned) == 1
    assert "tmp is outside the release's layout" in report.notes[0]


def test_nothing_found_shows_what_was_looked_for(tmp_path, lake_root):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(cl.SourceError, match=r"Looked in .*snapdir_NNN/snapshot_NNN\.K\.hdf5"):
        cl.ingest(tmp_path, lake_root)
    assert not lake_root.exists()


ASTRID = {"Time": [0.5], "Redshift": [1.0], "BoxSize": [25e3], "HubbleParam": [H], "Omega0": [0.3]}
SIMBA = dict.fromkeys(["OmegaBaryon", "UnitLength_in_cm", "UnitMass_in_g"])
MPC = {"UnitLength_in_cm": 3.08568e24, "BoxSize": np.full(3, 25.0)}


@pytest.mark.parametrize(("header", "length"), [(ASTRID, 1e-3), (SIMBA, 1e-3), (MPC, 1)])
def test_other_codes_headers_give_the_same_box(release_root, lake_root, header, length):
    positions = (DM["PartType1"]["Coordinates"] * 1e-3 / length).astype("f4")
    data = {"PartType1": {"Coordinates": positions, "Masses": np.full(27, 0.5, "f4")}}
    folder = run_folder(release_root, suite="Astrid")
    write_snapshot(folder, data, header=header | {"MassTable": np.zeros(6)})
    cl.ingest(release_root, lake_root)
    box = cl.open_lake(lake_root).box()
    assert (box.a, box.h, box.size) == pytest.approx((0.5, H, 25))
    dm = box.particles("dm", ["Coordinates", "Masses"])
    np.testing.assert_allclose(dm.Coordinates, positions[dm.source_row] * length, rtol=1e-6)
    np.testing.assert_allclose(dm.Masses, 5e9, rtol=1e-6)
