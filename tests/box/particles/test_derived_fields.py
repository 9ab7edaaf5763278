"""Derived fields, built in and the user's own."""

import functools
import os

import dask
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import quad

import camels_lake as cl
from camels_lake.box import derived_fields
from tests.helpers import reference_statistics as plain
from tests.helpers.handmade_snapshots import A, H, run_folder, write_snapshot
from tests.helpers.small_lakes import in_source_order, particle_reads, peer_answers, single_box_lake

DATA = plain.sample_box()
GAS = DATA["PartType0"]
CELL = {
    "Coordinates": [1.0, 2, 3],
    "Masses": 2e-3,
    "Density": 4e-6,
    "InternalEnergy": 3000.0,
    "ElectronAbundance": 1.1,
    "StarFormationRate": 0.0,
    "NeutralHydrogenAbundance": 0.25,
    "Velocities": [20.0, -30, 60],
    "MagneticField": [0.1, 0.2, -0.2],
    "GFM_Metallicity": 0.01,
    "GFM_Metals": np.arange(10) / 1000,
}
# For CELL at a = 0.5 and h = 0.7, in code, comoving and physical units.
WORKED = {
    "Temperature": [146_295.8] * 3,
    "Pressure": [8e-3, 8e16, 3.136e17],
    "ElectronDensity": [1.353482e-3, 1.353482e-3, 5.305650e-3],
    "ElectronPressure": [1.706307e-5, 1.706307e-5, 6.688723e-5],
    "Volume": [500, 5e-7, 1.822157e-7],
    "Overdensity": [2941.330] * 3,
    "Speed": [49.49747] * 3,
    "MagneticFieldStrength": [0.3, 7.8057e-7, 2.185596e-6],
    "HIMass": [3.8e-4, 3.8e6, 5.428571e6],
    "MetalFraction": [0.01] * 3,
    "MagnesiumFraction": [0.006] * 3,
    "IronFraction": [0.008] * 3,
}


def one_cell(**changes):
    """Return the data of one gas cell: CELL with changes, in which None omits a field."""
    fields = {name: values for name, values in (CELL | changes).items() if values is not None}
    return {"PartType0": {name: np.array([values], "f4") for name, values in fields.items()}}


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    return single_box_lake(tmp_path_factory.mktemp("cell"), one_cell())


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return single_box_lake(tmp_path_factory.mktemp("derived"), DATA)


def cell_value(lake, name, units="comoving"):
    """Return a field of the only gas cell in a lake."""
    return lake.particles("gas", name, units=units)[name].values.item()


@pytest.mark.parametrize("name", WORKED)
def test_each_field_has_its_hand_worked_value_in_each_unit_system(cell, name):
    values = [cell_value(cell, name, units) for units in ("code", "comoving", "physical")]
    assert_allclose(values, WORKED[name], rtol=1e-5)


def test_fields_say_their_units(cell):
    gas = cell.particles("gas", list(WORKED), units="physical")
    units = [gas[name].attrs["units"] for name in list(WORKED)[:9]]
    assert units[:4] == ["K", "Msun (km/s)^2/Mpc^3", "cm^-3", "keV/cm^3"]
    assert units[4:] == ["Mpc^3", "1", "km/s", "G", "Msun"]


def test_a_source_in_other_units_gives_the_same_physical_values(tmp_path):
    header = {
        "UnitLength_in_cm": 3.085678e24,
        "UnitMass_in_g": 1.989e42,
        "UnitVelocity_in_cm_per_s": 1e6,
    }
    stored = {"Masses": 2e-2, "Density": 4e4, "InternalEnergy": 30, "Velocities": [2, -3, 6]}
    lake = single_box_lake(
        tmp_path, one_cell(**stored, MagneticField=[1000, 2000, 2000]), header=header
    )
    for name, (_, _, physical) in WORKED.items():
        assert_allclose(cell_value(lake, name, "physical"), physical, rtol=1e-5, err_msg=name)


