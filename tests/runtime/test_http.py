"""Sources and lakes on a web server. Every server here is the test's own, on loopback."""

import base64
import functools
import os
import shutil
import socket
import traceback
from http.server import SimpleHTTPRequestHandler

import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from camels_lake.results.statistics.statistic import BoundStatistic
from camels_lake.store.log import CommitLog
from camels_lake.store.storage import open_storage
from tests.helpers.handmade_halos import product_folder, write_catalog
from tests.helpers.handmade_snapshots import random_particles, run_folder, write_snapshot
from tests.helpers.web_server import STYLES, serve_folder, use_fake_clock

pytestmark = pytest.mark.server

CV = "Sims/IllustrisTNG/L50n512/CV"
ONE_SNAPSHOT = {
    "suite": "IllustrisTNG",
    "run": "CV_0",
    "z": 0,
    "products": "snapshot",
    "progress": False,
}
PIECE = f"{CV}/CV_0/snapdir_090/snapshot_090.1.hdf5"
SECRET = "hunter2"


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Return the list of clock, which take no real time."""
    return use_fake_clock(monkeypatch)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Return the root of a small synthetic release whose files have a fixed time."""
    root = tmp_path_factory.mktemp("archive")
    cl.synthetic.write_archive(
        root, runs=["CV_0", "SB35_0"], snapshots=[60, 90], particles=8, pieces=2
    )
    for path in root.rglob("*"):
        os.utime(path, (1e9, 1e9))
    return root


@pytest.fixture
def server(archive):
    """Yield a web server for the synthetic release."""
    with serve_folder(archive) as running:
        yield running


def fetched_files(server):
    """Return the paths of the data files of which any byte was requested."""
    paths = (seen.path for seen in server.seen if seen.method == "GET")
    return [path for path in paths if not path.endswith("/") and path and "Cosmo" not in path]


def lake_contents(lake):
    """Return a lake's runs and a summary of each stored product, for comparing two lakes."""
    log = CommitLog.open(open_storage(lake))
    products = {
        (key, product, number): (stored.signature, stored.a, stored.rows, stored.mass)
        for product, per_run in log.product_rows.items()
        if product != "members"
        for key in per_run
        for number, stored in log.stored_products(key, product).items()
    }
    return log.runs, products


def ingest_error(*arguments, **options):
    """Return the message of the error that `cl.ingest` must raise with these arguments."""
    with pytest.raises(cl.LakeError) as caught:
        cl.ingest(*arguments, **options)
    return str(caught.value)


def test_every_product_comes_as_from_disk(server, archive, lake_root, tmp_path):
    planned = cl.ingest(server.url, lake_root, set="CV", dry_run=True)
    assert not [
        path for path in fetched_files(server) if "/out_" not in path and "/halos_" not in path
    ]
    report = cl.ingest(server.url, lake_root, set="CV")
    assert [o.unit for o in planned.planned] == [o.unit for o in report.done]
    assert planned.scratch_bytes > 0 and not list((lake_root / "scratch").iterdir())
    cl.ingest(archive, tmp_path / "local", set="CV")
    assert lake_contents(lake_root) == lake_contents(tmp_path / "local")
    assert len({outcome.product for outcome in report.done}) >= 7
    assert len(cl.verify(lake_root, archive).done) == len(report.done)
    server.seen.clear()
    assert not cl.ingest(server.url, lake_root, set="CV").done
    assert not [
        path for path in fetched_files(server) if "/out_" not in path and "/halos_" not in path
    ]


@pytest.mark.parametrize("style", STYLES)
def test_only_what_the_selection_needs_is_listed(server, lake_root, style):
    server.style = style
    assert len(cl.ingest(server.url, lake_root, **ONE_SNAPSHOT).done) == 2
    paths = {seen.path for seen in server.seen}
    assert not [p for p in paths if "060" in p or "SB35" in p or "FOF" in p or p.startswith("/")]
    assert all(seen.headers["User-Agent"].startswith("camels-lake/") for seen in server.seen)
    assert cl.open_lake(lake_root).index.sigma8.notnull().all()


