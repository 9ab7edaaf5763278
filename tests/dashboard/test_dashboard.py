"""The dashboard: who can open it, where its link leads, and what our page says."""

import html
import os
import re
import socket
import time
from contextlib import closing
from http.client import HTTPConnection
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit
from urllib.request import ProxyHandler, build_opener

import dask
import pytest
from distributed import Client, LocalCluster

import camels_lake as cl
from camels_lake.dashboard import activity
from camels_lake.execution.client_events import send_from_client
from camels_lake.execution.dashboard_events import LAKE_TOPIC
from tests.helpers.dask_clients import wait_until
from tests.helpers.handmade_snapshots import run_folder, write_snapshot
from tests.helpers.web_server import serve_folder

pytestmark = pytest.mark.server

MARKUP = "<img src=x onerror='alert(1)'> {{ 6 * 7 }}"
ROW = r"<(?:tr|li)\b[^>]*>(.*?)</(?:tr|li)>"


@pytest.fixture(scope="module")
def client():
    """Yield the client of a private cluster with one worker."""
    with cl.cluster(workers=1) as client:
        yield client


@pytest.fixture(autouse=True)
def outside_any_hub(monkeypatch):
    """Remove JupyterHub's variables, which would change the dashboard's link."""
    for name in ("JUPYTERHUB_SERVICE_PREFIX", "JUPYTERHUB_PUBLIC_URL"):
        monkeypatch.delenv(name, raising=False)


def get(url):
    """Return the status and text of the answer to a GET request."""
    try:
        with build_opener(ProxyHandler({})).open(url, timeout=60) as response:
            return response.status, response.read().decode(errors="replace")
    except HTTPError as error:
        with error:
            return error.code, error.read().decode()


def origin_and_secret(client):
    """Return the dashboard's origin and the secret in its link."""
    return cl.dashboard_link(client).rsplit("/", 2)[:2]


def table_rows(page):
    """Return the text of each row of a page's tables and lists."""
    plain = (re.sub("<[^>]*>", " ", row) for row in re.findall(ROW, page, re.S))
    return [html.unescape(" ".join(row.split())) for row in plain]


def page_with(client, *patterns):
    """Return the Lake tab once it has a row for each pattern. Workers report in batches."""
    deadline = time.monotonic() + 60
    while True:
        status, page = get("/".join([*origin_and_secret(client), "lake"]))
        assert status == 200
        if all(any(re.fullmatch(pattern, row) for row in table_rows(page)) for pattern in patterns):
            return page
        assert time.monotonic() < deadline, table_rows(page)
        time.sleep(0.05)


def test_every_page_needs_the_secret(client):
    origin, secret = origin_and_secret(client)
    [worker] = (quote(address, safe="") for address in client.nthreads())
    pages = [
        "status",
        "lake",
        "lake-static/lake.js",
        "health",
        "json/identity.json",
    ]
    pages += ["info/main/logs.html", f"info/logs/{worker}.html", f"info/worker/{worker}.html"]
    pages += ["statics/css/base.css", "static/js/bokeh.min.js"]
    assert {page: get(f"{origin}/{secret}/{page}")[0] for page in pages} == dict.fromkeys(
        pages, 200
    )
    for prefix in ("", "/", f"/{secret[:-1]}", f"/{secret}0", f"/x/{secret}", "/%C3%A9"):
        for page in ["", "sitemap.json", *pages]:
            status, text = get(f"{origin}{prefix}/{page}")
            assert (status, secret in text) == (403, False)


def test_websockets_need_the_secret(client):
    origin, secret = origin_and_secret(client)
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}

    def handshake(path):
        with closing(HTTPConnection(urlsplit(origin).netloc, timeout=60)) as connection:
            connection.request("GET", path, headers=upgrade | {"Sec-WebSocket-Key": "a2V5"})
            return connection.getresponse().status

    paths = [f"/{secret}/eventstream", "/eventstream", "/status/ws"]
    assert list(map(handshake, paths)) == [101, 403, 403]


@pytest.mark.parametrize("ending", ["", "/"])
def test_the_secret_alone_leads_to_a_page_with_our_tab(client, ending):
    status, page = get("/".join(origin_and_secret(client)) + ending)
    assert (status, '<a href="lake">Lake</a>' in page) == (200, True)


@pytest.mark.parametrize(
    ("environment", "template", "root"),
    [
        ({"JUPYTERHUB_SERVICE_PREFIX": "/user/a/"}, None, "/user/a/proxy/{port}"),
        (
            {"JUPYTERHUB_SERVICE_PREFIX": "/user/a/", "JUPYTERHUB_PUBLIC_URL": "https://a.test/u/"},
            None,
            "https://a.test/u/proxy/{port}",
        ),
        ({"JUPYTERHUB_SERVICE_PREFIX": "/user/a/"}, "/node/{port}/status", "/node/{port}"),
    ],
)
def test_link_leads_through_the_proxy(client, monkeypatch, environment, template, root):
    origin, secret = origin_and_secret(client)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with dask.config.set({"distributed.dashboard.link": template} if template else {}):
        assert client.dashboard_link == f"{root.format(port=urlsplit(origin).port)}/{secret}/status"


