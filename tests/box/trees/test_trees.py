"""Merger trees: the walks, their fields and times, and many runs at once."""

import numpy as np
import pytest
import xarray as xr
from scipy.integrate import quad

import camels_lake as cl
from camels_lake.schema.outputs import SCALE_FACTORS
from tests.helpers.handmade_halos import product_folder, write_catalog
from tests.helpers.handmade_snapshots import COSMOLOGY, H
from tests.helpers.handmade_trees import (
    FIRST_ID,
    Node,
    assert_follows_links,
    nodes_in,
    random_forest,
    write_consistent_trees,
    write_sublink,
)
from tests.helpers.results import assert_identical

# One merger onto the main branch, and one within the branch that merges.
TWO_MERGERS = [
    *(Node(90, 0, -1, 20), Node(89, 0, 0, 10), Node(88, 0, 1, 16)),
    *(Node(89, 1, 0, 3), Node(88, 1, 3, 4), Node(88, 2, 3, 1)),
]


@pytest.fixture
def ingested(release_root, lake_root):
    """Return a function that ingests the release and returns the opened lake."""

    def ingest():
        cl.ingest(release_root, lake_root, progress=False)
        return cl.open_lake(lake_root)

    return ingest


def write_subhalos(root, number, count, a=None, **fields):
    """Write a catalog in which each subhalo is a halo's central, and one more halo has none."""
    ids = np.arange(count, dtype="i4")
    subhalos = {"SubhaloGrNr": ids, "SubhaloMass": (100 * number + ids).astype("f4")} | fields
    data = {"Group": {"GroupFirstSub": np.append(ids, -1).astype("u4")}, "Subhalo": subhalos}
    folder = product_folder(root, "FOF_Subfind")
    write_catalog(folder, data, number=number, a=a or SCALE_FACTORS[number])


def test_descendants_of_a_side_progenitor_are_related_to_it(release_root, ingested):
    links = [Node(2, 0), Node(1, 0, 0), Node(0, 0, 1), Node(1, 1, 0), Node(0, 1, 3)]
    write_sublink(release_root, links)
    found = ingested().sel(snapshot=1).trees("sublink").descendants(1, "SubhaloID")
    assert found.SubhaloID.values.tolist() == [[-1, FIRST_ID + 3, FIRST_ID]]


def test_mergers_have_an_explicit_scope(release_root, ingested):
    write_sublink(release_root, TWO_MERGERS)
    trees = ingested().trees("sublink")
    assert trees.mergers(0, scope="main_branch").mass_ratio.values.tolist() == [4 / 16]
    whole = trees.mergers(0, "Mass", scope="tree", units="code")
    assert whole.secondary_mass.values.tolist() == [4, 1]
    assert (whole.snapshot.values.tolist(), whole.Mass.values.tolist()) == ([90, 89], [20, 3])
    with pytest.raises(TypeError, match="scope"):
        trees.mergers(0)


def test_hosts_lie_in_other_trees_and_phantoms_have_no_rockstar_row(release_root, ingested):
    halo = [Node(90, FIRST_ID, -1, 50), Node(89, 11, 0, 40), Node(88, 12, 1, 30)]
    satellite = [Node(90, 20), Node(89, 21, 3), Node(88, 22, 4)]
    changes = {3: {"pid": FIRST_ID}, 4: {"pid": 11, "phantom": 1, "Orig_halo_ID": 0}}
    write_consistent_trees(release_root, halo + satellite, side=2, changes=changes)
    trees = ingested().trees("consistent_trees")
    found = trees.main_branch(20, ["host_Mvir", "host_id", "rockstar_id", "is_central"]).isel(row=0)
    np.testing.assert_array_equal(found.host_Mvir, [np.nan, 40e10, 50e10])
    assert found.host_id.values.tolist() == [-1, 11, FIRST_ID]
    assert found.phantom.values.tolist() == [False, True, False]
    assert found.rockstar_id.values.tolist() == [5, -1, 3]
    assert (found.id.values.tolist(), found.is_central.values.tolist()) == ([22, 21, 20], [1, 0, 0])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["sublink", "consistent_trees"])
def test_walks_through_random_forests_follow_the_links(
    kind, seed, release_root, ingested, monkeypatch
):
    monkeypatch.setattr(
        "camels_lake.sources.products.tree_layout._CHUNK_ROWS", {"Tree": 16, "steps": 32}
    )
    nodes = random_forest(seed)
    if kind == "sublink":
        write_sublink(release_root, nodes, name=("tree.hdf5", "tree_extended.hdf5")[seed % 2])
    else:
        write_consistent_trees(release_root, nodes, side=1 + seed % 2)
    lake = ingested()
    for snapshot in (90, 84 + seed):
        assert_follows_links(lake.sel(snapshot=snapshot).trees(kind), nodes, snapshot)


