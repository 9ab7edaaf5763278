"""Ingesting a run file by file, or folder by folder, loses nothing and mislabels nothing."""

import itertools
import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import camels_lake as cl
from camels_lake.kernels.spectra.modes import mode_bins
from tests.helpers.handmade_arrays import write_array
from tests.helpers.handmade_halos import random_halos, run_advised_drop, write_catalog
from tests.helpers.handmade_snapshots import random_particles, write_snapshot
from tests.helpers.handmade_trees import Node, write_sublink

OWN = {"suite": "Mine", "set": "Test", "run": "Test_0"}
DM = random_particles(dm=8)


def write_as(path, a, product="snapshot"):
    """Write a snapshot or a Subfind catalog at scale factor `a` under any name."""
    write, data = (
        (write_snapshot, DM) if product == "snapshot" else (write_catalog, random_halos(3))
    )
    return write(path.parent, data, a=a)[0].rename(path)


def write_spectrum(folder, letter="m", z="0.00", mesh=8):
    """Write the published spectrum of one species in a box of 25 Mpc/h."""
    folder.mkdir(parents=True, exist_ok=True)
    k = mode_bins(mesh).mean_n * 2 * np.pi / 25
    np.savetxt(path := folder / f"Pk_{letter}_z={z}.txt", np.c_[k, np.full(len(k), ord(letter))])
    return path


def actions(source, lake_root, **options):
    return [outcome.action for outcome in cl.ingest(source, lake_root, **options).outcomes]


def redshifts(lake_root):
    """Return the redshift of each snapshot number."""
    index = cl.open_lake(lake_root).index.isel(run=0)
    return dict(zip(index.snapshot.values.tolist(), index.redshift.values.round(2), strict=True))


@pytest.mark.parametrize("product", ["snapshot", "subfind"])
def test_named_files_of_other_times_all_stay(release_root, lake_root, product):
    names = {"box_z1.0": 1, "box_z0": 0, "box_z1.5": 1.5, "box_z_1": 3, "late_9": 0.25, "a": 0.5}
    paths = [write_as(release_root / f"{n}.hdf5", 1 / (1 + z), product) for n, z in names.items()]
    for path in paths:
        assert actions(path, lake_root, **OWN) == ["ingested"]
    assert redshifts(lake_root) == {0: 1, 1: 0, 2: 1.5, 3: 3, 9: 0.25, 8: 0.5}
    assert actions(paths[1].rename(release_root / "copy.hdf5"), lake_root, **OWN) == ["unchanged"]


def test_only_a_file_of_the_same_name_replaces_another_time(release_root, lake_root):
    cl.ingest(write_as(release_root / "final.hdf5", 1.0), lake_root, **OWN)
    for a, action in ((0.25, "ingested"), (0.5, "replaced")):
        write_snapshot(release_root, DM, number=5, a=a)
        assert actions(release_root, lake_root, **OWN) == [action]
    write_snapshot(release_root, DM, number=0, a=0.2)
    assert "takes the number 4" in repr(cl.ingest(release_root, lake_root, **OWN))
    assert redshifts(lake_root) == {0: 0, 4: 4, 5: 1}


def test_two_snapshots_of_one_time_keep_their_numbers(release_root, lake_root):
    for number in (3, 4, 4):
        write_snapshot(release_root, DM, number=number, a=1.0)
        cl.ingest(release_root, lake_root, **OWN)
    assert redshifts(lake_root) == {3: 0, 4: 0}


@pytest.mark.parametrize("order", list(itertools.permutations(["snapshot", "subfind", "rockstar"])))
def test_folders_of_other_numbers_join_in_any_order(release_root, lake_root, order):
    (release_root / "rockstar").mkdir(parents=True)
    for step, a in enumerate((1 / 3, 1.0)):
        write_snapshot(release_root / "snapshot", DM, number=3 + 4 * step, a=a)
        write_catalog(release_root / "subfind", random_halos(0), number=1 + step, a=a)
        (release_root / f"rockstar/out_{step}.list").write_text(
            f"#ID DescID Mvir\n#a = {a:f}\n#Box size: 25.000000 Mpc/h\n0 -1 1e12\n"
        )
    write_spectrum(release_root / "pk")
    for product in (*order, "pk", *order):
        cl.ingest(release_root / product, lake_root, **OWN)
    assert list(redshifts(lake_root).values()) == [2, 0]
    box = cl.open_lake(lake_root).sel(z=0).box()
    assert all(box.has(product) for product in (*order, "pk"))


@pytest.mark.parametrize("order", [1, -1])
def test_sublink_trees_do_not_join_renumbered_snapshots(release_root, lake_root, order):
    options = OWN | {"volume": "L25n2"}
    cl.ingest(write_spectrum(release_root / "pk"), lake_root, **options)
    [snapshot] = write_snapshot(release_root / "output", DM, number=7, a=1.0)
    trees = write_sublink(release_root, [Node(7, 0, -1)]).rename(release_root / "links.hdf5")
    first, second = (snapshot, trees)[::order]
    cl.ingest(first, lake_root, **options)
    with pytest.raises(cl.IngestError, match=r"snapshot_007\.hdf5 is output 0"):
        cl.ingest(second, lake_root, **options)


