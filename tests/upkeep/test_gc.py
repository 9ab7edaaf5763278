"""gc removes what nobody can need, and nothing else, even beside readers and writers."""

import shutil
import tarfile
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

import camels_lake as cl
from camels_lake.cli import main
from camels_lake.ingestion import membership, publish
from camels_lake.ingestion.conversion import convert
from camels_lake.store.log import CommitLog
from camels_lake.store.storage import Folder
from tests.formats import every_statistic
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.source_and_lake import SourceAndLake, gas_mass, image, once_before


@pytest.fixture
def site(tmp_path):
    """Return a source with one run, whose positions and masses are in the lake."""
    new_site = SourceAndLake(tmp_path)
    new_site.write()
    new_site.ingest(fields="mass")
    return new_site


def days_later(days):
    """Return a context in which gc's clock is `days` days ahead."""
    return mock.patch("camels_lake.upkeep.gc.time", time=lambda: time.time() + days * 86400)


def abandon(site):
    """Copy the lake's one data folder under an uncommitted name, and return the copy's path."""
    [committed] = site.data_folders()
    return shutil.copytree(committed, committed.with_name("snapshot_061-0123456789ab"))


def test_an_abandoned_data_folder_is_removed_after_the_grace(site):
    folder = abandon(site)
    site.age(days=6)
    assert cl.gc(site.lake).files == 0
    planned = cl.gc(site.lake, grace="5d", dry_run=True)
    assert planned.bytes == sum(
        path.stat().st_size for path in site.files(f"**/{folder.name}/**/*")
    )
    assert cl.gc(site.lake, grace=timedelta(days=5)).bytes == planned.bytes > 0
    assert not folder.exists()
    assert len(site.verify().done) == 1


def test_the_grace_of_replaced_data_starts_when_it_is_replaced(site):
    site.age(days=100)
    reader, old = site.open(), site.mass()
    lazy, new = reader.particles("gas", "Masses"), site.write(seed=1)
    site.ingest()
    with days_later(6):
        assert cl.gc(site.lake).files == 0
    assert gas_mass(reader.box()) == old
    with days_later(8):
        cl.gc(site.lake)
    assert (len(site.data_folders()), site.mass()) == (1, new)
    for read in (lambda: gas_mass(reader.box()), lazy.compute):
        with pytest.raises(cl.OutdatedError, match=r"CV_0 snapshot 61 was replaced.*Reopen"):
            read()


def test_a_reader_of_a_replaced_catalog_is_told_to_reopen(site):
    folder = product_folder(site.source, "FOF_Subfind")
    write_catalog(folder)
    site.ingest()
    lazy = site.open().catalog("halos", "GroupPos")
    write_catalog(folder, random_halos(seed=1))
    site.ingest()
    cl.gc(site.lake, grace=0)
    with pytest.raises(cl.OutdatedError, match="Reopen"):
        lazy.compute()


def test_columns_stay_while_a_later_manifest_or_a_linked_run_names_them(tmp_path):
    site = SourceAndLake(tmp_path)
    mass = site.write()
    site.link("CV_1")
    site.ingest(fields="mass")
    site.ingest(run="CV_1")
    shards = site.shards()
    site.write(seed=1)
    site.ingest(run="CV_0")
    cl.gc(site.lake, grace=0)
    assert shards < site.shards()
    assert site.mass("CV_1") == mass
    assert len(cl.verify(site.lake).done) == 2
    site.ingest()
    cl.gc(site.lake, grace=0)
    assert (len(site.data_folders()), shards & site.shards()) == (2, set())


