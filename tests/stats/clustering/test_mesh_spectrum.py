"""Spectra of maps and grids that are plain arrays."""

import pickle
import warnings
from pathlib import Path
from types import SimpleNamespace

import dask.array as da
import numpy as np
import psutil
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from camels_lake.kernels import mesh_batches
from tests.helpers.handmade_meshes import SIZE, contrast, gaussian, lognormal, spectra, spectrum
from tests.helpers.small_lakes import memory_limit, peer_answers, thread_limit

MAPS = lognormal(32, count=6)
POWER = spectra(MAPS)
BOTH = pytest.mark.parametrize(("side", "ndim"), [(32, 2), (15, 2), (12, 3)])


def measure(*fields, **options):
    return cl.stats.mesh_spectrum(*fields, **{"size": SIZE, "ndim": 2} | options)


@pytest.mark.parametrize("window", ["none", "cic"])
@pytest.mark.parametrize("side", [15, 48, 64, 255, 256])
def test_maps_match_pylians(side, window):
    k, modes, auto, cross = peer_answers("pylians_planes")[f"{side}/{window}"]
    first, second = lognormal(side, count=2)
    power = measure(first, window=window)
    assert_array_equal(power.modes, modes)
    assert_allclose(power.k, k, rtol=1e-12)
    cross = cross * side**2 / SIZE  # XPk_plane has the normalisation of three dimensions
    for ours, theirs in ((power, auto), (measure(first, first + second, window=window), cross)):
        assert_allclose(ours[:-1], theirs[:-1], rtol=1e-5)
        assert_allclose(ours[-1], theirs[-1], rtol=1e-4)  # the rounding of one faint mode
    assert (power.dims, power.units, power.k.units) == (("k",), "(Mpc/h)^2", "h/Mpc")


@pytest.mark.parametrize(
    ("side", "ndim"), [*((side, 2) for side in (2, 3, 16, 32, 33, 128, 512)), (2, 3), (9, 3)]
)
def test_the_definition(side, ndim):
    meshes = lognormal(side, ndim, count=2)
    power, (k, modes, _) = measure(meshes, ndim=ndim), spectrum(meshes[0])
    assert_allclose(power, spectra(meshes), rtol=1e-5)
    assert_allclose(power.k, k)
    assert_array_equal(power.modes, modes)
    assert power.dims == ("sample", "k") and power.k_nyquist == pytest.approx(np.pi * side / SIZE)


def test_a_wave_has_all_its_variance_in_one_bin():
    x, y = np.meshgrid(*[np.arange(64) * 2 * np.pi / 64] * 2)
    power = measure(5 + np.sin(3 * x + 4 * y))
    variance = (2 * power * power.modes / SIZE**2).values
    assert_allclose(variance, (np.arange(1, 46) == 5) * 0.2**2 / 2, rtol=1e-6, atol=1e-14)


@BOTH
def test_a_cross_spectrum_has_each_fields_own_mean_and_window(side, ndim):
    density, signed = lognormal(side, ndim), 300 * gaussian(side, ndim) - 5
    options = {"ndim": ndim, "contrast": [True, False], "window": ["none", "tsc"]}
    expected = [spectrum(contrast(mesh), signed[0], order=1.5)[2] for mesh in density]
    assert_allclose(measure(density, signed[0], **options), expected, rtol=1e-5, atol=1e-4)


@BOTH
@pytest.mark.parametrize("scale", [1e-50, 1e-8, 1e45])
def test_any_magnitude(side, ndim, scale):
    meshes = lognormal(side, ndim).astype(float)
    assert_allclose(measure(meshes * scale, ndim=ndim), spectra(meshes), rtol=1e-5)
    plain = measure(meshes * scale, ndim=ndim, contrast=False)
    assert_allclose(plain, [spectrum(mesh * scale)[2] for mesh in meshes], rtol=1e-5)


@BOTH
def test_faint_fluctuations_survive_single_precision(side, ndim):
    meshes = 3 + 1e-9 * gaussian(side, ndim)
    assert_allclose(measure(meshes, ndim=ndim), spectra(meshes), rtol=1e-4)


@BOTH
def test_signed_fields_need_to_be_declared(side, ndim):
    density = lognormal(side, ndim, count=1)[0]
    for signed in (contrast(density), np.log10(density / 1e20), gaussian(side, ndim)[0] + 0.1):
        with pytest.raises(cl.UsageError, match="contrast=False"):
            measure(signed, ndim=ndim)
        assert_allclose(measure(signed, ndim=ndim, contrast=False), spectrum(signed)[2], rtol=1e-5)
    undershooting = density - np.percentile(density, 2)  # as a network's output may
    assert_allclose(measure(undershooting, ndim=ndim), spectra([undershooting])[0], rtol=1e-5)