@pytest.mark.parametrize("order", "CF")
def test_only_a_run_s_share_of_published_maps_is_fetched(tmp_path, lake_root, order):
    (folder := tmp_path / "release/2D_maps/data/IllustrisTNG").mkdir(parents=True)
    maps = np.random.default_rng(0).random((2, 27, 15, 64, 64), "f4")
    for field, values in zip(["Mgas", "T"], maps, strict=True):
        flat = np.asarray(values.reshape(-1, 64, 64), order=order)
        np.save(folder / f"Maps_{field}_IllustrisTNG_CV_z=0.00.npy", flat)
    (unwanted := folder / "Maps_T_IllustrisTNG_LH_z=0.00.npy").write_text("never asked for")
    np.savetxt(folder / "params_CV_IllustrisTNG.txt", [[0.3, 0.8, 1, 1, 1, 1]] * 27)
    selection = {"volume": "L25n256", "run": ["CV_3", "CV_26"], "progress": False}
    with serve_folder(tmp_path / "release") as server:
        assert len(cl.ingest(server.url, lake_root, **selection).done) == 2
        asked = [seen for seen in server.seen if seen.method == "GET" and ".npy" in seen.path]
        assert not cl.ingest(server.url, lake_root, **selection).done
        assert not [seen for seen in server.seen if unwanted.name in seen.path]
        assert len(cl.verify(lake_root, server.url, volume="L25n256", set="CV").done) == 2
    spans = (seen.headers["Range"].removeprefix("bytes=").split("-") for seen in asked)
    assert order == "F" or sum(int(last) - int(first) for first, last in spans) < maps.nbytes / 10
    lake = cl.open_lake(lake_root)
    got = lake.maps(["Mgas", "T"], published=True).sel(run=["CV_3", "CV_26"]).compute()
    for field, values in zip(["Mgas", "T"], maps, strict=True):
        assert np.array_equal(got[field].values.ravel(), values[[3, 26]].ravel())
    assert lake.index.sigma8.values.tolist() == [0.8, 0.8]


def test_the_standard_library_s_server_can_be_a_source(archive, lake_root):
    class Quiet(SimpleHTTPRequestHandler):
        log_message = print

    with serve_folder(archive, functools.partial(Quiet, directory=archive)) as server:
        assert len(cl.ingest(server.host, lake_root, **ONE_SNAPSHOT).done) == 2
    assert cl.verify(lake_root, archive).done


@pytest.mark.parametrize("below", [CV, f"{CV}/CV_0/", f"{CV}/CV_0/snapdir_090"])
def test_a_folder_below_the_root_is_never_left(server, lake_root, below):
    with serve_folder(None) as other:
        server.links = ["../CV_7/", "%2E%2E/", "CV_8%2F..%2F../", f"{other.url}{CV}/CV_9/", "//["]
        report = cl.ingest(server.url + below, lake_root, **ONE_SNAPSHOT)
    assert [o.unit for o in report.done] == ["IllustrisTNG L50n512 CV_0 snapshot 90"]
    assert all(seen.path.startswith(below) and ".." not in seen.path for seen in server.seen)
    assert not other.seen


def test_redirects_out_of_the_root_are_refused(server, lake_root):
    with serve_folder(None) as other:
        for target in (f"{other.url}a?Signature={SECRET}", "/elsewhere"):

            def redirect(handler, seen, target=target):
                return seen.path == PIECE and not handler.answer(302, headers={"Location": target})

            server.meddle = redirect
            message = ingest_error(server.url, lake_root, **ONE_SNAPSHOT)
            assert "is not followed" in message and SECRET not in message
    assert not other.seen and "/elsewhere" not in {seen.path for seen in server.seen}


def test_an_old_snapshot_number_is_mapped_by_its_header(release_root, lake_root):
    for number, a in ((33, 1.0), (18, 0.48843)):
        write_snapshot(
            run_folder(release_root),
            random_particles(dm=50),
            number=number,
            a=a,
            prefix="snap",
            pieces=2,
        )
    with serve_folder(release_root) as server:
        [outcome] = cl.ingest(server.url, lake_root, z=0).done
    assert outcome.unit.endswith("snapshot 90")


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_resumes(server, archive, lake_root, ranges):
    cuts = [3000, 1000]

    def cut(handler, seen):
        if (seen.method, seen.path) == ("GET", PIECE) and cuts:
            return not handler.send_file(archive / PIECE, cuts.pop())
        return False

    server.meddle, server.ranges = cut, ranges
    cl.ingest(server.url, lake_root, **ONE_SNAPSHOT)
    asked = [
        s.headers.get("Range", "") for s in server.seen if (s.method, s.path) == ("GET", PIECE)
    ]
    starts = [text.partition("-")[0] for text in asked]
    assert starts == ["", "bytes=1000", "bytes=4000" if ranges else "bytes=3000"]
    assert cl.verify(lake_root, archive).done


def test_a_file_that_changes_is_not_pieced_together(archive, tmp_path, lake_root):
    copy = shutil.copytree(archive / "Sims", tmp_path / "copy" / "Sims").parent

    def cut(handler, seen):
        if (seen.method, seen.path) == ("GET", PIECE) and "Range" not in seen.headers:
            os.link(copy / PIECE, before := tmp_path / "before")
            (copy / PIECE).unlink()
            shutil.copy(before, copy / PIECE)
            return not handler.send_file(before, 1000)
        return False

    with serve_folder(copy) as server:
        server.meddle = cut
        assert f"{server.url}{PIECE} changed while" in ingest_error(
            server.url, lake_root, **ONE_SNAPSHOT
        )
        assert not list((lake_root / "scratch").iterdir())
        server.meddle = lambda handler, seen: False
        assert len(cl.ingest(server.url, lake_root, **ONE_SNAPSHOT).done) == 1
        (copy / PIECE).write_bytes((copy / PIECE).read_bytes()[:5000])
        assert f"{server.url}{PIECE}: it is truncated" in ingest_error(
            server.url, lake_root, **ONE_SNAPSHOT
        )