@pytest.mark.parametrize("maps", [False, True])
def test_arrays_whose_files_are_gone_stay(release_root, lake_root, maps):
    options, written = {"run": "CV_1", "volume": "L25n256"}, {}
    for field, side in (("Mgas", 4), ("T", 4), ("HI", 4 if maps else 2)):
        shutil.rmtree(release_root, ignore_errors=True)
        path, written[field, side] = write_array(release_root, field, side, maps=maps)
        expected = "ingested" if field == "Mgas" else "extended"
        assert actions(release_root, lake_root, **options) == [expected]
    lake = cl.open_lake(lake_root).sel(run="CV_1", z=0)
    for (field, side), values in written.items():
        found = (
            lake.maps(field, published=True) if maps else lake.grids(field, side, published=True)
        )
        assert_array_equal(found[field].values.ravel(), values.ravel())
    write_array(release_root, "P", maps=maps)
    assert len(cl.verify(lake_root, release_root, **options).done) == 1
    np.save(path, 2 * np.load(path))
    with pytest.raises(cl.IngestError, match="HI differs"):
        cl.verify(lake_root, release_root, **options)
    assert "Mgas" in cl.verify(lake_root, release_root, repair=True, **options).notes[0]
    assert len(cl.verify(lake_root, release_root, **options).done) == 1


def test_spectra_whose_files_are_gone_stay_unless_the_mesh_differs(release_root, lake_root):
    folder = release_root / "Pk/IllustrisTNG/CV/CV_0"
    for letter, action in (("m", "ingested"), ("g", "extended"), ("m", "unchanged")):
        shutil.rmtree(folder, ignore_errors=True)
        write_spectrum(folder, letter)
        assert actions(release_root, lake_root) == [action]
    gas = cl.open_lake(lake_root).power_spectrum(species="gas", published=True)
    assert (gas == ord("g")).all()
    assert len(cl.verify(lake_root, release_root).done) == 1
    write_spectrum(folder, mesh=12)
    with pytest.raises(cl.IngestError, match="without g,") as caught:
        cl.ingest(release_root, lake_root)
    run_advised_drop(caught.value, lake_root)
    assert actions(release_root, lake_root) == ["replaced"]


def test_a_named_array_is_taken_alone(release_root, lake_root):
    path, _ = write_array(release_root, "Mgas")
    write_array(release_root, "T")
    cut, _ = write_array(release_root, "Mgas", 8)
    cut.write_bytes(cut.read_bytes()[:999])
    np.savetxt(release_root / "params_CV_IllustrisTNG.txt", [[0.3, 0.8, 1, 1, 1, 1]] * 27)
    cl.ingest(path, lake_root, run="CV_1")
    lake = cl.open_lake(lake_root)
    grids = lake.box().grid_files()
    assert {side: list(grids.dtypes(side)) for side in grids.sides} == {4: ["Mgas"]}
    assert lake.index.sigma8.item() == 0.8
    write_snapshot(release_root / "IllustrisTNG/CV/CV_1", DM)
    with pytest.raises(cl.IngestError, match=r"Snapshots: 1 ingested\.\nPublished grids: 1 failed"):
        cl.ingest(release_root, lake_root, run="CV_1")


@pytest.mark.parametrize("field", ["Z", "MgFe"])
def test_grids_of_metals_may_end_in_zeros(release_root, lake_root, field):
    path, values = write_array(release_root, field, 16)
    np.save(path, np.zeros((27, *values.shape), "f4"))
    assert actions(path, lake_root, run="CV_1") == ["ingested"]


@pytest.mark.parametrize(
    ("folder", "has_table", "stated", "volume"),
    [
        ("grids", False, None, "L25n256"),
        ("grids", True, None, "L50n512"),
        ("grids", False, "L50n512", "L50n512"),
        ("3D_grids/mine/grids", False, "L50n512", "L50n512"),
        ("CMD/3D_grids/data/IllustrisTNG", False, "L50n512", None),
    ],
)
def test_the_volume_of_grids(release_root, lake_root, folder, has_table, stated, volume):
    path, _ = write_array(release_root / folder, "Mgas")
    if has_table:
        table = path.with_name("CosmoAstroSeed_IllustrisTNG_L50n512_CV.txt")
        table.write_text("#Name Omega0 sigma8 seed\nCV_1 0.3 0.8 1\n")
    if volume is None:
        with pytest.raises(cl.SourceError, match="L25n256"):
            cl.ingest(path.parent, lake_root, run="CV_1", volume=stated)
    else:
        report = cl.ingest(path.parent, lake_root, run="CV_1", volume=stated)
        assert [outcome.unit.split()[1] for outcome in report.done] == [volume]
