"""The synthetic catalogs, trees and logs agree with the snapshots, by plain h5py and NumPy."""

import re

import h5py
import numpy as np
import pytest

from camels_lake.synthetic import write_archive
from tests.helpers.synthetic_snapshots import CRITICAL_DENSITY, PlainSnapshot

RUN, HYDRO, TWIN = "SB35_3", "IllustrisTNG", "IllustrisTNG_DM"
OUTPUTS = [0, 18, 32, 44, 52, 61, 74, 82, 90]
BOX = 15_000.0
OPTIONS = {"runs": RUN, "particles": 24, "box_size": 15}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    root = tmp_path_factory.mktemp("catalogs")
    write_archive(root, snapshots=61, products="snapshot", tracers=False, **OPTIONS)
    products = ["subfind", "sublink", "sublink_gal", "rockstar", "consistent_trees", "sfr"]
    write_archive(root, snapshots=OUTPUTS, products=products, pieces=3, **OPTIONS)
    return root


def folder(root, top, suite=HYDRO):
    """Return the run's folder under the product folder `top`."""
    return root / top / suite / "L50n512" / "SB35" / RUN


def pieces(root, number, suite=HYDRO):
    """Return the paths of a catalog's pieces, in numerical order."""
    paths = folder(root, "FOF_Subfind", suite).rglob(f"groups_{number:03}.*hdf5")
    return sorted(paths, key=lambda path: (len(path.name), path.name))


def catalog(root, number, suite=HYDRO):
    """Return a catalog's header attributes and joined columns in one dictionary."""
    parts = {}
    for path in pieces(root, number, suite):
        with h5py.File(path) as file:
            header = dict(file["Header"].attrs)
            for group in ("Group", "Subhalo", "IDs"):
                for name, dataset in file[group].items():
                    parts.setdefault(name, []).append(dataset[:])
    return header | {name: np.concatenate(values) for name, values in parts.items()}


def subhalo_starts(groups, ending="LenType"):
    """Return the first particle row of each subhalo.

    It is counted from the start of its group, since unbound particles lie between the groups.
    """
    group, subhalo = (groups[of + ending] for of in ("Group", "Subhalo"))
    group, subhalo, host = (
        group.cumsum(0) - group,
        subhalo.cumsum(0) - subhalo,
        groups["SubhaloGrNr"],
    )
    return group[host] + subhalo - subhalo[groups["GroupFirstSub"][host]]


def members(snapshot, starts, lengths, name, particle_types=(0, 1, 4, 5)):
    """Return one field of the particles in a range of rows of each particle type."""

    def column(particle_type):
        if (particle_type, name) == (1, "Masses"):
            return np.full(snapshot.header["NumPart_Total"][1], snapshot.header["MassTable"][1])
        return snapshot[particle_type, name]

    return np.concatenate(
        [
            column(particle_type)[starts[particle_type] :][: lengths[particle_type]]
            for particle_type in particle_types
        ]
    )


def offsets(positions, centre):
    """Return the periodic offsets of positions from a centre."""
    return (positions - centre + BOX / 2) % BOX - BOX / 2


def text_table(path):
    """Return the columns of one of Rockstar's text files, by name."""
    header, *lines = path.read_text().splitlines()
    names = [re.sub(r"\(\d+\)$", "", name) for name in header[1:].split()]
    rows = [line.split() for line in lines if line[0] != "#" and len(line.split()) > 1]
    return dict(zip(names, np.array(rows, float).T, strict=True))