@BOTH
def test_only_the_meshes_that_are_empty_or_not_finite_give_nan(side, ndim):
    meshes = lognormal(side, ndim, count=7)
    meshes[1], meshes[2].flat[5], meshes[3], meshes[4] = 0, np.nan, np.nan, 7
    meshes[5].flat[:2] = np.inf, -np.inf
    power = measure(meshes, ndim=ndim).values
    assert np.isnan(power[[1, 2, 3, 5]]).all()
    assert_allclose(power[4], 0, atol=1e-25)
    assert_allclose(power[[0, 6]], spectra(meshes[[0, 6]]), rtol=1e-5)
    assert_array_equal(measure(meshes[1], ndim=ndim, contrast=False), 0)
    assert measure(meshes[:0], ndim=ndim).shape == (0, power.shape[1])
    assert measure(np.ma.masked_greater(meshes[0], 1e11), ndim=ndim).isnull().all()


@pytest.mark.parametrize("dtype", ["u1", "i2", "i8", "f2", ">f4", ">f8", ">i4", "?", "g"])
@pytest.mark.parametrize("ndim", [2, 3])
def test_any_type_of_number(dtype, ndim):
    meshes = np.minimum(lognormal(8, ndim) // 5e10, 200).astype(dtype)
    assert_allclose(measure(meshes, ndim=ndim), spectra(meshes.astype(float)), rtol=1e-5)


@pytest.mark.parametrize("threads", [1, 3])
def test_any_layout_and_any_batches(monkeypatch, threads):
    monkeypatch.setattr(mesh_batches, "_PIXELS_PER_BATCH", 2 * 32**2)
    before, grids = MAPS.copy(), lognormal(12, 3, count=4)
    with thread_limit(threads):
        assert_allclose(measure(np.asfortranarray(MAPS)), POWER, rtol=1e-5)
        assert_allclose(measure(MAPS[::-2].tolist()), POWER[::-2], rtol=1e-5)
        for shape in ((2, 3), (3, 2), (6, 1)):
            power = measure(MAPS.reshape(*shape, 32, 32).swapaxes(0, 1))
            assert_allclose(power, POWER.reshape(*shape, -1).swapaxes(0, 1), rtol=1e-5)
        assert_allclose(measure(grids, ndim=3), spectra(grids), rtol=1e-5, atol=1e-6)
    assert_array_equal(MAPS, before)


def test_a_dask_array_stays_lazy():
    blocks = []
    lazy = da.from_array(MAPS, (4, 8, 32))
    lazy = lazy.map_blocks(lambda block: blocks.append(1) or block, meta=MAPS[:0])
    power, cross = measure(lazy), measure(MAPS, lazy)
    assert power.chunks and cross.chunks and not blocks
    assert_allclose(cross, POWER, rtol=1e-5)
    saved = pickle.dumps(measure(da.from_array(MAPS, (4, 32, 32))))
    assert_allclose(pickle.loads(saved), POWER, rtol=1e-5)


def test_a_file_is_not_kept_in_memory(tmp_path):
    path = tmp_path / "maps.npy"
    np.save(path, np.tile(MAPS, (2000, 1, 1)))
    assert_allclose(measure(path)[-6:], POWER, rtol=1e-5)
    mapped = np.load(path, mmap_mode="r")
    assert_allclose(measure(mapped[1:])[:5], POWER[1:], rtol=1e-5)
    if psutil.LINUX:
        [resident] = [m.rss for m in psutil.Process().memory_maps() if Path(m.path) == path]
        assert resident < mapped.nbytes / 10


@pytest.mark.parametrize("mode", ["c", "r+"])
def test_changes_to_a_mapped_file_are_kept(tmp_path, mode):
    np.save(tmp_path / "maps.npy", MAPS)
    mapped = np.load(tmp_path / "maps.npy", mmap_mode=mode)
    mapped[0] = MAPS[1]
    assert_allclose(measure(mapped)[0], POWER[1], rtol=1e-5)
    assert_array_equal(mapped[0], MAPS[1])


def test_bad_files_are_named(tmp_path):
    with pytest.raises(cl.MissingDataError, match="absent"):
        measure(tmp_path / "absent.npy")
    np.save(tmp_path / "cut.npy", MAPS)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-9])
    np.savez(tmp_path / "zipped.npz", MAPS)
    (tmp_path / "empty.npy").touch()
    for name in ("cut.npy", "zipped.npz", "empty.npy"):
        with pytest.raises(cl.SourceError, match=name):
            measure(str(tmp_path / name))


def test_a_users_own_labels():
    centres = ("x", np.arange(32) * SIZE / 32, {"units": "Mpc/h"})
    coords = {"x": centres, "y": ("y", *centres[1:]), "seed": list("abcdef")}
    maps = xr.DataArray(MAPS, coords, ("seed", "x", "y"), attrs={"units": "K"})
    power = cl.stats.mesh_spectrum(maps.transpose("y", "seed", "x"), maps)
    assert_allclose(power, POWER, rtol=1e-5)
    assert power.seed.values.tolist() == list("abcdef")
    turned = maps.transpose("y", "seed", "x")
    assert_allclose(cl.stats.mesh_spectrum(turned.values, turned), POWER, rtol=1e-5)
    assert cl.stats.mesh_spectrum(maps, contrast=False).units == "(K)^2 (Mpc/h)^2"
    with pytest.raises(cl.UsageError, match="differ along `seed`"):
        cl.stats.mesh_spectrum(maps, maps[::-1])


