"""A lake of a newer format is refused by every way in, and left as it is."""

import json

import pytest
import xarray as xr
from click.testing import CliRunner

import camels_lake as cl
from camels_lake.cli import main
from camels_lake.store.marker import FORMAT
from camels_lake.store.records import encode_record
from tests.helpers.source_and_lake import SourceAndLake

NEWER = FORMAT + 1
MARKERS = {
    "only the number": encode_record("lake.json", {"format": NEWER, "id": "0"}),
    "other keys": encode_record("lake.json", {"format": NEWER, "id": [1], "features": {}}),
    "another seal": json.dumps({"blake3": "0", "record": {"format": NEWER}}).encode(),
    "no seal": json.dumps({"format": str(NEWER)}).encode(),
}
MESSAGE = f"has format {NEWER}, and this version of camels_lake reads format {FORMAT}. Upgrade"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Return a lake whose log and checkpoint this version cannot read."""
    site = SourceAndLake(tmp_path_factory.mktemp("site"))
    site.write()
    site.ingest(fields="mass")
    for path in site.files("log/*/*") | site.files("checkpoint*"):
        path.write_text("as nobody can foresee")
    return site


def lake_files(site):
    """Return every path in the lake, with its bytes if it is a file."""
    return {path: path.is_file() and path.read_bytes() for path in site.lake.rglob("*")}


@pytest.mark.parametrize("marker", MARKERS)
def test_every_call_and_command_refuses(site, marker):
    (site.lake / "lake.json").write_bytes(MARKERS[marker])
    before, source, lake = lake_files(site), str(site.source), str(site.lake)
    for call in (
        cl.open_lake,
        cl.verify,
        cl.gc,
        cl.drop_particles,
        cl.kept_results,
        lambda lake: xr.open_dataset(lake, engine="camels_lake"),
        lambda lake: cl.ingest(source, lake),
        lambda lake: cl.ingest(source, lake, dry_run=True),
        lambda lake: cl.verify(lake, source, repair=True),
    ):
        with pytest.raises(cl.UsageError, match=MESSAGE):
            call(lake)
    (job := site.source.with_name("job.toml")).write_text(f'source = "{source}"\nlake = "{lake}"')
    for arguments in (
        ["status", lake],
        ["verify", lake],
        ["gc", lake, "--grace", "0"],
        ["drop", lake, "--yes"],
        ["ingest", source, lake],
        ["ingest", "--job", str(job)],
    ):
        result = CliRunner().invoke(main, arguments)
        assert (result.exit_code > 0, MESSAGE in result.output) == (True, True), arguments
    assert lake_files(site) == before


def test_an_unreadable_marker_may_be_newer_or_damaged(site):
    (site.lake / "lake.json").write_text("format = 2")
    with pytest.raises(cl.DamagedLakeError, match="If a newer camels_lake wrote it, upgrade"):
        site.ingest()
