"""Real, unusual and damaged files of merger trees are read correctly, or else refused."""

import gzip
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest
import xarray as xr
import zarr

import camels_lake as cl
from camels_lake.sources.products import consistent_trees
from camels_lake.sources.products.rockstar_text import read_rockstar_text
from tests.helpers.handmade_halos import run_advised_drop
from tests.helpers.handmade_trees import (
    Node,
    assert_follows_links,
    random_forest,
    sublink_fields,
    write_consistent_trees,
    write_sublink,
)
from tests.helpers.paths import PEERS
from tests.helpers.small_lakes import memory_limit

RUN = "L10n24/CV/CV_0"
TREES = ["sublink", "sublink_gal", "consistent_trees"]
SAVED_TREES = PEERS / "trees.npz"


@pytest.fixture(scope="module")
def arepo(shared_data, tmp_path_factory):
    """Return a lake of the small real Arepo run.

    The trees are ingested first, when nothing yet shows that Consistent-Trees starts at output 2.
    """
    root = tmp_path_factory.mktemp("arepo")
    for products in (TREES, ["subfind", "rockstar"]):
        cl.ingest(shared_data / "arepo", root, products=products, progress=False)
    return cl.open_lake(root)


def nodes_of(snapshots, ids, masses, node_ids, links, ranks):
    """Return a `Node` for each row, ordered by `ranks` so that main progenitors come first."""
    order = np.argsort(ranks, kind="stable")
    index_of_id = {key: index for index, key in enumerate(node_ids[order].tolist())}
    descendants = [index_of_id.get(link, -1) for link in links[order].tolist()]
    return list(
        map(
            Node,
            snapshots[order].tolist(),
            ids[order].tolist(),
            descendants,
            masses[order].tolist(),
        )
    )


@pytest.mark.parametrize("folder", ["SubLink", "SubLink_gal"])
def test_real_sublink_trees_agree_with_their_links_and_saved_results(folder, arepo, shared_data):
    with h5py.File(shared_data / "arepo" / folder / "IllustrisTNG" / RUN / "tree.hdf5") as file:
        names = ["SnapNum", "SubfindID", "Mass", "SubhaloID", "DescendantID", "SubhaloID"]
        nodes, kind = nodes_of(*(file["Tree"][name] for name in names)), folder.lower()
    for snapshot in (4, 11):
        assert_follows_links(arepo.sel(snapshot=snapshot).trees(kind), nodes, snapshot)
    with np.load(SAVED_TREES) as saved:
        (starts, numbers, ids, masses), counts = saved[kind].T, saved[f"{kind}_mergers"]
    last = arepo.sel(snapshot=11)
    branches = last.trees(kind).main_branch(
        last.catalog("subhalos", []), "SubhaloMass", units="code"
    )
    assert (branches.id >= 0).sum() == len(ids)
    branches = branches.sel(
        row=xr.Variable("n", starts.astype(int)), snapshot=xr.Variable("n", numbers)
    )
    np.testing.assert_array_equal([branches.id, branches.SubhaloMass], [ids, masses])
    mergers = last.trees(kind).mergers(
        counts[:, 0], scope="main_branch", mass="SubhaloMassType[dm]"
    )
    counted = mergers.start.values[(mergers.mass_ratio >= 0.1) & (mergers.mass_ratio <= 10)]
    assert np.bincount(counted, minlength=len(counts)).tolist() == counts[:, 1].tolist()


