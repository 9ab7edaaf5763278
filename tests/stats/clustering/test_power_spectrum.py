"""The default power spectrum, against a full complex FFT and against Pylians."""

import dask
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from tests.helpers import reference_statistics as plain
from tests.helpers.handmade_snapshots import BOX, DM_MASS
from tests.helpers.small_lakes import (
    dark_matter,
    ingest_and_open,
    memory_limit,
    particle_reads,
    peer_answers,
    real_boxes,
    single_box_lake,
    thread_limit,
    write_run,
)

DATA = plain.sample_box()
PYLIANS = peer_answers("pylians")


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return single_box_lake(tmp_path_factory.mktemp("spectra"), DATA, pieces=3)


@pytest.mark.parametrize("species", plain.TYPES)
def test_each_species_has_the_spectrum_of_a_plain_fft_and_of_pylians(lake, species):
    power = lake.power_spectrum(species, 32).values
    assert_allclose(
        power, plain.spectrum(*plain.positions_and_masses(DATA, species), 32), rtol=5e-6
    )
    assert_allclose(power, PYLIANS[f"sample/{species}"], rtol=1e-4)


def test_bins_match_pylians(lake):
    power = lake.power_spectrum(mesh=32)
    assert_array_equal(power.modes, PYLIANS["modes"])
    assert_allclose(power.k, PYLIANS["k"], rtol=1e-6)


def test_real_snapshots_have_the_spectra_of_pylians(shared_data, tmp_path):
    boxes = real_boxes(shared_data, tmp_path)
    cases = [key.split("/") for key in PYLIANS if key.rpartition("/")[2] in plain.TYPES]
    cases = [(name, species) for name, species in cases if name != "sample"]
    assert {name for name, _ in cases} == set(boxes)
    for name, species in cases:
        power = boxes[name].power_spectrum(species, 32).values
        assert_allclose(power, PYLIANS[f"{name}/{species}"], rtol=1e-4, err_msg=name)


@pytest.mark.parametrize("mesh", [2, 3, 4, 5, 16, 27, 50, 129])
def test_any_mesh_has_the_bins_and_power_of_a_full_complex_fft(lake, mesh):
    """Meshes are coarser and finer than the 128 slabs. At 16, mode (3, 4, 0) is on a bin's edge."""
    k, modes, poles = plain.binned_power(
        plain.contrast_modes(*plain.positions_and_masses(DATA, "matter"), mesh)
    )
    power = lake.power_spectrum(mesh=mesh)
    assert_array_equal(power.modes, modes)
    assert_allclose(power.k, k, rtol=1e-12)
    assert_allclose(power, poles[0], rtol=1e-5)


def test_the_default_mesh_is_twice_the_particles_per_side(lake):
    power = lake.power_spectrum()
    assert (power.attrs["mesh"], power.attrs["species"]) == (24, "matter")
    assert (power.attrs["units"], power.k.attrs["units"]) == ("(Mpc/h)^3", "h/Mpc")
    assert_array_equal(power, lake.power_spectrum("matter", 24))


@pytest.mark.parametrize(
    ("size", "mesh", "rows", "below_50"), [(25e3, 512, 443, 198), (50e3, 1024, 886, 397)]
)
def test_the_release_boxes_have_the_papers_bins(tmp_path, size, mesh, rows, below_50):
    lake = single_box_lake(tmp_path, dark_matter(np.ones((1, 3))), header={"BoxSize": size})
    power = lake.power_spectrum(mesh=mesh)
    assert (power.k.size, (power.k < 50).sum()) == (rows, below_50)
    assert power.modes.sum() == mesh**3 // 2 + 3
    assert power.modes[:6].values.tolist() == [13, 33, 79, 117, 205, 235]
    assert (~power.beyond_nyquist).sum() == mesh // 2 - 1
    assert power.attrs["k_nyquist"] == pytest.approx(64.34, abs=0.005)


def test_wavenumbers_are_those_that_camels_published(lake, shared_data):
    published = np.loadtxt(shared_data / "published-pk/illustrisTNG_Pk_m_z=0.05.txt")
    assert_allclose(lake.power_spectrum(mesh=512).k, published[:, 0], rtol=1e-9)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_particles_on_and_beyond_the_faces_wrap(tmp_path, dtype):
    under = np.nextafter(np.array(BOX, dtype), 0)
    edges = [0, BOX, under, -1e-30, -1e-3, -400, BOX + 400, BOX / 128, BOX / 2]
    positions = np.random.default_rng(0).choice(edges, (300, 3)).astype(dtype)
    lake = single_box_lake(tmp_path, dark_matter(positions))
    for mesh in (7, 16):
        assert_allclose(lake.power_spectrum(mesh=mesh), plain.spectrum(positions, 1, mesh), 1e-5)


