"""The oddities of the release's folders and of users' own files, on disk and over HTTP alike."""

import shutil

import numpy as np
import pytest

import camels_lake as cl
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.handmade_snapshots import BOX, A, random_particles, run_folder, write_snapshot
from tests.helpers.handmade_trees import random_forest, write_consistent_trees, write_sublink
from tests.helpers.web_server import serve_folder, use_fake_clock

OWN = {"suite": "Mine", "set": "Test", "run": "Test_0"}
OUT_LIST = (
    f"#ID DescID Mvir Vmax Vrms Rvir Rs Np X Y Z VX VY VZ\n#a = {A}\n"
    "#Om = 0.3; Ol = 0.7; h = 0.7\n#Box size: 25.000000 Mpc/h\n"
    "0 -1 1e12 200 190 200 20 900 5 5 5 0 0 0\n"
)


@pytest.fixture(params=["disk", pytest.param("http", marks=pytest.mark.server)])
def ingest(request, release_root, lake_root, monkeypatch):
    """Yield a function that ingests a path below the source's root, and returns the report."""
    release_root.mkdir()
    use_fake_clock(monkeypatch)
    with serve_folder(release_root) as server:
        root = server.url if request.param == "http" else f"{release_root}/"
        yield lambda below="", **options: cl.ingest(root + below, lake_root, **options)


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_maps_are_found_from_the_root_and_unread_folders_are_named(ingest, release_root, lake_root):
    write_snapshot(run_folder(release_root))
    maps = np.random.default_rng(0).uniform(1, 2, (27 * 15, 8, 8)).astype("f4")
    (folder := release_root / "CMD/2D_maps/data/IllustrisTNG").mkdir(parents=True)
    np.save(folder / "Maps_Mgas_IllustrisTNG_CV_z=0.00.npy", maps)
    for name in ("X-rays", "AHF", "my-notes"):
        (release_root / name).mkdir()
    report = ingest(volume="L25n256", run=["CV_0", "CV_2"])
    assert [note for note in report.notes if "not read" in note] == [
        "These folders of the release are not read: AHF, X-rays."
    ]
    found = cl.open_lake(lake_root).sel(run="CV_2", z=0).maps("Mgas", published=True).Mgas
    np.testing.assert_array_equal(found.values.ravel(), maps[30:45].ravel())


@pytest.mark.parametrize("prefix", ["groups", "fof_subhalo_tab"])
@pytest.mark.parametrize("fault", ["outdated", "broken link", "truncated"])
def test_a_catalog_in_its_own_tree_hides_a_bad_copy(ingest, release_root, lake_root, fault, prefix):
    good = random_halos(12)
    write_catalog(product_folder(release_root, "FOF_Subfind"), good)
    [copy] = write_catalog(run_folder(release_root), random_halos(7), prefix=prefix)
    if fault == "broken link":
        copy.unlink()
        copy.symlink_to("nowhere")
    elif fault == "truncated":
        copy.write_bytes(copy.read_bytes()[:900])
    ingest()
    found = cl.open_lake(lake_root).catalog("halos", "GroupMass", units="code").GroupMass
    np.testing.assert_array_equal(found, good["Group"]["GroupMass"])


def test_a_copy_does_not_stand_in_for_a_damaged_catalog(ingest, release_root):
    [own] = write_catalog(product_folder(release_root, "FOF_Subfind"))
    own.write_bytes(own.read_bytes()[:900])
    write_catalog(run_folder(release_root), random_halos(7))
    with pytest.raises(cl.IngestError, match="truncated") as caught:
        ingest()
    assert not caught.value.report.done


@pytest.mark.parametrize("below", ["", "Sims/IllustrisTNG/L25n256/"])
def test_a_volume_that_links_to_its_parent_is_searched_once(ingest, release_root, below):
    suite = release_root / "Sims/IllustrisTNG"
    write_snapshot(suite / "CV/CV_0")
    write_snapshot(suite / "L50n512/CV/CV_1", header={"BoxSize": BOX})
    (suite / "L25n256").symlink_to(".")
    expected = ["IllustrisTNG L25n256 CV_0 snapshot 61", "IllustrisTNG L50n512 CV_1 snapshot 61"]
    report = ingest(below)
    assert sorted(outcome.unit for outcome in report.outcomes) == expected[: 1 if below else 2]
    assert not [note for note in report.notes if "left out" in note]