@pytest.mark.parametrize("suite", ["IllustrisTNG", "IllustrisTNG_DM"])
def test_real_consistent_trees_agree_with_their_links_and_saved_results(suite, arepo, shared_data):
    lines = (shared_data / "arepo/Rockstar" / suite / RUN / "trees/tree_0_0_0.dat").read_text()
    table = np.loadtxt([line for line in lines.splitlines() if len(line) > 20]).T
    ids, links, outputs, depth_first = table[[1, 3, 31, 28]].astype(int)
    nodes = nodes_of(outputs + 2, ids, table[10], ids, links, depth_first)
    lake = arepo.nbody if suite.endswith("DM") else arepo
    for snapshot in (4, 11):
        assert_follows_links(lake.sel(snapshot=snapshot).trees(TREES[2]), nodes, snapshot, 1)
    with np.load(SAVED_TREES) as saved:
        starts, *theirs = saved[suite].T
    trees = lake.sel(snapshot=11).trees(TREES[2])
    roots = list(dict.fromkeys(starts.astype(int)))
    physical, comoving = (
        trees.main_branch(roots, units="physical"),
        trees.main_branch(roots, "Rvir"),
    )
    ours = [values.values[:, ::-1] for values in (physical.id, physical.Mvir, comoving.Rvir)]
    np.testing.assert_allclose([values[ours[0] >= 0] for values in ours], theirs, 1e-6)


def test_rockstar_lists_join_real_trees_except_at_phantoms(arepo):
    box = arepo.nbody.sel(snapshot=10)
    trees, listed = box.trees(TREES[2]), box.catalog("rockstar_out", ["Np", "x"])
    branches = trees.main_branch(listed, ["Np", "x"], missing="nan").sel(snapshot=10)
    kept = branches.id.values >= 0
    assert kept.sum() > 60 and not branches.phantom.any()
    np.testing.assert_array_equal(branches.Np[kept], listed.Np[kept])
    np.testing.assert_allclose(branches.x[kept], listed.x[kept], atol=1e-4)
    every = trees.main_branch(box.catalog("rockstar", []), ["Np", "Mpeak"], missing="nan")
    every = every.sel(snapshot=10)
    assert every.phantom.any() and every.Mpeak.notnull().all()
    np.testing.assert_array_equal(every.Np == -1, every.phantom)


def test_real_plain_trees_with_catalogs_equal_the_extended(
    arepo, shared_data, release_root, lake_root
):
    plain = Path("SubLink/IllustrisTNG", RUN, "tree.hdf5")
    (release_root / plain.parent).mkdir(parents=True)
    for part in (plain, "FOF_Subfind"):
        (release_root / part).symlink_to(shared_data / "arepo" / part)
    cl.ingest(release_root, lake_root, progress=False)
    fields = [
        "SubhaloPos",
        "GroupVel",
        "SubhaloMassType[stars]",
        "SubhaloIDMostbound",
        "is_central",
    ]
    start = arepo.sel(snapshot=11).catalog("halos", [])
    results = (
        lake.trees("sublink").subtree(start, fields, units="physical")
        for lake in (arepo, cl.open_lake(lake_root))
    )
    xr.testing.assert_allclose(*results, rtol=1e-6)


def test_a_tng_branch_whose_links_lead_out_of_the_file_is_read(shared_data, tmp_path, lake_root):
    [source], folder = (shared_data / "tng-sublink-branch").glob("*.hdf5"), tmp_path / "branch"
    folder.mkdir()
    (folder / "tree_extended.hdf5").symlink_to(source)
    names = {"suite": "TNG", "volume": "L35n2160", "set": "TNG", "run": "TNG50"}
    cl.ingest(folder, lake_root, progress=False, **names)
    trees = cl.open_lake(lake_root).trees("sublink")
    with h5py.File(source) as file:
        branches = trees.main_branch(565261, list(file), units="code").isel(row=0)
        assert branches.snapshot.values.tolist() == list(range(5, 100))
        for name, values in file.items():
            np.testing.assert_array_equal(branches[name].values[::-1], values[:])
    assert [name for name in branches if branches[name].units == "unknown"] == []
    assert branches.redshift.isnull().all() and branches.age.isnull().all()
    assert trees.mergers(565261, scope="tree").sizes["row"] == 0
    early = cl.open_lake(lake_root).sel(snapshot=5).trees("sublink").descendants(720489)
    np.testing.assert_array_equal(early.id[0], branches.id)
    with pytest.raises(cl.MissingDataError, match="each output's a"):
        trees.main_branch(565261, "GroupVel")


