"""deploy/jupyterhub as it is, with real Unix users who log in through a real browser."""

import json
import re
import shutil
import socket
import uuid
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

import camels_lake as cl
from tests.deploy.hosts import DEPLOY, PATIENCE, daemon, need, wait_for
from tests.deploy.isolated import PASSWORD, ROOT, SITE, USERS
from tests.deploy.large_coverage import check_large_coverage, write_large_index

HUB = "http://127.0.0.1:8000"


@pytest.fixture(scope="module")
def hub(release, tmp_path_factory):
    need("jupyterhub", "configurable-http-proxy", "chromium")
    config = DEPLOY / "jupyterhub/jupyterhub_config.py"
    with daemon("jupyterhub", "-f", config, cwd=tmp_path_factory.mktemp("hub")) as process:
        yield process


@pytest.fixture(scope="module")
def browser(hub):
    playwright = pytest.importorskip("playwright.sync_api")
    playwright.expect.set_options(timeout=PATIENCE * 1000)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        requests = browser.new_context().request

        def ready():
            assert hub.poll() is None
            with socket.socket() as probe:
                listening = probe.connect_ex(("127.0.0.1", 8000)) == 0
            return listening and requests.get(f"{HUB}/hub/health", timeout=0).ok

        wait_for(ready, "the hub")
        yield browser


def log_in(browser, name):
    page = browser.new_context(base_url=HUB).new_page()
    page.context.set_default_timeout(PATIENCE * 1000)
    page.goto("/hub/login")
    page.fill("[name=username]", name)
    page.fill("[name=password]", PASSWORD)
    page.click("#login_submit")
    return page


class User:
    """Somebody who has logged in and opened a notebook's kernel."""

    def __init__(self, browser, name):
        self.name, self.page = name, log_in(browser, name)
        settings = json.loads(self.page.locator("#jupyter-config-data").text_content())
        self.page.goto("about:blank")  # JupyterLab is heavy, and its kernels need no page
        self._token = {"Authorization": f"token {settings['token']}"}
        started = self.page.request.post(
            f"/user/{name}/api/kernels", headers=self._token, timeout=PATIENCE * 1000
        )
        self.kernel = started.json()["id"]

    def run(self, code):
        """What a cell prints."""
        from websocket import create_connection

        header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "version": "5.3"}
        request = {"header": header, "parent_header": {}, "metadata": {}, "channel": "shell"}
        url = f"ws{HUB[4:]}/user/{self.name}/api/kernels/{self.kernel}/channels"
        printed = ""
        with closing(create_connection(url, PATIENCE, header=self._token)) as channel:
            channel.send(json.dumps(request | {"content": {"code": code, "silent": False}}))
            while True:
                reply = json.loads(channel.recv())
                content = reply["content"]
                if reply["parent_header"].get("msg_id") != header["msg_id"]:
                    continue
                assert reply["msg_type"] != "error", "\n".join(content["traceback"])
                if content.get("name") == "stdout":
                    printed += content["text"]
                if content.get("execution_state") == "idle":
                    return printed.strip()


@pytest.fixture(scope="module")
def alice(browser):
    return User(browser, "alice")


@pytest.fixture(scope="module")
def bob(browser):
    return User(browser, "bob")


@pytest.fixture
def link(alice, lake):
    """To the dashboard of a cluster on which Alice has swept the lake."""
    yield alice.run(
        "import camels_lake as cl\n"
        "client = cl.cluster(workers=1)\n"
        f"sb = cl.open_lake('{lake}', cache=False).sel(set='SB35', z=0)\n"
        "pk = sb.power_spectrum().persist()\n"
        "pk.compute()\n"
        "print(client.dashboard_link)"
    )
    alice.run("client.close()")


def test_the_tutorial_runs_on_a_lake_that_its_user_cannot_write(alice, lake, release):
    home = Path("/srv/home/alice")
    (home / "demo").mkdir()
    (home / "demo/lake").symlink_to(lake)
    (home / "demo/archive").symlink_to(release)
    before = {path: path.stat().st_mtime_ns for path in lake.rglob("*")}
    assert alice.run("import os; print(os.getuid())") == str(USERS["alice"])
    with pytest.raises(AssertionError, match="PermissionError"):
        alice.run("open('demo/lake/mine', 'w')")

    tutorial = (ROOT / "docs/tutorial.md").read_text()
    printed = [
        alice.run(code) for code in re.findall(r"^```python\n(.*?)^```", tutorial, re.S | re.M)
    ]

    assert "SB35_0" in "".join(printed)
    assert (home / "pk.png").stat().st_size
    assert list(home.glob(".cache/camels_lake/cache/*/*"))
    assert {path: path.stat().st_mtime_ns for path in lake.rglob("*")} == before


def test_the_dashboard_and_our_page_show_through_the_hub(alice, lake, link):
    from playwright.sync_api import expect

    assert re.fullmatch(r"/user/alice/proxy/\d+/\w+/status", link)
    page, boxes = alice.page, cl.open_lake(lake).sel(set="SB35", z=0).index.sizes["run"]
    page.goto(link)
    # The plots are canvases, which get their data through a websocket.
    page.wait_for_function(
        """() => window.Bokeh?.documents[0] && [...Bokeh.documents[0].all_models].some(
            model => model.data?.name?.includes("power-spectrum"))"""
    )
    page.get_by_role("link", name="Lake").click()
    expect(page.locator("#throughput tbody")).to_contain_text(
        re.compile(rf"power-spectrum\s+{boxes}\s+0")
    )
    expect(page.locator("#coverage")).to_contain_text(re.compile(rf"SB35\s+{boxes} runs"))
    expect(page.locator(".work")).to_contain_text(re.compile(rf"Finished[^-]*{boxes} of {boxes}"))

    # Its style and script come through the hub too, and it is updated without being reloaded.
    expect(page.locator("nav")).to_have_css("display", "flex")
    write_large_index(large := SITE / "large")
    alice.run(f"cl.open_lake('{large}').sel(run='SB35_0', z=0).apply(lambda box: box.a)")
    check_large_coverage(page)
    expect(page.locator("#offline")).to_be_hidden()
    page.goto("about:blank")


def test_a_second_user_is_refused(alice, bob, browser, link):
    port, secret = link.split("/")[4:6]
    assert alice.page.request.get(link).ok

    # Through the hub, even with the whole link.
    assert bob.page.goto(link).status == 403
    stranger = browser.new_page(base_url=HUB)
    stranger.goto(link)
    assert urlsplit(stranger.url).path == "/hub/login"

    # Through his own server's proxy, and straight to the port.
    for page in ("status", "lake", "info/main/logs.html"):
        response = bob.page.goto(f"/user/bob/proxy/{port}/{page}")
        assert (response.status, "dashboard is private" in response.text()) == (403, True)
        with pytest.raises(AssertionError, match="HTTP Error 403"):
            bob.run(f"import urllib.request as r; r.urlopen('http://127.0.0.1:{port}/{page}')")

    # The secret is not to be found in the list of processes, and her kernel has no port.
    assert not any(secret in str(process.info) for process in psutil.process_iter(["cmdline"]))
    [connection] = Path("/srv/home/alice").rglob(f"kernel-{alice.kernel}.json")
    assert json.loads(connection.read_text())["transport"] == "ipc"


def test_only_members_of_the_group_log_in(browser):
    from playwright.sync_api import expect

    expect(log_in(browser, "carol").locator(".login_error")).to_be_visible()
