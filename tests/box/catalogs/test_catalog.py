"""`Lake.catalog`: the halos of all runs as one table."""

import re
import shutil
from unittest import mock

import h5py
import numpy as np
import pytest

import camels_lake as cl
from camels_lake.query.products import catalogs as lazy
from camels_lake.store.arrays.chunk_reader import ChunkReader
from camels_lake.store.tables import packed_tables
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.handmade_snapshots import (
    BOX,
    A,
    H,
    random_particles,
    run_folder,
    write_parameter_table,
    write_snapshot,
)
from tests.helpers.reference_statistics import spectrum
from tests.helpers.results import assert_identical

SIZES = {"SB35_2": 50, "SB35_3": 0, "SB35_10": 23}
DATA = {run: random_halos(count, seed=count) for run, count in SIZES.items()}
SIGMA8 = {"SB35_2": 0.7, "SB35_3": 0.8, "SB35_10": 0.9}


def subfind_folder(root, run="CV_0", **location):
    """Return the folder of a run's Subfind catalogs."""
    return product_folder(root, "FOF_Subfind", run, **location)


def joined(table, name):
    """Return a source field of all runs, end to end."""
    return np.concatenate([data[table][name] for data in DATA.values()])


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """Return a lake of three runs, one without halos, in chunks of eight rows."""
    root = tmp_path_factory.mktemp("catalogs")
    for run, data in DATA.items():
        write_catalog(subfind_folder(root / "release", run), data, pieces=3)
    write_catalog(
        subfind_folder(root / "release", "SB35_2", suite="IllustrisTNG_DM"), random_halos(7)
    )
    write_parameter_table(
        root / "release", {run: {"sigma8": value} for run, value in SIGMA8.items()}
    )
    with mock.patch.object(packed_tables, "CHUNK_ROWS", 8):
        cl.ingest(root / "release", root / "lake")
    return cl.open_lake(root / "lake", cache=False).sel(snapshot=61)


def test_all_runs_are_one_table_in_natural_order(lake):
    table = lake.catalog("subhalos", units="code")
    for name in DATA["SB35_2"]["Subhalo"]:
        np.testing.assert_array_equal(table[name], joined("Subhalo", name), strict=True)
    counts = [len(data["Subhalo"]["SubhaloMass"]) for data in DATA.values()]
    assert table.run.values.tolist() == np.repeat(list(DATA), counts).tolist()
    assert len(set(map(id, table.compute().run.values))) == 2  # one string a run, not one a row
    assert table.id.values.tolist() == [row for count in counts for row in range(count)]
    assert set(table.snapshot.values) == {61} and set(table.redshift.values) == {1}
    stars = table.SubhaloMassType.sel(type="stars")
    np.testing.assert_array_equal(stars, joined("Subhalo", "SubhaloMassType")[:, 4])


@pytest.mark.parametrize(
    ("kind", "name", "comoving", "physical", "label"),
    [
        ("halos", "GroupPos", 1e-3, 1e-3 * A / H, "Mpc"),
        ("halos", "GroupVel", 1 / A, 1 / A, "km/s"),
        ("halos", "Group_M_Crit200", 1e10, 1e10 / H, "Msun"),
        ("subhalos", "SubhaloVel", 1, 1, "km/s"),
    ],
)
def test_fields_are_converted_to_comoving_and_physical_units(
    lake, kind, name, comoving, physical, label
):
    stored = joined("Group" if kind == "halos" else "Subhalo", name)
    np.testing.assert_allclose(lake.catalog(kind, name)[name], stored * comoving, rtol=1e-6)
    values = lake.catalog(kind, name, units="physical")[name]
    np.testing.assert_allclose(values, stored * physical, rtol=1e-6)
    assert values.units == label


