"""The 3D grids of the CAMELS Multifield Dataset, from arrays written with plain NumPy."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from tests.helpers.web_server import serve_folder, use_fake_clock


def write_grids(root, field="Mgas", side=4, z="0.0", tag="SIMBA", runs=27):
    """Write the grids of a CV set in the release's layout, and return the file and the values."""
    path = root / f"CMD/3D_grids/data/SIMBA/Grids_{field}_{tag}_CV_{side}_z={z}.npy"
    path.parent.mkdir(parents=True, exist_ok=True)
    values = np.random.default_rng(list(path.name.encode())).uniform(1, 2, (runs, *[side] * 3))
    np.save(path, values.astype("f4"))
    return path, values.astype("f4")


def ingested(source, lake_root, **options):
    cl.ingest(source, lake_root, progress=False, **options)
    return cl.open_lake(lake_root)


@pytest.mark.parametrize("way", ["disk", pytest.param("http", marks=pytest.mark.server)])
def test_each_run_gets_its_own_grid_of_each_size(release_root, lake_root, monkeypatch, way):
    written = {(f, n): write_grids(release_root, f, n)[1] for f in ("Mgas", "T") for n in (4, 6)}
    _, nbody = write_grids(release_root, "Mtot", tag="Nbody_SIMBA")
    use_fake_clock(monkeypatch)
    with serve_folder(release_root) as server:
        source = server.url if way == "http" else release_root
        lake = ingested(source, lake_root, run=["CV_2", "CV_11"]).sel(z=0)
        assert not cl.verify(lake_root, source, progress=False).failed
    for (field, side), values in written.items():
        assert_array_equal(lake.grids(field, side, published=True)[field], values[[2, 11]])
    found = lake.nbody.grids("Mtot", published=True).Mtot
    assert_array_equal(found, nbody[[2, 11]])
    assert_allclose(found.x, [3.125, 9.375, 15.625, 21.875])
    assert (found.units, found.published) == ("(Msun/h)/(cMpc/h)^3", 1)
    with pytest.raises(cl.UsageError, match=r"4.*6 voxels a side"):
        lake.grids("Mgas", published=True)
    with pytest.raises(cl.MissingDataError, match="not HI"):
        lake.grids("HI", 4, published=True)
    assert lake.grids("HI", 4, published=True, missing="nan").HI.isnull().all()
    with pytest.raises(cl.UsageError, match="kernel"):
        lake.grids("Mgas", 4, "cic", published=True)


def test_a_round_redshift_is_an_output_that_the_run_has(release_root, lake_root):
    written = {z: write_grids(release_root, z=z)[1] for z in ("2.0", "1.5", "1.0", "0.5", "0.0")}
    lake = ingested(release_root, lake_root, run="CV_3").sel(run="CV_3")
    found = lake.grids("Mgas", published=True).Mgas
    assert found.snapshot.values.tolist() == [44, 52, 60, 74, 90]
    assert_allclose(found.redshift, [2.0, 1.48, 1.05, 0.47, 0], atol=0.006)
    assert_array_equal(found, [values[3] for values in written.values()])
    assert_array_equal(lake.sel(z=0.5).grids("Mgas", published=True).Mgas, written["0.5"][3])


def test_arrays_that_are_named_one_by_one_all_stay(release_root, lake_root):
    written = {name: write_grids(release_root, name) for name in ("Mgas", "T", "HI")}
    ingested(written["Mgas"][0], lake_root, run="CV_1")
    lake = ingested(written["T"][0], lake_root, run="CV_1").sel(run="CV_1", z=0)
    for name in ("Mgas", "T"):
        assert_array_equal(lake.grids(name, published=True)[name], written[name][1][1])


def test_exported_grids_come_back_as_they_were_computed(tmp_path):
    cl.synthetic.write_archive(tmp_path / "source", runs="CV_1", particles=8, products="snapshot")
    lake = ingested(tmp_path / "source", tmp_path / "lake").sel(z=0)
    cl.export_cmd(lake, tmp_path / "cmd", "Mgas", grids=True, pixels=6)
    back = ingested(tmp_path / "cmd", tmp_path / "back").sel(z=0).grids("Mgas", published=True)
    computed = lake.grids("Mgas", 6).Mgas
    xr.testing.assert_equal(*(a.reset_coords(drop=True) for a in (back.Mgas, computed)))
    assert back.Mgas.units == computed.units


def test_grids_that_do_not_fit_their_name_or_labels_are_refused(release_root, lake_root):
    path, values = write_grids(release_root)
    np.savetxt(path.with_name("params_CV_SIMBA.txt"), [[0.3, 0.8, 1, 1, 1, 1]] * 26)
    with pytest.raises(cl.LakeError, match="27 grids are not one for each of the 26 runs"):
        ingested(release_root, lake_root)
    np.save(path, values[:26, :3])
    with pytest.raises(cl.LakeError, match=r"not grids of 4\^3"):
        ingested(release_root, lake_root)
