"""The miniature of the whole release ingests from its root, and all its suites read alike."""

import h5py
import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from camels_lake.cli import main
from tests.helpers.web_server import serve_folder, use_fake_clock

pytestmark = pytest.mark.slow

TNG, SIMBA, ASTRID, EAGLE, SAM = "IllustrisTNG", "SIMBA", "Astrid", "Swift-EAGLE", "CAMELS-SAM"
OTHER_SUITES = [SIMBA, ASTRID, EAGLE]
SUITES = [TNG, *OTHER_SUITES]
EARLY = 60  # z = 1.05

COMMON_RUNS = "CV_0 LH_0 LH_1 1P_p1_0"
RUNS = {
    (TNG, "L50n512"): "CV_0 SB35_0 1P_p1_0 1P_p30_n2",
    (f"{TNG}_DM", "L50n512"): "CV_0 SB35_0",
    (TNG, "zoom"): "GZ28_0 GZ28_128",
    (f"{TNG}_DM", "zoom"): "GZ28_0 GZ28_128",
    (SAM, "L100n640"): "LH_0 LH_1",
    (TNG, "L25n256"): f"{COMMON_RUNS} 1P_p3_1 SB28_0 EX_1 BE_1",
    (SIMBA, "L25n256"): f"{COMMON_RUNS} 1P_p4_n1 EX_3 BE_1",
    (ASTRID, "L25n256"): f"{COMMON_RUNS} 1P_p7_2 SB7_0 EX_2 BE_1",
    (EAGLE, "L25n256"): f"{COMMON_RUNS} 1P_p6_0 1P_p6_2",
    **{(f"{suite}_DM", "L25n256"): "CV_0" for suite in SUITES},
}
OUTPUT_PRODUCTS = ["snapshot", "subfind", "rockstar", "pk", "cmd_grids"]
RUN_PRODUCTS = ["sublink", "sublink_gal", "consistent_trees", "sfr", "photometry"]
UNREAD = "AHF Bk Caesar Group_matching Lya PDF Profiles SCSAM Spread_metric VIDE_Voids X-rays"


def command(*arguments):
    """Run a command, check that its exit code is 0, and return what it printed."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    root = tmp_path_factory.mktemp("miniature")
    cl.synthetic.write_release(root)
    return root


@pytest.fixture(scope="module")
def ingested(release, tmp_path_factory):
    """The folder of the lake made from the release's root, and what the command printed."""
    folder = tmp_path_factory.mktemp("miniature_lake") / "lake"
    return folder, command("ingest", release, folder)


@pytest.fixture(scope="module")
def select(ingested):
    """A function that selects from the lake, by default in the volume L25n256."""

    def selection(suite, volume="L25n256", **choices):
        return cl.open_lake(ingested[0], suite=suite, volume=volume, cache=False).sel(**choices)

    return selection


def test_the_lake_verifies_against_the_release(release, ingested):
    command("verify", ingested[0], "--source", release)
    assert not cl.ingest(release, ingested[0], progress=False).done


def test_one_note_names_the_folders_that_are_not_read(ingested):
    (note,) = (line for line in ingested[1].splitlines() if "VIDE_Voids" in line)
    assert all(name in note for name in UNREAD.split())


@pytest.mark.server
def test_the_same_lake_comes_over_http(release, ingested, tmp_path, monkeypatch):
    use_fake_clock(monkeypatch)
    with serve_folder(release) as server:
        command("ingest", server.url, tmp_path / "lake")
        command("verify", tmp_path / "lake", "--source", server.url)
    remote, local = (
        [outcome.unit for outcome in cl.verify(lake, release, progress=False).done]
        for lake in (tmp_path / "lake", ingested[0])
    )
    assert remote == local
    for suite, volume in RUNS:
        indexes = (
            cl.open_lake(lake, suite=suite, volume=volume).index
            for lake in (tmp_path / "lake", ingested[0])
        )
        assert next(indexes).equals(next(indexes))


def test_every_run_is_there(select):
    found = {key: set(select(*key).index.run.values.tolist()) for key in RUNS}
    assert found == {key: set(runs.split()) for key, runs in RUNS.items()}


@pytest.mark.parametrize("suite", SUITES)
def test_every_product_is_there(select, suite):
    run = select(suite, run="CV_0")
    lacking = {"rockstar", "consistent_trees", "sfr"} if suite == EAGLE else set()
    assert run.index.snapshot.values.tolist() == [EARLY, 90]
    assert_allclose(run.index.redshift.squeeze(), [1.05, 0], atol=0.005)
    for number in (EARLY, 90):
        box, twin = run.sel(snapshot=number), run.sel(snapshot=number).nbody
        assert {name for name in OUTPUT_PRODUCTS + RUN_PRODUCTS if not box.has(name)} == lacking
        assert {name for name in OUTPUT_PRODUCTS if not twin.has(name)} <= lacking
        assert box.has("cmd") == twin.has("cmd") == (number == 90)
    assert run.sel(z=1).box().snapshot == EARLY


