"""No data is lost to full disks, lost replies, overlapping jobs or damage."""

import errno
import itertools
import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

import camels_lake as cl
from camels_lake.ingestion import publish
from camels_lake.sources import reorder
from camels_lake.store import log as log_module
from camels_lake.store.log import CommitLog
from camels_lake.store.storage import Folder
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.source_and_lake import SourceAndLake, gas_mass, once_before

FULL = os.strerror(errno.ENOSPC)


@pytest.fixture
def site(tmp_path):
    """Return a source with one run, and a lake that does not exist yet."""
    new_site = SourceAndLake(tmp_path)
    new_site.write()
    return new_site


@contextmanager
def disk_full_for(part):
    """Act as if the disk were full for files whose paths contain `part`: they are left empty."""
    opened = Path.open

    def open_or_fail(path, mode="r", *args, **options):
        file = opened(path, mode, *args, **options)
        if "w" in mode and part in str(path):
            file.close()
            raise OSError(errno.ENOSPC, FULL)
        return file

    with mock.patch.object(Path, "open", open_or_fail):
        yield


@pytest.mark.parametrize("part", ["/c.0", "zarr.json", "/manifest", "/log/"])
def test_a_full_disk_fails_the_products_and_leaves_nothing(site, part):
    site.ingest()
    before, old, new = site.files(), site.mass(), site.write(seed=1)
    write_catalog(product_folder(site.source, "FOF_Subfind"))
    with disk_full_for(part), pytest.raises(cl.IngestError, match=FULL) as caught:
        site.ingest()
    assert len(caught.value.report.failed) == 2
    assert (site.files(), site.mass()) == (before, old)
    assert (site.ingest(), site.mass()) == (["replaced", "ingested"], new)


def test_a_full_disk_at_a_linked_runs_manifest_fails_only_that_run(site):
    site.link("CV_1")
    with (
        disk_full_for("/CV_1/"),
        pytest.raises(cl.IngestError, match=f"CV_1 snapshot 61: .*{FULL}"),
    ):
        site.ingest()
    assert site.ingest() == ["unchanged", "ingested"]


def test_a_full_disk_at_the_checkpoint_fails_nothing(site):
    with disk_full_for("checkpoint"), mock.patch.object(log_module, "_CHECKPOINT_EVERY", 1):
        assert site.ingest() == ["ingested"]
    assert not site.files("*checkpoint*")
    assert len(site.verify().done) == 1


@pytest.mark.parametrize("call", ["os.pwritev", "tempfile.TemporaryFile"])
def test_full_scratch_space_is_named(site, call, monkeypatch):
    monkeypatch.setattr(reorder, "IN_MEMORY_BYTES", 0)
    with (
        mock.patch(f"camels_lake.sources.reorder.{call}", side_effect=OSError(errno.ENOSPC, FULL)),
        pytest.raises(cl.IngestError, match=FULL),
    ):
        site.ingest()
    assert not site.files("data/**/*")


@pytest.mark.parametrize("arrives", [True, False])
def test_an_entry_whose_request_timed_out_keeps_its_data(site, arrives):
    site.ingest(fields="mass")
    create, requests = Folder.create, []

    def time_out(*request):
        create(*request) if arrives else requests.append(request)
        raise cl.StorageError("timed out")

    with mock.patch.object(Folder, "create", time_out):
        if arrives:
            assert site.ingest() == ["extended"]
        else:
            with pytest.raises(cl.IngestError, match="timed out"):
                site.ingest()
    assert all(create(*request) for request in requests)  # late
    assert (site.ingest(), len(site.verify().done)) == (["unchanged"], 1)


def test_a_writer_refused_because_of_its_own_request_keeps_its_data(site):
    """S3 answers a retry with 409 while the first request is still under way."""
    site.ingest(fields="mass")
    read, create, pending = Folder.read, Folder.create, []

    def refuse(*request):
        pending.append(request)
        return False

    def read_then_arrive(storage, key):
        content = read(storage, key)
        while pending:
            create(*pending.pop())
        return content

    with mock.patch.multiple(Folder, create=refuse, read=read_then_arrive):
        assert site.ingest() == ["extended"]
    assert len(site.verify().done) == 1


def test_a_job_that_loses_a_race_does_not_do_the_work_a_third_time(site):
    write_catalog(product_folder(site.source, "FOF_Subfind"))
    with once_before(publish, "commit_data_folder", site.ingest):
        assert site.ingest() == ["unchanged"] * 2
    assert (len(site.data_folders()), CommitLog.open(Folder(site.lake)).entries) == (2, 2)


def test_a_slow_job_never_brings_back_a_source_that_was_corrected(site):
    def correct():
        masses.append(site.write(seed=1))
        site.ingest()

    masses = []
    with (
        once_before(publish, "commit_data_folder", correct),
        pytest.raises(cl.IngestError, match="changed"),
    ):
        site.ingest()
    assert [site.mass()] == masses


def test_a_corrected_catalog_makes_just_its_own_results_stale(site):
    def heaviest(box):
        return box.catalog("halos", "GroupMass", units="code").GroupMass.max()

    def computed():
        before = {path: path.stat().st_ino for path in site.files("cache/**/*")}
        values = [site.open().apply(f, version=1).values for f in (gas_mass, heaviest)]
        return values[1], sum(before.get(p) != p.stat().st_ino for p in site.files("cache/**/*"))

    for seed, count in [(0, 2), (1, 1)]:
        write_catalog(product_folder(site.source, "FOF_Subfind"), random_halos(seed=seed))
        site.ingest()
        assert computed() == (random_halos(seed=seed)["Group"]["GroupMass"].max(), count)


def test_repair_redoes_every_product(tmp_path):
    site = SourceAndLake(tmp_path)
    cl.synthetic.write_archive(
        site.source, particles=8, snapshots=[89, 90], twins=False, fields="Masses"
    )
    count = len(site.ingest())
    for folder, harm in zip(
        site.data_folders(), itertools.cycle(["**/c.*", "**/c.*", "manifest.*"])
    ):
        os.truncate(min(folder.glob(harm)), 10)
    with pytest.raises(cl.IngestError) as caught:
        site.verify()
    assert len({outcome.product for outcome in caught.value.report.failed}) >= 8
    assert [outcome.action for outcome in site.verify(repair=True).outcomes] == ["repaired"] * count
    cl.gc(site.lake, grace=0)
    assert len(site.verify().done) == len(site.data_folders()) == count


@pytest.mark.parametrize("chosen", [None, "CV_0", "CV_1"])
def test_repair_of_a_column_that_linked_runs_share(site, chosen):
    site.link("CV_1")
    site.ingest(fields="mass")
    site.ingest()
    mass = site.mass()
    site.files("data/**/PartType0/Masses/c.0").pop().unlink()
    with pytest.raises(cl.DamagedLakeError, match="is missing"):
        site.mass("CV_1")
    assert len(site.verify(repair=True, run=chosen).done) == (1 if chosen else 2)
    site.verify(repair=True)
    cl.gc(site.lake, grace=0)
    assert site.mass() == site.mass("CV_1") == mass
    assert len(site.files("data/**/PartType0/Masses/c.0")) == (2 if chosen else 1)
    assert cl.open_lake(site.lake).index.all_fields.all()


def test_verify_does_not_call_a_product_damaged_that_was_dropped_meanwhile(site):
    site.ingest()
    with once_before(CommitLog, "find_problems", lambda: cl.drop_particles(site.lake, force=True)):
        assert "changed while" in site.verify(repair=True).notes[0]
    assert not site.shards()
