"""Halos matched between a hydro run and its twin."""

import numpy as np
import pytest

import camels_lake as cl
from camels_lake.errors import MissingDataError, SourceError, UsageError
from tests.helpers.handmade_snapshots import BOX, random_particles
from tests.helpers.known_membership import (
    CENTERS,
    ingest_and_open,
    read_pieces,
    reference_members,
    write_box,
)

COLUMNS = ["twin_id", "shared", "fraction", "twin_fraction", "mutual"]


def write_groups(root, groups, *, run="CV_0", suite="IllustrisTNG"):
    """Write a box of 30 dark-matter particles, and a catalog whose groups list these IDs."""
    data, lengths = random_particles(dm=30), np.array([len(ids) for ids in groups], "i4")
    data["PartType1"]["ParticleIDs"] = np.random.default_rng(0).permutation(30).astype("u4")
    group = {
        "GroupLen": lengths,
        "GroupLenType": np.outer(lengths, np.array([0, 1, 0, 0, 0, 0], "i4")),
        "GroupPos": CENTERS[[0] * len(groups)],
    }
    listed = {"ID": np.concatenate(groups).astype("u4")}
    write_box(root, data, {"Group": group, "IDs": listed}, run=run, suite=suite)


def rows_of(table):
    """Return a table of matches as one tuple for each halo."""
    return list(zip(*(table[name].values.tolist() for name in COLUMNS), strict=True))


def test_hand_worked_matches_over_runs_follow_the_twins_catalog(release_root, lake_root):
    for run in ("CV_0", "CV_1"):
        write_groups(release_root, [range(10), range(10, 14), range(20, 23)], run=run)
    write_groups(release_root, [range(2, 13), [0, 13]], suite="IllustrisTNG_DM")
    write_groups(release_root, [range(20, 26)], run="CV_1", suite="IllustrisTNG_DM")
    table = ingest_and_open(release_root, lake_root).apply(cl.stats.match_halos)
    none = (-1, 0, 0, 0, False)
    merged = [(0, 8, 0.8, 8 / 11, True), (0, 3, 0.75, 3 / 11, False), none]
    assert rows_of(table) == [*merged, none, none, (0, 3, 1, 0.5, True)]
    assert table.run.values.tolist() == ["CV_0"] * 3 + ["CV_1"] * 3
    assert table.id.values.tolist() == [0, 1, 2] * 2
    write_groups(release_root, [[12, 13], [10, 11]], run="CV_1", suite="IllustrisTNG_DM")
    table = ingest_and_open(release_root, lake_root).apply(cl.stats.match_halos)
    assert rows_of(table) == [*merged, none, (0, 2, 0.5, 1, True), none]


@pytest.mark.parametrize("twin_repeats", [False, True])
def test_copies_of_an_id_are_matched_to_the_nearest_halo(release_root, lake_root, twin_repeats):
    """Both of the box's halos have a copy of ID 7, and the twin lists its halos in reverse."""
    twin_groups = [[5, 6, 7], [1, 2, 7 if twin_repeats else 8]]
    for suite, groups, centers in (
        ("IllustrisTNG", [[1, 2, 7], [5, 6, 7]], CENTERS[:2]),
        ("IllustrisTNG_DM", twin_groups, (CENTERS[1::-1] + 10) % BOX),
    ):
        data, ids = random_particles(dm=6), np.ravel(groups).astype("u4")
        data["PartType1"] |= {"ParticleIDs": ids, "Coordinates": centers.repeat(3, 0)}
        group = {"GroupLenType": np.array([[0, 3]] * 2), "GroupPos": centers}
        write_box(release_root, data, {"Group": group}, suite=suite)
    table = cl.stats.match_halos(ingest_and_open(release_root, lake_root).box())
    first = (1, 3, 1, 1, True) if twin_repeats else (1, 2, 2 / 3, 2 / 3, True)
    assert rows_of(table) == [first, (0, 3, 1, 1, True)]


def test_a_missing_twin_or_a_wrong_kind_is_refused(release_root, lake_root):
    write_groups(release_root, [range(10)])
    box = ingest_and_open(release_root, lake_root).box()
    with pytest.raises(MissingDataError, match="twin"):
        cl.stats.match_halos(box)
    with pytest.raises(UsageError, match="rockstar"):
        cl.stats.match_halos(box, "rockstar")


@pytest.mark.parametrize("renumber", [lambda ids: ids + 10**6, lambda ids: ids * 7919 % 100_003])
def test_a_twin_that_numbers_its_particles_differently_is_refused(
    release_root, lake_root, renumber
):
    for suite, center in (("IllustrisTNG", CENTERS[:1]), ("IllustrisTNG_DM", CENTERS[1:2])):
        data, ids = random_particles(dm=100_000), np.arange(100_000)
        ids = renumber(ids) if suite.endswith("DM") else ids
        data["PartType1"]["ParticleIDs"], data["PartType1"]["Coordinates"][:1000] = ids, center
        group = {"GroupLenType": np.array([[0, 1000, 0, 0, 0, 0]]), "GroupPos": center}
        write_box(release_root, data, {"Group": group}, suite=suite)
    with pytest.raises(SourceError, match="do not number their dark matter alike"):
        cl.stats.match_halos(ingest_and_open(release_root, lake_root).box())


@pytest.mark.parametrize("kind", ["halo", "subhalo"])
def test_real_matches_equal_those_of_plain_sets(shared_data, lake_root, kind):
    def members(suite):
        """Return the set of dark-matter IDs in each halo or subhalo of a suite."""
        snapshot = read_pieces(shared_data / "arepo/Sims" / suite, "snapshot_008*.hdf5")
        catalog = read_pieces(shared_data / "arepo/FOF_Subfind" / suite, "groups_008*.hdf5")
        ids = snapshot["PartType1/ParticleIDs"]
        return [set(ids[rows].tolist()) for rows in reference_members(snapshot, catalog, 1)[kind]]

    own, twins = members("IllustrisTNG"), members("IllustrisTNG_DM")
    shared, expected = np.array([[len(a & b) for b in twins] for a in own]), []
    for number, best in enumerate(shared.argmax(axis=1)):
        count, mutual = shared[number, best], shared[:, best].argmax() == number
        if count:
            fractions = count / len(own[number]), count / len(twins[best])
            expected.append((best, count, *fractions, mutual))
        else:
            expected.append((-1, 0, 0, 0, False))
    chosen = {"products": ["snapshot", "subfind"], "snapshot": 8, "fields": "ParticleIDs"}
    lake = ingest_and_open(shared_data / "arepo", lake_root, **chosen)
    assert rows_of(lake.apply(cl.stats.match_halos, kind=f"{kind}s")) == expected
    assert sum(row[-1] for row in expected) > 20
