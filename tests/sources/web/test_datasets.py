"""Only the chosen columns of remote snapshots and catalogs are fetched, and they are right."""

import os
import re
from collections import Counter

import h5py
import numpy as np
import pytest

import camels_lake as cl
from benchmarks import tng_files
from camels_lake.schema.column_choice import ALL_COLUMNS, ColumnChoice
from camels_lake.sources.files import FileSet
from camels_lake.sources.products.snapshot import probe_snapshot, read_snapshot
from camels_lake.sources.readers import REMOTE_DATASETS, fetch_files, read_tables
from camels_lake.sources.web import estimates, hdf5_layouts
from camels_lake.sources.web.datasets import fetch_datasets
from camels_lake.sources.web.estimates import estimate_fetch
from camels_lake.sources.web.server import WebServer
from tests.helpers.handmade_snapshots import random_particles, run_folder, write_snapshot
from tests.helpers.web_server import serve_folder

pytestmark = pytest.mark.server

MASS = ColumnChoice.of_particle_fields(["Masses"])
HALO_MASS = "Group_M_Crit200"
SMALL_CHUNKS = {"compression": "gzip", "shuffle": True, "chunks": True}
STORAGE = {
    "contiguous": {"storage": None},
    "one chunk": {},
    "many chunks": {"storage": SMALL_CHUNKS},
    "new format": {"storage": SMALL_CHUNKS, "libver": "latest"},
    "new groups": {"storage": None, "track_order": True},
    "filter of h5py": {"storage": {"compression": "lzf"}},
    "user block": {"storage": None, "userblock_size": 512},
}


def remote(server, paths, source=None):
    """Return the set of some files below a server's folder, as it is on that server."""
    source = source or WebServer(server.url)
    urls = tuple(source.root / path.relative_to(server.root) for path in paths)
    pieces = tuple(range(len(urls)))
    return FileSet(urls, pieces=pieces, filesystem=source, is_read_in_part=True)


def columns_of(files, choice, scratch):
    """Return the values of the chosen columns of a snapshot, by their datasets' names."""
    tables = read_snapshot(files, choice).tables.values()
    return {
        column.name: np.concatenate(
            [rows for _, part in column.segments for _, rows in part.read_parts(scratch)]
        )
        for table in tables
        for column in table.columns.values()
    }


def assert_as_in_files(columns, paths):
    """Assert that columns have the values that h5py reads. Return their stored bytes."""
    stored = 0
    for name, values in columns.items():
        parts = []
        for path in paths:
            with h5py.File(path) as file:
                if name in file:
                    parts.append(file[name][:])
                    stored += file[name].id.get_storage_size()
        np.testing.assert_array_equal(values, np.concatenate(parts), strict=True)
    assert columns
    return stored


def check_snapshot(server, paths, scratch, choice=MASS, source=None):
    """Fetch and compare columns, which must take no request to read. Return their stored bytes."""
    with fetch_files("snapshot", remote(server, paths, source), choice, scratch) as files:
        requests = len(server.seen)
        stored = assert_as_in_files(columns_of(files, choice, scratch), paths)
        assert len(server.seen) == requests
    assert not list(scratch.iterdir())
    return stored


def data_bytes(server):
    """Return the bytes of HDF5 files that the server has sent."""
    return sum(size for path, size in server.sent if path.endswith(".hdf5"))


def requests_per_file(server):
    """Return the number of requests for each HDF5 file, in order of the files' names."""
    counts = Counter(seen.path for seen in server.seen if seen.path.endswith(".hdf5"))
    return [counts[path] for path in sorted(counts)]


def size_of(paths):
    return sum(path.stat().st_size for path in paths)


def write_box(server, run="CV_0", **options):
    """Write a snapshot of 2 x 24^3 with all of TNG's fields at z = 1, and return its files."""
    options = {"pieces": 2, "number": 61, "a": 0.5} | options
    return tng_files.write_snapshot(run_folder(server.root, run, volume="L50n512"), 24, **options)


def write_catalogs(server, runs, **options):
    """Write catalogs with all of TNG's fields at z = 1, and return all their files."""
    folder = server.root / "FOF_Subfind/IllustrisTNG/L50n512/CV"
    options = {"number": 61, "a": 0.5} | options
    return [
        path
        for run in range(runs)
        for path in tng_files.write_catalog(folder / f"CV_{run}", 8000, seed=run, **options)
    ]


@pytest.mark.parametrize("kind", STORAGE)
def test_columns_are_right_whatever_their_storage(server, tmp_path, kind):
    paths = write_box(server, **STORAGE[kind])
    stored = check_snapshot(server, paths, tmp_path / "scratch")
    if kind != "user block":  # whose offsets are unreliable, so that it comes whole
        assert data_bytes(server) < stored + 400_000 < size_of(paths) / 2


