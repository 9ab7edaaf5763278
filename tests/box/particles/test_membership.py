"""The members of halos: how ingestion assigns them, and what cutouts then give."""

import shutil

import numpy as np
import pytest

import camels_lake as cl
from camels_lake.errors import IngestError, MissingDataError, SourceError, UsageError
from camels_lake.ingestion.conversion.packed_tables import write_packed_tables
from camels_lake.store.arrays.chunk_reader import ChunkReader
from tests.helpers.handmade_halos import run_advised_drop
from tests.helpers.handmade_snapshots import BOX, A, H, random_particles
from tests.helpers.known_membership import (
    CENTERS,
    GROUP,
    SUBHALO,
    ingest_and_open,
    read_pieces,
    reference_members,
    small_box,
    write_box,
)
from tests.helpers.paths import PEERS

by_offsets_and_ids = pytest.mark.parametrize("shuffled", [False, True], ids=["offsets", "ids"])
TYPES = {"gas": 0, "dm": 1, "stars": 4}


def cell_numbers(cutout):
    """Return the sorted indices into GROUP of a cutout's gas cells."""
    return sorted((cutout.ParticleIDs.values - np.uint64(2**56)).tolist())


def membership_actions(report):
    """Return what a report says was done about each membership."""
    return [outcome.action for outcome in report.outcomes if outcome.product == "members"]


def ingest(source, lake, **options):
    """Ingest a source, and return what was done about each membership."""
    return membership_actions(cl.ingest(source, lake, progress=False, **options))


def regrouped(catalog):
    """Return the catalog, changed so that the last cell of group 2 no longer belongs to it."""
    for table in ("Group", "Subhalo"):
        catalog[table][f"{table}Len"][-1] = catalog[table][f"{table}LenType"][-1, 0] = 4
    return catalog


def test_subhalo_offsets_cross_files_and_skip_loose_particles(release_root, lake_root):
    write_box(release_root, *small_box(), pieces=2)
    lake = ingest_and_open(release_root, lake_root)
    rows = [sorted(lake.particles("gas", [], subhalo=n).source_row.values) for n in range(4)]
    assert rows == [[*range(n, n + size)] for n, size in ((0, 5), (5, 3), (10, 4), (16, 5))]
    gas = lake.particles("gas", ["GroupID", "SubhaloID"]).compute().sortby("source_row")
    assert np.flatnonzero((gas.GroupID >= 0) & (gas.SubhaloID < 0)).tolist() == [8, 9, 14, 15]
    assert np.flatnonzero((gas.GroupID < 0) & (gas.SubhaloID < 0)).tolist() == [21, 22, 23, 24]


@by_offsets_and_ids
def test_offsets_and_ids_give_the_same_members(release_root, lake_root, shuffled):
    write_box(release_root, *small_box(shuffled=shuffled))
    lake = ingest_and_open(release_root, lake_root)
    for option, owners in (("halo", GROUP), ("subhalo", SUBHALO)):
        for number in range(owners.max() + 1):
            found = lake.particles("gas", **{option: number}, recenter=True)
            assert cell_numbers(found) == np.flatnonzero(owners == number).tolist()
            assert np.abs(found.Coordinates).max() < 0.3


@pytest.mark.parametrize("message", ["no particle has 1 of", "more often than the snapshot has"])
def test_an_id_that_is_listed_twice_needs_two_particles(release_root, lake_root, message):
    data, catalog = small_box(shuffled=True)
    catalog["IDs"]["ID"][-1] = 2**56 + 3
    if message.startswith("no particle"):
        catalog["IDs"]["ID"][0] = 77
    write_box(release_root, data, catalog)
    with pytest.raises(IngestError, match=message):
        ingest(release_root, lake_root)
    assert not list(lake_root.glob("data/**/members_*"))
    lake = cl.open_lake(lake_root)
    assert lake.particles("gas", halo=0, radius=1).sizes["particle"] == 10
    with pytest.raises(MissingDataError, match="not assigned"):
        lake.particles("gas", halo=0)


