"""The same physical gas gives the same results, whichever simulation code stored it."""

import h5py
import numpy as np
import pytest
import xarray as xr
from scipy.integrate import quad

import camels_lake as cl
from camels_lake.box.derived_fields import CODE_FORMULAS
from camels_lake.cli import main
from camels_lake.schema.codes import CODES
from tests.helpers.code_conventions import GAS, ROWS, SIDE, WRITERS, arepo, ramses, simba
from tests.helpers.emissivity_files import write_yt_table
from tests.helpers.handmade_halos import random_halos, write_catalog
from tests.helpers.handmade_snapshots import A, H, random_particles, run_folder, write_snapshot
from tests.helpers.small_lakes import in_source_order, ingest_and_open, single_box_lake

PROTONS_PER_MSUN_MPC3 = 1.989e33 / 3.085678e24**3 / 1.67262178e-24
ELECTRON_DENSITY = 0.76 * PROTONS_PER_MSUN_MPC3 * GAS["density"] * GAS["electrons"]
PHYSICAL = {
    "Coordinates": GAS["position"] * A,
    "Velocities": GAS["velocity"],
    "Speed": np.linalg.norm(GAS["velocity"], axis=1),
    "Masses": GAS["mass"],
    "Density": GAS["density"],
    "Volume": GAS["mass"] / GAS["density"],
    "InternalEnergy": GAS["energy"],
    "Temperature": GAS["kelvin"],
    "Pressure": 2 / 3 * GAS["density"] * GAS["energy"],
    "ElectronAbundance": GAS["electrons"],
    "NeutralHydrogenAbundance": GAS["neutral"],
    "ElectronDensity": ELECTRON_DENSITY * (GAS["rate"] == 0),
    "StarFormationRate": GAS["rate"],
    "MagneticField": GAS["field"],
    "MagneticFieldStrength": np.linalg.norm(GAS["field"], axis=1),
    "MetalFraction": GAS["Z"],
    "MagnesiumFraction": GAS["Mg"],
    "IronFraction": GAS["Fe"],
}
MAPS = "Mgas", "Mstar", "Vgas", "T", "P", "Z", "ne", "y", "HI", "B", "MgFe"
# The fields and maps that a code has no data for.
LACKING = {
    "ramses": "StarFormationRate MagneticField MagneticFieldStrength MagnesiumFraction "
    "IronFraction B MgFe",
    "swift": "NeutralHydrogenAbundance MagneticField MagneticFieldStrength HI B",
}
# Ramses marks no gas as star-forming, so these count all of it.
WITHOUT_RATES = {"ElectronDensity", "ne", "y", "HI"}


@pytest.fixture(scope="module")
def lakes(tmp_path_factory):
    """Return a lake of one box for each code, by name."""
    opened = {}
    for code, write in WRITERS.items():
        root = tmp_path_factory.mktemp(code)
        write(run_folder(root / "release", volume="L25n20"))
        opened[code] = ingest_and_open(root).sel(run="CV_0")
    return opened


def gas_field(lake, name, units="physical"):
    """Return one field of a lake's gas, in the source's order."""
    return in_source_order(lake, "gas", lake.box().particles("gas", name, units=units)[name])


@pytest.mark.parametrize("code", WRITERS)
def test_fields_have_their_physical_values_and_the_same_units(lakes, code):
    lake = lakes[code]
    for name, expected in PHYSICAL.items():
        if name in LACKING.get(code, "").split():
            with pytest.raises(cl.MissingDataError):
                gas_field(lake, name)
        elif code == "ramses" and name in WITHOUT_RATES:
            np.testing.assert_allclose(gas_field(lake, name), ELECTRON_DENSITY, rtol=1e-5)
        else:
            np.testing.assert_allclose(gas_field(lake, name), expected, rtol=1e-4, err_msg=name)
            found, usual = (each.particles("gas", name)[name] for each in (lake, lakes["arepo"]))
            np.testing.assert_allclose(found, usual, rtol=1e-4, err_msg=name)
            assert found.units == usual.units


