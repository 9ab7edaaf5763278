"""The options of the power spectrum: windows, interlacing, shot noise, weights and velocities."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from tests.helpers import reference_statistics as plain
from tests.helpers.handmade_snapshots import BOX, A
from tests.helpers.small_lakes import (
    dark_matter,
    particle_reads,
    peer_answers,
    real_boxes,
    single_box_lake,
)

DATA = plain.sample_box()
GAS, STARS = DATA["PartType0"], DATA["PartType4"]
PYLIANS, ABACUS = peer_answers("pylians"), peer_answers("abacus")
ORDERS = {"ngp": 1, "cic": 2, "tsc": 3, "pcs": 4}
VOLUME = plain.SIZE**3


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return single_box_lake(tmp_path_factory.mktemp("estimator"), DATA)


def assert_multipoles(values, expected, tolerance, scale=None):
    """Assert closeness relative to a monopole, since multipoles and cross spectra cross zero."""
    scale = expected[0] if scale is None else scale
    assert_allclose(values / scale, expected / scale, rtol=0, atol=tolerance)


@pytest.mark.parametrize("window", ORDERS)
def test_each_window_matches_pylians(lake, window):
    power = lake.power_spectrum("dm", 32, window=window)
    assert_allclose(power, PYLIANS[window], rtol=1e-4)
    assert power.attrs["window"] == window


@pytest.mark.parametrize("window", ORDERS)
@pytest.mark.parametrize("interlaced", [False, True])
@pytest.mark.parametrize("mesh", [2, 3, 15, 16])
def test_each_window_matches_a_plain_fft(lake, window, interlaced, mesh):
    power = lake.power_spectrum("dm", mesh, window=window, interlaced=interlaced)
    options = {"order": ORDERS[window], "interlaced": interlaced}
    expected = plain.spectrum(*plain.positions_and_masses(DATA, "dm"), mesh, **options)
    # The phase of a shifted Nyquist mode is a convention.
    defined = mesh // 2 - 1 if interlaced and mesh % 2 == 0 else None
    assert np.isfinite(power).all()
    assert_allclose(power[:defined], expected[:defined], rtol=1e-5)


@pytest.mark.parametrize("window", ["cic", "tsc"])
def test_interlacing_matches_abacusutils(lake, window):
    power = lake.power_spectrum("dm", 32, window=window, interlaced=True)
    assert_allclose(power[:15], ABACUS[f"sample/{window}"], rtol=1e-4)


def test_interlacing_of_real_snapshots_matches_abacusutils(shared_data, tmp_path):
    boxes = real_boxes(shared_data, tmp_path)
    for name, window in [("arepo4", "cic"), ("arepo4", "tsc"), ("gadget4", "cic")]:
        power = boxes[name].power_spectrum("dm", 32, window=window, interlaced=True)
        assert_allclose(power[:15], ABACUS[f"{name}/{window}"], rtol=1e-4)


def test_interlacing_keeps_white_noise_flat_up_to_nyquist(tmp_path):
    positions = np.random.default_rng(0).uniform(0, BOX, (100_000, 3))
    lake = single_box_lake(tmp_path, dark_matter(positions))
    aliased, flat = (lake.power_spectrum(mesh=32, interlaced=flag) for flag in (False, True))
    noise, last = VOLUME / 100_000, slice(12, 15)
    assert_allclose(flat[last], noise, rtol=0.08)
    assert aliased[14] > 1.2 * noise
    assert (aliased.attrs["interlaced"], flat.attrs["interlaced"]) == (0, 1)
    assert_array_equal(flat.beyond_nyquist, flat.k_high > flat.attrs["k_nyquist"] * (1 + 1e-9))


@pytest.mark.parametrize("species", plain.TYPES)
def test_shot_noise_is_known_from_the_index_and_equals_the_sum(lake, species):
    masses = plain.positions_and_masses(DATA, species)[1]
    expected = VOLUME * (masses**2).sum() / masses.sum() ** 2
    with particle_reads() as reads:
        indexed = float(lake.power_spectrum(species, 4).shot_noise)
    assert not reads
    # Any other spelling of the weight is summed from the particles.
    summed = float(lake.power_spectrum(species, 4, weight="Masses ").shot_noise)
    assert_allclose([indexed, summed], expected, rtol=1e-6)


def test_shot_noise_is_right_when_masses_are_ingested_later(lake, tmp_path):
    single_box_lake(tmp_path, DATA, fields="Velocities")
    cl.ingest(tmp_path / "release", tmp_path / "lake", fields="mass")
    later = cl.open_lake(tmp_path / "lake").power_spectrum().shot_noise
    assert_allclose(later, lake.power_spectrum().shot_noise, rtol=1e-12)


def test_shot_noise_is_removed_from_the_monopole_alone(lake):
    kept, removed = (
        lake.power_spectrum(["gas", "bh"], 12, multipoles=True, remove_shot_noise=flag).compute()
        for flag in (False, True)
    )
    expected = kept.shot_noise * (kept.ell == 0) * (kept.k > 0)
    assert_allclose(kept - removed, expected, atol=1e-9)
    assert (kept.attrs["shot_noise_removed"], removed.attrs["shot_noise_removed"]) == (0, 1)


def test_cross_shot_noise_comes_from_the_particles_in_both(lake):
    def noise(species, **options):
        return float(lake.power_spectrum(species, 4, **options).shot_noise) / VOLUME

    gas, stars, matter = (
        plain.positions_and_masses(DATA, name)[1] for name in ("gas", "stars", "matter")
    )
    real, energy = stars[STARS["GFM_StellarFormationTime"] > 0], GAS["InternalEnergy"].astype(float)
    assert noise("gas", cross="dm") == noise("dm", cross="gas", cross_weight="Volume") == 0
    assert_allclose(noise("gas", cross="matter"), gas @ gas / gas.sum() / matter.sum(), rtol=1e-6)
    assert_allclose(
        noise("matter", cross="stars", wind=False), real @ real / real.sum() / matter.sum(), 1e-6
    )
    assert_allclose(
        noise("gas", weight="InternalEnergy", cross="matter"),
        energy @ gas / energy.sum() / matter.sum(),
        rtol=1e-6,
    )


def test_a_cross_spectrum_matches_a_plain_fft_and_pylians(lake):
    power = lake.power_spectrum("gas", 32, cross="dm", multipoles=True).values
    gas, dm = (
        plain.contrast_modes(*plain.positions_and_masses(DATA, name), 32) for name in ("gas", "dm")
    )
    scale = np.sqrt(PYLIANS["sample/gas"] * PYLIANS["sample/dm"])
    assert_multipoles(power, plain.binned_power(gas, dm)[2], 1e-5, scale)
    assert_multipoles(power, PYLIANS["cross"], 1e-4, scale)
    assert_allclose(lake.power_spectrum("dm", 32, cross="gas"), power[0], rtol=1e-12)


def test_a_species_crossed_with_itself_is_its_own_spectrum(lake):
    assert_array_equal(lake.power_spectrum("gas", cross="gas"), lake.power_spectrum("gas"))


def test_any_product_of_fields_can_be_the_weight(lake):
    thermal = plain.electrons(GAS) * plain.temperature(GAS)
    pressure = plain.contrast_modes(GAS["Coordinates"], thermal, 15, interlaced=True)
    matter = plain.contrast_modes(*plain.positions_and_masses(DATA, "matter"), 15, interlaced=True)
    weight, options = "ElectronPressure*Volume", {"mesh": 15, "interlaced": True}
    auto = lake.power_spectrum("gas", weight=weight, **options).compute()
    assert_allclose(auto, plain.binned_power(pressure)[2][0], rtol=1e-5)
    assert_allclose(auto.shot_noise, VOLUME * thermal @ thermal / thermal.sum() ** 2, rtol=1e-6)
    cross = lake.power_spectrum("matter", cross="gas", cross_weight=weight, **options)
    assert_allclose(cross, plain.binned_power(matter, pressure)[2][0], rtol=1e-5)


@pytest.mark.parametrize("mesh", [9, 32])
def test_redshift_space_multipoles_match_a_plain_fft(lake, mesh):
    positions, masses = plain.positions_and_masses(DATA, "matter")
    along = np.concatenate([DATA[f"PartType{n}"]["Velocities"][:, 2] for n in (0, 1, 4, 5)])
    # H(z = 1) is 176.068 h km/s/Mpc.
    positions[:, 2] += 1000 * along.astype(float) * A**0.5 / (A * 176.06817)
    power = lake.power_spectrum(mesh=mesh, redshift_space=True, multipoles=True)
    assert power.ell.values.tolist() == [0, 2, 4] and power.attrs["space"] == "redshift, along z"
    expected = plain.binned_power(plain.contrast_modes(positions, masses, mesh))[2]
    assert_multipoles(power.values, expected, 1e-5)


def test_redshift_space_multipoles_match_pylians(lake):
    power = lake.power_spectrum("dm", 32, redshift_space=True, multipoles=True)
    assert_multipoles(power.values, PYLIANS["redshift_space"], 1e-4)


def test_a_velocity_that_is_not_finite_is_refused(tmp_path):
    velocities = np.array([[0, 0, np.nan], [0, 0, 1]], "f4")
    lake = single_box_lake(tmp_path, dark_matter(np.ones((2, 3)), Velocities=velocities))
    with pytest.raises(cl.LakeError, match=r"CV_0.*not finite"):
        lake.power_spectrum(redshift_space=True).compute()


@pytest.mark.parametrize(("axis", "legendre"), [(2, [1, 5, 9]), (0, [1, -2.5, 27 / 8])])
def test_a_single_wave_lands_in_its_bin_with_its_direction(tmp_path, axis, legendre):
    nodes = np.indices((16,) * 3).reshape(3, -1).T
    masses = 1 + 0.2 * np.cos(2 * np.pi * 5 * nodes[:, axis] / 16)
    lake = single_box_lake(tmp_path, dark_matter(nodes * BOX / 16, Masses=masses))
    power = lake.power_spectrum(mesh=16, multipoles=True).compute()
    fifth, expected = power.isel(k=4), np.zeros(power.shape)
    assert_allclose([fifth.k_low, fifth.k_high], np.array([5, 6]) * 2 * np.pi / plain.SIZE)
    expected[:, 4] = np.array(legendre) * VOLUME * 0.1**2 / np.sinc(5 / 16) ** 4 / 205
    assert_allclose(power, expected, rtol=1e-5, atol=1e-10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"species": "baryons"}, "species"),
        ({"species": "tracers"}, "species"),
        ({"species": []}, "species"),
        ({"mesh": 1}, "mesh"),
        ({"mesh": 32.0}, "mesh"),
        ({"mesh": 10**6}, "mesh"),
        ({"window": "CIC"}, "Did you mean 'cic'"),
        ({"interlaced": "no"}, "interlaced"),
        ({"cross": "voids"}, "species"),
        ({"where": "GroupMass > 1"}, "not particles"),
        ({"cross_weight": "Density"}, "cross="),
        ({"weight": ["Masses"]}, "field"),
        ({"cross": "gas", "cross_weight": ["Masses"]}, "field"),
        ({"weight": "Velocities"}, r"Velocities\[0\]"),
        ({"weight": "Velocities[3]"}, r"Velocities\[3\]"),
        ({"species": "gas", "weight": "Temprature"}, "Did you mean 'Temperature'"),
        ({"weight": "Temperature"}, "InternalEnergy for dm"),
        ({"shot_noise": True}, "shot_noise"),
    ],
)
def test_bad_options_are_refused(lake, options, message):
    with pytest.raises(cl.LakeError, match=message):
        lake.power_spectrum(**options).compute()


@pytest.mark.parametrize(
    "options", [{"weight": "Velocities[2]"}, {"cross_weight": "Velocities[0]"}]
)
def test_a_weight_without_a_mean_is_refused(lake, options):
    with pytest.raises(cl.UsageError, match="mostly cancels"):
        lake.power_spectrum("dm", 8, cross="gas", **options).compute()


def test_a_named_map_refuses_a_weighting_in_a_direct_call_too(lake):
    with pytest.raises(cl.UsageError, match="own species and weighting"):
        cl.stats.maps(lake.box(), "T", weight="Volume")
