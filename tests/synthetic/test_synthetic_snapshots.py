"""The synthetic snapshots and parameters are valid and plausible, judged with plain NumPy."""

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest
from scipy.spatial import cKDTree

from camels_lake.box.derived_fields import BUILT_IN_FIELDS
from camels_lake.errors import UsageError
from camels_lake.schema.fields import FIELDS, SPELLINGS
from camels_lake.schema.parameters import PARAMETERS
from camels_lake.synthetic import run_parameters, write_archive
from camels_lake.synthetic.model.astrophysics import Astrophysics, igm_state
from camels_lake.synthetic.model.cosmology import LinearCosmology
from camels_lake.synthetic.model.epoch import Epoch
from camels_lake.synthetic.model.galaxies import GalaxyModel
from camels_lake.synthetic.model.halos import NO_HALO, HaloModel
from camels_lake.synthetic.model.lattice import Lattice
from tests.helpers.synthetic_snapshots import BOX, CRITICAL_DENSITY, PlainSnapshot

SIDE = 24
FIDUCIAL = "1P_p1_0"


def twin(root, run="CV_0", number=90):
    """Return the snapshot of a run's N-body twin."""
    return PlainSnapshot(root, run, number, "IllustrisTNG_DM")


def model(side, run="CV_0"):
    """Return the halo model of a box with `side` particles per side."""
    return HaloModel(
        Lattice(LinearCosmology.from_parameters(run_parameters(run)), side, BOX, seed=1)
    )


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    root = tmp_path_factory.mktemp("synthetic")
    write_archive(root, runs=["CV_0", "SB35_3"], snapshots=[0, 44, 90], particles=SIDE)
    steps = ["1P_p3_n2", "1P_p3_2", "1P_p4_n2", "1P_p4_2", "1P_p2_2"]
    write_archive(
        root, runs=[FIDUCIAL, *steps], particles=SIDE, fields=["Masses"], products="snapshot"
    )
    return root


def test_values_depend_on_the_seed_but_not_on_pieces_or_fields(archive, tmp_path):
    complete = PlainSnapshot(archive)
    write_archive(tmp_path, particles=SIDE, pieces=7)
    again = PlainSnapshot(tmp_path)
    assert again.columns.keys() == complete.columns.keys()
    assert all(np.array_equal(again[key], complete[key]) for key in complete.columns)

    write_archive(tmp_path, particles=SIDE, pieces=1, fields=["Density"], tracers=False)
    few = PlainSnapshot(tmp_path)
    assert [path.name for path in few.paths] == ["snapshot_090.hdf5"]
    assert {name for _, name in few.columns} == {
        "Coordinates",
        "Density",
        "GFM_StellarFormationTime",
    }
    assert all(np.array_equal(few[key], complete[key]) for key in few.columns)

    write_archive(tmp_path, particles=SIDE, fields=[], seed=1)
    assert not np.array_equal(PlainSnapshot(tmp_path)[1, "Coordinates"], complete[1, "Coordinates"])


@pytest.mark.parametrize("number", [0, 44, 90])
@pytest.mark.parametrize("run", ["CV_0", "SB35_3"])
def test_counts_and_masses_add_up(archive, run, number):
    snapshot = PlainSnapshot(archive, run, number)
    total = snapshot.header["NumPart_Total"]
    assert np.array_equal(sum(header["NumPart_ThisFile"] for header in snapshot.headers), total)
    assert total[1] == total[3] == total[[0, 4, 5]].sum() == SIDE**3
    for (particle_type, name), column in snapshot.columns.items():
        assert len(column) == total[particle_type]
        assert np.isfinite(column).all(), name
    ids = np.concatenate([v for (_, name), v in snapshot.columns.items() if name == "ParticleIDs"])
    assert len(np.unique(ids)) == 2 * SIDE**3
    assert np.isin(snapshot[3, "ParentID"], np.setdiff1d(ids, snapshot[1, "ParticleIDs"])).all()

    expected = run_parameters(run)["Omega0"] * CRITICAL_DENSITY * BOX**3
    for box in (snapshot, twin(archive, run, number)):
        positions, masses = box.matter()
        assert masses.sum() == pytest.approx(expected, rel=5e-4)
        assert positions.min() >= 0 and positions.max() <= BOX
    assert snapshot.matter()[1].sum() == pytest.approx(masses.sum(), rel=1e-7)


@pytest.mark.parametrize(("particles", "box_size"), [(4, 50), (5, 1000), (7, 1), (41, 25)])
def test_any_size_works(tmp_path, particles, box_size):
    write_archive(tmp_path, particles=particles, box_size=box_size, snapshots=[30, 90], pieces=3)
    for box in (PlainSnapshot(tmp_path), PlainSnapshot(tmp_path, number=30), twin(tmp_path)):
        assert np.array_equal(np.sort(box[1, "ParticleIDs"]), np.arange(particles**3) + 1)
        assert all(np.isfinite(column).all() for column in box.columns.values())