@pytest.mark.parametrize("code", sorted(WRITERS.keys() - {"arepo"}))
def test_spectra_maps_and_gas_statistics_agree(lakes, code):
    left_out = {*LACKING.get(code, "").split(), *(WITHOUT_RATES if code == "ramses" else ())}
    maps = [name for name in MAPS if name not in left_out]
    for query in (
        lambda lake: lake.power_spectrum(mesh=8),
        lambda lake: lake.power_spectrum(mesh=8, redshift_space=True),
        lambda lake: lake.power_spectrum("gas", mesh=8, weight="Pressure*Volume"),
        lambda lake: lake.maps(maps, pixels=4, slabs=1, kernel="cic"),
        lambda lake: lake.apply(cl.stats.phase_diagram, x_bins=6, y_bins=6),
    ):
        xr.testing.assert_allclose(query(lakes[code]), query(lakes["arepo"]), rtol=1e-4)


def test_the_table_of_codes_names_the_inputs_of_its_formulas():
    formulas = [formula for code in CODES.values() for formula in code.formulas.values()]
    assert [list(f.inputs) for f in formulas] == [
        CODE_FORMULAS[f.function].inputs for f in formulas
    ]


@pytest.mark.parametrize(
    ("header", "field"), [({"GIZMO_version": 2022}, "Potential"), ({}, "ParticleChildIDsNumber")]
)
def test_gizmo_is_recognised_by_its_header_or_by_a_field_that_was_left_out(tmp_path, header, field):
    gas = arepo()["PartType0"] | {"MagneticField": GAS["field"], field: np.zeros(ROWS)}
    lake = single_box_lake(tmp_path, {"PartType0": gas}, header=header, fields="B")
    np.testing.assert_allclose(gas_field(lake, "MagneticField"), GAS["field"])
    assert lake.particles("gas", "MagneticField", units="code").MagneticField.units == "G"


@pytest.mark.parametrize(
    ("code", "affected"), [("simba", {"B", "T"}), ("ramses", {"Vgas"}), ("astrid", set())]
)
def test_only_results_that_a_codes_conventions_change_are_outdated(
    tmp_path, monkeypatch, code, affected
):
    names = [name for name in ("Mgas", "Vgas", "T", "B") if name not in LACKING.get(code, "")]
    WRITERS[code](run_folder(tmp_path / "release", volume="L25n20"))

    def maps(**options):
        lake = cl.open_lake(tmp_path / "lake", **options)
        # Maps that are computed together share their inputs, so each is computed alone.
        alone = {name: lake.maps(name, pixels=2, slabs=1, kernel="cic")[name] for name in names}
        return xr.Dataset({name: values.compute() for name, values in alone.items()})

    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("camels_lake.schema.codes.CODES", {})
        ingest_and_open(tmp_path)
        before = maps()
    outdated = {
        name for kept in cl.kept_results(tmp_path / "lake") if kept.outdated for name in kept
    }
    after = maps()
    assert outdated == affected == {name for name in names if not after[name].equals(before[name])}
    xr.testing.assert_equal(after, maps(cache=False))


# ---- Elements


@pytest.mark.parametrize(("code", "field"), [("astrid", "GFM_Metals"), ("simba", "Metallicity")])
def test_an_element_is_found_by_its_name(lakes, code, field):
    for element in ("O", "Mg", "Fe"):
        np.testing.assert_array_equal(gas_field(lakes[code], f"{field}[{element}]"), GAS[element])
    with pytest.raises(cl.MissingDataError, match="no column that is known to be Au"):
        gas_field(lakes[code], f"{field}[Au]")


@pytest.mark.parametrize(("width", "has_iron"), [(1, False), (9, False), (15, True)])
def test_other_widths_of_metallicity_give_only_the_elements_they_have(tmp_path, width, has_iron):
    gas = simba()["PartType0"]
    gas["Metallicity"] = np.tile(gas["Metallicity"], 2)[:, :width]
    lake = single_box_lake(tmp_path, {"PartType0": gas})
    np.testing.assert_allclose(gas_field(lake, "MetalFraction"), GAS["Z"], rtol=1e-5)
    if has_iron:
        np.testing.assert_allclose(gas_field(lake, "IronFraction"), GAS["Fe"], rtol=1e-5)
    else:
        with pytest.raises(cl.MissingDataError, match="IronFraction needs Fe"):
            gas_field(lake, "IronFraction")


# ---- SIMBA's abundances