def test_times_and_units_are_those_of_each_output(release_root, ingested):
    nodes = [Node(90, 0), Node(60, 0, 0), Node(30, 0, 1)]
    ones = np.ones((3, 3), "f4")
    write_sublink(release_root, nodes, extra={"SubhaloPos": 1000 * ones, "GroupVel": ones})
    write_subhalos(release_root, 60, 1, a=0.49)
    trees, a = ingested().sel(z=0).trees("sublink"), np.array([SCALE_FACTORS[30], 0.49, 1])
    found = trees.main_branch(0, ["SubhaloPos", "GroupVel[y]", "Mass"], units="physical").isel(
        row=0
    )
    np.testing.assert_allclose(found.SubhaloPos.sel(xyz="z"), a / H, 1e-6)
    np.testing.assert_allclose(found["GroupVel[y]"], 1 / a, 1e-6)
    np.testing.assert_allclose(found.Mass, 1e10 / H, 1e-6)
    assert (found.SubhaloPos.units, found.Mass.units) == ("Mpc", "Msun")
    np.testing.assert_allclose(found.redshift, 1 / a - 1, atol=1e-9)
    assert found.nominal_time.values.tolist() == [True, False, True]
    matter = COSMOLOGY["Omega0"]
    ages = [quad(lambda x: (matter / x + (1 - matter) * x * x) ** -0.5, 0, end)[0] for end in a]
    np.testing.assert_allclose(found.age, 9.7779 / H * np.array(ages), 1e-5)


def test_fields_that_the_trees_lack_come_from_the_catalogs(release_root, ingested):
    write_sublink(release_root, TWO_MERGERS, name="tree.hdf5")
    write_subhalos(release_root, 90, 2)
    write_subhalos(release_root, 89, 2)
    lake = ingested()
    trees, halos = lake.trees("sublink"), lake.catalog("halos", [])
    with pytest.raises(cl.MissingDataError, match="subfind catalog of the outputs 88"):
        trees.main_branch(halos, "SubhaloMass")
    found = trees.main_branch(halos, ["SubhaloMass", "is_central"], units="code", missing="nan")
    nan = np.nan  # of subhalo 1 at output 90, which is in no tree, and of halos without a subhalo
    expected = [[8900, nan], [8901, nan], [nan, nan], [8900, 9000], [nan, nan], [nan, nan]]
    np.testing.assert_array_equal(found.SubhaloMass.sel(snapshot=[89, 90]), expected)
    np.testing.assert_array_equal(found.is_central[3], [nan, 1, 1])
    assert nodes_in(found, 1) == [(88, 1), (89, 1)]


@pytest.mark.parametrize("name", ["tree.hdf5", "tree_extended.hdf5"])
def test_signed_ids_and_other_widths_read_as_in_catalogs(release_root, ingested, name):
    def fields(count):
        return {
            "SubhaloIDMostbound": np.full(count, 2**31 + 5, "u4").view("i4"),
            "SubhaloMassType": np.tile(np.float32([1, 2]), (count, 1)),
            "SubhaloGasMetalFractions": np.tile(np.arange(11, dtype="f4"), (count, 1)),
        }

    is_extended = "extended" in name
    write_sublink(release_root, TWO_MERGERS, name=name, extra=fields(6) if is_extended else None)
    for number in (89, 90):
        write_subhalos(release_root, number, 2, **fields(2))
    names = ["SubhaloIDMostbound", "SubhaloMassType[stars]", "SubhaloGasMetalFractions[Fe]"]
    trees = ingested().sel(snapshot=90).trees("sublink")
    found = trees.main_branch(0, names, missing="nan").isel(row=0)
    assert found[names[0]].values.tolist() == [2**31 + 5 if is_extended else -1, *[2**31 + 5] * 2]
    assert [found[name].values[1:].tolist() for name in names[1:]] == [[0, 0], [10, 10]]


@pytest.mark.parametrize(
    ("labels", "catalogs", "volume", "numbers"),
    [
        ([31, 32, 33], {}, "L25n256", [86, 88, 90]),
        ([0, 3, 33], {90: 2}, "L25n256", [14, 28, 90]),
        ([32, 33], {33: 9, 90: 2}, "L25n256", [88, 90]),
        ([32, 33], {33: 2, 90: 9}, "L25n256", [32, 33]),
        ([32, 33], {33: 2}, "L25n256", [32, 33]),
        ([24, 33], {}, "L25n256", [24, 33]),
        ([31, 32], {}, "L25n256", [31, 32]),
        ([32, 33], {}, "L50n512", [32, 33]),
    ],
)
def test_only_trees_of_34_outputs_are_renumbered(
    labels, catalogs, volume, numbers, release_root, ingested
):
    nodes = [Node(label, 1, index - 1) for index, label in enumerate(reversed(labels))]
    write_sublink(release_root, nodes, volume=volume)
    for number, count in catalogs.items():
        write_subhalos(release_root, number, count)
    found = ingested().sel(snapshot=numbers[-1]).trees("sublink").main_branch(1, "SnapNum")
    assert (found.snapshot.values.tolist(), found.SnapNum.values.tolist()) == (numbers, [labels])


