"""A lake in an object store, served by moto on loopback."""

import json
import os
import secrets
from concurrent.futures import ThreadPoolExecutor

import boto3
import numpy as np
import pytest
from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends
from moto.server import ThreadedMotoServer

import camels_lake as cl
from benchmarks.moto_server import dummy_environment
from camels_lake.store.leases import Lease
from camels_lake.store.storage import Bucket
from tests.helpers.fetched_boxes import FetchedBoxes
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.handmade_snapshots import random_particles, run_folder, write_snapshot
from tests.helpers.plain_readers import assert_same_bits, only_data_folder, read_stored_snapshot
from tests.helpers.source_and_lake import gas_mass

pytestmark = pytest.mark.server

DM = random_particles(dm=200)


@pytest.fixture(scope="module")
def s3():
    """Start moto's S3 server with the bucket `lakes`, and yield a boto3 client for it."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with dummy_environment():
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        client = boto3.Session().client("s3")
        client.create_bucket(Bucket="lakes")
        yield client
    server.stop()


@pytest.fixture
def url(s3, release_root):
    """Write one snapshot to the release, and return the URL for a new lake in the bucket."""
    write_snapshot(run_folder(release_root), DM, pieces=2)
    return f"s3://lakes/{secrets.token_hex(4)}"


def objects(s3, url):
    """Return the bytes of each object of a lake by key, fetched without camels_lake."""
    listed = s3.list_objects_v2(Bucket="lakes", Prefix=url.removeprefix("s3://lakes/"))["Contents"]
    return {o["Key"]: s3.get_object(Bucket="lakes", Key=o["Key"])["Body"].read() for o in listed}


def test_a_bucket_gives_the_same_spectrum_as_a_disk(url, release_root, lake_root):
    spectra = []
    for lake in (url, lake_root):
        assert len(cl.ingest(release_root, lake).done) == 1
        spectra.append(cl.open_lake(lake).power_spectrum(mesh=8).values)
    assert (spectra[0] > 0).all()
    np.testing.assert_array_equal(*spectra)
    assert len(cl.ingest(release_root, url).skipped) == 1
    assert len(cl.verify(url, release_root).done) == 1


def test_a_cut_over_many_catalogs_in_a_bucket(url, release_root):
    groups = []
    for seed, count in enumerate((9, 5000, 30)):
        data = random_halos(count, seed)
        write_catalog(product_folder(release_root, "FOF_Subfind", f"CV_{seed}"), data)
        groups.append(data["Group"])
    cl.ingest(release_root, url, products="subfind")
    table = cl.open_lake(url).catalog("halos", "GroupPos", "Group_R_Crit200 > 700", units="code")
    expected = [group["GroupPos"][group["Group_R_Crit200"] > 700] for group in groups]
    np.testing.assert_array_equal(table.GroupPos, np.concatenate(expected))


def test_racing_writers_publish_all_their_fields_once(s3, url, release_root, lake_root):
    with ThreadPoolExecutor(2) as pool:
        fields = ["Velocities", "ParticleIDs"]
        list(pool.map(lambda name: cl.ingest(release_root, url, fields=name), fields))
    for key, data in objects(s3, url).items():
        path = lake_root / key.partition("/")[2]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    assert_same_bits(read_stored_snapshot(only_data_folder(lake_root)), DM)
    assert len(list(lake_root.rglob("Coordinates"))) == 1


def test_an_object_is_created_only_once(url):
    assert [Bucket(url).create("entry", data) for data in (b"first", b"second")] == [True, False]
    assert Bucket(url).read("entry") == b"first"


@pytest.mark.parametrize("kept", [None, 10, -3])
def test_a_lost_or_cut_shard_raises_until_it_is_repaired(s3, url, release_root, kept):
    cl.ingest(release_root, url, fields="mass")
    ((key, data),) = [item for item in objects(s3, url).items() if "Coordinates/c." in item[0]]
    s3.delete_object(Bucket="lakes", Key=key)
    if kept:
        s3.put_object(Bucket="lakes", Key=key, Body=data[:kept])
    with pytest.raises(cl.DamagedLakeError, match=key):
        cl.open_lake(url, cache=False).power_spectrum(mesh=8).compute()
    assert [o.action for o in cl.verify(url, release_root, repair=True).done] == ["repaired"]


def test_a_missing_bucket_is_named(url, release_root):
    with pytest.raises(cl.StorageError, match="s3://absent/lake"):
        cl.ingest(release_root, "s3://absent/lake")
    with pytest.raises(cl.MissingDataError, match=f"no lake at {url}"):
        cl.open_lake(url)


def test_a_size_limit_frees_a_bucket_but_not_what_is_leased(s3, url, tmp_path):
    site = FetchedBoxes(tmp_path, url)
    masses = {
        run: pytest.approx(site.write(run, seed)) for seed, run in enumerate(["CV_0", "CV_1"])
    }
    limit = site.limit(0)

    def task(run):
        with site.task(limit, run, 1):
            return float(site.open(run).apply(gas_mass, version=1))

    with Lease(site.storage, site.key(), 61, task=False), ThreadPoolExecutor() as pool:
        assert list(pool.map(task, masses)) == list(masses.values())
        assert {key.split("/")[4] for key in objects(s3, url) if "/c." in key} == {"CV_0"}
    limit.enforce(site.log)
    assert not [key for key in objects(s3, url) if "/c." in key or "/leases/" in key]
    assert float(site.open("CV_1").apply(gas_mass, version=1)) == masses["CV_1"]


def test_gc_and_drop_free_a_bucket(s3, url, release_root):
    def shards():
        return [key for key in objects(s3, url) if "/c." in key]

    cl.ingest(release_root, url, fields="mass")
    live, prefix = shards(), url.removeprefix("s3://lakes/")
    lazy = cl.open_lake(url).sel(run="CV_0", snapshot=61).particles("dm")
    spectrum = cl.open_lake(url).power_spectrum(mesh=8).values
    abandoned = f"{prefix}/data/A/L1/CV_9/snapshot_061-0123456789ab/PartType1/a b+c/c.0"
    neighbour = abandoned.replace(prefix, f"{prefix}2")
    for key in (abandoned, neighbour):
        s3.put_object(Bucket="lakes", Key=key, Body=b"half")
    assert cl.gc(url).files == 0
    assert cl.gc(url, grace=0).files == 1
    assert shards() == [*live, neighbour]
    cl.drop_particles(url)
    assert shards() == [neighbour]
    np.testing.assert_array_equal(cl.open_lake(url).power_spectrum(mesh=8).values, spectrum)
    with pytest.raises(cl.OutdatedError, match="Reopen"):
        lazy.compute()


def test_more_objects_than_a_page_are_listed_and_deleted(url):
    bucket, prefix = Bucket(url), url.removeprefix("s3://lakes/")
    for key in [*(f"folder/{number}" for number in range(1003)), "folder2/other"]:
        s3_backends[DEFAULT_ACCOUNT_ID]["aws"].put_object("lakes", f"{prefix}/{key}", b"")
    assert len(list(bucket.entries("folder"))) == 1003
    bucket.delete("folder")
    bucket.delete("folder")
    assert [entry.key for entry in bucket.entries("")] == ["folder2/other"]


def test_a_long_file_goes_up_in_parts_and_a_failed_one_leaves_none(s3, url):
    def failing():
        yield from parts
        raise cl.SourceError("damaged")

    bucket, parts = Bucket(url), [bytes([number]) * (3 << 20) for number in range(4)]
    with pytest.raises(cl.SourceError):
        bucket.write("failed", failing())
    bucket.write("long", parts)
    assert list(objects(s3, url).values()) == [b"".join(parts)]
    assert not s3.list_multipart_uploads(Bucket="lakes").get("Uploads")


def test_a_prefix_is_taken_as_it_is_written_and_somebodys_files_are_left(s3, url, release_root):
    odd = f"{url}/é +%41~[1]"
    s3.put_object(Bucket="lakes", Key=f"{odd.removeprefix('s3://lakes/')}/", Body=b"")
    cl.ingest(release_root, odd, fields="mass")
    assert f"{odd.removeprefix('s3://lakes/')}/lake.json" in objects(s3, url)
    assert (len(cl.verify(odd).done), cl.gc(odd, grace=0).notes) == (1, [])
    with pytest.raises(cl.UsageError, match="neither a lake nor empty"):
        cl.ingest(release_root, url)


def test_a_tag_and_the_listing_in_a_bucket(s3, url, release_root):
    def spectrum(at=None):
        return cl.open_lake(url, at=at, cache=False).power_spectrum(mesh=8).values.tobytes()

    def listed_groups():
        found = objects(s3, url)
        files = [json.loads(data) for key, data in found.items() if "/listing/" in key]
        groups = [group for file in files for group in file["groups"]["PartType1"]]
        assert all(f"{url.rpartition('/')[2]}/{group}/zarr.json" in found for group in groups)
        return groups

    cl.ingest(release_root, url)
    before, first = spectrum(), listed_groups()
    cl.tag(url, "paper")
    write_snapshot(run_folder(release_root), random_particles(dm=200, seed=5), pieces=2)
    cl.ingest(release_root, url)
    assert spectrum() != before and [] != listed_groups() != first
    assert cl.drop_particles(url, force=True).spared == cl.gc(url, grace=0).spared != {}
    assert spectrum("paper") == before
    assert not listed_groups() and len(cl.verify(url).done) == 2
    cl.untag(url, "paper")
    cl.gc(url, grace=0)
    assert not any("/c." in key for key in objects(s3, url))


def test_sql_reads_a_lake_in_a_bucket(url, release_root):
    groups = random_halos()["Group"]
    for run in ("CV_0", "CV_1"):
        write_catalog(product_folder(release_root, "FOF_Subfind", run))
    cl.ingest(release_root, url, products="subfind", progress=False)
    found = cl.open_lake(url).sql("select sum(GroupLen) from halos where GroupMass > 1e12")
    assert found.fetchall() == [(2 * groups["GroupLen"][groups["GroupMass"] > 100].sum(),)]