def test_page_shows_an_ingestion_and_a_sweep(client, tmp_path):
    source, lake = tmp_path / MARKUP / "release", tmp_path / MARKUP / "lake"
    for run in ("CV_0", "CV_1"):
        write_snapshot(run_folder(source, run))
    write_snapshot(run_folder(source, "CV_1"), number=90, a=1.0)
    [broken] = write_snapshot(run_folder(source, "CV_2"))
    os.truncate(broken, 1000)
    with pytest.raises(cl.IngestError):
        cl.ingest(source, lake)
    page = page_with(
        client,
        r"ingest-snapshot 3 0 [\d.]+ \d",
        rf".* CV_2 snapshot 61 ingest, \d+ s ago .*{re.escape(str(broken))}.*",
        r"Ingesting Finished \d+ s ago 3 of 3 [\d.]+ kB .*",
        "CV 3 runs of 27 released, 1 with failures 61 90",
        "particles 3 of 6 1 failed",
    )
    cells = re.findall(r'title="(snapshot [^"]*)"', page)
    assert cells[:2] == ["snapshot 61: 2 of 3 runs, 1 failed", "snapshot 90: 1 of 3 runs"]

    def half_works(box, run):
        if run in box.label:
            raise ValueError(f"{MARKUP} \udcff")
        return box.a

    lazy = cl.open_lake(lake).sel(snapshot=61).apply(half_works, template=0.0, run="CV_1")
    assert float(lazy.sel(run="CV_0")) == 0.5
    with pytest.raises(Exception, match="onerror"):
        lazy.sel(run="CV_1").compute()
    page = page_with(
        client,
        r"half-works 1 1 [\d.]+ \d",
        rf".* CV_1 snapshot 61 half-works, \d+ s ago ValueError: {re.escape(MARKUP)} \?",
    )
    assert "<img src=x" not in page
    cl.drop_particles(lake, run="CV_0", force=True)
    page_with(client, "particles 2 of 6 1 freed 1 failed")


def test_page_shows_no_credential(client, tmp_path):
    def leaks(box):
        raise OSError("refused: https://me:hunter2@127.0.0.1/x?Signature=hunter2")

    write_snapshot(run_folder(tmp_path / "release", "CV_4"))
    write_snapshot(run_folder(tmp_path / "release", "CV_5"))
    with serve_folder(tmp_path) as server:
        server.meddle = lambda handler, seen: "CV_5/s" in seen.path and not handler.answer(401)
        url = server.url.replace("//", "//me:hunter2@")
        with pytest.raises(cl.IngestError):
            cl.ingest(f"{url}release/", tmp_path / "lake")
        with pytest.raises(OSError, match="refused"):
            cl.open_lake(f"{url}lake").apply(leaks, template=0.0).compute()
        page = page_with(client, ".* CV_5 .* answers 401.*", r".* refused: https://127\.0\.0\.1/x")
    assert f"{server.url}lake" in page and "hunter2" not in page


def test_page_says_why_a_lake_cannot_be_read(client, tmp_path):
    send_from_client([(LAKE_TOPIC, str(tmp_path / "gone"), "SIMBA", "L25n256", False)])
    wait_until(lambda: re.search(r"SIMBA L25n256\s*</h3>\s*<p[^<]*gone", page_with(client)))


def local_cluster(**options):
    """Return a plain Dask cluster in this process, on loopback."""
    pages = dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
    options |= {"host": "127.0.0.1", "protocol": "tcp"}
    return LocalCluster(n_workers=1, processes=False, **pages, **options)


def test_preload_does_the_same_for_any_cluster(client):
    preload = {"preload": ["camels_lake.dashboard"]}
    with (
        local_cluster(scheduler_kwargs=preload, **preload) as cluster,
        Client(cluster, set_as_default=False) as other,
    ):
        origin, secret = origin_and_secret(other)
        assert secret != origin_and_secret(client)[1]
        assert get(f"{origin}/status")[0] == 403
        assert "Nothing has been ingested" in page_with(other)
        [worker] = cluster.workers.values()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", worker.http_server.port))


def test_a_cluster_without_the_preload_has_no_link():
    with (
        local_cluster() as cluster,
        Client(cluster, set_as_default=False) as other,
        pytest.raises(cl.UsageError, match=r"--preload camels_lake\.dashboard"),
    ):
        cl.dashboard_link(other)


def test_throughput_is_counted_by_minute_and_old_counts_are_dropped():
    tally = activity.TaskTally()
    for second in range(0, 7200, 10):
        tally.add(2.0, second)
    assert (tally.done, tally.seconds, len(tally.by_second)) == (720, 1440, 181)
    assert tally.by_minute(7190 + 90) == [*[6] * 28, 3, 0]
