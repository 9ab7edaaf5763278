"""Sources as users have them: unusual paths, leftovers of downloads, and other codes' headers."""

import gzip
import os
import unicodedata

import numpy as np
import pytest
from click.testing import CliRunner

import camels_lake as cl
from camels_lake.cli import main
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.handmade_snapshots import (
    BOX,
    H,
    random_particles,
    run_folder,
    write_parameter_table,
    write_snapshot,
)

DM = random_particles(dm=27)
ROW = {"CV_0": {"Omega0": 0.3, "sigma8": 0.8, "seed": 27}}
MASSES = random_halos()["Group"]["GroupMass"]


def ingest(source, lake, **options):
    return cl.ingest(source, lake, progress=False, **options)


def planned(source, lake):
    """Return the labels of the products that an ingestion would convert."""
    return [outcome.unit for outcome in ingest(source, lake, dry_run=True).planned]


def masses(lake, units="code"):
    """Return the lake's group masses."""
    return lake.catalog("halos", "GroupMass", units=units).GroupMass.values


# ---- Paths


@pytest.mark.parametrize(
    "name",
    ["Mes données #1 [a-z]* {x,y} 100%20?q=1&'", unicodedata.normalize("NFD", "é"), "~camels"],
)
def test_sources_lakes_and_jobs_may_have_any_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, lake = f"{name}/{name}", f"{name}/lake {name}"
    write_snapshot(run_folder(source), DM, pieces=2)
    write_catalog(product_folder(source, "FOF_Subfind"))
    write_parameter_table(source, ROW)
    job = tmp_path / name / "job.toml"
    job.write_text(f'source = "{name}"\nlake = "lake {name}"\nsettle_seconds = 0', "utf-8")
    for arguments in (["ingest", source, lake], ["verify", lake, "--source", source]):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert len(cl.run_job(f"{name}/job.toml", log=None).skipped) >= 2
    box = cl.open_lake(lake).sel(run="CV_0", snapshot=61)
    dm = box.particles("dm", "Coordinates", units="code").load()
    np.testing.assert_array_equal(dm.Coordinates, DM["PartType1"]["Coordinates"][dm.source_row])
    np.testing.assert_array_equal(masses(box), MASSES)
    assert box.index.sigma8 == 0.8
    assert os.listdir(tmp_path) == [name]  # noqa: PTH208


def test_two_dots_after_a_symlink_mean_the_parent_of_its_target(tmp_path, lake_root):
    write_snapshot(run_folder(tmp_path / "disk" / "release"), DM)
    write_snapshot(run_folder(tmp_path / "release", "CV_1"), DM)
    (tmp_path / "disk" / "jobs").mkdir()
    (tmp_path / "jobs").symlink_to("disk/jobs")
    [label] = planned(tmp_path / "jobs" / ".." / "release", lake_root)
    assert "CV_0" in label


def test_a_mirror_made_by_wget_is_found_from_where_it_was_started(tmp_path, lake_root):
    root = tmp_path / "users.flatironinstitute.org" / "~camels"
    write_snapshot(run_folder(root), DM, pieces=2)
    write_catalog(product_folder(root, "FOF_Subfind"), pieces=2)
    clean = planned(root, lake_root)
    for folder, _, names in list(os.walk(root)):
        extra_files = ["index.html", "index.html?C=N;O=D", "index.html.1", ".DS_Store", "Thumbs.db"]
        for name in extra_files + [f"._{name}" for name in names]:
            (root / folder / name).write_text("<html>")
    (tmp_path / "__MACOSX" / "output" / "snapdir_061").mkdir(parents=True)
    report = ingest(
        tmp_path, lake_root, dry_run=True, parameters=write_parameter_table(tmp_path / "t", ROW)
    )
    assert [outcome.unit for outcome in report.planned] == clean and len(clean) >= 2
    assert not report.notes


# ---- Downloads