@pytest.mark.parametrize(("count", "cause"), [(2, "subhalo 2 at output 88"), (3, "SubhaloLen of")])
def test_trees_that_contradict_the_catalogs_are_refused(count, cause, release_root, ingested):
    write_sublink(release_root, TWO_MERGERS, extra={"SubhaloLen": np.full(6, 20, "i4")})
    write_subhalos(release_root, 88, count, SubhaloLen=np.full(count, 21, "i4"))
    with pytest.raises(cl.SourceError, match=f"contradict its catalogs.*{cause}"):
        ingested().sel(snapshot=90).trees("sublink").main_branch(0, "SubhaloMass", missing="nan")


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """Return a synthetic lake with trees, in which CV_1 has catalogs but no trees."""
    root, runs = tmp_path_factory.mktemp("trees"), ["SB35_0", "SB35_1"]
    common = {"snapshots": [50, 70, 90], "particles": 16, "pieces": 1}
    products = ["subfind", "sublink", "rockstar", "consistent_trees"]
    cl.synthetic.write_archive(root / "source", runs=runs, products=products, **common)
    cl.synthetic.write_archive(root / "source", runs="CV_1", products="subfind", **common)
    cl.ingest(root / "source", root / "lake", progress=False)
    return cl.open_lake(root / "lake")


@pytest.mark.parametrize(
    ("kind", "catalog", "fields"),
    [
        ("sublink", "subhalos", ["SubhaloPos", "SubhaloMassType[stars]", "GroupVel", "Omega0"]),
        ("consistent_trees", "rockstar", ["Position", "Rvir", "Mpeak"]),
    ],
)
def test_values_along_branches_are_those_of_the_catalogs(kind, catalog, fields, lake):
    runs = lake.sel(set="SB35")
    table = runs.catalog(catalog, fields, units="physical").compute()
    start = table.isel(row=np.random.default_rng(0).permutation(table.sizes["row"]))
    found = lake.trees(kind).main_branch(start, fields, units="physical")
    assert (found.id >= 0).sum("snapshot").max() == 3
    np.testing.assert_array_equal(found.id.sel(snapshot=start.snapshot.variable), start.id)
    keys = zip(*(table[name].values for name in ("run", "snapshot", "id")), strict=True)
    rows, present = {key: row for row, key in enumerate(keys)}, found.id.values >= 0
    cells = (found.run.values, found.snapshot.values, found.id.values)
    expected = [rows[cells[0][r], cells[1][c], cells[2][r, c]] for r, c in np.argwhere(present)]
    for name in [*fields, "redshift"]:
        np.testing.assert_allclose(found[name].values[present], table[name].values[expected], 1e-6)
    assert len(np.unique(found.age.sel(snapshot=90))) == 2


def test_branches_carry_the_parameters_of_their_runs(lake):
    runs = lake.sel(set="SB35", z=0)
    start = runs.catalog("halos", ["Omega0", "h"], top=2, by="GroupMass").isel(row=[3, 0, 2])
    found = runs.trees("sublink").main_branch(start, ["a", "h", "sigma8"])
    assert found.Omega0.dims == ("row",) and len(np.unique(found.Omega0)) == 2
    np.testing.assert_array_equal(found.coords["Omega0"], start.Omega0)
    np.testing.assert_array_equal(found.h.sel(snapshot=90), start.h)
    np.testing.assert_allclose(found.a, 1 / (1 + found.redshift.where(found.id >= 0)))
    assert found.data_vars["sigma8"].dims == ("row", "snapshot")


def test_runs_without_trees_raise_or_give_gaps_or_are_dropped(lake):
    start, trees = (
        lake.sel(z=0).catalog("subhalos", [], top=2, by="SubhaloMass"),
        lake.trees("sublink"),
    )
    with pytest.raises(cl.MissingDataError, match=r"lack sublink.*CV_1"):
        trees.main_branch(start)
    kept, dropped = (trees.main_branch(start, missing=policy) for policy in ("nan", "drop"))
    assert kept.Mass.notnull().any("snapshot").values.tolist() == [False] * 2 + [True] * 4
    assert_identical(kept.isel(row=slice(2, None)), dropped)
    assert set(trees.subtree(start, missing="drop").start.values) == {2, 3, 4, 5}
    assert trees.main_branch(start.isel(row=[])).Mass.shape == (0, 3)
    assert trees.mergers(start.isel(row=[]), scope="tree").sizes["row"] == 0


