"""Damage to a source or a lake gives an error that names the file, and never a number."""

import os
import re

import h5py
import numpy as np
import pytest

import camels_lake as cl
from tests.helpers.handmade_snapshots import random_particles, run_folder, write_snapshot
from tests.helpers.plain_readers import (
    assert_same_bits,
    data_folders,
    file_states,
    flip_bit,
    only_data_folder,
    read_stored_snapshot,
)

DM = random_particles(dm=120)
VELOCITIES = "PartType1/Velocities"
GZIP = {"compression": "gzip", "shuffle": True}


@pytest.fixture
def pieces(release_root):
    """Write CV_0's snapshot in three files, and return their paths."""
    return write_snapshot(run_folder(release_root), DM, pieces=3)


@pytest.fixture
def refused(release_root, lake_root):
    """Return a check that CV_0 fails for a cause and leaves nothing, while a sound run gets in."""

    def refused(culprit, cause):
        write_snapshot(run_folder(release_root, "CV_1"), {"PartType1": {"Coordinates": np.eye(3)}})
        with pytest.raises(cl.IngestError) as raised:
            cl.ingest(release_root, lake_root)
        (failure,) = raised.value.report.failed
        assert str(culprit) in failure.message
        assert re.search(cause, failure.message), failure.message
        assert not re.match(r"\w+Error", failure.message)
        assert [key[2] for key in data_folders(lake_root)] == ["CV_1"]
        assert not file_states(lake_root / "data/IllustrisTNG/L25n256/CV_0")

    return refused


@pytest.mark.parametrize("piece", [0, 2])
def test_a_missing_piece_is_named(pieces, refused, piece):
    pieces[piece].unlink()
    refused(pieces[0].parent, f"lists 3 pieces, but these are missing: {pieces[piece].name}")


def test_a_surplus_piece_is_refused(pieces, refused):
    pieces[0].with_name("snapshot_061.3.hdf5").write_bytes(pieces[0].read_bytes())
    refused(pieces[0].parent, "lists 3 pieces, but there are 4")


@pytest.mark.parametrize(
    ("size", "cause"), [(3000, "truncated at 3,000 bytes"), (0, "not an HDF5")]
)
def test_a_truncated_piece_is_refused(pieces, refused, size, cause):
    os.truncate(pieces[1], size)
    refused(pieces[1], cause)


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"NumPart_Total": [0, 121, 0, 0, 0, 0]}, "lists 121 particles of PartType1, .* hold 120"),
        ({"NumPart_Total": [5, 120, 0, 0, 0, 0]}, "lists 5 particles of PartType0, .* hold 0"),
        ({"NumPart_ThisFile": [0, 10**12, 0, 0, 0, 0]}, "Coordinates has 120 rows"),
        ({"NumPart_ThisFile": [2, 120, 0, 0, 0, 0]}, "lists 2 of PartType0, but it has no data"),
        ({"Redshift": 0.0}, "Time 0.5 is not the scale factor of its Redshift 0"),
        ({"HubbleParam": None}, "has no HubbleParam"),
        ({"BoxSize": np.nan}, "BoxSize is .*nan.*, not a finite number"),
        ({"BoxSize": [1.0, 2.0, 2.0]}, "BoxSize is .*, not one positive number"),
    ],
)
def test_a_header_that_does_not_add_up_is_refused(release_root, refused, header, cause):
    refused(*write_snapshot(run_folder(release_root), DM, header=header), cause)


@pytest.mark.parametrize("count", [1, 3])
def test_the_high_32_bits_of_a_particle_total_count_and_spoil_no_estimate(
    release_root, refused, count
):
    header = {"NumPart_Total_HighWord": [0, 1, 0, 0, 0, 0]}
    paths = write_snapshot(
        run_folder(release_root), random_particles(dm=5), pieces=count, header=header
    )
    with pytest.raises(cl.IngestError, match="Snapshots: 1 failed"):
        cl.ingest(release_root, release_root.with_name("unused"), dry_run=True)
    refused(paths[0], "lists 4,294,967,301 particles of PartType1, but the limit is")


def test_a_piece_of_another_output_is_refused(pieces, refused):
    with h5py.File(pieces[2], "r+") as file:
        file["Header"].attrs.update(Time=1.0, Redshift=0.0)
    refused(pieces[2], "not of the same snapshot")


def external_link(file, other):
    file[VELOCITIES] = h5py.ExternalLink(other, VELOCITIES)


