"""The log's last entry is lost, and the checkpoint is too old to show it."""

import pytest

import camels_lake as cl
from camels_lake.store.log import CommitLog
from camels_lake.store.storage import Folder
from tests.helpers.source_and_lake import SourceAndLake, once_before


@pytest.fixture
def site(tmp_path):
    """Return a lake whose source was corrected twice, with no checkpoint and 30-day-old files."""
    site = SourceAndLake(tmp_path)
    for seed in range(3):
        site.corrected = site.write(seed=seed)
        site.ingest()
    (site.lake / "checkpoint.msgpack").unlink()
    site.age(days=30)
    return site


def delete_last_entries(site, count):
    """Delete the last `count` entries of the commit log."""
    for path in sorted(site.files("log/*/*.json"))[-count:]:
        path.unlink()


def test_readers_get_the_new_numbers_and_upkeep_stops_until_a_writer_restores_it(site):
    delete_last_entries(site, 1)
    assert site.mass() == site.corrected
    opened = CommitLog.open(Folder(site.lake))
    assert CommitLog.open_at_entry(opened.storage, opened.lake_id, 3).runs == opened.runs
    with pytest.raises(cl.IngestError, match=r"000000002.json is missing.*`ingest` restores it"):
        site.verify()
    with pytest.raises(cl.DamagedLakeError, match="nothing was removed"):
        cl.gc(site.lake, grace=0)
    assert site.ingest() == ["unchanged"]
    assert cl.gc(site.lake, grace=0).files > 0
    assert (len(site.verify().done), site.mass()) == (1, site.corrected)


def test_the_loss_of_several_is_refused_by_everything(site):
    delete_last_entries(site, 2)
    for call in (cl.open_lake, cl.verify, cl.gc, lambda _: site.ingest()):
        with pytest.raises(cl.DamagedLakeError, match=r"000000001.json is missing"):
            call(site.lake)


def test_a_slow_writer_does_not_leave_the_copy_of_an_earlier_entry(site):
    def overtake():
        site.corrected = site.write(seed=4)
        site.ingest()

    site.write(seed=3)
    with once_before(CommitLog, "_copy_last", overtake):
        site.ingest()
    (site.lake / "checkpoint.msgpack").unlink()
    delete_last_entries(site, 1)
    assert site.mass() == site.corrected


@pytest.mark.parametrize("contents", [None, b"", b"{}"])
def test_the_copy_itself_may_be_lost(site, contents):
    copy = site.lake / "last-commit.json"
    copy.unlink() if contents is None else copy.write_bytes(contents)
    assert (len(site.verify().done), site.mass()) == (1, site.corrected)
