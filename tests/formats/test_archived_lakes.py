"""All of the archived lake of each format can be read. `write.py` makes the current format's."""

import json
import shutil
import tarfile
from pathlib import Path

import h5py
import msgspec
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from camels_lake.schema.products import KEPT_RESULTS, STORED_PRODUCTS
from camels_lake.store.marker import FORMAT
from tests.formats import plain_sources as plain
from tests.formats.stored_queries import DROPPED, HELD_BACK, QUERIES, TAG, VOLUME, answer
from tests.helpers.small_lakes import particle_reads

ARCHIVES = sorted(Path(__file__).parent.glob("[0-9].tar.xz"))
HYDRO, NBODY = "IllustrisTNG", "IllustrisTNG_DM"
FOLLOWED = [(suite, "CV_0", number) for suite in (HYDRO, NBODY) for number in (61, 90)]
OTHERS = [(HYDRO, "1P_p1_0", 61), (HYDRO, "1P_p2_0", 61), (NBODY, "CV_1", 61)]
SPECIES = {0: ["gas"], 1: ["dm"], 3: ["tracers"], 4: ["stars", "wind"], 5: ["bh"]}


def unpacked(archive, folder):
    with tarfile.open(archive) as file:
        file.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.name)
def root(request, tmp_path_factory):
    return unpacked(request.param, tmp_path_factory.mktemp("format"))


@pytest.fixture
def copy(root, tmp_path):
    return shutil.copytree(root / "lake", tmp_path / "lake")


def selection(root, suite, run, number):
    return cl.open_lake(root / "lake", suite=suite, cache=False).sel(run=run, snapshot=number)


def folder_of(root, tree, suite, run):
    return root / "source" / tree / suite / VOLUME / run.partition("_")[0] / run


def snapshot_files(root, suite, run, number):
    return sorted(folder_of(root, "Sims", suite, run).rglob(f"snapshot_{number:03}*.hdf5"))


def subfind_tables(root, suite, run, number):
    folder = folder_of(root, "FOF_Subfind", suite, run)
    return plain.hdf5_tables(folder.rglob(f"groups_{number:03}*.hdf5"))


def stored_tables(box, product):
    """Return every stored column of a box's product, as {table: {field: values}}."""
    tables = box._reader.table_manifest(product).tables
    return {
        table: {name: box._reader.table_reader(product, table).read(name) for name in sheet.fields}
        for table, sheet in tables.items()
        if sheet.rows
    }


def in_source_order(box, kind, name):
    """Return one stored field of the particle type `kind`, in the source file's order."""
    parts = [box.particles(species, name, units="code") for species in SPECIES[kind]]
    order = np.argsort(np.concatenate([part.source_row for part in parts]))
    return np.concatenate([part[name] for part in parts])[order]