@pytest.mark.parametrize("pieces", [1, 2])
@pytest.mark.parametrize(
    ("form", "advice"),
    [
        ("{}.hdf5.part", "not finished"),
        ("{}.hdf5.crdownload", "not finished"),
        ("{}.hdf5.1f2e3d4c.partial", "not finished"),
        ("{}.hdf5.1", "rename it to snapshot_061"),
        ("{} (1).hdf5", "rename it to snapshot_061"),
        ("{}.HDF5", "rename it to snapshot_061"),
        ("{}.hdf5.gz", "unpacked"),
    ],
)
def test_a_file_with_a_download_suffix_is_reported_with_advice(
    release_root, lake_root, form, advice, pieces
):
    for path in write_snapshot(run_folder(release_root), DM, pieces=pieces):
        path.rename(path.with_name(form.format(path.stem)))
    with pytest.raises(cl.SourceError, match=rf"Nothing to ingest.*was left out: .*{advice}"):
        ingest(release_root, lake_root)
    write_snapshot(run_folder(release_root, "CV_1"), DM)
    assert advice in repr(ingest(release_root, lake_root, dry_run=True))


@pytest.mark.parametrize("form", ["{}.hdf5.1", "{} (1).hdf5", "{}(2).hdf5"])
def test_a_second_download_that_differs_is_not_ignored(release_root, lake_root, form):
    (path,) = write_catalog(product_folder(release_root, "FOF_Subfind"))
    ingest(release_root, lake_root)
    first, second = path.read_bytes(), path.with_name(form.format(path.stem))
    for copy in (first, first[:999], b""):
        second.write_bytes(copy)
        assert ingest(release_root, lake_root).skipped
    corrected = random_halos()
    corrected["Group"]["GroupMass"] *= 2
    write_catalog(path.parent, corrected)[0].rename(second)
    path.write_bytes(first)
    with pytest.raises(cl.IngestError, match="looks like a second download"):
        ingest(release_root, lake_root)
    second.rename(path)
    ingest(release_root, lake_root)
    np.testing.assert_array_equal(masses(cl.open_lake(lake_root)), 2 * MASSES)


def test_text_cut_at_a_line_end_is_detected_from_its_second_download(release_root, lake_root):
    write_snapshot(run_folder(release_root), DM)
    log, table = run_folder(release_root) / "sfr.txt", write_parameter_table(release_root, ROW)
    log.write_text("0.1 0 2 0 0 0\n")
    for path in (log, table):
        path.with_suffix(".txt.1").write_text(path.read_text() * 2)
        with pytest.raises(cl.IngestError, match=rf"differs from {path.name}\.1"):
            ingest(release_root, lake_root, dry_run=True)


def test_a_file_that_aria2_is_still_filling_is_arriving(release_root, lake_root):
    piece = write_snapshot(run_folder(release_root), DM, pieces=2)[1]
    piece.with_suffix(".hdf5.aria2").touch()
    with pytest.raises(cl.IngestError, match=r"not whole while .*aria2 .*still be arriving"):
        ingest(release_root, lake_root)


@pytest.mark.parametrize("content", [b"", b"<!DOCTYPE html>\n<title>404 Not Found</title>\n"])
def test_an_empty_file_or_an_error_page_fails_under_any_name(release_root, lake_root, content):
    names = {
        "Sims": ["snapshot_090.hdf5", "extra_files/sfr.txt"],
        "FOF_Subfind": ["groups_090.hdf5"],
        "Rockstar": ["hlists/hlist_1.00000.list.gz", "out_3.list", "halos_4.0.bin"],
        "SubLink": ["tree.hdf5"],
        "Pk": ["Pk_m_z=0.00.txt"],
    }
    names["Rockstar"].append("trees/tree_0_0_0.dat")
    paths = [product_folder(release_root, tree) / name for tree in names for name in names[tree]]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    with pytest.raises(cl.IngestError) as caught:
        ingest(release_root, lake_root)
    messages = [outcome.message for outcome in caught.value.report.failed]
    for path in paths:
        assert any(str(path) in message and "ownload" in message for message in messages), path


# ---- Labels


