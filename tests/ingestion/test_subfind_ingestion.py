"""Ingesting Subfind catalogs: whole, at the right time, and with the run's cosmology."""

import os
import shutil

import h5py
import numpy as np
import pytest

import camels_lake as cl
from camels_lake.box import fingerprints
from camels_lake.schema.halos import HALO_FIELDS
from camels_lake.store.tables import packed_tables
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.handmade_snapshots import (
    H,
    random_particles,
    run_folder,
    write_parameter_table,
    write_snapshot,
)


def folder(root, run="CV_0", **location):
    """Return a run's folder in the source's FOF_Subfind tree."""
    return product_folder(root, "FOF_Subfind", run, **location)


def masses(lake_root, **options):
    """Return the GroupMass of every halo in a lake."""
    return cl.open_lake(lake_root).catalog("halos", "GroupMass", **options).GroupMass.values


@pytest.mark.parametrize(
    ("tree", "layout"),
    [
        ("FOF_Subfind", {"pieces": 12}),  # piece 10 follows piece 9
        ("FOF_Subfind", {"prefix": "fof_subhalo_tab", "number": 18}),
        ("FOF_Subfind", {"header": {"NumFiles": 8, "Ngroups_ThisFile": 2}}),  # merged
        ("Sims", {"pieces": 2, "prefix": "fof_subhalo_tab"}),
    ],
)
def test_every_layout_gives_the_same_table(release_root, lake_root, tree, layout):
    write_catalog(product_folder(release_root, tree), **layout)
    assert [outcome.unit for outcome in cl.ingest(release_root, lake_root).done] == [
        "IllustrisTNG L25n256 CV_0 subfind 61"
    ]
    np.testing.assert_array_equal(
        masses(lake_root, units="code"), random_halos()["Group"]["GroupMass"]
    )
    assert len(cl.ingest(release_root, lake_root).skipped) == 1
    assert len(cl.verify(lake_root, release_root).done) == 1


def test_every_row_arrives_and_an_incomplete_set_is_refused(release_root, lake_root, monkeypatch):
    monkeypatch.setattr(packed_tables, "CHUNK_ROWS", 4)
    paths = write_catalog(folder(release_root), random_halos(10), pieces=3)
    cl.ingest(release_root, lake_root)
    np.testing.assert_array_equal(
        masses(lake_root, units="code"), random_halos(10)["Group"]["GroupMass"]
    )
    paths[1].unlink()
    with pytest.raises(cl.IngestError, match=r"incomplete.*groups_061\.1\.hdf5"):
        cl.ingest(release_root, lake_root)
    assert len(masses(lake_root)) == 10


@pytest.mark.parametrize(
    "storage",
    [
        {"chunks": True, "compression": "gzip", "shuffle": True, "fletcher32": True},
        {"chunks": True, "compression": "lzf"},
        {"dtype": ">f4"},
    ],
    ids=["gzip", "lzf", "big-endian"],
)
def test_pieces_may_differ_in_how_they_store_a_field(release_root, lake_root, storage):
    with h5py.File(write_catalog(folder(release_root), pieces=3)[1], "a") as file:
        file.create_dataset("Group/GroupPos", data=file.pop("Group/GroupPos")[:], **storage)
    cl.ingest(release_root, lake_root)
    positions = cl.open_lake(lake_root).catalog("halos", "GroupPos", units="code").GroupPos.values
    np.testing.assert_array_equal(positions, random_halos()["Group"]["GroupPos"], strict=True)


def test_a_group_within_a_table_is_left_out_with_a_note(release_root, lake_root):
    with h5py.File(write_catalog(folder(release_root))[0], "a") as file:
        file["Group/Extras/Colour"] = [1, 2]
    assert "left out: Group/Extras/Colour" in repr(cl.ingest(release_root, lake_root))
    np.testing.assert_array_equal(
        masses(lake_root, units="code"), random_halos()["Group"]["GroupMass"]
    )