def test_files_have_the_formats_of_the_release(archive):
    snapshot = PlainSnapshot(archive)
    other_suites = {"CenterOfMass", "SmoothingLength", "Metallicity", "StellarFormationTime"}
    assert {name for _, name in snapshot.columns} >= set(FIELDS) - other_suites - {
        *BUILT_IN_FIELDS,
        *SPELLINGS,
    }
    assert snapshot.header["Synthetic"] == 1
    with h5py.File(snapshot.paths[0]) as file:
        positions, density = file["PartType0/Coordinates"], file["PartType0/Density"]
        assert (positions.dtype, density.dtype) == (np.float64, np.float32)
        assert (positions.compression, positions.shuffle) == ("gzip", True)
        assert positions.chunks == positions.shape
        assert (density.attrs["a_scaling"], density.attrs["h_scaling"]) == (-3, 2)
    (path,) = twin(archive).paths
    with h5py.File(path) as file:
        positions = file["PartType1/Coordinates"]
        assert positions.id.get_create_plist().get_filter(0)[0] == 32001
        assert not (positions[:].view(np.uint32) & 0xFF).any()


def test_stars_form_after_the_first_snapshot_and_stay(archive):
    first, at_z2, last = (PlainSnapshot(archive, number=number) for number in (0, 44, 90))
    assert first.header["Redshift"] == pytest.approx(15, abs=0.05)
    assert {particle_type for particle_type, _ in first.columns} == {0, 1, 3}
    gas = [box.header["NumPart_Total"][0] for box in (first, at_z2, last)]
    assert gas[0] > gas[1] > gas[2]
    born = at_z2[4, "GFM_StellarFormationTime"]
    assert born.max() <= at_z2.header["Time"]
    assert np.isin(at_z2[4, "ParticleIDs"][born > 0], last[4, "ParticleIDs"]).all()
    assert 0 < np.mean(last[4, "GFM_StellarFormationTime"] <= 0) < 0.1


def test_gas_is_in_code_units(archive):
    gas = PlainSnapshot(archive, "SB35_3", 44)
    h, a = gas.header["HubbleParam"], gas.header["Time"]
    density = gas[0, "Density"]
    assert np.sum(gas[0, "Masses"] / density) == pytest.approx(BOX**3, rel=0.1)
    hydrogen = 0.76 * density * 6.77e-22 * h**2 / a**3 / 1.673e-24
    assert np.array_equal(hydrogen > 0.13, gas[0, "StarFormationRate"] > 0)
    temperature = 80.8 * gas[0, "InternalEnergy"] * 4 / (3.28 + 3.04 * gas[0, "ElectronAbundance"])
    overdensity = density / (gas.header["OmegaBaryon"] * CRITICAL_DENSITY)
    thin = overdensity < 1
    slope, log_t0 = np.polyfit(np.log10(overdensity[thin]), np.log10(temperature[thin]), 1)
    t0, gamma = igm_state(run_parameters("SB35_3"), 1 / a - 1)
    assert slope == pytest.approx(gamma - 1, abs=0.03)
    assert 10**log_t0 == pytest.approx(t0, rel=0.05)
    assert 3.7 < log_t0 < 4.5


def test_half_the_particles_are_in_halos_and_come_first_in_the_file(archive):
    positions = PlainSnapshot(archive)[1, "Coordinates"]
    gaps = cKDTree(positions, boxsize=BOX).query(positions, k=3)[0][:, -1]
    is_dense = gaps < 0.25 * BOX / SIDE
    half = SIDE**3 // 2
    assert is_dense[:half].mean() > 0.7 and is_dense[half:].mean() < 0.1


@pytest.mark.parametrize("side", [12, 48])
def test_halos_keep_their_particles_as_they_grow(side):
    halos, sites = model(side), np.arange(side**3)
    epochs = [Epoch(halos, a) for a in (1 / 16, 1 / 3, 1)]
    first, at_z2, last = (epoch.halo_of(sites) for epoch in epochs)
    assert np.mean(first != NO_HALO) < 1e-3
    assert 0.05 < np.mean(at_z2 != NO_HALO) < 0.3
    assert np.mean(last != NO_HALO) == pytest.approx(0.5, abs=0.05)
    assert np.array_equal(epochs[-1].merged_into[at_z2[at_z2 != NO_HALO]], last[at_z2 != NO_HALO])