def soft_link_to_an_external_link(file, other):
    file["Elsewhere"] = h5py.ExternalLink(other, "/")
    file[VELOCITIES] = h5py.SoftLink(f"/Elsewhere/{VELOCITIES}")


def virtual_dataset(file, other):
    layout = h5py.VirtualLayout((40, 3), "f4")
    layout[:] = h5py.VirtualSource(other, VELOCITIES, (40, 3))
    file.create_virtual_dataset(VELOCITIES, layout)


def external_storage(file, other):
    file.create_dataset(VELOCITIES, (40, 3), "f4", external=[(other, 0, 480)])


@pytest.mark.parametrize(
    "link", [external_link, soft_link_to_an_external_link, virtual_dataset, external_storage]
)
def test_a_link_out_of_the_file_is_never_followed(pieces, refused, link):
    with h5py.File(pieces[1], "r+") as file:
        del file[VELOCITIES]
        link(file, str(pieces[0]))
    refused(pieces[1], "a link out of the file")


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [
        (None, "differ in the fields of PartType1: Velocities"),
        ({"shape": (40, 3), "dtype": "f4"}, "holds 0 of its 480 bytes"),
        ({"data": np.ones((40, 3), "f8")}, r"are float64 \(3,\), but float32"),
        ({"data": np.ones((39, 3), "f4")}, "Velocities has 39 rows"),
        ({"data": np.full(40, b"fast")}, "not an array of numbers"),
    ],
)
def test_a_field_that_one_piece_gets_wrong_is_refused(pieces, refused, dataset, cause):
    with h5py.File(pieces[1], "r+") as file:
        del file[VELOCITIES]
        if dataset:
            file.create_dataset(VELOCITIES, **dataset)
    refused(pieces[1], cause)


def test_unwritten_chunks_are_not_zeros(pieces, refused):
    with h5py.File(pieces[1], "r+") as file:
        del file[VELOCITIES]
        file.create_dataset(VELOCITIES, (40, 3), "f4", chunks=(10, 3), **GZIP)[:30] = 1
    refused(pieces[1], "holds 3 of its 4 chunks")


@pytest.mark.parametrize("storage", [{}, {"chunks": True}])
def test_a_download_that_ends_in_zeros_is_refused(release_root, refused, storage):
    (path,) = write_snapshot(run_folder(release_root), DM, storage=storage)
    with h5py.File(path, "r+") as file:
        file["PartType1/ParticleIDs"][-50:] = 0
    refused(path, "ParticleIDs ends in zeros")