def test_two_pieces_of_a_tng_catalog_are_refused_as_incomplete(shared_data, lake_root):
    names = {"suite": "TNG", "set": "TNG100", "run": "TNG100_1"}
    with pytest.raises(cl.IngestError, match="incomplete: the header lists 448 pieces"):
        cl.ingest(shared_data / "tng-subfind-pieces", lake_root, **names)


def drop_a_field(file):
    del file["Group/GroupMass"]


def shorten_a_field(file):
    file["Group/GroupMass"] = file.pop("Group/GroupMass")[:-1]


def zero_the_tail(file):
    file["Group/GroupLen"][-2:] = 0


def link_out(file):
    file["Group/Extra"] = h5py.ExternalLink("other.hdf5", "/data")


def leave_unwritten(file):
    file.create_dataset_like("Group/GroupMass", file.pop("Group/GroupMass"))


def store_outside(file):
    values, outside = file.pop("Group/GroupMass")[:], f"{file.filename}.raw"
    file.create_dataset("Group/GroupMass", data=values, external=[(outside, 0, values.nbytes)])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop_a_field, "hold 15 of GroupMass"),
        (shorten_a_field, "15 rows for Group/GroupMass, but it has 14"),
        (zero_the_tail, "unfinished download"),
        (leave_unwritten, "never written"),
        (store_outside, "stored in an external file"),
        (link_out, "link out of the file"),
        (lambda file: file["Header"].attrs.modify("Ngroups_Total", 31), "not of the same catalog"),
    ],
)
def test_a_damaged_piece_is_refused(release_root, lake_root, damage, message):
    with h5py.File(write_catalog(folder(release_root), pieces=2)[1], "a") as file:
        damage(file)
    with pytest.raises(cl.IngestError, match=message):
        cl.ingest(release_root, lake_root)
    assert not list(lake_root.glob("data/**/manifest*"))


@pytest.mark.parametrize("volume", ["L25n256", "L25n20"])
def test_a_catalog_of_another_output_is_refused(release_root, lake_root, volume):
    write_snapshot(run_folder(release_root, volume=volume), random_particles(dm=9), a=0.5)
    write_catalog(folder(release_root, volume=volume), a=1.0)
    both = r"groups_061.hdf5 is at a = 1.00000, but .*snapshot_061.hdf5 is at a = 0.50000"
    with pytest.raises(cl.IngestError, match=both):
        cl.ingest(release_root, lake_root)
    assert "has_subfind" not in cl.open_lake(lake_root).index


def test_a_catalog_is_not_served_beside_a_later_snapshot_of_another_time(release_root, lake_root):
    write_catalog(folder(release_root), a=0.505)
    cl.ingest(release_root, lake_root)
    shutil.rmtree(release_root)
    write_snapshot(run_folder(release_root), random_particles(dm=9), a=0.5)
    with pytest.raises(cl.LakeError, match=r"0\.50500"):
        cl.ingest(release_root, lake_root)
        masses(lake_root)


def test_a_catalog_joins_its_snapshot_whatever_its_number(release_root, lake_root):
    write_snapshot(run_folder(release_root, volume="L25n20"), random_particles(dm=9), number=7)
    write_catalog(folder(release_root, volume="L25n20"), number=3)
    cl.ingest(release_root, lake_root, products="subfind")
    assert cl.open_lake(lake_root).index.snapshot.values.tolist() == [7]


def test_a_later_snapshot_joins_its_catalog_whatever_its_number(release_root, lake_root):
    write_catalog(folder(release_root, volume="L25n20"), number=3)
    cl.ingest(release_root, lake_root)
    write_snapshot(run_folder(release_root, volume="L25n20"), random_particles(dm=9), number=7)
    cl.ingest(release_root, lake_root, products="snapshot")
    box = cl.open_lake(lake_root).sel(snapshot=3).box()
    assert box.has("snapshot") and box.has("subfind")