def test_particles_are_ordered_by_group_then_subhalo():
    epoch = Epoch(model(32), 1)
    halo = epoch.halo_of(
        GalaxyModel(epoch, Astrophysics(epoch.halos, run_parameters("CV_0"))).dark_matter_sites()
    )
    halo, ungrouped = np.split(halo, [epoch.site_count.sum()])
    assert (ungrouped == NO_HALO).all()
    group = epoch.central[halo]
    starts = np.flatnonzero(np.diff(group, prepend=NO_HALO))
    assert len(starts) == len(np.unique(group))
    assert np.array_equal(halo[starts], group[starts])
    satellites = halo[epoch.is_satellite[halo]]
    assert np.count_nonzero(np.diff(satellites)) + 1 == len(np.unique(satellites)) > 3


def test_early_power_and_velocities_follow_linear_theory(archive):
    # At z = 15 the lattice is barely disturbed, so the IDs give each particle's displacement.
    box = twin(archive, number=0)
    cells = np.transpose(np.unravel_index(box[1, "ParticleIDs"].astype(int) - 1, (SIDE,) * 3))
    displacement = (box[1, "Coordinates"] - (cells + 0.5) * BOX / SIDE + BOX / 2) % BOX - BOX / 2
    a = box.header["Time"]
    assert displacement.std() / (1.28 * a) == pytest.approx(3000, rel=0.25)
    slope = np.polyfit(displacement.ravel(), box[1, "Velocities"].ravel() * a**0.5, 1)[0]
    assert slope == pytest.approx(a * 0.1 * (0.3 / a**3) ** 0.5, rel=0.01)


def test_a_twin_shares_its_phases_only_with_its_own_run(archive):
    def correlation(one, other):
        (k, first), (_, second) = one.modes(), other.modes()
        large = (k > 0) & (k < 0.6)
        return np.corrcoef(first[large], second[large])[0, 1].real

    assert correlation(PlainSnapshot(archive), twin(archive)) > 0.99
    assert abs(correlation(PlainSnapshot(archive), twin(archive, FIDUCIAL))) < 0.4
    twins = archive / "Sims/IllustrisTNG_DM/L50n512/1P"
    assert sorted(path.name for path in twins.iterdir()) == [FIDUCIAL, "1P_p2_2"]


def test_feedback_suppresses_small_scales(archive):
    def suppression(run, *band):
        return 1 - PlainSnapshot(archive, run).power(*band) / twin(archive, FIDUCIAL).power(*band)

    fiducial = suppression(FIDUCIAL, 2, 3)
    assert 0.05 < fiducial < 0.3
    assert abs(suppression(FIDUCIAL, 0.1, 0.2)) < 0.01
    for parameter in ("1P_p3", "1P_p4"):
        assert suppression(f"{parameter}_n2", 2, 3) < fiducial - 0.01
        assert suppression(f"{parameter}_2", 2, 3) > fiducial + 0.01


def test_power_rises_with_sigma8(archive):
    assert twin(archive, "1P_p2_2").power(0.1, 0.5) > 1.15 * twin(archive, FIDUCIAL).power(0.1, 0.5)


@pytest.mark.parametrize(
    ("run", "name", "value"),
    [
        ("1P_p1_n1", "Omega0", 0.2),
        ("1P_p3_1", "WindEnergyIn1e51erg", 7.2),
        ("1P_p15_3", "VariableWindSpecMomentum", 3000),
        ("1P_p29_2", "UVBH0beta", 4.6416),
        ("1P_p30_n3", "UVBH0Deltaz", -3.75),
    ],
)
def test_one_parameter_runs_take_the_steps_of_the_release(run, name, value):
    assert run_parameters(run) == pytest.approx(run_parameters(FIDUCIAL) | {name: value}, rel=1e-4)


def test_sobol_runs_fill_the_ranges():
    rows = [run_parameters(f"SB35_{index}") for index in range(32)]
    for name, parameter in PARAMETERS.items():
        edges = (np.geomspace if parameter.log else np.linspace)(*parameter.range, 5)
        assert np.histogram([row[name] for row in rows], edges)[0].tolist() == [8] * 4


def test_a_later_call_adds_its_runs_to_the_parameter_table(tmp_path):
    for run in ("SB35_10", "SB35_2"):
        write_archive(tmp_path, runs=[run], particles=4, fields=[], twins=False)
    table = tmp_path / "Sims/IllustrisTNG/L50n512/SB35/CosmoAstroSeed_IllustrisTNG_L50n512_SB35.txt"
    header, *rows = (line.split() for line in table.read_text().splitlines())
    assert [header[0], *(row[0] for row in rows)] == ["#Name", "SB35_2", "SB35_10"]
    assert dict(zip(header[1:], map(float, rows[0][1:]), strict=True)) == run_parameters("SB35_2")


