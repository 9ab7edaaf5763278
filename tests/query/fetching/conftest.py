"""A small synthetic source with every product, and the lake that ingesting all of it gives."""

import pytest

import camels_lake as cl
from tests.helpers.web_server import serve_folder, use_fake_clock

RUNS, OUTPUTS = ["SB35_0", "SB35_1", "SB35_2"], [61, 90]
PRODUCTS = ["snapshot", "subfind", "rockstar", "sublink", "pk", "cmd", "cmd_grids", "sfr"]


@pytest.fixture(scope="package")
def source(tmp_path_factory):
    """The folder of the source, which tests must not change."""
    root = tmp_path_factory.mktemp("source")
    box = {"particles": 8, "volume": "L50n512", "pieces": 2}
    cl.synthetic.write_archive(root, runs=RUNS, snapshots=OUTPUTS, products=PRODUCTS, **box)
    return root


@pytest.fixture(scope="package")
def whole(source, tmp_path_factory):
    """The whole source, ingested beforehand."""
    root = tmp_path_factory.mktemp("whole")
    cl.ingest(source, root, volume="L50n512", progress=False)
    return cl.open_lake(root, cache=False)


@pytest.fixture
def server(source, monkeypatch):
    """A web server of the source, whose client makes no pauses."""
    use_fake_clock(monkeypatch)
    with serve_folder(source) as running:
        yield running
