"""The dashboard's Lake tab, in a real browser, while real work runs on a private cluster."""

import os
import re
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import WorkerPlugin

import camels_lake as cl
from camels_lake.errors import StorageError
from camels_lake.store.log import CommitLog
from tests.deploy.hosts import PATIENCE, need
from tests.deploy.large_coverage import check_large_coverage, write_large_index
from tests.helpers.handmade_snapshots import run_folder, write_snapshot
from tests.helpers.web_server import serve_folder

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = "<img src=x onerror='document.title = 1'><script>document.title = 1</script>"
# Makes the page refresh more often than every two seconds, so that the tests wait less.
HURRY = "{ const wait = setTimeout; setTimeout = (f, ms) => wait(f, ms === 2000 ? 400 : ms) }"
STATISTIC = '[[statistics]]\nname = "power_spectrum"\nmesh = 8\nspecies = "gas"\n'


@pytest.fixture(scope="module")
def client():
    need("chromium", host=False)
    with cl.cluster(workers=1, device="cpu") as client:
        yield client


@pytest.fixture(scope="module")
def browser(client):
    from playwright.sync_api import sync_playwright

    expect.set_options(timeout=45_000)
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


def forget_everything(dask_scheduler):
    """Make a scheduler's Lake tab as empty as a new one, which is quicker than a new cluster."""
    activity = dask_scheduler.plugins["camels-lake-activity"]
    activity.progress.ended.clear()
    activity.__init__(activity.progress)


@pytest.fixture
def page(browser, client, monkeypatch):
    """The Lake tab, opened before the work starts and never reloaded."""
    monkeypatch.setenv("no_proxy", "*")
    client.run_on_scheduler(forget_everything)
    page, errors = browser.new_page(viewport={"width": 1280, "height": 800}), []
    page.on("pageerror", lambda error: errors.append(error))
    page.add_init_script(HURRY)
    page.goto(client.dashboard_link.removesuffix("status") + "lake")
    yield page
    assert (errors, page.title()) == ([], "Dask: Lake")
    page.close()


@pytest.fixture
def background():
    """Runs a call while the test looks at the page."""
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit


def write_runs(root, runs, outputs=((61, 0.5),)):
    """Write a tiny snapshot of each run at each (number, scale factor), and return the files."""
    return [
        write_snapshot(run_folder(root, run), number=number, a=a)[0]
        for run in runs
        for number, a in outputs
    ]


def work(page, label):
    """The row of the newest work with this label."""
    return page.locator(".work tbody tr", has=page.get_by_text(label, exact=True)).first


def figure(row, name):
    return row.locator(f"[data-name='{name}']")


def set_table(page, name):
    return page.locator(".set", has=page.locator("thead th", has_text=re.compile(rf"^{name} ")))


def text(pattern):
    """A pattern in which a space stands for any white space."""
    return re.compile(pattern.replace(" ", r"\s+"))


def test_an_ingestion_shows_how_far_it_is_and_that_it_has_ended(
    page, release_root, lake_root, background
):
    write_runs(release_root, [f"CV_{n}" for n in range(16)])
    may_plan, may_finish = threading.Event(), threading.Event()

    def hold_back(handler, seen):
        if seen.path.endswith(".hdf5"):
            may_plan.wait(PATIENCE)
            # The lake is made once planning is over.
            if (lake_root / "data").exists() and not may_finish.is_set():
                time.sleep(0.25)

    with serve_folder(release_root) as server:
        server.meddle = hold_back
        try:
            ingestion = background(cl.ingest, server.url, lake_root, products="snapshot")
            expect(figure(work(page, "Planning"), "done")).to_have_text("0 of 16")
            expect(page.locator("#coverage")).to_contain_text("Nothing is stored yet")
            expect(set_table(page, "CV")).to_contain_text("16 runs")
            expect(page.locator("main")).not_to_contain_text("no lake")
            may_plan.set()
            row = work(page, "Ingesting")
            expect(row).to_contain_text(
                text(r"Running \d+ of 16 [\d.]+ kB of [\d.]+ kB [\d.]+ kB/s [\d:]+ [\d:]+")
            )
        finally:
            may_plan.set()
            may_finish.set()
        ingestion.result()
    expect(row).to_contain_text(text(r"Finished \d+ s ago 16 of 16 [\d.]+ kB [\d.]+ kB/s"))
    expect(figure(row, "time left")).to_be_empty()
    expect(set_table(page, "CV")).to_contain_text(text("particles 16 of 16"))

    cl.verify(lake_root)
    expect(work(page, "Verifying")).to_contain_text(text(r"Finished .* 16 of 16 [\d.]+ kB"))


def test_a_dry_run_is_not_a_missing_lake(page, release_root, lake_root):
    write_runs(release_root, ["CV_0"])
    cl.ingest(release_root, lake_root, dry_run=True)
    expect(work(page, "Planning")).to_contain_text("Finished")
    expect(page.locator("#coverage")).to_contain_text("Nothing is stored yet")
    expect(page.locator("main")).not_to_contain_text("no lake")