def test_an_index_of_many_chunks_takes_one_request_for_each_level(server, tmp_path):
    def tiny_chunks(rows):
        return {"chunks": (16, *rows.shape[1:])}

    paths = write_snapshot(
        run_folder(server.root), random_particles(dm=20_000), storage=tiny_chunks
    )
    check_snapshot(server, paths, tmp_path / "scratch")
    assert len(server.seen) <= 8  # The index of each dataset has over 20 nodes.


@pytest.mark.parametrize("answer", ["first", "whole"])
def test_a_server_of_single_ranges_gives_the_same_columns(server, tmp_path, answer):
    server.several_ranges = answer
    check_snapshot(server, write_box(server), tmp_path / "scratch")


def test_a_server_without_ranges_sends_each_file_once(server, tmp_path):
    server.ranges, source, paths = False, WebServer(server.url), write_box(server)
    for choice in (MASS, ColumnChoice(frozenset(["PartType0/Density"]))):
        check_snapshot(server, paths, tmp_path / "scratch", choice, source)
    whole = [seen.path for seen in server.seen if seen.method == "GET"]
    assert whole[0] == whole[1] or whole[0] == whole[2]  # the look at a start, which is broken off
    assert len(whole) == 1 + len(paths)


def test_small_files_come_whole_and_once(server, tmp_path, monkeypatch):
    monkeypatch.setattr(estimates, "LEAST_SAVING", 256 << 10)
    paths = write_snapshot(run_folder(server.root), random_particles(gas=2000), pieces=2)
    source = WebServer(server.url)
    for choice in (MASS, ColumnChoice(frozenset(["PartType0/Density"]))):
        check_snapshot(server, paths, tmp_path / "scratch", choice, source)
    assert (requests_per_file(server), data_bytes(server)) == ([2, 2], size_of(paths))


def test_a_wrong_prediction_changes_no_value(server, tmp_path, monkeypatch):
    moved = hdf5_layouts.Prediction.moved
    monkeypatch.setattr(
        hdf5_layouts.Prediction, "moved", lambda *a: [(x + 9999, y + 9999) for x, y in moved(*a)]
    )
    monkeypatch.setattr(hdf5_layouts.Prediction, "values", lambda *_: [(50_000, 90_000)])
    check_snapshot(server, write_box(server, storage=None, pieces=3), tmp_path / "scratch")


def test_a_column_that_was_not_foreseen_is_fetched_when_it_is_read(server, tmp_path):
    files = remote(server, paths := write_box(server, storage=None))
    with fetch_datasets(files, REMOTE_DATASETS["snapshot"](files, MASS), tmp_path) as fetched:
        assert_as_in_files(columns_of(fetched, ALL_COLUMNS, tmp_path), paths)


def test_a_look_at_a_snapshot_asks_only_for_its_first_piece(server):
    paths = write_box(server, storage=None)
    files = remote(server, paths)
    assert probe_snapshot(files).a == 0.5
    assert requests_per_file(server) == [1]
    column = read_snapshot(files, MASS, sample=True).tables["PartType1"].columns["Coordinates"]
    assert column.stored_bytes == 12 * column.rows > 0
    [first_look] = requests_per_file(server)
    assert first_look <= 3
    other_run = write_box(server, "CV_1", storage=None)
    read_snapshot(remote(server, other_run, files.filesystem), MASS, sample=True)
    read_snapshot(files, MASS, sample=True)
    assert requests_per_file(server) == [first_look, 2]


@pytest.mark.parametrize(("storage", "typical"), [(None, 2), (tng_files.AREPO_FILTERS, 3)])
def test_a_column_of_catalogs_takes_few_requests(server, lake_root, monkeypatch, storage, typical):
    monkeypatch.setenv("CAMELS_LAKE_CONNECTIONS", "1")
    paths = write_catalogs(server, 2, pieces=4, storage=storage)
    options = {"fields": HALO_MASS, "z": 1, "progress": False}
    planned = cl.ingest(server.url, lake_root, dry_run=True, **options)
    server.seen.clear()
    server.sent.clear()
    report = cl.ingest(server.url, lake_root, **options)
    assert report.total("bytes_read") == data_bytes(server) < size_of(paths) / 10
    assert planned.total("bytes_read") == pytest.approx(data_bytes(server), rel=0.4)
    assert planned.scratch_bytes <= planned.total("bytes_read")
    assert np.median(requests_per_file(server)) == typical
    assert {seen.method for seen in server.seen} == {"GET"}
    assert len(cl.verify(lake_root, server.root).done) == 2