def test_the_option_gives_simbas_stored_abundances_and_the_cache_follows_it(tmp_path):
    single_box_lake(tmp_path, simba(), fields=["Masses", "Density", "HI", "ne", "T"])
    stored = simba()["PartType0"]["ElectronAbundance"]

    def mean_electrons(**options):
        lake = cl.open_lake(tmp_path / "lake", **options).sel(run="CV_0", snapshot=61)
        return lake.apply(cl.stats.ionisation_history, star_forming="stored").electrons

    expected = [np.average(values, weights=GAS["mass"]) for values in (GAS["electrons"], stored)]
    for _ in range(2):
        pair = xr.concat([mean_electrons(), mean_electrons(abundances="stored")], "option")
        np.testing.assert_allclose(pair, expected)
    lake = cl.open_lake(tmp_path / "lake")
    np.testing.assert_array_equal(gas_field(lake, "ElectronAbundance", "code"), stored)
    with pytest.raises(cl.UsageError, match="Unknown value of abundances"):
        mean_electrons(abundances="library")

    command = ["maps", str(tmp_path / "lake"), "--fields", "ne", "--pixels", "2", "--kernel", "cic"]
    totals = []
    for name, option in (("corrected.nc", []), ("stored.nc", ["--abundances", "stored"])):
        main([*command, "-o", str(tmp_path / name), *option], standalone_mode=False)
        totals.append(float(xr.load_dataset(tmp_path / name).ne.sum()))
    counted = GAS["mass"] * (GAS["rate"] == 0)
    assert totals[1] / totals[0] == pytest.approx(counted @ stored / (counted @ GAS["electrons"]))