def test_requests_keep_to_the_rate_limit_and_to_retry_after(server, lake_root, clock, monkeypatch):
    monkeypatch.setenv("CAMELS_LAKE_CONNECTIONS", "1")
    times, refusals = [], [{"Retry-After": "40"}]

    def busy(handler, seen):
        times.append(clock.monotonic())
        return refusals and not handler.answer(429, headers=refusals.pop())

    server.meddle = busy
    cl.ingest(server.url, lake_root, **ONE_SNAPSHOT)
    gaps = [later - earlier for earlier, later in zip(times, times[1:], strict=False)]  # noqa: RUF007
    assert gaps[0] == pytest.approx(40) and min(gaps) == pytest.approx(0.1)


@pytest.mark.parametrize(("status", "error"), [(503, cl.TryLaterError), (404, cl.UsageError)])
def test_a_job_tells_a_temporary_fault_from_a_wrong_url(server, tmp_path, status, error):
    server.meddle = lambda handler, seen: not handler.answer(status)
    (job := tmp_path / "job.toml").write_text(f'source = "{server.url}"\nlake = "l"\nretries = 0')
    with pytest.raises(error, match=f"answers {status}"):
        cl.run_job(job, log=None)


def test_what_a_killed_download_left_is_cleared(server, lake_root, tmp_path):
    left = tmp_path / "scratch" / f"download-{socket.gethostname()}-{'0' * 12}"
    (left / "Sims").mkdir(parents=True)
    (mine := left.with_name("download-mine")).mkdir()
    cl.ingest(server.url, lake_root, scratch=left.parent, **ONE_SNAPSHOT)
    assert list(left.parent.iterdir()) == [mine]


def test_without_locks_a_download_works_and_spares_the_others(
    server, lake_root, tmp_path, without_flock
):
    other = tmp_path / "scratch" / f"download-{socket.gethostname()}-{'0' * 12}"
    other.mkdir(parents=True)
    assert cl.ingest(server.url, lake_root, scratch=other.parent, **ONE_SNAPSHOT).done
    assert [path for path in other.parent.iterdir() if path.is_dir()] == [other]


def test_verify_and_repair_from_a_url(server, lake_root):
    cl.ingest(server.url, lake_root, **ONE_SNAPSHOT)
    next(p for p in lake_root.rglob("*") if p.is_file() and "Velocities/c" in str(p)).unlink()
    report = cl.verify(lake_root, server.url, repair=True)
    assert sorted(outcome.action for outcome in report.done) == ["repaired", "verified"]


def test_a_job_keeps_only_statistics(server, tmp_path, lake_root, archive, monkeypatch):
    spectra = '[[statistics]]\nname = "power_spectrum"\nmesh = 8\nof = ["hydro", "nbody"]\n'
    text = f'source = "{server.url}"\nlake = "lake"\nproducts = "snapshot"\nfields = "mass"\n'
    text += "keep_particles = false\n"
    (job := tmp_path / "job.toml").write_text(text + spectra)
    shard_counts = []

    def watch(handler, seen):
        if seen.path.endswith("1.hdf5"):
            shard_counts.append(len(list(lake_root.glob("data/*/*/*/*/PartType1/Coordinates/c*"))))
        return "SB35_0/snapdir_090/s" in seen.path and not handler.answer(403)

    server.meddle = watch
    with pytest.raises(cl.IngestError, match="1 failed, 7 ingested"):
        cl.run_job(job, log=None)
    assert max(shard_counts) <= 2
    server.meddle = lambda handler, seen: False
    server.seen.clear()
    cl.run_job(job, log=None)
    assert all(
        "IllustrisTNG/L50n512/SB35/SB35_0/snapdir_090" in path for path in fetched_files(server)
    )
    assert not list(lake_root.glob("**/Coordinates/c*"))
    cl.ingest(archive, tmp_path / "whole", products="snapshot", fields="mass")
    expected = cl.open_lake(tmp_path / "whole").power_spectrum(mesh=8).values
    monkeypatch.setattr(BoundStatistic, "compute", None)
    assert (cl.open_lake(lake_root).power_spectrum(mesh=8).values == expected).all()