def test_a_nearly_uniform_box_keeps_its_faint_power(tmp_path):
    lattice = (np.indices((16,) * 3).reshape(3, -1).T + 0.3) * BOX / 16
    positions = lattice + np.random.default_rng(0).normal(0, 1e-6 * BOX / 16, lattice.shape)
    power = single_box_lake(tmp_path, dark_matter(positions)).power_spectrum(mesh=16).values
    assert power.max() < 1e-9
    assert_allclose(power, plain.spectrum(positions, 1, 16), rtol=1e-5)


def test_a_crowded_cell_loses_no_mass(tmp_path):
    """In float32, each light particle would vanish beside the heavy one that comes before it."""
    rows = 300_000
    positions, masses = np.full((rows + 2, 3), BOX / 4), np.full(rows + 2, DM_MASS)
    positions[-1], masses[[0, -1]] = 0.7 * BOX, 2**25 * DM_MASS
    power = single_box_lake(tmp_path, dark_matter(positions, Masses=masses)).power_spectrum(mesh=8)
    expected = plain.spectrum(positions[[0, -1]], np.array([2**25 + rows, 2**25]), 8)
    assert_allclose(power, expected, rtol=2e-6)


def test_a_source_in_other_units_has_the_same_spectrum(lake, tmp_path):
    data = {
        kind: {"Coordinates": fields["Coordinates"] / 1000, "Masses": plain.masses_of(fields) * 10}
        for kind, fields in DATA.items()
    }
    header = {"BoxSize": 25.0, "UnitLength_in_cm": 3.085678e24, "UnitMass_in_g": 1.989e42}
    power, usual = (
        x.power_spectrum() for x in (single_box_lake(tmp_path, data, header=header), lake)
    )
    assert_allclose([power, power.k], [usual, usual.k], rtol=1e-6)


def test_a_list_of_species_adds_a_dimension(lake):
    power = lake.power_spectrum(["stars", "gas"], 12)
    assert power.dims == ("species", "k")
    for species in ("stars", "gas"):
        assert_array_equal(power.sel(species=species), lake.power_spectrum(species, 12))


def test_a_species_without_particles_has_no_spectrum(tmp_path):
    power = single_box_lake(tmp_path, dark_matter(np.ones((9, 3)))).power_spectrum(
        ["stars", "dm"], 4
    )
    assert np.isnan(power[0]).all() and np.isnan(power.shot_noise[0])
    assert np.isfinite(power[1]).all()


def test_winds_count_as_stars_by_default_and_always_as_matter(lake):
    positions, masses = plain.positions_and_masses(DATA, "stars")
    real = DATA["PartType4"]["GFM_StellarFormationTime"] > 0
    without = lake.power_spectrum("stars", 12, wind=False)
    assert_allclose(without, plain.spectrum(positions[real], masses[real], 12), rtol=5e-6)
    assert without.attrs["wind"] == "not counted as stars"
    assert lake.power_spectrum("stars").attrs["wind"] == "counted as stars"
    assert_array_equal(lake.power_spectrum(wind=False), lake.power_spectrum())


@pytest.mark.parametrize("mesh", [5, 40])
def test_the_number_of_threads_changes_no_bit(lake, mesh):
    results = []
    for count in (1, 2, 7):
        with thread_limit(count):
            results.append(lake.power_spectrum(mesh=mesh, interlaced=True, multipoles=True).values)
    assert_array_equal(results[1:], [results[0]] * 2)


def test_a_mesh_too_large_for_memory_is_done_in_bands(lake):
    options = {"mesh": 96, "interlaced": True, "multipoles": True, "cross": "dm"}
    with particle_reads() as once:
        in_one_pass = lake.power_spectrum("gas", **options).values
    with memory_limit(65e6), particle_reads() as several:
        banded = lake.power_spectrum("gas", **options).values
    assert len(several) >= 3 * len(once) > 0
    assert_allclose(banded, in_one_pass, rtol=1e-6, atol=1e-6 * in_one_pass[0].min())


def test_a_mesh_that_cannot_fit_is_refused_before_reading(lake):
    refusal = pytest.raises(cl.ResourceError, match=r"CV_0.*memory")
    with memory_limit(100e6), particle_reads() as reads, refusal:
        lake.power_spectrum(mesh=1024).compute()
    assert not reads


def test_suppression_stays_lazy_and_keeps_its_labels(tmp_path):
    twin = plain.clustered_positions(np.random.default_rng(5), 1728)
    for run in ("CV_0", "CV_1"):
        write_run(tmp_path, DATA, run)
        write_run(tmp_path, dark_matter(twin), run, "IllustrisTNG_DM")
    lake = ingest_and_open(tmp_path)
    with particle_reads() as reads:
        ratio = lake.power_spectrum() / lake.nbody.power_spectrum()
    assert not reads and dask.is_dask_collection(ratio)
    assert ratio.run.values.tolist() == ["CV_0", "CV_1"] and "modes" in ratio.coords
    expected = plain.spectrum(*plain.positions_and_masses(DATA, "matter"), 24) / plain.spectrum(
        twin, 1, 24
    )
    assert_allclose(ratio, [expected] * 2, rtol=1e-5)