def test_a_sweep_and_its_first_box_show_without_a_bar_on_the_client(
    page, client, release_root, lake_root, tmp_path, background
):
    write_runs(release_root, [f"CV_{n}" for n in range(20)])
    cl.ingest(release_root, lake_root)

    def gated(box, folder):
        while not os.path.exists(f"{folder}/start"):  # noqa: PTH110
            time.sleep(0.02)
        time.sleep(0 if os.path.exists(f"{folder}/hurry") else 0.5)  # noqa: PTH110
        return box.a

    @cl.statistic(brief=True)
    def batched(box):
        return box.a

    lake = cl.open_lake(lake_root, cache=False)
    try:
        sweep = background(lambda: lake.apply(gated, folder=str(tmp_path)).values)
        expect(work(page, "Gated (first box)")).to_contain_text(text("Running 0 of 1"))
        processing = [key for keys in client.processing().values() for key in keys]
        assert [key.rpartition("-")[0] for key in processing] == ["gated-trial"]
        (tmp_path / "start").touch()
        expect(work(page, "Gated")).to_contain_text(
            text(r"Running \d+ of 20 [\d.]+/(s|min) [\d:]+ [\d:]+")
        )
    finally:
        (tmp_path / "start").touch()
        (tmp_path / "hurry").touch()
    assert sweep.result().sum() == 10
    expect(work(page, "Gated")).to_contain_text(text(r"Finished \d+ s ago 20 of 20"))
    prefixes = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.task_prefixes))
    assert not {"getattr", "getitem", "of"} & set(prefixes)

    # Batches count their boxes, and only those that the call needs.
    lazy = lake.apply(batched, template=0.0)
    assert lazy.chunks[0][0] == 3
    lazy[:6].compute()
    expect(work(page, "Batched")).to_contain_text(text(r"Finished \d+ s ago 6 of 6"))


def test_a_sweep_that_fetches_its_boxes(page, release_root, lake_root):
    write_runs(release_root, [f"CV_{n}" for n in range(5)], [(90, 1.0)])

    def gas_mass(box):
        return float(box.particles("gas", ["Masses"])["Masses"].sum())

    with serve_folder(release_root) as server:
        server.meddle = lambda handler, seen: "CV_3/s" in seen.path and not handler.answer(401)
        lake = cl.open_lake(lake_root, source=server.url, volume="L25n256", max_size="1GB")
        chosen = lake.sel(run=[f"CV_{n}" for n in range(4)], snapshot=90)
        with pytest.raises(cl.IngestError, match="401"):
            chosen.apply(gas_mass, template=0.0).compute()
    expect(work(page, "Gas mass")).to_contain_text(
        text(r"Finished \d+ s ago, 1 failed 4 of 4 [\d.]+ kB [\d.]+ kB/s")
    )
    expect(set_table(page, "CV").locator(".count")).to_have_text(text("3 of 4 3 in part 1 failed"))


def test_a_job_that_keeps_no_particles(page, release_root, lake_root, tmp_path):
    os.truncate(write_runs(release_root, ["CV_0", "CV_1", "CV_2"])[1], 1000)
    settings = 'keep_particles = false\nruns_at_once = 1\nproducts = "snapshot"\n'
    settings += "settle_seconds = 0\nwait_seconds = 0\nretries = 0\n"
    (job := tmp_path / "job.toml").write_text(settings + STATISTIC)
    with pytest.raises(cl.IngestError):
        cl.run_job(job, release_root, lake_root, log=None)
    expect(work(page, "Job")).to_contain_text(text(r"Finished .* 1 failed 3 of 3 [\d.]+ kB"))
    expect(page.locator("#current li")).to_have_text([text("CV_1 snapshot 61")])
    expect(set_table(page, "CV").locator(".count")).to_have_text(text("0 of 3 2 freed 1 failed"))


def test_failed_runs_count_until_they_are_repaired(page, release_root, lake_root, monkeypatch):
    runs = [f"SB28_{n}" for n in range(4)]
    for path in write_runs(release_root, runs)[1:3]:
        os.truncate(path, 1000)
    write_runs(release_root, ["CV_0"], [(60, 0.495), (90, 1.0)])
    commit = CommitLog.commit

    def refuse_one(log, run, *args):
        if run.name == "SB28_3":
            raise StorageError("The log cannot be written.")
        return commit(log, run, *args)

    with monkeypatch.context() as patch, pytest.raises(cl.IngestError):
        patch.setattr(CommitLog, "commit", refuse_one)
        cl.ingest(release_root, lake_root)
    current, table = page.locator("#current li"), set_table(page, "SB28")
    expect(current).to_have_count(3)
    expect(current.first).to_contain_text(text("SB28_3 snapshot 61 .* The log cannot be written"))
    expect(work(page, "Ingesting")).to_contain_text(text(r"Finished \d+ s ago, 1 failed"))
    expect(table).to_contain_text(text("4 runs.*, 3 with failures 61 particles 1 of 4 3 failed"))
    cell = table.locator(".states span")
    expect(cell).to_have_attribute("title", "snapshot 61: 1 of 4 runs, 3 failed")
    background = cell.evaluate("cell => getComputedStyle(cell).backgroundImage")
    assert "rgb(35, 96, 143) 25%" in background and "rgb(200, 55, 45) 100%" in background
    expect(set_table(page, "CV").locator(".count")).to_have_text("2 of 2")

    write_runs(release_root, runs[1:3])
    cl.ingest(release_root, lake_root)
    expect(page.locator("#failures")).to_contain_text(text("None now. 3 resolved since"))
    expect(page.locator("main .bad")).to_have_count(0)
    expect(table.locator(".count")).to_have_text("4 of 4")