@pytest.mark.parametrize("below", ["", "Rockstar/CAMELS-SAM/", "Rockstar/CAMELS-SAM/LH_3/"])
def test_the_lists_and_trees_of_camels_sam(ingest, release_root, lake_root, tmp_path, below):
    run = release_root / "Rockstar/CAMELS-SAM/LH_3"
    write_text(run / "Rockstar/out_99.list", OUT_LIST.replace(f"a = {A}", "a = 1.0"))
    shutil.move(write_consistent_trees(tmp_path, random_forest(0)), run / "ConsistentTrees")
    report = ingest(below)
    assert sorted(outcome.unit for outcome in report.done) == [
        "CAMELS-SAM L100n640 LH_3 consistent_trees",
        "CAMELS-SAM L100n640 LH_3 rockstar 99",
    ]
    assert cl.open_lake(lake_root).sel(z=0).catalog("rockstar", "Mvir").Mvir.values == [1e12]


def test_a_named_file_is_recognised_by_its_contents(ingest, release_root, lake_root, tmp_path):
    write_snapshot(tmp_path, random_particles(dm=64))[0].rename(release_root / "m25_151.h5")
    write_text(release_root / "my halos.txt", OUT_LIST)
    assert ingest("m25_151.h5", **OWN).done[0].unit == "Mine L25n4 Test_0 snapshot 151"
    assert ingest("my halos.txt", **OWN).done[0].unit == "Mine L25n4 Test_0 rockstar 151"
    assert cl.open_lake(lake_root).box().count("dm") == 64
    write_catalog(tmp_path)[0].rename(release_root / "halos.hdf5")
    write_sublink(tmp_path, random_forest(0)).rename(release_root / "links.hdf5")
    trees = write_consistent_trees(tmp_path, random_forest(0))
    (trees / "tree_0_0_0.dat").rename(release_root / "forest.dat")
    write_text(release_root / "log.txt", "0.5 0 3 0 0 0\n0.6 0 4 0 0 0\n")
    named = {"halos.hdf5": "subfind", "links.hdf5": "sublink", "forest.dat": "consistent_trees"}
    for number, (name, product) in enumerate(named.items(), 1):
        report = ingest(name, **OWN | {"run": f"Test_{number}", "volume": "L25n4"})
        assert [outcome.product for outcome in report.done] == [product]
    with pytest.raises(cl.SourceError, match=r"is not a snapshot.* --products sfr"):
        ingest("log.txt", **OWN)
    assert ingest("log.txt", **OWN, volume="L25n4", products="sfr").done[0].product == "sfr"


def test_a_named_piece_brings_its_siblings(release_root, lake_root):
    for piece, path in enumerate(write_snapshot(release_root, random_particles(dm=64), pieces=3)):
        path.rename(release_root / f"mine.{piece}.hdf5")
    cl.ingest(release_root / "mine.1.hdf5", lake_root, **OWN)
    assert cl.open_lake(lake_root).box().count("dm") == 64


@pytest.mark.parametrize("order", [1, -1])
def test_one_run_joins_from_two_folders(ingest, release_root, lake_root, order):
    write_snapshot(release_root / "output", random_particles(dm=64), number=3)
    write_text(release_root / "halos/out_3.list", OUT_LIST)
    for folder in ("output/", "halos/")[::order]:
        ingest(folder, **OWN)
    box = cl.open_lake(lake_root).box()
    assert box.has("snapshot") and box.has("rockstar")