def test_offsets_give_the_particles_that_a_subhalo_sums(archive):
    box, subfind = PlainSnapshot(archive, RUN, 61), catalog(archive, 61)
    assert subfind["Time"] == box.header["Time"]
    assert subfind["Nsubgroups_Total"] == len(subfind["SubhaloLen"]) == subfind["GroupNsubs"].sum()
    assert subfind["SubhaloWindMass"].any() and subfind["GroupNsubs"].max() > 2
    for row, starts in enumerate(subhalo_starts(subfind)):
        subhalo = {name[7:]: subfind[name][row] for name in subfind if name.startswith("Subhalo")}

        def take(name, *particle_types, rows=(starts, subhalo["LenType"])):
            return members(box, *rows, name, particle_types or (0, 1, 4, 5))

        mass, is_star = take("Masses"), take("GFM_StellarFormationTime", 4) > 0
        wind, stars = (take("Masses", 4)[part].sum() for part in (~is_star, is_star))
        velocity = np.average(take("Velocities"), 0, mass) * subfind["Time"] ** 0.5
        radii = np.linalg.norm(offsets(take("Coordinates"), subhalo["Pos"]), axis=1)
        assert subhalo["Mass"] == pytest.approx(mass.sum(), rel=1e-5)
        assert subhalo["MassType"][[0, 4]] == pytest.approx(
            [take("Masses", 0).sum() + wind, stars], rel=1e-5
        )
        assert subhalo["SFR"] == pytest.approx(take("StarFormationRate", 0).sum(), rel=1e-5)
        assert subhalo["BHMass"] == pytest.approx(take("BH_Mass", 5).sum(), rel=1e-5)
        assert subhalo["Vel"] == pytest.approx(velocity, abs=1e-2)
        assert take("ParticleIDs")[radii.argmin()] == subhalo["IDMostbound"]
        less, more = (mass[radii < subhalo["HalfmassRad"] + gap].sum() for gap in (-0.01, 0.01))
        assert less * 0.9999 < mass.sum() / 2 < more * 1.0001


def test_groups_come_longest_first_and_hold_their_overdensity(archive):
    box, subfind = PlainSnapshot(archive, RUN, 61), catalog(archive, 61)
    a, matter, lengths = subfind["Time"], subfind["Omega0"], subfind["GroupLenType"]
    assert (np.diff(subfind["GroupLen"]) <= 0).all()
    assert np.array_equal(subfind["GroupFirstSub"] == -1, subfind["GroupNsubs"] == 0)
    critical = CRITICAL_DENSITY * (matter + (1 - matter) * a**3)
    for row, starts in enumerate(lengths.cumsum(0) - lengths):
        mass, position, velocity = (
            members(box, starts, lengths[row], name)
            for name in ("Masses", "Coordinates", "Velocities")
        )
        radius, expected = subfind["Group_R_Crit200"][row], subfind["Group_M_Crit200"][row]
        inside = np.linalg.norm(offsets(position, subfind["GroupPos"][row]), axis=1) <= radius
        assert mass[inside].sum() == pytest.approx(expected, rel=1e-5)
        assert 4 / 3 * np.pi * radius**3 * 200 * critical == pytest.approx(expected, rel=1e-3)
        peculiar = np.average(velocity, 0, mass) * a**0.5
        assert subfind["GroupVel"][row] / a == pytest.approx(peculiar, abs=1e-2)


def test_a_twin_lists_the_ids_of_the_same_subhalos(archive):
    box, subfind = PlainSnapshot(archive, RUN, 61), catalog(archive, 61)
    twin, twins = PlainSnapshot(archive, RUN, 61, TWIN), catalog(archive, 61, TWIN)
    assert len(twins["ID"]) == twins["Nids_Total"] == twins["GroupLen"].sum()
    assert "ID" not in subfind and subfind["Nids_Total"] > 0
    hydro = {
        frozenset(members(box, starts, lengths, "ParticleIDs", [1]))
        for starts, lengths in zip(subhalo_starts(subfind), subfind["SubhaloLenType"], strict=True)
    }
    position = twin[1, "Coordinates"][np.argsort(twin[1, "ParticleIDs"])]
    for row, start in enumerate(subhalo_starts(twins, "Len")):
        ids = twins["ID"][start:][: twins["SubhaloLen"][row]]
        hydro.remove(frozenset(ids))
        assert np.abs(offsets(position[ids - 1], twins["SubhaloCM"][row]).mean(0)).max() < 0.5
    assert not hydro