def test_starts_that_mean_other_objects_are_refused(lake):
    runs = lake.sel(set="SB35", z=0)
    hydro, twins = runs.catalog("rockstar", []), runs.nbody.catalog("rockstar", "Mvir")
    found = runs.nbody.trees("consistent_trees").main_branch(twins)
    np.testing.assert_array_equal(found.Mvir.sel(snapshot=90), twins.Mvir)
    one = runs.sel(run="SB35_0")
    for trees, start, message in [
        (runs.trees("consistent_trees"), twins, "Twins have their own"),
        (runs.nbody.trees("consistent_trees"), hydro, "Twins have their own"),
        (runs.trees("sublink"), hydro, "not of rockstar"),
        (runs.trees("sublink"), [0], "IDs belong to one box"),
        (runs.trees("sublink"), xr.Dataset(), "not a result of catalog"),
        (one.trees("consistent_trees"), hydro, "rows of SB35_1"),
        (one.trees("sublink"), [0.5], "whole numbers"),
        (one.trees("sublink"), [10**6], "none with ID 1000000"),
    ]:
        with pytest.raises(cl.LakeError, match=message):
            trees.main_branch(start)
    with pytest.raises(cl.UsageError, match="Did you mean 'SubhaloMass'"):
        one.trees("sublink").main_branch(0, "SubhaloMas")


def test_results_save_as_netcdf_and_zarr(lake, tmp_path):
    runs = lake.sel(set="SB35", z=0)
    start, trees = runs.catalog("halos", []), runs.trees("sublink")
    fields = ["SubhaloMassType", "SubhaloID", "is_central"]
    for name, result in enumerate(
        [trees.main_branch(start, fields), trees.mergers(start, scope="tree")]
    ):
        result.to_netcdf(tmp_path / f"{name}.nc")
        xr.testing.assert_equal(xr.load_dataset(tmp_path / f"{name}.nc"), result)
        result.to_zarr(tmp_path / f"{name}.zarr", consolidated=False)
        xr.testing.assert_equal(xr.open_zarr(tmp_path / f"{name}.zarr", consolidated=False), result)


def test_a_cached_statistic_notices_new_trees_and_catalogs(release_root, ingested):
    def first_redshift(box):
        return box.trees("sublink").main_branch(0).redshift.values[0, 0]

    def computed():
        return ingested().sel(run="CV_0", z=0).apply(first_redshift, version=1).compute()

    write_subhalos(release_root, 90, 1)
    write_sublink(release_root, [Node(90, 0), Node(60, 0, 0)])
    assert computed() == pytest.approx(1 / SCALE_FACTORS[60] - 1)
    write_subhalos(release_root, 60, 1, a=0.49)
    assert computed() == pytest.approx(1 / 0.49 - 1)
    write_sublink(release_root, [Node(90, 0), Node(60, 0, 0), Node(30, 0, 1)])
    assert computed() == pytest.approx(1 / SCALE_FACTORS[30] - 1)


def test_a_picture_has_a_column_for_each_branch(release_root, ingested):
    write_sublink(release_root, TWO_MERGERS)
    subtree = ingested().trees("sublink").subtree([0])
    for branches, columns in ((40, [0, 0, 0, 1, 1, 2]), (2, [0, 0, 0, 1, 1])):
        ax = cl.plot.tree(subtree, branches=branches, ax=cl.plot.new_figure().axes[0])
        assert ax.collections[-1].get_offsets()[:, 0].tolist() == columns
        assert (
            ax.collections[-1].get_array().tolist() == subtree.Mass.values[: len(columns)].tolist()
        )
    with pytest.raises(cl.UsageError, match="subtree"):
        cl.plot.tree(ingested().trees("sublink").main_branch(0))


def test_a_run_listed_twice_does_not_shift_the_trees_of_the_next(lake):
    first, second = lake.sel(set="SB35").index.run.values[:2].tolist()
    start = lake.sel(run=second, z=0).catalog("subhalos", "SubhaloMass", top=2, by="SubhaloMass")
    alone, after_repeat = (
        lake.sel(run=runs, z=0).trees("sublink").main_branch(start, "SubhaloMass").SubhaloMass
        for runs in ([second], [first, first, second])
    )
    np.testing.assert_array_equal(after_repeat, alone)