def test_added_fields_fetch_no_stored_column(server, lake_root):
    paths = write_box(server, storage=None)
    options = {"z": 1, "progress": False}
    planned = cl.ingest(server.url, lake_root, fields="mass", dry_run=True, **options)
    server.sent.clear()
    report = cl.ingest(server.url, lake_root, fields="mass", **options)
    assert report.total("bytes_read") == data_bytes(server)
    assert planned.total("bytes_read") == pytest.approx(data_bytes(server), rel=0.2)
    server.seen.clear()
    assert not cl.ingest(server.url, lake_root, fields="mass", **options).done
    assert {seen.method for seen in server.seen if ".hdf5" in seen.path} == {"HEAD"}
    [outcome] = cl.ingest(server.url, lake_root, fields="Density", **options).done
    assert outcome.action == "extended"
    for path in paths:
        with h5py.File(path) as file:
            stored = file["PartType1/Coordinates"].id
            middle = stored.get_offset() + stored.get_storage_size() // 2
        asked = (s.headers.get("Range", "") for s in server.seen if s.path.endswith(path.name))
        spans = re.findall(r"(\d+)-(\d+)", ",".join(asked))
        assert spans and not any(int(first) <= middle <= int(last) for first, last in spans)
    server.sent.clear()
    assert cl.verify(lake_root, server.url).done
    assert data_bytes(server) < size_of(paths) / 2


def test_a_change_before_any_request_is_detected(server, tmp_path):
    [path] = write_box(server, pieces=1)
    check_snapshot(server, [path], tmp_path / "scratch")
    for request in range(2, len(server.seen) + 1):

        def touch(handler, seen, request=request):
            if len(server.seen) == request:
                os.utime(path, (request, request))

        server.seen.clear()
        server.meddle = touch
        with pytest.raises(cl.SourceError, match=f"{path.name} changed while"):
            check_snapshot(server, [path], tmp_path / "scratch")


def test_faults_at_every_other_request_change_nothing(server, tmp_path):
    def meddle(handler, seen):
        fault = len(server.seen) % 6
        if fault in (1, 3):
            handler.answer(429 if fault == 1 else 503, headers={"Retry-After": "2"})
        elif fault == 5:
            handler.send_file(server.root / seen.path, 3000)
        return fault % 2

    server.meddle = meddle
    check_snapshot(server, write_box(server), tmp_path / "scratch")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:200_000], "it is truncated"),
        (lambda data: bytes(len(data)), "it is not an HDF5 file"),
        (lambda data: data[:40_000] + bytes(len(data) - 40_000), "Cannot read"),
    ],
)
def test_a_damaged_piece_is_named_by_its_url(server, lake_root, damage, message):
    paths = write_box(server)
    paths[1].write_bytes(damage(paths[1].read_bytes()))
    with pytest.raises(cl.IngestError, match=message) as caught:
        cl.ingest(server.url, lake_root, fields="mass", z=1, progress=False)
    assert server.url + str(paths[1].relative_to(server.root)) in str(caught.value)


def test_the_estimate_follows_the_rules_for_whole_files():
    part = estimate_fetch(16, 10**9, 10**8)
    assert 10**8 < part.bytes < 1.05 * 10**8 and part.requests < 16 * 4 and not part.is_whole
    wholes = [(16, 10**9, None), (16, 10**9, 10**8, 0), (16, 10**9, 95 * 10**7), (16, 10**6, 10)]
    for arguments in [*wholes, (16, 10**8, 10, 1)]:
        assert estimate_fetch(*arguments)[::2] == (arguments[1], True)


@pytest.mark.usefixtures("server")
def test_snapshots_of_real_codes(shared_data, tmp_path):
    arepo = sorted(shared_data.glob("arepo/Sims/*/*/*/*/snapdir_011"))
    sets = [sorted(folder.glob("*.hdf5")) for folder in arepo]
    for pattern in ("arepo/Sims/*_DM/**/snap*_011.hdf5", "swift/**/*.hdf5", "gadget4/*.hdf5"):
        sets += [[path] for path in shared_data.glob(pattern)]
    assert len(sets) >= 5
    with serve_folder(shared_data) as server:
        source = WebServer(server.url)
        for paths in sets:
            server.sent.clear()
            check_snapshot(server, paths, tmp_path / "scratch", source=source)
            assert data_bytes(server) < 0.8 * size_of(paths)


@pytest.mark.usefixtures("server")
def test_catalogs_of_real_codes(shared_data, tmp_path):
    choice = ColumnChoice(frozenset([f"Group/{HALO_MASS}", "Subhalo/SubhaloPos"]))
    trees = shared_data / "arepo/FOF_Subfind"
    sets = [sorted(trees.glob("*/**/groups_011.*.hdf5")), list(trees.glob("*/**/groups_011.hdf5"))]
    with serve_folder(shared_data) as server:
        for paths in sets:
            with fetch_files("subfind", remote(server, paths), choice, tmp_path) as files:
                tables = read_tables("subfind", files, choice).tables
                fields = {f"{t}/{n}": np.asarray(v) for t in tables for n, v in tables[t].items()}
            assert fields.keys() == choice.columns
            assert_as_in_files(fields, paths)