def test_empty_pieces_and_catalogs_have_groups_but_no_datasets(archive, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "camels_lake.synthetic.model.group_catalog._BATCH_PARTICLES", 50
    )  # as in a large box
    first = catalog(archive, 0)
    assert first["Ngroups_Total"] == 0 and "GroupLen" not in first
    write_archive(tmp_path, snapshots=61, products="subfind", pieces=30, twins=False, **OPTIONS)
    counts = []
    for path in pieces(tmp_path, 61):
        with h5py.File(path) as file:
            counts.append(file["Header"].attrs["Ngroups_ThisFile"])
            assert bool(len(file["Group"])) == bool(counts[-1])
    assert len(counts) == 30 and 0 in counts[1:-1]
    again, subfind = catalog(tmp_path, 61), catalog(archive, 61)
    for name in [name for name in subfind if name.startswith(("Gr", "Sub"))]:
        np.testing.assert_allclose(again[name], subfind[name], rtol=1e-6, atol=1e-9, err_msg=name)


def test_columns_are_those_of_real_catalogs(archive, shared_data):
    def columns(path):
        with h5py.File(path) as file:
            datasets = [
                each for group in ("Group", "Subhalo", "IDs") for each in file[group].items()
            ]
            return {name: (each.dtype, each.shape[1:]) for name, each in datasets}

    real = columns(shared_data / "tng-subfind-pieces/fof_subhalo_tab_099.88.hdf5")
    del real["SubhaloFlag"]  # which CAMELS lacks
    assert columns(folder(archive, "FOF_Subfind") / "groups_090/groups_090.0.hdf5") == real
    for suite in (HYDRO, TWIN):
        run = f"{suite}/L10n24/CV/CV_0"
        for name in ("hlists/hlist_1.00000.list", "trees/tree_0_0_0.dat"):
            paths = folder(archive, "Rockstar", suite), shared_data / "arepo/Rockstar" / run
            ours, theirs = ((path / name).read_text().partition("\n")[0] for path in paths)
            assert ours == theirs
    real = columns(shared_data / "arepo/FOF_Subfind" / run / "groups_011.hdf5")
    assert columns(folder(archive, "FOF_Subfind", TWIN) / "groups_090.hdf5") == real


@pytest.mark.parametrize(
    ("top", "suite"), [("SubLink", HYDRO), ("SubLink_gal", HYDRO), ("SubLink", TWIN)]
)
def test_sublink_rows_are_catalog_rows_in_depth_first_order(archive, top, suite):
    with h5py.File(folder(archive, top, suite) / "tree_extended.hdf5") as file:
        tree = {name: dataset[:] for name, dataset in file.items()}
    with h5py.File(folder(archive, top, suite) / "tree.hdf5") as file:
        basic = file["Tree"][:]
    assert len(basic.dtype) == 16
    assert all(np.array_equal(basic[name], tree[name]) for name in basic.dtype.names)
    for number in np.unique(tree["SnapNum"]):
        subfind, here = catalog(archive, number, suite), tree["SnapNum"] == number
        rows = tree["SubfindID"][here]
        if top == "SubLink":
            assert np.array_equal(np.sort(rows), np.arange(subfind["Nsubgroups_Total"]))
        assert np.array_equal(tree["SubhaloPos"][here], subfind["SubhaloPos"][rows])
        assert np.array_equal(
            tree["GroupMass"][here], subfind["GroupMass"][subfind["SubhaloGrNr"][rows]]
        )

    ids, on_main_branch = tree["SubhaloID"], []
    row_of = {each: row for row, each in enumerate(ids)}

    def visit(row, root, is_main):
        """Returns the last row of the subtree, and that of the main branch."""
        last, leaf, link = row, row, tree["FirstProgenitorID"][row]
        while link != -1:
            assert row_of[link] == last + 1 == row + link - ids[row]
            assert tree["DescendantID"][last + 1] == ids[row]
            assert tree["SnapNum"][last + 1] < tree["SnapNum"][row]
            is_first, link = last == row, tree["NextProgenitorID"][last + 1]
            on_main_branch.extend([] if is_first else [is_main])
            last, its_leaf = visit(last + 1, root, is_main and is_first)
            leaf = its_leaf if is_first else leaf
        assert tree["RootDescendantID"][row] == ids[root]
        assert tree["LastProgenitorID"][row] == ids[last]
        assert tree["MainLeafProgenitorID"][row] == ids[leaf]
        return last, leaf

    roots = np.flatnonzero(tree["DescendantID"] == -1)
    assert sum(visit(root, root, True)[0] - root + 1 for root in roots) == len(ids)
    assert set(on_main_branch) == {True, False}
    firsts = [row_of[each] for each in tree["FirstSubhaloInFOFGroupID"]]
    for name in ("TreeID", "SnapNum", "SubhaloGrNr"):
        assert np.array_equal(tree[name][firsts], tree[name])


