"""Lyman-alpha spectra and the statistics of their flux, against analytic lines and direct sums."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import camels_lake as cl
from tests.helpers.absorption_lines import STRENGTH, doppler_of, line_profile
from tests.helpers.handmade_snapshots import BOX, A, H
from tests.helpers.small_lakes import ingest_and_open, peer_answers, single_box_lake, write_run

SIDE = 8
DENSITY = 1.4e-9  # 1e10 Msun/h per (ckpc/h)^3, near the cosmic mean
KILOPARSEC = 3.085678e21  # cm
HYDROGEN = 0.76 * DENSITY * 1.989e43 / KILOPARSEC**3 / 1.67262178e-24 * H**2 / A**3  # per cm^3
KELVIN = 2e4
CENTRAL = [[14.0, 14.1]]  # a ray near the axis of a column of cells


def extent_of(omega=0.3):
    """Return the Hubble flow across the box, in km/s."""
    return A * 100 * np.sqrt(omega / A**3 + 1 - omega) * BOX / 1000


def gas_at(positions, neutral, speeds=(0.0, 0.0, 0.0), **fields):
    """Return gas at KELVIN and DENSITY, with peculiar velocities in km/s."""
    energy = KELVIN * 1.38065e-16 * (2.0789) / (2 / 3 * 1e10 * 1.67262178e-24 * (1 + 4 * 0.0789))
    values = {
        "Density": DENSITY,
        "Masses": DENSITY * BOX**3 / len(positions),
        "InternalEnergy": energy,
        "ElectronAbundance": 1,
        "NeutralHydrogenAbundance": neutral,
        "StarFormationRate": 0,
    }
    gas = {name: np.full(len(positions), value, "f4") for name, value in (values | fields).items()}
    velocities = np.full(positions.shape, np.divide(speeds, A**0.5), "f4")
    return {"PartType0": gas | {"Coordinates": positions, "Velocities": velocities}}


def lattice():
    return (np.indices((SIDE,) * 3).reshape(3, -1).T + 0.5) * BOX / SIDE


def offsets_from(tau, centre):
    """Return each pixel's velocity relative to the nearest image of a centre."""
    return (tau.velocity.values - centre + extent_of() / 2) % extent_of() - extent_of() / 2


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two runs of the same random gas, which differ in Omega_m."""
    root, rng = tmp_path_factory.mktemp("forest"), np.random.default_rng(0)
    gas = gas_at(
        rng.uniform(0, BOX, (2000, 3)),
        10 ** rng.uniform(-6, -3, 2000),
        rng.normal(0, 80, (2000, 3)),
    )
    for run, omega in (("CV_0", 0.3), ("CV_1", 0.45)):
        write_run(root, gas, run, header={"Omega0": omega, "OmegaLambda": 1 - omega})
    return ingest_and_open(root, cache=True)


def test_uniform_gas_has_the_gunn_peterson_depth(tmp_path):
    positions = np.random.default_rng(1).uniform(0, BOX, (500, 3))
    box = single_box_lake(tmp_path, gas_at(positions, 1e-4, (30, -40, 170))).box()
    hubble = 100 * H * np.sqrt(0.3 / A**3 + 0.7) / (1000 * KILOPARSEC)  # km/s per cm
    tau = cl.stats.lyman_alpha(box, count=5, pixels=333)
    assert tau.dims == ("sightline", "velocity")
    assert_allclose(tau, STRENGTH * 1e-4 * HYDROGEN / hubble, rtol=1e-5)


@pytest.mark.parametrize(("axis", "neutral"), [("x", 1e-5), ("y", 1e-2), ("z", 1.0)])
def test_a_moving_sheet_gives_a_voigt_profile_across_the_face(tmp_path, axis, neutral):
    positions, speeds, index = lattice(), (230.0, -90.0, 400.0), "xyz".index(axis)
    in_last_layer = positions[:, index] > BOX * (SIDE - 1) / SIDE
    box = single_box_lake(tmp_path, gas_at(positions, neutral * in_last_layer, speeds)).box()
    tau = cl.stats.lyman_alpha(box, positions=CENTRAL, axis=axis)[0]
    width = extent_of() / SIDE
    offsets = offsets_from(tau, extent_of() - width / 2 + speeds[index])
    column = neutral * HYDROGEN * BOX / SIDE * A / H * KILOPARSEC
    expected = STRENGTH * column * line_profile(offsets, doppler_of(KELVIN), width)
    before_the_wings_meet = abs(offsets) < extent_of() / 2 - width
    assert_allclose(tau[before_the_wings_meet], expected[before_the_wings_meet], rtol=1e-4)


@pytest.mark.parametrize("metals", [{}, {"GFM_Metallicity": 0.02}])
def test_star_forming_gas_is_cold_and_shielded(tmp_path, metals):
    positions, dense = lattice(), 2e6 * DENSITY
    layer = positions[:, 2] < BOX / SIDE
    fields = {"StarFormationRate": layer, "Density": dense, "Masses": 1e-2} | metals
    box = single_box_lake(tmp_path, gas_at(positions, 0.01 * layer, **fields)).box()
    tau = {
        name: cl.stats.lyman_alpha(box, positions=CENTRAL, star_forming=name)[0]
        for name in ("neutral", "excluded", "stored")
    }
    assert (tau["excluded"] == 0).all()
    share = float(tau["neutral"].mean() / tau["stored"].mean()) * 0.01
    if metals:
        cells = box.particles("gas", ["HIMass", "Masses"])
        assert share == pytest.approx(float((cells.HIMass / cells.Masses).max()) / 0.76, rel=1e-4)
        assert share < 0.9
    else:
        assert 0.99 < share < 1
    column = cl.stats.sightlines(box, "N_HI", positions=CENTRAL).N_HI.item()
    assert float(tau["neutral"].mean()) * extent_of() == pytest.approx(STRENGTH * column, rel=1e-4)
    width = extent_of() / SIDE
    offsets = offsets_from(tau["neutral"], width / 2)
    near = abs(offsets) < width
    shape = tau["neutral"] / tau["neutral"].mean() / extent_of()
    assert_allclose(shape[near], line_profile(offsets[near], doppler_of(1e4), width), rtol=1e-4)


@pytest.mark.parametrize("impact", [0.0, 0.3, 0.7])
def test_an_sph_particle_absorbs_with_the_shape_of_its_kernel(tmp_path, impact):
    support = 600.0  # ckpc/h, or 55 km/s
    gas = gas_at(np.array([[9000.0, 9000, 300]]), 1e-4, Masses=0.1, SmoothingLength=support)
    box = single_box_lake(tmp_path, gas).box()
    ray = [[9 + impact * support / 1000, 9]]
    tau = cl.stats.lyman_alpha(box, positions=ray, pixels=400)[0]
    along = (np.arange(400) + 0.5) / 200 - 1
    q = np.hypot(along, impact)
    spline = 8 / np.pi * (2 * np.maximum(1 - q, 0) ** 3 - 8 * np.maximum(0.5 - q, 0) ** 3)
    columns = 1e-4 * HYDROGEN * 0.1 / DENSITY * spline / support**2 / 200 * A / H * KILOPARSEC
    offsets = offsets_from(tau, (300 + along[:, None] * support) / BOX * extent_of())
    profiles = line_profile(offsets.ravel(), doppler_of(KELVIN)).reshape(offsets.shape)
    expected = STRENGTH * columns @ profiles
    assert_allclose(tau, expected, atol=4e-3 * expected.max())
    assert float(tau.sum()) == pytest.approx(expected.sum(), rel=1e-4)


def test_each_box_of_a_sweep_has_its_own_velocities(runs, tmp_path):
    tau = runs.apply(cl.stats.lyman_alpha, count=3, pixels=50)
    assert tau.chunks and tau.dims == ("run", "sightline", "velocity")
    expected = np.outer([extent_of(0.3), extent_of(0.45)], (np.arange(50) + 0.5) / 50)
    assert_allclose(tau.velocity, expected)
    one = runs.sel(run="CV_1")
    alone = one.apply(cl.stats.lyman_alpha, count=3, pixels=50)
    assert alone.velocity.chunks
    assert_allclose(alone.velocity, expected[1])
    assert_allclose(tau.sel(run="CV_1"), cl.stats.lyman_alpha(one.box(), count=3, pixels=50))
    tau.to_netcdf(tmp_path / "tau.nc")
    with xr.open_dataarray(tmp_path / "tau.nc") as saved:
        assert_allclose(saved.velocity, expected)


@pytest.mark.parametrize("target", [None, 0.3, 0.97])
def test_statistics_are_those_of_the_spectra(runs, target):
    options = {"count": 20, "pixels": 601, "mean_flux": target}
    box = runs.sel(run="CV_1").box()
    unscaled = cl.stats.lyman_alpha(box, count=20, pixels=601).values.astype(float)
    means = cl.stats.mean_flux(box, **options)
    flux = np.exp(-float(means.tau_factor) * unscaled)
    assert_allclose(np.exp(-cl.stats.lyman_alpha(box, **options)), flux, atol=1e-6)
    assert_allclose(
        [means.mean_flux, np.exp(-means.tau_eff), target or flux.mean()], flux.mean(), 1e-6
    )
    density = np.histogram(flux, 20, (0, 1), density=True)[0]
    assert_allclose(cl.stats.flux_pdf(box, **options), density, atol=2 * 20 / flux.size)

    power = cl.stats.flux_power_spectrum(box, bins="modes", **options)
    modes = np.fft.fft(flux / flux.mean() - 1)[:, 1:301] / 601
    expected = extent_of(0.45) * (abs(modes) ** 2).mean(axis=0)
    assert_allclose(power, expected, rtol=1e-3, atol=1e-10 * expected.max())
    assert_allclose(power.k, 2 * np.pi * np.arange(1, 301) / extent_of(0.45))


def test_bins_of_k_mean_the_same_in_every_run(runs):
    options, edges = {"count": 20, "pixels": 200}, [1e-3, 2.5e-3, 4e-3, 0.01, 0.05, 1.0]
    modes = runs.apply(cl.stats.flux_power_spectrum, bins="modes", **options).compute()
    binned = runs.apply(cl.stats.flux_power_spectrum, bins=edges, **options).compute()
    assert_allclose(modes.k[:, 0], 2 * np.pi / np.array([extent_of(0.3), extent_of(0.45)]))
    fine = np.linspace(edges[:-1], edges[1:], 20_000)
    for of_modes, of_bins in zip(modes, binned, strict=True):
        expected = np.interp(fine, of_modes.k, of_modes, np.nan, np.nan).mean(axis=0)
        assert_allclose(of_bins, expected, rtol=1e-3)
    with pytest.raises(cl.UsageError, match="bins= of flux_power_spectrum"):
        cl.ensemble.rebin(binned)
    assert binned.notnull().sum("k").values.tolist() == [2, 3]


def test_spectra_about_halos_are_those_of_the_same_rays(demo_folder):
    runs = cl.open_lake(demo_folder / "lake", cache=False).sel(set="SB35", z=0).thin(runs=2)
    tau = runs.apply(cl.stats.lyman_alpha, impact=[0.1, 1], top=2, by="GroupMass", pixels=64)
    assert dict(tau.sizes) == {"row": 4, "impact": 2, "sightline": 8, "velocity": 64}
    last = tau.isel(row=-1, impact=0).compute()
    box = runs.sel(run=str(last.run.values)).box()
    alone = cl.stats.lyman_alpha(box, positions=np.transpose([last.u, last.v]), pixels=64)
    assert_allclose(last, alone, rtol=1e-5)
    assert_allclose(last.velocity, alone.velocity)
    depth = float(box.catalog("halos", "GroupPos").GroupPos[int(last.id), 2])
    assert_allclose(last.halo_velocity, depth / box.size * 128 * alone.velocity[0], rtol=1e-5)


def test_no_factor_scales_gas_without_neutral_hydrogen(tmp_path):
    box = single_box_lake(tmp_path, gas_at(lattice(), 0)).box()
    assert float(cl.stats.mean_flux(box, count=2).mean_flux) == 1
    assert cl.stats.flux_pdf(box, count=2)[-1] == pytest.approx(20)
    for statistic in (cl.stats.lyman_alpha, cl.stats.flux_pdf, cl.stats.flux_power_spectrum):
        assert statistic(box, count=2, mean_flux=0.8).isnull().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean_flux": 1.2}, "between 0 and 1"),
        ({"pixels": 10**9}, "pixels"),
        ({"star_forming": "cold"}, "star-forming"),
        ({"bins": [-3, -2, -1]}, "logarithms"),
        ({"like_fake_spectra": True, "kernel": "cubic"}, "top_hat"),
        ({"bins": "all"}, "modes"),
        ({"impact": [0.1]}, "lyman_alpha"),
    ],
)
def test_bad_options_are_refused_before_anything_is_computed(runs, options, message):
    with pytest.raises(cl.UsageError, match=message):
        runs.apply(cl.stats.flux_power_spectrum, **options)


def test_arepo_agrees_with_fake_spectra_but_for_its_known_factors(shared_data, tmp_path):
    cl.ingest(shared_data / "arepo", tmp_path, snapshot=4, products="snapshot")
    box = cl.open_lake(tmp_path, cache=False).sel(run="CV_0", snapshot=4).box()
    peer = peer_answers("fake_spectra")
    options = {"positions": peer["positions"], "pixels": 1000, "star_forming": "stored"}
    tau = cl.stats.lyman_alpha(box, **options)
    assert float(tau.velocity[0] + tau.velocity[-1]) == pytest.approx(peer["extent"], rel=1e-6)
    # It drops one of eight steps through a cell, and its atoms weigh 1.00794 protons.
    errors = abs(peer["cells"].sum(axis=1) / tau.sum("velocity") / (7 / 8 / 1.00794) - 1)
    assert errors.median() < 3e-4
    assert errors.max() < 5e-3  # It overlooks some cells.
    alike = cl.stats.lyman_alpha(box, like_fake_spectra=True, **options)
    assert_allclose(alike, peer["spheres"], rtol=2e-3, atol=1e-4)
