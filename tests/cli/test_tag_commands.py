"""The commands `tag` and `log`, and `--at`."""

import numpy as np

import camels_lake as cl
from tests.cli.test_ingestion_commands import command
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.source_and_lake import SourceAndLake


def test_tags_are_made_listed_queried_and_removed(tmp_path):
    site = SourceAndLake(tmp_path)
    lake = site.lake

    def ingest(count):
        write_catalog(product_folder(site.source, "FOF_Subfind", "CV_0"), random_halos(count, 0))
        site.ingest()

    ingest(9)
    assert "has no tags" in command("tag", lake)
    assert "names commit 0" in command("tag", lake, "paper")
    ingest(12)
    assert "never moved" in command("tag", lake, "paper", status=1)
    assert "The tag 'paper' needs" in command("gc", lake, "--grace", 0)
    for at, rows in ((["--at", "paper"], 9), (["--at", 0], 9), ([], 12)):
        assert f"{rows} rows of halos" in command("catalog", lake, *at)
    table = command("tag", lake)
    assert table in command("status", lake)
    name, commit, _, _, runs, products, _, _, changed, *_ = table.splitlines()[-1].split()
    assert (name, commit, runs, products, changed) == ("paper", "0", "1", "1", "1")
    assert "as of commit 0 (tag paper)" in command("status", lake, "--at", "paper")
    assert "NAME" in command("tag", lake, "--delete", status=2)
    assert "Removed the tag paper" in command("tag", lake, "paper", "--delete")
    assert not cl.tags(lake)
    command("gc", lake, "--grace", 0)
    assert "replaced after commit 0" in command("catalog", lake, "--at", 0, status=1)


def test_the_log_shows_each_change_newest_first(tmp_path):
    site = SourceAndLake(tmp_path)
    site.write()
    site.ingest(fields="mass")
    site.open().apply(lambda box: np.sum(box.particles("gas", "Masses").Masses), version=1).load()
    cl.drop_particles(site.lake)
    cl.tag(site.lake, "paper")
    rows = [line.split() for line in command("log", site.lake).splitlines()[1:]]
    changes = ["tagged", "deleted", "dropped", "kept", "stored"]
    assert [(int(row[0]), row[3]) for row in rows] == list(
        zip(range(4, -1, -1), changes, strict=True)
    )
    _, newest, rest = command("log", site.lake, "--at", "paper", "-n", 1).splitlines()
    assert newest.startswith("3 ") and newest.endswith("[tag paper]")
    assert rest.startswith("And 3 earlier commits")
