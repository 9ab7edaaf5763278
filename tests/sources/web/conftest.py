"""A web server for an empty folder, to which requests take no time."""

import pytest

from camels_lake.sources.web import estimates
from tests.helpers.web_server import serve_folder, use_fake_clock


@pytest.fixture
def server(release_root, monkeypatch):
    """Yield a web server for `release_root`. Ranges are used even for small files."""
    use_fake_clock(monkeypatch)
    monkeypatch.setattr(estimates, "LEAST_SAVING", 0)
    monkeypatch.setattr(estimates, "REQUEST_GAP", 0)
    release_root.mkdir(exist_ok=True)
    with serve_folder(release_root) as running:
        yield running