def test_star_forming_cells_have_a_temperature_but_no_electrons(tmp_path):
    lake = single_box_lake(tmp_path, one_cell(StarFormationRate=1e-6))
    assert cell_value(lake, "ElectronDensity") == cell_value(lake, "ElectronPressure") == 0
    assert_allclose(cell_value(lake, "Temperature"), WORKED["Temperature"][0], rtol=1e-5)


def test_a_seed_magnetic_field_does_not_underflow(tmp_path):
    lake = single_box_lake(tmp_path, one_cell(MagneticField=[3e-20, 4e-20, 0]))
    assert_allclose(cell_value(lake, "MagneticFieldStrength"), 5e-20 * 2.6019e-6, rtol=1e-6)


@pytest.mark.parametrize("expansion", [0.0, 0.3, 0.55, 0.85])
def test_atomic_hydrogen_equals_that_of_pylians(tmp_path, expansion):
    lake = single_box_lake(tmp_path, {"PartType0": GAS}, a=10**-expansion)
    masses = in_source_order(lake, "gas", lake.particles("gas", "HIMass").HIMass)
    share, forming = masses / (0.76e10 * GAS["Masses"]), GAS["StarFormationRate"] > 0
    expected = peer_answers("pylians")[f"atomic/{expansion}"]
    assert expected.min() < 0.05 and expected.max() > 0.9
    assert_allclose(share[forming], expected, rtol=1e-3)
    assert_allclose(share[~forming], GAS["NeutralHydrogenAbundance"][~forming], rtol=1e-6)


def test_dense_gas_without_metals_is_all_atomic(tmp_path):
    lake = single_box_lake(
        tmp_path, one_cell(StarFormationRate=1, GFM_Metallicity=0, Density=1), a=1 / 16
    )
    assert_allclose(cell_value(lake, "HIMass"), 0.76 * 2e7, rtol=2e-2)


def test_simba_spells_its_metals_differently(tmp_path):
    data = one_cell(GFM_Metals=None, GFM_Metallicity=None, Metallicity=np.arange(1, 12) * 1e-10)
    data["PartType4"] = {"Coordinates": np.ones((1, 3)), "StellarFormationTime": np.full(1, A)}
    lake = single_box_lake(tmp_path, data, fields=["Z", "MgFe", "StellarAge"])
    names = "MetalFraction", "MagnesiumFraction", "IronFraction"
    assert_allclose([cell_value(lake, name) for name in names], [9e-10, 8e-10, 12e-10], rtol=1e-6)
    assert_allclose(lake.particles("stars", "StellarAge").StellarAge, [0], atol=1e-12)


@pytest.mark.parametrize("matter", [0.1, 0.5, 1.0])
def test_stellar_age_is_the_integral_of_the_expansion(tmp_path, matter):
    born = np.array([0.05, -0.3, 0.3, 0.4999], "f4")
    stars = {"Coordinates": np.ones((4, 3)), "GFM_StellarFormationTime": born}
    header = {"Omega0": matter, "OmegaLambda": 1 - matter}
    lake = single_box_lake(tmp_path, {"PartType4": stars}, header=header)

    def gigayears_per_a(a):
        return 977.79222 / (100 * H * a * np.sqrt(matter / a**3 + 1 - matter))

    expected = [quad(gigayears_per_a, float(then), A)[0] for then in born[born > 0]]
    for units in ("code", "comoving", "physical"):
        ages = lake.particles("stars", "StellarAge", units=units).StellarAge
        assert_allclose(ages, expected, rtol=1e-6)
    assert_array_equal(lake.particles("wind", "StellarAge").StellarAge, [np.nan])


def test_a_species_without_particles_has_empty_derived_fields(cell):
    stars = cell.particles("stars", ["StellarAge", "Speed", "IronFraction"]).compute()
    assert [field.shape for field in stars.data_vars.values()] == [(0,)] * 3


def test_shared_inputs_are_read_once(lake):
    with particle_reads() as reads:
        lake.box().particles("gas", ["Temperature", "ElectronPressure", "Pressure", "Density"])
    assert "PartType0/Density" in reads and len(reads) == len(set(reads))