@pytest.mark.parametrize("suite", SUITES)
def test_runs_have_their_suites_parameters(select, suite):
    def value(run, name):
        return float(select(suite, run=run).index[name].squeeze())

    for run in ("LH_0", "LH_1"):
        row = cl.synthetic.run_parameters(run, suite=suite)
        row |= {"Omega0": row.pop("Omega_m"), "sigma8": row.pop("sigma_8")}
        row |= {"OmegaBaryon": 0.049, "HubbleParam": 0.6711, "n_s": 0.9624}
        assert {name: value(run, name) for name in row} == pytest.approx(row)
    special = {
        TNG: {
            ("1P_p3_1", "WindEnergyIn1e51erg"): 7.2,
            ("EX_1", "RadioFeedbackFactor"): 100,
            ("BE_1", "VariableWindSpecMomentum"): 0,
            ("SB28_0", "IMFslope"): cl.synthetic.run_parameters("SB28_0")["IMFslope"],
        },
        SIMBA: {
            ("1P_p4_n1", "BH_BAL_KICK_MOMENTUM_FLUX"): 10,
            ("CV_0", "BH_QUENCH_JET"): 7000,
            ("EX_3", "A_SN1"): 0,
        },
        ASTRID: {
            ("1P_p7_2", "OmegaBaryon"): 0.09,
            ("EX_2", "A_SN1"): 100,
            ("SB7_0", "A_AGN2"): cl.synthetic.run_parameters("SB7_0", suite=ASTRID)["A_AGN2"],
        },
        EAGLE: {("1P_p6_2", "A_AGN2"): 2, ("1P_p6_0", "A_AGN2"): 1, ("1P_p6_2", "seed"): 67},
    }[suite]
    assert {key: value(*key) for key in special} == pytest.approx(special)


def gas_in_order(box, fields, **options):
    """Return a box's gas fields in physical units, in an order that is the same in all suites."""
    gas = box.particles("gas", ["Coordinates", *fields], units="physical", **options).compute()
    # Some IDs repeat and the positions are rounded differently, but this sum has no near ties.
    return gas.isel(particle=np.argsort(gas.Coordinates.values @ [1, 2**0.5, np.pi]))


@pytest.mark.parametrize("suite", OTHER_SUITES)
def test_the_same_gas_has_the_same_fields(select, suite):
    fields = ["Masses", "Velocities", "Density", "InternalEnergy", "StarFormationRate", "Speed"]
    fields += ["Temperature", "Pressure", "Volume", "Overdensity", "ElectronAbundance"]
    fields += ["ElectronDensity", "ElectronPressure"]
    fields += ["MetalFraction", "MagnesiumFraction", "IronFraction"]
    if suite != EAGLE:  # which has no neutral share
        fields += ["NeutralHydrogenAbundance", "HIMass"]
    gas, expected = (
        gas_in_order(select(name, run="CV_0", snapshot=EARLY), fields) for name in (suite, TNG)
    )
    assert (expected.StarFormationRate > 0).any()
    for name in ["Coordinates", *fields]:
        assert gas[name].units == expected[name].units, name
        # SWIFT's solar mass is 3e-4 lighter, and its electrons come from a difference.
        is_inferred = suite == EAGLE and name.startswith("Electron")
        # Like the CAMELS library, the lake adds up to 8e-10 to SIMBA's metals.
        floor = 1e-9 if suite == SIMBA and name.endswith("Fraction") else 0
        tolerance = 5e-3 if is_inferred else 1e-3
        assert_allclose(gas[name], expected[name], tolerance, floor, err_msg=name)


@pytest.mark.parametrize("suite", OTHER_SUITES)
def test_the_same_stars_and_black_holes_have_the_same_fields(select, suite):
    wanted = {"stars": ["StellarAge", "MetalFraction", "Masses"], "bh": ["BH_Mass", "BH_Mdot"]}
    for species, fields in wanted.items():
        found, expected = (
            select(name, run="CV_0", snapshot=EARLY).particles(species, fields, units="physical")
            for name in (suite, TNG)
        )
        for name in fields:
            assert expected[name].size
            assert_allclose(np.sort(found[name]), np.sort(expected[name]), 1e-3, err_msg=name)