def test_pieces_are_stored_whole_and_their_rows_can_be_recovered(release_root, lake_root):
    fields = sublink_fields(random_forest(0))
    write_sublink(release_root, [Node(90, 0)], name="tree.hdf5")
    paths = [
        write_sublink(
            release_root, {n: v[rows] for n, v in fields.items()}, name=f"tree_extended.{k}.hdf5"
        )
        for k, rows in enumerate(np.array_split(np.arange(120), 11))
    ]
    cl.ingest(release_root, lake_root, progress=False)
    assert not cl.verify(lake_root, source=release_root, progress=False).failed
    [data_folder] = lake_root.glob("data/*/*/CV_0/sublink-*")
    arrays = (
        array
        for t in ("Tree", "steps")
        for array in zarr.open_group(data_folder / t, mode="r").array_values()
    )
    stored = {name: row for a in arrays for name, row in zip(a.attrs["columns"], a[:], strict=True)}
    for name, values in fields.items():
        np.testing.assert_array_equal(stored[name], values[stored["source_row"]], strict=True)
    paths[4].unlink()
    with pytest.raises(cl.IngestError, match=r"no tree_extended\.4\.hdf5"):
        cl.ingest(release_root, lake_root, progress=False)
    for path in paths:
        path.unlink(missing_ok=True)
    with pytest.raises(cl.IngestError, match=r"tree\.hdf5 would replace it") as caught:
        cl.ingest(release_root, lake_root, progress=False)
    run_advised_drop(caught.value, lake_root)
    assert len(cl.ingest(release_root, lake_root, progress=False).done) == 1


@pytest.mark.parametrize("evidence", ["link to SubhaloID", r"it has tree\.1\.hdf5"])
def test_a_missing_last_piece_is_refused(evidence, release_root, lake_root):
    fields = sublink_fields([Node(90, 0), Node(89, 0, 0 if "link" in evidence else -1)])
    first, last = ({name: values[[row]] for name, values in fields.items()} for row in (0, 1))
    write_sublink(release_root, first, name="tree_extended.0.hdf5")
    for number, piece in enumerate(() if "link" in evidence else (first, last)):
        write_sublink(release_root, piece, name=f"tree.{number}.hdf5")
    with pytest.raises(cl.IngestError, match=rf"{evidence}.* no tree_extended\.1\.hdf5"):
        cl.ingest(release_root, lake_root, progress=False)


def test_plain_trees_are_read_beside_extended_ones_only_if_named(release_root, lake_root):
    plain = write_sublink(release_root, [Node(90, 0, -1, 2)], name="tree.hdf5")
    write_sublink(release_root, [Node(90, 0, -1, 3)])
    for source, mass in ((plain, 2), (release_root, 3)):
        cl.ingest(source, lake_root, progress=False)
        trees = cl.open_lake(lake_root).trees("sublink")
        assert trees.main_branch(0, units="code").Mass.item() == mass


def test_trees_without_nodes_are_ingested_as_empty(release_root, lake_root):
    write_sublink(release_root, [])
    write_consistent_trees(release_root, [])
    cl.ingest(release_root, lake_root, progress=False)
    lake = cl.open_lake(lake_root).sel(z=0)
    assert lake.trees("sublink").main_branch([0, 1]).Mass.shape == (2, 0)
    assert lake.trees("consistent_trees").subtree([]).sizes["row"] == 0


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("SubhaloID", [5, 0, 0], "several rows have SubhaloID 0"),
        ("SnapNum", [88, 89, 90], "not at a later output"),
        ("SubfindID", [0, -1, 0], "negative ID"),
        ("SubfindID", [0.0, 0.0, 0.0], "whole number"),
        ("DescendantID", [-1, -1, -1], "whose descendant is another"),
        ("Mass", [1.0], "3 rows of SubhaloID, but 1 of Mass"),
    ],
)
def test_damaged_sublink_trees_are_refused(name, values, message, release_root, lake_root):
    nodes = [Node(90, 0), Node(89, 0, 0), Node(88, 0, 1)]
    write_sublink(release_root, nodes, extra={name: np.array(values)})
    with pytest.raises(cl.IngestError, match=message):
        cl.ingest(release_root, lake_root, progress=False)


