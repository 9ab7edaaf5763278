"""Membership with duplicate or signed IDs, removed tracers, and the coarse matter of a zoom."""

import numpy as np
import pytest

import camels_lake as cl
from camels_lake.box.physics import CRITICAL_DENSITY
from camels_lake.errors import IngestError
from tests.helpers.handmade_snapshots import BOX, random_particles, run_folder, write_snapshot
from tests.helpers.known_membership import (
    CENTERS,
    GROUP,
    SUBHALO,
    ingest_and_open,
    small_box,
    write_box,
)


def listed_box():
    """Return `small_box` in group order, but with a catalog that lists its members' IDs."""
    data, catalog = small_box()
    catalog["IDs"] = {"ID": data["PartType0"]["ParticleIDs"][:21].copy()}
    return data, catalog


def share_id(data, catalog, *cells):
    """Give some cells the ID of the first of them, in the snapshot and in the catalog's list."""
    ids = data["PartType0"]["ParticleIDs"]
    ids[list(cells)] = ids[cells[0]]
    catalog["IDs"]["ID"] = ids[:21].copy()


def assert_known_members(lake):
    """Assert that each cell has its group and subhalo, both as fields and in cutouts."""
    gas = lake.particles("gas", ["GroupID", "SubhaloID"]).compute().sortby("source_row")
    assert gas.GroupID.values.tolist() == GROUP.tolist()
    assert gas.SubhaloID.values.tolist() == SUBHALO.tolist()
    for option, owners in (("halo", GROUP), ("subhalo", SUBHALO)):
        for number, found in lake.box().cutouts("gas", [], **{option: range(owners.max() + 1)}):
            assert sorted(found.source_row.values) == np.flatnonzero(owners == number).tolist()


@pytest.mark.parametrize(
    "cells",
    [(3, 22), (3, 12), (3, 12, 18, 22, 23), (0, 1), (22, 23)],
    ids=["outsider", "two halos", "five copies", "one subhalo", "no member"],
)
def test_each_listed_id_takes_the_nearest_copy(release_root, lake_root, cells):
    data, catalog = listed_box()
    share_id(data, catalog, *cells)
    # Cell 3 is near its halo only across two faces of the box. Cell 22 is nearer within the box.
    data["PartType0"]["Coordinates"][[3, 22]] = [[BOX - 40, 30, 9000], [900, BOX - 900, 9000]]
    write_box(release_root, data, catalog)
    assert_known_members(ingest_and_open(release_root, lake_root))


def test_copies_in_one_group_go_to_their_own_subhalos(release_root, lake_root):
    data, catalog = listed_box()
    share_id(data, catalog, 0, 5, 8)
    catalog["Subhalo"]["SubhaloPos"][:2] = CENTERS[0] + np.array([[0, 0, 0], [0, 0, 400]])
    offsets = np.array([[0, 0, 20], [0, 0, 390], [0, 0, -150]])
    data["PartType0"]["Coordinates"][[0, 5, 8]] = CENTERS[0] + offsets
    write_box(release_root, data, catalog)
    assert_known_members(ingest_and_open(release_root, lake_root))


@pytest.mark.parametrize("without", [None, "SubhaloLenType"])
def test_a_nearer_copy_of_a_type_that_the_halo_lacks_is_passed_over(
    release_root, lake_root, without
):
    data, catalog = listed_box()
    catalog["Subhalo"].pop(without, None)
    data |= random_particles(stars=1)
    data["PartType4"]["ParticleIDs"][:] = data["PartType0"]["ParticleIDs"][12]
    data["PartType4"]["Coordinates"][:] = CENTERS[1]
    write_box(release_root, data, catalog)
    lake = ingest_and_open(release_root, lake_root)
    assert_known_members(lake)
    assert lake.particles("stars", "GroupID").GroupID.values.tolist() == [-1]


def test_a_far_copy_does_not_widen_the_cells_that_a_cutout_reads(release_root, lake_root):
    for run, far_id in (("CV_0", 10**6), ("CV_1", 3)):
        data = random_particles(dm=40_000)
        data["PartType1"]["ParticleIDs"] = np.append(np.arange(39_999), far_id)
        data["PartType1"]["Coordinates"][:30] = CENTERS[1]
        data["PartType1"]["Coordinates"][-1] = (CENTERS[1] + BOX / 2.1) % BOX
        group = {"GroupLen": np.array([30]), "GroupPos": CENTERS[1:2]}
        write_box(release_root, data, {"Group": group, "IDs": {"ID": np.arange(30)}}, run=run)
    lake = ingest_and_open(release_root, lake_root)
    readers = (lake.sel(run=run).box()._reader for run in ("CV_0", "CV_1"))
    clean, repeated = (reader.table_reader("members", "Halos").read("cells") for reader in readers)
    assert clean.tolist() == repeated.tolist()


def test_ids_that_identify_nothing_are_refused(release_root, lake_root):
    data, ids = random_particles(dm=1500), np.ones(1500, "u4")
    data["PartType1"]["ParticleIDs"] = ids
    group = {"GroupLen": np.array([30]), "GroupPos": CENTERS[:1]}
    write_box(release_root, data, {"Group": group, "IDs": {"ID": ids[:30]}})
    with pytest.raises(IngestError, match="the ID 1 occurs 1,500 times"):
        ingest_and_open(release_root, lake_root)


ID_FORMS = {
    "u4": lambda ids: ids,
    "i4": lambda ids: ids.view("i4"),
    "i8": lambda ids: ids.astype("i8"),
    "u8 with the sign": lambda ids: ids.view("i4").astype("u8"),
    "u8 with high bits": lambda ids: ids + np.uint64(2**56),
}