def test_a_real_release_is_never_overwritten(tmp_path):
    (tmp_path / "Sims/IllustrisTNG/L50n512").mkdir(parents=True)
    with pytest.raises(UsageError, match="may hold real data"):
        write_archive(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"runs": [run]}
            for run in (
                "SB7_0",
                "LH_1000",
                "EX_4",
                "GZ28_768",
                "CV_01",
                "1P_p36_1",
                "1P_p15_n1",
                "SB35_2048",
                3,
            )
        ),
        {"runs": []},
        {"snapshots": [91]},
        {"suite": "Enzo"},
        {"suite": "SIMBA", "snapshots": 61},
        {"suite": "Swift-EAGLE", "products": "rockstar"},
        {"suite": "Swift-EAGLE", "fields": "Density"},
        {"runs": ["CV_0", "GZ28_0"], "box_size": 150},
        {"tracers": "absent"},
        {"particles": 3},
        {"particles": 8.0},
        {"pieces": 0},
        {"box_size": float("nan")},
        {"volume": "../L50"},
        {"fields": ["Mass"]},
        {"seed": -1},
        {"products": ["halos"]},
        {"products": []},
        {"products": "cmd", "runs": "CV_1"},
        {"products": "cmd", "snapshots": 44},
    ],
    ids=str,
)
def test_bad_arguments_are_refused_before_anything_is_written(tmp_path, options):
    with pytest.raises(UsageError):
        write_archive(tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_less_matter_gives_less_power_and_fewer_halos(tmp_path):
    write_archive(tmp_path, runs=[FIDUCIAL, "1P_p1_n2"], particles=32, fields=[], pieces=1)
    usual, thin = (twin(tmp_path, run).power(0.5, 1.5) for run in (FIDUCIAL, "1P_p1_n2"))
    assert thin < 0.6 * usual

    def clusters(run):
        with h5py.File(
            tmp_path / "FOF_Subfind/IllustrisTNG/L50n512/1P" / run / "groups_090.hdf5"
        ) as file:
            return np.count_nonzero(file["Group/GroupMass"][:] > 3e3)

    assert clusters("1P_p1_n2") < 0.5 * clusters(FIDUCIAL)


def test_every_astrophysical_parameter_has_an_effect():
    epoch, fiducial = Epoch(model(16), 0.25), run_parameters("CV_0")

    def outcome(parameters):
        physics = Astrophysics(epoch.halos, parameters)
        strengths = physics.wind, physics.agn, physics.accretion, physics.enrichment
        rate = physics.star_formation_rate(epoch.member_sites()).sum()
        return *strengths, physics.puffiness, rate, *igm_state(parameters, epoch.redshift)

    for name, parameter in PARAMETERS.items():
        if not parameter.cosmological:
            extremes = [outcome(fiducial | {name: value}) for value in parameter.range]
            assert np.isfinite(extremes).all(), name
            assert not np.allclose(*extremes, rtol=0.01), name


def test_published_spectra_and_maps_are_those_of_the_snapshots(tmp_path):
    runs, options = ["CV_0", "CV_1", "SB35_1"], {"particles": 12, "box_size": 25}
    write_archive(tmp_path, runs=runs, products=["pk", "cmd"], **options)
    assert not list(tmp_path.rglob("*.hdf5"))
    write_archive(tmp_path, runs="CV_1", products="snapshot", fields="Masses", **options)

    spectra = tmp_path / "Pk/IllustrisTNG/L50n512/CV/CV_1"
    assert {path.name for path in spectra.iterdir()} == {
        f"Pk_{letter}_z=0.00.txt" for letter in ("m", "c", "g", "s", "bh")
    }
    positions, masses = PlainSnapshot(tmp_path, "CV_1").matter()
    modes = np.indices((3, 3, 3)).reshape(3, -1) - 1
    modes = np.exp(2j * np.pi * positions / 25_000 @ modes[:, modes.any(axis=0)])
    expected = np.mean(np.abs(masses @ modes / masses.sum()) ** 2) * 25**3
    assert np.loadtxt(spectra / "Pk_m_z=0.00.txt")[0, 1] == pytest.approx(expected, rel=0.02)

    folder = tmp_path / "CMD/2D_maps/data"
    assert not list(folder.rglob("*SB35*"))
    assert len(list(folder.glob("IllustrisTNG/*"))) == 13 + 1
    for inner, name in {"IllustrisTNG": "IllustrisTNG", "Nbody": "Nbody_IllustrisTNG"}.items():
        maps = np.load(folder / inner / f"Maps_Mtot_{name}_CV_z=0.00.npy")
        assert maps.shape == (2 * 15, 12, 12)
        assert maps[15:20].mean() * 5 * 25**2 == pytest.approx(masses.sum() * 1e10, rel=1e-3)
        labels = np.loadtxt(folder / inner / f"params_CV_{name}.txt")
        assert labels[:, :2].tolist() == [[0.3, 0.8]] * 2