def test_the_user_can_state_a_missing_unit_of_length(ingest, release_root, lake_root):
    data = random_particles(dm=64, box=25.0)
    write_snapshot(release_root, data, header={"UnitLength_in_cm": None, "BoxSize": 25.0})
    with pytest.raises(cl.SourceError, match="--length-unit Mpc/h"):
        ingest(**OWN)
    ingest(**OWN, length_unit="Mpc/h")
    box = cl.open_lake(lake_root).box()
    assert box.size == 25
    found = box.particles("dm", "Coordinates").sortby("source_row").Coordinates
    np.testing.assert_allclose(found, data["PartType1"]["Coordinates"], rtol=1e-12)
    assert not cl.verify(lake_root, release_root, **OWN, length_unit="Mpc/h").failed


def test_a_stated_unit_does_not_overrule_the_header(release_root, lake_root):
    write_snapshot(run_folder(release_root))
    agreeing = cl.ingest(release_root, lake_root, length_unit="kpc/h", dry_run=True)
    assert "--length-unit" not in str(agreeing)
    report = cl.ingest(release_root, lake_root, length_unit="Mpc/h")
    assert "1 kpc/h, which is used instead of --length-unit Mpc/h" in str(report)
    assert cl.open_lake(lake_root).box().size == 25


def test_maps_in_fortran_order_read_like_any_others(ingest, release_root, lake_root):
    maps = np.random.default_rng(0).uniform(1, 2, (27 * 15, 8, 8)).astype(">f4", order="F")
    np.save(release_root / "Maps_T_SIMBA_CV_z=0.00.npy", maps)
    ingest(volume="L25n256", run="CV_1")
    found = cl.open_lake(lake_root).maps("T", published=True)["T"]
    np.testing.assert_array_equal(found.values.ravel(), maps[15:30].ravel())


def test_a_real_volume_that_holds_a_link_to_itself_is_searched(ingest, release_root):
    write_snapshot(run_folder(release_root), random_particles(dm=8))
    (release_root / "Sims/IllustrisTNG/L25n256/L25n256").symlink_to(".")
    assert [o.unit for o in ingest().outcomes] == ["IllustrisTNG L25n256 CV_0 snapshot 61"]


@pytest.mark.parametrize("parent", ["Photometry", "CMD", "2D_maps", "FOF_Subfind"])
def test_a_folder_above_the_source_may_be_named_like_a_tree(ingest, release_root, parent):
    root = release_root / parent / "CAMELS"
    write_snapshot(root / "output", random_particles(dm=8))
    assert len(ingest(f"{parent}/CAMELS/output/", **OWN).done) == 1
    shutil.rmtree(root / "output")
    write_snapshot(run_folder(root), random_particles(dm=8), number=90, a=1.0)
    write_catalog(product_folder(root, "FOF_Subfind"), random_halos(12))
    write_catalog(run_folder(root), random_halos(7))
    assert [o.product for o in ingest(f"{parent}/CAMELS/").done] == ["snapshot", "subfind"]


def test_a_corrupt_copy_under_its_old_number_is_ignored(ingest, release_root):
    write_catalog(product_folder(release_root, "FOF_Subfind"), number=90, a=1.0)
    write_text(run_folder(release_root) / "fof_subhalo_tab_033.hdf5", "<html>")
    assert [outcome.action for outcome in ingest().outcomes] == ["ingested"]


@pytest.mark.parametrize(("prefix", "number"), [("groups", 90), ("fof_subhalo_tab", 33)])
def test_a_source_in_sims_takes_the_corrected_catalog(release_root, lake_root, prefix, number):
    own, good = release_root / "FOF_Subfind/IllustrisTNG/CV/CV_0", random_halos(12)
    write_catalog(own, good, number=90, a=1.0)
    write_catalog(own)  # Sims has no copy of this one.
    [copy] = write_catalog(run_folder(release_root), prefix=prefix, number=number, a=1.0)
    sources = release_root / "Sims", copy.parent, copy
    reports = [cl.ingest(source, lake_root) for source in sources]
    assert [o.action for r in reports for o in r.outcomes] == ["ingested", *["unchanged"] * 2]
    found = cl.open_lake(lake_root).catalog("halos", "GroupMass", units="code").GroupMass
    np.testing.assert_array_equal(found, good["Group"]["GroupMass"])