def assert_same_columns(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert_array_equal(found[name], values, err_msg=name, strict=True)


def assert_same_text(found, expected):
    """Assert that columns match those of a text file, ignoring their names and types."""
    assert_array_equal(list(found.values()), list(expected.values()))


def commits(lake):
    """Return the entries of a lake's commit log, as parsed JSON."""
    return [json.loads(path.read_bytes())["record"] for path in sorted(lake.glob("log/*/*.json"))]


def test_every_format_has_its_lake():
    assert {path.name for path in ARCHIVES} == {f"{n}.tar.xz" for n in range(1, FORMAT + 1)}


def test_the_current_lake_has_every_product_and_feature(tmp_path):
    lake = unpacked(ARCHIVES[0].with_name(f"{FORMAT}.tar.xz"), tmp_path) / "lake"
    log = commits(lake)
    units = [commit["unit"] for commit in log if commit["unit"]]
    assert json.loads((lake / "lake.json").read_bytes())["record"]["format"] == FORMAT
    assert {commit["product"] for commit in log if commit["unit"]} == {
        *STORED_PRODUCTS,
        KEPT_RESULTS,
    }
    assert any(commit.get("condemned") for commit in log)
    assert any(commit.get("tag") for commit in log) and any(commit.get("untag") for commit in log)
    assert any(lake.glob("checkpoints/*")) and any(lake.glob("listing/*/*/*/snapshot_090.json"))
    for flag in ("complete", "dropped", "transient"):
        assert {unit[flag] for unit in units} == {False, True}
    assert any(lake.glob("results/**/c.0.*")) and any(lake.glob("cache/*/*.msgpack"))
    checkpoint = msgspec.msgpack.decode((lake / "checkpoint.msgpack").read_bytes())["record"]
    assert 0 < msgspec.msgpack.decode(checkpoint)["entries"] < len(log)

    def folders(run, number):
        arrays = selection(tmp_path, HYDRO, run, number).box()._reader.manifest.arrays
        return {Path(column.path).parents[1] for column in arrays}

    assert len(folders("CV_0", 90)) > 1  # fields were added later
    assert folders("1P_p2_0", 61) == folders("1P_p1_0", 61)  # linked runs


@pytest.mark.parametrize("archive", ARCHIVES[1:], ids=lambda path: path.name)
def test_the_tag_has_the_data_from_before_two_corrections(archive, tmp_path):
    lake = unpacked(archive, tmp_path) / "lake"
    cl.gc(lake, grace=0)
    expected = plain.hdf5_tables(snapshot_files(tmp_path, HYDRO, "1P_p2_0", 61))["PartType0"]
    expected["Masses"][0] /= 4
    box = cl.open_lake(lake, at=TAG, cache=False).sel(run="1P_p2_0", snapshot=61).box()
    assert_array_equal(in_source_order(box, 0, "Masses"), expected["Masses"])
    assert list(cl.tags(lake)) == [TAG]


def test_the_lake_verifies_against_its_sources(root):
    report = cl.verify(root / "lake", root / "source", progress=False)
    assert {outcome.action for outcome in report.outcomes} == {"verified"}
    assert {outcome.product for outcome in report.outcomes} >= {"snapshot", "cmd", "members"}


def test_the_checkpoint_and_later_entries_say_what_the_log_alone_says(root, copy):
    (copy / "checkpoint.msgpack").unlink()
    index = cl.open_lake(root / "lake").index
    assert index.equals(cl.open_lake(copy).index)
    assert index.dropped.sel(snapshot=61).values.tolist() == [False, False, False, True, True]


def test_runs_have_the_parameters_of_their_table(root):
    [path] = root.glob(f"source/Sims/{HYDRO}/*/SB35/CosmoAstroSeed_*.txt")
    (_, *names), *rows = (line.split() for line in path.read_text().splitlines())
    [row] = (row[1:] for row in rows if row[0] == DROPPED)
    expected = dict(zip(names, map(float, row), strict=True))
    found = selection(root, HYDRO, DROPPED, 61).box().parameters
    assert {name: found[name] for name in found if not name.startswith("A_")} == expected


@pytest.mark.parametrize("unit", FOLLOWED + OTHERS, ids=str)
def test_snapshots_match_their_sources(root, unit):
    box, paths = selection(root, *unit).box(), snapshot_files(root, *unit)
    expected = plain.hdf5_tables(paths)
    assert box._reader.manifest.tables.keys() == expected.keys()
    for table, columns in expected.items():
        names = box._reader.manifest.tables[table].fields
        assert_same_columns({n: in_source_order(box, int(table[-1]), n) for n in names}, columns)
    with h5py.File(paths[0]) as file:
        assert_same_columns(box.source_header, dict(file["Header"].attrs))


def test_a_sphere_finds_its_cells(root):
    unit = NBODY, "CV_1", 61
    places = plain.hdf5_tables(snapshot_files(root, *unit))["PartType1"]["Coordinates"] / 1000
    center = [24, 1, 12]
    inside = np.linalg.norm((places - center + 12.5) % 25 - 12.5, axis=1) < 4
    found = selection(root, *unit).box().particles("dm", [], center=center, radius=4)
    assert sorted(found.source_row.values) == np.flatnonzero(inside).tolist()


@pytest.mark.parametrize("unit", [*FOLLOWED, (HYDRO, DROPPED, 61), (NBODY, DROPPED, 61)], ids=str)
def test_subfind_catalogs_match_their_sources(root, unit):
    one, expected = selection(root, *unit), subfind_tables(root, *unit)
    found = stored_tables(one.box(), "subfind")
    assert found.keys() == expected.keys()
    for table, columns in expected.items():
        assert_same_columns(found[table], columns)
    masses = expected["Group"]["GroupMass"] * 1e10
    cut = one.catalog("halos", "GroupMass", where="GroupMass > 1e13")
    assert_allclose(cut.GroupMass, masses[masses > 1e13], rtol=1e-6)


@pytest.mark.parametrize("unit", FOLLOWED, ids=str)
def test_halo_members_match_their_sources(root, unit):
    box, catalog = selection(root, *unit).box(), subfind_tables(root, *unit)
    snapshot = plain.hdf5_tables(snapshot_files(root, *unit))
    for kind in (kind for kind in (0, 1, 4, 5) if f"PartType{kind}" in snapshot):
        for table in ("Group", "Subhalo"):
            expected = plain.members(snapshot, catalog, kind, table)
            assert_array_equal(in_source_order(box, kind, f"{table}ID"), expected)
    rows = np.flatnonzero(plain.members(snapshot, catalog, 1, "Group") == 0)
    assert sorted(box.particles("dm", [], halo=0).source_row.values) == rows.tolist() != []


@pytest.mark.parametrize("unit", FOLLOWED, ids=str)
def test_rockstar_catalogs_match_their_sources(root, unit):
    box, folder = selection(root, *unit).box(), folder_of(root, "Rockstar", *unit[:2])
    found = stored_tables(box, "rockstar")
    expected = plain.text_table(folder / f"hlists/hlist_{box.a:.5f}.list")
    assert_same_text(found.pop("hlist"), expected)
    assert_allclose(box.catalog("rockstar", "Rvir").Rvir, expected["Rvir"] / 1000)
    if unit == (HYDRO, "CV_0", 90):
        numbers, particle_ids = plain.rockstar_binary(folder / "halos_90.0.bin")
        assert_same_text(found.pop("out"), plain.text_table(folder / "out_90.list"))
        assert_array_equal(np.hstack(list(found.pop("binary").values())), numbers)
        assert_array_equal(found.pop("particles")["ParticleIDs"], particle_ids)
    assert not found


@pytest.mark.parametrize(
    ("suite", "kind", "tree"),
    [
        *((suite, "sublink", "SubLink") for suite in (HYDRO, NBODY)),
        *((suite, "consistent_trees", "Rockstar") for suite in (HYDRO, NBODY)),
        (HYDRO, "sublink_gal", "SubLink_gal"),
    ],
)
def test_trees_match_their_sources(root, suite, kind, tree):
    box, folder = selection(root, suite, "CV_0", 90).box(), folder_of(root, tree, suite, "CV_0")
    stored = stored_tables(box, kind)
    order = np.argsort(stored["steps"]["source_row"])
    found = {name: values[order] for name, values in stored["Tree"].items()}
    if kind == "consistent_trees":
        nodes = plain.text_table(folder / "trees/tree_0_0_0.dat")
        assert_same_text(found, nodes)
        ids, today = nodes["id"].astype(int), np.flatnonzero(nodes["scale"] == 1)
    else:
        nodes = plain.hdf5_tables([folder / "tree_extended.hdf5"])["Tree"]
        assert_same_columns(found, nodes)
        ids, today = nodes["SubfindID"], np.flatnonzero(nodes["SnapNum"] == 90)
    earlier = plain.main_progenitors(nodes)[today]
    history = box.trees(kind).main_branch(ids[today])
    assert (earlier >= 0).any()
    assert_array_equal(history.id.sel(snapshot=61), np.where(earlier < 0, -1, ids[earlier]))


@pytest.mark.parametrize(("suite", "run"), [(HYDRO, "CV_0"), (NBODY, "CV_1")])
def test_star_formation_logs_match_their_sources(root, suite, run):
    log = np.loadtxt(folder_of(root, "Sims", suite, run) / "extra_files/sfr.txt")
    box = selection(root, suite, run, 61).box()
    assert_array_equal(list(stored_tables(box, "sfr")["steps"].values()), log.T)
    assert_array_equal(box.sfr_log(repeats=True).sfr, log[:, 2])


@pytest.mark.parametrize("unit", FOLLOWED, ids=str)
def test_published_spectra_match_their_sources(root, unit):
    one = selection(root, *unit)
    paths = folder_of(root, "Pk", *unit[:2]).glob(f"Pk_*_z={one.box().redshift:.2f}.txt")
    expected = {path.name.split("_")[1]: np.loadtxt(path).T for path in paths}
    found = {
        name: np.array([t["k"], t["power"]]) for name, t in stored_tables(one.box(), "pk").items()
    }
    assert_same_columns(found, expected)
    assert_array_equal(one.power_spectrum(published=True), expected["m"][1])


@pytest.mark.parametrize(("suite", "folder"), [(HYDRO, HYDRO), (NBODY, "Nbody")])
def test_published_maps_match_their_sources(root, suite, folder):
    one = selection(root, suite, "CV_0", 90)
    paths = (root / "source").glob(f"**/2D_maps/data/{folder}/*.npy")
    expected = {path.name.split("_")[1]: np.load(path).ravel() for path in paths}
    assert_same_columns(stored_tables(one.box(), "cmd")["maps"], expected)
    assert_array_equal(one.maps("Mtot", published=True).Mtot.values.ravel(), expected["Mtot"])


def assert_results_are_served(root, lake):
    with np.load(root / "answers.npz") as answers, particle_reads() as reads:
        for name in QUERIES.keys() & answers.keys():
            assert_array_equal(answer(name, lake), answers[name], err_msg=name, strict=True)
    assert reads == []


def test_stored_results_answer_their_queries(root):
    assert_results_are_served(root, root / "lake")


def test_kept_results_can_be_read_without_their_queries(root):
    kept = list(cl.kept_results(root / "lake"))
    arrays = [array.values for result in kept for array in result.values()]
    with np.load(root / "answers.npz") as answers:
        for name, values in answers.items():
            assert any(np.array_equal(a, values, equal_nan=True) for a in arrays), name
    assert any(result.attrs["recipe"].startswith("igm_temperature(") for result in kept)


def test_the_lake_can_grow_be_collected_and_get_its_particles_back(root, copy):
    report = cl.ingest(root / "source", copy, restore=False, progress=False)
    [new] = (outcome for outcome in report.outcomes if outcome.action != "unchanged")
    assert (new.action, HELD_BACK in new.unit) == ("ingested", True)
    assert cl.gc(copy, grace=0).bytes > 0
    assert_results_are_served(root, copy)

    cl.ingest(root / "source", copy, run=DROPPED, progress=False)
    for run in (HELD_BACK, DROPPED, "1P_p2_0"):
        expected = plain.hdf5_tables(snapshot_files(root, HYDRO, run, 61))["PartType0"]["Masses"]
        box = selection(copy.parent, HYDRO, run, 61).box()
        assert_array_equal(in_source_order(box, 0, "Masses"), expected)


@pytest.mark.parametrize("archive", ARCHIVES[1:], ids=lambda path: path.name)
def test_a_lake_that_queries_filled_opens_whole(archive, tmp_path):
    root = unpacked(archive, tmp_path)
    one = cl.open_lake(root / "filled", cache=False).sel(run="CV_0", snapshot=90)
    gas = plain.hdf5_tables(snapshot_files(root, HYDRO, "CV_0", 90))["PartType0"]
    groups = subfind_tables(root, HYDRO, "CV_0", 90)["Group"]
    assert_array_equal(one.power_spectrum("dm"), np.load(root / "filled.npy"))
    assert_array_equal(in_source_order(one.box(), 0, "Density"), gas["Density"])
    assert_array_equal(
        stored_tables(one.box(), "subfind")["Group"]["GroupMass"], groups["GroupMass"]
    )
    assert one.box()._reader.manifest.tables["PartType1"].freed
    assert not cl.verify(root / "filled", root / "source", progress=False).failed
