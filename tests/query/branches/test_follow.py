"""Following statistics and particles along hand-made branches, and along those of a real run."""

import pickle

import h5py
import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from camels_lake.stats.halos.aperture_sums import ApertureSum
from tests.helpers.handmade_halos import product_folder, write_catalog
from tests.helpers.handmade_snapshots import BOX, H, run_folder, write_snapshot
from tests.helpers.handmade_trees import Node, write_sublink
from tests.helpers.known_membership import read_pieces
from tests.helpers.small_lakes import VOLUME

TIMES = [0.2, 0.3, 0.5, 0.8]
SNAPSHOTS = {"CV_0": [0, 2, 3], "CV_1": [2, 3], "CV_2": [3]}  # The last run has no trees.
# Three galaxies, as the rows of each output's subhalos. Galaxy 1 is a satellite of galaxy 0 at
# output 2, and galaxy 2 is first found there.
HALOS = [[[1], [0]], [[0], [1]], [[2], [0, 1]], [[0], [1], [2]]]
BRANCHES = [[1, 0, 1, 0], [0, 1, 2, 1], [-1, -1, 0, 2]]
CELLS, FIRST_ID, NAN = 4, 2**60 + 1, np.nan


def position(galaxy, output):
    """Return where a galaxy is, in comoving kpc/h. Galaxy 0 lies across a face of the box."""
    return np.array([BOX - 5 + 400 * galaxy, 1000 * output + 10, 5000]) % BOX


def cell_mass(run, galaxy, output):
    """Return the mass of each of a galaxy's cells, in 1e10 Msun/h."""
    return 100 * int(run[-1]) + 10 * galaxy + output + 1


def write_output(root, run, output, suite):
    """Write a catalog, and any snapshot. At the last output each galaxy's first cell is a star."""
    halos, location = HALOS[output], {"suite": suite, "volume": VOLUME}
    galaxies = [galaxy for halo in halos for galaxy in halo]
    stored = np.repeat(galaxies + [g for g in range(3) if g not in galaxies], CELLS)
    cells = np.arange(len(stored)) % CELLS
    fields = {
        "Coordinates": (np.array([position(g, output) for g in stored]) + 10 * cells[:, None])
        % BOX,
        "Masses": cell_mass(run, stored, output).astype("f4"),
        "ParticleIDs": (FIRST_ID + CELLS * stored + cells).astype("u8"),
    }
    is_star = (cells == 0) & (output == 3)
    kinds = {"PartType0": ~is_star, "PartType4": is_star}
    data = {kind: {name: v[rows] for name, v in fields.items()} for kind, rows in kinds.items()}
    data["PartType0"]["Density"] = data["PartType0"]["Masses"] * 0 + 1
    if output in SNAPSHOTS[run]:
        write_snapshot(run_folder(root, run, **location), data, number=output, a=TIMES[output])
    lengths = np.array([CELLS - is_star[0], 0, 0, 0, is_star[0], 0], "i4")
    counts = np.array(list(map(len, halos)), "i4")
    groups = {
        "GroupPos": np.array([position(halo[0], output) for halo in halos], "f4"),
        "GroupLenType": np.outer(counts, lengths),
        "GroupNsubs": counts,
        "GroupFirstSub": (counts.cumsum() - counts).astype("i4"),
    }
    subhalos = {
        "SubhaloPos": np.array([position(galaxy, output) for galaxy in galaxies], "f4"),
        "SubhaloLenType": np.tile(lengths, (len(galaxies), 1)),
        "SubhaloGrNr": np.arange(len(halos), dtype="i4").repeat(counts),
    }
    folder = product_folder(root, "FOF_Subfind", run, **location)
    write_catalog(folder, {"Group": groups, "Subhalo": subhalos}, number=output, a=TIMES[output])


def write_run(root, run, suite="IllustrisTNG"):
    nodes = []
    for output in range(len(TIMES)):
        write_output(root, run, output, suite)
    for branch in BRANCHES:
        for output in (n for n in (3, 2, 1, 0) if branch[n] >= 0):
            nodes.append(Node(output, branch[output], -1 if output == 3 else len(nodes) - 1))
    if run != "CV_2":
        write_sublink(root, nodes, run, suite=suite, volume=VOLUME)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("follow")
    for run in SNAPSHOTS:
        write_run(root / "release", run)
    write_run(root / "release", "CV_1", "Other")
    cl.ingest(root / "release", root / "lake", progress=False)
    return root