@pytest.mark.parametrize(
    ("suite", "name"),
    [
        ("SIMBA", "Sims/SIMBA/CosmoAstroSeed_SIMBA.txt"),
        ("SIMBA", "Parameters/SIMBA/CosmoAstroSeed_SIMBA_CV.txt"),
        ("Swift-EAGLE", "Parameters/Swift-EAGLE/CosmoAstroSeed_SwiftEAGLE_L25n256_CV.txt"),
    ],
)
def test_a_table_is_found_under_the_releases_other_names(release_root, lake_root, suite, name):
    for volume in ("L25n256", "L50n512"):
        write_catalog(product_folder(release_root, "FOF_Subfind", suite=suite, volume=volume))
    (release_root / name).parent.mkdir(parents=True)
    write_parameter_table(release_root, ROW).rename(release_root / name)
    ingest(release_root, lake_root)
    assert cl.open_lake(lake_root, volume="L25n256").index.sigma8.item() == 0.8
    assert np.isnan(cl.open_lake(lake_root, volume="L50n512").index.sigma8.item())


@pytest.mark.parametrize(
    ("name", "sigma8"),
    [
        ("CosmoAstroSeed_SIMBA.txt", np.nan),
        ("CosmoAstroSeed_SIMBA_L25n256_CV (1).csv", np.nan),
        ("CosmoAstroSeed_IllustrisTNG_L50n512_CV.txt.gz", np.nan),
        ("CosmoAstroSeed_IllustrisTNG_L25n256_CV.txt.gz", 0.8),
        ("CosmoAstroSeed_mine.txt", 0.8),
    ],
)
def test_a_renamed_table_still_labels_only_its_own_runs(tmp_path, lake_root, name, sigma8):
    write_snapshot(run_folder(tmp_path / "release"), DM)
    text = write_parameter_table(tmp_path / "elsewhere", ROW).read_bytes()
    (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith("gz") else text)
    ingest(tmp_path / "release", lake_root, parameters=tmp_path / name)
    np.testing.assert_equal(cl.open_lake(lake_root).index.sigma8.item(), sigma8)


def test_a_downloaded_table_that_stops_within_its_last_seed_is_refused(release_root, lake_root):
    write_snapshot(run_folder(release_root), DM)
    table = write_parameter_table(release_root, {"CV_1": ROW["CV_0"]} | ROW)
    table.write_text(table.read_text()[:-1])
    assert planned(release_root, lake_root)
    table.write_text(table.read_text()[:-1])
    with pytest.raises(cl.IngestError, match="last number, 2, which may be incomplete"):
        ingest(release_root, lake_root)


@pytest.mark.parametrize("order", [1, -1])
def test_a_twins_catalog_takes_h_from_its_hydro_run(release_root, lake_root, order):
    write_snapshot(run_folder(release_root), DM, header={"HubbleParam": 0.5})
    write_catalog(product_folder(release_root, "FOF_Subfind", suite="IllustrisTNG_DM"))
    for tree in ["Sims", "FOF_Subfind"][::order]:
        ingest(release_root / tree, lake_root)
    for twin in (cl.open_lake(lake_root).nbody, cl.open_lake(lake_root, suite="IllustrisTNG_DM")):
        np.testing.assert_allclose(masses(twin, "physical"), MASSES * 1e10 / 0.5, rtol=1e-6)


def test_a_named_table_stays_in_force_until_another_is_named(release_root, lake_root, tmp_path):
    def sigma8(**options):
        ingest(release_root, lake_root, **options)
        return cl.open_lake(lake_root).index.sigma8.item()

    write_snapshot(run_folder(release_root), DM)
    released, mine = write_parameter_table(release_root, ROW), tmp_path / "mine.txt"
    mine.write_text(released.read_text().replace("0.8", "0.85"))
    assert [sigma8(), sigma8(parameters=mine), sigma8()] == [0.8, 0.85, 0.85]
    write_snapshot(run_folder(release_root), DM, number=90, a=1.0)
    assert [sigma8(), sigma8(), sigma8(parameters=released)] == [0.85, 0.85, 0.8]
    write_parameter_table(release_root, {"CV_0": ROW["CV_0"] | {"sigma8": 0.9}})
    assert sigma8() == 0.9