def test_the_list_keeps_its_place_and_fits_a_phone(page, release_root, lake_root, tmp_path):
    write_runs(release_root, [f"CV_{n}" for n in range(20)])
    cl.ingest(release_root, lake_root)

    def fails(box, message, folder):
        if not os.path.exists(f"{folder}/repaired"):  # noqa: PTH110
            raise ValueError(message)
        return 1.0

    message = f"{MARKUP} https://me:hunter2@127.0.0.1/{'long' * 40}?Signature=hunter2"
    options = {"template": 0.0, "message": message, "folder": str(tmp_path)}
    lazy = cl.open_lake(lake_root, cache=False).apply(fails, **options)
    with pytest.raises(ValueError, match="onerror"):
        lazy[:15].compute()
    items = page.locator("#current li")
    expect(items).to_have_count(15)
    expect(items.first).to_contain_text(MARKUP)
    assert "hunter2" not in page.content()

    page.locator("#current").evaluate("list => list.scrollTop = 300")
    row = page.locator(f"#{items.nth(6).get_attribute('id')}")
    top = "row => row.getBoundingClientRect().top - row.parentNode.getBoundingClientRect().top"
    before = row.evaluate(top)
    with pytest.raises(ValueError, match="onerror"):
        lazy[15:].compute()
    expect(items).to_have_count(20)
    assert row.evaluate(top) == pytest.approx(before, abs=1)

    for width in (1280, 720, 390):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        for element in page.locator("nav a, #current .cause, .work tbody td:not(:empty)").all():
            box = element.bounding_box()
            assert box and box["width"] and 0 <= box["x"] <= width - box["width"]

    (tmp_path / "repaired").touch()
    lazy[:18].compute()
    expect(items).to_have_count(2)


class DiesAtOneRun(WorkerPlugin):
    """Makes every worker die when it converts CV_1."""

    def setup(self, worker):
        from camels_lake.ingestion.conversion import convert

        self.convert, self.write = convert, convert.write_manifest

        def write_or_die(storage, prefix, manifest):
            if "/CV_1/" in prefix:
                os.kill(os.getpid(), signal.SIGKILL)
            self.write(storage, prefix, manifest)

        convert.write_manifest = write_or_die

    def teardown(self, worker):
        self.convert.write_manifest = self.write


def test_a_box_that_kills_its_worker_is_named_in_an_ingestion(
    page, client, release_root, lake_root
):
    write_runs(release_root, ["CV_0", "CV_1", "CV_2"])
    client.register_plugin(DiesAtOneRun(), name="dies")
    try:
        with pytest.raises(cl.IngestError, match=r"that ran .* CV_1 snapshot 61 died") as caught:
            cl.ingest(release_root, lake_root)
    finally:
        client.unregister_worker_plugin("dies")
    assert len(caught.value.report.done) == 2
    expect(page.locator("#current")).to_have_text(text(r"^ .* CV_1 snapshot 61 ingest, .* .*died"))
    expect(page.locator("#resolved")).to_contain_text(text("died while it ran .* CV_1 snapshot"))


@pytest.mark.parametrize("brief", [False, True], ids=["singly", "batched"])
def test_a_box_that_kills_its_worker_is_named_in_a_sweep(page, release_root, lake_root, brief):
    write_runs(release_root, [f"CV_{n}" for n in range(10)])
    cl.ingest(release_root, lake_root)

    @cl.statistic(brief=brief)
    def deadly(box):
        if box.run == "CV_3":
            os.kill(os.getpid(), signal.SIGKILL)
        return box.a

    with pytest.raises(cl.ResourceError, match=r"that ran IllustrisTNG L25n256 CV_3 snapshot 61 d"):
        cl.open_lake(lake_root, cache=False).apply(deadly, template=0.0).compute()
    expect(page.locator("#current li")).to_have_text([text("CV_3 snapshot 61 deadly, .* .* died")])
    expect(work(page, "Deadly")).to_contain_text(text(r"Failed \d+ s ago, 1 failed"))


def test_coverage_of_1024_runs_by_91_outputs(page, lake_root):
    write_large_index(lake_root)
    cl.open_lake(lake_root).sel(run="SB35_0", z=0).apply(lambda box: box.a, template=0.0).compute()
    check_large_coverage(page)
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert set_table(page, "SB35").locator(".states span").last.bounding_box()["width"] >= 2


def test_the_page_says_when_its_cluster_stops_answering(page):
    expect(page.locator("#offline")).to_be_hidden()
    page.context.set_offline(True)
    expect(page.locator("#offline")).to_be_visible()