def remove_last_line(path):
    path.write_text("".join(path.read_text().splitlines(True)[:-1]))


@pytest.mark.parametrize(
    ("damage", "names", "message"),
    [
        (Path.unlink, ["tree_0_1_0.dat"], "tree_0_1_0.dat is missing"),
        (Path.unlink, ["tree_1_1_1.dat", "locations.dat"], "tree_1_1_1.dat is missing"),
        (remove_last_line, ["tree_0_0_0.dat"], "lacks the progenitors of halo 0"),
        (remove_last_line, ["locations.dat"], "not the 0 that locations.dat lists"),
    ],
)
def test_incomplete_consistent_trees_are_refused(damage, names, message, release_root, lake_root):
    nodes = [*(Node(90, n) for n in range(8)), Node(89, 8, 0)]
    folder = write_consistent_trees(release_root, nodes, side=2)
    for name in names:
        damage(folder / name)
    with pytest.raises(cl.IngestError, match=message):
        cl.ingest(release_root, lake_root, progress=False)


def test_consistent_trees_read_gzipped_and_with_other_line_ends(release_root, lake_root):
    folder = write_consistent_trees(release_root, nodes := random_forest(5, 40))
    for path in list(folder.iterdir()):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    plain = folder / "tree_0_0_0.dat"
    plain.with_suffix(".dat.gz").write_bytes(gzip.compress(plain.read_bytes()))
    plain.unlink()
    cl.ingest(release_root, lake_root, progress=False)
    assert_follows_links(cl.open_lake(lake_root).trees("consistent_trees"), nodes, 90)


def test_consistent_trees_beyond_memory_are_read_in_passes(release_root, lake_root, monkeypatch):
    """These trees also use another mass definition than the virial one."""
    nodes = random_forest(5, 40)
    extra = " ".join(f"extra{n}" for n in range(50))
    for path in (folder := write_consistent_trees(release_root, nodes, side=2)).glob("tree_*"):
        first, *lines = path.read_text().splitlines()
        rows = (line.split() if len(line.split()) > 10 else [] for line in lines)
        added = (row and [int(row[1]) + n for n in range(51)] for row in rows)
        lines = [" ".join([line, *map(str, more)]) for line, more in zip(lines, added, strict=True)]
        first = f"{first.replace('Mvir', 'M200c').replace('mvir', 'M200c')} {extra} sam_M200c"
        path.write_text("\n".join([first, *lines, ""]))
    size = sum(path.stat().st_size for path in folder.iterdir())
    with memory_limit(size / 2), pytest.raises(cl.IngestError, match=r"tree_0_0_0.dat needs"):
        cl.ingest(release_root, lake_root, progress=False)
    monkeypatch.setattr(
        consistent_trees, "read_rockstar_text", reads := mock.Mock(wraps=read_rockstar_text)
    )
    with memory_limit(size * 1.7):
        cl.ingest(release_root, lake_root, progress=False)
    assert 8 < reads.call_count <= 8 * 6
    # This reads all columns in one pass.
    assert cl.verify(lake_root, release_root, progress=False).done
    last = [node.id for node in nodes if node.snapshot == 90]
    branches = (
        cl.open_lake(lake_root).sel(z=0).trees("consistent_trees").main_branch(last, "extra49")
    )
    assert branches.extra49.sel(snapshot=90).values.tolist() == [n + 49 for n in last]