def opened(root, run=("CV_0", "CV_1"), **options):
    options = {"suite": "IllustrisTNG", "cache": False} | options
    return cl.open_lake(root / "lake", **options).sel(run=list(run), snapshot=3)


def masses(run, galaxy):
    """Return the baryonic mass of a galaxy at each output, in Msun/h, or NaN at a gap."""
    return [
        1e10 * CELLS * cell_mass(run, galaxy, n) if n in SNAPSHOTS[run] and node >= 0 else NAN
        for n, node in enumerate(BRANCHES[galaxy])
    ]


SUM = {"what": cl.stats.aperture_sum, "species": "matter", "radius": 0.1}


def test_a_statistic_lines_up_with_starts_in_any_order(root, tmp_path):
    lake, order = opened(root), [4, 0, 5, 2, 0, 3, 1]
    start = lake.catalog("subhalos", []).isel(row=order)
    followed = lake.trees("sublink").follow(start, **SUM)
    expected = np.array([masses(f"CV_{row // 3}", row % 3) for row in order])
    assert followed.total.dims == ("row", "snapshot") and followed.total.chunks
    np.testing.assert_allclose(pickle.loads(pickle.dumps(followed)).total, expected, 1e-6)
    np.testing.assert_array_equal(followed.present, ~np.isnan(expected))
    assert followed.id.values.tolist() == [BRANCHES[row % 3] for row in order]
    np.testing.assert_allclose(followed.redshift[0], 1 / np.array(TIMES) - 1)
    means = cl.ensemble.per_run(followed.total, "mean")
    np.testing.assert_allclose(
        means.sel(run="CV_1", snapshot=3), expected[[0, 2, 5], 3].mean(), 1e-6
    )
    followed.to_netcdf(tmp_path / "followed.nc")
    assert followed.total.chunks[:2] == ((4, 3), (1,) * 4)  # equal, as Zarr needs them
    assert cl.is_current(xr.load_dataset(tmp_path / "followed.nc"), lake)


@pytest.mark.slow
def test_a_halo_is_the_host_of_its_centrals_progenitor(root):
    lake = opened(root, ["CV_0"])
    trees, start = lake.trees("sublink"), lake.catalog("halos", [])
    options = SUM | {"radius": 2, "members": True, "units": "physical"}
    followed = trees.follow(start, **options)
    assert followed.id.values.tolist() == [[1, 0, 1, 0], [0, 1, 1, 1], [-1, -1, 0, 2]]
    assert followed.subhalo_id.values.tolist() == BRANCHES
    assert followed.is_central.values[:, 2].tolist() == [True, False, True]
    own = np.array([masses("CV_0", galaxy) for galaxy in range(3)]) / H
    np.testing.assert_allclose(trees.follow(start, kind="subhalos", **options).total, own, 1e-6)
    own[:2, 2] = own[:2, 2].sum()
    np.testing.assert_allclose(followed.total, own, 1e-6)


def test_boxes_are_computed_lazily_and_cached_one_by_one(root, tmp_path, monkeypatch):
    computed, compute = [], ApertureSum.compute

    def counting(self, box):
        computed.append((box.run, box.snapshot))
        return compute(self, box)

    def follow(runs, rows=slice(None)):
        lake = opened(root, runs, cache=tmp_path)
        return lake.trees("sublink").follow(lake.catalog("subhalos", []).isel(row=rows), **SUM)

    monkeypatch.setattr(ApertureSum, "compute", counting)
    followed = follow(["CV_0"])
    assert not computed
    followed.total.sel(snapshot=2).compute()
    assert computed == [("CV_0", 2)]
    follow(["CV_1", "CV_0"]).compute()
    assert sorted(computed) == [(run, n) for run in ("CV_0", "CV_1") for n in SNAPSHOTS[run]]
    difference = follow(["CV_0"], [1]).total.variable - follow(["CV_0"], [0]).total.variable
    np.testing.assert_allclose(difference[0], [4e11, NAN, 4e11, 4e11], 1e-6)