@pytest.mark.parametrize("suite", OTHER_SUITES)
def test_the_same_gas_has_the_same_spectra_and_maps(select, suite):
    box, expected = (select(name, run="CV_0", snapshot=EARLY) for name in (suite, TNG))
    species = ["matter", "dm", "gas", "stars", "bh"]
    spectra, expected_spectra = box.power_spectrum(species), expected.power_spectrum(species)
    assert_allclose(spectra.k, expected_spectra.k, 1e-6)
    assert_allclose(spectra, expected_spectra, 1e-3)
    fields = ["Mgas", "Vgas", "T", "Z", "ne", "P", "MgFe", "Mcdm", "Vcdm", "Mstar", "Mtot", "y"]
    fields += [] if suite == EAGLE else ["HI"]
    maps, expected_maps = (each.maps(fields, axis="z").compute() for each in (box, expected))
    for name in fields:
        floor = 1e-5 * float(expected_maps[name].max())
        tolerance = 1e-2 if (suite, name) == (SIMBA, "MgFe") else 2e-3  # for its floor on metals
        assert_allclose(maps[name], expected_maps[name], tolerance, floor, err_msg=name)


@pytest.mark.parametrize("suite", SUITES)
def test_published_products_agree_with_the_snapshots(select, suite):
    early, last = (select(suite, run="CV_0", snapshot=number) for number in (EARLY, 90))
    for box in (early, early.nbody):
        assert_allclose(box.power_spectrum(published=True), box.power_spectrum(), 1e-3)
    published = last.maps("T", published=True)["T"]
    assert_allclose(published, last.maps("T")["T"], 2e-3)
    published = early.grids("Mgas", published=True).Mgas
    assert_allclose(published, early.grids("Mgas", published.shape[-1]).Mgas, 2e-3)

    band = "BC03_luminosity_intrinsic_SLOAN_SDSS_g"
    galaxies = last.catalog(
        "subhalos", [band, "SubhaloStellarPhotometrics"], where=f"isfinite({band})"
    ).compute()
    assert galaxies[band].size
    magnitudes = 51.595 - 2.5 * np.log10(galaxies[band])
    assert_allclose(magnitudes, galaxies.SubhaloStellarPhotometrics[:, 4], atol=0.01)


@pytest.mark.parametrize(
    ("suite", "volume", "run"),
    [
        *((suite, "L25n256", "CV_0") for suite in SUITES),
        (SIMBA, "L25n256", "LH_0"),
        (SIMBA, "L25n256", "LH_1"),  # with signed IDs
        (TNG, "L50n512", "CV_0"),  # without the tracers that it counts
        (TNG, "zoom", "GZ28_128"),
    ],
)
def test_halos_have_their_own_particles(release, select, suite, volume, run):
    box = select(suite, volume, run=run, z=0)
    folder = release / "FOF_Subfind" / suite / volume / run.partition("_")[0] / run
    pieces = []
    for path in sorted(folder.rglob("*_090*.hdf5")):
        with h5py.File(path) as file:
            if len(file["Group"]):
                pieces.append([file[f"Group/Group{name}"][:] for name in ("Mass", "LenType")])
    masses, lengths = map(np.concatenate, zip(*pieces, strict=True))
    assert_array_equal(box.catalog("halos", "GroupMass", units="code").GroupMass, masses)

    found = np.zeros(len(masses))
    for kind in np.flatnonzero(lengths[:, [0, 1, 2, 4, 5]].any(axis=0)):
        species = ["gas", "dm", "PartType2", "PartType4", "bh"][kind]
        particles = box.particles(species, ["Masses", "GroupID"]).compute()
        members = particles.where(particles.GroupID >= 0, drop=True)
        found += np.bincount(members.GroupID.astype(int), members.Masses, len(masses))
    assert_allclose(found, 1e10 * masses.astype(float), 1e-3)


def test_zooms_are_paired_and_have_a_target(select):
    zooms = select(TNG, "zoom")
    assert zooms.index.seed.values.tolist() == [1, 1]
    for run in ("GZ28_0", "GZ28_128"):
        expected = cl.synthetic.run_parameters(run)["IMFslope"]
        assert float(zooms.sel(run=run).index.IMFslope.squeeze()) == expected
    for runs in (zooms, zooms.nbody):
        targets = runs.catalog("halos", ["GroupPos", "contamination"], where="is_target").compute()
        assert_allclose(targets.GroupPos, np.full((2, 3), 100), atol=1)
        assert_array_equal(targets.contamination, 0)
    with pytest.raises(cl.UsageError, match="zoom"):
        zooms.power_spectrum().compute()


def test_sam_has_its_parameters_lists_and_trees(release, select):
    run = select(SAM, "L100n640", run="LH_1")
    row = cl.synthetic.run_parameters("LH_1", suite=SAM)
    for name, column in {"Omega0": "Omega_m", "A_SN1": "A_SN1", "A_SN2": "A_SN2"}.items():
        assert float(run.index[name].squeeze()) == pytest.approx(row[column], abs=1e-4)
    assert run.index.snapshot.values.tolist() == [0, 50, 99]
    masses = np.loadtxt(release / "Rockstar/CAMELS-SAM/LH_1/Rockstar/out_99.list", usecols=2)
    assert_allclose(run.sel(z=0).catalog("rockstar", "Mvir").Mvir, masses)
    assert run.has("consistent_trees")
