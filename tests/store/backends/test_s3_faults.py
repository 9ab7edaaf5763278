"""S3's refusals, redirects and faults, from a small imitation of it on loopback."""

import multiprocessing
import os
import pickle
import secrets
import threading
from email.utils import formatdate
from functools import partial
from unittest import mock
from urllib.parse import unquote, urlsplit

import pytest

import camels_lake as cl
from benchmarks.moto_server import dummy_environment
from camels_lake.store.backends import s3_connections
from camels_lake.store.log import CommitLog, entry_key
from camels_lake.store.storage import Bucket, Folder
from camels_lake.store.stored_products import Run
from tests.helpers.source_and_lake import SourceAndLake
from tests.helpers.web_server import Handler, SeenRequest, serve_folder

pytestmark = pytest.mark.server

NO_KEYS = "<ListBucketResult></ListBucketResult>"


class FakeS3Handler(Handler):
    """An S3 server whose objects are files. It lists no objects, and has no multipart uploads."""

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name = unquote(url.path).removeprefix("/bucket/")
        server.seen.append(seen := SeenRequest(self.command, name, dict(self.headers)))
        path = server.root / name
        if server.meddle(self, seen):
            return
        if url.query:
            self.answer(200, NO_KEYS.encode())
        elif self.command != "PUT":
            self.send_file(path) if path.is_file() else self.answer(404)
        elif server.conditional and "If-None-Match" in self.headers and path.exists():
            self.answer(412)
        else:
            Folder(server.root).replace(name, body)
            self.answer(200)

    do_HEAD = do_PUT = do_GET

    def answer(self, status, body=b"", headers=(), cut=None):
        usual = {"ETag": '"1"', "Last-Modified": formatdate(usegmt=True)}
        super().answer(status, body, usual | dict(headers), cut)
        if self.command == "PUT":
            self.wfile.write(body)
        return True


@pytest.fixture
def server(tmp_path):
    """Yield the imitation S3 server, with dummy keys and every AWS endpoint pointed at it."""
    with serve_folder(tmp_path, FakeS3Handler) as server, dummy_environment():
        server.conditional = True
        # Whatever goes wrong, no request leaves this server.
        for name in ("ENDPOINT_URL", "METADATA_ENDPOINT", "EC2_METADATA_SERVICE_ENDPOINT"):
            os.environ[f"AWS_{name}"] = server.host
        yield server


@pytest.fixture
def site(tmp_path):
    """Return a source and its lake, which the server offers as s3://bucket/NAME."""
    site = SourceAndLake(tmp_path, tmp_path / secrets.token_hex(4))
    site.write()
    site.ingest(fields="mass")
    site.url = f"s3://bucket/{site.lake.name}"
    return site


def error_body(code, more=""):
    """Return the XML of an S3 error with this code."""
    return f"<?xml?><Error><Code>{code}</Code><Message>No.</Message>{more}</Error>".encode()


def access_key_ids(server):
    """Return the access key IDs that signed the requests so far; an empty one is anonymous."""
    signed = (seen.headers.get("authorization", "Credential=/") for seen in server.seen)
    return {text.partition("Credential=")[2].partition("/")[0] for text in signed}


def test_without_keys_a_public_bucket_is_read_anonymously(server, site):
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    assert cl.open_lake(site.url).index.present.all()
    assert access_key_ids(server) == {""}
    assert all(seen.path.startswith(site.lake.name) for seen in server.seen)


def test_a_profile_gives_the_keys_and_they_stay_out_of_messages(server, site, tmp_path):
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    keys = "aws_access_key_id=dummyid\naws_secret_access_key=dummy\naws_session_token=dummytoken"
    (tmp_path / "credentials").write_text(f"[host]\n{keys}")
    os.environ.update(AWS_SHARED_CREDENTIALS_FILE=str(tmp_path / "credentials"), AWS_PROFILE="host")
    assert cl.open_lake(site.url).index.present.all()
    assert access_key_ids(server) == {"dummyid"}
    body = error_body("ExpiredToken", "<Token-0>dummytoken</Token-0>")
    server.meddle = lambda handler, seen: handler.answer(400, body)
    with pytest.raises(cl.StorageError, match=r"ExpiredToken: No\. Check your AWS") as caught:
        cl.open_lake(site.url)
    assert "dummy" not in str(caught.value)
    os.environ["AWS_PROFILE"] = "absent"
    with pytest.raises(cl.StorageError, match=r"AWS credentials.*absent"):
        cl.open_lake(site.url)


@pytest.mark.parametrize("status", [301, 400])
def test_the_region_is_found(server, site, status):
    def elsewhere(handler, seen):
        if "/eu-north-1/" in seen.headers.get("authorization", ""):
            return False
        body = error_body("AuthorizationHeaderMalformed", "<Region>eu-north-1</Region>")
        return handler.answer(status, body, {"x-amz-bucket-region": "eu-north-1"})

    server.meddle = elsewhere
    sent = pickle.dumps(CommitLog.open(Bucket(site.url)).storage)
    server.seen.clear()
    assert pickle.loads(sent).read("lake.json")
    assert len(server.seen) == 1


def test_a_refusal_is_never_taken_for_the_end_of_the_log(server, site):
    def without_list_rights(handler, seen):
        return not (server.root / seen.path).exists() and handler.answer(403, error_body("Denied"))

    server.meddle = without_list_rights
    with pytest.raises(cl.StorageError, match="s3:ListBucket"):
        cl.open_lake(site.url)