def test_stored_parameters_must_agree_with_later_snapshots(release_root, lake_root):
    write_catalog(product_folder(release_root, "FOF_Subfind"))
    ingest(
        release_root, lake_root, parameters=write_parameter_table(lake_root.with_name("mine"), ROW)
    )
    write_snapshot(run_folder(release_root), DM, header={"Omega0": 0.2})
    with pytest.raises(cl.IngestError, match=r"earlier ingestion gives CV_0 Omega0 = 0\.3"):
        ingest(release_root, lake_root)


@pytest.mark.parametrize("first", ["Sims", "FOF_Subfind", None])
def test_files_of_two_volumes_never_make_one_run(release_root, lake_root, first):
    write_snapshot(run_folder(release_root), DM)
    write_catalog(product_folder(release_root, "FOF_Subfind"), header={"BoxSize": 2 * BOX})
    if first:
        ingest(release_root / first, lake_root)
    with pytest.raises(cl.IngestError, match=r"a box of (25|50) Mpc/h, but the \w+ files of CV_0"):
        ingest(release_root, lake_root)
    index = cl.open_lake(lake_root).index
    assert index.box_size.item() == (50 if first == "FOF_Subfind" else 25)
    assert index.present.item() != ("has_subfind" in index)


# ---- Other codes' headers

NO_UNITS = dict.fromkeys(["UnitLength_in_cm", "UnitMass_in_g", "UnitVelocity_in_cm_per_s"])


def test_a_current_gizmo_header_gives_its_cosmology_and_units(release_root, lake_root):
    header = NO_UNITS | {"Omega0": None, "OmegaBaryon": None, "BoxSize": 25.0}
    header |= {"Omega_Matter": 0.3, "Omega_Baryon": 0.04, "UnitVelocity_In_CGS": 1e5}
    header |= {"UnitLength_In_CGS": 3.085678e24 / H, "UnitMass_In_CGS": 1.989e33 / H}
    data = random_particles(dm=27, box=25.0)
    write_snapshot(
        run_folder(release_root), data, header=header | {"MassTable": [0, 6e7] + [0] * 4}
    )
    ingest(release_root, lake_root)
    box = cl.open_lake(lake_root).box()
    assert (box.size, box.parameters["Omega0"], box.parameters["OmegaBaryon"]) == (25, 0.3, 0.04)
    np.testing.assert_allclose(box.particles("dm", "Masses").Masses, 6e7)


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (NO_UNITS | {"BoxSize": 1000.0}, "BoxSize of 1000 has no unit"),
        ({"Hubble": 0.07, "HubbleParam": 1.0, "BoxSize": BOX}, "HubbleParam is not h"),
        (
            {"NumFilesPerSnapshot": 2**31 - 1, "NumPart_Total": [0, 99, 0, 0, 0, 0]},
            "limit is 65,536",
        ),
    ],
)
def test_a_header_that_would_be_misread_is_refused(release_root, lake_root, header, cause):
    write_snapshot(run_folder(release_root), DM, header=header)
    with pytest.raises(cl.IngestError, match=cause):
        ingest(release_root, lake_root)


def test_gadget4s_catalog_links_subhalos_to_their_hosts(release_root, lake_root):
    data = random_halos()
    hosts = data["Subhalo"]["SubhaloGroupNr"] = data["Subhalo"].pop("SubhaloGrNr").astype("i8")
    write_catalog(product_folder(release_root, "FOF_Subfind"), data, prefix="fof_subhalo_tab")
    ingest(release_root, lake_root)
    subhalos = cl.open_lake(lake_root).catalog(
        "subhalos", ["GroupMass", "is_central"], units="code"
    )
    np.testing.assert_array_equal(subhalos.GroupMass, MASSES[hosts])
    np.testing.assert_array_equal(subhalos.is_central, np.diff(hosts, prepend=-1) > 0)