def test_inputs_that_were_not_ingested_are_named(tmp_path):
    lake = single_box_lake(tmp_path, one_cell(), fields="mass")
    message = "Temperature needs InternalEnergy.*--fields Temperature.*ElectronAbundance"
    with pytest.raises(cl.MissingDataError, match=message):
        lake.particles("gas", "Temperature")


def test_inputs_that_the_source_lacks_are_named(tmp_path):
    cell, header = one_cell(GFM_Metallicity=None), {"OmegaBaryon": None}
    lake = single_box_lake(tmp_path, cell, header=header, suite="Mine")  # CAMELS' CV fixes it.
    with pytest.raises(cl.MissingDataError, match=r"HIMass.*source has no GFM_Metallicity"):
        lake.particles("gas", "HIMass")
    with pytest.raises(cl.MissingDataError, match="Overdensity needs OmegaBaryon"):
        lake.particles("gas", "Overdensity")


@pytest.mark.parametrize(
    ("asked", "field", "stored"),
    [
        ("Temperature", "Temperature", "InternalEnergy ElectronAbundance"),
        ("T", "Temperature", "Masses InternalEnergy ElectronAbundance"),
        ("MgFe", "IronFraction", "Masses GFM_Metals"),
        ("tau", "ElectronDensity", "Masses Density ElectronAbundance StarFormationRate"),
    ],
)
def test_ingesting_a_derived_field_or_map_takes_just_its_inputs(tmp_path, asked, field, stored):
    lake = single_box_lake(tmp_path, one_cell(), fields=asked)
    assert set(lake.particles("gas").data_vars) == {"Coordinates", *stored.split()}
    assert_allclose(cell_value(lake, field), WORKED[field][1], rtol=1e-5)


@pytest.mark.parametrize("fields", [None, "Temperature", "T", "ElectronPressure"])
def test_a_stored_field_takes_the_place_of_its_formula_however_it_is_ingested(tmp_path, fields):
    assert (
        cell_value(
            single_box_lake(tmp_path, one_cell(Temperature=77), fields=fields), "Temperature"
        )
        == 77
    )


def test_a_formula_never_stands_in_for_a_stored_field_that_was_left_out(tmp_path):
    inputs = ["InternalEnergy", "ElectronAbundance"]
    lake = single_box_lake(tmp_path, one_cell(Temperature=77), fields=inputs)
    with pytest.raises(cl.MissingDataError, match="Temperature of gas was not ingested"):
        lake.particles("gas", "Temperature")


def test_a_users_field_takes_fields_and_numbers_in_the_units_it_asks_for(cell):
    @cl.derived_field(units="keV cm^2", system="physical")
    def Entropy(Temperature, ElectronDensity):
        return 8.617e-8 * Temperature / ElectronDensity ** (2 / 3)

    @cl.derived_field(units="odd")
    def Mixed(Entropy, Velocities, a, h, Omega0, factor=3):
        return factor * a * h * Omega0 * Entropy[:, None] * Velocities

    entropy = 8.617e-8 * 146_295.8 / 5.30565e-3 ** (2 / 3)
    for units in ("code", "comoving", "physical"):
        gas = cell.particles("gas", ["Entropy", "Mixed[2]"], units=units)
        assert_allclose(gas.Entropy, [entropy], rtol=1e-5)
        assert_allclose(gas["Mixed[2]"], [3 * A * H * 0.3 * entropy * 60 * A**0.5], rtol=1e-5)
        assert gas.Entropy.attrs["units"] == "keV cm^2"


def test_a_field_can_take_a_parameter_of_another_suite(release_root, lake_root):
    folder = run_folder(release_root, "LH_0", suite="Astrid")
    write_snapshot(folder, {"PartType0": {"Coordinates": np.ones((1, 3)), "Masses": np.ones(1)}})
    table = "#Name A_SN1\nLH_0 2.5\n"
    (folder.parent / "CosmoAstroSeed_Astrid_L25n256_LH.txt").write_text(table)
    cl.ingest(release_root, lake_root, progress=False)

    @cl.derived_field(units="Msun/h")
    def Loaded(Masses, A_SN1):
        return A_SN1 * Masses

    assert_allclose(cl.open_lake(lake_root).particles("gas", "Loaded").Loaded, [2.5e10])