@pytest.mark.parametrize(
    ("snapshot", "listed"),
    [
        ("u4", "i4"),
        ("i4", "i4"),
        ("i4", "i8"),
        ("i8", "i4"),
        ("i4", "u8 with the sign"),
        ("u8 with high bits", "i4"),
    ],
)
def test_the_two_files_may_store_ids_differently(release_root, lake_root, snapshot, listed):
    (data, catalog), ids = listed_box(), np.arange(25, dtype="u4") + np.uint32(2**31 - 9)
    data["PartType0"]["ParticleIDs"] = ID_FORMS[snapshot](ids)
    catalog["IDs"]["ID"] = ID_FORMS[listed](ids[:21])
    write_box(release_root, data, catalog)
    assert_known_members(ingest_and_open(release_root, lake_root))


def test_a_wider_id_with_a_members_low_bits_is_not_that_member(release_root, lake_root):
    (data, catalog), ids = listed_box(), np.arange(25, dtype="u8")
    ids[22], data["PartType0"]["Coordinates"][22] = 2**32 + 12, catalog["Subhalo"]["SubhaloPos"][2]
    data["PartType0"]["ParticleIDs"], catalog["IDs"]["ID"] = ids, ids[:21].astype("u4")
    write_box(release_root, data, catalog)
    assert_known_members(ingest_and_open(release_root, lake_root))


def with_tracers(catalog, *, in_length, in_list):
    """Count two tracers in each subhalo and none among the unbound, in `Len` and `IDs` or not."""
    counts = {"Group": 2 * catalog["Group"]["GroupNsubs"], "Subhalo": 2}
    for table, count in counts.items():
        catalog[table][f"{table}LenType"][:, 3] = count
        catalog[table][f"{table}Len"] += count if in_length else 0
    if in_list:
        subhalo_starts = np.repeat([0, 5, 10, 16], 2)
        catalog["IDs"]["ID"] = np.insert(catalog["IDs"]["ID"], subhalo_starts, 900 + np.arange(8))
    return catalog


@pytest.mark.parametrize(
    ("box", "in_length", "in_list"),
    [
        (small_box, True, False),
        (listed_box, False, False),
        (listed_box, True, False),
        (listed_box, True, True),
    ],
)
def test_tracers_that_are_counted_but_gone_shift_no_member(
    release_root, lake_root, box, in_length, in_list
):
    data, catalog = box()
    write_box(release_root, None, with_tracers(catalog, in_length=in_length, in_list=in_list))
    counts = dict.fromkeys(("NumPart_Total", "NumPart_ThisFile"), (25, 0, 0, 30, 0, 0))
    write_snapshot(run_folder(release_root), data, header=counts if in_length else None)
    lake = ingest_and_open(release_root, lake_root)
    assert_known_members(lake)
    assert lake.particles("tracers", halo=0).sizes["particle"] == 0
    assert [found.sizes["particle"] for _, found in lake.box().cutouts("tracers", halo=[1])] == [0]
    report = cl.verify(lake_root, release_root, progress=False)
    assert [outcome.action for outcome in report.outcomes] == ["verified"] * 3


def test_tracers_do_not_excuse_other_members_that_are_gone(release_root, lake_root):
    data, catalog = listed_box()
    catalog = with_tracers(catalog, in_length=True, in_list=True)
    catalog["IDs"]["ID"][3] = 77
    write_box(release_root, data, catalog)
    data, catalog = small_box()
    catalog["Group"]["GroupLenType"][0, 4] = 3
    write_box(release_root, data, catalog, run="CV_1")
    with pytest.raises(IngestError, match=r"(?s)no particle has 9 of.*3 of the 0 PartType4"):
        ingest_and_open(release_root, lake_root)


@pytest.mark.parametrize("by_id", [False, True])
def test_a_zoom_has_wide_groups_of_few_coarse_particles(release_root, lake_root, by_id):
    data, rng = random_particles(dm=50_000, gas=400), np.random.default_rng(0)
    fine, coarse = data["PartType1"], data.pop("PartType0")
    data["PartType2"] = {name: coarse[name] for name in ("Coordinates", "Masses", "ParticleIDs")}
    fine["Coordinates"][:] = CENTERS[1] + rng.normal(0, 200, (50_000, 3))
    coarse["Coordinates"][:2] = CENTERS[1]
    coarse["Coordinates"][2:27] = (CENTERS[2] + rng.normal(0, 2000, (25, 3))) % BOX
    coarse_mass = 0.3 * CRITICAL_DENSITY * 25**3 / 400 / 1e10
    lengths = np.array([[0, 100, 2, 0, 0, 0], [0, 0, 25, 0, 0, 0]])
    group = {"GroupLenType": lengths, "GroupLen": lengths.sum(1), "GroupPos": CENTERS[1:]}
    catalog = {"Group": group | {"GroupMass": coarse_mass * lengths[:, 2]}}
    if by_id:
        catalog["IDs"] = {"ID": np.append(fine["ParticleIDs"][:100], coarse["ParticleIDs"][:27])}
    write_box(release_root, data, catalog)
    box = ingest_and_open(release_root, lake_root).box()
    rows = [sorted(box.particles("PartType2", halo=n).source_row.values) for n in (0, 1)]
    assert rows == [[0, 1], [*range(2, 27)]]
    assert sorted(box.particles("dm", halo=0).source_row.values) == [*range(100)]