def test_where_takes_components_parameters_and_the_chosen_units(lake):
    stars = joined("Subhalo", "SubhaloMassType")[:, 4]
    sigma8 = np.concatenate(
        [[SIGMA8[r]] * len(d["Subhalo"]["SubhaloMass"]) for r, d in DATA.items()]
    )
    wanted = stars * 1e10 / H > 3e9 * sigma8
    for component in ("4", "stars"):
        where = f"SubhaloMassType[{component}] > 3e9 * sigma8"
        table = lake.catalog("subhalos", ["SubhaloIDMostbound", "sigma8"], where, units="physical")
        expected = joined("Subhalo", "SubhaloIDMostbound")[wanted]
        np.testing.assert_array_equal(table.SubhaloIDMostbound, expected, strict=True)
        np.testing.assert_array_equal(table.sigma8, sigma8[wanted])
    assert set(lake.catalog("halos", [], "sigma8 > 0.75").run.values) == {"SB35_10"}


def test_top_keeps_the_largest_of_each_box_among_those_that_pass(lake):
    table = lake.catalog("subhalos", "SubhaloMass", "SubhaloPos[x] < 15", top=3, by="SubhaloMass")
    for run in ("SB35_2", "SB35_10"):
        data = DATA[run]["Subhalo"]
        order = np.argsort(-data["SubhaloMass"])
        expected = order[data["SubhaloPos"][order, 0] < 15_000][:3]
        assert table.id[table.run == run].values.tolist() == expected.tolist()


def test_a_subhalo_carries_its_host_and_a_halo_its_central(lake):
    data, one = DATA["SB35_2"], lake.sel(run="SB35_2")
    hosts, first = data["Subhalo"]["SubhaloGrNr"], data["Group"]["GroupFirstSub"]
    table = one.catalog("subhalos", ["GroupPos", "is_central"], "GroupMass > 30", units="code")
    rows = np.flatnonzero(data["Group"]["GroupMass"][hosts] > 30)
    np.testing.assert_array_equal(table.GroupPos, data["Group"]["GroupPos"][hosts[rows]])
    np.testing.assert_array_equal(table.is_central, np.isin(rows, first))
    faint = one.catalog("halos", [], "SubhaloLenType[stars] < 30")
    expected = (first >= 0) & (data["Subhalo"]["SubhaloLenType"][first, 4] < 30)
    assert faint.id.values.tolist() == np.flatnonzero(expected).tolist()


@pytest.mark.parametrize("links", [np.array([0, 2**32 - 1, 1], "u4"), np.array([0, -1, 1], "i4")])
def test_a_group_without_a_central_has_gaps(release_root, lake_root, links):
    subhalos = {"SubhaloMass": np.array([5, 7], "f4"), "SubhaloIDMostbound": 2**60 + np.arange(2)}
    write_catalog(
        subfind_folder(release_root), {"Group": {"GroupFirstSub": links}, "Subhalo": subhalos}
    )
    cl.ingest(release_root, lake_root)
    table = cl.open_lake(lake_root).catalog("halos", [*subhalos, "GroupFirstSub"], units="code")
    np.testing.assert_array_equal(table.SubhaloMass, [5, np.nan, 7])
    assert table.SubhaloIDMostbound.values.tolist() == [2**60, -1, 2**60 + 1]
    np.testing.assert_array_equal(table.GroupFirstSub, links, strict=True)
    served = cl.open_lake(lake_root).catalog("halos", "GroupFirstSub").GroupFirstSub
    assert served.values.tolist() == [0, -1, 1]


def test_a_catalog_without_halos_is_an_empty_table(lake):
    table = lake.sel(run="SB35_3").catalog("halos", where="Group_M_Crit200 > 1").compute()
    assert table.GroupPos.shape == (0, 3) and table.GroupLenType.dtype == np.int32
    assert lake.sel(run="SB35_3").index.has_subfind
    with pytest.raises(cl.MissingDataError, match=r"lack subfind.*SB35_3 snapshot 61"):
        lake.nbody.catalog("halos")
    assert set(lake.nbody.catalog("halos", missing="drop").run.values) == {"SB35_2"}