@by_offsets_and_ids
@pytest.mark.parametrize("rows", [1, 7, 1000])
def test_group_fields_do_not_depend_on_chunks(release_root, lake_root, monkeypatch, rows, shuffled):
    monkeypatch.setattr("camels_lake.ingestion.membership.CHUNK_ROWS", rows)
    for module in ("box.particles.species", "query.products.particles"):
        monkeypatch.setattr(f"camels_lake.{module}.BLOCK_ROWS", rows)
    write_box(release_root, *small_box(shuffled=shuffled))
    fields = ["ParticleIDs", "GroupPos", "SubhaloLenType[0]"]
    gas = ingest_and_open(release_root, lake_root).particles("gas", fields, units="physical")
    assert len(gas.GroupPos.chunks[0]) == -(-25 // rows)
    gas = gas.compute().sortby("ParticleIDs")
    positions = np.vstack([CENTERS * 1e-3 * A / H, [np.nan] * 3])
    np.testing.assert_allclose(gas.GroupPos, positions[GROUP], rtol=1e-6)
    np.testing.assert_array_equal(gas[fields[2]], np.array([5, 3, 4, 5, np.nan])[SUBHALO])


def test_a_sphere_about_a_halo_takes_its_radius_from_the_catalog(release_root, lake_root):
    data, catalog = small_box()
    write_box(release_root, data, catalog)
    lake = ingest_and_open(release_root, lake_root)
    offsets = (data["PartType0"]["Coordinates"] - CENTERS[0] + BOX / 2) % BOX - BOX / 2
    expected = np.flatnonzero(np.linalg.norm(offsets, axis=1) < 70).tolist()
    assert 0 < len(expected) < 10
    for radius in (0.07 * A / H, "0.7 * Group_R_Crit200"):
        assert (
            cell_numbers(lake.particles("gas", halo=0, radius=radius, units="physical")) == expected
        )
    chosen = lake.catalog("halos", [], "GroupLen < 10")
    found = dict(lake.box().cutouts("gas", halo=chosen, width="Group_R_Crit200 * 10"))
    assert [(found[n].halo, cell_numbers(found[n])) for n in (0, 1)] == [
        (1, []),
        (2, [*range(16, 21)]),
    ]
    for options, error, message in (
        ({"halo": 3}, MissingDataError, "3 halos, and none with ID 3"),
        ({"subhalo": -1}, MissingDataError, "none with ID -1"),
        ({"halo": 1.5}, UsageError, "whole numbers"),
        ({"halo": 0, "subhalo": 0}, UsageError, "Given: halo, subhalo"),
        ({"halo": 0, "radius": "GroupLen"}, UsageError, "one length"),
        ({"subhalo": chosen}, UsageError, "kind subhalos, not halos"),
    ):
        with pytest.raises(error, match=message):
            lake.particles("gas", **options)


@pytest.mark.parametrize("first", ["snapshot", "subfind"])
def test_the_snapshot_or_the_catalog_may_be_ingested_first(
    release_root, lake_root, monkeypatch, first
):
    write_box(release_root, *small_box())
    assert ingest(release_root, lake_root, products=first, dry_run=True) == []
    assert ingest(release_root, lake_root, products=first) == []
    with pytest.raises(MissingDataError, match="never ingested"):
        cl.open_lake(lake_root).particles("gas", halo=0)
    second = {"snapshot": "subfind", "subfind": "snapshot"}[first]
    assert ingest(release_root, lake_root, products=second, dry_run=True) == ["planned"]
    assert ingest(release_root, lake_root, products=second) == ["ingested"]
    assert cell_numbers(cl.open_lake(lake_root).particles("gas", halo=1)) == [*range(10, 16)]
    files = sorted(lake_root.rglob("*"))
    monkeypatch.delattr(ChunkReader, "read")
    monkeypatch.delattr("camels_lake.box.reader.read_table_contents")
    for dry_run in (True, False):
        assert ingest(release_root, lake_root, dry_run=dry_run) == ["unchanged"]
    assert sorted(lake_root.rglob("*")) == files


def test_membership_is_remade_only_when_its_inputs_change(release_root, lake_root):
    data, catalog = small_box()
    write_box(release_root, data, catalog)
    assert ingest(release_root, lake_root, fields="mass") == ["ingested"]
    assert ingest(release_root, lake_root, dry_run=True) == ["unchanged"]
    assert ingest(release_root, lake_root) == ["unchanged"]
    catalog["Group"]["Group_R_Crit200"] *= 2
    write_box(release_root, None, catalog)
    assert ingest(release_root, lake_root) == ["unchanged"]
    assert len(list(lake_root.glob("data/**/members_*"))) == 1
    data["PartType0"]["Coordinates"][10:16, 0] += 400
    write_box(release_root, data)
    assert ingest(release_root, lake_root) == ["replaced"]
    assert cell_numbers(cl.open_lake(lake_root).particles("gas", halo=1)) == [*range(10, 16)]


def test_linked_runs_share_one_membership(release_root, lake_root):
    write_box(release_root, *small_box())
    for folder in list(release_root.rglob("CV_0")):
        folder.with_name("CV_1").symlink_to(folder)
    assert ingest(release_root, lake_root, fields="mass") == ["ingested"] * 2
    assert ingest(release_root, lake_root) == ["unchanged"] * 2
    assert len(list(lake_root.rglob("members_*/PartType0"))) == 1
    linked = cl.open_lake(lake_root).sel(run="CV_1")
    assert cell_numbers(linked.particles("gas", halo=1)) == [*range(10, 16)]


def test_a_join_waits_for_the_ids_and_says_how_to_add_them(release_root, lake_root):
    write_box(release_root, *small_box(shuffled=True))
    assert ingest(release_root, lake_root, fields="mass") == []
    with pytest.raises(MissingDataError, match="--fields ParticleIDs"):
        cl.open_lake(lake_root).particles("gas", halo=0)
    assert ingest(release_root, lake_root, fields="ParticleIDs", dry_run=True) == ["planned"]
    assert ingest(release_root, lake_root, fields="ParticleIDs") == ["ingested"]
    assert cell_numbers(cl.open_lake(lake_root).particles("gas", halo=0)) == [*range(10)]


def test_cached_results_follow_a_catalog_that_arrives_or_is_replaced(release_root, lake_root):
    def size(box):
        try:
            return box.particles("gas", [], halo=2).sizes["particle"]
        except MissingDataError:
            return -1

    def now():
        lake = cl.open_lake(lake_root)
        return lake.apply(size, template=0, version=1).compute().item()

    data, catalog = small_box()
    write_box(release_root, data)
    ingest(release_root, lake_root)
    assert now() == -1
    for version, expected in ((catalog, 5), (regrouped(small_box()[1]), 4)):
        write_box(release_root, None, version)
        ingest(release_root, lake_root)
        assert now() == expected
    catalog["Group"]["GroupLenType"][0, 0] = 99  # the old membership stays, but is never served
    write_box(release_root, None, catalog)
    with pytest.raises(IngestError, match="groups hold 110 of the 25 PartType0"):
        ingest(release_root, lake_root)
    assert now() == -1


@pytest.mark.parametrize(
    ("path", "index", "value", "message"),
    [
        ("IDs/ID", 4, 77, "no particle has|should have 10 of PartType0"),
        ("Group/GroupLen", 0, 11, "21 IDs for 22 members"),
        ("Group/GroupNsubs", 0, 1, "3 of its 4 subhalos"),
        ("Subhalo/SubhaloLen", 0, 9, "do not fit into"),
        ("Group/GroupPos", 0, np.nan, "not finite"),
    ],
)
def test_a_catalog_that_does_not_fit_is_refused(
    release_root, lake_root, path, index, value, message
):
    data, catalog = small_box(shuffled=True)
    table, name = path.split("/")
    catalog[table][name][index] = value
    write_box(release_root, data, catalog)
    with pytest.raises(IngestError, match=message):
        ingest(release_root, lake_root)


def test_the_advice_for_a_catalog_that_does_not_fit_ends_the_failures(release_root, lake_root):
    data, catalog = small_box()
    catalog["Group"]["GroupNsubs"][0] = 1
    write_box(release_root, data, catalog)
    with pytest.raises(IngestError) as caught:
        ingest(release_root, lake_root)
    shutil.rmtree(release_root / "FOF_Subfind")
    run_advised_drop(caught.value, lake_root)
    assert ingest_and_open(release_root, lake_root).particles("gas").sizes["particle"] == 25


def test_a_catalog_of_another_box_cannot_choose_halos(release_root, lake_root):
    for run in ("1P_p1_0", "1P_p1_1", "1P_p3_1"):
        write_box(release_root, *small_box(), run=run)
    for run in ("1P_p1_0", "1P_p1_1"):
        write_box(release_root, *small_box(), run=run, suite="IllustrisTNG_DM")
    lake = ingest_and_open(release_root, lake_root)
    own, other = lake.sel(run="1P_p3_1"), lake.sel(run="1P_p1_1")
    twin = own.nbody.box()
    assert len(list(twin.cutouts("gas", "Masses", halo=own.nbody.catalog("halos", [])))) == 3
    for box, source, option in [
        (own.box(), own.nbody, "suite"),
        (twin, own, "suite"),
        (twin, other.nbody, "run"),
    ]:
        with pytest.raises(UsageError, match=f"takes a catalog of {option}"):
            list(box.cutouts("gas", "Masses", halo=source.catalog("halos", [])))


def test_an_unordered_snapshot_is_not_taken_for_an_ordered_one(release_root, lake_root):
    group = {"GroupLenType": np.array([[0, 40, 0, 0, 0, 0]], "i4"), "GroupPos": CENTERS[:1]}
    write_box(release_root, random_particles(dm=5000), {"Group": group})
    with pytest.raises(IngestError, match="since it lists no IDs, the members of 1 groups lie far"):
        ingest(release_root, lake_root)


def test_a_failed_write_leaves_nothing_and_the_next_run_finishes(
    release_root, lake_root, monkeypatch
):
    write_box(release_root, *small_box())

    def failing(*arguments):
        write_packed_tables(*arguments)
        raise OSError("disk full")

    with monkeypatch.context() as patch:
        patch.setattr("camels_lake.ingestion.membership.write_packed_tables", failing)
        with pytest.raises(IngestError, match="members 61: OSError: disk full"):
            ingest(release_root, lake_root)
    assert not list(lake_root.glob("data/**/members_*"))
    assert ingest(release_root, lake_root) == ["ingested"]


def test_verify_finds_and_repairs_damaged_membership(release_root, lake_root):
    write_box(release_root, *small_box())
    ingest(release_root, lake_root)
    assert membership_actions(cl.verify(lake_root, progress=False)) == ["verified"]
    next(lake_root.rglob("members_*/PartType0/int32/c.0.0")).unlink()
    with pytest.raises(IngestError, match="members 61"):
        cl.verify(lake_root, progress=False)
    report = cl.verify(lake_root, release_root, repair=True, progress=False)
    assert membership_actions(report) == ["repaired"]
    assert cell_numbers(cl.open_lake(lake_root).particles("gas", subhalo=1)) == [5, 6, 7]


def test_listed_ids_of_several_types_give_the_members_of_each_species(release_root, lake_root):
    data = random_particles(gas=8, dm=9, stars=10)
    listed = np.concatenate([fields["ParticleIDs"][3:] for fields in data.values()])
    group = {"GroupLen": np.array([18], "i4"), "GroupPos": CENTERS[:1]}
    write_box(release_root, data, {"Group": group, "IDs": {"ID": listed[::-1]}})
    box = ingest_and_open(release_root, lake_root).box()
    expected = {"gas": [3, 4, 5, 6, 7], "stars": [3, 5, 6, 7, 8], "wind": [4, 9], "bh": []}
    for species, rows in expected.items():
        assert sorted(box.particles(species, halo=0).source_row.values) == rows


def test_tracers_are_joined_to_their_parents(release_root, lake_root, monkeypatch):
    monkeypatch.setattr("camels_lake.box.particles.tracers.TRACERS_PER_JOIN", 4)
    data, catalog = small_box()
    data |= random_particles(stars=2)
    gas, stars = data["PartType0"], data["PartType4"]
    parents = [*gas["ParticleIDs"][[12, 0, 12, 24, 9]], stars["ParticleIDs"][1], np.uint64(5)]
    data["PartType3"] = {"TracerID": np.arange(7, dtype="u8"), "ParentID": np.array(parents)}
    write_box(release_root, data, catalog)
    with pytest.raises(MissingDataError, match="--fields Density"):
        lake = ingest_and_open(release_root, lake_root, fields=["ParticleIDs", "ParentID"])
        lake.particles("tracers", "ParentDensity")
    lake = ingest_and_open(release_root, lake_root)
    fields = ["ParentType", "ParentDensity", "ParentMasses", "GroupID"]
    found = lake.particles("tracers", fields, units="code").compute()
    assert found.ParentType.values.tolist() == [0, 0, 0, 0, 0, 4, -1]
    assert found.GroupID.values.tolist() == [1, 0, 1, -1, 0, -1, -1]
    density = [*gas["Density"][[12, 0, 12, 24, 9]], np.nan, np.nan]
    np.testing.assert_array_equal(found.ParentDensity, density)
    assert found.ParentMasses[5] == stars["Masses"][1]
    many = dict(lake.box().cutouts("tracers", halo=[0, 1, 2]))
    assert [many[n].TracerID.values.tolist() for n in range(3)] == [[1, 4], [0, 2], []]
    near = lake.particles("tracers", "ParentCoordinates", halo=1, radius=1, recenter=True)
    offset = (gas["Coordinates"][12] - CENTERS[1]) / 1000
    np.testing.assert_allclose(near.ParentCoordinates, [offset, offset], atol=1e-12)
    stars["ParticleIDs"][0] = gas["ParticleIDs"][12]
    write_box(release_root, data)
    with pytest.raises(SourceError, match="duplicate"):
        ingest_and_open(release_root, lake_root).particles("tracers", halo=1)


@pytest.fixture(scope="module")
def arepo(shared_data, tmp_path_factory):
    """Return a lake of two outputs of a real Arepo run and its twin."""
    lake = tmp_path_factory.mktemp("arepo") / "lake"
    return ingest_and_open(
        shared_data / "arepo", lake, products=["snapshot", "subfind"], snapshot=[0, 8]
    )


@pytest.mark.parametrize("suite", ["IllustrisTNG", "IllustrisTNG_DM"])
def test_every_real_group_and_subhalo_equals_plain_h5py(arepo, shared_data, suite):
    snapshot = read_pieces(shared_data / "arepo/Sims" / suite, "snapshot_008*.hdf5")
    catalog = read_pieces(shared_data / "arepo/FOF_Subfind" / suite, "groups_008*.hdf5")
    box = arepo.sel(snapshot=8).box()
    box, types = (box, TYPES) if suite == "IllustrisTNG" else (box.nbody, {"dm": 1})
    for species, kind in types.items():
        whole = box.particles(species, ["GroupID", "SubhaloID"]).sortby("source_row")
        for option, members in reference_members(snapshot, catalog, kind).items():
            assert len(members) > 30
            owners = np.full(whole.sizes["particle"], -1)
            every = {option: range(len(members))}
            for number, found in box.cutouts(species, "Velocities", units="code", **every):
                rows = found.source_row.values
                np.testing.assert_array_equal(np.sort(rows), members[number])
                velocities = snapshot[f"PartType{kind}/Velocities"][rows]
                np.testing.assert_array_equal(found.Velocities, velocities)
                owners[rows] = number
            np.testing.assert_array_equal(
                whole.GroupID if option == "halo" else whole.SubhaloID, owners
            )


def test_real_members_equal_illustris_pythons(arepo):
    box = arepo.sel(snapshot=8).box()
    with np.load(PEERS / "illustris_members.npz") as saved:
        for option in ("halo", "subhalo"):
            for species in TYPES:
                counts = saved[f"{option}/{species}/counts"]
                found = (
                    box.particles(species, "ParticleIDs", **{option: n}) for n in range(len(counts))
                )
                ids = [one.ParticleIDs.values[np.argsort(one.source_row.values)] for one in found]
                assert [len(one) for one in ids] == counts.tolist()
                np.testing.assert_array_equal(np.concatenate(ids), saved[f"{option}/{species}/ids"])


def test_an_output_without_halos_has_no_members(arepo):
    early = arepo.sel(snapshot=0)
    for lake in (early, early.nbody):
        found = lake.particles("dm", ["GroupID", "GroupMass"]).compute()
        assert (found.GroupID == -1).all() and found.GroupMass.isnull().all()
    assert list(early.box().cutouts("gas", halo=[])) == []
    assert early.apply(cl.stats.match_halos).sizes["row"] == 0