def test_a_descendant_holds_the_particles_of_its_progenitors(archive):
    with h5py.File(folder(archive, "SubLink", TWIN) / "tree.hdf5") as file:
        tree = file["Tree"][:]
    member_ids = {}
    for number in np.unique(tree["SnapNum"]):
        subfind = catalog(archive, number, TWIN)
        starts = subhalo_starts(subfind, "Len")
        for node in tree[tree["SnapNum"] == number]:
            member_ids[node["SubhaloID"]] = set(
                subfind["ID"][starts[node["SubfindID"]] :][: node["NumParticles"]]
            )
    for node in tree[tree["SnapNum"] < 90]:
        assert member_ids[node["SubhaloID"]] <= member_ids[node["DescendantID"]]


@pytest.mark.parametrize(("suite", "width"), [(HYDRO, 85), (TWIN, 82)])
def test_rockstar_lists_and_trees_agree_with_subfind(archive, suite, width):
    run = folder(archive, "Rockstar", suite)
    subfind, tree = catalog(archive, 61, suite), text_table(run / "trees/tree_0_0_0.dat")
    halos = text_table(run / f"hlists/hlist_{subfind['Time']:.5f}.list")
    assert len(halos) == width
    position = np.column_stack([halos[axis] for axis in "xyz"]) * 1000
    assert position == pytest.approx(subfind["SubhaloPos"], abs=0.01)
    has_central = subfind["GroupFirstSub"] >= 0
    virial = subfind["Group_M_TopHat200"][has_central] * 1e10
    assert halos["Mvir"][subfind["GroupFirstSub"][has_central]] == pytest.approx(virial, rel=1e-5)
    subhalos = np.flatnonzero(halos["pid"] != -1)
    hosts = np.searchsorted(halos["id"], halos["pid"][subhalos])
    gaps = np.linalg.norm(offsets(position[subhalos], position[hosts]), axis=1)
    assert len(gaps) and (gaps < halos["Rvir"][hosts]).all() and (halos["pid"][hosts] == -1).all()
    assert (halos["Mpeak"] >= halos["Mvir"]).all()

    row_of = {each: row for row, each in enumerate(tree["id"])}
    rows = [row_of[each] for each in halos["id"]]
    assert all(np.array_equal(column[rows], halos[name]) for name, column in tree.items())
    has_descendant = tree["desc_id"] != -1
    descendants = [row_of[each] for each in tree["desc_id"][has_descendant]]
    assert np.array_equal(tree["scale"][descendants], tree["desc_scale"][has_descendant])
    assert np.array_equal(np.bincount(descendants, minlength=len(row_of)), tree["num_prog"])
    assert np.array_equal(
        np.bincount(descendants, tree["mmp?"][has_descendant], len(row_of)), tree["num_prog"] > 0
    )
    assert tree["num_prog"].max() > 1

    text = (run / "trees/tree_0_0_0.dat").read_bytes()
    locations = np.loadtxt(run / "trees/locations.dat", int, usecols=(0, 2))
    assert np.array_equal(locations[:, 0], tree["id"][~has_descendant])
    assert np.array_equal(np.loadtxt(run / "trees/forests.list")[:, 0], locations[:, 0])
    assert all(text[:offset].endswith(b"#tree %d\n" % root) for root, offset in locations)


def test_the_log_has_the_rate_of_the_gas_and_the_mass_of_the_stars(archive):
    log = np.loadtxt(folder(archive, "Sims") / "extra_files/sfr.txt")
    box = PlainSnapshot(archive, RUN, 61)
    (row,) = log[np.abs(log[:, 0] - box.header["Time"]) < 1e-6]
    stars = box[4, "Masses"][box[4, "GFM_StellarFormationTime"] > 0]
    assert row[[2, 5]] == pytest.approx([box[0, "StarFormationRate"].sum(), stars.sum()], rel=1e-5)
    assert 0 == log[0, 2] < log[-1, 2] < log[:, 2].max()