def test_a_corrected_product_makes_results_stale(release_root, lake_root, monkeypatch, request):
    def speed(box):
        return float(box.catalog("halos", "GroupVel[x]")["GroupVel[x]"][0])

    write_catalog(folder(release_root))
    cl.ingest(release_root, lake_root)
    stored = random_halos()["Group"]["GroupVel"][0, 0]
    request.addfinalizer(fingerprints._quantity_fingerprint.cache_clear)
    for field, factor in ((HALO_FIELDS["SubhaloVel"], 1), (HALO_FIELDS["GroupVel"], 2)):
        monkeypatch.setitem(HALO_FIELDS, "GroupVel", field)
        fingerprints._quantity_fingerprint.cache_clear()
        assert cl.open_lake(lake_root).apply(speed, 0.0, 1).values.item() == factor * stored


@pytest.mark.parametrize("authority", ["snapshot", "table"])
def test_the_runs_cosmology_overrules_the_catalogs(release_root, lake_root, authority):
    truth = {"Omega0": 0.1, "HubbleParam": 0.5}
    write_catalog(folder(release_root))
    cl.ingest(release_root, lake_root)
    stored = random_halos()["Group"]["GroupMass"]
    np.testing.assert_allclose(masses(lake_root, units="physical"), stored * 1e10 / H, rtol=1e-6)
    if authority == "snapshot":
        write_snapshot(run_folder(release_root), random_particles(dm=9), header=truth)
    else:
        write_parameter_table(release_root, {"CV_0": truth})
    cl.ingest(release_root, lake_root)
    lake = cl.open_lake(lake_root)
    assert lake.index.Omega0.item() == 0.1
    np.testing.assert_allclose(masses(lake_root, units="physical"), stored * 1e10 / 0.5, rtol=1e-6)
    assert "CV_0" in lake.catalog("halos").attrs["cosmology_conflict"]
    report = cl.ingest(release_root, lake_root.with_name("at once"))
    assert "has Omega0 = 0.3, but the run's 0.1 is used" in repr(report)


def test_replacing_a_catalog_makes_just_its_results_stale(release_root, lake_root):
    def total(box, field):
        return float(box.catalog("halos", field, units="code")[field].sum())

    def totals():
        lake = cl.open_lake(lake_root)
        return [lake.apply(total, 0.0, 1, field=name).values.item() for name in names]

    data, names = random_halos(), ["GroupMass", "GroupLen"]
    (path,) = write_catalog(folder(release_root), data)
    cl.ingest(release_root, lake_root)
    before = totals()
    os.utime(path, (1, 1))
    assert len(cl.ingest(release_root, lake_root).skipped) == 1
    data["Group"]["GroupMass"] = 2 * data["Group"]["GroupMass"]
    write_catalog(folder(release_root), data)
    assert [outcome.action for outcome in cl.ingest(release_root, lake_root).done] == ["replaced"]
    entries = {path: path.read_bytes() for path in lake_root.glob("cache/*/*.msgpack")}
    assert totals() == [2 * before[0], before[1]]
    assert sorted(path.read_bytes() == old for path, old in entries.items()) == [False, True]


def test_verify_finds_damage_and_repairs_it(release_root, lake_root):
    write_catalog(folder(release_root))
    cl.ingest(release_root, lake_root)
    (shard,) = lake_root.glob("data/**/Group/float32/c.0.0")
    shard.write_bytes(shard.read_bytes()[:40])
    with pytest.raises(cl.DamagedLakeError, match="shorter"):
        cl.open_lake(lake_root).catalog("halos").compute()
    with pytest.raises(cl.IngestError, match="subfind 61"):
        cl.verify(lake_root)
    assert [o.action for o in cl.verify(lake_root, release_root, repair=True).done] == ["repaired"]
    np.testing.assert_array_equal(
        masses(lake_root, units="code"), random_halos()["Group"]["GroupMass"]
    )


def test_linked_runs_share_their_packed_tables(release_root, lake_root):
    write_catalog(folder(release_root, "1P_p1_0"))
    folder(release_root, "1P_p2_0").symlink_to("1P_p1_0")
    cl.ingest(release_root, lake_root)
    assert len(list(lake_root.glob("data/**/Group/float32/c.0.0"))) == 1
    assert len(masses(lake_root)) == 60