def test_a_lake_on_a_web_server_can_be_read_but_not_written(
    archive, lake_root, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    cl.ingest(archive, lake_root, set="CV", z=0, products=["snapshot", "subfind"])
    local = cl.open_lake(lake_root)
    kept = local.power_spectrum(mesh=8).compute()
    before = sorted(lake_root.rglob("*"))
    with serve_folder(lake_root) as server:
        lake = cl.open_lake(server.url)
        for query in (lambda x: x.particles("gas"), lambda x: x.catalog("halos")):
            xr.testing.assert_equal(query(lake).compute(), query(local).compute())
        assert cl.verify(server.url).done
        new = lake.power_spectrum(mesh=6).compute()
        assert (
            list((tmp_path / "cache").rglob("cache/*")) and sorted(lake_root.rglob("*")) == before
        )
        monkeypatch.setattr(BoundStatistic, "compute", None)
        xr.testing.assert_equal(lake.power_spectrum(mesh=8).compute(), kept)
        xr.testing.assert_equal(lake.power_spectrum(mesh=6).compute(), new)
        assert "can only be read" in ingest_error(archive, server.url)
        with pytest.raises(cl.UsageError, match="can only be read"):
            cl.drop_particles(server.url)
        with pytest.raises(cl.MissingDataError, match="no lake"):
            cl.open_lake(server.url + "nothing")
        server.ranges = False
        with pytest.raises(cl.StorageError, match="ignores requests for ranges"):
            cl.open_lake(server.url)


def test_a_password_is_sent_and_never_shown(server, lake_root, tmp_path, capsys, caplog):
    caplog.set_level("DEBUG", "urllib3")
    login = "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()

    def guard(handler, seen):
        refused = seen.headers.get("Authorization") != login or "060" in seen.path
        return refused and not handler.answer(401)

    server.meddle, url = guard, server.url.replace("//", f"//me:{SECRET}@")
    (job := tmp_path / "job.toml").write_text(f'source = "{url}"\nlake = "lake"\nrun = "CV_0"')
    shown = [repr(cl.run_job(job, z=0, products="snapshot", log="json"))]
    attempts = [
        lambda: cl.run_job(job, snapshot=60, products="snapshot"),
        lambda: cl.ingest(url, lake_root, set="LH"),
        lambda: cl.verify(lake_root, url + "Pk"),
        lambda: cl.ingest(url + "Sims", lake_root, parameters=url),
        lambda: cl.ingest(f"{server.url}?token={SECRET}", lake_root),
        lambda: cl.ingest(url.replace("me:", "me:/"), lake_root),
        lambda: cl.open_lake(url),
    ]
    for attempt in attempts:
        with pytest.raises(cl.LakeError) as caught:
            attempt()
        shown += traceback.format_exception(caught.value)
    with serve_folder(lake_root) as front:
        front.meddle = guard
        lake = cl.open_lake(front.url.replace("//", f"//me:{SECRET}@"))
        spectrum = lake.power_spectrum(mesh=4)
        shown += [repr(lake), lake._repr_html_(), repr(spectrum.compute().attrs)]
        shown += [repr(dict(spectrum.data.dask)), repr(vars(lake.box()._reader.storage))]
    shown += [*capsys.readouterr(), caplog.text]
    shown += [str(path.read_bytes()) for path in lake_root.rglob("*") if path.is_file()]
    assert not [text for text in shown if SECRET in text]


def test_keys_of_an_object_store_are_never_shown(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_") or "PROXY" in name.upper()]:
        monkeypatch.delenv(name)
    with serve_folder(None) as server:
        # As Amazon does, it repeats the key that it refuses.
        server.meddle = lambda handler, seen: not handler.answer(403, str(seen.headers).encode())
        settings = {"ACCESS_KEY_ID": f"id{SECRET}", "SESSION_TOKEN": f"token{SECRET}"}
        settings |= {"SECRET_ACCESS_KEY": "dummy", "ENDPOINT_URL": server.host}
        for name, value in (
            settings | {"ALLOW_HTTP": "true", "EC2_METADATA_DISABLED": "true"}
        ).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        for url in (
            "s3://b/lake",
            f"s3://id:a/{SECRET}@b/lake",
            f"s3://{SECRET}@b",
            f"s3://b?{SECRET}",
        ):
            with pytest.raises(cl.LakeError) as caught:
                cl.open_lake(url)
            assert SECRET not in "".join(traceback.format_exception(caught.value))
    assert SECRET in str(server.seen)


def test_a_catalog_of_another_box_size_is_refused(release_root, lake_root):
    write_snapshot(run_folder(release_root))
    cl.ingest(release_root, lake_root, fields="mass")
    write_catalog(product_folder(release_root, "FOF_Subfind"), header={"BoxSize": 50_000.0})
    with serve_folder(release_root) as server, pytest.raises(cl.IngestError, match="50 Mpc/h"):
        cl.ingest(server.url, lake_root, products="subfind")
    assert not list(lake_root.glob("data/*/*/*/subfind*"))