@pytest.mark.parametrize("storage", [GZIP, GZIP | {"fletcher32": True}, {"fletcher32": True}])
def test_a_flipped_bit_in_a_checksummed_source_is_refused(release_root, refused, storage):
    (path,) = write_snapshot(run_folder(release_root), DM, storage=storage)
    with h5py.File(path) as file:
        chunk = file[VELOCITIES].id.get_chunk_info(0)
    flip_bit(path, chunk.byte_offset + chunk.size // 2)
    refused(path, "Cannot (decode|read)")


def test_a_position_that_is_not_a_number_is_refused(pieces, refused):
    with h5py.File(pieces[2], "r+") as file:
        file["PartType1/Coordinates"][3, 1] = np.nan
    refused(pieces[2], "not a valid position")


@pytest.mark.parametrize("name", ["source_row", "cell_offsets", "zarr.json", ".."])
def test_a_field_named_like_the_lakes_own_files_is_refused(release_root, refused, name):
    data = {"PartType1": DM["PartType1"] | {name: np.ones(120, "u4")}}
    refused(*write_snapshot(run_folder(release_root), data), "cannot hold a field named")


@pytest.fixture
def data_folder(pieces, release_root, lake_root):
    """Ingest the three-file snapshot, and return its data folder."""
    cl.ingest(release_root, lake_root)
    return only_data_folder(lake_root)


def spectrum(lake):
    """Return a lake's power spectrum, computed from its particles and not from a cache."""
    return cl.open_lake(lake, cache=False).power_spectrum(mesh=8).values


HARMS = {
    "deleted": lambda path: path.unlink(),
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "bit in the middle": lambda path: flip_bit(path, path.stat().st_size // 2),
    "bit near the end": lambda path: flip_bit(path, -7),
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("file", ["PartType1/Coordinates/c.0.0", "manifest.json"])
def test_a_damaged_lake_raises_until_it_is_repaired(
    data_folder, release_root, lake_root, file, harm
):
    HARMS[harm](data_folder / file)
    with pytest.raises(cl.DamagedLakeError, match=str(data_folder / file)):
        spectrum(lake_root)
    with pytest.raises(cl.IngestError, match=str(data_folder / file)):
        cl.verify(lake_root)
    assert [o.action for o in cl.verify(lake_root, release_root, repair=True).done] == ["repaired"]
    assert_same_bits(read_stored_snapshot(only_data_folder(lake_root)), DM)


@pytest.mark.parametrize(
    "file", ["zarr.json", f"{VELOCITIES}/zarr.json", f"{VELOCITIES}/c.0.0", "*/cell_offsets/c.0"]
)
def test_verify_finds_what_would_trouble_other_zarr_readers(data_folder, lake_root, file):
    (path,) = data_folder.glob(file)
    path.write_bytes(path.read_bytes() + b"?")
    with pytest.raises(cl.IngestError, match=str(path)):
        cl.verify(lake_root)


@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_log_entry_is_never_passed_over(data_folder, release_root, lake_root, harm):
    write_snapshot(run_folder(release_root, "CV_1"), DM)
    cl.ingest(release_root, lake_root)
    entry = lake_root / "log/000000/000000000.json"
    HARMS[harm](entry)
    with pytest.raises(cl.IngestError, match=str(entry)):
        cl.verify(lake_root)
    (lake_root / "checkpoint.msgpack").unlink()
    with pytest.raises(cl.DamagedLakeError, match=str(entry)):
        cl.open_lake(lake_root)


@pytest.mark.parametrize("harm", HARMS)
def test_a_lake_with_a_damaged_checkpoint_still_works(data_folder, lake_root, harm):
    index = cl.open_lake(lake_root).index
    HARMS[harm](lake_root / "checkpoint.msgpack")
    assert cl.open_lake(lake_root).index.identical(index)


def test_verify_sees_an_edit_that_kept_the_files_size_and_time(
    data_folder, pieces, release_root, lake_root
):
    before = pieces[1].stat()
    with h5py.File(pieces[1], "r+") as file:
        file[VELOCITIES][0, 0] = 7
    os.utime(pieces[1], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert len(cl.verify(lake_root).done) == 1
    with pytest.raises(cl.IngestError, match=f"{VELOCITIES} differs"):
        cl.verify(lake_root, release_root)
    cl.verify(lake_root, release_root, repair=True)
    assert read_stored_snapshot(only_data_folder(lake_root))["PartType1"]["Velocities"][40, 0] == 7


def test_repair_never_takes_another_simulation(data_folder, tmp_path, lake_root):
    write_snapshot(run_folder(tmp_path / "other"), DM, header={"Omega0": 0.4})
    with pytest.raises(cl.IngestError, match="another simulation"):
        cl.verify(lake_root, tmp_path / "other", repair=True)
    assert only_data_folder(lake_root) == data_folder


def test_verify_checks_only_the_sources_of_stored_products(
    data_folder, pieces, release_root, lake_root
):
    (run_folder(release_root) / "snapshot_090.hdf5").touch()
    assert len(cl.verify(lake_root, release_root).done) == 1
    pieces[1].unlink()
    with pytest.raises(cl.IngestError, match=pieces[1].name) as raised:
        cl.verify(lake_root, release_root, repair=True)
    assert [outcome.action for outcome in raised.value.report.outcomes] == ["failed"]


def test_verify_says_when_it_had_no_source_to_compare(
    data_folder, release_root, lake_root, tmp_path
):
    write_snapshot(run_folder(tmp_path / "other", "CV_1"), DM)
    with pytest.raises(cl.SourceError, match="None of the chosen products"):
        cl.verify(lake_root, tmp_path / "other")
    cl.ingest(tmp_path / "other", lake_root)
    assert "only checksums were checked" in repr(cl.verify(lake_root, release_root))


def test_verify_selects_as_ingest_does(release_root, lake_root):
    for suite, run, a in [("A", "1P_p3_1", 0.5), ("A_DM", "1P_p1_0", 0.5), ("A", "CV_0", 1.0)]:
        write_snapshot(run_folder(release_root, run, suite=suite, volume="L10n24"), DM, a=a)
    cl.ingest(release_root, lake_root)
    assert len(cl.verify(lake_root, run="1P_p3_1").done) == 2
    assert [o.unit for o in cl.verify(lake_root, z=0).done] == ["A L10n24 CV_0 snapshot 61"]
    with pytest.raises(cl.MissingDataError, match="No run CV_9"):
        cl.verify(lake_root, run=["CV_0", "CV_9"])