@pytest.mark.parametrize(("side", "ndim"), [(128, 2), (32, 3)])
def test_a_taper_recovers_the_spectrum_from_parts_of_a_periodic_field(side, ndim):
    whole = gaussian(side, ndim, count=24, slope=-3.5)
    parts = whole[(..., *[slice(side // 2)] * ndim)].copy()
    options = {"size": SIZE / 2, "ndim": ndim, "contrast": False}
    with pytest.warns(RuntimeWarning, match="does not look periodic"):
        untapered = measure(parts, **options)
    assert_array_equal(measure(parts, **options, periodic=True), untapered)
    truth = measure(whole, ndim=ndim, contrast=False).mean("sample")
    shown = slice(4, side // 4 - 1)
    expected = np.exp(np.interp(np.log(untapered.k[shown]), np.log(truth.k), np.log(truth)))
    tapered = measure(parts, **options, periodic=False)
    assert_allclose(tapered.mean("sample")[shown], expected, rtol=0.2)
    assert (untapered.mean("sample")[shown] / expected).max() > 1.5
    assert (tapered.taper, untapered.taper) == ("Hann", "none")


def test_each_call_warns_once_of_edges_that_differ():
    quadrants = da.from_array(lognormal(128, count=4, slope=-3.5)[:, :64, :64], (2, 64, 64))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            measure(quadrants).compute(scheduler="sync")
    assert len(caught) == 2


@BOTH
def test_the_definition_of_the_taper(side, ndim):
    mesh = lognormal(side, ndim)[0]
    hann = np.prod(np.sin(np.pi * (np.indices(mesh.shape) + 0.5) / side) ** 2, axis=0)
    tapered = (contrast(mesh) - np.average(contrast(mesh), weights=hann)) * hann
    expected = spectrum(tapered)[2] / np.mean(hann**2)
    assert_allclose(measure(mesh, ndim=ndim, periodic=False), expected, rtol=1e-5)


@pytest.mark.filterwarnings("error")
def test_periodic_meshes_get_no_warning():
    step, point = np.ones((2, 64, 64))
    step[:32], point[0, 0] = 5, 100
    rough = [lognormal(s, count=4, slope=slope) for s in (4, 16, 64) for slope in (0, -2, -6)]
    for mesh in (step, point, *rough, *(mesh for meshes in rough for mesh in meshes)):
        assert np.isfinite(measure(mesh)).all()


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ([MAPS], {"size": None}, "needs size="),
        *(([MAPS], {"size": size}, "size is the side") for size in (0, np.nan, "25", True, [1, 2])),
        ([MAPS], {"size": SimpleNamespace(unit="kpc")}, "quantity with a unit"),
        ([np.ones((8, 8, 8))], {"ndim": None}, "Pass ndim=2"),
        ([MAPS[..., None]], {"ndim": None}, "Pass ndim=2"),
        ([MAPS[0]], {"ndim": 3}, "Pass ndim=2"),
        ([MAPS], {"ndim": 1}, "ndim is a whole number"),
        ([MAPS], {"ndim": 3}, "a square or a cube"),
        ([MAPS[:, :1, :1]], {}, "from 2 to 16,384"),
        ([MAPS, MAPS[:4]], {}, "differ along `sample`"),
        ([MAPS, MAPS[:, :16, :16]], {}, "same resolution"),
        ([MAPS + 0j], {}, "real numbers"),
        ([{"Mgas": MAPS}], {}, "not a dict"),
        ([[MAPS[0], MAPS[0, 1:]]], {}, "NumPy cannot read"),
        ([MAPS], {"window": "CIC"}, "Did you mean 'cic'"),
        ([MAPS], {"window": ["cic", "tsc"]}, "one for each field"),
        ([MAPS], {"periodic": "no"}, "True or False"),
        ([MAPS], {"contrast": "no"}, "True or False"),
        ([MAPS], {"BoxSize": 25}, "no option"),
    ],
)
def test_bad_arguments_are_refused(fields, options, message):
    with pytest.raises(cl.UsageError, match=message):
        measure(*fields, **options)


@pytest.mark.parametrize(("side", "ndim"), [(8192, 2), (2048, 3)])
def test_a_mesh_that_cannot_fit_is_refused(side, ndim):
    with memory_limit(1e9), pytest.raises(cl.ResourceError, match="memory"):
        measure(np.broadcast_to(np.float32(1), (side,) * ndim), ndim=ndim, periodic=True)


@pytest.mark.parametrize("dims", [("u", "v"), ("row", "column")])
def test_dimensions_of_other_names_are_paired_by_position(dims):
    image, other = xr.DataArray(MAPS[0], dims=("y", "x")), xr.DataArray(MAPS[0], dims=dims)
    assert_allclose([measure(image, other), measure(other, image)], [POWER[0]] * 2, rtol=1e-5)
    assert_allclose(measure(image, image.T), POWER[0], rtol=1e-5)


def test_a_size_in_kpc_is_refused():
    with pytest.raises(cl.UsageError, match="kpc/h"):
        measure(MAPS, size=25_000)
