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
SAID = f"has format {NEWER}, and this version of camels_lake reads format {FORMAT}. Upgrade"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    made = SourceAndLake(tmp_path_factory.mktemp("site"))
    made.write()
    made.ingest(fields="mass")
    for path in made.files("log/*/*") | made.files("checkpoint*"):
        path.write_text("as nobody can foresee")
    return made


def contents(site):
    return {path: path.is_file() and path.read_bytes() for path in site.lake.rglob("*")}


@pytest.mark.parametrize("marker", MARKERS)
def test_every_call_and_command_refuses(site, marker):
    (site.lake / "lake.json").write_bytes(MARKERS[marker])
    before, source, lake = contents(site), str(site.source), str(site.lake)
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
        with pytest.raises(cl.UsageError, match=SAID):
            call(lake)
    (job := site.source.with_name("job.toml")).write_text(f'source = "{source}"\nlake = "{lake}"')
    for words in (
        ["status", lake],
        ["verify", lake],
        ["gc", lake, "--grace", "0"],
        ["drop", lake, "--yes"],
        ["ingest", source, lake],
        ["ingest", "--job", str(job)],
    ):
        result = CliRunner().invoke(main, words)
        assert (result.exit_code > 0, SAID in result.output) == (True, True), words
    assert contents(site) == before


def test_a_marker_that_cannot_be_read_may_be_either(site):
    (site.lake / "lake.json").write_text("format = 2")
    with pytest.raises(cl.DamagedLakeError, match="If a newer camels_lake wrote it, upgrade"):
        site.ingest()
