"""Statistics of a lake's own maps, grids and stamps, which say how they were made."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from camels_lake.stats import compare_meshes, mesh_pdf, mesh_spectrum
from tests.helpers.dask_clients import local_client
from tests.helpers.handmade_meshes import contrast, spectra, spectrum
from tests.helpers.handmade_snapshots import random_particles, run_folder, write_snapshot
from tests.helpers.small_lakes import particle_reads
from tests.helpers.two_suites import SUITES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def lake(demo_folder):
    return cl.open_lake(demo_folder / "lake").sel(set="CV", z=0)


@pytest.fixture(scope="module")
def maps(lake):
    return lake.maps("Mtot", 12, 2, kernel="cic").Mtot.compute()


@pytest.fixture(scope="module")
def grid(lake):
    return lake.sel(run="CV_0").grids("Mtot", 12, kernel="cic").Mtot.compute()


def test_maps_are_lazy_and_carry_their_size_and_window(lake, maps):
    with particle_reads() as reads:
        lazy = lake.maps("Mtot", 12, 2, kernel="cic").Mtot
        power, pdf = mesh_spectrum(lazy), mesh_pdf(lazy, bins=4, limits=(1e9, 1e14))
        compared = compare_meshes(lake.nbody.maps("Mtot", 12, 2, kernel="cic").Mtot, lazy)
    assert not reads and all(r.chunks for r in (power, pdf, *compared.values()))
    assert power.dims == ("run", "axis", "slab", "k") and power.window == "cic"
    assert_allclose(power[1, 2], spectra(maps.values[1, 2], size=25, order=2), rtol=1e-5)
    assert_allclose(compared.truth_power, power)
    assert (pdf.value.units, pdf.units) == (maps.units, f"1/({maps.units})")
    assert power.sigma8.attrs == maps.sigma8.attrs
    for result in (power, pdf, compared, compared.transfer):
        assert cl.is_current(result, lake)
    assert not cl.is_current(mesh_spectrum(maps, maps.values), lake)


def test_the_summaries_plots_and_files_take_the_results(lake, maps, tmp_path):
    power = mesh_spectrum(maps).mean(["axis", "slab"])
    pdf = mesh_pdf(maps, bins=5).mean(["axis", "slab"])
    compared = compare_meshes(maps**1.1, maps).mean(["axis", "slab"])
    for number, result in enumerate([power, pdf, compared.transfer]):
        summary = cl.ensemble.bands(result)
        assert_allclose(summary.sel(set="CV", band="median"), result.median("run"))
        ax = cl.plot.bands(summary, ax=cl.plot.new_figure().axes[0])
        assert "combined" not in ax.get_ylabel() and cl.is_current(summary, lake)
        result.to_netcdf(tmp_path / f"{number}.nc")
        assert cl.is_current(tmp_path / f"{number}.nc", lake)
    assert cl.ensemble.cosmic_variance(compared).transfer.dims == ("k",)
    assert cl.ensemble.ratio(power, power).units == "1"
    assert len(cl.plot.spectra(power, ax=cl.plot.new_figure().axes[0]).lines) == 3


def test_a_plain_model_is_taken_to_be_made_like_the_truth(maps):
    result = compare_meshes(maps.values, maps)
    assert_allclose([result.transfer, result.correlation], 1)
    assert result.transfer.dims == ("run", "axis", "slab", "k") and "Omega0" in result.coords


def test_published_maps_and_grids(release_root, lake_root):
    products = ["pk", "cmd", "cmd_grids"]
    options = {"runs": ["CV_0"], "snapshots": [90], "particles": 8, "box_size": 10}
    cl.synthetic.write_archive(release_root, products=products, volume="L50n512", **options)
    cl.ingest(release_root, lake_root, products=products, volume="L50n512", progress=False)
    box = cl.open_lake(lake_root).sel(run="CV_0", z=0)
    maps = box.maps("Mgas", published=True).Mgas.sel(axis="y")
    for meshes in (maps, box.grids("Mgas", published=True).Mgas.expand_dims("one")):
        power = mesh_spectrum(meshes)
        assert power.chunks and power.window == "none"
        assert_allclose(power, spectra(meshes.values, size=10), rtol=1e-5)


def test_whole_meshes_stay_periodic_when_they_are_turned_averaged_or_cut_in_planes(maps, grid):
    one = maps[0, 0, 0]
    for moved in (one.T, one[::-1], one.roll(u=5, roll_coords=True), one.drop_vars(["u", "v"])):
        assert_allclose(mesh_spectrum(moved), mesh_spectrum(one), rtol=1e-5)
    for coarse in (one.coarsen(u=2, v=2).mean(), grid.coarsen(x=3, y=3, z=3).mean()):
        assert_allclose(mesh_spectrum(coarse), spectra([coarse.values], size=25)[0], rtol=1e-5)
    planes = spectra(grid.values, size=25, order=2)
    assert_allclose(mesh_spectrum(grid[:4], ndim=2), planes[:4], rtol=1e-5)
    assert_allclose(mesh_spectrum(grid.isel(x=3)), planes[3], rtol=1e-5)


def test_what_is_not_periodic_is_refused_or_tapered(lake, maps, grid):
    one, region = maps[0, 0, 0], {"kernel": "cic", "center": (1, 2, 3), "width": 8}
    box = lake.sel(run="CV_0")
    stamps = box.apply(
        cl.stats.stamps, fields="Mtot", pixels=6, kernel="cic", width=9, top=1, by="GroupMass"
    )
    for mesh, size, order, message in [
        (one[:6, 6:], 12.5, 2, "was cut"),
        (grid[1:, 1:, 1:], 25 * 11 / 12, 2, "was cut"),
        (one[::2, ::2], 25, 0, "skips pixels"),
        (grid[::2, ::2, ::2], 25, 0, "skips pixels"),
        (box.maps("Mtot", 6, 1, **region).Mtot[0, 0], 8, 2, "region"),
        (box.grids("Mtot", 6, **region).Mtot, 8, 2, "region"),
        (stamps.Mtot[0], 9, 2, "stamps"),
    ]:
        for function in (mesh_spectrum, lambda m: compare_meshes(m.values, m)):
            with pytest.raises(cl.UsageError, match=f"{message}.*periodic=False"):
                function(mesh)
        k, _, power = spectrum(contrast(mesh.values), size=size, order=order)
        assert_allclose(mesh_spectrum(mesh, periodic=True), power, rtol=1e-5)
        tapered = mesh_spectrum(mesh, periodic=False)
        assert_allclose(tapered.k, k)
        assert tapered.taper == "Hann" and not np.allclose(tapered, power)


def test_stamps_in_units_of_the_halos_radius(lake):
    options = {"fields": "Mtot", "pixels": 6, "kernel": "cic", "top": 2, "by": "GroupMass"}
    power = mesh_spectrum(lake.apply(cl.stats.stamps, **options).Mtot, periodic=False)
    assert (power.units, power.k.units) == ("(4 * R200c)^2", "1/(4 * R200c)")
    assert power.k_low[0] == pytest.approx(2 * np.pi)
    assert cl.ensemble.bands(power).n_rows.item() == 6


def test_labels_that_contradict_the_call_are_refused(lake, maps, grid):
    for call, message in [
        (lambda: mesh_spectrum(maps, size=50), "25 cMpc/h, 50 cMpc/h"),
        (lambda: mesh_spectrum(maps, ndim=3), "no 3 dimensions"),
        (lambda: mesh_spectrum(maps.isel(u=0)), "no 2 dimensions"),
        (lambda: mesh_spectrum(maps.isel(u=[0, 1, 5], v=[0, 1, 2])), "evenly spaced"),
        (lambda: mesh_spectrum(maps, maps[1:]), "differ along `run`"),
        (lambda: mesh_spectrum(maps, grid), "same resolution"),
        (lambda: mesh_spectrum(maps, maps.rename(run="sample")), "Rename the dimensions"),
        (lambda: mesh_spectrum(lake), "not a Lake"),
    ]:
        with pytest.raises(cl.UsageError, match=message):
            call()


def test_meshes_whose_pixels_or_units_differ_are_not_paired(lake, maps, grid):
    box = lake.sel(run="CV_0")
    half_a_voxel_away = box.grids("Mtot", 12).Mtot
    recentred = lake.maps("Mtot", 12, 2, kernel="cic", center=(1, 2, 3)).Mtot
    for pair in [(grid, half_a_voxel_away), (maps, maps[..., ::-1]), (maps, recentred)]:
        for function in (mesh_spectrum, compare_meshes):
            with pytest.raises(cl.UsageError, match="needs the same pixels"):
                function(*pair)
    assert "transfer" in compare_meshes(grid, half_a_voxel_away, paired=False)
    with pytest.raises(cl.UsageError, match="The model is in K"):
        compare_meshes(box.grids("T", 12, kernel="cic")["T"], grid)


def test_a_list_of_suites_with_gaps(two_suites_path):
    lake = cl.open_lake(two_suites_path, suite=SUITES, cache=False).sel(snapshot=60)
    maps = lake.maps("Mtot", 4, 1, kernel="cic", axis="z", missing="nan").Mtot[:, :, 0, 0]
    power = mesh_spectrum(maps)
    assert_array_equal(power.isnull().all("k"), maps.isnull().all(["u", "v"]))
    assert cl.ensemble.bands(power).dims == ("suite", "set", "band", "k")


def test_each_volume_has_its_own_size(release_root, lake_root):
    sizes = {"L25n256": 25, "L50n512": 50}
    for volume, size in sizes.items():
        particles = random_particles(dm=300)
        folder = run_folder(release_root, volume=volume)
        write_snapshot(folder, particles, number=60, a=0.49, header={"BoxSize": 1000.0 * size})
    cl.ingest(release_root, lake_root, progress=False)
    lake = cl.open_lake(lake_root, volume=list(sizes), cache=False).sel(snapshot=60)
    maps = [part.maps("Mtot", 16, 1, kernel="cic").Mtot for part in lake.split()]
    power = [mesh_spectrum(each) for each in maps]
    assert_allclose([each.k_low[0] for each in power], 2 * np.pi / np.array([25, 50]))
    assert cl.ensemble.rebin(power, bins=2).dims == ("volume", "run", "axis", "slab", "k")
    with pytest.raises(cl.UsageError, match="several volumes"):
        mesh_spectrum(xr.concat(maps, "volume", join="override", coords="all", compat="override"))
    # The same width is all of the small box, but a region of the large one.
    mixed = lake.maps("Mtot", 16, 1, kernel="cic", center=(1, 1, 1), width=25).Mtot
    with pytest.raises(cl.UsageError, match="region"):
        mesh_spectrum(mixed)
    assert mesh_spectrum(mixed, periodic=False).k_low[0] == power[0].k_low[0]


@pytest.mark.server
def test_on_a_cluster(lake, maps):
    with local_client():
        result = compare_meshes(maps.values, lake.maps("Mtot", 12, 2, kernel="cic").Mtot).compute()
    assert_allclose(result.truth_power, mesh_spectrum(maps))