def test_only_the_chunks_that_are_needed_are_read(lake):
    decoded, make = [], ChunkReader.__init__

    def counting(reader, *arguments):
        make(reader, *arguments)
        decoded.extend(reader.chunks)

    one, third = lake.sel(run="SB35_2"), DATA["SB35_2"]["Group"]["GroupMass"][2]
    with mock.patch.object(ChunkReader, "__init__", counting):
        one.catalog("halos")
        assert not decoded
        table = one.catalog("halos", where=f"GroupMass >= {float(third)}", units="code")
        assert (len(table.row), len(decoded)) == (3, 1)
        table[["GroupPos", "GroupMass"]].compute()
        assert len(decoded) == 1 + 3


def test_a_long_table_is_cut_into_equal_blocks_with_lazy_labels(lake, monkeypatch):
    whole = lake.catalog("subhalos", ["SubhaloPos"], "SubhaloMass > 1e10").compute()
    monkeypatch.setattr(lazy, "BLOCK_ROWS", 7)
    monkeypatch.setattr(lazy, "_MOST_ROWS_IN_MEMORY", 10)
    table = lake.catalog("subhalos", ["SubhaloPos"], "SubhaloMass > 1e10")
    assert set(table.run.chunks[0][:-1]) == {7}
    assert_identical(table.compute(), whole)


def test_a_box_gives_the_same_table_to_a_statistic(lake):
    def massive(box):
        return box.catalog("halos", ["GroupPos"], "Group_M_Crit200 > 1e12")

    applied, direct = lake.apply(massive), massive(lake)
    for name in ("GroupPos", "id", "run"):
        np.testing.assert_array_equal(applied[name], direct[name])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "halo"}, "Did you mean 'halos'"),
        ({"fields": "Group_M_crit200"}, "Did you mean 'Group_M_Crit200'"),
        ({"where": "GroupMas > 1e30"}, "Did you mean 'GroupMass'"),
        ({"where": "GroupMass > 1e30 and nonsense > 1"}, "Unknown field"),
        ({"where": "GroupPos > 1"}, "several components"),
        ({"fields": "GroupPos[3]"}, "x, y, z"),
        ({"fields": "GroupSFR"}, "has no GroupSFR"),
        ({"where": "n_s > 0.9"}, "No parameter table gave SB35_2 a value of n_s"),
        ({"top": 3}, "go together"),
        ({"top": 0, "by": "GroupMass"}, "whole number"),
    ],
)
def test_a_mistake_is_named_at_once(lake, arguments, message):
    with pytest.raises(cl.LakeError, match=message):
        lake.sel(run="SB35_2").catalog(**{"kind": "halos"} | arguments)


@pytest.mark.parametrize("weight", [None, "SubhaloMass"])
def test_subhalos_as_the_tracers_of_a_spectrum(lake, weight):
    data = DATA["SB35_2"]["Subhalo"]
    rows = data["SubhaloMass"] > 1
    positions = data["SubhaloPos"][rows].astype(float) / 1000
    positions[:, 2] += data["SubhaloVel"][rows, 2] / (A * 100 * np.sqrt(0.3 / A**3 + 0.7))
    weights = data[weight][rows].astype(float) if weight else np.ones(rows.sum())
    options = {"where": "SubhaloMass > 1e10", "weight": weight, "redshift_space": True}
    power = lake.power_spectrum("subhalos", 12, **options).compute()
    size = BOX / 1000
    expected = spectrum(1000 * positions, weights, 12)
    np.testing.assert_allclose(power.sel(run="SB35_2"), expected, rtol=1e-4)
    noise = size**3 * (weights**2).sum() / weights.sum() ** 2
    np.testing.assert_allclose(power.shot_noise.sel(run="SB35_2"), noise, rtol=1e-6)
    assert power.sel(run="SB35_3").isnull().all()