def count_cells(box, catalog, factor=1):
    counts = np.zeros(catalog.sizes["row"], int)
    for row, gas in box.cutouts("gas", [], subhalo=catalog):
        counts[row] = factor * gas.sizes["particle"]
    return catalog.assign(cells=("row", counts), name=("row", [box.run] * len(counts)))


def test_a_function_of_ones_own_is_followed(root, tmp_path):
    trees = opened(root, ["CV_0"], cache=tmp_path).trees("sublink")
    for ids, expected in (([2], [[NAN, NAN, 8, 6]]), ([0, 2], [[8, NAN, 8, 6], [NAN, NAN, 8, 6]])):
        followed = trees.follow(ids, count_cells, version=1, factor=2)
        np.testing.assert_array_equal(followed.cells, expected)
    assert followed["name"].values[1].tolist() == ["", "", "CV_0", "CV_0"]
    late = trees.follow([0], count_cells, snapshot=slice(1, 2))
    np.testing.assert_array_equal(late.cells, [[NAN, 4]])


@pytest.mark.slow
def test_failures_raise_or_are_gaps(root):
    def fragile(box, catalog):
        if box.snapshot == 2:
            raise ValueError("broken")
        return count_cells(box, catalog).cells

    trees = opened(root, ["CV_0"]).trees("sublink")
    with pytest.raises(ValueError, match="broken"):
        trees.follow([0], fragile).compute()
    with pytest.warns(RuntimeWarning, match="broken"):
        cells = trees.follow([0], fragile, errors="nan").values
    np.testing.assert_array_equal(cells, [[4, NAN, NAN, 3]])
    for rows in (slice(None, None, -1), slice(1)):
        with pytest.raises(cl.UsageError, match="one row for each"):
            trees.follow(
                [0, 1],
                lambda box, catalog, rows: count_cells(box, catalog).isel(row=rows),
                rows=rows,
            ).compute()


@pytest.mark.slow
def test_runs_without_trees_and_lists_of_suites(root):
    lake = opened(root, ["CV_2", "CV_1"])
    trees, start = lake.trees("sublink"), lake.catalog("subhalos", [])
    with pytest.raises(cl.MissingDataError, match="CV_2"):
        trees.follow(start, **SUM)
    expected = [masses("CV_1", galaxy) for galaxy in range(3)]
    with_gaps = trees.follow(start, missing="nan", **SUM).total
    np.testing.assert_allclose(with_gaps, [[NAN] * 4] * 3 + expected, 1e-6)
    np.testing.assert_allclose(trees.follow(start, missing="drop", **SUM).total, expected, 1e-6)
    assert trees.follow(start.isel(row=[]), **SUM).compute().total.shape == (0, 4)
    assert trees.follow(start.isel(row=[]), "gas").compute().Coordinates.shape == (0, 4, 3)
    both = opened(root, ["CV_1"], suite=["Other", "IllustrisTNG"])
    trees, start = both.trees("sublink"), both.catalog("subhalos", [])
    followed = trees.follow(start, **SUM)
    np.testing.assert_allclose(followed.total, expected * 2, 1e-6)
    assert followed.suite.values.tolist() == ["Other"] * 3 + ["IllustrisTNG"] * 3
    assert trees.follow(start, "gas").Coordinates.notnull().sum() == 2 * 9 * 2 * 3