def test_what_is_not_the_lakes_own_is_never_touched(site):
    folder = abandon(site)
    names = "notes.txt", ".lake.json.swp", "scratch/mine.hdf5", "cache/plot.png", "log/README"
    backup = folder.with_name("snapshot_061-backup")
    mine = [*(site.lake / name for name in names), folder / "PartType0/todo", backup / "zarr.json"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    site.age(days=30)
    assert "PartType0/todo" in cl.gc(site.lake).notes[0]
    assert [path.read_text() for path in mine] == ["mine"] * len(mine)
    assert site.files(f"**/{folder.name}/**/*") == {folder / "PartType0/todo"}


def test_temporary_and_scratch_files_are_removed_once_they_are_old(site):
    names = ".checkpoint.msgpack.0123456789ab", "log/000000/.000000001.json.0123456789ab"
    leftovers = {site.lake / name for name in (*names, "scratch/tmpa1b2_c3d")}
    (site.lake / "scratch").mkdir(exist_ok=True)
    for path in leftovers:
        path.touch()
    assert cl.gc(site.lake, grace=0).files == 0
    before = site.files()
    site.age(days=1)
    cl.gc(site.lake, grace=0)
    assert before - site.files() == leftovers


def test_a_download_is_dated_by_its_lock(site):
    folder = site.lake / "scratch/download-node7-0123456789ab"
    folder.mkdir(parents=True)
    (folder / "snapshot_061.hdf5").touch()
    site.age(days=900)
    Path(f"{folder}.lock").touch()
    assert cl.gc(site.lake, grace=0).files == 0
    site.age(days=2)
    cl.gc(site.lake, grace=0)
    assert not list(folder.parent.iterdir())


def test_only_stale_results_are_removed(site, tmp_path):
    other = SourceAndLake(tmp_path / "other")
    for each in (site, other):
        each.write("CV_1")
        each.ingest()
    site.open("CV_1").apply(image, version=1).compute()
    other.open("CV_1", cache=site.lake).apply(image, version=1).compute()
    current = site.files("cache/**/*")
    site.open().apply(image, version=1).compute()
    site.write(seed=1)
    site.ingest()
    site.age(days=30)
    assert site.files("cache/**/*") > current
    cl.gc(site.lake)
    assert site.files("cache/**/*") == current


@pytest.mark.parametrize("harm", ["changed", "first lost", "last lost", "all lost", "manifest"])
def test_nothing_is_removed_from_a_lake_that_cannot_say_what_it_uses(site, harm):
    site.ingest()
    first, last = sorted(site.files("log/*/*"))
    if harm == "changed":
        last.write_bytes(last.read_bytes().replace(b"CV_0", b"CV_1"))
    elif harm == "manifest":
        for path in site.files("data/**/manifest.json"):
            path.write_text("{")
    elif harm == "all lost":  # as in a copy that stopped early
        for path in (first, last, *site.files("checkpoint.*"), *site.files("last-commit.*")):
            path.unlink()
        site.age(days=30)
    else:
        (first if harm == "first lost" else last).unlink()
    before = site.files()
    with pytest.raises(cl.DamagedLakeError, match=r"(nothing|no data) was removed"):
        cl.gc(site.lake, grace=0)
    assert site.files() == before


@pytest.mark.parametrize(
    ("owner", "step"),
    [
        (convert, "_write_zarr_groups"),
        (convert, "_summarise_snapshot"),
        (CommitLog, "commit"),
        (publish, "write_alias"),
    ],
)
def test_a_writer_whose_data_folder_is_condemned_starts_again(tmp_path, owner, step):
    site = SourceAndLake(tmp_path)
    mass = site.write()
    site.link("CV_1")

    def interfere():
        if step == "write_alias":  # the original is published, and goes before its alias is
            cl.drop_particles(site.lake, force=True)
        else:
            assert cl.gc(site.lake, grace=0).files

    with once_before(owner, step, interfere):
        assert site.ingest() == ["ingested"] * 2
    assert (site.mass("CV_1"), len(site.verify().done)) == (mass, 2)
    assert cl.gc(site.lake, grace=0).files == 0


@pytest.mark.parametrize("step", ["summarise_tables", "commit_data_folder"])
def test_a_writer_of_halo_membership_whose_folder_is_condemned_starts_again(tmp_path, step):
    site = SourceAndLake(tmp_path)
    cl.synthetic.write_archive(
        site.source, particles=8, products=["snapshot", "subfind"], twins=False
    )
    with once_before(membership, step, lambda: cl.gc(site.lake, grace=0)):
        assert site.ingest() == ["ingested"] * 3
    assert len(site.verify().done) == 3


def test_a_product_can_be_committed_again_though_a_folder_with_its_id_was_condemned(site):
    log = CommitLog.open(Folder(site.lake))
    [run], [folder] = log.runs.values(), site.data_folders()
    stored = log.stored_products(run.key)[61]
    assert log.condemn([f"data/A/L1/CV_1/{folder.name}"], log.entries)
    assert log.commit(run, stored, stored.version)
    assert not log.commit(run, stored, None, "subfind")


def test_a_data_folder_that_is_committed_while_gc_runs_is_spared(site):
    mass, commits = site.write("CV_1"), []
    with mock.patch.object(CommitLog, "commit", lambda *args: commits.append(args) or True):
        site.ingest(run="CV_1")
    with once_before(CommitLog, "condemn", lambda: CommitLog.commit(*commits[0])):
        assert cl.gc(site.lake, grace=0).files == 0
    assert site.mass("CV_1") == mass


@pytest.mark.parametrize("step", ["_write_tables", "_summarise_snapshot"])
def test_a_writer_that_adds_fields_to_a_snapshot_being_dropped_starts_again(site, step):
    mass = site.mass()
    with once_before(convert, step, lambda: cl.drop_particles(site.lake, force=True)):
        assert site.ingest() == ["restored"]
    assert (site.mass(), len(site.verify().done)) == (mass, 1)


@pytest.mark.parametrize("grace", [7, "7", "-1d", "soon", timedelta(-1), None, False])
def test_a_grace_period_needs_a_unit_of_time(site, grace):
    with pytest.raises(cl.UsageError, match="7d"):
        cl.gc(site.lake, grace=grace)


def test_the_gc_command(site):
    folder = abandon(site)
    for arguments, said, stays in [
        ([], "Freed 0 B", True),
        (["--grace", "0", "--dry-run"], "Would free", True),
        (["--grace", "0"], "Freed", False),
    ]:
        assert CliRunner().invoke(main, ["gc", str(site.lake), *arguments]).output.startswith(said)
        assert folder.exists() == stays


def test_the_cache_of_a_format_1_lake_is_listed_once_and_abandoned_results_still_go(tmp_path):
    with tarfile.open(every_statistic.ARCHIVE) as file:
        file.extractall(tmp_path, filter="data")
    lake = tmp_path / "lake"
    cl.migrate(lake)
    kept = next(lake.glob("results/*/*/*/results_*"))
    abandoned = shutil.copytree(kept, kept.with_name(f"{kept.name[:-12]}0123456789ab"))
    with mock.patch.object(Folder, "entries", autospec=True, side_effect=Folder.entries) as entries:
        cl.gc(lake, grace=0)
    assert [call.args[1] for call in entries.call_args_list].count("results") == 1
    assert kept.exists()
    assert not abandoned.exists()


def test_gc_removes_old_claims_and_keeps_what_is_remembered_of_a_source(tmp_path):
    site = SourceAndLake(tmp_path)
    site.write()
    site.ingest()
    remembered, suffix = "source/abc/runs.msgpack", "0123456789ab"
    litter = ["leases/claims/task/x", "leases/used/y", f"source/abc/.runs.msgpack.{suffix}"]
    for key in (remembered, *litter):
        (site.lake / key).parent.mkdir(parents=True, exist_ok=True)
        (site.lake / key).touch()
    assert cl.gc(site.lake, grace=0).files == 0
    site.age(1)
    freed = cl.gc(site.lake, grace=0)
    assert (freed.files, freed.notes) == (len(litter), [])
    assert (site.lake / remembered).exists() and not site.verify().notes
