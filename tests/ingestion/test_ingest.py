"""What goes into a lake comes out bit for bit, however it was stored and however often asked."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import h5py
import hdf5plugin
import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from camels_lake.ingestion.conversion import convert, dispatch, particle_tables
from camels_lake.sources import reorder
from camels_lake.sources.files import SourceFolder
from camels_lake.sources.filesystem import DISK
from camels_lake.sources.formats import hdf5_segments
from camels_lake.sources.products.snapshot import find_snapshots, read_snapshot
from camels_lake.store.arrays import columns
from camels_lake.store.storage import Folder
from tests.helpers.handmade_snapshots import (
    BOX,
    SNAPSHOT,
    random_particles,
    run_folder,
    write_snapshot,
)
from tests.helpers.plain_readers import (
    assert_same_bits,
    data_folders,
    file_states,
    log_records,
    only_data_folder,
    read_manifest,
    read_source,
    read_stored_snapshot,
)
from tests.helpers.small_lakes import thread_limit

DM = random_particles(dm=100)
GZIP = {"compression": "gzip", "shuffle": True}
BLOSC = dict(hdf5plugin.Blosc("zstd", 5, hdf5plugin.Blosc.BITSHUFFLE))


def chunked(height, width=None, **options):
    """Return a function that gives h5py's options for storing an array in chunks of this shape."""

    def storage(rows):
        across = [min(width or size, size) for size in rows.shape[1:]]
        return {"chunks": (height, *across), "maxshape": (None, *rows.shape[1:]), **options}

    return storage


STORAGES = {
    "contiguous": {},
    "raw chunks": chunked(7),
    "gzip": chunked(16, compression="gzip"),
    "arepo": lambda rows: {"chunks": rows.shape, "fletcher32": True, **GZIP},
    "split components": chunked(9, 2, **GZIP),
    "chunks longer than the data": chunked(1000, **GZIP),
    "shuffle alone": chunked(16, shuffle=True),
    "fletcher alone": chunked(16, fletcher32=True),
    "lzf": chunked(16, compression="lzf"),
    "blosc": chunked(64, **BLOSC),
    "blosc that gives up": chunked(2, **BLOSC),
    "zstd": chunked(16, **hdf5plugin.Zstd()),
    "big-endian": lambda rows: {"dtype": rows.dtype.newbyteorder(">")},
    "big-endian gzip": lambda rows: {"dtype": rows.dtype.newbyteorder(">"), **GZIP},
}


def actions(report):
    """Return the sorted actions of a report's outcomes."""
    return sorted(outcome.action for outcome in report.outcomes)


@pytest.fixture
def round_trip(release_root, lake_root):
    """Return a check that particles written to a source come out of the lake bit for bit."""

    def round_trip(data, **writing):
        write_snapshot(run_folder(release_root), data, **writing)
        cl.ingest(release_root, lake_root)
        assert_same_bits(read_stored_snapshot(only_data_folder(lake_root)), data)

    return round_trip


@pytest.mark.parametrize("storage", STORAGES)
def test_every_kind_of_hdf5_storage_reads_back(round_trip, storage):
    round_trip(DM, pieces=2, storage=STORAGES[storage])


def test_all_types_read_back_with_pieces_in_numeric_order(round_trip):
    round_trip(random_particles(gas=60, dm=80, tracers=30, stars=20, bh=2), pieces=12)


@pytest.mark.parametrize("storage", ["contiguous", "split components"])
def test_unknown_fields_keep_every_bit_pattern(round_trip, lake_root, storage):
    noise = np.random.default_rng(0).bytes(100 * 8 * 40)
    shapes = {"f2": (), "f4": (40,), "f8": (2, 3), "i1": (), "i2": (1,), "u4": (), "i8": ()}
    odd = {
        f"Odd_{code}": np.frombuffer(noise, code, 100 * int(np.prod(row))).reshape(100, *row)
        for code, row in shapes.items()
    }
    odd["Special"] = np.resize(np.array([np.nan, -np.nan, np.inf, -0.0, 1e-45], "f4"), 100)
    odd |= {"Flag": odd["Odd_i1"] > 0, "Zeros": np.zeros(100, "f4")}
    round_trip({"PartType1": DM["PartType1"] | odd}, storage=STORAGES[storage])
    dm = cl.open_lake(lake_root).particles("dm", ["Odd_u4"], units="physical")
    assert dm.Odd_u4.units == "unknown"
    np.testing.assert_array_equal(dm.Odd_u4, odd["Odd_u4"][dm.source_row])