def test_the_same_particles_are_found_at_every_output(root, tmp_path):
    lake, order = opened(root, cache=tmp_path), [2, 3, 0]
    start, fields = (
        lake.catalog("subhalos", []).isel(row=order),
        ["Coordinates", "Masses", "Density"],
    )
    trees = lake.trees("sublink")
    stars = trees.follow(start, "stars", fields=fields, units="code")
    assert stars.particle_id.values.tolist() == [FIRST_ID + 8, FIRST_ID, FIRST_ID]
    assert stars.run.values.tolist() == ["CV_0", "CV_1", "CV_0"]
    np.testing.assert_array_equal(
        stars.Masses, [[21, NAN, 23, 24], [NAN, NAN, 103, 104], [1, NAN, 3, 4]]
    )
    np.testing.assert_array_equal(stars.particle_type[0], [0, NAN, 0, 4])
    np.testing.assert_array_equal(stars.Density[0], [1, NAN, 1, NAN])
    np.testing.assert_array_equal(stars.Coordinates[0, 0], position(2, 0))
    assert stars.id.values.tolist() == [BRANCHES[2], BRANCHES[0], BRANCHES[0]]
    others = trees.follow(start.isel(row=[0]), "stars", fields=fields, units="code")
    assert others.Masses.values[0, -1] == 24  # and not the cached table of both starts of its run
    others = trees.follow(start.isel(row=[2]), "stars", fields=fields, units="code")
    assert others.Masses.values[0, -1] == 4
    stars.to_netcdf(tmp_path / "stars.nc")
    gas = trees.follow(start, "gas", recenter=True, units="physical", snapshot=[0, 2]).compute()
    assert gas.start.values.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    cells = (gas.particle_id.values - np.uint64(FIRST_ID)) % CELLS
    expected = 10 * np.outer(cells, [0.2, 0.5]) / H / 1000
    expected[:6, 0] = NAN  # without a progenitor, and without a snapshot
    np.testing.assert_allclose(gas.Coordinates, np.stack([expected] * 3, -1), 1e-6)


def test_each_progenitors_own_particles(root):
    lake = opened(root)
    start = lake.catalog("halos", []).isel(row=[4, 0, 1])
    own = lake.trees("sublink").follow(
        start, "gas", fields="Masses", units="code", same_particles=False
    )
    found = {
        key: sorted(part.Masses) for key, part in own.to_dataframe().groupby(["start", "snapshot"])
    }
    assert found == {
        (0, 2): [103] * 4 + [113] * 4,
        (0, 3): [114] * 3,
        (1, 0): [1] * 4,
        (1, 2): [3] * 4 + [13] * 4,
        (1, 3): [4] * 3,
        (2, 0): [11] * 4,
        (2, 2): [3] * 4 + [13] * 4,
        (2, 3): [14] * 3,
    }


@pytest.mark.parametrize("same_particles", [True, False])
def test_recentred_positions_say_so(root, same_particles):
    lake = opened(root)
    start = lake.catalog("halos", []).isel(row=[0])
    gas = lake.trees("sublink").follow(start, "gas", recenter=True, same_particles=same_particles)
    assert gas.Coordinates.long_name == "position, from the centre"
    assert gas.Coordinates.compute().dtype == float


@pytest.mark.slow
def test_a_lake_that_fetches_on_demand_gives_the_same(root, tmp_path):
    lake = cl.open_lake(tmp_path / "lake", source=root / "release", suite="IllustrisTNG")
    trees = lake.sel(run="CV_0", snapshot=3).trees("sublink")
    np.testing.assert_allclose(trees.follow([1], **SUM).total, [masses("CV_0", 1)], 1e-6)
    stars = trees.follow([1], "stars", fields="Masses", units="code")
    np.testing.assert_array_equal(stars.Masses, [[11, NAN, 13, 14]])


@pytest.mark.parametrize(
    ("what", "options", "message"),
    [
        (cl.stats.power_spectrum, {}, "cannot be followed"),
        (lambda box, catalog: 1.0, {}, "must return a table"),
        (cl.stats.aperture_sum, {"top": 1}, "top= has no effect"),
        (cl.stats.aperture_sum, {"kind": "rockstar"}, "subhalos"),
        ("gas", {"field": "Masses"}, "fields"),
        ("gas", {"radius": [1, 2]}, "one positive number"),
        ("star", {}, "stars"),
    ],
)
def test_bad_requests_are_refused(root, what, options, message):
    with pytest.raises(cl.UsageError, match=message):
        opened(root, ["CV_0"]).trees("sublink").follow([0], what, **options)