def register_hot(above):
    """Register the derived field `Hot`, which marks gas above a temperature."""

    @cl.derived_field(units="1")
    def Hot(Temperature):
        return Temperature > above


def test_redefining_a_field_never_serves_the_old_result(tmp_path):
    @cl.derived_field(units="Msun/h")
    def HotMass(Hot, Masses):
        return Hot * Masses

    lake, lazy = single_box_lake(tmp_path, DATA, cache=True), {}
    for above in (1e6, 3e6):
        register_hot(above)
        lazy[above] = lake.power_spectrum("gas", 8, weight="HotMass")
        lazy[above].compute()
    for above, power in zip(lazy, dask.compute(*lazy.values()), strict=True):
        weights = GAS["Masses"] * (plain.temperature(GAS) > above)
        assert_allclose(power, plain.spectrum(GAS["Coordinates"], weights, 8), rtol=1e-5)
    register_hot(1e6)
    lake.power_spectrum("gas", 8, weight="HotMass").compute()
    register_hot(1e6)
    with particle_reads() as reads:
        lake.power_spectrum("gas", 8, weight="HotMass").compute()
    assert not reads


@pytest.mark.server
@pytest.mark.slow
def test_a_users_field_travels_to_a_worker_process(lake):
    register_hot(1e6)

    @cl.derived_field(units="1")
    def HotProcess(Hot):
        return Hot * os.getpid()

    with cl.cluster(workers=1, threads=1, memory="1GB"):
        values = lake.particles("gas", "HotProcess").HotProcess.values
    assert np.count_nonzero(values) == (plain.temperature(GAS) > 1e6).sum()
    assert values.max() != os.getpid()


def test_a_users_field_is_ingested_by_name_but_the_command_line_is_told_its_inputs(tmp_path):
    register_hot(1e5)
    with pytest.raises(cl.MissingDataError, match=r"Hot needs.*--fields Temperature`"):
        single_box_lake(tmp_path, one_cell(), fields="mass").particles("gas", "Hot")
    assert cell_value(single_box_lake(tmp_path / "again", one_cell(), fields="Hot"), "Hot") is True


def test_fields_that_need_each_other_are_refused(cell):
    @cl.derived_field(units="1")
    def Hen(Egg):
        return Egg

    @cl.derived_field(units="1", system="physical")
    def Egg(Hen):
        return Hen

    with pytest.raises(cl.UsageError, match="Hen needs Egg needs Hen"):
        cell.particles("gas", "Hen")


def test_a_users_field_cannot_spoil_its_inputs(cell):
    @cl.derived_field(units="1")
    def Doubled(Masses):
        Masses *= 2
        return Masses

    with pytest.raises(ValueError, match="read-only"):
        cell.box().particles("gas", ["Doubled", "Masses"])


def test_a_users_field_gives_a_row_for_each_particle(cell):
    @cl.derived_field(units="1")
    def Total(Masses):
        return Masses.sum()

    with pytest.raises(cl.UsageError, match=r"Total must return.*row for each"):
        cell.particles("gas", "Total")


def test_unusable_definitions_are_refused():
    def Temperature(Masses): ...
    def Mtot(Masses): ...
    def Constant(a, h): ...
    def Starred(*fields): ...
    def Positional(Masses, /): ...

    nameless = lambda Masses: Masses, functools.partial(Constant, 1), "Masses"
    for function in (Temperature, Mtot, Constant, Starred, Positional, *nameless):
        with pytest.raises(cl.UsageError):
            cl.derived_field(units="1")(function)
    with pytest.raises(cl.UsageError, match="system"):
        cl.derived_field(units="1", system="cgs")
    assert not derived_fields.registered_fields()
