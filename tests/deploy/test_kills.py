"""Real kills and a really full disk. `python -m benchmarks.kills` is the long campaign."""

import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

import camels_lake as cl
from tests.deploy.hosts import need
from tests.helpers.paths import ROOT


@pytest.mark.parametrize("storage", [["--rounds", "6"], ["--rounds", "2", "--s3"]], ids=str)
def test_a_rerun_after_kills_equals_a_clean_lake(tmp_path, storage):
    command = [sys.executable, "-m", "benchmarks.kills", "--folder", tmp_path, *storage]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert re.match(rf"{storage[1]} rounds, [1-9]\d* kills", done.stdout)


def test_a_worker_that_dies_in_the_middle_of_a_unit_loses_nothing(
    release_root, lake_root, tmp_path
):
    def die_once(marker=tmp_path / "died"):
        from camels_lake.ingestion.conversion import convert

        write = convert.write_manifest

        def write_or_die(*args):
            if not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            write(*args)

        convert.write_manifest = write_or_die

    cl.synthetic.write_archive(release_root, particles=8, products="snapshot", twins=False)
    with cl.cluster(workers=1) as client:
        client.run(die_once)
        assert len(cl.ingest(release_root, lake_root).done) == 1
    assert len(list(lake_root.glob("data/*/*/*/*"))) == 2
    cl.gc(lake_root, grace=0)
    assert len(list(lake_root.glob("data/*/*/*/*"))) == 1
    assert len(cl.verify(lake_root, release_root).done) == 1


@pytest.fixture
def small_disk(tmp_path):
    need()
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], check=True)
    yield disk
    subprocess.run(["umount", disk], check=True)


def fill(disk, blocks_left):
    (filler := disk / "filler").write_bytes(b"")
    status = os.statvfs(disk)
    filler.write_bytes(bytes((status.f_bavail - blocks_left) * status.f_frsize))


def test_a_disk_that_fills_at_any_point_loses_nothing_and_can_be_freed(
    small_disk, release_root, monkeypatch
):
    # As if another job took the space after ours had counted it.
    monkeypatch.setattr("camels_lake.store.storage.Folder.free_bytes", lambda self: 1e9)
    products, lake = ["snapshot", "subfind"], small_disk / "lake"
    cl.synthetic.write_archive(release_root, particles=8, products=products, fields="ParticleIDs")
    cl.ingest(release_root, lake, products="subfind")
    for blocks in range(0, 500, 7):
        fill(small_disk, blocks)
        try:
            cl.ingest(release_root, lake, progress=False)
            break
        except cl.IngestError as error:
            failures = error.report.failed
        assert all("No space left" in outcome.message for outcome in failures)
        cl.verify(lake, progress=False)
        assert cl.gc(lake, grace=0, dry_run=True).files == 0
    assert blocks > 30
    assert len(cl.verify(lake, release_root).done) == 6
    (small_disk / "filler").unlink()
    whole = next(lake.glob("data/*/*/*/snapshot_*"))
    shutil.copytree(whole, whole.with_name("snapshot_090-0123456789ab"))
    fill(small_disk, 0)
    assert cl.gc(lake, grace=0).bytes > 0
    assert cl.drop_particles(lake, force=True).bytes > 0
    assert len(cl.verify(lake).done) == 6