@pytest.mark.slow
def test_what_is_absent_is_named(root):
    lake = cl.open_lake(root / "lake", suite="IllustrisTNG", cache=False)
    trees = lake.sel(run="CV_0", snapshot=3).trees("sublink")
    with pytest.raises(cl.MissingDataError, match="not among the outputs"):
        trees.follow([0], snapshot=[3, 7], **SUM)
    with pytest.raises(cl.MissingDataError, match="No output of these branches has snapshot"):
        trees.follow([0], snapshot=1, **SUM)
    early = lake.sel(run=["CV_0", "CV_1"], snapshot=0)
    with pytest.raises(cl.MissingDataError, match="none of CV_1 snapshot 0"):
        early.trees("sublink").follow(early.catalog("halos", []), "gas")
    with pytest.raises(cl.UsageError, match=r"lake\.trees"):
        opened(root, ["CV_0"]).box().trees("sublink").follow([0], "gas")


@pytest.mark.slow
def test_a_real_run_agrees_with_a_loop_over_its_files(shared_data, tmp_path):
    source, run = shared_data / "arepo", "IllustrisTNG/L10n24/CV/CV_0"
    products = ["snapshot", "subfind", "sublink"]
    cl.ingest(source, tmp_path / "lake", products=products, progress=False)
    lake = cl.open_lake(tmp_path / "lake").sel(run="CV_0")
    trees, starts = lake.sel(snapshot=11).trees("sublink"), [3, 0, 8]
    sums = trees.follow(starts, cl.stats.aperture_sum, radius=0.3).total.compute()
    dm = trees.follow(starts, "dm", units="code").compute()
    with h5py.File(next((source / "SubLink" / run).rglob("tree_extended*.hdf5"))) as file:
        tree = {name: file[name][:] for name in file}
    for number in (0, 4, 8, 11):
        files = read_pieces(source / "Sims" / run, f"snapshot_{number:03d}*.hdf5")
        rows = dict(zip(files["PartType1/ParticleIDs"].tolist(), range(24**3), strict=True))
        expected = files["PartType1/Coordinates"][[rows[n] for n in dm.particle_id.values.tolist()]]
        np.testing.assert_array_equal(dm.Coordinates.sel(snapshot=number), expected)
        z = lake.sel(snapshot=number).box().redshift
        np.testing.assert_allclose(dm.redshift.sel(snapshot=number), z, atol=1e-6)
        if number == 0:  # before the first halo, and so before the trees begin
            assert (dm.id[:, 0] == -1).all() and 0.2 < dm.age[0, 0] < 0.4
            continue
        for row, start in enumerate(starts):
            [node] = np.flatnonzero((tree["SnapNum"] == 11) & (tree["SubfindID"] == start))
            assert (dm.start == row).sum() == tree["SubhaloLenType"][node, 1]
            while tree["SnapNum"][node] > number and tree["FirstProgenitorID"][node] >= 0:
                [node] = np.flatnonzero(tree["SubhaloID"] == tree["FirstProgenitorID"][node])
            offsets = (files["PartType0/Coordinates"] - tree["SubhaloPos"][node] + 5e3) % 1e4 - 5e3
            mass = files["PartType0/Masses"][np.linalg.norm(offsets, axis=1) <= 300].sum() * 1e10
            mass = mass if tree["SnapNum"][node] == number else NAN
            np.testing.assert_allclose(sums.sel(snapshot=number)[row], mass, 1e-5)
    assert sums.dropna("snapshot", how="all").snapshot.values.tolist() == [4, 8, 11]
    halos = lake.sel(snapshot=11).catalog("halos", [], top=2, by="Group_M_Crit200")
    view = {"fields": "Mgas", "pixels": 8, "kernel": "cic", "rotation": "edge-on"}
    view |= {"spin_species": "dm", "spin_radius": "Group_R_Crit200"}
    for statistic, options in ((cl.stats.profiles, {"fields": "density"}), (cl.stats.stamps, view)):
        followed = trees.follow(halos, statistic, **options).sel(snapshot=8)
        box = lake.sel(snapshot=8).box()
        direct = statistic(
            box, catalog=box.catalog("halos", []).isel(row=followed.id.values), **options
        )
        for name in direct.variables:
            np.testing.assert_array_equal(followed[name], direct[name])