def test_a_lake_without_the_grackle_fields_is_refused_until_they_are_added(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("camels_lake.schema.codes.Code.formula", lambda *_: None)
        lake = single_box_lake(tmp_path, simba(), fields=["mass", "T"], cache=True)
        uncorrected = lake.maps("T", pixels=2, kernel="cic").compute()
    lake = cl.open_lake(tmp_path / "lake").sel(run="CV_0", snapshot=61)
    with pytest.raises(cl.MissingDataError, match="ingest SOURCE LAKE --fields T`"):
        lake.maps("T", pixels=2, kernel="cic").compute()
    library = cl.open_lake(tmp_path / "lake", abundances="stored").sel(run="CV_0", snapshot=61)
    xr.testing.assert_equal(library.maps("T", pixels=2, kernel="cic"), uncorrected)
    lake = ingest_and_open(tmp_path, "T")
    np.testing.assert_allclose(gas_field(lake, "Temperature"), GAS["kelvin"], rtol=1e-6)


def test_results_kept_before_the_correction_answer_only_for_stored_abundances(
    tmp_path, monkeypatch
):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("camels_lake.schema.codes.Code.formula", lambda *_: None)
        lake = single_box_lake(tmp_path, simba(), cache=True)
        uncorrected = lake.maps("T", pixels=2, kernel="cic").compute()
        cl.drop_particles(tmp_path / "lake", snapshot=61)

    def kept_map(**options):
        one = cl.open_lake(tmp_path / "lake", **options).sel(run="CV_0", snapshot=61)
        return one.maps("T", pixels=2, kernel="cic").compute()

    xr.testing.assert_equal(kept_map(abundances="stored"), uncorrected)
    with pytest.raises(cl.MissingDataError, match="dropped"):
        kept_map()


def test_sums_in_code_units_use_the_corrected_abundances(lakes):
    def add(total, electrons):
        total += electrons.sum()

    stream = lakes["simba"].box().stream("gas", "ElectronAbundance", units="code")
    assert stream.total(add, ()) == pytest.approx(GAS["electrons"].sum())


def test_a_users_field_in_code_units_gets_the_corrected_abundances(tmp_path):
    @cl.derived_field(units="1", system="code")
    def Electrons(ElectronAbundance):
        return ElectronAbundance

    found = gas_field(single_box_lake(tmp_path, simba()), "Electrons")
    np.testing.assert_allclose(found, GAS["electrons"], rtol=1e-5)


def test_a_job_keeps_results_of_both_conventions_side_by_side(tmp_path):
    write_snapshot(run_folder(tmp_path / "release", suite="SIMBA"), simba())
    for option in ("corrected", "stored"):
        (job := tmp_path / "job.toml").write_text(
            f'source = "release"\nlake = "lake"\nabundances = "{option}"\nsettle_seconds = 0\n'
            'statistics = [{ name = "ionisation_history", star_forming = "stored" }]\n'
        )
        main(["ingest", "--job", str(job)], standalone_mode=False)
    cl.drop_particles(tmp_path / "lake", snapshot=61)
    truths = {"corrected": GAS["electrons"], "stored": simba()["PartType0"]["ElectronAbundance"]}
    for option, electrons in truths.items():
        lake = cl.open_lake(tmp_path / "lake", abundances=option)
        found = lake.apply(cl.stats.ionisation_history, star_forming="stored")
        np.testing.assert_allclose(found.electrons, np.average(electrons, weights=GAS["mass"]))
        assert found.attrs.get("abundances", "corrected") == option
    recipes = [kept.recipe for kept in cl.kept_results(tmp_path / "lake")]
    assert sorted("abundances as stored" in recipe for recipe in recipes) == [False, True]


def test_results_of_swift_divide_by_those_of_a_gadget_twin(tmp_path):
    cl.synthetic.write_archive(
        tmp_path / "release", suite="Swift-EAGLE", runs="CV_0", particles=6, products="snapshot"
    )
    [path] = tmp_path.glob("release/Sims/Swift-EAGLE/**/snapshot_090.hdf5")
    with h5py.File(path, "r+") as file:
        file["Header"].attrs["BoxSize"] = [37.25227] * 3  # as the release rounds it
    cl.ingest(tmp_path / "release", tmp_path / "lake", progress=False)
    one = cl.open_lake(tmp_path / "lake").sel(run="CV_0", z=0)
    for query in (
        lambda lake: lake.power_spectrum(mesh=8),
        lambda lake: lake.maps("Mtot", pixels=5, kernel="cic").Mtot,
        lambda lake: lake.grids("Mtot", pixels=5, kernel="cic").Mtot,
    ):
        assert (query(one) / query(one.nbody)).shape == query(one).shape
    assert one.particles("dm", "Masses", center=[1, 1, 1], width=25).sizes["particle"] == 6**3


def test_a_particle_without_any_species_has_no_electrons(tmp_path):
    gas = simba()["PartType0"]
    gas |= {name: np.zeros(ROWS, "f4") for name in gas if name.startswith("Grackle")}
    assert not gas_field(single_box_lake(tmp_path, {"PartType0": gas}), "ElectronAbundance").any()


# ---- Conventions of any code


def test_the_centre_of_mass_is_a_position_with_and_without_recentring(tmp_path):
    gas = arepo()["PartType0"]
    lake = single_box_lake(tmp_path, {"PartType0": gas | {"CenterOfMass": gas["Coordinates"] + 2}})
    for recenter in (False, True):
        cut = lake.particles("gas", units="physical", center=[9] * 3, radius=5, recenter=recenter)
        np.testing.assert_allclose(cut.CenterOfMass - cut.Coordinates, 2e-3 * A / H, rtol=1e-3)
        assert cut.CenterOfMass.units == "Mpc"


def test_signed_32_bit_ids_above_2_to_the_31_are_read_as_unsigned(tmp_path):
    data = random_particles(gas=40, tracers=40)
    ids = np.arange(2**31 - 20, 2**31 + 20, dtype="u4")
    data["PartType0"]["ParticleIDs"] = ids.view("i4")
    data["PartType3"]["ParentID"] = ids.astype("u8")
    lake = single_box_lake(tmp_path, data)
    np.testing.assert_array_equal(gas_field(lake, "ParticleIDs"), ids, strict=True)
    carriers = lake.particles("tracers", "ParentMasses", units="code").ParentMasses
    np.testing.assert_array_equal(carriers, data["PartType0"]["Masses"])


@pytest.mark.parametrize("vacuum", [0.0, 0.7, 0.9])
def test_ages_and_redshift_space_use_the_headers_omega_lambda(tmp_path, vacuum):
    def expansion(a):
        return np.sqrt(0.3 / a**3 + (0.7 - vacuum) / a**2 + vacuum)

    header = {"OmegaLambda": vacuum}
    lake = single_box_lake(tmp_path / "moving", arepo(), header=header)
    assert lake.box().cosmology("OmegaLambda") == pytest.approx(vacuum)
    ages = in_source_order(lake, "stars", lake.particles("stars", "StellarAge").StellarAge)[:20]
    integrals = [quad(lambda a: 1 / (a * expansion(a)), birth, A)[0] for birth in GAS["birth"][:20]]
    np.testing.assert_allclose(ages, 9.777922 / H * np.array(integrals), rtol=1e-6)

    moved = arepo()["PartType0"]
    moved["Coordinates"][:, 2] += 1000 * GAS["velocity"][:, 2] / (100 * A * expansion(A))
    displaced = single_box_lake(tmp_path / "moved", {"PartType0": moved}, header=header)
    np.testing.assert_allclose(
        lake.power_spectrum("gas", mesh=8, redshift_space=True),
        displaced.power_spectrum("gas", mesh=8),
        rtol=1e-4,
    )


def test_a_curved_universe_that_was_ingested_as_flat_gets_its_own_ages(tmp_path, monkeypatch):
    def ages(lake):
        return lake.maps("StellarAge", weight="Masses", species="stars", pixels=2).compute()

    with monkeypatch.context() as earlier_release:
        for module in ("sources.formats.gadget_header", "store.manifest"):
            earlier_release.setattr(f"camels_lake.{module}.curved_cosmology", lambda *_: {})
        lake = single_box_lake(tmp_path, arepo(), header={"OmegaLambda": 0.0}, cache=True)
        as_if_flat = ages(lake)
        lake.power_spectrum(mesh=8).compute()
    assert sorted(result.outdated for result in cl.kept_results(tmp_path / "lake")) == [0, 1]
    lake = cl.open_lake(tmp_path / "lake").sel(run="CV_0", snapshot=61)
    assert (ages(lake) < 0.9 * as_if_flat).StellarAge.all()
    assert len(cl.verify(tmp_path / "lake", tmp_path / "release").done) == 1


@pytest.mark.parametrize("code", WRITERS)
def test_the_kinetic_sz_effect_of_every_code_is_the_flow_of_its_electrons(lakes, code):
    density = ELECTRON_DENSITY if code == "ramses" else PHYSICAL["ElectronDensity"]
    depths = 6.6524587e-25 * 3.085678e24 * density * PHYSICAL["Volume"] / (SIDE * A) ** 2
    maps = lakes[code].maps("kSZ", pixels=1, slabs=1, kernel="cic")
    np.testing.assert_allclose(maps.kSZ.squeeze(), -depths @ GAS["velocity"] / 299_792.458, 1e-3)


def halo_lake(root, data, **options):
    """Return a lake of one box with these particles, and a catalog of large halos."""
    folder, halos = run_folder(root / "release"), random_halos()
    halos["Group"]["Group_R_Crit200"][:] = 4000
    write_snapshot(folder, data)
    write_catalog(folder, halos)
    return ingest_and_open(root, **options).sel(run="CV_0")


@pytest.mark.parametrize("star_forming", ["neutral", "excluded"])
def test_no_cell_of_ramses_counts_as_star_forming(tmp_path, star_forming):
    lake = halo_lake(tmp_path, ramses())
    for statistic, options in (
        (cl.stats.compton_y, {"top": 3, "by": "GroupMass"}),
        (cl.stats.profiles, {"top": 3, "by": "GroupMass", "bins": 3}),
        (cl.stats.ionisation_history, {}),
    ):
        found, stored = (
            lake.apply(statistic, star_forming=treatment, **options).compute()
            for treatment in (star_forming, "stored")
        )
        xr.testing.assert_equal(found, stored)
        assert "left_out" not in found.attrs and all(each.sum() > 0 for each in found.values())
    with pytest.raises(cl.MissingDataError, match="no StarFormationRate"):
        lake.apply(cl.stats.star_formation_rate_density, source="gas").compute()


def test_ramses_has_the_projections_and_masses_of_the_same_gas_in_arepo(tmp_path):
    first = {"top": 3, "by": "GroupMass", "units": "physical"}
    rings = {"bins": [0, 1, 2], "projected": True, "star_forming": "stored"}
    rings["emissivity"] = write_yt_table(tmp_path, "cloudy")
    both = [halo_lake(tmp_path / code.__name__, code()) for code in (ramses, arepo)]
    for statistic, options in (cl.stats.profiles, rings), (cl.stats.enclosed_masses, {}):
        found, usual = (lake.apply(statistic, **first, **options).compute() for lake in both)
        xr.testing.assert_allclose(found, usual, rtol=1e-4, atol=0)
        assert found.get("xray", found.get("baryons")).all()


def test_default_profiles_are_refused_without_the_grackle_fields(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("camels_lake.schema.codes.Code.formula", lambda *_: None)
        halo_lake(tmp_path, simba(), fields=["mass", "T", "Density"])
    lake = cl.open_lake(tmp_path / "lake")
    with pytest.raises(cl.MissingDataError, match="ingest SOURCE LAKE --fields"):
        lake.apply(cl.stats.profiles, top=1, by="GroupMass").compute()