def test_each_kind_of_work_runs_over_the_outputs_that_have_its_products(release_root, lake_root):
    write_snapshot(run_folder(release_root), random_particles(dm=40))
    write_catalog(subfind_folder(release_root), random_halos(4))
    write_catalog(subfind_folder(release_root), random_halos(9), number=90, a=1.0)
    cl.ingest(release_root, lake_root, products=["snapshot", "subfind"])
    lake = cl.open_lake(lake_root)
    assert lake.sel(z=slice(0, 2)).power_spectrum(mesh=4).snapshot.values.tolist() == [61]
    assert lake.apply(lambda box: box.count("dm")).values.tolist() == [[40]]
    assert lake.apply(lambda box: len(box.catalog("halos").row)).values.tolist() == [[4, 9]]
    counts = lake.sel(snapshot=[61, 90]).apply(lambda box: box.count("dm"), missing="nan")
    np.testing.assert_array_equal(counts, [[40, np.nan]])
    with pytest.raises(cl.MissingDataError, match="never ingested: CV_0 snapshot 90"):
        lake.sel(z=0).power_spectrum()


def test_arepo_catalogs_read_back_bit_for_bit(shared_data, lake_root):
    cl.ingest(shared_data / "arepo", lake_root, products="subfind")
    lake = cl.open_lake(lake_root)
    for suite, selected in (("IllustrisTNG", lake), ("IllustrisTNG_DM", lake.nbody)):
        paths = sorted((shared_data / "arepo/FOF_Subfind" / suite).rglob("*.hdf5"))
        for kind, group in (("halos", "Group"), ("subhalos", "Subhalo")):
            parts = {}
            for path in paths:
                with h5py.File(path) as file:
                    for name, dataset in file[group].items():
                        parts.setdefault(name, []).append(dataset[:])
            table = selected.catalog(kind, units="code").compute()
            assert table.keys() == parts.keys()
            for name, pieces in parts.items():
                np.testing.assert_array_equal(table[name], np.concatenate(pieces), strict=True)
    assert lake.sel(z=0).index.n_subhalos.item() == 49


def test_arepo_catalogs_obey_their_definitions_in_physical_units(shared_data, lake_root):
    cl.ingest(shared_data / "arepo", lake_root, products="subfind")
    fields = ["Group_M_Crit200", "Group_R_Crit200", "GroupVel", "SubhaloVel"]
    where = "GroupNsubs == 1 and GroupLen > 100"
    table = cl.open_lake(lake_root).sel(z=2).catalog("halos", fields, where, units="physical")
    critical = 2.775e11 * 0.72**2 * (0.36 * (1 + table.redshift) ** 3 + 0.64)
    density = table.Group_M_Crit200 / (4 / 3 * np.pi * table.Group_R_Crit200**3)
    np.testing.assert_allclose(density / critical, 200, rtol=0.02)
    assert len(table.row) > 3 and abs(table.GroupVel).mean() > 20
    assert np.median(abs(table.GroupVel - table.SubhaloVel)) < 1


