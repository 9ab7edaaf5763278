"""The commands ingest, status and verify: words in, one message out."""

import pytest
from click.testing import CliRunner

from camels_lake.cli import main
from tests.helpers.handmade_snapshots import random_particles, run_folder, write_snapshot
from tests.helpers.plain_readers import data_folders, only_data_folder, read_stored_snapshot

DM = random_particles(dm=8)


def command(*words, status=0):
    """What the command printed. An exception, which a user would see as a traceback, is raised."""
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_ingest_takes_the_selection_words(release_root, lake_root):
    for run in ("CV_0", "CV_1", "LH_0"):
        write_snapshot(run_folder(release_root, run), DM)
        write_snapshot(run_folder(release_root, run), DM, number=90, a=1.0)
    words = "ingest", release_root, lake_root, "--set", "CV", "--z", "0", "--fields", "mass"
    assert "2 planned.\nWould read 384 B in 2 files" in command(*words, "--dry-run")
    assert not lake_root.exists()
    assert "2 ingested" in command(*words)
    folders = data_folders(lake_root)
    assert sorted(key[2:] for key in folders) == [("CV_0", 90), ("CV_1", 90)]
    assert all(
        list(read_stored_snapshot(f)["PartType1"]) == ["Coordinates"] for f in folders.values()
    )


def test_one_bad_snapshot_gives_one_message_and_a_failing_status(release_root, lake_root):
    write_snapshot(run_folder(release_root), DM)
    bad = run_folder(release_root) / "snapshot_090.hdf5"
    bad.write_text("<html>404</html>")
    output = command("ingest", release_root, lake_root, status=1)
    assert output.startswith("Error: Snapshots: 1 failed, 1 ingested.")
    assert output.count(str(bad)) == 1 and "not an HDF5 file" in output


def test_status_shows_the_coverage_of_each_suite(release_root, lake_root):
    for suite, run in [("IllustrisTNG", "CV_0"), ("IllustrisTNG_DM", "CV_0"), ("SIMBA", "LH_0")]:
        write_snapshot(run_folder(release_root, run, suite=suite), DM)
    command("ingest", release_root, lake_root)
    tng, simba = (" ".join(table.split()) for table in command("status", lake_root).split("\n\n"))
    assert "IllustrisTNG L25n256" in tng and "CV snapshot 1 of 27 61 1.00 1 of 1 1 1" in tng
    assert "SIMBA L25n256" in simba and "LH snapshot 1 of 1,000 61 1.00 1 of 1 1 0" in simba
    assert "IllustrisTNG" not in command("status", lake_root, "--set", "LH")
    assert "SIMBA" in command("status", lake_root, "--suite", "Simba", status=1)
    assert "EX" in command("status", lake_root, "--set", "EX", status=1)


def test_verify_fails_until_the_lake_is_repaired(release_root, lake_root):
    write_snapshot(run_folder(release_root), DM)
    command("ingest", release_root, lake_root)
    shard = only_data_folder(lake_root) / "PartType1/ParticleIDs/c.0"
    shard.unlink()
    assert f"{shard} is missing" in command("verify", lake_root, status=1)
    assert "needs the source" in command("verify", lake_root, "--repair", status=1)
    assert "1 repaired" in command("verify", lake_root, "--source", release_root, "--repair")
    assert command("verify", lake_root) == "Snapshots: 1 verified.\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("ingest absent lake", "absent: No such file"),
        ("ingest ftp://127.0.0.1/CAMELS lake", "http:// or https://"),
        ("ingest release file/lake", "Cannot write"),
        ("ingest release ftp://127.0.0.1/lake", "ftp://127.0.0.1/lake"),
        ("ingest release lake --z 0", "Nothing to ingest with z=0.0"),
        ("ingest release lake --parameters release", "release: Is a directory"),
        ("status release", "There is no lake"),
        ("verify absent", "There is no lake"),
    ],
)
def test_a_mistake_gives_one_line(release_root, tmp_path, monkeypatch, words, message):
    write_snapshot(run_folder(release_root), DM)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    (line,) = command(*words.split(), status=1).splitlines()
    assert message in line