@pytest.mark.parametrize("seed", range(12))
def test_any_pieces_and_chunks_read_back_in_any_memory(round_trip, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(hdf5_segments, "PART_BYTES", int(rng.choice([100, 1000, 1 << 20])))
    monkeypatch.setattr(hdf5_segments, "LARGEST_IN_MEMORY", int(rng.choice([0, 1 << 20])))
    monkeypatch.setattr(reorder, "IN_MEMORY_BYTES", int(rng.choice([0, 1 << 20])))
    filters = [{}, GZIP, {"compression": "gzip", "fletcher32": True}, BLOSC]

    def storage(rows):
        options = filters[rng.integers(len(filters))]
        return chunked(int(rng.integers(1, 90)), int(rng.integers(1, 4)), **options)(rows)

    data = random_particles(
        dm=int(rng.integers(1, 300)), tracers=int(rng.integers(0, 9)), seed=seed
    )
    round_trip(data, pieces=int(rng.integers(1, 6)), storage=storage)


def test_a_large_node_converts_several_columns_at_once(round_trip, monkeypatch):
    barrier, write = Barrier(2, timeout=30), particle_tables.write_column

    def meeting(storage, path, *arguments):
        if path.endswith(("PartType1/ParticleIDs", "PartType1/Velocities")):
            barrier.wait()
        return write(storage, path, *arguments)

    monkeypatch.setattr(particle_tables, "write_column", meeting)
    with thread_limit(8):
        round_trip(random_particles(gas=500, dm=700), pieces=3)


def test_a_large_node_reserves_no_memory_for_columns_that_are_not_there(release_root):
    write_snapshot(run_folder(release_root), random_particles(dm=700))
    [files] = find_snapshots(SourceFolder.listed(DISK, run_folder(release_root)), None)
    with thread_limit(128):
        assert reorder.columns_at_once(read_snapshot(files).tables["PartType1"]) == 3


def test_a_box_beyond_memory_goes_through_scratch_into_many_shards(
    round_trip, release_root, lake_root, monkeypatch
):
    monkeypatch.setattr(reorder, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(reorder, "BUCKET_ROWS", 3 * columns.CHUNK_ROWS)
    monkeypatch.setattr(hdf5_segments, "LARGEST_IN_MEMORY", 0)
    monkeypatch.setattr(hdf5_segments, "PART_BYTES", 1 << 18)
    monkeypatch.setattr(columns, "_CHUNKS_PER_SHARD", 16)
    rows = 17 * columns.CHUNK_ROWS + 5
    positions = np.random.default_rng(0).integers(0, BOX, (rows, 3)).astype("f4")
    one_chunk = {"chunks": (rows // 2, 3), "compression_opts": 1, **GZIP}
    round_trip({"PartType1": {"Coordinates": positions}}, pieces=2, storage=one_chunk)
    assert sorted(path.name for path in lake_root.rglob("Coordinates/c.*")) == ["c.0.0", "c.1.0"]
    assert list((lake_root / "scratch").iterdir()) == []
    assert actions(cl.verify(lake_root, release_root)) == ["verified"]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_rows_are_in_stable_cell_order_with_x_slowest(round_trip, lake_root, dtype):
    positions = random_particles(dm=4000)["PartType1"]["Coordinates"].astype(dtype)
    positions[:4] = [[BOX, 1, 1], [-1, 1, BOX + 1], [0, 0, 0], [0, 0, 0]]
    round_trip({"PartType1": {"Coordinates": positions}, **random_particles(tracers=9)})
    dm = xr.open_zarr(only_data_folder(lake_root) / "PartType1")
    shape = dm.cell_offsets.attrs["cells"]
    assert min(shape) > 1
    cells = np.ravel_multi_index((positions.astype("f8") % BOX / BOX * shape).astype(int).T, shape)
    np.testing.assert_array_equal(dm.source_row, np.argsort(cells, kind="stable"))
    counts = np.bincount(cells, minlength=np.prod(shape))
    np.testing.assert_array_equal(dm.cell_offsets, [0, *counts.cumsum()])
    tracers = xr.open_zarr(only_data_folder(lake_root) / "PartType3")
    np.testing.assert_array_equal(tracers.source_row, np.arange(9))


def test_a_type_may_be_missing_from_the_first_piece_or_from_all(round_trip, lake_root):
    data = random_particles(dm=10, stars=1)
    round_trip(data, pieces=2)
    assert read_manifest(only_data_folder(lake_root))["sources"][0]["rows"][4] == 0
    lake = cl.open_lake(lake_root)
    assert lake.particles("stars").Coordinates.shape == (1, 3)
    gas = lake.particles("gas", ["Coordinates", "ParticleIDs"])
    assert (gas.Coordinates.shape, gas.ParticleIDs.dtype) == ((0, 3), "u8")


def test_a_merged_file_may_keep_its_old_piece_count_and_lack_the_high_word(round_trip):
    round_trip(DM, header={"NumFilesPerSnapshot": 16, "NumPart_Total_HighWord": None})


def test_hdf5_attributes_are_stored(release_root, lake_root):
    header = {"Git_commit": np.bytes_(b"1a4\xff"), "Note": "é", "Odd": np.float32("nan"), "No": ""}
    paths = write_snapshot(
        run_folder(release_root), random_particles(dm=4, bh=1), pieces=2, header=header
    )
    with h5py.File(paths[0], "r+") as first, h5py.File(paths[1], "r+") as second:
        first.attrs["Creator"] = "us"
        first.create_group("Config").attrs.update(COOLING=np.bytes_(b""), NONE=h5py.Empty("f4"))
        first["PartType1/Velocities"].attrs.update(a_scaling=1.0, scale_factor=0.5)
        second["PartType5"].attrs["Seeded"] = 3
        expected = dict(first["Header"].attrs)
    report = cl.ingest(release_root, lake_root)
    assert "PartType1/Velocities: a_scaling is 1.0 in the file, but 0.5 is used." in report.notes
    stored = cl.open_lake(lake_root).box().source_header
    assert stored.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_array_equal(stored[name], value, strict=True)
    tree = xr.open_datatree(only_data_folder(lake_root), engine="zarr")
    assert (tree.attrs["/"], tree.attrs["Config"]["COOLING"]) == ({"Creator": "us"}, "")
    assert (tree.attrs["Header"]["Time"], tree["PartType5"].attrs["Seeded"]) == (0.5, 3)
    dm = tree["PartType1"]
    assert dm.Velocities.a_scaling == 1
    velocities = read_source(paths)["PartType1"]["Velocities"]
    np.testing.assert_array_equal(dm.Velocities, velocities[dm.source_row])


def test_ingesting_again_changes_nothing_and_the_source_is_never_touched(release_root, lake_root):
    write_snapshot(run_folder(release_root), DM, pieces=2)
    source = file_states(release_root)
    assert actions(cl.ingest(release_root, lake_root)) == ["ingested"]
    lake = file_states(lake_root)
    assert actions(cl.ingest(release_root, lake_root)) == ["unchanged"]
    assert actions(cl.ingest(release_root, lake_root, fields="mass")) == ["unchanged"]
    cl.verify(lake_root, release_root, repair=True)
    assert (file_states(release_root), file_states(lake_root)) == (source, lake)


def test_touched_files_are_compared_once_and_not_converted(release_root, lake_root):
    (path,) = write_snapshot(run_folder(release_root), DM)
    cl.ingest(release_root, lake_root)
    os.utime(path, (1, 1))
    for _ in range(2):
        assert actions(cl.ingest(release_root, lake_root)) == ["unchanged"]
    assert (len(log_records(lake_root)), len(list(lake_root.rglob("Coordinates")))) == (2, 1)
    assert_same_bits(read_stored_snapshot(only_data_folder(lake_root)), DM)


def correct_value(file):
    file["PartType1/Velocities"][7, 1] += 1


def correct_attribute(file):
    file["PartType1/Velocities"].attrs["to_cgs"] = 1e5


def correct_cosmology(file):
    file["Header"].attrs["Omega0"] = 0.4


def add_field(file):
    file["PartType1/Potential"] = np.ones(100, "f4")


@pytest.mark.parametrize(
    "correct", [correct_value, correct_attribute, correct_cosmology, add_field]
)
def test_a_corrected_source_replaces_every_stored_field(release_root, lake_root, correct):
    paths = write_snapshot(run_folder(release_root), DM)
    cl.ingest(release_root, lake_root)
    earlier = only_data_folder(lake_root)
    with h5py.File(paths[0], "r+") as file:
        correct(file)
        omega = file["Header"].attrs["Omega0"]
    assert actions(cl.ingest(release_root, lake_root, fields="mass")) == ["replaced"]
    assert_same_bits(read_stored_snapshot(only_data_folder(lake_root)), read_source(paths))
    assert cl.open_lake(lake_root).index.Omega0.item() == omega
    assert_same_bits(read_stored_snapshot(earlier), DM)  # for those who are still reading it


@pytest.mark.parametrize("together", [True, False])
def test_one_run_never_mixes_two_simulations(release_root, lake_root, together):
    folder = run_folder(release_root)
    write_snapshot(folder, DM, number=44, a=1 / 3)
    write_snapshot(folder, DM)
    if not together:
        cl.ingest(release_root, lake_root)
    (stray,) = write_snapshot(folder, DM, number=90, a=1.0, header={"Omega0": 0.4})
    with pytest.raises(cl.IngestError, match=f"{stray} has Omega0 = 0.4, but the other"):
        cl.ingest(release_root, lake_root, snapshot=None if together else 90)
    index = cl.open_lake(lake_root).index
    assert (index.snapshot.values.tolist(), index.Omega0.item()) == ([44, SNAPSHOT], 0.3)


def test_fields_are_added_without_rewriting_any(release_root, lake_root):
    data = random_particles(dm=40, tracers=5, stars=10)
    write_snapshot(run_folder(release_root), data, pieces=2)
    stored_fields = {"Coordinates", "Masses", "GFM_StellarFormationTime"}
    assert actions(cl.ingest(release_root, lake_root, fields="mass")) == ["ingested"]
    for added in (["Velocities", "TracerID"], None):
        expected = {
            k: {n: v[n] for n in v.keys() & stored_fields}
            for k, v in data.items()
            if v.keys() & stored_fields
        }
        assert_same_bits(read_stored_snapshot(only_data_folder(lake_root)), expected)
        assert not cl.open_lake(lake_root).index.all_fields.any()
        before = file_states(lake_root / "data")
        assert actions(cl.ingest(release_root, lake_root, fields=added)) == ["extended"]
        assert before.items() < file_states(lake_root / "data").items()
        stored_fields.update(added or ())
    assert_same_bits(read_stored_snapshot(only_data_folder(lake_root)), data)
    assert len(list(lake_root.rglob("PartType1/Coordinates"))) == 1
    assert cl.open_lake(lake_root).index.all_fields.all()
    assert actions(cl.verify(lake_root, release_root)) == ["verified"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fields": "Velocitys"}, "Did you mean 'Velocities'"),
        ({"products": "snapshots"}, "Did you mean 'snapshot'"),
        ({"snapshot": 91}, "from 0 to 90"),
        ({"snapshot": 90, "z": 0}, "not by both"),
    ],
)
def test_a_wrong_option_is_refused_before_any_writing(release_root, lake_root, options, cause):
    write_snapshot(run_folder(release_root), DM)
    with pytest.raises(cl.UsageError, match=cause):
        cl.ingest(release_root, lake_root, **options)
    assert not lake_root.exists()


def test_a_folder_of_other_files_never_becomes_a_lake(release_root):
    (path,) = write_snapshot(run_folder(release_root), DM)
    before = file_states(release_root)
    for lake, cause in ((release_root, "neither a lake nor empty"), (path, "is a file")):
        with pytest.raises(cl.UsageError, match=cause):
            cl.ingest(release_root, lake)
    assert file_states(release_root) == before


def test_a_dry_run_estimates_bytes_and_files(release_root, lake_root):
    data = random_particles(dm=6000, tracers=100)
    write_snapshot(run_folder(release_root), data, pieces=3, storage=STORAGES["arepo"])
    foretold = cl.ingest(release_root, lake_root, dry_run=True)
    assert not lake_root.exists()
    done = cl.ingest(release_root, lake_root)
    assert foretold.total("files_read") == done.total("files_read") == 3
    assert done.total("files_written") == len(file_states(lake_root / "data"))
    for quantity in ("bytes_read", "bytes_written", "files_written"):
        assert foretold.total(quantity) == pytest.approx(done.total(quantity), rel=0.1)


def test_a_job_too_large_for_the_disk_is_refused(release_root, lake_root, monkeypatch):
    write_snapshot(run_folder(release_root), DM)
    usage = shutil.disk_usage(release_root)._replace(free=3000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "has 3.0 kB free" in repr(cl.ingest(release_root, lake_root, dry_run=True))
    with pytest.raises(cl.ResourceError, match=r"would write about 4\.\d kB"):
        cl.ingest(release_root, lake_root)
    assert not lake_root.exists()
    assert actions(cl.ingest(release_root, lake_root, fields="mass")) == ["ingested"]


def test_a_disk_that_fills_up_leaves_no_half_snapshot(release_root, lake_root, monkeypatch):
    write_snapshot(run_folder(release_root), DM)
    write = Folder.write

    def fill_up(parts):
        yield from parts
        raise OSError(28, "No space left on device")

    def write_until_full(self, key, parts):
        write(self, key, fill_up(parts) if "Velocities" in key else parts)

    monkeypatch.setattr(Folder, "write", write_until_full)
    with pytest.raises(cl.IngestError, match=r"Cannot write .*Velocities.*No space left"):
        cl.ingest(release_root, lake_root)
    assert list(file_states(lake_root)) == [lake_root / "lake.json"]


def test_a_source_that_changes_while_it_is_read_is_refused(release_root, lake_root, monkeypatch):
    (path,) = write_snapshot(run_folder(release_root), DM)
    write_table = convert.write_particle_table
    monkeypatch.setattr(
        convert, "write_particle_table", lambda *a: os.utime(path, (1, 1)) or write_table(*a)
    )
    with pytest.raises(cl.IngestError, match="changed while they were being read"):
        cl.ingest(release_root, lake_root)
    assert not data_folders(lake_root)


DIES_BEFORE_ITS_SECOND_COMMIT = """
import os, signal, sys
import camels_lake as cl
link = os.link
os.link = lambda a, b: os.kill(os.getpid(), signal.SIGKILL) if b.stem.endswith("1") else link(a, b)
cl.ingest(*sys.argv[1:])
"""


def test_a_killed_job_resumes(release_root, lake_root):
    for number in range(3):
        write_snapshot(
            run_folder(release_root, f"CV_{number}"), random_particles(dm=20, seed=number)
        )
    script = [sys.executable, "-c", DIES_BEFORE_ITS_SECOND_COMMIT, release_root, lake_root]
    assert subprocess.run(script, check=False).returncode == -signal.SIGKILL
    assert cl.open_lake(lake_root).index.present.sum() == 1
    assert actions(cl.ingest(release_root, lake_root)) == ["ingested", "ingested", "unchanged"]
    for number, (_, folder) in enumerate(sorted(data_folders(lake_root).items())):
        assert_same_bits(read_stored_snapshot(folder), random_particles(dm=20, seed=number))
    assert actions(cl.verify(lake_root)) == ["verified"] * 3


def test_racing_writers_keep_each_others_fields(release_root, lake_root, monkeypatch):
    write_snapshot(run_folder(release_root), DM)
    barrier, write_table = Barrier(2, timeout=60), convert.write_particle_table

    def write_together(storage, folder, source, previous, *rest):
        if previous is None:
            barrier.wait()
        return write_table(storage, folder, source, previous, *rest)

    monkeypatch.setattr(convert, "write_particle_table", write_together)
    with ThreadPoolExecutor(2) as pool:
        fields = ["Velocities", "ParticleIDs"]
        jobs = [pool.submit(cl.ingest, release_root, lake_root, fields=name) for name in fields]
    assert sorted(actions(job.result()) for job in jobs) == [["extended"], ["ingested"]]
    assert_same_bits(read_stored_snapshot(only_data_folder(lake_root)), DM)
    assert len(list(lake_root.rglob("Coordinates"))) == 1


def test_losing_the_race_for_a_run_still_ingests_its_aliases(release_root, lake_root, monkeypatch):
    fiducial = run_folder(release_root, "1P_p1_0")
    write_snapshot(fiducial, DM)
    fiducial.with_name("1P_p2_0").symlink_to(fiducial.name)

    def overtaken(*arguments, **options):
        monkeypatch.undo()
        cl.ingest(fiducial, lake_root)
        return convert.convert(*arguments, **options)

    monkeypatch.setattr(dispatch, "convert", overtaken)
    assert actions(cl.ingest(release_root, lake_root)) == ["ingested", "unchanged"]
    assert len(data_folders(lake_root)) == 2


@pytest.mark.server
@pytest.mark.slow
def test_worker_processes_read_compressed_sources_and_fail_alone(release_root, lake_root):
    for number, storage in enumerate(["blosc", "zstd", "gzip"]):
        folder = run_folder(release_root, f"CV_{number}")
        paths = write_snapshot(folder, DM, pieces=2, storage=STORAGES[storage])
    os.truncate(paths[1], 1000)
    with cl.cluster(workers=2, threads=1, memory="2GB") as client:
        with pytest.raises(cl.IngestError, match=f"{paths[1]}: it is truncated"):
            cl.ingest(release_root, lake_root)
        used = client.run(lambda: "camels_lake.ingestion.planning.plan" in sys.modules)
    assert len(used) == 2 and any(used.values())
    assert len(data_folders(lake_root)) == 2
    for folder in data_folders(lake_root).values():
        assert_same_bits(read_stored_snapshot(folder), DM)