def test_a_read_only_bucket_is_offered_one_result(server, site):
    server.meddle = lambda handler, seen: seen.method == "PUT" and handler.answer(403)
    lake = cl.open_lake(site.url).sel(run="CV_0", snapshot=61)
    for version in range(3):
        assert lake.apply(lambda box: box.a, version=version).values == 0.5
    assert [seen.method for seen in server.seen].count("PUT") == 1
    with pytest.raises(cl.StorageError, match="s3:PutObject"):
        cl.ingest(site.source, site.url)


def test_a_server_that_ignores_conditions_is_refused_before_any_work(server, site):
    server.conditional, before = False, {path: path.read_bytes() for path in site.files()}
    for write in (lambda url: cl.ingest(site.source, url), partial(cl.drop_particles, force=True)):
        with pytest.raises(cl.StorageError, match="ignores conditional writes"):
            write(site.url)
    assert {path: path.read_bytes() for path in site.files()} == before


@pytest.mark.parametrize("status", [409, 503])
def test_a_first_refusal_of_each_creation_is_waited_out(server, site, status):
    def busy(handler, seen):
        first = [(s.method, s.path) for s in server.seen].count(("PUT", seen.path)) == 1
        return "if-none-match" in seen.headers and first and handler.answer(status)

    server.meddle = busy
    assert len(cl.ingest(site.source, f"{site.url}/inner", fields="mass").done) == 1
    assert len(cl.verify(site.lake / "inner", site.source).done) == 1


def test_a_failed_upload_in_the_background_is_not_published(server, site):
    server.meddle = lambda handler, seen: "Velocities/zarr" in seen.path and handler.answer(400)
    with pytest.raises(cl.IngestError, match="Velocities/zarr"):
        cl.ingest(site.source, site.url)
    assert not cl.open_lake(site.lake).index.all_fields.any()


def test_spans_may_be_empty_or_past_the_end(server, tmp_path):
    (tmp_path / "short").write_bytes(b"0123456789")
    spans = [(2, 4), (5, 5), (8, 12), (500, 600), (10**7, 10**7 + 1)]
    expected = [b"23", b"", b"89", b"", b""]
    assert Bucket("s3://bucket").read_spans("short", spans) == expected
    assert Folder(tmp_path).read_spans("short", spans) == expected
    assert Bucket("s3://bucket").read_spans("absent", spans) is None


def test_tasks_share_a_connection(server):
    first, second = (
        s3_connections.s3_connection("s3://bucket/lake", None, writing=False) for _ in "12"
    )
    assert first is second


def test_a_silent_request_is_sent_again(server, tmp_path, monkeypatch):
    monkeypatch.setitem(s3_connections._READ_TIMEOUTS, "read_timeout", "300ms")
    (tmp_path / "file").write_bytes(b"data")
    again = threading.Event()
    server.meddle = lambda handler, seen: again.set() if server.seen[1:] else again.wait(60)
    assert Bucket("s3://bucket/").read("file") == b"data"
    assert again.is_set()


def test_a_long_tail_of_the_log_is_requested_concurrently(server, site):
    log = CommitLog.open(Folder(site.lake))
    for number in range(1, 20):
        log.commit(Run("IllustrisTNG", "L25n256", f"CV_{number}", "CV", {}))
    together, waiting = threading.Barrier(10, timeout=60), set(map(entry_key, range(5, 15)))

    def meet(handler, seen):
        if seen.path.partition("/")[2] in waiting:
            together.wait()

    server.meddle = meet
    assert CommitLog.open(Bucket(site.url)).runs == log.runs
    assert not together.broken
    server.meddle = lambda handler, seen: False
    (site.lake / entry_key(12)).unlink()
    with pytest.raises(cl.DamagedLakeError, match=f"{entry_key(12)} is missing"):
        cl.open_lake(site.url)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_refused_and_does_not_hang(server, site):
    cl.open_lake(site.url)
    with (
        multiprocessing.get_context("fork").Pool(1) as pool,
        pytest.raises(cl.UsageError, match="spawn"),
    ):
        pool.apply_async(cl.open_lake, [site.url]).get(timeout=120)


def test_a_url_whose_lake_would_vanish_is_refused(site):
    with pytest.raises(cl.UsageError, match="s3://"):
        cl.ingest(site.source, "memory:///lake")


def test_a_profile_gives_the_endpoint_of_keys_in_the_environment(tmp_path):
    (tmp_path / "config").write_text("[default]\nendpoint_url = http://127.0.0.1:9\n")
    with dummy_environment(), mock.patch("obstore.store.S3Store") as store:
        os.environ["AWS_CONFIG_FILE"] = str(tmp_path / "config")
        s3_connections.s3_connection("s3://bucket", None, writing=False)
    assert store.call_args.kwargs["endpoint"] == "http://127.0.0.1:9"


def test_a_job_names_a_refused_result_and_goes_on(server, site, tmp_path):
    refusals = [error_body("ExpiredToken")]
    server.meddle = lambda handler, seen: (
        seen.method == "PUT"
        and "cache/" in seen.path
        and refusals
        and handler.answer(400, refusals.pop())
    )
    job = (
        f'source = "{site.source}"\nlake = "s3://bucket/new"\nfields = "mass"\nsettle_seconds = 0\n'
    )
    job += "".join(f'[[statistics]]\nname = "power_spectrum"\nmesh = {n}\n' for n in (4, 6, 8))
    (tmp_path / "job.toml").write_text(job)
    with pytest.raises(cl.IngestError, match="ExpiredToken") as raised:
        cl.run_job(tmp_path / "job.toml")
    assert len(raised.value.report.failed) == 1