def test_every_column_of_a_tng_catalog_has_units(shared_data, tmp_path, lake_root):
    """Piece 88 is made a whole catalog, and moved to a time at which powers of a show."""
    a, h, path = 0.5, 0.6774, tmp_path / "source/groups_067.hdf5"
    path.parent.mkdir()
    shutil.copyfile(shared_data / "tng-subfind-pieces/fof_subhalo_tab_099.88.hdf5", path)
    with h5py.File(path, "a") as file:
        whole = {"NumFiles": 1, "Ngroups_Total": 1, "Nsubgroups_Total": 1247}
        file["Header"].attrs.update(whole | {"Time": a, "Redshift": 1})
        stored = {name: data[:] for t in ("Group", "Subhalo") for name, data in file[t].items()}
    cl.ingest(path.parent, lake_root, suite="TNG", volume="L75n1820", set="TNG", run="TNG100")
    lake = cl.open_lake(lake_root)
    code, physical = (
        {n: c for kind in ("halos", "subhalos") for n, c in lake.catalog(kind, units=units).items()}
        for units in ("code", "physical")
    )
    assert len(stored) == 76 and code.keys() == stored.keys()
    by_name = {  # the first that matches
        "Metal|Len|Nsubs|FirstSub|GrNr|Parent|IDMost|Flag": ("1", 1),
        "SFR": ("Msun/yr", 1),
        "Mdot": ("Msun/yr", 1e10 / 0.9778e9),
        "Pos|CM|_R_|HalfmassRad|VmaxRad|PhotometricsRad": ("Mpc", a / h / 1000),
        "Mass|_M_": ("Msun", 1e10 / h),
        "GroupVel": ("km/s", 1 / a),
        "Vel|Vmax": ("km/s", 1),
        "Spin": ("Mpc km/s", 1 / h / 1000),
        "Bfld": ("G", 2.6019e-6 * h / a**2),
        "Photometrics": ("mag", 1),
    }
    for name, values in stored.items():
        unit, factor = next(known for pattern, known in by_name.items() if re.search(pattern, name))
        np.testing.assert_array_equal(code[name], values, strict=True)
        np.testing.assert_allclose(physical[name], values * np.float64(factor), 2e-5, 1e-37)
        assert physical[name].units == unit


def test_ids_stay_exact_whatever_their_width(release_root, lake_root):
    wide, short = random_halos(9), random_halos(20)
    short["Subhalo"]["SubhaloIDMostbound"] = short["Subhalo"]["SubhaloIDMostbound"].astype("u4")
    short["Group"]["GroupFirstSub"] = short["Group"]["GroupFirstSub"].astype("u4")
    for run, data in {"CV_0": wide, "CV_1": short}.items():
        write_catalog(subfind_folder(release_root, run), data)
    cl.ingest(release_root, lake_root)
    lake, name = cl.open_lake(lake_root), "SubhaloIDMostbound"
    ids = [data["Subhalo"][name].tolist() for data in (wide, short)]
    largest = lake.catalog("subhalos", name, top=3, by=name)[name].values
    assert largest.tolist() == [n for own in ids for n in sorted(own)[:-4:-1]]
    firsts = [data["Group"]["GroupFirstSub"].view("i4") for data in (wide, short)]
    centrals = [[*own, -1][n] for own, rows in zip(ids, firsts, strict=True) for n in rows]
    assert lake.catalog("halos", name)[name].values.tolist() == centrals
    with pytest.raises(cl.UsageError, match="store GroupFirstSub as int32, and others as uint32"):
        lake.catalog("halos", "GroupFirstSub", units="code").compute()
    with pytest.raises(cl.MissingDataError, match="lack particles"):
        lake.power_spectrum()


def test_a_shared_twin_has_the_parameters_of_the_run_that_it_serves(release_root, lake_root):
    winds = {"1P_p1_0": 3.6, "1P_p3_1": 7.2}
    for run in winds:
        write_catalog(subfind_folder(release_root, run), random_halos(3))
    write_catalog(subfind_folder(release_root, "1P_p1_0", suite="IllustrisTNG_DM"), random_halos(2))
    write_parameter_table(
        release_root, {run: {"WindEnergyIn1e51erg": wind} for run, wind in winds.items()}
    )
    cl.ingest(release_root, lake_root)
    twins = cl.open_lake(lake_root).nbody
    table = twins.catalog("halos", "WindEnergyIn1e51erg")
    assert table.WindEnergyIn1e51erg.values.tolist() == [3.6, 3.6, 7.2, 7.2]
    windy = twins.catalog("halos", [], "WindEnergyIn1e51erg > 5")
    assert windy.run.values.tolist() == ["1P_p3_1"] * 2


@pytest.mark.parametrize("rows", [slice(1, 40, 3), slice(None, None, -1)])
def test_plain_reads_honour_the_step_of_a_slice(lake, rows):
    halos = lake.sel(run="SB35_2").box().catalog_columns("halos")
    np.testing.assert_array_equal(halos.read("GroupPos", rows), halos.read("GroupPos")[rows])
